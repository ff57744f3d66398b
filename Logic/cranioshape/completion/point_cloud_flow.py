"""PCFM as published (arXiv:2606.24433): the missing bone's points flow from pure noise."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from cranioshape.completion.flow_matching import integrate_flow
from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.sampling import sample_even_points
from cranioshape.geometry.transforms import build_affine, transform_points
from cranioshape.networks.layers import build_mlp, encode_sinusoids
from cranioshape.networks.ptv3 import PointTransformerV3
from cranioshape.networks.pvcnn import PVCNN
from cranioshape.networks.storable import StorableNetwork

_BOX_HALF_SIDE = 3.0
_TIME_OCTAVE_COUNT = 6


def compute_unit_box_transform(bone_mm: np.ndarray) -> np.ndarray:
    """Return the map that gives the defective bone's longest side the range from -3 to 3."""
    min_mm, max_mm = bone_mm.min(0), bone_mm.max(0)
    scale = 2 * _BOX_HALF_SIDE / (max_mm - min_mm).max()
    return build_affine(scale * np.eye(3), -scale * (min_mm + max_mm) / 2)


def complete_points_mm(
    generate: Callable[[Tensor, torch.Generator], Tensor],
    bone_mm: Mesh,
    point_count: int,
    seed: int,
    device: torch.device,
) -> np.ndarray:
    """Complete a fresh sampling of an upright bone, by a method that works in the unit box."""
    points_mm = sample_even_points(bone_mm, point_count, np.random.default_rng(seed))
    to_box = compute_unit_box_transform(bone_mm.vertices)
    bone = torch.tensor(
        transform_points(to_box, points_mm)[None], dtype=torch.float32, device=device
    )
    predicted = generate(bone, torch.Generator().manual_seed(seed))
    return transform_points(np.linalg.inv(to_box), predicted[0].cpu().numpy())


class Denoiser(StorableNetwork):
    """Predicts a vector for each noisy point, from one cloud with the bone's points."""

    STORED_SETTINGS: ClassVar = {
        "backbone": "backbone",
        "head_width": "head_width",
        "time_width": "time_width",
        **PointTransformerV3.STORED_SETTINGS,
        **PVCNN.STORED_SETTINGS,
    }

    def __init__(self, backbone: str, head_width: int, time_width: int, **settings: Any) -> None:
        super().__init__()
        self.time_embedding = build_mlp(2 * _TIME_OCTAVE_COUNT, 64, time_width)
        inputs = 4 + time_width
        self.backbone: PVCNN | PointTransformerV3 = (
            PVCNN(inputs, time_width, **settings)
            if backbone == "pvcnn"
            else PointTransformerV3(inputs, **settings)
        )
        self.norm = nn.LayerNorm(self.backbone.out_channels)
        # Points that share a voxel are averaged, so the head sees each point's own inputs.
        widths = (self.backbone.out_channels + inputs, *[head_width] * 3, 3)
        self.head = build_mlp(*widths, zero_init=True)

    def get_adam_parameters(self) -> list[nn.Parameter]:
        return [*self.time_embedding.parameters(), *self.head.parameters()]

    def forward(self, bone: Tensor, states: Tensor, times: Tensor) -> Tensor:
        """Map (B, X, 3) bone and (B, Y, 3) states, at (B,) times from 0 to 1, to (B, Y, 3)."""
        points, bone_point_count = torch.cat([bone, states], 1), bone.shape[1]
        is_noisy = torch.ones_like(points[..., :1])
        is_noisy[:, :bone_point_count] = 0
        time_features = self.time_embedding(
            encode_sinusoids(times[:, None, None], _TIME_OCTAVE_COUNT)
        )
        inputs = torch.cat([points, is_noisy, time_features.expand(-1, points.shape[1], -1)], -1)
        context = self.norm(self.backbone(points, inputs)[:, bone_point_count:])
        return self.head(torch.cat([context, inputs[:, bone_point_count:]], -1)).float()


class PointCloudFlow(StorableNetwork):
    """The flow for one anatomy.

    Args:
        points: The point counts of the remaining bone and of the missing bone.
        time_points: The paper's "steps" of Heun's method; N of them cost 2 (N - 1) calls.
    """

    STORED_SETTINGS: ClassVar = {
        "anatomy": "anatomy",
        "path": "path",
        "points": "points",
        "time_points": "time_points",
        "denoiser": "denoiser",
    }

    def __init__(
        self,
        anatomy: str,
        path: str,
        points: Sequence[int],
        time_points: int,
        denoiser: Mapping[str, Any],
    ) -> None:
        super().__init__()
        self.anatomy, self.path, self.points, self.time_points = anatomy, path, points, time_points
        self.velocity = Denoiser.from_settings(denoiser)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @torch.no_grad()
    def sample(self, time_points: int | None, bone: Tensor, generator: torch.Generator) -> Tensor:
        """Return (B, Y, 3) missing points for (B, X, 3) bone, both in the unit box."""
        noise = torch.randn(len(bone), self.points[1], 3, generator=generator).to(bone.device)

        def predict_velocity(states: Tensor, time: float) -> Tensor:
            return self.velocity(bone, states, bone.new_full((len(bone),), time))

        return integrate_flow(
            predict_velocity, noise, max((time_points or self.time_points) - 1, 1), "heun"
        )

    def sample_missing_points_mm(
        self, bone_mm: Mesh, seed: int, time_points: int | None = None
    ) -> np.ndarray:
        return complete_points_mm(
            partial(self.sample, time_points), bone_mm, self.points[0], seed, self.device
        )
