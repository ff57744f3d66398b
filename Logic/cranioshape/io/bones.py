"""Bone inputs: a DICOM directory, a CT, a label map, a segmentation or a mesh."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.volume import Volume
from cranioshape.io.annotated import annotate_volume, get_stated_unit
from cranioshape.io.dicom import HU_RANGE, read_dicom
from cranioshape.io.dicom_headers import is_dicom
from cranioshape.io.files import (
    AnyPath,
    collect_named_inputs,
    get_suffix,
    to_paths,
    wrap_read_errors,
)
from cranioshape.io.intensity import estimate_calibration
from cranioshape.io.landmarks import MARKUPS_SUFFIX
from cranioshape.io.meshes import MESH_SUFFIXES, read_mesh
from cranioshape.io.segments import extract_label_mask, has_segments, read_segment
from cranioshape.io.volumes import VOLUME_SUFFIXES, read_volume
from cranioshape.runtime.reader_subprocess import call_in_subprocess
from cranioshape.schema.errors import InputError
from cranioshape.schema.settings import NO_STATED_GEOMETRY, StatedGeometry, parse_mm_per_unit

BONE_SUFFIXES = VOLUME_SUFFIXES + MESH_SUFFIXES


def _read_dicom_ct(path: Path, series: str | None, stated: StatedGeometry) -> Volume:
    ct = read_dicom(path, series, stated=stated)
    calibration = estimate_calibration(ct)
    is_clipped = ct.array_kji.min() == HU_RANGE[0] or ct.array_kji.max() == HU_RANGE[1]
    if calibration is None or (is_clipped and not calibration.is_identity):
        ct = read_dicom(path, series, as_float=True, stated=stated)
        calibration = estimate_calibration(ct)
    if calibration is None:
        raise InputError(
            "is not in Hounsfield units, and does not show the air, soft tissue and bone of a CT; "
            "segment the bone and give that label map"
        )
    return ct


def is_dicom_input(path: Path) -> bool:
    return get_suffix(path) not in BONE_SUFFIXES and is_dicom(path)


def _read_voxels(
    path: Path, series: str | None, segment: str | None, stated: StatedGeometry
) -> Volume:
    if is_dicom_input(path):
        return _read_dicom_ct(path, series, stated)
    with wrap_read_errors(path, "DICOM series, volume or mesh", BONE_SUFFIXES):
        if has_segments(path):
            return read_segment(path, segment, stated=stated)
        values = read_volume(path, stated)
    calibration = estimate_calibration(values)
    if calibration is None:
        return annotate_volume(extract_label_mask(values, segment), values.notes)
    if not calibration.is_identity:  # a threshold refers to the file's own scale
        return values
    return annotate_volume(calibration.convert_volume(values), values.notes)


def read_bone_values(
    path: Path,
    series: str | None = None,
    segment: str | None = None,
    stated: StatedGeometry = NO_STATED_GEOMETRY,
) -> Mesh | Volume:
    """Return a mesh, a boolean mask, or a CT on its own intensity scale."""
    if get_suffix(path) in MESH_SUFFIXES:
        return read_mesh(path)
    return call_in_subprocess(_read_voxels, path, series, segment, stated)


def collect_bone_inputs(paths: Iterable[AnyPath]) -> dict[str, Path]:
    """Like `collect_named_inputs`, but a DICOM directory is one input."""
    input_paths = to_paths(paths)
    inputs = collect_named_inputs(
        [p.parent if p.name.upper() == "DICOMDIR" and p.is_file() else p for p in input_paths],
        BONE_SUFFIXES,
    )
    for directory in {path.parent for path in inputs.values() if path.is_file()} & set(input_paths):
        if any(is_dicom(path) for path in directory.iterdir() if path.is_file()):
            raise InputError(
                f"{directory}: holds DICOM files as well as volumes or meshes; name the files that "
                "you mean, or move them out to use the DICOM series"
            )
    return inputs


def parse_region_argument(text: str) -> tuple[Path | None, str | None]:
    """Split FILE, FILE:SEGMENT or SEGMENT into its file and segment."""
    if get_suffix(Path(text)) in (*BONE_SUFFIXES, MARKUPS_SUFFIX):
        return Path(text), None
    # Both a Windows drive and a segment's name may hold a colon.
    for colon_index in (n for n, character in enumerate(text) if character == ":"):
        if get_suffix(Path(text[:colon_index])) in VOLUME_SUFFIXES:
            return Path(text[:colon_index]), text[colon_index + 1 :]
    return None, text


def infer_unit_mm(values: Mesh | Volume, unit: str | None) -> float:
    """Return the length of `unit`, or else of the one that the file states or the size shows."""
    # Only metres are recognized, as a skull in inches could be a child's in cm.
    is_metres = isinstance(values, Mesh) and np.ptp(values.get_corners()[0], axis=0).max() < 1
    return parse_mm_per_unit(unit or get_stated_unit(values) or ("m" if is_metres else "mm"))
