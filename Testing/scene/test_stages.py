"""Input hashes, and the results that they mark as out of date."""

from dataclasses import replace

import numpy as np
import pytest

from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Volume
from cranioshape.schema.errors import InputError

pytestmark = pytest.mark.slicer

NODE_TYPES = (
    "Model", "ScalarVolume", "LabelMapVolume", "Segmentation", "MarkupsFiducial",
    "MarkupsClosedCurve", "MarkupsPlane", "MarkupsROI",
)  # fmt: skip


def create_node(node_type, mesh):
    import slicer

    from cranioshape.scene import nodes

    node = slicer.mrmlScene.AddNewNodeByClass(f"vtkMRML{node_type}Node", "input")
    node.CreateDefaultDisplayNodes()
    values_kji = (np.random.default_rng(0).random((9, 10, 11)) > 0.5).astype(np.uint8)
    left_handed = build_affine(np.diag([0.48828125, 0.7, -1.25]), (-124.7555, 3.0005, 9))
    if node_type == "Model":
        nodes.set_mesh(node, mesh, {})
    elif node_type.endswith("Volume"):
        nodes.set_volume(node, Volume(values_kji, left_handed))
    elif node_type == "Segmentation":
        nodes.set_reference_grid(node, Volume(values_kji, left_handed).grid)
        for name, mask_kji in (("bone", values_kji > 0), ("other", values_kji == 0)):
            nodes.add_segment(node, name, Volume(mask_kji, left_handed), (1, 1, 1))
    elif node_type == "MarkupsPlane":
        node.SetCenterWorld(1, 2, 3.0005)
        node.SetNormalWorld(0.6, 0, 0.8)
    elif node_type == "MarkupsROI":
        node.SetCenterWorld(1, 2, 3.0005)
        node.SetSize(10, 20, 30)
    else:
        nodes.set_control_points(node, dict(zip("abcd", mesh.vertices, strict=False)))
    return node


def edit_node(node):
    import slicer

    from cranioshape.scene import nodes

    if node.IsA("vtkMRMLModelNode"):
        slicer.util.arrayFromModelPoints(node)[0, 0] += 0.01
        slicer.util.arrayFromModelPointsModified(node)
    elif node.IsA("vtkMRMLMarkupsROINode"):
        node.SetSize(10, 20, 30.1)
    elif node.IsA("vtkMRMLMarkupsPlaneNode"):
        node.SetNormalWorld(0.8, 0, 0.6)
    elif node.IsA("vtkMRMLMarkupsNode"):
        node.SetNthControlPointPosition(0, 0, 0, 0)
    else:
        is_volume = node.IsA("vtkMRMLVolumeNode")
        image = node.GetImageData() if is_volume else get_segment(node, "Binary labelmap")
        voxels = nodes.from_image(image)
        voxels.flat[np.flatnonzero(voxels == 1)[20]] = 0
        image.Modified()


def get_segment(node, representation):
    return node.GetSegmentation().GetNthSegment(0).GetRepresentation(representation)


def hash_input():
    import slicer

    from cranioshape.scene.hashing import hash_node

    node = slicer.util.getNode("input")
    is_segmentation = node.IsA("vtkMRMLSegmentationNode")
    return hash_node(node, node.GetSegmentation().GetNthSegmentID(0) if is_segmentation else "")


@pytest.mark.parametrize("node_type", NODE_TYPES)
def test_hash_follows_content_and_transform_and_survives_reopening(
    app, reopen_scene, ellipsoid_mesh, node_type
):
    import slicer

    node = create_node(node_type, ellipsoid_mesh)
    hashes = [hash_input()]
    edit_node(node)
    hashes.append(hash_input())
    transform = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLTransformNode")
    node.SetAndObserveTransformNodeID(transform.GetID())
    assert hash_input() == hashes[-1]
    rotation = [[0.6, -0.8, 0], [0.8, 0.6, 0], [0, 0, 1]]
    transform.SetMatrixTransformToParent(
        slicer.util.vtkMatrixFromArray(build_affine(rotation, (0.1, 0, 7)))
    )
    hashes.append(hash_input())
    assert all(hashes)
    assert len(set(hashes)) == 3
    reopen_scene()
    assert hash_input() == hashes[-1]


@pytest.mark.parametrize("is_edited", [False, True])
def test_segment_that_saving_resamples_keeps_its_hash(app, reopen_scene, is_edited):
    import slicer

    from cranioshape.scene import nodes
    from cranioshape.scene.hashing import hash_node

    mask_kji = np.pad(np.ones((14, 22, 12), bool), 2)
    mask = Volume(mask_kji, build_affine(1.5 * np.eye(3), (-10.25, 3.1, 4)))
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSegmentationNode", "input")
    nodes.set_reference_grid(node, mask.grid)
    node.GetSegmentation().AddEmptySegment("empty")
    segment_id = nodes.add_segment(node, "bone", mask, (1, 1, 1))
    original_hash = hash_node(node, segment_id)
    if is_edited:
        image = node.GetBinaryLabelmapInternalRepresentation(segment_id)
        nodes.from_image(image)[5, 5, 5] = 0
        image.Modified()
        assert hash_node(node, segment_id) != original_hash
    reopen_scene()
    node = slicer.util.getNode("input")
    assert nodes.get_segment_mask(node, segment_id).grid.spacing_kji_mm.max() < 1.5
    assert (hash_node(node, segment_id) != original_hash) == is_edited


def test_hash_follows_nonlinear_transform(app, ellipsoid_mesh):
    import slicer
    import vtk

    node, hashes = create_node("Model", ellipsoid_mesh), set()
    transform = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLTransformNode")
    node.SetAndObserveTransformNodeID(transform.GetID())
    for offset_mm in (1, 2, 1):
        spline, source, target = vtk.vtkThinPlateSplineTransform(), vtk.vtkPoints(), vtk.vtkPoints()
        for index, point_mm in enumerate(ellipsoid_mesh.vertices[:6]):
            source.InsertNextPoint(point_mm)
            target.InsertNextPoint(point_mm + offset_mm * (index == 0))
        spline.SetSourceLandmarks(source)
        spline.SetTargetLandmarks(target)
        transform.SetAndObserveTransformToParent(spline)
        hashes.add(hash_input())
    assert len(hashes) == 2


def test_path_hash_follows_content_and_is_unknown_if_missing(app, tmp_path):
    from cranioshape.scene.hashing import hash_path

    path, hashes = tmp_path / "table.csv", set()
    assert (hash_path(""), hash_path(str(path))) == ("", None)
    for text in ("a", "ab"):
        path.write_text(text)
        hashes |= {hash_path(str(path)), hash_path(str(tmp_path))}
    assert len(hashes) == 4


def test_change_upstream_outdates_every_later_stage_until_each_is_recomputed(app, reopen_scene):
    from cranioshape.scene.hashing import hash_setting
    from cranioshape.scene.stages import StagedState
    from cranioshape.storage.implant_scene import RESULTS_SERIALIZER, SETTINGS_SERIALIZER

    class Pipeline(StagedState):
        UPSTREAM_STAGES = {"estimate": None, "part": "estimate"}  # noqa: RUF012

        def hash_inputs(self, stage):
            name = "margin_mm" if stage == "estimate" else "screw_mm"
            return {name: hash_setting(getattr(self.settings, name))}

        def has_result(self, stage):
            return True

    state = Pipeline("Pipeline", SETTINGS_SERIALIZER, RESULTS_SERIALIZER)

    def change_settings(**changes):
        state.settings = replace(state.settings, **changes)
        return [state.list_changed_inputs(stage) for stage in state.UPSTREAM_STAGES]

    state.record_inputs("part")
    assert change_settings(margin_mm=0) == [[], []]
    assert change_settings(screw_mm=3) == [[], ["screw_mm"]]
    assert change_settings(margin_mm=1) == [["margin_mm"], ["margin_mm", "screw_mm"]]
    state.record_inputs("part")
    reopen_scene()
    assert change_settings() == [["margin_mm"], ["margin_mm"]]
    state.record_inputs("estimate")
    with pytest.raises(InputError, match=r"The part is out of date.*margin_mm"):
        state.require_current("part")
    assert change_settings(margin_mm=0) == [["margin_mm"], ["margin_mm"]]
    change_settings(margin_mm=1)
    state.record_inputs("part")
    state.require_current("part")
