"""Converts nodes to and from values in LPS millimetres. Inputs are read in world coordinates."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import slicer
import vtk
from numpy.typing import ArrayLike
from vtkmodules.util.numpy_support import numpy_to_vtk

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.transforms import build_affine, transform_points
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.geometry.vtk_bridge import (
    from_image,
    from_polydata,
    get_point_arrays,
    run_filter,
    set_point_array,
    to_polydata,
)
from cranioshape.io.files import BONE_MARGIN_MM, RAS_TO_LPS
from cranioshape.scene.volume_transforms import warp_volume
from cranioshape.schema.errors import InputError

type Node = Any


def _get_transform_to_world(node: Node) -> Any:
    transform = vtk.vtkGeneralTransform()
    slicer.vtkMRMLTransformNode.GetTransformBetweenNodes(
        node.GetParentTransformNode(), None, transform
    )
    return transform


def _transform_mesh_to_world(node: Node, mesh: Any) -> Mesh:
    if mesh is None or not mesh.GetNumberOfCells():
        raise InputError(f"{node.GetName()}: has no surface")
    transform_filter = vtk.vtkTransformPolyDataFilter()
    transform_filter.SetTransform(_get_transform_to_world(node))
    surface = run_filter(vtk.vtkTriangleFilter(), run_filter(vtk.vtkGeometryFilter(), mesh))
    if not surface.GetNumberOfPolys():
        raise InputError(f"{node.GetName()}: has no surface")
    return from_polydata(run_filter(transform_filter, surface)).apply_transform(RAS_TO_LPS)


def get_world_mesh(model: Node) -> Mesh:
    return _transform_mesh_to_world(model, model.GetMesh())


def get_local_mesh(model: Node) -> Mesh:
    """Return the mesh of `model` without its parent transform, in its stored vertex order."""
    return from_polydata(model.GetPolyData()).apply_transform(RAS_TO_LPS)


def get_model_arrays(model: Node | None) -> dict[str, np.ndarray]:
    return get_point_arrays(model.GetPolyData()) if model and model.GetPolyData() else {}


def set_mesh(model: Node, mesh_lps: Mesh, arrays: Mapping[str, np.ndarray]) -> None:
    mesh_ras = mesh_lps.apply_transform(RAS_TO_LPS)
    polydata = to_polydata(mesh_ras)
    for name, values in {**arrays, "Normals": mesh_ras.vertex_normals}.items():
        set_point_array(polydata, name, values)
    polydata.GetPointData().SetActiveNormals("Normals")
    model.SetAndObservePolyData(polydata)


def _get_image_grid(image: Any) -> Grid:
    matrix, extent = vtk.vtkMatrix4x4(), image.GetExtent()
    image.GetImageToWorldMatrix(matrix)
    ijk_to_ras = slicer.util.arrayFromVTKMatrix(matrix) @ build_affine(np.eye(3), extent[::2])
    return Grid(image.GetDimensions()[::-1], RAS_TO_LPS @ ijk_to_ras)


def _volume_to_image(volume_lps: Volume) -> Any:
    image, array_kji = slicer.vtkOrientedImageData(), volume_lps.array_kji
    image.SetDimensions(*array_kji.shape[::-1])
    image.SetImageToWorldMatrix(slicer.util.vtkMatrixFromArray(RAS_TO_LPS @ volume_lps.ijk_to_mm))
    values = array_kji.view(np.uint8) if array_kji.dtype == bool else array_kji
    image.GetPointData().SetScalars(numpy_to_vtk(values.ravel(), deep=True))
    return image


def _transform_volume_to_world(node: Node, volume_lps: Volume) -> Volume:
    parent = node.GetParentTransformNode()
    if parent is None:
        return volume_lps
    if parent.IsTransformToWorldLinear():
        to_world = slicer.util.arrayFromTransformMatrix(parent, toWorld=True)
        return volume_lps.apply_transform(RAS_TO_LPS @ to_world @ RAS_TO_LPS)
    is_label_map = node.IsA("vtkMRMLLabelMapVolumeNode")
    return warp_volume(volume_lps, _get_transform_to_world(node), is_label_map)


def get_segment_mask(segmentation: Node, segment_id: str) -> Volume | None:
    """Return a segment's voxels, before any transform; None if it is empty."""
    image = slicer.vtkOrientedImageData()
    segmentation.GetBinaryLabelmapRepresentation(segment_id, image)
    if image.IsEmpty() or not from_image(image).any():
        return None
    return Volume(from_image(image) != 0, _get_image_grid(image).ijk_to_mm).crop_to_foreground()


def _get_world_segment(node: Node, segment_id: str) -> Mesh | Volume:
    segmentation, converter = node.GetSegmentation(), slicer.vtkSegmentationConverter
    segment = segmentation.GetSegment(segment_id)
    if segment is None:
        raise InputError(f"{node.GetName()}: choose the segment that is the bone")
    if not segmentation.ContainsRepresentation("Binary labelmap"):
        return _transform_mesh_to_world(node, segment.GetRepresentation("Closed surface"))
    if (mask := get_segment_mask(node, segment_id)) is None:
        raise InputError(f"{segment.GetName()}: no bone found")
    reference_image = slicer.vtkOrientedImageData()
    geometry = segmentation.GetConversionParameter(
        converter.GetReferenceImageGeometryParameterName()
    )
    if geometry and converter.DeserializeImageGeometry(geometry, reference_image, False):
        corners_mm = np.r_[mask.grid.corners_mm, _get_image_grid(reference_image).corners_mm]
        box = mask.grid.get_bounding_box(corners_mm, margin_mm=-1e-3)
    else:
        box = mask.grid.get_bounding_box(mask.grid.corners_mm, BONE_MARGIN_MM)
    return _transform_volume_to_world(node, mask.crop(box))


def get_world_geometry(node: Node, segment_id: str) -> Mesh | Volume:
    """Read a segment, a label map, a volume or a model, with its parent transform applied."""
    if node.IsA("vtkMRMLModelNode"):
        return get_world_mesh(node)
    if node.IsA("vtkMRMLSegmentationNode"):
        return _get_world_segment(node, segment_id)
    image, ijk_to_ras = node.GetImageData(), vtk.vtkMatrix4x4()
    if image is None or image.GetNumberOfScalarComponents() != 1 or not image.GetNumberOfPoints():
        raise InputError(f"{node.GetName()}: holds no single-valued voxels")
    node.GetIJKToRASMatrix(ijk_to_ras)
    to_lps = RAS_TO_LPS @ slicer.util.arrayFromVTKMatrix(ijk_to_ras)
    values_kji = from_image(image)
    # Labels often come in wider types, which take seconds to send to the worker.
    fits_uint8 = values_kji.dtype.kind in "iu" and 0 <= values_kji.min() <= values_kji.max() < 256
    values_kji = values_kji.astype(np.uint8 if fits_uint8 else values_kji.dtype)
    return _transform_volume_to_world(node, Volume(values_kji, to_lps))


def set_volume(node: Node, volume_lps: Volume) -> None:
    node.SetIJKToRASMatrix(slicer.util.vtkMatrixFromArray(RAS_TO_LPS @ volume_lps.ijk_to_mm))
    slicer.util.updateVolumeFromArray(node, volume_lps.array_kji)


def set_reference_grid(segmentation: Node, grid_lps: Grid) -> None:
    """Make `grid_lps` the grid in which the Segment Editor works."""
    converter = slicer.vtkSegmentationConverter
    matrix = slicer.util.vtkMatrixFromArray(RAS_TO_LPS @ grid_lps.ijk_to_mm)
    extent = [bound for size in grid_lps.shape_kji[::-1] for bound in (0, size - 1)]
    segmentation.GetSegmentation().SetConversionParameter(
        converter.GetReferenceImageGeometryParameterName(),
        converter.SerializeImageGeometry(matrix, extent),
    )


def add_segment(segmentation: Node, name: str, mask_lps: Volume, rgb: Sequence[float]) -> str:
    return segmentation.AddSegmentFromBinaryLabelmapRepresentation(
        _volume_to_image(mask_lps), name, rgb
    )


def get_control_points(markups: Node) -> list[tuple[str, np.ndarray]]:
    """Return the placed points, with their labels."""
    return [
        (
            markups.GetNthControlPointLabel(index),
            transform_points(RAS_TO_LPS, np.array(markups.GetNthControlPointPositionWorld(index))),
        )
        for index in range(markups.GetNumberOfControlPoints())
        if markups.GetNthControlPointPositionStatus(index) == markups.PositionDefined
    ]


def set_control_points(markups: Node, points_lps: Mapping[str, ArrayLike]) -> None:
    markups.RemoveAllControlPoints()
    for label, point_lps in points_lps.items():
        markups.AddControlPoint(
            vtk.vtkVector3d(*transform_points(RAS_TO_LPS, np.array(point_lps))), label
        )


def get_world_plane(plane: Node) -> list[np.ndarray]:
    """Return a plane's centre and normal."""
    if not plane.GetIsPlaneValid():
        raise InputError(f"{plane.GetName()}: is not placed yet")
    return [
        transform_points(RAS_TO_LPS, np.array(v))
        for v in (plane.GetCenterWorld(), plane.GetNormalWorld())
    ]


def get_lps_to_box(roi: Node) -> np.ndarray:
    """Return the affine that maps `roi` onto the cube from -1 to 1."""
    half_size_mm = np.array(roi.GetSize()) / 2
    if not half_size_mm.all():
        raise InputError(f"{roi.GetName()}: is not placed yet")
    box_to_ras = slicer.util.arrayFromVTKMatrix(roi.GetObjectToWorldMatrix()) @ build_affine(
        np.diag(half_size_mm)
    )
    return np.linalg.inv(RAS_TO_LPS @ box_to_ras)


def set_table(node: Node, columns: Mapping[str, np.ndarray | Sequence[str]]) -> None:
    table = vtk.vtkTable()
    for name, values in columns.items():
        if isinstance(values, np.ndarray):
            column = numpy_to_vtk(values.astype(float), deep=True)
        else:
            column = vtk.vtkStringArray()
            for value in values:
                column.InsertNextValue(value)
        column.SetName(name)
        table.AddColumn(column)
    node.SetAndObserveTable(table)
    node.SetUseColumnTitleAsColumnHeader(True)
    node.SetLocked(True)
