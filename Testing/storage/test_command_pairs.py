"""Every ordered pair of commands against one output directory, with different inputs."""

import shutil

import numpy as np
import pytest
from output_directories import (
    RELEASED_DIRECTORY,
    assert_fits_retained,
    copy_released,
    get_revision,
    read_files,
    read_rows,
    run_command,
    write_scan,
)
from samples import create_defective_mandible

from cranioshape import OutputError
from cranioshape.geometry.transforms import build_affine
from cranioshape.io.volumes import write_mask
from cranioshape.jobs import implant_session, implant_session_kit, shape_session
from cranioshape.jobs.demo import write_demo_scans
from cranioshape.schema.implant_inputs import ImplantInputs
from cranioshape.schema.implant_requests import ExportResults, GenerateEstimate, SelectSource
from cranioshape.schema.implant_settings import ImplantSettings, SamplingSettings
from cranioshape.schema.shape_requests import SaveModel

pytestmark = pytest.mark.usefixtures("skip_pictures")
RELEASED_MODEL = RELEASED_DIRECTORY / "model"
# A model for each run of a pair. Score uses the same model in both.
SOURCE_MODELS = (RELEASED_MODEL, RELEASED_DIRECTORY / "full_model")
GENERATED_INDICES = []


def make_bone(run_index):
    return create_defective_mandible()[0].apply_transform(
        build_affine(np.eye(3), (5 * run_index, 0, 0))
    )


def run_model(directory, run_index):
    scan = write_scan(directory.parent / f"new_{run_index}.ply", 10 + run_index)
    template = [] if run_index else ["--template", RELEASED_MODEL / "template.vtp"]
    return run_command("model", scan, "--out", directory, *template)


def run_rebuild(directory, run_index):
    return run_command("rebuild", SOURCE_MODELS[run_index], "--out", directory)


def run_score(directory, run_index):
    scan = write_scan(directory.parent / f"new_{run_index}.ply", 10 + run_index)
    return run_command("score", RELEASED_MODEL, scan, "--out", directory)


def run_implant(directory, run_index):
    write_mask(directory.with_suffix(".nrrd"), make_bone(run_index))
    options = ("--out", directory.parent, "--samples", 1, "--steps", 1)
    return run_command("implant", directory.with_suffix(".nrrd"), *options)


def run_save_model(directory, run_index):
    source = SOURCE_MODELS[run_index]
    shape_session.save_model(SaveModel(source, get_revision(source), directory))


def export_session(directory):
    sampling = SamplingSettings(sample_count=1, step_count=1)
    implant_session_kit.export_results(
        ExportResults(directory, [], ImplantSettings(sampling=sampling), "Estimate")
    )


def run_export_all(directory, run_index):
    """As in the module, the worker keeps the last bone's reconstruction."""
    if GENERATED_INDICES[-1:] != [run_index]:
        generated = implant_session.generate_estimate(
            GenerateEstimate("jaw", ImplantInputs(make_bone(run_index)), ImplantSettings())
        )
        implant_session_kit.select_source(SelectSource(generated.surface))
        GENERATED_INDICES.append(run_index)
    export_session(directory)


COMMANDS = {
    "model": run_model,
    "rebuild": run_rebuild,
    "save_model": run_save_model,
    "score": run_score,
    "implant": run_implant,
    "export_all": run_export_all,
    "demo": lambda directory, _: write_demo_scans(directory) and 0,
}
RELEASED = {f"{name} 0.4.0": name for name in ("model", "score", "implant")}
FIRST_RUNS = [*COMMANDS, *RELEASED]
# Every other pair is refused.
EXPECTED = {
    **{(first, "model"): "added" for first in ("model", "rebuild", "save_model", "model 0.4.0")},
    ("score", "score"): "added",
    ("score 0.4.0", "score"): "case/earlier_1",
    **{
        (first, "implant"): "case_earlier_1" for first in ("implant", "export_all", "implant 0.4.0")
    },
    ("demo", "demo"): "identical",
}


@pytest.fixture(scope="module")
def first_results(tmp_path_factory, released_fitter_version):
    GENERATED_INDICES.clear()
    directories = {name: tmp_path_factory.mktemp("first") / "case" for name in FIRST_RUNS}
    for name, run in COMMANDS.items():
        assert not run(directories[name], 0)
    for name, job in RELEASED.items():
        copy_released(job, directories[name])
    return directories


@pytest.mark.parametrize("first", FIRST_RUNS)
@pytest.mark.parametrize("second", COMMANDS)
def test_second_run_adds_archives_or_refuses(
    first_results, first, second, tmp_path, capsys, fit_calls, monkeypatch
):
    directory = shutil.copytree(first_results[first], tmp_path / "case")
    first_files, expected = read_files(directory), EXPECTED.get((first, second), "refused")
    (directory / "notes.txt").write_text("the user's")
    # The module reconstructs before the user chooses a directory.
    if expected == "refused" and second != "export_all":
        monkeypatch.setattr(
            "cranioshape.completion.reconstruction.reconstruct_bone",
            lambda *_, **__: pytest.fail("reconstructed before the refusal"),
        )
    try:
        exit_status, message = COMMANDS[second](directory, 1) or 0, capsys.readouterr().err
    except OutputError as error:
        exit_status, message = 1, str(error)

    files = read_files(directory)
    assert files.pop("notes.txt") == b"the user's"
    assert exit_status == (expected == "refused"), message
    if expected == "refused":
        assert files == first_files
        assert f"{directory}: holds" in message
        assert "choose another output directory" in message
        assert fit_calls == []
    elif expected == "identical":
        assert files == first_files
    elif expected == "added":
        assert list(read_rows(directory)) == [*read_rows(first_results[first]), "new_1"]
        assert set(first_files) <= set(files)
        assert all(files[name] == first_files[name] for name in first_files if "fitted/" in name)
        assert_fits_retained(first_files, files)
        assert len(fit_calls) == 1
    else:
        assert read_files(tmp_path / expected) == first_files
        assert str(tmp_path / expected) in message
        assert "report.html" in files


def test_implant_into_a_models_directory_uses_its_own_subdirectory(
    first_results, model_directory, tmp_path
):
    shutil.copytree(first_results["implant"], model_directory / "patient")
    assert run_command("model", write_scan(tmp_path / "d.ply", 3), "--out", model_directory) == 0
    assert read_files(model_directory / "patient") == read_files(first_results["implant"])


def test_same_bone_with_other_settings_replaces_its_implant(first_results, tmp_path):
    """The bone has moved to another path, and the module and the command agree on its hash."""
    directory = shutil.copytree(first_results["export_all"], tmp_path / "plan/case")
    write_mask(tmp_path / "case.nrrd", make_bone(0))
    options = ("--out", directory.parent, "--samples", 1, "--steps", 1, "--thickness", 4)
    assert run_command("implant", tmp_path / "case.nrrd", *options) in (0, 3)
    assert list(directory.parent.iterdir()) == [directory]
    assert '"thickness_mm": 4.0' in (directory / "report.json").read_text()


def test_command_archives_an_export_of_an_edited_segment(tmp_path):
    directory = tmp_path / "case"
    run_export_all(directory, 0)
    GENERATED_INDICES.clear()
    implant_session_kit.select_source(SelectSource(create_defective_mandible()[1]))
    export_session(directory)
    files = read_files(directory)
    assert run_implant(directory, 0) == 0
    assert read_files(tmp_path / "case_earlier_1") == files


def test_demo_refuses_to_add_simulated_heads_to_a_users_model(model_directory, capsys):
    files = read_files(model_directory.parent)
    assert run_command("demo", "--out", model_directory.parent) == 1
    assert "holds the subject 'a', which is not one of the demo's" in capsys.readouterr().err
    assert read_files(model_directory.parent) == files


@pytest.mark.parametrize("first", ["score", "implant", "score 0.4.0"])
def test_other_results_are_not_read_as_a_model(first_results, first, tmp_path, capsys):
    scan = write_scan(tmp_path / "new.ply", 9)
    assert run_command("rebuild", first_results[first]) == 1
    assert run_command("score", first_results[first], scan, "--out", tmp_path / "scored") == 1
    assert capsys.readouterr().err.count("is not a folder that `cranioshape model` wrote") == 2
