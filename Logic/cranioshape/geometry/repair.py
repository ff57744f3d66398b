"""Counting and repair of the mesh defects that scanners and editors produce."""

import numpy as np
from vtkmodules.vtkFiltersModeling import vtkFillHolesFilter

from cranioshape.geometry.mesh import Mesh, find_first_duplicate_indices, label_graph_components
from cranioshape.geometry.vtk_bridge import from_polydata, run_filter, to_polydata
from cranioshape.schema.errors import InputError

MESH_DEFECT_NAMES = (
    "holes",
    "loose_pieces",
    "non_manifold_edges",
    "flat_triangles",
    "repeated_triangles",
)
type MeshDefects = dict[str, int]
_MAX_HOLE_WIDTH_MM = 10.0
# Oblique to any scanner's grid, so that ties between triangles are rare.
_SORTING_DIRECTION = np.array([0.2718281828, 0.5772156649, 0.7699811234])


def _count_edges(mesh: Mesh) -> tuple[np.ndarray, np.ndarray]:
    """Return each edge as two vertex indices packed into an int64, and its triangle count."""
    starts, ends = mesh.triangles, np.roll(mesh.triangles, 1, 1)
    return np.unique(np.minimum(starts, ends) << 32 | np.maximum(starts, ends), return_counts=True)


def _count_loops(edges: np.ndarray) -> int:
    vertices, ends = np.unique([edges >> 32, edges & 0xFFFFFFFF], return_inverse=True)
    starts, ends = ends.reshape(2, -1)
    return label_graph_components(starts, ends, len(vertices)).max(initial=-1) + 1


def repair_mesh(raw: Mesh) -> tuple[Mesh, MeshDefects]:
    """Weld vertices, drop degenerate and duplicate triangles, and sort triangles by position."""
    mesh = raw.weld_vertices()
    degenerate_count, duplicate_count = len(raw.triangles) - len(mesh.triangles), 0
    edges, counts = _count_edges(mesh)
    if counts.max() > 2:
        is_first = find_first_duplicate_indices(np.sort(mesh.triangles)) == np.arange(
            len(mesh.triangles)
        )
        deduplicated, duplicate_count = mesh.select_triangles(is_first), int((~is_first).sum())
        deduplicated_edges = _count_edges(deduplicated)
        # Two solids that share a face need both copies, or the crossing parity would flip there.
        is_two_sided = duplicate_count > 0.4 * len(is_first)
        if is_two_sided or (deduplicated_edges[1] % 2).sum() <= (counts % 2).sum():
            mesh, (edges, counts) = deduplicated, deduplicated_edges
    extra_component_count = mesh.component_labels.max()
    defect_counts = (
        _count_loops(edges[counts == 1]),
        extra_component_count,
        np.count_nonzero(counts > 2),
        degenerate_count,
        duplicate_count,
    )
    a, b, c = (mesh.vertices @ _SORTING_DIRECTION).take(mesh.triangles).T
    ordered = Mesh(mesh.vertices, mesh.triangles.take((a + b + c).argsort(), 0))
    return ordered, dict(zip(MESH_DEFECT_NAMES, map(int, defect_counts), strict=True))


def describe_mesh_defects(defects: MeshDefects) -> str:
    """Return the nonzero counts as text, which is empty if there are none."""
    return ", ".join(f"{name.replace('_', ' ')}: {n:,}" for name, n in defects.items() if n)


def fill_small_holes(raw_mm: Mesh) -> tuple[Mesh, MeshDefects]:
    """Repair a mesh, and fill its holes if all of them are small; otherwise it stays open."""
    mesh_mm, defects = repair_mesh(raw_mm)
    if defects["holes"]:
        filler = vtkFillHolesFilter()
        filler.SetHoleSize(_MAX_HOLE_WIDTH_MM / 2)
        filled_mm = from_polydata(run_filter(filler, to_polydata(mesh_mm)))
        if not filled_mm.is_boundary_vertex.any():
            return filled_mm, defects
    return mesh_mm, defects


def repair_closed_surface(raw_mm: Mesh) -> tuple[Mesh, MeshDefects]:
    """Repair a mesh and fill its small holes. Raise `InputError` if it is still open."""
    mesh_mm, defects = fill_small_holes(raw_mm)
    if defects["holes"] and mesh_mm.is_boundary_vertex.any():
        raise InputError(
            "is an open surface, so it has no inside; close its holes or give a label map"
        )
    return mesh_mm, defects
