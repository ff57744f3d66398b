"""The meshes from which scenes are simulated, and random draws on their device."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from cranioshape.learning.random_fields import (
    sample_bernoulli,
    sample_uniform,
)
from cranioshape.networks.weights import get_pretrained_path, load_arrays


def _build_sphere(rings: int) -> Tensor:
    """Return the (T, 3, 3) triangles of a unit sphere."""
    polar, azimuth = torch.meshgrid(
        torch.linspace(0, math.pi, rings + 1),
        torch.linspace(0, 2 * math.pi, 2 * rings + 1),
        indexing="ij",
    )
    grid = torch.stack([polar.sin() * azimuth.cos(), polar.sin() * azimuth.sin(), polar.cos()], -1)
    a, b, c, d = grid[:-1, :-1], grid[1:, :-1], grid[1:, 1:], grid[:-1, 1:]
    return torch.cat([torch.stack([a, b, c], -2), torch.stack([a, c, d], -2)]).flatten(0, 1)


class SceneAssets:
    def __init__(self, device: torch.device) -> None:
        arrays = (
            load_arrays(get_pretrained_path("head_template"))[0]
            | load_arrays(get_pretrained_path("scan_props"))[0]
        )
        self.arrays = {
            n: (a.long() if a.dtype == torch.int16 else a).to(device) for n, a in arrays.items()
        }
        self.device = device
        self.template_mm, self.triangles = self.arrays["vertices_mm"], self.arrays["triangles"]
        self.sphere = _build_sphere(10).to(device)

    def sample_uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return sample_uniform(low, high, *shape, device=self.device)

    def sample_bernoulli(self, probability: float, *shape: int) -> Tensor:
        return sample_bernoulli(probability, *shape, device=self.device)

    def sample_directions(self, *shape: int) -> Tensor:
        return functional.normalize(torch.randn(*shape, 3, device=self.device), dim=-1)

    def sample_prop(self, name: str, batch_size: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return a random choice of a prop's variants, with their vertices and triangles."""
        vertices_mm = self.arrays[f"{name}_vertices_mm"]
        variant_indices = torch.randint(len(vertices_mm), (batch_size,), device=self.device)
        return (
            variant_indices,
            vertices_mm[variant_indices],
            self.arrays[f"{name}_triangles"][variant_indices],
        )
