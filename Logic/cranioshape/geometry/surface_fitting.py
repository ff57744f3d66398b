"""Recovers the smooth surface that a mask samples, however thick its slices are.

The surface crosses the line between each inside voxel and its outside neighbour. Along a slice that
locates it to a fraction of a pixel, and across slices only roughly. So it is fitted as a thin plate
that weights each crossing by its precision.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import cg

from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.mesh import Mesh, compute_norms, dot, normalize_vectors
from cranioshape.geometry.volume import Volume

_STIFFNESS = 6.0
_MIN_HALF_WIDTH_MM = 0.25
# Holds the vertices that have no crossing.
_ANCHOR_WEIGHT = 1e-4
_VIOLATION_WEIGHT = 0.1
_PASS_COUNT, _MAX_SOLVER_STEPS = 4, 150


@dataclass(frozen=True)
class Crossings:
    """The lines from inside voxels to their outside neighbours."""

    midpoints_mm: np.ndarray
    """(N, 3)."""
    steps_mm: np.ndarray
    """(N, 3), pointing outwards."""


def find_crossings(inside: Volume, outside_kji: np.ndarray) -> Crossings:
    """Return the crossings between the mask `inside` and a disjoint mask on the same grid."""
    midpoints_kji, steps_kji = [], []
    for axis, step_kji in enumerate(np.eye(3)):
        lower, upper = ((slice(None),) * axis + (part,) for part in (slice(-1), slice(1, None)))
        for first, second, sign in ((lower, upper, 1), (upper, lower, -1)):
            indices_kji = np.argwhere(inside.array_kji[first] & outside_kji[second])
            midpoints_kji.append(indices_kji + step_kji / 2)
            steps_kji.append(np.broadcast_to(sign * step_kji, indices_kji.shape))
    return Crossings(
        inside.grid.to_positions_mm(np.concatenate(midpoints_kji)),
        np.concatenate(steps_kji)[:, ::-1] @ inside.ijk_to_mm[:3, :3].T,
    )


def fit_surface(initial: Mesh, crossings: Crossings) -> Mesh:
    """Move the vertices of `initial`, which are about 1.5 mm apart, onto `crossings`."""
    mesh, vertex_count = initial, len(initial.vertices)
    laplacian = initial.neighbour_mean - sparse.eye_array(vertex_count)
    # The offset selects the correct side of a thin region.
    probes_mm = crossings.midpoints_mm + 0.5 * normalize_vectors(crossings.steps_mm)
    precise_mm = max(compute_norms(crossings.steps_mm).min(initial=np.inf) / 2, _MIN_HALF_WIDTH_MM)
    # Coarse pixels are noisier.
    stiffness = _STIFFNESS * (precise_mm / _MIN_HALF_WIDTH_MM) ** 2
    bending = stiffness * (laplacian.T @ laplacian).tocsr()
    for pass_index in range(_PASS_COUNT):
        normals = normalize_vectors(initial.smooth_vertex_values(mesh.vertex_normals, 2))
        nearest = build_kd_tree(mesh.vertices).query(probes_mm, eps=0.2)[1]
        residuals_mm = dot(crossings.midpoints_mm - mesh.vertices[nearest], normals[nearest])
        half_widths_mm = np.abs(dot(crossings.steps_mm, normals[nearest])) / 2
        weights = 1 / (1 + (half_widths_mm / precise_mm) ** 2) ** 2
        if pass_index:
            # An imprecise crossing only bounds the surface; its midpoint would form a terrace.
            slack_mm = np.where(half_widths_mm > 2 * precise_mm, half_widths_mm, 0)
            residuals_mm -= residuals_mm.clip(-slack_mm, slack_mm)
            weights = np.maximum(weights, _VIOLATION_WEIGHT * (residuals_mm != 0))
        system = bending + sparse.diags_array(
            np.bincount(nearest, weights, vertex_count) + _ANCHOR_WEIGHT
        )
        # Far from any crossing the surface keeps its curvature, or it would pull on the rest.
        is_observed = initial.smooth_vertex_values(np.bincount(nearest, None, vertex_count), 3) > 0
        curvatures = is_observed * dot(laplacian @ mesh.vertices, normals)
        loads = np.bincount(nearest, weights * residuals_mm, vertex_count)
        loads -= stiffness * (laplacian.T @ curvatures)
        offsets_mm = cg(
            system,
            loads,
            rtol=1e-4,
            maxiter=_MAX_SOLVER_STEPS,
            M=sparse.diags_array(1 / system.diagonal()),
        )[0]
        mesh = mesh.with_vertices(mesh.vertices + offsets_mm[:, None] * normals)
    return mesh
