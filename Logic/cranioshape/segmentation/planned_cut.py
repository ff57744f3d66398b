"""The surface of a planned resection itself, which the bone's voxels only approximate."""

from dataclasses import dataclass, replace

import numpy as np

from cranioshape.geometry.mesh import Mesh, normalize_vectors
from cranioshape.geometry.signed_distance import interpolate_volume
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.segmentation.cut_shapes import CutPlane, CutShape, PlanesCut

_LATTICE_SPACING_MM = 1.0
_GRADIENT_STEP_MM = 0.2


@dataclass(frozen=True)
class PlannedCut:
    """The wall of the hole that remains. A blade's kerf lies inside it."""

    region: Mesh | Volume
    """The user's region, with a markup converted to a mask."""
    shape: CutShape
    margin_mm: float
    intact_occupancy: Volume
    """The uncut bone. Its surface lies at 0.5."""
    bounding_points_mm: np.ndarray
    """Points whose bounding box contains the region and its margin."""

    @property
    def planes(self) -> tuple[CutPlane, ...]:
        """The cutting planes, moved by the margin. Other kinds of region have none."""
        return tuple(
            replace(
                plane,
                origin_mm=plane.origin_mm - self.margin_mm * plane.normal,
                section_mm=plane.section_mm - self.margin_mm * plane.normal,
            )
            for plane in (self.shape.planes if isinstance(self.shape, PlanesCut) else ())
        )

    def compute_depths_mm(self, points_mm: np.ndarray) -> np.ndarray:
        """Return the signed distances of (N, 3) points, positive in the removed space."""
        return self.shape.compute_depths_mm(np.asarray(points_mm, float)) + self.margin_mm

    def compute_normals(self, points_mm: np.ndarray) -> np.ndarray:
        """Return the (N, 3) unit vectors along which the depth increases."""
        steps_mm = _GRADIENT_STEP_MM * np.r_[np.zeros((1, 3)), np.eye(3)]
        depths_mm = self.compute_depths_mm((points_mm[:, None] + steps_mm).reshape(-1, 3))
        depths_mm = depths_mm.reshape(-1, 4)
        return normalize_vectors(depths_mm[:, 1:] - depths_mm[:, :1])

    def interpolate_depths_mm(self, points_mm: np.ndarray) -> np.ndarray:
        """Return the depths through a 1 mm lattice, which is faster if `points_mm` are denser."""
        if not len(points_mm):
            return np.zeros(0)
        grid = Grid.from_points(np.floor(points_mm), _LATTICE_SPACING_MM, _LATTICE_SPACING_MM)
        is_needed_kji = np.zeros(grid.shape_kji, bool)
        is_needed_kji[*grid.to_indices_kji(points_mm).astype(int).T] = True
        for axis in range(3):
            is_needed_kji |= np.roll(is_needed_kji, 1, axis)
        depths_kji = np.zeros(grid.shape_kji, np.float32)
        depths_kji[is_needed_kji] = self.compute_depths_mm(
            Volume(is_needed_kji, grid.ijk_to_mm).get_foreground_points_mm()
        )
        return interpolate_volume(Volume(depths_kji, grid.ijk_to_mm), points_mm)

    def sample_depths_mm(self, grid: Grid, is_needed_kji: np.ndarray | None = None) -> np.ndarray:
        """Return the depths on `grid`, with -inf outside `is_needed_kji`."""
        if is_needed_kji is None:
            is_needed_kji = np.ones(grid.shape_kji, bool)
        is_dense = grid.voxel_mm3 < _LATTICE_SPACING_MM**3 / 2
        depths_kji = np.full(grid.shape_kji, -np.inf, np.float32)
        depths_kji[is_needed_kji] = (
            self.interpolate_depths_mm if is_dense else self.compute_depths_mm
        )(Volume(is_needed_kji, grid.ijk_to_mm).get_foreground_points_mm())
        return depths_kji
