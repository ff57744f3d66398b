from collections import Counter

import numpy as np
import pytest

from cranioshape.atlas.mean_bone import build_mean_bone
from cranioshape.geometry.mesh import concatenate_meshes
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Volume
from cranioshape.io.meshes import write_mesh
from cranioshape.io.volumes import write_mask
from cranioshape.schema.errors import InputError
from training.medpcfm import datasets
from training.medpcfm.budgets import BUDGETS

MASK_SLICES = {
    "complete_skull": slice(0, 6),
    "defective_skull": slice(0, 4),
    "implant": slice(4, 6),
}


def write_case_mask(directory, mask_type, name):
    mask_kji = np.zeros((8, 5, 5), bool)
    mask_kji[MASK_SLICES[mask_type], 1:4, 1:4] = True
    (directory / mask_type / name).parent.mkdir(parents=True, exist_ok=True)
    write_mask(directory / mask_type / name, Volume(mask_kji, np.eye(4)))


def test_skullfix_is_read_as_published(data_directory):
    (case,) = datasets.list_skull_cases("skullfix", data_directory / "skulls/as_published")
    pair = case.load()
    assert 0.02 < pair.missing.array_kji.sum() / pair.bone.array_kji.sum() < 0.5


def test_skullbreak_is_split_by_skull_without_implant_directory(tmp_path):
    for number in range(19):
        write_case_mask(tmp_path / "train", "complete_skull", f"{number:03}.nrrd")
        for defect_type in ("bilateral", "random_1"):
            write_case_mask(
                tmp_path / "train", "defective_skull", f"{defect_type}/{number:03}.nrrd"
            )
    for mask_type in MASK_SLICES:
        write_case_mask(tmp_path / "test", mask_type, "bilateral/000.nrrd")
    cases = list(datasets.list_skull_cases("skullbreak", tmp_path / "train", tmp_path / "test"))
    assert Counter(case.split for case in cases) == {"train": 34, "validation": 4, "test": 1}
    assert len({(case.name[-3:], case.split) for case in cases[:-1]}) == 19
    assert len({case.name for case in cases}) == 39
    assert [case.load().missing.array_kji.sum() for case in (cases[0], cases[-1])] == [18, 18]


def test_skulls_without_ground_truth_are_logged_as_skipped(tmp_path, caplog):
    for mask_type in MASK_SLICES:
        write_case_mask(tmp_path, mask_type, "000.nrrd")
    assert (
        len(list(datasets.list_skull_cases("skullfix", tmp_path, tmp_path / "defective_skull")))
        == 1
    )
    assert "000.nrrd: skipped" in caplog.text
    with pytest.raises(InputError, match="contains no defective_skull"):
        list(datasets.list_skull_cases("skullfix", tmp_path / "implant"))


def test_mandibles_are_paired_by_pre_and_post_and_unpaired_files_are_logged(
    tmp_path, ellipsoid_mesh, caplog
):
    complete = concatenate_meshes(
        [ellipsoid_mesh, ellipsoid_mesh.apply_transform(build_affine(np.eye(3), (70, 0, 0)))]
    )
    meshes = {
        "H/1/1_Pre.stl": ellipsoid_mesh, "H/1/1_POST.STL": complete,
        "H/1/1_Original.stl": ellipsoid_mesh,
        "pre/2.stl": ellipsoid_mesh, "post/2.stl": complete, "C/3/3 Pre.stl": ellipsoid_mesh,
    }  # fmt: skip
    for name, mesh in meshes.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write_mesh(tmp_path / name, mesh)
    cases = list(datasets.list_mandible_cases(tmp_path, 1.0))
    assert [case.name for case in cases] == ["H_1_1", "2"]
    assert "3 Pre.stl: skipped" in caplog.text
    assert cases[0].load().missing.array_kji.sum() == pytest.approx(ellipsoid_mesh.volume, rel=0.03)


def test_simulated_defect_is_deterministic_and_in_input_coordinates(tmp_path):
    bone = build_mean_bone("mandible").apply_transform(
        build_affine(np.eye(3)[[1, 2, 0]], (100, 0, 0))
    )
    write_mask(tmp_path / "jaw.nrrd", bone)
    (case,) = datasets.list_simulated_cases(tmp_path, BUDGETS["smoke"])
    pair = case.load()
    assert pair.pose[0] == "mandible" and not (pair.bone.array_kji & pair.missing.array_kji).any()
    complete = Volume(pair.bone.array_kji | pair.missing.array_kji, pair.bone.ijk_to_mm)
    np.testing.assert_allclose(
        complete.get_foreground_points_mm().mean(0), bone.get_foreground_points_mm().mean(0), atol=1
    )
    assert pair.missing.array_kji.sum() > 150
    np.testing.assert_array_equal(case.load().missing.array_kji, pair.missing.array_kji)
