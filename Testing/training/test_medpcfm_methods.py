"""Each method overfits one defect of the mean mandible."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from cranioshape.atlas.mean_bone import build_mean_bone
from cranioshape.geometry.volume import Volume
from cranioshape.jobs.demo import remove_sphere
from cranioshape.learning.loop import Schedule, train_network
from training.experiment import Experiment
from training.medpcfm.budgets import BUDGETS, NetworkSpec
from training.medpcfm.datasets import Case, DefectPair
from training.medpcfm.encoder_decoder import EncoderDecoder, compute_repulsion_loss
from training.medpcfm.examples import prepare_cases
from training.medpcfm.method import InferenceSettings
from training.medpcfm.metrics import compute_chamfer_metrics, compute_voxel_metrics
from training.medpcfm.pcdiff import PCDiff
from training.medpcfm.pcfm import PCFM
from training.medpcfm.reproduce import create_method_factories

BUDGET = replace(
    BUDGETS["smoke"], point_counts=(400,), width_divisor=8, time_points=(6,), diffusion_steps=(20,)
)
PTV3 = NetworkSpec("ptv3", "base", BUDGET.point_count)
METHOD_FACTORIES = create_method_factories(BUDGET.point_count) | {
    "variance-preserving path": partial(PCFM, PTV3, path="variance_preserving"),
    "contrastive term": partial(PCFM, PTV3, is_contrastive=True),
    "repulsion": partial(EncoderDecoder, PTV3, repulsion_weight=30),
}
# The generative methods' 40 points leave gaps, which alone cost several millimetres.
MAX_CHAMFER_MM = 14
# These two reach about 13 mm in this budget, and rounding moves so short a training's result.
SLOW_METHOD_MAX_CHAMFER_MM = {"PCFM w/ PTv3 (Cosine)": 16, "variance-preserving path": 16}


@pytest.fixture(scope="module")
def prepared_case(tmp_path_factory):
    intact = build_mean_bone("mandible")
    bone = remove_sphere(intact, (28, -13, -25), 22)
    missing = Volume(intact.array_kji & ~bone.array_kji, bone.ijk_to_mm)
    pair = DefectPair(bone, missing, ("mandible", np.eye(4)))
    cases = [Case("one", split, split, lambda: pair) for split in ("train", "test")]
    examples, evaluation_cases = prepare_cases(
        Experiment(tmp_path_factory.mktemp("experiment"), torch.device("cpu")),
        BUDGET,
        cases,
        "test",
    )
    return examples["mandible"], evaluation_cases["one"][0]


@pytest.mark.parametrize("name", METHOD_FACTORIES)
def test_method_overfits_one_defect(prepared_case, tmp_path, name):
    torch.manual_seed(0)
    (examples, case), method = prepared_case, METHOD_FACTORIES[name](BUDGET, "mandible")

    @torch.no_grad()
    def compute_chamfer_mm():
        return compute_chamfer_metrics(
            case, method.eval().complete(case, InferenceSettings()).points_mm
        )["chamfer_mm"]

    untrained_mm = compute_chamfer_mm()
    schedule = Schedule(120, learning_rate=0.02, warm_up_steps=5, weight_decay=0)
    train_network(
        method,
        lambda progress: method.compute_losses(examples.sample_batch(2), progress),
        schedule,
        tmp_path / "run.saved",
    )
    max_chamfer_mm = SLOW_METHOD_MAX_CHAMFER_MM.get(name, MAX_CHAMFER_MM)
    assert compute_chamfer_mm() < max_chamfer_mm < untrained_mm / 2


def count_million_parameters(network):
    return sum(parameter.numel() for parameter in network.parameters()) / 1e6


@pytest.mark.parametrize(
    ("size", "expected_millions"), [("small", 19.7), ("base", 46.7), ("large", 468.6)]
)
def test_ptv3_has_the_published_parameter_counts(size, expected_millions):
    with torch.device("meta"):
        network = EncoderDecoder(NetworkSpec("ptv3", size, 16_384), BUDGETS["paper"], "skull")
    assert count_million_parameters(network) == pytest.approx(expected_millions, rel=0.002)


def test_pvcnn_has_about_the_published_parameter_count():
    with torch.device("meta"):
        network = PCDiff(NetworkSpec("pvcnn", "base", 16_384), BUDGETS["paper"], "skull")
    assert count_million_parameters(network) == pytest.approx(27.6, rel=0.02)


def test_repulsion_gradient_increases_point_std():
    torch.manual_seed(0)
    points = (0.01 * torch.randn(1, 30, 3)).requires_grad_()
    compute_repulsion_loss(points).backward()
    assert (points - 0.01 * points.grad).std() > points.std()


def test_ground_truth_scores_perfectly_and_empty_prediction_scores_zero(prepared_case):
    case = prepared_case[1]
    bone, truth = case.load_masks()
    assert compute_chamfer_metrics(case, case.missing_mm)["chamfer_mm"] == 0
    assert compute_voxel_metrics(truth, bone, truth, 1) == {
        "dice": 1,
        "boundary_dice": 1,
        "hd95_mm": 0,
    }
    empty_scores = compute_voxel_metrics(bone, bone, truth, 1)
    assert empty_scores["dice"] == 0 and empty_scores["hd95_mm"] > 100
