"""Departures from the bone's own contour: flattening for a tight scalp, and a built-up temple."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage, sparse
from scipy.sparse.linalg import spsolve
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.mesh import (
    build_orthonormal_frames,
    compute_smooth_step,
    normalize_vectors,
)
from cranioshape.geometry.scattered_data import average_point_values, blur_array
from cranioshape.geometry.signed_distance import interpolate_volume, mask_near_points
from cranioshape.geometry.volume import Grid, Volume

# The part is fixed this near to the rim.
_FIXED_BAND_MM = 1.5
_MAP_SPACING_MM, _MAP_MARGIN_COUNT, _MAP_BLUR_MM = 1.5, 3, 2.0
_DOME_RAMP_MM, _TEMPLE_RAMP_MM = 4.0, 14.0
_TEMPLE_RADIUS_MM, _TEMPLE_SLOPE_MM = 48.0, 32.0
_MIN_TEMPLE_WEIGHT = 0.3
_TEMPLE_SPACING_MM, _TEMPLE_BLUR_MM = 1.0, 0.6
# The build-up starts this deep under the outer face, and its foot ends just under it.
_TEMPLE_ROOT_MM, _TEMPLE_FOOT_MM = 1.3, 0.2


def _compute_ramp(rim_distances_mm: np.ndarray, width_mm: float) -> np.ndarray:
    return compute_smooth_step((rim_distances_mm - _FIXED_BAND_MM) / width_mm)


def _build_laplacian(shape: tuple[int, ...]) -> sparse.csr_array:
    rows, columns = (
        sparse.diags_array([1.0, -2, 1], offsets=[-1, 0, 1], shape=(n, n)) for n in shape
    )
    return sparse.csr_array(sparse.kronsum(columns, rows))


@dataclass(frozen=True)
class Dome:
    """The outer face's height above a membrane that spans the rim.

    Flattening scales that height, and with it the curvature, so it forms no hollow. Both faces move
    along `direction`.
    """

    face: KDTree
    rim: KDTree
    direction: np.ndarray
    """The outward unit vector."""

    def _project_points(self, points_mm: np.ndarray) -> np.ndarray:
        return points_mm @ build_orthonormal_frames(self.direction).T * [1, 1, 0]

    @cached_property
    def _heights_mm(self) -> Volume:
        """The heights across `direction`."""
        face_mm, rim_mm = map(self._project_points, (self.face.data, self.rim.data))
        grid = Grid.from_points(face_mm, _MAP_SPACING_MM, _MAP_MARGIN_COUNT * _MAP_SPACING_MM)
        nodes_mm = grid.centres_mm[_MAP_MARGIN_COUNT]
        # Whatever lies along `direction` from the rim stays, so that no wall or lip moves.
        to_face_mm, to_rim_mm = (
            build_kd_tree(points_mm).query(nodes_mm, distance_upper_bound=10.0)[0]
            for points_mm in (face_mm, rim_mm)
        )
        is_free = ((to_face_mm < _MAP_SPACING_MM) & (to_rim_mm > _FIXED_BAND_MM + 1)).ravel()
        levels_mm = average_point_values(
            face_mm, self.face.data @ self.direction, grid, _MAP_BLUR_MM, fade=1e-6
        ).array_kji[_MAP_MARGIN_COUNT]
        heights_mm = np.zeros(levels_mm.shape)
        if is_free.any():
            laplacian = _build_laplacian(levels_mm.shape)[is_free]
            heights_mm.flat[is_free] = spsolve(laplacian[:, is_free], laplacian @ levels_mm.ravel())
        heights_mm = ndimage.gaussian_filter(heights_mm.clip(0), _MAP_BLUR_MM / _MAP_SPACING_MM)
        heights_mm *= _compute_ramp(to_rim_mm, _DOME_RAMP_MM) * (to_face_mm < to_rim_mm)
        return Volume(np.tile(heights_mm, (grid.shape_kji[0], 1, 1)), grid.ijk_to_mm)

    @property
    def height_mm(self) -> float:
        return float(self._heights_mm.array_kji.max())

    def compute_weights(self, points_mm: np.ndarray) -> np.ndarray:
        """Return the (N,) fractions of the flattening, which is 1 at the top."""
        return (
            interpolate_volume(self._heights_mm, self._project_points(points_mm)) / self.height_mm
        )


@dataclass(frozen=True)
class Temple:
    """A smooth mound over each temporal fossa, which falls to nothing at the rim."""

    face: KDTree
    face_normals: np.ndarray
    rim: KDTree
    centres_mm: np.ndarray
    """(0 or 2, 3): the middle of each temporal fossa."""

    def _compute_mounds(self, points_mm: np.ndarray) -> np.ndarray:
        """Return the (N, C) heights of the mounds, before they are scaled."""
        mounds = compute_smooth_step(
            (_TEMPLE_RADIUS_MM - cdist(points_mm, self.centres_mm)) / _TEMPLE_SLOPE_MM
        )
        indices = np.flatnonzero(mounds.any(1))
        to_rim_mm, to_face_mm = (
            tree.query(points_mm[indices], distance_upper_bound=radius_mm)[0].clip(max=radius_mm)
            for tree, radius_mm in ((self.rim, _FIXED_BAND_MM + _TEMPLE_RAMP_MM), (self.face, 30.0))
        )
        # A lip or a tab over the bone is nearer to the rim than to the face.
        over_face = compute_smooth_step((to_rim_mm - to_face_mm) / 2)
        mounds[indices] *= (_compute_ramp(to_rim_mm, _TEMPLE_RAMP_MM) * over_face)[:, None]
        return mounds

    @cached_property
    def _face_mounds(self) -> np.ndarray:
        return self._compute_mounds(self.face.data)

    @cached_property
    def _scales(self) -> np.ndarray:
        """(C,): each makes its mound 1 high, or 0 if the part hardly reaches it."""
        peaks = self._face_mounds.max(0)
        return (peaks > _MIN_TEMPLE_WEIGHT) / peaks.clip(_MIN_TEMPLE_WEIGHT)

    @property
    def is_covered(self) -> bool:
        return bool(self._scales.any())

    def compute_shifts(self, points_mm: np.ndarray) -> np.ndarray:
        """Return the (N, 3) displacements of a sheet for a build-up of 1 mm."""
        directions = normalize_vectors((self._face_mounds**2).T @ self.face_normals)
        return (self._compute_mounds(points_mm) * self._scales) @ directions

    def compute_build_up(self, amount_mm: float) -> tuple[Volume, np.ndarray]:
        """Return the field of the solid to add to the outer face, and (N, 3) points on its top.

        It is a union of balls that stand on the face, which stays smooth in a hollow.
        """
        weights = self._face_mounds @ self._scales
        face_mm, normals = self.face.data[weights > 0], self.face_normals[weights > 0]
        heights_mm = (amount_mm + _TEMPLE_FOOT_MM) * weights[weights > 0] - _TEMPLE_FOOT_MM
        radii_mm = (heights_mm + _TEMPLE_ROOT_MM) / 2
        centres_mm = face_mm + (heights_mm - radii_mm)[:, None] * normals
        max_distance_mm = radii_mm.max() + 2 * _TEMPLE_SPACING_MM
        grid = Grid.from_points(centres_mm, _TEMPLE_SPACING_MM, max_distance_mm)
        band = Volume(mask_near_points(centres_mm, grid, max_distance_mm), grid.ijk_to_mm)
        distances_mm, nearest = build_kd_tree(centres_mm).query(
            band.get_foreground_points_mm(), 3, distance_upper_bound=max_distance_mm, workers=-1
        )
        depths_mm = np.full(grid.shape_kji, -2 * _TEMPLE_SPACING_MM, np.float32)
        depths_mm[band.array_kji] = (
            (radii_mm.take(nearest, mode="clip") - distances_mm)
            .max(1)
            .clip(-2 * _TEMPLE_SPACING_MM)
        )
        depths_mm = blur_array(depths_mm, grid, _TEMPLE_BLUR_MM)
        return Volume(depths_mm, grid.ijk_to_mm), face_mm + heights_mm[:, None] * normals
