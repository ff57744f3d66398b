"""Refuses the implant job's options that cannot apply to its inputs, so that none is dropped."""

import math
from collections.abc import Collection
from pathlib import Path

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.volume import Volume
from cranioshape.io.bones import BONE_SUFFIXES
from cranioshape.io.files import get_suffix
from cranioshape.io.meshes import MESH_SUFFIXES
from cranioshape.io.volumes import VOLUME_SUFFIXES
from cranioshape.schema.errors import InputError
from cranioshape.schema.implant_settings import ImplantSettings
from cranioshape.schema.settings import INLAY, ONLAY, Design


def _require_applicable_design(design: Design) -> None:
    if design.drainage_spacing_mm != Design.drainage_spacing_mm and design.drainage_mm is None:
        raise InputError("--drainage-spacing needs drainage holes; give --drainage.")
    has_screws_in_bone = (
        design.auto_screws or design.tabs or (design.holes and design.edge != INLAY)
    )
    if design.screw_mm != Design.screw_mm and not (design.holes or has_screws_in_bone):
        raise InputError("--screw needs screw holes; give --holes, --tabs or --auto-screws.")
    if design.min_screw_bone_mm != Design.min_screw_bone_mm and not has_screws_in_bone:
        raise InputError("--min-screw-bone needs screws in the bone; give --tabs or --auto-screws.")
    has_minimum = design.min_thickness_mm != Design.min_thickness_mm
    if has_minimum and design.edge == ONLAY:
        raise InputError("An onlay has one thickness; give --thickness instead of --min-thickness.")
    if has_minimum and design.thickness_mm and design.thickness_mm < design.min_thickness_mm:
        raise InputError("--thickness is less than --min-thickness; give one of them.")


def require_applicable_options(
    bone_paths: Collection[Path], other_paths: Collection[Path], settings: ImplantSettings
) -> None:
    """Require of each given option that it suits the format of at least one input.

    Args:
        other_paths: The regions, the reference and the corrected bone.
    """
    if settings.threshold_hu is not None and not math.isfinite(settings.threshold_hu):
        raise InputError(f"threshold_hu must be finite, not {settings.threshold_hu}")
    if settings.margin_mm and settings.remove is None:
        raise InputError("A margin needs a region to remove; give --remove.")
    if settings.guide and settings.remove is None:
        raise InputError("A cutting guide needs a region to remove; give --remove.")
    _require_applicable_design(settings.design)
    suffixes = set(map(get_suffix, bone_paths))
    has_dicom, has_volume = bool(suffixes - {*BONE_SUFFIXES}), bool(suffixes & {*VOLUME_SUFFIXES})
    has_mesh = any(get_suffix(path) in MESH_SUFFIXES for path in (*bone_paths, *other_paths))
    for option, is_given, is_applicable, kind in (
        ("--series", settings.series is not None, has_dicom, "a DICOM directory"),
        ("--segment", settings.segment is not None, has_volume, "a label map or segmentation"),
        ("--corrected", settings.corrected is not None, has_dicom or has_volume, "a CT"),
        ("--threshold", settings.threshold_hu is not None, has_dicom or has_volume, "a CT"),
        (
            "--spacing or --orientation",
            bool(settings.geometry),
            has_dicom or has_volume,
            "a volume",
        ),
        ("--unit", bool(settings.unit), has_mesh, "a mesh"),
    ):
        if is_given and not is_applicable:
            raise InputError(f"{option} applies only to {kind}, and none was given.")


def require_options_for_content(path: Path, bone: Mesh | Volume, settings: ImplantSettings) -> None:
    """Require what only the voxels of a volume file can show: a CT, or labels."""
    if isinstance(bone, Mesh) or get_suffix(path) not in VOLUME_SUFFIXES:
        return
    is_mask = bone.array_kji.dtype == bool
    if is_mask and settings.threshold_hu is not None:
        raise InputError("is a label map, not a CT, so --threshold cannot apply")
    if not is_mask and settings.segment is not None:
        raise InputError("is a CT, not a label map, so --segment cannot apply")
