"""Thin-plate splines whose source points are fixed, so that a warp needs no new solution."""

import numpy as np
from scipy import linalg, sparse
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

_QUERIES_PER_BATCH = 1024
_LOCAL_SOURCE_COUNT = 16


class ThinPlateSpline:
    """Takes (S, C) values at the sources, such as their new positions, to (Q, C) at the queries.

    Args:
        smoothing: A length. At 0 the spline passes through the values; larger ones tend to an
            affine map.
    """

    def __init__(self, sources: np.ndarray, queries: np.ndarray, smoothing: float = 0.0) -> None:
        source_count = len(sources)
        # In 3D, the biharmonic kernel is the distance itself.
        system = np.zeros((source_count + 4, source_count + 4))
        system[:source_count, :source_count] = cdist(sources, sources) - smoothing * np.eye(
            source_count
        )
        system[:source_count, source_count:] = np.c_[np.ones(source_count), sources]
        system[source_count:, :source_count] = system[:source_count, source_count:].T
        self._factors = linalg.lu_factor(system.T, overwrite_a=True)
        self._basis = np.ones((len(queries), source_count + 4), np.float32)
        self._basis[:, -3:] = queries
        for start in range(0, len(queries), _QUERIES_PER_BATCH):
            batch = slice(start, start + _QUERIES_PER_BATCH)
            self._basis[batch, :source_count] = cdist(queries[batch], sources)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        # scipy shifts the pivots in place during a call, so each thread needs its own.
        factors = self._factors[0], self._factors[1].copy()
        weights = linalg.lu_solve(factors, np.pad(values, ((0, 4), (0, 0))), check_finite=False)
        return self._basis @ weights.astype(np.float32)

    def to_matrix(self) -> np.ndarray:
        """Return the same linear map as a (Q, S) matrix, which training can differentiate."""
        return self(np.eye(self._basis.shape[1] - 4))


class LocalThinPlateSpline:
    """A sparse `ThinPlateSpline`, in which each query depends on its nearest sources only."""

    def __init__(self, sources: np.ndarray, queries: np.ndarray, smoothing: float = 0.0) -> None:
        count = min(_LOCAL_SOURCE_COUNT, len(sources))
        distances, indices = KDTree(sources).query(queries, count)
        offsets = sources[indices] - queries[:, None]
        systems = np.zeros((len(queries), count + 4, count + 4))
        source_distances = cdist(sources, sources) - smoothing * np.eye(len(sources))
        systems[:, :count, :count] = source_distances[indices[:, :, None], indices[:, None]]
        systems[:, :count, count], systems[:, :count, -3:] = 1, offsets
        systems[:, count:, :count] = systems[:, :count, count:].mT
        systems[:, -3:, -3:] = 1e-4 * np.eye(3)  # coplanar sources leave one slope undetermined
        kernels = np.c_[distances, np.tile([1, 0, 0, 0], (len(queries), 1))]
        weights = np.linalg.solve(systems, kernels[..., None])[:, :count, 0]
        row_starts = np.arange(0, indices.size + 1, count)
        self._matrix = sparse.csr_array(
            (weights.ravel(), indices.ravel(), row_starts), (len(queries), len(sources))
        )

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return self._matrix @ values
