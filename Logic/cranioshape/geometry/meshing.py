"""Surfaces from volumes."""

import numpy as np
from vtkmodules.vtkFiltersCore import (
    vtkFlyingEdges3D,
    vtkPolyDataNormals,
    vtkWindowedSincPolyDataFilter,
)

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Volume
from cranioshape.geometry.vtk_bridge import from_polydata, run_filter, to_image, to_polydata


def extract_contour(volume: Volume, level: float = 0.5) -> Mesh:
    """Return the isosurface at `level`, facing lower values and open at the grid's boundary."""
    flying_edges = vtkFlyingEdges3D()
    flying_edges.SetValue(0, level)
    flying_edges.ComputeNormalsOff()
    flying_edges.ComputeScalarsOff()
    image = to_image(volume.array_kji)
    return from_polydata(run_filter(flying_edges, image)).apply_transform(volume.ijk_to_mm)


def extract_isosurface(volume: Volume, level: float = 0.5) -> Mesh:
    """Return the closed, outward surface around values above a positive level."""
    # A value equal to `level` would give coincident vertices, and an STL reader would
    # weld them into a non-manifold edge.
    excess_kji = np.pad(volume.array_kji.astype(np.float32, copy=False), 1)
    for layer in excess_kji:  # one layer fits the CPU cache
        layer -= np.float32(level)
        np.copysign(np.maximum(np.abs(layer), 0.02 * level), layer, out=layer)
    return extract_contour(Volume(excess_kji, volume.ijk_to_mm @ build_affine(np.eye(3), -1)), 0.0)


def smooth_mesh(mesh: Mesh, pass_band: float, iterations: int = 30) -> Mesh:
    """Smooth without shrinking. A lower `pass_band`, from 0 to 2, smooths more."""
    smoother = vtkWindowedSincPolyDataFilter()
    smoother.SetPassBand(pass_band)
    smoother.SetNumberOfIterations(iterations)
    smoother.NormalizeCoordinatesOn()
    return from_polydata(run_filter(smoother, to_polydata(mesh)))


def orient_outward(mesh: Mesh) -> Mesh:
    """Orient all triangles consistently, so that the signed volume is not negative."""
    orienter = vtkPolyDataNormals()
    orienter.SplittingOff()
    mesh = Mesh(mesh.vertices, from_polydata(run_filter(orienter, to_polydata(mesh))).triangles)
    return mesh if mesh.volume >= 0 else Mesh(mesh.vertices, mesh.triangles[:, ::-1])
