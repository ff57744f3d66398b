import numpy as np
import pytest

from cranioshape.geometry.transforms import build_affine, transform_points
from cranioshape.geometry.volume import Volume
from cranioshape.io.files import RAS_TO_LPS
from cranioshape.io.meshes import write_mesh
from cranioshape.io.volumes import write_mask
from cranioshape.schema.errors import InputError

pytestmark = pytest.mark.slicer
TRANSFORM_RAS = build_affine([[0, -1, 0], [1, 0, 0], [0, 0, 1]], (10, 20, 30))
HEAD_CENTRE_MM = np.array([20.0, -30.0, 100.0])
EVEN_HEIGHTS_MM = np.arange(-90.0, 50.0, 2.0)
UNEVEN_HEIGHTS_MM = np.r_[np.arange(-90.0, -10.0, 1.0), np.arange(-10.0, 50.0, 2.5)]


@pytest.fixture
def sheared_mask():
    """A mask on a sheared, left-handed grid."""
    mask = np.zeros((20, 30, 40), bool)
    mask[3:9, 5:20, 10:33] = True
    return Volume(mask, build_affine([[-0.5, 0, 0], [0, 0.7, 0.2], [0, 0, 2]], (5, -6, 7)))


@pytest.fixture
def labels(app, sheared_mask, tmp_path):
    write_mask(tmp_path / "blob.nrrd", sheared_mask)
    return app.logics["Volumes"].AddArchetypeVolume(str(tmp_path / "blob.nrrd"), "blob", 1)


def add_parent_transform(node, is_linear):
    """Put a node under a transform, and return what that does in LPS."""
    import slicer
    import vtk

    transform = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLTransformNode")
    spline, corners = (
        vtk.vtkThinPlateSplineTransform(),
        100.0 * np.indices((2, 2, 2)).reshape(3, -1).T,
    )
    if is_linear:
        transform.SetMatrixTransformToParent(slicer.util.vtkMatrixFromArray(TRANSFORM_RAS))
    else:
        point_sets = [vtk.vtkPoints(), vtk.vtkPoints()]
        for corner in corners:
            point_sets[0].InsertNextPoint(corner)
            point_sets[1].InsertNextPoint(transform_points(TRANSFORM_RAS, corner))
        spline.SetBasisToR()
        spline.SetSourceLandmarks(point_sets[0])
        spline.SetTargetLandmarks(point_sets[1])
        transform.SetAndObserveTransformToParent(spline)
    node.SetAndObserveTransformNodeID(transform.GetID())
    return RAS_TO_LPS @ TRANSFORM_RAS @ RAS_TO_LPS


@pytest.mark.parametrize("is_linear", [True, False])
def test_model_is_read_in_world_coordinates_and_not_modified(
    app, ellipsoid_mesh, tmp_path, is_linear
):
    import slicer

    from cranioshape.scene import nodes

    write_mesh(tmp_path / "ellipsoid.vtp", ellipsoid_mesh)
    model = app.logics["Models"].AddModel(str(tmp_path / "ellipsoid.vtp"))
    before, to_world_lps = (
        slicer.util.arrayFromModelPoints(model).copy(),
        add_parent_transform(model, is_linear),
    )
    np.testing.assert_allclose(
        nodes.get_world_mesh(model).vertices,
        transform_points(to_world_lps, ellipsoid_mesh.vertices),
        atol=1e-3,
    )
    np.testing.assert_array_equal(slicer.util.arrayFromModelPoints(model), before)


@pytest.mark.parametrize("is_linear", [True, False])
def test_label_map_is_read_in_world_coordinates(sheared_mask, labels, is_linear):
    from cranioshape.scene import nodes

    to_world_lps, actual = (
        add_parent_transform(labels, is_linear),
        nodes.get_world_geometry(labels, ""),
    )
    expected_mm = transform_points(to_world_lps, sheared_mask.get_foreground_points_mm())
    np.testing.assert_allclose(
        actual.get_foreground_points_mm().mean(0),
        expected_mm.mean(0),
        atol=1e-3 if is_linear else 1,
    )
    assert actual.array_kji.sum() * actual.grid.voxel_mm3 == pytest.approx(
        sheared_mask.array_kji.sum() * 0.7, rel=0.15
    )


def get_head_densities_hu(points_mm):
    """A sphere of bone in air, with an edge that is 4 mm wide."""
    radii_mm = np.linalg.norm(points_mm - HEAD_CENTRE_MM, axis=-1)
    return np.interp(radii_mm, [33, 37], [1000, -1000])


def load_series(tilt_deg, heights_mm, node_class="vtkMRMLScalarVolumeNode"):
    """Do as Slicer's DICOM module does: stack the slices evenly and without shear, and move the
    corners of each into position with a grid transform.
    """
    import slicer
    import vtk

    from cranioshape.scene import nodes

    size, tilt = 64, np.radians(tilt_deg)
    axes = np.array([[1, 0, 0], [0, np.cos(tilt), np.sin(tilt)], [0, -np.sin(tilt), np.cos(tilt)]])
    steps_mm = np.array([1.5, 1.5, np.ptp(heights_mm) / (len(heights_mm) - 1)])
    origins_mm = HEAD_CENTRE_MM - 48 * (axes[0] + axes[1]) + np.outer(heights_mm, [0, 0, 1])
    pixels_mm = np.moveaxis(np.indices((size, size))[::-1], 0, -1) @ (1.5 * axes[:2])
    values_kji = get_head_densities_hu(origins_mm[:, None, None] + pixels_mm).astype(np.int16)
    if node_class == "vtkMRMLLabelMapVolumeNode":
        values_kji = (values_kji > 0).astype(np.uint8) * 3
    stacked = Volume(values_kji, build_affine(axes.T * steps_mm, origins_mm[0]))
    node = slicer.mrmlScene.AddNewNodeByClass(node_class)
    nodes.set_volume(node, stacked)

    image, directions = vtk.vtkImageData(), vtk.vtkMatrix4x4()
    image.SetOrigin(node.GetOrigin())
    image.SetDimensions(2, 2, len(heights_mm))
    image.SetSpacing(steps_mm * [size, size, 1])
    image.AllocateScalars(vtk.VTK_DOUBLE, 3)
    node.GetIJKToRASDirectionMatrix(directions)
    transform = slicer.vtkOrientedGridTransform()
    transform.SetGridDirectionMatrix(directions)
    transform.SetDisplacementGridData(image)
    transform_node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLGridTransformNode")
    transform_node.SetAndObserveTransformToParent(transform)
    shifts_lps = origins_mm - stacked.grid.centres_mm[:, 0, 0]
    slicer.util.arrayFromGridTransform(transform_node)[:] = shifts_lps[:, None, None] * [-1, -1, 1]
    node.SetAndObserveTransformNodeID(transform_node.GetID())
    return node


@pytest.mark.parametrize("tilt_deg", [25, -25, 0])
@pytest.mark.parametrize("is_even", [True, False])
def test_tilted_or_uneven_series_is_read_whole_and_padded_with_air(app, tilt_deg, is_even):
    from cranioshape.scene import nodes

    node = load_series(tilt_deg, EVEN_HEIGHTS_MM if is_even else UNEVEN_HEIGHTS_MM)
    actual = nodes.get_world_geometry(node, "")
    errors_hu = abs(actual.array_kji - get_head_densities_hu(actual.grid.centres_mm))
    # An even series needs no resampling. At 500 HU/mm and 2.5 mm between slices, linear
    # interpolation is off by up to 313 HU, and nearest neighbours by 625.
    assert errors_hu.max() <= (1 if is_even else 313)
    bone_mm3 = (actual.array_kji > 0).sum() * actual.grid.voxel_mm3
    assert bone_mm3 == pytest.approx(4 / 3 * np.pi * 35**3, rel=0.01)
    assert actual.grid.spacing_kji_mm[0] == pytest.approx(2 if is_even else 1, rel=0.1)


@pytest.mark.parametrize("tilt_deg", [25, -25])
def test_labels_and_segments_of_a_tilted_series_are_read_whole(app, tilt_deg):
    import slicer

    from cranioshape.scene import nodes

    labels = load_series(tilt_deg, UNEVEN_HEIGHTS_MM, "vtkMRMLLabelMapVolumeNode")
    assert set(np.unique(nodes.get_world_geometry(labels, "").array_kji)) == {0, 3}
    transform_id = labels.GetTransformNodeID()
    labels.SetAndObserveTransformNodeID(None)
    segmentation = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSegmentationNode")
    app.logics["Segmentations"].ImportLabelmapToSegmentationNode(labels, segmentation)
    for node in (labels, segmentation):
        node.SetAndObserveTransformNodeID(transform_id)
        actual = nodes.get_world_geometry(node, segmentation.GetSegmentation().GetNthSegmentID(0))
        assert actual.foreground_mm3 == pytest.approx(4 / 3 * np.pi * 35**3, rel=0.02)
        centre_mm = actual.get_foreground_points_mm().mean(0)
        np.testing.assert_allclose(centre_mm, HEAD_CENTRE_MM, atol=0.3)


def test_segment_of_shared_layer_is_read_on_the_reference_grid(app, labels):
    import slicer

    from cranioshape.scene import nodes

    slicer.util.arrayFromVolume(labels)[12:15, 1:3, 2:4] = 2
    slicer.util.arrayFromVolumeModified(labels)
    segmentation = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSegmentationNode")
    segmentation.SetReferenceImageGeometryParameterFromVolumeNode(labels)
    app.logics["Segmentations"].ImportLabelmapToSegmentationNode(labels, segmentation)
    to_world_lps = add_parent_transform(segmentation, is_linear=True)
    actual = nodes.get_world_geometry(
        segmentation, segmentation.GetSegmentation().GetNthSegmentID(0)
    )
    whole = nodes.get_world_geometry(labels, "").apply_transform(to_world_lps)
    np.testing.assert_array_equal(actual.array_kji, whole.array_kji == 1)
    np.testing.assert_allclose(actual.ijk_to_mm, whole.ijk_to_mm, atol=1e-5)


def test_surface_only_segment_is_read_as_a_mesh(app, ellipsoid_mesh):
    import slicer

    from cranioshape.geometry.vtk_bridge import to_polydata
    from cranioshape.scene import nodes

    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSegmentationNode")
    node.SetSourceRepresentationToClosedSurface()
    segment_id = node.AddSegmentFromClosedSurfaceRepresentation(
        to_polydata(ellipsoid_mesh.apply_transform(RAS_TO_LPS)), "ellipsoid"
    )
    np.testing.assert_allclose(
        nodes.get_world_geometry(node, segment_id).vertices, ellipsoid_mesh.vertices
    )


@pytest.mark.parametrize("kind", ["Model", "LabelMapVolume", "Segmentation"])
def test_empty_node_is_rejected_by_name(app, kind):
    import slicer

    from cranioshape.scene import nodes

    with pytest.raises(InputError, match=r"^nothing: "):
        nodes.get_world_geometry(
            slicer.mrmlScene.AddNewNodeByClass(f"vtkMRML{kind}Node", "nothing"), ""
        )
