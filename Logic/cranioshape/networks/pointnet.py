"""PointNet (Qi et al., 2017) without its T-Nets."""

from collections.abc import Sequence
from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor, nn

from cranioshape.networks.layers import PointNorm
from cranioshape.networks.storable import StorableNetwork


def _build_layer(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(in_channels, out_channels, bias=False), PointNorm(out_channels), nn.ReLU()
    )


def build_point_layers(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(_build_layer(a, b) for a, b in pairwise(widths)))


class PointNet(StorableNetwork):
    STORED_SETTINGS: ClassVar = {"widths": "widths", "outputs": "out_channels"}

    def __init__(
        self,
        in_channels: int,
        widths: Sequence[int] = (64, 128, 128, 256, 128),
        out_channels: int = 128,
    ) -> None:
        super().__init__()
        self.out_channels = out_channels
        self.layers = build_point_layers(in_channels, *widths)
        self.projection = _build_layer(2 * widths[-1], out_channels)

    def forward(self, points: Tensor, features: Tensor) -> Tensor:
        """Map (B, N, C_in) features, which include the positions, to (B, N, C_out)."""
        local_features = self.layers(features)
        global_features = local_features.max(1, keepdim=True).values.expand_as(local_features)
        return self.projection(torch.cat([local_features, global_features], -1))
