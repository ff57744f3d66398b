"""A CT or MR series from a DICOM export, in rescaled values and LPS millimetres.

GDCM, inside SimpleITK, decodes what is compressed, since pydicom needs plug-ins for that. ITK's
series reader is not used: it takes tilted slices for an upright stack. Both libraries print header
text, which may name the patient, so jobs read in the reader subprocess, which has no stderr.
"""

import math
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cranioshape.io.annotated import AnnotatedVolume
from cranioshape.io.dicom_headers import find_series, require_complete_series
from cranioshape.io.dicom_selection import select_series
from cranioshape.io.dicom_slices import Slice, compute_heights_mm
from cranioshape.io.limits import require_within_limit
from cranioshape.io.slices import build_slice_stack
from cranioshape.io.volume_geometry import HeaderGeometry, build_volume
from cranioshape.schema.errors import InputError
from cranioshape.schema.settings import NO_STATED_GEOMETRY, StatedGeometry

_AIR_HU, _DENSE_HU = -1024, 2000
HU_RANGE = (_AIR_HU, 32767)
# A few duplicate slices are an overlap, and the first of each is used.
_MAX_DUPLICATE_COUNT = 7
_MULTI_FRAME_CAPTURE_CLASS = "1.2.840.10008.5.1.4.1.1.7.3"
_PIXEL_KEYWORDS = (
    "NumberOfFrames", "Rows", "Columns", "BitsAllocated", "BitsStored", "HighBit",
    "PixelRepresentation", "PixelData",
)  # fmt: skip
_LOSSY_NOTE = (
    "The series was stored with lossy compression, which can blur or erase thin bone. "
    "Prefer an uncompressed or lossless export."
)


def round_to_hu(image_hu: np.ndarray) -> np.ndarray:
    clipped_hu = np.fmax(image_hu, np.float32(HU_RANGE[0]))  # which makes NaN air
    return np.rint(clipped_hu.clip(*HU_RANGE, out=clipped_hu), out=clipped_hu).astype(np.int16)


def _decompress_pixels(dataset: Any) -> np.ndarray:
    """Return the stored values. GDCM gets a file with nothing but them, because ITK would rescale
    them, invert MONOCHROME1, and refuse a spacing of 0.
    """
    import pydicom
    import SimpleITK

    bare = pydicom.Dataset()
    bare.update({dataset[name].tag: dataset[name] for name in _PIXEL_KEYWORDS if name in dataset})
    bare.SamplesPerPixel, bare.PhotometricInterpretation = 1, "MONOCHROME2"
    bare.preamble, bare.file_meta = bytes(128), pydicom.dataset.FileMetaDataset()
    bare.SOPClassUID = bare.file_meta.MediaStorageSOPClassUID = pydicom.uid.UID(
        _MULTI_FRAME_CAPTURE_CLASS
    )
    bare.SOPInstanceUID = bare.file_meta.MediaStorageSOPInstanceUID = pydicom.uid.UID("1.2")
    bare.file_meta.TransferSyntaxUID = dataset.file_meta.TransferSyntaxUID
    with tempfile.TemporaryDirectory() as directory:
        bare.save_as(path := Path(directory, "pixels.dcm"))
        return SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(str(path), imageIO="GDCMImageIO"))


def _decode_frames_hu(slices: list[Slice], as_float: bool) -> list[np.ndarray]:
    """Decode slices that share a file."""
    import pydicom

    dataset = pydicom.dcmread(slices[0].file, force=True)
    # pydicom drops truncated compressed pixel data, but GDCM would pad a JPEG stream and decode it.
    if "PixelData" not in dataset:
        raise EOFError("PixelData is missing or truncated")
    if not dataset.file_meta.get("TransferSyntaxUID"):  # a file with no preamble or group 2
        raw_element: Any = dataset.get_item("PixelData")
        dataset.file_meta.TransferSyntaxUID = (
            pydicom.uid.ImplicitVRLittleEndian
            if raw_element.is_implicit_VR
            else pydicom.uid.ExplicitVRLittleEndian
        )
    is_compressed = dataset.file_meta.TransferSyntaxUID.is_compressed
    stored = _decompress_pixels(dataset) if is_compressed else dataset.pixel_array
    stored = stored.reshape(-1, *slices[0].shape)
    padding = [dataset.get(f"PixelPadding{end}") for end in ("Value", "RangeLimit")]
    frames = []
    for dicom_slice in slices:
        hu = stored[dicom_slice.frame] * np.float32(dicom_slice.slope)
        hu += np.float32(dicom_slice.intercept)
        padding_hu = [
            value * dicom_slice.slope + dicom_slice.intercept
            for value in padding
            if value is not None
        ]
        # Padding outside the field of view would be taken for metal. A low value may be real.
        if min(padding_hu, default=0) > _DENSE_HU:
            hu[(hu > min(padding_hu) - 0.5) & (hu < max(padding_hu) + 0.5)] = _AIR_HU
        frames.append(hu if as_float else round_to_hu(hu))
    return frames


def _read_pixels_hu(slices: list[Slice], as_float: bool) -> np.ndarray:
    hu_kji = np.empty((len(slices), *slices[0].shape), np.float32 if as_float else np.int16)
    by_file = defaultdict(list)
    for k, dicom_slice in enumerate(slices):
        by_file[dicom_slice.file].append(k)
    for indices in by_file.values():
        try:
            frames = _decode_frames_hu([slices[k] for k in indices], as_float)
        except MemoryError:
            raise
        except Exception:  # its text may quote the header, or a file named after a UID
            raise InputError(
                f"slice {indices[0] + 1} of {len(hu_kji)} is damaged or in an unknown compression; "
                "export the series again"
            ) from None
        for k, frame in zip(indices, frames, strict=True):
            hu_kji[k] = frame
    return hu_kji


def read_dicom(
    path: Path,
    series: str | None = None,
    as_float: bool = False,
    modalities: tuple[str, ...] = ("CT",),
    stated: StatedGeometry = NO_STATED_GEOMETRY,
) -> AnnotatedVolume:
    """Read the series in a directory, at any depth, or in a multi-frame file.

    Args:
        series: Its number, as the error lists them when there are several.
        as_float: Return float32 values, instead of int16 ones that are clipped to `HU_RANGE`.
        modalities: Those to accept, of "CT" and "MR". MR needs `as_float`.
    """
    selected, notes = select_series(find_series(path, modalities, stated), series)
    require_complete_series(selected)
    slices = selected.slices
    stack = build_slice_stack(
        np.array([dicom_slice.origin_mm for dicom_slice in slices]), slices[0].steps_mm
    )
    depth = max(len(slices), round(stack.origins_ijk[-1, 2]) + 1)
    require_within_limit(depth * math.prod(slices[0].shape), "voxels")
    hu_kji = _read_pixels_hu([slices[index] for index in stack.order], as_float)
    if len(duplicates := np.setdiff1d(range(len(slices)), stack.order)) > _MAX_DUPLICATE_COUNT:
        heights_mm = compute_heights_mm(slices)
        duplicate = duplicates[heights_mm[duplicates].argsort()[len(duplicates) // 2]]
        k = np.abs(heights_mm[stack.order] - heights_mm[duplicate]).argmin()
        if not np.array_equal(_read_pixels_hu([slices[duplicate]], as_float)[0], hu_kji[k]):
            raise InputError("mixes two different scans in one series; export each by itself")
    if any(dicom_slice.protocol.is_lossy for dicom_slice in slices):
        notes += (_LOSSY_NOTE,)
    volume, first = stack.build_volume(hu_kji), slices[0]
    geometry = HeaderGeometry(
        volume.ijk_to_mm, first.spacing_problem, first.orientation_problem, notes
    )
    annotated = build_volume(volume.array_kji, geometry, stated)
    if stated.spacing_mm is not None:
        return annotated
    return replace(annotated, slice_spacings_mm=stack.list_spacings_mm(len(volume.array_kji)))
