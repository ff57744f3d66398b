"""Finds where hair, a cap, a mask or a hand covers the skin, from the scan's own shape.

Skin runs on smoothly from the face, however far it lies from the average head. A cover meets it
at a step, or is rough. Lengths are in the fitting frame.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage
from scipy.special import expit

from cranioshape.geometry.closest_points import ClosestPoints, SurfaceLocator, build_kd_tree
from cranioshape.geometry.mesh import (
    Mesh,
    compute_norms,
    dot,
    label_graph_components,
    normalize_vectors,
)
from cranioshape.trace.head_template import load_head_template
from cranioshape.trace.outer_surface import OuterSurface
from cranioshape.trace.point_pool import PointCloud
from cranioshape.trace.template import Region

_MAX_HEIGHT_MM, _MAX_FILTERED_HEIGHT_MM = 30.0, 8.0
# The iterations of neighbour averaging that separate roughness, and bumps, from a head's shape.
# One iteration has a standard deviation of about 2 mm.
_ROUGHNESS_ITERATION_COUNT, _BUMP_ITERATION_COUNT = 2, 10
# Limits on the vault. They are twice as large on the face, whose skin has folds.
_MAX_ROUGHNESS_MM, _MAX_BUMP_MM = 0.15, 1.0
# A patch extends from where it exceeds a limit to where it has fallen to this fraction of it.
_HYSTERESIS_RATIO = 0.6
# The limits rise with the scanner's noise, which is the roughness of the smoothest skin.
_NOISE_QUANTILE, _ROUGHNESS_PER_NOISE, _MAX_NOISE_MM = 0.1, 2.2, 0.15
# A fused metopic or sagittal suture is a ridge of skin: narrow, long and on the midline.
_MAX_RIDGE_HALF_WIDTH_MM, _MAX_RIDGE_OFFSET_MM, _MIN_RIDGE_ELONGATION = 5.0, 15.0, 2.0
_MARGIN_RING_COUNT = 4
_MAX_ENCLOSED_FRACTION = 0.15
# Farther from any skin than this, in rings of about 3 mm, a head's shape cannot be interpolated.
_MAX_INTERPOLATED_RING_COUNT = 14
# A cap's edge is sought on meridians, as a sigmoid on a cubic background.
_MERIDIAN_COUNT, _POLAR_ANGLES_DEG, _MERIDIAN_STEP_MM = 60, np.arange(20, 135, 1.5), 2.0
_STEP_WINDOW_RADIUS, _STEP_CORE_RADIUS, _STEP_WIDTH_MM = 9, 4, 2.5
_CAP_QUANTILE, _VAULT_OFFSETS_MM, _MAX_STEPS_MM = 0.4, (2.0, 6.0), (2.05, 1.45)
# A mask lacks the relief of the nose and lips. Bare faces have 0.8 to 1.3 of the template's.
_MIN_RELIEF, _MIN_MEASURED_FRACTION = 0.5, 0.7
# A vault is bare if TRACE gives all but the first fraction of it this probability of skin. Then
# patches on more than the second fraction are its creases or a CT's slices, unless labelled.
_BARE_QUANTILE, _MIN_BARE_PROBABILITY, _MAX_PATCH_FRACTION = 0.1, 0.8, 0.25
_CORRECTION_RADIUS_MM, _MAX_CORRECTION_DISTANCE_MM = 12.0, 2.0


@dataclass(frozen=True)
class Occlusion:
    excluded_mask: np.ndarray
    """(V,): where the scan is not skin, with a margin."""
    hidden_mask: np.ndarray
    """(V,): the part of `excluded_mask` that is too large to interpolate from the skin around."""

    def transfer(self, source: Mesh, target: Mesh) -> "Occlusion":
        """Return the masks for `target`, whose vertices have slid along `source`."""
        source_directions, target_directions = (
            normalize_vectors(each.vertices) for each in (source, target)
        )
        indices = build_kd_tree(source_directions).query(target_directions)[1]
        return Occlusion(self.excluded_mask[indices], self.hidden_mask[indices])


@dataclass(frozen=True)
class _Anatomy:
    """(V,) masks of the template, and its meridians."""

    is_featureless: np.ndarray
    """Where the skin has no steps of its own, unlike on the eyes, nose, mouth, ears and neck."""
    is_nose_or_mouth: np.ndarray
    is_under_cap: np.ndarray
    is_under_mask: np.ndarray
    sphere: SurfaceLocator
    meridians: ClosestPoints

    def sample_meridians(self, vertex_values: np.ndarray) -> np.ndarray:
        return self.sphere.interpolate(vertex_values, self.meridians).reshape(_MERIDIAN_COUNT, -1)


@cache
def _build_anatomy() -> _Anatomy:
    template = load_head_template()
    mesh, is_ear = template.mesh_mm, template.regions[Region.EARS]
    _, y, z = mesh.vertices.T
    has_features = template.regions[Region.CENTRAL_FACE] & (z < 8) | is_ear
    azimuths = np.linspace(0, 2 * np.pi, _MERIDIAN_COUNT, endpoint=False)[:, None]
    polar_angles = np.radians(_POLAR_ANGLES_DEG)
    sines, cosines = np.sin(polar_angles), np.cos(polar_angles)
    directions = np.broadcast_arrays(sines * np.cos(azimuths), sines * np.sin(azimuths), cosines)
    sphere = SurfaceLocator(mesh.with_vertices(normalize_vectors(mesh.vertices)))
    subnasale_mm = template.interpolate_landmarks(mesh.vertices)["subnasale"]
    return _Anatomy(
        is_featureless=~has_features & (template.neck_weights < 0.3),
        is_nose_or_mouth=compute_norms(mesh.vertices - subnasale_mm) < 28,
        is_under_cap=(z + 0.55 * y > -22) & ~has_features,
        is_under_mask=(y < -30) & (z < -16),
        sphere=sphere,
        meridians=sphere.find_closest(np.stack(directions, -1).reshape(-1, 3)),
    )


def _smooth_within(values: np.ndarray, mask: np.ndarray, iteration_count: int) -> np.ndarray:
    """Return the local mean of those of the template's (V,) `values` that are in `mask`."""
    mesh = load_head_template().mesh_mm
    sums, weights = mesh.smooth_vertex_values(np.c_[values * mask, mask], iteration_count).T
    return sums / (weights + 1e-30)


def _extract_details(values: np.ndarray, mask: np.ndarray, iteration_count: int) -> np.ndarray:
    """Apply a high-pass filter twice, so that a constant curvature gives no response."""
    for _ in range(2):
        values = values - _smooth_within(values, mask, iteration_count)
    return values


def _dilate_mask(mask: np.ndarray, ring_count: int) -> np.ndarray:
    for _ in range(ring_count):
        mask = mask | (load_head_template().mesh_mm.adjacency @ mask > 0)
    return mask


def _split_components(mask: np.ndarray) -> list[np.ndarray]:
    """Return the vertex indices of each connected part of the template's (V,) `mask`."""
    starts, ends = load_head_template().mesh_mm.adjacency.nonzero()
    is_inside = mask[starts] & mask[ends]
    labels = label_graph_components(starts[is_inside], ends[is_inside], len(mask))
    indices_by_label = ndimage.value_indices(np.where(mask, labels, -1), ignore_value=-1)
    return [indices for (indices,) in indices_by_label.values()]


def _is_suture_ridge(points_mm: np.ndarray, bumps_mm: np.ndarray) -> bool:
    """Return whether the crest of (N,) `bumps_mm` at the template's `points_mm` is a suture."""
    crest_mm = points_mm[bumps_mm >= bumps_mm.max() - 0.7 * abs(bumps_mm.max())]
    x_std_mm, *other_stds_mm = crest_mm.std(0)
    return bool(
        abs(crest_mm[:, 0].mean()) < _MAX_RIDGE_OFFSET_MM
        and x_std_mm < _MAX_RIDGE_HALF_WIDTH_MM
        and np.hypot(*other_stds_mm) > _MIN_RIDGE_ELONGATION * max(x_std_mm, 2.5)
    )


def _find_patches(heights_mm: np.ndarray, is_measured: np.ndarray) -> np.ndarray:
    """Return a (V,) mask of rough or abruptly raised surface, and of what that encloses."""
    template, is_patch = load_head_template(), np.zeros(len(heights_mm), bool)
    mask = is_measured & _build_anatomy().is_featureless
    if not mask.any():
        return is_patch
    heights_mm = heights_mm.clip(-_MAX_FILTERED_HEIGHT_MM, _MAX_FILTERED_HEIGHT_MM)
    details_mm = _extract_details(heights_mm, mask, _ROUGHNESS_ITERATION_COUNT)
    roughness_mm = _smooth_within(np.abs(details_mm), mask, 3 * _ROUGHNESS_ITERATION_COUNT)
    noise_mm = min(np.quantile(roughness_mm[mask], _NOISE_QUANTILE), _MAX_NOISE_MM)
    factors = (2 - template.vault_weights) * max(
        1, _ROUGHNESS_PER_NOISE * noise_mm / _MAX_ROUGHNESS_MM
    )
    bumps_mm = _extract_details(heights_mm, mask, _BUMP_ITERATION_COUNT)
    roughness_ratios, bump_ratios = (
        roughness_mm / _MAX_ROUGHNESS_MM / factors,
        bumps_mm / _MAX_BUMP_MM / factors,
    )
    exceeds_limit = np.maximum(roughness_ratios, bump_ratios) > 1
    is_irregular = (bump_ratios > _HYSTERESIS_RATIO) | (
        (roughness_ratios > _HYSTERESIS_RATIO) & (roughness_mm > 2 * np.median(roughness_mm[mask]))
    )
    for indices in _split_components(mask & (exceeds_limit | is_irregular)):
        is_ridge = _is_suture_ridge(template.mesh_mm.vertices[indices], bumps_mm[indices])
        is_patch[indices] = exceeds_limit[indices].any() and not is_ridge
    is_patch = _dilate_mask(is_patch, _MARGIN_RING_COUNT)
    for indices in _split_components(~is_patch):
        is_enclosed = _build_anatomy().is_featureless[indices].all()
        is_patch[indices] = is_enclosed and len(indices) < _MAX_ENCLOSED_FRACTION * len(mask)
    return is_patch


def _has_cap(envelope: Mesh, is_measured: np.ndarray, predicted_mm: np.ndarray) -> bool:
    """Return whether most meridians step outwards on their way up to the crown.

    TRACE's (K, 3) controls `predicted_mm` lie on the scalp under a thick cap, but also inside an
    unusually large vault. So they only lower the limit on the step, which a vault does not have.
    """
    anatomy, window_size = _build_anatomy(), 2 * _STEP_WINDOW_RADIUS + 1
    lengths_mm = _MERIDIAN_STEP_MM * (np.arange(window_size) - _STEP_WINDOW_RADIUS)
    step_filter = np.linalg.pinv(
        np.c_[np.vander(lengths_mm, 4), expit(-lengths_mm / _STEP_WIDTH_MM)]
    )[-1]
    radii_mm, featureless, measured = map(
        anatomy.sample_meridians,
        (compute_norms(envelope.vertices), 1.0 * anatomy.is_featureless, 1.0 * is_measured),
    )
    steps_mm = sliding_window_view(radii_mm, window_size, 1) @ step_filter
    is_clear = ndimage.minimum_filter1d(featureless, 2 * _STEP_CORE_RADIUS + 1, 1) > 0.5
    steps_mm *= is_clear[:, _STEP_WINDOW_RADIUS:-_STEP_WINDOW_RADIUS]
    is_scanned = np.average(measured, 1, featureless) > _MIN_MEASURED_FRACTION
    if is_scanned.mean() < 0.25:
        return False
    template = load_head_template()
    offsets_mm = compute_norms(envelope.vertices[template.control_indices]) - compute_norms(
        predicted_mm
    )
    weights = (template.vault_weights * is_measured)[template.control_indices] + 1e-12
    limit_mm = np.interp(np.average(offsets_mm, weights=weights), _VAULT_OFFSETS_MM, _MAX_STEPS_MM)
    return bool(np.quantile(steps_mm.max(1)[is_scanned], _CAP_QUANTILE) > limit_mm)


def _has_mask(envelope: Mesh, is_measured: np.ndarray) -> bool:
    """Return whether the scan has a surface over the nose and mouth that lacks their relief."""
    template, region = load_head_template().mesh_mm, _build_anatomy().is_nose_or_mouth
    if is_measured[region].mean() < _MIN_MEASURED_FRACTION:
        return False
    normals = template.smooth_vertex_values(
        np.c_[envelope.vertex_normals, template.vertex_normals], 1
    )
    details = (normals - template.smooth_vertex_values(normals, 10))[region & is_measured]
    actual, expected = np.hsplit(details, 2)
    return bool((actual * expected).sum() < _MIN_RELIEF * (expected**2).sum())


def _measure_heights(head: PointCloud, surface: OuterSurface) -> tuple[np.ndarray, np.ndarray]:
    """Return the scan's (V,) heights over `head`, and a mask that is false under holes."""
    distances_mm, indices = surface.point_tree.query(
        head.points, distance_upper_bound=_MAX_HEIGHT_MM
    )
    nearest = surface.cloud_mm.select(indices.clip(max=surface.point_tree.n - 1))
    offsets_mm = nearest.points - head.points
    plane_heights_mm = dot(offsets_mm, nearest.normals)
    tangential_mm = np.sqrt(np.maximum(distances_mm**2 - plane_heights_mm**2, 0))
    is_measured = tangential_mm < 2.2 + 0.3 * np.abs(plane_heights_mm)
    is_measured &= dot(nearest.normals, head.normals) > 0.3
    heights_mm = dot(offsets_mm, head.normals)
    return np.where(
        is_measured, heights_mm, _smooth_within(heights_mm, is_measured, 12)
    ), is_measured


def _find_labelled_covers(
    envelope: PointCloud, surface: OuterSurface, is_measured: np.ndarray
) -> np.ndarray | None:
    """If TRACE takes the vault for bare, return a (V,) mask of the exceptions, with a margin."""
    labels, is_vault = surface.skin_labels, load_head_template().regions[Region.CRANIUM]
    if not (labels and labels.excludes_covers and is_measured[is_vault].any()):
        return None
    probabilities = labels.get_probabilities(envelope)
    if np.quantile(probabilities[is_vault & is_measured], _BARE_QUANTILE) < _MIN_BARE_PROBABILITY:
        return None
    return _dilate_mask(probabilities < 0.5, _MARGIN_RING_COUNT)


def find_occlusion(
    head: Mesh,
    surface: OuterSurface,
    predicted_mm: np.ndarray,
    corrections_mm: Iterable[np.ndarray],
) -> Occlusion:
    """Classify the scan over `head`, a smooth fit that follows skin and covers alike.

    Args:
        predicted_mm: TRACE's (K, 3) controls.
        corrections_mm: Points on the skin. If one lies on the scan, the scan is skin around it.
    """
    anatomy = _build_anatomy()

    def offset_head(offsets_mm: np.ndarray) -> PointCloud:
        normals = head.vertex_normals
        return PointCloud(head.vertices + offsets_mm[:, None] * normals, normals)

    # From far inside a lobe, the closest point lies to its side. So the heights are measured twice.
    heights_mm, is_measured = _measure_heights(offset_head(np.zeros(len(head.vertices))), surface)
    heights_mm = _smooth_within(heights_mm, is_measured, 4)
    residuals_mm, is_measured = _measure_heights(offset_head(heights_mm), surface)
    heights_mm += residuals_mm
    envelope = head.with_vertices(offset_head(heights_mm).points)
    is_patch = _find_patches(heights_mm, is_measured)
    has_cap = _has_cap(envelope, is_measured, predicted_mm)
    is_widespread = (
        is_patch[load_head_template().regions[Region.CRANIUM]].mean() > _MAX_PATCH_FRACTION
    )
    if has_cap or is_widespread:
        is_labelled = _find_labelled_covers(offset_head(heights_mm), surface, is_measured)
        if is_labelled is not None:
            has_cap, is_patch = False, is_patch & (is_labelled | (not is_widespread))
    is_hidden = anatomy.is_under_cap & has_cap
    is_hidden |= anatomy.is_under_mask & _has_mask(envelope, is_measured)
    is_deep = is_patch & ~_dilate_mask(is_measured & ~is_patch, _MAX_INTERPOLATED_RING_COUNT)
    is_hidden |= is_patch & _dilate_mask(is_deep, 2 * _MAX_INTERPOLATED_RING_COUNT)
    is_declared = np.zeros_like(is_patch)
    for point_mm in corrections_mm:
        if surface.point_tree.query(point_mm)[0] < _MAX_CORRECTION_DISTANCE_MM:
            is_declared |= compute_norms(envelope.vertices - point_mm) < _CORRECTION_RADIUS_MM
    return Occlusion((is_patch | is_hidden) & ~is_declared, is_hidden & ~is_declared)
