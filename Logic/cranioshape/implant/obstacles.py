"""Collisions of a part with points of metal or of the other jaw.

The points are traced back into the solid, so that no step along the path can skip a thin clip.
"""

from dataclasses import dataclass

import numpy as np

from cranioshape.geometry.mesh import Mesh, build_orthonormal_frames, compute_norms
from cranioshape.geometry.morphology import dilate
from cranioshape.geometry.signed_distance import accumulate_along_k
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.geometry.voxelising import voxelise

PATH_LENGTH_MM = 60.0
_COLLISION_SPACING_MM = 0.5
_SEARCH_SPACING_MM = 1.0
_MAX_SEARCH_POINTS = 800


def _sample_nearest_voxel(mask: Volume, points_mm: np.ndarray) -> np.ndarray:
    """Return the nearest voxel at (..., 3) points. The border of `mask` must be empty."""
    indices_kji = np.rint(np.moveaxis(mask.grid.to_indices_kji(points_mm), -1, 0)).astype(np.intp)
    return mask.array_kji.ravel()[
        np.ravel_multi_index(tuple(indices_kji), mask.array_kji.shape, mode="clip")
    ]


def _select_reachable(solid: Mesh, points_mm: np.ndarray) -> np.ndarray:
    outside_mm = points_mm - points_mm.clip(solid.vertices.min(0), solid.vertices.max(0))
    return points_mm[compute_norms(outside_mm) < PATH_LENGTH_MM]


def count_collisions(solid: Mesh, direction: np.ndarray, points_mm: np.ndarray) -> tuple[int, int]:
    """Count the points inside `solid`, and the others on its path along `direction`."""
    points_mm = _select_reachable(solid, points_mm)
    if not len(points_mm):
        return 0, 0
    axes = build_orthonormal_frames(direction)
    corners_mm = solid.vertices @ axes.T
    corners_mm = np.r_[corners_mm, corners_mm + np.array([0, 0, PATH_LENGTH_MM])]
    grid = Grid.from_points(corners_mm, _COLLISION_SPACING_MM, 1.0).apply_transform(
        build_affine(axes.T)
    )
    seated = voxelise(solid, grid)
    swept_kji = accumulate_along_k(np.logical_or, seated.array_kji)
    swept_kji[-1] = False
    is_inside = _sample_nearest_voxel(seated, points_mm)
    is_swept = _sample_nearest_voxel(Volume(swept_kji, grid.ijk_to_mm), points_mm)
    return int(is_inside.sum()), int((is_swept & ~is_inside).sum())


@dataclass(frozen=True)
class ObstacleField:
    """A fast, conservative test of many directions for one solid."""

    dilated_solid: Volume
    points_mm: np.ndarray

    @classmethod
    def create(cls, solid: Mesh, obstacles_mm: tuple[np.ndarray, ...]) -> "ObstacleField | None":
        """Return None if no point of the (N, 3) arrays `obstacles_mm` can be met."""
        reachable = [_select_reachable(solid, points_mm) for points_mm in obstacles_mm]
        if not sum(map(len, reachable)):
            return None
        mask = voxelise(solid, Grid.from_points(solid.vertices, _SEARCH_SPACING_MM, 4.0))
        dilated = Volume(dilate(mask.array_kji, 2), mask.ijk_to_mm)
        # No direction avoids what already touches the seated solid.
        samples = [
            _decimate_points(points_mm[~_sample_nearest_voxel(dilated, points_mm)])
            for points_mm in reachable
        ]
        return cls(dilated, np.concatenate(samples))

    def is_blocked(self, direction: np.ndarray) -> bool:
        """Return whether the solid meets any point when lifted along `direction`."""
        steps_mm = np.arange(2, PATH_LENGTH_MM, 3.0)[:, None] * direction
        return bool(
            _sample_nearest_voxel(self.dilated_solid, self.points_mm[:, None] - steps_mm).any()
        )


def _decimate_points(points_mm: np.ndarray) -> np.ndarray:
    """Keep one point in each cell of a lattice, so that a small object keeps at least one."""
    cell_mm = _SEARCH_SPACING_MM
    while len(points_mm) > _MAX_SEARCH_POINTS:
        cells = np.floor(points_mm / cell_mm) @ [1, 2**12, 2**24]
        points_mm, cell_mm = points_mm[np.unique(cells, return_index=True)[1]], 1.3 * cell_mm
    return points_mm
