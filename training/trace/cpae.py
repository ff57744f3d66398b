"""The canonical point autoencoder (Cheng et al., 2021): every shape maps to a sphere and back."""

import math

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional

from cranioshape.geometry.neighbours import (
    compute_nearest_squared_distances,
    compute_squared_distances,
    gather_rows,
)
from cranioshape.networks.layers import build_mlp
from cranioshape.networks.precision import use_mixed_precision
from training.trace.budgets import Budget
from training.trace.method import Batch, Method, build_backbone, compute_chamfer_loss

_MATCHED_POINT_COUNT = 128
_CROSS_LOSS_START_PROGRESS = 0.5
_POINT_WEIGHT = 10.0


def _create_fibonacci_sphere(point_count: int) -> Tensor:
    ranks = torch.arange(point_count) + 0.5
    heights, azimuths = 1 - 2 * ranks / point_count, math.pi * (1 + 5**0.5) * ranks
    radii = (1 - heights**2).sqrt()
    return torch.stack([radii * azimuths.cos(), radii * azimuths.sin(), heights], 1)[None]


def _compute_earth_movers_distance(first: Tensor, second: Tensor) -> Tensor:
    """Return the exact distance on a subset, as matching has cubic complexity."""
    first, second = first[:, :_MATCHED_POINT_COUNT], second[:, :_MATCHED_POINT_COUNT]
    costs = compute_squared_distances(first.detach(), second).cpu()
    matches = torch.stack(
        [torch.from_numpy(linear_sum_assignment(cost_matrix)[1]) for cost_matrix in costs]
    )
    return (first - gather_rows(second, matches.to(first.device))).square().sum(-1).mean()


class CPAE(Method):
    sphere: Tensor

    def __init__(self, budget: Budget) -> None:
        super().__init__()
        self.encoder = build_backbone("pointnet", budget)
        hidden_widths = budget.scale_widths(384, 384, 384)
        self.to_sphere = build_mlp(3 + self.encoder.out_channels, *hidden_widths, 3)
        self.from_sphere = build_mlp(3 + self.encoder.out_channels, *hidden_widths, 3)
        self.register_buffer("sphere", _create_fibonacci_sphere(budget.control_count))

    def _encode(self, points: Tensor) -> Tensor:
        with use_mixed_precision(points.device):
            return self.encoder(points, points).amax(1, keepdim=True).float()

    @staticmethod
    def _concatenate_codes(points: Tensor, codes: Tensor) -> Tensor:
        # A code has many channels, and would dominate the point's three coordinates.
        codes = functional.normalize(codes, dim=-1).expand(-1, points.shape[1], -1)
        return torch.cat([3 * points.expand(len(codes), -1, -1), 3 * codes], -1)

    def forward(self, points: Tensor) -> Tensor:
        return self.from_sphere(self._concatenate_codes(self.sphere, self._encode(points)))

    def compute_losses(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        points, codes = batch.points, self._encode(batch.points)
        canonical = self.to_sphere(self._concatenate_codes(points, codes))
        point_count = points.shape[1]
        sphere = self.sphere.expand(len(points), -1, -1)
        # A shape must cover the whole sphere at first, and later only lie on it.
        sphere_loss = compute_nearest_squared_distances(canonical, sphere).mean()
        sphere_loss = (
            sphere_loss
            + (1 - progress) * compute_nearest_squared_distances(sphere, canonical).mean()
        )
        reconstructed = self.from_sphere(self._concatenate_codes(canonical, codes))
        reconstruction_loss = _POINT_WEIGHT * functional.mse_loss(reconstructed, points)
        reconstruction_loss = (
            reconstruction_loss
            + compute_chamfer_loss(reconstructed, points) / point_count
            + _compute_earth_movers_distance(reconstructed, points)
        )
        loss = sphere_loss + reconstruction_loss
        if progress >= _CROSS_LOSS_START_PROGRESS:
            cross_reconstructed = self.from_sphere(
                self._concatenate_codes(canonical, codes.roll(1, 0))
            )
            loss = loss + compute_chamfer_loss(cross_reconstructed, points.roll(1, 0)) / point_count
        return {"loss": loss, "roundness": sphere_loss, "error": reconstruction_loss}
