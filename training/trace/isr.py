"""Intrinsic structural representation points (Chen et al., 2020), on a multi-scale PointNet++."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cranioshape.geometry.neighbours import gather_rows, query_ball
from cranioshape.networks.pointnet import build_point_layers
from cranioshape.networks.precision import use_mixed_precision
from cranioshape.networks.serialization import sample_along_curve
from training.trace.budgets import Budget
from training.trace.method import Batch, Method, compute_chamfer_loss

# For each level: its centres, and the radius, neighbours and widths of each of its scales.
_LEVELS = (
    (512, ((0.1, 16, (32, 32, 64)), (0.2, 32, (64, 64, 128)), (0.4, 128, (64, 96, 128)))),
    (128, ((0.2, 32, (64, 64, 128)), (0.4, 64, (128, 128, 256)), (0.8, 128, (128, 128, 256)))),
)
# Those radii are for shapes within the unit ball.
_SCAN_RADIUS = 2.0


class _SetAbstraction(nn.Module):
    def __init__(
        self,
        in_channels: int,
        centre_count: int,
        scales: Sequence[tuple[float, int, tuple[int, ...]]],
        budget: Budget,
    ) -> None:
        super().__init__()
        self._centre_count = min(centre_count, budget.point_count // 2)
        self._ball_queries = [
            (max(4, neighbour_count // budget.width_divisor), radius)
            for radius, neighbour_count, _ in scales
        ]
        widths = [budget.scale_widths(*published) for *_, published in scales]
        self.scales = nn.ModuleList(
            build_point_layers(in_channels + 3, *scale_widths) for scale_widths in widths
        )
        self.out_channels = sum(scale_widths[-1] for scale_widths in widths)

    def forward(self, points: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        centres, pooled = sample_along_curve(points, self._centre_count), []
        for (neighbour_count, radius), layers in zip(self._ball_queries, self.scales, strict=True):
            neighbour_indices, offsets = query_ball(
                centres, points, neighbour_count, _SCAN_RADIUS * radius
            )
            pooled.append(
                layers(torch.cat([gather_rows(features, neighbour_indices), offsets], -1)).amax(2)
            )
        return centres, torch.cat(pooled, -1)


class ISR(Method):
    def __init__(self, budget: Budget) -> None:
        super().__init__()
        self.fine = _SetAbstraction(3, *_LEVELS[0], budget)
        self.coarse = _SetAbstraction(self.fine.out_channels, *_LEVELS[1], budget)
        widths = budget.scale_widths(512, 256)
        self.integration = nn.Sequential(
            build_point_layers(self.coarse.out_channels, *widths),
            nn.Linear(widths[-1], budget.control_count),
        )

    def forward(self, points: Tensor) -> Tensor:
        with use_mixed_precision(points.device):
            centres, features = self.coarse(*self.fine(points, points))
            logits = self.integration(features)
        return logits.float().softmax(1).mT @ centres

    def compute_losses(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        return {"loss": compute_chamfer_loss(self(batch.points), batch.second_view)}
