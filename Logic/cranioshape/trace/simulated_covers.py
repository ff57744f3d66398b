"""What hides the skin in a simulated scan: hair, caps, masks, holes and a narrow field of view."""

import torch
from torch import Tensor
from torch.nn import functional

from cranioshape.geometry.torch_volumes import build_rotation_matrices, get_constant
from cranioshape.learning.random_fields import (
    sample_normal,
    sample_wave_noise,
)
from cranioshape.trace.scene_assets import SceneAssets


def sample_cover_offsets_mm(
    assets: SceneAssets, heads_mm: Tensor, augmentation_strength: float
) -> Tensor:
    """Return the (B, V, 1) thickness of a cap or short hair, tufts, and at times a mask."""
    batch_size = len(heads_mm)
    template_coordinates_mm = assets.template_mm.expand(batch_size, -1, -1)
    x, y, z = template_coordinates_mm.split(1, -1)
    hairline_mm = (
        z + 0.5 * y - 0.002 * x**2 + sample_normal((9.0,), batch_size, 1, device=assets.device)
    )
    scalp = (hairline_mm / 2.5).sigmoid() * assets.sample_bernoulli(
        0.3 * augmentation_strength, batch_size, 1, 1
    )
    roughness = sample_wave_noise(template_coordinates_mm, 9.0, 1) * assets.sample_uniform(
        -0.2, 0.4, batch_size, 1, 1
    ).clamp(min=0)
    offset_mm = (
        scalp
        * (0.5 + 16 * assets.sample_uniform(0, 1, batch_size, 1, 1) ** 3)
        * (1 + roughness).clamp(min=0)
    )
    tufts = (
        (sample_wave_noise(template_coordinates_mm, 20.0, 1) - 1.6).clamp(0, 0.6)
        * (hairline_mm > 0)
        * assets.sample_bernoulli(0.4, batch_size, 1, 1)
    )
    offset_mm += (
        tufts
        * assets.sample_uniform(4, 30, batch_size, 1, 1)
        * (1 + 0.4 * sample_wave_noise(template_coordinates_mm, 3.0, 1))
    )
    mouth_distance_mm = (
        template_coordinates_mm - get_constant((0.0, -85.0, -55.0), assets.device)
    ).norm(dim=-1, keepdim=True)
    masked = ((45 - mouth_distance_mm) / 2).sigmoid() * assets.sample_bernoulli(
        0.08 * augmentation_strength, batch_size, 1, 1
    )
    radius_mm = heads_mm.norm(dim=-1, keepdim=True)
    mask_mm = (radius_mm * masked).amax(1, keepdim=True) - mouth_distance_mm**2 / 200
    return offset_mm + masked * (mask_mm - radius_mm).clamp(min=1)


def sample_patch_offsets_mm(assets: SceneAssets, batch_size: int, probability: float) -> Tensor:
    """Return the (B, V, 1) thickness of one tuft, dressing or skullcap with a distinct edge."""
    points_mm = assets.template_mm.expand(batch_size, -1, -1)
    direction = functional.normalize(
        assets.sample_directions(batch_size, 1) + get_constant((0.0, 0.3, 0.7), assets.device),
        dim=-1,
    )
    angles = (functional.normalize(points_mm, dim=-1) @ direction.mT).clamp(-1, 1).acos()
    extent = 0.12 + 1.2 * assets.sample_uniform(0, 1, batch_size, 1, 1) ** 3
    roughness = assets.sample_uniform(-0.15, 0.35, batch_size, 1, 1).clamp(min=0)
    return (
        ((extent - angles) / 0.012).sigmoid()
        * (1 + roughness * sample_wave_noise(points_mm, 3.0, 1)).clamp(min=0.3)
        * assets.sample_uniform(2.5, 10, batch_size, 1, 1)
        * assets.sample_bernoulli(probability, batch_size, 1, 1)
    )


def sample_facial_holes(assets: SceneAssets, batch_size: int, probability: float) -> Tensor:
    """Return a (B, V) mask of the eyes and the mouth, which are wet or dark to a scanner."""
    mirrored_mm = torch.cat([assets.template_mm[:, :1].abs(), assets.template_mm[:, 1:]], 1)
    centres_mm = get_constant(((30.0, -68.0, -11.5), (0.0, -79.0, -58.0)), assets.device)
    radii_mm = get_constant(((12.0, 15.0, 4.0), (17.0, 15.0, 3.0)), assets.device)
    distances = ((mirrored_mm[:, None] - centres_mm) / radii_mm).norm(dim=-1)
    is_inside = distances < assets.sample_uniform(0.4, 1.1, batch_size, 1, 2)
    return (is_inside & assets.sample_bernoulli(probability, batch_size, 1, 2)).any(-1)


def sample_field_of_view(assets: SceneAssets, centres_mm: Tensor, probability: float) -> Tensor:
    """Return a (B, T) mask of only the vault or only the face, each at `probability`."""
    batch_size = len(centres_mm)
    tilt = build_rotation_matrices(
        sample_normal((0.15, 0.07, 0.15), batch_size, device=assets.device)
    )
    _, depth_mm, height_mm = (centres_mm @ tilt).unbind(-1)
    is_vault = height_mm + 0.2 * depth_mm > assets.sample_uniform(-45, 5, batch_size, 1)
    is_face = (depth_mm < assets.sample_uniform(-45, 5, batch_size, 1)) & (
        height_mm < assets.sample_uniform(35, 110, batch_size, 1)
    )
    draw = assets.sample_uniform(0, 1, batch_size, 1)
    return (is_vault | (draw > probability)) & (is_face | (draw < 1 - probability))
