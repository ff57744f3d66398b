"""The settings and results that the ImplantCompletion module saves in a scene."""

from dataclasses import dataclass, field
from typing import Any

from cranioshape.schema.bone_annotations import ReferenceKind
from cranioshape.schema.guide_settings import GuideSettings
from cranioshape.schema.module_state import ModuleSettings
from cranioshape.schema.settings import DEFAULT_SAMPLES, DEFAULT_STEPS, Design

# Scenes store the texts of combo boxes, so changing one needs a migration.
AUTOMATIC, ANY_MATERIAL = "automatic", "any material"
VARIANCE, SAMPLE, MEAN, MODES = "Variance map", "Sample", "Mean of samples", "Modes"
POINTS = "Generated points"
IMPLANT = "Implant"
SURFACE_VIEWS = (SAMPLE, MEAN, MODES)
SKIN, GUIDES, RESTORED = "Height over skin", "Cutting guide", "Restored mandible"
PART_MAPS = {
    "Thickness": "thickness_mm",
    "Gap": "gap_mm",
    "Difference from mirror": "mirror_mm",
    SKIN: "skin_mm",
}
"""The part's point array that each view shows."""
PART_VIEWS = (IMPLANT, *PART_MAPS)
VIEWS = (VARIANCE, *SURFACE_VIEWS, POINTS, *PART_VIEWS, GUIDES, RESTORED)
MODE_SLIDERS = ("mode_1", "mode_2", "mode_3")
# The stages, whose names scenes store.
BONE_STAGE, ESTIMATE_STAGE, SAMPLES_STAGE, PART_STAGE = "bone", "estimate", "variance map", "part"
GUIDES_STAGE, RESTORED_STAGE = "cutting guide", "restored mandible"


@dataclass(frozen=True)
class ImplantModuleSettings(ModuleSettings):
    segment: str = ""
    label: int = 0
    threshold_hu: float = 0
    corrected_segment: str = ""
    remove_segment: str = ""
    margin_mm: float = 0.0
    guide: bool = False
    fill_segment: str = ""
    reference_segment: str = ""
    mirror: bool = False
    anatomy: str = AUTOMATIC
    resamplings: int = 1
    weights: str = ""

    samples: int = DEFAULT_SAMPLES
    seed: int = 0
    steps: int = DEFAULT_STEPS
    view: str = VARIANCE
    sample: float = 1
    mode_1: float = 0.0
    mode_2: float = 0.0
    mode_3: float = 0.0
    tolerance_mm: float = 1.0
    outlines: bool = True

    thickness_mm: float = 0.0
    min_thickness_mm: float = Design.min_thickness_mm
    clearance_mm: float = Design.clearance_mm
    drainage_mm: float = 0.0
    drainage_spacing_mm: float = Design.drainage_spacing_mm
    screw_mm: float = Design.screw_mm
    keep_undercuts: bool = False
    edge: str = Design.edge
    overlap_mm: float = 0.0
    auto_screws: bool = False
    screw_count: int = 0
    min_screw_bone_mm: float = Design.min_screw_bone_mm
    flatten_mm: float = 0.0
    temple_mm: float = 0.0
    crest_mm: float = 0.0
    label_text: str = ""

    kerf_mm: float = GuideSettings.kerf_mm
    guide_thickness_mm: float = GuideSettings.thickness_mm
    guide_clearance_mm: float = GuideSettings.clearance_mm
    guide_screw_mm: float = GuideSettings.screw_mm
    guide_arms_mm: float = GuideSettings.max_arm_mm

    mould: bool = False
    material: str = ANY_MATERIAL
    names: bool = False

    @property
    def mode_scores(self) -> tuple[float, ...]:
        return (self.mode_1, self.mode_2, self.mode_3)


@dataclass(frozen=True)
class BoneChoice:
    """What was selected within the bone's node."""

    segment_id: str
    label: int


@dataclass(frozen=True)
class EstimateOrigin:
    """Identifies the input of an estimate. Scenes of 0.4.0 have the defaults."""

    bone_hash: str = ""
    """Of the bone's mask, after segmentation and removal."""
    reference_kind: ReferenceKind | None = None


@dataclass(frozen=True)
class SampleSequence:
    """These determine each sample, whatever their number."""

    seed: int
    step_count: int


@dataclass(frozen=True)
class PartSource:
    """The missing bone that the part is built from."""

    name: str = ""
    segment_id: str = ""
    mask_hash: str = ""
    """Of the segment before any edit."""


@dataclass(frozen=True)
class ReleasedPartInputs:
    """What a scene of 0.4.0 records of its part, in place of input hashes."""

    design_keywords: dict[str, Any]
    mask_hash: str


@dataclass(frozen=True)
class PartStatus:
    """Describes the part in the scene, or the guides."""

    summary: str = ""
    insertion_line: list[list[float]] | None = None
    """The centre of the outer face, and the insertion axis."""
    failed_checks: tuple[str, ...] = ()
    released_inputs: ReleasedPartInputs | None = None


@dataclass(frozen=True)
class ImplantModuleResults:
    summary: str = ""
    failed_checks: tuple[str, ...] = ()
    """Of the estimate."""
    anatomy_name: str = ""
    """Empty in a scene of 0.4.0."""
    ijk_to_lps: list[list[float]] | None = None
    """Of the input's grid."""
    bone_choice: BoneChoice | None = None
    origin: EstimateOrigin = EstimateOrigin()
    is_verified: bool = False
    """False in a scene of 0.4.0, whose inputs may have changed before it was saved."""
    sample_sequence: SampleSequence | None = None
    source: PartSource = PartSource()
    part: PartStatus = PartStatus()
    guides: PartStatus = PartStatus()
    requested_hashes: dict[str, str] = field(default_factory=dict)
    """Of the inputs of each stage's last request, so that one that failed is not repeated."""
