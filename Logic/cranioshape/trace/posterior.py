"""The maximum a posteriori (MAP) deformation of control points, under a Gaussian prior."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import linalg

from cranioshape.geometry.mesh import compute_norms, dot
from cranioshape.trace.template import Template

_LANDMARK_NOISE_MM = 0.3
# Per square millimetre. A weaker constraint moves nothing.
_MIN_PRECISION = 1e-5


def solve_positive_definite(matrix: np.ndarray, right_hand_side: np.ndarray) -> np.ndarray:
    """Solve a symmetric system with torch, because scipy's Cholesky holds the GIL."""
    factor = torch.linalg.cholesky(torch.from_numpy(matrix.T))
    return torch.cholesky_solve(torch.from_numpy(right_hand_side[:, None]), factor).numpy()[:, 0]


@dataclass(frozen=True)
class PlaneConstraints:
    """Noisy observations that control points lie on planes."""

    control_indices: np.ndarray
    normals: np.ndarray
    heights_mm: np.ndarray
    """The signed distance from each control's current position to its plane."""
    precisions: np.ndarray
    """Per square millimetre."""

    @classmethod
    def create_at_points(
        cls, control_indices: np.ndarray, offsets_mm: np.ndarray, precisions: np.ndarray
    ) -> "PlaneConstraints":
        """Return three planes for each of the (N, 3) `offsets_mm` of a control to its target."""
        normals = np.tile(np.eye(3), (len(control_indices), 1))
        return cls(control_indices.repeat(3), normals, offsets_mm.ravel(), precisions.repeat(3))

    def merge_by_control(self) -> "PlaneConstraints":
        """Return constraints with the same posterior, and at most three for each control."""
        control_indices, group_indices = np.unique(self.control_indices, return_inverse=True)
        planes = np.c_[self.normals, self.heights_mm]
        moments = np.zeros((len(control_indices), 3, 4))
        weighted_normals = self.precisions[:, None] * self.normals
        np.add.at(moments, group_indices, weighted_normals[:, :, None] * planes[:, None])
        precisions, axes = np.linalg.eigh(moments[..., :3])
        is_kept = precisions > _MIN_PRECISION
        return PlaneConstraints(
            control_indices[is_kept.nonzero()[0]],
            axes.mT[is_kept],
            dot(axes.mT, moments[:, None, :, 3])[is_kept] / precisions[is_kept],
            precisions[is_kept],
        )


@dataclass(frozen=True)
class DeformationPrior:
    """Controls are `mean_mm` plus modes and fields, with standard normal coefficients."""

    mean_mm: np.ndarray
    modes_mm: np.ndarray
    """(K, 3, M), in float32."""
    fields_mm: np.ndarray
    """(K, R) scalar fields, in float32. Each has one coefficient for each axis."""

    def _project(self, offsets_mm: np.ndarray) -> np.ndarray:
        """Return the (M + 3R,) products of the basis with (K, 3) `offsets_mm`."""
        offsets_mm = offsets_mm.astype(np.float32)
        return np.r_[
            np.tensordot(offsets_mm, self.modes_mm), (offsets_mm.T @ self.fields_mm).ravel()
        ]

    @cached_property
    def _gram(self) -> np.ndarray:
        modes_mm, fields_mm = self.modes_mm, self.fields_mm
        mixed = np.concatenate([fields_mm.T @ modes_mm[:, axis] for axis in range(3)])
        return np.block(
            [
                [np.tensordot(modes_mm, modes_mm, ((0, 1), (0, 1))), mixed.T],
                [mixed, linalg.block_diag(*3 * [fields_mm.T @ fields_mm])],
            ]
        )

    def solve_map_mm(
        self,
        initial_mm: np.ndarray,
        initial_noise_mm: float,
        current_mm: np.ndarray,
        constraints: Sequence[PlaneConstraints],
    ) -> np.ndarray:
        """Return (K, 3) controls, from the noisy `initial_mm` and `constraints` at `current_mm`."""
        indices, normals, heights_mm, precisions = (
            np.concatenate(arrays)
            for arrays in zip(*(vars(c).values() for c in constraints), strict=True)
        )
        heights_mm += dot((current_mm - self.mean_mm)[indices], normals)
        is_kept = precisions > _MIN_PRECISION
        indices, scales = indices[is_kept], np.sqrt(precisions[is_kept])
        directions = (scales[:, None] * normals[is_kept]).astype(np.float32)
        mode_count = self.modes_mm.shape[2]
        rows = np.empty((len(indices), len(self._gram)), np.float32)
        rows[:, :mode_count] = (directions[:, None] @ self.modes_mm[indices])[:, 0]
        fields_mm = self.fields_mm[indices]
        for axis, columns in enumerate(np.hsplit(rows[:, mode_count:], 3)):
            np.multiply(directions[:, axis, None], fields_mm, columns)

        precision = rows.T @ rows
        precision += self._gram / np.float32(initial_noise_mm**2)
        precision[np.diag_indices_from(precision)] += 1
        right_hand_side = self._project((initial_mm - self.mean_mm) / initial_noise_mm**2)
        right_hand_side += (scales * heights_mm[is_kept]).astype(np.float32) @ rows
        coefficients = solve_positive_definite(precision, right_hand_side)
        mode_offsets_mm = np.tensordot(self.modes_mm, coefficients[:mode_count], 1)
        field_coefficients = coefficients[mode_count:].reshape(3, -1).T
        field_offsets_mm = self.fields_mm @ field_coefficients
        return self.mean_mm + mode_offsets_mm + field_offsets_mm


def build_landmark_constraints(
    template: Template, controls_mm: np.ndarray, landmarks_mm: Mapping[str, np.ndarray]
) -> list[PlaneConstraints]:
    """Constrain the control nearest to each landmark, so that it moves to `landmarks_mm`."""
    if not landmarks_mm:
        return []
    vertices_mm = template.warp_mesh(controls_mm).vertices
    sources_mm = template.interpolate_correction_targets(landmarks_mm, vertices_mm)
    control_indices = compute_norms(controls_mm - sources_mm[:, None]).argmin(1)
    offsets_mm = np.array(list(landmarks_mm.values())) - sources_mm
    precisions = np.full(len(offsets_mm), _LANDMARK_NOISE_MM**-2)
    return [PlaneConstraints.create_at_points(control_indices, offsets_mm, precisions)]


def compute_matern(scaled_distances: np.ndarray) -> np.ndarray:
    """Return the Matérn 5/2 correlation."""
    scaled = 5**0.5 * scaled_distances
    return (1 + scaled + scaled**2 / 3) * np.exp(-scaled)


def build_deformation_fields_mm(
    points_mm: np.ndarray, kernels: Sequence[tuple[float, np.ndarray]], rank: int
) -> np.ndarray:
    """Return (K, rank) fields, from coarse to fine: a pivoted Cholesky factor of a Matérn prior.

    Args:
        kernels: For each term, its length scale and its (K,) standard deviations, in mm.
    """
    residual_variances = np.sum([std_mm**2 for _, std_mm in kernels], 0)
    factor_mm = np.zeros((len(points_mm), min(rank, len(points_mm) // 2)), order="F")
    for column in range(factor_mm.shape[1]):
        pivot = residual_variances.argmax()
        distances_mm = compute_norms(points_mm - points_mm[pivot])
        covariance = -(factor_mm[:, :column] @ factor_mm[pivot, :column])
        for length_mm, std_mm in kernels:
            covariance += std_mm * std_mm[pivot] * compute_matern(distances_mm / length_mm)
        factor_mm[:, column] = covariance / np.sqrt(residual_variances[pivot])
        residual_variances -= factor_mm[:, column] ** 2
    return factor_mm.astype(np.float32, order="C")


def expand_along_axes(fields: np.ndarray) -> np.ndarray:
    """Return (K, 3, 3C) displacements: each of the (K, C) scalar `fields` along each axis."""
    displacements = np.zeros((len(fields), 3, 3, fields.shape[1]))
    displacements[:, range(3), range(3)] = fields[:, None]
    return displacements.reshape(len(fields), 3, -1)


def build_pose_basis_mm(points_mm: np.ndarray) -> np.ndarray:
    """Return (K, 3, 7) translations, small rotations and scaling, with a broad prior."""
    rotations = [np.cross(points_mm, axis) for axis in np.eye(3)]
    translations_mm = expand_along_axes(np.full((len(points_mm), 1), 10.0))
    return np.concatenate([translations_mm, 0.1 * np.stack([*rotations, points_mm], 2)], 2)
