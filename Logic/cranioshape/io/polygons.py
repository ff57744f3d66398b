"""Conversion of polygons and triangle strips to triangles."""

import numpy as np
from vtkmodules.util.numpy_support import numpy_to_vtkIdTypeArray
from vtkmodules.vtkFiltersCore import vtkTriangleFilter

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.vtk_bridge import from_polydata, run_filter, to_polydata


def require_valid_indices(indices: np.ndarray, vertex_count: int) -> None:
    if indices.size and not 0 <= indices.min() <= indices.max() < vertex_count:
        raise ValueError("its triangles have vertex indices that are out of range")


def triangulate_polygons(
    vertices: np.ndarray, indices: np.ndarray, lengths: np.ndarray
) -> np.ndarray:
    """Return (F, 3) indices. Each polygon takes its entry of `lengths` from `indices` in turn."""
    if (lengths == 3).all():
        return indices.reshape(-1, 3)
    require_valid_indices(indices, len(vertices))
    is_polygon = lengths >= 3
    polydata = to_polydata(Mesh(vertices, np.zeros((0, 3), np.int64)))
    polydata.GetPolys().SetData(
        numpy_to_vtkIdTypeArray(np.r_[0, lengths[is_polygon].cumsum(dtype=np.int64)], deep=True),
        numpy_to_vtkIdTypeArray(indices[is_polygon.repeat(lengths)], deep=True),
    )
    return from_polydata(run_filter(vtkTriangleFilter(), polydata)).triangles


def triangulate_strip(indices: np.ndarray) -> np.ndarray:
    """Return the (F, 3) triangles of a strip, in which a negative index starts a new strip."""
    positions = np.arange(len(indices))
    is_odd = (positions - np.maximum.accumulate(np.where(indices < 0, positions + 1, 0))) % 2 == 1
    triangles = np.stack([indices[:-2], indices[1:-1], indices[2:]], 1)
    triangles[is_odd[:-2]] = triangles[is_odd[:-2]][:, [1, 0, 2]]
    # Repeating an index is the other way to join strips.
    return triangles[((triangles >= 0) & (triangles != np.roll(triangles, 1, 1))).all(1)]
