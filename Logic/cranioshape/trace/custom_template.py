"""Builds a template of any anatomy from the user's mesh."""

from collections.abc import Mapping

import numpy as np

from cranioshape.geometry.closest_points import SurfaceLocator
from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.meshing import orient_outward
from cranioshape.geometry.sampling import sample_farthest_indices
from cranioshape.geometry.transforms import build_affine
from cranioshape.schema.errors import InputError
from cranioshape.trace.template import Template

_MAX_CONTROL_COUNT = 2048
_MIN_VERTEX_COUNT, _MAX_VERTEX_COUNT = 100, 100_000
_FRAME_RADIUS_MM = 75.0


def compute_normalizing_transform(mesh: Mesh) -> np.ndarray:
    """Return the similarity that centres `mesh` and gives it the size of a child's head."""
    centre = np.average(mesh.vertices, 0, mesh.vertex_areas)
    variance = np.average(((mesh.vertices - centre) ** 2).sum(1), weights=mesh.vertex_areas)
    scale = _FRAME_RADIUS_MM / np.sqrt(variance)
    return build_affine(scale * np.eye(3), -scale * centre)


def build_custom_template(mesh_mm: Mesh, landmarks_mm: Mapping[str, np.ndarray]) -> Template:
    mesh_mm = orient_outward(mesh_mm.weld_vertices())
    vertex_count = len(mesh_mm.vertices)
    if not _MIN_VERTEX_COUNT <= vertex_count <= _MAX_VERTEX_COUNT:
        raise InputError(
            f"has {vertex_count:,} vertices; "
            f"remesh it to between {_MIN_VERTEX_COUNT} and {_MAX_VERTEX_COUNT:,}"
        )
    surface, diagonal_mm = SurfaceLocator(mesh_mm), np.linalg.norm(np.ptp(mesh_mm.vertices, axis=0))
    landmarks = {}
    for name, point_mm in landmarks_mm.items():
        closest = surface.find_closest(point_mm[None], candidate_count=64)
        if closest.distances[0] > 0.02 * diagonal_mm:
            raise InputError(f"lies {closest.distances[0]:.3g} mm from its landmark '{name}'")
        landmarks[name] = mesh_mm.triangles[closest.triangle_indices[0]], closest.weights[0]
    control_count = min(_MAX_CONTROL_COUNT, vertex_count)
    control_indices = sample_farthest_indices(mesh_mm.vertices, control_count)
    return Template(mesh_mm, control_indices, landmarks, compute_normalizing_transform(mesh_mm))
