"""Nearest neighbours within batches of point clouds, in torch."""

import torch
from scipy.spatial import KDTree
from torch import Tensor

_MAX_PAIR_COUNT = 2**26


def compute_squared_distances(queries: Tensor, points: Tensor) -> Tensor:
    """Return (B, Q, N) for (B, Q, 3) queries and (B, N, 3) points, in full precision."""
    with torch.autocast(queries.device.type, enabled=False):
        # In homogeneous coordinates, one matrix product gives the result with no second pass.
        left = [-2 * queries, queries.square().sum(-1, True), torch.ones_like(queries[..., :1])]
        right = [points, torch.ones_like(points[..., :1]), points.square().sum(-1, True)]
        return torch.cat(left, -1) @ torch.cat(right, -1).mT


@torch.no_grad()
def find_nearest_neighbours(queries: Tensor, points: Tensor, count: int) -> Tensor:
    """Return the (B, Q, count) indices of each query's nearest points, unsorted."""
    if points.device.type == "cpu" and count > 1:  # where a tree is faster than all pairs
        clouds = zip(
            *(each.float().nan_to_num().numpy() for each in (queries, points)), strict=True
        )
        return torch.stack([torch.from_numpy(KDTree(p).query(q, count)[1]) for q, p in clouds])

    def select_nearest(distances: Tensor) -> Tensor:
        if count == 1:
            return distances.argmin(-1, keepdim=True)
        return distances.topk(count, largest=False, sorted=False).indices

    chunks = queries.split(max(1, _MAX_PAIR_COUNT // points[..., 0].numel()), 1)
    return torch.cat(
        [select_nearest(compute_squared_distances(chunk, points)) for chunk in chunks], 1
    )


def query_ball(centres: Tensor, points: Tensor, count: int, radius: float) -> tuple[Tensor, Tensor]:
    """Return (B, Q, count) indices of points within a radius, and their offsets in radii.

    Where there are too few, the nearest is repeated.
    """
    indices = find_nearest_neighbours(centres, points, min(count, points.shape[1]))
    distances = (gather_rows(points, indices) - centres[:, :, None]).norm(dim=-1)
    indices = indices.where(distances <= radius, indices.gather(2, distances.argmin(2, True)))
    return indices, (gather_rows(points, indices) - centres[:, :, None]) / radius


def compute_nearest_squared_distances(queries: Tensor, points: Tensor) -> Tensor:
    """Return the (B, Q) squared distances to the nearest points, as Chamfer losses sum them."""
    return (
        (queries - gather_rows(points, find_nearest_neighbours(queries, points, 1)[..., 0]))
        .square()
        .sum(-1)
    )


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Select rows of (B, N, C) `values` by (B, ...) `indices`, giving (B, ..., C)."""
    batch, count, _ = values.shape
    starts = torch.arange(batch, device=values.device)[:, None] * count
    rows = values.flatten(0, 1).index_select(0, (indices.flatten(1) + starts).flatten())
    return rows.unflatten(0, indices.shape)


def sample_mask_indices(
    mask: Tensor, count: int, generator: torch.Generator | None = None
) -> Tensor:
    """Return (B, count) indices of true entries of a (B, N) mask, repeating if there are too few.

    Sampling is stratified by index, so it is spatially uniform if the index order is.
    """
    ranks = mask.cumsum(1, dtype=torch.int32)
    jitter = torch.rand(len(mask), count, generator=generator).to(ranks.device, non_blocking=True)
    target_ranks = (torch.arange(count, device=ranks.device) + jitter) * (ranks[:, -1:] / count)
    return torch.searchsorted(ranks, target_ranks.int(), right=True).clamp(max=mask.shape[1] - 1)
