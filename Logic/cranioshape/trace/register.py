"""Registers a custom template to a surface in any pose, with no trained network.

Lengths are in the fitting frame, so that the constants hold for an anatomy of any size.
"""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.mesh import Mesh, normalize_vectors
from cranioshape.geometry.transforms import (
    MIRROR_X,
    build_affine,
    fit_similarity,
)
from cranioshape.trace.custom_template import compute_normalizing_transform
from cranioshape.trace.matching import (
    Matches,
    build_stiffness_matrix,
    fit_normal_offsets,
    weigh_matches,
)
from cranioshape.trace.point_pool import PointCloud
from cranioshape.trace.posterior import (
    DeformationPrior,
    build_deformation_fields_mm,
    build_landmark_constraints,
    build_pose_basis_mm,
    expand_along_axes,
)
from cranioshape.trace.template import Template

# For each round of the search: poses kept from the previous one, points, and ICP iterations.
_SEARCH_ROUNDS = ((84, 100, 6), (12, 400, 12), (3, 1500, 15))
_TARGETS_PER_POINT = 4
_CURVED_FRACTION = 0.2
_CURVED_POINT_COUNT, _CURVED_ITERATION_COUNT = 600, 20
_MAX_MIRRORED_ERROR_RATIO = 0.85
# Against its own mirror image, a head has 1.2 to 1.7 times the error of resampling; a femur 3.5.
_MAX_SYMMETRY_ERROR_RATIO = 2.2
_BASIS_RANK, _KERNEL_SCALES_MM, _STRETCH_STD = 300, ((60.0, 4.0), (15.0, 1.2)), 0.1
_TOLERANCES_MM = np.geomspace(12, 1, 20)
# A coarse fit needs few points, so their count is inversely proportional to the tolerance.
_POINT_COUNT_AT_1_MM, _MIN_POINT_COUNT = 2048, 512
_DETAIL_TOLERANCES_MM, _DETAIL_STIFFNESS = (1.5, 1.0, 0.7), 0.3


def _sample_cloud(mesh: Mesh, count: int) -> PointCloud:
    return PointCloud(*mesh.sample_surface(count, np.random.default_rng(0)))


def _compute_principal_axes(points_mm: np.ndarray) -> np.ndarray:
    axes = np.linalg.eigh(np.cov(points_mm.T))[1]
    return axes * np.linalg.det(axes)


class _RigidAligner:
    """Symmetric iterative closest points (ICP), from the first `count` points of each cloud."""

    def __init__(self, scan: PointCloud, template: PointCloud, count: int) -> None:
        self._scan, self._template, self._count = scan, template, count
        self._scan_tree, self._template_tree = (
            KDTree(each.take_first(_TARGETS_PER_POINT * count).features)
            for each in (scan, template)
        )

    def run_icp(self, matrix: np.ndarray, iteration_count: int) -> tuple[float, np.ndarray]:
        """Return the mean error and the improved similarity from the scan to the template."""
        sources, targets = (each.take_first(self._count) for each in (self._scan, self._template))
        for _ in range(iteration_count):
            forward_mm, target_indices = self._template_tree.query(
                sources.apply_transform(matrix).features
            )
            backward_mm, source_indices = self._scan_tree.query(
                targets.apply_transform(np.linalg.inv(matrix)).features
            )
            matrix = fit_similarity(
                np.r_[sources.points, self._scan.points[source_indices]],
                np.r_[self._template.points[target_indices], targets.points],
            )
        return float(np.r_[forward_mm, backward_mm].mean()), matrix


def _select_curved_points(cloud: PointCloud) -> PointCloud:
    """Return the `_CURVED_FRACTION` of `cloud` around which its normals vary most."""
    variations = cloud.compute_normal_variations()
    return cloud.select(variations >= np.quantile(variations, 1 - _CURVED_FRACTION))


def _search_pose(scan: PointCloud, template: PointCloud) -> tuple[float, np.ndarray]:
    """Return the mean error of the best similarity from `scan` to `template`, and its matrix."""
    rotations = np.concatenate([Rotation.create_group(group).as_matrix() for group in "OI"])
    rotations = (
        _compute_principal_axes(template.points)
        @ rotations
        @ _compute_principal_axes(scan.points).T
    )

    candidates = [(0.0, build_affine(rotation)) for rotation in rotations]
    for kept_count, count, iteration_count in _SEARCH_ROUNDS:
        aligner = _RigidAligner(scan, template, count)
        candidates = [
            aligner.run_icp(matrix, iteration_count) for _, matrix in candidates[:kept_count]
        ]
        candidates.sort(key=lambda pair: pair[0])
    return candidates[0]


class CustomTemplateRegistration:
    def __init__(self, template: Template) -> None:
        self._template, controls_mm = template, template.controls_mm
        self._cloud = _sample_cloud(template.frame_mesh_mm, 6000)
        self._curved_cloud = _select_curved_points(self._cloud)
        kernels = [(length, np.full(len(controls_mm), std)) for length, std in _KERNEL_SCALES_MM]
        modes_mm = [build_pose_basis_mm(controls_mm), expand_along_axes(_STRETCH_STD * controls_mm)]
        self._prior = DeformationPrior(
            controls_mm,
            np.concatenate(modes_mm, 2, dtype=np.float32),
            build_deformation_fields_mm(controls_mm, kernels, _BASIS_RANK),
        )
        stiffnesses = np.full(len(template.mesh_mm.vertices), _DETAIL_STIFFNESS)
        self._stiffness_matrix = build_stiffness_matrix(template.mesh_mm, stiffnesses)

    @cached_property
    def _symmetry(self) -> np.ndarray:
        """The reflection that maps the template onto itself, or the identity if it has a side.

        A symmetric anatomy, such as a head, has no other side, although a subject's own asymmetry
        can make its mirror image fit better.
        """
        rng = np.random.default_rng(1)
        cloud = PointCloud(*self._template.frame_mesh_mm.sample_surface(6000, rng))
        sampling_error_mm = KDTree(self._cloud.features).query(cloud.features)[0].mean()
        error_mm, matrix = _search_pose(cloud.apply_transform(MIRROR_X), self._cloud)
        is_symmetric = error_mm < _MAX_SYMMETRY_ERROR_RATIO * sampling_error_mm
        return matrix @ MIRROR_X if is_symmetric else np.eye(4)

    def estimate_pose(self, scan: Mesh) -> np.ndarray:
        """Return the transform into the fitting frame. It mirrors a contralateral `scan`."""
        normalization = compute_normalizing_transform(scan)
        cloud = _sample_cloud(scan, 6000).apply_transform(normalization)
        (direct_error_mm, direct), (mirrored_error_mm, mirrored) = (
            _search_pose(each, self._cloud) for each in (cloud, cloud.apply_transform(MIRROR_X))
        )
        is_mirrored = mirrored_error_mm < _MAX_MIRRORED_ERROR_RATIO * direct_error_mm
        pose = self._symmetry @ mirrored @ MIRROR_X if is_mirrored else direct
        # By area, a skewed vault would outweigh the face, and rotate the template off its features.
        curved_cloud = _select_curved_points(cloud.apply_transform(pose))
        aligner = _RigidAligner(curved_cloud, self._curved_cloud, _CURVED_POINT_COUNT)
        return aligner.run_icp(np.eye(4), _CURVED_ITERATION_COUNT)[1] @ pose @ normalization

    def deform_template(
        self, scan: Mesh, initial_mm: np.ndarray, landmarks_mm: Mapping[str, np.ndarray]
    ) -> Mesh:
        """Return the fitted template, from `scan` in the fitting frame and (K, 3) controls."""
        template, dense_cloud = self._template, _sample_cloud(scan, 60_000)
        tree = build_kd_tree(dense_cloud.features)

        def match_cloud(cloud: PointCloud, tolerance_mm: float) -> Matches:
            nearest_indices = tree.query(cloud.features)[1]
            offsets_mm = dense_cloud.points[nearest_indices] - cloud.points
            return weigh_matches(
                offsets_mm, cloud.normals, dense_cloud.normals[nearest_indices], tolerance_mm, 2.0
            )

        current_mm = initial_mm
        for tolerance_mm in _TOLERANCES_MM:
            fit = PointCloud(current_mm, template.compute_control_normals(current_mm))
            constraints = build_landmark_constraints(template, current_mm, landmarks_mm)
            count = max(_MIN_POINT_COUNT, int(_POINT_COUNT_AT_1_MM / tolerance_mm))
            count = min(count, len(initial_mm))
            noise_mm = tolerance_mm * np.sqrt(count / len(initial_mm))
            matches = match_cloud(fit.take_first(count), tolerance_mm)
            constraints.append(matches.to_constraints(np.arange(count), noise_mm))
            # Without reverse matches, the fit would not reach the scan's tips and ridges.
            sparse_cloud = dense_cloud.take_first(count)
            control_indices = KDTree(fit.features).query(sparse_cloud.features)[1]
            offsets_mm = sparse_cloud.points - current_mm[control_indices]
            normals = fit.normals[control_indices]
            # Heights along the mean of two normals are zero wherever both points lie on one arc.
            mean_normals = normalize_vectors(normals + sparse_cloud.normals)
            reverse_matches = weigh_matches(
                offsets_mm, normals, mean_normals, 3 * tolerance_mm, np.inf
            )
            constraints.append(reverse_matches.to_constraints(control_indices, noise_mm))
            current_mm = self._prior.solve_map_mm(initial_mm, 1e3, current_mm, constraints)

        def match_vertices(mesh: Mesh, tolerance_mm: float) -> Matches:
            return match_cloud(PointCloud(mesh.vertices, mesh.vertex_normals), tolerance_mm)

        fitted = template.warp_mesh(current_mm)
        return fit_normal_offsets(
            fitted, self._stiffness_matrix, match_vertices, _DETAIL_TOLERANCES_MM
        )
