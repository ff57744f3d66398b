"""Smooth surfaces that enclose the remaining bone, so that a part does not copy its voxels."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage
from scipy.special import ndtri

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.morphology import sum_blocks
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.resampling_cache import CachedResampler
from cranioshape.geometry.scattered_data import (
    average_point_values,
    blur_array,
    enclose_points,
    fit_zero_level,
)
from cranioshape.geometry.signed_distance import accumulate_along_k, interpolate_volume
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.geometry.voxelising import voxelise
from cranioshape.implant.host_bone import HostBone
from cranioshape.segmentation.planned_cut import PlannedCut

ENVELOPE_SPACING_MM = 1.2
_BLUR_PER_PIXEL, _BLUR_PER_SLICE = 1.4, 0.7
# Distances saturate at 3.7 times the blur.
_MIN_FRACTION = 1e-4
_FREE_MM = 4.0
_MIN_CUT_WEIGHT = 0.02
_PATH_STEPS_MM = np.r_[0:8:1.0, 8:50:2.0]


@dataclass(frozen=True)
class Rim:
    """Where the missing bone meets the remaining bone."""

    points_mm: np.ndarray
    """(N, 3)."""
    is_planned: np.ndarray
    """(N,): whether a point lies on a planned cut."""
    cut_points_mm: np.ndarray
    """(M, 3): a sample of the planned points."""
    cut_normals: np.ndarray
    """(M, 3) there, into the defect."""


@dataclass(frozen=True)
class Envelope:
    """Two distance fields that are negative in all bone. A part may lie where either is positive.

    The wall separates the defect from the bone around it, and continues beyond that bone's
    thickness. The cover is the surface of the remaining and the missing bone together.
    """

    host_bone: HostBone
    missing_surface: Mesh
    rim: Rim
    grid: Grid

    @property
    def blur_mm(self) -> float:
        sizes_mm = self.host_bone.occupancy.grid.spacing_kji_mm.tolist()
        return max(
            ENVELOPE_SPACING_MM, _BLUR_PER_PIXEL * min(sizes_mm), _BLUR_PER_SLICE * max(sizes_mm)
        )

    @cached_property
    def _blurred_occupancies(self) -> list[np.ndarray]:
        """Of the remaining bone, and of that together with the missing bone."""
        fine = Grid(
            tuple(2 * size for size in self.grid.shape_kji),
            self.grid.ijk_to_mm @ build_affine(np.eye(3) / 2, -0.25),
        )
        bone_kji = scanned_kji = self.host_bone.resample_occupancy(fine).array_kji
        if self.host_bone.cut:
            scanned_kji = resample_volume(self.host_bone.occupancy, fine).array_kji
        restored_kji = scanned_kji + voxelise(self.missing_surface, fine).array_kji
        return [
            blur_array(sum_blocks(occupancy_kji) / 8, self.grid, self.blur_mm)
            for occupancy_kji in (bone_kji, restored_kji.clip(bone_kji, 1))
        ]

    def _convert_to_distances(self, fractions_kji: np.ndarray) -> Volume:
        """Return the distances from a flat boundary whose blurred step has `fractions_kji`."""
        quantiles_kji = ndtri(fractions_kji.clip(_MIN_FRACTION, 1 - _MIN_FRACTION))
        return Volume(np.float32(self.blur_mm) * quantiles_kji, self.grid.ijk_to_mm)

    def _blend_planned_cut(self, wall_mm: Volume, cut: PlannedCut) -> None:
        """Replace `wall_mm` by the cut's signed distance, around the planned parts of the rim."""
        weights_kji = self._cut_weights.array_kji
        is_near = weights_kji > _MIN_CUT_WEIGHT
        depths_mm = cut.sample_depths_mm(self.grid, is_near)[is_near]
        wall_mm.array_kji[is_near] += weights_kji[is_near] * (
            depths_mm - wall_mm.array_kji[is_near]
        )

    @cached_property
    def _cut_weights(self) -> Volume:
        blur_mm = max(1.6 * ENVELOPE_SPACING_MM, self.blur_mm)
        return average_point_values(
            self.rim.points_mm, self.rim.is_planned, self.grid, blur_mm, fade=2e-3
        )

    @cached_property
    def wall_mm(self) -> Volume:
        # The blurred ratio of missing to all bone does not depend on the bone's thickness.
        bone_kji, restored_kji = self._blurred_occupancies
        wall_mm = self._convert_to_distances(1 - bone_kji / (restored_kji + _MIN_FRACTION))
        contact_mm = self.host_bone.find_nearest_points_mm(self.rim.points_mm[::2])
        wall_mm = fit_zero_level(wall_mm, contact_mm, 1.5 * self.blur_mm)
        if self.host_bone.cut and self.rim.is_planned.any():
            self._blend_planned_cut(wall_mm, self.host_bone.cut)
        return enclose_points(wall_mm, self.host_bone.surface.vertices, self.blur_mm)

    @cached_property
    def _restored_mm(self) -> Volume:
        return self._convert_to_distances(1 - self._blurred_occupancies[1])

    @cached_property
    def _surface_points_mm(self) -> np.ndarray:
        return np.r_[self.host_bone.surface.vertices, self.missing_surface.vertices]

    @cached_property
    def cover_mm(self) -> Volume:
        return enclose_points(self._restored_mm, self._surface_points_mm, self.blur_mm)

    @cached_property
    def mean_surface_mm(self) -> Volume:
        """Like `cover_mm`, but through the middle of the voxel steps instead of over them."""
        points_mm = self._surface_points_mm
        is_exposed = np.abs(interpolate_volume(self.wall_mm, points_mm)) > self.blur_mm
        return fit_zero_level(self._restored_mm, points_mm[is_exposed], 1.5 * self.blur_mm)

    def is_beside_cut(self, points_mm: np.ndarray) -> np.ndarray:
        """Return whether the wall at each of (N, 3) points is that of a planned cut alone."""
        return interpolate_volume(self._cut_weights, points_mm) > 0.98

    def measure_path_distances_mm(self, points_mm: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """Return how near each of (N, 3) points comes to the envelope along `direction`."""
        paths_mm = points_mm[:, None] + _PATH_STEPS_MM[:, None] * direction
        indices_kji = np.moveaxis(self.grid.to_indices_kji(paths_mm), -1, 0)
        wall_mm, cover_mm = (
            ndimage.map_coordinates(field_mm.array_kji, indices_kji, order=1, cval=_FREE_MM)
            for field_mm in (self.wall_mm, self.cover_mm)
        )
        return np.maximum(wall_mm, cover_mm).min(1)

    @cached_property
    def _resamplers(self) -> list[CachedResampler]:
        return [CachedResampler(field_mm, _FREE_MM) for field_mm in (self.wall_mm, self.cover_mm)]

    def compute_free_space_mm(self, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances from the envelope on `grid`, and their minima ahead along k."""
        wall_mm, cover_mm = (resampler.resample(grid) for resampler in self._resamplers)
        free_space_mm, is_wall = np.maximum(wall_mm, cover_mm), wall_mm > cover_mm
        # The minimum along k may lie between two layers, where the fields cross. If it were taken
        # from the layers alone, a trimmed wall would be fluted.
        below = np.flatnonzero(is_wall[:-1] != is_wall[1:])
        walls_mm, covers_mm = (
            field_mm.take([below, below + field_mm[0].size]) for field_mm in (wall_mm, cover_mm)
        )
        differences_mm = walls_mm - covers_mm
        fractions = differences_mm[0] / (differences_mm[0] - differences_mm[1])
        crossings_mm = walls_mm[0] + fractions * (walls_mm[1] - walls_mm[0])
        minima_mm = free_space_mm.copy()
        minima_mm.put(below, np.minimum(minima_mm.take(below), crossings_mm))
        return free_space_mm, accumulate_along_k(np.minimum, minima_mm[::-1])[::-1]
