"""The ImplantCompletion module's requests to the worker, and their results. All are in LPS mm.

The worker keeps the last reconstruction. `GenerateEstimate`, `RestoreEstimate` or `OpenResult`
comes first, and `SelectSource` precedes `BuildParts`, `RestoreMandible` and `ExportResults`.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from cranioshape.schema.bone_annotations import BoneNote
from cranioshape.schema.checks import CheckResult
from cranioshape.schema.guide_report import GapSummary, ResectionSummary
from cranioshape.schema.guide_settings import GuideSettings
from cranioshape.schema.implant_inputs import ImplantInputs
from cranioshape.schema.implant_settings import ImplantSettings, SamplingSettings
from cranioshape.schema.implant_state import EstimateOrigin
from cranioshape.schema.requests import Request
from cranioshape.schema.segment_settings import SegmentSettings
from cranioshape.schema.settings import Design, Points

if TYPE_CHECKING:
    import numpy as np

    from cranioshape.geometry.mesh import Mesh
    from cranioshape.geometry.volume import Grid, Volume


@dataclass(frozen=True)
class EstimateResult:
    anatomy_name: str
    surface: Mesh
    defect_count: int
    missing_mask: Volume
    input_grid: Grid
    bone_surface: Mesh
    bone_mask: Volume | None
    """None if the bone is the input itself."""
    superior_axis: np.ndarray
    has_metal: bool
    notes: tuple[BoneNote, ...]
    check_results: list[CheckResult]
    origin: EstimateOrigin


@dataclass(frozen=True)
class SegmentedBone:
    """A bone before any removal, to draw a resection on."""

    surface: Mesh
    input_grid: Grid
    mask: Volume | None
    """None if the bone is the input itself."""
    message: str = ""
    """Why there is no estimate, if one was requested."""


@dataclass(frozen=True)
class SegmentBone(Request[SegmentedBone]):
    bone_name: str
    inputs: ImplantInputs
    """Without regions."""
    settings: ImplantSettings


@dataclass(frozen=True)
class HeadSegments:
    masks: dict[str, Volume]
    """Cropped, by segment name."""
    input_grid: Grid
    notes: tuple[BoneNote, ...]
    check_results: list[CheckResult]


@dataclass(frozen=True)
class SegmentHead(Request[HeadSegments]):
    ct_name: str
    ct: Volume
    settings: SegmentSettings


@dataclass(frozen=True)
class ExportModels(Request[list[CheckResult]]):
    """Write what `cranioshape segment` would."""

    ct_name: str
    ct: Volume
    settings: SegmentSettings
    corrected_masks: dict[str, Volume]
    output_directory: Path
    input_paths: list[Path]
    """Files that must not be replaced."""


@dataclass(frozen=True)
class GenerateEstimate(Request[EstimateResult | SegmentedBone]):
    """Return the bone alone if it has no defect, and `inputs` has no region or selection."""

    bone_name: str
    inputs: ImplantInputs
    settings: ImplantSettings


@dataclass(frozen=True)
class RestoreEstimate(Request[None]):
    """Continue from an estimate that the scene holds, if the bone is still the same."""

    bone_name: str
    inputs: ImplantInputs
    settings: ImplantSettings
    surface: Mesh
    std_mm: np.ndarray | None
    """(V,), if samples were drawn."""
    origin: EstimateOrigin


@dataclass(frozen=True)
class OpenedResult:
    name: str
    bone_mask: Volume | None
    """None if the bone is that of `OpenResult.selected_inputs`."""
    settings: ImplantSettings
    estimate: EstimateResult
    source_name: str | None
    """The surface that the stored part was made from, if the user chose it."""
    source_sample: tuple[Mesh, Volume] | None
    """That surface and its mask, if it is one of the stored samples."""


@dataclass(frozen=True)
class OpenResult(Request[OpenedResult]):
    """Continue from the estimate in one bone's output directory."""

    directory: Path
    selected_inputs: ImplantInputs | None
    """Used instead of bone.nrrd if they give the same bone."""
    selected_settings: ImplantSettings


@dataclass(frozen=True)
class SamplesResult:
    bend_mm: np.ndarray
    """(V, 3), from the estimate to the surface through the points, about which samples vary."""
    displacements_mm: list[np.ndarray]
    """(V, 3) for each sample from `DrawSamples.start_index` on."""
    std_mm: np.ndarray
    displacement_weights: np.ndarray
    """(V,): 0 in contact with bone, rising to 1 past the rim."""
    modes_mm: np.ndarray
    """(M, V, 3), for one standard deviation of each leading mode."""
    points_mm: list[np.ndarray]
    """(N, 3) for every sample, if the weights generate points from noise."""
    point_std_mm: list[np.ndarray]
    """(N,): the variance map at those."""


@dataclass(frozen=True)
class DrawSamples(Request[SamplesResult]):
    settings: SamplingSettings
    start_index: int
    """The scene already holds the samples before this one."""
    through: Points = ()
    """The samples pass through these."""


@dataclass(frozen=True)
class SelectSource(Request[None]):
    """Build parts from `source` from now on: a surface, or a segment that the user edited."""

    source: Mesh | Volume


@dataclass(frozen=True)
class PartsResult:
    mesh: Mesh
    """Of all parts."""
    maps_mm: dict[str, np.ndarray]
    """(V,) by the names in `PART_MAPS`, with NaN where a map has no value."""
    min_thickness_mm: float
    median_thickness_mm: float
    max_gap_mm: float | None
    max_mirror_distance_mm: float | None
    face_centre_mm: np.ndarray
    screw_bone_mm: list[float]
    """The thickness of the bone at each screw in it."""
    gaps: tuple[GapSummary, ...]
    """For each part of a mandible."""
    insertion_axis: np.ndarray
    """This and `face_centre_mm` are of the first part."""
    check_results: list[CheckResult]


@dataclass(frozen=True)
class BuildParts(Request[PartsResult]):
    design: Design
    label: str | None = None


@dataclass(frozen=True)
class RestoreMandible(Request["Mesh"]):
    """Return the remaining and the missing bone as one solid."""

    design: Design


@dataclass(frozen=True)
class GuidesResult:
    guides: list[Mesh]
    resected_pieces: list[Mesh]
    summary: ResectionSummary
    check_results: list[CheckResult]


@dataclass(frozen=True)
class BuildGuides(Request[GuidesResult]):
    """The estimate must have been generated with `ImplantSettings.guide`."""

    settings: GuideSettings


@dataclass(frozen=True)
class ExportResults(Request[Path]):
    """Write what the command would, and return the report's path."""

    output_directory: Path
    input_paths: list[Path]
    """Files that must not be replaced."""
    settings: ImplantSettings
    """The session's own replace those that determine the estimate."""
    source_name: str


@dataclass(frozen=True)
class ExportParts(Request[list[Path]]):
    """Write each component of `mesh` as STL or 3MF: the largest to `path`, the others beside it."""

    path: Path
    mesh: Mesh


@dataclass(frozen=True)
class VoxeliseSurface(Request["Volume"]):
    """Return the interior of `surface`, on the lattice of `ijk_to_lps`."""

    surface: Mesh
    ijk_to_lps: np.ndarray
    vertex_values: np.ndarray | None = None
    """If given, each interior voxel gets the nearest vertex's value instead of True."""
