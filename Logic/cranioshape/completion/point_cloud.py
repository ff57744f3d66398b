"""The point cloud that the flow reads: the estimate's surface, then the bone around it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from cranioshape.atlas.anatomy import SPACING_MM
from cranioshape.atlas.regions import CRANIUM_CENTRE_MM
from cranioshape.completion.unet import compute_log_probability
from cranioshape.geometry.neighbours import compute_squared_distances, sample_mask_indices
from cranioshape.geometry.torch_volumes import get_constant, get_grid_points_mm, sample_volumes

SURFACE_POINT_COUNT, BONE_POINT_COUNT = 1792, 768
POINT_FEATURE_COUNT, CONTEXT_FEATURE_COUNT = 9, 32
_PROBE_OFFSETS_MM = (-3.0, -1.2, -0.4, 0.4, 1.2)
_DEPTHS_MM, _MIRROR_OFFSETS_MM = (2.0, 4.5, 7.0, 10.0), (-4.0, -2.0, 0.0, 2.0, 4.0)


@dataclass(frozen=True)
class FlowPointCloud:
    points_mm: Tensor
    """(B, N, 3) in the atlas frame; the first SURFACE_POINT_COUNT are the ones that move."""
    normals: Tensor
    point_features: Tensor
    """(B, N, POINT_FEATURE_COUNT): logits along the normal, and the distance to the bone."""
    context_features: Tensor
    """(B, SURFACE_POINT_COUNT, CONTEXT_FEATURE_COUNT): further predictors of the error."""


def _sample_boundary(
    sample_occupancy: Callable[[Tensor], Tensor],
    is_inside: Tensor,
    is_eligible: Tensor,
    point_count: int,
    generator: torch.Generator | None,
) -> tuple[Tensor, Tensor]:
    """Return points and outward normals where an occupancy is 0.5, for (B, K, J, I) masks."""
    crossings = torch.stack([is_inside != is_inside.roll(-1, axis) for axis in (3, 2, 1)], -1)
    edges = sample_mask_indices(
        (crossings & is_eligible[..., None]).flatten(1), point_count, generator
    )
    axes = torch.eye(3, device=is_inside.device)
    starts_mm = get_grid_points_mm(
        tuple(is_inside.shape[1:]), SPACING_MM, is_inside.device
    ).flatten(0, 2)
    stride_mm = axes[edges % 3] * SPACING_MM / 2
    points_mm = starts_mm[edges // 3] + stride_mm
    starts_inside = is_inside.flatten(1).gather(1, edges // 3)
    for _ in range(4):
        stride_mm = stride_mm / 2
        is_before_boundary = (sample_occupancy(points_mm) > 0.5) == starts_inside
        points_mm = points_mm + torch.where(is_before_boundary[..., None], stride_mm, -stride_mm)
    gradients = sample_occupancy(points_mm[:, :, None] - 0.9 * axes) - sample_occupancy(
        points_mm[:, :, None] + 0.9 * axes
    )
    return points_mm, functional.normalize(gradients, dim=-1)


def _compute_context_features(
    points_mm: Tensor, normals: Tensor, occupancy: Tensor, missing: Tensor
) -> Tensor:
    """Encode each point's position, and the bone and gap around it and its mirror image."""
    device = points_mm.device
    symmetric_mm = torch.stack([points_mm, points_mm * get_constant((-1.0, 1.0, 1.0), device)], -2)
    volumes, pooled_features = torch.cat([occupancy, missing], 1), []
    for level in range(1, 5):
        volumes = functional.avg_pool3d(volumes, 2)
        blurred = functional.avg_pool3d(volumes, 3, 1, 1)
        pooled_features.append(
            sample_volumes(blurred, SPACING_MM * 2**level, symmetric_mm).movedim(1, -1).flatten(2)
        )
    radial_directions = functional.normalize(
        points_mm - get_constant(CRANIUM_CENTRE_MM, device), dim=-1
    )
    behind_mm = (
        points_mm[:, :, None] - normals[:, :, None] * get_constant(_DEPTHS_MM, device)[:, None]
    )
    beside_mm = (
        points_mm[:, :, None]
        + normals[:, :, None] * get_constant(_MIRROR_OFFSETS_MM, device)[:, None]
    )
    context_features = [
        (torch.cat(pooled_features, -1) + 0.01).log() / 2 + 1,
        torch.cat([points_mm[..., :1].abs(), points_mm[..., 1:]], -1) / 50,
        torch.stack(
            [(normals * radial_directions).sum(-1), normals[..., 0].abs(), normals[..., 2]], -1
        ),
        sample_volumes(missing, SPACING_MM, behind_mm)[:, 0],
        sample_volumes(occupancy.flip(-1), SPACING_MM, beside_mm)[:, 0],
        # Each anatomy has a grid of its own height.
        torch.full_like(points_mm[..., :1], occupancy.shape[2] / 16 - 6),
    ]
    return torch.cat(context_features, -1)


def build_point_cloud(
    logits: Tensor, occupancy: Tensor, generator: torch.Generator | None = None
) -> FlowPointCloud:
    """Sample the estimator's (B, 3, K, J, I) logits and the (B, 1, K, J, I) bone that it read."""

    def sample_bone(points_mm: Tensor) -> Tensor:
        return sample_volumes(occupancy, SPACING_MM, points_mm)[:, 0]

    def sample_missing(points_mm: Tensor) -> Tensor:
        probability = compute_log_probability(
            sample_volumes(logits, SPACING_MM, points_mm, "border")
        ).exp()
        return probability.minimum(1 - sample_bone(points_mm))

    is_bone = occupancy[:, 0] > 0.5
    is_missing = (compute_log_probability(logits).exp() > 0.5) & ~is_bone
    blocks = functional.max_pool3d(is_missing[:, None].float(), 4)
    is_nearby = (
        functional.interpolate(functional.max_pool3d(blocks, 5, 1, 2), scale_factor=4)[:, 0] > 0
    )
    surface_mm, surface_normals = _sample_boundary(
        sample_missing, is_missing, is_nearby, SURFACE_POINT_COUNT, generator
    )
    bone_mm, bone_normals = _sample_boundary(
        sample_bone, is_bone, is_nearby, BONE_POINT_COUNT, generator
    )

    points_mm = torch.cat([surface_mm, bone_mm], 1)
    normals = torch.cat([surface_normals, bone_normals], 1)
    probes_mm = (
        points_mm[:, :, None]
        + normals[:, :, None] * get_constant(_PROBE_OFFSETS_MM, logits.device)[:, None]
    )
    to_bone_mm = compute_squared_distances(points_mm, bone_mm).amin(-1).clamp(min=0).sqrt()
    is_surface_point = (
        torch.arange(points_mm.shape[1], device=logits.device) < SURFACE_POINT_COUNT
    ).expand_as(to_bone_mm)
    point_features = [
        sample_missing(probes_mm).logit(1e-3) / 3,
        2 * sample_bone(probes_mm[:, :, ::4]),
        torch.stack([(to_bone_mm / 3).log1p(), is_surface_point.float()], -1),
    ]
    context_features = _compute_context_features(
        surface_mm, surface_normals, occupancy, is_missing[:, None].float()
    )
    return FlowPointCloud(points_mm, normals, torch.cat(point_features, -1), context_features)
