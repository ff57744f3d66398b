"""The geometry that NRRD, NIfTI and MetaImage headers state, lack or contradict."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cranioshape.geometry.transforms import build_affine
from cranioshape.io.files import RAS_TO_LPS
from cranioshape.io.units import get_mm_per_stated_unit
from cranioshape.io.volume_geometry import (
    HeaderGeometry,
    describe_unit_conversion,
    find_orientation_code,
    format_spacing,
    get_orientation_axes,
    is_same_spacing,
)
from cranioshape.schema.errors import InputError
from cranioshape.schema.settings import is_orientation_code

_DIRECTION_WORDS = "left|right|anterior|posterior|superior|inferior"
# These name no anatomical axes, but fix the handedness. ITK reads their coordinates as LPS.
_RIGHT_HANDED_NRRD_SPACES = ("scannerxyz", "3drighthanded")
_MM_PER_NIFTI_UNIT_CODE = {1: 1000.0, 3: 0.001}
_NIFTI_SCANNER_CODE = 1
_ORTHOGONALITY_TOLERANCE = 1e-4  # ITK's
_POSITION_TOLERANCE_MM = 0.05
# A gantry tilts by up to 30 degrees.
_MIN_TILT_COSINE = 0.85
_MIN_AXIS_ALIGNED_COSINE = 0.9


def _parse_units(units: Sequence[str], field_name: str) -> tuple[np.ndarray, str]:
    """Return the length in mm of each axis's unit, and the problem if one is unknown."""
    known_units = [unit for unit in units if unit.strip("? ")] or ["mm"]
    try:
        lengths_mm = np.array([get_mm_per_stated_unit(unit) for unit in known_units])
    except InputError as error:
        return np.ones(3), f"{error} ({field_name})"
    return lengths_mm if len(lengths_mm) == 3 else np.full(3, lengths_mm[0]), ""


def _sanitize_spacing(spacing: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return `spacing` with 1 for each value that is zero or not finite, and whether none is."""
    is_valid = np.isfinite(spacing) & (spacing != 0)
    return np.where(is_valid, spacing, 1.0), bool(is_valid.all())


def _parse_nrrd_space(name: str) -> str | None:
    """Return the orientation code of a space. Teem accepts its words joined in several ways."""
    letters = re.sub(r"[\s_-]", "", name.lower()).removesuffix("time")
    if letters in _RIGHT_HANDED_NRRD_SPACES:
        return "LPS"
    code = re.sub(_DIRECTION_WORDS, lambda word: word[0][0], letters).upper()
    return code if is_orientation_code(code) else None


def parse_nrrd_geometry(header: Mapping[str, Any]) -> HeaderGeometry:
    """For a header of three spatial axes, after any axis of layers."""
    spacings, has_spacings = _sanitize_spacing(np.array(header.get("spacings", [0.0] * 3))[-3:])
    has_directions = "space directions" in header
    unit_field = "space units" if "space units" in header else "units"
    mm_per_unit, spacing_problem = _parse_units(header.get(unit_field, [])[-3:], unit_field)
    code, orientation_problem = _parse_nrrd_space(header.get("space", "")), ""
    if has_directions:
        axes = np.array(list(header["space directions"])[-3:], float).T
        lengths = np.linalg.norm(axes, axis=0)
        if has_spacings and not is_same_spacing(np.abs(spacings), lengths):
            spacing_problem = (
                f"states two voxel sizes ({format_spacing(spacings)} in spacings, "
                f"{format_spacing(lengths)} in space directions)"
            )
        if code is None:
            orientation_problem = "states no orientation (space is missing or not anatomical)"
    else:
        axes = np.diag(spacings)
        orientation_problem = "states no orientation (space directions)"
        if not has_spacings:
            spacing_problem = "states no voxel size (space directions or spacings)"
    to_lps_mm = build_affine(get_orientation_axes(code or "LPS") * mm_per_unit)
    return HeaderGeometry(
        to_lps_mm @ build_affine(axes, header.get("space origin", 0.0)),
        spacing_problem,
        orientation_problem,
        describe_unit_conversion(mm_per_unit),
    )


def _normalize_axes(affine: np.ndarray) -> np.ndarray:
    axes = affine[:3, :3]
    lengths = np.linalg.norm(axes, axis=0).clip(1e-30)
    return axes / lengths


def _is_orthogonal(affine: np.ndarray) -> bool:
    axes = _normalize_axes(affine)
    return np.allclose(axes @ axes.T, np.eye(3), rtol=0, atol=_ORTHOGONALITY_TOLERANCE)


def _choose_nifti_form(
    sform_mm: np.ndarray, qform_mm: np.ndarray, sform_code: int, shape_ijk: np.ndarray
) -> tuple[bool, tuple[str, ...]]:
    """Return whether to use the sform of a header that has both forms, and any conflict."""
    corners_ijk = np.indices((2, 2, 2)).reshape(3, -1) * (shape_ijk[:, None] - 1)
    offsets_mm = (sform_mm - qform_mm)[:3] @ np.r_[corners_ijk, np.ones((1, 8))]
    distances_mm = np.linalg.norm(offsets_mm, axis=0)
    if distances_mm.max() < _POSITION_TOLERANCE_MM:
        return True, ()
    conflict = f"The header's sform and qform disagree by up to {distances_mm.max():.3g} mm"
    cosines = (_normalize_axes(sform_mm) * _normalize_axes(qform_mm)).sum(0)
    is_orthogonal = _is_orthogonal(sform_mm)
    # A qform cannot hold a gantry tilt. ITK takes it nonetheless, which distorts the anatomy.
    if not is_orthogonal and distances_mm[0] < 1 and cosines.min() > _MIN_TILT_COSINE:
        return True, (
            f"{conflict}, because only the sform can hold this grid's shear. The sform was used. "
            "Slicer shows the file without its shear, so results do not overlay it there.",
        )
    if np.linalg.det(sform_mm) * np.linalg.det(qform_mm) < 0:
        conflict += " and are mirror images, so confirm left and right"
    uses_sform = is_orthogonal and sform_code == _NIFTI_SCANNER_CODE
    name = "sform" if uses_sform else "qform"
    return uses_sform, (f"{conflict}. The {name} was used, as in ITK and Slicer.",)


def parse_nifti_geometry(header: Any) -> HeaderGeometry:
    """For a nibabel header that was read unchecked, as its checks set a voxel size of 0 to 1."""
    mm_per_unit = _MM_PER_NIFTI_UNIT_CODE.get(int(header["xyzt_units"]) & 7, 1.0)
    to_mm, notes = build_affine(mm_per_unit * np.eye(3)), describe_unit_conversion(mm_per_unit)
    spacing, has_spacing = _sanitize_spacing(np.abs(header["pixdim"][1:4]).astype(float))
    spacing_problem = "" if has_spacing else "states no voxel size (pixdim)"
    has_qform, has_sform = header["qform_code"] > 0, header["sform_code"] > 0
    if not has_qform and not has_sform:
        orientation_problem = "states no orientation (qform_code and sform_code are 0)"
        affine = to_mm @ build_affine(np.diag(spacing))
        return HeaderGeometry(affine, spacing_problem, orientation_problem, notes)

    sform_mm = to_mm @ header.get_sform()
    if has_qform:
        header = header.copy()
        header["pixdim"][:4] = -1 if header["pixdim"][0] < 0 else 1, *spacing
        qform_mm, uses_sform = to_mm @ header.get_qform(), bool(has_sform)
        if has_sform and has_spacing:
            sform_code, shape_ijk = int(header["sform_code"]), header["dim"][1:4]
            uses_sform, conflict = _choose_nifti_form(sform_mm, qform_mm, sform_code, shape_ijk)
            notes += conflict
        if not uses_sform:
            return HeaderGeometry(RAS_TO_LPS @ qform_mm, spacing_problem, "", notes)
    # ITK takes only directions from the sform, and the voxel size from pixdim.
    lengths, spacing_problem = np.linalg.norm(sform_mm[:3, :3], axis=0) / mm_per_unit, ""
    if has_spacing and _is_orthogonal(sform_mm) and not is_same_spacing(spacing, lengths):
        spacing_problem = (
            f"states two voxel sizes ({format_spacing(spacing)} in pixdim, "
            f"{format_spacing(lengths)} in the sform)"
        )
    return HeaderGeometry(RAS_TO_LPS @ sform_mm, spacing_problem, "", notes)


def _find_metaimage_orientation_problem(fields: Mapping[str, str], directions: np.ndarray) -> str:
    # ITK ignores this field. Its letters name the side that each axis points away from.
    code = fields.get("AnatomicalOrientation", "").upper()
    if not {"TransformMatrix", "Orientation", "Rotation"} & fields.keys():
        return "" if code == "RAI" else "states no orientation (TransformMatrix)"
    is_aligned = np.abs(directions).max(0).min() > _MIN_AXIS_ALIGNED_COSINE
    if is_aligned and is_orientation_code(code):
        # Some writers name the side that each axis points to.
        expected_codes = find_orientation_code(-directions), find_orientation_code(directions)
        if code not in expected_codes:
            return (
                f"states two orientations ({code} in AnatomicalOrientation, "
                f"{expected_codes[0]} in TransformMatrix)"
            )
    return ""


def parse_metaimage_geometry(header_bytes: bytes, reader: Any) -> HeaderGeometry:
    """For a SimpleITK `reader` that has read the header, and has defaults for missing fields."""
    text = header_bytes.decode("latin-1").partition("ElementDataFile")[0]
    fields = dict(re.findall(r"(\w+)[ \t]*[=:][ \t]*([^\r\n]*?)[ \t]*[\r\n]", text))
    mm_per_unit, spacing_problem = _parse_units([fields.get("DistanceUnits", "")], "DistanceUnits")
    sizes = fields.get("ElementSpacing", fields.get("ElementSize", "")).split()
    spacing, has_spacing = _sanitize_spacing(np.array([*sizes, 0, 0, 0][:3], float))
    if not has_spacing:
        spacing_problem = "states no voxel size (ElementSpacing)"
    directions = np.reshape(reader.GetDirection(), (3, 3))
    return HeaderGeometry(
        build_affine(np.diag(mm_per_unit)) @ build_affine(directions * spacing, reader.GetOrigin()),
        spacing_problem,
        _find_metaimage_orientation_problem(fields, directions),
        describe_unit_conversion(mm_per_unit),
    )
