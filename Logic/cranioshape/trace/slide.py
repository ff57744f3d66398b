"""Distributes the template's vertices evenly where a head has no features to constrain them.

On a smooth vault, a scan determines the surface, but not the correspondence. As with sliding
semilandmarks, points move within the surface to where the head differs least from the template,
both in their positions and in their spacing.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.mesh import Mesh, build_orthonormal_frames, compute_norms, dot
from cranioshape.geometry.spline import ThinPlateSpline
from cranioshape.trace.head_template import load_head_template
from cranioshape.trace.posterior import (
    build_pose_basis_mm,
    compute_matern,
    expand_along_axes,
    solve_positive_definite,
)
from cranioshape.trace.template import Region

_POINT_COUNT, _ITERATION_COUNT, _NEIGHBOUR_COUNT = 256, 3, 6
# How heads differ from the template: smoothly, point by point, and by stretching.
_LENGTH_SCALE_MM, _SMOOTH_STD_MM, _POINTWISE_STD_MM, _STRETCH_STD = 60.0, 5.0, 1.0, 0.1
# The modes capture how proportions change with age, but come from synthetic people, not scans.
_MODE_WEIGHT = 0.4
# Of an edge's logarithmic strain. Without this term, points follow a bulge across the vault.
_STRAIN_STD = 0.3
_ANCHOR_NOISE_MM, _FALLOFF_MM = 2.0, 20.0


@dataclass(frozen=True)
class _SlidingModel:
    vertex_indices: np.ndarray
    template_mm: np.ndarray
    precision: np.ndarray
    """(3N, 3N), of the displacements from `template_mm`."""
    anchor_precisions: np.ndarray
    """(N,) precisions that anchor the points on the face and ears."""
    edges: np.ndarray
    """(E, 2) indices of neighbouring points."""
    spline: ThinPlateSpline
    displacement_weights: np.ndarray
    """(V, 1): the fraction of the spline's displacement that each vertex receives."""


@cache
def build_sliding_model() -> _SlidingModel:
    template = load_head_template()
    vertices_mm, vertex_indices = template.mesh_mm.vertices, template.control_indices[:_POINT_COUNT]
    points_mm = vertices_mm[vertex_indices]
    distances_mm = cdist(points_mm, points_mm)
    smooth_covariance = _SMOOTH_STD_MM**2 * compute_matern(distances_mm / _LENGTH_SCALE_MM)
    modes_mm = _MODE_WEIGHT * template.modes_mm[:, :_POINT_COUNT].transpose(1, 2, 0)
    bases_mm = [
        build_pose_basis_mm(points_mm),
        expand_along_axes(_STRETCH_STD * points_mm),
        modes_mm,
    ]
    linear_mm = np.concatenate(bases_mm, 2).reshape(3 * _POINT_COUNT, -1)
    covariance = np.kron(smooth_covariance + _POINTWISE_STD_MM**2 * np.eye(_POINT_COUNT), np.eye(3))

    is_anchored = template.regions[Region.CENTRAL_FACE] | template.regions[Region.NOSE_AND_EARS]
    is_edge = distances_mm <= np.sort(distances_mm)[:, _NEIGHBOUR_COUNT, None]
    edges = np.argwhere(np.triu(is_edge | is_edge.T, 1))
    # Eyes, nose, mouth and ears stay exactly where the scan has them.
    anchor_distances_mm = KDTree(vertices_mm[is_anchored]).query(
        vertices_mm, distance_upper_bound=_FALLOFF_MM
    )[0]
    return _SlidingModel(
        vertex_indices,
        points_mm,
        np.linalg.inv(covariance + linear_mm @ linear_mm.T).astype(np.float32),
        is_anchored[vertex_indices] / _ANCHOR_NOISE_MM**2,
        edges[~is_anchored[vertex_indices[edges]].all(1)],
        ThinPlateSpline(points_mm, vertices_mm, smoothing=5.0),
        (anchor_distances_mm[:, None] / _FALLOFF_MM).clip(max=1),
    )


def _solve_step_mm(
    points_mm: np.ndarray, normals: np.ndarray, initial_mm: np.ndarray
) -> np.ndarray:
    """Return the (N, 3) Gauss-Newton step of `points_mm` within their tangent planes."""
    model, count = build_sliding_model(), len(points_mm)
    tangents = build_orthonormal_frames(normals)[:, :2].astype(np.float32)
    projected = (tangents @ model.precision.reshape(count, 3, -1)).reshape(2 * count, count, 3)
    system = (tangents @ projected.transpose(1, 2, 0)).reshape(2 * count, -1)
    system[np.diag_indices_from(system)] += model.anchor_precisions.repeat(2)
    anchor_forces = model.anchor_precisions[:, None] * (initial_mm - points_mm)
    right_hand_side = dot(tangents, anchor_forces[:, None]).ravel()
    right_hand_side += projected.reshape(2 * count, -1) @ (model.template_mm - points_mm).ravel()

    edges_mm, rest_edges_mm = (
        np.diff(each[model.edges], axis=1) for each in (points_mm, model.template_mm)
    )
    lengths_mm = compute_norms(edges_mm)
    strains = np.log(lengths_mm / compute_norms(rest_edges_mm)).ravel()
    gradients = edges_mm / lengths_mm[..., None] ** 2 * [[-1], [1]]
    jacobian = sparse.csr_array(
        (
            dot(tangents[model.edges], gradients[:, :, None]).ravel() / _STRAIN_STD,
            (2 * model.edges[..., None] + (0, 1)).ravel(),
            np.arange(0, 4 * len(strains) + 1, 4),
        ),
        (len(strains), 2 * count),
    )
    system += (jacobian.T @ jacobian).toarray()
    right_hand_side -= jacobian.T @ (strains - strains.mean()) / _STRAIN_STD
    steps_mm = solve_positive_definite(system, right_hand_side.astype(np.float32))
    return (steps_mm.reshape(count, 1, 2) @ tangents)[:, 0]


def slide_vertices(head: Mesh, anchors_mm: Iterable[np.ndarray] = ()) -> Mesh:
    """Return the surface of `head`, with its vertices redistributed except near `anchors_mm`."""
    model, tree = build_sliding_model(), build_kd_tree(head.vertices)

    def project_points(points_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # Along the normal only, so that points past the neck's edge do not accumulate on it.
        indices = tree.query(points_mm)[1]
        normals = head.vertex_normals[indices]
        heights_mm = dot(head.vertices[indices] - points_mm, normals)
        return points_mm + heights_mm[:, None] * normals, normals

    points_mm = initial_mm = head.vertices[model.vertex_indices]
    normals = head.vertex_normals[model.vertex_indices]
    for _ in range(_ITERATION_COUNT):
        points_mm, normals = project_points(
            points_mm + _solve_step_mm(points_mm, normals, initial_mm)
        )
    displacements_mm = model.displacement_weights * model.spline(points_mm - initial_mm)
    for point_mm in anchors_mm:
        displacements_mm *= (cdist(head.vertices, point_mm[None]) / _FALLOFF_MM).clip(max=1)
    return head.with_vertices(project_points(head.vertices + displacements_mm)[0])
