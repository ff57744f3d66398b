"""Estimates the position, orientation and size of the head in a raw scan."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from cranioshape.geometry.mesh import compute_norms
from cranioshape.geometry.transforms import (
    build_affine,
    fit_similarity,
    get_scale_factor,
    transform_points,
)
from cranioshape.networks.weights import get_pretrained_path, load_network
from cranioshape.trace.locator import POINT_COUNT, Locator
from cranioshape.trace.point_pool import PointCloud, PointPool
from cranioshape.trace.pose_rounding import round_similarity

_CROP_RADIUS_MM = 150.0
HEAD_RADIUS_MM = 78.0
# The initial rotations in each round. One is enough for most scans.
_ROTATION_COUNTS = (1, 4, 4, 4, 4, 4, 4)
# Each refinement's crop radius, and how many candidate poses it keeps.
_REFINEMENTS = ((np.inf, 4), (1.3 * _CROP_RADIUS_MM, 2), (_CROP_RADIUS_MM, 1), (_CROP_RADIUS_MM, 1))
# Predicted errors below which the search stops, and below which the network's scale is used.
_CONVERGED_ERROR_MM, _MAX_SCALING_ERROR_MM = 10.5, 20.0
MAX_PREDICTED_ERROR_MM = 14.0
"""Above this, no head was recognised. Below it, the search stops at a pose that it finds twice."""


@dataclass(frozen=True)
class HeadPose:
    scan_to_frame: np.ndarray
    predicted_error_mm: float
    """The error that the network predicts for its template coordinates of the head's points."""

    @property
    def is_recognized(self) -> bool:
        return self.predicted_error_mm <= MAX_PREDICTED_ERROR_MM

    def agrees_with(self, other_to_frame: np.ndarray) -> bool:
        poles_mm = HEAD_RADIUS_MM * np.r_[np.eye(3), -np.eye(3)]
        other_to_self = self.scan_to_frame @ np.linalg.inv(other_to_frame)
        distances_mm = compute_norms(transform_points(other_to_self, poles_mm) - poles_mm)
        return bool(distances_mm.max() < _CONVERGED_ERROR_MM)


@cache
def _load_locator(device: torch.device) -> Locator:
    return load_network(get_pretrained_path("locator"), Locator, device)


@dataclass(frozen=True)
class _ViewPrediction:
    """One view of the scan, with the locator's outputs for each of its points."""

    scan_to_view: np.ndarray
    points: np.ndarray
    head_probabilities: np.ndarray
    template_coordinates_mm: np.ndarray
    errors_mm: np.ndarray

    def compute_centring_transform(self) -> np.ndarray:
        """Return the transform that gives the head's points the template's centre and size."""
        weights = self.head_probabilities**3 + 1e-12
        centre = np.average(self.points, 0, weights)
        radii = np.linalg.norm(self.points - centre, axis=1)
        scale = HEAD_RADIUS_MM / np.quantile(radii, 0.5, weights=weights, method="inverted_cdf")
        return build_affine(scale * np.eye(3), -scale * centre)

    def estimate_pose(self) -> HeadPose:
        targets_mm = self.template_coordinates_mm
        confidences = weights = self.head_probabilities**2 / self.errors_mm + 1e-12
        for _ in range(4):
            to_frame = fit_similarity(self.points, targets_mm, weights)
            residuals_mm = transform_points(to_frame, self.points) - targets_mm
            weights = confidences / (1 + (np.linalg.norm(residuals_mm, axis=1) / 25) ** 4)
        error_mm = np.average(self.errors_mm, weights=confidences)
        # A false detection can be confident of a few points, so penalize a small fraction of head.
        error_mm /= min(1.0, 5 * self.head_probabilities.mean() + 1e-6)
        if error_mm > _MAX_SCALING_ERROR_MM:
            # Uncertain coordinates regress to their mean, so only their rotation is used.
            rotation = build_affine(to_frame[:3, :3] / get_scale_factor(to_frame))
            to_frame = rotation @ self.compute_centring_transform()
        return HeadPose(round_similarity(to_frame) @ self.scan_to_view, float(error_mm))


@torch.no_grad()
def _predict_views(
    cloud: PointCloud, transforms: list[np.ndarray], radius_mm: float, device: torch.device
) -> list[_ViewPrediction]:
    views = np.array([cloud.sample_view(each, POINT_COUNT, radius_mm) for each in transforms])
    points, normals = torch.tensor(views, dtype=torch.float32, device=device).unbind(1)
    output = _load_locator(device)(points, normals)
    tensors = (
        output.head_logits.sigmoid(),
        output.template_coordinates_mm,
        output.log_errors_mm.exp(),
    )
    arrays = (tensor.double().cpu().numpy() for tensor in tensors)
    return list(map(_ViewPrediction, transforms, views[:, 0], *arrays))


def search_pose(
    cloud: PointCloud, to_origin: np.ndarray, rotation_counts: Iterable[int], device: torch.device
) -> HeadPose:
    """Predict from several rotations of the whole `cloud`, refine on crops, and keep the best."""
    rng, best_pose = np.random.default_rng(0), HeadPose(to_origin, np.inf)
    for rotation_count in rotation_counts:
        # The four rotations of D2 are as far from each other as rotations can be.
        rotations = (Rotation.create_group("D2") * Rotation.random(None, rng)).as_matrix()
        transforms = [build_affine(rotation) @ to_origin for rotation in rotations[:rotation_count]]
        for radius_mm, kept_count in _REFINEMENTS:
            predictions = _predict_views(cloud, transforms, radius_mm, device)
            poses = [prediction.estimate_pose() for prediction in predictions]
            poses.sort(key=lambda pose: pose.predicted_error_mm)
            is_stationary = np.isfinite(radius_mm) and poses[0].agrees_with(transforms[0])
            if is_stationary and poses[0].predicted_error_mm < _CONVERGED_ERROR_MM:
                return poses[0]
            transforms = [pose.scan_to_frame for pose in poses[:kept_count]]
        is_confirmed = best_pose.agrees_with(poses[0].scan_to_frame)
        best_pose = min(best_pose, poses[0], key=lambda pose: pose.predicted_error_mm)
        max_error_mm = MAX_PREDICTED_ERROR_MM if is_confirmed else _CONVERGED_ERROR_MM
        if best_pose.predicted_error_mm < max_error_mm:
            break
    return best_pose


def locate_head(pool: PointPool, device: torch.device) -> HeadPose:
    """Return the pose of the scan's most recognizable head."""
    points = transform_points(pool.scan_to_canonical, pool.cloud.points[:10_000])
    centre = np.median(points, axis=0)
    size = np.median(compute_norms(points - centre))
    to_origin = build_affine(np.eye(3) / size, -centre / size) @ pool.scan_to_canonical
    return search_pose(pool.cloud, to_origin, _ROTATION_COUNTS, device)
