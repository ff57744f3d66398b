import re
import shutil
from functools import partialmethod
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from output_directories import (
    assert_fits_retained,
    copy_released,
    read_files,
    read_rows,
    write_scan,
)
from samples import create_asymmetric_mesh
from scipy.spatial import KDTree

from cranioshape import ShapeModel
from cranioshape.geometry.closest_points import SurfaceLocator
from cranioshape.geometry.transforms import build_affine
from cranioshape.io.landmarks import read_landmarks
from cranioshape.io.meshes import read_mesh, read_point_arrays, write_mesh
from cranioshape.schema.errors import InputError
from cranioshape.storage.fits import read_fit
from cranioshape.storage.group_results import read_group_means, read_regressions
from cranioshape.storage.hashing import hash_file, hash_geometry, hash_values
from cranioshape.storage.model_directory import read_stored_model
from cranioshape.trace.fit import Fit, Fitter
from cranioshape.trace.head_template import load_head_template
from cranioshape.trace.vertex_states import VertexState

pytestmark = pytest.mark.slicer
CACHED_FITS = {}


@pytest.fixture(autouse=True)
def use_in_process_worker(app, monkeypatch):
    """A worker process takes seconds to start, and a report's pictures are not tested here."""
    from slicer_host.in_process_worker import InProcessWorker

    worker, picture = InProcessWorker(), np.zeros((9, 9, 3), np.uint8)
    monkeypatch.setattr("cranioshape.scene.state.get_worker_client", lambda: worker)
    monkeypatch.setattr("cranioshape.reports.shape_renderer.render_meshes", lambda *_: picture)
    for name in ("plot_quality", "plot_points"):
        monkeypatch.setattr(f"cranioshape.reports.shape_model.{name}", lambda *_: "")
    for name in ("plot_intervals", "plot_points", "plot_severities"):
        monkeypatch.setattr(f"cranioshape.reports.findings.{name}", lambda *_: "")


@pytest.fixture(autouse=True)
def fit_calls(monkeypatch):
    """The corrections of each call to the fitter. A custom template's fits are computed once."""
    calls, fit_scan = [], Fitter.fit_scan

    def record_call(fitter, scan, landmarks, *options):
        calls.append(landmarks)
        meshes = (fitter.template.mesh_mm, scan)
        key = hash_values(*map(hash_geometry, meshes), str([landmarks, *options]))
        if key not in CACHED_FITS or fitter.network:
            CACHED_FITS[key] = fit_scan(fitter, scan, landmarks, *options)
        return CACHED_FITS[key]

    monkeypatch.setattr(Fitter, "fit_scan", record_call)
    return calls


def add_model(name, mesh):
    import slicer

    from cranioshape.scene import nodes

    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLModelNode", name)
    node.CreateDefaultDisplayNodes()
    nodes.set_mesh(node, mesh, {})
    return node


@pytest.fixture
def small_panel(app, open_panel, tmp_path):
    """A model of the files a, b and c and the node d, with a template of 162 vertices."""
    import qt
    import slicer

    from cranioshape.scene import nodes

    for seed, name in enumerate("abc", 1):
        write_scan(tmp_path / f"scans/{name}.ply", seed)
    (tmp_path / "table.csv").write_text("scan,group\na,x\nb,x\nc,x\nd,y\n")
    panel, template = open_panel("TRACE"), create_asymmetric_mesh(0)
    points = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLMarkupsFiducialNode")
    nodes.set_control_points(points, {"tip": template.vertices[0], "base": template.vertices[3]})
    panel.ui.scans_directory.currentPath = str(tmp_path / "scans")
    panel.ui.covariates.currentPath = str(tmp_path / "table.csv")
    panel.ui.scan_models.setCheckState(add_model("d", create_asymmetric_mesh(4)), qt.Qt.Checked)
    app.select_node(panel.ui.template, add_model("template", template))
    app.select_node(panel.ui.template_landmarks, points)
    assert not app.click_and_wait(panel, "build")
    assert not panel.ui.stale.visible
    return panel


def list_temporary_scans():
    from cranioshape.scene.shape_inputs import get_scene_scans_directory

    return list(get_scene_scans_directory().rglob("*"))


def read_records(panel):
    return read_stored_model(Path(panel.logic.results.model_directory)).records


def get_stale_text(app, panel):
    panel._next_input_check_s = 0
    assert not app.wait_until_idle(panel)
    return panel.ui.stale_text.text.removeprefix("Out of date. Changed: ")


def drag_landmark(app, panel, label, offset_mm):
    assert not app.click_and_wait(panel, "place_landmarks")
    points = panel.logic.get_node("landmarks")
    index = points.GetControlPointIndexByLabel(label)
    position = np.array(points.GetNthControlPointPositionWorld(index)) + offset_mm
    points.SetNthControlPointPositionWorld(index, *position)


def list_labels(markups):
    return [markups.GetNthControlPointLabel(i) for i in range(markups.GetNumberOfControlPoints())]


def list_subject_items(panel):
    return [panel.ui.subject_list.item(row) for row in range(panel.ui.subject_list.count)]


def select_subject(app, panel, name):
    panel.ui.subject_list.currentRow = [
        item.text().split(":")[0] for item in list_subject_items(panel)
    ].index(name)
    assert not app.wait_until_idle(panel)


def test_build_correct_rebuild_and_score_through_the_widgets(
    app, open_panel, reopen_scene, data_directory, tmp_path
):
    import qt
    import slicer
    from slicer_host.view import View

    from cranioshape.scene import nodes

    cohort, scans = data_directory / "heads/cohort/scans", tmp_path / "scans"
    scans.mkdir()
    for name in ("00_control", "02_metopic", "05_coronal", "06_metopic"):
        shutil.copy(cohort / f"{name}.ply", scans)
    shutil.copy(data_directory / "heads/real/james.obj", scans / "face.obj")
    model = app.logics["Models"].AddModel(str(cohort / "04_control.ply"))
    model.SetName('in "the" scene')
    shift = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLTransformNode")
    shift.SetMatrixTransformToParent(
        slicer.util.vtkMatrixFromArray(build_affine(np.eye(3), (900, 0, 0)))
    )
    model.SetAndObserveTransformNodeID(shift.GetID())
    (tmp_path / "table.csv").write_text("scan,group\n00_control,a\n02_metopic,b\n06_metopic,b\n")

    view, panel = View(app, (300, 300)), open_panel("TRACE")
    ui, logic = panel.ui, panel.logic
    assert app.click_and_wait(panel, "build") == [
        "Choose a folder of scans, or models in the scene."
    ]
    ui.scans_directory.currentPath, ui.covariates.currentPath = (
        str(scans),
        str(tmp_path / "table.csv"),
    )
    ui.scan_models.setCheckState(model, qt.Qt.Checked)
    assert not app.click_and_wait(panel, "build")
    assert ui.summary_text.text.startswith("5 of 6 scans")
    assert list_subject_items(panel)[0].text().startswith("face:")
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    items = [
        hierarchy.GetItemByDataNode(logic.get_node(r))
        for r in ("shape", "table", "scree", "scatter")
    ]
    assert {hierarchy.GetItemName(hierarchy.GetItemParent(item)) for item in items} == {
        "Shape model"
    }
    assert logic.get_node("table").GetNumberOfRows() == 6
    assert logic.get_node("scatter").GetNumberOfPlotSeriesNodes() == 3
    for button in ("show_table", "show_scree", "show_scatter", "report"):
        assert not app.click_and_wait(panel, button)
    assert app.opened_paths.pop() == f"{logic.results.model_directory}/report.html"

    initial_pixels, ui.mode_1.value, ui.mode_2.value = view.render_pixels(), 2.0, -1.0
    stored = ShapeModel.load(f"{logic.results.model_directory}/model.npz")
    np.testing.assert_allclose(
        nodes.get_local_mesh(logic.get_node("shape")).vertices,
        stored.head_mm([2, -1]).vertices,
        atol=1e-3,
    )
    assert (np.abs(view.render_pixels().astype(int) - initial_pixels).max(2) > 20).mean() > 0.05

    for name, scan, mm in (
        ("in _the_ scene", nodes.get_world_mesh(model), 1),
        ("05_coronal", read_mesh(scans / "05_coronal.ply"), 1000),
    ):
        select_subject(app, panel, name)
        assert (
            np.median(
                SurfaceLocator(scan)
                .find_closest(nodes.get_world_mesh(logic.get_node("fit")).vertices)
                .distances
            )
            * mm
            < 0.2
        )
        assert logic.get_node("fit").GetDisplayNode().GetActiveScalarName() == "error_mm"
        red, _, blue = view.render_pixels().transpose(2, 0, 1)
        assert (red < 0.5 * blue).mean() > 0.08  # the blue of a good fit is in view
    ui.subject_map.currentText = "Asymmetry (mm)"
    assert logic.get_node("fit").GetDisplayNode().GetActiveScalarName() == "asymmetry_mm"
    ui.subject_map.currentText = "Vertex state"
    fit_display = logic.get_node("fit").GetDisplayNode()
    assert [fit_display.GetColorNode().GetColorName(state.value) for state in VertexState] == [
        state.name.lower() for state in VertexState
    ]
    fit = read_fit(read_records(panel)["05_coronal"])
    np.testing.assert_array_equal(
        nodes.get_model_arrays(logic.get_node("fit"))[fit_display.GetActiveScalarName()],
        fit.vertex_states,
    )

    # Each of TRACE's stages passes through its stored control points, which are in metres here.
    ui.control_points.checked, control_indices = True, load_head_template().control_indices
    titles = ("Global alignment", "Deformation 1", "Deformation 2")
    for title, controls in zip(titles, fit.stage_controls, strict=True):
        ui.fit_stage.currentText = title
        vertices = nodes.get_local_mesh(logic.get_node("stage")).vertices[control_indices]
        assert np.linalg.norm(vertices[:512] - controls, axis=1).mean() < 0.3e-3
        spheres = nodes.get_local_mesh(logic.get_node("control_points")).vertices
        centres = spheres.reshape(2048, -1, 3).mean(1)
        assert KDTree(vertices).query(centres)[0].max() < 1e-5
        assert not logic.is_visible("fit")
    ui.fit_stage.currentText, ui.control_points.checked = "Final fit", False
    ui.texture.checked = True
    assert not app.wait_until_idle(panel)
    assert ui.caption_text.text.endswith("The scan has no texture.")
    assert logic.is_visible("fit")
    ui.texture.checked = False

    # A landmark that is dragged holds the fit.
    assert "Drag" in app.click_and_wait(panel, "refit")[0]
    assert not app.click_and_wait(panel, "place_landmarks")
    points, index = (
        logic.get_node("landmarks"),
        list(load_head_template().landmarks).index("gnathion"),
    )
    initial_landmarks = dict(nodes.get_control_points(points))
    target = (
        SurfaceLocator(scan)
        .find_closest(
            0.7 * initial_landmarks["gnathion"][None] + 0.3 * initial_landmarks["cheilion_left"]
        )
        .points[0]
    )
    points.SetNthControlPointPositionWorld(index, *(target * (-1, -1, 1)))
    assert not app.click_and_wait(panel, "refit")
    before, after = (
        np.linalg.norm(p["gnathion"] - target)
        for p in (initial_landmarks, logic.results.fitted_landmarks)
    )
    assert after < 0.4 * before
    ui.bare.click()
    assert not app.wait_until_idle(panel)
    assert ui.caption_text.text.startswith("05_coronal (corrected, bare).")
    assert (ui.bare.checked, read_records(panel)["05_coronal"].is_bare) == (True, True)

    # Rebuilding needs no scan.
    shutil.rmtree(scans)
    next(item for item in list_subject_items(panel) if item.text().startswith("02")).setCheckState(
        qt.Qt.Unchecked
    )
    ui.region.currentText = "cranium"
    assert not app.click_and_wait(panel, "rebuild")
    assert ui.summary_text.text.startswith("4 of 6 scans")
    app.dialog_answers.append(tmp_path / "saved")
    assert not app.click_and_wait(panel, "save")

    ui.mode_1.value = 1.5
    view.close()
    reopen_scene()
    assert not app.wait_until_idle(panel)
    assert (ui.region.currentText, ui.mode_1.value) == ("cranium", 1.5)
    assert [node.GetName() for node in ui.scan_models.checkedNodes()] == ['in "the" scene']
    ui.mode_1.value, stored = -2.0, ShapeModel.load(tmp_path / "saved/model.npz")
    np.testing.assert_allclose(
        nodes.get_local_mesh(logic.get_node("shape")).vertices,
        stored.head_mm([-2]).vertices,
        atol=1e-3,
    )

    slicer.mrmlScene.Clear(0)
    assert (ui.region.currentText, list_subject_items(panel), ui.score.enabled) == (
        "whole",
        [],
        False,
    )
    app.dialog_answers.append(tmp_path / "saved")
    assert not app.click_and_wait(panel, "open")
    assert [
        item.checkState() for item in list_subject_items(panel) if item.text().startswith("02")
    ] == [qt.Qt.Unchecked]
    ui.new_scan.currentPath, ui.earlier_scan.currentPath = (
        str(cohort / f"{n}_sagittal.ply") for n in ("07", "03")
    )
    ui.age_months.value, ui.sex.currentText = 6.0, "male"
    assert not app.click_and_wait(panel, "score")
    assert all(
        words in ui.score_text.text
        for words in ("07_sagittal", "Percentile 80", "WHO z", "Changed by")
    )
    assert logic.get_node("fit").GetDisplayNode().GetActiveScalarName() == "deviation_mm"

    saved = (tmp_path / "saved/model.npz").read_bytes()
    ui.keep_size.checked = False
    assert not app.click_and_wait(panel, "rebuild")
    assert (tmp_path / "saved/model.npz").read_bytes() == saved


def test_scene_template_transfers_its_landmarks_to_a_subject(app, open_panel, data_directory):
    import qt
    import slicer

    from benchmarks.femurs import read_annotations
    from cranioshape.scene import nodes

    template, other = (
        app.logics["Models"].AddModel(str(data_directory / f"femur/{n}.ply"))
        for n in ("z001_L", "z009_R")
    )
    consensus = {
        name: {k: np.median(v, 0) for k, v in picks.items()}
        for name, picks in read_annotations(data_directory / "femur").items()
    }
    points = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLMarkupsFiducialNode")
    nodes.set_control_points(points, consensus["z001_L"])
    panel = open_panel("TRACE")
    panel.ui.scan_models.setCheckState(other, qt.Qt.Checked)
    app.select_node(panel.ui.template, template)
    app.select_node(panel.ui.template_landmarks, points)
    assert not app.click_and_wait(panel, "build")
    assert "other side" in list_subject_items(panel)[0].text()
    panel.ui.mirror.checked = True
    assert not app.click_and_wait(panel, "rebuild")
    assert panel.ui.summary_text.text.startswith("1 of 1")
    select_subject(app, panel, "z009_R")
    transferred = panel.logic.results.fitted_landmarks
    assert np.mean([np.linalg.norm(transferred[k] - v) for k, v in consensus["z009_R"].items()]) < 4


def test_settings_change_only_through_user_input(app, open_panel, tmp_path):
    import qt
    import slicer

    panel, scene = open_panel("TRACE"), slicer.mrmlScene
    ui, logic = panel.ui, panel.logic
    for path in ("/earlier.ply", ""):
        ui.earlier_scan.currentPath = path
        assert logic.settings.earlier_scan == path

    first, second = (scene.AddNewNodeByClass("vtkMRMLModelNode") for _ in range(2))
    ui.scan_models.setCheckState(first, qt.Qt.Checked)
    app.select_node(ui.template, second)
    scene.RemoveNode(second)
    app.wait_until_idle(panel)
    assert (logic.get_node("template"), ui.template.currentNode()) == (None, None)

    (tmp_path / "empty.mrml").write_text("<MRML></MRML>")
    scene.SetURL(str(tmp_path / "empty.mrml"))
    assert scene.Import()
    app.wait_until_idle(panel)
    assert logic.get_nodes("scan_models") == list(ui.scan_models.checkedNodes()) == [first]

    (tmp_path / "subjects.csv").write_text("an earlier study")
    ui.output_directory.currentPath = str(tmp_path)
    app.dialog_answers.append(False)
    assert app.click_and_wait(panel, "build") == [f"Add to the results in {tmp_path}?"]


def test_scans_are_added_and_deleted_without_resetting_stored_settings(
    app, open_panel, tmp_path, monkeypatch
):
    # New fits of a custom template then join the released ones.
    monkeypatch.setattr("cranioshape.storage.fitter_id.FITTER_VERSION", 1)
    directory, panel = copy_released("model", tmp_path / "model"), open_panel("TRACE")
    ui, fits = panel.ui, read_files(directory / "fits")
    ui.scans_directory.currentPath = str(write_scan(tmp_path / "week2/d.ply", 8).parent)
    ui.output_directory.currentPath = str(directory)
    app.dialog_answers.append(True)
    app.click_and_wait(panel, "build")
    assert ui.summary_text.text.startswith("3 of 4 scans")
    assert (ui.keep_size.checked, panel.logic.settings.exclude) == (False, ("c",))

    (tmp_path / "week3.csv").write_text("scan,age_months\ne,9\n")
    ui.scans_directory.currentPath = str(write_scan(tmp_path / "week3/e.ply", 9).parent)
    ui.output_directory.currentPath, ui.covariates.currentPath = "", str(tmp_path / "week3.csv")
    assert not app.click_and_wait(panel, "add_scans")
    assert_fits_retained(fits, read_files(directory / "fits"))
    select_subject(app, panel, "d")
    app.dialog_answers.append(True)
    assert app.click_and_wait(panel, "drop_subject") == ["Delete d from the model, with its fit?"]
    ages = {name: row["age_months"] for name, row in read_rows(directory).items()}
    assert ages == {"a": "3", "b": "5", "c": "4", "e": "9"}

    ui.scans_directory.currentPath = str(copy_released("scans", tmp_path / "scans"))
    assert not app.click_and_wait(panel, "add_scans")
    select_subject(app, panel, "a")
    assert read_stored_model(directory).records["a"].corrections
    assert not app.click_and_wait(panel, "clear_correction")
    assert not read_stored_model(directory).records["a"].corrections

    other = copy_released("score", tmp_path / "score")
    app.dialog_answers += [other, True]
    assert "results of `cranioshape score`" in app.click_and_wait(panel, "save")[-1]


def test_demo_directory_is_named_by_content_hash(app, open_panel):
    panel, directories = open_panel("TRACE"), set()
    for _ in range(2):
        assert not app.click_and_wait(panel, "demo")
        directories.add(Path(panel.ui.scans_directory.currentPath))
    (directory,) = directories
    hashes = [hash_file(path) for path in sorted(directory.glob("*.ply"))]
    assert (len(hashes), directory.name) == (5, f"CranioShape demo {hash_values(*hashes)[:8]}")


def test_every_input_marks_the_model_as_out_of_date_and_blocks_exports(app, small_panel, tmp_path):
    panel, ui, logic = small_panel, small_panel.ui, small_panel.logic
    changes = {
        "backbone": ("currentText", "dgcnn", "backbone."),
        "refine": ("checked", False, "refinement."),
        "adapt_steps": ("value", 100, "adaptation."),
        "weights": ("currentPath", "/absent.safetensors", "weights."),
        "region": ("currentText", "face", "region."),
        "reference": ("text", "x", "reference group."),
        "compare": ("text", "site", "group column."),
        "predictors": ("text", "age", "predictors."),
        "adjust": ("text", "site", "adjustments."),
        "unit": ("text", "cm", "unit."),
        "encoding": ("text", "cp1251", "encoding."),
        "keep_size": ("checked", False, "size."),
        "mirror": ("checked", True, "mirroring."),
        "faces": ("checked", True, "faces in reports."),
        "names": ("checked", True, "names in reports."),
    }
    for name, (property_name, value, expected_text) in changes.items():
        widget = getattr(ui, name)
        initial_value = getattr(widget, property_name)
        setattr(widget, property_name, value)
        assert get_stale_text(app, panel) == expected_text
        assert (ui.save.enabled, ui.report.enabled, ui.stale.visible) == (False, False, True)
        with pytest.raises(InputError, match="out of date"):
            logic.save_model(tmp_path / "saved")
        setattr(widget, property_name, initial_value)
        assert (get_stale_text(app, panel), ui.save.enabled) == ("", True)

    (tmp_path / "scans/scene.mrb").write_text("saved beside the scans")
    (tmp_path / "table.csv").write_text("scan,group\na,x\nb,x\nc,y\nd,y\n")
    assert get_stale_text(app, panel) == "covariates file."
    assert not app.click_and_wait(panel, "update_results")
    assert read_rows(Path(logic.results.model_directory))["c"]["group"] == "y"
    ui.covariates.currentPath = ""
    assert not app.click_and_wait(panel, "update_results")
    assert "group" not in read_rows(Path(logic.results.model_directory))["c"]

    # A setting that is edited during a run is neither lost nor taken as applied.
    app.click(ui.rebuild)
    ui.keep_size.checked = False
    assert (get_stale_text(app, panel), ui.keep_size.checked) == ("size.", False)


def test_update_fits_only_changed_scans_and_keeps_the_earlier_directory(
    app, small_panel, fit_calls, tmp_path
):
    from cranioshape.scene import nodes

    panel, logic = small_panel, small_panel.logic
    directory, records = Path(logic.results.model_directory), read_records(panel)
    files = read_files(directory)
    write_scan(tmp_path / "scans/a.ply", 8)
    write_scan(tmp_path / "scans/e.ply", 9)
    (tmp_path / "scans/c.ply").unlink()
    nodes.set_mesh(logic.get_node("scan_models"), create_asymmetric_mesh(10), {})
    assert get_stale_text(app, panel) == "choice of scans, scan files."
    fit_calls.clear()
    assert not app.click_and_wait(panel, "update_results")
    hashes = {name: record.scan_hash for name, record in read_records(panel).items()}
    assert (sorted(hashes), len(fit_calls)) == (["a", "b", "d", "e"], 3)
    assert [hashes[name] == records[name].scan_hash for name in "abd"] == [False, True, False]
    assert (get_stale_text(app, panel), read_files(directory)) == ("", files)
    assert not list_temporary_scans()


def test_score_applies_a_new_reference_group_and_keeps_its_corrections(
    app, small_panel, fit_calls, tmp_path
):
    panel, ui = small_panel, small_panel.ui
    ui.score_section.collapsed = False
    ui.new_scan.currentPath = str(write_scan(tmp_path / "child.ply", 9))
    ui.reference.text = "x"
    assert not app.click_and_wait(panel, "score")
    assert ui.summary_text.text.startswith("3 of 4 scans")
    assert ui.score_text.text.startswith("child. ")

    for label in ("tip", "base"):
        drag_landmark(app, panel, label, 0.5)
        assert not app.click_and_wait(panel, "refit")
    assert set(fit_calls[-1]) == {"tip", "base"}
    ui.reference.text = ""
    assert (ui.score_text.text, ui.show_score_report.enabled) == (
        "Out of date. Changed: reference group.",
        False,
    )
    assert not app.click_and_wait(panel, "update_results")
    assert ui.summary_text.text.startswith("4 of 4 scans")
    assert ui.score_text.text.startswith("child (corrected). ")

    write_scan(tmp_path / "child.ply", 10)
    assert not app.click_and_wait(panel, "score")
    assert (ui.score_text.text[:7], fit_calls[-1]) == ("child. ", {})


def test_corrections_accumulate_across_subjects_and_apply_anywhere(app, small_panel):
    import vtk

    from cranioshape.scene import nodes

    panel, logic = small_panel, small_panel.logic
    for name, label in (("d", "tip"), ("a", "tip"), ("d", "base")):
        select_subject(app, panel, name)
        drag_landmark(app, panel, label, 0.5)
        assert not app.click_and_wait(panel, "refit")
    assert list(read_records(panel)["d"].corrections) == ["tip", "base"]

    mesh = nodes.get_local_mesh(logic.get_node("fit"))
    point = mesh.vertices[100] + 0.4 * mesh.vertex_normals[100]
    assert not app.click_and_wait(panel, "add_points")
    logic.get_node("landmarks").AddControlPoint(vtk.vtkVector3d(*point * (-1, -1, 1)))
    assert not app.click_and_wait(panel, "refit")
    corrections = read_records(panel)["d"].corrections
    assert list(corrections) == ["tip", "base", "vertex_100"]
    np.testing.assert_allclose(corrections["vertex_100"], point)
    marked = [item.text()[0] for item in list_subject_items(panel) if "(corrected)" in item.text()]
    assert sorted(marked) == ["a", "d"]
    assert not list_temporary_scans()


def test_saved_scene_works_without_its_model_directory(app, small_panel, tmp_path, monkeypatch):
    import slicer

    panel, ui, logic = small_panel, small_panel.ui, small_panel.logic
    ui.new_scan.currentPath = str(write_scan(tmp_path / "child.ply", 9))
    assert not app.click_and_wait(panel, "score")
    caption, report_html = ui.score_text.text, Path(logic.results.score_report).read_text("utf-8")
    assert slicer.mrmlScene.WriteToMRB(str(tmp_path / "scene.mrb"))
    ui.reference.text = "x"
    assert not app.click_and_wait(panel, "rebuild")

    def open_saved_scene():
        slicer.mrmlScene.Clear(0)
        assert slicer.mrmlScene.ReadFromMRB(str(tmp_path / "scene.mrb"), False)
        assert get_stale_text(app, panel) == ""

    open_saved_scene()
    assert not app.click_and_wait(panel, "score")
    assert (ui.summary_text.text[:12], ui.score_text.text) == ("4 of 4 scans", caption)

    # On another computer.
    for path in (slicer.app.defaultScenePath, tmp_path / "scans"):
        shutil.rmtree(path)
    (tmp_path / "table.csv").unlink()
    monkeypatch.setattr(slicer.app, "temporaryPath", str(tmp_path / "other"))
    open_saved_scene()
    assert not app.click_and_wait(panel, "show_score_report")
    assert Path(app.opened_paths[-1]).read_text("utf-8") == report_html
    select_subject(app, panel, "a")
    assert logic.is_visible("fit")
    assert ui.show_score_report.enabled
    select_subject(app, panel, "d")
    drag_landmark(app, panel, "tip", 0.5)
    assert not app.click_and_wait(panel, "refit")
    ui.reference.text = "x"
    assert not app.click_and_wait(panel, "score")
    assert ui.summary_text.text.startswith("3 of 4 scans")


def test_modes_side_by_side_with_arrows_and_animation(app, small_panel):
    from cranioshape.scene import nodes

    ui, logic = small_panel.ui, small_panel.logic
    model = ShapeModel.load(f"{logic.results.model_directory}/model.npz")
    ui.selected_mode.value, ui.view_direction.currentText = 2, "Front"
    ui.side_by_side.checked = True
    heads = nodes.get_local_mesh(logic.get_node("mode_row")).vertices.reshape(3, -1, 3)
    for head, score in zip(heads, (-2, 0, 2), strict=True):
        assert np.ptp(head - model.head_mm([0, score]).vertices, axis=0).max() < 1e-3
    assert (heads[:2, :, 0].max(1) < heads[1:, :, 0].min(1)).all()
    assert list_labels(logic.get_node("mode_labels")) == ["-2 SD", "Mean", "+2 SD"]
    assert not logic.is_visible("shape")

    ui.side_by_side.checked, ui.arrows.checked, ui.mode_1.value = False, True, 2.0
    factor = int(re.search(r"Arrows at (\d+) times", ui.shape_text.text)[1])
    deformed = model.head_mm([2]).vertices
    vectors = factor * (deformed - model.mean_mm)
    is_outward = (vectors * model.head_mm([2]).vertex_normals).sum(1) >= 0
    tips = deformed + vectors * is_outward[:, None]
    arrows = nodes.get_local_mesh(logic.get_node("arrows"))
    assert (KDTree(arrows.vertices).query(tips)[0] < 1e-3).sum() > 50

    ui.animate.click()
    shapes = set()

    def record_shape():
        shapes.add(nodes.get_local_mesh(logic.get_node("shape")).vertices.tobytes())
        return len(shapes) > 3

    app.run_until(record_shape, 60)
    ui.animate.click()
    np.testing.assert_allclose(
        nodes.get_local_mesh(logic.get_node("shape")).vertices, deformed, atol=1e-3
    )


def test_charts_gallery_and_list_select_subjects(app, small_panel):
    import qt
    from PySide6 import QtCore, QtTest
    from slicer_host.pythonqt import unwrap

    from cranioshape.io.tables import read_records as read_table
    from cranioshape.scene import nodes

    panel, ui, logic = small_panel, small_panel.ui, small_panel.logic
    directory = Path(logic.results.model_directory)

    def get_plotted_values(role, axis):
        series = logic.get_node(role).GetNthPlotSeriesNode(0)
        name = getattr(series, f"Get{axis}ColumnName")()
        return np.array(series.GetTableNode().GetTable().GetColumnByName(name))

    for role, column, factor in (
        ("compactness", "compactness", 100),
        ("generalisation", "generalisation_mm", 1),
        ("specificity", "specificity_mm", 1),
    ):
        assert not app.click_and_wait(panel, f"show_{role}")
        expected = [factor * float(row[column]) for row in read_table(directory / "quality.csv")]
        np.testing.assert_allclose(get_plotted_values(role, "Y"), expected)

    ui.plot_x_mode.value, ui.plot_y_mode.value = 3, 1
    assert not app.click_and_wait(panel, "show_scatter")
    app.plot_widget.click_point(logic.get_node("scatter").GetNthPlotSeriesNode(0), 2)
    assert not app.wait_until_idle(panel)
    row = read_rows(directory)[logic.results.selected_subject]
    plotted_scores = [get_plotted_values("scatter", axis)[2] for axis in "XY"]
    assert plotted_scores == [float(row["score_3"]), float(row["score_1"])]

    assert not app.click_and_wait(panel, "show_gallery")
    labels, arrays = (
        logic.get_node("gallery_labels"),
        nodes.get_model_arrays(logic.get_node("gallery")),
    )
    names = [label.split()[1] for label in list_labels(labels)]
    errors_mm = [float(read_rows(directory)[name]["fit_error_mm"]) for name in names]
    assert (sorted(names), errors_mm) == (list("abcd"), sorted(errors_mm, reverse=True))
    np.testing.assert_allclose(
        arrays["error_mm"][arrays["subject_index"] == 1],
        read_fit(read_records(panel)[names[1]]).distances,
    )
    label_display = labels.GetDisplayNode()
    label_display.SetActiveControlPoint(3)
    label_display.InvokeEvent(label_display.JumpToPointEvent)
    assert not app.wait_until_idle(panel)
    assert (logic.results.selected_subject, logic.is_visible("gallery")) == (names[3], False)

    # The first click on a tick box counts, even while a subject is loading.
    subject_list = unwrap(ui.subject_list)
    rectangle = subject_list.visualItemRect(subject_list.item(0))
    for x in (rectangle.center().x(), rectangle.left() + 9):
        position = QtCore.QPoint(x, rectangle.center().y())
        QtTest.QTest.mouseClick(subject_list.viewport(), QtCore.Qt.LeftButton, pos=position)
    assert get_stale_text(app, panel) == "ticked subjects."
    assert (logic.settings.exclude, logic.results.selected_subject) == ((names[0],), names[0])
    assert ui.subject_list.item(0).checkState() == qt.Qt.Unchecked


def test_landmark_on_the_mean_reaches_every_subject(app, small_panel, reopen_scene):
    import vtk

    from cranioshape.scene import nodes

    panel, logic = small_panel, small_panel.logic
    assert not app.click_and_wait(panel, "add_landmarks")
    point = nodes.get_local_mesh(logic.get_node("shape")).vertices[77] + 0.1
    logic.get_node("mean_landmarks").AddControlPoint(vtk.vtkVector3d(*point * (-1, -1, 1)), "bump")
    assert get_stale_text(app, panel) == "landmarks."
    assert not app.click_and_wait(panel, "update_results")
    for name, record in read_records(panel).items():
        landmarks = read_landmarks(
            Path(logic.results.model_directory, f"landmarks/{name}.mrk.json")
        )
        np.testing.assert_allclose(landmarks["bump"], read_fit(record).vertices[77])
    reopen_scene()
    assert get_stale_text(app, panel) == ""
    logic.get_node("mean_landmarks").SetNthControlPointLabel(0, "tip")
    assert "built-in landmark" in app.click_and_wait(panel, "rebuild")[0]


def test_flagged_fit_is_accepted_and_a_test_without_a_difference_says_so(app, open_panel, tmp_path):
    panel = open_panel("TRACE")
    ui, logic = panel.ui, panel.logic
    app.dialog_answers.append(copy_released("full_model", tmp_path / "model"))
    assert not app.click_and_wait(panel, "open")
    ui.shape_map.currentText = "post - pre, where significant"
    assert ui.shape_text.text.startswith(
        "No part of the surface differs significantly (the smallest corrected p is 0.49). "
        "post - pre: 3 people, paired"
    )

    select_subject(app, panel, "ring")
    for is_accepted in (True, False):
        ui.accept.click()
        assert not app.wait_until_idle(panel)
        (subject,) = [subject for subject in logic.results.subjects if subject.name == "ring"]
        assert (ui.accept.checked, subject.is_flagged) == (is_accepted, not is_accepted)
        assert read_records(panel)["ring"].is_accepted == is_accepted
    ui.shape_map.currentText = "post - pre, where significant"
    assert ui.shape_text.text.startswith("post - pre: 3 people, paired")
    assert "no result could have been significant" in ui.shape_text.text


def test_table_columns_are_shown_before_building(app, open_panel, tmp_path):
    panel = open_panel("TRACE")
    (tmp_path / "table.csv").write_text("scan,remark\na,x\n")
    panel.ui.scans_directory.currentPath = str(write_scan(tmp_path / "scans/a.ply", 1).parent)
    panel.ui.covariates.currentPath = str(tmp_path / "table.csv")
    assert not app.wait_until_idle(panel)
    panel.ui.columns_table.cellWidget(1, 1).currentText = "group"
    assert panel.logic.settings.column_roles == (("remark", "group"),)
    panel.ui.covariates.currentPath = ""
    assert not app.wait_until_idle(panel)
    assert (panel.logic.settings.column_roles, panel.ui.columns_table.visible) == ((), False)


def test_backbone_and_refinement_are_applied_to_a_ct_in_the_scene(
    app, open_panel, data_directory, fit_calls
):
    import qt
    import slicer

    from cranioshape.geometry.volume import Volume
    from cranioshape.io.volumes import read_volume
    from cranioshape.scene import nodes

    ct, panel = read_volume(data_directory / "ct/head.nrrd"), open_panel("TRACE")
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLScalarVolumeNode", "ct")
    coarse_to_mm = ct.ijk_to_mm @ np.diag([4, 4, 2, 1])
    nodes.set_volume(node, Volume(ct.array_kji[::2, ::4, ::4].copy(), coarse_to_mm))
    panel.ui.scan_models.setCheckState(node, qt.Qt.Checked)
    panel.ui.refine.checked = False
    assert not app.click_and_wait(panel, "build")
    panel.ui.backbone.currentText = "ptv3"
    assert not app.click_and_wait(panel, "rebuild")
    stored = read_stored_model(Path(panel.logic.results.model_directory))
    assert (stored.study.backbone, stored.study.refine, len(fit_calls)) == ("ptv3", False, 2)
    select_subject(app, panel, "ct")
    skin, fit = (nodes.get_local_mesh(panel.logic.get_node(role)) for role in ("scan", "fit"))
    assert np.median(SurfaceLocator(skin).find_closest(fit.vertices).distances) < 3
    assert not list_temporary_scans()


def test_groups_regression_and_export(app, open_panel, reopen_scene, monkeypatch, tmp_path):
    """Group y has a bump, and every shape is stretched along z in proportion to its dose."""
    import slicer

    from cranioshape.scene import nodes

    template, rng = create_asymmetric_mesh(0), np.random.default_rng(0)
    bump = np.exp(-((template.vertices - template.vertices[0]) ** 2).sum(1, keepdims=True) / 15**2)
    (tmp_path / "scans").mkdir()
    rows = ['scan,group,"dose, mg"']
    for index, (dose, group) in enumerate([*product(range(1, 7), "xy"), (3, "y")]):
        offsets_mm = 4 * (group == "y") * bump + rng.normal(0, 0.05, bump.shape)
        vertices = template.vertices * (1, 1, 1 + 0.01 * dose)
        mesh = template.with_vertices(vertices + offsets_mm * template.vertex_normals)
        write_mesh(tmp_path / f"scans/s{index}.ply", mesh)
        rows.append(f"s{index},{group},{dose}")
    (tmp_path / "scans/s12.ply").rename(tmp_path / "new.ply")
    (tmp_path / "table.csv").write_text("\n".join(rows))

    def fit_exactly(fitter, scan, *_):
        vertices, zeros = scan.vertices, np.zeros(len(scan.vertices), np.uint8)
        return Fit(
            vertices, fitter.template.to_frame, 0.0 * zeros, None, zeros, np.empty((0, 0, 3))
        )

    monkeypatch.setattr(Fitter, "fit_scan", fit_exactly)
    panel = open_panel("TRACE")
    ui, logic, directory = panel.ui, panel.logic, tmp_path / "model"
    logic.build_shape_model(
        tmp_path / "scans",
        add_model("template", template),
        covariates=tmp_path / "table.csv",
        predictors=["dose, mg"],
        output_directory=directory,
    )
    reopen_scene()
    assert (get_stale_text(app, panel), ui.predictors.text) == ("", '"dose, mg"')
    assert "100% of 12 people" in ui.summary_text.text
    assert logic.get_node("classification").GetNumberOfRows() == 2
    assert not app.click_and_wait(panel, "show_statistics")

    def get_shown_vertices():
        return nodes.get_local_mesh(logic.get_node("shape")).vertices

    ui.base_shape.currentText = "Mean of group y"
    np.testing.assert_allclose(get_shown_vertices(), read_group_means(directory)["y"], atol=1e-3)
    assert not ui.predictor_value.visible
    ui.base_shape.currentText, (trend,) = "By dose, mg", read_regressions(directory)
    assert (ui.predictor_value.minimum, ui.predictor_value.maximum) == (1, 6)
    np.testing.assert_allclose(get_shown_vertices(), trend.shape_mm, atol=1e-2)
    ui.predictor_value.value = 6
    np.testing.assert_allclose(get_shown_vertices(), trend.predict_shape_mm(6), atol=1e-3)
    low, high = (
        nodes.get_local_mesh(node)
        for node in (logic.create_predicted_shape("dose, mg", 0), logic.get_node("shape"))
    )
    assert high.volume / low.volume == pytest.approx(1.06, abs=0.01)
    assert "dose, mg from 1 to 6" in ui.shape_text.text
    with pytest.raises(InputError, match=r"no group 'z' \(x, y\)"):
        logic.create_group_mean("z")

    app.dialog_answers += [tmp_path / "export"] * 2
    assert not app.click_and_wait(panel, "export_model")
    assert app.opened_paths.pop() == str(tmp_path / "export/report.html")
    assert "choose it as the reference model" in app.click_and_wait(panel, "open")[0]
    slicer.mrmlScene.Clear(0)
    ui.new_scan.currentPath = str(tmp_path / "new.ply")
    ui.reference_model.currentPath = str(tmp_path / "export")
    assert not app.click_and_wait(panel, "score")
    assert re.search(r"Predicted group: y, probability \d+%, severity", ui.score_text.text)
    ui.subject_map.currentText = "Severity as y (SD)"
    fit = logic.get_node("fit")
    severities_sd = nodes.get_model_arrays(fit)[fit.GetDisplayNode().GetActiveScalarName()]
    maps = read_point_arrays(Path(logic.results.score_report).parent / "maps/new.vtp")
    np.testing.assert_array_equal(severities_sd, maps["severity_y"])


def test_visits_are_measured_without_a_model(app, open_panel, reopen_scene, tmp_path):
    import slicer

    from benchmarks.visits import OPERATIONS
    from cranioshape.scene import nodes

    head, panel = load_head_template().mesh_mm, open_panel("TRACE")
    ui, logic = panel.ui, panel.logic
    write_mesh(tmp_path / "before.ply", head.with_vertices(0.9 * head.vertices))
    operated_mm = 0.95 * head.vertices + OPERATIONS["forehead"](head.vertices)
    assert app.click_and_wait(panel, "measure") == ["Choose the scan to measure or score."]
    app.select_node(ui.new_scan_node, add_model("after", head.with_vertices(operated_mm)))
    ui.earlier_scan.currentPath, ui.sex.currentText = str(tmp_path / "before.ply"), "male"
    ui.age_months.value, ui.earlier_age_months.value = 6, 12
    assert "exceeds the age" in app.click_and_wait(panel, "measure")[0]
    ui.age_months.value, ui.earlier_age_months.value = 12, 6
    assert not app.click_and_wait(panel, "measure")
    assert not (ui.score.enabled or ui.show_table.enabled or list_temporary_scans())
    assert "Aligned on the region that did not change" in ui.score_text.text
    fit = logic.get_node("fit")
    arrays, map_name = nodes.get_model_arrays(fit), fit.GetDisplayNode().GetActiveScalarName()
    assert map_name == "change_beyond_growth_mm"
    assert np.nanquantile(arrays[map_name], 0.995) == pytest.approx(11.5, abs=1)
    assert np.nanmax(np.abs(arrays[map_name][head.vertices[:, 1] > 60])) < 0.5
    ui.subject_map.currentText = "Region of the alignment"
    assert slicer.util.getNode(fit.GetDisplayNode().GetColorNodeID()).GetColorName(1) == "used"

    ui.align_on.currentText, ui.region.currentText = "back", "face"
    assert (ui.score_text.text, ui.show_score_report.enabled) == (
        "Out of date. Changed: alignment.",
        False,
    )
    node = ui.new_scan_node.currentNode()
    result = logic.measure_node(node, age_months=12, sex="male")
    assert float(result.table.GetTable().GetColumnByName("height_mm").GetValue(0)) > 90
    assert "change_mm" not in nodes.get_model_arrays(result.fit)

    reopen_scene()
    shutil.rmtree(Path(logic.results.score_report).parent)
    assert not app.click_and_wait(panel, "show_score_report")
    assert "They are no diagnosis" in Path(app.opened_paths.pop()).read_text("utf-8")


def test_documented_script_takes_and_returns_nodes(app, tmp_path, monkeypatch):
    import slicer

    from cranioshape.scene import nodes

    manual = (Path(__file__).parents[2] / "docs/trace-module.md").read_text("utf-8")
    (script,) = re.findall(r"```py\n(.*?)```", manual, re.DOTALL)
    paths = [str(write_scan(tmp_path / f"{name}.ply", seed)) for seed, name in enumerate("abcd", 1)]
    # A small template stands in for the head, which would take seconds for each scan.
    template = add_model("template", create_asymmetric_mesh(0))
    logic_class = app.modules["TRACE"].TRACELogic
    monkeypatch.setattr(
        logic_class,
        "build_shape_model",
        partialmethod(logic_class.build_shape_model, template=template),
    )
    monkeypatch.setattr(slicer.util, "loadModel", app.logics["Models"].AddModel)
    saved = {}
    monkeypatch.setattr(slicer.util, "saveNode", lambda node, path: saved.update({path: node}))
    monkeypatch.setattr("sys.argv", ["model.py", "--", *paths])
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="0"):
        exec(script, {})

    assert list(read_rows(tmp_path / "model")) == ["a", "b", "c"]
    expected = ShapeModel.load(tmp_path / "model/model.npz").head_mm([2]).vertices
    np.testing.assert_allclose(
        nodes.get_local_mesh(saved["mode_1.ply"]).vertices, expected, atol=1e-3
    )
    for path, scan_path in (("first_fit.vtp", paths[0]), ("deviation.vtp", paths[3])):
        vertices = nodes.get_local_mesh(saved[path]).vertices
        assert (
            SurfaceLocator(read_mesh(Path(scan_path))).find_closest(vertices).distances.mean() < 0.2
        )
    assert "deviation_mm" in nodes.get_model_arrays(saved["deviation.vtp"])
    assert saved["score.csv"].GetTable().GetColumnByName("name").GetValue(0) == "d"
