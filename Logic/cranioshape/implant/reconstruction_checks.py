"""Checks of the input and of the estimate, which no design setting changes."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from cranioshape.atlas.anatomy import Anatomy
from cranioshape.atlas.proportions import measure_height_stretch
from cranioshape.atlas.volumes import load_atlas
from cranioshape.completion.estimate import Estimate
from cranioshape.completion.reconstruction import Reconstruction
from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.morphology import ConnectedComponents
from cranioshape.geometry.volume import Volume
from cranioshape.implant.measurements import COVERED_WITHIN_MM
from cranioshape.implant.part_checks import MAX_UNCOVERED_FRACTION
from cranioshape.schema.bone_annotations import DropReason, ReferenceFit, ReferenceKind
from cranioshape.schema.checks import (
    CheckCode,
    CheckResult,
    Criterion,
    evaluate_check,
    require_at_least,
    require_at_most,
)
from cranioshape.segmentation.bone import Bone
from cranioshape.segmentation.head_checks import check_vault_findings
from cranioshape.segmentation.streaks import measure_streaks_mm3

_MIN_SCANNED_FRACTION = 0.98
_MIN_SCAN_EDGE_DISTANCE_MM = 2.5
_MAX_STRETCH = 1.1
# One streak of 1 x 2 mm in section, through the 12 mm around a surface, has 24 mm³.
_MAX_STREAKS_MM3 = 50.0
_MIN_OPENING_DISTANCE_MM = 10.0
_MAX_ATLAS_SPAN_MM = 50.0
_MAX_RESIDUALS_MM = {ReferenceKind.SCAN: 0.6, ReferenceKind.MIRROR: 2.0}
_REFERENCE_CHECK_CODES = {
    ReferenceKind.SCAN: CheckCode.EARLIER_SCAN_MATCHES,
    ReferenceKind.MIRROR: CheckCode.MIRROR_MATCHES,
    ReferenceKind.ATLAS: CheckCode.ATLAS_FILL_SMALL,
}
_MIN_CONNECTED_FRACTION = 0.95


def _check_scan_coverage(estimate: Estimate) -> Iterator[CheckResult]:
    for index, defect in enumerate(estimate.defects):
        distance_mm = estimate.scan_extent.measure_depths_mm(defect.mask.grid.corners_mm).min()
        yield evaluate_check(
            CheckCode.DEFECT_INSIDE_SCAN,
            require_at_least("scanned_fraction", defect.scanned_fraction, _MIN_SCANNED_FRACTION),
            require_at_least("scan_edge_distance_mm", distance_mm, _MIN_SCAN_EDGE_DISTANCE_MM),
            part_index=index,
        )


def _check_extents(estimate: Estimate) -> Iterator[CheckResult]:
    """Check the network's defects. A reference has checks of its own."""
    if not (indices := estimate.list_network_defect_indices()):
        return
    fractions = estimate.measure_doubtful_fractions(COVERED_WITHIN_MM)
    for index in indices:
        criterion = require_at_most(
            "doubtful_fraction", fractions[index], estimate.anatomy.max_doubtful_fraction
        )
        yield evaluate_check(CheckCode.EXTENT_CERTAIN, criterion, part_index=index)


def check_input(bone: Bone, anatomy: Anatomy, surface_mm: np.ndarray) -> Iterator[CheckResult]:
    """Check a CT or a mesh around `surface_mm`, the (N, 3) vertices of the missing bone."""
    findings = bone.findings
    if bone.ct is not None and anatomy.has_cranial_cavity:
        yield from check_vault_findings(findings)
    if bone.ct is not None and findings.scanned_metal is not None:
        streaks_mm3 = measure_streaks_mm3(bone.ct, findings.scanned_metal, surface_mm)
        yield evaluate_check(
            CheckCode.NO_STREAKS, require_at_most("streaks_mm3", streaks_mm3, _MAX_STREAKS_MM3)
        )
    if len(findings.interpolated_mm):
        distance_mm = build_kd_tree(surface_mm).query(findings.interpolated_mm)[0].min()
        yield evaluate_check(
            CheckCode.NO_MESH_OPENING,
            require_at_least("opening_distance_mm", distance_mm, _MIN_OPENING_DISTANCE_MM),
        )


def _evaluate_reference_fit(fit: ReferenceFit) -> Criterion:
    if fit.kind is ReferenceKind.ATLAS:
        return require_at_most("span_mm", fit.span_mm, _MAX_ATLAS_SPAN_MM)
    limit_mm = _MAX_RESIDUALS_MM[fit.kind]
    return require_at_most("median_residual_mm", fit.median_residual_mm, limit_mm)


def _check_references(fits: tuple[ReferenceFit, ...]) -> Iterator[CheckResult]:
    for kind in dict.fromkeys(fit.kind for fit in fits):
        criteria = [_evaluate_reference_fit(fit) for fit in fits if fit.kind is kind]
        yield evaluate_check(_REFERENCE_CHECK_CODES[kind], *criteria)


def _check_cut_edges(bone: Bone, surface_mm: np.ndarray) -> Iterator[CheckResult]:
    if bone.cut_face_lps_mm is not None and len(bone.cut_face_lps_mm):
        distances_mm = build_kd_tree(surface_mm).query(bone.cut_face_lps_mm)[0]
        max_distance_mm = COVERED_WITHIN_MM + bone.mask.grid.spacing_kji_mm.max() / 2
        fraction = np.mean(distances_mm > max_distance_mm)
        yield evaluate_check(
            CheckCode.MEETS_CUT_EDGES,
            require_at_most("uncovered_fraction", fraction, MAX_UNCOVERED_FRACTION),
        )


def _check_mandible(bone: Bone, estimate: Estimate) -> Iterator[CheckResult]:
    yield evaluate_check(
        CheckCode.CONDYLES_KNOWN,
        require_at_most("has_guessed_condyle", estimate.has_guessed_condyle, 0),
    )
    completed = Volume(bone.mask.array_kji | estimate.missing.array_kji, bone.mask.ijk_to_mm)
    sizes = ConnectedComponents(completed.crop_to_foreground().array_kji).sizes
    yield evaluate_check(
        CheckCode.MANDIBLE_CONNECTED,
        require_at_least("connected_fraction", sizes.max() / sizes.sum(), _MIN_CONNECTED_FRACTION),
    )
    lost_mm3 = sum(
        component.volume_mm3
        for component in estimate.dropped
        if component.reason is DropReason.LOST_END
    )
    yield evaluate_check(
        CheckCode.MANDIBLE_HAS_BOTH_ENDS, require_at_most("lost_end_mm3", lost_mm3, 0)
    )


def check_reconstruction(reconstruction: Reconstruction) -> list[CheckResult]:
    bone, estimate = reconstruction.bone, reconstruction.estimate
    anatomy, registration = estimate.anatomy, estimate.registration
    surface_mm = reconstruction.surface.vertices
    stretch = registration.stretch
    if anatomy.has_cranial_cavity:
        atlas_kji = load_atlas(anatomy.name)
        stretch = max(stretch, measure_height_stretch(bone.mask, registration, atlas_kji))
    evaluate_anatomy_check = partial(evaluate_check, anatomy_name=anatomy.name)
    results = [
        *_check_scan_coverage(estimate),
        *_check_extents(estimate),
        evaluate_anatomy_check(
            CheckCode.MATCHES_ATLAS,
            require_at_least("atlas_overlap", registration.overlap, anatomy.min_overlap),
            require_at_most("stretch", stretch, _MAX_STRETCH),
        ),
        *check_input(bone, anatomy, surface_mm),
        *_check_references(estimate.reference_fits),
    ]
    if not any(fit.kind is ReferenceKind.SCAN for fit in estimate.reference_fits):
        size = require_at_least("relative_size", registration.relative_size, anatomy.min_adult_size)
        results.append(evaluate_anatomy_check(CheckCode.ADULT_SIZE, size))
    results += _check_cut_edges(bone, surface_mm)
    if anatomy.has_condyles:
        results += _check_mandible(bone, estimate)
    return results
