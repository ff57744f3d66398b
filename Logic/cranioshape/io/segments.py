"""Selection of one mask from a label map or a Slicer segmentation."""

import math
import re
from pathlib import Path
from typing import Any

import nrrd
import numpy as np

from cranioshape.geometry.volume import Grid, Volume
from cranioshape.io.annotated import AnnotatedVolume, annotate_volume
from cranioshape.io.files import BONE_MARGIN_MM, RAS_TO_LPS, get_suffix, wrap_read_errors
from cranioshape.io.limits import require_within_limit
from cranioshape.io.volumes import VOLUME_SUFFIXES, build_nrrd_volume, read_nrrd_header, read_volume
from cranioshape.schema.errors import InputError
from cranioshape.schema.settings import NO_STATED_GEOMETRY, StatedGeometry

_MAX_UNCHECKED_LABEL_COUNT = 20


def _are_labels(values_kji: np.ndarray, unique_values: np.ndarray) -> bool:
    if unique_values[0] < 0 or (unique_values != unique_values.round()).any():
        return False
    if len(unique_values) <= _MAX_UNCHECKED_LABEL_COUNT:
        return True
    # A label map with many labels is piecewise constant, whereas an image has noise.
    rows = values_kji[::4, ::4]
    return bool((rows[..., 1:] == rows[..., :-1])[rows[..., 1:] != 0].mean() > 0.7)


def _is_soft_mask(values_kji: np.ndarray) -> bool:
    """Whether these are probabilities, or a mask that was resampled with interpolation."""
    samples = values_kji[::3, ::3, ::3]
    is_binary = np.minimum(np.abs(samples), np.abs(samples - 1)) < 0.02
    return bool(
        values_kji.max() < 1.2 and is_binary.mean() > 0.9 and (samples > 0.98).mean() > 1e-4
    )


def extract_label_mask(
    labels: Volume, segment: str | None = None, option: str = "--segment "
) -> Volume:
    """Return the only label, or the one whose value is `segment`."""
    values_kji = labels.array_kji
    if values_kji.dtype.kind == "f":
        values_kji = np.nan_to_num(values_kji)  # some tools write the background as NaN
        if segment is None and _is_soft_mask(values_kji):
            return Volume(values_kji > 0.5, labels.ijk_to_mm)
    mask_kji = values_kji != 0
    unique_values = values_kji[mask_kji]
    unique_values = (
        unique_values[:1]
        if (unique_values == unique_values[:1]).all()
        else np.unique(unique_values)
    )
    if len(unique_values) > 1 and not _are_labels(values_kji, unique_values):
        raise InputError(
            "holds grey values that are not Hounsfield units, and lack the air, soft tissue and "
            "bone of a CT, as an MR image does; segment the bone and give that label map"
        )
    choices = [f"{float(value):g}" for value in unique_values]
    if segment is None and len(choices) <= 1:
        return Volume(mask_kji, labels.ijk_to_mm)
    if str(segment) in choices:
        return Volume(values_kji == unique_values[choices.index(str(segment))], labels.ijk_to_mm)
    cause = "holds several labels" if segment is None else f"has no {segment!r} among its labels"
    raise InputError(f"{cause} ({', '.join(choices)}); choose one with {option}VALUE")


def has_segments(path: Path) -> bool:
    is_nrrd = get_suffix(path) in (".nrrd", ".seg.nrrd", ".nhdr")
    return is_nrrd and "Segment0_Name" in read_nrrd_header(path)


def list_segment_names(header: dict[str, Any]) -> list[str]:
    count = sum(bool(re.fullmatch(r"Segment\d+_Name", key)) for key in header)
    return [header[f"Segment{n}_Name"] for n in range(count)]


def _select_segment_index(header: dict[str, Any], segment: str | None, option: str) -> int:
    names = list_segment_names(header)
    count = len(names)
    values = [header.get(f"Segment{n}_LabelValue", "1") for n in range(count)]
    # Slicer lets names repeat, and values repeat across layers.
    ordinals = [f"#{n + 1}" for n in range(count)]
    if segment is None and count == 1:
        return 0
    requested = "" if segment is None else str(segment)
    folded_names = [name.casefold() for name in names]
    lookups = (
        (names, requested),
        (folded_names, requested.casefold()),
        (values, requested),
        (ordinals, requested),
    )
    for keys, key in lookups:
        if keys.count(key) == 1:
            return keys.index(key)
    listed = ", ".join(
        f'{ordinal} "{name}" = {value}'
        for ordinal, name, value in zip(ordinals, names, values, strict=True)
    )
    cause = "holds several segments" if segment is None else f"has no single segment {segment!r}"
    raise InputError(f"{cause} ({listed}); choose one with {option}NAME, or its value or #number")


def _restore_scan_extent(mask: Volume, header: dict[str, Any]) -> Volume:
    """Undo Slicer's cropping to the segments, whose extent would be taken for the scan's."""
    settings = header.get("Segmentation_ConversionParameters", "")
    numbers = re.search(r"Reference image geometry\|((?:[^;|]+;){21}[^;|]+)", settings)
    if numbers:
        geometry = np.array(numbers[1].split(";"), float)
        ijk_to_lps = RAS_TO_LPS @ geometry[:16].reshape(4, 4)
        if np.allclose(ijk_to_lps[:3, :3], mask.ijk_to_mm[:3, :3], atol=1e-4):
            scan_ijk = geometry[16:].reshape(3, 2).T
            ends_mm = Grid((), ijk_to_lps).to_positions_mm(scan_ijk[:, ::-1])
            low, high = mask.grid.to_indices_kji(ends_mm).round().astype(int)
            stops = np.maximum(high + 1, mask.array_kji.shape)
            require_within_limit(math.prod((stops - np.minimum(low, 0)).tolist()), "voxels")
            return mask.crop(tuple(map(slice, np.minimum(low, 0), stops)))
    extents = [text.split() for key, text in header.items() if re.match(r"Segment\d+_Extent", key)]
    spans_ijk = np.array(extents or [[0] * 6], int).reshape(-1, 3, 2)
    sizes_ijk = spans_ijk[..., 1].max(0) - spans_ijk[..., 0].min(0) + 1
    if (sizes_ijk[::-1] < mask.array_kji.shape).any():
        return mask
    return mask.crop(mask.grid.get_bounding_box(mask.grid.corners_mm, BONE_MARGIN_MM))


def read_segment(
    path: Path,
    segment: str | None = None,
    option: str = "--segment ",
    stated: StatedGeometry = NO_STATED_GEOMETRY,
) -> AnnotatedVolume:
    """Return a segment by its name or value, or the file's only one.

    Args:
        option: What the user would type before a segment's name, for the error that lists them.
    """
    with wrap_read_errors(path, "volume", VOLUME_SUFFIXES):
        if not has_segments(path):
            labels = read_volume(path, stated)
            return annotate_volume(extract_label_mask(labels, segment, option), labels.notes)
        header = read_nrrd_header(path)
        key = f"Segment{_select_segment_index(header, segment, option)}"
        labels_kji = nrrd.read(str(path), index_order="C")[0]
        if labels_kji.ndim == 4:
            # Before Slicer 4.11 each segment had a layer to itself, and named no value.
            labels_kji = labels_kji[..., int(header.get(f"{key}_Layer", key[len("Segment") :]))]
        value = header.get(f"{key}_LabelValue")
        mask_kji = labels_kji != 0 if value is None else labels_kji == int(value)
        mask = build_nrrd_volume(mask_kji, header, stated)
        return annotate_volume(_restore_scan_extent(mask, header), mask.notes)
