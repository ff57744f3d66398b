"""What the skin surface from a CT or MRI has and a photograph lacks, as batches of triangles."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from cranioshape.geometry.neighbours import gather_rows
from cranioshape.geometry.torch_volumes import build_rotation_matrices, get_constant
from cranioshape.learning.random_fields import (
    sample_bernoulli,
    sample_normal,
    sample_uniform,
    sample_wave_noise,
)

_CUT_FACE_TRIANGLE_COUNT = 48


def sample_inner_surface_mm(heads_mm: Tensor) -> Tensor:
    """Return (B, V, 3) `heads_mm` moved inwards, as the skull or the brain lies under the skin."""
    batch_size, device = len(heads_mm), heads_mm.device
    depth_mm = sample_uniform(3, 15, batch_size, 1, 1, device=device) * (
        1 + 0.2 * sample_wave_noise(heads_mm, 25.0, 1)
    )
    return heads_mm - depth_mm * functional.normalize(heads_mm, dim=-1)


def sample_air_space_mm(sphere: Tensor, batch_size: int) -> Tensor:
    """Return the (B, T, 3, 3) corners of a sinus or an airway, from a unit `sphere`'s."""
    device = sphere.device
    points_mm = sphere.flatten(0, 1) * sample_uniform(6, 28, batch_size, 1, 3, device=device)
    points_mm += 3 * sample_wave_noise(points_mm, 7.0, 3)
    points_mm += get_constant((0.0, -32.0, -38.0), device)
    points_mm += sample_normal((10.0, 9.0, 12.0), batch_size, 1, device=device)
    return points_mm.unflatten(1, (-1, 3))


def sample_head_holder_mm(sphere: Tensor, heads_mm: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (B, T, 3, 3) corners of a tube around each head, and the mask of its rear part."""
    batch_size, device = len(heads_mm), heads_mm.device
    around = functional.normalize(sphere[..., :2], dim=-1)
    radii_mm = heads_mm[..., :2].amax(1) + sample_uniform(0, 25, batch_size, 2, device=device)
    heights_mm = sphere[..., 2:] * sample_uniform(90, 160, batch_size, 1, 1, 1, device=device)
    is_rear = around[..., 1].mean(1) > sample_uniform(-0.1, 0.6, batch_size, 1, device=device)
    is_off_pole = sphere[..., 2].abs().amax(1) < 0.99
    return torch.cat([around * radii_mm[:, None, None], heights_mm], -1), is_rear & is_off_pole


def sample_cut_planes(batch_size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the (B, 3, 3) axes of a scanner, as rows, and the (B, 1) height where its scan ends.

    The last axis points into the scan. Most scans end between the chin and the brows, and some
    short of the top of the vault.
    """
    axes = build_rotation_matrices(sample_normal((0.2, 0.08, 0.1), batch_size, device=device))
    ends_at_top = sample_bernoulli(0.12, batch_size, 1, device=device)
    heights_mm = torch.where(
        ends_at_top,
        sample_uniform(-82, -62, batch_size, 1, device=device),
        -115 + 115 * sample_uniform(0, 1, batch_size, 1, device=device) ** 1.3,
    )
    return axes * (1 - 2.0 * ends_at_top[..., None]), heights_mm


def build_cut_face_mm(surface_mm: Tensor, height_mm: Tensor) -> Tensor:
    """Return a (B, T, 3, 3) fan over the section of (B, N, 3) `surface_mm` at z = `height_mm`."""
    distances_mm = (surface_mm[..., 2] - height_mm).abs()
    distances_mm += 10 * (surface_mm.norm(dim=-1) - 125).clamp(min=0)  # not an arm or a shoulder
    centre_mm = (-distances_mm).softmax(1)[:, None] @ surface_mm
    angles = torch.linspace(0, 2 * math.pi, _CUT_FACE_TRIANGLE_COUNT + 1, device=surface_mm.device)
    directions = functional.normalize((surface_mm - centre_mm)[..., :2], dim=-1)
    scores = 300 * directions @ torch.stack([angles.cos(), angles.sin()]) - distances_mm[..., None]
    rim_mm = gather_rows(surface_mm, scores.argmax(1))
    corners_mm = torch.stack([centre_mm.expand_as(rim_mm[:, 1:]), rim_mm[:, 1:], rim_mm[:, :-1]], 2)
    corners_mm[..., 2] = height_mm[..., None]
    return corners_mm


def add_stair_steps(corners_mm: Tensor) -> Tensor:
    """Move (B, T, 3, 3) corners towards a voxel grid whose slices are 1 to 5 mm apart along z."""
    batch_size, device = len(corners_mm), corners_mm.device
    spacing_mm = 1 + get_constant((0.0, 0.0, 4.0), device) * (
        sample_uniform(0, 1, batch_size, 1, 1, 1, device=device) ** 2
    )
    weights = sample_uniform(0, 1.3, batch_size, 1, 1, 1, device=device).clamp(max=0.95)
    return corners_mm.lerp((corners_mm / spacing_mm).round() * spacing_mm, weights)
