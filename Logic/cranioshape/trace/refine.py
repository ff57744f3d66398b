"""Refines TRACE's prediction on the scan: first over all of it, then over its skin alone.

Lengths are in the fitting frame, so that the constants hold for a head of any size.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree
from scipy.special import softmax

from cranioshape.geometry.closest_points import SurfaceLocator
from cranioshape.geometry.mesh import Mesh, compute_norms, dot, normalize_vectors
from cranioshape.trace.head_template import load_head_template
from cranioshape.trace.matching import (
    Matches,
    build_stiffness_matrix,
    fit_normal_offsets,
    weigh_matches,
)
from cranioshape.trace.occlusion import Occlusion, find_occlusion
from cranioshape.trace.outer_surface import OuterSurface
from cranioshape.trace.point_pool import PointCloud
from cranioshape.trace.posterior import (
    DeformationPrior,
    build_deformation_fields_mm,
    build_landmark_constraints,
)
from cranioshape.trace.slide import slide_vertices
from cranioshape.trace.template import Region

# Smooth deformations beside the template's modes: their length scale, and their standard deviation
# on the vault and elsewhere. A vault has no small bumps, so those in a scan are hair.
_KERNEL_SCALES_MM = ((80.0, 6.5, 6.5), (20.0, 0.12, 1.8))
# TRACE's errors are correlated between neighbouring points, so each point gets little weight.
_TRACE_NOISE_MM = 30.0
_FIT_NORMAL_WEIGHT, _MATCH_SAMPLE_COUNT, _MATCH_RADIUS_MM = 0.7, 5, 2.0
# Each iteration's tolerance, and its counts of matched controls and of deformation fields.
_COARSE_ITERATIONS = (
    (10.0, 512, 80), (7.0, 512, 80), (5.0, 512, 120), (3.5, 512, 120),
    (2.5, 1024, 180), (2.0, 1024, 180), (1.5, 1024, 260),
)  # fmt: skip
_FINE_ITERATIONS = ((1.2, 2048, 260), (1.0, 2048, 260))
# Below this tolerance, outward offsets at the neck count this many times larger.
_MAX_PENALTY_TOLERANCE_MM, _COLLAR_PENALTY = 4.5, 3.0
# The scan's noise as a fraction of the tolerance: on the head, and at the neck.
_SCAN_NOISE_FRACTIONS = (0.5, 2.0)
# For the reverse matches, from the scan to the fit.
_REVERSE_SUBSAMPLING, _REVERSE_RADIUS_MM, _MIN_REVERSE_TOLERANCE_MM = 3, 8.0, 2.0
_DETAIL_TOLERANCES_MM, _EXCLUDED_TOLERANCE_MM = (2.0, 1.5), 0.3
# Elsewhere, and on the vault.
_WIDE_TOLERANCE_FACTORS, _DETAIL_STIFFNESS = (1.0, 3.0), (0.3, 3.0)
_RIM_TOLERANCE_MM, _MAX_RIM_HEIGHT_MM, _MAX_RIM_OFFSET_MM = 0.5, 2.0, 0.9


@cache
def build_priors() -> dict[int, DeformationPrior]:
    """Return the prior with each of the field counts that the iterations use."""
    template = load_head_template()
    vault_weights = template.vault_weights[template.control_indices]
    kernels = [
        (length_mm, np.interp(vault_weights, (0, 1), (other_std_mm, vault_std_mm)))
        for length_mm, vault_std_mm, other_std_mm in _KERNEL_SCALES_MM
    ]
    field_counts = {count for *_, count in (*_COARSE_ITERATIONS, *_FINE_ITERATIONS)}
    fields_mm = build_deformation_fields_mm(template.controls_mm, kernels, max(field_counts))
    modes_mm = np.ascontiguousarray(template.modes_mm.transpose(1, 2, 0))
    return {
        count: DeformationPrior(template.mean_mm, modes_mm, fields_mm[:, :count])
        for count in field_counts
    }


@cache
def _build_detail_stiffness() -> sparse.csr_array:
    template = load_head_template()
    stiffnesses = np.interp(template.vault_weights, (0, 1), _DETAIL_STIFFNESS)
    return build_stiffness_matrix(template.mesh_mm, stiffnesses)


def _match_cloud(
    surface: OuterSurface, fit: PointCloud, tolerance_mm: float | np.ndarray, sample_count: int
) -> Matches:
    """Match each point of `fit` to the mean of its nearest samples, which has less noise."""
    distances_mm, indices = surface.feature_tree.query(
        fit.features,
        list(range(1, sample_count + 1)),
        distance_upper_bound=3 * np.max(tolerance_mm) + 4,
    )
    is_found = np.isfinite(distances_mm)
    weights = softmax(-(np.where(is_found, distances_mm / _MATCH_RADIUS_MM, 1e3) ** 2), 1)[:, None]
    nearest = surface.cloud_mm.select(indices * is_found)
    points_mm, normals = ((weights @ each)[:, 0] for each in (nearest.points, nearest.normals))
    means = PointCloud(points_mm, normalize_vectors(normals))
    matches = weigh_matches(
        means.points - fit.points, fit.normals, means.normals, tolerance_mm, 2.5, _FIT_NORMAL_WEIGHT
    )
    return matches.scale_weights(is_found[:, 0] * surface.compute_skin_weights(means))


def _match_protrusions(surface: OuterSurface, fit: PointCloud) -> tuple[np.ndarray, Matches]:
    """Match the scan to the controls `fit` on the nose and ears. Return their indices too.

    From inside a nose or an ear, the closest scan point is lateral, so its tip needs these
    reverse matches. Anywhere else, a reverse match from outside is likely a hand.
    """
    template = load_head_template()
    is_protruding = template.regions[Region.NOSE_AND_EARS][template.control_indices]
    samples = surface.cloud_mm.take_first(len(surface.cloud_mm.points) // _REVERSE_SUBSAMPLING)
    distances_mm = KDTree(fit.points[is_protruding]).query(
        samples.points, distance_upper_bound=3 * _REVERSE_RADIUS_MM
    )[0]
    samples = samples.select(np.isfinite(distances_mm))
    indices = KDTree(fit.features).query(samples.features)[1]
    samples, indices = samples.select(is_protruding[indices]), indices[is_protruding[indices]]
    targets = fit.select(indices)
    return indices, weigh_matches(
        samples.points - targets.points,
        targets.normals,
        samples.normals,
        _REVERSE_RADIUS_MM,
        4.0,
        _FIT_NORMAL_WEIGHT,
    ).scale_weights(surface.compute_skin_weights(samples))


def _fit_controls(
    surface: OuterSurface,
    predicted_mm: np.ndarray,
    landmarks_mm: Mapping[str, np.ndarray],
    current_mm: np.ndarray,
    excluded_mask: np.ndarray,
    iterations: Sequence[tuple[float, int, int]],
) -> np.ndarray:
    """Return the MAP controls, given TRACE's and the scan outside the (V,) `excluded_mask`."""
    template, priors = load_head_template(), build_priors()
    indices = template.control_indices
    neck_weights, is_skin = template.neck_weights[indices], ~excluded_mask[indices]
    for tolerance_mm, count, field_count in iterations:
        fit, active = (
            PointCloud(current_mm, template.compute_control_normals(current_mm)),
            np.arange(count),
        )
        matches = _match_cloud(surface, fit.take_first(count), tolerance_mm, _MATCH_SAMPLE_COUNT)
        weights = matches.weights * is_skin[active] * len(indices) / count
        if tolerance_mm < _MAX_PENALTY_TOLERANCE_MM:
            # Collars and shoulders always lie outside the neck, so the loss is asymmetric there.
            excess = np.maximum(matches.heights_mm, 0) * _COLLAR_PENALTY / tolerance_mm
            weights /= (1 + (excess * neck_weights[active]) ** 2) ** 2
        noise_mm = np.interp(neck_weights, (0, 1), _SCAN_NOISE_FRACTIONS) * tolerance_mm
        constraints = [replace(matches, weights=weights).to_constraints(active, noise_mm[active])]
        constraints += build_landmark_constraints(template, current_mm, landmarks_mm)
        if tolerance_mm >= _MIN_REVERSE_TOLERANCE_MM:
            targets, matches = _match_protrusions(surface, fit)
            matches = matches.scale_weights(is_skin[targets])
            constraints.append(
                matches.to_constraints(targets, noise_mm[targets]).merge_by_control()
            )
        current_mm = priors[field_count].solve_map_mm(
            predicted_mm, _TRACE_NOISE_MM, current_mm, constraints
        )
    return current_mm


def _fit_details(
    head: Mesh, scan: SurfaceLocator, surface: OuterSurface, occlusion: Occlusion
) -> Mesh:
    """Move each vertex of the smooth fit `head` along its normal, onto the skin."""
    template = load_head_template()

    def match_vertices(current: Mesh, tolerance_mm: float) -> Matches:
        fit = PointCloud(current.vertices, current.vertex_normals)
        if tolerance_mm > _DETAIL_TOLERANCES_MM[-1]:
            # Of the full mesh, a wide tolerance would reach interior surfaces too.
            factors = np.interp(template.vault_weights, (0, 1), _WIDE_TOLERANCE_FACTORS)
            matches = _match_cloud(surface, fit, tolerance_mm * factors, 1)
            return matches.scale_weights(~occlusion.excluded_mask)
        closest = scan.find_closest(fit.points, candidate_count=4)
        tolerances_mm = np.where(occlusion.excluded_mask, _EXCLUDED_TOLERANCE_MM, tolerance_mm)
        matches = weigh_matches(
            closest.points - fit.points, fit.normals, scan.get_normals(closest), tolerances_mm, 0.5
        )
        is_skin = ~occlusion.hidden_mask & ~surface.find_cut_points(closest.points)
        return matches.scale_weights(is_skin)

    return fit_normal_offsets(
        head, _build_detail_stiffness(), match_vertices, _DETAIL_TOLERANCES_MM
    )


def _raise_nose_rims(head: Mesh, scan: Mesh, hidden_mask: np.ndarray) -> Mesh:
    """Move outwards the triangles that cut across a rim which is narrower than their edges."""
    template = load_head_template()
    is_nose = template.regions[Region.NOSE_AND_EARS] & template.regions[Region.FACE]
    triangles = head.triangles[is_nose[head.triangles].any(1)]
    centre_mm = head.vertices[is_nose].mean(0)
    radius_mm = compute_norms(head.vertices[is_nose] - centre_mm).max()
    points_mm = scan.vertices[compute_norms(scan.vertices - centre_mm) < radius_mm]
    if not len(points_mm) or hidden_mask[is_nose].any():
        return head
    nose = SurfaceLocator(Mesh(head.vertices, triangles))
    closest = nose.find_closest(points_mm)
    is_outside = dot(points_mm - closest.points, nose.interpolate(head.vertex_normals, closest)) > 0
    is_rim = (
        is_outside
        & (closest.distances < _MAX_RIM_HEIGHT_MM)
        & is_nose[triangles[closest.triangle_indices]].all(1)
    )
    excesses_mm = (closest.distances - _RIM_TOLERANCE_MM).clip(0, _MAX_RIM_OFFSET_MM) * is_rim
    offsets_mm = np.zeros(len(head.vertices))
    np.maximum.at(offsets_mm, triangles[closest.triangle_indices], excesses_mm[:, None])
    return head.with_vertices(head.vertices + offsets_mm[:, None] * head.vertex_normals)


def refine_head(
    scan: SurfaceLocator,
    surface: OuterSurface,
    predicted_mm: np.ndarray,
    landmarks_mm: Mapping[str, np.ndarray],
    is_bare: bool,
) -> tuple[Mesh, np.ndarray]:
    """Return the fitted template, from TRACE's (K, 3) controls, and `Occlusion.hidden_mask`."""
    template = load_head_template()
    fit_controls = partial(_fit_controls, surface, predicted_mm, landmarks_mm)
    nowhere = np.zeros(len(template.mesh_mm.vertices), bool)
    initial_mm = predicted_mm
    if constraints := build_landmark_constraints(template, predicted_mm, landmarks_mm):
        initial_mm = build_priors()[max(build_priors())].solve_map_mm(
            predicted_mm, _TRACE_NOISE_MM, predicted_mm, constraints
        )
    controls_mm = fit_controls(initial_mm, nowhere, _COARSE_ITERATIONS)
    envelope = template.warp_mesh(controls_mm)
    occlusion = (
        Occlusion(nowhere, nowhere)
        if is_bare
        else find_occlusion(envelope, surface, predicted_mm, landmarks_mm.values())
    )
    if occlusion.hidden_mask.any():
        controls_mm = fit_controls(initial_mm, occlusion.excluded_mask, _COARSE_ITERATIONS)
    head = template.warp_mesh(fit_controls(controls_mm, occlusion.excluded_mask, _FINE_ITERATIONS))
    head = slide_vertices(head, landmarks_mm.values())
    if occlusion.excluded_mask.any():
        occlusion = occlusion.transfer(envelope, head)
    head = _fit_details(head, scan, surface, occlusion)
    return _raise_nose_rims(head, scan.mesh, occlusion.hidden_mask), occlusion.hidden_mask
