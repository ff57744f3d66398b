"""TRACE's network (arXiv:2608.22131): global alignment, then surface-aware deformation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from cranioshape.geometry.neighbours import find_nearest_neighbours, gather_rows
from cranioshape.networks.dgcnn import DGCNN
from cranioshape.networks.layers import (
    SURFACE_FEATURE_COUNT,
    build_mlp,
    compute_surface_features,
    encode_sinusoids,
)
from cranioshape.networks.pointnet import PointNet
from cranioshape.networks.ptv3 import PointTransformerV3
from cranioshape.networks.storable import StorableNetwork

POINT_COUNT = 2048
CROP_RADIUS_MM = 135.0
"""The network reads the scan within this distance of the template's origin."""
DEFAULT_STAGES = ((64, 0.36), (16, 0.09))

_BACKBONES: dict[str, type[DGCNN | PointTransformerV3 | PointNet]] = {
    "dgcnn": DGCNN,
    "ptv3": PointTransformerV3,
    "pointnet": PointNet,
}
_MM_PER_UNIT = 60.0
_OCTAVE_COUNT = 5
_HEAD_COUNT = 4


@dataclass(frozen=True)
class TraceOutput:
    stages_mm: list[Tensor]
    """(B, K, 3) control points, after global alignment and after each deformation stage."""
    template_coordinates_mm: Tensor
    """(B, N, 3): the position on the template of each scan point."""
    head_logits: Tensor
    """(B, N)."""


class _DeformationStage(nn.Module):
    """One surface-aware deformation stage."""

    def __init__(
        self, feature_count: int, width: int, neighbour_count: int, radius_fraction: float
    ) -> None:
        super().__init__()
        self.neighbour_count, self.radius_fraction = neighbour_count, radius_fraction
        local_width = width // 2  # tensors over all neighbours of all controls dominate the cost
        self.of_feature, self.of_offset = (
            nn.Linear(feature_count, local_width),
            nn.Linear(3, local_width, bias=False),
        )
        self.cross_query = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, _HEAD_COUNT * local_width)
        )
        self.cross_out = nn.Linear(_HEAD_COUNT * local_width, width)
        self.logit_query = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, local_width))
        self.logit_head = nn.Linear(local_width, 1, bias=False)
        # Random logits would slide all controls one way, which no unsupervised loss undoes.
        nn.init.zeros_(self.logit_head.weight)
        self.of_move = nn.Linear(6, width)
        self.self_qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.self_out = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(nn.LayerNorm(width), build_mlp(width, 2 * width, width))
        self.head = nn.Sequential(nn.LayerNorm(width), build_mlp(width, width, 3, zero_init=True))

    def get_adam_parameters(self) -> list[nn.Parameter]:
        return list(self.head.parameters())

    def forward(
        self, references: Tensor, queries: Tensor, points: Tensor, features: Tensor
    ) -> tuple[Tensor, Tensor]:
        references = references.detach()  # each stage has its own loss
        diagonal = (references.amax(1) - references.amin(1)).norm(dim=-1)
        radius = self.radius_fraction * diagonal[:, None, None]
        neighbours = find_nearest_neighbours(references, points, self.neighbour_count)
        offsets = (gather_rows(points, neighbours) - references[:, :, None]) / radius[..., None]
        is_in_radius = offsets.norm(dim=-1) <= 1
        # Over a hole the radius is empty, and the control point stays where it is.
        has_neighbours = is_in_radius.any(-1, keepdim=True)
        penalty = -1e4 * (has_neighbours & ~is_in_radius)
        descriptors = gather_rows(self.of_feature(features), neighbours) + self.of_offset(
            10 * offsets
        )

        # The heads' key and value maps are linear, so they fold into the query and output maps.
        activated = functional.gelu(descriptors)
        heads = self.cross_query(queries).unflatten(-1, (_HEAD_COUNT, -1))
        attention = (heads @ activated.mT / heads.shape[-1] ** 0.5 + penalty[:, :, None]).softmax(
            -1
        )
        queries = queries + has_neighbours * self.cross_out((attention @ activated).flatten(2))

        logits = self.logit_head(
            functional.gelu(descriptors + self.logit_query(queries)[:, :, None])
        )
        weights = (4 * logits.float() + penalty[..., None]).softmax(2)
        displacements = has_neighbours * radius * (weights * offsets).sum(2)

        queries = queries + self.of_move(
            torch.cat([10 * displacements, references + displacements], -1)
        )
        qkv = self.self_qkv(queries).unflatten(-1, (3, _HEAD_COUNT, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2])
        queries = queries + self.self_out(mixed.transpose(1, 2).flatten(2))
        queries = queries + self.feed_forward(queries)
        return references + displacements + 0.1 * self.head(queries).float(), queries


class Trace(StorableNetwork):
    """Predicts where a template's control points lie on a roughly aligned scan.

    Args:
        stages: For each deformation stage, its number of neighbours and its search radius as a
            fraction of the head's diagonal. The defaults are the paper's.
        as_published: Read positions alone, and omit the head that predicts template coordinates.
    """

    STORED_SETTINGS: ClassVar = {
        "backbone": "backbone",
        "backbone_settings": "backbone_settings",
        "controls": "control_count",
        "width": "width",
        "stages": "stages",
        "as_published": "as_published",
    }

    def __init__(
        self,
        backbone: str,
        backbone_settings: Mapping[str, Any],
        control_count: int = 2048,
        width: int = 96,
        stages: Sequence[tuple[int, float]] = DEFAULT_STAGES,
        as_published: bool = False,
    ) -> None:
        super().__init__()
        in_channels = 3 if as_published else SURFACE_FEATURE_COUNT
        self.backbone = _BACKBONES[backbone].from_settings(backbone_settings, in_channels)
        # Not in the paper: where the truth is known, supervising each point's template
        # coordinates gives the backbone a far more direct signal.
        self.point_head = (
            None if as_published else build_mlp(self.backbone.out_channels, 2 * width, 4)
        )
        feature_count = self.backbone.out_channels + (0 if as_published else 4)
        self.position = build_mlp(6 * _OCTAVE_COUNT, width, width)
        self.index_embedding = nn.Parameter(0.02 * torch.randn(control_count, width))
        self.alignment = build_mlp(feature_count + width, 2 * width, 2 * width, 3, zero_init=True)
        self.stages = nn.ModuleList(
            _DeformationStage(feature_count, width, *stage) for stage in stages
        )

    def get_adam_parameters(self) -> list[nn.Parameter]:
        return [self.index_embedding, *(self.point_head.parameters() if self.point_head else ())]

    def forward(self, points_mm: Tensor, normals: Tensor, template_mm: Tensor) -> TraceOutput:
        """Predict from one sampling of each scan.

        Args:
            points_mm: (B, N, 3), in the template's frame.
            template_mm: (K, 3) control points: all of them, or the first K.
        """
        points, template = points_mm / _MM_PER_UNIT, template_mm / _MM_PER_UNIT
        if self.point_head is None:
            features, point_outputs = (
                self.backbone(points, points),
                points.new_zeros(*points.shape[:2], 4),
            )
        else:
            features = self.backbone(points, compute_surface_features(points, normals))
            point_outputs = self.point_head(features).float()
            features = torch.cat(
                [features, 4 * point_outputs[..., :3], 2 * point_outputs[..., 3:].sigmoid()], -1
            )
        encoded = self.position(encode_sinusoids(template, _OCTAVE_COUNT)).expand(
            len(points), -1, -1
        )
        global_features = features.mean(1, keepdim=True).expand(-1, len(template), -1)
        outputs = [
            template + 0.3 * self.alignment(torch.cat([4 * global_features, encoded], -1)).float()
        ]
        queries = encoded + self.index_embedding[: len(template)]
        for stage in self.stages:
            references, queries = stage(outputs[-1], queries, points, features)
            outputs.append(references)
        stages_mm = [_MM_PER_UNIT * output for output in outputs]
        return TraceOutput(
            stages_mm, points_mm + 20 * point_outputs[..., :3], point_outputs[..., 3]
        )
