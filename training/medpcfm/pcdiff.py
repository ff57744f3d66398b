"""PCDiff (Friedrich et al., 2023): denoising diffusion of the missing points."""

from itertools import pairwise

import torch
from torch import Tensor

from cranioshape.completion.point_cloud_flow import Denoiser
from cranioshape.networks.precision import use_mixed_precision
from training.medpcfm.budgets import Budget, NetworkSpec
from training.medpcfm.examples import Examples
from training.medpcfm.method import PointMethod, split_point_count

_LEVEL_COUNT = 1000
# The predicted clean points are clamped to this range, near the unit box.
_MAX_COORDINATE = 5.0


class PCDiff(PointMethod):
    signals: Tensor
    """The cumulative product of alphas: the fraction of each level's variance that is signal."""

    def __init__(self, spec: NetworkSpec, budget: Budget, anatomy: str) -> None:
        super().__init__()
        self.point_counts = split_point_count(spec.point_count)
        self.protocol = spec.generative_protocol
        self.noise = Denoiser.from_settings(budget.build_denoiser_settings(spec))
        self._default_steps = budget.diffusion_steps[-1]
        self.register_buffer("signals", (1 - torch.linspace(1e-4, 0.02, _LEVEL_COUNT)).cumprod(0))

    def compute_losses(self, batch: Examples, progress: float) -> dict[str, Tensor]:
        bone, missing = self.select_points(batch)
        levels = torch.randint(_LEVEL_COUNT, (len(bone),), device=bone.device)
        alpha_bars, noise = self.signals[levels, None, None], torch.randn_like(missing)
        states = alpha_bars.sqrt() * missing + (1 - alpha_bars).sqrt() * noise
        with use_mixed_precision(bone.device):
            predicted_noise = self.noise(bone, states, levels / _LEVEL_COUNT)
        return {"loss": (predicted_noise - noise).square().mean()}

    def generate(self, steps: int | None, bone: Tensor, generator: torch.Generator) -> Tensor:
        """Sample ancestrally. Fewer steps than levels skip levels evenly."""

        def sample_noise() -> Tensor:
            return torch.randn(len(bone), self.point_counts[1], 3, generator=generator).to(
                bone.device
            )

        states = sample_noise()
        levels = (
            torch.linspace(_LEVEL_COUNT - 1, -1, (steps or self._default_steps) + 1)
            .round()
            .long()
            .tolist()
        )
        for level, next_level in pairwise(levels):
            alpha_bar = self.signals[level]
            noise = self.noise(bone, states, bone.new_full((len(bone),), level / _LEVEL_COUNT))
            denoised = ((states - (1 - alpha_bar).sqrt() * noise) / alpha_bar.sqrt()).clamp(
                -_MAX_COORDINATE, _MAX_COORDINATE
            )
            if next_level >= 0:
                next_alpha_bar = self.signals[next_level]
                beta = 1 - alpha_bar / next_alpha_bar
                mean = (
                    next_alpha_bar.sqrt() * beta * denoised
                    + (1 - beta).sqrt() * (1 - next_alpha_bar) * states
                )
                states = mean / (1 - alpha_bar) + beta.sqrt() * sample_noise()
        return denoised
