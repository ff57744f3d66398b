"""The network that segments the head, and predicts each point's coordinates on the template."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from cranioshape.networks.layers import SURFACE_FEATURE_COUNT, build_mlp, compute_surface_features
from cranioshape.networks.ptv3 import PointTransformerV3
from cranioshape.networks.storable import StorableNetwork

POINT_COUNT = 2048


@dataclass(frozen=True)
class LocatorOutput:
    head_logits: Tensor
    """(B, N)."""
    template_coordinates_mm: Tensor
    """(B, N, 3), in the template's frame."""
    log_errors_mm: Tensor
    """(B, N): the logarithm of the predicted error of `template_coordinates_mm`."""


class Locator(StorableNetwork):
    STORED_SETTINGS: ClassVar = PointTransformerV3.STORED_SETTINGS

    def __init__(self, **backbone: Any) -> None:
        super().__init__()
        self.backbone = PointTransformerV3(SURFACE_FEATURE_COUNT, **backbone)
        width = self.backbone.out_channels
        self.head = nn.Sequential(nn.LayerNorm(width), build_mlp(width, 2 * width, 5))

    def get_adam_parameters(self) -> list[nn.Parameter]:
        return list(self.head.parameters())

    def forward(self, points: Tensor, normals: Tensor) -> LocatorOutput:
        """`points` and `normals` are (B, N, 3), in any unit and pose."""
        # Order statistics, which are robust to a distant fragment.
        points = points - points.sort(1).values[:, points.shape[1] // 2, None]
        radii = points.norm(dim=-1).sort(1).values
        points = (points / radii[:, int(0.85 * points.shape[1]), None, None]).clamp(-3, 3)
        outputs = self.head(
            self.backbone(points, compute_surface_features(points, normals))
        ).float()
        return LocatorOutput(outputs[..., 0], 60 * outputs[..., 1:4], outputs[..., 4] + 3)
