"""The serializer of fits/NAME.npz, which holds a scan's record and its fit."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cranioshape.geometry.transforms import get_scale_factor
from cranioshape.io.atomic import write_atomically
from cranioshape.io.dicom_headers import is_dicom
from cranioshape.io.files import get_suffix, wrap_read_errors
from cranioshape.io.meshes import MESH_SUFFIXES, read_stated_unit
from cranioshape.io.volumes import read_volume
from cranioshape.runtime.reader_subprocess import call_in_subprocess
from cranioshape.schema.errors import InputError, prefix_input_errors
from cranioshape.schema.flags import Flag, FlagCode
from cranioshape.schema.settings import StatedGeometry
from cranioshape.schema.shape_settings import NO_VOLUME_OPTIONS, VolumeOptions
from cranioshape.shape_model.records import FitterId, ScanRecord
from cranioshape.storage.fitter_id import deserialize_fitter_id, serialize_fitter_id
from cranioshape.storage.hashing import hash_file, hash_geometry, hash_values
from cranioshape.trace.fit import Fit
from cranioshape.trace.vertex_states import classify_by_distance

type _Arrays = Mapping[str, np.ndarray]
# Two patients' headers can be identical.
_DETACHED_HEADER_SUFFIXES = (".nhdr", ".mhd")
_MESH_DEFECT_KEYS = (
    "holes",
    "loose_pieces",
    "non_manifold_edges",
    "flat_triangles",
    "repeated_triangles",
)
# CranioShape 0.4.0 stored only a flag's sentence.
_FLAG_CODES_0_4_0 = {
    "no head was recognised with confidence; look at the fit": FlagCode.HEAD_NOT_RECOGNIZED,
    "the cranium is hidden, as by thick hair or a loose cap": FlagCode.CRANIUM_OCCLUDED,
    "does not resemble the template; look at the fit": FlagCode.EXCESSIVE_STRAIN,
}
_LOW_COVERAGE_0_4_0 = re.compile(r"the scan shows only (\d+)% of the fitted surface")


def get_fit_path(directory: Path, name: str) -> Path:
    return directory / "fits" / f"{name}.npz"


def _is_volume(path: Path) -> bool:
    return get_suffix(path) not in MESH_SUFFIXES


def _serialize_volume_options(options: VolumeOptions) -> str:
    geometry = options.geometry
    return json.dumps(
        {
            "series": options.series,
            "spacing_mm": geometry.spacing_mm,
            "orientation": geometry.orientation,
        }
    )


def _deserialize_volume_options(arrays: _Arrays) -> VolumeOptions:
    if "volume_options" not in arrays:
        return NO_VOLUME_OPTIONS
    stored = json.loads(str(arrays["volume_options"]))
    return VolumeOptions(
        stored["series"], StatedGeometry(stored["spacing_mm"], stored["orientation"])
    )


def hash_scan(path: Path, options: VolumeOptions = NO_VOLUME_OPTIONS) -> str:
    """Hash a file or a DICOM directory, with `options`. Return "" if it cannot be opened."""
    if get_suffix(path) in _DETACHED_HEADER_SUFFIXES:
        with suppress(InputError):  # reported when the scan is read
            return hash_geometry(call_in_subprocess(read_volume, path, options.geometry))
    files = filter(is_dicom, path.rglob("[!.]*")) if path.is_dir() else [path]
    hashes = sorted(filter(None, map(hash_file, files)))
    if len(hashes) > 1 or (hashes and options):
        return hash_values(_serialize_volume_options(options), *hashes)
    return "".join(hashes)


def create_scan_record(path: Path, options: VolumeOptions = NO_VOLUME_OPTIONS) -> ScanRecord:
    """Return the record of a scan that is still to be fitted, with those `options` that apply."""
    if not _is_volume(path):
        return ScanRecord(path, hash_scan(path), stated_unit=read_stated_unit(path))
    options = options if path.is_dir() else replace(options, series=None)
    return ScanRecord(path, hash_scan(path, options), is_volume=True, volume_options=options)


def is_scan_available(record: ScanRecord) -> bool:
    """Whether `record.path` still holds the content that was fitted."""
    return record.scan_hash == hash_scan(record.path, record.volume_options) != ""


def require_unchanged_scan(record: ScanRecord) -> None:
    """Raise `InputError` if `record.path` now holds other content than was fitted."""
    if record.path.exists() and record.scan_hash and not is_scan_available(record):
        raise InputError("has changed since it was fitted")


def _serialize_flag(flag: Flag) -> str:
    return json.dumps(
        {"code": flag.code.value, "value": flag.value, "limit": flag.limit, "detail": flag.detail}
    )


def _migrate_flag(sentence: str) -> Flag:
    if match := _LOW_COVERAGE_0_4_0.fullmatch(sentence):
        return Flag(FlagCode.LOW_COVERAGE, int(match[1]) / 100, 0.75)
    if code := _FLAG_CODES_0_4_0.get(sentence):
        return Flag(code)
    return Flag(FlagCode.FIT_FAILED, detail=sentence)


def _deserialize_flag(arrays: _Arrays) -> Flag | None:
    if "flag" in arrays:
        stored = json.loads(str(arrays["flag"]))
        return Flag(FlagCode(stored["code"]), stored["value"], stored["limit"], stored["detail"])
    return _migrate_flag(sentence) if (sentence := str(arrays["problem"])) else None


def _serialize_fit(fit: Fit) -> dict[str, Any]:
    return {
        "vertices": fit.vertices,
        "scan_to_frame": fit.scan_to_frame,
        "distances": fit.distances,
        "vertex_states": fit.vertex_states,
        "stage_controls": fit.stage_controls,
        "problem": fit.flag.message if fit.flag else "",
    } | ({"flag": _serialize_flag(fit.flag)} if fit.flag else {})


def _deserialize_fit(arrays: _Arrays) -> Fit:
    scan_to_frame, distances = arrays["scan_to_frame"], arrays["distances"]
    if "vertex_states" in arrays:
        vertex_states, stage_controls = arrays["vertex_states"], arrays["stage_controls"]
    else:
        vertex_states = classify_by_distance(distances * get_scale_factor(scan_to_frame))
        stage_controls = np.empty((0, 0, 3), np.float32)
    return Fit(
        vertices=arrays["vertices"],
        scan_to_frame=scan_to_frame,
        distances=distances,
        flag=_deserialize_flag(arrays),
        vertex_states=vertex_states,
        stage_controls=stage_controls,
    )


def _serialize_record(record: ScanRecord) -> dict[str, Any]:
    arrays: dict[str, Any] = {
        "scan": str(record.path.absolute()),
        "key": record.key,
        "failure": record.failure,
        "bare": record.is_bare,
        "accepted": record.is_accepted,
        "volume_options": _serialize_volume_options(record.volume_options),
        "stated_unit": record.stated_unit or "",
        "surface_moments": record.surface_moments,
    }
    if record.fitter_id:
        arrays |= serialize_fitter_id(record.fitter_id)
    if record.mesh_defects:
        arrays |= {key: record.mesh_defects[key] for key in _MESH_DEFECT_KEYS}
    if record.corrections:
        arrays["corrected"] = list(record.corrections)
        arrays["corrections"] = list(record.corrections.values())
    return arrays


def _deserialize_record(arrays: _Arrays, default_fitter_id: FitterId | None) -> ScanRecord:
    landmark_names = map(str, arrays.get("corrected", ()))
    has_fitter_id = "fitter_version" in arrays
    path = Path(str(arrays["scan"]))
    return ScanRecord(
        path=path,
        scan_hash=str(arrays["key"]).partition("-")[0],
        fitter_id=deserialize_fitter_id(arrays) if has_fitter_id else default_fitter_id,
        failure=str(arrays["failure"]),
        mesh_defects={key: int(arrays[key]) for key in _MESH_DEFECT_KEYS if key in arrays},
        corrections=dict(zip(landmark_names, arrays.get("corrections", ()), strict=True)),
        is_bare=bool(arrays.get("bare", False)),
        is_accepted=bool(arrays.get("accepted", False)),
        is_volume=_is_volume(path),
        volume_options=_deserialize_volume_options(arrays),
        stated_unit=str(arrays.get("stated_unit", "")) or None,
        surface_moments=tuple(map(float, arrays.get("surface_moments", ()))),
    )


@contextmanager
def _open_arrays(path: Path) -> Iterator[_Arrays]:
    with (
        prefix_input_errors(path),
        wrap_read_errors(path, "stored fit", (".npz",)),
        np.load(path) as arrays,
    ):
        yield arrays


def read_scan_record(path: Path, default_fitter_id: FitterId | None = None) -> ScanRecord:
    """Raise `InputError` if any array in `path` is damaged.

    Args:
        default_fitter_id: For a file of CranioShape 0.4.0, which does not hold one.
    """
    with _open_arrays(path) as arrays:
        record = _deserialize_record(arrays, default_fitter_id)
        if "vertices" not in arrays:
            return record
        _deserialize_fit(arrays)
        return replace(record, fit_path=path)


def read_fit(record: ScanRecord) -> Fit:
    assert record.fit_path, "only a fitted scan has a fit"
    with _open_arrays(record.fit_path) as arrays:
        if _deserialize_record(arrays, record.fitter_id).key != record.key:
            raise InputError("was replaced by another run; run again")
        return _deserialize_fit(arrays)


def write_scan_record(path: Path, record: ScanRecord, new_fit: Fit | None = None) -> ScanRecord:
    """Write `record` with `new_fit`, or else its stored fit. Return it with its new `fit_path`."""
    fit = new_fit or (read_fit(record) if record.fit_path else None)
    with write_atomically(path) as temporary_path:
        np.savez(
            temporary_path, **_serialize_record(record), **(_serialize_fit(fit) if fit else {})
        )
    return replace(record, fit_path=path if fit else None)


class FitStore(Mapping[str, Fit]):
    """The fits of some records, by name. Each access reads the file, so that memory is bounded."""

    def __init__(self, records: Mapping[str, ScanRecord]) -> None:
        self._records = {name: record for name, record in records.items() if record.fit_path}

    def __getitem__(self, name: str) -> Fit:
        return read_fit(self._records[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)
