"""Local refinement and coarsening of triangle meshes."""

from collections.abc import Callable

import numpy as np

from cranioshape.geometry.mesh import Mesh, compute_norms, find_first_duplicate_indices


def list_directed_edges(mesh: Mesh) -> tuple[np.ndarray, np.ndarray]:
    """Return the (3F,) start and end vertex indices of each triangle's edges in turn."""
    return mesh.triangles.ravel(), mesh.triangles[:, [1, 2, 0]].ravel()


def split_edges(mesh: Mesh, is_selected: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Mesh:
    """Halve edges, without changing or opening the surface. Vertices keep their indices.

    Args:
        is_selected: Given the (E, 3) midpoints and (E,) lengths of edges, selects those to halve.
    """
    starts, ends = list_directed_edges(mesh)
    first, second = mesh.vertices.take(starts, 0), mesh.vertices.take(ends, 0)
    is_split = is_selected((first + second) / 2, compute_norms(first - second))
    edges, edge_indices = np.unique(
        np.sort(np.c_[starts[is_split], ends[is_split]]), axis=0, return_inverse=True
    )
    midpoints = np.full(len(starts), -1)
    midpoints[is_split] = len(mesh.vertices) + edge_indices.ravel()
    # Each row is a triangle's corners, then the midpoints of the edges that start at them.
    rows = np.c_[mesh.triangles, midpoints.reshape(-1, 3)]
    is_split = is_split.reshape(-1, 3)
    triangles = [mesh.triangles[~is_split.any(1)]]
    triangles.append(rows[is_split.all(1)][:, [0, 3, 5, 1, 4, 3, 2, 5, 4, 3, 4, 5]])
    for shift in range(3):
        order = np.roll(np.arange(3), -shift)
        rotated, pattern = rows[:, np.r_[order, order + 3]], is_split[:, order] @ [1, 2, 4]
        triangles.append(rotated[pattern == 1][:, [0, 3, 2, 3, 1, 2]])
        triangles.append(rotated[pattern == 3][:, [3, 1, 4, 0, 3, 4, 0, 4, 2]])
    return Mesh(
        np.r_[mesh.vertices, mesh.vertices[edges].mean(1)],
        np.concatenate([block.reshape(-1, 3) for block in triangles]),
    )


def cluster_vertices(
    mesh: Mesh, cell_mm: float, is_fixed: np.ndarray | None = None
) -> tuple[Mesh, np.ndarray]:
    """Keep one vertex in each cube of `cell_mm`, for display. The result may be non-manifold.

    Args:
        is_fixed: The (V,) mask of the vertices to keep regardless.

    Returns:
        The coarse mesh, and the index in `mesh` of each of its vertices.
    """
    # The two sides of a thin wall face opposite ways, and must not merge.
    normals = mesh.vertex_normals
    sides = np.take_along_axis(normals, np.abs(normals).argmax(1)[:, None], 1) > 0
    cells = np.floor(mesh.vertices / cell_mm) + sides / 2
    if is_fixed is not None:
        cells[is_fixed] = mesh.vertices[is_fixed]
    triangles = find_first_duplicate_indices(cells).take(mesh.triangles)
    triangles = triangles[(triangles != triangles[:, [1, 2, 0]]).all(1)]
    indices, corners = np.unique(triangles, return_inverse=True)
    return Mesh(mesh.vertices[indices], corners.reshape(-1, 3)), indices
