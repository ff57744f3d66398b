"""Point cloud flow matching (arXiv:2606.24433) on displacements from the estimate's surface."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from cranioshape.completion.point_cloud import (
    BONE_POINT_COUNT,
    CONTEXT_FEATURE_COUNT,
    POINT_FEATURE_COUNT,
    SURFACE_POINT_COUNT,
    FlowPointCloud,
)
from cranioshape.networks.layers import build_mlp, encode_sinusoids
from cranioshape.networks.ptv3 import PointTransformerV3
from cranioshape.networks.serialization import Hierarchy
from cranioshape.networks.storable import StorableNetwork

_TIME_OCTAVE_COUNT = 4


class DisplacementFlow(StorableNetwork):
    """PTv3 over the fixed cloud; only the state and the time change between calls.

    Errors at the orbit are ten times those near the vault's rim, and a few steps cannot shrink or
    grow noise that far. So the flow's linear part is learned as a standard deviation for each
    point and solved exactly, and the state that PTv3 moves is in units of it.
    """

    STORED_SETTINGS: ClassVar = {"path": "path", **PointTransformerV3.STORED_SETTINGS}

    def __init__(self, path: str, **backbone: Any) -> None:
        super().__init__()
        self.path = path
        self.embedding = build_mlp(7 + POINT_FEATURE_COUNT + 2 * _TIME_OCTAVE_COUNT, 64, 12)
        self.backbone = PointTransformerV3(12, **backbone)
        # The stem averages points that share a voxel, so the head sees each point's own inputs.
        self.norm = nn.LayerNorm(self.backbone.out_channels)
        inputs = self.backbone.out_channels + 7 + POINT_FEATURE_COUNT + 2 * _TIME_OCTAVE_COUNT
        self.head = build_mlp(inputs, 96, 64, 1, zero_init=True)
        # Predicts the log standard deviation. Weights files store the name `spread`.
        self.spread = build_mlp(
            POINT_FEATURE_COUNT + CONTEXT_FEATURE_COUNT, 64, 64, 1, zero_init=True
        )

    def get_adam_parameters(self) -> list[nn.Parameter]:
        return [*self.embedding.parameters(), *self.head.parameters()]

    def predict_std_mm(self, cloud: FlowPointCloud) -> Tensor:
        """Return the (B, SURFACE_POINT_COUNT) scale of the state at the end of the flow."""
        inputs = torch.cat(
            [cloud.point_features[:, :SURFACE_POINT_COUNT], cloud.context_features], -1
        )
        return self.spread(inputs)[..., 0].clamp(-3, 1.5).exp()

    def prepare_inputs(self, cloud: FlowPointCloud) -> tuple[Hierarchy, Tensor]:
        """Return the inputs that are constant across the steps and samples on `cloud`."""
        centred_mm = cloud.points_mm - cloud.points_mm[:, :SURFACE_POINT_COUNT].mean(
            1, keepdim=True
        )
        features = torch.cat([centred_mm / 60, cloud.normals, cloud.point_features], -1)
        return self.backbone.build_hierarchy(centred_mm), features

    def forward(self, prepared: tuple[Hierarchy, Tensor], states: Tensor, times: Tensor) -> Tensor:
        """Map (B, SURFACE_POINT_COUNT, S) states, S per cloud, and (B,) times to velocities."""
        hierarchy, features = prepared
        batch_size, point_count, _ = features.shape
        time_features = encode_sinusoids(1.5 * times[:, None, None], _TIME_OCTAVE_COUNT).expand(
            -1, point_count, -1
        )
        shared = torch.cat([features, time_features], -1)[:, :, None].expand(
            -1, -1, states.shape[2], -1
        )
        states = functional.pad(states, (0, 0, 0, BONE_POINT_COUNT))
        inputs = torch.cat([shared, states[..., None]], -1).flatten(0, 1)
        context = self.norm(self.backbone.transform(hierarchy, self.embedding(inputs)))
        velocities = self.head(torch.cat([context, inputs], -1)).float()
        return velocities.view(batch_size, point_count, -1)[:, :SURFACE_POINT_COUNT]
