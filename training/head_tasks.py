"""The losses of the head locator and of TRACE, on simulated scans with ground truth."""

import torch
from torch import Tensor
from torch.nn import functional

from cranioshape.geometry.torch_volumes import build_rotation_matrices, get_constant
from cranioshape.learning.random_fields import (
    sample_bernoulli,
    sample_normal,
    sample_rotations,
    sample_uniform,
)
from cranioshape.networks.precision import use_mixed_precision
from cranioshape.trace import locator, network
from cranioshape.trace.losses import ALIGNMENT_WEIGHT, TraceLoss
from cranioshape.trace.scan_simulator import ScanSimulator

# Brings the paper's losses, which are squares in head diagonals, to the scale of millimetres.
_PAPER_LOSS_WEIGHT_MM = 1500.0
# The locator fails on hair, masks and clutter, so they are oversampled.
_LOCATOR_AUGMENTATION_STRENGTH = 2.0


def compute_locator_losses(
    model: locator.Locator, simulator: ScanSimulator, batch_size: int
) -> dict[str, Tensor]:
    """Return the losses on whole scenes and crops; most are nearly upright, as in later passes."""
    device = simulator.device
    is_whole_scene = sample_bernoulli(0.3, batch_size, 1, device=device)
    radius_mm = torch.where(
        is_whole_scene, 1e4, sample_uniform(115, 230, batch_size, 1, device=device)
    )
    centre_mm = sample_normal((15.0,) * 3, batch_size, 1, device=device)
    # Some crops contain no head, as negative examples.
    is_negative_crop = sample_bernoulli(0.05, batch_size, 1, 1, device=device)
    centre_mm += is_negative_crop * get_constant((0.0, 0.0, -230.0), device)
    clouds = simulator.sample_clouds(
        simulator.sample_scenes(batch_size, _LOCATOR_AUGMENTATION_STRENGTH),
        locator.POINT_COUNT,
        centre_mm,
        radius_mm,
    )
    is_upright = sample_bernoulli(0.7, batch_size, 1, 1, device=device)
    upright_rotations = build_rotation_matrices(
        sample_normal((1.0,) * 3, batch_size, device=device)
        * sample_uniform(0.1, 0.7, batch_size, 1, device=device)
    )
    rotations = torch.where(
        is_upright, upright_rotations, sample_rotations(batch_size, device=device)
    )
    points_mm, normals = clouds.points_mm @ rotations, clouds.normals @ rotations
    with use_mixed_precision(device):
        prediction = model(points_mm, normals)

    # Hair counts as head here, or a face under a full head of it would be taken for the whole head.
    is_on_head = clouds.is_on_head | clouds.is_on_hair
    point_weights = is_on_head / is_on_head.sum(1, keepdim=True).clamp(min=20) / batch_size
    errors_mm = (prediction.template_coordinates_mm - clouds.template_coordinates_mm).norm(dim=-1)
    error_mm = (point_weights * errors_mm).sum()
    error_nll = errors_mm.detach() * (-prediction.log_errors_mm).exp() + prediction.log_errors_mm
    segmentation_loss = functional.binary_cross_entropy_with_logits(
        prediction.head_logits, is_on_head.float()
    )
    # The logarithm keeps the large errors of hard scenes from dominating the gradient.
    coordinate_loss = (point_weights * (errors_mm + 8).log()).sum()
    loss = coordinate_loss + segmentation_loss + 0.2 * (point_weights * error_nll).sum()
    return {"loss": loss, "error_mm": error_mm, "labelling": segmentation_loss}


def compute_trace_losses(
    model: network.Trace,
    simulator: ScanSimulator,
    paper_loss: TraceLoss,
    template_mm: Tensor,
    scan_count: int,
) -> dict[str, Tensor]:
    """Return the supervised and the paper's losses, on two point samples of each scan."""
    device = simulator.device
    scenes = simulator.sample_scenes(scan_count)
    # The pose noise exceeds the locator's error.
    pose = build_rotation_matrices(sample_normal((0.06,) * 3, scan_count, device=device))
    pose = pose * (1 + sample_normal((0.035,), scan_count, 1, device=device))
    shift_mm = sample_normal((3.0,) * 3, scan_count, 1, device=device)
    radius_mm = network.CROP_RADIUS_MM * sample_uniform(0.95, 1.05, scan_count, 1, device=device)
    clouds = simulator.sample_clouds(scenes, 2 * network.POINT_COUNT, -shift_mm, radius_mm)
    targets_mm = clouds.points_mm @ pose + shift_mm
    points_mm, normals = (
        torch.cat(tensor.chunk(2, 1))
        for tensor in (targets_mm, functional.normalize(clouds.normals @ pose, dim=-1))
    )
    with use_mixed_precision(device):
        prediction = model(points_mm, normals, template_mm)
    stages_mm = prediction.stages_mm

    truth_mm = (scenes.controls_mm[:, : len(template_mm)] @ pose + shift_mm).repeat(2, 1, 1)
    aligned_mm, *deformed_mm = ((stage - truth_mm).norm(dim=-1).mean() for stage in stages_mm)
    # Its targets lie on the clean head; the scan's would attract control points to hair and rims.
    vertex_indices = torch.randint(scenes.heads_mm.shape[1], (network.POINT_COUNT,), device=device)
    surface_loss = paper_loss(stages_mm, scenes.heads_mm[:, vertex_indices] @ pose + shift_mm)
    is_on_head, is_on_skin, template_coordinates_mm = (
        torch.cat(tensor.chunk(2, 1)).float()
        for tensor in (clouds.is_on_head, clouds.is_on_skin, clouds.template_coordinates_mm)
    )
    coordinate_error_mm = (
        (prediction.template_coordinates_mm - template_coordinates_mm).norm(dim=-1) * is_on_head
    ).sum() / is_on_head.sum().clamp(min=1)
    segmentation_loss = functional.binary_cross_entropy_with_logits(
        prediction.head_logits, is_on_skin
    )
    loss = (
        ALIGNMENT_WEIGHT * aligned_mm
        + torch.stack(deformed_mm).sum()
        + _PAPER_LOSS_WEIGHT_MM * surface_loss
    )
    loss = loss + 0.5 * coordinate_error_mm + 5 * segmentation_loss
    return {
        "loss": loss,
        "aligned_mm": aligned_mm,
        "error_mm": deformed_mm[-1],
        "placing_mm": coordinate_error_mm,
        "labelling": segmentation_loss,
    }
