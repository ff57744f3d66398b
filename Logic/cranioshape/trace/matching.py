"""Weighted point-to-plane matches between a fit and its scan, and the final per-vertex fit."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import cg

from cranioshape.geometry.mesh import Mesh, compute_norms, dot, normalize_vectors
from cranioshape.trace.posterior import PlaneConstraints


@dataclass(frozen=True)
class Matches:
    heights_mm: np.ndarray
    """The signed distance from each point of the fit to its plane on the scan."""
    normals: np.ndarray
    weights: np.ndarray

    def scale_weights(self, factors: float | np.ndarray) -> "Matches":
        return Matches(self.heights_mm, self.normals, self.weights * factors)

    def to_constraints(
        self, control_indices: np.ndarray, noise_mm: float | np.ndarray
    ) -> PlaneConstraints:
        return PlaneConstraints(
            control_indices, self.normals, self.heights_mm, self.weights / noise_mm**2
        )


def weigh_matches(
    offsets_mm: np.ndarray,
    normals: np.ndarray,
    scan_normals: np.ndarray,
    tolerance_mm: float | np.ndarray,
    max_tangential_mm: float,
    fit_normal_weight: float = 0.0,
) -> Matches:
    """Give robust weights to pairs of points; `offsets_mm` is (N, 3), from fit to scan.

    Args:
        fit_normal_weight: The weight of the fit's `normals` in those of the planes. A scan's own
            normals are noisy, so their planes resist sliding and keep a fit near its start.
    """
    cosines = dot(scan_normals, normals)
    # If the scan is consistently oriented, the far side of an ear or a hand is rejected.
    mean_sign = np.sign(cosines).sum() / max(len(cosines), 1)
    similarities = cosines * np.sign(mean_sign) if abs(mean_sign) > 0.6 else np.abs(cosines)
    scan_normals = scan_normals * np.sign(cosines)[:, None]
    distances_mm = compute_norms(offsets_mm)
    angle_weights = ((similarities - 0.4) / 0.4).clip(0, 1)
    weights = angle_weights / (1 + (distances_mm / tolerance_mm) ** 2) ** 2
    heights_mm = dot(offsets_mm, scan_normals)
    # A point over a hole has a tangential offset, to the hole's boundary.
    tangential_mm = np.sqrt(np.maximum(distances_mm**2 - heights_mm**2, 0))
    weights *= tangential_mm < max_tangential_mm + 0.5 * np.abs(heights_mm)
    plane_normals = normalize_vectors(scan_normals + fit_normal_weight * (normals - scan_normals))
    return Matches(
        dot(offsets_mm, plane_normals), plane_normals, weights * (distances_mm < 3 * tolerance_mm)
    )


def build_stiffness_matrix(template: Mesh, stiffnesses: np.ndarray) -> sparse.csr_array:
    """Return the (V, V) bending energy of a field of normal offsets."""
    identity = sparse.eye_array(len(stiffnesses))
    laplacian = identity - template.neighbour_mean
    return (laplacian.T @ sparse.diags_array(stiffnesses) @ laplacian + 1e-3 * identity).tocsr()


def fit_normal_offsets(
    fit: Mesh,
    stiffness_matrix: sparse.csr_array,
    find_matches: Callable[[Mesh, float], Matches],
    tolerances_mm: Iterable[float],
) -> Mesh:
    """Move each vertex along its normal, interpolating smoothly where there is no match."""
    current, offsets_mm = fit, np.zeros(len(fit.vertices))
    for tolerance_mm in tolerances_mm:
        matches = find_matches(current, tolerance_mm)
        gain = dot(matches.normals, fit.vertex_normals)
        system = stiffness_matrix + sparse.diags_array(matches.weights * gain**2)
        right_hand_side = matches.weights * gain * (matches.heights_mm + gain * offsets_mm)
        preconditioner = sparse.diags_array(1 / system.diagonal())
        offsets_mm = cg(system, right_hand_side, offsets_mm, rtol=5e-4, M=preconditioner)[0]
        current = fit.with_vertices(fit.vertices + offsets_mm[:, None] * fit.vertex_normals)
    return current
