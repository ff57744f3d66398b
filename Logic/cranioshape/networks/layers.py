"""Small layers that several point networks share."""

from itertools import pairwise

import torch
from torch import Tensor, nn

SURFACE_FEATURE_COUNT = 14


class PointNorm(nn.BatchNorm1d):
    """Batch normalisation of (..., C) features."""

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features.flatten(0, -2)).view_as(features)


def build_mlp(*widths: int, zero_init: bool = False) -> nn.Sequential:
    linears = [
        nn.Linear(in_channels, out_channels) for in_channels, out_channels in pairwise(widths)
    ]
    if zero_init:
        nn.init.zeros_(linears[-1].weight)
        nn.init.zeros_(linears[-1].bias)
    return nn.Sequential(*[layer for linear in linears for layer in (linear, nn.GELU())][:-1])


def encode_sinusoids(values: Tensor, octave_count: int) -> Tensor:
    """Encode (..., C) values of about unit size as (..., 2 * octaves * C)."""
    angles = (values[..., None] * 2.0 ** torch.arange(octave_count, device=values.device)).flatten(
        -2
    )
    return torch.cat([angles.sin(), angles.cos()], -1)


def compute_surface_features(points: Tensor, normals: Tensor) -> Tensor:
    """Return features of centred points, invariant to the normals' signs, which scans vary."""
    radii = points.norm(dim=-1, keepdim=True)
    radial_alignment = (points * normals).sum(-1, keepdim=True) / (radii + 0.05)
    normal_features = [
        2 * normals.square() - 2 / 3,
        3 * normals * normals.roll(1, -1),
        normals * radial_alignment,
    ]
    return torch.cat([points, *normal_features, 2 * radii - 2, 2 * radial_alignment.abs() - 1], -1)
