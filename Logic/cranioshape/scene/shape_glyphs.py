"""Meshes and labels that annotate the TRACE module's 3D view."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import vtk

from cranioshape.geometry.mesh import (
    Mesh,
    build_orthonormal_frames,
    compute_norms,
    normalize_vectors,
)
from cranioshape.geometry.vtk_bridge import from_polydata, run_filter
from cranioshape.scene import display, nodes
from cranioshape.scene.nodes import Node
from cranioshape.schema.trace_state import VIEW_DIRECTIONS_LPS

UP_LPS = np.array([0.0, 0, 1])
_FRONT_LPS = np.array([0.0, -1, 0])
_ARROWS_ACROSS_SHAPE = 14


def _create_glyph(source: Any) -> Mesh:
    source.Update()
    return from_polydata(run_filter(vtk.vtkTriangleFilter(), source.GetOutput()))


def repeat_mesh(vertices: np.ndarray, triangles: np.ndarray) -> Mesh:
    """Merge N meshes with (N, V, 3) `vertices`, which share `triangles`."""
    offsets = vertices.shape[1] * np.arange(len(vertices))[:, None, None]
    return Mesh(vertices.reshape(-1, 3), (triangles + offsets).reshape(-1, 3))


def build_spheres(centres: np.ndarray, radius: float) -> Mesh:
    sphere = _create_glyph(vtk.vtkSphereSource(radius=radius, theta_resolution=6, phi_resolution=5))
    return repeat_mesh(centres[:, None] + sphere.vertices, sphere.triangles)


def select_arrow_indices(mesh: Mesh) -> np.ndarray:
    """Return evenly spaced vertex indices."""
    cells = np.floor(mesh.vertices * _ARROWS_ACROSS_SHAPE / np.ptp(mesh.vertices, axis=0).max())
    offsets = mesh.vertices * _ARROWS_ACROSS_SHAPE / np.ptp(mesh.vertices, axis=0).max() - cells
    order = compute_norms(offsets - 0.5).argsort()
    return order[np.unique(cells[order], axis=0, return_index=True)[1]]


def build_arrows(points: np.ndarray, normals: np.ndarray, vectors: np.ndarray) -> Mesh:
    """Return an arrow for each of `vectors`. An inward one ends at its point, to stay visible."""
    arrow = _create_glyph(vtk.vtkArrowSource(shaft_radius=0.05, tip_radius=0.15))
    directions = normalize_vectors(vectors + 1e-9 * normals)
    # The glyph points along x, and each frame's last row is its direction.
    axes = np.roll(build_orthonormal_frames(directions), 1, 1)
    tails = points - vectors * ((vectors * normals).sum(1) < 0)[:, None]
    vertices = arrow.vertices @ (axes * compute_norms(vectors)[:, None, None])
    return repeat_mesh(tails[:, None] + vertices, arrow.triangles)


def get_view_rotation(direction_name: str) -> np.ndarray:
    """Return R such that `vertices @ R` shows the side `direction_name` to a frontal camera."""
    forward = normalize_vectors(np.array(VIEW_DIRECTIONS_LPS[direction_name]))
    right = normalize_vectors(np.cross(UP_LPS, forward))
    return np.c_[right, -forward, np.cross(forward, right)]


def frame_grid(mesh: Mesh) -> None:
    display.frame_mesh(mesh, _FRONT_LPS, UP_LPS)


def set_labels(markups: Node, labels: Sequence[str], points_lps: np.ndarray, scale: float) -> None:
    """Show `labels` as control points that can be clicked, but not dragged."""
    nodes.set_control_points(markups, dict(zip(labels, points_lps, strict=True)))
    for index in range(len(labels)):
        markups.SetNthControlPointLocked(index, True)
    display_node = markups.GetDisplayNode()
    display_node.SetTextScale(scale)
    display_node.SetGlyphScale(0.4 * scale)
    display_node.SetSelectedColor(1, 1, 1)
    display_node.SetOccludedVisibility(True)
    display_node.SetVisibility2D(False)
