"""Point-to-plane iterative closest point registration."""

from collections.abc import Callable, Iterable

import numpy as np
from scipy.spatial.transform import Rotation

from cranioshape.geometry.mesh import dot
from cranioshape.geometry.transforms import build_affine, transform_points

type PlaneMatches = tuple[np.ndarray, np.ndarray, np.ndarray]
"""For N points: the (N, 3) normal of each one's plane, its distance along that, and a weight."""


def register_to_planes(
    points_mm: np.ndarray,
    normals: np.ndarray,
    match_points: Callable[[np.ndarray, np.ndarray, float], PlaneMatches],
    schedule: Iterable[float],
    allows_scaling: bool = True,
    initial_matrix: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (4, 4) similarity from `points_mm` to a surface, and the last (N,) residuals.

    Args:
        match_points: Receives the transformed points and normals, and a value of `schedule`.
        schedule: One value for each iteration, such as the scale of a robust weight function.
    """
    matrix = np.eye(4) if initial_matrix is None else initial_matrix
    centre_mm = transform_points(matrix, points_mm.mean(0))
    for value in schedule:
        transformed_mm = transform_points(matrix, points_mm)
        plane_normals, residuals_mm, weights = match_points(
            transformed_mm, normals @ matrix[:3, :3].T, value
        )
        levers_mm = transformed_mm - centre_mm
        jacobian = np.c_[
            np.cross(levers_mm, plane_normals),
            plane_normals,
            allows_scaling * dot(levers_mm, plane_normals),
        ]
        weighted = jacobian.T * weights
        step = np.linalg.solve(weighted @ jacobian + np.eye(7), weighted @ residuals_mm)
        linear = Rotation.from_rotvec(step[:3]).as_matrix() * np.exp(step[6])
        matrix = build_affine(linear, centre_mm + step[3:6] - linear @ centre_mm) @ matrix
    return matrix, residuals_mm
