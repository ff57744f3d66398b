"""Procrustes alignment and principal components of shapes in correspondence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cranioshape.covariates.schema import SubjectCovariates
from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.transforms import fit_similarity, transform_points
from cranioshape.schema.errors import InputError

_PROCRUSTES_ITERATION_COUNT = 5
_COLUMN_BLOCK_SIZE = 2048
_ROUNDING_MM = 1e-5


@dataclass(frozen=True)
class PcaModel:
    """A shape is `mean_mm + sum(score * std_mm * mode)`, with scores in standard deviations."""

    mean_mm: np.ndarray
    """(V, 3), with the template's axes: LPS for a head."""
    triangles: np.ndarray
    modes: np.ndarray
    """(M, V, 3), orthonormal."""
    std_mm: np.ndarray
    """(M,), decreasing."""
    names: np.ndarray
    """(S,): the subjects that the model was built from."""
    scores: np.ndarray
    """(S, M)."""
    children: np.ndarray
    """(S,): subject identifiers, which are equal for all visits of one person."""
    ages_days: np.ndarray
    """(S,), NaN where unknown."""
    sexes: np.ndarray
    """(S,): "male", "female" or empty."""

    @property
    def variance_shares(self) -> np.ndarray:
        return self.std_mm**2 / (self.std_mm**2).sum()

    @cached_property
    def mean_shape_mm(self) -> Mesh:
        return Mesh(self.mean_mm, self.triangles)

    def head_mm(self, scores: Sequence[float] | np.ndarray) -> Mesh:
        """Return the shape with these scores on the first modes."""
        if (count := len(scores)) > len(self.std_mm):
            raise InputError(f"got {count} scores, but the model has {len(self.std_mm)} modes")
        weights_mm = np.asarray(scores) * self.std_mm[:count]
        displacement_mm = np.tensordot(weights_mm, self.modes[:count], 1)
        return Mesh(self.mean_mm + displacement_mm, self.triangles)

    def project_shape(self, aligned_mm: np.ndarray) -> np.ndarray:
        displacement_mm = (aligned_mm - self.mean_mm).astype(np.float32)
        return np.tensordot(self.modes, displacement_mm, 2) / self.std_mm

    def compute_normal_offsets_mm(self, aligned_mm: np.ndarray) -> np.ndarray:
        """Return how far the (V, 3) `aligned_mm` lies outside the mean, along its normals."""
        return ((aligned_mm - self.mean_mm) * self.mean_shape_mm.vertex_normals).sum(1)

    def compute_mode_offsets(self) -> np.ndarray:
        """Return the (M, V) components of the modes along the mean's normals."""
        normals = self.mean_shape_mm.vertex_normals.astype(np.float32)
        return np.einsum("mvd,vd->mv", self.modes, normals)

    def compute_normal_mode_mm(self, index: int) -> np.ndarray:
        """Return the (V,) normal displacement of mode `index`, at one standard deviation."""
        return self.std_mm[index] * (self.modes[index] * self.mean_shape_mm.vertex_normals).sum(1)


def compute_procrustes_mean(
    shapes_mm: Sequence[np.ndarray] | np.ndarray, reference_mm: np.ndarray, keep_size: bool
) -> np.ndarray:
    """Return the mean of aligned (V, 3) shapes, in the reference's pose and, if scaled, size."""
    mean_mm = reference_mm
    for _ in range(_PROCRUSTES_ITERATION_COUNT):
        aligned_mm = (
            transform_points(fit_similarity(s, mean_mm, scaling=not keep_size), s)
            for s in shapes_mm
        )
        mean_mm = sum(aligned_mm, np.zeros_like(mean_mm)) / len(shapes_mm)
        mean_mm = transform_points(
            fit_similarity(mean_mm, reference_mm, scaling=not keep_size), mean_mm
        )
    return mean_mm


def compute_principal_axes(
    centred_mm: np.ndarray, overwrite: bool = False
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the thin SVD of (S, N) rows, through their Gram matrix, as N is far above S.

    With `overwrite`, the axes take the memory of `centred_mm`.
    """
    centred_mm = centred_mm if overwrite else centred_mm.copy()
    # The rows may be float32, to save memory, but their products need float64.
    blocks = np.array_split(centred_mm, -(-centred_mm.shape[1] // _COLUMN_BLOCK_SIZE), 1)
    gram_mm2 = sum(block @ block.T for block in (each.astype(float) for each in blocks))
    eigenvalues_mm2, left = np.linalg.eigh(gram_mm2)
    # Centring reduces the rank by one, and so does each duplicate shape.
    nonzero_indices = np.flatnonzero(
        eigenvalues_mm2 > 1e-10 * eigenvalues_mm2[-1] + _ROUNDING_MM**2 * centred_mm.size
    )[::-1]
    left, singular_values_mm = left[:, nonzero_indices], np.sqrt(eigenvalues_mm2[nonzero_indices])
    projection = (left / singular_values_mm).T.astype(centred_mm.dtype)
    for block in blocks:
        block[: len(projection)] = projection @ block
    return left, singular_values_mm, centred_mm[: len(projection)]


def build_pca_model(
    aligned_mm: np.ndarray,
    triangles: np.ndarray,
    names: Sequence[str],
    covariates: Sequence[SubjectCovariates],
) -> PcaModel:
    """If the (S, V, 3) `aligned_mm` is float32, the modes overwrite it, to halve the memory."""
    count, mean_mm = len(aligned_mm), aligned_mm.mean(0, float)
    centred_mm = np.subtract(aligned_mm, mean_mm, out=aligned_mm.astype(np.float32, copy=False))
    left, singular_values_mm, modes = compute_principal_axes(
        centred_mm.reshape(count, -1), overwrite=True
    )
    modes = modes.reshape(-1, *mean_mm.shape)
    # An SVD's signs are arbitrary; here a positive score moves the surface outwards on average.
    normals = Mesh(mean_mm, triangles).vertex_normals.astype(np.float32)
    signs = np.where(np.tensordot(modes, normals, 2) < 0, -1, 1).astype(np.float32)
    modes *= signs[:, None, None]
    normalization = math.sqrt(max(count - 1, 1))
    return PcaModel(
        mean_mm,
        triangles.astype(np.int32),
        modes,
        singular_values_mm / normalization,
        np.array(names),
        left * signs * normalization,
        children=np.array([each.subject_id for each in covariates]),
        ages_days=np.array([each.age_days for each in covariates], float),
        sexes=np.array([each.sex for each in covariates]),
    )
