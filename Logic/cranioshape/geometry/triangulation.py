"""A surface through an unorganised point cloud, from Delaunay triangles in tangent planes."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from scipy.spatial import KDTree

from cranioshape.geometry.mesh import Mesh, dot
from cranioshape.schema.errors import InputError

_MIN_POINT_COUNT, _MAX_POINT_COUNT = 200, 60_000
_NEIGHBOUR_COUNT, _BATCH_SIZE = 28, 512
# Breaks the ties between the cocircular points of a regular grid, relative to their spacing.
_JITTER = 0.01


def _average_in_voxels(points: np.ndarray) -> np.ndarray:
    """Return at most `_MAX_POINT_COUNT` distinct points. Averaging also reduces their noise."""
    points = merged = np.unique(points, axis=0)
    if len(points) <= _MAX_POINT_COUNT:
        return points
    voxel_size = np.ptp(np.quantile(points, [0.1, 0.9], axis=0), axis=0).max() / 200
    while len(merged) > _MAX_POINT_COUNT:
        cells = np.floor((points - np.median(points, 0)) / voxel_size).clip(-(2**19), 2**19)
        keys = cells.astype(np.int64) @ (2**42, 2**21, 1)
        _, labels, counts = np.unique(keys, return_inverse=True, return_counts=True)
        merged = np.stack([np.bincount(labels, axis) for axis in points.T], 1) / counts[:, None]
        voxel_size *= 1.05 * np.sqrt(len(merged) / _MAX_POINT_COUNT)
    return merged


def _find_star_triangles(offsets: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Return, for the edge to each neighbour, the third corner of its Delaunay triangle, or -1.

    Args:
        offsets: (N, K, 3) from each point to its neighbours, nearest first.
        axes: (N, 3, 2) that span each tangent plane.
    """
    x, y = np.moveaxis(offsets @ axes, 2, 0)
    squared_lengths = x**2 + y**2
    crosses = x[:, :, None] * y[:, None] - y[:, :, None] * x[:, None]
    products = squared_lengths[:, None] - x[:, :, None] * x[:, None] - y[:, :, None] * y[:, None]
    # The cotangent of the angle under which neighbour k sees the edge to neighbour j.
    cotangents = products / np.maximum(np.abs(crosses), 1e-30)
    left, right = (np.where(is_side, cotangents, 1e15) for is_side in (crosses > 0, crosses < 0))
    left_cotangents = left.min(2)
    # A larger circumcircle could hold points beyond the neighbours, or would span a hole.
    squared_diameters = squared_lengths * (1 + left_cotangents**2)
    is_small = squared_diameters < 2 * dot(offsets[:, -1], offsets[:, -1])[:, None]
    return np.where(is_small & (left_cotangents + right.min(2) > 0), left.argmin(2), -1)


def _orient_normals(normals: np.ndarray, neighbour_indices: np.ndarray) -> np.ndarray:
    """Flip `normals` to agree along a minimum spanning tree (Hoppe et al., 1992)."""
    count = len(normals)
    starts, ends = np.arange(count).repeat(neighbour_indices.shape[1]), neighbour_indices.ravel()
    costs = 1.001 - np.abs(dot(normals[starts], normals[ends]))
    tree = csgraph.minimum_spanning_tree(sparse.csr_matrix((costs, (starts, ends)), (count, count)))
    # A path's length is then odd if it passes an odd number of flips.
    starts, ends = tree.nonzero()
    lengths = np.where(dot(normals[starts], normals[ends]) < 0, 1.0, 2.0)
    tree = sparse.csr_matrix((lengths, (starts, ends)), (count, count))
    roots = np.unique(csgraph.connected_components(tree, directed=False)[1], return_index=True)[1]
    path_lengths = csgraph.dijkstra(tree, directed=False, indices=roots, min_only=True)
    return normals * (1 - 2 * (path_lengths % 2))[:, None]


def triangulate_points(points: np.ndarray) -> Mesh:
    """Return a consistently wound surface through (N, 3) `points`. Gaps among them stay holes."""
    points = _average_in_voxels(points.astype(float))
    if len(points) < _MIN_POINT_COUNT:
        raise InputError(f"has no triangles, and only {len(points)} points")
    distances, neighbour_indices = (
        array[:, 1:] for array in KDTree(points).query(points, _NEIGHBOUR_COUNT + 1)
    )
    jittered = points + _JITTER * distances[:, :1] * np.random.default_rng(0).normal(
        size=points.shape
    )
    normals, candidates = np.empty_like(points), []
    for start in range(0, len(points), _BATCH_SIZE):
        batch = slice(start, start + _BATCH_SIZE)
        indices = neighbour_indices[batch]
        offsets = (jittered[indices] - jittered[batch, None]) / distances[batch, -1:, None]
        centred = offsets - offsets.mean(1, keepdims=True)
        axes = np.linalg.eigh(centred.mT @ centred)[1]
        normals[batch] = axes[..., 0]
        apexes = _find_star_triangles(offsets, axes[..., 1:])
        rows, columns = np.nonzero(apexes >= 0)
        corners = start + rows, indices[rows, columns], indices[rows, apexes[rows, columns]]
        candidates.append(np.sort(np.stack(corners, 1)))
    keys, vote_counts = np.unique(
        np.ravel_multi_index(np.concatenate(candidates).T, (len(points),) * 3), return_counts=True
    )
    triangles = np.stack(np.unravel_index(keys[vote_counts >= 2], (len(points),) * 3), 1)
    mesh = Mesh(points, triangles)
    if not mesh.triangle_areas.any():
        raise InputError("has no triangles, and its points do not lie on a surface")
    normals = _orient_normals(normals, neighbour_indices[:, :8])
    is_reversed = dot(mesh.triangle_normals, normals[triangles].sum(1)) < 0
    mesh = Mesh(points, np.where(is_reversed[:, None], triangles[:, ::-1], triangles))
    return mesh if mesh.volume >= 0 else Mesh(points, mesh.triangles[:, ::-1])
