"""3D U-Net (Çiçek et al., 2016)."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from training.medpcfm.budgets import Budget
from training.medpcfm.volumetric import VoxelMethod, compute_dice_loss


def _build_stage(*widths: int) -> nn.Sequential:
    stage = nn.Sequential()
    for in_channels, out_channels in pairwise(widths):
        convolution = nn.Conv3d(in_channels, out_channels, 3, padding=1, bias=False)
        stage.extend([convolution, nn.BatchNorm3d(out_channels), nn.ReLU()])
    return stage


class UNet3D(VoxelMethod):
    def __init__(self, budget: Budget, anatomy: str) -> None:
        super().__init__(64, budget, anatomy)
        widths = self.widths[:4]
        # Channels double before each pooling, not after it.
        self.encoder = nn.ModuleList(
            _build_stage(lower_width, upper_width // 2, upper_width)
            for lower_width, upper_width in pairwise([1, *widths])
        )
        self.up = nn.ModuleList(nn.ConvTranspose3d(width, width, 2, 2) for width in widths[1:])
        self.decoder = nn.ModuleList(
            _build_stage(lower_width + upper_width, lower_width, lower_width)
            for lower_width, upper_width in pairwise(widths)
        )
        self.head = nn.Conv3d(widths[0], 1, 1)
        nn.init.constant_(self.head.bias, -4)  # type: ignore[arg-type]
        self.to(memory_format=torch.channels_last_3d)

    def forward(self, bone: Tensor) -> Tensor:
        features, skips = self.encoder[0](bone), []
        for stage in list(self.encoder)[1:]:
            skips.append(features)
            features = stage(functional.max_pool3d(features, 2))
        for up, stage in zip(reversed(self.up), reversed(self.decoder), strict=True):
            features = stage(torch.cat([up(features), skips.pop()], 1))
        return self.head(features)

    def compute_segmentation_loss(self, logits: Tensor, missing: Tensor) -> Tensor:
        # Dice replaces the published weight map, which is particular to microscopy.
        return functional.binary_cross_entropy_with_logits(logits, missing) + compute_dice_loss(
            logits, missing
        )
