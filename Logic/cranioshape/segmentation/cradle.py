"""Detect a cradle, headrest or table that touches the head.

Skin covers every bone, whereas a support borders the surrounding air. Both are told apart along
rays from the centre of the head, on a grid of 1 mm voxels.
"""

import numpy as np

from cranioshape.atlas.regions import AIR_FILLED_REGIONS, is_in_regions
from cranioshape.geometry.mesh import normalize_vectors
from cranioshape.geometry.morphology import ConnectedComponents, dilate
from cranioshape.geometry.volume import Volume
from cranioshape.segmentation.localization import AIR_HU
from cranioshape.segmentation.separation import compute_watershed

_OUTWARD_MM, _INWARD_MM = np.arange(1, 31), np.arange(36)
# Partial volume between a dense shell and air gives up to 2 mm with the values of soft tissue.
_MAX_AIR_DISTANCE_MM, _MIN_SKIN_MM = 3, 3
# Exposed teeth and nasal bones are smaller.
_MIN_SURFACE_VOXELS = 800
# A support is flat or concave, so some rays that cross it miss the bone behind it.
_MIN_SEPARATED_FRACTION = 0.4
_CENTRE_RADIUS_MM, _MAX_EDGE_MM = 20, 12


def _sample_rays(
    hu_kji: np.ndarray, starts_kji: np.ndarray, directions_kji: np.ndarray, steps_mm: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, S) values and flat indices of the nearest voxels along N rays."""
    points_kji = starts_kji[:, None] + steps_mm[:, None] * directions_kji[:, None]
    indices_kji = tuple(np.moveaxis(np.rint(points_kji).astype(int), -1, 0))
    flat_indices = np.ravel_multi_index(indices_kji, hu_kji.shape, mode="clip")
    return hu_kji.ravel()[flat_indices], flat_indices


def _find_exposed_surface(
    hu_atlas: Volume, threshold_hu: float, centre_kji: np.ndarray
) -> np.ndarray:
    """Return the mask of dense voxels with air, and then no skin, on their outer side."""
    hu_kji = hu_atlas.array_kji
    points_kji = np.argwhere((hu_kji > threshold_hu) & dilate(hu_kji < AIR_HU, 2))
    atlas_mm = hu_atlas.grid.to_positions_mm(points_kji)
    # Where padding truncates these regions, their walls border the surrounding air too.
    points_kji = points_kji[~is_in_regions(AIR_FILLED_REGIONS, atlas_mm)]
    directions_kji = normalize_vectors(points_kji - centre_kji)
    outward_hu = _sample_rays(hu_kji, points_kji, directions_kji, _OUTWARD_MM)[0]
    is_soft_tissue = (outward_hu > AIR_HU / 2) & (outward_hu <= threshold_hu)
    windows = np.lib.stride_tricks.sliding_window_view(is_soft_tissue, _MIN_SKIN_MM, axis=1)
    is_exposed = (outward_hu[:, :_MAX_AIR_DISTANCE_MM] < AIR_HU).any(1) & ~windows.all(2).any(1)
    surface_kji = np.zeros(hu_kji.shape, bool)
    surface_kji[*points_kji[is_exposed].T] = True
    return surface_kji


def _complete_cradle(
    hu_kji: np.ndarray, threshold_hu: float, cradle_kji: np.ndarray, behind_kji: np.ndarray
) -> np.ndarray:
    """Extend `cradle_kji` to its edges, which rays miss, by a watershed against the bone."""
    nearby_kji = dilate(cradle_kji, _MAX_EDGE_MM)
    dense_kji = dilate(nearby_kji, 1) & (hu_kji > threshold_hu)
    is_bone = (~nearby_kji | behind_kji & ~dilate(cradle_kji, 2))[dense_kji]
    seeds = np.where(cradle_kji[dense_kji], 1, 2 * is_bone)
    return compute_watershed(dense_kji, hu_kji, seeds) == 1


def find_cradle(
    hu_atlas: Volume, threshold_hu: float, centre_kji: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the supports, and of dense surfaces without skin that were not separable.

    Args:
        hu_atlas: The CT in the frame of the skull's atlas, with NaN beyond the scan.
        centre_kji: A point inside the cranium, or inside the dental arch.
    """
    hu_kji = hu_atlas.array_kji
    cradle_kji, behind_kji, unresolved_kji = np.zeros((3, *hu_kji.shape), bool)
    start_kji = (centre_kji - _CENTRE_RADIUS_MM).astype(int).clip(0)
    centre_hu = hu_kji[tuple(map(slice, start_kji, start_kji + 2 * _CENTRE_RADIUS_MM))]
    # A dry specimen has no skin.
    if ((centre_hu > AIR_HU / 2) & (centre_hu <= threshold_hu)).sum() <= 0.1 * centre_hu.size:
        return cradle_kji, unresolved_kji
    surfaces = ConnectedComponents(_find_exposed_surface(hu_atlas, threshold_hu, centre_kji))
    for label in np.flatnonzero(surfaces.sizes >= _MIN_SURFACE_VOXELS):
        flat_indices = surfaces.flat_indices[surfaces.labels == label]
        points_kji = np.stack(np.unravel_index(flat_indices, hu_kji.shape), 1)
        inward_hu, inward_indices = _sample_rays(
            hu_kji, points_kji, normalize_vectors(points_kji - centre_kji), -_INWARD_MM
        )
        is_dense = inward_hu > threshold_hu
        is_first_wall = np.logical_and.accumulate(is_dense, axis=1)
        # Bone under a thin scalp has only brain behind it; a support has air, or the skull.
        is_separated = ((is_dense | (inward_hu < AIR_HU)) & ~is_first_wall).any(1)
        if is_separated.mean() < _MIN_SEPARATED_FRACTION:
            unresolved_kji.flat[flat_indices] = True
            continue
        # Where the scalp is too thin to resolve, the first wall includes the skull.
        thickness_mm = np.median(is_first_wall[is_separated].sum(1))
        cradle_kji.flat[inward_indices[is_first_wall & (thickness_mm - 1 > _INWARD_MM)]] = True
        cradle_kji.flat[flat_indices] = True
        is_behind = is_dense & ~is_first_wall
        is_behind[~is_separated] = is_dense[~is_separated] & (thickness_mm + 3 < _INWARD_MM)
        behind_kji.flat[inward_indices[is_behind]] = True
    if cradle_kji.any():
        cradle_kji = _complete_cradle(hu_kji, threshold_hu, cradle_kji, behind_kji)
    return cradle_kji, unresolved_kji
