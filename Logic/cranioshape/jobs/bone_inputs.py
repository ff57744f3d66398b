"""Reads the implant job's input files. It imports no torch, so reading can start sooner."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Volume
from cranioshape.io.annotated import get_stated_unit
from cranioshape.io.bones import infer_unit_mm, parse_region_argument, read_bone_values
from cranioshape.io.files import get_suffix
from cranioshape.io.landmarks import MARKUPS_SUFFIX
from cranioshape.io.meshes import MESH_SUFFIXES, read_mesh
from cranioshape.io.region_markups import read_markup_region
from cranioshape.io.segments import read_segment
from cranioshape.io.volumes import VOLUME_SUFFIXES
from cranioshape.jobs.bone_options import require_applicable_options, require_options_for_content
from cranioshape.runtime.reader_subprocess import call_in_subprocess
from cranioshape.schema.errors import InputError, prefix_input_errors
from cranioshape.schema.implant_inputs import ImplantInputs, Region
from cranioshape.schema.implant_settings import ImplantSettings
from cranioshape.schema.settings import (
    MIRROR_REFERENCE,
    NO_STATED_GEOMETRY,
    StatedGeometry,
    parse_mm_per_unit,
)
from cranioshape.storage.implant_record import CORRECTED_ROLE, REFERENCE_ROLE

if TYPE_CHECKING:
    from cranioshape.segmentation.bone import Bone


def read_bone(path: Path, segment: str | None = None) -> "Bone":
    """Read and segment a DICOM directory, a volume, a segmentation or a mesh in millimetres."""
    from cranioshape.segmentation.bone import segment_bone

    return segment_bone(read_bone_values(path, None, segment))


def read_region(
    text: str,
    bone_path: Path,
    unit_mm: float = 1.0,
    action: str = "remove",
    unit: str | None = None,
    stated: StatedGeometry = NO_STATED_GEOMETRY,
) -> Region:
    """Read a mask, closed mesh or markup, FILE:SEGMENT, or a segment of the bone's own file.

    Args:
        unit_mm: The bone's unit, for a mesh whose unit neither `unit` nor its file states.
        action: "remove" or "fill", for messages.
    """
    path, segment = parse_region_argument(text)
    if path is None and (get_suffix(bone_path) not in VOLUME_SUFFIXES or Path(text).is_file()):
        raise InputError(
            f"the region to {action}, {text!r}, is no mask or mesh file, nor a markups file, "
            "and the bone's own file has no segments"
        )
    path = path or bone_path
    with prefix_input_errors(f"the region to {action}, {path}"):
        if get_suffix(path) == MARKUPS_SUFFIX:
            return read_markup_region(path)
        if get_suffix(path) in MESH_SUFFIXES:
            mesh = read_mesh(path)
            unit_mm = parse_mm_per_unit(unit or get_stated_unit(mesh) or unit_mm)
            return mesh.apply_transform(build_affine(unit_mm * np.eye(3)))
        return call_in_subprocess(read_segment, path, segment, f"--{action} FILE:", stated)


def _parse_other_bone(text: str, role: str) -> tuple[Path, str | None]:
    """Return the file or DICOM directory that `text` names, and its segment."""
    path, segment = parse_region_argument(text)
    if not (path or Path(text)).exists():
        alternative = f" and is not '{MIRROR_REFERENCE}'" if role == REFERENCE_ROLE else ""
        raise InputError(f"the {role}, {text}, does not exist{alternative}")
    return (path, segment) if path else (Path(text), None)


def _get_other_bone_texts(settings: ImplantSettings) -> dict[str, str]:
    reference = None if settings.reference == MIRROR_REFERENCE else settings.reference
    texts = {REFERENCE_ROLE: reference, CORRECTED_ROLE: settings.corrected}
    return {role: text for role, text in texts.items() if text is not None}


def list_input_paths(bone_paths: Collection[Path], settings: ImplantSettings) -> list[Path]:
    """Return every file and DICOM directory that the job reads.

    Raises:
        InputError: `settings` cannot apply to `bone_paths`.
    """
    regions = [text for text in (settings.remove, settings.fill) if text is not None]
    paths = [parse_region_argument(text)[0] for text in regions]
    for role, text in _get_other_bone_texts(settings).items():
        paths.append(_parse_other_bone(text, role)[0])
    design = settings.design
    patient_specific: list[object] = [
        *paths,
        design.holes,
        design.tabs,
        design.through,
        design.direction,
    ]
    if settings.guide:
        patient_specific += (settings.guide.holes, settings.guide.direction)
    if len(bone_paths) > 1 and settings.label:
        raise InputError("A label suits one bone; give only that.")
    if len(bone_paths) > 1 and any(patient_specific):
        raise InputError(
            "Points, a direction, a region's file and a reference suit one bone; give only that."
        )
    other_paths = list(filter(None, paths))
    require_applicable_options(bone_paths, other_paths, settings)
    return [*bone_paths, *other_paths]


def _has_same_shape(value: object, bone: object) -> bool:
    return (
        isinstance(value, Volume)
        and isinstance(bone, Volume)
        and value.array_kji.shape == bone.array_kji.shape
    )


def _read_other_bone(
    text: str, role: str, bone: Mesh | Volume, stated: StatedGeometry
) -> Mesh | Volume:
    """Apply the bone's `stated` geometry to the other only if it has that shape."""
    path, segment = _parse_other_bone(text, role)
    with prefix_input_errors(f"the {role}, {path}"):
        if stated and isinstance(bone, Volume):
            other = read_bone_values(path, None, segment, stated)
            if not isinstance(other, Volume) or _has_same_shape(other, bone):
                return other
        return read_bone_values(path, None, segment)


def read_inputs(
    bone_path: Path, settings: ImplantSettings, read_values: Callable[[Path], Mesh | Volume]
) -> ImplantInputs:
    """Read a bone with `read_values`, and the regions and other bones that `settings` names."""
    bone = read_values(bone_path)
    require_options_for_content(bone_path, bone, settings)
    unit_mm = infer_unit_mm(bone, settings.unit)

    def read_optional_region(text: str | None, action: str) -> Region | None:
        if text is None:
            return None
        stated = settings.geometry if isinstance(bone, Volume) else NO_STATED_GEOMETRY
        region = read_region(text, bone_path, unit_mm, action, settings.unit, stated)
        if stated and not _has_same_shape(region, bone):
            raise InputError(
                f"--spacing and --orientation change the bone's coordinates, and cannot apply to "
                f"the region to {action}, {text}; give a mask with the bone's array shape, or "
                "correct the bone's header and draw the region again"
            )
        return region

    removal_region = read_optional_region(settings.remove, "remove")
    fill_region = read_optional_region(settings.fill, "fill")
    others = {
        role: _read_other_bone(text, role, bone, settings.geometry)
        for role, text in _get_other_bone_texts(settings).items()
    }
    return ImplantInputs(
        bone,
        removal_region,
        fill_region,
        "mirror" if settings.reference == MIRROR_REFERENCE else others.get(REFERENCE_ROLE),
        corrected_bone=others.get(CORRECTED_ROLE),
    )
