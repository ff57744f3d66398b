import json
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import nrrd
import numpy as np
import pytest
import SimpleITK
import torch
import trimesh
from output_directories import read_rows
from scipy.spatial import KDTree

from cranioshape import (
    InputError,
    OutputError,
    ShapeModel,
    build_shape_model,
    rebuild_shape_model,
    score_scans,
)
from cranioshape.cli import main
from cranioshape.geometry.closest_points import SurfaceLocator
from cranioshape.geometry.mesh import Mesh, dot, normalize_vectors
from cranioshape.geometry.transforms import build_affine, fit_similarity, transform_points
from cranioshape.geometry.volume import Grid
from cranioshape.io.landmarks import read_landmarks, write_landmarks
from cranioshape.io.meshes import read_mesh, read_point_arrays, write_mesh
from cranioshape.jobs.fitting import load_fitter
from cranioshape.reports.shape_renderer import build_face_smoother
from cranioshape.schema.flags import Flag, FlagCode
from cranioshape.shape_model.measures import measure_head
from cranioshape.storage.fits import read_fit, read_scan_record
from cranioshape.storage.model_directory import read_study
from cranioshape.trace.fit import Fitter, HeadFitter
from cranioshape.trace.head_template import load_head_template
from cranioshape.trace.simulated_scans import simulate_scan

MM_PER_UNIT = {"in_mm": 1, "in_cm": 10, "in_m": 1000, "odd_unit": 100}
MODELLED_NAMES = ["in_cm", "in_m", "in_mm"]


def load_stored_network(directory):
    return load_fitter(read_study(directory), torch.device("cpu")).network


class ModelRun(NamedTuple):
    output_directory: Path
    exit_status: int
    rows: dict
    truths: dict


@pytest.fixture(scope="module")
def model_run(tmp_path_factory):
    directory, truths = tmp_path_factory.mktemp("model"), {}
    (directory / "in").mkdir()
    for seed, (name, mm) in enumerate(MM_PER_UNIT.items()):
        scan, truths[name] = (
            mesh.apply_transform(build_affine(np.eye(3) / mm)) for mesh in simulate_scan(seed)
        )
        write_mesh(directory / f"in/{name}.stl", scan)
    head = load_head_template().mesh_mm
    write_mesh(
        directory / "in/face_only.ply", head.select_triangles(head.triangle_centres[:, 1] < -10)
    )
    ring = trimesh.creation.torus(80, 30)
    write_mesh(directory / "in/ring.ply", Mesh(np.array(ring.vertices), np.array(ring.faces)))
    (directory / "in/=broken&.obj").write_text("not a mesh")
    exit_status = main(["model", str(directory / "in"), "--out", str(directory / "out")])
    return ModelRun(directory / "out", exit_status, read_rows(directory / "out"), truths)


@pytest.fixture
def forbid_fitting(monkeypatch):
    monkeypatch.setattr(Fitter, "fit_scan", lambda *_: pytest.fail("a scan was fitted again"))


def test_every_input_has_a_row_and_only_complete_heads_of_known_unit_are_measured(model_run):
    output_directory, exit_status, rows, _ = model_run
    assert exit_status == 3
    assert {n for n, row in rows.items() if row["reason"]} == {
        "face_only",
        "odd_unit",
        "ring",
        "=broken&",
    }
    assert [name for name, row in rows.items() if row["used"] == "yes"] == MODELLED_NAMES
    assert [
        name for name, row in rows.items() if row["score_1"] or row["volume_ml"]
    ] == MODELLED_NAMES
    assert [bool(rows[name]["cephalic_index"]) for name in ("odd_unit", "face_only")] == [
        True,
        False,
    ]
    assert [rows[name]["unit"] for name in MM_PER_UNIT] == ["mm", "cm", "m", ""]
    assert "\n'=broken&," in (output_directory / "subjects.csv").read_text()


@pytest.mark.parametrize("name", MM_PER_UNIT)
def test_fit_and_landmarks_are_in_the_scans_coordinates_and_unit(model_run, name):
    output_directory, _, _, truths = model_run
    fitted, mm = read_mesh(output_directory / f"fitted/{name}.ply"), MM_PER_UNIT[name]
    np.testing.assert_array_equal(fitted.triangles, load_head_template().mesh_mm.triangles)
    assert np.linalg.norm(fitted.vertices - truths[name].vertices, axis=1).mean() * mm < 6
    actual = read_landmarks(output_directory / f"landmarks/{name}.mrk.json")
    expected = load_head_template().interpolate_landmarks(truths[name].vertices)
    assert np.mean([np.linalg.norm(actual[label] - expected[label]) for label in expected]) * mm < 3


def test_aligned_heads_particles_exports_and_the_model_agree(model_run):
    output_directory, _, rows, _ = model_run
    model, exports = ShapeModel.load(output_directory / "model.npz"), output_directory / "exports"
    assert (
        model.names.tolist()
        == sorted(path.stem for path in (output_directory / "aligned").iterdir())
        == MODELLED_NAMES
    )
    project = json.loads((exports / "shapeworks/project.swproj").read_text())["data"]
    for name, scores, entry in zip(MODELLED_NAMES, model.scores, project, strict=True):
        aligned_mm = read_mesh(output_directory / f"aligned/{name}.ply").vertices
        fitted = read_mesh(output_directory / f"fitted/{name}.ply").vertices
        fitted_mm = fitted * MM_PER_UNIT[name]
        rigid = fit_similarity(fitted_mm, aligned_mm, scaling=False)
        np.testing.assert_allclose(transform_points(rigid, fitted_mm), aligned_mm, atol=0.01)
        np.testing.assert_allclose(model.head_mm(scores).vertices, aligned_mm, atol=0.01)
        assert float(rows[name]["score_1"]) == pytest.approx(scores[0], abs=1e-3)
        for path in (
            output_directory / f"particles/{name}.particles",
            exports / "shapeworks" / entry["world_particles_1"],
        ):
            np.testing.assert_allclose(
                np.loadtxt(path), aligned_mm[load_head_template().control_indices], atol=0.01
            )
        assert (exports / "shapeworks" / entry["shape_1"]).samefile(
            output_directory / f"aligned/{name}.ply"
        )
        to_model = SimpleITK.ReadTransform(str(exports / f"transforms/{name}.tfm")).GetInverse()
        assert to_model.TransformPoint(fitted[5].tolist()) == pytest.approx(aligned_mm[5], abs=0.01)


def test_statismo_export_reproduces_the_second_mode(model_run):
    h5py = pytest.importorskip("h5py")
    exports, model = (
        model_run.output_directory / "exports",
        ShapeModel.load(model_run.output_directory / "model.npz"),
    )
    with h5py.File(exports / "statismo.h5") as file:
        second = file["model/pcaBasis"][:, 1] * np.sqrt(file["model/pcaVariance"][1])
        shape_mm = (file["model/mean"][:] + 2 * second).reshape(-1, 3)
        np.testing.assert_array_equal(file["representer/cells"][:].T, model.triangles)
    np.testing.assert_allclose(
        shape_mm, read_mesh(exports / "mode_02_+2sd.ply").vertices, atol=1e-3
    )


@pytest.mark.slicer
def test_slicer_reads_the_slicermorph_landmarks(model_run):
    import slicer

    scene, logic = slicer.vtkMRMLScene(), slicer.vtkSlicerMarkupsLogic()
    logic.SetMRMLScene(scene)
    node = scene.GetNodeByID(
        logic.LoadMarkups(str(model_run.output_directory / "exports/slicermorph/in_m.mrk.json"))
    )
    expected = load_head_template().interpolate_landmarks(
        read_mesh(model_run.output_directory / "aligned/in_m.ply").vertices
    )
    assert node.GetNumberOfControlPoints() == len(expected) + 5
    for index, (label, point_lps) in enumerate(expected.items()):
        assert node.GetNthControlPointLabel(index) == label
        assert node.GetNthControlPointPosition(index) == pytest.approx(
            point_lps * (-1, -1, 1), abs=0.01
        )


def test_report_is_self_contained_and_hides_faces_by_default(model_run, tmp_path, monkeypatch):
    html = (model_run.output_directory / "report.html").read_text(encoding="utf-8")
    assert set(re.findall(r'(?:src|href)="(.{10})', html)) == {"data:image"}
    assert f"Left out: {model_run.rows['=broken&']['report_code']}" in html
    assert not re.search("=broken|face_only|odd_unit|in_cm", html)
    assert html.index("The worst fits") < html.index("Modes of variation") < html.index("<table>")

    template, are_faces_hidden = load_head_template(), []
    smooth_face = build_face_smoother(template)
    nose = template.landmarks["pronasale"][0]
    other = template.mesh_mm.vertices.copy()
    other[nose] += 9
    np.testing.assert_array_equal(smooth_face(other), smooth_face(template.mesh_mm.vertices))

    def record_render(layers, *arguments):
        vertices = layers[0][0].vertices
        are_faces_hidden.append(
            len(vertices) == len(other) and np.allclose(smooth_face(vertices), vertices)
        )
        return np.zeros((9, 9, 3), np.uint8)

    monkeypatch.setattr("cranioshape.reports.shape_renderer.render_meshes", record_render)
    for faces in (False, True):
        are_faces_hidden.clear()
        rebuild_shape_model(model_run.output_directory, tmp_path, faces=faces, names=faces)
        assert set(are_faces_hidden) == {not faces}
    assert "=broken&amp;" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_second_run_and_rebuild_reuse_stored_fits(model_run, tmp_path, forbid_fitting):
    output_directory = shutil.copytree(model_run.output_directory, tmp_path / "out")
    scans = [model_run.output_directory.parent / f"in/{name}.stl" for name in MM_PER_UNIT]
    (tmp_path / "table.csv").write_text("name,scale,age_days,sex\nodd_unit,100,365,F\n")
    assert (
        build_shape_model(scans, output_directory, covariates=tmp_path / "table.csv").exit_status
        == 0
    )
    assert (read_rows(output_directory)["odd_unit"]["unit"], list(read_rows(output_directory))) == (
        "100 mm",
        list(model_run.rows),
    )
    assert read_rows(output_directory)["odd_unit"]["circumference_z"]

    options = [
        "--exclude",
        "in_m",
        "--region",
        "cranium",
        "--drop",
        "face_only",
        "ring",
        "=broken&",
    ]
    assert main(["rebuild", str(output_directory), *options]) == 0
    assert main(["rebuild", str(output_directory), "--no-size"]) == 0
    model = ShapeModel.load(output_directory / "model.npz")
    assert model.names.tolist() == ["in_cm", "in_mm", "odd_unit"]
    assert 2000 < len(model.mean_mm) < 6000
    sizes = [
        np.std(shape - shape.mean(0)) for shape in (model.head_mm(s).vertices for s in model.scores)
    ]
    assert sizes == pytest.approx([sizes[0]] * 3, rel=1e-4)
    assert not (output_directory / "aligned/in_m.ply").exists()


def test_interrupted_run_resumes_from_cached_fits(model_run, tmp_path, monkeypatch):
    scans, fitted, fit_scan = (
        [model_run.output_directory.parent / f"in/{name}.stl" for name in MODELLED_NAMES[:2]],
        [],
        Fitter.fit_scan,
    )
    monkeypatch.setattr(
        Fitter, "fit_scan", lambda *arguments: fitted.append(1) or fit_scan(*arguments)
    )

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("cranioshape.jobs.shape_stages.analyze_and_write_model", interrupt)
        assert main(["model", str(scans[0]), "--out", str(tmp_path)]) == 130
    assert build_shape_model(scans, tmp_path).exit_status == 0
    assert len(fitted) == 2
    assert not (tmp_path / ".resume").exists()


def test_reference_group_defines_the_model_and_right_sided_head_is_mirrored(
    model_run, tmp_path, forbid_fitting
):
    (tmp_path / "table.csv").write_text(
        "name,group,side\nin_cm,Control,R\nin_m,control,L\nin_mm,patient,\n"
    )
    rebuild_shape_model(
        model_run.output_directory,
        tmp_path / "out",
        covariates=tmp_path / "table.csv",
        reference="CONTROL",
    )
    rows = read_rows(tmp_path / "out")
    assert [rows[name]["used"] for name in MODELLED_NAMES] == ["yes", "yes", "scored"]
    assert rows["in_cm"]["cvai"] == model_run.rows["in_cm"]["cvai"]
    before, after = (
        read_mesh(f / "aligned/in_cm.ply").vertices
        for f in (model_run.output_directory, tmp_path / "out")
    )
    mirrored = load_head_template().mirror_vertices(before)
    np.testing.assert_allclose(
        transform_points(fit_similarity(mirrored, after), mirrored), after, atol=0.01
    )
    with pytest.raises(InputError, match="no subject is in the group 'other'"):
        rebuild_shape_model(tmp_path / "out", reference="other")


def test_three_landmarks_correct_a_wrong_pose(model_run, tmp_path, monkeypatch):
    output_directory, _, _, truths = model_run
    upside_down = build_affine(np.diag([1.0, -1, -1]))
    pose = upside_down @ fit_similarity(
        truths["in_mm"].vertices, load_head_template().mesh_mm.vertices
    )
    monkeypatch.setattr(
        HeadFitter, "estimate_pose", lambda *_: (pose, Flag(FlagCode.HEAD_NOT_RECOGNIZED))
    )
    expected = load_head_template().interpolate_landmarks(truths["in_mm"].vertices)
    write_landmarks(
        tmp_path / "p.mrk.json",
        {n: expected[n] for n in ("nasion", "tragion_left", "tragion_right")},
    )
    main(
        [
            "rebuild",
            str(output_directory),
            "--out",
            str(tmp_path / "out"),
            "--correct",
            "in_mm",
            str(tmp_path / "p.mrk.json"),
        ]
    )
    assert read_rows(tmp_path / "out")["in_mm"]["used"] == "yes"
    fitted = read_mesh(tmp_path / "out/fitted/in_mm.ply")
    assert np.linalg.norm(fitted.vertices - truths["in_mm"].vertices, axis=1).mean() < 6

    # Another backbone needs every scan, and fits afresh with the corrections.
    scan, corrected = output_directory.parent / "in/in_mm.stl", tmp_path / "out"
    with pytest.raises(OutputError, match=r"backbone.*5 missing"):
        build_shape_model([scan], corrected, "dgcnn")
    others = [name for name in model_run.rows if name != "in_mm"]
    assert build_shape_model([scan], corrected, "dgcnn", drop=others).problems == []
    monkeypatch.setattr(
        Fitter, "fit_scan", lambda *_: pytest.fail("the stored backbone was not kept")
    )
    assert build_shape_model([scan], corrected).problems == []
    refitted = read_mesh(tmp_path / "out/fitted/in_mm.ply")
    assert 0 < np.linalg.norm(refitted.vertices - fitted.vertices, axis=1).mean() < 3


def test_report_omits_birth_dates_and_unmatched_rows(model_run, tmp_path, capsys):
    table = tmp_path / "clinic.csv"
    table.write_text("scan,dob,date\nin_mm,2023-05-14,2022-11-02\nMRN4471902,2023-01-01,\n")
    main(
        [
            "rebuild",
            str(model_run.output_directory),
            "--out",
            str(tmp_path / "out"),
            "--covariates",
            str(table),
        ]
    )
    html, messages = (tmp_path / "out/report.html").read_text(), capsys.readouterr().err
    assert "Rows of covariates with no scan" in html
    for private_text in ("2023-05-14", "MRN4471902"):
        assert private_text in messages
        assert private_text not in html


def test_two_visits_give_the_change_between_them(model_run, tmp_path):
    head = simulate_scan(9)[1]
    write_mesh(tmp_path / "b_first.ply", head)
    write_mesh(
        tmp_path / "a_second.ply", head.apply_transform(build_affine(1.05 * np.eye(3)[[1, 2, 0]]))
    )
    scans = [str(tmp_path / f"{name}.ply") for name in ("a_second", "b_first")]
    options = [
        "--out",
        str(tmp_path / "out"),
        "--visits",
        "--age-months",
        "48",
        "36",
        "--sex",
        "male",
    ]
    assert main(["score", str(model_run.output_directory), *scans, *options]) == 0
    first, second = (read_rows(tmp_path / "out")[name] for name in ("b_first", "a_second"))
    assert (first["earlier_visit"], second["earlier_visit"]) == ("", "b_first")
    growth_mm = 0.05 * float(first["circumference_mm"])
    assert float(second["circumference_mm_change"]) == pytest.approx(growth_mm, abs=1)
    maps = read_point_arrays(tmp_path / "out/maps/a_second.vtp")
    # The change is NaN only where a scan lacks the surface.
    assert np.isfinite(maps["change_mm"]).mean() > 0.9
    assert 3 < np.nanmedian(maps["change_mm"]) < 5
    assert float(second["percentile_low"]) <= float(second["percentile"]) <= 75
    with pytest.raises(InputError, match="came first"):
        score_scans(model_run.output_directory, [tmp_path], tmp_path / "out", visits=True)
    with pytest.raises(OutputError, match="results of `cranioshape model`"):
        score_scans(model_run.output_directory, scans, model_run.output_directory)


def test_mri_and_point_cloud_of_one_head_give_its_measures(model_run, tmp_path):
    head_mm = load_head_template().mesh_mm
    grid = Grid.from_points(head_mm.vertices[head_mm.vertices[:, 2] > -50], 2.0, 8.0)
    # Over each direction from the centre, the head's radius is that of the nearest vertex.
    points_mm = grid.centres_mm.reshape(-1, 3)
    indices = KDTree(normalize_vectors(head_mm.vertices)).query(normalize_vectors(points_mm))[1]
    depths_mm = dot(head_mm.vertices[indices] - points_mm, head_mm.vertex_normals[indices])
    values = np.interp(depths_mm, (-1, 1, 5, 6, 10, 11), (0, 250, 350, 20, 20, 400))
    values = np.abs(values + np.random.default_rng(0).normal(0, 8, len(values)))
    header = {
        "space": "LPS",
        "space directions": 2 * np.eye(3),
        "space origin": grid.ijk_to_mm[:3, 3],
    }
    nrrd.write(str(tmp_path / "mri.nrrd"), values.reshape(grid.shape_kji), header, index_order="C")
    trimesh.PointCloud(head_mm.vertices).export(tmp_path / "points.ply")
    assert score_scans(model_run.output_directory, [tmp_path], tmp_path / "out").exit_status == 0
    expected = measure_head(head_mm, np.ones(len(head_mm.vertices), bool)).values
    for name in ("mri", "points"):
        row = read_rows(tmp_path / "out")[name]
        for measure, tolerance in (("circumference_mm", 3), ("cephalic_index", 0.7)):
            assert float(row[measure]) == pytest.approx(expected[measure], abs=tolerance)


def test_bare_declaration_is_stored_and_unrefined_fits_never_join_refined_ones(
    model_run, tmp_path, monkeypatch
):
    fit, calls = read_fit(read_scan_record(model_run.output_directory / "fits/in_mm.npz")), []
    assert fit.stage_controls.shape == (3, 512, 3)
    monkeypatch.setattr(Fitter, "fit_scan", lambda *arguments: calls.append(arguments[3:]) or fit)
    monkeypatch.setattr("cranioshape.jobs.shape_stages.render_model_report", lambda *_: {})
    scans = [model_run.output_directory.parent / f"in/{name}.stl" for name in ("in_mm", "in_cm")]
    build_shape_model(scans[:1], tmp_path)
    rebuild_shape_model(tmp_path, bare=["in_mm"])
    with pytest.raises(OutputError, match="refinement"):
        build_shape_model(scans[1:], tmp_path, refine=False)
    assert main(["model", str(scans[0]), "--out", str(tmp_path), "--no-refine"]) == 0
    assert (read_rows(tmp_path)["in_mm"]["review"], read_study(tmp_path).refine) == ("bare", False)
    states = read_point_arrays(tmp_path / "maps/in_mm.vtp")["state"]
    np.testing.assert_array_equal(states, fit.vertex_states)
    rebuild_shape_model(tmp_path, revoke=["in_mm"])
    assert calls == [(False, True), (True, True), (True, False), (False, False)]


def test_modelled_scan_gets_no_percentile_under_another_name(model_run, tmp_path):
    scan = shutil.copy(model_run.output_directory.parent / "in/in_m.stl", tmp_path / "renamed.stl")
    score_scans(model_run.output_directory, [scan], tmp_path / "out")
    assert "among them" in read_rows(tmp_path / "out")["renamed"]["compared_with"]


def test_adaptation_trains_weights_that_the_model_stores(model_run, tmp_path, monkeypatch):
    scan = model_run.output_directory.parent / "in/in_mm.stl"
    assert main(["model", str(scan), "--out", str(tmp_path), "--adapt", "3"]) == 0

    adapted, pretrained = (
        load_stored_network(f).state_dict() for f in (tmp_path, model_run.output_directory)
    )
    assert any(
        (adapted[name] != pretrained[name]).any()
        for name in pretrained
        if name.startswith("stages")
    )
    fitted = read_mesh(tmp_path / "fitted/in_mm.ply")
    assert (
        np.median(SurfaceLocator(model_run.truths["in_mm"]).find_closest(fitted.vertices).distances)
        < 0.1
    )

    weights = read_study(tmp_path).custom_weights_path
    monkeypatch.setattr(
        Fitter, "fit_scan", lambda *_: pytest.fail("the stored weights were not kept")
    )
    for options in (["--adapt", "3"], []):
        assert main(["model", str(scan), "--out", str(tmp_path), *options]) == 0
        assert read_study(tmp_path).custom_weights_path == weights


def test_custom_weights_are_used_and_stored_with_the_model(model_run, tmp_path, capsys):
    from cranioshape.networks.weights import get_pretrained_path

    custom_path = tmp_path / "mine.safetensors"
    custom_path.write_bytes(get_pretrained_path("trace_ptv3").read_bytes())
    command = [
        "model",
        str(model_run.output_directory.parent / "in/in_mm.stl"),
        "--out",
        str(tmp_path / "out"),
    ]
    assert main([*command, "--weights", str(custom_path)]) == 0
    custom_path.unlink()
    saved = read_study(tmp_path / "out")
    assert saved.backbone == "ptv3" and hasattr(
        load_stored_network(tmp_path / "out").backbone, "stem"
    )
    assert main([*command, "--weights", str(get_pretrained_path("flow"))]) == 1
    assert "holds no network that this job can use" in capsys.readouterr().err


def test_run_without_a_readable_scan_writes_nothing(tmp_path, capsys):
    assert main(["model", str(tmp_path / "gone.ply"), "--out", str(tmp_path / "out")]) == 1
    assert capsys.readouterr().err == f"{tmp_path / 'gone.ply'}: does not exist\n"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"backbone": "resnet"}, "backbone must be one of"),
        ({"adapt_steps": -1}, "adapt_steps must be at least 0"),
        ({"region": "nose"}, "region must be"),
        ({"series": "3"}, "no scan is a DICOM directory"),
        ({"mirror": True}, "applies to a custom template"),
        ({"unit": "furlong"}, "'furlong' is neither"),
    ],
)
def test_invalid_setting_raises_input_error(tmp_path, keywords, message):
    with pytest.raises(InputError, match=message):
        build_shape_model([tmp_path / "scan.ply"], tmp_path / "model", **keywords)
