"""Measure the streak artifacts of metal.

A streak points at its metal and ends with the slices of that metal, which anatomy does not. Bright
and dark streaks occur together. Only the dark ones are measured, as bone is bright too.
"""

import numpy as np

from cranioshape.geometry.mesh import build_orthonormal_frames, normalize_vectors
from cranioshape.geometry.morphology import ConnectedComponents, dilate
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.signed_distance import interpolate_volume
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Grid, Volume

_MAX_DISTANCE_MM, _MARGIN_MM = 6, 18
_MAX_SOURCE_COUNT = 20
_ALONG_MM, _FLANKS_MM = np.linspace(-8, 8, 5), np.array([2.0, 4, 7, 10])
_INWARD_FRACTIONS = np.linspace(0.2, 0.8, 7)
# Darker than fat. A bright streak of that amplitude reaches the bone threshold.
_MAX_DARK_HU, _MIN_FLANK_HU = -160, -60
_MAX_AIR_HU = -800


def _is_dark_line(ct: Volume, points_mm: np.ndarray, source_mm: np.ndarray) -> np.ndarray:
    """Return whether a dark line between tissue runs from `source_mm` through each point.

    The slices of the scan are planes of constant z.
    """
    directions = normalize_vectors((points_mm - source_mm) * [1, 1, 0])
    lateral_directions, line_mm = (
        np.cross([0, 0, 1], directions),
        points_mm + _ALONG_MM[:, None, None] * directions,
    )
    # Medians ignore bone that the line crosses.
    is_line = np.median(interpolate_volume(ct, line_mm), axis=0) < _MAX_DARK_HU
    # Unlike an air cell, a streak is at least as strong nearer to its metal.
    inward_mm = points_mm - _INWARD_FRACTIONS[:, None, None] * (points_mm - source_mm) * [1, 1, 0]
    is_line &= np.median(interpolate_volume(ct, inward_mm), axis=0) < _MAX_DARK_HU
    for side in (-1, 1):
        offsets_mm = side * _FLANKS_MM[:, None, None, None] * lateral_directions[is_line]
        flanks_hu = np.median(interpolate_volume(ct, line_mm[:, is_line] + offsets_mm), axis=1)
        is_line[is_line] = flanks_hu.max(0) > _MIN_FLANK_HU
    return is_line


def measure_streaks_mm3(ct: Volume, metal: Volume, surface_mm: np.ndarray) -> float:
    """Return the volume of dark streaks within 6 mm of the (N, 3) points `surface_mm`."""
    # The rows of the inverse affine are the normals of the scan's three families of planes.
    normals = normalize_vectors(np.linalg.inv(ct.ijk_to_mm)[:3, :3])
    axes = build_orthonormal_frames(normals[np.abs(normals[:, 2]).argmax()])
    ct, surface_mm, metal_mm = (
        ct.apply_transform(build_affine(axes)),
        surface_mm @ axes.T,
        metal.get_foreground_points_mm() @ axes.T,
    )
    slice_mm = np.abs(ct.ijk_to_mm[2, :3]).max()
    grid = Grid.from_points(surface_mm, 1.0, _MARGIN_MM)
    hu = resample_volume(ct, grid, fill_value=-1000)
    near_kji = np.zeros(grid.shape_kji, bool)
    near_kji[*grid.find_voxel_indices(surface_mm).T] = True
    is_dark_kji, is_air_kji = hu.array_kji < _MAX_DARK_HU, hu.array_kji < _MAX_AIR_HU
    near_kji = dilate(near_kji, _MAX_DISTANCE_MM) & is_dark_kji

    components, streaks_kji = ConnectedComponents(metal.array_kji), np.zeros_like(near_kji)
    for label in np.argsort(-components.sizes)[:-1][:_MAX_SOURCE_COUNT]:
        source_mm = metal_mm[components.labels == label]
        range_mm = np.quantile(source_mm[:, 2], [0, 1]) + np.array([-1, 1]) * (slice_mm + 1)
        first, last = (
            np.rint(range_mm - grid.ijk_to_mm[2, 3]).astype(int).clip(0, len(near_kji) - 1)
        )
        slab = slice(first, last + 1)
        candidates_kji = np.zeros_like(near_kji)
        candidates_kji[slab] = near_kji[slab] & ~is_dark_kji[first] & ~is_dark_kji[last]
        if not candidates_kji.any():
            continue
        # Anatomical air continues beyond the slab, and partial volume surrounds it.
        air, ends_kji = ConnectedComponents(is_air_kji[slab]), np.zeros_like(near_kji[slab])
        ends_kji[[0, -1]] = True
        candidates_kji[slab] &= ~dilate(air.build_mask(air.compute_fractions_in(ends_kji) > 0), 2)
        points_mm = Volume(candidates_kji, grid.ijk_to_mm).get_foreground_points_mm()
        streaks_kji[candidates_kji] |= _is_dark_line(ct, points_mm, source_mm.mean(0))
    return float(streaks_kji.sum())
