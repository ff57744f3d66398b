"""Estimates the pose of a scan that holds only a vault, without the networks.

Without the ears, the locator can be confident of a pose that faces backwards. Here a stiff model
is fitted from several headings. The vault's shape selects among them, with whatever remains
of the ears, the orbits and the nose. Lengths are in the fitting frame.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.spatial.transform import Rotation

from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.mesh import build_orthonormal_frames, compute_norms, normalize_vectors
from cranioshape.geometry.transforms import (
    build_affine,
    fit_similarity,
    get_scale_factor,
    transform_points,
)
from cranioshape.trace.head_template import load_head_template
from cranioshape.trace.matching import weigh_matches
from cranioshape.trace.outer_surface import OuterSurface
from cranioshape.trace.point_pool import PointCloud
from cranioshape.trace.posterior import DeformationPrior, PlaneConstraints, build_pose_basis_mm
from cranioshape.trace.refine import build_priors
from cranioshape.trace.template import Region

_JAW_LEVEL_MM, _COVERAGE_DISTANCE_MM, _MAX_JAW_FRACTION = -60.0, 10.0, 0.05
_MIN_EAR_POINT_COUNT = 20
# Of the mean normal: 0 for a closed surface, and 0.5 for a hemisphere.
_OPENNESS_RANGE = (0.12, 0.65)
# The template's vault: the upper quartile of its horizontal radius, and its height.
_VAULT_RADIUS_MM, _CROWN_HEIGHT_MM = 73.0, 88.0
_HEADING_COUNT, _FIELD_COUNT, _MODE_COUNT = 8, 30, 30
_TOLERANCES_MM = (16.0, 10.0, 7.0, 5.0, 4.0, 3.0, 2.5, 2.0)
_POINT_COUNT, _CANDIDATE_COUNT, _MAX_CURVED_COUNT, _FULL_WEIGHT_CURVED_COUNT = 300, 4000, 200, 50
# A point is curved if its normal variation exceeds this, and this multiple of the scan's median.
_MIN_NORMAL_VARIATION, _VARIATION_PER_MEDIAN = 0.05, 3.5
_MIN_TEMPLATE_VARIATION, _MIN_CURVED_LEVEL_MM, _MAX_CURVED_DISTANCE_MM = 0.03, -35.0, 12.0
# The cost adds the mean residual, the mean distance of curved points, and the mean deformation.
_RESIDUAL_WEIGHT, _CURVED_WEIGHT = 10.0, 2.0
# Beyond these, a vault is too unusual for its shape to tell where its midline is.
_MAX_RESIDUAL_MM, _MAX_DEFORMATION_MM = 0.6, 7.5
# A pose is recognized if each one that differs by this angle costs this much more.
_MAX_AGREEING_ANGLE_DEG, _MIN_COST_MARGIN = 30.0, 1.5


@dataclass(frozen=True)
class VaultPose:
    to_frame: np.ndarray
    """From the coordinates of the surface that was given."""
    controls_mm: np.ndarray
    cost: float
    is_plausible: bool

    def agrees_with(self, other_to_frame: np.ndarray) -> bool:
        relative = self.to_frame @ np.linalg.inv(other_to_frame)
        rotation = Rotation.from_matrix(relative[:3, :3] / get_scale_factor(relative))
        return bool(np.degrees(rotation.magnitude()) < _MAX_AGREEING_ANGLE_DEG)


def _select_curved_points(surface: OuterSurface) -> PointCloud:
    cloud_mm = surface.cloud_mm.take_first(_CANDIDATE_COUNT)
    variations = cloud_mm.compute_normal_variations()
    threshold = max(_MIN_NORMAL_VARIATION, _VARIATION_PER_MEDIAN * np.median(variations))
    return cloud_mm.select(variations > threshold)


def ends_above_ears(surface: OuterSurface) -> bool:
    """Return whether `surface`, of a head in the fitting frame, lacks both the jaw and the ears."""
    template = load_head_template()
    controls_mm = template.controls_mm
    jaw_distances_mm = surface.point_tree.query(
        controls_mm[controls_mm[:, 2] < _JAW_LEVEL_MM], distance_upper_bound=_COVERAGE_DISTANCE_MM
    )[0]
    if np.isfinite(jaw_distances_mm).mean() > _MAX_JAW_FRACTION:
        return False
    # In a wrong pose, smooth vault can lie where the ears belong, so only curved points count.
    indices = build_kd_tree(controls_mm).query(_select_curved_points(surface).points)[1]
    is_on_ear = template.regions[Region.EARS][template.control_indices[indices]]
    return bool(is_on_ear.sum() < _MIN_EAR_POINT_COUNT)


@cache
def _build_stiff_prior() -> DeformationPrior:
    prior = build_priors()[min(build_priors())]
    modes_mm = [build_pose_basis_mm(prior.mean_mm), prior.modes_mm[..., :_MODE_COUNT]]
    return DeformationPrior(
        prior.mean_mm,
        np.concatenate(modes_mm, 2, dtype=np.float32),
        prior.fields_mm[:, :_FIELD_COUNT].copy(),
    )


@cache
def _find_curved_vertices() -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the template's upper features, and of the control nearest to each."""
    template = load_head_template()
    mesh_mm = template.mesh_mm
    variations = 1 - compute_norms(mesh_mm.smooth_vertex_values(mesh_mm.vertex_normals, 5))
    indices = np.flatnonzero(
        (variations > _MIN_TEMPLATE_VARIATION) & (mesh_mm.vertices[:, 2] > _MIN_CURVED_LEVEL_MM)
    )
    return indices, build_kd_tree(template.controls_mm).query(mesh_mm.vertices[indices])[1]


def _match_curved_points(
    curved: PointCloud, controls_mm: np.ndarray, tolerance_mm: float
) -> tuple[PlaneConstraints, np.ndarray]:
    """Return constraints that draw the template's features to `curved`, and their distances."""
    template, (vertex_indices, control_indices) = load_head_template(), _find_curved_vertices()
    targets = PointCloud(template.mesh_mm.vertices, template.mesh_mm.vertex_normals).select(
        vertex_indices
    )
    displacements_mm = (controls_mm - template.controls_mm)[control_indices]
    targets = PointCloud(targets.points + displacements_mm, targets.normals)
    distances_mm, indices = build_kd_tree(targets.features).query(curved.features)
    weights = 1 / (1 + (distances_mm / (2 * tolerance_mm + 2)) ** 2) ** 2
    constraints = PlaneConstraints.create_at_points(
        control_indices[indices], curved.points - targets.points[indices], weights / tolerance_mm**2
    )
    return constraints.merge_by_control(), distances_mm


def _fit_stiff_model(samples: PointCloud, curved: PointCloud, to_frame: np.ndarray) -> VaultPose:
    """Fit by matches from the scan to the model, which leave the missing parts free."""
    template, prior = load_head_template(), _build_stiff_prior()
    samples, curved = samples.apply_transform(to_frame), curved.apply_transform(to_frame)
    controls_mm = template.controls_mm
    for tolerance_mm in _TOLERANCES_MM:
        fit = PointCloud(controls_mm, template.compute_control_normals(controls_mm))
        indices = build_kd_tree(fit.features).query(samples.features)[1]
        offsets_mm, normals = samples.points - controls_mm[indices], fit.normals[indices]
        matches = weigh_matches(offsets_mm, normals, samples.normals, 4 * tolerance_mm, np.inf, 0.5)
        curved_constraints, distances_mm = _match_curved_points(curved, controls_mm, tolerance_mm)
        constraints = [matches.to_constraints(indices, tolerance_mm), curved_constraints]
        controls_mm = prior.solve_map_mm(controls_mm, np.inf, controls_mm, constraints)
    step = fit_similarity(controls_mm, template.controls_mm)
    controls_mm = transform_points(step, controls_mm)
    residual_mm = np.abs(matches.heights_mm).mean()
    deformation_mm = compute_norms(controls_mm - prior.mean_mm).mean()
    curved_mm = distances_mm.clip(max=_MAX_CURVED_DISTANCE_MM).sum() / max(
        len(distances_mm), _FULL_WEIGHT_CURVED_COUNT
    )
    return VaultPose(
        step @ to_frame,
        controls_mm,
        float(_RESIDUAL_WEIGHT * residual_mm + _CURVED_WEIGHT * curved_mm + deformation_mm),
        bool(residual_mm < _MAX_RESIDUAL_MM and deformation_mm < _MAX_DEFORMATION_MM),
    )


def _list_initial_poses(cloud_mm: PointCloud) -> list[np.ndarray]:
    """Return similarities that put the dome `cloud_mm` on the template's vault, at all headings."""
    axes = build_orthonormal_frames(normalize_vectors(cloud_mm.normals.mean(0)))
    coordinates_mm = cloud_mm.points @ axes.T
    bottom_mm, top_mm = np.quantile(coordinates_mm[:, 2], (0.01, 0.99))
    horizontal_mm = coordinates_mm[:, :2]
    centre_mm = horizontal_mm[coordinates_mm[:, 2] >= 0.8 * bottom_mm + 0.2 * top_mm].mean(0)
    scale = _VAULT_RADIUS_MM / np.quantile(compute_norms(horizontal_mm - centre_mm), 0.75)
    upright = build_affine(
        scale * axes, np.r_[-scale * centre_mm, _CROWN_HEIGHT_MM - scale * top_mm]
    )
    long_axis = np.linalg.eigh(np.cov(horizontal_mm.T))[1][:, 1]
    headings_rad = np.arctan2(*long_axis) + np.linspace(0, 2 * np.pi, _HEADING_COUNT, False)
    rotations = Rotation.from_rotvec(np.outer(headings_rad, (0, 0, 1))).as_matrix()
    return [build_affine(rotation) @ upright for rotation in rotations]


def estimate_vault_pose(surface: OuterSurface) -> VaultPose | None:
    """Return the pose of `surface` if it is recognizably a vault that is open at its base."""
    cloud_mm = surface.cloud_mm.take_first(_CANDIDATE_COUNT)
    if not _OPENNESS_RANGE[0] < np.linalg.norm(cloud_mm.normals.mean(0)) < _OPENNESS_RANGE[1]:
        return None
    samples = cloud_mm.take_first(_POINT_COUNT)
    curved = _select_curved_points(surface).take_first(_MAX_CURVED_COUNT)
    poses = [_fit_stiff_model(samples, curved, each) for each in _list_initial_poses(cloud_mm)]
    best = min(poses, key=lambda pose: pose.cost)
    rivals = [pose for pose in poses if pose.cost < best.cost + _MIN_COST_MARGIN]
    is_unambiguous = all(best.agrees_with(pose.to_frame) for pose in rivals)
    return best if best.is_plausible and is_unambiguous else None
