import json

import nrrd
import numpy as np
import pytest
import trimesh
from output_directories import RELEASED_DIRECTORY
from samples import create_defective_mandible
from scipy.spatial.transform import Rotation
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkIOXML import vtkXMLPolyDataReader

from cranioshape import InputError, make_implants
from cranioshape.atlas.mean_bone import build_mean_bone
from cranioshape.cli import main
from cranioshape.geometry.meshing import extract_isosurface
from cranioshape.geometry.overlap import compute_dice
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.geometry.voxelising import voxelise
from cranioshape.io.landmarks import write_landmarks
from cranioshape.io.meshes import read_mesh, write_mesh
from cranioshape.io.volumes import write_mask
from cranioshape.jobs.bone_inputs import read_bone
from cranioshape.jobs.demo import remove_sphere

NAME = "a&b's skull"


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """A skull with two holes, upside down on a sheared, left-handed grid, among bad inputs."""
    directory = tmp_path_factory.mktemp("implant")
    intact = build_mean_bone("skull")
    defective = remove_sphere(remove_sphere(intact, (55, 10, 35), 38), (-35, -45, 45), 20)
    shear = build_affine([[-0.8, 0, 0], [0, 0.8, 0], [0, 0.25, 1.0]])
    grid = Grid((230, 270, 210), shear @ Grid.create_centred((230, 270, 210), 1).ijk_to_mm)
    pose = build_affine(Rotation.from_rotvec([2.8, 0.4, 0]).as_matrix(), [40, -300, 700])
    intact, bone = (
        Volume(resample_volume(v, grid).array_kji > 0.5, pose @ grid.ijk_to_mm)
        for v in (intact, defective)
    )
    (directory / "in").mkdir()
    write_mask(directory / f"in/{NAME}.nrrd", bone)
    write_mask(directory / "in/0 empty.nrrd", Volume(np.zeros((5, 5, 5), bool), np.eye(4)))
    (directory / "in/1 broken.nii.gz").write_bytes(b"not a volume")
    status = main(
        ["implant", str(directory / "in"), "--out", str(directory / "out"), "--samples", "3"]
    )
    return directory, status, bone, intact.array_kji & ~bone.array_kji


def test_invalid_inputs_write_nothing_and_valid_input_writes_every_file(case):
    directory, status, *_ = case
    assert status == 3
    assert [path.name for path in (directory / "out").iterdir()] == [NAME]
    written = {
        p.relative_to(directory / "out" / NAME).as_posix()
        for p in (directory / "out").rglob("[!.]*.*")
    }
    assert written == {
        "missing_bone.nrrd", "implant.stl", "implant_2.stl", "variance.vtp", "report.json",
        "report.html", "samples/01.stl", "samples/02.stl", "samples/03.stl",
        "bone.nrrd", "implant.3mf", "implant_2.3mf", "trial_bone.stl", "trial_bone_2.stl",
    }  # fmt: skip
    report = json.loads((directory / "out" / NAME / "report.json").read_text())
    assert all(check["passed"] for check in report["checks"])
    html = (directory / "out" / NAME / "report.html").read_text(encoding="utf-8")
    assert report["name"] == NAME
    assert f"Implant for {report['code']}<" in html
    assert "s skull" not in html


def test_estimate_lies_on_inputs_grid_and_fills_holes(case):
    directory, _, bone, truth_kji = case
    missing = read_bone(directory / "out" / NAME / "missing_bone.nrrd").mask
    np.testing.assert_allclose(missing.ijk_to_mm, bone.ijk_to_mm)
    assert not (missing.array_kji & bone.array_kji).any()
    assert compute_dice(missing.array_kji, truth_kji) > 0.88


def test_implants_and_samples_reload_as_solids_that_overlay_holes(case):
    directory, _, bone, truth_kji = case
    output_directory = directory / "out" / NAME
    for path in output_directory.rglob("*.stl"):
        reloaded = trimesh.load_mesh(path)
        assert reloaded.is_volume
        assert reloaded.body_count == (2 if path.parent.name == "samples" else 1)
    first, second = (
        voxelise(read_mesh(output_directory / n).weld_vertices(), bone.grid).array_kji
        for n in ("implant.stl", "implant_2.stl")
    )
    assert first.sum() > second.sum()
    assert compute_dice(first | second, truth_kji) > 0.88
    assert (
        compute_dice(
            voxelise(
                read_mesh(output_directory / "samples/01.stl").weld_vertices(), bone.grid
            ).array_kji,
            truth_kji,
        )
        > 0.8
    )


def test_variance_is_zero_at_rim_and_fraction_of_millimetre_elsewhere(case):
    reader = vtkXMLPolyDataReader()
    reader.SetFileName(str(case[0] / "out" / NAME / "variance.vtp"))
    reader.Update()
    std_mm = vtk_to_numpy(reader.GetOutput().GetPointData().GetArray("std_mm"))
    assert std_mm.min() == 0
    assert 0.1 < np.median(std_mm) < 1.5


def test_sample_depends_on_seed_but_not_on_how_many_are_drawn(tmp_path):
    path = tmp_path / "jaw.nrrd"
    write_mask(path, remove_sphere(build_mean_bone("mandible"), (27, -15, -25), 20))

    def draw_first_sample(*options):
        assert main(["implant", str(path), "--out", str(tmp_path), *options]) == 0
        return read_mesh(tmp_path / "jaw/samples/01.stl").vertices

    expected = draw_first_sample("--samples", "3")
    np.testing.assert_allclose(draw_first_sample("--samples", "1"), expected, atol=0.01)
    assert np.abs(draw_first_sample("--samples", "1", "--seed", "1") - expected).max() > 0.2


def test_mandible_mesh_is_recognised_and_bridged(tmp_path):
    intact = build_mean_bone("mandible")
    bone = remove_sphere(intact, (27, -15, -25), 20)
    write_mesh(tmp_path / "jaw.stl", extract_isosurface(bone))
    assert (
        main(["implant", str(tmp_path / "jaw.stl"), "--out", str(tmp_path), "--samples", "1"]) == 0
    )
    assert json.loads((tmp_path / "jaw/report.json").read_text())["anatomy"] == "mandible"
    implant = voxelise(read_mesh(tmp_path / "jaw/implant.stl").weld_vertices(), bone.grid)
    assert compute_dice(implant.array_kji, intact.array_kji & ~bone.array_kji) > 0.8
    braced = trimesh.load_mesh(tmp_path / "jaw/trial_bone.stl")
    assert braced.is_volume
    assert braced.volume > bone.array_kji.sum() * bone.grid.voxel_mm3


def test_every_setting_of_part_reaches_it_from_command(tmp_path):
    write_mask(tmp_path / "skull.nrrd", remove_sphere(build_mean_bone("skull"), (0, 0, 72), 30))
    points_mm = {"holes": (0, 20, 70), "tabs": (34, 0, 62), "through": (0, -5, 75)}
    options = "--thickness 3 --min-thickness 2 --clearance 0.6 --drainage 2.5 --drainage-spacing 10"
    arguments = [*options.split(), "--screw", "1.8", "--direction", "0", "0.1", "1", "--mould"]
    for role, point_mm in points_mm.items():
        write_landmarks(tmp_path / f"{role}.mrk.json", {"one": np.array(point_mm, float)})
        arguments += [f"--{role}", str(tmp_path / f"{role}.mrk.json")]
    assert main(["implant", str(tmp_path / "skull.nrrd"), "--out", str(tmp_path), *arguments]) == 3
    report = json.loads((tmp_path / "skull/report.json").read_text())
    # The point lies several millimetres above the vault of a small hole.
    assert [check["code"] for check in report["checks"] if not check["passed"]] == [
        "points_plausible"
    ]
    (part_report,) = report["implants"]
    assert part_report["thickness_mm"]["median"] == pytest.approx(3, abs=0.2)
    assert part_report["rim_gap_mm"]["median"] == pytest.approx(0.6, abs=0.2)
    assert part_report["insertion"]["outward_direction_lps"] == pytest.approx([0, 0.1, 1], abs=0.01)
    stl, threemf = (trimesh.load_mesh(tmp_path / f"skull/implant.{end}") for end in ("stl", "3mf"))
    assert 1 - stl.euler_number // 2 == part_report["drainage_holes"] + 2 > 6
    assert np.linalg.norm(stl.vertices - points_mm["through"], axis=1).min() < 1.6
    assert threemf.is_volume
    assert threemf.volume == pytest.approx(stl.volume, rel=1e-4)
    assert (tmp_path / "skull/mould_outer.stl").exists()


@pytest.mark.parametrize("option", ["--clearance=5", "--holes=absent.mrk.json", "--steps=0"])
def test_invalid_option_exits_with_status_2(tmp_path, option):
    with pytest.raises(SystemExit, match="2"):
        main(["implant", "skull.nrrd", "--out", str(tmp_path), option])


@pytest.mark.parametrize(
    ("create_bone", "cause"),
    [
        (lambda: build_mean_bone("mandible"), "no defect found"),
        (
            lambda: Volume(np.ones((40, 40, 40), bool), build_affine(4 * np.eye(3))),
            "does not look like",
        ),
    ],
)
def test_unsuitable_bone_gets_one_line_and_no_output(tmp_path, capsys, create_bone, cause):
    write_mask(tmp_path / "bone.nrrd", create_bone())
    assert main(["implant", str(tmp_path / "bone.nrrd"), "--out", str(tmp_path / "out")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"{tmp_path / 'bone.nrrd'}: {cause}")
    assert not (tmp_path / "out").exists()


def test_blocked_part_is_written_and_reported_and_batch_continues(tmp_path, capsys):
    jaw = build_mean_bone("mandible")
    labels_kji = (
        jaw.array_kji + (jaw.array_kji & ~remove_sphere(jaw, (27, -15, -25), 20).array_kji) * 1
    )
    for name in ("blocked", "jaw"):
        nrrd.write(
            str(tmp_path / f"{name}.nrrd"),
            labels_kji.T,
            {"space": "LPS", "space directions": 0.75 * np.eye(3)},
        )
    (tmp_path / "out").mkdir()
    (tmp_path / "out/blocked").write_text("in the way")
    options = ["--segment", "1", "--remove", "2", "--out", str(tmp_path / "out")]
    assert main(["implant", str(tmp_path), *options]) == 3
    assert (tmp_path / "out/jaw/implant.stl").exists()

    capsys.readouterr()
    assert (
        main(["implant", str(tmp_path / "jaw.nrrd"), *options, "--direction", "1", "2", "0"]) == 3
    )
    assert "can be inserted" in capsys.readouterr().err
    assert "too much to remove" in (tmp_path / "out/jaw/report.html").read_text(encoding="utf-8")


def test_removal_file_is_rejected_for_several_bones(tmp_path, capsys):
    assert main(["implant", "a.nrrd", "b.nrrd", "--remove", "c.nrrd", "--out", str(tmp_path)]) == 1
    assert "suit one bone" in capsys.readouterr().err


@pytest.mark.parametrize(
    "keywords",
    [
        {"anatomy": "femur"},
        {"samples": 0},
        {"seed": -1},
        {"steps": 0},
        {"resamplings": 0},
        {"unit": "feet"},
        {"margin_mm": 2},
        {"margin_mm": 101, "remove": "tumour"},
    ],
    ids=str,
)
def test_api_raises_input_error_for_invalid_setting(tmp_path, keywords):
    with pytest.raises(InputError, match=next(iter(keywords)).split("_")[0] + "|feet"):
        make_implants(["skull.nrrd"], tmp_path, **keywords)
    assert not list(tmp_path.iterdir())


def list_key_paths(value, prefix=""):
    if isinstance(value, dict):
        paths = {f"{prefix}/{key}": item for key, item in value.items()}
        return set(paths).union(*(list_key_paths(item, path) for path, item in paths.items()))
    items = value if isinstance(value, list) else []
    return set().union(*(list_key_paths(item, prefix) for item in items))


def test_report_keeps_released_keys_and_check_texts_and_adds_values(tmp_path):
    released = json.loads((RELEASED_DIRECTORY / "implant/report.json").read_bytes())
    write_mask(tmp_path / "jaw.nrrd", create_defective_mandible()[0])
    assert make_implants([tmp_path / "jaw.nrrd"], tmp_path, samples=1).exit_status == 0
    report = json.loads((tmp_path / "jaw/report.json").read_bytes())
    assert list_key_paths(released) <= list_key_paths(report)
    checks = {check["check"]: check for check in report["checks"]}
    assert {check["check"] for check in released["checks"]} <= set(checks)
    assert checks["the bone resembles the mandibles that the model knows"] | {"check": ""} == {
        "check": "",
        "passed": True,
        "code": "matches_atlas",
        "quantity": "atlas_overlap",
        "value": pytest.approx(report["atlas_overlap"], abs=1e-3),
        "limit": 0.42,
    }
