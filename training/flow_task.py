"""The flow's training data and losses: the errors of the holdout estimators."""

from dataclasses import astuple, dataclass, replace

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from cranioshape.atlas.anatomy import SPACING_MM
from cranioshape.completion.displacement_basis import (
    COEFFICIENT_COUNT,
    DisplacementBasis,
    select_centres_mm,
)
from cranioshape.completion.displacement_flow import DisplacementFlow
from cranioshape.completion.flow_matching import compute_training_pair
from cranioshape.completion.point_cloud import (
    SURFACE_POINT_COUNT,
    FlowPointCloud,
    build_point_cloud,
)
from cranioshape.completion.unet import CompletionUNet, compute_log_probability
from cranioshape.geometry.torch_volumes import sample_volumes
from cranioshape.learning.random_fields import sample_rotations
from cranioshape.networks.precision import use_mixed_precision
from training.bone_dataset import Batch, BoneDataset

_MAX_OFFSET_MM, _STEP_MM = 4.0, 0.125
_MIN_DEFECT_VOXELS = 150
_STD_BATCH_SIZE = 12
_BAND_PROBABILITY, _BAND_STD = 0.9, 1.645
_MAX_NORMALIZED_OFFSET = 4.0
_OFFSET_WITHOUT_BONE_MM = -1.0


@dataclass(frozen=True)
class SurfaceErrors(FlowPointCloud):
    offsets_mm: Tensor
    """(B, SURFACE_POINT_COUNT): from the estimate's surface to the true one, along the normal."""


@torch.no_grad()
def sample_surface_errors(estimator: CompletionUNet, dataset: BoneDataset) -> list[SurfaceErrors]:
    """Return the errors in each defect of one example."""
    batch = dataset.sample_batch(1)
    occupancy = batch.examples.occupancy
    with use_mixed_precision(occupancy.device):
        logits = estimator.predict_mirror_averaged(
            occupancy, batch.guide, batch.examples.region_mask
        )
    is_missing = (compute_log_probability(logits).exp() > 0.5) & (occupancy[:, 0] < 0.5)
    labels = ndimage.label(is_missing[0].cpu().numpy(), np.ones((3, 3, 3)))[0]
    errors = []
    for label in np.flatnonzero(np.bincount(labels.ravel()) > _MIN_DEFECT_VOXELS)[1:]:
        is_near = torch.from_numpy(labels == label).to(logits.device)
        for axis in 3 * (0, 1, 2):
            is_near = is_near | is_near.roll(1, axis) | is_near.roll(-1, axis)
        component_logits = torch.cat([logits[:, :2], logits[:, 2:].masked_fill(~is_near, -20)], 1)
        errors.append(_measure_errors(build_point_cloud(component_logits, occupancy), batch))
    return errors


def _measure_errors(cloud: FlowPointCloud, batch: Batch) -> SurfaceErrors:
    """Return the offsets of `cloud`; no rows if its defect is imputed or a false positive."""
    examples, device = batch.examples, batch.imputed_mask.device
    steps_mm = torch.arange(-_MAX_OFFSET_MM, _MAX_OFFSET_MM + _STEP_MM, _STEP_MM, device=device)
    surface_mm, normals = (
        tensor[:, :SURFACE_POINT_COUNT, None] for tensor in (cloud.points_mm, cloud.normals)
    )
    probes_mm = surface_mm + normals * steps_mm[:, None]
    missing, _, is_known = batch.sample_ground_truth(
        *(
            sample_volumes(field, SPACING_MM, probes_mm, "border")
            for field in (examples.sources_mm, examples.depths)
        )
    )
    is_exit = missing[..., :-1] & ~missing[..., 1:]
    midpoints_mm = steps_mm[:-1] + _STEP_MM / 2
    offsets_mm = midpoints_mm[torch.where(is_exit, midpoints_mm.abs(), torch.inf).argmin(-1)]
    fallback_mm = torch.where(missing[..., -1], _MAX_OFFSET_MM, _OFFSET_WITHOUT_BONE_MM)
    offsets_mm = torch.where(is_exit.any(-1), offsets_mm, fallback_mm)

    is_usable = (is_known.float().mean((1, 2)) > 0.9) & (missing.any(-1).float().mean(1) > 0.5)
    return SurfaceErrors(*(tensor[is_usable] for tensor in (*astuple(cloud), offsets_mm)))


def concatenate_errors(parts: list[SurfaceErrors]) -> SurfaceErrors:
    return SurfaceErrors(*(torch.cat(arrays) for arrays in zip(*map(astuple, parts), strict=True)))


def merge_errors(held_out: SurfaceErrors, trained: SurfaceErrors) -> SurfaceErrors:
    """Add the errors on the estimator's training bones, scaled up to those on held-out ones.

    The held-out bones alone are so few that the flow would memorise their errors.
    """
    gain = held_out.offsets_mm.abs().mean() / trained.offsets_mm.abs().mean()
    return concatenate_errors(
        [held_out, replace(trained, offsets_mm=gain.clamp(min=1) * trained.offsets_mm)]
    )


@dataclass(frozen=True)
class FlowDataset:
    errors: SurfaceErrors
    centres_mm: Tensor
    """(B, M, 3): those of each cloud's `DisplacementBasis`."""
    smooth_offsets_mm: Tensor
    """(B, SURFACE_POINT_COUNT): the part of the errors that this basis can represent."""

    @classmethod
    def from_errors(cls, errors: SurfaceErrors) -> "FlowDataset":
        centres_mm, smooth_offsets_mm = [], []
        for points_mm, normals, offsets_mm in zip(
            errors.points_mm[:, :SURFACE_POINT_COUNT].split(64),
            errors.normals[:, :SURFACE_POINT_COUNT].split(64),
            errors.offsets_mm.split(64),
            strict=True,
        ):
            centres_mm.append(select_centres_mm(points_mm))
            basis = DisplacementBasis.from_points(centres_mm[-1], points_mm, normals)
            coefficients = basis.compute_projection() @ offsets_mm[..., None]
            smooth_offsets_mm.append(basis.evaluate_fields(coefficients)[..., 0])
        return cls(errors, torch.cat(centres_mm), torch.cat(smooth_offsets_mm))

    def sample_indices(self, count: int) -> Tensor:
        return torch.randint(len(self.centres_mm), (count,), device=self.centres_mm.device)

    def get_errors(self, indices: Tensor) -> SurfaceErrors:
        return SurfaceErrors(**{name: rows[indices] for name, rows in vars(self.errors).items()})


def _compute_spread_loss(network: DisplacementFlow, dataset: FlowDataset) -> Tensor:
    """Return the quantile loss that makes the 90% band hold 90% of the errors."""
    errors = dataset.get_errors(dataset.sample_indices(_STD_BATCH_SIZE))
    # Without noise, the many context features would identify each bone.
    context_features = errors.context_features + 0.15 * torch.randn_like(errors.context_features)
    stds_mm = network.predict_std_mm(replace(errors, context_features=context_features))
    sizes_mm = errors.offsets_mm.abs() + _STEP_MM * (torch.rand_like(stds_mm) - 0.5)
    excess = (sizes_mm.clamp(min=0.01) / (_BAND_STD * stds_mm)).log()
    return (excess * _BAND_PROBABILITY).maximum(excess * (_BAND_PROBABILITY - 1)).mean()


def compute_flow_losses(
    network: DisplacementFlow, dataset: FlowDataset, batch_size: int
) -> dict[str, Tensor]:
    indices = dataset.sample_indices(batch_size)
    errors, device = dataset.get_errors(indices), indices.device
    basis = DisplacementBasis.from_points(
        dataset.centres_mm[indices],
        errors.points_mm[:, :SURFACE_POINT_COUNT],
        errors.normals[:, :SURFACE_POINT_COUNT],
    )
    coefficients = torch.randn(batch_size, COEFFICIENT_COUNT, 2, device=device)
    noise, substitute = basis.evaluate_fields(coefficients).unbind(-1)
    stds_mm, smooth_mm = network.predict_std_mm(errors).detach(), dataset.smooth_offsets_mm[indices]
    # Samples must be smooth but as wide as the errors, so smooth noise replaces the fine detail.
    detail_std = ((errors.offsets_mm - smooth_mm) / stds_mm).square().mean(1, True).sqrt()
    targets = (smooth_mm / stds_mm + detail_std * substitute).clamp(
        -_MAX_NORMALIZED_OFFSET, _MAX_NORMALIZED_OFFSET
    )
    times = torch.rand(batch_size, device=device)
    states, target_velocities = compute_training_pair(network.path, noise, targets, times[:, None])

    # Random rotations keep the flow from memorising the bones.
    rotations = sample_rotations(batch_size, device=device)
    prepared = network.prepare_inputs(
        replace(errors, points_mm=errors.points_mm @ rotations, normals=errors.normals @ rotations)
    )
    with use_mixed_precision(device):
        velocities = network(prepared, states[..., None], times)[..., 0]
    velocity_loss = (velocities - target_velocities).square().mean()
    spread_loss = _compute_spread_loss(network, dataset)
    return {
        "loss": velocity_loss + 5 * spread_loss,
        "spread": spread_loss,
        "velocity": velocity_loss / target_velocities.square().mean(),
    }
