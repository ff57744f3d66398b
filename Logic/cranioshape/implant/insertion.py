"""The search for the insertion axis that minimizes a part's undercuts."""

import numpy as np

from cranioshape.geometry.mesh import build_orthonormal_frames
from cranioshape.implant.host_bone import HostBone
from cranioshape.implant.obstacles import ObstacleField

# The cone's half angle in radians, and the directions tried in it, about the best so far.
_SEARCH_LEVELS = ((1.35, 130), (0.24, 30), (0.08, 24), (0.03, 16))
_TILT_PENALTY = 0.06
_OVERHANG_PENALTY = 2.0
# An obstacle is avoided if that puts at most this fraction more of the rim behind bone.
_OBSTACLE_PENALTY = 0.2


def sample_cone(axis: np.ndarray, half_angle: float, direction_count: int) -> np.ndarray:
    """Return evenly distributed directions, on a Fibonacci spiral that starts at `axis`."""
    heights = np.linspace(1, np.cos(half_angle), direction_count)
    azimuths, radii = np.arange(direction_count) * np.pi * (3 - 5**0.5), np.sqrt(1 - heights**2)
    return np.c_[
        radii * np.cos(azimuths), radii * np.sin(azimuths), heights
    ] @ build_orthonormal_frames(axis)


def find_insertion_axis(
    host_bone: HostBone,
    points_mm: np.ndarray,
    outward_normal: np.ndarray,
    obstacles: ObstacleField | None = None,
    cut_normals: np.ndarray | None = None,
) -> np.ndarray:
    """Return the direction that frees most of `points_mm`, preferring `outward_normal`.

    Args:
        cut_normals: (N, 3) on a planned cut, which resolve finer angles than the voxels do.
    """
    best_axis = outward_normal
    for half_angle, direction_count in _SEARCH_LEVELS:
        directions = sample_cone(best_axis, half_angle, direction_count)
        blocked_fractions = np.array(
            [host_bone.is_blocked(points_mm, direction).mean() for direction in directions]
        )
        costs = blocked_fractions + _TILT_PENALTY * (1 - directions @ outward_normal)
        if cut_normals is not None and len(cut_normals):
            costs += _OVERHANG_PENALTY * (-directions @ cut_normals.T).clip(0).mean(1)
        if obstacles is not None:
            # A penalty only adds, so candidates are tested until none can beat the best.
            min_cost = np.inf
            for index in costs.argsort():
                if costs[index] >= min_cost:
                    break
                costs[index] += _OBSTACLE_PENALTY * obstacles.is_blocked(directions[index])
                min_cost = min(min_cost, costs[index])
        best_axis = directions[costs.argmin()]
    return best_axis
