"""The serializers of the cutting guides and of a mandible's gaps, in report.json."""

from cranioshape.schema.checks import format_guide_file_name
from cranioshape.schema.guide_report import GapSummary, GuideSummary, ResectionSummary
from cranioshape.schema.guide_settings import GuideSettings
from cranioshape.storage.report_document import Document, round_all, round_optional


def serialize_guide_settings(settings: GuideSettings) -> Document:
    return {
        "kerf_mm": settings.kerf_mm,
        "thickness_mm": settings.thickness_mm,
        "clearance_mm": settings.clearance_mm,
        "screw_mm": settings.screw_mm,
        "max_arm_mm": settings.max_arm_mm,
        "holes": settings.holes,
        "direction": settings.direction,
    }


def _serialize_guide(guide_index: int, guide: GuideSummary) -> Document:
    return {
        "file": format_guide_file_name(guide_index),
        "style": guide.style,
        "volume_mm3": round(guide.volume_mm3),
        "lift_axis_lps": round_all(guide.lift_axis_lps, 5),
        "contact_mm2": round(guide.contact_mm2),
        "play_mm": round_optional(guide.play_mm, 2),
        "arm_count": guide.arm_count,
        "penetration_mm": round(guide.penetration_mm, 2),
        "collision_mm": round(guide.collision_mm, 2),
        "guided_fraction": round(guide.guided_fraction, 3),
        "max_depth_mm": round(guide.max_depth_mm, 1),
        "hole_bone_mm": round_all(guide.hole_bone_mm, 1),
    }


def serialize_resection(resection: ResectionSummary) -> Document:
    return {
        "kerf_mm": resection.kerf_mm,
        "planned_mm3": round(resection.planned_mm3),
        "removed_mm3": round(resection.removed_mm3),
        "max_excess_mm": round(resection.max_excess_mm, 1),
        "piece_mm3": [round(volume_mm3) for volume_mm3 in resection.piece_mm3],
        "guides": [_serialize_guide(index, guide) for index, guide in enumerate(resection.guides)],
    }


def serialize_gap(gap: GapSummary) -> Document:
    return {
        "length_mm": round(gap.length_mm, 1),
        "chord_mm": round(gap.chord_mm, 1),
        "sections": [
            {
                "centre_lps_mm": round_all(section.centre_lps_mm, 1),
                "normal_lps": round_all(section.normal_lps, 5),
                "area_mm2": round(section.area_mm2),
                "height_mm": round(section.height_mm, 1),
                "width_mm": round(section.width_mm, 1),
            }
            for section in gap.sections
        ],
    }
