"""Meshes and voxel arrays, to and from VTK's types."""

from typing import Any

import numpy as np
from vtkmodules.util.numpy_support import numpy_to_vtk, numpy_to_vtkIdTypeArray, vtk_to_numpy
from vtkmodules.vtkCommonCore import vtkPoints, vtkSMPTools
from vtkmodules.vtkCommonDataModel import vtkCellArray, vtkImageData, vtkPolyData

from cranioshape.geometry.mesh import Mesh

# VTK's wheel defaults to one thread. Slicer's build already selects a parallel backend.
if vtkSMPTools().GetBackend() == "Sequential":
    vtkSMPTools.SetBackend("STDThread")


def run_filter(algorithm: Any, data: Any) -> Any:
    """Pass one data set through a VTK filter."""
    algorithm.SetInputData(data)
    algorithm.Update()
    return algorithm.GetOutput()


def to_polydata(mesh: Mesh) -> vtkPolyData:
    points, cells, polydata = vtkPoints(), vtkCellArray(), vtkPolyData()
    points.SetData(numpy_to_vtk(np.ascontiguousarray(mesh.vertices, np.float64), deep=True))
    offsets = np.arange(0, mesh.triangles.size + 1, 3, dtype=np.int64)
    cells.SetData(
        numpy_to_vtkIdTypeArray(offsets, deep=True),
        numpy_to_vtkIdTypeArray(mesh.triangles.astype(np.int64).ravel(), deep=True),
    )
    polydata.SetPoints(points)
    polydata.SetPolys(cells)
    return polydata


def from_polydata(polydata: vtkPolyData) -> Mesh:
    """Convert polydata whose polygons are all triangles."""
    if not polydata.GetNumberOfPolys():
        return Mesh(np.zeros((0, 3)), np.zeros((0, 3), np.int64))
    return Mesh(
        vtk_to_numpy(polydata.GetPoints().GetData()).astype(np.float64),
        vtk_to_numpy(polydata.GetPolys().GetConnectivityArray()).astype(np.int64).reshape(-1, 3),
    )


def set_point_array(polydata: vtkPolyData, name: str, values: np.ndarray) -> None:
    array = numpy_to_vtk(np.ascontiguousarray(values, np.float32), deep=True)
    array.SetName(name)
    polydata.GetPointData().AddArray(array)


def get_point_arrays(polydata: vtkPolyData) -> dict[str, np.ndarray]:
    """Return views of the numeric arrays."""
    data = polydata.GetPointData()
    arrays = (data.GetArray(index) for index in range(data.GetNumberOfArrays()))
    return {array.GetName(): vtk_to_numpy(array) for array in arrays if array is not None}


def to_image(array_kji: np.ndarray) -> vtkImageData:
    """Wrap an array as an image whose coordinates are voxel indices."""
    array_kji = array_kji.view(np.uint8) if array_kji.dtype == bool else array_kji
    image = vtkImageData()
    image.SetDimensions(*array_kji.shape[::-1])
    image.GetPointData().SetScalars(numpy_to_vtk(array_kji.ravel()))
    return image


def from_image(image: vtkImageData) -> np.ndarray:
    return vtk_to_numpy(image.GetPointData().GetScalars()).reshape(image.GetDimensions()[::-1])
