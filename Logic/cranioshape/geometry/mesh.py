"""Triangle meshes as plain arrays."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy  # its parts load on first use, and Slicer imports this file as it starts

from cranioshape.geometry.transforms import transform_points

_TRIANGLES_PER_BATCH = 8192
_HASH_MULTIPLIERS = np.array(
    [0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93], np.uint64
)


def dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Dot product along the last axis, several times faster than `sum` for 3 entries."""
    return np.einsum("...d,...d->...", first, second)


def compute_norms(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(dot(vectors, vectors))


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(compute_norms(vectors), 1e-30)[..., None]


def compute_smooth_step(fractions: np.ndarray) -> np.ndarray:
    """Rise from 0 at 0 to 1 at 1, with no slope at either end."""
    fractions = fractions.clip(0, 1)
    return fractions**2 * (3 - 2 * fractions)


def build_orthonormal_frames(directions: np.ndarray) -> np.ndarray:
    """Return (..., 3, 3) right-handed frames, whose third rows are (..., 3) unit directions."""
    first = normalize_vectors(np.cross(np.eye(3)[np.abs(directions).argmin(-1)], directions))
    return np.stack([first, np.cross(directions, first), directions], -2)


def label_graph_components(starts: np.ndarray, ends: np.ndarray, vertex_count: int) -> np.ndarray:
    """Label each vertex with its connected component, from 0, given edges `starts` to `ends`."""
    graph = scipy.sparse.coo_array(
        (np.ones(len(starts), bool), (starts, ends)), (vertex_count, vertex_count)
    )
    return scipy.sparse.csgraph.connected_components(graph)[1]


def find_first_duplicate_indices(rows: np.ndarray) -> np.ndarray:
    """Map each row of the (N, 3) array `rows` to the lowest index of an equal row."""
    # Sorting one hash is ten times faster than sorting by three columns.
    bits = np.add(rows, 0.0, dtype=float).view(np.uint64)  # the sum turns -0 into 0
    order = ((bits ^ bits >> np.uint64(29)) @ _HASH_MULTIPLIERS).argsort()
    bits = bits.take(order, 0)
    differs = bits[1:] != bits[:-1]
    is_run_start = np.r_[True, differs[:, 0] | differs[:, 1] | differs[:, 2]]
    first_indices = np.empty_like(order)
    first_indices[order] = np.minimum.reduceat(order, np.flatnonzero(is_run_start))[
        is_run_start.cumsum() - 1
    ]
    return first_indices


@dataclass(frozen=True)
class Mesh:
    """(V, 3) vertices and (F, 3) indices into them."""

    vertices: np.ndarray
    triangles: np.ndarray

    def get_corners(self, triangles: np.ndarray | slice = slice(None)) -> list[np.ndarray]:
        """Return the first, second and third corners of `triangles`, each as (N, 3)."""
        return [self.vertices.take(corner, 0) for corner in self.triangles[triangles].T]

    @cached_property
    def _area_vectors(self) -> np.ndarray:
        vectors = np.empty(self.triangles.shape)
        for start in range(0, len(vectors), _TRIANGLES_PER_BATCH):
            batch = slice(start, start + _TRIANGLES_PER_BATCH)
            a, b, c = self.get_corners(batch)
            vectors[batch] = np.cross(b - a, c - a) / 2
        return vectors

    @property
    def _incidence(self) -> "scipy.sparse.csc_array":
        """(V, F): which triangles touch each vertex."""
        count = len(self.triangles)
        return scipy.sparse.csc_array(
            (np.ones(3 * count), self.triangles.ravel(), np.arange(0, 3 * count + 1, 3)),
            shape=(len(self.vertices), count),
        )

    @cached_property
    def triangle_areas(self) -> np.ndarray:
        return compute_norms(self._area_vectors)

    @cached_property
    def triangle_centres(self) -> np.ndarray:
        return self._incidence.T @ self.vertices / 3

    @cached_property
    def triangle_normals(self) -> np.ndarray:
        return normalize_vectors(self._area_vectors)

    @cached_property
    def vertex_areas(self) -> np.ndarray:
        return self._incidence @ self.triangle_areas / 3

    @cached_property
    def vertex_normals(self) -> np.ndarray:
        return normalize_vectors(self._incidence @ self._area_vectors)

    @cached_property
    def adjacency(self) -> "scipy.sparse.csr_array":
        """(V, V): the number of triangles on each edge."""
        edge_counts = self._incidence.tocsr() @ self._incidence.T
        edge_counts.setdiag(0)
        edge_counts.eliminate_zeros()
        return edge_counts

    @cached_property
    def neighbour_mean(self) -> "scipy.sparse.csr_array":
        """(V, V): averages a vertex array over each vertex's neighbours."""
        is_adjacent = (self.adjacency > 0).astype(float)
        return scipy.sparse.diags_array(1 / np.maximum(is_adjacent.sum(1), 1)) @ is_adjacent

    @cached_property
    def is_boundary_vertex(self) -> np.ndarray:
        """(V,): whether each vertex lies on an edge that has only one triangle."""
        return (self.adjacency == 1).sum(1) > 0

    @property
    def is_closed(self) -> bool:
        """Whether every edge joins exactly two triangles."""
        return bool(len(self.triangles) and (self.adjacency.data == 2).all())

    @property
    def volume(self) -> float:
        """The enclosed volume; negative if the triangles face inwards."""
        corner = self.vertices[self.triangles[:, 0]] - self.vertices.mean(0)
        return float((corner * self._area_vectors).sum() / 3)

    def with_vertices(self, vertices: np.ndarray) -> "Mesh":
        return Mesh(vertices, self.triangles)

    def apply_transform(self, matrix: np.ndarray) -> "Mesh":
        """Apply a (4, 4) affine. A reflection reverses the winding, so normals stay outward."""
        is_reflection = np.linalg.det(matrix[:3, :3]) < 0
        triangles = self.triangles[:, ::-1] if is_reflection else self.triangles
        return Mesh(transform_points(matrix, self.vertices), triangles)

    def select_triangles(self, is_kept: np.ndarray) -> "Mesh":
        """Keep the triangles in an (F,) mask."""
        triangles = self.triangles.compress(is_kept, 0)
        is_used = np.zeros(len(self.vertices), bool)
        is_used[triangles] = True
        return Mesh(self.vertices.compress(is_used, 0), (is_used.cumsum() - 1).take(triangles))

    def smooth_vertex_values(self, values: np.ndarray, iteration_count: int) -> np.ndarray:
        """Replace (V, ...) `values` by their neighbours' mean, `iteration_count` times."""
        for _ in range(iteration_count):
            values = self.neighbour_mean @ values
        return values

    def weld_vertices(self) -> "Mesh":
        """Merge vertices that coincide, keeping their order, and drop triangles with no area."""
        triangles = find_first_duplicate_indices(self.vertices).take(self.triangles)
        return Mesh(self.vertices, triangles).select_triangles(self.triangle_areas > 0)

    @cached_property
    def component_labels(self) -> np.ndarray:
        a, b, c = self.triangles.T
        return label_graph_components(np.r_[a, a], np.r_[b, c], len(self.vertices))[a]

    def split_components(self) -> list["Mesh"]:
        # A bone has thousands of cavities, so a component's cost must depend on its size only.
        vertex_labels = np.full(len(self.vertices), -1)
        vertex_labels[self.triangles] = self.component_labels[:, None]
        local_indices, components = np.empty(len(self.vertices), int), []
        vertices_by_label = scipy.ndimage.value_indices(vertex_labels)
        for label, (triangles,) in scipy.ndimage.value_indices(self.component_labels).items():
            (vertices,) = vertices_by_label[label]
            local_indices[vertices] = np.arange(len(vertices))
            components.append(
                Mesh(self.vertices[vertices], local_indices[self.triangles[triangles]])
            )
        return components

    def extract_largest_component(self) -> "Mesh":
        labels = self.component_labels
        return self.select_triangles(labels == np.bincount(labels, self.triangle_areas).argmax())

    def sample_surface(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return (count, 3) points, stratified by area, and their normals."""
        cumulative_areas = self.triangle_areas.cumsum()
        target_areas = (np.arange(count) + rng.random(count)) * (
            cumulative_areas[-1] / max(count, 1)
        )
        indices = rng.permutation(
            cumulative_areas.searchsorted(target_areas).clip(max=len(cumulative_areas) - 1)
        )
        (a, b, c), (along, across) = self.get_corners(indices), rng.random((2, count, 1))
        points = a + np.sqrt(along) * (b - a + across * (c - b))
        return points, normalize_vectors(self._area_vectors.take(indices, 0))


def concatenate_meshes(meshes: list[Mesh]) -> Mesh:
    starts = np.cumsum([0] + [len(mesh.vertices) for mesh in meshes[:-1]])
    return Mesh(
        np.concatenate([mesh.vertices for mesh in meshes]),
        np.concatenate([m.triangles + start for m, start in zip(meshes, starts, strict=True)]),
    )
