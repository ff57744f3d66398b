"""A region in which the user states that bone is missing, as the estimator reads it."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from cranioshape.atlas.anatomy import SPACING_MM
from cranioshape.geometry.resampling import compute_occupancy
from cranioshape.geometry.volume import Grid, Volume

_DILATION_MM = 8.0
_MIN_INSIDE_FRACTION = 0.1


@dataclass(frozen=True)
class FillRegion:
    masks_lps: tuple[tuple[Volume, float], ...]
    """The region is the union of these masks, on any grids, each with its margin in mm."""
    is_exclusive: bool = False
    """Whether nothing outside the region is filled."""

    def compute_occupancy(self, grid: Grid) -> np.ndarray:
        """Return the fraction of each voxel of an anatomy's `grid` that lies in the region."""
        union_kji = np.zeros(grid.shape_kji, np.float32)
        for mask, margin_mm in self.masks_lps:
            fractions_kji = compute_occupancy(mask, grid).array_kji
            radius_mm = margin_mm * SPACING_MM / grid.spacing_kji_mm.mean()
            union_kji = np.maximum(union_kji, _dilate_occupancy(fractions_kji, radius_mm))
        return union_kji

    def compute_mask(self, grid: Grid) -> np.ndarray:
        return self.compute_occupancy(grid) > _MIN_INSIDE_FRACTION


def _dilate_occupancy(
    fractions_kji: np.ndarray, radius_mm: float, is_barrier: np.ndarray | None = None
) -> np.ndarray:
    """Dilate by `radius_mm` in the atlas frame, but not to where `is_barrier` is nearer."""
    is_inside = fractions_kji > min(0.5, fractions_kji.max() / 2)
    if not radius_mm or not is_inside.any():
        return fractions_kji
    padding = 2 * int(radius_mm / SPACING_MM + 1)
    box = tuple(
        slice(max(axis.start - padding, 0), axis.stop + padding)
        for axis in Volume(is_inside, np.eye(4)).foreground_box
    )
    # The region's surface lies half a voxel beyond its voxels' centres.
    limit_mm = radius_mm + SPACING_MM / 2
    if is_barrier is not None and is_barrier[box].any():
        limit_mm = ndimage.distance_transform_edt(~is_barrier[box], SPACING_MM).clip(max=limit_mm)
    depth_mm = limit_mm - ndimage.distance_transform_edt(~is_inside[box], SPACING_MM)
    dilated_kji = fractions_kji.copy()
    margin_kji = (0.5 + depth_mm / SPACING_MM).clip(0, 1)
    dilated_kji[box] = np.maximum(fractions_kji[box], margin_kji)
    return dilated_kji


def compute_region_input(region: FillRegion, observed_lps: Volume) -> np.ndarray:
    """Return the estimator's region channel, on the grid of the occupancy `observed_lps`.

    A region is often the removed bone's own voxels, whose shape must not inform the estimate. So
    it is dilated wherever it is nearer than the remaining bone, which leaves the rim in place.
    """
    fractions_kji = region.compute_occupancy(observed_lps.grid)
    return _dilate_occupancy(fractions_kji, _DILATION_MM, observed_lps.array_kji > 0.5)
