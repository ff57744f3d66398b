"""The paper's unsupervised training, on a user's own scans."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.neighbours import gather_rows
from cranioshape.geometry.torch_volumes import build_rotation_matrices
from cranioshape.learning.loop import Schedule, train_network
from cranioshape.learning.random_fields import sample_normal
from cranioshape.networks.precision import use_mixed_precision
from cranioshape.trace.fit import Fitter
from cranioshape.trace.losses import LOSS_SCALE, TraceLoss
from cranioshape.trace.network import POINT_COUNT, Trace
from cranioshape.trace.point_pool import PointPool
from cranioshape.trace.template import COARSE_CONTROL_COUNT, Template

_VIEW_POINT_COUNT = 8 * POINT_COUNT
_BATCH_SIZE = 2
# For a network that was pretrained on this anatomy, and for a randomly initialized one.
_FINE_TUNING_LEARNING_RATE, _INITIAL_LEARNING_RATE = 1e-4, 3e-3


def sample_training_view(fitter: Fitter, scan: Mesh) -> np.ndarray | None:
    """Return (N, 6) points and normals in the fitting frame, or None if the pose is flagged."""
    scan = fitter.preprocess_scan(scan)
    pool = PointPool(scan)
    to_frame, flag = fitter.estimate_pose(scan, pool)
    if flag:
        return None
    cloud_mm = fitter.sample_surface(pool, to_frame).cloud_mm
    return np.hstack(cloud_mm.sample_view(np.eye(4), _VIEW_POINT_COUNT, fitter.crop_radius_mm))


def adapt_network(
    network: Trace,
    template: Template,
    views: Sequence[np.ndarray],
    step_count: int,
    is_pretrained: bool,
    checkpoint_path: Path,
    device: torch.device,
) -> None:
    """Train `network`, which must be on `device`, with the five unsupervised losses."""
    controls_mm = template.controls_mm[:COARSE_CONTROL_COUNT]
    clouds, template_mm, warp = (
        torch.tensor(np.array(array), dtype=torch.float32, device=device)
        for array in (views, controls_mm, template.coarse_spline.to_matrix())
    )
    loss = TraceLoss(template_mm, warp)

    def compute_losses(_: float) -> dict[str, Tensor]:
        scans = clouds[torch.randint(len(clouds), (_BATCH_SIZE,))]
        rotations = build_rotation_matrices(sample_normal((0.04,) * 3, _BATCH_SIZE, device=device))
        scans = (scans.unflatten(2, (2, 3)) @ rotations[:, None]).flatten(2)
        # Each scan is sampled twice, for the sampling consistency loss.
        indices = torch.rand(scans.shape[:2], device=device).argsort()[:, : 2 * POINT_COUNT]
        points_mm, normals = torch.cat(gather_rows(scans, indices).chunk(2, 1)).split(3, -1)
        with use_mixed_precision(device):
            stages_mm = network(points_mm, normals, template_mm).stages_mm
        return {"loss": LOSS_SCALE * loss(stages_mm, scans[..., :3])}

    learning_rate = _FINE_TUNING_LEARNING_RATE if is_pretrained else _INITIAL_LEARNING_RATE
    train_network(
        network,
        compute_losses,
        Schedule(step_count, learning_rate=learning_rate, weight_decay=0),
        checkpoint_path,
    )
