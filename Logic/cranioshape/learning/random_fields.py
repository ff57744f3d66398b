"""Random sampling for the simulators, from torch's global generator."""

from functools import cache

import torch
from torch import Tensor

from cranioshape.geometry.torch_volumes import get_constant


def sample_uniform(low: float, high: float, *shape: int, device: torch.device) -> Tensor:
    return low + (high - low) * torch.rand(shape, device=device)


def sample_bernoulli(probability: float, *shape: int, device: torch.device) -> Tensor:
    return torch.rand(shape, device=device) < probability


def sample_normal(stds: tuple[float, ...], *shape: int, device: torch.device) -> Tensor:
    """Return (*shape, len(stds)) zero-mean values with the standard deviations `stds`."""
    return torch.randn(*shape, len(stds), device=device) * get_constant(stds, device)


def sample_rotations(*shape: int, device: torch.device) -> Tensor:
    """Return (*shape, 3, 3) rotations, uniform over all orientations."""
    first, other = torch.randn(2, *shape, 3, device=device)
    first = torch.nn.functional.normalize(first, dim=-1)
    second = torch.nn.functional.normalize(first.cross(other, -1), dim=-1)
    return torch.stack([first, second, first.cross(second, -1)], -2)


@cache
def _get_gaussian_basis(size: int, length_voxels: float, device: torch.device) -> Tensor:
    knots = torch.arange(-length_voxels, size + length_voxels, length_voxels, device=device)
    offsets = (torch.arange(size, device=device)[:, None] - knots) / length_voxels
    return torch.nn.functional.normalize((-offsets.square()).exp(), dim=1)


def sample_smooth_volumes(
    batch_size: int,
    channel_count: int,
    shape_kji: tuple[int, ...],
    length_voxels: float,
    device: torch.device,
) -> Tensor:
    """Return (B, C, K, J, I) unit-variance Gaussian noise, correlated over `length_voxels`."""
    along_k, along_j, along_i = (
        _get_gaussian_basis(size, length_voxels, device) for size in shape_kji
    )
    knots = [basis.shape[1] for basis in (along_k, along_j, along_i)]
    noise = along_j @ torch.randn(batch_size, channel_count, *knots, device=device) @ along_i.T
    return (along_k @ noise.flatten(3)).view(batch_size, channel_count, *shape_kji)


def sample_wave_noise(
    points: Tensor, length: float, channel_count: int, wave_count: int = 24
) -> Tensor:
    """Return (B, N, channel_count) smooth noise of unit variance at (B, N, 3) `points`."""
    batch_size, device = len(points), points.device
    angles = points @ (torch.randn(batch_size, 3, wave_count, device=device) / length)
    angles = angles + sample_uniform(0, 2 * torch.pi, batch_size, 1, wave_count, device=device)
    return angles.cos() @ (
        torch.randn(batch_size, wave_count, channel_count, device=device) * (2 / wave_count) ** 0.5
    )
