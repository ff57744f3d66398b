"""`model` and `rebuild` on a directory that already holds a model."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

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
from samples import create_asymmetric_mesh

import cranioshape
from cranioshape import InputError, OutputError, ShapeModel, build_shape_model, rebuild_shape_model
from cranioshape.covariates.table import merge_covariates
from cranioshape.geometry.transforms import build_affine
from cranioshape.io.landmarks import read_landmarks, write_landmarks
from cranioshape.io.meshes import write_mesh
from cranioshape.jobs import shape_session
from cranioshape.jobs.cohort import merge_scans
from cranioshape.networks.weights import get_pretrained_path
from cranioshape.schema.notes import Note, NoteCode
from cranioshape.schema.shape_requests import LoadSubject
from cranioshape.storage import staging
from cranioshape.storage.fitter_id import compute_fitter_id, serialize_fitter_id
from cranioshape.storage.model_directory import read_stored_model
from cranioshape.storage.notes import serialize_note

pytestmark = pytest.mark.usefixtures("skip_pictures")


@pytest.fixture
def scans(tmp_path):
    """The model's scans a, b and c, at new paths, and the new scan d."""
    return {path.stem: path for path in sorted(copy_released("scans", tmp_path / "in").iterdir())}


@pytest.fixture
def linked_model(model_directory, scans):
    """The model, once it has been given its scans' new paths."""
    assert build_shape_model([scans[name] for name in "abc"], model_directory).exit_status == 0
    return model_directory


def read_study_json(directory):
    return json.loads((directory / "study.json").read_text())


def write_text(path, text):
    path.write_text(text)
    return path


def assert_refused(directory, error_type, message, function, *arguments, **keywords):
    files = read_files(directory)
    with pytest.raises(error_type, match=message):
        function(*arguments, **keywords)
    assert read_files(directory) == files


def test_adding_keeps_fits_corrections_and_settings_across_a_release(
    model_directory, scans, fit_calls, monkeypatch
):
    monkeypatch.setattr(cranioshape, "__version__", "9.0.0")
    fits, study = read_files(model_directory / "fits"), read_study_json(model_directory)
    fitter_id = read_stored_model(model_directory).study.fitter_id
    assert run_command("model", scans["d"], "--out", model_directory) == 0
    assert fit_calls == [{}]
    assert_fits_retained(fits, read_files(model_directory / "fits"))
    assert list(read_stored_model(model_directory).records["a"].corrections) == ["tip"]
    assert ShapeModel.load(model_directory / "model.npz").names.tolist() == ["a", "b", "d"]
    note = Note(NoteCode.UNMATCHED_SCANS, scan_names=("d",))
    assert read_study_json(model_directory) == {
        **{key: value for key, value in study.items() if key != "fitted_by"},
        **serialize_fitter_id(fitter_id),
        "format_version": 2,
        "refine": True,
        "column_roles": {},
        "encoding": "",
        "analysis": study["analysis"]
        | {"names": False, "landmarks": {}, "predictors": [], "adjust": []},
        "subjects": ["a", "b", "c", "d"],
        "notes": [serialize_note(note)],
    }
    assert list(read_landmarks(model_directory / "landmarks/d.mrk.json")) == ["tip"]


def test_adding_gives_the_model_that_one_run_does(scans, tmp_path):
    template = {"template": RELEASED_DIRECTORY / "model/template.vtp"}
    build_shape_model([scans[name] for name in "abc"], tmp_path / "once", **template)
    build_shape_model([scans["a"], scans["b"]], tmp_path / "twice", **template)
    build_shape_model([scans["c"]], tmp_path / "twice", **template)
    once, twice = (vars(ShapeModel.load(tmp_path / n / "model.npz")) for n in ("once", "twice"))
    np.testing.assert_equal(twice, once)


def test_new_table_and_exclusion_extend_the_stored_ones_and_each_can_be_cleared(
    model_directory, scans, tmp_path
):
    table = write_text(tmp_path / "week.csv", "scan,Age (months),group\nd,7,x\nb,6,y\n")
    options = ("--covariates", table, "--exclude", "d", "--unit", "mm")
    assert run_command("model", scans["d"], "--out", model_directory, *options) == 0
    rows = read_rows(model_directory).values()
    assert [row["Age (months)"] for row in rows] == ["3", "6", "4", "7"]
    assert [row["group"] for row in rows] == ["", "y", "", "x"]
    assert read_study_json(model_directory)["analysis"]["exclude"] == ["c", "d"]
    assert read_study_json(model_directory)["notes"] == []

    options = ("--covariates", "", "--unit", "", "--size", "--template-landmarks", "", "--exclude")
    assert run_command("model", scans["d"], "--out", model_directory, *options) == 0
    study = read_stored_model(model_directory).study
    assert (study.covariates, study.analysis) == ({}, cranioshape.Analysis())
    assert study.template.landmarks == {}


def test_merged_covariates_join_columns_by_name_and_role():
    stored = {"a": {"Sex": "F", "Group": "x", "patient": "1", "age_days": "9"}}
    given = {"b": {"gender": "M", "group": "y", "child": "2", "age_months": "3"}}
    assert merge_covariates(stored, given) == {
        "a": {"gender": "F", "group": "x", "child": "1", "age_days": "9", "age_months": ""},
        "b": {"gender": "M", "group": "y", "child": "2", "age_days": "", "age_months": "3"},
    }


def test_rebuild_clears_a_correction_and_the_covariates(linked_model, fit_calls):
    assert run_command("rebuild", linked_model, "--correct", "a", "", "--covariates", "") == 0
    stored = read_stored_model(linked_model)
    assert (fit_calls, stored.records["a"].corrections, stored.study.covariates) == ([{}], {}, {})


def test_accepted_fit_is_used_until_the_acceptance_is_revoked(tmp_path, fit_calls):
    directory = copy_released("full_model", tmp_path / "model")
    assert run_command("rebuild", directory, "--accept", "ring", "--drop", "broken") == 0
    assert run_command("rebuild", directory, "--no-faces") == 0
    row, html = read_rows(directory)["ring"], (directory / "report.html").read_text()
    assert (row["used"], row["reason"], row["review"]) == ("scored", "", "accepted")
    assert f"{row['report_code']} (accepted)" in html
    assert read_rows(directory)["a"]["review"] == "corrected"
    arguments = (rebuild_shape_model, directory)
    assert_refused(directory, InputError, "no subject 'x'", *arguments, accept="x")
    assert_refused(directory, InputError, "only a head", *arguments, bare="ring")
    assert run_command("rebuild", directory, "--revoke", "ring") == 3
    assert (read_rows(directory)["ring"]["used"], fit_calls) == ("no", [])


def test_renamed_scan_keeps_its_fit_covariates_and_exclusion(linked_model, scans, fit_calls):
    renamed = scans["c"].rename(scans["c"].with_stem("pseudonym"))
    assert build_shape_model([renamed], linked_model).exit_status == 0
    rows = read_rows(linked_model)
    assert list(rows) == ["a", "b", "pseudonym"]
    assert (rows["pseudonym"]["age_months"], rows["pseudonym"]["used"]) == ("4", "no")
    assert (fit_calls, (linked_model / "fits/c.npz").exists()) == ([], False)


def test_scans_that_swapped_names_swap_subjects(model_directory, scans):
    stored = read_stored_model(model_directory).records
    stored = {name: replace(subject, path=scans[name]) for name, subject in stored.items()}
    temporary_path = scans["a"].rename(scans["a"].with_stem("temporary"))
    scans["b"].rename(scans["a"])
    temporary_path.rename(scans["b"])
    assert merge_scans(stored, scans).new_names == {"a": "b", "b": "a", "c": "c"}


def test_conflicting_user_file_is_refused_before_any_fit(model_directory, scans, fit_calls):
    write_scan(model_directory / "fitted/d.ply", 8)
    arguments = (build_shape_model, [scans["d"]], model_directory)
    assert_refused(model_directory, OutputError, r"d\.ply: exists, and no run", *arguments)
    assert fit_calls == []


def test_copy_of_a_scan_never_counts_twice(linked_model, scans, fit_calls):
    copy = shutil.copy(scans["b"], scans["b"].with_stem("b copy"))
    assert build_shape_model([copy], linked_model).exit_status == 0
    assert (list(read_rows(linked_model)), fit_calls) == (["a", "b", "c"], [])
    (problem,) = build_shape_model([copy, scans["b"]], linked_model).problems
    assert problem == f"{copy}: left out of the model: is a copy of 'b'"
    assert ShapeModel.load(linked_model / "model.npz").names.tolist() == ["a", "b"]


def test_one_surface_in_two_formats_counts_as_one_person(model_directory, tmp_path, caplog):
    paths = [write_scan(tmp_path / name, 8) for name in ("x.ply", "y.stl")]
    build_shape_model(paths, model_directory)
    model = ShapeModel.load(model_directory / "model.npz")
    assert (model.names.tolist(), len(set(model.children))) == (["a", "b", "x", "y"], 3)
    assert "x, y hold the same surface" in caplog.text


@pytest.mark.parametrize("stem", ["c", "C"])
def test_same_name_in_another_directory_is_another_subject(linked_model, tmp_path, stem):
    scan, fit = write_scan(tmp_path / f"week2/{stem}.ply", 8), linked_model / "fits/c.npz"
    fit_bytes, table = fit.read_bytes(), write_text(tmp_path / "t.csv", "scan,age_months\nc,9\n")
    assert_refused(
        linked_model, InputError, f"name that scan 'week2_{stem}'",
        build_shape_model, [scan], linked_model, covariates=table,
    )  # fmt: skip
    table.write_text(f"scan,age_months\nweek2/{stem}.ply,9\n")
    for _ in range(2):
        assert build_shape_model([scan], linked_model, covariates=table).exit_status == 0
        rows = read_rows(linked_model)
        assert list(rows) == ["a", "b", "c", f"week2_{stem}"]
        assert [(row["age_months"], row["used"]) for row in rows.values()][2:] == [
            ("4", "no"),
            ("9", "yes"),
        ]
    assert fit.read_bytes() == fit_bytes


def test_ambiguous_row_never_replaces_a_stored_subjects_row(model_directory, tmp_path):
    scan = write_scan(tmp_path / "week2/c.ply", 8)
    build_shape_model([scan], model_directory)
    assert_refused(
        model_directory, InputError, "name that scan 'week2_c'", build_shape_model, [scan],
        model_directory, covariates=write_text(tmp_path / "t.csv", "scan,age_months\nc,9\n"),
    )  # fmt: skip


def test_added_scan_with_same_name_is_named_as_in_a_single_run(tmp_path):
    paths = [write_scan(tmp_path / f"visit{seed}/head.ply", seed) for seed in (1, 2, 3)]
    stored = merge_scans({}, {"visit1_head": paths[0], "visit2_head": paths[1]}).records
    assert merge_scans(stored, {"head": paths[2]}).given_names == ["visit3_head"]


def test_second_visits_row_joins_the_added_scan_and_not_the_first_visit(model_directory, tmp_path):
    table = write_text(tmp_path / "t.csv", "photo,patient,age_months\na_2,a,14\n")
    build_shape_model([write_scan(tmp_path / "a_2.ply", 8)], model_directory, covariates=table)
    rows = read_rows(model_directory)
    assert (rows["a"]["age_months"], rows["a_2"]["age_months"]) == ("3", "14")


def test_exclusion_replaces_stored_ones_only_in_a_run_that_adds_no_scan(model_directory, scans):
    build_shape_model(scans.values(), model_directory, exclude=["d"])
    assert read_study_json(model_directory)["analysis"]["exclude"] == ["c", "d"]
    build_shape_model(scans.values(), model_directory, exclude=["b"])
    assert read_study_json(model_directory)["analysis"]["exclude"] == ["b"]


def test_unit_of_an_added_scan_never_rescales_stored_subjects(model_directory, tmp_path, fit_calls):
    write_mesh(
        scan := tmp_path / "small.ply",
        create_asymmetric_mesh(8).apply_transform(build_affine(np.eye(3) / 10)),
    )
    arguments = (build_shape_model, [scan], model_directory)
    assert_refused(model_directory, OutputError, r"unit of 'a' \(1 mm\)", *arguments, unit="cm")
    assert fit_calls == []
    table = write_text(tmp_path / "t.csv", "scan,scale\nsmall,cm\n")
    assert build_shape_model([scan], model_directory, covariates=table).exit_status == 0
    assert [row["unit"] for row in read_rows(model_directory).values()] == ["mm", "mm", "mm", "cm"]


def test_overwritten_scan_is_refused_until_its_subject_is_dropped(
    linked_model, scans, tmp_path, fit_calls
):
    write_scan(scans["a"], 8)
    arguments = (build_shape_model, [scans["d"], scans["a"]], linked_model)
    assert_refused(linked_model, OutputError, 'has changed.*--drop "a"', *arguments)
    corrections = {"corrections": {"a": ""}}
    assert_refused(
        linked_model, InputError, "has changed", rebuild_shape_model, linked_model, **corrections
    )
    view = shape_session.load_subject(LoadSubject(linked_model, get_revision(linked_model), "a"))
    assert view.scan is None
    assert "has changed" in view.scan_error
    assert fit_calls == []

    assert run_command("model", scans["a"], "--out", linked_model, "--drop", "a") == 0
    assert (fit_calls, read_rows(linked_model)["a"]["age_months"]) == ([{}], "")


def test_drop_removes_a_subjects_files_and_rejects_unknown_or_all_names(model_directory):
    arguments = (rebuild_shape_model, model_directory)
    assert_refused(model_directory, InputError, "no subject 'x' to drop", *arguments, drop="x")
    assert_refused(model_directory, InputError, "would remain", *arguments, drop=["a", "b", "c"])
    assert run_command("rebuild", model_directory, "--drop", "c") == 0
    study = read_study_json(model_directory)
    assert (study["analysis"]["exclude"], list(study["covariates"])) == ([], ["a", "b"])
    assert list(model_directory.rglob("c.*")) == []


def test_other_template_or_weights_need_every_scan_and_keep_corrections(
    model_directory, scans, tmp_path, fit_calls
):
    template = write_scan(tmp_path / "template.ply", 21)
    write_landmarks(tmp_path / "template.mrk.json", {"tip": create_asymmetric_mesh(21).vertices[0]})
    for settings in (
        {"template": template},
        {"template": ""},
        {"weights": get_pretrained_path("trace_pointnet")},
        {"adapt_steps": 1},
    ):
        assert_refused(
            model_directory, OutputError, r"another template, backbone.*2 missing: b, c",
            build_shape_model, [scans["a"], scans["d"]], model_directory, **settings,
        )  # fmt: skip
    assert fit_calls == []
    settings = {"template": template, "template_landmarks": tmp_path / "template.mrk.json"}
    build_shape_model([scans[name] for name in "abc"], model_directory, **settings)
    assert sorted(map(list, fit_calls)) == [[], [], ["tip"]]
    stored = read_stored_model(model_directory)
    assert {each.fitter_id for each in stored.records.values()} == {compute_fitter_id(stored.study)}
    assert stored.study.analysis.exclude == ("c",)


@pytest.mark.parametrize("command", ["model", "rebuild"])
def test_new_fitter_version_refits_every_scan_that_is_still_available(
    linked_model, scans, monkeypatch, fit_calls, command
):
    rebuild_shape_model(linked_model, accept=["c"])
    monkeypatch.setattr("cranioshape.storage.fitter_id.FITTER_VERSION", 99)
    if command == "model":
        assert build_shape_model([scans["d"]], linked_model).exit_status == 0
        assert sorted(map(list, fit_calls)) == [[], [], [], ["tip"]]
    else:
        assert rebuild_shape_model(linked_model, corrections={"a": ""}).exit_status == 0
        assert fit_calls == [{}] * 3
    stored = read_stored_model(linked_model)
    assert {each.fitter_id.version for each in (stored.study, *stored.records.values())} == {99}
    assert not stored.records["c"].is_accepted
    assert not (linked_model / ".resume").exists()


def test_new_fitter_version_never_mixes_with_stored_fits(linked_model, scans, monkeypatch):
    monkeypatch.setattr("cranioshape.storage.fitter_id.FITTER_VERSION", 99)
    scans["b"].unlink()
    arguments = (linked_model, OutputError, "another CranioShape release", build_shape_model)
    assert_refused(*arguments, [scans["d"]], linked_model)
    arguments = (linked_model, InputError, "would not correspond", rebuild_shape_model)
    assert_refused(*arguments, linked_model, corrections={"a": ""})
    assert rebuild_shape_model(linked_model).exit_status == 0


def test_unusable_scans_cost_no_stored_fit_and_are_reported_once(linked_model, scans, tmp_path):
    scans["a"].unlink()
    broken, files = write_text(tmp_path / "broken.ply", "no mesh"), read_files(linked_model)
    unusable = [scans["a"], broken, tmp_path / "typo.ply"]
    result = build_shape_model(unusable, linked_model)
    assert (result.exit_status, len(result.problems)) == (1, 3)
    assert read_files(linked_model) == files

    assert len(build_shape_model([*unusable, scans["d"]], linked_model).problems) == 3
    assert (linked_model / "fits/a.npz").read_bytes() == files["fits/a.npz"]
    assert build_shape_model([scans["d"]], linked_model).problems == []
    assert list(read_rows(linked_model)) == ["a", "b", "c", "broken", "d"]
    assert build_shape_model([write_scan(broken, 8)], linked_model).problems == []
    assert read_rows(linked_model)["broken"]["used"] == "yes"


def test_setting_that_leaves_out_an_earlier_subject_reports_it(model_directory, scans, tmp_path):
    write_mesh(
        tmp_path / "metres.ply",
        create_asymmetric_mesh(8).apply_transform(build_affine(np.eye(3) / 1000)),
    )
    assert build_shape_model([tmp_path / "metres.ply"], model_directory).problems == []
    (problem,) = build_shape_model([scans["d"]], model_directory, keep_size=True).problems
    assert problem.startswith(f"{tmp_path / 'metres.ply'}: left out of the model")


def test_damaged_fit_is_refused_until_its_scan_is_given(model_directory, scans, fit_calls):
    (model_directory / "fits/b.npz").write_text("damaged")
    arguments = (build_shape_model, [scans["d"]], model_directory)
    assert_refused(model_directory, InputError, r"b\.npz.*give the scan of 'b'", *arguments)
    assert build_shape_model([scans["b"]], model_directory).exit_status == 0
    assert (read_rows(model_directory)["b"]["age_months"], len(fit_calls)) == ("5", 1)


def test_interrupted_addition_changes_no_result_and_its_fit_survives_other_runs(
    model_directory, scans, tmp_path, fit_calls, monkeypatch
):
    def interrupt(*_):
        raise KeyboardInterrupt

    files = read_files(model_directory)
    with monkeypatch.context() as patch:
        patch.setattr("cranioshape.jobs.shape_stages.render_model_report", interrupt)
        assert run_command("model", scans["d"], "--out", model_directory) == 130
    assert {n: b for n, b in read_files(model_directory).items() if ".resume" not in n} == files
    for scan in (write_scan(tmp_path / "e.ply", 8), scans["d"]):
        assert run_command("model", scan, "--out", model_directory) == 0
    assert (list(read_rows(model_directory)), len(fit_calls)) == (["a", "b", "c", "e", "d"], 2)
    assert not (model_directory / ".resume").exists()


def test_concurrent_runs_each_add_their_scan_or_are_refused(tmp_path):
    directory, template = tmp_path / "model", RELEASED_DIRECTORY / "model/template.vtp"
    script = (
        "import sys, cranioshape.jobs.model_plan; from cranioshape.cli import main\n"
        "print(flush=True); input(); sys.exit(main())"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    processes = {}
    for seed, name in enumerate("ab"):
        arguments = ("model", write_scan(tmp_path / f"{name}.ply", seed), "--out", directory)
        command = [sys.executable, "-c", script, *arguments, "--template", template]
        processes[name] = subprocess.Popen(command, text=True, **pipes)
    for process in processes.values():
        process.stdout.readline()
    for process in processes.values():
        print(file=process.stdin, flush=True)
    errors = {name: process.communicate(timeout=200)[1] for name, process in processes.items()}
    succeeded = {name for name, process in processes.items() if process.returncode == 0}
    assert set(read_rows(directory)) == succeeded
    assert all("another run is writing" in errors[name] for name in errors.keys() - succeeded)


def test_run_that_waits_for_the_lock_adds_to_the_results_committed_meanwhile(
    model_directory, scans, tmp_path, monkeypatch
):
    lock_type, earlier_scans = staging.FileLock, [write_scan(tmp_path / "e.ply", 8)]

    def finish_other_run_first(path):
        if earlier_scans:
            build_shape_model([earlier_scans.pop()], model_directory)
        return lock_type(path)

    monkeypatch.setattr(staging, "FileLock", finish_other_run_first)
    assert build_shape_model([scans["d"]], model_directory).exit_status == 0
    assert list(read_rows(model_directory)) == ["a", "b", "c", "e", "d"]


def test_rebuild_replaces_its_own_copy_until_that_has_its_own_work(linked_model, scans, tmp_path):
    copy, arguments = tmp_path / "copy", (rebuild_shape_model, linked_model, tmp_path / "copy")
    rebuild_shape_model(linked_model, copy)
    build_shape_model([scans["d"]], linked_model)
    write_landmarks(tmp_path / "b.mrk.json", {"tip": create_asymmetric_mesh(1).vertices[0]})
    for _ in range(2):
        rebuild_shape_model(linked_model, copy, corrections={"b": tmp_path / "b.mrk.json"})
    assert list(read_rows(copy)) == ["a", "b", "c", "d"]
    assert_refused(copy, OutputError, "holds a correction of 'b'", *arguments)
    build_shape_model([write_scan(tmp_path / "e.ply", 8)], copy, drop=["b"])
    assert_refused(copy, OutputError, "holds the subject 'e'", *arguments)


@pytest.mark.parametrize("names", ["b", "abc"])
def test_rebuild_refuses_an_independent_model_of_the_same_scans(
    model_directory, scans, tmp_path, names
):
    other = tmp_path / "other"
    build_shape_model(
        [scans[name] for name in names], other, template=model_directory / "template.vtp"
    )
    arguments = (rebuild_shape_model, model_directory, other)
    assert_refused(other, OutputError, "holds another shape model", *arguments)
