"""Closest points on a triangle mesh."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from cranioshape.geometry.mesh import Mesh, compute_norms, dot, normalize_vectors


@dataclass(frozen=True)
class ClosestPoints:
    points: np.ndarray
    triangle_indices: np.ndarray
    weights: np.ndarray
    """(N, 3) barycentric coordinates; a zero means that the point lies on an edge."""
    distances: np.ndarray


def _project_origin_on_triangles(
    a: np.ndarray, b: np.ndarray, c: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return the s and t for which a + s (b - a) + t (c - a) is closest to the origin.

    The third array is that point's squared distance.
    """
    u, v = b - a, c - a
    uu, uv, vv, ua, va = dot(u, u), dot(u, v), dot(v, v), dot(u, a), dot(v, a)

    def divide_clipped(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
        return (numerator / np.maximum(denominator, 1e-100)).clip(0, 1)

    # Candidates: the closest point on each edge, and the plane's, clamped to the triangle.
    along_bc, zero = divide_clipped(uu - uv + ua - va, uu - 2 * uv + vv), np.zeros_like(uu)
    inner_s = divide_clipped(uv * va - vv * ua, uu * vv - uv**2)
    inner_t = np.minimum(divide_clipped(uv * ua - uu * va, uu * vv - uv**2), 1 - inner_s)
    s = np.stack([divide_clipped(-ua, uu), zero, 1 - along_bc, inner_s])
    t = np.stack([zero, divide_clipped(-va, vv), along_bc, inner_t])
    squared_distances = s * (2 * ua + s * uu + 2 * t * uv) + t * (2 * va + t * vv)
    best = squared_distances.argmin(0), np.arange(len(a))
    return s[best], t[best], squared_distances[best] + dot(a, a)


def build_kd_tree(points_mm: np.ndarray) -> KDTree:
    return KDTree(points_mm, balanced_tree=False, compact_nodes=False)


class SurfaceLocator:
    """Finds closest points among the `candidate_count` triangles with the nearest centres."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self._tree = KDTree(mesh.triangle_centres, 24, balanced_tree=False)

    def find_closest(self, points: np.ndarray, candidate_count: int = 8) -> ClosestPoints:
        candidate_count = min(candidate_count, len(self.mesh.triangles))
        candidate_indices = self._tree.query(points, candidate_count, workers=-1)[1].ravel()
        repeated = points.repeat(candidate_count, 0)
        s, t, squared_distances = _project_origin_on_triangles(
            *(corner - repeated for corner in self.mesh.get_corners(candidate_indices))
        )
        # Triangles that share the closest edge or vertex tie. If rounding errors chose between
        # them, a negligible change of `points` would change the normals.
        tie_breakers = 1 + 1e-7 * np.arange(candidate_count)
        best = (squared_distances.reshape(-1, candidate_count) * tie_breakers).argmin(1)
        best += np.arange(0, len(candidate_indices), candidate_count)
        weights = np.stack([1 - s[best] - t[best], s[best], t[best]], 1)
        closest_points = np.einsum(
            "nc,cnd->nd", weights, self.mesh.get_corners(candidate_indices[best])
        )
        return ClosestPoints(
            closest_points, candidate_indices[best], weights, compute_norms(closest_points - points)
        )

    def get_normals(self, closest: ClosestPoints) -> np.ndarray:
        a, b, c = self.mesh.get_corners(closest.triangle_indices)
        return normalize_vectors(np.cross(b - a, c - a))

    def compute_signed_distances(self, points: np.ndarray) -> np.ndarray:
        """Return each point's distance to the surface: positive behind it, negative in front."""
        closest = self.find_closest(points)
        return closest.distances * np.sign(dot(closest.points - points, self.get_normals(closest)))

    def interpolate(self, vertex_values: np.ndarray, closest: ClosestPoints) -> np.ndarray:
        """Interpolate (V, ...) `vertex_values` at `closest`."""
        corner_values = vertex_values[self.mesh.triangles[closest.triangle_indices]]
        return np.einsum("nc,nc...->n...", closest.weights, corner_values)
