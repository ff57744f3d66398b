import shutil

import nrrd
import numpy as np
import pytest
from dicom_series import write_series

from cranioshape.geometry.volume import Grid, Volume
from cranioshape.jobs.fitting import read_recorded_scan
from cranioshape.jobs.head_inputs import collect_head_inputs, read_head_scan
from cranioshape.schema.settings import StatedGeometry
from cranioshape.schema.shape_settings import VolumeOptions
from cranioshape.storage.fits import (
    create_scan_record,
    hash_scan,
    read_scan_record,
    write_scan_record,
)

GRID = Grid.create_centred((40, 44, 44), 2.0)


def create_ball_hu(radius_mm):
    depths_mm = radius_mm - np.linalg.norm(GRID.centres_mm, axis=3)
    return Volume(np.interp(depths_mm, (-1, 1), (-1000, 40)), GRID.ijk_to_mm)


def test_dicom_directory_is_one_scan_that_its_content_identifies(tmp_path):
    directories = [tmp_path / "first", tmp_path / "second"]
    for directory, radius_mm in zip(directories, (30, 33), strict=True):
        write_series(directory, create_ball_hu(radius_mm))
    assert list(collect_head_inputs(directories).values()) == directories
    skin_mm, mesh_defects = read_head_scan(directories[0])
    assert np.linalg.norm(skin_mm.vertices, axis=1) == pytest.approx(30, abs=0.5)

    record = create_scan_record(directories[0])
    assert (record.is_volume, mesh_defects) == (True, {})
    assert hash_scan(shutil.copytree(directories[0], tmp_path / "moved")) == record.scan_hash
    assert record.scan_hash not in (
        hash_scan(directories[1]),
        hash_scan(directories[0], VolumeOptions("2")),
    )


def test_stated_geometry_is_stored_with_the_scan_and_noted(tmp_path, caplog):
    path, options = tmp_path / "ball.nrrd", VolumeOptions(None, StatedGeometry(2, "LPS"))
    nrrd.write(str(path), create_ball_hu(30).array_kji)
    write_scan_record(tmp_path / "record.npz", create_scan_record(path, options))
    record = read_scan_record(tmp_path / "record.npz")
    assert np.ptp(read_recorded_scan(record).vertices, axis=0) == pytest.approx(60, abs=1)
    assert record.scan_hash != hash_scan(path)
    assert f"{path}: The voxel size was stated" in caplog.text


def test_equal_detached_headers_of_other_voxels_are_other_scans(tmp_path):
    paths = [tmp_path / name / "head.nhdr" for name in ("first", "second")]
    header = {"space": "LPS", "space directions": np.eye(3), "space origin": np.zeros(3)}
    for path, radius_mm in zip(paths, (30, 33), strict=True):
        path.parent.mkdir()
        nrrd.write(str(path), create_ball_hu(radius_mm).array_kji, header)
    shutil.copy(*paths)
    assert hash_scan(paths[0]) != hash_scan(paths[1])


def test_volume_beside_its_mesh_is_a_scan_only_if_it_is_listed(tmp_path):
    for name in ("a.ply", "a.nrrd", "b.nii.gz"):
        (tmp_path / name).touch()
    assert collect_head_inputs([tmp_path]) == {"a": tmp_path / "a.ply", "b": tmp_path / "b.nii.gz"}
    assert set(collect_head_inputs([tmp_path, tmp_path / "a.nrrd"])) == {"a_ply", "a_nrrd", "b"}
