"""Training pairs from intact bones: a random warp and random defects for every example."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from cranioshape.geometry.torch_volumes import (
    build_rotation_matrices,
    get_constant,
    get_grid_points_mm,
    sample_volumes,
)
from cranioshape.learning.random_fields import (
    sample_bernoulli,
    sample_normal,
    sample_smooth_volumes,
    sample_uniform,
)
from training.defect_regions import (
    FAR_MM,
    RegionSampler,
    broadcast_to_grid,
    keep_with_probability,
    project_grid,
)

# A point of the sagittal, coronal and lambdoid sutures' planes in the skull atlas, and the normals.
_SUTURE_ORIGIN_MM = (0.0, -10.0, 68.0)
_SUTURE_NORMALS = ((1.0, 0.0, 0.0), (0.0, 0.95, -0.3), (0.0, 0.88, -0.48))
_LAMBDOID_OFFSET_MM = 95.0


@dataclass(frozen=True)
class Augmentation:
    warp_strength: float = 1.0
    lower_warp_gain: float = 0.0
    """Extra amplitude of the fine warp below z = -20 mm, where skulls vary more."""
    crop_probability: float = 0.0
    suture_probability: float = 0.0
    thickness_probability: float = 0.0


@dataclass(frozen=True)
class Examples:
    occupancy: Tensor
    """(B, 1, K, J, I): the fraction of each voxel that the defective bone fills."""
    depths: Tensor
    """(B, 2, K, J, I): depth in mm inside the defect, and inside the range that holds bone."""
    sources_mm: Tensor
    """(B, 3, K, J, I): where in its intact bone each voxel comes from."""
    intact: Tensor
    """(B, 1, ...): those bones, at half the spacing."""
    region_mask: Tensor
    """(B, 1, K, J, I): a simulated user's marking of the defects; zero in most examples."""


def _sample_warp(
    batch_size: int, points_mm: Tensor, spacing_mm: float, augmentation: Augmentation
) -> Tensor:
    """Return (B, 3, K, J, I) source positions: mostly symmetric, and half of them mirrored."""
    shape, device = tuple(points_mm.shape[:3]), points_mm.device
    strength = augmentation.warp_strength
    # A bone with a large defect is aligned less well than the intact one was.
    pose_gain = 1 + (strength * sample_uniform(0, 1, batch_size, 1, device=device)) ** 2
    rotations = sample_normal((0.02, 0.008, 0.008), batch_size, device=device) * pose_gain
    shifts_mm = sample_normal((0.4, 1.0, 1.0), batch_size, device=device) * pose_gain
    stretch = torch.diag_embed(
        1 + strength * sample_normal((0.025,) * 3, batch_size, device=device)
    )
    stretch[:, 1, 2] = strength * 0.03 * torch.randn(batch_size, device=device)
    is_plagiocephalic = sample_bernoulli(0.15, batch_size, device=device)
    stretch[:, 1, 0] = strength * 0.035 * torch.randn(batch_size, device=device) * is_plagiocephalic
    sources_mm = project_grid(points_mm, shifts_mm, build_rotation_matrices(rotations) @ stretch)
    broad_mm, fine_mm = (
        sample_smooth_volumes(batch_size, 3, shape, length_mm / spacing_mm, device)
        * sample_uniform(0, strength * max_mm, batch_size, 1, 1, 1, 1, device=device)
        for length_mm, max_mm in ((60.0, 2.6), (24.0, 0.7))
    )
    fine_gain = 1 + augmentation.lower_warp_gain * (-(points_mm[..., 2] + 20) / 8).sigmoid()
    displacements_mm = broad_mm + fine_mm * fine_gain
    mirror_weights = get_constant((-0.6, 0.6, 0.6), device)[:, None, None, None]
    sources_mm += 0.8 * displacements_mm + mirror_weights * displacements_mm.flip(-1)
    sources_mm[:, 0] *= broadcast_to_grid(
        1 - 2.0 * sample_bernoulli(0.5, batch_size, device=device)
    )
    return sources_mm


def _sum_neighbourhoods(volumes: Tensor) -> Tensor:
    """Sum the 3 x 3 x 3 neighbourhood of each voxel of (B, K, J, I) `volumes`."""
    for axis in (1, 2, 3):
        volumes = volumes + volumes.roll(1, axis) + volumes.roll(-1, axis)
    return volumes


def _vary_thickness(intact: Tensor, probability: float) -> Tensor:
    """Dilate or erode uint8 masks by up to a voxel, as another threshold of the CT would.

    Erosion opens thin walls, so the network learns that such holes are not defects.
    """
    batch_size, device = len(intact), intact.device
    levels = broadcast_to_grid(torch.randint(5, 33, (batch_size,), device=device).byte())
    varied = (_sum_neighbourhoods(intact) + 14 * intact > levels).byte()
    return torch.where(
        broadcast_to_grid(sample_bernoulli(probability, batch_size, device=device)), varied, intact
    )


def _sample_sutures_mm(batch_size: int, points_mm: Tensor) -> Tensor:
    """Return the depth inside a child's open sutures and anterior fontanelle."""
    shape, device = tuple(points_mm.shape[:3]), points_mm.device
    origins_mm = get_constant(_SUTURE_ORIGIN_MM, device) + sample_normal(
        (2.0, 6.0, 0.0), batch_size, device=device
    )
    normals = get_constant(_SUTURE_NORMALS, device) + sample_normal(
        (0.05,) * 3, batch_size, 3, device=device
    )
    noise = sample_smooth_volumes(batch_size, 4, shape, 10.0, device)
    planes_mm = project_grid(points_mm, origins_mm, normals) + 1.5 * noise[:, :3]
    sagittal_mm, coronal_mm, lambdoid_mm = planes_mm.unbind(1)
    lambdoid_mm = lambdoid_mm - _LAMBDOID_OFFSET_MM
    distance_mm = sagittal_mm.abs().maximum(lambdoid_mm)
    distance_mm = distance_mm.minimum(coronal_mm.abs()).minimum(lambdoid_mm.abs())
    half_width_mm = broadcast_to_grid(sample_uniform(0.4, 2.0, batch_size, device=device))
    sutures_mm = half_width_mm * (1 + 0.4 * noise[:, 3]) - distance_mm
    fontanelle_mm = broadcast_to_grid(sample_uniform(-14, 14, batch_size, device=device))
    fontanelle_mm = fontanelle_mm - 0.7 * (sagittal_mm.abs() + coronal_mm.abs())
    return sutures_mm.maximum(fontanelle_mm).minimum(points_mm[..., 2] + 15)


def _sample_region_mask(region_mm: Tensor, points_mm: Tensor, spacing_mm: float) -> Tensor:
    """Return (B, K, J, I) markings: absent, exact as for a resection, dilated, or partial."""
    batch_size, device = len(region_mm), region_mm.device
    margin_mm = broadcast_to_grid(sample_uniform(-4, 12, batch_size, device=device).clamp(min=0))
    noise = sample_smooth_volumes(batch_size, 1, tuple(region_mm.shape[1:]), 12.0, device)[:, 0]
    plane_normals = sample_normal((1.0,) * 3, batch_size, 1, device=device)
    heights_mm = project_grid(points_mm, torch.zeros_like(plane_normals[:, 0]), plane_normals)
    is_excluded = (heights_mm[:, 0] > 0) & broadcast_to_grid(
        sample_bernoulli(0.3, batch_size, device=device)
    )
    is_excluded |= broadcast_to_grid(sample_bernoulli(0.65, batch_size, device=device))
    mask = (0.5 + (region_mm + margin_mm * (1 + 0.4 * noise)) / spacing_mm).clamp(0, 1)
    return mask.masked_fill(is_excluded, 0)


def _sample_taper_mm(occupancy: Tensor) -> Tensor:
    """Return how much farther some defects reach along the tables than between them.

    That leaves the rounded or knife-edged rim of healed bone.
    """
    batch_size, device = len(occupancy), occupancy.device
    blurred = _sum_neighbourhoods(_sum_neighbourhoods(occupancy[:, 0])) / 27**2
    length_mm = sample_uniform(4, 20, batch_size, device=device) * sample_bernoulli(
        0.25, batch_size, device=device
    )
    return broadcast_to_grid(length_mm) * (0.7 - blurred.clamp(min=0.4))


def _sample_scanned_range_mm(batch_size: int, points_mm: Tensor, crop_probability: float) -> Tensor:
    """Return the height above the scan's first slice, which is often at the orbits."""
    device = points_mm.device
    up_directions = functional.normalize(
        sample_normal((0.05, 0.2, 0.0), batch_size, device=device)
        + get_constant((0.0, 0.0, 1.0), device),
        dim=1,
    )
    min_height_mm = torch.where(
        sample_bernoulli(crop_probability, batch_size, device=device),
        sample_uniform(-70, -18, batch_size, device=device),
        -FAR_MM,
    )
    return project_grid(points_mm, up_directions * min_height_mm[:, None], up_directions[:, None])[
        :, 0
    ]


def simulate_examples(
    intact: Tensor,
    shape_kji: tuple[int, ...],
    spacing_mm: float,
    sample_regions: RegionSampler,
    augmentation: Augmentation,
) -> Examples:
    """Make one example from each (B, ...) uint8 bone, given centred at half the spacing."""
    batch_size, device = len(intact), intact.device
    points_mm = get_grid_points_mm(shape_kji, spacing_mm, device)
    sources_mm = _sample_warp(batch_size, points_mm, spacing_mm, augmentation)
    intact = _vary_thickness(intact, augmentation.thickness_probability)

    counts = intact[:, 1:] + intact[:, :-1]
    counts = counts[:, :, 1:] + counts[:, :, :-1]
    counts = counts[..., 1:] + counts[..., :-1]
    x_mm, y_mm, z_mm = sources_mm.unbind(1)
    slice_mm = broadcast_to_grid(sample_uniform(1.5, 4, batch_size, device=device))
    is_thick = broadcast_to_grid(sample_bernoulli(0.08, batch_size, device=device))
    z_mm = torch.where(is_thick, (z_mm / slice_mm).round() * slice_mm, z_mm)
    sample_points_mm = torch.stack([x_mm, y_mm, z_mm], -1)
    occupancy = sample_volumes(counts[:, None].float(), spacing_mm / 2, sample_points_mm) / 8

    region_mm = sample_regions(batch_size, points_mm)
    defect_mm = region_mm + _sample_taper_mm(occupancy)
    # Neither bone outside the scanned range nor an open suture counts as a defect.
    present_mm = _sample_scanned_range_mm(batch_size, points_mm, augmentation.crop_probability)
    if augmentation.suture_probability:
        sutures_mm = keep_with_probability(
            augmentation.suture_probability, _sample_sutures_mm(batch_size, points_mm)
        )
        present_mm = present_mm.minimum((-sutures_mm).maximum(defect_mm))
    kept_fraction = (0.5 + (-defect_mm).minimum(present_mm) / spacing_mm).clamp(0, 1)
    return Examples(
        occupancy * kept_fraction[:, None],
        torch.stack([defect_mm, present_mm], 1),
        sources_mm,
        intact[:, None].float(),
        _sample_region_mask(region_mm, points_mm, spacing_mm)[:, None],
    )
