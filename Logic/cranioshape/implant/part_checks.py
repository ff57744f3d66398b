"""Checks of the final meshes against the bone, the obstacles and the design."""

import math
from collections.abc import Iterator

import numpy as np

from cranioshape.atlas.anatomy import Anatomy
from cranioshape.completion.cavity import (
    MIN_DEFECT_WIDTH_MM,
    find_openings,
    measure_opening_distances_mm,
)
from cranioshape.completion.reconstruction import Reconstruction
from cranioshape.implant.edge_measurements import EdgeMeasurements
from cranioshape.implant.measurements import PartMeasurements
from cranioshape.implant.mould import Mould
from cranioshape.implant.obstacles import count_collisions
from cranioshape.implant.part import Part
from cranioshape.implant.screws import get_screw_count, get_screw_offset_mm
from cranioshape.schema.checks import (
    CheckCode,
    CheckResult,
    Criterion,
    evaluate_check,
    require_at_least,
    require_at_most,
)
from cranioshape.schema.settings import INLAY
from cranioshape.segmentation.findings import Findings

MAX_UNCOVERED_FRACTION = 0.1
_MIN_CONNECTED_FRACTION = 0.9
_MAX_PENETRATION_MM = 0.1
_MAX_EXTRA_GAP_MM = 0.5
_THICKNESS_TOLERANCE_MM, _MIN_WALL_MM = 0.3, 1.0
# Natural foramina measure up to 5 mm.
_MAX_RIM_OPENING_MM = 6.0
_RIM_OPENING_RADIUS_MM = 6.0
_PLUG_OFFSETS = np.indices((5, 5, 5)).reshape(3, -1).T / 2 - 1
_MAX_MOULD_EXCESS_FRACTION = 0.02
_CLEARANCE_TOLERANCE_MM = 0.1
# Slices that run across the wall may be coarser, as their pixels locate it.
_WALL_TOLERANCE_MM, _SLICE_TOLERANCE_MM = 0.6, 1.2
_MAX_WANDER_MM = 0.5
_MIN_SEATED_FRACTION = 2 / 3
_MIN_SCREW_COUNT, _MIN_PITCH_MM = 3, 40.0
_MAX_RESHAPING_ERROR_MM = 0.5


def _list_edge_criteria(part: Part, edge: EdgeMeasurements) -> dict[CheckCode, list[Criterion]]:
    design = part.design
    # Voxels locate a surface to half their size, which the clearance and a tolerance must cover.
    max_wall_spacing_mm, max_spacing_mm = (
        round(2 * (design.clearance_mm + tolerance_mm), 2)
        for tolerance_mm in (_WALL_TOLERANCE_MM, _SLICE_TOLERANCE_MM)
    )
    min_gap_mm = part.preform.compute_corner_gap_mm(design.clearance_mm) - _CLEARANCE_TOLERANCE_MM
    criteria = {
        CheckCode.SPACING_SUFFICIENT: [
            require_at_most("spacing_mm", round(edge.spacing_mm, 2), max_spacing_mm),
            require_at_most("wall_spacing_mm", round(edge.wall_spacing_mm, 2), max_wall_spacing_mm),
        ],
        CheckCode.KEEPS_CLEARANCE: [require_at_least("gap_p1_mm", edge.min_gap_mm, min_gap_mm)],
    }
    if edge.wall_wander_mm is not None:
        criteria[CheckCode.FOLLOWS_CUT] = [
            require_at_most("wall_wander_p95_mm", edge.wall_wander_mm, _MAX_WANDER_MM)
        ]
    if edge.seated_fraction is not None:
        criteria[CheckCode.RESTS_ON_BONE] = [
            require_at_least("seated_fraction", edge.seated_fraction, _MIN_SEATED_FRACTION)
        ]
    if edge.screws:
        thickness_mm = min(screw.bone_thickness_mm for screw in edge.screws)
        criteria[CheckCode.SCREWS_IN_BONE] = [
            require_at_least("bone_thickness_mm", round(thickness_mm, 2), design.min_screw_bone_mm)
        ]
    if part.contour and edge.max_screw_distance_mm is not None:
        count = get_screw_count(part.contour, design)
        # With even screws, no point of the outline is over half a pitch from one.
        pitch_mm = part.contour.outline_length_mm / count
        max_distance_mm = math.hypot(max(pitch_mm, _MIN_PITCH_MM), get_screw_offset_mm(design))
        criteria[CheckCode.SCREWS_DISTRIBUTED] = [
            require_at_least(
                "screw_count", len(edge.screws), design.screw_count or _MIN_SCREW_COUNT
            ),
            require_at_most("screw_distance_mm", edge.max_screw_distance_mm, max_distance_mm),
        ]
    for name, measured_mm, set_mm in (
        ("flattening_error_mm", edge.flattening_mm, design.flatten_mm),
        ("temple_error_mm", edge.temple_mm, design.temple_mm),
    ):
        if measured_mm is not None:
            criteria.setdefault(CheckCode.CONTOUR_MATCHES_DESIGN, []).append(
                require_at_most(name, abs(measured_mm - set_mm), _MAX_RESHAPING_ERROR_MM)
            )
    return criteria


def check_part(
    part_index: int, part: Part, measurements: PartMeasurements, anatomy: Anatomy
) -> list[CheckResult]:
    design, mesh, gaps_mm = part.design, part.mesh, measurements.gaps_mm
    set_mm = design.effective_min_thickness_mm
    min_mm = set_mm - min(_THICKNESS_TOLERANCE_MM, _THICKNESS_TOLERANCE_MM * set_mm)
    # A defect that is wider inside leaves most of its wall uncovered, so the first quartile counts.
    gap_mm = np.quantile(gaps_mm, 0.25) if len(gaps_mm) else math.inf
    criteria = {
        CheckCode.WATERTIGHT: [
            Criterion("volume_mm3", float(mesh.volume), 0.0, bool(mesh.volume > 0)),
            require_at_least("is_closed", mesh.is_closed, 1),
        ],
        CheckCode.CONNECTED: [
            require_at_least("connected_fraction", part.connected_fraction, _MIN_CONNECTED_FRACTION)
        ],
        CheckCode.NO_PENETRATION: [
            require_at_most("penetration_mm", measurements.penetration_mm, _MAX_PENETRATION_MM)
        ],
        CheckCode.INSERTABLE: [
            require_at_most("collision_mm", measurements.collision_mm, _MAX_PENETRATION_MM)
        ],
        CheckCode.MEETS_RIM: [
            require_at_most("rim_gap_p25_mm", gap_mm, design.clearance_mm + _MAX_EXTRA_GAP_MM)
        ],
        CheckCode.COVERS_DEFECT: [
            require_at_most(
                "uncovered_fraction", measurements.uncovered_fraction, MAX_UNCOVERED_FRACTION
            )
        ],
        CheckCode.MIN_THICKNESS: [
            require_at_least("thickness_p2_mm", measurements.min_thickness_mm, min_mm),
            require_at_least(
                "wall_p2_mm", measurements.min_wall_thickness_mm, min(min_mm, _MIN_WALL_MM)
            ),
        ],
    }
    if len(measurements.steps_mm):
        median_mm, p95_mm = np.quantile(np.abs(measurements.steps_mm), [0.5, 0.95])
        criteria[CheckCode.FLUSH] = [
            require_at_most("rim_step_median_mm", median_mm, anatomy.max_rim_steps_mm[0]),
            require_at_most("rim_step_p95_mm", p95_mm, anatomy.max_rim_steps_mm[1]),
        ]
    if part.screw_holes:
        count = measurements.enclosed_screw_hole_count
        criteria[CheckCode.SCREW_HOLES_ENCLOSED] = [
            require_at_least("enclosed_hole_count", count, len(part.screw_holes))
        ]
    criteria |= _list_edge_criteria(part, measurements.edge)
    return [
        evaluate_check(code, *criteria[code], part_index=part_index, anatomy_name=anatomy.name)
        for code in criteria
    ]


def check_closure(reconstruction: Reconstruction, parts: list[Part]) -> list[list[CheckResult]]:
    """Check the cranial cavity at each part. The first list also covers the other openings."""
    estimate = reconstruction.estimate
    if not estimate.anatomy.has_cranial_cavity:
        return [[] for _ in parts]

    plugs_mm = [
        hole.entry_mm + hole.radius_mm * _PLUG_OFFSETS
        for part in parts
        for hole in part.screw_holes + part.drainage_holes
    ]
    points_mm = np.concatenate([part.mesh.vertices for part in parts] + plugs_mm)
    lps_to_atlas = estimate.registration.lps_to_atlas
    rim_widths_mm, other_width_mm = [0.0] * len(parts), 0.0
    openings = find_openings(estimate.occupancy, lps_to_atlas, points_mm, estimate.scan_extent)
    distance_rows_mm = [
        measure_opening_distances_mm(openings, part.mesh.vertices) for part in parts
    ]
    for opening, *distances_mm in zip(openings, *distance_rows_mm, strict=True):
        if distances_mm[nearest := np.argmin(distances_mm)] < _RIM_OPENING_RADIUS_MM:
            rim_widths_mm[nearest] = max(rim_widths_mm[nearest], opening.width_mm)
        else:
            other_width_mm = max(other_width_mm, opening.width_mm)
    results = []
    for index, width_mm in enumerate(rim_widths_mm):
        criterion = require_at_most("opening_width_mm", width_mm, _MAX_RIM_OPENING_MM)
        results.append([evaluate_check(CheckCode.CLOSES_OPENING, criterion, part_index=index)])
    if not reconstruction.is_selection:
        criterion = require_at_most("opening_width_mm", other_width_mm, MIN_DEFECT_WIDTH_MM)
        results[0].append(evaluate_check(CheckCode.NO_OTHER_OPENING, criterion))
    return results


def check_obstacles(part_index: int, part: Part, findings: Findings) -> Iterator[CheckResult]:
    for points_mm, codes in (
        (findings.metal_mm, (CheckCode.CLEARS_METAL, CheckCode.PASSES_METAL)),
        (findings.other_jaw_mm, (CheckCode.CLEARS_OTHER_JAW, CheckCode.PASSES_OTHER_JAW)),
    ):
        if len(points_mm):
            counts = count_collisions(part.mesh, part.insertion_axis, points_mm)
            for code, count in zip(codes, counts, strict=True):
                criterion = require_at_most("colliding_voxel_count", count, 0)
                yield evaluate_check(code, criterion, part_index=part_index)


def check_other_parts(part_index: int, parts: list[Part]) -> Iterator[CheckResult]:
    """Check a part that extends over the bone, by a lip, an overlap or tabs, against the rest."""
    part = parts[part_index]
    if len(parts) > 1 and (part.design.edge != INLAY or part.bone_screws):
        points_mm = np.concatenate([other.mesh.vertices for other in parts if other is not part])
        count = count_collisions(part.mesh, part.insertion_axis, points_mm)[0]
        criterion = require_at_most("colliding_vertex_count", count, 0)
        yield evaluate_check(CheckCode.CLEARS_OTHER_PARTS, criterion, part_index=part_index)


def check_parts(
    reconstruction: Reconstruction, parts: list[Part], measurements: list[PartMeasurements]
) -> list[CheckResult]:
    results, closure_results = [], check_closure(reconstruction, parts)
    for index, part in enumerate(parts):
        results += check_part(index, part, measurements[index], reconstruction.estimate.anatomy)
        results += closure_results[index]
        results += check_other_parts(index, parts)
        results += check_obstacles(index, part, reconstruction.bone.findings)
    return results


def check_mould(part_index: int, mould: Mould) -> CheckResult:
    criterion = require_at_most(
        "excess_fraction", mould.excess_fraction, _MAX_MOULD_EXCESS_FRACTION
    )
    return evaluate_check(CheckCode.CASTABLE, criterion, part_index=part_index)
