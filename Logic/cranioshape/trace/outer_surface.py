"""Removes from a head's sample what cannot be skin: interior surfaces and a volume's cut faces.

Lengths are in the fitting frame.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.mesh import build_orthonormal_frames, dot, normalize_vectors
from cranioshape.geometry.transforms import build_affine, get_scale_factor, transform_points
from cranioshape.schema.errors import InputError
from cranioshape.trace.point_pool import PointCloud, PointPool
from cranioshape.trace.skin_labels import SkinLabels

_AREA_PER_POINT_MM2 = 2.5
_CROP_RADIUS_MM = 150.0
_MIN_POINT_COUNT = 200
_LOG_SCALE_STEP = 0.2
_VIEW_DIRECTIONS = normalize_vectors(
    np.r_[np.eye(3), -np.eye(3), list(itertools.product((-1, 1), repeat=3))]
)
# A pixel holds about ten points of each layer, so that an outer layer has no gaps.
_PIXEL_MM, _MAX_VISIBLE_DEPTH_MM = 5.0, 1.5
# A view sees only its own side of the head, and so not into it through the neck or a hole.
_MIN_VIEW_COSINE = 0.15
_RAY_LENGTHS_MM, _RAY_RADIUS_MM = np.arange(2.0, 45.0, 3.0), 2.2
_PLANE_SEED_COUNT, _PLANE_POINT_COUNT, _MAX_PLANE_COUNT = 150, 6000, 6
# A cut face is flat within the first distance. Few other points lie within the second.
_FLATNESS_MM, _RIM_DEPTH_MM, _MIN_FLAT_FRACTION = 0.35, 3.0, 0.5
_MIN_CUT_AREA_MM2, _CUT_MARGIN_MM = 600.0, 1.5
_HEAD_RADIUS_MM, _MAX_OUTSIDE_FRACTION = 110.0, 0.02


@dataclass(frozen=True)
class OuterSurface:
    cloud_mm: PointCloud
    """With outward normals, whatever the scan's winding."""
    cut_planes: np.ndarray
    """(P, 4): each plane's outward normal, and the negative of its distance from the origin."""
    skin_labels: SkinLabels | None = None

    @cached_property
    def point_tree(self) -> KDTree:
        return build_kd_tree(self.cloud_mm.points)

    @cached_property
    def feature_tree(self) -> KDTree:
        """Finds the points that are nearest in both position and normal."""
        return build_kd_tree(self.cloud_mm.features)

    def compute_skin_weights(self, cloud_mm: PointCloud) -> np.ndarray | float:
        return self.skin_labels.compute_weights(cloud_mm) if self.skin_labels else 1.0

    def find_cut_points(self, points_mm: np.ndarray) -> np.ndarray:
        """Return a mask of the (N, 3) `points_mm` that lie on or beyond a cut face."""
        heights_mm = points_mm @ self.cut_planes[:, :3].T + self.cut_planes[:, 3]
        return (heights_mm > -_CUT_MARGIN_MM).any(1)

    def find_covered_points(self, cloud_mm: PointCloud) -> np.ndarray:
        """Return whether a ray from each point of `cloud_mm` along its normal meets the surface."""
        probes_mm = cloud_mm.points[:, None] + _RAY_LENGTHS_MM[:, None] * cloud_mm.normals[:, None]
        distances_mm = self.point_tree.query(probes_mm, distance_upper_bound=_RAY_RADIUS_MM)[0]
        return np.isfinite(distances_mm).any(1)

    def apply_transform(self, similarity: np.ndarray) -> "OuterSurface":
        planes = self.cut_planes @ np.linalg.inv(similarity)
        planes /= np.linalg.norm(planes[:, :3], axis=1, keepdims=True)
        return OuterSurface(self.cloud_mm.apply_transform(similarity), planes)


def _select_visible_points(cloud_mm: PointCloud, grid_origin_mm: np.ndarray) -> PointCloud:
    """Return the points that a depth buffer shows from some side, with normals towards it."""
    points_mm, normals = cloud_mm.points.astype(np.float32), cloud_mm.normals.astype(np.float32)
    radial_directions = normalize_vectors(cloud_mm.points)
    width = int(4 * _CROP_RADIUS_MM / _PIXEL_MM)
    facing_sums = np.zeros(len(points_mm))
    for frame in build_orthonormal_frames(_VIEW_DIRECTIONS).astype(np.float32):
        indices = np.flatnonzero(radial_directions @ frame[2] > _MIN_VIEW_COSINE)
        view_mm, view_normals = points_mm.take(indices, 0), normals.take(indices, 0)
        shift_mm = (frame @ grid_origin_mm % _PIXEL_MM).astype(np.float32)
        x_mm, y_mm, heights_mm = frame @ view_mm.T - shift_mm[:, None]
        columns, rows = ((each / _PIXEL_MM + width / 2).astype(int) for each in (x_mm, y_mm))
        pixels = (rows * width + columns).clip(0, width**2 - 1)
        max_heights_mm = np.full(width**2, -np.inf, np.float32)
        np.maximum.at(max_heights_mm, pixels, heights_mm)
        top_indices = np.flatnonzero(heights_mm == max_heights_mm.take(pixels))
        pixel_tops = np.zeros(width**2, int)
        pixel_tops[pixels[top_indices]] = top_indices
        tops, cosines = pixel_tops.take(pixels), view_normals @ frame[2]
        # The depth is below the tangent plane of the pixel's top point, as a pixel is wide.
        depths_mm = dot(view_mm.take(tops, 0) - view_mm, view_normals.take(tops, 0))
        depths_mm /= np.copysign(np.maximum(np.abs(cosines), 0.01), cosines).take(tops)
        facing_sums[indices] += (depths_mm < _MAX_VISIBLE_DEPTH_MM) * cosines**3
    outward_normals = cloud_mm.normals * np.sign(facing_sums)[:, None]
    return PointCloud(cloud_mm.points, outward_normals).select(np.abs(facing_sums) > 0.05)


def _find_cut_plane(cloud_mm: PointCloud) -> np.ndarray | None:
    """Return the largest plane that bounds the head and meets its skin at a sharp rim."""
    head_mm = cloud_mm.select(dot(cloud_mm.points, cloud_mm.points) < _HEAD_RADIUS_MM**2)
    points_mm, normals = head_mm.points[:_PLANE_POINT_COUNT], head_mm.normals[:_PLANE_POINT_COUNT]
    if len(points_mm) < _PLANE_SEED_COUNT:
        return None
    area_per_point_mm2 = _AREA_PER_POINT_MM2 * len(head_mm.points) / len(points_mm)
    seeds = slice(_PLANE_SEED_COUNT)
    heights_mm = normals[seeds] @ points_mm.T - dot(normals, points_mm)[seeds, None]
    is_flat = np.abs(heights_mm) < _FLATNESS_MM
    for seed in np.argsort(-is_flat.sum(1))[:4]:
        normal, inlier_mask = normals[seed], is_flat[seed] & (normals @ normals[seed] > 0.9)
        for _ in range(3):
            centre_mm = points_mm[inlier_mask].mean(0)
            offsets_mm = points_mm[inlier_mask] - centre_mm
            axis = np.linalg.eigh(offsets_mm.T @ offsets_mm)[1][:, 0]
            normal = axis * np.sign(axis @ normal)
            plane_heights_mm = (points_mm - centre_mm) @ normal
            inlier_mask = (np.abs(plane_heights_mm) < _FLATNESS_MM) & (normals @ normal > 0.9)
            if inlier_mask.sum() * area_per_point_mm2 < _MIN_CUT_AREA_MM2 / 2:
                break
        flat_count = np.count_nonzero(inlier_mask)
        if (
            flat_count * area_per_point_mm2 > _MIN_CUT_AREA_MM2
            and flat_count > _MIN_FLAT_FRACTION * np.sum(np.abs(plane_heights_mm) < _RIM_DEPTH_MM)
            and np.mean(plane_heights_mm > _RIM_DEPTH_MM) < _MAX_OUTSIDE_FRACTION
        ):
            return np.r_[normal, -normal @ centre_mm]
    return None


def extract_outer_surface(pool: PointPool, to_frame: np.ndarray) -> OuterSurface:
    """Return the scan's outer surface around the origin of `to_frame`, in that frame."""
    # The views' axes and pixels are fixed to the scan, so that a slightly different `to_frame`
    # selects the same points.
    to_canonical, to_scan = pool.scan_to_canonical, np.linalg.inv(to_frame)
    log_scale = np.log(get_scale_factor(to_frame) / get_scale_factor(to_canonical))
    scale = np.exp(_LOG_SCALE_STEP * np.round(log_scale / _LOG_SCALE_STEP))
    grid_origin_mm = -scale * transform_points(to_canonical, to_scan[:3, 3])
    to_grid = build_affine(scale * np.eye(3), grid_origin_mm) @ to_canonical
    radius_mm = _CROP_RADIUS_MM * get_scale_factor(to_grid @ to_scan)
    cloud_mm = pool.sample_crop(to_grid, radius_mm, _AREA_PER_POINT_MM2)
    visible_mm = _select_visible_points(cloud_mm, grid_origin_mm)
    surface = OuterSurface(
        visible_mm.apply_transform(to_frame @ np.linalg.inv(to_grid)), np.empty((0, 4))
    )
    for _ in range(_MAX_PLANE_COUNT):
        if (plane := _find_cut_plane(surface.cloud_mm)) is None:
            break
        surface = OuterSurface(surface.cloud_mm, np.r_[surface.cut_planes, [plane]])
        is_cut = surface.find_cut_points(surface.cloud_mm.points)
        surface = OuterSurface(surface.cloud_mm.select(~is_cut), surface.cut_planes)
    if len(surface.cloud_mm.points) < _MIN_POINT_COUNT:
        raise InputError("no head found")
    return surface
