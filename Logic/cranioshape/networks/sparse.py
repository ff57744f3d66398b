"""Submanifold convolution in plain torch, with kernels laid out as spconv stores them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from cranioshape.networks import backends
from cranioshape.networks.serialization import Neighbourhood


def _gather_windows(features: Tensor, neighbours: Tensor) -> Tensor:
    """Return each voxel's neighbourhood, (V, S, taps * C), for (V, S, C) features."""
    _, signal_count, width = features.shape
    # Gathering rows of a matrix is several times faster than slices of a 3D tensor.
    rows = functional.pad(features.reshape(-1, width), (0, 0, 0, signal_count))
    row_indices = (
        signal_count * neighbours[:, None] + torch.arange(signal_count, device=rows.device)[:, None]
    )
    return functional.embedding(row_indices, rows).flatten(2)


class _Convolve(torch.autograd.Function):
    """Adjacency is symmetric, so the gradient is a gather too, and no windows are stored."""

    @staticmethod
    def forward(context: Any, features: Tensor, kernel: Tensor, neighbours: Tensor) -> Tensor:
        context.save_for_backward(features, kernel, neighbours)
        return _gather_windows(features, neighbours) @ kernel.flatten(1).T

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, None]:
        features, kernel, neighbours = context.saved_tensors
        if not context.needs_input_grad[0]:
            kernel_gradient = gradient.flatten(0, 1).T @ _gather_windows(
                features, neighbours
            ).flatten(0, 1)
            return None, kernel_gradient.view_as(kernel), None
        windows = _gather_windows(gradient, neighbours.flip(1))
        kernel_gradient = windows.flatten(0, 1).T @ features.flatten(0, 1)
        kernel_gradient = kernel_gradient.unflatten(0, (-1, len(kernel))).transpose(0, 1)
        return windows @ kernel.transpose(0, 1).flatten(0, 1), kernel_gradient, None


class SubmanifoldConv(nn.Module):
    """Convolves (N, S, C) features: S independent signals on the same N points."""

    def __init__(self, in_channels: int, out_channels: int, size: int, bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(out_channels, size, size, size, in_channels))
        nn.init.normal_(self.weight, std=(size**2 * in_channels) ** -0.5)
        self.bias = nn.Parameter(torch.zeros(out_channels)) if bias else None

    def forward(
        self, features: Tensor, neighbours: Neighbourhood, voxel_indices: Tensor | None
    ) -> Tensor:
        if (
            voxel_indices is not None
        ):  # points that share a voxel are averaged, and share the result
            features = features.float()
            sums = features.new_zeros(len(neighbours), *features.shape[1:])
            counts = features.new_zeros(len(neighbours), 1, 1)
            counts = counts.index_add(0, voxel_indices, torch.ones_like(features[:, :1, :1]))
            features = sums.index_add(0, voxel_indices, features) / counts
        if backends.uses_spconv(features.device):
            result = backends.convolve_with_spconv(features, self.weight, neighbours)
        else:
            is_autocast = torch.is_autocast_enabled(features.device.type)
            dtype = torch.bfloat16 if is_autocast else features.dtype
            kernel = self.weight.flatten(1, 3).to(dtype)
            result = _Convolve.apply(features.to(dtype), kernel, neighbours.table)
        if self.bias is not None:
            result = result + self.bias
        return result if voxel_indices is None else result.index_select(0, voxel_indices)
