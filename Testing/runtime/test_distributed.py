"""Two real processes under torchrun, against one."""

import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from output_directories import (
    RELEASED_DIRECTORY,
    assert_fits_retained,
    copy_released,
    read_files,
    read_rows,
    write_scan,
)
from run_commands import run_commands

import cranioshape
from cranioshape.atlas.mean_bone import build_mean_bone
from cranioshape.geometry.overlap import compute_dice
from cranioshape.io.meshes import read_mesh, write_mesh
from cranioshape.io.tables import read_records
from cranioshape.io.volumes import read_volume, write_mask
from cranioshape.jobs.demo import remove_sphere
from cranioshape.trace.simulated_scans import simulate_scan
from training.__main__ import main

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
TRAINING_ARGUMENTS = ["train", "locator", "--steps", "2", "--batch", "1", "--batches", "2", "--out"]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("distributed")


@pytest.fixture(scope="module")
def results(directory):
    """Run every test's command in one launch of two processes."""
    heads = [directory / f"head_{seed}.ply" for seed in range(3)]
    for seed, path in enumerate(heads):
        write_mesh(path, simulate_scan(seed)[0])
    scans = [write_scan(directory / f"{seed}.ply", seed) for seed in (8, 9)]
    stored_scans = [write_scan(directory / f"{name}.ply", seed) for seed, name in enumerate("abc")]
    cranioshape.build_shape_model(stored_scans, directory / "model", template=stored_scans[0])
    shutil.copytree(directory / "model/fits", directory / "earlier_fits")
    bones = [directory / f"{name}.nrrd" for name in ("left", "right", "gone", "lost")]
    for path, x_mm in zip(bones, (28, -28), strict=False):
        write_mask(path, remove_sphere(build_mean_bone("mandible"), (x_mm, -13, -25), 22))
    commands = {
        "build": ["cranioshape", "model", *heads, "--out", directory / "heads"],
        "add": [
            "cranioshape",
            "model",
            *scans,
            "--out",
            directory / "model",
        ],
        "refuse": [
            "cranioshape",
            "model",
            *scans,
            "--out",
            copy_released("score", directory / "score"),
        ],
        "implant": ["cranioshape", "implant", *bones, "--out", directory / "implants"],
        "train": ["training", *TRAINING_ARGUMENTS, directory / "two"],
    }
    if os.environ.get("CRANIOSHAPE_DATA"):
        options = ["--budget", "smoke", "--only", "pn-ae", "--no-ablations"]
        commands["reproduce"] = [
            "training",
            "reproduce",
            "trace",
            *options,
            "--out",
            directory / "paper",
        ]
    launcher = [*TORCHRUN, "--nproc-per-node", "2"]
    return run_commands(directory, commands, launcher, cwd=Path(__file__).parents[2])


def test_two_processes_train_the_weights_that_one_does(directory, results):
    assert results["train"].returncode == 0, results["train"].stderr
    main([*TRAINING_ARGUMENTS, str(directory / "one")])
    main([*TRAINING_ARGUMENTS, str(directory / "half"), "--batches", "1"])

    def load_momenta(name):
        muon = torch.load(directory / name / "locator.checkpoint")["optimisers"][1]["state"]
        return torch.cat([state["momentum"].flatten() for state in muon.values()])

    one = load_momenta("one")
    assert (
        (load_momenta("two") - one).norm()
        < 0.05 * one.norm()
        < (load_momenta("half") - one).norm() / 5
    )


def test_two_processes_reproduce_a_method(data_directory, directory, results):
    result = results["reproduce"]
    assert result.returncode == 0 and result.stdout.count("Results:") == 1, result.stderr
    assert {row["method"] for row in read_records(directory / "paper/results.csv")} == {"PN-AE"}


def test_two_processes_build_the_model_that_one_does(directory, results, tmp_path, request):
    result, scans = results["build"], sorted(directory.glob("head_*.ply"))
    assert result.returncode == 0 and result.stdout.count("Report:") == 1, result.stderr
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)  # so that the one process fits in threads
    cranioshape.build_shape_model(scans, tmp_path)
    assert [row["used"] for row in read_records(directory / "heads/subjects.csv")] == ["yes"] * 3
    for scan in scans:
        one, two = (
            read_mesh(d / "fitted" / scan.name).vertices for d in (tmp_path, directory / "heads")
        )
        assert np.linalg.norm(one - two, axis=1).mean() < 0.05
    assert not (directory / "heads/.resume").exists()


def test_two_processes_add_to_a_model_and_refuse_another_jobs_directory(directory, results):
    assert results["add"].returncode == 0, results["add"].stderr
    assert list(read_rows(directory / "model")) == ["a", "b", "c", "8", "9"]
    assert_fits_retained(
        read_files(directory / "earlier_fits"), read_files(directory / "model/fits")
    )

    result = results["refuse"]
    assert result.returncode != 0 and "results of `cranioshape score`" in result.stderr
    assert read_files(directory / "score") == read_files(RELEASED_DIRECTORY / "score")


def test_two_processes_make_the_implants_that_one_does_and_report_each_others_failures(
    directory, results, tmp_path
):
    result = results["implant"]
    assert result.stdout.count("Report:") == 2 and result.stderr.count("does not exist") == 2
    assert result.returncode != 0
    cranioshape.make_implants([directory / "right.nrrd"], tmp_path)
    one, two = (
        read_volume(d / "right/missing_bone.nrrd") for d in (tmp_path, directory / "implants")
    )
    assert compute_dice(one.array_kji > 0, two.array_kji > 0) > 0.995
