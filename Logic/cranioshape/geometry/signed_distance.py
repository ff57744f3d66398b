"""Solids as signed distance fields on a grid, in mm: positive inside and negative outside.

The minimum of two fields is their intersection, and every level set is a closed manifold with no
self-intersections. Boolean operations are therefore more robust on fields than on meshes.
"""

from itertools import pairwise

import numpy as np
from scipy import ndimage

from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.mesh import Mesh, dot
from cranioshape.geometry.meshing import extract_isosurface
from cranioshape.geometry.morphology import apply_maximum_filter
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.geometry.voxelising import voxelise

_MAX_HALF_EDGE_MM = 0.6


def mask_near_points(points_mm: np.ndarray, grid: Grid, max_distance_mm: float) -> np.ndarray:
    """Return a mask that includes every voxel within `max_distance_mm` of `points_mm`."""
    mask_kji = np.zeros(grid.shape_kji, bool)
    mask_kji[*grid.find_voxel_indices(points_mm).T] = True
    for _ in range(int(np.ceil(max_distance_mm / grid.spacing_kji_mm.min() - 0.5))):
        mask_kji = apply_maximum_filter(mask_kji, include_diagonals=True)
    return mask_kji


def compute_signed_distance(closed_mm: Mesh, grid: Grid, max_distance_mm: float) -> Volume:
    """Return the field of a smooth, finely meshed solid, clipped to `max_distance_mm`."""
    is_inside = voxelise(closed_mm, grid).array_kji
    signed_distance_mm = np.where(
        is_inside, np.float32(max_distance_mm), np.float32(-max_distance_mm)
    )
    band = Volume(mask_near_points(closed_mm.vertices, grid, max_distance_mm), grid.ijk_to_mm)
    points_mm = band.get_foreground_points_mm()
    distances_mm, nearest_indices = build_kd_tree(closed_mm.vertices).query(
        points_mm,
        eps=0.1,
        distance_upper_bound=1.1 * max_distance_mm + _MAX_HALF_EDGE_MM,
        workers=-1,
    )
    offsets_mm = points_mm - closed_mm.vertices.take(nearest_indices, 0, mode="clip")
    # The plane is exact over a face; the vertex bounds the distance beyond an edge.
    to_plane_mm = np.abs(
        dot(offsets_mm, closed_mm.vertex_normals.take(nearest_indices, 0, mode="clip"))
    )
    distances_mm = np.maximum(to_plane_mm, distances_mm - _MAX_HALF_EDGE_MM).clip(
        max=max_distance_mm
    )
    signed_distance_mm[band.array_kji] = np.copysign(
        distances_mm, signed_distance_mm[band.array_kji]
    )
    return Volume(signed_distance_mm, grid.ijk_to_mm)


def extract_zero_surface(signed_distance_mm: Volume) -> Mesh:
    """Return the largest connected component of the field's zero level set."""
    surface = extract_isosurface(
        Volume(signed_distance_mm.array_kji + np.float32(1), signed_distance_mm.ijk_to_mm), 1.0
    )
    return surface.extract_largest_component() if len(surface.triangles) else surface


def compute_smooth_minimum(
    first_mm: np.ndarray, second_mm: np.ndarray, width_mm: float
) -> np.ndarray:
    """Intersect two fields with a fillet of `width_mm`, because a sharp edge would alias."""
    overlap_mm = np.maximum(width_mm - np.abs(first_mm - second_mm), 0)
    return np.minimum(first_mm, second_mm) - overlap_mm**2 / (4 * width_mm)


def accumulate_along_k(operation: np.ufunc, values_kji: np.ndarray) -> np.ndarray:
    """Return the running minimum or maximum along k; `accumulate` is far slower on that axis."""
    result_kji = values_kji.copy()
    for previous, layer in pairwise(result_kji):
        operation(previous, layer, out=layer)
    return result_kji


def interpolate_volume(volume: Volume, points_mm: np.ndarray) -> np.ndarray:
    """Interpolate linearly at (..., 3) points, with 0 beyond the grid."""
    indices_kji = np.moveaxis(volume.grid.to_indices_kji(points_mm), -1, 0)
    return ndimage.map_coordinates(volume.array_kji, indices_kji, np.float32, order=1)
