"""The inputs of each stage of the ImplantCompletion module."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from cranioshape.scene.hashing import hash_node, hash_path, hash_setting
from cranioshape.scene.implant_inputs import (
    SEGMENT_SETTINGS,
    collect_design_keywords,
    collect_guide_keywords,
    get_label,
    get_points_mm,
    get_segment_id,
)
from cranioshape.scene.nodes import Node
from cranioshape.scene.stages import InputHashes, StagedState
from cranioshape.schema.errors import InputError
from cranioshape.schema.implant_state import (
    BONE_STAGE,
    ESTIMATE_STAGE,
    GUIDES_STAGE,
    PART_STAGE,
    RESTORED_STAGE,
    SAMPLES_STAGE,
    BoneChoice,
    ImplantModuleResults,
    ImplantModuleSettings,
)
from cranioshape.storage.implant_scene import RESULTS_SERIALIZER, SETTINGS_SERIALIZER

OTHER_BONE_MESSAGE = "This implant is for another bone. Choose that again, or click Update."
# Scenes store the names of inputs.
SAMPLE_COUNT_INPUT, THROUGH_INPUT = "number of samples", "points to pass through"
_DESIGN_INPUTS = {
    "thickness_mm": "thickness",
    "min_thickness_mm": "minimum thickness",
    "clearance_mm": "clearance",
    "drainage_mm": "drainage",
    "drainage_spacing_mm": "drainage spacing",
    "screw_mm": "screw diameter",
    "keep_undercuts": "undercuts",
    "direction": "way out",
    "holes": "screw holes",
    "tabs": "tabs",
    "through": THROUGH_INPUT,
    "edge": "edge",
    "overlap_mm": "overlap",
    "auto_screws": "automatic screws",
    "screw_count": "number of screws",
    "min_screw_bone_mm": "bone at screws",
    "flatten_mm": "flattening",
    "temple_mm": "temple",
    "crest_mm": "crest",
}
_GUIDE_INPUTS = {
    "kerf_mm": "kerf",
    "thickness_mm": "guide's thickness",
    "clearance_mm": "guide's clearance",
    "screw_mm": "diameter of fixing holes",
    "max_arm_mm": "arms",
    "holes": "fixing holes",
    "direction": "guide's way out",
}
_RESULT_ROLES = {PART_STAGE: "implant", GUIDES_STAGE: "guides", RESTORED_STAGE: "restored"}


class ImplantStages(StagedState[ImplantModuleSettings, ImplantModuleResults]):
    UPSTREAM_STAGES: ClassVar[Mapping[str, str | None]] = {
        BONE_STAGE: None,
        ESTIMATE_STAGE: None,
        SAMPLES_STAGE: ESTIMATE_STAGE,
        PART_STAGE: ESTIMATE_STAGE,
        GUIDES_STAGE: ESTIMATE_STAGE,
        RESTORED_STAGE: PART_STAGE,
    }
    WORKER_ONLY_STAGES = (SAMPLES_STAGE, PART_STAGE, GUIDES_STAGE, RESTORED_STAGE)

    def __init__(self) -> None:
        super().__init__("ImplantCompletion", SETTINGS_SERIALIZER, RESULTS_SERIALIZER)

    @property
    def bone_choice(self) -> BoneChoice:
        return BoneChoice(get_segment_id(self, "bone"), self.settings.label)

    @property
    def is_for_another_bone(self) -> bool:
        """Whether the results come from another bone than the one that is selected now."""
        bone, choice = self.get_node("bone"), self.results.bone_choice
        if bone is None or choice is None:
            return False
        return bone is not self.get_node("generated_from") or choice != self.bone_choice

    @property
    def required_stages(self) -> tuple[str, ...]:
        """Those whose results an export of everything contains."""
        stages = (ESTIMATE_STAGE, SAMPLES_STAGE, PART_STAGE)
        return (*stages, GUIDES_STAGE) if self.settings.guide else stages

    def get_variance_node(self) -> Node:
        """Return the model that holds the estimate's surface, with its samples as point arrays."""
        if not self.has_result(ESTIMATE_STAGE):
            raise InputError("Generate an implant first.")
        return self.get_node("variance")

    def has_result(self, stage: str) -> bool:
        if stage == BONE_STAGE:
            return self.get_node("intact") is not None
        node = self.get_node("variance")
        if node is None or node.GetPolyData() is None:
            return False
        if stage == SAMPLES_STAGE:
            return bool(node.GetPolyData().GetPointData().HasArray("std_mm"))
        return stage == ESTIMATE_STAGE or self.get_node(_RESULT_ROLES[stage]) is not None

    def hash_source_segment(self) -> str:
        """A deleted segment counts as unedited."""
        node, source = self.get_node("segments"), self.results.source
        if node is None or node.GetSegmentation().GetSegment(source.segment_id) is None:
            return source.mask_hash
        return hash_node(node, source.segment_id)

    def _hash_role(self, role: str) -> str:
        segment_id = get_segment_id(self, role) if role in SEGMENT_SETTINGS else ""
        return hash_node(self.get_node(role), segment_id)

    def _hash_bone_inputs(self, settings: ImplantModuleSettings) -> dict[str, str]:
        return {
            "bone": self._hash_role("bone"),
            "corrected bone": self._hash_role("corrected"),
            "label": hash_setting(settings.label),
            "threshold": hash_setting(settings.threshold_hu),
            "anatomy": hash_setting(settings.anatomy),
        }

    def _hash_estimate_inputs(self, settings: ImplantModuleSettings) -> InputHashes:
        removed = self.get_node("remove")
        has_planes = removed and removed.IsA("vtkMRMLMarkupsPlaneNode")
        return {
            **self._hash_bone_inputs(settings),
            "defect": self._hash_role("defect"),
            "region to remove": self._hash_role("remove"),
            "second plane": self._hash_role("second_plane") if has_planes else "",
            "margin": hash_setting(settings.margin_mm if removed else 0),
            "cutting guide": hash_setting(True) if settings.guide else "",
            "region to fill": self._hash_role("fill"),
            "earlier scan": self._hash_role("reference"),
            "mirror": hash_setting(settings.mirror),
            "resamplings": hash_setting(settings.resamplings),
            "weights path": hash_setting(settings.weights),
            "weights": hash_path(settings.weights),
        }

    def hash_inputs(self, stage: str) -> InputHashes:
        if stage == PART_STAGE:
            design = collect_design_keywords(self)
            source = (self.results.source.segment_id, self.hash_source_segment())
            hashes = {_DESIGN_INPUTS[keyword]: hash_setting(design[keyword]) for keyword in design}
            return hashes | {
                "engraving": hash_setting(get_label(self)),
                "implant segment": hash_setting(source),
            }
        if stage == GUIDES_STAGE:
            keywords = collect_guide_keywords(self)
            return {_GUIDE_INPUTS[name]: hash_setting(value) for name, value in keywords.items()}
        if stage == RESTORED_STAGE:
            return self.hash_inputs(PART_STAGE)
        settings = self.settings
        if stage == SAMPLES_STAGE:
            return {
                SAMPLE_COUNT_INPUT: hash_setting(settings.samples),
                "seed": hash_setting(settings.seed),
                "steps": hash_setting(settings.steps),
                THROUGH_INPUT: hash_setting(get_points_mm(self.get_node("through"))),
            }
        if stage == BONE_STAGE:
            return self._hash_bone_inputs(settings)
        return self._hash_estimate_inputs(settings)

    def infer_inputs(self, stage: str) -> InputHashes:
        if stage != PART_STAGE:
            return self.hash_inputs(stage)
        source, released = self.results.source, self.results.part.released_inputs
        if released is None:
            return {}
        if released.mask_hash == source.mask_hash:  # unedited, by the hash function of 0.4.0
            source = replace(source, mask_hash=self.hash_source_segment())
            self.results = replace(self.results, source=source)
        design = {_DESIGN_INPUTS[key]: value for key, value in released.design_keywords.items()}
        return {**self.hash_inputs(stage), **{name: hash_setting(design[name]) for name in design}}

    def list_changed_inputs(self, stage: str) -> list[str]:
        if stage != BONE_STAGE and self.has_result(stage) and self.is_for_another_bone:
            return ["bone"]
        return super().list_changed_inputs(stage)

    def require_current(self, stage: str) -> None:
        self.get_variance_node()
        if self.is_for_another_bone:
            raise InputError(OTHER_BONE_MESSAGE)
        if not self.has_result(stage):
            raise InputError(f"There is no {stage} yet; update the results first.")
        super().require_current(stage)

    def is_current(self, stage: str) -> bool:
        return self.has_result(stage) and not self.list_changed_inputs(stage)

    def mark_requested(self, *stages: str) -> None:
        hashes = {stage: hash_setting(self.hash_inputs(stage)) for stage in stages}
        self.results = replace(
            self.results, requested_hashes=self.results.requested_hashes | hashes
        )

    def is_requested(self, stage: str) -> bool:
        """Whether the last request for `stage` had its current inputs."""
        return self.results.requested_hashes.get(stage) == hash_setting(self.hash_inputs(stage))

    def is_update_due(self, stage: str) -> bool:
        """Whether `stage` is out of date, and has not been requested with its current inputs."""
        if stage not in self.results.requested_hashes and not self.has_result(stage):
            return False
        return not self.is_current(stage) and not self.is_requested(stage)
