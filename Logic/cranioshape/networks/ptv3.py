"""Point Transformer V3 (Wu et al., CVPR 2024).

The grid and the order of the curves are fixed, and short clouds are masked, so in evaluation a
cloud's result depends on nothing but the cloud.
"""

from collections.abc import Sequence
from functools import partial
from itertools import repeat
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from cranioshape.networks import backends
from cranioshape.networks.layers import PointNorm, build_mlp
from cranioshape.networks.serialization import Hierarchy, Level, Patches, build_hierarchy
from cranioshape.networks.sparse import SubmanifoldConv
from cranioshape.networks.storable import StorableNetwork

_CHANNELS_PER_HEAD = 16


def _build_activation(width: int) -> nn.Sequential:
    # The published momentum of 0.01 lags behind in runs of a few thousand steps.
    return nn.Sequential(PointNorm(width, eps=1e-3, momentum=0.05), nn.GELU())


class _Attention(nn.Module):
    def __init__(self, width: int, head_count: int | None) -> None:
        super().__init__()
        self.head_count = head_count or max(width // _CHANNELS_PER_HEAD, 1)
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)

    def forward(self, features: Tensor, patches: Patches) -> Tensor:
        signal_count = features.shape[1]
        qkv = self.qkv(features).index_select(0, patches.point_indices.flatten())
        qkv = qkv.view(*patches.point_indices.shape, signal_count, 3, self.head_count, -1)
        qkv = qkv.transpose(2, 3)  # (P, K, 3, S, heads, D)
        if backends.uses_flash_attention(qkv.device, qkv.dtype):
            attended = backends.apply_flash_attention(qkv.flatten(3, 4), patches.is_valid)
        else:
            channels = qkv.shape[-1]
            # A GPU's fused kernel needs a multiple of 8.
            qkv = functional.pad(qkv, (0, -channels % 8)) if channels % 8 else qkv
            query, key, value = qkv.permute(2, 0, 3, 4, 1, 5).flatten(2, 3)
            attended = functional.scaled_dot_product_attention(
                query, key, value, patches.is_valid[:, None, None], scale=channels**-0.5
            )[..., :channels].transpose(1, 2)
        attended = attended.reshape(-1, *features.shape[1:])
        return self.projection(attended.index_select(0, patches.output_indices))


class _Block(nn.Module):
    def __init__(self, width: int, head_count: int | None, order: int, drop_path: float) -> None:
        super().__init__()
        self.order, self.drop_path = order, drop_path
        self.position = SubmanifoldConv(width, width, 3, bias=True)
        self.position_out = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))
        self.attention_norm = nn.LayerNorm(width)
        self.attention = _Attention(width, head_count)
        self.feed_forward = nn.Sequential(nn.LayerNorm(width), build_mlp(width, 4 * width, width))

    def _apply_drop_path(self, branch: Tensor) -> Tensor:
        if not (self.training and self.drop_path):
            return branch
        return branch * functional.dropout(torch.ones_like(branch[..., :1]), self.drop_path)

    def forward(self, features: Tensor, level: Level, convolved: Tensor | None = None) -> Tensor:
        convolved = features if convolved is None else convolved
        position = self.position(convolved, level.neighbours, level.voxel_indices)
        features = features + self.position_out(position)
        attended = self.attention(self.attention_norm(features), level.patches[self.order])
        features = features + self._apply_drop_path(attended)
        return features + self._apply_drop_path(self.feed_forward(features))


class _Stage(nn.Module):
    def __init__(
        self, curve_count: int, width: int, drop_paths: Sequence[float], head_count: int | None
    ) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            _Block(width, head_count, i % curve_count, p) for i, p in enumerate(drop_paths)
        )

    def forward(self, features: Tensor, level: Level, skip: Tensor | None = None) -> Tensor:
        # As published, a decoder stage's first convolution sees the skip branch alone.
        for index, block in enumerate(self.blocks):
            features = block(features, level, None if index else skip)
        return features


class _Pool(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.linear, self.activation = (
            nn.Linear(in_channels, out_channels),
            _build_activation(out_channels),
        )

    def forward(self, features: Tensor, parent_indices: Tensor, parent_count: int) -> Tensor:
        features = self.linear(features).float()
        pooled = features.new_full((parent_count, *features.shape[1:]), -torch.inf)
        index = parent_indices[:, None, None].expand_as(features)
        return self.activation(pooled.scatter_reduce(0, index, features, "amax"))


def _compute_drop_path_rates(depths: Sequence[int], rate: float) -> list[list[float]]:
    return [
        part.tolist()
        for part in torch.linspace(0, rate, sum(depths), device="cpu").split(list(depths))
    ]


class PointTransformerV3(StorableNetwork):
    """Per-point features. The defaults are the published base model.

    Args:
        voxel_size: The finest voxel's side, in the points' units.
        grid_depth: The grid has 2 ** grid_depth voxels a side; points beyond it are clamped.
        head_counts, decoder_head_counts: For each stage; by default one per 16 channels.
        curve_count: With 2, Morton's curve and its transpose; with 4, Hilbert's two as well.
    """

    STORED_SETTINGS: ClassVar = {
        "voxel": "voxel_size",
        "widths": "widths",
        "depths": "depths",
        "decoder_widths": "decoder_widths",
        "decoder_depths": "decoder_depths",
        "patch_size": "patch_size",
        "depth": "grid_depth",
        "drop_path": "drop_path",
        "heads": "head_counts",
        "decoder_heads": "decoder_head_counts",
        "curves": "curve_count",
    }

    def __init__(
        self,
        in_channels: int,
        voxel_size: float,
        widths: Sequence[int] = (32, 64, 128, 256, 512),
        depths: Sequence[int] = (2, 2, 2, 6, 2),
        decoder_widths: Sequence[int] = (64, 64, 128, 256),
        decoder_depths: Sequence[int] = (2, 2, 2, 2),
        patch_size: int = 1024,
        grid_depth: int = 7,
        drop_path: float = 0.0,
        head_counts: Sequence[int] | None = None,
        decoder_head_counts: Sequence[int] | None = None,
        curve_count: int = 4,
    ) -> None:
        super().__init__()
        self.voxel_size, self.grid_depth, self.patch_size = voxel_size, grid_depth, patch_size
        self.out_channels = decoder_widths[0]
        self.stem = SubmanifoldConv(in_channels, widths[0], 5, bias=False)
        self.stem_activation = _build_activation(widths[0])
        stage, rates = partial(_Stage, curve_count), _compute_drop_path_rates(depths, drop_path)
        self.encoder = nn.ModuleList(map(stage, widths, rates, head_counts or repeat(None)))
        self.pools = nn.ModuleList(map(_Pool, widths, widths[1:]))
        rates = [
            stage_rates[::-1] for stage_rates in _compute_drop_path_rates(decoder_depths, drop_path)
        ]
        self.decoder = nn.ModuleList(
            map(stage, decoder_widths, rates, decoder_head_counts or repeat(None))
        )
        self.from_coarse, self.from_skip = (
            nn.ModuleList(
                nn.Sequential(nn.Linear(source, width), _build_activation(width))
                for source, width in zip(sources, decoder_widths, strict=True)
            )
            for sources in ([*decoder_widths[1:], widths[-1]], widths[:-1])
        )

    def build_hierarchy(self, points: Tensor) -> Hierarchy:
        return build_hierarchy(
            points, self.voxel_size, self.grid_depth, len(self.encoder), self.patch_size
        )

    def forward(self, points: Tensor, features: Tensor) -> Tensor:
        """Map (B, N, 3) points with (B, N, C_in) features to (B, N, C_out)."""
        flat = self.transform(self.build_hierarchy(points), features.flatten(0, 1)[:, None])
        return flat.view(*points.shape[:2], -1)

    def transform(self, hierarchy: Hierarchy, features: Tensor) -> Tensor:
        """Map (B * N, S, C_in) to (B * N, S, C_out): S independent signals on each cloud."""
        levels = hierarchy.levels
        features = self.stem(features, hierarchy.stem_neighbours, levels[0].voxel_indices)
        features = self.encoder[0](self.stem_activation(features), levels[0])
        skips = []
        for index, pool in enumerate(self.pools):
            skips.append(features)
            coarse = levels[index + 1]
            features = pool(features, levels[index].parent_indices, len(coarse.neighbours))
            features = self.encoder[index + 1](features, coarse)
        for index in reversed(range(len(self.decoder))):
            skip = self.from_skip[index](skips.pop())
            features = self.from_coarse[index](features).index_select(
                0, levels[index].parent_indices
            )
            features = self.decoder[index](features + skip, levels[index], skip)
        return features
