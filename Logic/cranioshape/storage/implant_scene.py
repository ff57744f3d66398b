"""The stored keys of the ImplantCompletion module's settings and results."""

from typing import Any

from cranioshape.schema.bone_annotations import ReferenceKind
from cranioshape.schema.implant_state import (
    BoneChoice,
    EstimateOrigin,
    ImplantModuleResults,
    ImplantModuleSettings,
    PartSource,
    PartStatus,
    ReleasedPartInputs,
    SampleSequence,
)
from cranioshape.storage.scene_parameters import Parameter, ParameterSerializer

SETTINGS_SERIALIZER = ParameterSerializer(
    ImplantModuleSettings,
    [
        Parameter("device", "device"),
        Parameter("segment", "segment"),
        Parameter("label", "label"),
        Parameter("threshold_hu", "threshold_hu"),
        Parameter("remove_segment", "remove_segment"),
        Parameter("margin_mm", "margin_mm"),
        Parameter("fill_segment", "fill_segment"),
        Parameter("reference_segment", "reference_segment"),
        Parameter("mirror", "mirror"),
        Parameter("anatomy", "anatomy"),
        Parameter("resamplings", "resamplings"),
        Parameter("weights", "weights"),
        Parameter("samples", "samples"),
        Parameter("seed", "seed"),
        Parameter("steps", "steps"),
        Parameter("view", "view"),
        Parameter("sample", "sample"),
        Parameter("mode_1", "mode_1"),
        Parameter("mode_2", "mode_2"),
        Parameter("mode_3", "mode_3"),
        Parameter("tolerance_mm", "tolerance_mm"),
        Parameter("outlines", "outlines"),
        Parameter("thickness_mm", "thickness_mm"),
        Parameter("min_thickness_mm", "min_thickness_mm"),
        Parameter("clearance_mm", "clearance_mm"),
        Parameter("drainage_mm", "drainage_mm"),
        Parameter("drainage_spacing_mm", "drainage_spacing_mm"),
        Parameter("screw_mm", "screw_mm"),
        Parameter("keep_undercuts", "keep_undercuts"),
        Parameter("mould", "mould"),
        Parameter("corrected_segment", "corrected_segment"),
        Parameter("guide", "guide"),
        Parameter("edge", "edge"),
        Parameter("overlap_mm", "overlap_mm"),
        Parameter("auto_screws", "auto_screws"),
        Parameter("screw_count", "screw_count"),
        Parameter("min_screw_bone_mm", "min_screw_bone_mm"),
        Parameter("flatten_mm", "flatten_mm"),
        Parameter("temple_mm", "temple_mm"),
        Parameter("crest_mm", "crest_mm"),
        Parameter("label_text", "label_text"),
        Parameter("kerf_mm", "kerf_mm"),
        Parameter("guide_thickness_mm", "guide_thickness_mm"),
        Parameter("guide_clearance_mm", "guide_clearance_mm"),
        Parameter("guide_screw_mm", "guide_screw_mm"),
        Parameter("guide_arms_mm", "guide_arms_mm"),
        Parameter("material", "material"),
        Parameter("names", "names"),
    ],
)


def _serialize_part(part: PartStatus) -> dict[str, Any]:
    released = part.released_inputs
    return {
        "summary": part.summary,
        "way_out": part.insertion_line,
        "failed_checks": part.failed_checks,
        "design": released and [released.design_keywords, released.mask_hash],
    }


def _deserialize_part(stored: dict[str, Any]) -> PartStatus:
    return PartStatus(
        summary=stored["summary"],
        insertion_line=stored["way_out"],
        failed_checks=tuple(stored.get("failed_checks", ())),
        released_inputs=stored["design"] and ReleasedPartInputs(*stored["design"]),
    )


RESULTS_SERIALIZER = ParameterSerializer(
    ImplantModuleResults,
    [
        Parameter("summary", "summary"),
        Parameter("failed_checks", "failed_checks", list, tuple),
        Parameter("recognized_anatomy", "anatomy_name"),
        Parameter("verified", "is_verified"),
        Parameter("ijk_to_lps", "ijk_to_lps"),
        Parameter(
            "generated_with",
            "bone_choice",
            lambda choice: choice and [choice.segment_id, choice.label],
            lambda stored: stored and BoneChoice(stored[0], stored[1]),
        ),
        Parameter(
            "origin",
            "origin",
            lambda origin: {"bone": origin.bone_hash, "reference": origin.reference_kind},
            lambda stored: EstimateOrigin(
                stored["bone"], stored["reference"] and ReferenceKind(stored["reference"])
            ),
        ),
        Parameter(
            "drawn",
            "sample_sequence",
            lambda sequence: sequence and {"seed": sequence.seed, "steps": sequence.step_count},
            lambda stored: stored and SampleSequence(stored["seed"], stored["steps"]),
        ),
        Parameter(
            "kept",
            "source",
            lambda source: {
                "name": source.name,
                "segment": source.segment_id,
                "digest": source.mask_hash,
            },
            lambda stored: PartSource(stored["name"], stored["segment"], stored["digest"]),
        ),
        Parameter("part", "part", _serialize_part, _deserialize_part),
        Parameter("guides", "guides", _serialize_part, _deserialize_part),
        Parameter("requested_hashes", "requested_hashes"),
    ],
)
