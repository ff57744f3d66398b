"""The point-voxel network (Liu et al., 2019) on PointNet++'s levels, as PCDiff uses it."""

from collections.abc import Sequence
from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from cranioshape.geometry.neighbours import find_nearest_neighbours, gather_rows, query_ball
from cranioshape.networks.serialization import sample_along_curve
from cranioshape.networks.storable import StorableNetwork

_GROUP_COUNT = 8
# For each level: the subsampling stride, and the ball query's radius.
_LEVELS = ((3, 0.1), (12, 0.2), (48, 0.4), (192, 0.8))
_PUBLISHED_POINT_COUNT = 30_720


class _PointLayers(nn.Sequential):
    """Maps (B, ..., C) features."""

    def __init__(self, *widths: int) -> None:
        super().__init__()
        for in_channels, out_channels in pairwise(widths):
            self.extend(
                [
                    nn.Conv1d(in_channels, out_channels, 1),
                    nn.GroupNorm(_GROUP_COUNT, out_channels),
                    nn.SiLU(),
                ]
            )

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features.flatten(1, -2).mT).mT.unflatten(1, features.shape[1:-1])


class _PointVoxel(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, resolution: int) -> None:
        super().__init__()
        self.resolution = resolution
        self.voxels = nn.Sequential()
        for width in (in_channels, out_channels):
            convolution = nn.Conv3d(width, out_channels, 3, padding=1)
            self.voxels.extend([convolution, nn.GroupNorm(_GROUP_COUNT, out_channels), nn.SiLU()])
        self.excitation = nn.Sequential(
            nn.Linear(out_channels, out_channels // 8),
            nn.SiLU(),
            nn.Linear(out_channels // 8, out_channels),
        )
        self.points = _PointLayers(in_channels, out_channels)

    def forward(self, points: Tensor, features: Tensor) -> Tensor:
        side, (batch, _, width) = self.resolution, features.shape
        points = points - points.mean(1, keepdim=True)
        coordinates = points / (points.norm(dim=-1).amax(1)[:, None, None] + 1e-6)
        x, y, z = ((coordinates + 1) / 2 * (side - 1)).round().long().unbind(-1)
        cells = ((z * side + y) * side + x)[..., None].expand_as(features)
        grid = features.new_zeros(batch, side**3, width)
        grid = grid.scatter_reduce(1, cells, features, "mean", include_self=False)
        grid = self.voxels(grid.unflatten(1, (side,) * 3).movedim(-1, 1))
        gates = self.excitation(grid.mean((2, 3, 4))).sigmoid()
        sampled = functional.grid_sample(
            grid.float(), coordinates[:, None, None], align_corners=True
        )
        return sampled[:, :, 0, 0].mT * gates[:, None] + self.points(features)


class _Convolutions(nn.ModuleList):
    def __init__(self, in_channels: int, width: int, depth: int, resolution: int) -> None:
        widths = [in_channels] + [width] * depth
        super().__init__(_PointVoxel(a, b, resolution) for a, b in pairwise(widths))

    def forward(self, points: Tensor, features: Tensor) -> Tensor:
        for layer in self:
            features = layer(points, features)
        return features


def _interpolate_features(features: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    neighbours = find_nearest_neighbours(targets, sources, min(3, sources.shape[1]))
    weights = 1 / ((gather_rows(sources, neighbours) - targets[:, :, None]).norm(dim=-1) + 1e-4)
    return (gather_rows(features, neighbours) * (weights / weights.sum(-1, True))[..., None]).sum(2)


class PVCNN(StorableNetwork):
    """Per-point features. The defaults are PCDiff's.

    Args:
        shared_channels: The last input channels, such as the time, which all points share
            and every level reads.
        width: Of the first level; the others are multiples of it.
        resolution: Of the finest voxel grid.
    """

    STORED_SETTINGS: ClassVar = {
        "width": "width",
        "resolution": "resolution",
        "neighbours": "neighbour_count",
        "depths": "depths",
    }

    def __init__(
        self,
        in_channels: int,
        shared_channels: int,
        width: int = 32,
        resolution: int = 32,
        neighbour_count: int = 128,
        depths: Sequence[int] = (2, 2, 3, 3),
    ) -> None:
        super().__init__()
        self.shared_channels, self.neighbour_count, self.out_channels = (
            shared_channels,
            neighbour_count,
            2 * width,
        )
        one, two, four, eight, sixteen = (width << power for power in range(5))
        self.down = nn.ModuleList([
            _Convolutions(in_channels, one, depths[0], resolution),
            _Convolutions(two + shared_channels, two, 1, resolution // 2),
            _Convolutions(four + shared_channels, four, 1, resolution // 4),
            _Convolutions(eight + shared_channels, eight, 0, 0),
        ])  # fmt: skip
        self.abstractions = nn.ModuleList([
            _PointLayers(one + 3, one, two),
            _PointLayers(two + 3, two, four),
            _PointLayers(four + 3, four, eight),
            _PointLayers(eight + shared_channels + 3, eight, eight, sixteen),
        ])  # fmt: skip
        self.attention = nn.MultiheadAttention(sixteen, 1, batch_first=True)
        self.propagations = nn.ModuleList([
            _PointLayers(four + in_channels, four, four, two),
            _PointLayers(eight + two + shared_channels, eight, four),
            _PointLayers(eight + four + shared_channels, eight, eight),
            _PointLayers(sixteen + eight + shared_channels, eight, eight),
        ])  # fmt: skip
        self.up = nn.ModuleList(
            _Convolutions(stage_width, stage_width, depth, resolution // divisor)
            for stage_width, depth, divisor in zip(
                (two, four, eight, eight), depths, (1, 2, 4, 4), strict=True
            )
        )

    def forward(self, points: Tensor, features: Tensor) -> Tensor:
        """Map (B, N, 3) points with (B, N, C_in) features to (B, N, C_out)."""
        count, shared = points.shape[1], features[:, :1, -self.shared_channels :]
        skips: list[tuple[Tensor, Tensor]] = []
        # Sparser clouds need wider balls to hold any neighbours.
        radius_scale = max(1.0, (_PUBLISHED_POINT_COUNT / count) ** 0.5)
        for (stride, radius), convolve, abstract in zip(
            _LEVELS, self.down, self.abstractions, strict=True
        ):
            if skips:
                features = torch.cat([features, shared.expand(-1, points.shape[1], -1)], -1)
            skips.append((points, features))
            centres = sample_along_curve(points, max(count // stride, 2))
            neighbour_indices, offsets = query_ball(
                centres, points, self.neighbour_count, radius_scale * radius
            )
            grouped = torch.cat(
                [gather_rows(convolve(points, features), neighbour_indices), offsets], -1
            )
            points, features = centres, abstract(grouped).amax(2)
        features = features + self.attention(features, features, features, need_weights=False)[0]
        for propagate, convolve in zip(reversed(self.propagations), reversed(self.up), strict=True):
            finer, skip = skips.pop()
            features = propagate(
                torch.cat([_interpolate_features(features, points, finer), skip], -1)
            )
            points, features = finer, convolve(finer, features)
        return features
