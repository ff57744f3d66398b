"""TRACE's five unsupervised losses, each in units of the head's bounding-box diagonal."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from cranioshape.geometry.neighbours import (
    compute_nearest_squared_distances,
    compute_squared_distances,
    find_nearest_neighbours,
    gather_rows,
)

TERM_WEIGHTS = {"surface": 0.5, "warp": 0.1, "topology": 0.25, "repulsion": 0.1, "sampling": 0.05}
ALIGNMENT_WEIGHT = 0.1
LOSS_SCALE = 1e3
"""Without it, the gradients of these small squares would be lost in an optimiser's epsilon."""
_NEIGHBOUR_COUNT = 8
# The paper gives no value. This is about half the spacing of 2,048 points on a head.
_REPULSION_SIGMA = 0.01


class TopologyLoss:
    """Penalizes changes in the distances between (K, 3) control points and their neighbours."""

    def __init__(self, template: Tensor) -> None:
        squared_distances = compute_squared_distances(template[None], template[None])[
            0
        ].fill_diagonal_(torch.inf)
        self._neighbours = squared_distances.topk(_NEIGHBOUR_COUNT, largest=False).indices

    def _compute_edge_lengths(self, controls: Tensor) -> Tensor:
        ends = gather_rows(controls, self._neighbours.expand(len(controls), -1, -1))
        return (ends - controls[:, :, None]).norm(dim=-1)

    def __call__(self, predicted: Tensor, template: Tensor) -> Tensor:
        return functional.smooth_l1_loss(
            self._compute_edge_lengths(predicted), self._compute_edge_lengths(template)
        )


class TraceLoss:
    def __init__(
        self, template: Tensor, warp: Tensor, weights: Mapping[str, float] = TERM_WEIGHTS
    ) -> None:
        """Take (K, 3) control points and the (V, K) spline from them to template vertices."""
        self._template, self._warp, self._weights = template, warp, weights
        self._topology = TopologyLoss(template)

    def compute_terms(
        self, predicted: Tensor, second_view: Tensor, targets: Tensor
    ) -> dict[str, Tensor]:
        """Score (B, K, 3) points, and those from another sampling, on (B, T, 3) scan points."""
        template = self._template.expand_as(predicted)
        projected = gather_rows(targets, find_nearest_neighbours(template, targets, 1)[..., 0])
        centre = projected.mean(1, keepdim=True)
        diagonal = (projected.amax(1) - projected.amin(1)).norm(dim=-1)[:, None, None]
        predicted, second_view, targets, template = (
            (points - centre) / diagonal for points in (predicted, second_view, targets, template)
        )
        count = predicted.shape[1]
        similarities = (
            compute_squared_distances(predicted, predicted) / (-2 * _REPULSION_SIGMA**2)
        ).exp()
        return {
            "surface": compute_nearest_squared_distances(predicted, targets).mean(),
            "warp": compute_nearest_squared_distances(
                torch.einsum("vk,bkd->bvd", self._warp, predicted), targets
            ).mean(),
            "topology": self._topology(predicted, template),
            "repulsion": (similarities.sum((1, 2)).mean() - count) / (count * (count - 1)),
            "sampling": (predicted - second_view).square().sum(-1).mean(),
        }

    def __call__(self, stages: list[Tensor], targets: Tensor) -> Tensor:
        """Sum the weighted terms over (2B, K, 3) stages: B scans, then another sampling of each."""
        terms = (
            self.compute_terms(first_view, second_view, targets)
            for first_view, second_view in (s.chunk(2) for s in stages)
        )
        totals = [
            torch.stack([self._weights[n] * t for n, t in stage_terms.items()]).sum()
            for stage_terms in terms
        ]
        return ALIGNMENT_WEIGHT * totals[0] + sum(totals[1:])
