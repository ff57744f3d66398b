"""The missing bone's shape from a reference: the patient's earlier scan, or the healthy side."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial.distance import cdist
from torch import Tensor

from cranioshape.atlas.anatomy import SPACING_MM
from cranioshape.completion.gaps import (
    NO_GAP_LOGIT,
)
from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.icp import register_to_planes
from cranioshape.geometry.mesh import Mesh, dot
from cranioshape.geometry.meshing import extract_isosurface
from cranioshape.geometry.morphology import dilate
from cranioshape.geometry.resampling import compute_occupancy
from cranioshape.geometry.signed_distance import interpolate_volume
from cranioshape.geometry.transforms import transform_points
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.schema.bone_annotations import (
    ReferenceFit,
    ReferenceKind,
)
from cranioshape.schema.errors import InputError

# A point matches one that faces the same way: across a thin bone, the other table is just as near.
_NORMAL_WEIGHT_MM = 4.0
_MIN_NORMAL_COSINE = 0.7
_REGISTRATION_POINT_COUNT, _RIM_POINT_COUNT = 3000, 1200
_ROBUST_SCALES_MM = (6.0,) * 5 + (3.0,) * 5 + (1.0,) * 6
# The cut wall, within the first distance of the defect, has no counterpart in the reference.
_RIM_RANGE_MM = (2.0, 22.0)
# Standard deviation and correlation length of each term of the blending displacement.
_BLEND_KERNEL_MM = ((1.5, 45.0), (0.6, 16.0), (0.5, 5.0))
_BLEND_NOISE_MM, _BLEND_SPACING_MM = 0.25, 3.0
_SEARCH_RADIUS_VOXELS = 8
_MIN_CORE_DISTANCE_MM = 2.2
_MIN_COVERED_FRACTION = 0.6
_MAX_MIRRORED_DEFECT_FRACTION = 0.25


# The flow reads a logit's slope as certainty, and the other side is less certain than the bone.
_LOGIT_SCALES = {ReferenceKind.SCAN: 12.0, ReferenceKind.MIRROR: 6.0, ReferenceKind.ATLAS: 6.0}


@dataclass(frozen=True)
class Reference:
    kind: ReferenceKind
    bone_lps: Volume
    """A mask or partial volumes, in its own frame."""
    patient_to_reference: np.ndarray
    """(4, 4): a first guess, to within several millimetres."""


class _SurfaceMatcher:
    def __init__(self, surface: Mesh) -> None:
        self._surface = surface
        self._tree = build_kd_tree(
            np.c_[surface.vertices, _NORMAL_WEIGHT_MM * surface.vertex_normals]
        )

    def match_points(
        self, points_mm: np.ndarray, normals: np.ndarray, robust_scale_mm: float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the surface's normals at the matches, the distances along them, and weights."""
        indices = self._tree.query(np.c_[points_mm, _NORMAL_WEIGHT_MM * normals], workers=-1)[1]
        offsets_mm = self._surface.vertices[indices] - points_mm
        matched_normals = self._surface.vertex_normals[indices]
        weights = 1 / (1 + dot(offsets_mm, offsets_mm) / (robust_scale_mm**2 + SPACING_MM**2)) ** 2
        weights *= dot(matched_normals, normals) > _MIN_NORMAL_COSINE
        return matched_normals, dot(offsets_mm, matched_normals), weights


def _evaluate_kernel(first_mm: np.ndarray, second_mm: np.ndarray) -> np.ndarray:
    squares_mm2 = cdist(first_mm, second_mm, "sqeuclidean").astype(np.float32)
    terms = [std**2 * np.exp(squares_mm2 / (-2 * length**2)) for std, length in _BLEND_KERNEL_MM]
    return np.sum(terms, 0)


def _fit_rim_displacement(
    matcher: _SurfaceMatcher, rim_mm: np.ndarray, normals: np.ndarray, grid: Grid
) -> list[Volume]:
    """Return the components of a smooth field that carries `rim_mm` onto the reference.

    It is the mean of a Gaussian process that observes the displacement along each normal.
    """
    kernel, displacements_mm = _evaluate_kernel(rim_mm, rim_mm), np.zeros_like(rim_mm)
    for robust_scale_mm in (3.0, 1.5, 0.75):
        axes, residuals_mm, weights = matcher.match_points(
            rim_mm + displacements_mm, normals, robust_scale_mm
        )
        covariance = kernel * (axes @ axes.T) + np.diag(_BLEND_NOISE_MM**2 / (weights + 1e-6))
        observed_mm = residuals_mm + dot(displacements_mm, axes)
        coefficients = np.linalg.solve(covariance, observed_mm)[:, None] * axes
        displacements_mm = kernel @ coefficients
    field_mm = [
        _evaluate_kernel(layer_mm.reshape(-1, 3), rim_mm) @ coefficients
        for layer_mm in grid.centres_mm
    ]
    components_mm = np.moveaxis(np.reshape(field_mm, (*grid.shape_kji, 3)), -1, 0)
    return [Volume(component_mm, grid.ijk_to_mm) for component_mm in components_mm]


def _select_gap(is_core: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
    """Return the neighbourhood of the components of `is_core` that lie in a defect."""
    labels = ndimage.label(is_core, np.ones((3, 3, 3)))[0]
    return dilate(np.isin(labels, labels[is_core & dilate(is_missing, 2)]), 3)


def fit_reference(
    reference: Reference, observed_lps: Volume, is_missing: np.ndarray, is_stated: np.ndarray
) -> tuple[Tensor, ReferenceFit]:
    """Register `reference` on the remaining bone, blend it into the rim, and return its logits.

    Args:
        observed_lps: The remaining bone's occupancy on the anatomy's grid.
        is_missing: On that grid, the network's estimate. It only tells where the defects are.
        is_stated: Where the user states that there are defects, whatever the network says.
    """
    grid, is_mirrored = observed_lps.grid, reference.kind is ReferenceKind.MIRROR
    reference_to_patient = np.linalg.inv(reference.patient_to_reference)
    sources = [reference.bone_lps.apply_transform(reference_to_patient)]
    reference_occupancy = compute_occupancy(sources[0], grid)
    to_bone_mm = ndimage.distance_transform_edt(observed_lps.array_kji <= 0.5, SPACING_MM)
    is_clear = to_bone_mm > _MIN_CORE_DISTANCE_MM
    if is_mirrored:
        # A generous region says less of where the defect lies than an estimate that fills it.
        is_estimated = 10 * np.count_nonzero(is_missing) > np.count_nonzero(is_stated)
        is_lost = is_missing if is_estimated else is_missing | is_stated & is_clear
        mirrored = Volume(is_lost, grid.ijk_to_mm).apply_transform(reference_to_patient)
        fractions = interpolate_volume(
            mirrored, Volume(is_lost, grid.ijk_to_mm).get_foreground_points_mm()
        )
        if fractions.sum() > _MAX_MIRRORED_DEFECT_FRACTION * len(fractions):
            raise InputError(
                f"cannot be mirrored: {fractions.mean():.0%} of the defect is missing on the "
                f"other side too (maximum {_MAX_MIRRORED_DEFECT_FRACTION:.0%}); omit the reference"
            )
        # Where a defect just crosses the midline, only the network has a prediction.
        sources.append(Volume(is_missing, mirrored.ijk_to_mm))
    is_reference = is_stated & (reference_occupancy.array_kji > 0.5)
    is_missing = is_missing | is_reference & dilate(is_reference & is_clear, 2)
    if not is_missing.any():
        raise InputError("the reference has no bone in the region that this bone lacks")
    missing_mm = Volume(is_missing, grid.ijk_to_mm).get_foreground_points_mm()
    matcher = _SurfaceMatcher(extract_isosurface(reference_occupancy))

    bone = extract_isosurface(observed_lps)
    indices = np.random.default_rng(0).permutation(len(bone.vertices))
    points_mm, normals = bone.vertices[indices], bone.vertex_normals[indices]
    to_defect_mm = build_kd_tree(missing_mm).query(
        points_mm, distance_upper_bound=_RIM_RANGE_MM[1], workers=-1
    )[0]
    # A mirrored bone has a second hole, opposite the defect.
    is_intact = to_defect_mm > _RIM_RANGE_MM[0]
    if is_mirrored:
        is_intact &= (
            interpolate_volume(Volume(dilate(is_missing, 2), sources[1].ijk_to_mm), points_mm) < 0.5
        )
    if np.count_nonzero(is_intact & np.isfinite(to_defect_mm)) < 50:
        raise InputError("has too little bone around the defect to register the reference on")
    selected = np.flatnonzero(is_intact)[:_REGISTRATION_POINT_COUNT]
    matrix, residuals_mm = register_to_planes(
        points_mm[selected],
        normals[selected],
        matcher.match_points,
        _ROBUST_SCALES_MM,
        not is_mirrored,
    )
    residual_mm = float(np.median(np.abs(residuals_mm)))

    # Points near the rim decide the step there, so they are drawn more often.
    priorities = np.random.default_rng(1).random(len(points_mm)) * (to_defect_mm + 2)
    rim = np.flatnonzero(is_intact & np.isfinite(to_defect_mm))
    rim = rim[priorities[rim].argsort()[:_RIM_POINT_COUNT]]
    search = Volume(dilate(is_missing, _SEARCH_RADIUS_VOXELS), grid.ijk_to_mm)
    centres_mm = transform_points(matrix, search.get_foreground_points_mm())
    field_mm = _fit_rim_displacement(
        matcher,
        transform_points(matrix, points_mm[rim]),
        normals[rim] @ matrix[:3, :3].T,
        Grid.from_points(centres_mm, _BLEND_SPACING_MM, _BLEND_SPACING_MM),
    )
    centres_mm += np.stack(
        [interpolate_volume(component, centres_mm) for component in field_mm], -1
    )
    corners_mm = np.array(list(product((-0.25, 0.25), repeat=3))) @ grid.ijk_to_mm[:3, :3].T
    fractions = np.zeros(grid.shape_kji, np.float32)
    fractions[search.array_kji] = np.max(
        [
            interpolate_volume(source, centres_mm[:, None] + corners_mm).mean(1)
            for source in sources
        ],
        0,
    )

    is_gap = _select_gap((fractions > 0.5) & is_clear, is_missing)
    covered_fraction = dilate(is_gap, 2)[is_missing].mean()
    if covered_fraction < _MIN_COVERED_FRACTION:
        raise InputError(
            f"the reference has bone in only {covered_fraction:.0%} of the defect (minimum "
            f"{_MIN_COVERED_FRACTION:.0%}); give a scan that shows it intact"
        )
    logits = np.full((1, 3, *grid.shape_kji), -NO_GAP_LOGIT, np.float32)
    logits[0, 0] = _LOGIT_SCALES[reference.kind] * (fractions - 0.5)
    logits[0, 2, ~is_gap] = NO_GAP_LOGIT
    span_mm = 2 * to_bone_mm[is_missing].max() * grid.spacing_kji_mm.mean() / SPACING_MM
    return torch.from_numpy(logits), ReferenceFit(reference.kind, residual_mm, float(span_mm))
