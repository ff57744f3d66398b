"""TRACE as published: positions alone, and no labels."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cranioshape.geometry.spline import ThinPlateSpline
from cranioshape.networks.precision import use_mixed_precision
from cranioshape.networks.weights import save_network
from cranioshape.trace.head_template import load_head_template
from cranioshape.trace.losses import LOSS_SCALE, TERM_WEIGHTS, TraceLoss
from cranioshape.trace.network import DEFAULT_STAGES, Trace
from training.trace.budgets import Budget
from training.trace.method import MM_PER_UNIT, Batch, Method, build_backbone_settings


class PublishedTrace(Method):
    """For the ablations, `stage_count` may be lower, and `omitted_loss` names a disabled term."""

    _template_mm: Tensor

    def __init__(
        self, backbone: str, budget: Budget, stage_count: int = 2, omitted_loss: str | None = None
    ) -> None:
        super().__init__()
        self._settings: dict[str, Any] = {
            "backbone": backbone,
            "backbone_settings": build_backbone_settings(backbone, budget),
            "width": budget.scale_widths(192)[0],
            "stages": DEFAULT_STAGES[:stage_count],
            "as_published": True,
        }
        self.trace = Trace.from_settings(self._settings)
        controls_mm = load_head_template().controls_mm[: budget.control_count]
        self.register_buffer(
            "_template_mm", torch.tensor(controls_mm, dtype=torch.float32), persistent=False
        )
        self._budget, self._omitted_loss = budget, omitted_loss

    @cached_property
    def _loss(self) -> TraceLoss:
        """Built at the first step, when the module is on its training device."""
        template = load_head_template()
        controls_mm = template.controls_mm[: self._budget.control_count]
        vertices_mm = template.mesh_mm.vertices[:: self._budget.warp_vertex_stride]
        warp = torch.from_numpy(ThinPlateSpline(controls_mm, vertices_mm, 0.5).to_matrix())
        weights = {
            name: 0.0 if name == self._omitted_loss else weight
            for name, weight in TERM_WEIGHTS.items()
        }
        return TraceLoss(self._template_mm, warp.to(self._template_mm.device), weights)

    def _predict_stages_mm(self, points: Tensor) -> list[Tensor]:
        normals = torch.zeros_like(points)  # the published network ignores normals
        return self.trace(MM_PER_UNIT * points, normals, self._template_mm).stages_mm

    def forward(self, points: Tensor) -> Tensor:
        return self._predict_stages_mm(points)[-1] / MM_PER_UNIT

    def locate_on_template(self, points: Tensor) -> Tensor:
        return self._template_mm[None] / MM_PER_UNIT

    def compute_losses(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        with use_mixed_precision(batch.points.device):
            stages_mm = self._predict_stages_mm(torch.cat([batch.points, batch.second_view]))
        return {"loss": LOSS_SCALE * self._loss(stages_mm, MM_PER_UNIT * batch.targets)}

    def export(self, path: Path) -> None:
        save_network(path, self.trace, self._settings)
