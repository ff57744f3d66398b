"""The geometry that Point Transformer V3 needs: curve orders, patches, neighbours and pooling.

It depends on positions alone, so it is built once and serves every pass over the same points.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from cranioshape.geometry.neighbours import gather_rows


@dataclass(frozen=True)
class Patches:
    point_indices: Tensor
    """(P, K) indices of the points that attend to each other."""
    is_valid: Tensor
    """(P, K), false where a cloud is shorter than a patch."""
    output_indices: Tensor
    """(N,) the index of each point's output in the flattened patches."""


@dataclass(frozen=True)
class Neighbourhood:
    """The occupied voxels that a convolution of one size joins."""

    coordinates: Tensor
    """(V, 4): each voxel's cloud and cell."""
    cloud_count: int
    size: int
    depth: int
    pairs: dict[int, Any] = field(default_factory=dict)
    """spconv's form of the table, by the number of signals."""

    def __len__(self) -> int:
        return len(self.coordinates)

    @cached_property
    def table(self) -> Tensor:
        """(V, size ** 3) voxel indices, with V for an empty voxel."""
        side = (1 << self.depth) + self.size  # the margin keeps offsets out of other rows
        cloud, x, y, z = self.coordinates.T
        keys = ((cloud * side + x) * side + y) * side + z
        steps = torch.arange(self.size, device=keys.device) - self.size // 2
        offsets = ((steps[:, None, None] * side + steps[:, None]) * side + steps).flatten()
        sorted_keys, order = keys.sort()
        target_keys = offsets[:, None] + sorted_keys  # searching in rising order is faster
        positions = torch.searchsorted(sorted_keys, target_keys).clamp(max=len(keys) - 1)
        table = torch.where(
            sorted_keys.take(positions) == target_keys, order.take(positions), len(keys)
        )
        return table.T.index_select(0, order.argsort())


@dataclass(frozen=True)
class Level:
    """One resolution. Its N points are numbered through all clouds, and fill V voxels."""

    neighbours: Neighbourhood
    voxel_indices: Tensor | None
    """(N,) at the finest level, where points may share a voxel; None where they are the voxels."""
    patches: list[Patches]
    parent_indices: Tensor | None
    """(N,) each point's index in the next level."""


@dataclass(frozen=True)
class Hierarchy:
    levels: list[Level]
    stem_neighbours: Neighbourhood


def encode_morton(cells: Tensor, depth: int) -> Tensor:
    """Interleave the bits of (..., 3) integer cells, x most significant."""
    bits = torch.arange(depth, device=cells.device)
    shifts = 3 * bits + torch.arange(2, -1, -1, device=cells.device)[:, None]
    return (((cells[..., None] >> bits) & 1) << shifts).sum((-2, -1))


def encode_hilbert(cells: Tensor, depth: int) -> Tensor:
    """Return each cell's index along the Hilbert curve, by Skilling's transform."""
    axes = list(cells.unbind(-1))
    for bit in range(depth - 1, 0, -1):
        lower = (1 << bit) - 1
        for axis in range(3):
            is_set = (axes[axis] & (1 << bit)) > 0
            swap = ((axes[0] ^ axes[axis]) & lower).masked_fill(is_set, 0)
            axes[axis] = axes[axis] ^ swap
            axes[0] = axes[0] ^ swap.masked_fill(is_set, lower)
    codes = encode_morton(torch.stack(axes, -1), depth)
    for shift in (1, 2, 4, 8, 16, 32):  # from Gray code to binary
        codes = codes ^ (codes >> shift)
    return codes


def sample_along_curve(points: Tensor, count: int) -> Tensor:
    """Pick (B, count, 3) of (B, N, 3) points, within 8 of the origin, evenly along Morton's curve.

    Farthest points would take a GPU thousands of calls in a row without a compiled kernel.
    """
    cells = (points * 32 + 256).clamp(0, 511).long()
    ranks = torch.linspace(0, points.shape[1] - 1, count, device=points.device).long()
    return gather_rows(points, encode_morton(cells, 9).argsort(1)[:, ranks])


def _build_patches(
    codes: Tensor, cloud_indices: Tensor, counts: Tensor, size: int
) -> list[Patches]:
    """Cut each of (orders, N) codes into runs. `counts` is on the CPU, so shapes need no sync."""
    size = min(size, int(counts.max()))
    runs = (counts + size - 1) // size
    cloud = torch.repeat_interleave(runs)
    first_run, first_point = runs.cumsum(0) - runs, counts.cumsum(0) - counts
    # A short last run is padded with the points before it.
    start = (torch.arange(len(cloud)) - first_run[cloud]) * size
    start = first_point[cloud] + start.minimum((counts[cloud] - size).clamp(min=0))
    end = (first_point + counts)[cloud]
    start, end, first_run, first_point = (
        part.to(codes.device, non_blocking=True) for part in (start, end, first_run, first_point)
    )
    ranks = start[:, None] + torch.arange(size, device=codes.device)
    is_valid = ranks < end[:, None]
    ranks = ranks % codes.shape[1]

    # Sorting keeps the clouds in order, so `cloud_indices` applies to ranks too.
    rank = torch.arange(codes.shape[1], device=codes.device)
    run = first_run[cloud_indices] + (rank - first_point[cloud_indices]) // size
    orders = codes.argsort(dim=1, stable=True)
    output_indices = torch.empty_like(orders).scatter_(
        1, orders, (run * size + rank - start[run]).expand_as(orders)
    )
    return [
        Patches(order[ranks], is_valid, indices)
        for order, indices in zip(orders, output_indices, strict=True)
    ]


@torch.no_grad()
def build_hierarchy(
    points: Tensor, voxel_size: float, depth: int, level_count: int, patch_size: int
) -> Hierarchy:
    """Serialise (B, N, 3) clouds on a fixed grid of 2 ** depth voxels a side about the origin."""
    batch, count, _ = points.shape
    cells = ((points / voxel_size).floor().long() + (1 << depth - 1)).clamp(0, (1 << depth) - 1)
    cells = cells.flatten(0, 1)
    cloud_indices = torch.arange(batch * count, device=points.device) // count
    cell_pairs = torch.stack([cells, torch.cat([cells[:, :2].flip(1), cells[:, 2:]], 1)])
    codes = torch.cat([encode_morton(cell_pairs, depth), encode_hilbert(cell_pairs, depth)])
    codes = codes | (cloud_indices << 3 * depth)

    # One sort numbers the voxels of every level, and one sync fetches all their counts.
    sorted_codes, order = codes[0].sort()
    coarse = sorted_codes >> 3 * torch.arange(level_count, device=points.device)[:, None]
    is_run_start = torch.ones_like(coarse, dtype=torch.bool)
    is_run_start[:, 1:] = coarse[:, 1:] != coarse[:, :-1]
    voxel_ids = torch.empty_like(coarse).scatter_(
        1, order.expand_as(coarse), is_run_start.cumsum(1) - 1
    )
    voxel_counts = is_run_start.unflatten(1, (batch, count)).sum(2).cpu()

    built_levels = []
    all_indices = torch.arange(batch * count, device=points.device)
    for level in range(level_count):
        # Any point of a voxel can represent it.
        representatives = all_indices.new_empty(int(voxel_counts[level].sum())).scatter_(
            0, voxel_ids[level], all_indices
        )
        coordinates = torch.cat(
            [cloud_indices[representatives, None], cells[representatives] >> level], 1
        )
        if level == 0:
            stem_neighbours = Neighbourhood(coordinates, batch, 5, depth)
        level_indices = representatives if level else all_indices
        counts = voxel_counts[level] if level else torch.full((batch,), count)
        built_levels.append(
            Level(
                Neighbourhood(coordinates, batch, 3, depth),
                None if level else voxel_ids[0],
                _build_patches(
                    codes[:, level_indices] >> 3 * level,
                    cloud_indices[level_indices],
                    counts,
                    patch_size,
                ),
                voxel_ids[level + 1, level_indices] if level + 1 < level_count else None,
            )
        )
    return Hierarchy(built_levels, stem_neighbours)
