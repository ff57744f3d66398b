"""End-to-end tests on imperfect inputs. Each reader's errors are tested in io/."""

import json
import os
import shutil

import nibabel
import numpy as np
import pytest
import trimesh
from dicom_series import write_series
from samples import create_asymmetric_mesh, create_defective_mandible
from scipy import ndimage

from cranioshape import WeightsError, build_shape_model, make_implants
from cranioshape.atlas.mean_bone import build_mean_bone
from cranioshape.cli import main
from cranioshape.geometry.closest_points import SurfaceLocator
from cranioshape.geometry.mesh import Mesh, concatenate_meshes
from cranioshape.geometry.meshing import extract_isosurface, smooth_mesh
from cranioshape.geometry.overlap import compute_dice
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.geometry.voxelising import voxelise
from cranioshape.io.bones import read_bone_values
from cranioshape.io.files import RAS_TO_LPS
from cranioshape.io.meshes import read_mesh, write_mesh
from cranioshape.io.tables import read_records
from cranioshape.io.volumes import write_mask
from cranioshape.jobs.bone_inputs import read_bone
from cranioshape.jobs.demo import remove_sphere
from cranioshape.networks import weights
from cranioshape.runtime.device import select_device
from cranioshape.trace.simulated_scans import simulate_scan


def resample_mask(grid, mask):
    return Volume(resample_volume(mask, grid).array_kji > 0.5, grid.ijk_to_mm)


def save_nifti(path, values_kji, ijk_to_lps):
    nibabel.save(nibabel.Nifti1Image(values_kji.T, RAS_TO_LPS @ ijk_to_lps), path)
    return path


def add_mesh_defects(mesh):
    """Add a non-manifold edge, a degenerate and a duplicate triangle, and a loose component."""
    a, b, c = mesh.triangles[40]
    vertices = np.r_[mesh.vertices, mesh.vertices[[a]] + 0.5]
    extra_triangles = [[a, b, len(mesh.vertices)], [a, a, c], mesh.triangles[90]]
    loose_component = Mesh(mesh.vertices.max(0) + np.eye(3), np.array([[0, 1, 2]]))
    return concatenate_meshes(
        [Mesh(vertices, np.r_[mesh.triangles, extra_triangles]), loose_component]
    )


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    directory, scan = tmp_path_factory.mktemp("cohort"), simulate_scan(1)[0]
    nan_vertices = scan.vertices.copy()
    nan_vertices[scan.triangles[0]] = np.nan
    meshes = {
        "clean": scan,
        "copy": scan,
        "cut": scan,
        "flawed": add_mesh_defects(scan),
        "metres": simulate_scan(2)[0].apply_transform(build_affine(np.eye(3) / 1000)),
        "nan": scan.with_vertices(nan_vertices),
        "point": scan.with_vertices(0 * scan.vertices),
        "flat": scan.with_vertices(scan.vertices * (1, 1, 0)),
    }
    for name, mesh in meshes.items():
        write_mesh(directory / f"{name}.ply", mesh)
    os.truncate(directory / "cut.ply", 50_000)
    (directory / "._clean.ply").write_bytes(bytes(4096))
    (directory / "table.csv").write_text("scan;group\nmetres;b\ngone;a\nflawed;\nclean;a\n")
    result = build_shape_model(
        [directory], directory / "out", covariates=directory / "table.csv", names=True
    )
    rows = {row["name"]: row for row in read_records(directory / "out/subjects.csv")}
    return (
        directory / "out",
        result,
        rows,
        (directory / "out/report.html").read_text(encoding="utf-8"),
    )


def test_degenerate_truncated_and_nan_scans_are_excluded_with_a_reason(cohort):
    _, result, rows, _ = cohort
    excluded_names = [name for name, row in rows.items() if row["reason"]]
    assert excluded_names == ["copy", "cut", "flat", "nan", "point"]
    assert [name for name, row in rows.items() if row["score_1"]] == ["clean", "flawed", "metres"]
    assert (result.exit_status, len(result.problems)) == (3, 5)


def test_mesh_defects_are_counted_and_do_not_change_measures(cohort):
    clean, defective = cohort[2]["clean"], cohort[2]["flawed"]
    for column in ("loose_pieces", "non_manifold_edges", "flat_triangles", "repeated_triangles"):
        assert int(defective[column]) == int(clean[column]) + 1
    assert float(defective["circumference_mm"]) == pytest.approx(
        float(clean["circumference_mm"]), abs=1
    )


def test_report_states_units_duplicates_unmatched_rows_and_device(cohort):
    output_directory, _, _, report = cohort
    assert "Converted from m to millimetres: metres." in report
    assert "Left out: copy: is a copy of &#39;clean&#39;." in report
    assert "Rows of covariates with no scan: see the run" in report
    notes = json.loads((output_directory / "study.json").read_text())["notes"]
    assert [note["private_text"] for note in notes if note["code"] == "unmatched_rows"] == ["gone"]
    assert f"device: {select_device().type}" in report
    saved_covariates = json.loads((output_directory / "study.json").read_text())["covariates"]
    assert saved_covariates == {
        "metres": {"group": "b"},
        "flawed": {"group": ""},
        "clean": {"group": "a"},
    }


def test_template_mesh_defects_are_logged_before_fitting(tmp_path, caplog):
    write_mesh(tmp_path / "template.ply", add_mesh_defects(create_asymmetric_mesh(0)))
    build_shape_model([tmp_path / "gone.ply"], tmp_path / "out", template=tmp_path / "template.ply")
    assert "loose pieces: 1, non manifold edges: 1, flat triangles: 1" in caplog.messages[0]


def test_thick_tilted_noisy_slices_give_smooth_parts_for_true_defects_only(tmp_path):
    """One defect lies across the midline, and two face each other, so mirroring fills none."""
    intact = bone = build_mean_bone("skull")
    for centre_mm in ((0, 0, 70), (68, 10, 5), (-68, 10, 5)):
        bone = remove_sphere(bone, centre_mm, 24)
    tilt = build_affine([[1, 0, 0], [0, 1, 0], [0, 0.3, 1]]) @ build_affine(
        np.diag([0.9, 0.9, 2.5])
    )
    grid = Grid.create_centred((95, 250, 190), 1).apply_transform(tilt)
    intact, bone = resample_mask(grid, intact), resample_mask(grid, bone)
    noise_kji = np.random.default_rng(0).random(grid.shape_kji)
    scanned_kji = (bone.array_kji & (noise_kji > 0.002)) | (noise_kji > 0.9999)
    path = save_nifti(tmp_path / "ct.nii.gz", scanned_kji.astype(np.uint8), grid.ijk_to_mm)
    assert make_implants([path], tmp_path, samples=1).problems == []

    parts = [read_mesh(path).weld_vertices() for path in (tmp_path / "ct").glob("implant*.stl")]
    assert len(parts) == 3
    filled_kji = voxelise(concatenate_meshes(parts), grid).array_kji
    assert compute_dice(filled_kji, intact.array_kji & ~bone.array_kji) > 0.8
    assert not (filled_kji & scanned_kji & bone.array_kji).any()
    for part in parts:
        solid = trimesh.Trimesh(part.vertices, part.triangles)
        assert (solid.is_volume, solid.euler_number) == (True, 2)  # genus 0, despite the noise
        roughness_mm = (
            SurfaceLocator(smooth_mesh(part, 0.01, 40)).find_closest(part.vertices).distances
        )
        assert np.median(roughness_mm) < 0.06


def test_missing_condyle_is_reconstructed(tmp_path):
    bone, missing = create_defective_mandible()
    intact_kji, (x_mm, _, z_mm) = bone.array_kji | missing.array_kji, bone.grid.centres_mm.T
    condyle_kji = intact_kji & ((x_mm > 0) & (z_mm > 5)).T
    write_mask(tmp_path / "jaw.nrrd", Volume(intact_kji & ~condyle_kji, bone.ijk_to_mm))
    assert make_implants([tmp_path / "jaw.nrrd"], tmp_path, samples=1).reports
    assert (
        compute_dice(read_bone(tmp_path / "jaw/missing_bone.nrrd").mask.array_kji, condyle_kji)
        > 0.6
    )


def test_defective_bone_mesh_in_centimetres_needs_only_unit_option(tmp_path, capsys):
    bone, missing = create_defective_mandible()
    mesh = extract_isosurface(bone)
    open_mesh = Mesh(mesh.vertices / 10, np.r_[mesh.triangles[1:], mesh.triangles[50:60]])
    write_mesh(tmp_path / "jaw.stl", open_mesh)
    arguments = ["implant", str(tmp_path / "jaw.stl"), "--out", str(tmp_path), "--samples", "1"]
    assert main(arguments) == 1
    assert "--unit" in capsys.readouterr().err
    assert main([*arguments, "--unit", "cm"]) == 0
    scale_note, repair_note = json.loads((tmp_path / "jaw/report.json").read_text())["notes"]
    assert "scaled by 10" in scale_note
    assert "holes: 1," in repair_note
    assert "filled with triangles" in repair_note
    assert "repeated triangles: 10" in repair_note
    part = read_mesh(tmp_path / "jaw/implant.stl").weld_vertices()
    assert compute_dice(voxelise(part, missing.grid).array_kji, missing.array_kji) > 0.75

    os.truncate(tmp_path / "jaw.stl", 500)
    assert main(arguments) == 1
    assert "still holds an earlier run" in capsys.readouterr().err


def test_probability_map_is_thresholded_and_wrong_voxel_size_is_reported(tmp_path):
    bone = create_defective_mandible()[0]
    probabilities_kji = ndimage.gaussian_filter(bone.array_kji.astype(np.float32), 0.6)
    loaded_mask = read_bone(
        save_nifti(tmp_path / "soft.nii", probabilities_kji, bone.ijk_to_mm)
    ).mask
    assert compute_dice(loaded_mask.array_kji, bone.array_kji) > 0.99
    for scale in (1e-3, 1e3):
        write_mask(tmp_path / "jaw.nrrd", bone.apply_transform(build_affine(scale * np.eye(3))))
        (problem,) = make_implants([tmp_path / "jaw.nrrd"], tmp_path).problems
        assert "correct its voxel size" in problem


def test_series_of_800_slices_is_read_as_int16(tmp_path):
    hu_kji = np.random.default_rng(0).integers(-1000, 2000, (800, 16, 16), np.int16)
    write_series(tmp_path, Volume(hu_kji, np.diag([1, 1, 0.3, 1])))
    loaded_kji = read_bone_values(tmp_path).array_kji
    assert loaded_kji.dtype == np.int16
    np.testing.assert_array_equal(loaded_kji, hu_kji)


def test_corrupt_byte_in_pretrained_weights_fails_checksum(tmp_path, monkeypatch):
    for name in ("flow.safetensors", "checksums.json"):
        shutil.copy(weights.PRETRAINED_DIRECTORY / name, tmp_path)
    monkeypatch.setattr(weights, "PRETRAINED_DIRECTORY", tmp_path)
    path = weights.get_pretrained_path("flow")
    assert weights.load_arrays(path)[0]
    content = bytearray(path.read_bytes())
    content[-1000] ^= 1
    path.write_bytes(content)
    with pytest.raises(WeightsError, match=r"flow\.safetensors: .*copy it again"):
        weights.load_arrays(path)
