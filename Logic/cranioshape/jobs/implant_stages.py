"""The computing stages of the implant job, which the command and the Slicer module share."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from cranioshape.atlas.anatomy import MANDIBLE
from cranioshape.atlas.recognition import recognize_anatomy
from cranioshape.completion.estimate import Mirror
from cranioshape.completion.model import CompletionModel
from cranioshape.completion.reconstruction import Reconstruction, reconstruct_bone
from cranioshape.completion.samples import SampleSet
from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Volume
from cranioshape.implant.bending import check_through_points, condition_samples
from cranioshape.implant.crest import lower_crests
from cranioshape.implant.guides.saw_plan import SawPlan, plan_saw_cuts
from cranioshape.implant.label import Label, check_label, engrave_labels
from cranioshape.implant.measurements import PartMeasurements, measure_part
from cranioshape.implant.part import Part, build_part, distribute_design
from cranioshape.implant.part_checks import check_parts
from cranioshape.implant.preform import ImplantPreform, create_preforms
from cranioshape.runtime.memory import release_free_memory
from cranioshape.schema.checks import CheckResult
from cranioshape.schema.errors import InputError, prefix_input_errors
from cranioshape.schema.implant_inputs import DefectSelection, ImplantInputs
from cranioshape.schema.implant_settings import ImplantSettings, SamplingSettings
from cranioshape.schema.settings import Design
from cranioshape.segmentation.bone import Bone, segment_bone
from cranioshape.segmentation.corrections import correct_bone
from cranioshape.segmentation.markup_regions import resolve_fill_region
from cranioshape.segmentation.resection import is_on_other_jaw, resect_region, restrict_to_region
from cranioshape.storage.hashing import hash_geometry
from cranioshape.storage.implant_record import (
    CORRECTED_ROLE,
    FILLED_ROLE,
    REFERENCE_ROLE,
    REMOVED_ROLE,
    create_implant_record,
)
from cranioshape.storage.record import Record

_MAX_KEPT_SLICE_SPACING_MM = 0.75


@dataclass(frozen=True)
class PreparedBone:
    bone: Bone
    """Segmented, and with the user's regions applied."""
    reference: Volume | Mirror | None
    selection: DefectSelection | None
    input_hash: str
    other_inputs: Mapping[str, Mesh | Volume | str | None]
    """By their roles in the record."""
    saw_plan: SawPlan | None = None
    """If guides were requested."""

    def create_record(self, reconstruction: Reconstruction) -> Record:
        anatomy_name = reconstruction.estimate.anatomy.name
        return create_implant_record(self.input_hash, anatomy_name, self.other_inputs)


def _drop_thin_slices(ct: Volume) -> Volume:
    """Later stages sample a CT at 1 mm or more, and 1,000 slices hold half a gigabyte."""
    if (stride := int(_MAX_KEPT_SLICE_SPACING_MM / ct.grid.spacing_kji_mm[0])) <= 1:
        return ct
    ijk_to_mm = ct.ijk_to_mm @ build_affine(np.diag([1, 1, stride]))
    return Volume(ct.array_kji[::stride].copy(), ijk_to_mm)


def _segment_and_hash(values: Mesh | Volume, settings: ImplantSettings) -> tuple[Bone, str]:
    with ThreadPoolExecutor(1) as pool:
        hashing = pool.submit(hash_geometry, values)
        bone = segment_bone(
            values, settings.anatomy_name, settings.segment, settings.threshold_hu, settings.unit
        )
    release_free_memory()
    if bone.ct is not None:
        return replace(bone, ct=_drop_thin_slices(bone.ct)), hashing.result()
    # The command reads one label of a label map, whereas the module sends all of them.
    has_labels = isinstance(values, Volume) and values.array_kji.dtype != bool
    return bone, hash_geometry(bone.mask) if has_labels else hashing.result()


def _recognize_corrected_bone(
    values: Mesh | Volume, settings: ImplantSettings
) -> tuple[Volume, str]:
    """Return its cropped mask or occupancy, and the anatomy to take from the CT."""
    with prefix_input_errors("the corrected bone"):
        bone = segment_bone(values, settings.anatomy_name, unit=settings.unit)
        if bone.ct is not None:
            raise InputError("is a CT; give a mask, a segment or a mesh")
        if not bone.mask.array_kji.any():
            raise InputError("is empty")
        mask = bone.mask.crop_to_foreground()
        return bone.occupancy or mask, settings.anatomy_name or recognize_anatomy(mask, None)[0]


def prepare_bone(inputs: ImplantInputs, settings: ImplantSettings) -> PreparedBone:
    """Segment the bone and any earlier scan, and apply the regions to remove and to fill."""
    other_inputs: dict[str, Mesh | Volume | str | None] = {}
    if inputs.corrected_bone is None:
        segmented, input_hash = _segment_and_hash(inputs.bone, settings)
        if (
            settings.anatomy_name is None
            and inputs.removal_region is not None
            and is_on_other_jaw(segmented, inputs.removal_region)
        ):
            settings = replace(settings, anatomy_name=MANDIBLE.name)
            segmented, input_hash = _segment_and_hash(inputs.bone, settings)
    else:
        corrected, anatomy_name = _recognize_corrected_bone(inputs.corrected_bone, settings)
        segmented, input_hash = _segment_and_hash(
            inputs.bone, replace(settings, anatomy_name=anatomy_name)
        )
        segmented = correct_bone(segmented, anatomy_name, corrected)
        other_inputs[CORRECTED_ROLE] = corrected
    bone, saw_plan = segmented, None
    if settings.guide:
        if inputs.removal_region is None:
            raise InputError("a cutting guide needs a region to remove")
        # The implant must fit the hole that the saw makes, which differs from the user's region.
        saw_plan = plan_saw_cuts(bone, inputs.removal_region, settings.margin_mm)
        bone = resect_region(bone, saw_plan.region, 0.0)
        other_inputs[REMOVED_ROLE] = saw_plan.stated_region
    elif inputs.removal_region is not None:
        bone = resect_region(bone, inputs.removal_region, settings.margin_mm)
        other_inputs[REMOVED_ROLE] = bone.planned_cut.region if bone.planned_cut else None
    if inputs.fill_region is not None:
        region = resolve_fill_region(segmented, inputs.fill_region)
        bone, other_inputs[FILLED_ROLE] = restrict_to_region(bone, region), region

    reference = other_inputs[REFERENCE_ROLE] = inputs.reference
    if isinstance(reference, Mesh | Volume):
        with prefix_input_errors("the reference"):
            intact = segment_bone(reference, settings.anatomy_name, unit=settings.unit)
        reference = intact.occupancy or intact.mask

    return PreparedBone(bone, reference, inputs.selection, input_hash, other_inputs, saw_plan)


def complete_bone(
    prepared: PreparedBone, settings: ImplantSettings, model: CompletionModel
) -> Reconstruction:
    """Register the bone to its atlas, and estimate the missing bone of each defect."""
    return reconstruct_bone(
        prepared.bone, model, settings.anatomy_name, prepared.reference, prepared.selection
    )


def draw_samples(
    reconstruction: Reconstruction,
    sampling: SamplingSettings,
    design: Design,
    on_progress: Callable[[int], None] = lambda _: None,
) -> SampleSet:
    """Draw samples that pass through the points of `design.through`."""
    samples = reconstruction.sampler.draw_samples(sampling, on_progress)
    return condition_samples(reconstruction, samples, np.array(design.through))


def shape_preforms(
    reconstruction: Reconstruction, surfaces: list[Mesh], design: Design
) -> list[ImplantPreform]:
    """Return a preform for each of `surfaces`. Of `design`, only `crest_mm` changes them."""
    return create_preforms(reconstruction, lower_crests(reconstruction, surfaces, design.crest_mm))


def build_plain_parts(preforms: list[ImplantPreform], design: Design) -> list[Part]:
    return list(map(build_part, preforms, distribute_design(design, preforms)))


@dataclass(frozen=True)
class EngineeredParts:
    parts: list[Part]
    plain_parts: list[Part]
    """`parts` before engraving."""
    labels: list[Label | None]
    """For each part; empty if no label was requested."""
    measurements: list[PartMeasurements]
    """Of `plain_parts`, as the dense vertices of an engraving would bias them."""
    check_results: list[CheckResult]

    @property
    def screws_mm(self) -> tuple[np.ndarray, ...]:
        """The (3,) point at which each screw enters the bone."""
        return tuple(screw.entry_mm for part in self.parts for screw in part.bone_screws)


def engineer_parts(
    reconstruction: Reconstruction,
    preforms: list[ImplantPreform],
    design: Design,
    label_text: str | None = None,
) -> EngineeredParts:
    """Build a part from each preform, measure and engrave it, and check the final meshes."""
    parts = plain_parts = build_plain_parts(preforms, design)
    measurements = [measure_part(part) for part in parts]
    labels = []
    if label_text is not None:
        lps_to_upright = reconstruction.estimate.registration.lps_to_upright
        labels = engrave_labels(parts, label_text, lps_to_upright)
        parts = [
            replace(part, mesh=label.mesh) if label else part
            for part, label in zip(parts, labels, strict=True)
        ]
    check_results = check_parts(reconstruction, parts, measurements)
    check_results += [check_label(index, parts[index], label) for index, label in enumerate(labels)]
    check_results += check_through_points(reconstruction, np.array(design.through))
    return EngineeredParts(parts, plain_parts, labels, measurements, check_results)
