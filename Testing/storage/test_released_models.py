"""Every field that CranioShape 0.4.0 stored for a model must open, and survive a rewrite."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from output_directories import (
    RELEASED_DIRECTORY,
    assert_fits_retained,
    copy_released,
    get_revision,
    read_files,
    read_rows,
    write_scan,
)

from cranioshape import Analysis, InputError, ShapeModel, rebuild_shape_model, score_scans
from cranioshape.io.meshes import read_mesh, write_mesh
from cranioshape.io.tables import read_records
from cranioshape.jobs import shape_session
from cranioshape.schema import notes
from cranioshape.schema.flags import Flag, FlagCode
from cranioshape.schema.notes import Note, NoteCode
from cranioshape.schema.shape_requests import LoadSubject, OpenModel
from cranioshape.shape_model.records import FitterId
from cranioshape.storage.fits import FitStore, read_fit, read_scan_record, write_scan_record
from cranioshape.storage.fitter_id import compute_fitter_id
from cranioshape.storage.model_directory import read_stored_model, read_study
from cranioshape.storage.notes import migrate_note

pytestmark = pytest.mark.usefixtures("skip_pictures")
FULL_MODEL, HEAD_MODEL = RELEASED_DIRECTORY / "full_model", RELEASED_DIRECTORY / "head_model"


def read_json(path):
    return json.loads(path.read_text())


@pytest.fixture(params=["released", "rewritten"])
def directory(request, tmp_path):
    directory = copy_released("full_model", tmp_path / "model")
    if request.param == "rewritten":
        rebuild_shape_model(directory)
    return directory


def test_study_has_every_stored_field(directory):
    study, released = read_study(directory), read_json(FULL_MODEL / "study.json")
    assert study.analysis == Analysis(("g",), "whole", False, "pre", "stage", "mm", True, True)
    assert (study.backbone, study.custom_weights_path) == ("dgcnn", directory / "tiny.safetensors")
    assert list(study.template.landmarks) == ["tip", "base"]
    assert study.covariates == released["covariates"]
    assert [note.message for note in study.notes[:3]] == released["notes"][:3]
    assert study.notes[3].column_names == ("Side L/R", "side")
    assert [note.code for note in study.notes] == [
        NoteCode.UNMATCHED_SCANS,
        NoteCode.UNMATCHED_ROWS,
        NoteCode.AGES_DERIVED,
        NoteCode.UNUSED_COLUMN,
    ]
    assert study.fitter_id == replace(compute_fitter_id(study), version=1)


def test_records_have_every_stored_field(directory):
    stored = read_stored_model(directory)
    records, fits = stored.records, FitStore(stored.records)
    assert list(records) == read_json(FULL_MODEL / "study.json")["subjects"]
    assert {record.fitter_id for record in records.values()} == {stored.study.fitter_id}
    assert (records["a"].path, len(records["a"].scan_hash)) == (Path("/tmp/study/scans/a.ply"), 32)
    assert [name for name, record in records.items() if record.corrections] == ["a"]
    assert records["a"].corrections["tip"].shape == (3,)
    assert (records["broken"].failure[:14], "broken" in fits) == ("cannot be read", False)
    assert list(records["ring"].mesh_defects.values()) == [1, 0, 0, 0, 0]
    assert {name: fit.flag for name, fit in fits.items() if fit.flag} == {
        "ring": Flag(FlagCode.LOW_COVERAGE, 0.31, 0.75)
    }
    assert [name for name, fit in fits.items() if fit.is_mirrored] == ["f"]
    assert_fits_retained(read_files(FULL_MODEL), read_files(directory))


def test_model_file_and_tables_hold_the_released_values(directory):
    with np.load(FULL_MODEL / "model.npz") as released:
        expected = {key: released[key] for key in released if key != "format_version"}
    arrays = vars(ShapeModel.load(directory / "model.npz"))
    assert arrays.keys() == expected.keys()
    for key, values in expected.items():
        if values.dtype.kind == "f":
            np.testing.assert_allclose(arrays[key], values, atol=1e-4, strict=True)
        else:
            np.testing.assert_array_equal(arrays[key], values, strict=True)
    rows = read_rows(directory)
    for name, expected_row in read_rows(FULL_MODEL).items():
        cells = [(column, cell) for column, cell in rows[name].items() if column in expected_row]
        assert cells == list(expected_row.items())
    assert (directory / "quality.csv").read_bytes() == (FULL_MODEL / "quality.csv").read_bytes()
    (row,), (expected_row,) = (read_records(d / "groups.csv") for d in (directory, FULL_MODEL))
    # The description of the method may go on to say that there are too few people.
    assert row.pop("method").startswith(expected_row.pop("method"))
    assert row == expected_row


def test_module_opens_the_model_and_a_subject(directory):
    view = shape_session.open_model(OpenModel(directory))
    assert [subject.name for subject in view.subjects if subject.is_flagged] == ["ring", "broken"]
    assert list(view.shape.differences_mm) == ["post - pre", "post - pre, where significant"]
    subject = shape_session.load_subject(LoadSubject(directory, get_revision(directory), "d"))
    maps = [name for name in subject.fit.maps if not name.startswith("severity_")]
    assert maps == ["error_mm", "deviation_mm", "deviation_sd"]


def test_head_model_has_the_current_template_and_the_released_fitter():
    study = read_study(HEAD_MODEL)
    assert (study.template.is_custom, study.analysis.region) == (False, "cranium")
    assert study.fitter_id == FitterId(
        1, compute_fitter_id(study).template_hash, "df6b99465e894941c4d816c7a5129e23"
    )


def test_report_shows_no_private_text_whatever_the_wording(tmp_path, monkeypatch):
    directory = copy_released("full_model", tmp_path / "model")
    study = read_json(directory / "study.json")
    study["notes"] += [*read_json(HEAD_MODEL / "study.json")["notes"], "Born on 2019-03-07."]
    (directory / "study.json").write_text(json.dumps(study))
    monkeypatch.setitem(notes._MESSAGE_FORMATS, NoteCode.UNMATCHED_ROWS, "{private_text} is unused")
    for _ in range(2):  # from the sentences, and then from their migration
        rebuild_shape_model(directory)
        html = (directory / "report.html").read_text()
        codes = [read_rows(directory)[name]["report_code"] for name in ("broken", "ring")]
        assert f"Scans with no row of covariates: {', '.join(codes)}." in html
        assert "No ages were taken from the dates" in html
        messages = " ".join(note.message for note in read_study(directory).notes)
        for private_text in ("MRN4471902", "2023-05-14", "2019-03-07"):
            assert private_text in messages
            assert private_text not in html


def test_remaining_released_note_migrates():
    assert migrate_note("Missing ages are the days from 'DOB' to 'date'.") == Note(
        NoteCode.MISSING_AGES_DERIVED, column_names=("DOB", "date")
    )


@pytest.mark.parametrize(
    ("sentence", "code"),
    [
        ("no head was recognised with confidence; look at the fit", FlagCode.HEAD_NOT_RECOGNIZED),
        ("the cranium is hidden, as by thick hair or a loose cap", FlagCode.CRANIUM_OCCLUDED),
        ("does not resemble the template; look at the fit", FlagCode.EXCESSIVE_STRAIN),
        ("some other reason", FlagCode.FIT_FAILED),
    ],
)
def test_released_flag_migrates_to_its_code(tmp_path, sentence, code):
    with np.load(FULL_MODEL / "fits/a.npz") as arrays:
        np.savez(tmp_path / "a.npz", **(dict(arrays) | {"problem": sentence}))
    flag = read_fit(read_scan_record(tmp_path / "a.npz")).flag
    assert (flag.code, flag.message) == (code, sentence)


def test_flag_round_trips_with_its_value_and_limit(tmp_path):
    record = read_scan_record(FULL_MODEL / "fits/a.npz")
    fit = replace(read_fit(record), flag=Flag(FlagCode.EXCESSIVE_STRAIN, 0.27, 0.2))
    assert read_fit(write_scan_record(tmp_path / "a.npz", record, fit)).flag == fit.flag


def test_model_whose_template_changed_is_refused(model_directory, tmp_path):
    rebuild_shape_model(model_directory)
    template = read_mesh(model_directory / "template.vtp")
    write_mesh(model_directory / "template.vtp", template.with_vertices(1.01 * template.vertices))
    with pytest.raises(InputError, match="its template has changed"):
        rebuild_shape_model(model_directory)
    with pytest.raises(InputError, match="its template has changed"):
        score_scans(model_directory, [write_scan(tmp_path / "new.ply", 9)], tmp_path / "scored")


def test_scores_from_another_fitter_version_carry_a_note(model_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("cranioshape.storage.fitter_id.FITTER_VERSION", 99)
    score_scans(model_directory, [write_scan(tmp_path / "new.ply", 9)], tmp_path / "scored")
    assert "Build it again for exact scores" in (tmp_path / "scored/report.html").read_text()
    assert "another release" in read_rows(tmp_path / "scored")["new"]["compared_with"]


def test_study_from_a_newer_release_is_refused(model_directory):
    (model_directory / "study.json").write_text('{"format_version": 3}')
    with pytest.raises(InputError, match=r"study\.json: has format 3"):
        read_study(model_directory)
