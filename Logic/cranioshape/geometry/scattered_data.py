"""Smooth fields from values at scattered points. Lengths are in mm, on isotropic grids."""

import numpy as np
from scipy import ndimage

from cranioshape.geometry.morphology import apply_maximum_filter
from cranioshape.geometry.signed_distance import interpolate_volume
from cranioshape.geometry.volume import Grid, Volume

_ENCLOSING_PASS_COUNT, _UNDILATED_PASS_COUNT = 10, 5
_ENCLOSING_TOLERANCE_MM = 0.04


def blur_array(array_kji: np.ndarray, grid: Grid, blur_mm: float) -> np.ndarray:
    return ndimage.gaussian_filter(array_kji, blur_mm / grid.spacing_kji_mm[0], output=np.float32)


def _find_flat_indices(points_mm: np.ndarray, grid: Grid) -> np.ndarray:
    indices_kji = np.rint(grid.to_indices_kji(points_mm)).astype(np.intp)
    return np.ravel_multi_index(tuple(indices_kji.T), grid.shape_kji, mode="clip")


def average_point_values(
    points_mm: np.ndarray, values: np.ndarray, grid: Grid, blur_mm: float, fade: float = 0.02
) -> Volume:
    """Return the Gaussian-weighted mean of the (N,) `values` around each voxel.

    Args:
        fade: The mean tends to 0 where the points' density is below this fraction of its maximum.
    """
    flat_indices, size = _find_flat_indices(points_mm, grid), int(np.prod(grid.shape_kji))
    sums_kji, counts_kji = (
        blur_array(np.bincount(flat_indices, weights, size).reshape(grid.shape_kji), grid, blur_mm)
        for weights in (values, np.ones(len(values)))
    )
    return Volume(sums_kji / np.hypot(counts_kji, fade * counts_kji.max() + 1e-12), grid.ijk_to_mm)


def fit_zero_level(field_mm: Volume, points_mm: np.ndarray, blur_mm: float) -> Volume:
    """Shift a distance field smoothly, so that it is zero on average at `points_mm`."""
    values_mm = interpolate_volume(field_mm, points_mm)
    shifts_mm = average_point_values(points_mm, values_mm, field_mm.grid, blur_mm)
    return Volume(field_mm.array_kji - shifts_mm.array_kji, field_mm.ijk_to_mm)


def enclose_points(field_mm: Volume, points_mm: np.ndarray, blur_mm: float) -> Volume:
    """Lower a distance field smoothly, until it is not positive at any of `points_mm`."""
    grid, field_mm = field_mm.grid, Volume(field_mm.array_kji.copy(), field_mm.ijk_to_mm)
    radius = round(blur_mm / grid.spacing_kji_mm[0])
    for pass_index in range(_ENCLOSING_PASS_COUNT):
        excess_mm = interpolate_volume(field_mm, points_mm)
        is_outside = excess_mm > _ENCLOSING_TOLERANCE_MM
        if not is_outside.any():
            break
        points_mm, shifts_kji = points_mm[is_outside], np.zeros(grid.shape_kji, np.float32)
        np.maximum.at(
            shifts_kji.ravel(), _find_flat_indices(points_mm, grid), excess_mm[is_outside]
        )
        # Undilated shifts overshoot less beside a projection, but would follow coarse steps.
        for _ in range(radius if radius > 1 or pass_index >= _UNDILATED_PASS_COUNT else 0):
            shifts_kji = apply_maximum_filter(shifts_kji, include_diagonals=True)
        field_mm.array_kji[:] -= blur_array(shifts_kji, grid, blur_mm)
    return field_mm
