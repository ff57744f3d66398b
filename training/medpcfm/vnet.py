"""V-Net (Milletari et al., 2016)."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from training.medpcfm.budgets import Budget
from training.medpcfm.volumetric import VoxelMethod, compute_dice_loss

_DEPTHS = (1, 2, 3, 3, 3)


def _add_norm_and_activation(convolution: nn.Conv3d | nn.ConvTranspose3d) -> nn.Sequential:
    width = convolution.out_channels
    return nn.Sequential(convolution, nn.BatchNorm3d(width), nn.PReLU(width))


def _build_stage(in_channels: int, width: int, depth: int) -> nn.Sequential:
    widths = [in_channels] + [width] * depth
    return nn.Sequential(
        *(_add_norm_and_activation(nn.Conv3d(*pair, 5, padding=2)) for pair in pairwise(widths))
    )


class VNet(VoxelMethod):
    def __init__(self, budget: Budget, anatomy: str) -> None:
        super().__init__(16, budget, anatomy)
        widths, width_pairs = self.widths, list(pairwise(self.widths))
        self.encoder = nn.ModuleList(map(_build_stage, [1, *widths[1:]], widths, _DEPTHS))
        self.down = nn.ModuleList(
            _add_norm_and_activation(nn.Conv3d(lower_width, upper_width, 2, 2))
            for lower_width, upper_width in width_pairs
        )
        self.up = nn.ModuleList(
            _add_norm_and_activation(nn.ConvTranspose3d(upper_width, lower_width, 2, 2))
            for lower_width, upper_width in width_pairs
        )
        self.decoder = nn.ModuleList(map(_build_stage, widths[1:], widths, _DEPTHS))
        self.head = nn.Conv3d(widths[0], 1, 1)
        nn.init.constant_(self.head.bias, -4)  # type: ignore[arg-type]
        self.to(memory_format=torch.channels_last_3d)

    def forward(self, bone: Tensor) -> Tensor:
        features, skips = bone + self.encoder[0](bone), []
        for down, stage in zip(self.down, list(self.encoder)[1:], strict=True):
            skips.append(features)
            features = down(features)
            features = features + stage(features)
        for up, stage in zip(reversed(self.up), reversed(self.decoder), strict=True):
            features = up(features)
            features = features + stage(torch.cat([features, skips.pop()], 1))
        return self.head(features)

    def compute_segmentation_loss(self, logits: Tensor, missing: Tensor) -> Tensor:
        return compute_dice_loss(logits, missing)
