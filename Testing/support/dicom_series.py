"""Write a volume as a scanner would: a DICOM CT series, one file a slice."""

from pathlib import Path

import numpy as np
import pydicom
import SimpleITK
from pydicom import uid
from scipy.spatial.transform import Rotation

from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Grid, Volume

PATIENT = {"PatientName": "Zzyzx^Quentin", "PatientID": "MRN7731905"}
IDENTIFYING_STRINGS = ("Zzyzx", "Quentin", "7731905")
"""Substrings of the headers and UIDs that no output may contain."""
_UID_ROOT = "1.2.826.0.1.7731905."
_INTERCEPT = -1024


def apply_gantry_tilt(ct: Volume, degrees: float) -> Volume:
    """Resample an upright CT as a tilted gantry would see it, with the table moving along z."""
    axes = ct.ijk_to_mm[:3, :3].copy()
    axes[:, :2] = Rotation.from_euler("x", degrees, degrees=True).apply(axes[:, :2].T).T
    corners_ijk = np.linalg.solve(axes, ct.grid.corners_mm.T).T
    counts_ijk = np.ceil(np.ptp(corners_ijk, axis=0)).astype(int) + 1
    grid = Grid(tuple(counts_ijk[::-1].tolist()), build_affine(axes, axes @ corners_ijk.min(0)))
    return Volume(
        np.rint(resample_volume(ct, grid, -1000).array_kji).astype(np.int16), grid.ijk_to_mm
    )


def _format_decimals(values) -> list[str]:
    return [f"{value:.9g}" for value in values]


def _create_file_meta(dataset: pydicom.Dataset) -> pydicom.dataset.FileMetaDataset:
    # pydicom 2 and 3 have no common option that fills these in when saving.
    file_meta = pydicom.dataset.FileMetaDataset()
    file_meta.FileMetaInformationGroupLength = 0
    file_meta.MediaStorageSOPClassUID = dataset.SOPClassUID
    file_meta.MediaStorageSOPInstanceUID = dataset.SOPInstanceUID
    file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    pydicom.dataset.validate_file_meta(file_meta)
    return file_meta


def _compress_pixels(path: Path, dataset: pydicom.Dataset, compression: str) -> None:
    if compression == "rle":
        dataset.compress(uid.RLELossless)
    else:
        # pydicom has no encoder for these, so copy the pixel data that GDCM compresses.
        image = SimpleITK.GetImageFromArray(dataset.pixel_array)
        writer = SimpleITK.ImageFileWriter()
        writer.SetImageIO("GDCMImageIO")
        writer.SetFileName(str(path))
        writer.UseCompressionOn()
        writer.SetCompressor({"jpeg": "JPEG", "jpeg2000": "JPEG2000"}[compression])
        writer.Execute(image)
        compressed_dataset = pydicom.dcmread(path)
        dataset["PixelData"] = compressed_dataset["PixelData"]
        dataset.file_meta.TransferSyntaxUID = compressed_dataset.file_meta.TransferSyntaxUID


def write_series(
    directory: Path,
    ct: Volume,
    tilt_degrees: float = 0.0,
    compression: str | None = None,
    slope: float = 1.0,
    **fields,
) -> list[Path]:
    """Write Hounsfield units under shuffled names with no suffix; return the files in order.

    Args:
        compression: "jpeg" (lossless), "jpeg2000" or "rle".
        fields: Header fields to set, such as SeriesNumber=3 or PatientID="other".
    """
    ct = apply_gantry_tilt(ct, tilt_degrees) if tilt_degrees else ct
    directory.mkdir(parents=True, exist_ok=True)
    slice_count, row_count, column_count = ct.array_kji.shape
    spacing_kji_mm = ct.grid.spacing_kji_mm
    shared_fields = {
        **PATIENT,
        "SOPClassUID": uid.CTImageStorage,
        "Modality": "CT",
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "StudyInstanceUID": _UID_ROOT + "1",
        "SeriesInstanceUID": uid.generate_uid(_UID_ROOT),
        "SeriesNumber": 2,
        "SeriesDescription": "Head of Quentin Zzyzx",
        "GantryDetectorTilt": tilt_degrees,
        "ImageOrientationPatient": _format_decimals(
            (ct.ijk_to_mm[:3, :2] / spacing_kji_mm[:0:-1]).T.flat
        ),
        "PixelSpacing": _format_decimals(spacing_kji_mm[1:]),
        "Rows": row_count,
        "Columns": column_count,
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": 15,
        "PixelRepresentation": 0,
        "RescaleSlope": slope,
        "RescaleIntercept": _INTERCEPT,
        **fields,
    }
    file_numbers = np.random.default_rng(0).permutation(slice_count)
    paths = [
        directory / f"IM{shared_fields['SeriesNumber']}{file_number:05}"
        for file_number in file_numbers
    ]
    for k, path in enumerate(paths):
        dataset = pydicom.Dataset()
        dataset.update(shared_fields)
        dataset.SOPInstanceUID = uid.generate_uid(_UID_ROOT)
        dataset.ImagePositionPatient = _format_decimals(ct.grid.to_positions_mm([k, 0, 0]))
        stored_values = np.rint((ct.array_kji[k].astype(float) - _INTERCEPT) / slope).clip(0, 65535)
        dataset.PixelData = stored_values.astype("<u2").tobytes()
        dataset.preamble, dataset.file_meta = bytes(128), _create_file_meta(dataset)
        if compression:
            _compress_pixels(path, dataset, compression)
        dataset.save_as(path)
    return paths
