"""Intersections of a mesh with the rows of a grid."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.volume import Grid

# Keeps rows from passing exactly through the edges of a mesh extracted from the same grid.
_PERTURBATION_IJK = 1e-6 * np.array([1.0, 0.5772156649, 0.2718281828])
_PAIRS_PER_BATCH = 2**15


class Crossings(NamedTuple):
    """(N,) arrays. The row (`k`, `j`) passes through a triangle at the fractional index `i`."""

    i: np.ndarray
    j: np.ndarray
    k: np.ndarray
    triangle_indices: np.ndarray
    is_exit: np.ndarray
    """Whether the triangle's normal points along the row, on a right-handed grid."""


def _intersect_triangles(
    corners_ijk: np.ndarray, first_jk: np.ndarray, sizes_jk: np.ndarray, indices: np.ndarray
) -> Crossings:
    """Intersect the (3, F, 3) triangles `indices` with their (F, 2) boxes of candidate rows."""
    counts = sizes_jk[:, 0] * sizes_jk[:, 1]
    pair_triangles = np.arange(len(counts)).repeat(counts)
    k, j = np.divmod(
        np.arange(len(pair_triangles)) - (counts.cumsum() - counts)[pair_triangles],
        sizes_jk[pair_triangles, 0],
    )
    j, k = j + first_jk[pair_triangles, 0], k + first_jk[pair_triangles, 1]
    x, y, z = np.moveaxis(corners_ijk.take(pair_triangles, 1), 2, 0)
    y, z = y - j, z - k
    # Both triangles of an edge compute the same weight for it, so exactly one is hit.
    weights = y[[1, 2, 0]] * z[[2, 0, 1]] - y[[2, 0, 1]] * z[[1, 2, 0]]
    hits = np.flatnonzero((weights > 0).all(0) | (weights < 0).all(0))
    weights = weights.take(hits, 1)
    i = (weights * x.take(hits, 1)).sum(0) / weights.sum(0)
    return Crossings(i, j[hits], k[hits], indices[pair_triangles[hits]], weights[0] > 0)


def iterate_crossings(mesh_mm: Mesh, grid: Grid) -> Iterator[Crossings]:
    """Yield the crossings of all rows along the i axis of `grid`, in batches."""
    depth, height, _ = grid.shape_kji
    vertices_ijk = grid.to_indices_kji(mesh_mm.vertices)[:, ::-1] - _PERTURBATION_IJK
    rows_jk = np.ceil(vertices_ijk[:, 1:]).clip(0, (height, depth)).astype(np.int32)
    a, b, c = (rows_jk.take(corner, 0) for corner in mesh_mm.triangles.T)
    first_jk = np.minimum(np.minimum(a, b), c)
    sizes_jk = np.maximum(np.maximum(a, b), c) - first_jk
    counts = sizes_jk[:, 0] * sizes_jk[:, 1]
    candidates = np.flatnonzero(counts)
    split_indices = np.flatnonzero(np.diff(counts[candidates].cumsum() // _PAIRS_PER_BATCH)) + 1
    for batch in np.split(candidates, split_indices):
        corners_ijk = vertices_ijk.take(mesh_mm.triangles[batch].T, 0)
        yield _intersect_triangles(corners_ijk, first_jk[batch], sizes_jk[batch], batch)
