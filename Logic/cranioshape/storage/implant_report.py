"""The serializer of report.json. Keys may be added; existing ones never change."""

import cranioshape
from cranioshape.schema.checks import format_part_file_name
from cranioshape.schema.implant_report import (
    EdgeSummary,
    Extremum,
    ImplantReport,
    LabelSummary,
    Quantiles,
    ScalpSummary,
)
from cranioshape.schema.sign_off import MATERIALS
from cranioshape.storage.guide_report import (
    serialize_gap,
    serialize_guide_settings,
    serialize_resection,
)
from cranioshape.storage.report_document import (
    Document,
    round_all,
    round_optional,
    serialize_bone_change,
    serialize_check_result,
)

FORMAT_VERSION = 1


def _serialize_quantiles(quantiles: Quantiles | None) -> Document | None:
    if quantiles is None:
        return None
    median, p95, maximum = round_all((quantiles.median_mm, quantiles.p95_mm, quantiles.max_mm), 2)
    return {"median": median, "p95": p95, "max": maximum}


def _serialize_extremum(extremum: Extremum) -> Document:
    position_mm = round_all(extremum.position_lps_mm, 1)
    return {"value_mm": round(extremum.value_mm, 2), "position_lps_mm": position_mm}


def _serialize_edge(edge: EdgeSummary) -> Document:
    return {
        "scan_spacing_mm": round_optional(edge.spacing_mm, 2),
        "min_gap_mm": round_optional(edge.min_gap_mm, 2),
        "wall_wander_mm": round_optional(edge.wall_wander_mm, 2),
        "seated_fraction": round_optional(edge.seated_fraction, 2),
        "overlap_mm": round_optional(edge.overlap_mm, 1),
        "flattening_mm": round_optional(edge.flattening_mm, 1),
        "temple_mm": round_optional(edge.temple_mm, 1),
        "screws": [
            {
                "position_lps_mm": round_all(screw.position_lps_mm, 1),
                "outward_direction_lps": round_all(screw.outward_direction_lps, 3),
                "bone_thickness_mm": round_optional(screw.bone_thickness_mm, 1),
            }
            for screw in edge.screws
        ],
    }


def _serialize_label(label: LabelSummary) -> Document:
    return {
        "text_height_mm": label.text_height_mm,
        "depth_mm": round(label.depth_mm, 2),
        "min_wall_mm": round(label.min_wall_mm, 2),
        "arrow_points": label.direction_name,
    }


def _serialize_scalp(scalp: ScalpSummary) -> Document:
    return {
        "over_skin_mm": {
            "min": round(scalp.min_mm, 1),
            "median": round(scalp.median_mm, 1),
            "max": round(scalp.maximum.value_mm, 1),
        },
        "max_position_lps_mm": round_all(scalp.maximum.position_lps_mm, 1),
        "beyond_skin_mm2": round(scalp.beyond_skin_mm2),
        "measured_fraction": round(scalp.measured_fraction, 2),
        "thickness_beside_mm": round_optional(scalp.thickness_beside_mm, 1),
    }


def _serialize_part(report: ImplantReport, part_index: int) -> Document:
    part = report.parts[part_index]
    return {
        "file": format_part_file_name(part_index),
        "volume_mm3": round(part.volume_mm3),
        "surface_mm2": round(part.surface_mm2),
        "outer_face_mm2": round(part.outer_face_mm2),
        "extent_lps_mm": round_all(part.extent_lps_mm, 1),
        "thickness_mm": {
            "min": round(part.min_thickness_mm, 2),
            "thinnest_wall": round(part.min_wall_thickness_mm, 2),
            **(_serialize_quantiles(part.thickness) or {}),
        },
        "rim_gap_mm": _serialize_quantiles(part.rim_gap),
        "rim_step_mm": _serialize_quantiles(part.rim_step),
        "penetration_mm": round(part.penetration_mm, 2),
        "insertion": {
            "outward_direction_lps": round_all(part.insertion_axis_lps, 5),
            "collision_mm": round(part.collision_mm, 2),
            "undercut_share": round(part.undercut_fraction, 3),
            "undercuts_removed": part.undercuts_removed,
        },
        "drainage_holes": part.drainage_hole_count,
        "screw_holes": part.screw_hole_count,
        "max_std_mm": round(part.max_std_mm, 2),
        "from_mirror_mm": _serialize_quantiles(part.mirror_distance),
        "side": part.side,
        "crosses_midline": part.crosses_midline,
        "mass_g": {
            name: round(material.compute_mass_g(part.volume_mm3), 1)
            for name, material in MATERIALS.items()
        },
        "widest_gap": _serialize_extremum(part.widest_gap) if part.widest_gap else None,
        "thinnest_point": _serialize_extremum(part.thinnest),
        **_serialize_edge(part.edge),
        "label": _serialize_label(part.label) if part.label else None,
        "scalp": _serialize_scalp(part.scalp) if part.scalp else None,
        "gap": serialize_gap(report.gaps[part_index]) if report.gaps else None,
    }


def _serialize_settings(report: ImplantReport) -> Document:
    settings, design, reconstruction = (
        report.settings,
        report.settings.design,
        report.reconstruction,
    )
    document = {
        "samples": settings.sampling.sample_count,
        "seed": settings.sampling.seed,
        "steps": settings.sampling.step_count,
        "resamplings": settings.resampling_count,
        "threshold_hu": settings.threshold_hu,
        "remove": reconstruction.has_removal_region,
        "margin_mm": settings.margin_mm,
        "mould": settings.mould,
        "series": settings.series,
        "spacing_mm": settings.geometry.spacing_mm,
        "orientation": settings.geometry.orientation,
        "fill": reconstruction.has_fill_region,
        "solver": reconstruction.solver,
        "path": reconstruction.flow_path,
        "thickness_mm": design.thickness_mm,
        "min_thickness_mm": design.min_thickness_mm,
        "clearance_mm": design.clearance_mm,
        "direction": design.direction,
        "keep_undercuts": design.keep_undercuts,
        "drainage_mm": design.drainage_mm,
        "drainage_spacing_mm": design.drainage_spacing_mm,
        "screw_mm": design.screw_mm,
        "holes": design.holes,
        "tabs": design.tabs,
        "through": design.through,
        "edge": design.edge,
        "overlap_mm": design.overlap_mm,
        "auto_screws": design.auto_screws,
        "screw_count": design.screw_count,
        "min_screw_bone_mm": design.min_screw_bone_mm,
        "flatten_mm": design.flatten_mm,
        "temple_mm": design.temple_mm,
        "crest_mm": design.crest_mm,
        "guide": serialize_guide_settings(settings.guide) if settings.guide else None,
        "label": settings.label,
        "material": settings.material,
        "names": settings.names,
    }
    if report.source_name is not None:
        document["made_from"] = report.source_name
    return document


def serialize_report(report: ImplantReport) -> Document:
    reconstruction = report.reconstruction
    return {
        "format_version": FORMAT_VERSION,
        "name": report.name,
        "code": report.code,
        "date": report.creation_date.isoformat(),
        "anatomy": reconstruction.anatomy_name,
        "atlas_overlap": round(reconstruction.atlas_overlap, 3),
        "size_against_adults": round(reconstruction.relative_size, 2),
        "references": [
            {"kind": fit.kind.value, "median_residual_mm": round(fit.median_residual_mm, 2)}
            for fit in reconstruction.reference_fits
        ],
        "notes": [note.message for note in reconstruction.notes],
        "bone_changes": list(map(serialize_bone_change, reconstruction.bone_changes)),
        "implants": [_serialize_part(report, index) for index in range(len(report.parts))],
        "resection": serialize_resection(report.resection) if report.resection else None,
        "dropped_pieces_mm3": [
            round(component.volume_mm3) for component in reconstruction.dropped_components
        ],
        "dropped_pieces": [
            {
                "reason": component.description,
                "volume_mm3": round(component.volume_mm3),
                "centre_lps_mm": round_all(component.centre_lps_mm, 1),
                "code": component.reason.value,
            }
            for component in reconstruction.dropped_components
        ],
        "std_mm": {
            "mean": round(reconstruction.mean_std_mm, 2),
            "max": round(reconstruction.max_std_mm, 2),
        },
        "versions": {
            "cranioshape": cranioshape.__version__,
            "torch": reconstruction.torch_version,
            "numpy": reconstruction.numpy_version,
        },
        "device": reconstruction.device_type,
        "checks": [serialize_check_result(result) for result in report.check_results],
        "settings": _serialize_settings(report),
        "own_weights": list(reconstruction.custom_network_names),
        "sha256": dict(report.checksums),
    }
