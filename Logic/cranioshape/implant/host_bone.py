"""The remaining bone, which a part must fit against and pass during insertion."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from cranioshape.geometry.closest_points import SurfaceLocator
from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.meshing import extract_contour
from cranioshape.geometry.morphology import apply_maximum_filter
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.signed_distance import interpolate_volume, mask_near_points
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.segmentation.planned_cut import PlannedCut

_MAX_SPACING_MM = 0.7
# Fine near the rim, where a fraction of a millimetre decides; no step skips a vault's bone.
_PATH_STEPS_MM = np.r_[np.arange(0.5, 6, 0.7), np.arange(6, 16, 1.2), np.arange(16, 60, 3)]
_CUT_SEARCH_SPACING_MM = 3.0
_PROBE_STEP_MM = 0.1
_PROBE_DEPTHS_MM = np.arange(-4, 25, _PROBE_STEP_MM)


def _subdivide_voxels(occupancy: Volume) -> Volume:
    """Split coarse voxels, as distances are measured to the points of their surface."""
    subdivisions = np.ceil(occupancy.grid.spacing_kji_mm / _MAX_SPACING_MM).astype(int)
    if subdivisions.max() == 1:
        return occupancy
    counts = (np.array(occupancy.array_kji.shape) - 1) * subdivisions + 1
    ijk_to_mm = occupancy.ijk_to_mm @ build_affine(np.diag(1 / subdivisions[::-1]))
    occupancy = resample_volume(occupancy, Grid(tuple(counts.tolist()), ijk_to_mm))
    occupancy.array_kji[occupancy.array_kji == 0.5] = 0.501
    return occupancy


def _apply_exact_cut(remaining: Volume, cut: PlannedCut) -> Volume:
    """Return `remaining` on fine voxels, with the cut itself in place of its voxelised face."""
    is_near = apply_maximum_filter(apply_maximum_filter(remaining.array_kji > 0.5, True), True)
    intact_kji = cut.intact_occupancy.crop_to_grid(remaining.grid).array_kji
    extended = Volume(np.where(is_near, intact_kji, remaining.array_kji), remaining.ijk_to_mm)
    fine = _subdivide_voxels(extended)
    coarse = Grid.from_points(fine.grid.corners_mm, _CUT_SEARCH_SPACING_MM, _CUT_SEARCH_SPACING_MM)
    bone_mm = Volume(is_near, remaining.ijk_to_mm).get_foreground_points_mm(100_000)
    coarse_depths_mm = cut.sample_depths_mm(
        coarse, mask_near_points(bone_mm, coarse, _CUT_SEARCH_SPACING_MM)
    ).clip(-3 * _CUT_SEARCH_SPACING_MM)
    is_needed = resample_volume(Volume(coarse_depths_mm, coarse.ijk_to_mm), fine.grid).array_kji
    is_needed = (is_needed > -_CUT_SEARCH_SPACING_MM) & (fine.array_kji > 0)
    outside_kji = 0.5 - cut.sample_depths_mm(fine.grid, is_needed) / (2 * _MAX_SPACING_MM)
    return Volume(np.minimum(fine.array_kji, outside_kji.clip(0)), fine.ijk_to_mm)


@dataclass(frozen=True)
class HostBone:
    occupancy: Volume
    """The whole bone. Its surface lies where linear interpolation gives 0.5."""
    bounding_points_mm: np.ndarray
    """Points whose bounding box contains the relevant part of that surface."""
    cut: PlannedCut | None = None
    """Within that box, it replaces the voxelised face of the resection."""

    @cached_property
    def _local_occupancy(self) -> Volume:
        cropped = self.occupancy.crop(
            self.occupancy.grid.get_bounding_box(self.bounding_points_mm, 5.0)
        )
        return _apply_exact_cut(cropped, self.cut) if self.cut else _subdivide_voxels(cropped)

    @cached_property
    def surface(self) -> Mesh:
        return extract_contour(self._local_occupancy)

    @cached_property
    def _locator(self) -> SurfaceLocator:
        return SurfaceLocator(self.surface)

    def resample_occupancy(self, grid: Grid) -> Volume:
        occupancy = resample_volume(self.occupancy, grid)
        if self.cut:
            local_kji = resample_volume(self._local_occupancy, grid, -1).array_kji
            np.copyto(occupancy.array_kji, local_kji, where=local_kji >= 0)
        return occupancy

    def contains(self, points_mm: np.ndarray) -> np.ndarray:
        """Return whether each of (..., 3) points lies in bone."""
        values = interpolate_volume(self.occupancy, points_mm)
        if self.cut:
            local = self._local_occupancy
            indices_kji = local.grid.to_indices_kji(points_mm)
            is_local = ((indices_kji > 0) & (indices_kji + 1 < local.array_kji.shape)).all(-1)
            values[is_local] = interpolate_volume(local, points_mm[is_local])
        return values > 0.5

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(
            np.r_[self.surface.vertices, self.surface.triangle_centres],
            48,
            compact_nodes=False,
            balanced_tree=False,
        )

    def measure_distances_mm(self, points_mm: np.ndarray, max_distance_mm: float) -> np.ndarray:
        """Return the distances to the bone's surface, clipped to `max_distance_mm`."""
        distances_mm = self._tree.query(
            points_mm, distance_upper_bound=max_distance_mm, workers=-1
        )[0]
        return distances_mm.clip(max=max_distance_mm)

    def find_nearest_points_mm(self, points_mm: np.ndarray) -> np.ndarray:
        return self._tree.data[self._tree.query(points_mm)[1]]

    def compute_signed_distances_mm(
        self, grid: Grid, is_needed_kji: np.ndarray, max_distance_mm: float
    ) -> np.ndarray:
        """Return distances on `grid`, negative in bone; only their sign outside `is_needed_kji`."""
        is_bone = self.resample_occupancy(grid).array_kji > 0.5
        signed_mm = np.where(is_bone, np.float32(-0.5), np.float32(max_distance_mm))
        band = is_needed_kji & mask_near_points(self.surface.vertices, grid, max_distance_mm + 0.3)
        distances_mm = self.measure_distances_mm(
            Volume(band, grid.ijk_to_mm).get_foreground_points_mm(), max_distance_mm
        )
        signed_mm[band] = np.copysign(distances_mm, signed_mm[band])
        return signed_mm

    def is_blocked(self, points_mm: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """Return whether bone lies along `direction` from each point."""
        mask_kji, to_kji = self.occupancy.array_kji, self.occupancy.grid.to_indices_kji
        starts = to_kji(points_mm) + 0.5
        step = to_kji(direction) - to_kji(np.zeros(3))
        k, j, i = (
            (starts[:, axis, None] + _PATH_STEPS_MM * step[axis]).astype(np.intp).clip(0, size - 1)
            for axis, size in enumerate(mask_kji.shape)
        )
        return (mask_kji[k, j, i] > 0.5).any(1)

    def measure_thickness_mm(
        self, points_mm: np.ndarray, outward_normals: np.ndarray
    ) -> np.ndarray:
        """Return the thickness of the first layer of bone under (N, 3) points on or near it."""
        is_bone = self.contains(
            points_mm[:, None] - _PROBE_DEPTHS_MM[:, None] * outward_normals[:, None]
        )
        has_entered = np.logical_or.accumulate(is_bone, 1)
        has_left = np.logical_or.accumulate(has_entered & ~is_bone, 1)
        starts_nearby = has_entered[:, np.searchsorted(_PROBE_DEPTHS_MM, -_PROBE_DEPTHS_MM[0])]
        return _PROBE_STEP_MM * (has_entered & ~has_left).sum(1) * starts_nearby

    def measure_penetration_mm(self, points_mm: np.ndarray) -> float:
        """Return the maximum depth of (..., 3) points inside the bone."""
        inside_mm = points_mm[self.contains(points_mm)]
        if not len(inside_mm):
            return 0.0
        return float(
            self._locator.find_closest(inside_mm[:: len(inside_mm) // 5000 + 1]).distances.max()
        )

    def measure_path_penetration_mm(self, points_mm: np.ndarray, direction: np.ndarray) -> float:
        """Return the maximum depth in bone while the points move along `direction`."""
        return self.measure_penetration_mm(points_mm[:, None] + _PATH_STEPS_MM[:, None] * direction)
