"""The tests share one worker, which closing or opening a scene would stop. So `panel` empties the
scene node by node, and the tests of `TestSkull` share one generated result."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import trimesh
from output_directories import copy_released, read_files

from cranioshape.atlas.mean_bone import build_mean_bone
from cranioshape.cli import main
from cranioshape.geometry.closest_points import SurfaceLocator
from cranioshape.geometry.meshing import extract_isosurface
from cranioshape.geometry.overlap import compute_dice
from cranioshape.geometry.transforms import build_affine
from cranioshape.io.files import RAS_TO_LPS
from cranioshape.io.landmarks import read_points
from cranioshape.io.meshes import read_mesh, write_mesh
from cranioshape.io.region_markups import read_markup_region
from cranioshape.io.volumes import read_volume, write_mask
from cranioshape.jobs.demo import remove_sphere
from cranioshape.reports.colours import IMPLANT_SCALES
from cranioshape.schema.errors import InputError
from cranioshape.schema.guide_settings import GUIDE_OPTION_FIELDS
from cranioshape.schema.implant_requests import HeadSegments

pytestmark = pytest.mark.slicer

ROOT = Path(__file__).parents[2]
LEFT_MM, RIGHT_MM = (30, -12, -25), (-30, -12, -25)
EXPORT_BUTTONS = ("export_stl", "export_all", "export_variance")


@pytest.fixture(scope="module")
def app(_application):
    import slicer

    yield _application
    slicer.mrmlScene.Clear(0)


@pytest.fixture(scope="module")
def shared_panel(app):
    panel = app.open_panel(app.modules["ImplantCompletion"])
    yield panel
    panel.cleanup()


def empty_scene(app, panel):
    import slicer

    parameters = panel.logic.get_parameter_node()
    with slicer.util.NodeModify(parameters):
        parameters.UnsetAllParameters()
        parameters.RemoveNodeReferenceIDs(None)
    for node in slicer.util.getNodesByClass("vtkMRMLTransformableNode"):
        slicer.mrmlScene.RemoveNode(node)
    assert not app.wait_until_idle(panel)
    assert not app.dialog_answers


@pytest.fixture
def panel(app, shared_panel):
    yield shared_panel
    empty_scene(app, shared_panel)


@pytest.fixture(scope="module")
def jaw():
    return build_mean_bone("mandible")


def add_mask(name, mask):
    from cranioshape.scene.implant_planning import add_volume_node

    return add_volume_node(name, mask)


def add_transform(node, offset_ras_mm):
    import slicer

    transform = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLTransformNode")
    matrix = slicer.util.vtkMatrixFromArray(build_affine(np.eye(3), offset_ras_mm))
    transform.SetMatrixTransformToParent(matrix)
    node.SetAndObserveTransformNodeID(transform.GetID())


def add_box(centre_lps_mm, size_mm):
    import slicer

    box = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLMarkupsROINode")
    box.SetCenterWorld(RAS_TO_LPS[:3, :3] @ centre_lps_mm)
    box.SetSize(size_mm, size_mm, size_mm)
    return box


def set_points(node, *points_lps_mm):
    from cranioshape.scene import nodes

    nodes.set_control_points(node, {str(n): point for n, point in enumerate(points_lps_mm)})


def get_mesh(panel, role):
    from cranioshape.scene import nodes

    return nodes.get_local_mesh(panel.logic.get_node(role))


def get_array(panel, role, name):
    from cranioshape.scene import nodes

    return nodes.get_model_arrays(panel.logic.get_node(role))[name].copy()


def get_source_mask(logic):
    from cranioshape.scene import nodes

    return nodes.get_segment_mask(logic.get_node("segments"), logic.results.source.segment_id)


def get_first_segment(segmentation):
    from cranioshape.scene import nodes

    return nodes.get_segment_mask(segmentation, segmentation.GetSegmentation().GetNthSegmentID(0))


def get_displayed_vertices(panel):
    assert panel.logic.get_node("sample_model").GetDisplayNode().GetVisibility()
    return get_mesh(panel, "sample_model").vertices


def get_placed_node():
    import slicer

    selection = slicer.mrmlScene.GetNodeByID("vtkMRMLSelectionNodeSingleton")
    return slicer.mrmlScene.GetNodeByID(selection.GetActivePlaceNodeID())


def erase_lower_half(segmentation, segment_id):
    """Edit a segment as the Segment Editor does."""
    from cranioshape.scene import nodes

    image = segmentation.GetBinaryLabelmapInternalRepresentation(segment_id)
    voxels = nodes.from_image(image)
    voxels[: np.median(voxels.nonzero()[0]).astype(int)] = 0
    image.Modified()


def wait_for_part(app, panel):
    """Poll twice, as the samples and the part follow a change one after the other."""
    for _ in range(2):
        assert not app.wait_until_idle(panel)
    assert panel.ui.export_all.enabled
    return get_mesh(panel, "implant")


def export_part(app, panel, path):
    app.dialog_answers.append(path)
    assert not app.click_and_wait(panel, "export_stl")


def assert_out_of_date(app, panel, changed_input, tmp_path):
    ui, logic = panel.ui, panel.logic
    app.run_until(lambda: changed_input in ui.outdated_text.text, timeout_s=30)
    assert ui.outdated.visible
    assert "passed" not in ui.summary_text.text + ui.part_text.text
    assert not any(getattr(ui, name).enabled for name in (*EXPORT_BUTTONS, "keep", "another"))
    assert logic.get_node("implant").GetName().endswith("(out of date)")
    for export in (logic.save_implant, logic.save_results, lambda _: logic.export_variance()):
        with pytest.raises(InputError, match=f"out of date.*{changed_input}"):
            export(tmp_path / "stale.stl")
    assert not logic.worker.is_busy


def count_holes(mesh):
    return 1 - (len(mesh.vertices) - len(mesh.triangles) // 2) // 2


def test_real_skulls_segment_is_completed_under_its_transform(app, panel, data_directory, tmp_path):
    import slicer

    from cranioshape.scene import nodes

    case, ui, logic = data_directory / "skulls/as_published", panel.ui, panel.logic
    labels = app.logics["Volumes"].AddArchetypeVolume(
        str(case / "defective_skull/070.nrrd"), "skull", 1
    )
    bone = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSegmentationNode", "Patient")
    bone.SetReferenceImageGeometryParameterFromVolumeNode(labels)
    bone.GetSegmentation().AddEmptySegment("skin", "Skin")
    app.logics["Segmentations"].ImportLabelmapToSegmentationNode(labels, bone)
    add_transform(bone, (40, 0, 9))
    truth = read_volume(case / "implant/070.nrrd").apply_transform(
        build_affine(np.eye(3), (-40, 0, 9))
    )

    panel.enter()
    assert ui.bone.currentNode() is bone
    assert app.click_and_wait(panel, "generate") == ["Skin: no bone found"]
    ui.segment_list.currentIndex, changed = 1, bone.GetSegmentation().GetMTime()
    assert not app.click_and_wait(panel, "generate")
    assert bone.GetSegmentation().GetMTime() == changed
    estimate = get_source_mask(logic).crop_to_grid(truth.grid)
    assert compute_dice(estimate.array_kji, truth.array_kji > 0) > 0.9
    legend = slicer.vtkSlicerColorLogic.GetColorLegendDisplayNode(logic.get_node("variance"))
    assert legend.GetVisibility()
    assert "mm" in legend.GetTitleText()

    assert not app.click_and_wait(panel, "export_variance")
    volume = nodes.get_world_geometry(slicer.util.getNode("Standard deviation (mm)"), "")
    assert 0.1 < volume.crop_to_grid(truth.grid).array_kji[truth.array_kji > 0].mean() < 3

    erase_lower_half(bone, logic.settings.segment)
    assert_out_of_date(app, panel, "bone", tmp_path)


def test_intact_ct_is_shown_corrected_and_resected_along_a_curve(
    app, panel, data_directory, tmp_path, monkeypatch
):
    from cranioshape.scene import nodes

    ui, logic = panel.ui, panel.logic
    ct = app.logics["Volumes"].AddArchetypeVolume(str(data_directory / "ct/head.nrrd"), "CT", 0)
    app.select_node(ui.bone, ct)
    assert not app.click_and_wait(panel, "generate")
    assert ui.summary_text.text.startswith("CT: no defect found. To plan a resection, click Curve")
    assert logic.get_node("intact").GetDisplayNode().GetVisibility()
    assert logic.get_node("intact_mask").GetSegmentation().GetNumberOfSegments() == 1

    app.click(ui.place_remove_curve)
    assert not logic.worker.is_busy
    curve, bone_mm = get_placed_node(), get_mesh(panel, "intact").vertices
    assert ui.remove.currentNode() is curve
    back_mm, angles_rad = bone_mm[bone_mm[:, 1].argmax()], np.linspace(0, 2 * np.pi, 9)[:8]
    ring_mm = back_mm + np.c_[25 * np.cos(angles_rad), np.full(8, -4), 25 * np.sin(angles_rad)]
    set_points(curve, *ring_mm)

    # The tests of `segment` cover the worker's part, which is slow.
    skull = get_first_segment(logic.get_node("intact_mask"))
    head = HeadSegments({"Skull": skull}, nodes.get_world_geometry(ct, "").grid, (), [])
    with monkeypatch.context() as patch:
        patch.setattr(logic, "submit", lambda _, on_result: on_result(head))
        assert not app.click_and_wait(panel, "segment_ct")
        segments = ui.corrected.currentNode()
        assert ui.corrected_segment_list.currentText == "Skull"
        skull_id = segments.GetSegmentation().GetNthSegmentID(0)
        image = segments.GetBinaryLabelmapInternalRepresentation(skull_id)
        voxels = nodes.from_image(image)
        voxels[: voxels.nonzero()[0].min() + 6] = 0
        image.Modified()
        corrected_mm3, submitted = get_first_segment(segments).foreground_mm3, []
        assert corrected_mm3 < skull.foreground_mm3 - 100
        patch.setattr(logic, "submit", lambda request, _: submitted.append(request))
        logic.save_models(tmp_path)
    assert submitted[0].corrected_masks["Skull"].foreground_mm3 == pytest.approx(corrected_mm3)

    assert not app.click_and_wait(panel, "generate")
    used_min_mm = get_first_segment(logic.get_node("mask")).grid.corners_mm.min(0)
    assert used_min_mm[2] == pytest.approx(skull.grid.corners_mm[:, 2].min() + 6)
    ui.view.currentText = "Height over skin"
    assert logic.get_node("implant").GetDisplayNode().GetActiveScalarName() == "skin_mm"
    assert -25 < np.nanmedian(get_array(panel, "implant", "skin_mm")) < -2
    assert "under today's skin" in ui.part_text.text
    assert np.ptp(get_mesh(panel, "implant").vertices, axis=0)[::2] == pytest.approx(50, abs=6)
    assert logic.get_node("mask").GetSegmentation().GetNumberOfSegments() == 1
    assert not logic.get_node("intact").GetDisplayNode().GetVisibility()

    app.dialog_answers.append(tmp_path / "curve")
    assert not app.click_and_wait(panel, "save_remove")
    saved_mm = [point_mm for _, point_mm in read_points(tmp_path / "curve.mrk.json")]
    np.testing.assert_allclose(saved_mm, ring_mm, atol=1e-3)

    set_points(curve, *(back_mm + 1.2 * (ring_mm - back_mm)))
    assert_out_of_date(app, panel, "region to remove", tmp_path)
    set_points(curve, *ring_mm)
    app.run_until(lambda: ui.export_stl.enabled, timeout_s=30)
    assert logic.get_node("implant").GetName() == "Implant (estimate)"
    erase_lower_half(segments, skull_id)
    assert_out_of_date(app, panel, "corrected bone", tmp_path)


def test_planes_are_updated_replayed_by_the_command_and_opened(app, panel, jaw, tmp_path):
    ui, logic = panel.ui, panel.logic
    bone = add_mask("jaw", jaw)
    app.select_node(ui.bone, bone)
    ui.samples.value = 2
    for y_mm in (-22, 2):
        assert not app.click_and_wait(panel, "place_remove_plane")
        get_placed_node().SetCenterWorld(RAS_TO_LPS[:3, :3] @ (30, y_mm, -22))
        get_placed_node().SetNormalWorld(0, 1, 0)
    assert logic.get_node("intact").GetDisplayNode().GetVisibility()
    with pytest.raises(InputError, match="kerf_mm needs guide=True"):
        logic.update_implant(kerf_mm=2)
    assert not ui.guide_section.visible
    ui.guide.checked, ui.guide_arms_mm.value = True, 0
    assert not app.click_and_wait(panel, "generate")
    vertices_mm = get_mesh(panel, "implant").vertices
    assert vertices_mm[:, 0].min() > 0
    assert np.quantile(vertices_mm[:, 1], [0.02, 0.98]) == pytest.approx([-22, 2], abs=1.5)
    assert re.search(r"It replaces 2\d mm of bone", ui.part_text.text)
    assert [guide.is_closed for guide in get_mesh(panel, "guides").split_components()] == [True] * 2

    # The kerf comes out of the resected piece, so the part stays.
    part, piece_mm = logic.get_node("implant").GetPolyData(), get_mesh(panel, "resected").vertices
    ui.kerf_mm.value = 2
    assert not ui.export_all.enabled
    wait_for_part(app, panel)
    shortened_mm = get_mesh(panel, "resected").vertices
    assert np.ptp(piece_mm[:, 1]) - np.ptp(shortened_mm[:, 1]) == pytest.approx(2, abs=0.3)
    assert logic.get_node("implant").GetPolyData() is part
    assert logic.get_node("guides").GetDisplayNode().GetVisibility()

    ui.view.currentText = "Restored mandible"
    wait_for_part(app, panel)
    (restored,) = get_mesh(panel, "restored").split_components()
    assert restored.volume == pytest.approx(jaw.foreground_mm3, rel=0.05)
    visibilities = [
        logic.get_node(role).GetDisplayNode().GetVisibility()
        for role in ("restored", "context", "guides")
    ]
    assert visibilities == [True, False, False]
    ui.guide.checked = False
    assert_out_of_date(app, panel, "cutting guide", tmp_path)

    add_transform(bone, (0, 0, 1))
    assert_out_of_date(app, panel, "bone", tmp_path)
    bone.SetAndObserveTransformNodeID(None)
    ui.margin_mm.value = 3
    assert_out_of_date(app, panel, "margin", tmp_path)
    assert not app.click_and_wait(panel, "update_results")
    assert not ui.outdated.visible
    widened = get_mesh(panel, "implant")
    assert np.quantile(widened.vertices[:, 1], [0.02, 0.98]) == pytest.approx([-25, 5], abs=2)
    variance_mm = get_mesh(panel, "variance").vertices

    app.dialog_answers.append(tmp_path / "planes.mrk.json")
    assert not app.click_and_wait(panel, "save_remove")
    write_mask(tmp_path / "jaw.nrrd", jaw)
    options = {
        "--out": tmp_path, "--remove": tmp_path / "planes.mrk.json", "--margin": 3, "--samples": 2,
        "--seed": 4, "--use-sample": 2, "--clearance": 0.5, "--crest": 3, "--material": "peek",
    }  # fmt: skip
    arguments = [tmp_path / "jaw.nrrd", *(item for pair in options.items() for item in pair)]
    assert main(["implant", *map(str, arguments)]) == 0
    np.testing.assert_allclose(
        read_mesh(tmp_path / "jaw/variance.vtp").vertices, variance_mm, atol=0.01
    )

    # Another patient's bone is selected, so the result's own is loaded.
    empty_scene(app, panel)
    app.select_node(ui.bone, add_mask("other", remove_sphere(jaw, RIGHT_MM, 17)))
    app.dialog_answers += [tmp_path, tmp_path / "jaw"]
    assert "holds no report.json" in app.click_and_wait(panel, "open_result")[0]
    assert not app.click_and_wait(panel, "open_result")
    assert ui.bone.currentNode().GetName() == "jaw"
    assert (ui.kept_text.text, ui.clearance_mm.value) == ("Stored sample 2", 0.5)
    assert (ui.seed.value, logic.sample_count) == (4, 2)
    assert (ui.crest_mm.value, ui.material.currentText) == (3, "peek")
    expected = read_mesh(tmp_path / "jaw/implant.stl")
    assert wait_for_part(app, panel).volume == pytest.approx(expected.volume, rel=0.01)
    assert not app.click_and_wait(panel, "another")
    assert logic.sample_count == 3

    report = json.loads((tmp_path / "jaw/report.json").read_text())
    report["checks"].append({"code": "clears_metal", "passed": True})
    (tmp_path / "jaw/report.json").write_text(json.dumps(report))
    app.select_node(ui.bone, None)
    app.dialog_answers.append(tmp_path / "jaw")
    assert "need more than bone.nrrd" in app.click_and_wait(panel, "open_result")[0]


def test_point_or_region_chooses_between_defects(app, panel, jaw, tmp_path):
    import slicer

    bone = remove_sphere(remove_sphere(jaw, LEFT_MM, 17), RIGHT_MM, 15)
    write_mesh(tmp_path / "jaw.stl", extract_isosurface(bone))
    write_mask(tmp_path / "jaw.nrrd", bone)
    ui, logic = panel.ui, panel.logic

    def generate_and_list_sides():
        assert not app.click_and_wait(panel, "generate")
        components = get_mesh(panel, "implant").split_components()
        return [np.sign(component.vertices[:, 0].mean()) for component in components]

    app.select_node(ui.bone, app.logics["Models"].AddModel(str(tmp_path / "jaw.stl")))
    assert generate_and_list_sides() == [1, -1]
    export_part(app, panel, tmp_path / "part.stl")
    assert sorted(path.name for path in tmp_path.glob("part*")) == ["part.stl", "part_2.stl"]
    app.dialog_answers.append(tmp_path / "part")
    assert "part.stl: is in the way" in app.click_and_wait(panel, "export_stl")[0]

    first, earlier = logic.get_node("bone"), logic.get_node("variance")
    assert not app.click_and_wait(panel, "place_direction")
    assert ui.summary_text.text.startswith("jaw: ")
    second = app.logics["Volumes"].AddArchetypeVolume(str(tmp_path / "jaw.nrrd"), "mask", 0)
    app.select_node(ui.bone, second)
    assert "another bone" in ui.part_text.text
    assert not any(button.enabled for button in (ui.export_stl, ui.export_all, ui.another))
    with pytest.raises(InputError, match="another bone"):
        logic.export_parts(tmp_path / "part.stl")
    app.select_node(ui.bone, first)
    assert ui.export_stl.enabled
    app.select_node(ui.bone, second)
    slicer.mrmlScene.RemoveNode(first)

    point = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLMarkupsFiducialNode")
    set_points(point, RIGHT_MM)
    app.select_node(ui.defect, point)
    assert generate_and_list_sides() == [-1]
    assert logic.get_node("direction") is None
    assert earlier.GetScene()
    assert not earlier.GetDisplayNode().GetVisibility()

    region = add_box(LEFT_MM, 30)
    app.select_node(ui.defect, region)
    assert generate_and_list_sides() == [1]
    region.SetCenter(0, 0, 500)
    assert app.click_and_wait(panel, "generate") == ["mask: no defect found in the region"]
    assert_out_of_date(app, panel, "defect", tmp_path)


def test_box_fills_one_defect_with_shape_of_earlier_scan(app, panel, jaw):
    ui, logic = panel.ui, panel.logic
    left_cut = remove_sphere(jaw, LEFT_MM, 17)
    app.select_node(ui.bone, add_mask("jaw", remove_sphere(left_cut, RIGHT_MM, 17)))
    before = jaw.apply_transform(build_affine(np.eye(3), (20, -50, 70)))
    app.select_node(ui.reference, add_mask("before", before))
    app.select_node(ui.fill, add_box(LEFT_MM, 44))
    ui.mirror.checked = True
    assert "not both" in app.click_and_wait(panel, "generate")[0]
    ui.mirror.checked = False
    assert not app.click_and_wait(panel, "generate")
    estimate = get_source_mask(logic).crop_to_grid(jaw.grid)
    assert compute_dice(estimate.array_kji, jaw.array_kji & ~left_cut.array_kji) > 0.95

    # Every setting but those of the display, the device and the export is an input of some stage.
    settings = logic.settings
    ignored = {"device", "view", "sample", "tolerance_mm", "outlines", "mould", "margin_mm"}
    ignored |= {"material", "names"}
    stages = ("estimate", "variance map", "part", "cutting guide")
    hashes = list(map(logic.hash_inputs, stages))
    for name, value in vars(settings).items():
        if name not in ignored and not re.fullmatch(r"mode_\d|.*segment", name):
            other = not value if isinstance(value, bool) else value + type(value)(1)
            logic.settings = replace(settings, **{name: other})
            assert list(map(logic.hash_inputs, stages)) != hashes, name
            if name not in GUIDE_OPTION_FIELDS:
                assert not all(map(logic.is_current, ("variance map", "part"))), name
    logic.settings = settings


def test_panel_resets_and_hides_the_settings_that_an_edge_cannot_have(panel):
    ui, logic = panel.ui, panel.logic
    assert not any(widget.visible for widget in (ui.overlap_mm, ui.screw_count, ui.corrected))
    ui.thickness_mm.value, ui.mould.checked = 4, True
    ui.edge.currentText, ui.overlap_mm.value = "rebate", 5
    assert (logic.settings.thickness_mm, ui.overlap_mm.visible) == (4, True)
    ui.edge.currentText = "onlay"
    assert (logic.settings.thickness_mm, logic.settings.mould, ui.mould.visible) == (
        0,
        False,
        False,
    )
    ui.auto_screws.checked, ui.screw_count.value = True, 6
    ui.auto_screws.checked, ui.edge.currentText = False, "inlay"
    assert logic.settings == type(logic.settings)()


def test_settings_from_newer_release_are_refused_by_name(app, panel):
    panel.logic.get_parameter_node().SetParameter("format_version", "99")
    assert "format 99" in app.click_and_wait(panel, "demo")[0]


@pytest.mark.parametrize("kind", ["curve", "linear curve", "plane", "box"])
def test_saved_markups_give_the_modules_region(app, panel, tmp_path, kind):
    """Files from the module's Save, from Slicer's own, and from Slicer after loading the first."""
    import slicer

    from cranioshape.scene.implant_inputs import get_region

    def read_values(region):
        return next(iter(vars(region).values()))

    if kind == "box":
        node = add_box((4, 5, 6), 20)
        node.SetSize(10, 20, 30)
    elif kind == "plane":
        node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLMarkupsPlaneNode")
        node.SetCenterWorld(1, 2, 3)
        node.SetNormalWorld(0.6, 0, 0.8)
    else:
        node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLMarkupsClosedCurveNode")
        set_points(node, (0, 0, 0), (40, 0, 5), (30, 30, 0), (0, 35, 9))
        if kind == "linear curve":
            node.SetCurveTypeToLinear()
    add_transform(node, (5, 6, 7))
    rotation = build_affine([[0.6, -0.8, 0], [0.8, 0.6, 0], [0, 0, 1]], (5, 6, 7))
    slicer.util.updateTransformMatrixFromArray(node.GetParentTransformNode(), rotation)
    panel.logic.set_nodes("fill", [node])
    expected = read_values(get_region(panel.logic, "fill"))
    panel.logic.save_region("fill", tmp_path / "module.mrk.json")
    loaded = slicer.mrmlScene.GetNodeByID(
        app.logics["Markups"].LoadMarkups(str(tmp_path / "module.mrk.json"))
    )
    loaded.GetStorageNode().SetFileName(str(tmp_path / "slicer.mrk.json"))
    assert loaded.GetStorageNode().WriteData(loaded)
    for name in ("module", "slicer"):
        values = read_values(read_markup_region(tmp_path / f"{name}.mrk.json"))
        np.testing.assert_allclose(
            values[::10] if kind == "linear curve" else values, expected, atol=1e-3
        )


class TestSkull:
    @pytest.fixture(scope="class")
    @classmethod
    def generated(cls, app, shared_panel):
        import slicer

        skull = add_mask("skull", remove_sphere(build_mean_bone("skull"), (52, 5, 40), 27))
        bone = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSegmentationNode", "Patient")
        bone.SetReferenceImageGeometryParameterFromVolumeNode(skull)
        bone.GetSegmentation().AddEmptySegment("skin", "Skin")
        app.logics["Segmentations"].ImportLabelmapToSegmentationNode(skull, bone)
        slicer.mrmlScene.RemoveNode(skull)
        add_transform(bone, (3.3, 0, 0.1))
        app.select_node(shared_panel.ui.bone, bone)
        shared_panel.ui.segment_list.currentIndex = 1
        assert not app.click_and_wait(shared_panel, "generate")
        yield shared_panel.logic.settings
        empty_scene(app, shared_panel)

    @pytest.fixture
    def panel(self, app, shared_panel, generated):
        shared_panel.logic.settings = generated
        for role in ("direction", "holes", "tabs", "through"):
            shared_panel.logic.set_nodes(role, [])
        wait_for_part(app, shared_panel)
        return shared_panel

    def test_figures_and_maps_have_the_reports_scales(self, app, panel):
        ui, logic = panel.ui, panel.logic
        std_mm = get_array(panel, "variance", "std_mm")
        assert f"{std_mm.max():.2f} mm at most" in ui.figures_text.text
        areas_cm2 = []
        for tolerance_mm in (0.1, float(np.median(std_mm[std_mm > 0.1])), 10):
            ui.tolerance_mm.value = tolerance_mm
            areas_cm2.append(float(re.search(r"([\d.]+) cm²", ui.figures_text.text)[1]))
        total_cm2 = get_mesh(panel, "variance").triangle_areas.sum() / 100
        assert total_cm2 > areas_cm2[0] > total_cm2 / 2 > areas_cm2[1] > areas_cm2[2] == 0

        for view, role, name, low_mm, high_mm in (
            ("Variance map", "variance", "std_mm", 0.1, 2),
            ("Thickness", "implant", "thickness_mm", 5, 9),
            ("Gap", "implant", "gap_mm", 0.2, 0.5),
            ("Difference from mirror", "implant", "mirror_mm", -1, 1),
        ):
            ui.view.currentText = view
            display, scale = logic.get_node(role).GetDisplayNode(), IMPLANT_SCALES[name]
            assert display.GetVisibility()
            assert display.GetScalarVisibility()
            assert display.GetActiveScalarName() == name
            assert display.GetScalarRange() == (scale.min_mm, scale.max_mm)
            assert low_mm < np.nanmedian(get_array(panel, role, name)) < high_mm
        assert 0.2 < np.isnan(get_array(panel, "implant", "gap_mm")).mean() < 0.8
        ui.view.currentText = "Implant"
        assert not logic.get_node("implant").GetDisplayNode().GetScalarVisibility()

    def test_samples_are_outlined_in_slices_only(self, panel):
        import slicer

        from cranioshape.scene.implant_views import OUTLINES_NAME

        outlines = slicer.mrmlScene.GetFirstNodeByName(OUTLINES_NAME)
        display, estimate = outlines.GetDisplayNode(), get_mesh(panel, "variance")
        assert display.GetVisibility()
        assert (display.GetVisibility2D(), display.GetVisibility3D()) == (True, False)
        np.testing.assert_allclose(
            slicer.util.arrayFromModelPoints(outlines).reshape(8, -1, 3)[7] * [-1, -1, 1],
            estimate.vertices + get_array(panel, "variance", "sample_8"),
        )
        panel.ui.outlines.checked = False
        assert not display.GetVisibility()

    def test_generated_points_of_the_selected_sample_are_shown(self, panel):
        from cranioshape.schema.implant_requests import SamplesResult

        ui, logic = panel.ui, panel.logic
        assert ui.view.findText("Generated points") < 0
        points_mm = list(np.random.default_rng(0).normal(size=(8, 20, 3)))
        samples = SamplesResult(*[None] * 5, points_mm, [p[:, 0] for p in points_mm])
        logic._store_points(samples)
        ui.view.currentText = "Generated points"
        ui.sample.value = 3
        shown = logic.get_node("points_model")
        assert shown.GetDisplayNode().GetVisibility()
        np.testing.assert_allclose(shown.GetPolyData().points, points_mm[2] * [-1, -1, 1], 1e-6)
        std_mm = get_array(panel, "points_model", "std_mm")
        np.testing.assert_allclose(std_mm, points_mm[2][:, 0], 1e-6)
        logic._store_points(replace(samples, points_mm=[]))
        assert ui.view.findText("Generated points") < 0

    def test_mode_slider_makes_the_surface_fuller_without_the_worker(self, app, panel):
        ui, estimate = panel.ui, get_mesh(panel, "variance")
        outward = np.array(panel.logic.results.part.insertion_line[1])
        heights_mm = []
        for score in (1, 2, -2):
            ui.mode_1.value = score
            assert not panel.logic.worker.is_busy
            heights_mm.append(
                np.mean((get_displayed_vertices(panel) - estimate.vertices) @ outward)
            )
        assert heights_mm[0] > 0.05
        assert heights_mm == pytest.approx(heights_mm[0] * np.array([1, 2, -2]), abs=1e-4)
        assert get_array(panel, "sample_model", "outwards_mm").min() < -0.2
        app.click(ui.reset_modes)
        np.testing.assert_allclose(get_displayed_vertices(panel), estimate.vertices, atol=1e-4)

    def test_part_follows_every_setting_and_point(self, app, panel, reopen_scene, tmp_path):
        ui, logic = panel.ui, panel.logic
        sampled, full = logic.get_node("variance").GetPolyData(), get_mesh(panel, "implant")
        assert "passed all checks" in ui.part_text.text
        ui.clearance_mm.value = 1.0
        assert not ui.export_stl.enabled
        assert 0.9 < wait_for_part(app, panel).volume / full.volume < 0.98
        assert ui.view.currentText == "Implant"
        # The later changes come while the worker is busy with the first.
        ui.thickness_mm.value, ui.drainage_mm.value, ui.drainage_spacing_mm.value = 3.0, 2.0, 8.0
        assert count_holes(wait_for_part(app, panel)) > 10
        assert "3.0 mm at its thinnest" in ui.part_text.text

        for role in ("holes", "tabs", "through"):
            assert not app.click_and_wait(panel, f"place_{role}")
            assert get_placed_node() is logic.get_node(role)
        middle_mm, direction = np.array(logic.results.part.insertion_line)
        heights_mm = full.vertices @ direction
        top_mm, edge_mm = full.vertices[[heights_mm.argmax(), full.vertices[:, 2].argmax()]]
        set_points(logic.get_node("holes"), middle_mm + 4 * direction)
        set_points(logic.get_node("tabs"), edge_mm)
        ui.drainage_mm.value = 0
        assert count_holes(wait_for_part(app, panel)) == 2
        assert logic.get_node("variance").GetPolyData() is sampled

        set_points(logic.get_node("holes"), (0, 0, 0))
        assert "is off the implant" in app.wait_until_idle(panel)[0]
        assert ui.part_text.text == "Out of date. Changed: screw holes."
        assert not ui.export_stl.enabled
        assert not app.wait_until_idle(panel)

        app.select_node(ui.holes, None)
        app.click(ui.place_direction)
        set_points(logic.get_node("direction"), (0, 0, 0), 50 * direction + (0, 9, 0))
        set_points(logic.get_node("through"), point_mm := top_mm + 3 * direction)
        shaped = wait_for_part(app, panel)
        assert (shaped.vertices @ direction).max() == pytest.approx(heights_mm.max() + 3, abs=0.4)
        assert logic.results.part.insertion_line[1][1] > direction[1] + 0.1
        assert "FAILED" in ui.part_text.text  # so far from the estimate, the point is implausible
        ui.sample.value = 5
        for role in ("variance", "sample_model"):
            assert (
                SurfaceLocator(get_mesh(panel, role)).find_closest(point_mm[None]).distances < 0.3
            )

        reopen_scene()
        assert wait_for_part(app, panel).volume == pytest.approx(shaped.volume)
        assert logic.worker.pid is None
        ui.mould.checked = True
        export_part(app, panel, tmp_path / "part.3mf")
        assert trimesh.load_mesh(tmp_path / "part.3mf").volume == pytest.approx(shaped.volume, 1e-3)
        app.dialog_answers.append(tmp_path / "all")
        assert not app.click_and_wait(panel, "export_all")
        assert read_mesh(tmp_path / "all/implant.stl").volume == pytest.approx(shaped.volume, 1e-2)
        assert (tmp_path / "all/mould_inner.stl").exists()
        assert app.opened_paths[-1] == str(tmp_path / "all/report.html")
        assert "2 mm or more" in (tmp_path / "all/report.html").read_text()
        np.testing.assert_allclose(
            read_points(tmp_path / "all/plan/through.mrk.json")[0][1], point_mm, atol=1e-3
        )

    def test_export_keeps_another_patients_results(self, app, panel, tmp_path):
        (tmp_path / "report.html").write_text("another patient's")
        app.dialog_answers += [tmp_path, False]
        assert app.click_and_wait(panel, "export_all") == [f"Replace the results in {tmp_path}?"]
        assert [path.name for path in tmp_path.iterdir()] == ["report.html"]

        exported = copy_released("implant", tmp_path / "exported")
        files = read_files(exported)
        app.dialog_answers.append(exported)
        assert "not recorded as made from this bone" in app.click_and_wait(panel, "export_all")[0]
        assert read_files(exported) == files

    def test_chosen_sample_survives_reopening_and_follows_edits(
        self, app, panel, reopen_scene, tmp_path
    ):
        import slicer

        from cranioshape.scene.implant_samples import WorkerCache

        ui, logic = panel.ui, panel.logic
        app.click_and_wait(panel, "next")
        second = get_displayed_vertices(panel)
        app.click_and_wait(panel, "previous")
        first = get_displayed_vertices(panel)
        assert np.abs(first - second).max() > 0.3
        assert not app.click_and_wait(panel, "another")
        assert (ui.samples.value, ui.sample.value, logic.sample_count) == (9, 9, 9)
        ui.samples.value = 2
        assert not app.wait_until_idle(panel)
        ui.view.currentText = "Mean of samples"
        np.testing.assert_allclose(get_displayed_vertices(panel), (first + second) / 2, atol=1e-4)

        def get_sample_vertices(number):
            ui.sample.value = number
            return get_displayed_vertices(panel)

        ui.view.currentText, ui.samples.value = "Sample", 8
        assert not app.wait_until_idle(panel)
        for setting, other in (("steps", 1), ("seed", 5)):
            before = np.array(list(map(get_sample_vertices, range(1, 9))))
            getattr(ui, setting).value = other
            assert not app.wait_until_idle(panel)
            assert np.abs(list(map(get_sample_vertices, range(1, 9))) - before).max() > 0.05
        ui.samples.value = 2
        assert not app.wait_until_idle(panel)

        kept = get_displayed_vertices(panel)
        assert not app.click_and_wait(panel, "keep")
        assert ui.kept_text.text == "Sample 2, seed 5"
        assert logic.get_node("segments").GetSegmentation().GetNumberOfSegments() == 2
        built = get_mesh(panel, "implant")

        assert logic.cache.surface_node_id and logic.cache.source_hash
        slicer.mrmlScene.InvokeEvent(slicer.vtkMRMLScene.StartImportEvent)
        assert logic.cache == WorkerCache()
        reopen_scene()
        assert wait_for_part(app, panel).volume == pytest.approx(built.volume)
        assert logic.worker.pid is None
        assert (ui.seed.value, ui.steps.value, ui.segment_list.currentIndex) == (5, 1, 1)
        assert logic.hash_source_segment() == logic.results.source.mask_hash
        ui.sample.value = 1
        ui.sample.value = 2
        np.testing.assert_allclose(get_displayed_vertices(panel), kept, atol=1e-3)
        assert not app.click_and_wait(panel, "another")
        assert logic.sample_count == 3

        export_part(app, panel, tmp_path / "part.stl")
        part = read_mesh(tmp_path / "part.stl").weld_vertices()
        assert part.is_closed
        assert np.median(SurfaceLocator(part).find_closest(kept[::20]).distances) < 0.05
        assert logic.get_node("implant").GetName() == "Implant (sample 2, seed 5)"

        erase_lower_half(logic.get_node("segments"), logic.results.source.segment_id)
        assert not app.wait_until_idle(panel)
        export_part(app, panel, tmp_path / "edited.stl")
        assert read_mesh(tmp_path / "edited.stl").volume == pytest.approx(part.volume / 2, rel=0.15)


def test_documented_script_runs_without_a_window(run_slicer, jaw, tmp_path):
    (script,) = re.findall(r"(?s)```py\n(.*?)```", (ROOT / "docs/implant-module.md").read_text())
    (tmp_path / "script.py").write_text(script)
    write_mask(tmp_path / "jaw.nrrd", remove_sphere(jaw, LEFT_MM, 17))
    process = run_slicer(
        "--no-splash", "--no-main-window", "--exit-after-startup",
        "--additional-module-paths", ROOT / "ImplantCompletion",
        "--python-script", tmp_path / "script.py", tmp_path / "jaw.nrrd", tmp_path / "part.stl",
    )  # fmt: skip
    assert process.returncode == 0, process.stderr
    assert "Implant (sample 2, seed 1)" in process.stdout
    assert read_mesh(tmp_path / "part.stl").weld_vertices().is_closed
