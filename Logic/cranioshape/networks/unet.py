"""A residual 3D U-Net that computes at half the resolution of its input and output."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional


def _space_to_depth(volumes: Tensor) -> Tensor:
    """Move each 2 x 2 x 2 block into channels, which come last in memory."""
    batch, channels, k, j, i = volumes.shape
    blocks = volumes.reshape(batch, channels, k // 2, 2, j // 2, 2, i // 2, 2)
    return blocks.permute(0, 2, 4, 6, 3, 5, 7, 1).flatten(4).permute(0, 4, 1, 2, 3)


def _depth_to_space(volumes: Tensor) -> Tensor:
    batch, _, k, j, i = volumes.shape
    blocks = volumes.permute(0, 2, 3, 4, 1).reshape(batch, k, j, i, 2, 2, 2, -1)
    return blocks.permute(0, 7, 1, 4, 2, 5, 3, 6).reshape(batch, -1, 2 * k, 2 * j, 2 * i)


def _append_batch_norm(convolution: nn.Module, width: int) -> nn.Sequential:
    return nn.Sequential(convolution, nn.BatchNorm3d(width))


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = _append_batch_norm(nn.Conv3d(width, width, 3, padding=1, bias=False), width)
        self.second = _append_batch_norm(nn.Conv3d(width, width, 3, padding=1, bias=False), width)

    def forward(self, volumes: Tensor) -> Tensor:
        return self.second(functional.relu(self.first(volumes), inplace=True)).add_(volumes)


class UNet(nn.Module):
    """Maps (B, C, K, J, I) volumes whose sides are divisible by 2 ** len(widths)."""

    def __init__(
        self, in_channels: int, out_channels: int, widths: Sequence[int], depths: Sequence[int]
    ) -> None:
        super().__init__()
        stages = list(zip(widths, depths, strict=True))
        self.stem = _append_batch_norm(
            nn.Conv3d(8 * in_channels, widths[0], 3, padding=1, bias=False), widths[0]
        )
        self.encoder, self.decoder = (
            nn.ModuleList(nn.Sequential(*(_Residual(w) for _ in range(d))) for w, d in part)
            for part in (stages, stages[:-1])
        )
        self.down = nn.ModuleList(
            _append_batch_norm(nn.Conv3d(fine, coarse, 2, 2, bias=False), coarse)
            for fine, coarse in pairwise(widths)
        )
        self.up = nn.ModuleList(
            _append_batch_norm(nn.ConvTranspose3d(coarse, fine, 2, 2, bias=False), fine)
            for fine, coarse in pairwise(widths)
        )
        self.head = nn.Conv3d(widths[0], 8 * out_channels, 3, padding=1)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)
        self.to(memory_format=torch.channels_last_3d)

    def get_adam_parameters(self) -> list[nn.Parameter]:
        return list(self.head.parameters())

    def forward(self, volumes: Tensor) -> Tensor:
        features = self.encoder[0](self.stem(_space_to_depth(volumes)).relu_())
        skips = []
        for down, blocks in zip(self.down, list(self.encoder)[1:], strict=True):
            skips.append(features)
            features = blocks(down(features))
        for up, blocks in zip(reversed(self.up), reversed(self.decoder), strict=True):
            features = blocks(up(features).add_(skips.pop()))
        return _depth_to_space(self.head(features))
