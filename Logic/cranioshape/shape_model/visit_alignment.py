"""Registers two fits of one person on a named region, or on the region that did not change."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.icp import PlaneMatches, register_to_planes
from cranioshape.geometry.mesh import Mesh, compute_norms, dot, normalize_vectors
from cranioshape.geometry.transforms import fit_similarity, transform_points
from cranioshape.schema.errors import InputError
from cranioshape.schema.visit_regions import UNCHANGED_REGION, VISIT_REGIONS
from cranioshape.shape_model.head_slices import BASE_LANDMARKS
from cranioshape.trace.head_template import HeadTemplate
from cranioshape.trace.template import Region, Template

# The search assumes that at least this fraction of the common surface did not change.
_MIN_UNCHANGED_FRACTION = 0.3
_SAMPLE_COUNT, _MIN_SEED_SAMPLE_COUNT = 1500, 30
_SEED_ITERATION_COUNT, _ROBUST_ITERATION_COUNT, _NAMED_ITERATION_COUNT = 3, 8, 10
# Tolerances, as multiples of the residuals' quantile at `_MIN_UNCHANGED_FRACTION`. For Gaussian
# residuals, that quantile is 0.39 standard deviations.
_SEARCH_FACTOR, _INLIER_FACTOR, _MIN_TOLERANCE_MM = 2.0, 6.0, 0.5
# The mask of changed vertices diffuses over about 20 mm of the head template in these steps.
_TAPER_STEP_COUNT, _MAX_TAPER_NEARNESS = 30, 0.04
# A point matches one that faces the same way, which separates the two sides of an ear.
_NORMAL_WEIGHT_MM, _CANDIDATE_COUNT = 2.0, 3
_BASE_RADIUS_MM = 30.0
_BASE_WEIGHT, _MOBILE_WEIGHT, _MOBILE_HEIGHT_MM = 3.0, 0.3, -50.0
_MAX_UNCHANGED_RMS_MM = 0.5
_MIN_REGION_FRACTION, _MIN_WHOLE_FRACTION = 0.25, 0.05


@dataclass(frozen=True)
class VisitRegistration:
    later_to_earlier: np.ndarray
    """(4, 4) similarity. Its scale is the inverse of the growth of the region."""
    outwards_mm: np.ndarray
    """(V,): how far each registered vertex of the later fit lies outside the earlier surface."""
    is_comparable: np.ndarray
    """(V,): whether both scans show the surface there."""
    region_mask: np.ndarray
    """(V,): the vertices that determined `later_to_earlier`."""
    region_rms_mm: float
    is_approximate: bool
    """Whether an unchanged region was searched for, but even the best one changed."""


def list_visit_regions(template: Template) -> dict[str, np.ndarray]:
    """Return a (V,) mask for each of `VISIT_REGIONS` that `template` has."""
    vertices_mm, regions = template.frame_mesh_mm.vertices, template.regions
    x, y, _ = vertices_mm.T
    masks = {"whole": regions[Region.WHOLE]}
    masks |= {"front": y < 0, "back": y > 0, "left": x > 0, "right": x < 0}
    if isinstance(template, HeadTemplate):
        centres_mm = template.interpolate_correction_targets(BASE_LANDMARKS, vertices_mm)
        masks["base"] = compute_norms(vertices_mm[:, None] - centres_mm).min(1) < _BASE_RADIUS_MM
        masks |= {"face": regions[Region.FACE], "cranium": regions[Region.CRANIUM]}
    return masks


def require_visit_region(name: str, template: Template) -> None:
    if name != UNCHANGED_REGION and name not in list_visit_regions(template):
        raise InputError(f"'{name}' is a region of the head template, not of a custom one")


class _EarlierSurface:
    """Fits slide along smooth surfaces, so points are matched by position, not by vertex index."""

    def __init__(self, mesh_mm: Mesh, observed_mask: np.ndarray) -> None:
        self.mesh_mm, self._observed_mask = mesh_mm, observed_mask
        # Inferred vertices must not tilt the normals of their observed neighbours.
        is_observed = observed_mask[mesh_mm.triangles].all(1)
        observed_normals = Mesh(mesh_mm.vertices, mesh_mm.triangles[is_observed]).vertex_normals
        self._normals = normalize_vectors(observed_normals + 1e-3 * mesh_mm.vertex_normals)
        self._tree = build_kd_tree(np.c_[mesh_mm.vertices, _NORMAL_WEIGHT_MM * self._normals])

    def match_points(self, points_mm: np.ndarray, normals: np.ndarray) -> PlaneMatches:
        """The weight is whether the earlier scan shows the matched vertex."""
        normals = normalize_vectors(normals)
        features_mm = np.c_[points_mm, _NORMAL_WEIGHT_MM * normals]
        candidates = self._tree.query(features_mm, _CANDIDATE_COUNT)[1]
        distances_mm = compute_norms(self.mesh_mm.vertices[candidates] - points_mm[:, None])
        indices = candidates[np.arange(len(candidates)), distances_mm.argmin(1)]
        # Along the mean of the two normals, an offset within a curved surface contributes nothing.
        normals = normalize_vectors(normals + self._normals[indices])
        offsets_mm = self.mesh_mm.vertices[indices] - points_mm
        return normals, dot(offsets_mm, normals), self._observed_mask[indices]

    def match_mesh(self, mesh_mm: Mesh, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the last two results of `match_points` for `mesh_mm`, transformed by `matrix`."""
        normals = mesh_mm.vertex_normals @ matrix[:3, :3].T
        return self.match_points(transform_points(matrix, mesh_mm.vertices), normals)[1:]


def _compute_tolerance_mm(residuals_mm: np.ndarray, factor: float) -> float:
    quantile_mm = float(np.quantile(np.abs(residuals_mm), _MIN_UNCHANGED_FRACTION))
    return max(factor * quantile_mm, _MIN_TOLERANCE_MM)


def _compute_tukey_weights(residuals_mm: np.ndarray, tolerance_mm: float) -> np.ndarray:
    return (1 - (residuals_mm / tolerance_mm) ** 2).clip(0) ** 2


def _compute_prior_weights(template: Template, regions: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return (V,) weights that favour the skull base, and not the jaw and the neck, which move."""
    if not isinstance(template, HeadTemplate):
        return np.ones(len(template.mesh_mm.vertices))
    is_mobile = template.mesh_mm.vertices[:, 2] < _MOBILE_HEIGHT_MM
    return np.select([regions["base"], is_mobile], [_BASE_WEIGHT, _MOBILE_WEIGHT], 1.0)


def _sample_vertices(mesh_mm: Mesh, weights: np.ndarray) -> np.ndarray:
    """Return `_SAMPLE_COUNT` indices, stratified by area times the (V,) `weights`."""
    cumulative_areas = (mesh_mm.vertex_areas * weights).cumsum()
    fractions = (np.arange(_SAMPLE_COUNT) + 0.5) / _SAMPLE_COUNT
    return cumulative_areas.searchsorted(fractions * cumulative_areas[-1])


def _register_on_vertices(
    earlier: _EarlierSurface, later_mm: Mesh, indices: np.ndarray, iteration_count: int
) -> np.ndarray:
    """Return the least-squares similarity from the vertices `indices` of `later_mm`."""
    points_mm = later_mm.vertices[indices]
    return register_to_planes(
        points_mm,
        later_mm.vertex_normals[indices],
        lambda points_mm, normals, _: earlier.match_points(points_mm, normals),
        range(iteration_count),
        initial_matrix=fit_similarity(points_mm, earlier.mesh_mm.vertices[indices]),
    )[0]


def _register_robustly(
    earlier: _EarlierSurface,
    later_mm: Mesh,
    indices: np.ndarray,
    matrix: np.ndarray,
    tolerance_factor: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Refine `matrix` on those vertices of `indices` that match best, and return the residuals."""

    def match_inliers(points_mm: np.ndarray, normals: np.ndarray, factor: float) -> PlaneMatches:
        plane_normals, residuals_mm, is_matched = earlier.match_points(points_mm, normals)
        weights = _compute_tukey_weights(residuals_mm, _compute_tolerance_mm(residuals_mm, factor))
        return plane_normals, residuals_mm, is_matched * weights

    points_mm, normals = later_mm.vertices[indices], later_mm.vertex_normals[indices]
    schedule = [tolerance_factor] * _ROBUST_ITERATION_COUNT
    return register_to_planes(points_mm, normals, match_inliers, schedule, True, matrix)


def _register_on_consensus(
    earlier: _EarlierSurface, later_mm: Mesh, weights: np.ndarray, seed_masks: Iterable[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the similarity under which most of the (V,) `weights` match, and those vertices.

    Each seed region starts a robust registration, because a large change, or a segment that moved
    rigidly, is a local optimum of its own.
    """
    indices, candidates = _sample_vertices(later_mm, weights), []
    for seed_indices in (indices[mask[indices]] for mask in seed_masks):
        if len(seed_indices) >= _MIN_SEED_SAMPLE_COUNT:
            matrix = _register_on_vertices(earlier, later_mm, seed_indices, _SEED_ITERATION_COUNT)
            candidates.append(
                _register_robustly(earlier, later_mm, indices, matrix, _SEARCH_FACTOR)
            )
    tolerance_mm = min(_compute_tolerance_mm(each[1], _INLIER_FACTOR) for each in candidates)
    matrix, _ = max(candidates, key=lambda c: _compute_tukey_weights(c[1], tolerance_mm).sum())

    # A change tapers off, so the vertices around it are displaced too, although within tolerance.
    residuals_mm, is_matched = earlier.match_mesh(later_mm, matrix)
    is_compared, is_inlier = is_matched & (weights > 0), np.abs(residuals_mm) < tolerance_mm
    nearness = later_mm.smooth_vertex_values(1.0 * (is_compared & ~is_inlier), _TAPER_STEP_COUNT)
    region_mask = is_compared & is_inlier
    if region_mask.any():
        region_mask &= nearness <= max(_MAX_TAPER_NEARNESS, np.median(nearness[region_mask]))
        indices = _sample_vertices(later_mm, weights * region_mask)
        matrix, _ = _register_robustly(earlier, later_mm, indices, matrix, _INLIER_FACTOR)
    return matrix, region_mask


def _compute_fraction(mask: np.ndarray, region_mask: np.ndarray, mesh_mm: Mesh) -> float:
    return float(np.average(mask, weights=mesh_mm.vertex_areas * region_mask))


def register_visits(
    earlier_mm: Mesh,
    earlier_mask: np.ndarray,
    later_mm: Mesh,
    later_mask: np.ndarray,
    template: Template,
    region_name: str = UNCHANGED_REGION,
) -> VisitRegistration:
    """Register two meshes in the topology of `template`, on what their (V,) masks both observe.

    Raises:
        InputError: The scans have too little of the region in common, or nothing anchors them.
    """
    regions, common_mask = list_visit_regions(template), earlier_mask & later_mask
    is_searched = region_name == UNCHANGED_REGION
    allowed_name = "whole" if is_searched else region_name
    fraction = _compute_fraction(common_mask, regions[allowed_name], later_mm)
    min_fraction = _MIN_WHOLE_FRACTION if allowed_name == "whole" else _MIN_REGION_FRACTION
    if fraction < min_fraction:
        raise InputError(
            f"both visits show only {fraction:.0%} of {VISIT_REGIONS[allowed_name]} "
            f"(minimum {min_fraction:.0%})"
        )
    # The registration's lengths are those of a child's head, whatever the template's size.
    scale = float(template.to_frame[0, 0])
    earlier = _EarlierSurface(earlier_mm.with_vertices(scale * earlier_mm.vertices), earlier_mask)
    later_mm = later_mm.with_vertices(scale * later_mm.vertices)
    region_mask = regions[allowed_name] & common_mask
    if is_searched:
        weights = region_mask * _compute_prior_weights(template, regions)
        matrix, region_mask = _register_on_consensus(earlier, later_mm, weights, regions.values())
    else:
        indices = _sample_vertices(later_mm, region_mask)
        matrix = _register_on_vertices(earlier, later_mm, indices, _NAMED_ITERATION_COUNT)
    residuals_mm, is_matched = earlier.match_mesh(later_mm, matrix)
    matrix[:3, 3] /= scale
    is_comparable = common_mask & is_matched
    region_mask &= is_comparable
    if not region_mask.any():
        raise InputError("the visits' surfaces do not overlap")
    rms_mm = np.sqrt(np.average(residuals_mm**2, weights=later_mm.vertex_areas * region_mask))
    is_approximate = bool(is_searched and rms_mm > _MAX_UNCHANGED_RMS_MM)
    # A vault that changed everywhere matches itself about equally well in very different poses.
    if is_approximate and "base" in regions:
        base_fraction = _compute_fraction(common_mask, regions["base"], later_mm)
        if base_fraction < _MIN_REGION_FRACTION:
            raise InputError(
                f"no region is unchanged (the best matches within {rms_mm:.1f} mm), and the scans "
                "do not both show the nose and the ears; name a region with --align-on"
            )
    return VisitRegistration(
        matrix,
        -residuals_mm / scale,
        is_comparable,
        region_mask,
        float(rms_mm / scale),
        is_approximate,
    )
