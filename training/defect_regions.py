"""Random defect regions in an anatomy's atlas frame.

A region is a (B, K, J, I) field on an axis-aligned grid: roughly the depth inside it, in mm.
"""

import math
from collections.abc import Callable
from functools import cache, lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from cranioshape.geometry.torch_volumes import build_rotation_matrices, get_constant
from cranioshape.learning.random_fields import (
    sample_bernoulli,
    sample_normal,
    sample_smooth_volumes,
    sample_uniform,
)

type RegionSampler = Callable[[int, Tensor], Tensor]
"""Samples (B, K, J, I) regions, given B and the grid's (K, J, I, 3) points in mm."""

FAR_MM = 1000.0
# The vault's defects are sampled less often in a skull that also has those of the face and base.
_VAULT_DEFECT_RATE = 0.55


def broadcast_to_grid(values: Tensor) -> Tensor:
    """View one value for each example as (B, 1, 1, 1)."""
    return values.view(-1, 1, 1, 1)


def project_grid(points_mm: Tensor, origins_mm: Tensor, axes: Tensor) -> Tensor:
    """Return the (B, A, K, J, I) coordinates of the grid along (B, A, 3) `axes`."""
    x_mm, y_mm, z_mm = points_mm[:1, :1, :, 0], points_mm[:1, :, :1, 1], points_mm[:, :1, :1, 2]
    x_axes, y_axes, z_axes = axes[..., None, None, None, :].unbind(-1)
    offsets_mm = (axes * origins_mm[:, None]).sum(-1)[..., None, None, None]
    return (z_axes * z_mm - offsets_mm + y_axes * y_mm) + x_axes * x_mm


def keep_with_probability(probability: float, region_mm: Tensor) -> Tensor:
    is_absent = ~sample_bernoulli(probability, len(region_mm), device=region_mm.device)
    return region_mm.masked_fill(broadcast_to_grid(is_absent), -FAR_MM)


def _sample_border_noise_mm(batch_size: int, points_mm: Tensor) -> Tensor:
    shape, device = tuple(points_mm.shape[:3]), points_mm.device
    coarse_mm, fine_mm = (
        sample_smooth_volumes(batch_size, 1, shape, length_voxels, device)[:, 0]
        * broadcast_to_grid(sample_uniform(low_mm, high_mm, batch_size, device=device).clamp(min=0))
        for length_voxels, low_mm, high_mm in ((12.0, -1.2, 3.5), (3.5, -1.5, 1.5))
    )
    return coarse_mm + fine_mm


def _sample_ellipsoid(
    points_mm: Tensor, centres_mm: Tensor, outward_directions: Tensor, radii_mm: Tensor
) -> Tensor:
    """Return ellipsoids, some squared off, whose third axis is `outwards`."""
    batch_size, device = len(centres_mm), points_mm.device
    first_axis = functional.normalize(
        outward_directions.cross(torch.randn_like(outward_directions), -1), dim=-1
    )
    axes = (
        torch.stack([first_axis, outward_directions.cross(first_axis, -1), outward_directions], 1)
        / radii_mm[..., None]
    )
    squares = project_grid(points_mm, centres_mm, axes).square()
    squareness = broadcast_to_grid(sample_uniform(-2, 1, batch_size, device=device).clamp(min=0))
    radius = torch.lerp(squares.sum(1), squares.amax(1), squareness).sqrt()
    return (1 - radius) * broadcast_to_grid(radii_mm.mean(1))


def _sample_vault_hole(batch_size: int, points_mm: Tensor, max_radius_mm: float) -> Tensor:
    """Return a hole anywhere on the vault, or through the forehead, orbit and cheek."""
    device = points_mm.device
    is_facial = sample_bernoulli(0.22, batch_size, device=device)
    height = torch.where(
        is_facial,
        sample_uniform(-0.15, 0.45, batch_size, device=device),
        sample_uniform(0, 1, batch_size, device=device),
    )
    height -= 0.35 * sample_bernoulli(
        0.12, batch_size, device=device
    )  # temporal, suboccipital or zygomatic
    azimuth = sample_uniform(-1, 1, batch_size, device=device) * torch.where(
        is_facial, 1.0, math.pi
    )
    horizontal_radius = (1 - height**2).sqrt()
    direction = torch.stack(
        [horizontal_radius * azimuth.sin(), -horizontal_radius * azimuth.cos(), height], 1
    )
    half_axes_mm = get_constant((67.0, 90.0, 76.0), device)
    outward_directions = functional.normalize(direction / half_axes_mm, dim=1)
    size_mm = 7 + sample_uniform(0, 1, batch_size, device=device) * torch.where(
        is_facial, 38.0, max_radius_mm - 7
    )
    radii_mm = size_mm[:, None] * sample_uniform(0.72, 1.2, batch_size, 3, device=device)
    # Deep enough to cut through both tables, but sparing the middle of the skull's base.
    radii_mm[:, 2] = (radii_mm[:, 2] + 3).clamp(16, 48)
    centres_mm = direction * half_axes_mm + get_constant((0.0, 0.0, -7.0), device)
    centres_mm -= (
        outward_directions * (size_mm * sample_uniform(0, 0.2, batch_size, device=device))[:, None]
    )
    return _sample_ellipsoid(points_mm, centres_mm, outward_directions, radii_mm)


def _sample_box_defect(batch_size: int, points_mm: Tensor) -> Tensor:
    """Return a box with burr holes at its corners, cut from the back of the vault or elsewhere."""
    device = points_mm.device
    rotations = sample_normal((0.18, 0.06, 0.06), batch_size, device=device)
    rotations[:, 2] += sample_bernoulli(0.2, batch_size, device=device) * sample_uniform(
        -math.pi, math.pi, batch_size, device=device
    )
    axes = build_rotation_matrices(rotations)
    corner_mm = get_constant((0.0, 35.0, 16.0), device) + sample_normal(
        (8.0, 11.0, 10.0), batch_size, device=device
    )
    x, y, z = project_grid(points_mm, (corner_mm[:, None] @ axes)[:, 0], axes).unbind(1)
    from_side_mm = broadcast_to_grid(sample_uniform(25, 55, batch_size, device=device)) - x.abs()
    burr_mm = broadcast_to_grid(
        sample_uniform(-2, 6, batch_size, device=device)
    ) - from_side_mm.hypot(y)
    return from_side_mm.minimum(y).maximum(burr_mm).minimum(z)


def sample_vault_defects(batch_size: int, points_mm: Tensor, rate: float = 1.0) -> Tensor:
    """Return about three defects a skull, times `rate`."""
    union_mm, *others_mm = (
        keep_with_probability(
            rate * probability, _sample_vault_hole(batch_size, points_mm, radius_mm)
        )
        for probability, radius_mm in ((0.9, 80.0), (0.75, 55.0), (0.6, 45.0), (0.5, 14.0))
    )
    for other_mm in others_mm:
        union_mm = union_mm.maximum(other_mm)
    box_mm = keep_with_probability(rate * 0.35, _sample_box_defect(batch_size, points_mm))
    return (union_mm + _sample_border_noise_mm(batch_size, points_mm)).maximum(box_mm)


def _sample_local_defect(
    batch_size: int, points_mm: Tensor, candidate_centres_mm: Tensor
) -> Tensor:
    """Return an ellipsoid at a random one of (N, 3) `candidate_centres_mm`."""
    device = points_mm.device
    indices = torch.randint(len(candidate_centres_mm), (batch_size,), device=device)
    centres_mm = candidate_centres_mm[indices] + sample_normal(
        (3.0,) * 3, batch_size, device=device
    )
    size_mm = 10 + 24 * sample_uniform(0, 1, batch_size, 1, device=device) ** 1.3
    radii_mm = size_mm * sample_uniform(0.75, 1.25, batch_size, 3, device=device)
    outward_directions = functional.normalize(centres_mm, dim=1)
    return _sample_ellipsoid(points_mm, centres_mm, outward_directions, radii_mm)


def _sample_craniectomy(
    batch_size: int, points_mm: Tensor, mean_centre_mm: tuple, mean_radii_mm: tuple
) -> Tensor:
    """Return an ellipsoid near the atlas's axes, on either side of the midline."""
    device = points_mm.device
    centres_mm = get_constant(mean_centre_mm, device) + sample_normal(
        (7.0, 7.0, 10.0), batch_size, device=device
    )
    centres_mm[:, 0] *= 1 - 2.0 * sample_bernoulli(0.5, batch_size, device=device)
    radii_mm = get_constant(mean_radii_mm, device) * sample_uniform(
        0.7, 1.25, batch_size, 3, device=device
    )
    axes = (
        build_rotation_matrices(sample_normal((0.15,) * 3, batch_size, device=device))
        / radii_mm[..., None]
    )
    radius = project_grid(points_mm, centres_mm, axes).square().sum(1).sqrt()
    return (1 - radius) * broadcast_to_grid(radii_mm.mean(1))


def sample_skull_defects(
    site_centres_mm: tuple[Tensor, Tensor, Tensor], batch_size: int, points_mm: Tensor
) -> Tensor:
    """Return about four defects a skull: a step costs the same however many it learns from.

    Args:
        site_centres_mm: (N, 3) candidate centres on the face, on the lateral and posterior skull
            base, and on the central skull base.
    """
    bifrontal_mm = _sample_craniectomy(batch_size, points_mm, (0.0, -72.0, 2.0), (52.0, 38.0, 34.0))
    lateral_mm = _sample_craniectomy(batch_size, points_mm, (58.0, 0.0, 12.0), (46.0, 74.0, 56.0))
    holes_mm = keep_with_probability(0.14, bifrontal_mm).maximum(
        keep_with_probability(0.26, lateral_mm)
    )
    for probability, centres_mm in zip((0.7, 0.8, 0.1), site_centres_mm, strict=True):
        holes_mm = holes_mm.maximum(
            keep_with_probability(
                probability, _sample_local_defect(batch_size, points_mm, centres_mm)
            )
        )
    holes_mm = holes_mm + _sample_border_noise_mm(batch_size, points_mm)
    return holes_mm.maximum(sample_vault_defects(batch_size, points_mm, _VAULT_DEFECT_RATE))


# The middle of the atlas mandible, from the chin to the left condyle, and the length along it.
_JAW_LINE_MM = (
    (0, -39, -27),
    (15, -33, -27),
    (28, -13, -25),
    (39, 8, -17),
    (46, 22, 2),
    (51, 32, 32),
)
_JAW_LENGTH_MM = 115.0


@cache
def _get_jaw_line(device: torch.device) -> tuple[Tensor, Tensor]:
    """Return 41 points from condyle to condyle, and their signed lengths from the chin."""
    side = get_constant(_JAW_LINE_MM, device)
    line_mm = torch.cat([side[1:].flip(0) * get_constant((-1.0, 1.0, 1.0), device), side])
    line_mm = functional.interpolate(line_mm.T[None], 41, mode="linear", align_corners=True)[0].T
    arcs_mm = functional.pad(line_mm.diff(dim=0).norm(dim=1).cumsum(0), (1, 0))
    return line_mm, arcs_mm - arcs_mm[20]


@lru_cache(1)
def _compute_arc_lengths_mm(points_mm: Tensor) -> Tensor:
    line_mm, arcs_mm = _get_jaw_line(points_mm.device)
    knot_weights = (-torch.cdist(points_mm.flatten(0, 2), line_mm).square() / 200).softmax(1)
    return (knot_weights @ arcs_mm).view(points_mm.shape[:3])


def _sample_resection(batch_size: int, points_mm: Tensor, max_length_mm: float) -> Tensor:
    """Return a segment between two planes; one that extends past the condyle includes it."""
    device = points_mm.device
    (line_mm, arcs_mm), arc_mm = _get_jaw_line(device), _compute_arc_lengths_mm(points_mm)
    middle_mm = sample_normal((42.0,), batch_size, device=device).clamp(
        -_JAW_LENGTH_MM, _JAW_LENGTH_MM
    )
    half_length_mm = (
        8 + (max_length_mm / 2 - 8) * sample_uniform(0, 1, batch_size, 1, device=device) ** 1.4
    )
    half_length_mm = half_length_mm + sample_bernoulli(0.2, batch_size, 1, device=device) * (
        middle_mm.abs() - 25
    ).clamp(min=0)
    ends_mm = torch.cat([middle_mm - half_length_mm, middle_mm + half_length_mm], 1)
    # Hemimandibulectomy. The warp mirrors the bone but not the defect, so both sides are sampled.
    side = 1 - 2.0 * sample_bernoulli(0.5, batch_size, 1, device=device)
    start_mm = sample_uniform(-20, 70, batch_size, 1, device=device)
    to_condyle_mm = (
        (side * torch.cat([start_mm, torch.full_like(start_mm, 200.0)], 1)).sort().values
    )
    is_hemimandibulectomy = sample_bernoulli(
        0.22 if max_length_mm > 50 else 0.0, batch_size, 1, device=device
    )
    ends_mm = torch.where(is_hemimandibulectomy, to_condyle_mm, ends_mm)
    knots = torch.searchsorted(arcs_mm, ends_mm).clamp(1, 39)
    tangents = functional.normalize(line_mm[knots + 1] - line_mm[knots - 1], dim=-1)
    normals = functional.normalize(
        tangents + sample_normal((0.18,) * 3, batch_size, 2, device=device), dim=-1
    )
    region_mm = torch.full_like(arc_mm, FAR_MM)
    for end, sign in enumerate((1, -1)):
        arc_offset_mm = arc_mm - broadcast_to_grid(ends_mm[:, end].contiguous())
        plane_mm = project_grid(points_mm, line_mm[knots[:, end]], normals[:, end, None])[:, 0]
        # The plane applies only near its cut; farther away, the jaw may curve back across it.
        is_cut = (arc_offset_mm.abs() < 22) & broadcast_to_grid(
            ends_mm[:, end].abs() < _JAW_LENGTH_MM - 15
        )
        region_mm = region_mm.minimum(sign * torch.where(is_cut, plane_mm, arc_offset_mm))

    centres_mm = line_mm[knots[:, 0]] + sample_normal((4.0, 4.0, 9.0), batch_size, device=device)
    marginal_mm = _sample_ellipsoid(
        points_mm, centres_mm, normals[:, 0], sample_uniform(10, 28, batch_size, 3, device=device)
    )
    return torch.where(
        broadcast_to_grid(sample_bernoulli(0.07, batch_size, device=device)), marginal_mm, region_mm
    )


def sample_mandible_defects(batch_size: int, points_mm: Tensor) -> Tensor:
    region_mm = keep_with_probability(0.96, _sample_resection(batch_size, points_mm, 96.0))
    region_mm = region_mm.maximum(
        keep_with_probability(0.25, _sample_resection(batch_size, points_mm, 48.0))
    )
    has_border_noise = sample_bernoulli(0.3, batch_size, device=points_mm.device)
    return region_mm + _sample_border_noise_mm(batch_size, points_mm) * broadcast_to_grid(
        has_border_noise
    )
