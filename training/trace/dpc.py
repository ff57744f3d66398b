"""Deep point correspondence (Lang et al., 2021): points match where their features are similar."""

import torch
from torch import Tensor
from torch.nn import functional

from cranioshape.geometry.neighbours import gather_rows
from cranioshape.networks.precision import use_mixed_precision
from training.trace.budgets import Budget
from training.trace.method import (
    Batch,
    Method,
    build_backbone,
    compute_chamfer_loss,
    compute_mapping_loss,
)

_NEIGHBOUR_COUNT = 10
_SELF_WEIGHT = 10.0


def _construct_points(similarities: Tensor, points: Tensor) -> Tensor:
    """For each row of (B, Q, N) similarities, blend its most similar points."""
    top_matches = similarities.topk(_NEIGHBOUR_COUNT)
    return (
        top_matches.values.softmax(-1)[..., None] * gather_rows(points, top_matches.indices)
    ).sum(2)


class DPC(Method):
    """Orders each scan's points like those of `reference`, the first training scan."""

    reference: Tensor

    def __init__(self, budget: Budget) -> None:
        super().__init__()
        self.encoder, self._control_count = build_backbone("dgcnn", budget), budget.control_count
        self.register_buffer("reference", torch.zeros(1, budget.point_count, 3))

    def _compute_features(self, points: Tensor) -> Tensor:
        with use_mixed_precision(points.device):
            features = self.encoder(points, points)
        return functional.normalize(features.float(), dim=-1)

    def forward(self, points: Tensor) -> Tensor:
        reference_features = self._compute_features(self.reference)[:, : self._control_count]
        return gather_rows(
            points, (reference_features @ self._compute_features(points).mT).argmax(-1)
        )

    def compute_losses(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        points, point_count = batch.points, batch.points.shape[1]
        self.reference.copy_(self.reference.where(self.reference.any(), points[:1]))
        features, other_points = self._compute_features(points), points.roll(1, 0)
        cross_constructed = _construct_points(features @ features.roll(1, 0).mT, other_points)
        diagonal_penalty = 3 * torch.eye(point_count, device=points.device)
        self_constructed = _construct_points(features @ features.mT - diagonal_penalty, points)
        cross_loss = compute_chamfer_loss(cross_constructed, other_points) / point_count
        self_loss = compute_chamfer_loss(self_constructed, points) / point_count
        mapping_loss = compute_mapping_loss(points, cross_constructed)
        return {
            "loss": cross_loss + _SELF_WEIGHT * self_loss + mapping_loss,
            "cross": cross_loss,
            "mapping": mapping_loss,
        }
