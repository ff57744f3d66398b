"""Where a scan's edges cut the bone. What lies beyond them is unknown, not missing."""

from dataclasses import dataclass

import numpy as np

from cranioshape.atlas.anatomy import Anatomy
from cranioshape.atlas.registration import AtlasRegistration
from cranioshape.geometry.volume import Grid, Volume


@dataclass(frozen=True)
class ScanExtent:
    grid: Grid
    bounds_kji: np.ndarray
    """(2, 3): the first and last indices of the bone; infinite where the scan goes on past it."""

    @classmethod
    def from_bone(
        cls, bone_lps: Volume, anatomy: Anatomy, registration: AtlasRegistration
    ) -> "ScanExtent":
        grid = bone_lps.grid
        bounds_kji = np.array([(axis.start, axis.stop - 1) for axis in bone_lps.foreground_box]).T
        is_edge = np.array([bounds_kji[0] <= 0, bounds_kji[1] >= np.array(grid.shape_kji) - 1])
        if anatomy.has_cranial_cavity:
            # A scan that stops at the orbits is often padded, so that its edge is not the grid's.
            superior_kji = (registration.lps_to_upright @ grid.ijk_to_mm)[2, 2::-1]
            axis = np.abs(superior_kji / grid.spacing_kji_mm).argmax()
            is_edge[int(superior_kji[axis] < 0), axis] = True
        return cls(grid, np.where(is_edge, bounds_kji, [[-np.inf], [np.inf]]))

    def measure_depths_mm(self, points_lps_mm: np.ndarray) -> np.ndarray:
        """Return how far (N, 3) points lie inside those edges; negative beyond them."""
        indices_kji = self.grid.to_indices_kji(points_lps_mm)
        depths_kji = np.minimum(indices_kji - self.bounds_kji[0], self.bounds_kji[1] - indices_kji)
        return (depths_kji * self.grid.spacing_kji_mm).min(1)
