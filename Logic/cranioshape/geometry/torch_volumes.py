"""Operations on batches of volumes in torch. Grids are centred on the origin and axis-aligned."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional


@cache
def get_constant(values: tuple, device: torch.device) -> Tensor:
    """Return a small tensor from a cache, because copying it to a GPU would stall the queue."""
    return torch.tensor(values, dtype=torch.float32, device=device)


@cache
def get_grid_points_mm(
    shape_kji: tuple[int, ...], spacing_mm: float, device: torch.device
) -> Tensor:
    """Return the (K, J, I, 3) voxel centres as x, y, z."""
    axes = [(torch.arange(n, device=device) - (n - 1) / 2) * spacing_mm for n in shape_kji]
    return torch.stack(torch.meshgrid(*axes, indexing="ij")[::-1], -1)


def sample_volumes(
    volumes: Tensor, spacing_mm: float, points_mm: Tensor, padding_mode: str = "zeros"
) -> Tensor:
    """Interpolate (B, C, K, J, I) volumes at (B, ..., 3) points, giving (B, C, ...)."""
    half_mm = tuple(spacing_mm * size / 2 for size in volumes.shape[:1:-1])
    coordinates = (points_mm / get_constant(half_mm, points_mm.device)).reshape(
        len(volumes), 1, 1, -1, 3
    )
    values = functional.grid_sample(
        volumes, coordinates, padding_mode=padding_mode, align_corners=False
    )
    return values.reshape(*volumes.shape[:2], *points_mm.shape[1:-1])


def build_rotation_matrices(vectors: Tensor) -> Tensor:
    """Convert (..., 3) rotation vectors, in radians, to (..., 3, 3) matrices."""
    angle = (vectors.square().sum(-1, keepdim=True) + 1e-12).sqrt()
    x, y, z = (vectors / angle).unbind(-1)
    zero = torch.zeros_like(x)
    cross = torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], -1).unflatten(-1, (3, 3))
    angle = angle[..., None]
    identity = torch.eye(3, device=vectors.device)
    return identity + angle.sin() * cross + (1 - angle.cos()) * (cross @ cross)
