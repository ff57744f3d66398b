"""The random rotations with which every point method is trained."""

import math

import torch
from torch import Tensor

from cranioshape.geometry.torch_volumes import build_rotation_matrices
from cranioshape.learning.random_fields import sample_uniform

_MAX_ROTATION_RAD = math.radians(10)


def sample_rotations(batch_size: int, device: torch.device) -> Tensor:
    """Return (B, 3, 3) rotations by up to 10° about one coordinate axis."""
    axes = torch.eye(3, device=device)[torch.randint(3, (batch_size,), device=device)]
    angles_rad = sample_uniform(-_MAX_ROTATION_RAD, _MAX_ROTATION_RAD, batch_size, 1, device=device)
    return build_rotation_matrices(axes * angles_rad)
