"""Point2SSM (Adams and Elhabian, 2024) and Point2SSM++: each output blends the input points."""

import math

from torch import Tensor, nn
from torch.nn import functional

from cranioshape.geometry.torch_volumes import build_rotation_matrices
from cranioshape.learning.random_fields import sample_uniform
from cranioshape.networks.precision import use_mixed_precision
from training.trace.budgets import Budget
from training.trace.method import (
    Batch,
    Method,
    build_backbone,
    compute_chamfer_loss,
    compute_mapping_loss,
)

_MAPPING_WEIGHT = 0.1
_MAX_ROTATION_RAD = math.radians(15)


class Point2SSM(Method):
    def __init__(self, budget: Budget) -> None:
        super().__init__()
        self.encoder, width = build_backbone("dgcnn", budget), budget.control_count
        self.attention = nn.Sequential(nn.Linear(self.encoder.out_channels, width))
        for _ in range(3):
            self.attention.append(
                nn.TransformerEncoderLayer(
                    width,
                    4,
                    budget.scale_widths(1024)[0],
                    0.0,
                    "gelu",
                    batch_first=True,
                    norm_first=True,
                )
            )

    def forward(self, points: Tensor) -> Tensor:
        with use_mixed_precision(points.device):
            logits = self.attention(self.encoder(points, points))
        return logits.float().softmax(1).mT @ points

    def _compute_base_loss(self, predicted: Tensor, batch: Batch) -> Tensor:
        return compute_chamfer_loss(
            predicted, batch.second_view
        ) + _MAPPING_WEIGHT * compute_mapping_loss(predicted, predicted.roll(1, 0))

    def compute_losses(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        return {"loss": self._compute_base_loss(self(batch.points), batch)}


class Point2SSMPlusPlus(Point2SSM):
    """Normalises position and scale, and adds a consistency loss on a rotated second view."""

    def forward(self, points: Tensor) -> Tensor:
        centres = points.mean(1, keepdim=True)
        radii = (points - centres).norm(dim=-1).amax(1)[:, None, None]
        return super().forward((points - centres) / radii) * radii + centres

    def compute_losses(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        angles = sample_uniform(
            -_MAX_ROTATION_RAD,
            _MAX_ROTATION_RAD,
            len(batch.second_view),
            3,
            device=batch.second_view.device,
        )
        rotations, predicted = build_rotation_matrices(angles), self(batch.points)
        consistency = functional.mse_loss(
            self(batch.second_view @ rotations) @ rotations.mT, predicted
        )
        return {
            "loss": self._compute_base_loss(predicted, batch) + consistency,
            "consistency": consistency,
        }
