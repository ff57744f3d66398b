"""DGCNN (Wang et al., 2019), with the static graph that Point2SSM and TRACE build on."""

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from cranioshape.geometry.neighbours import find_nearest_neighbours, gather_rows
from cranioshape.networks.layers import PointNorm
from cranioshape.networks.storable import StorableNetwork


class _EdgeConv(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.of_difference = nn.Linear(in_channels, out_channels, bias=False)
        self.of_centre = nn.Linear(in_channels, out_channels, bias=False)
        self.norm = PointNorm(out_channels)

    def forward(self, features: Tensor, neighbour_indices: Tensor) -> Tensor:
        # The layer is linear in [xj - xi, xi], so it is applied to points rather than to edges.
        projected = self.of_difference(features)
        centres = self.of_centre(features) - projected
        if self.training:
            edges = gather_rows(projected, neighbour_indices) + centres[:, :, None]
            return functional.leaky_relu(self.norm(edges).max(2).values, 0.2)
        # With fixed statistics, `norm` is monotonic in each channel, so no edge is stored.
        signs = self.norm.weight.sign()
        signed = signs * projected
        maxima = reduce(
            torch.maximum, (gather_rows(signed, each) for each in neighbour_indices.unbind(2))
        )
        return functional.leaky_relu(self.norm(signs * maxima + centres), 0.2)


class DGCNN(StorableNetwork):
    STORED_SETTINGS: ClassVar = {
        "widths": "widths",
        "outputs": "out_channels",
        "neighbours": "neighbour_count",
    }

    def __init__(
        self,
        in_channels: int,
        widths: Sequence[int] = (96, 192, 384, 768),
        out_channels: int = 128,
        neighbour_count: int = 27,
    ) -> None:
        super().__init__()
        self.out_channels, self.neighbour_count = out_channels, neighbour_count
        self.layers = nn.ModuleList(_EdgeConv(a, b) for a, b in pairwise([in_channels, *widths]))
        self.projection = nn.Sequential(
            nn.Linear(sum(widths), out_channels, bias=False),
            PointNorm(out_channels),
            nn.LeakyReLU(0.2),
        )

    def forward(self, points: Tensor, features: Tensor) -> Tensor:
        """Map (B, N, 3) points with (B, N, C_in) features to (B, N, C_out)."""
        neighbour_indices = find_nearest_neighbours(points, points, self.neighbour_count)
        scales = []
        for layer in self.layers:
            features = layer(features, neighbour_indices)
            scales.append(features)
        return self.projection(torch.cat(scales, -1))
