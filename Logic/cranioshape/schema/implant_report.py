"""The figures of one bone's results, which report.json and report.html show."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date

from cranioshape.schema.bone_annotations import (
    BoneChange,
    BoneNote,
    DroppedComponent,
    ReferenceFit,
)
from cranioshape.schema.checks import CheckResult
from cranioshape.schema.guide_report import GapSummary, ResectionSummary
from cranioshape.schema.implant_settings import ImplantSettings


@dataclass(frozen=True)
class Quantiles:
    """Of absolute values."""

    median_mm: float
    p95_mm: float
    max_mm: float


@dataclass(frozen=True)
class Extremum:
    """The largest or smallest of a part's measured lengths."""

    value_mm: float
    position_lps_mm: tuple[float, ...]


@dataclass(frozen=True)
class LabelSummary:
    text_height_mm: float
    depth_mm: float
    min_wall_mm: float
    direction_name: str
    """Where the arrow points."""


@dataclass(frozen=True)
class ScalpSummary:
    """The height of the outer face over the scanned skin; negative under it."""

    min_mm: float
    median_mm: float
    maximum: Extremum
    beyond_skin_mm2: float
    measured_fraction: float
    """Of the outer face. The CT shows no skin over the rest."""
    thickness_beside_mm: float | None


@dataclass(frozen=True)
class ScrewSummary:
    position_lps_mm: tuple[float, ...]
    outward_direction_lps: tuple[float, ...]
    bone_thickness_mm: float


@dataclass(frozen=True)
class EdgeSummary:
    """`EdgeMeasurements` documents the fields."""

    spacing_mm: float
    min_gap_mm: float
    wall_wander_mm: float | None
    seated_fraction: float | None
    overlap_mm: float | None
    screws: tuple[ScrewSummary, ...]
    flattening_mm: float | None
    temple_mm: float | None


@dataclass(frozen=True)
class PartSummary:
    volume_mm3: float
    surface_mm2: float
    outer_face_mm2: float
    extent_lps_mm: tuple[float, ...]
    min_thickness_mm: float
    min_wall_thickness_mm: float
    thickness: Quantiles | None
    rim_gap: Quantiles | None
    rim_step: Quantiles | None
    penetration_mm: float
    insertion_axis_lps: tuple[float, ...]
    collision_mm: float
    undercut_fraction: float
    undercuts_removed: bool
    drainage_hole_count: int
    screw_hole_count: int
    max_std_mm: float
    mirror_distance: Quantiles | None
    side: str
    """The patient's "left" or "right", or "midline" if neither has most of the part."""
    crosses_midline: bool
    widest_gap: Extremum | None
    thinnest: Extremum
    edge: EdgeSummary
    label: LabelSummary | None
    scalp: ScalpSummary | None


@dataclass(frozen=True)
class ReconstructionSummary:
    anatomy_name: str
    atlas_overlap: float
    relative_size: float
    reference_fits: tuple[ReferenceFit, ...]
    notes: tuple[BoneNote, ...]
    bone_changes: tuple[BoneChange, ...]
    dropped_components: tuple[DroppedComponent, ...]
    mean_std_mm: float
    max_std_mm: float
    has_removal_region: bool
    has_fill_region: bool
    solver: str
    flow_path: str
    custom_network_names: tuple[str, ...]
    device_type: str
    torch_version: str
    numpy_version: str


@dataclass(frozen=True)
class ImplantReport:
    name: str
    code: str
    """Stands for `name` on the page."""
    creation_date: date
    checksums: Mapping[str, str]
    """The SHA-256 of each other file, by its relative path."""
    reconstruction: ReconstructionSummary
    parts: tuple[PartSummary, ...]
    check_results: tuple[CheckResult, ...]
    settings: ImplantSettings
    source_name: str | None = None
    """In the Slicer module, the surface that the parts were built from, such as a sample."""
    resection: ResectionSummary | None = None
    gaps: tuple[GapSummary, ...] = ()
    """For a mandible, one for each part."""
