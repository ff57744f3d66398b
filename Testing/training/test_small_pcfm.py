"""PCFM at the paper's small size, and the defects that are simulated for it."""

import numpy as np
import torch
from scipy.spatial import KDTree

from cranioshape.atlas.anatomy import SKULL, SPACING_MM
from cranioshape.geometry.torch_volumes import get_grid_points_mm
from training.medpcfm.budgets import NetworkSpec
from training.medpcfm.point_defects import sample_isosurface_points_mm, simulate_point_defects
from training.medpcfm.score_small_pcfm import BUDGET
from training.medpcfm.train_small_pcfm import SETTINGS


def compute_radii_mm(shape_kji, half_axes=(1, 1, 1)):
    points_mm = get_grid_points_mm(shape_kji, SPACING_MM, torch.device("cpu"))
    return (points_mm / torch.tensor(half_axes)).norm(dim=-1)


def test_trained_network_is_the_one_that_is_scored():
    spec = NetworkSpec("ptv3", "small", BUDGET.point_count)
    assert SETTINGS["denoiser"] == BUDGET.build_denoiser_settings(spec)
    assert (sum(SETTINGS["points"]), SETTINGS["time_points"]) == (2048, BUDGET.time_points[-1])


def test_isosurface_points_lie_on_a_sphere_even_if_it_has_too_few_crossings():
    radii_mm = compute_radii_mm((20, 24, 28))
    balls = torch.stack([(0.5 + (r - radii_mm) / 4).clamp(0, 1) for r in (12.0, 4.0)])
    points_mm = sample_isosurface_points_mm(balls, 500)
    np.testing.assert_allclose(points_mm.norm(dim=-1) - torch.tensor([[12], [4]]), 0, atol=0.1)
    assert len(points_mm[0].unique(dim=0)) == 500


def test_missing_points_fill_a_hole_in_the_bone():
    torch.manual_seed(0)
    radii = compute_radii_mm(SKULL.shape_kji, (67, 90, 72))
    shell = ((radii > 0.92) & (radii < 1)).float()
    (bone,), (missing,) = simulate_point_defects(shell[None], 1, (1000, 100))
    assert (bone.shape, missing.shape) == ((1000, 3), (100, 3))
    assert 2.9 < bone.abs().max() <= 3.001
    spacing = KDTree(bone).query(bone, 2)[0][:, 1]
    assert spacing.min() > 0.5 * np.median(spacing)
    assert KDTree(bone).query(missing)[0].max() > 1.5 * np.median(spacing)
