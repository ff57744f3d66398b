"""The position and scale of each image in one DICOM file, from its header."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cranioshape.geometry.mesh import normalize_vectors
from cranioshape.io.dicom_protocol import Protocol, parse_protocol
from cranioshape.io.limits import require_within_limit
from cranioshape.io.volume_geometry import describe_geometry_problems, get_orientation_axes
from cranioshape.schema.errors import InputError
from cranioshape.schema.settings import StatedGeometry


class MissingGeometryError(InputError):
    """An image's header lacks a field of its geometry, and the user has not stated it."""


@dataclass(frozen=True)
class Slice:
    file: Path
    frame: int
    origin_mm: np.ndarray
    steps_mm: np.ndarray
    """(2, 3): to the next column, and to the next row."""
    shape: tuple[int, int]
    slope: float
    intercept: float
    uid: str
    acquisition: int
    protocol: Protocol
    spacing_problem: str
    """As in `HeaderGeometry`. The geometry above then comes from what the user states."""
    orientation_problem: str

    @property
    def normal(self) -> np.ndarray:
        return normalize_vectors(np.cross(*self.steps_mm))


def compute_heights_mm(slices: list[Slice]) -> np.ndarray:
    return np.array([dicom_slice.origin_mm for dicom_slice in slices]) @ slices[0].normal


def _get_numbers(dataset: Any, keyword: str) -> np.ndarray | None:
    """Return the field's values, or None if it is missing, empty or all zeros."""
    numbers = np.array(dataset.get(keyword) or [], float).ravel()
    return numbers if numbers.any() else None


def _find_frame_offset_mm(header: Any, measures: Any, frame: int) -> float | None:
    """Return the distance from the first frame, in a file that positions only that one.

    SliceThickness is not used, because slices may overlap.
    """
    for keyword in ("GridFrameOffsetVector", "SliceLocationVector"):
        if (offsets_mm := _get_numbers(header, keyword)) is not None:
            return offsets_mm[frame] - offsets_mm[0]
    for dataset in (measures, header):
        if (spacing_mm := _get_numbers(dataset, "SpacingBetweenSlices")) is not None:
            return frame * spacing_mm[0]
    return None


def _parse_slice(file: Path, header: Any, frame: int, stated: StatedGeometry) -> Slice:
    frame_groups = header.get("PerFrameFunctionalGroupsSequence") or []
    own_groups = [frame_groups[frame]] if frame_groups else []
    all_groups = [*own_groups, *(header.get("SharedFunctionalGroupsSequence") or [])]

    def get_group(name: str, groups: list[Any] = all_groups) -> Any:
        return next((group.get(name)[0] for group in groups if group.get(name)), header)

    spacing_fields, orientation_fields = [], []
    stated_axes = get_orientation_axes(stated.orientation or "LPS").T
    stated_spacing_mm = np.array(stated.spacing_mm or (1.0, 1.0, 1.0))
    measures = get_group("PixelMeasuresSequence")
    axes = _get_numbers(get_group("PlaneOrientationSequence"), "ImageOrientationPatient")
    if axes is None:
        axes = stated_axes[:2]
        orientation_fields.append("ImageOrientationPatient")
    if (spacing_mm := _get_numbers(measures, "PixelSpacing")) is None:
        spacing_mm = stated_spacing_mm[1::-1]
        spacing_fields.append("PixelSpacing")
    axes = axes.reshape(2, 3)
    normal = np.cross(*axes)

    position = get_group("PlanePositionSequence").get("ImagePositionPatient")
    origin_mm = np.array(position or np.zeros(3), float).reshape(3)
    is_multi_frame = _count_frames(header) > 1
    if not position:
        index = frame if is_multi_frame else int(header.get("InstanceNumber") or 0)
        origin_mm = index * stated_spacing_mm[2] * normal
        spacing_fields.append("ImagePositionPatient")
        orientation_fields.append("ImagePositionPatient")
    elif is_multi_frame and get_group("PlanePositionSequence", own_groups) is header:
        if (offset_mm := _find_frame_offset_mm(header, measures, frame)) is None:
            offset_mm = frame * stated_spacing_mm[2]
            spacing_fields.append("SpacingBetweenSlices")
        origin_mm = origin_mm + offset_mm * normal

    spacing_problem, orientation_problem = (
        f"states no {quantity} ({', '.join(keywords)})" if keywords else ""
        for quantity, keywords in (
            ("voxel size", spacing_fields),
            ("orientation", orientation_fields),
        )
    )
    shape = (int(header.Rows), int(header.Columns))
    if message := describe_geometry_problems(spacing_problem, orientation_problem, stated):
        raise MissingGeometryError(message)
    rescale = get_group("PixelValueTransformationSequence")
    return Slice(
        file,
        frame,
        origin_mm,
        axes * spacing_mm[::-1, None],
        shape,
        float(rescale.get("RescaleSlope") or 1),
        float(rescale.get("RescaleIntercept") or 0),
        f"{header.get('SOPInstanceUID', file)}/{frame}",
        int(header.get("AcquisitionNumber") or 0),
        parse_protocol(header, get_group("CTReconstructionSequence")),
        spacing_problem,
        orientation_problem,
    )


def _count_frames(header: Any) -> int:
    frame_groups = header.get("PerFrameFunctionalGroupsSequence")
    return len(frame_groups) if frame_groups else int(header.get("NumberOfFrames") or 1)


def iterate_slices(file: Path, header: Any, stated: StatedGeometry) -> Iterator[Slice]:
    frame_count = _count_frames(header)
    require_within_limit(frame_count * int(header.Rows) * int(header.Columns), "voxels")
    return (_parse_slice(file, header, frame, stated) for frame in range(frame_count))
