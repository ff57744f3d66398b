import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from cranioshape.atlas.mean_bone import build_mean_bone
from cranioshape.cli import main
from cranioshape.geometry.overlap import compute_dice
from cranioshape.geometry.volume import Volume
from cranioshape.io.meshes import read_mesh, read_point_arrays
from cranioshape.io.volumes import write_mask
from cranioshape.jobs.bone_inputs import read_bone
from cranioshape.jobs.demo import remove_sphere
from cranioshape.learning.loop import Schedule, train_network
from cranioshape.networks.weights import get_pretrained_path, load_arrays, save_arrays
from training.experiment import Experiment
from training.medpcfm.budgets import BUDGETS, NetworkSpec
from training.medpcfm.datasets import Case, DefectPair
from training.medpcfm.examples import prepare_cases
from training.medpcfm.pcfm import PCFM


@pytest.fixture(scope="module")
def jaw(tmp_path_factory):
    intact, path = build_mean_bone("mandible"), tmp_path_factory.mktemp("jaw") / "jaw.nrrd"
    bone = remove_sphere(intact, (28, -13, -25), 22)
    write_mask(path, bone)
    return path, DefectPair(bone, Volume(intact.array_kji & ~bone.array_kji, bone.ijk_to_mm))


def run_implant(path, output_directory, weights):
    return main(["implant", str(path), "--out", str(output_directory), "--weights", str(weights)])


def test_point_cloud_flow_weights_produce_every_output(jaw, tmp_path):
    path, pair = jaw
    budget = replace(BUDGETS["smoke"], point_counts=(400,), width_divisor=8, time_points=(5,))
    cases = [Case("one", split, split, lambda: pair) for split in ("train", "test")]
    examples = prepare_cases(Experiment(tmp_path, torch.device("cpu")), budget, cases, "test")[0][
        "mandible"
    ]
    torch.manual_seed(0)
    method = PCFM(NetworkSpec("ptv3", "small", 400), budget, "mandible")
    # So narrow a network learns one place sooner than it learns to read the bone.
    method.point_counts = method._settings["points"] = (40, 300)
    schedule = Schedule(150, learning_rate=0.02, warm_up_steps=5, weight_decay=0)
    train_network(
        method,
        lambda s: method.compute_losses(examples.sample_batch(2), s),
        schedule,
        tmp_path / "checkpoint",
    )
    method.export(tmp_path / "noise.safetensors")

    assert run_implant(path, tmp_path, tmp_path / "noise.safetensors") in (0, 3)
    predicted = read_bone(tmp_path / "jaw/missing_bone.nrrd").mask
    assert compute_dice(predicted.array_kji, pair.missing.array_kji) > 0.5
    assert read_mesh(tmp_path / "jaw/implant.stl").weld_vertices().is_closed
    assert 0.05 < np.median(read_point_arrays(tmp_path / "jaw/variance.vtp")["std_mm"]) < 3
    report = json.loads((tmp_path / "jaw/report.json").read_text())
    assert (report["own_weights"], report["settings"]["solver"]) == (["mandible"], "heun")


def test_custom_network_replaces_pretrained_network(jaw, tmp_path, capsys):
    arrays, settings = load_arrays(get_pretrained_path("mandible"))
    zeroed = {
        name: torch.zeros_like(array) if "head" in name else array for name, array in arrays.items()
    }
    save_arrays(tmp_path / "runs/mandible.safetensors", zeroed, settings)
    assert run_implant(jaw[0], tmp_path, tmp_path / "runs") == 1
    assert "no defect found" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (get_pretrained_path("skull"), "is a mandible, but the weights are for a skull"),
        (get_pretrained_path("locator"), "holds no network that this job can use"),
        (get_pretrained_path("gone"), "is missing"),
        (get_pretrained_path("flow").parents[1], "holds none of skull.safetensors"),
    ],
)
def test_incompatible_weights_are_refused(jaw, tmp_path, capsys, weights, message):
    assert run_implant(jaw[0], tmp_path, weights) == 1
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())
