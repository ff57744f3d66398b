"""Train PCFM from noise on skulls, at the paper's size "Small" with 1,844 + 204 points."""

import argparse
import logging
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cranioshape.completion.point_cloud_flow import PointCloudFlow
from cranioshape.learning.loop import Schedule
from cranioshape.learning.random_fields import sample_bernoulli
from cranioshape.networks.weights import save_network
from cranioshape.runtime.device import select_device
from cranioshape.runtime.distributed import SINGLE_PROCESS
from training.experiment import train_in_directory
from training.medpcfm.augmentation import sample_rotations
from training.medpcfm.flow_losses import compute_pcfm_losses
from training.medpcfm.point_defects import load_occupancies, simulate_point_defects
from training.ptv3_sizes import build_ptv3_settings

SETTINGS: dict[str, Any] = {
    "anatomy": "skull",
    "path": "linear",
    "points": (1844, 204),
    "time_points": 40,
    "denoiser": {"backbone": "ptv3", "time_width": 8, "head_width": 384}
    | build_ptv3_settings("small", 10 / 2048**0.5),
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prepared", type=Path, default=Path(".prepared"), help="prepared bones")
    parser.add_argument("--out", type=Path, default=Path(".runs"), help="checkpoint and weights")
    parser.add_argument("--seconds", type=float, default=360)
    parser.add_argument("--steps", type=int, default=math.inf)
    parser.add_argument("--batch", type=int, default=64, help="examples a step")
    parser.add_argument("--examples", type=int, default=3000, help="defects to simulate")
    parser.add_argument("--skulls", type=int, help="default: all")
    options, device = parser.parse_args(arguments), select_device()
    logging.basicConfig(format="%(message)s", level=logging.INFO)
    torch.manual_seed(0)
    bone, missing = simulate_point_defects(
        load_occupancies(options.prepared, device, options.skulls),
        options.examples,
        SETTINGS["points"],
    )
    flow = PointCloudFlow.from_settings(SETTINGS).to(device)

    def score_next_batch(progress: float) -> dict[str, Tensor]:
        indices = torch.randint(len(bone), (options.batch,), device=device)
        matrices = sample_rotations(options.batch, device)
        is_mirrored = sample_bernoulli(0.5, options.batch, device=device)
        matrices[:, 0] *= torch.where(is_mirrored, -1.0, 1.0)[:, None]
        return compute_pcfm_losses(flow, bone[indices] @ matrices, missing[indices] @ matrices)

    schedule = Schedule(options.steps, options.seconds, learning_rate=2e-3)
    train_in_directory(options.out, "pcfm", flow, score_next_batch, schedule, SINGLE_PROCESS)
    save_network(options.out / "pcfm.safetensors", flow, SETTINGS)


if __name__ == "__main__":
    main()
