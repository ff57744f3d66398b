"""Spreads a part's measurements over its vertices, to be shown in colour."""

import numpy as np

from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.mesh import Mesh
from cranioshape.implant.measurements import PartMeasurements

_NEIGHBOUR_COUNT = 4
_GAP_BAND_MM = 4.0
# Finer than the measured points are spaced.
_CELL_MM = 1.2


def _cluster_vertices(mesh: Mesh) -> tuple[np.ndarray, np.ndarray]:
    """Return a vertex from each cell of a lattice, and the (V,) index of each vertex's cell."""
    cells = np.floor(mesh.vertices / _CELL_MM) @ [1, 2**16, 2**32]
    _, first_indices, cell_indices = np.unique(cells, return_index=True, return_inverse=True)
    return mesh.vertices[first_indices], cell_indices


def interpolate_to_vertices(mesh: Mesh, points_mm: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Average the (..., N) `values` of the nearest (N, 3) `points_mm`, and return (..., V)."""
    count = min(_NEIGHBOUR_COUNT, len(points_mm))
    vertices_mm, cell_indices = _cluster_vertices(mesh)
    nearest = build_kd_tree(points_mm).query(vertices_mm, count, workers=-1)[1]
    return values[..., nearest.reshape(len(nearest), -1)].mean(-1)[..., cell_indices]


def _compute_gap_map_mm(mesh: Mesh, measurements: PartMeasurements) -> np.ndarray:
    """Give the vertices along the rim the widest gap near them, and the others NaN."""
    gaps_mm = measurements.gaps_mm
    if not len(gaps_mm):
        return np.full(len(mesh.vertices), np.nan)
    vertices_mm, cell_indices = _cluster_vertices(mesh)
    distances_mm, nearest = build_kd_tree(measurements.wall_points_mm).query(
        vertices_mm, _NEIGHBOUR_COUNT, distance_upper_bound=_GAP_BAND_MM + gaps_mm.max()
    )
    near_gaps_mm = gaps_mm.take(nearest, mode="clip").astype(float)
    near_gaps_mm[distances_mm > _GAP_BAND_MM + near_gaps_mm] = np.nan
    return np.fmax.reduce(near_gaps_mm, 1)[cell_indices]


def compute_part_maps_mm(
    mesh: Mesh, measurements: PartMeasurements, mirror_distances_mm: np.ndarray | None
) -> dict[str, np.ndarray]:
    """Return (V,) maps by their point arrays' names, with NaN where one has no value."""
    face_mm = measurements.face_points_mm
    if mirror_distances_mm is None:
        mirror_distances_mm = np.full(len(face_mm), np.nan)
    thickness_mm, mirror_mm = interpolate_to_vertices(
        mesh, face_mm, np.array([measurements.thickness_mm, mirror_distances_mm])
    )
    gap_mm = _compute_gap_map_mm(mesh, measurements)
    return {"thickness_mm": thickness_mm, "gap_mm": gap_mm, "mirror_mm": mirror_mm}
