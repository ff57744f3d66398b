"""One sample by our sampler, and by MedPCFM's configuration, on the same cores."""

from pathlib import Path

import numpy as np
import torch

from benchmarks.command import measure_median_seconds
from cranioshape.completion.model import CompletionModel
from cranioshape.completion.point_cloud_flow import compute_unit_box_transform
from cranioshape.completion.reconstruction import reconstruct_bone
from cranioshape.geometry.transforms import transform_points
from cranioshape.jobs.bone_inputs import read_bone
from cranioshape.schema.implant_settings import SamplingSettings
from training.medpcfm.budgets import BUDGETS, NetworkSpec
from training.medpcfm.pcfm import PCFM

_HEUN_STEP_COUNT = 39


def time_samplers(skull_path: Path, device: torch.device) -> tuple[float, float]:
    """Return our time, to a surface, and the paper's, to points that are not yet meshed."""
    result = reconstruct_bone(read_bone(skull_path), CompletionModel(device))
    sampler = result.sampler
    samples = sampler.draw_samples(SamplingSettings())
    ours_s = measure_median_seconds(
        lambda index: samples.displace_surface(
            sampler.sample_offsets_mm(range(index, index + 1), 0)[0]
        ),
        9,
    )

    # The time depends on neither the weights nor the step, so one untrained step is timed.
    published_method = (
        PCFM(NetworkSpec("ptv3", "base", 16_384), BUDGETS["paper"], "skull").eval().to(device)
    )
    bone_point_count, rng = published_method.point_counts[0], np.random.default_rng(0)
    points_mm = result.bone_surface.sample_surface(bone_point_count, rng)[0]
    bone = (
        torch.tensor(transform_points(compute_unit_box_transform(points_mm), points_mm))[None]
        .float()
        .to(device)
    )
    step_s = measure_median_seconds(
        lambda _: published_method.generate(2, bone, torch.Generator()).cpu(), 3
    )
    return ours_s, _HEUN_STEP_COUNT * step_s
