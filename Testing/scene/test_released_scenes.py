"""Scenes that CranioShape 0.4.0 saved must open whole. The implant's meshes are decimated."""

from dataclasses import replace

import numpy as np
import pytest
from output_directories import RELEASED_DIRECTORY, copy_released

from cranioshape import ShapeModel
from cranioshape.schema.flags import Usage
from cranioshape.schema.implant_state import ImplantModuleSettings
from cranioshape.schema.shape_requests import SubjectSummary
from cranioshape.schema.trace_state import TraceSettings

pytestmark = pytest.mark.slicer


@pytest.fixture
def open_scene(app, open_panel):
    def open_module_scene(module_name, file_name):
        import slicer

        panel = open_panel(module_name)
        assert slicer.mrmlScene.ReadFromMRB(str(RELEASED_DIRECTORY / "scenes" / file_name), False)
        assert not app.wait_until_idle(panel)
        return panel

    return open_module_scene


def test_trace_scene_restores_every_setting_result_and_node(app, open_scene, tmp_path):
    from cranioshape.scene import nodes

    panel = open_scene("TRACE", "trace.mrb")
    ui, logic, results = panel.ui, panel.logic, panel.logic.results
    assert logic.settings == TraceSettings(
        device="CPU", scans_directory="/tmp/study/scans", covariates="/tmp/study/table.csv",
        output_directory="/tmp/study/model", backbone="dgcnn",
        weights="/tmp/study/tiny.safetensors", adapt_steps=50, exclude=("g",), region="cranium",
        keep_size=False, reference="pre", compare="stage", unit="mm", mirror=True, faces=True,
        new_scan="/tmp/study/scans/g.ply", earlier_scan="/tmp/study/scans/a.ply", age_months=7.0,
        sex="female", side="left", mode_1=1.5, mode_2=-0.5, shape_map="post - pre",
        subject_map="Deviation (mm)",
    )  # fmt: skip
    assert (ui.scans_directory.currentPath, ui.side.currentText) == ("/tmp/study/scans", "left")
    assert (results.model_directory, results.is_read_only) == ("/tmp/study/model", True)
    assert results.subjects[0] == SubjectSummary(
        "ring", Usage.UNUSED, "the scan shows only 31% of the fitted surface", 2.947, True
    )
    assert results.subjects[1].fit_error_mm is None
    assert results.explained_variance_ratios == pytest.approx((0.967, 0.033), abs=1e-3)
    assert results.difference_labels == ("post - pre", "post - pre, where significant")
    assert results.score_report.endswith("report.html")
    assert list(results.fitted_landmarks) == list(results.initial_landmarks) == ["tip", "base"]
    assert ui.summary_text.text.startswith("3 of 9 scans")
    assert ui.caption_text.text.startswith("d. 0.5 mm from the expected surface")
    assert ui.subject_list.item(ui.subject_list.currentRow).text().startswith("d:")
    assert [node.GetName() for node in ui.scan_models.checkedNodes()] == ["b"]
    assert ui.template.currentNode().GetName() == "template"
    assert ui.template_landmarks.currentNode().GetName() == "template landmarks"
    assert all(map(logic.get_node, ("table", "scree", "scatter", "fit", "scan", "landmarks")))
    assert logic.get_moved_landmarks() == []

    directory = copy_released("full_model", tmp_path / "model")
    ui.mode_1.value = -2.0
    np.testing.assert_allclose(
        nodes.get_local_mesh(logic.get_node("shape")).vertices,
        ShapeModel.load(directory / "model.npz").head_mm([-2, -0.5]).vertices,
        atol=1e-3,
    )
    # The stored revision still identifies the model.
    logic.results = replace(logic.results, model_directory=str(directory))
    logic.select_subject("d")
    assert not app.wait_until_idle(panel)
    assert "Deviation (mm)" in logic.list_subject_maps()


def test_implant_scene_restores_its_part_and_continues_sampling(app, open_scene):
    from cranioshape.scene import nodes

    panel = open_scene("ImplantCompletion", "implant.mrb")
    ui, logic = panel.ui, panel.logic
    assert logic.settings == ImplantModuleSettings(
        device="CPU", label=1, anatomy="mandible", samples=2, seed=5, steps=1, view="Implant",
        sample=2, min_thickness_mm=2.0, clearance_mm=0.5, drainage_spacing_mm=10.0, screw_mm=2.5,
        keep_undercuts=True, mould=True,
    )  # fmt: skip
    assert logic.worker.pid is None  # the part is up to date, so nothing was computed
    assert (ui.bone.currentNode().GetName(), logic.sample_count) == ("jaw", 2)
    assert ui.summary_text.text.startswith("jaw: 1 mandible defect, 8.8 cm³.")
    assert ui.kept_text.text == "Sample 2, seed 5"
    assert "at its thinnest" in ui.part_text.text
    assert nodes.get_local_mesh(logic.get_node("implant")).volume == pytest.approx(8400, rel=0.1)

    assert ui.export_stl.enabled
    assert logic.hash_source_segment() == logic.results.source.mask_hash  # so it is not edited
    ui.mirror.checked = True
    assert (ui.export_stl.enabled, ui.part_text.text) == (False, "Out of date. Changed: mirror.")
    ui.mirror.checked = False

    first_sample_mm = nodes.get_model_arrays(logic.get_node("variance"))["sample_1"].copy()
    for button in ("place_direction", "another"):
        assert not app.click_and_wait(panel, button)
    arrays = nodes.get_model_arrays(logic.get_node("variance"))
    np.testing.assert_array_equal(arrays["sample_1"], first_sample_mm)
    assert logic.sample_count == 3


def test_implant_scene_that_was_saved_out_of_date_is_not_exported(app, open_panel, tmp_path):
    import slicer

    # No panel is open, so the module first sees the scene after this change.
    assert slicer.mrmlScene.ReadFromMRB(str(RELEASED_DIRECTORY / "scenes/implant.mrb"), False)
    bone = slicer.util.getNode("jaw")
    bone.SetOrigin(np.add(bone.GetOrigin(), (5, 0, 0)))
    panel = open_panel("ImplantCompletion")
    app.dialog_answers.append(tmp_path / "part.stl")
    assert "no longer gives this implant" in app.click_and_wait(panel, "export_stl")[0]
    assert not (tmp_path / "part.stl").exists()
