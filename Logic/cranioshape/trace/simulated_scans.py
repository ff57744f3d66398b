"""Simulated raw scans as meshes, for the demo, the tests and the benchmarks."""

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.transforms import build_affine
from cranioshape.trace.head_template import load_head_template
from cranioshape.trace.scan_simulator import ScanSimulator


def simulate_scan(seed: int, augmentation_strength: float = 0.0) -> tuple[Mesh, Mesh]:
    """Return a raw scan in a random pose and size, and its clean head, both in mm."""
    template, rng = load_head_template(), np.random.default_rng(seed)
    with torch.random.fork_rng([]):
        # Far from the seeds of training, which count up from zero.
        torch.manual_seed(2**31 + seed)
        scenes = ScanSimulator(template.warp_matrix, torch.device("cpu")).sample_scenes(
            1, augmentation_strength
        )
    pose = build_affine(
        Rotation.random(None, rng).as_matrix() * rng.uniform(0.8, 1.1), rng.normal(0, 200, 3)
    )
    scan = scenes.to_mesh_mm(0)
    scan = scan.with_vertices(scan.vertices + rng.normal(0, 0.08, scan.vertices.shape))
    head = template.mesh_mm.with_vertices(scenes.heads_mm[0].numpy())
    return scan.apply_transform(pose), head.apply_transform(pose)
