"""Point clouds of simulated skull defects, computed in batches on the training device."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from cranioshape.atlas.anatomy import SKULL, SPACING_MM
from cranioshape.completion.point_cloud_flow import compute_unit_box_transform
from cranioshape.geometry.torch_volumes import get_grid_points_mm
from cranioshape.geometry.transforms import transform_points
from cranioshape.schema.errors import InputError
from training.data_files import load_mask
from training.defect_regions import sample_vault_defects

MIN_DEFECT_MM3 = 1500.0
_CANDIDATES_PER_POINT = 3
_SIMULATION_BATCH_SIZE = 16
_PREPARED_MARGIN_VOXELS = 8


def load_occupancies(
    prepared_directory: Path, device: torch.device, max_count: int | None = None
) -> Tensor:
    """Return the (N, K, J, I) occupancies of the prepared intact skulls, on the anatomy's grid."""
    directory = prepared_directory / "skull/complete"
    if not (paths := sorted(directory.glob("*.npy.xz"))[:max_count]):
        raise InputError(f"{directory}: has no skulls; run `python -m training prepare skull`")
    crop = (slice(_PREPARED_MARGIN_VOXELS, -_PREPARED_MARGIN_VOXELS),) * 3
    with ThreadPoolExecutor() as pool:
        masks = [torch.from_numpy(mask_kji)[crop] for mask_kji in pool.map(load_mask, paths)]
    return torch.cat([functional.avg_pool3d(mask.to(device)[None].float(), 2) for mask in masks])


def _keep_largest_component(missing: Tensor) -> Tensor:
    """Zero all but the largest connected component of each (K, J, I) occupancy in `missing`."""
    coarse_masks = (functional.max_pool3d(missing[:, None], 2)[:, 0] > 0.5).cpu().numpy()
    for mask_kji in coarse_masks:
        labels_kji = ndimage.label(mask_kji, np.ones((3, 3, 3)))[0]
        mask_kji &= labels_kji == np.bincount(labels_kji[mask_kji], minlength=1).argmax()
    is_kept = torch.from_numpy(coarse_masks).to(missing.device)[:, None].float()
    # The dilation keeps the component's partly filled voxels, and reaches no other component.
    is_kept = functional.max_pool3d(is_kept, 3, 1, 1)
    return missing * functional.interpolate(is_kept, scale_factor=2)[:, 0]


def sample_isosurface_points_mm(occupancy: Tensor, point_count: int) -> Tensor:
    """Return (B, point_count, 3) random crossings of 0.5 on the edges of (B, K, J, I) grids."""
    excess = functional.pad(occupancy, (1,) * 6) - 0.499
    shape_kji, device = tuple(excess.shape[1:]), excess.device
    is_inside = excess > 0
    is_crossing = torch.stack([is_inside != is_inside.roll(-1, axis) for axis in (3, 2, 1)], 1)
    is_crossing = is_crossing.flatten(1)
    scores = is_crossing * (1 + torch.rand(is_crossing.shape, device=device))
    scores, edge_indices = scores.topk(point_count)
    # A small surface has fewer crossings than `point_count`.
    edge_indices = edge_indices.where(scores > 0, edge_indices[:, :1])
    excess = excess.flatten(1)
    axes, voxel_indices = edge_indices // excess.shape[1], edge_indices % excess.shape[1]
    strides = torch.tensor([1, shape_kji[2], shape_kji[2] * shape_kji[1]], device=device)
    start = excess.gather(1, voxel_indices)
    end = excess.gather(1, (voxel_indices + strides[axes]) % excess.shape[1])
    offsets_mm = functional.one_hot(axes, 3) * (SPACING_MM * start / (start - end))[..., None]
    points_mm = get_grid_points_mm(shape_kji, SPACING_MM, device).reshape(-1, 3)
    return points_mm[voxel_indices] + offsets_mm


def select_farthest_points(candidates: Tensor, point_count: int) -> Tensor:
    """Map (B, N, 3) `candidates` to (B, point_count, 3) by farthest point sampling."""
    selected = [candidates[:, :1]]
    squared_distances = torch.full_like(candidates[..., 0], torch.inf)
    for _ in range(1, point_count):
        squared_distances = squared_distances.minimum((candidates - selected[-1]).square().sum(-1))
        selected.append(candidates.take_along_dim(squared_distances.argmax(1)[:, None, None], 1))
    return torch.cat(selected, 1)


def simulate_point_defects(
    occupancies: Tensor, example_count: int, point_counts: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """Return (example_count, N, 3) points of the bone and of the missing bone, in the unit box."""
    device, batch_size = occupancies.device, min(_SIMULATION_BATCH_SIZE, example_count)
    grid_points_mm = get_grid_points_mm(SKULL.shape_kji, SPACING_MM, device)
    bone_count, missing_count = (_CANDIDATES_PER_POINT * count for count in point_counts)
    batches_mm: list[Tensor] = []
    while sum(map(len, batches_mm)) < example_count:
        intact = occupancies[torch.randint(len(occupancies), (batch_size,), device=device)]
        depths_mm = sample_vault_defects(batch_size, grid_points_mm)
        missing = _keep_largest_component(intact * (depths_mm / SPACING_MM + 0.5).clamp(0, 1))
        candidates_mm = [
            sample_isosurface_points_mm(intact - missing, bone_count),
            sample_isosurface_points_mm(missing, missing_count),
        ]
        is_large = (missing > 0.5).sum((1, 2, 3)) * SPACING_MM**3 >= MIN_DEFECT_MM3
        batches_mm.append(torch.cat(candidates_mm, 1)[is_large])
    examples_mm = torch.cat(batches_mm)[:example_count].cpu().numpy()
    examples = torch.from_numpy(
        np.stack(
            [
                transform_points(compute_unit_box_transform(points_mm[:bone_count]), points_mm)
                for points_mm in examples_mm
            ],
            dtype=np.float32,
        )
    ).to(device)
    return (
        select_farthest_points(examples[:, :bone_count], point_counts[0]),
        select_farthest_points(examples[:, bone_count:], point_counts[1]),
    )
