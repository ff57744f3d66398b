"""Runs the implant job's stages for the Slicer module, keeping their results between requests."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial

import numpy as np
import torch
from scipy.spatial import KDTree

from cranioshape.completion import restoration
from cranioshape.completion.estimate import NoDefectError
from cranioshape.completion.model import CompletionModel
from cranioshape.completion.reconstruction import Reconstruction
from cranioshape.completion.samples import SampleSet
from cranioshape.geometry.closest_points import SurfaceLocator
from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.meshing import extract_isosurface, smooth_mesh
from cranioshape.geometry.resampling import compute_occupancy
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.implant.guides.saw_plan import SawPlan
from cranioshape.implant.mandible_plan import measure_gaps
from cranioshape.implant.preform import ImplantPreform
from cranioshape.implant.reconstruction_checks import check_reconstruction
from cranioshape.implant.scalp import locate_skin
from cranioshape.jobs.bone_weights import load_completion_model
from cranioshape.jobs.implant_stages import (
    PreparedBone,
    complete_bone,
    prepare_bone,
    shape_preforms,
)
from cranioshape.jobs.implant_stages import draw_samples as draw_conditioned_samples
from cranioshape.runtime.device import DeviceRunner
from cranioshape.runtime.progress import track_progress
from cranioshape.schema import implant_requests as requests
from cranioshape.schema.bone_annotations import ChangeCode, ReferenceKind
from cranioshape.schema.errors import InputError, prefix_input_errors
from cranioshape.schema.guide_report import GapSummary
from cranioshape.schema.implant_inputs import ImplantInputs, Region
from cranioshape.schema.implant_settings import ImplantSettings
from cranioshape.schema.implant_state import MODE_SLIDERS, EstimateOrigin
from cranioshape.schema.settings import Design
from cranioshape.segmentation.bone import Bone
from cranioshape.storage.hashing import hash_geometry
from cranioshape.storage.record import Record

_DISPLAY_SPACING_MM = 1.2


@dataclass(frozen=True)
class ShapedSource:
    """What no setting of the part changes, but for `crest_mm`."""

    crest_mm: float
    preforms: list[ImplantPreform]
    gaps: tuple[GapSummary, ...]


@dataclass
class Session:
    reconstruction: Reconstruction
    settings: ImplantSettings
    record: Record
    runner: DeviceRunner
    regions: dict[str, Region | None]
    """By the names of the command's options."""
    saw_plan: SawPlan | None
    source_surfaces: list[Mesh] = field(default_factory=list)
    """The missing bone that the parts are built from."""
    shaped_source: ShapedSource | None = None
    edited_segment_hash: str | None = None
    """If the user edited `source_surfaces`. No command can reproduce that."""
    screws_mm: tuple[np.ndarray, ...] = ()
    """`EngineeredParts.screws_mm` of the parts that were built last."""

    @cached_property
    def skin(self) -> SurfaceLocator | None:
        return locate_skin(self.reconstruction.bone)

    def shape_source(self, design: Design) -> ShapedSource:
        if self.shaped_source is None or self.shaped_source.crest_mm != design.crest_mm:
            preforms = shape_preforms(self.reconstruction, self.source_surfaces, design)
            gaps = measure_gaps(self.reconstruction, preforms)
            self.shaped_source = ShapedSource(design.crest_mm, preforms, gaps)
        return self.shaped_source

    def move_reconstruction(self, device: torch.device) -> Reconstruction:
        """Return the reconstruction on `device`, which changes when the GPU has failed."""
        if device != self.reconstruction.model.device:
            estimate = self.reconstruction.estimate
            self.reconstruction = replace(
                self.reconstruction,
                estimate=replace(estimate, logits=estimate.logits.to(device)),
                model=load_completion_model(self.settings, device),
            )
        return self.reconstruction


_session: Session | None = None


def get_session() -> Session:
    assert _session, "GenerateEstimate, RestoreEstimate or OpenResult must come first."
    return _session


def start_session(
    bone_name: str,
    inputs: ImplantInputs,
    settings: ImplantSettings,
    complete: Callable[[PreparedBone, CompletionModel], Reconstruction],
) -> tuple[PreparedBone, Reconstruction]:
    """Replace the last session with one for `inputs`. `complete` is the second stage."""
    global _session
    _session = None
    runner = DeviceRunner(settings.device)
    load_model = cache(partial(load_completion_model, settings))
    runner.run_stage(load_model)
    with (
        prefix_input_errors(bone_name),
        track_progress("Finding the missing bone", 3, "stage") as set_progress,
    ):
        prepared = prepare_bone(inputs, settings)
        set_progress(1)
        reconstruction = runner.run_stage(lambda device: complete(prepared, load_model(device)))
    record = prepared.create_record(reconstruction)
    regions = {"remove": inputs.removal_region, "fill": inputs.fill_region}
    _session = Session(reconstruction, settings, record, runner, regions, prepared.saw_plan)
    return prepared, reconstruction


def _compute_origin(prepared: PreparedBone) -> EstimateOrigin:
    kind = ReferenceKind.SCAN if isinstance(prepared.reference, Volume) else ReferenceKind.MIRROR
    return EstimateOrigin(hash_geometry(prepared.bone.mask), kind if prepared.reference else None)


def _describe_bone(bone: Bone, message: str = "") -> requests.SegmentedBone:
    if not bone.mask.array_kji.any():
        raise InputError("no bone found")
    mask = bone.mask.crop_to_foreground()
    grid = Grid.from_points(mask.grid.corners_mm, _DISPLAY_SPACING_MM, 2 * _DISPLAY_SPACING_MM)
    surface = smooth_mesh(extract_isosurface(compute_occupancy(mask, grid), 0.4), pass_band=0.03)
    return requests.SegmentedBone(
        surface, bone.mask.grid, mask if bone.is_modified else None, message
    )


def segment_input_bone(request: requests.SegmentBone) -> requests.SegmentedBone:
    with prefix_input_errors(request.bone_name), track_progress("Segmenting", 1, "stage"):
        return _describe_bone(prepare_bone(request.inputs, request.settings).bone)


class _IntactBoneError(Exception):
    def __init__(self, bone: Bone, cause: NoDefectError) -> None:
        super().__init__(str(cause))
        self.bone = bone


def generate_estimate(
    request: requests.GenerateEstimate,
) -> requests.EstimateResult | requests.SegmentedBone:
    name, inputs, settings = request.bone_name, request.inputs, request.settings
    markups = (inputs.removal_region, inputs.fill_region, inputs.selection)

    def complete(prepared: PreparedBone, model: CompletionModel) -> Reconstruction:
        try:
            return complete_bone(prepared, settings, model)
        except NoDefectError as error:
            if any(markup is not None for markup in markups):
                raise
            raise _IntactBoneError(prepared.bone, error) from error

    try:
        return describe_estimate(*start_session(name, inputs, settings, complete))
    except _IntactBoneError as error:
        return _describe_bone(error.bone, f"{name}: {error}")


def describe_estimate(
    prepared: PreparedBone, reconstruction: Reconstruction
) -> requests.EstimateResult:
    bone, estimate = reconstruction.bone, reconstruction.estimate
    return requests.EstimateResult(
        anatomy_name=estimate.anatomy.name,
        surface=reconstruction.surface,
        defect_count=len(reconstruction.defect_surfaces),
        missing_mask=estimate.missing.crop_to_foreground(),
        input_grid=bone.mask.grid,
        bone_surface=smooth_mesh(reconstruction.bone_surface, pass_band=0.03),
        bone_mask=bone.mask.crop_to_foreground() if bone.is_modified else None,
        superior_axis=estimate.registration.lps_to_atlas[2, :3],
        has_metal=any(change.code is ChangeCode.METAL for change in bone.changes),
        notes=bone.notes,
        check_results=check_reconstruction(reconstruction),
        origin=_compute_origin(prepared),
    )


def is_surface_seated(prepared: PreparedBone, surface: Mesh, std_mm: np.ndarray | None) -> bool:
    """The samples of a flow from pure noise do not show the rim, as they move it too."""
    is_rim = None if std_mm is None or std_mm.all() else std_mm == 0
    return restoration.is_seated(surface, prepared.bone.mask, is_rim)


def _is_same_input(prepared: PreparedBone, request: requests.RestoreEstimate) -> bool:
    origin = _compute_origin(prepared)
    if origin.reference_kind is not request.origin.reference_kind:
        return False
    # The hash is absent from scenes of 0.4.0, and changes if saving a scene resamples a segment.
    if origin.bone_hash == request.origin.bone_hash:
        return True
    return is_surface_seated(prepared, request.surface, request.std_mm)


def _complete_stored_defects(
    prepared: PreparedBone, surface: Mesh, settings: ImplantSettings, model: CompletionModel
) -> Reconstruction:
    """Return a reconstruction of the defects that `surface` fills, as the sampler needs one."""
    with suppress(NoDefectError):
        reconstruction = complete_bone(prepared, settings, model)
        if restoration.is_similar(reconstruction, surface):
            return reconstruction
    bone, points_mm = restoration.state_missing_bone(prepared.bone, surface)
    stated = complete_bone(replace(prepared, bone=bone, selection=points_mm), settings, model)
    return replace(stated, is_selection=prepared.selection is not None or bone.is_restricted)


def restore_surface(
    prepared: PreparedBone, surface: Mesh, settings: ImplantSettings, model: CompletionModel
) -> Reconstruction:
    reconstruction = _complete_stored_defects(prepared, surface, settings, model)
    return restoration.replace_surface(reconstruction, surface)


def restore_estimate(request: requests.RestoreEstimate) -> None:
    def restore(prepared: PreparedBone, model: CompletionModel) -> Reconstruction:
        if not _is_same_input(prepared, request):
            raise InputError("no longer gives this implant; click Generate implant")
        return restore_surface(prepared, request.surface, request.settings, model)

    start_session(request.bone_name, request.inputs, request.settings, restore)


def draw_samples(request: requests.DrawSamples) -> requests.SamplesResult:
    session, design = get_session(), Design(through=request.through)

    def draw_on_device(device: torch.device) -> tuple[SampleSet, np.ndarray]:
        reconstruction = session.move_reconstruction(device)
        samples = draw_conditioned_samples(reconstruction, request.settings, design, set_progress)
        return samples, samples.compute_modes_mm(len(MODE_SLIDERS))

    with track_progress("Sampling", request.settings.drawn_count, "sample") as set_progress:
        samples, modes_mm = session.runner.run_stage(draw_on_device)
    vertices_mm = samples.surface.vertices
    points_mm = samples.points_mm
    return requests.SamplesResult(
        bend_mm=(vertices_mm - session.reconstruction.surface.vertices).astype(np.float32),
        displacements_mm=[
            (sample.vertices - vertices_mm).astype(np.float32)
            for sample in samples.iterate_surfaces(request.start_index)
        ],
        std_mm=samples.std_mm,
        displacement_weights=session.reconstruction.displacement_weights,
        modes_mm=modes_mm.astype(np.float32),
        points_mm=points_mm,
        point_std_mm=[samples.std_mm[KDTree(vertices_mm).query(p)[1]] for p in points_mm],
    )


def create_volume(request: requests.VoxeliseSurface) -> Volume:
    mask = restoration.voxelise_surface(request.surface, request.ijk_to_lps)
    if request.vertex_values is None:
        return mask
    nearest = KDTree(request.surface.vertices).query(mask.get_foreground_points_mm(), workers=-1)[1]
    values_kji = np.zeros(mask.array_kji.shape, np.float32)
    values_kji[mask.array_kji] = request.vertex_values[nearest]
    return Volume(values_kji, mask.ijk_to_mm)
