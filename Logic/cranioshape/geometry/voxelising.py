"""Voxelisation of closed meshes, by counting crossings along each row of voxels.

VTK's stencil cuts all triangles for every slice, which takes twenty times as long on a skull.
"""

import numpy as np
from scipy import ndimage

from cranioshape.geometry.crossings import iterate_crossings
from cranioshape.geometry.mesh import Mesh, concatenate_meshes, label_graph_components
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.geometry.winding import voxelise_open

_MAX_INTERNAL_FACE_WIDTH_MM = 5.0
# The fraction of a cavity's volume that must lie inside other shells. Decimation can push a cavity
# through a thin wall, so the limit is lower for a shell whose normals point inwards.
_MIN_ENCLOSED_FRACTION, _MIN_INWARD_ENCLOSED_FRACTION = 0.99, 0.8


def voxelise(closed_mm: Mesh, grid: Grid, use_nonzero_rule: bool = False) -> Volume:
    """Return the mask of the voxels whose centres lie inside `closed_mm`.

    Args:
        use_nonzero_rule: Replace the even-odd rule, so that self-intersections are solid. This
            requires consistently oriented triangles.
    """
    depth, height, width = grid.shape_kji
    winding_kji = np.zeros((depth, height, width + 1), np.int8)
    for i, j, k, _, is_exit in iterate_crossings(closed_mm, grid):
        next_i = np.ceil(i).clip(0, width).astype(int)
        np.add.at(winding_kji, (k, j, next_i), np.where(is_exit, np.int8(-1), np.int8(1)))
    np.add.accumulate(winding_kji, 2, dtype=np.int8, out=winding_kji)
    if not use_nonzero_rule:
        winding_kji &= 1
    # A row that ends inside has crossed a mesh defect, and is copied from the nearest valid row.
    if (is_invalid_kj := winding_kji[..., -1] != 0).any():
        nearest_kj = ndimage.distance_transform_edt(
            is_invalid_kj, grid.spacing_kji_mm[:2], return_distances=False, return_indices=True
        )
        winding_kji[is_invalid_kj] = winding_kji[*nearest_kj[:, is_invalid_kj]]
    return Volume(winding_kji[..., :-1] != 0, grid.ijk_to_mm)


def _hash_corners(mesh: Mesh) -> np.ndarray:
    """Return (3, F) random 64-bit hashes of the triangles' vertex indices."""
    hashes = np.random.default_rng(0).integers(2**63, size=len(mesh.vertices), dtype=np.uint64)
    return hashes.take(mesh.triangles).T


def _is_consistently_oriented(mesh: Mesh) -> bool:
    """Whether each directed edge has an opposite one, so that their signed hashes sum to zero."""
    starts = _hash_corners(mesh)
    ends = starts[[1, 2, 0]]
    return not (starts * (ends >> np.uint64(7)) - ends * (starts >> np.uint64(7))).sum()


def has_interior(mesh: Mesh) -> bool:
    """Whether crossings define an inside: no boundary, and no internal face over 5 mm wide."""
    # The hashes of paired edges cancel, which needs no sorting.
    a, b, c = _hash_corners(mesh)
    if not np.bitwise_xor.reduce(a * b ^ b * c ^ c * a):
        return True
    if mesh.is_boundary_vertex.any():
        return False
    edges = mesh.adjacency.tocoo()
    starts, ends = edges.row[edges.data % 2 == 1], edges.col[edges.data % 2 == 1]
    rims = ndimage.value_indices(label_graph_components(starts, ends, len(mesh.vertices))[starts])
    widths_mm = [np.ptp(mesh.vertices[starts[indices]], axis=0).max() for indices in rims.values()]
    return max(widths_mm) <= _MAX_INTERNAL_FACE_WIDTH_MM


def voxelise_shells(mesh_mm: Mesh, grid: Grid) -> Volume:
    """Voxelise a user's mesh: overlapping shells are united, and an enclosed shell is a cavity.

    Shells with a boundary or an internal face may be patches of one surface, so they are merged.
    """
    inside_kji, shells = np.zeros(grid.shape_kji, bool), mesh_mm.split_components()
    open_shell = None
    if not has_interior(mesh_mm):
        open_shell = concatenate_meshes([shell for shell in shells if not has_interior(shell)])
        shells = [open_shell, *(shell for shell in shells if has_interior(shell))]
    shells.sort(key=lambda shell: -np.ptp(shell.vertices, axis=0).prod())
    outside_sign = np.sign(shells[0].volume) if len(shells) > 1 else 0
    for shell in shells:
        unclipped_box = grid.get_bounding_box(shell.vertices, 0)
        limits = np.clip(
            [[s.start for s in unclipped_box], [s.stop for s in unclipped_box]], 0, grid.shape_kji
        )
        box = tuple(map(slice, *limits))
        if not inside_kji[box].size:
            continue
        if shell is open_shell:
            shell_kji = voxelise_open(shell, grid.crop(box)).array_kji
        else:
            shell_kji = voxelise(shell, grid.crop(box), _is_consistently_oriented(shell)).array_kji
        enclosed_fraction = np.count_nonzero(shell_kji & inside_kji[box]) / (
            np.count_nonzero(shell_kji) + 1e-9
        )
        is_cavity = box == unclipped_box and (
            enclosed_fraction > _MIN_ENCLOSED_FRACTION
            or (
                enclosed_fraction > _MIN_INWARD_ENCLOSED_FRACTION
                and shell.volume * outside_sign < 0
            )
        )
        np.copyto(inside_kji[box], not is_cavity, where=shell_kji)
    return Volume(inside_kji, grid.ijk_to_mm)
