"""Affine transforms as (4, 4) matrices, and Procrustes alignment."""

import numpy as np
from numpy.typing import ArrayLike

MIRROR_X = np.diag([-1.0, 1.0, 1.0, 1.0])


def build_affine(linear: ArrayLike, translation: ArrayLike = 0.0) -> np.ndarray:
    matrix = np.eye(4)
    matrix[:3, :3] = linear
    matrix[:3, 3] = translation
    return matrix


def build_reflection(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (4, 4) reflection that exchanges two points."""
    normal = (second - first) / np.linalg.norm(second - first)
    return build_affine(
        np.eye(3) - 2 * np.outer(normal, normal), normal @ (first + second) * normal
    )


def transform_points(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Apply the (4, 4) `matrix` to (..., 3) `points`."""
    transformed = np.ascontiguousarray(points, float) @ matrix[:3, :3].T
    transformed += matrix[:3, 3]
    return transformed


def get_scale_factor(matrix: np.ndarray) -> float:
    """Return the factor by which a similarity changes lengths."""
    return float(np.cbrt(abs(np.linalg.det(matrix[:3, :3]))))


def fit_similarity(
    source: np.ndarray, target: np.ndarray, weights: np.ndarray | None = None, scaling: bool = True
) -> np.ndarray:
    """Return the similarity transform from (N, 3) `source` to `target`, with no reflection.

    The scale is the ratio of the RMS radii. Least squares would shrink it with noise, and
    would not give the inverse map when the roles are swapped.
    """
    normalized_weights = (
        np.full(len(source), 1 / len(source)) if weights is None else weights / weights.sum()
    )
    source_centre, target_centre = normalized_weights @ source, normalized_weights @ target
    source, target = source - source_centre, target - target_centre
    left, _, right = np.linalg.svd((target * normalized_weights[:, None]).T @ source)
    left[:, 2] *= np.sign(np.linalg.det(left @ right))
    linear = left @ right
    if scaling:
        linear *= np.sqrt(
            (normalized_weights @ target**2).sum() / (normalized_weights @ source**2).sum()
        )
    return build_affine(linear, target_centre - linear @ source_centre)
