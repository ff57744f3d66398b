"""The base class and the Dice loss of the voxel baselines."""

import time
from abc import abstractmethod

import numpy as np
from torch import Tensor

from cranioshape.geometry.meshing import extract_isosurface
from cranioshape.geometry.sampling import sample_even_points
from cranioshape.geometry.volume import Volume
from cranioshape.networks.precision import use_mixed_precision
from training.medpcfm.budgets import Budget, create_published_protocol
from training.medpcfm.examples import EvaluationCase, Examples, create_pooled_grid
from training.medpcfm.method import Completion, InferenceSettings, Method, split_point_count


class VoxelMethod(Method):
    def __init__(self, first_width: int, budget: Budget, anatomy: str) -> None:
        super().__init__()
        # The paper says only that these are standard.
        self.protocol = create_published_protocol(1e-3, 2, 1000)
        self._grid = create_pooled_grid(anatomy, budget.pooling_stride)
        self._point_count = budget.point_count
        # The anatomies' grids can be halved four times, including the halvings of `pooling_stride`.
        level_count = 6 - budget.pooling_stride.bit_length()
        self.widths = [
            max(4, first_width // budget.width_divisor) << level for level in range(level_count)
        ]

    @abstractmethod
    def forward(self, bone: Tensor) -> Tensor:
        """Map (B, 1, K, J, I) bone occupancy to logits of the missing bone."""

    @abstractmethod
    def compute_segmentation_loss(self, logits: Tensor, missing: Tensor) -> Tensor: ...

    def compute_losses(self, batch: Examples, progress: float) -> dict[str, Tensor]:
        bone, missing = (batch.occupancy / 255).chunk(2, 1)
        with use_mixed_precision(bone.device):
            logits = self(bone)
        return {"loss": self.compute_segmentation_loss(logits.float(), missing)}

    def complete(self, case: EvaluationCase, inference: InferenceSettings) -> Completion:
        started_s = time.perf_counter()
        probabilities_kji = self(case.occupancy.to(self.device) / 255)[0, 0].sigmoid().cpu().numpy()
        seconds = time.perf_counter() - started_s
        # Normalised by the maximum, so that low probabilities still give a surface.
        surface = extract_isosurface(
            Volume(probabilities_kji / probabilities_kji.max(), self._grid.ijk_to_mm)
        )
        surface = surface.extract_largest_component()
        point_count = split_point_count(self._point_count)[1]
        return Completion(
            sample_even_points(surface, point_count, np.random.default_rng(0)), surface, seconds
        )


def compute_dice_loss(logits: Tensor, missing: Tensor) -> Tensor:
    """Return the soft Dice loss with squares in the denominator, as in V-Net."""
    predicted, missing = logits.sigmoid().flatten(1), missing.flatten(1)
    sizes = predicted.square().sum(1) + missing.square().sum(1)
    return 1 - (2 * (predicted * missing).sum(1) / (sizes + 1e-6)).mean()
