"""Bone that a threshold misses: the diploë, and walls thinner than a voxel.

Everything here works on a grid of 1 mm voxels along an atlas's axes.
"""

from itertools import product

import numpy as np
from scipy import ndimage

from cranioshape.geometry.mesh import normalize_vectors
from cranioshape.geometry.morphology import dilate, erode

# Fatty marrow is no darker than this. Sinuses are, and stay open.
_MIN_MARROW_HU = -200
_LINE_DIRECTIONS = normalize_vectors(
    np.array([step for step in product((-1, 0, 1), repeat=3) if step > (0, 0, 0)], float)
)
# Between two tables at least half of the lines end in bone both ways; in a dent, four at most.
_MIN_ENCLOSING_LINE_COUNT = 6

_RAY_STEP_RAD = np.radians(1.0)
MAP_RADIUS = 112
_RADII_MM = np.arange(30.0, 115.0, 0.7)
# A hole without a ridge is closed up to this diameter. Real defects start at 15 mm.
_MAX_EMPTY_HOLE_MM = 9.0
_MAX_FAINT_HOLE_MM = 60.0
_MIN_RIDGE_HU = 45.0
_MIN_WALL_MM = 1.8


def _is_between_bone(
    bone_kji: np.ndarray, points_kji: np.ndarray, lines_kji: np.ndarray, max_span: int
) -> np.ndarray:
    """Return whether the line through each point meets bone on both sides within `max_span`."""
    strides = np.array([bone_kji.shape[1] * bone_kji.shape[2], bone_kji.shape[2], 1])
    flat_indices, lengths = points_kji @ strides, np.zeros(len(points_kji), np.int8)
    for sign in (1, -1):
        is_free = np.ones(len(flat_indices), bool)
        for step in range(1, max_span + 1):
            offsets = np.rint(sign * step * lines_kji).astype(int) @ strides
            is_free &= ~bone_kji.ravel().take(flat_indices + offsets, mode="clip")
            lengths += is_free
    return lengths < max_span


def find_marrow(
    bone_kji: np.ndarray, hu_kji: np.ndarray, radius: int, centre_kji: np.ndarray | None
) -> np.ndarray:
    """Return the spaces inside bone that a ball of `radius` voxels cannot enter.

    Args:
        centre_kji: The centre of the vault, if the bone has one.
    """
    is_tissue_kji = ~bone_kji & (hu_kji > _MIN_MARROW_HU)
    narrow_kji = erode(dilate(bone_kji, radius), radius) & is_tissue_kji
    points_kji = np.argwhere(narrow_kji)
    enclosing_counts = np.sum(
        [_is_between_bone(bone_kji, points_kji, line, 3 * radius + 1) for line in _LINE_DIRECTIONS],
        0,
    )
    core_kji = np.zeros_like(bone_kji)
    core_kji[narrow_kji] = enclosing_counts >= _MIN_ENCLOSING_LINE_COUNT
    # Single voxels are the pits of a rough surface.
    inner_kji = dilate(erode(core_kji | bone_kji, 2) & core_kji, 3)
    marrow_kji = narrow_kji & inner_kji
    if centre_kji is not None:
        # At a defect's rim the ball dips in between the tables; a line across them does not.
        near_kji = dilate(marrow_kji, 3) & is_tissue_kji & ~marrow_kji
        points_kji = np.argwhere(near_kji)
        lines_kji = normalize_vectors(points_kji - centre_kji)
        marrow_kji[near_kji] = _is_between_bone(bone_kji, points_kji, lines_kji, 2 * radius)
    return marrow_kji


def map_to_directions(cells: np.ndarray) -> np.ndarray:
    """Return unit vectors for (..., 2) coordinates on an azimuthal map about the k axis."""
    offsets_rad = (cells - MAP_RADIUS) * _RAY_STEP_RAD
    polar_rad = np.linalg.norm(offsets_rad, axis=-1, keepdims=True)
    return np.concatenate([np.cos(polar_rad), np.sinc(polar_rad / np.pi) * offsets_rad], -1)


def project_to_map(offsets_kji: np.ndarray) -> np.ndarray:
    """The inverse of `map_to_directions`."""
    polar_rad = np.arccos(normalize_vectors(offsets_kji)[..., :1])
    return normalize_vectors(offsets_kji[..., 1:]) * polar_rad / _RAY_STEP_RAD + MAP_RADIUS


def _map_first_wall_mm(
    bone_kji: np.ndarray, centre_kji: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Map the inner and outer radius of each ray's first bone; a large value if it has none."""
    cells = np.moveaxis(np.indices((2 * MAP_RADIUS + 1,) * 2), 0, -1)
    directions_kji = map_to_directions(cells).astype(np.float32)
    inner_mm, outer_mm = np.full((2, *cells.shape[:2]), 2 * _RADII_MM[-1])
    padded_kji = np.pad(bone_kji, 1)
    for radius_mm in _RADII_MM:
        indices_kji = (centre_kji + 1.5 + radius_mm * directions_kji).astype(int)
        hits = padded_kji.ravel()[np.ravel_multi_index(indices_kji.T, padded_kji.shape, "clip").T]
        inner_mm[hits & (inner_mm > radius_mm)] = radius_mm
        outer_mm[hits & (radius_mm < inner_mm + 10)] = radius_mm
    return inner_mm, outer_mm


def _build_quadratic_basis(cells: np.ndarray, centroid: np.ndarray) -> np.ndarray:
    u, v = (cells - centroid).T / 10
    return np.stack([np.ones_like(u), u, v, u * u, u * v, v * v], 1)


def _measure_diameter_mm(points_mm: np.ndarray) -> float:
    return float(np.ptp(points_mm @ _LINE_DIRECTIONS.T, axis=0).max()) + 1


def _fit_patch(
    is_hole: np.ndarray,
    walls_mm: tuple[np.ndarray, np.ndarray],
    hu_kji: np.ndarray,
    centre_kji: np.ndarray,
) -> np.ndarray | None:
    """Return the (N, 3) voxels that close a hole in the ray map, or None if the hole is real."""
    # The nearest rays only graze the hole's wall, so the rim is taken further out.
    is_covered = ndimage.maximum_filter(is_hole, 5)
    is_rim = ndimage.maximum_filter(is_covered, 5) & ~is_covered & (walls_mm[0] <= _RADII_MM[-1])
    cells, rim = np.argwhere(is_hole), np.argwhere(is_rim)
    if len(rim) < 8:
        return None
    centroid, inner_mm, outer_mm = cells.mean(0), walls_mm[0][is_rim], walls_mm[1][is_rim]
    thickness_mm = max(_MIN_WALL_MM, np.quantile(outer_mm - inner_mm, 0.2))
    basis, mid_wall_mm = _build_quadratic_basis(rim, centroid), (inner_mm + outer_mm) / 2
    # A ring does not determine the curvature, so without a penalty the patch would bulge.
    regularization = np.diag([0, 0, 0, 1, 1, 1]) * 0.1 * len(rim)
    coefficients = np.linalg.lstsq(basis.T @ basis + regularization, basis.T @ mid_wall_mm)[0]
    # Rays that graze the skull's base find steps, not holes.
    if np.median(np.abs(basis @ coefficients - mid_wall_mm)) > 1.2:
        return None

    directions_kji = map_to_directions(cells)
    points_kji = (
        centre_kji
        + directions_kji * (_build_quadratic_basis(cells, centroid) @ coefficients)[:, None]
    )
    across_kji = points_kji + np.arange(-6, 7)[:, None, None] * directions_kji
    profiles_hu = ndimage.map_coordinates(hu_kji, np.moveaxis(across_kji, -1, 0), order=1)
    if (
        np.median(profiles_hu[6]) < _MIN_MARROW_HU
        or _measure_diameter_mm(points_kji) > _MAX_FAINT_HOLE_MM
    ):
        return None
    # Thin bone leaves a ridge between brain and scalp. Averaging neighbours tells it from noise.
    corner, size = cells.min(0), np.ptp(cells, axis=0) + 1
    sums = np.zeros((len(profiles_hu) + 1, *size))
    sums[:, *(cells - corner).T] = [*profiles_hu, np.ones(len(cells))]
    sums = ndimage.gaussian_filter(sums, (0, 1.2, 1.2), mode="constant")[:, *(cells - corner).T]
    profiles_hu = sums[:-1] / sums[-1]
    background_hu = np.maximum(profiles_hu[:4].min(0), profiles_hu[-4:].min(0)).clip(30)
    is_empty = np.zeros(tuple(size), bool)
    is_empty[*(cells - corner).T] = profiles_hu[2:-2].max(0) < background_hu + _MIN_RIDGE_HU
    # The rim's blur hides or imitates a ridge, so only the interior is tested.
    is_interior = ndimage.minimum_filter(is_hole, 3)[*cells.T]
    is_empty[*(cells[~is_interior] - corner).T] = False
    is_mostly_empty = is_empty.sum() >= 0.4 * is_interior.sum()
    empty_labels = ndimage.label(is_empty)[0][*(cells - corner).T]
    empty_regions = (
        [empty_labels >= 0]
        if is_mostly_empty
        else [empty_labels == label for label in np.unique(empty_labels[empty_labels > 0])]
    )
    if any(
        _measure_diameter_mm(points_kji[is_region]) > _MAX_EMPTY_HOLE_MM
        for is_region in empty_regions
    ):
        return None

    margin = thickness_mm / 2 + 4
    start = (points_kji.min(0) - margin).astype(int).clip(0)
    stop = np.minimum((points_kji.max(0) + margin).astype(int) + 1, hu_kji.shape)
    voxels_kji = start + np.indices(np.maximum(stop - start, 0)).reshape(3, -1).T
    map_coordinates = project_to_map(voxels_kji - centre_kji)
    residuals_mm = (
        np.linalg.norm(voxels_kji - centre_kji, axis=1)
        - _build_quadratic_basis(map_coordinates, centroid) @ coefficients
    )
    is_inside = is_covered[*np.rint(map_coordinates).astype(int).clip(0, 2 * MAP_RADIUS).T]
    return voxels_kji[is_inside & (np.abs(residuals_mm) < thickness_mm / 2)]


def find_false_holes(
    bone_kji: np.ndarray, hu_kji: np.ndarray, centre_kji: np.ndarray
) -> np.ndarray:
    """Label patches for the vault's holes that are small, or that contain a faint ridge."""
    walls_mm = _map_first_wall_mm(bone_kji, centre_kji)
    # Through a hole a ray meets nothing, or some bone further out, such as the zygomatic arch.
    is_open = walls_mm[0] > np.minimum(ndimage.grey_opening(walls_mm[0], 15) + 12, _RADII_MM[-1])
    is_mapped = np.hypot(*(np.indices(is_open.shape) - MAP_RADIUS)) < MAP_RADIUS
    hole_labels, hole_count = ndimage.label(is_open, np.ones((3, 3)))
    # Seen obliquely, a notch in a defect's rim appears as a separate hole.
    is_wide = ndimage.minimum_filter(is_open, 19)
    is_notch = ndimage.maximum_filter(is_wide, 31) & is_open
    is_notch &= np.bincount(hole_labels.ravel())[hole_labels] < 19**2
    labels_kji = np.zeros(bone_kji.shape, np.uint16)
    for label in np.setdiff1d(np.arange(1, hole_count + 1), hole_labels[~is_mapped | is_notch]):
        voxels_kji = _fit_patch(hole_labels == label, walls_mm, hu_kji, centre_kji)
        if voxels_kji is not None:
            labels_kji[*voxels_kji[~bone_kji[*voxels_kji.T]].T] = label
    return labels_kji
