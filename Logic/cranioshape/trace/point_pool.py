"""Samples of a scan that do not depend on its pose, unit, winding or triangle order."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.spatial import KDTree

from cranioshape.geometry.mesh import Mesh, compute_norms, dot, normalize_vectors
from cranioshape.geometry.transforms import build_affine, get_scale_factor, transform_points

_POOL_POINT_COUNT, _MAX_SEQUENCE_LENGTH = 100_000, 3_000_000
# Scales normals in the matching features, to separate the two sides of a thin wall.
_NORMAL_WEIGHT_MM = 5.0
# A low-discrepancy sequence's steps: for the triangle, and for two coordinates within it.
_SEQUENCE_STEPS = np.array([(5**0.5 - 1) / 2, 2**0.5 - 1, 3**0.5 - 1])
# Irrational, so that neither a symmetric mesh nor a regular grid gives ties.
_OBLIQUE_VECTOR = np.array([0.2718281828, 0.5772156649, 0.7699811234])
_MORTON_BIT_COUNT = 16
_VARIATION_NEIGHBOUR_COUNT = 12


@dataclass(frozen=True)
class PointCloud:
    """(N, 3) points and unit normals, of which every prefix is evenly distributed."""

    points: np.ndarray
    normals: np.ndarray

    @property
    def features(self) -> np.ndarray:
        """(N, 6), for matching by position and normal in the fitting frame."""
        return np.c_[self.points, _NORMAL_WEIGHT_MM * self.normals]

    def take_first(self, count: int) -> "PointCloud":
        return PointCloud(self.points[:count], self.normals[:count])

    def select(self, selection: np.ndarray) -> "PointCloud":
        return PointCloud(self.points[selection], self.normals[selection])

    def apply_transform(self, similarity: np.ndarray) -> "PointCloud":
        rotation = similarity[:3, :3] / get_scale_factor(similarity)
        return PointCloud(transform_points(similarity, self.points), self.normals @ rotation.T)

    def compute_normal_variations(self) -> np.ndarray:
        """Return (N,) values from 0, where each point's neighbours have one normal, to 1."""
        indices = KDTree(self.points).query(self.points, _VARIATION_NEIGHBOUR_COUNT)[1]
        return 1 - compute_norms(self.normals[indices].mean(1))

    def sample_view(
        self, transform: np.ndarray, point_count: int, radius: float, view_index: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return transformed points and normals from within `radius` of the new origin.

        Views of different `view_index` share no point, if there are enough.
        """
        origin = np.linalg.inv(transform)[:3, 3]
        distances = get_scale_factor(transform) * compute_norms(self.points - origin)
        candidates = np.flatnonzero(distances <= radius)
        if len(candidates) < point_count:
            candidates = np.sort(distances.argsort()[:point_count])
        ranks = np.arange(point_count) + view_index * point_count
        view = self.select(candidates.take(ranks, mode="wrap")).apply_transform(transform)
        return view.points, view.normals


def _compute_canonical_transform(scan: Mesh) -> np.ndarray:
    """Return the similarity onto the principal axes of `scan`, with an RMS radius of 1."""
    weights = scan.triangle_areas / scan.triangle_areas.sum()
    centre = weights @ scan.triangle_centres
    offsets = scan.triangle_centres - centre
    variances, axes = np.linalg.eigh(offsets.T @ (weights[:, None] * offsets))
    coordinates = offsets @ axes
    third_moments = weights @ (coordinates * coordinates * coordinates)
    axes = axes * np.where(third_moments < 0, -1, 1)
    # The axis with the least skew, as across a plane of symmetry, follows from the other two.
    axes[:, np.abs(third_moments).argmin()] *= np.sign(np.linalg.det(axes))
    linear = axes.T / np.sqrt(variances.sum())
    return build_affine(linear, -linear @ centre)


@cache
def _build_morton_table() -> np.ndarray:
    values = np.arange(2**_MORTON_BIT_COUNT)
    return np.sum([(values >> bit & 1) << 3 * bit for bit in range(_MORTON_BIT_COUNT)], 0)


def _compute_morton_codes(points: np.ndarray) -> np.ndarray:
    """Return the index along a Z-order curve of each of (N, 3) `points` of RMS radius 1."""
    fractions = 0.5 + np.arctan(points + 0.1 * _OBLIQUE_VECTOR) / np.pi
    bits = _build_morton_table().take((fractions * 2**_MORTON_BIT_COUNT).astype(int), mode="clip")
    return bits @ (1, 2, 4)


def _wrap_to_unit_interval(values: np.ndarray) -> np.ndarray:
    return values - np.floor(values)  # ten times as fast as `% 1`


class PointPool:
    """The area-weighted sequence of points from which the networks and the refinement draw.

    A network's output varies with its sample. So that a scan's fit is the same in any pose,
    the sequence follows a space-filling curve in a frame that the scan's shape determines.
    """

    def __init__(self, scan: Mesh) -> None:
        self._scan = scan
        self.scan_to_canonical = _compute_canonical_transform(scan)
        centres = transform_points(self.scan_to_canonical, scan.triangle_centres)
        self._order = _compute_morton_codes(centres).argsort()
        self._cumulative_areas = scan.triangle_areas.take(self._order).cumsum()
        self.cloud = self._sample_sequence(_POOL_POINT_COUNT, np.ones(len(self._order), bool))
        """A sample of the whole scan, in its coordinates. The normals' signs are arbitrary."""
        self.area_per_point = float(self._cumulative_areas[-1]) / _POOL_POINT_COUNT

    def _sample_sequence(self, length: int, triangle_mask: np.ndarray) -> PointCloud:
        """Return those of the first `length` points that lie on the (F,) `triangle_mask`."""
        steps = np.arange(1, length + 1)
        target_areas = (
            _wrap_to_unit_interval(steps * _SEQUENCE_STEPS[0]) * self._cumulative_areas[-1]
        )
        indices = self._order.take(self._cumulative_areas.searchsorted(target_areas), mode="clip")
        steps, indices = (each[triangle_mask[indices]] for each in (steps, indices))
        corners = self._scan.triangles.take(indices, 0)
        heights = self._scan.vertices @ (_OBLIQUE_VECTOR @ self.scan_to_canonical[:3, :3])
        sorted_corners = np.take_along_axis(corners, heights.take(corners).argsort(1), 1)
        a, b, c = (self._scan.vertices.take(corner, 0) for corner in sorted_corners.T)
        along, across = _wrap_to_unit_interval(np.outer(_SEQUENCE_STEPS[1:], steps))[..., None]
        points = a + np.sqrt(along) * (b - a + across * (c - b))
        return PointCloud(points, normalize_vectors(np.cross(b - a, c - a)))

    def sample_crop(
        self, to_frame: np.ndarray, radius_mm: float, area_per_point_mm2: float
    ) -> PointCloud:
        """Return the scan within `radius_mm` of the origin of `to_frame`, in that frame."""
        scale = get_scale_factor(to_frame)
        offsets = self._scan.triangle_centres - np.linalg.inv(to_frame)[:3, 3]
        length = min(
            scale**2 * self._cumulative_areas[-1] / area_per_point_mm2, _MAX_SEQUENCE_LENGTH
        )
        is_near = dot(offsets, offsets) < (radius_mm / scale) ** 2
        return self._sample_sequence(int(length), is_near).apply_transform(to_frame)
