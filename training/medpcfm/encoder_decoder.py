"""The deterministic PTv3 baseline: each point of the bone gives one point of the missing bone."""

import torch
from torch import Tensor, nn

from cranioshape.geometry.neighbours import (
    compute_nearest_squared_distances,
    find_nearest_neighbours,
    gather_rows,
)
from cranioshape.networks.layers import build_mlp
from cranioshape.networks.precision import use_mixed_precision
from cranioshape.networks.ptv3 import PointTransformerV3
from training.medpcfm.budgets import Budget, NetworkSpec
from training.medpcfm.examples import Examples
from training.medpcfm.method import PointMethod

# The paper omits these three values. They are PU-Net's, with the radius scaled to the unit box.
_ANCHOR_COUNT, _NEIGHBOUR_COUNT, _RADIUS = 1024, 5, 0.09
_WARM_UP_FRACTION = 200 / 10_000


def compute_repulsion_loss(points: Tensor) -> Tensor:
    anchors = points[:, :_ANCHOR_COUNT]
    offsets = (
        gather_rows(points, find_nearest_neighbours(anchors, points, _NEIGHBOUR_COUNT + 1))
        - anchors[:, :, None]
    )
    squared_distances = offsets.square().sum(-1) + 1e-12
    return (-squared_distances.sqrt() * (-squared_distances / _RADIUS**2).exp()).sum(-1).mean()


class EncoderDecoder(PointMethod):
    def __init__(
        self, spec: NetworkSpec, budget: Budget, anatomy: str, repulsion_weight: float = 0
    ) -> None:
        super().__init__()
        self.point_counts = (spec.point_count, spec.point_count)
        self._repulsion_weight = repulsion_weight
        self.protocol, settings = spec.deterministic_protocol, budget.build_network_settings(spec)
        head_widths = [settings.pop("head_width")] * 3
        self.backbone = PointTransformerV3.from_settings(settings, 3)
        out_channels = self.backbone.out_channels
        self.head = nn.Sequential(
            nn.LayerNorm(out_channels), build_mlp(out_channels, *head_widths, 3)
        )

    def get_adam_parameters(self) -> list[nn.Parameter]:
        return list(self.head.parameters())

    def forward(self, bone: Tensor) -> Tensor:
        return self.head(self.backbone(bone, bone)).float()

    def compute_losses(self, batch: Examples, progress: float) -> dict[str, Tensor]:
        bone, missing = self.select_points(batch)
        with use_mixed_precision(bone.device):
            predicted = self(bone)
        loss = chamfer = (
            compute_nearest_squared_distances(predicted, missing).mean()
            + compute_nearest_squared_distances(missing, predicted).mean()
        )
        if self._repulsion_weight:
            loss = loss + self._repulsion_weight * min(
                1, progress / _WARM_UP_FRACTION
            ) * compute_repulsion_loss(predicted)
        return {"loss": loss, "chamfer": chamfer}

    def generate(self, steps: int | None, bone: Tensor, generator: torch.Generator) -> Tensor:
        return self(bone)
