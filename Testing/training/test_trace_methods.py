"""Each method overfits two stretched heads, whose true correspondence is known."""

import numpy as np
import pytest
import torch
from scipy.spatial import KDTree

from cranioshape.learning.loop import Schedule, train_network
from cranioshape.trace.head_template import load_head_template
from training.trace.budgets import BUDGETS, Budget
from training.trace.method import MM_PER_UNIT, Batch
from training.trace.metrics import compute_model_metrics
from training.trace.reproduce import METHODS

BUDGET = Budget(
    Schedule(), point_count=192, control_count=48, warp_vertex_stride=200, width_divisor=8
)
STRETCHES = np.array([[1.35, 0.75, 1.0], [0.75, 1.35, 1.0]])
# Step count and maximum error in mm. Each method is scored on what its losses minimise. The
# limits follow from `STRETCHES`: the test requires each to be under 85% of the template's error,
# which is 19 mm for TRACE, 37 mm for DPC and 32 mm for the others.
LIMITS = {"ISR": (200, 26), "CPAE": (250, 26), "DPC": (200, 28), "TRACE": (90, 16)}
DEFAULT_LIMITS = (70, 26)


def create_heads(point_count):
    points_mm = load_head_template().controls_mm[:point_count] * STRETCHES[:, None]
    return torch.tensor(points_mm / MM_PER_UNIT, dtype=torch.float32)


def compute_error_mm(name, predicted_mm):
    if name == "DPC":  # its outputs lie on the scan whatever it has learnt
        first_mm, second_mm = predicted_mm / STRETCHES[:, None]
        return np.linalg.norm(first_mm - second_mm, axis=1).mean()
    if "TRACE" in name:
        truths_mm = MM_PER_UNIT * create_heads(BUDGET.control_count).numpy()
        return np.linalg.norm(predicted_mm - truths_mm, axis=2).mean()
    truths_mm = MM_PER_UNIT * create_heads(2048).numpy()
    point_set_pairs = [
        *zip(predicted_mm, truths_mm, strict=True),
        *zip(truths_mm, predicted_mm, strict=True),
    ]
    # Both ways, the 48 true points score 17 mm, as they leave gaps.
    return sum(KDTree(target).query(source)[0].mean() for source, target in point_set_pairs) / 2


@pytest.mark.parametrize("name", METHODS)
def test_method_overfits_two_heads(tmp_path, name):
    torch.manual_seed(0)
    method, targets = METHODS[name](BUDGET), create_heads(768)
    steps, max_error_mm = LIMITS.get(name.split("-")[-1], DEFAULT_LIMITS)

    def compute_losses(progress):
        return method.compute_losses(Batch.sample(targets, BUDGET.point_count), progress)

    schedule = Schedule(steps, learning_rate=0.01, warm_up_steps=5, weight_decay=0)
    train_network(method, compute_losses, schedule, tmp_path / "run.checkpoint")
    predicted_mm = MM_PER_UNIT * method(create_heads(BUDGET.point_count)).detach().numpy()
    # A method that ignores the scan can do little better than predict the template.
    baseline_mm = np.array([load_head_template().controls_mm[: BUDGET.control_count]] * 2)
    assert (
        compute_error_mm(name, predicted_mm)
        < max_error_mm
        < 0.85 * compute_error_mm(name, baseline_mm)
    )


def test_paper_budget_has_published_settings():
    budget = BUDGETS["paper"]
    trace = METHODS["DG-TRACE"](budget).trace
    assert (budget.point_count, budget.control_count, budget.epoch_count) == (5000, 2048, 200)
    assert [(stage.neighbour_count, stage.radius_fraction) for stage in trace.stages] == [
        (64, 0.36),
        (16, 0.09),
    ]
    assert trace.point_head is None and budget.schedule.learning_rate == 1e-3


def test_model_metrics_recover_two_modes():
    rng = np.random.default_rng(0)
    controls_mm = np.einsum("sm,mkd->skd", rng.normal(size=(30, 2)), rng.normal(size=(2, 50, 3)))
    metrics = compute_model_metrics(controls_mm + rng.normal(0, 0.01, controls_mm.shape))
    assert metrics["compactness"] == 2
    assert metrics["generalisation_mm"] == pytest.approx(0.016, abs=0.003)
    assert 0.2 < metrics["specificity_mm"] < 1
