"""The inside of an open mesh, from its generalized winding number.

The winding number jumps by 1 across the surface and is harmonic elsewhere, so it solves a Poisson
equation. Its level 0.5 follows the mesh exactly and spans each opening. The borders of a skull's
inner and outer surfaces cancel, so they are joined to each other and a defect stays open.
"""

import numpy as np
from scipy import fft

from cranioshape.geometry.crossings import Crossings, iterate_crossings
from cranioshape.geometry.mesh import Mesh, label_graph_components
from cranioshape.geometry.volume import Grid, Volume

_MARGIN_MM = 8.0


def _find_patches(mesh: Mesh) -> tuple[np.ndarray, np.ndarray]:
    """Return each triangle's manifold patch, and the sign that makes its winding consistent."""
    count = len(mesh.triangles)
    starts, ends = mesh.triangles.ravel(), np.roll(mesh.triangles, 1, 1).ravel()
    keys = np.minimum(starts, ends).astype(np.int64) << 32 | np.maximum(starts, ends)
    order = keys.argsort()
    _, offsets, counts = np.unique(keys[order], return_index=True, return_counts=True)
    first, second = order[offsets[counts == 2]], order[offsets[counts == 2] + 1]
    # Node t is triangle t as it is, and node t + count is the same triangle reversed.
    shifts = count * (starts[first] == starts[second])
    first, second = first // 3, second // 3
    groups = label_graph_components(
        np.r_[first, first + count], np.r_[second + shifts, second + count - shifts], 2 * count
    ).reshape(2, count)
    return groups.min(0), np.where(groups[0] <= groups[1], 1, -1)


def _vote_orientation(crossings: Crossings, triangle_count: int) -> np.ndarray:
    """Return, for each triangle, how many rows find that it faces outwards, minus the others.

    Along a row, entries and exits alternate. A row with an odd count met an opening and abstains.
    """
    rows = crossings.k.astype(np.int64) << 32 | crossings.j
    order = np.lexsort((crossings.i, rows))
    _, offsets, counts = np.unique(rows[order], return_index=True, return_counts=True)
    is_exit = (np.arange(len(order)) - offsets.repeat(counts)) % 2 == 1
    votes = np.where(is_exit == crossings.is_exit[order], 1, -1) * (counts % 2 == 0).repeat(counts)
    return np.bincount(crossings.triangle_indices[order], votes, triangle_count)


def _solve_poisson(divergence_kji: np.ndarray) -> np.ndarray:
    """Invert the 7-point Laplacian, with zero beyond the array."""
    spectrum = fft.dstn(divergence_kji, overwrite_x=True, workers=-1)
    along_k, along_j, along_i = (
        (2 * np.cos(np.pi * np.arange(1, size + 1) / size) - 2).astype(np.float32)
        for size in spectrum.shape
    )
    for layer, eigenvalue in zip(spectrum, along_k, strict=True):
        layer /= eigenvalue + along_j[:, None] + along_i
    return fft.idstn(spectrum, overwrite_x=True, workers=-1)


def _get_axis_views(array_kji: np.ndarray) -> list[np.ndarray]:
    """Return views whose last axis is i, j and k in turn. Cyclic shifts keep the handedness."""
    return [array_kji.transpose(np.roll(range(3), shift)) for shift in range(3)]


def _compute_winding(
    shape_kji: tuple[int, ...], crossings: list[Crossings], signs: np.ndarray
) -> np.ndarray:
    """Return the winding number, given `crossings` for each axis and each triangle's sign."""
    divergence_kji = np.zeros(shape_kji, np.float32)
    for view, axis_crossings in zip(_get_axis_views(divergence_kji), crossings, strict=True):
        jumps = (
            np.where(axis_crossings.is_exit, -1, 1) * signs[axis_crossings.triangle_indices]
        ).astype(np.float32)
        next_i = np.ceil(axis_crossings.i).astype(int)
        np.add.at(view, (axis_crossings.k, axis_crossings.j, next_i - 1), jumps)
        np.add.at(view, (axis_crossings.k, axis_crossings.j, next_i), -jumps)
    return _solve_poisson(divergence_kji)


def _find_internal_patches(
    winding_kji: np.ndarray, crossings: list[Crossings], patches: np.ndarray
) -> np.ndarray:
    """Return whether each triangle's patch has the solid on both sides, as a shared wall does."""
    excess = np.zeros(2 * len(patches))
    for view, axis_crossings in zip(_get_axis_views(winding_kji), crossings, strict=True):
        next_i = np.ceil(axis_crossings.i).astype(int)
        # The two sides sum to 1 at the boundary, and to 2 at an internal face.
        sums = (
            view[axis_crossings.k, axis_crossings.j, next_i - 1]
            + view[axis_crossings.k, axis_crossings.j, next_i]
        )
        excess += np.bincount(patches[axis_crossings.triangle_indices], sums - 1.5, len(excess))
    return excess[patches] > 0


def voxelise_open(open_mm: Mesh, grid: Grid) -> Volume:
    """Return the mask of `open_mm` on `grid`. It may have internal walls, and any winding."""
    box = grid.get_bounding_box(open_mm.vertices, _MARGIN_MM)
    domain = grid.crop(
        tuple(slice(s.start, s.start + fft.next_fast_len(s.stop - s.start, True)) for s in box)
    )
    crossings = []
    for shift in range(3):
        shape_kji = tuple(np.roll(domain.shape_kji, shift).tolist())
        rotated = Grid(shape_kji, domain.ijk_to_mm[:, [*np.roll(range(3), -shift), 3]])
        batches = zip(*iterate_crossings(open_mm, rotated), strict=True)
        crossings.append(Crossings(*map(np.concatenate, batches)))
    patches, signs = _find_patches(open_mm)
    votes = np.sum(
        [_vote_orientation(axis_crossings, len(signs)) for axis_crossings in crossings], 0
    )
    signs *= np.sign(np.bincount(patches, votes * signs)).astype(int)[patches]
    winding_kji = _compute_winding(domain.shape_kji, crossings, signs)
    is_internal = _find_internal_patches(winding_kji, crossings, patches) & (signs != 0)
    if is_internal.any():
        winding_kji = _compute_winding(domain.shape_kji, crossings, signs * ~is_internal)
    return Volume(winding_kji > 0.5, domain.ijk_to_mm).crop_to_grid(grid)
