"""Measures a guide's final mesh against the uncut bone and the cut, and checks the figures."""

import numpy as np

from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.mesh import Mesh, dot, normalize_vectors
from cranioshape.implant.guides.plane_cut import PlaneCut
from cranioshape.implant.guides.play import MAX_PLAY_MM, measure_play_mm
from cranioshape.implant.guides.saw_plan import SawCut
from cranioshape.implant.guides.site import Site
from cranioshape.implant.guides.solid import MIN_SCREW_BONE_MM, Guide
from cranioshape.implant.guides.specimen import Face
from cranioshape.implant.measurements import is_hole_enclosed
from cranioshape.implant.obstacles import count_collisions
from cranioshape.schema.checks import (
    CheckCode,
    CheckResult,
    Criterion,
    evaluate_check,
    require_at_least,
    require_at_most,
)
from cranioshape.schema.guide_report import GuideSummary
from cranioshape.schema.guide_settings import GuideSettings

_MAX_PENETRATION_MM = 0.1
_CONTACT_TOLERANCE_MM, _MIN_CONTACT_MM2 = 0.3, 80.0
_MIN_GUIDED_FRACTION = 0.9
_MIN_HOLE_COUNT = 2
_PATH_POINT_COUNT, _FACE_POINT_COUNT = 6000, 400
# A blade is led where the guide's wall lies this near to the cut, over this much of its length.
_WALL_TOLERANCE_MM, _MIN_WALL_HEIGHT_MM = 0.4, 2.0
_BLADE_STEP_MM, _BLADE_LENGTH_MM = 0.5, 35.0
_BLADE_TOLERANCE_MM = 0.15
_PROBE_RANGE_MM = 2.0


def _sample_indices(weights: np.ndarray, count: int) -> np.ndarray:
    """Return `count` indices, each as often as its share of `weights`."""
    totals = weights.cumsum()
    return totals.searchsorted((np.arange(count) + 0.5) * totals[-1] / count)


def _trace_blade(mesh: Mesh, cut: SawCut, face: Face, kerf_mm: float) -> tuple[float, float]:
    """Return the fraction of `face` that a blade reaches along the guide, and the depth needed."""
    if not len(face.points_mm):
        return 0.0, 0.0
    points_mm = face.points_mm[_sample_indices(face.areas_mm2, _FACE_POINT_COUNT)]
    depths_mm = cut.compute_depths_mm(points_mm)
    gradients = [cut.compute_depths_mm(points_mm + 0.1 * step) - depths_mm for step in np.eye(3)]
    inward, tree = normalize_vectors(np.transpose(gradients)), build_kd_tree(mesh.vertices)
    # The face's mesh is rounded where it meets the bone's surface.
    points_mm = points_mm - depths_mm.clip(-0.3, 0.3)[:, None] * inward
    steps_mm = np.arange(0, _BLADE_LENGTH_MM, _BLADE_STEP_MM)

    def is_inside(probes_mm: np.ndarray) -> np.ndarray:
        distances_mm, nearest = tree.query(probes_mm, distance_upper_bound=_PROBE_RANGE_MM)
        nearest = nearest.clip(max=len(mesh.vertices) - 1)
        is_behind = dot(probes_mm - mesh.vertices[nearest], mesh.vertex_normals[nearest]) < 0
        return is_behind & np.isfinite(distances_mm)

    lengths_mm = np.full(len(points_mm), np.inf)
    for directions in cut.list_blade_directions(points_mm):
        lines_mm = points_mm[:, None] + steps_mm[:, None] * directions[:, None]
        is_wall = is_inside(lines_mm - _WALL_TOLERANCE_MM * inward[:, None])
        is_led = is_wall.sum(1) * _BLADE_STEP_MM >= _MIN_WALL_HEIGHT_MM
        for offset_mm in (_BLADE_TOLERANCE_MM, kerf_mm - _BLADE_TOLERANCE_MM):
            is_hit = is_inside(lines_mm[is_led] + offset_mm * inward[is_led, None])
            is_led[is_led] = ~(is_hit[:, 1:] & is_hit[:, :-1]).any(1)
        lengths_mm[is_led] = np.minimum(lengths_mm, (is_wall * steps_mm).max(1))[is_led]
    is_guided = np.isfinite(lengths_mm)
    return float(is_guided.mean()), float(lengths_mm[is_guided].max(initial=0))


def measure_guide(
    guide: Guide, cut: SawCut, face: Face, site: Site, settings: GuideSettings
) -> GuideSummary:
    """Measure `guide.mesh`. `face` is what `cut` must leave on the remaining bone."""
    mesh, host_bone, axis = guide.mesh, guide.host_bone, guide.seat.lift_axis
    max_gap_mm = settings.clearance_mm + _CONTACT_TOLERANCE_MM
    gaps_mm = host_bone.measure_distances_mm(mesh.vertices, 2 * max_gap_mm)
    is_contact = gaps_mm < max_gap_mm
    path_indices = _sample_indices(1 + 3.0 * is_contact, _PATH_POINT_COUNT)
    # A blade that has left the guide's slot or edge runs on through the teeth's sockets.
    guided_fraction, max_depth_mm = _trace_blade(
        mesh, cut, face.select(~site.is_dental(face.points_mm)), settings.kerf_mm
    )
    holes = [hole for hole in guide.holes if is_hole_enclosed(mesh, hole)]
    bone_mm = host_bone.measure_thickness_mm(
        np.reshape([hole.entry_mm for hole in holes], (-1, 3)),
        np.reshape([hole.outward_normal for hole in holes], (-1, 3)),
    )
    return GuideSummary(
        style="slot" if isinstance(cut, PlaneCut) else "frame",
        volume_mm3=mesh.volume,
        lift_axis_lps=tuple(axis.tolist()),
        contact_mm2=float(mesh.vertex_areas[is_contact].sum()),
        play_mm=measure_play_mm(guide.seat, mesh.vertices[is_contact]),
        arm_count=guide.arm_count,
        penetration_mm=host_bone.measure_penetration_mm(mesh.vertices),
        collision_mm=host_bone.measure_path_penetration_mm(mesh.vertices[path_indices], axis),
        guided_fraction=guided_fraction,
        max_depth_mm=max_depth_mm,
        hole_bone_mm=tuple(bone_mm.tolist()),
    )


def check_guide(
    guide_index: int, guide: Guide, summary: GuideSummary, site: Site
) -> list[CheckResult]:
    volume_mm3, hole_count = summary.volume_mm3, max(len(guide.holes), _MIN_HOLE_COUNT)
    criteria = {
        CheckCode.GUIDE_WATERTIGHT: [
            Criterion("volume_mm3", volume_mm3, 0.0, volume_mm3 > 0),
            require_at_least("is_closed", guide.mesh.is_closed, 1),
        ],
        CheckCode.GUIDE_NO_PENETRATION: [
            require_at_most("penetration_mm", summary.penetration_mm, _MAX_PENETRATION_MM)
        ],
        CheckCode.GUIDE_SEATS: [
            require_at_least("contact_mm2", summary.contact_mm2, _MIN_CONTACT_MM2)
        ],
        CheckCode.GUIDE_SEAT_UNIQUE: [require_at_most("play_mm", summary.play_mm, MAX_PLAY_MM)],
        CheckCode.GUIDE_LIFTS_OFF: [
            require_at_most("collision_mm", summary.collision_mm, _MAX_PENETRATION_MM)
        ],
        CheckCode.GUIDE_GIVES_CUT: [
            require_at_least("guided_fraction", summary.guided_fraction, _MIN_GUIDED_FRACTION)
        ],
        CheckCode.GUIDE_FIXED: [
            require_at_least("enclosed_hole_count", len(summary.hole_bone_mm), hole_count),
            require_at_least("bone_mm", min(summary.hole_bone_mm, default=0), MIN_SCREW_BONE_MM),
        ],
    }
    if site.obstacles_mm:
        counts = count_collisions(
            guide.mesh, guide.seat.lift_axis, np.concatenate(site.obstacles_mm)
        )
        criteria[CheckCode.GUIDE_CLEARS_OBSTACLES] = [
            require_at_most("colliding_voxel_count", sum(counts), 0)
        ]
    return [evaluate_check(code, *criteria[code], part_index=guide_index) for code in criteria]
