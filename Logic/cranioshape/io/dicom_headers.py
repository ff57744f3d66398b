"""Discovery of the image series in a DICOM export, from its headers.

No header text reaches a message, as any of it may name the patient.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from cranioshape.io.dicom_slices import (
    MissingGeometryError,
    Slice,
    compute_heights_mm,
    iterate_slices,
)
from cranioshape.schema.errors import InputError
from cranioshape.schema.settings import StatedGeometry

_STORAGE_CLASS_ROOT = "1.2.840.10008.5.1.4.1.1."
# Cone-beam scanners use the two X-Ray 3D classes, 13.1.1 and 13.1.2.
_MODALITIES = {
    **dict.fromkeys(("2", "2.1", "2.2", "13.1.1", "13.1.2"), "CT"),
    **dict.fromkeys(("4", "4.1", "4.4"), "MR"),
    "481.3": "RTSTRUCT",
    "66.4": "SEG",
}
_OTHER_CONTENTS = {
    "MR": "MR images, not a CT; segment the bone and give that label map",
    "RTSTRUCT": "an RT structure set but no images; give its CT, or export it as a label map",
    "SEG": "a DICOM segmentation but no images; give its CT, or export it as a label map",
}
_NON_SLICE_IMAGE_TYPES = {"LOCALIZER", "SCREEN SAVE", "SCREENSAVE", "SCREEN CAPTURE"}
_MIN_SLICE_COUNT = 8
_MAX_SLICES_PER_ROTATION = 16


@dataclass(frozen=True)
class Series:
    number: int
    modality: str
    slices: list[Slice]
    is_derived: bool
    study: str
    """Sorts by date."""
    damaged_file_count: int
    """Unreadable files in the same directory that may belong to the series."""
    leftover_slices: list[Slice]
    """Slices of the series in other geometries, too few to form a stack."""


def _read_preamble(file: Path) -> bytes | None:
    try:
        with file.open("rb") as stream:
            return stream.read(132)
    except OSError:
        return None


def _has_signature(file: Path) -> bool:
    preamble = _read_preamble(file) or b""
    # Old archives leave out the preamble, and start at an element of group 2 or group 8.
    return preamble[128:] == b"DICM" or bool(re.match(rb"(?s)[\x02\x08]\x00.\x00", preamble))


def _count_blank_siblings(file: Path) -> int:
    """Count the empty or zero-filled files named like `file`, which an interrupted copy leaves."""

    def get_name_pattern(path: Path) -> str:
        return re.sub(r"[\dA-Fa-f]+", "0", path.name)

    siblings = (
        path for path in file.parent.iterdir() if get_name_pattern(path) == get_name_pattern(file)
    )
    return sum(
        preamble is not None and not any(preamble) for preamble in map(_read_preamble, siblings)
    )


def _iterate_dicom_files(path: Path) -> Iterator[Path]:
    if path.is_file() and path.name.upper() != "DICOMDIR":
        return iter([path] if _has_signature(path) else [])
    paths = (path if path.is_dir() else path.parent).rglob("*") if path.exists() else ()
    return (p for p in paths if p.is_file() and not p.name.startswith("._") and _has_signature(p))


def is_dicom(path: Path) -> bool:
    """Whether `path` is a DICOM file, or a directory with one at any depth."""
    return any(_iterate_dicom_files(path))


def _group_by_geometry(slices: list[Slice]) -> list[list[Slice]]:
    stacks: list[list[Slice]] = []
    for dicom_slice in {
        (dicom_slice.uid, *dicom_slice.origin_mm): dicom_slice for dicom_slice in slices
    }.values():
        for stack in stacks:
            if (
                dicom_slice.shape == stack[0].shape
                and np.abs(dicom_slice.steps_mm - stack[0].steps_mm).max() < 1e-3
            ):
                stack.append(dicom_slice)
                break
        else:
            stacks.append([dicom_slice])
    return stacks


def _group_by_pass(slices: list[Slice]) -> list[list[Slice]]:
    """Merge acquisitions that continue each other, and split those that rescan the same range.

    The patient may have moved between them, so two never alternate.
    """
    heights, numbers = compute_heights_mm(slices), np.array([each.acquisition for each in slices])
    is_covered, is_joined, is_repeat = np.zeros((3, len(slices)), bool)
    counts = Counter(numbers)
    # The longest goes first, but the rotations of a sequential scan go in their order.
    for number in sorted(
        counts, key=lambda n: (-counts[n] if counts[n] > _MAX_SLICES_PER_ROTATION else 0, n)
    ):
        is_selected = numbers == number
        if is_covered[is_selected].mean() > 0.5:
            is_repeat |= is_selected
            continue
        is_joined |= is_selected & ~is_covered
        levels_mm = np.unique(heights[is_selected].round(3))
        steps_mm = np.diff(levels_mm) if len(levels_mm) > 1 else 0
        # Slices that fill a gap of this acquisition are kept.
        max_distance_mm = 0.75 * np.median(steps_mm) + 0.01
        is_near = np.abs(heights[:, None] - levels_mm).min(1) < max_distance_mm
        is_covered |= is_near & (heights > levels_mm[0] - 0.01) & (heights < levels_mm[-1] + 0.01)
    repeated_slices = list(compress(slices, is_repeat))
    passes = [list(compress(slices, is_joined))]
    passes += _group_by_pass(repeated_slices) if len(repeated_slices) >= _MIN_SLICE_COUNT else []
    return sorted(passes, key=lambda each: each[0].acquisition)


def require_complete_series(series: Series) -> None:
    first = series.slices[0]
    if damaged_file_count := series.damaged_file_count + _count_blank_siblings(first.file):
        raise InputError(
            f"has {damaged_file_count} damaged files among its slices; export it again"
        )
    normal, heights = first.normal, compute_heights_mm(series.slices)
    parallel_mm = [s.origin_mm @ normal for s in series.leftover_slices if s.normal @ normal > 0.9]
    if (lost_count := sum(not heights.min() <= mm <= heights.max() for mm in parallel_mm)) > 1:
        raise InputError(
            f"changes its field of view for {lost_count} slices; export a single reconstruction"
        )


@dataclass
class _Index:
    """What the headers of an export have shown so far."""

    slices: dict[tuple[int, str, bool, str], list[Slice]] = field(
        default_factory=lambda: defaultdict(list)
    )
    """By the series' number, UID, whether it is derived, and modality."""
    studies: dict[str, str] = field(default_factory=dict)
    patients: set[tuple[str, ...]] = field(default_factory=set)
    modalities: set[str] = field(default_factory=set)
    damaged_counts: Counter[tuple[Path, str, tuple[int, int] | None]] = field(
        default_factory=Counter
    )
    """By directory, series UID and image shape, as far as those are known."""
    refusal: InputError | None = None

    def add_file(self, file: Path, modalities: tuple[str, ...], stated: StatedGeometry) -> None:
        import pydicom

        uid = ""
        try:
            header = pydicom.dcmread(file, stop_before_pixels=True, force=True)
            uid = str(header.get("SeriesInstanceUID", ""))
            sop_class = str(header.file_meta.get("MediaStorageSOPClassUID") or header.SOPClassUID)
            modality = _MODALITIES.get(sop_class.removeprefix(_STORAGE_CLASS_ROOT), "")
            self.modalities.add(modality)
            if modality in modalities:
                self._add_image(file, header, uid, modality, stated)
        except Exception:  # each kind of damage fails in its own way
            self.damaged_counts[file.parent, uid, None] += 1

    def _add_image(
        self, file: Path, header: Any, uid: str, modality: str, stated: StatedGeometry
    ) -> None:
        image_type = header.get("ImageType") or []
        if _NON_SLICE_IMAGE_TYPES & set(image_type) or (header.get("SamplesPerPixel") or 1) > 1:
            return
        try:
            slices = list(iterate_slices(file, header, stated))
        except InputError as error:
            self.refusal = error
            # An image with no position is a screen capture, unless it resembles the slices.
            if not (isinstance(error, MissingGeometryError) and "SECONDARY" in image_type):
                self.damaged_counts[file.parent, uid, (header.Rows, header.Columns)] += 1
            return
        number = int(header.get("SeriesNumber") or 0)
        self.slices[number, uid, "DERIVED" in image_type, modality] += slices
        self.studies[uid] = f"{header.get('StudyDate')} {header.get('StudyInstanceUID')}"
        # Reports and captures come from other software, which spells names in its own way.
        if any(patient := (header.get("PatientID") or "", header.get("PatientName") or "")):
            self.patients.add(tuple(_normalize_identifier(str(part)) for part in patient))

    def list_series(self) -> list[Series]:
        series = []
        for (number, uid, is_derived, modality), slices in sorted(self.slices.items()):
            stacks = [
                each for group in _group_by_geometry(slices) for each in _group_by_pass(group)
            ]
            leftover_slices = [
                each for stack in stacks if len(stack) < _MIN_SLICE_COUNT for each in stack
            ]
            for stack in (stack for stack in stacks if len(stack) >= _MIN_SLICE_COUNT):
                damaged_count = sum(
                    self.damaged_counts[stack[0].file.parent, each, shape]
                    for each in {uid, ""}
                    for shape in (stack[0].shape, None)
                )
                study = self.studies[uid]
                series.append(
                    Series(
                        number, modality, stack, is_derived, study, damaged_count, leftover_slices
                    )
                )
        return series


def _normalize_identifier(text: str) -> str:
    return " ".join(text.replace("^", " ").upper().split())


def find_series(path: Path, modalities: tuple[str, ...], stated: StatedGeometry) -> list[Series]:
    index = _Index()
    for file in sorted(_iterate_dicom_files(path)):
        if file.name.upper() != "DICOMDIR":
            index.add_file(file, modalities, stated)
    if len(index.patients) > 1:
        raise InputError(
            f"mixes {len(index.patients)} patients; give each patient's directory separately"
        )
    if series := index.list_series():
        return series
    if index.refusal:
        raise index.refusal
    if index.slices and path.is_file():
        raise InputError("is one slice of a DICOM series; give its directory")
    for modality, contents in _OTHER_CONTENTS.items():
        if modality in index.modalities and index.modalities.isdisjoint(modalities):
            raise InputError(f"holds {contents}")
    message = f"holds no {' or '.join(modalities)} series of {_MIN_SLICE_COUNT} slices or more"
    if index.damaged_counts:
        message += f" ({index.damaged_counts.total()} files are damaged)"
    raise InputError(message)
