"""The interface of every correspondence method, and their common backbones and losses."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cranioshape.geometry.neighbours import (
    compute_nearest_squared_distances,
    find_nearest_neighbours,
    gather_rows,
)
from cranioshape.networks.dgcnn import DGCNN
from cranioshape.networks.pointnet import PointNet
from training.ptv3_sizes import build_ptv3_settings
from training.trace.budgets import Budget

MM_PER_UNIT = 100.0
_MAPPING_NEIGHBOUR_COUNT = 10


@dataclass(frozen=True)
class Batch:
    """Scans centred on the head, in units of MM_PER_UNIT."""

    points: Tensor
    second_view: Tensor
    """An independent point sample of the same scans."""
    targets: Tensor
    """A denser point sample."""

    @classmethod
    def sample(cls, targets: Tensor, point_count: int) -> "Batch":
        indices = torch.rand(2, *targets.shape[:2], device=targets.device).argsort()[
            ..., :point_count
        ]
        return cls(gather_rows(targets, indices[0]), gather_rows(targets, indices[1]), targets)


class Method(nn.Module, ABC):
    @abstractmethod
    def forward(self, points: Tensor) -> Tensor:
        """Map (B, N, 3) scans to (B, K, 3) points in correspondence."""

    @abstractmethod
    def compute_losses(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        """Return the losses on `batch`; `progress` is the completed fraction of training."""

    def locate_on_template(self, points: Tensor) -> Tensor:
        """Return where the K points lie on the template, given as (1, N, 3)."""
        return self(points)

    def export(self, path: Path) -> None:
        """Write weights for `cranioshape model --weights`, if it can use this method."""


def build_backbone_settings(name: str, budget: Budget) -> dict[str, Any]:
    out_channels = budget.scale_widths(128)[0]
    if name == "pointnet":
        return {"widths": budget.scale_widths(64, 128, 128, 256, 128), "outputs": out_channels}
    if name == "dgcnn":
        # Edge convolutions cost far more than point-wise layers, so the widths shrink further.
        edge_divisor = min(2, budget.width_divisor)
        widths = budget.scale_widths(*(width // edge_divisor for width in (96, 192, 384, 768)))
        return {"widths": widths, "outputs": out_channels, "neighbours": 27 // edge_divisor}
    return build_ptv3_settings("base", 4.0 / budget.point_count**0.5, budget.width_divisor)


def build_backbone(name: str, budget: Budget) -> PointNet | DGCNN:
    return (PointNet if name == "pointnet" else DGCNN).from_settings(
        build_backbone_settings(name, budget), 3
    )


def compute_chamfer_loss(first: Tensor, second: Tensor) -> Tensor:
    """Return the Chamfer loss, summed over points as the published loss weights assume."""
    return (
        compute_nearest_squared_distances(first, second).sum(1)
        + compute_nearest_squared_distances(second, first).sum(1)
    ).mean()


def compute_mapping_loss(sources: Tensor, mapped: Tensor) -> Tensor:
    """Return the weighted squared distance in `mapped` between neighbours in `sources`."""
    neighbours = find_nearest_neighbours(sources, sources, _MAPPING_NEIGHBOUR_COUNT + 1)
    source_squared_distances, mapped_squared_distances = (
        (gather_rows(points, neighbours) - points[:, :, None]).square().sum(-1)
        for points in (sources, mapped)
    )
    return (mapped_squared_distances * (-source_squared_distances.detach()).exp()).sum(
        -1
    ).mean() / _MAPPING_NEIGHBOUR_COUNT
