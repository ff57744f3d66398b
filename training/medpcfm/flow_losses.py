"""PCFM's training loss."""

import torch
from torch import Tensor

from cranioshape.completion.flow_matching import compute_training_pair
from cranioshape.completion.point_cloud_flow import PointCloudFlow
from cranioshape.networks.precision import use_mixed_precision


def compute_pcfm_losses(
    flow: PointCloudFlow, bone: Tensor, missing: Tensor, contrastive_weight: float = 0.0
) -> dict[str, Tensor]:
    """Return the losses on (B, X, 3) `bone` and (B, Y, 3) `missing`, both in the unit box."""
    times, noise = torch.rand(len(bone), device=bone.device), torch.randn_like(missing)
    if contrastive_weight:  # the negatives are the other examples at the same time
        times = times[:1].expand(len(bone))
    states, target_velocities = compute_training_pair(
        flow.path, noise, missing, times[:, None, None]
    )
    with use_mixed_precision(bone.device):
        velocities = flow.velocity(bone, states, times)
    velocity_loss = (velocities - target_velocities).square().sum(-1).mean()
    contrastive_term = (velocities - velocities.roll(1, 0)).square().sum(-1).mean()
    return {
        "loss": velocity_loss - contrastive_weight * contrastive_term,
        "velocity": velocity_loss,
    }
