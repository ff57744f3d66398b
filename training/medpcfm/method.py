"""The interface of every completion method."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from cranioshape.completion.point_cloud_flow import complete_points_mm
from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.poisson import Levels, reconstruct_surface
from training.medpcfm.budgets import TrainingProtocol
from training.medpcfm.examples import EvaluationCase, Examples


@dataclass(frozen=True)
class InferenceSettings:
    steps: int | None = None
    """Of a generative method; by default the budget's."""
    resamplings: int = 1
    meshing_levels: Levels | None = None
    """Without it, a point method gives no surface, and is scored on its points alone."""


@dataclass(frozen=True)
class Completion:
    """The missing bone, in the atlas frame."""

    points_mm: np.ndarray
    surface_mm: Mesh | None
    seconds: float
    """The network's run time for one sample."""


class Method(nn.Module, ABC):
    protocol: TrainingProtocol
    """The published training protocol."""

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @abstractmethod
    def compute_losses(self, batch: Examples, progress: float) -> dict[str, Tensor]:
        """Return the losses on `batch`; `progress` is the completed fraction of training."""

    @abstractmethod
    def complete(self, case: EvaluationCase, inference: InferenceSettings) -> Completion: ...

    def export(self, path: Path) -> None:
        """Write weights for `cranioshape implant --weights`, if it can use this method."""


def split_point_count(point_count: int) -> tuple[int, int]:
    return point_count - point_count // 10, point_count // 10


class PointMethod(Method):
    point_counts: tuple[int, int]
    """The numbers of points on the bone and on the missing bone."""

    def select_points(self, batch: Examples) -> tuple[Tensor, Tensor]:
        return batch.bone[:, : self.point_counts[0]], batch.missing[:, : self.point_counts[1]]

    @abstractmethod
    def generate(self, steps: int | None, bone: Tensor, generator: torch.Generator) -> Tensor:
        """Map (B, X, 3) bone to (B, Y, 3) missing points, in the unit box."""

    def complete(self, case: EvaluationCase, inference: InferenceSettings) -> Completion:
        times_s = []

        def generate_timed(bone: Tensor, generator: torch.Generator) -> Tensor:
            started_s = time.perf_counter()
            predicted = self.generate(inference.steps, bone, generator).cpu()
            times_s.append(time.perf_counter() - started_s)
            return predicted

        seeds, levels = range(inference.resamplings), inference.meshing_levels
        points_mm = np.vstack(
            [
                complete_points_mm(
                    generate_timed, case.bone_mm, self.point_counts[0], seed, self.device
                )
                for seed in seeds
            ]
        )
        surface = reconstruct_surface(points_mm, self.device, levels) if levels else None
        return Completion(points_mm[: self.point_counts[1]], surface, min(times_s))
