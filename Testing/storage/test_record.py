import json

import numpy as np
import pytest
from output_directories import copy_released, read_files
from samples import create_asymmetric_mesh

from cranioshape import OutputError
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Volume
from cranioshape.storage.hashing import hash_geometry
from cranioshape.storage.implant_record import (
    FILLED_ROLE,
    REFERENCE_ROLE,
    REMOVED_ROLE,
    create_implant_record,
)
from cranioshape.storage.output_directory import open_output_directory
from cranioshape.storage.record import RECORD_FILE, Job, Record, read_record

RECORD = Record(Job.SCORE, {"Zoë": "12ab"}, "34cd")


def write_results(directory, record=RECORD):
    with open_output_directory(directory, record.job) as output:
        (output.staging_directory / "report.html").write_text(record.job)
        output.commit(record)


def test_record_round_trips_with_fixed_keys(tmp_path):
    write_results(tmp_path)
    assert json.loads((tmp_path / RECORD_FILE).read_text()) == {
        "format_version": 1,
        "job": "score",
        "inputs": {"Zoë": "12ab"},
        "model_id": "34cd",
    }
    assert read_record(tmp_path) == RECORD


@pytest.mark.parametrize("job", ["model", "score", "implant"])
def test_released_directory_migrates_to_its_job_with_unknown_inputs(job, tmp_path):
    assert read_record(copy_released(job, tmp_path / job)) == Record(Job(job))


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"format_version": 2}', "has format 2"), ("{", "is damaged"), ("[]", "is damaged")],
)
def test_unreadable_record_is_refused_and_changes_nothing(tmp_path, content, message):
    write_results(tmp_path)
    (tmp_path / RECORD_FILE).write_text(content)
    files = read_files(tmp_path)
    with pytest.raises(OutputError, match=message):
        write_results(tmp_path)
    assert read_files(tmp_path) == files


def test_directory_whose_visible_files_were_deleted_accepts_any_job(tmp_path):
    write_results(tmp_path)
    (tmp_path / "report.html").unlink()
    write_results(tmp_path, Record(Job.MODEL))
    assert read_record(tmp_path) == Record(Job.MODEL)


def test_interrupted_released_implant_swap_archives_the_earlier_patient(tmp_path):
    directory = copy_released("implant", tmp_path / "jaw")
    files = read_files(directory)
    ready = copy_released("implant", directory / ".unfinished/ready")
    (ready / ".cranioshape-source").write_text("0123abcd")
    with open_output_directory(directory, Job.IMPLANT):
        pass
    assert read_files(tmp_path / "jaw_earlier_1") == files
    assert (directory / ".cranioshape-source").read_text() == "0123abcd"


def test_hash_covers_every_voxel_and_the_affine_but_not_a_masks_margin():
    ct_kji = np.full((9, 8, 7), -1000, np.int16)
    original = hash_geometry(Volume(ct_kji, np.eye(4)))
    assert hash_geometry(Volume(np.asfortranarray(ct_kji), np.eye(4) + 1e-9)) == original
    assert hash_geometry(Volume(ct_kji, build_affine(2 * np.eye(3)))) != original
    for index in np.ndindex(9, 2, 2):
        edited_kji = ct_kji.copy()
        edited_kji[index] = 0
        assert hash_geometry(Volume(edited_kji, np.eye(4))) != original

    mask_kji = np.ones((3, 3, 3), bool)
    padded = Volume(np.pad(mask_kji, 2), build_affine(np.eye(3), (-2, -2, -2)))
    assert hash_geometry(padded) == hash_geometry(Volume(mask_kji, np.eye(4)))


def test_implant_record_depends_on_bone_anatomy_regions_and_reference():
    inputs = [
        (create_asymmetric_mesh(0), "skull", {}),
        (create_asymmetric_mesh(1), "skull", {}),
        (create_asymmetric_mesh(0), "mandible", {}),
        (create_asymmetric_mesh(0), "skull", {REMOVED_ROLE: create_asymmetric_mesh(2)}),
        (create_asymmetric_mesh(0), "skull", {REMOVED_ROLE: create_asymmetric_mesh(3)}),
        (create_asymmetric_mesh(0), "skull", {FILLED_ROLE: create_asymmetric_mesh(2)}),
        (create_asymmetric_mesh(0), "skull", {REFERENCE_ROLE: create_asymmetric_mesh(2)}),
        (create_asymmetric_mesh(0), "skull", {REFERENCE_ROLE: "mirror"}),
    ]
    is_equal = [
        [create_implant_record(*a) == create_implant_record(*b) for a in inputs] for b in inputs
    ]
    np.testing.assert_array_equal(is_equal, np.eye(len(inputs)))
