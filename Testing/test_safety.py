"""No job loses data or executes code from its inputs."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from output_directories import copy_released, read_files
from samples import create_asymmetric_mesh

from cranioshape import (
    InputError,
    ShapeModel,
    WeightsError,
    build_shape_model,
    make_implants,
    rebuild_shape_model,
    score_scans,
)
from cranioshape.io.meshes import write_mesh
from cranioshape.io.tables import read_records

MARKUP, FORMULA = "<script>alert(1)", "=1+1"


@pytest.fixture
def model_directory(tmp_path):
    return copy_released("model", tmp_path / "model")


def test_released_model_loads_rebuilds_and_scores(model_directory, tmp_path):
    before = ShapeModel.load(model_directory / "model.npz")
    rows = read_records(model_directory / "subjects.csv")
    assert before.names.tolist() == ["a", "b"]
    write_mesh(tmp_path / "new.ply", create_asymmetric_mesh(9))
    assert (
        score_scans(model_directory, [tmp_path / "new.ply"], tmp_path / "scored").exit_status == 0
    )
    assert 0 < float(read_records(tmp_path / "scored/subjects.csv")[0]["distance_mm"]) < 3

    assert rebuild_shape_model(model_directory).exit_status == 0
    after = ShapeModel.load(model_directory / "model.npz")
    for name in ("mean_mm", "std_mm", "modes", "scores", "ages_days"):
        np.testing.assert_allclose(getattr(after, name), getattr(before, name), atol=1e-4)
    for old, new in zip(rows, read_records(model_directory / "subjects.csv"), strict=True):
        assert {column: new[column] for column in old} == old
    assert 'name="cranioshape-format" content="1"' in (model_directory / "report.html").read_text(
        "utf-8"
    )


def test_newer_study_format_is_rejected_with_file_name(model_directory):
    settings = json.loads((model_directory / "study.json").read_text()) | {"format_version": 99}
    (model_directory / "study.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match=r"study\.json: has format 99"):
        rebuild_shape_model(model_directory)


class PicklePayload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_input_files_are_never_unpickled(model_directory, tmp_path):
    payload = PicklePayload(tmp_path / "unpickled")
    torch.save(payload, tmp_path / "weights.pt")
    with pytest.raises(WeightsError):
        make_implants([], tmp_path / "out", weights=tmp_path / "weights.pt")
    np.savez(model_directory / "model.npz", format_version=np.array([payload]))
    with pytest.raises(InputError):
        ShapeModel.load(model_directory / "model.npz")
    (model_directory / "fits/a.npz").write_bytes(pickle.dumps(payload))
    with pytest.raises(InputError, match=r"a\.npz"):
        rebuild_shape_model(model_directory)
    assert not payload.path.exists()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems forbid such names")
def test_names_and_covariates_are_escaped_in_html_and_csv(tmp_path):
    names = [MARKUP, FORMULA, "$\\frac$", os.fsdecode(b"Zo\xeb")]
    for seed, name in enumerate(names):
        write_mesh(tmp_path / f"{name}.ply", create_asymmetric_mesh(seed))
    lines = [f"{name},{group},@SUM(1)" for name, group in zip(names[:3], names, strict=False)]
    (tmp_path / "table.csv").write_text("\n".join([f"scan,group,{FORMULA}{MARKUP}", *lines]))
    options = {"template": tmp_path / f"{FORMULA}.ply", "covariates": tmp_path / "table.csv"}
    assert build_shape_model([tmp_path], tmp_path / "out", **options).exit_status == 0
    report = (tmp_path / "out/report.html").read_text("utf-8")
    assert "<script" not in report
    assert "&lt;script&gt;" in report
    for table in (tmp_path / "out").glob("*.csv"):
        cells = table.read_text("utf-8-sig").replace("\n", ",").split(",")
        assert [cell for cell in cells if cell.startswith(("=", "@"))] == []
    assert {row["name"] for row in read_records(tmp_path / "out/subjects.csv")} == {
        *names[:3],
        "Zo?",
    }


def run_cli(*arguments, **options):
    command = [sys.executable, "-m", "cranioshape", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_full_disk_prints_one_error_line_and_keeps_previous_results(model_directory):
    resource, before = pytest.importorskip("resource"), read_files(model_directory)
    completed_process = run_cli(
        "rebuild",
        model_directory,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000)),
    )
    assert (completed_process.returncode, len(completed_process.stderr.splitlines())) == (1, 1)
    assert read_files(model_directory) == before
