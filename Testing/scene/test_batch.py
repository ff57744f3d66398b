from pathlib import Path

import numpy as np
import pytest
from samples import create_asymmetric_mesh

from cranioshape.geometry.overlap import compute_dice
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Volume
from cranioshape.io.meshes import write_mesh
from cranioshape.io.tables import read_records
from cranioshape.io.volumes import read_volume, write_mask

pytestmark = pytest.mark.slicer
ROOT = Path(__file__).parents[2]


@pytest.fixture
def run_batch(run_slicer):
    def run(job, *arguments):
        (script,) = ROOT.glob(f"*/Resources/Batch/batch_{job}.py")
        flags = ("--no-splash", "--no-main-window", "--exit-after-startup", "--python-script")
        return run_slicer(*flags, script, "--", *arguments)

    return run


def test_batch_model_and_score_return_the_commands_exit_statuses(run_batch, tmp_path):
    template, *scans = (tmp_path / f"{seed}.ply" for seed in range(4))
    for seed, path in enumerate([template, *scans]):
        mesh = create_asymmetric_mesh(seed)
        write_mesh(path, mesh.with_vertices(mesh.vertices * (1.1 if path == scans[2] else 1)))
    options = ("--out", tmp_path / "model", "--template", template)
    process = run_batch("model", *scans[:2], tmp_path / "gone.ply", *options)
    assert process.returncode == 3, process.stderr
    assert "gone.ply: does not exist" in process.stdout
    process = run_batch("score", tmp_path / "model", scans[2], "--out", tmp_path / "score")
    assert process.returncode == 0, process.stdout
    assert float(read_records(tmp_path / "score/subjects.csv")[0]["distance_mm"]) > 1


def read_at_half_resolution(path):
    volume = read_volume(path)
    return Volume(
        volume.array_kji[::2, ::2, ::2] > 0, volume.ijk_to_mm @ build_affine(2 * np.eye(3))
    )


def test_batch_implant_returns_the_commands_exit_statuses(run_batch, data_directory, tmp_path):
    case, output_directory = data_directory / "skulls/as_published", tmp_path / "out"
    write_mask(tmp_path / "070.nrrd", read_at_half_resolution(case / "defective_skull/070.nrrd"))
    process = run_batch("implant", tmp_path / "070.nrrd", "--out", output_directory, "--samples", 2)
    assert process.returncode == 0, process.stdout
    predicted = read_volume(output_directory / "070/missing_bone.nrrd")
    truth = read_at_half_resolution(case / "implant/070.nrrd")
    assert compute_dice(predicted.array_kji > 0, truth.array_kji) > 0.9
    assert len(list((output_directory / "070/samples").iterdir())) == 2
    assert run_batch("implant", "--samples", 0).returncode == 2


def test_relative_paths_start_from_slicers_startup_directory(app, monkeypatch, tmp_path, capsys):
    import slicer

    from cranioshape.scene.batch import run_command

    (tmp_path / "empty.nrrd").touch()
    monkeypatch.setattr(slicer.app, "startupWorkingPath", str(tmp_path))
    assert run_command("implant", ["empty.nrrd", "--out", "out"]) == 1
    assert "empty.nrrd: is empty" in capsys.readouterr().out
