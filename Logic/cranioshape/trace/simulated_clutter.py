"""What surrounds a simulated head, as (B, T, 3, 3) corners and a (B, T) mask of visibility."""

import torch
from torch import Tensor
from torch.nn import functional

from cranioshape.geometry.neighbours import compute_squared_distances, gather_rows
from cranioshape.geometry.torch_volumes import build_rotation_matrices, get_constant
from cranioshape.learning.random_fields import (
    sample_normal,
    sample_rotations,
    sample_wave_noise,
)
from cranioshape.trace.scene_assets import SceneAssets


def sample_body(assets: SceneAssets, heads_mm: Tensor) -> tuple[Tensor, Tensor]:
    batch_size = len(heads_mm)
    variant_indices, body_mm, triangles = assets.sample_prop("body", batch_size)
    ring_mm = assets.arrays["body_rings_mm"][variant_indices]
    squared_distances = compute_squared_distances(body_mm, ring_mm)
    near_neck = (-squared_distances.amin(-1, keepdim=True) / 60**2).exp()
    clothes_mm = sample_wave_noise(body_mm, 35.0, 3) * assets.sample_uniform(
        0, 7, batch_size, 1, 1
    ) + 14 * sample_wave_noise(body_mm, 160.0, 3)
    body_mm = body_mm * (
        1 + (1 - near_neck) * sample_normal((0.12, 0.12, 0.08), batch_size, 1, device=assets.device)
    )
    neck_offset_mm = (-squared_distances / 20**2).softmax(-1) @ (
        heads_mm[:, assets.arrays["neck_ring"]] - ring_mm
    )
    corners_mm = gather_rows(body_mm + torch.lerp(clothes_mm, neck_offset_mm, near_neck), triangles)
    return corners_mm, assets.sample_bernoulli(0.85, batch_size, 1).expand(triangles.shape[:2])


def sample_hand(
    assets: SceneAssets, heads_mm: Tensor, probability: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Also return the (B, 1, 3) position of the palm, which is far away if there is no hand."""
    batch_size = len(heads_mm)
    _, hand_mm, triangles = assets.sample_prop("hand", batch_size)
    contact_mm = gather_rows(
        heads_mm, torch.randint(heads_mm.shape[1], (batch_size, 1), device=assets.device)
    )
    outwards = functional.normalize(contact_mm + 15 * torch.randn_like(contact_mm), dim=-1)
    along = functional.normalize(
        outwards.cross(assets.sample_directions(batch_size, 1), -1), dim=-1
    )
    across = outwards.cross(along, -1) * (1 - 2.0 * assets.sample_bernoulli(0.5, batch_size, 1, 1))
    hand_mm = hand_mm * assets.sample_uniform(0.5, 1.3, batch_size, 1, 1)
    curl_mm = hand_mm[..., :2].square().sum(-1).clamp(max=90**2) * assets.sample_uniform(
        0, 1 / 260, batch_size, 1
    )
    hand_mm[..., 2] += assets.sample_uniform(8, 30, batch_size, 1) - curl_mm
    hand_mm = contact_mm + hand_mm @ torch.cat([along, across, outwards], 1)
    is_present = assets.sample_bernoulli(probability, batch_size, 1)
    palm_mm = contact_mm + 1e3 * ~is_present[..., None]
    return gather_rows(hand_mm, triangles), is_present.expand(triangles.shape[:2]), palm_mm


def sample_object(
    assets: SceneAssets, batch_size: int, probability: float, size_mm: tuple[float, float]
) -> tuple[Tensor, Tensor]:
    """Return a ball, box, slab or shred near the head: a pillow, a table or debris."""
    shape = assets.sphere.sign() * assets.sphere.abs() ** assets.sample_uniform(
        0.15, 1, batch_size, 1, 1, 1
    )
    half_mm = assets.sample_uniform(*size_mm, batch_size, 1, 1) * assets.sample_uniform(
        0.4, 1, batch_size, 1, 3
    )
    half_mm[..., 2] *= assets.sample_uniform(0.05, 1, batch_size, 1)
    points_mm = shape.flatten(1, 2) * half_mm
    points_mm += sample_wave_noise(points_mm, size_mm[1] / 4, 3) * assets.sample_uniform(
        0, size_mm[1] / 40, batch_size, 1, 1
    )
    points_mm[..., 2] += (
        half_mm[..., 2] + 85 + 200 * assets.sample_uniform(0, 1, batch_size, 1) ** 2
    )
    points_mm[..., :2] += sample_normal((size_mm[1] / 4,) * 2, batch_size, 1, device=assets.device)
    # Scanners see only the side that faces the subject.
    is_visible = (
        assets.sphere[:, :, 2].mean(1) < assets.sample_uniform(-0.5, 1.5, batch_size, 1)
    ) & assets.sample_bernoulli(probability, batch_size, 1)
    return (points_mm @ sample_rotations(batch_size, device=assets.device)).unflatten(
        1, (-1, 3)
    ), is_visible


def sample_headwear(
    assets: SceneAssets, heads_mm: Tensor, probability: float
) -> tuple[Tensor, Tensor]:
    """Return a cap's peak, or the knot of a stocking cap or of hair."""
    batch_size = len(heads_mm)
    is_peak = assets.sample_bernoulli(0.4, batch_size, 1, 1)
    towards = torch.where(
        is_peak,
        get_constant((0.0, -0.9, 0.4), assets.device),
        get_constant((0.0, 0.4, 0.9), assets.device)
        + 0.4 * assets.sample_directions(batch_size, 1),
    )
    anchor_mm = gather_rows(
        heads_mm, (functional.normalize(heads_mm, dim=-1) @ towards.mT).argmax(1)
    )
    half_mm = torch.where(
        is_peak,
        get_constant((58.0, 48.0, 3.0), assets.device),
        assets.sample_uniform(10, 30, batch_size, 1, 3),
    )
    points_mm = assets.sphere.flatten(0, 1) * half_mm
    points_mm += 2 * sample_wave_noise(points_mm, 14.0, 3) + 1.1 * anchor_mm
    corners_mm = points_mm.unflatten(1, (-1, 3))
    is_outside = corners_mm.mean(2).norm(dim=-1) > anchor_mm.norm(dim=-1)
    return corners_mm, is_outside & assets.sample_bernoulli(probability, batch_size, 1)


def sample_carer(assets: SceneAssets, batch_size: int, probability: float) -> tuple[Tensor, Tensor]:
    """Return the near side of a larger body, which holds the subject."""
    _, body_mm, triangles = assets.sample_prop("body", batch_size)
    body_mm = body_mm * assets.sample_uniform(1.1, 1.7, batch_size, 1, 1) + 9 * sample_wave_noise(
        body_mm, 50.0, 3
    )
    body_mm += get_constant((0.0, 260.0, 300.0), assets.device)
    body_mm += sample_normal((60.0, 25.0, 70.0), batch_size, 1, device=assets.device)
    rotation = build_rotation_matrices(
        sample_normal((0.2, 0.2, 0.9), batch_size, device=assets.device)
    )
    corners_mm = gather_rows(body_mm @ rotation, triangles)
    distances_mm = corners_mm.mean(2).norm(dim=-1)
    is_visible = (distances_mm > 105) & (
        distances_mm < assets.sample_uniform(250, 520, batch_size, 1)
    )
    return corners_mm, is_visible & assets.sample_bernoulli(probability, batch_size, 1)


def sample_second_person(
    assets: SceneAssets, corners_mm: Tensor, is_visible: Tensor, probability: float
) -> tuple[Tensor, Tensor]:
    """Return a larger copy of another scene's head and body, beside or above the patient."""
    batch_size = len(corners_mm)
    scale = assets.sample_uniform(1.15, 1.6, batch_size, 1, 1)
    direction = functional.normalize(
        assets.sample_directions(batch_size, 1) + get_constant((0.0, 0.4, 0.4), assets.device),
        dim=-1,
    )
    centre_mm = direction * (80 * (1 + scale) + assets.sample_uniform(0, 170, batch_size, 1, 1))
    rotation = build_rotation_matrices(
        sample_normal((0.3, 0.3, 0.9), batch_size, device=assets.device)
    )
    points_mm = corners_mm.roll(1, 0).flatten(1, 2) @ (scale * rotation) + centre_mm
    corners_mm = points_mm.unflatten(1, (-1, 3))
    centres_mm = corners_mm.mean(2)
    is_visible = is_visible.roll(1, 0) & (centres_mm.norm(dim=-1) > 100)
    is_visible &= (centres_mm - centre_mm).norm(dim=-1) < assets.sample_uniform(
        150, 400, batch_size, 1
    )
    return corners_mm, is_visible & assets.sample_bernoulli(probability, batch_size, 1)
