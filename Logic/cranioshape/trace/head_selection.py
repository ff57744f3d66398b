"""Selects the patient's head in a scan that may hold a carer's too."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial import KDTree

from cranioshape.geometry.mesh import compute_norms, dot
from cranioshape.geometry.transforms import build_affine, get_scale_factor, transform_points
from cranioshape.schema.flags import Flag, FlagCode
from cranioshape.trace.head_template import load_head_template
from cranioshape.trace.locate import (
    HEAD_RADIUS_MM,
    MAX_PREDICTED_ERROR_MM,
    HeadPose,
    locate_head,
    search_pose,
)
from cranioshape.trace.locator import POINT_COUNT
from cranioshape.trace.point_pool import PointCloud, PointPool

# Another head is sought where the scan is spherical, at these multiples of the first one's size.
_RELATIVE_RADII = (0.6, 0.75, 0.93, 1.15, 1.45)
_AREA_PER_VOTE_MM2, _MAX_VOTER_COUNT, _SEED_COUNT = 150.0, 5000, 600
# As multiples of a head's radius: a vote's reach, the extent of a head, and the locator's crop.
_VOTE_RADIUS, _HEAD_EXTENT, _CROP_RADIUS = 0.4, 1.4, 2.4
_MIN_SPHERICITY = 0.17
_ROTATION_COUNTS = (1, 4)
# A head that is smaller by this factor is the child, and the other is the adult who holds it.
_MAX_CHILD_SIZE_RATIO = 0.87
# A head of which the scan shows less than this, relative to the other, was not its target.
_MIN_COVERAGE_RATIO, _COVERAGE_DISTANCE_MM = 0.55, 15.0


@dataclass(frozen=True)
class _Sphere:
    centre_mm: np.ndarray
    radius_mm: float
    sphericity: float
    """1 for a whole sphere, and 0 for a cylinder or a plane."""


def _find_sphere(cloud_mm: PointCloud, area_per_point_mm2: float) -> _Sphere:
    """Return the sphere through whose centre the most varied normals of `cloud_mm` pass."""
    normals = np.r_[cloud_mm.normals, -cloud_mm.normals]
    tensors = (normals[:, :, None] * normals[:, None]).reshape(-1, 9).astype(np.float32)
    spheres = []
    for radius_mm in HEAD_RADIUS_MM * np.array(_RELATIVE_RADII):
        votes_mm = (np.tile(cloud_mm.points, (2, 1)) + radius_mm * normals).astype(np.float32)
        seeds_mm = np.concatenate([half[: _SEED_COUNT // 2] for half in np.split(votes_mm, 2)])
        thresholds = dot(seeds_mm, seeds_mm)[:, None] - np.float32(_VOTE_RADIUS * radius_mm) ** 2
        is_near = 2 * seeds_mm @ votes_mm.T - dot(votes_mm, votes_mm) > thresholds
        min_eigenvalues = np.linalg.eigvalsh((is_near @ tensors).reshape(-1, 3, 3))[:, 0]
        best = min_eigenvalues.argmax()
        sphericity = min_eigenvalues[best] * area_per_point_mm2 / (4 / 3 * np.pi * radius_mm**2)
        spheres.append(_Sphere(seeds_mm[best].astype(float), radius_mm, float(sphericity)))
    return max(spheres, key=lambda sphere: sphere.sphericity)


def _locate_other_head(pool: PointPool, first: HeadPose, device: torch.device) -> HeadPose | None:
    """Return a recognized head, away from `first` if that is one too."""
    cloud_mm = pool.cloud.apply_transform(first.scan_to_frame)
    area_per_point_mm2 = pool.area_per_point * get_scale_factor(first.scan_to_frame) ** 2
    if first.is_recognized:
        cloud_mm = cloud_mm.select(compute_norms(cloud_mm.points) > _HEAD_EXTENT * HEAD_RADIUS_MM)
    if (point_count := len(cloud_mm.points)) < POINT_COUNT:
        return None
    area_mm2 = point_count * area_per_point_mm2
    voters_mm = cloud_mm.take_first(
        int(np.clip(area_mm2 / _AREA_PER_VOTE_MM2, 1, _MAX_VOTER_COUNT))
    )
    sphere = _find_sphere(voters_mm, area_mm2 / len(voters_mm.points))
    if sphere.sphericity < _MIN_SPHERICITY:
        return None
    to_sphere = build_affine(np.eye(3) / sphere.radius_mm, -sphere.centre_mm / sphere.radius_mm)
    distances = compute_norms(transform_points(to_sphere, cloud_mm.points))
    pose = search_pose(
        cloud_mm.select(distances < _CROP_RADIUS), to_sphere, _ROTATION_COUNTS, device
    )
    other = HeadPose(pose.scan_to_frame @ first.scan_to_frame, pose.predicted_error_mm)
    return other if other.is_recognized else None


def _measure_coverage(pool: PointPool, pose: HeadPose) -> float:
    """Return the fraction of the template that lies near the scan in `pose`."""
    points_mm = transform_points(pose.scan_to_frame, pool.cloud.points)
    tree = KDTree(
        points_mm[compute_norms(points_mm) < _CROP_RADIUS * HEAD_RADIUS_MM][: POINT_COUNT * 4]
    )
    return float(np.mean(tree.query(load_head_template().controls_mm)[0] < _COVERAGE_DISTANCE_MM))


def _choose_patient(pool: PointPool, poses: list[HeadPose]) -> tuple[HeadPose, Flag | None]:
    """Of two heads, return the child's or else the more complete one, with a flag if in doubt."""
    larger, smaller = sorted(poses, key=lambda pose: get_scale_factor(pose.scan_to_frame))
    larger_to_smaller = smaller.scan_to_frame @ np.linalg.inv(larger.scan_to_frame)
    separation = float(np.linalg.norm(larger_to_smaller[:3, 3])) / (2 * HEAD_RADIUS_MM)
    is_child = 1 / get_scale_factor(larger_to_smaller) < _MAX_CHILD_SIZE_RATIO
    smaller_coverage, larger_coverage = (
        _measure_coverage(pool, pose) for pose in (smaller, larger)
    )
    flag = Flag(FlagCode.MULTIPLE_HEADS, separation)
    if smaller_coverage < _MIN_COVERAGE_RATIO * larger_coverage:
        return larger, flag if is_child else None
    return (
        smaller,
        None if is_child or larger_coverage < _MIN_COVERAGE_RATIO * smaller_coverage else flag,
    )


def locate_patient(pool: PointPool, device: torch.device) -> tuple[np.ndarray, Flag | None]:
    """Return the similarity from the scan to the frame of the patient's head."""
    pose, flag = locate_head(pool, device), None
    if not pose.is_recognized:
        # Two heads in one view can confuse the locator.
        pose = _locate_other_head(pool, pose, device) or pose
    if not pose.is_recognized:
        flag = Flag(FlagCode.HEAD_NOT_RECOGNIZED, pose.predicted_error_mm, MAX_PREDICTED_ERROR_MM)
    elif other := _locate_other_head(pool, pose, device):
        pose, flag = _choose_patient(pool, [pose, other])
    return pose.scan_to_frame, flag
