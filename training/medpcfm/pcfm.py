"""PCFM: flow matching from pure noise, with the optional contrastive term."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cranioshape.completion.point_cloud_flow import PointCloudFlow
from cranioshape.networks.weights import save_network
from training.medpcfm.budgets import Budget, NetworkSpec
from training.medpcfm.examples import Examples
from training.medpcfm.flow_losses import compute_pcfm_losses
from training.medpcfm.method import PointMethod, split_point_count

# The paper gives no value. This is that of contrastive flow matching (Stoica et al., 2025).
_CONTRASTIVE_WEIGHT = 0.05


class PCFM(PointMethod):
    def __init__(
        self,
        spec: NetworkSpec,
        budget: Budget,
        anatomy: str,
        path: str = "linear",
        is_contrastive: bool = False,
    ) -> None:
        super().__init__()
        self.point_counts = split_point_count(spec.point_count)
        self.protocol = spec.generative_protocol
        self._settings: dict[str, Any] = {
            "anatomy": anatomy,
            "path": path,
            "points": self.point_counts,
            "time_points": budget.time_points[-1],
            "denoiser": budget.build_denoiser_settings(spec),
        }
        self.flow = PointCloudFlow.from_settings(self._settings)
        self._contrastive_weight = _CONTRASTIVE_WEIGHT if is_contrastive else 0.0

    def compute_losses(self, batch: Examples, progress: float) -> dict[str, Tensor]:
        return compute_pcfm_losses(self.flow, *self.select_points(batch), self._contrastive_weight)

    def generate(self, steps: int | None, bone: Tensor, generator: torch.Generator) -> Tensor:
        return self.flow.sample(steps, bone, generator)

    def export(self, path: Path) -> None:
        save_network(path, self.flow, self._settings)
