"""The orbit's floor and medial wall, which are thinner than a voxel and fall below any threshold.

Rays leave the orbit's axis. One that meets a sinus's air, or a faint ridge, before any bone has
crossed such a wall. A fissure shows neither, and stays open unless it is very narrow.
"""

from functools import cache

import numpy as np
from scipy import ndimage
from scipy.optimize import least_squares

from cranioshape.atlas.regions import ORBIT_AXIS, ORBIT_CENTRE_MM
from cranioshape.geometry.mesh import compute_norms, normalize_vectors
from cranioshape.geometry.morphology import dilate, erode
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.transforms import build_affine, get_scale_factor
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.segmentation.hole_filling import MAP_RADIUS, map_to_directions, project_to_map
from cranioshape.segmentation.localization import AIR_HU
from cranioshape.segmentation.models import paste_occupancies

_WALL_MM = 1.2
# Along the orbit's axis. From one origin, the rays would only graze the walls near the apex.
_ORIGIN_OFFSETS_MM = (-4.9, 10.5)
# Lengths below are in voxels of the local grid, which have this size in the atlas.
_SPACING_MM = 0.7
_RADII = np.arange(5, 42)
_NO_HIT = 2.0 * _RADII[-1]
_HALF_SIZE = 43
_PADDING = 11
_MAP_STRIDE = 2
_SKIN_DEPTH = 5
# The eye's muscles stay under this, even with contrast medium.
_MIN_RIDGE_PEAK_HU, _MIN_RIDGE_HEIGHT_HU, _RIDGE_HALF_WIDTH = 130.0, 45.0, 3
_AIR_OFFSET, _BONE_BLUR_RADIUS = 0.5, 2
_MIN_RIDGE_FRACTION = 0.7
_MIN_MEDIAL_COSINE, _MIN_MEDIAL_HIT_FRACTION, _MAX_MEDIAL_DEPTH = 0.77, 0.5, 3.0
_MEDIAL_KJI = np.array([-ORBIT_AXIS[0], 0, ORBIT_AXIS[1]])
_MAX_FAT_HU = -20.0
_MAX_GRADIENT = 3.0


def _create_local_grid(lps_to_atlas: np.ndarray, side: int, offset_mm: float) -> Grid:
    """Return a cube about a point on an orbit's axis. k points to the apex, and i medially."""
    mirror, apex = np.array([side, 1, 1]), normalize_vectors(np.array(ORBIT_AXIS))
    axes = mirror * np.array([np.cross((0, 0, 1), apex), (0, 0, 1), apex])
    origin_mm = mirror * (ORBIT_CENTRE_MM + offset_mm * apex)
    local_to_lps = np.linalg.inv(lps_to_atlas) @ build_affine(axes.T, origin_mm)
    return Grid.create_centred((2 * _HALF_SIZE + 1,) * 3, _SPACING_MM).apply_transform(local_to_lps)


@cache
def _get_ray_map() -> tuple[np.ndarray, np.ndarray]:
    """Return the rays' (N, N, 3) directions, and the mask of those that stay behind the rim."""
    cells = _MAP_STRIDE * np.moveaxis(np.indices((2 * MAP_RADIUS // _MAP_STRIDE + 1,) * 2), 0, -1)
    return map_to_directions(cells), compute_norms(cells - float(MAP_RADIUS)) <= MAP_RADIUS


def _sample_rays(values_kji: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Interpolate at `radii`, which broadcast against the ray map."""
    coordinates = np.moveaxis(_HALF_SIZE + radii[..., None] * _get_ray_map()[0], -1, 0)
    return ndimage.map_coordinates(values_kji, coordinates, np.float32, order=1)


def _find_first_radii(is_hit: np.ndarray) -> np.ndarray:
    return np.where(is_hit.any(0), _RADII[is_hit.argmax(0)], _NO_HIT)


def _map_walls(
    hu_kji: np.ndarray, bone_kji: np.ndarray, is_deep_kji: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return maps of the radius at which each ray leaves the orbit, and of the missing walls."""
    is_clear_kji = is_deep_kji & ~dilate(bone_kji > 0.5, _BONE_BLUR_RADIUS)
    hu, bone, deep, clear = (
        _sample_rays(values_kji, _RADII[:, None, None])
        for values_kji in (hu_kji, bone_kji, is_deep_kji, is_clear_kji)
    )
    # Averaging neighbouring rays tells a ridge from noise.
    hu, width = ndimage.gaussian_filter(hu, (0, 1.0, 1.0)), _RIDGE_HALF_WIDTH
    padded = np.pad(hu, ((width, width), (0, 0), (0, 0)), "edge")
    is_ridge = hu > np.maximum(padded[: -2 * width], padded[2 * width :]) + _MIN_RIDGE_HEIGHT_HU
    is_ridge &= (hu > _MIN_RIDGE_PEAK_HU) & (hu >= padded[width + 1 : 1 - width]) & (deep > 0.5)

    bone_radii = _find_first_radii(bone > 0.5)
    air_radii = _find_first_radii((hu < AIR_HU) & (deep > 0.5)) - _AIR_OFFSET
    ridge_radii = _find_first_radii(is_ridge)
    # A ray that grazes bone sees its blur as a ridge, which counts only if most of a hole has one.
    has_ridge = ridge_radii + width < bone_radii
    is_hole = (has_ridge | (bone_radii == _NO_HIT)) & (air_radii + _AIR_OFFSET >= bone_radii)
    labels = ndimage.label(is_hole)[0]
    fractions = np.bincount(labels.ravel(), has_ridge.ravel()) / np.bincount(labels.ravel()).clip(1)
    is_thin = is_hole & (fractions[labels] > _MIN_RIDGE_FRACTION)
    ridge_radii = np.where(is_thin, ridge_radii, _find_first_radii(is_ridge & (clear > 0.5)))
    wall_radii = np.minimum(ridge_radii, air_radii)
    is_missing = (wall_radii + _AIR_OFFSET < bone_radii) & _get_ray_map()[1]
    # A hit at the start of the rays is gas or a foreign body inside the orbit.
    is_missing &= wall_radii > _RADII[0]
    return np.where(is_missing, wall_radii, bone_radii + 0.5), is_missing


def _bridge_medial_wall(radii: np.ndarray, is_missing: np.ndarray, hu_kji: np.ndarray) -> None:
    """Continue the wall's plane, in place, across air cells that are full of fluid.

    Fat beyond the plane has herniated through a fracture, whose shape is kept.
    """
    directions, is_mapped = _get_ray_map()
    is_medial = is_mapped & (directions @ _MEDIAL_KJI > _MIN_MEDIAL_COSINE)
    is_hit = is_medial & (radii < _NO_HIT)
    if is_hit.sum() < _MIN_MEDIAL_HIT_FRACTION * is_medial.sum():
        return
    k, j, i = (radii[is_hit, None] * directions[is_hit]).T
    plane = least_squares(
        lambda plane: plane[0] * k + plane[1] * j + plane[2] - i,
        (0, 0, np.median(i)),
        loss="cauchy",
    ).x
    plane_radii = plane[2] / (directions @ (-plane[0], -plane[1], 1)).clip(0.1)
    # The lacrimal fossa lies in front of the origin.
    is_beyond = is_medial & (directions[..., 0] > -0.1) & (radii > plane_radii + _MAX_MEDIAL_DEPTH)
    beyond_hu = ndimage.gaussian_filter(_sample_rays(hu_kji, plane_radii + _MAX_MEDIAL_DEPTH), 1.5)
    is_beyond &= (beyond_hu > _MAX_FAT_HU) | (beyond_hu < AIR_HU / 2)
    radii[is_beyond], is_missing[is_beyond] = plane_radii[is_beyond] + 1, True


def _build_walls(radii: np.ndarray, is_missing: np.ndarray, thickness: float) -> np.ndarray:
    """Return the occupancy of a smooth sheet at `radii`, around the rays that are `is_missing`."""
    is_covered = ndimage.binary_closing(is_missing, iterations=3) | is_missing
    is_covered |= ndimage.binary_dilation(is_missing, iterations=2) & (radii < _NO_HIT)
    # Between the air cells, single rays run on along a septum.
    radii = ndimage.grey_opening(ndimage.median_filter(radii, 3), 7)
    is_valid = (radii < _NO_HIT) & _get_ray_map()[1]
    sums, weights = (ndimage.gaussian_filter(1.0 * is_valid * each, 1.2) for each in (radii, 1))

    offsets_kji = np.moveaxis(np.indices((2 * _HALF_SIZE + 1,) * 3, np.float32), 0, -1) - _HALF_SIZE
    coordinates = np.moveaxis(project_to_map(offsets_kji), -1, 0) / _MAP_STRIDE
    heights = compute_norms(offsets_kji) - ndimage.map_coordinates(
        sums / weights.clip(1e-9), coordinates, np.float32, order=1, mode="nearest"
    )
    gradients = compute_norms(np.stack(np.gradient(heights), -1)).clip(1)
    is_wall = ndimage.map_coordinates(is_covered & is_valid, coordinates, order=0)
    is_wall &= gradients < _MAX_GRADIENT
    return is_wall * (0.5 + thickness / 2 - np.abs(heights) / gradients).clip(0, 1)


def find_orbital_walls(
    ct: Volume, skull: Volume, body: Volume, lps_to_atlas: np.ndarray
) -> list[Volume]:
    """Return, for each orbit, the occupancy of the walls that close it.

    Args:
        ct: In Hounsfield units.
        skull, body: Occupancies. The body's includes its sinuses.
    """
    thickness, walls = _WALL_MM * get_scale_factor(lps_to_atlas) / _SPACING_MM, []
    for side in (1, -1):
        middle = _create_local_grid(lps_to_atlas, side, float(np.mean(_ORIGIN_OFFSETS_MM)))
        walls.append(Volume(np.zeros(middle.shape_kji, np.float32), middle.ijk_to_mm).pad(_PADDING))
        for offset_mm in _ORIGIN_OFFSETS_MM:
            grid = _create_local_grid(lps_to_atlas, side, offset_mm)
            hu_kji = np.nan_to_num(resample_volume(ct, grid).array_kji)
            bone_kji, body_kji = (resample_volume(each, grid).array_kji for each in (skull, body))
            is_deep_kji = erode(body_kji > 0.5, _SKIN_DEPTH)
            radii, is_missing = _map_walls(hu_kji, bone_kji, is_deep_kji)
            _bridge_medial_wall(radii, is_missing, hu_kji)
            walls_kji = _build_walls(radii, is_missing, thickness) * dilate(is_deep_kji, 1)
            paste_occupancies(walls[-1], [Volume(walls_kji, grid.ijk_to_mm)])
    return walls
