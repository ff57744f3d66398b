import logging
import shutil
import traceback

import numpy as np
import pydicom
import pytest
from dicom_series import IDENTIFYING_STRINGS, apply_gantry_tilt, write_series
from pydicom import uid
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_dataset

from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Volume
from cranioshape.io.bones import read_bone_values
from cranioshape.io.dicom import read_dicom
from cranioshape.schema.errors import InputError
from cranioshape.schema.settings import StatedGeometry

HU_KJI = 2 * np.random.default_rng(0).integers(-500, 1500, (12, 40, 48)).astype(np.int16)
CT = Volume(HU_KJI, build_affine(np.diag([0.5, 0.7, 1.25]), [-20, 35, 700]))
RAMP = Volume(np.broadcast_to(10 * np.arange(40)[:, None, None], (40, 8, 8)), np.eye(4))


def assert_volumes_equal(actual, expected):
    np.testing.assert_array_equal(actual.array_kji, expected.array_kji)
    np.testing.assert_allclose(actual.ijk_to_mm, expected.ijk_to_mm, atol=1e-4)


def create_sequence(**fields):
    dataset = pydicom.Dataset()
    dataset.update(fields)
    return [dataset]


@pytest.mark.parametrize("compression", [None, "jpeg", "jpeg2000", "rle"])
@pytest.mark.parametrize("slope", [1, 2])
def test_every_compression_gives_the_same_hounsfield_units(tmp_path, compression, slope):
    files = write_series(tmp_path, CT, compression=compression, slope=slope)
    syntax = pydicom.dcmread(files[0]).file_meta.TransferSyntaxUID
    assert syntax.is_compressed == bool(compression)
    assert_volumes_equal(read_dicom(tmp_path), CT)


def test_gantry_tilt_becomes_a_sheared_grid(tmp_path):
    write_series(tmp_path, CT, tilt_degrees=15)
    actual = read_dicom(tmp_path)
    assert_volumes_equal(actual, apply_gantry_tilt(CT, 15))
    axes = actual.ijk_to_mm[:3, :3] / actual.grid.spacing_kji_mm[::-1]
    assert axes[:, 1] @ axes[:, 2] == pytest.approx(np.sin(np.radians(15)))


def test_files_without_a_preamble_are_read(tmp_path):
    for file in write_series(tmp_path, CT):
        buffer = DicomBytesIO()
        buffer.is_implicit_VR = buffer.is_little_endian = True
        write_dataset(
            buffer, create_sequence(**{e.keyword: e.value for e in pydicom.dcmread(file)})[0]
        )
        file.write_bytes(buffer.getvalue())
    assert_volumes_equal(read_dicom(tmp_path), CT)


def test_scouts_reports_reformats_copies_and_stray_files_are_ignored(tmp_path):
    write_series(tmp_path / "a/b", CT)
    shutil.copytree(tmp_path / "a/b", tmp_path / "copy")
    other = Volume(HU_KJI // 2, CT.ijk_to_mm)
    write_series(tmp_path, other, SeriesNumber=1, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_series(tmp_path, other, SeriesNumber=5, ImageType=["DERIVED", "SECONDARY", "MPR"])
    write_series(tmp_path, other, SeriesNumber=9, SOPClassUID=uid.SecondaryCaptureImageStorage)
    (tmp_path / "viewer.exe").write_bytes(b"MZ" * 200)
    (tmp_path / "DICOMDIR").write_bytes(bytes(128) + b"DICM")
    assert_volumes_equal(read_dicom(tmp_path), CT)
    assert_volumes_equal(read_dicom(tmp_path / "DICOMDIR"), CT)
    assert_volumes_equal(read_dicom(tmp_path, "5"), other)


@pytest.mark.parametrize(("number", "choice"), [(3, "3"), (2, "2.2")])
def test_several_series_are_listed_and_one_can_be_chosen(tmp_path, number, choice):
    write_series(tmp_path / "a", CT, SeriesInstanceUID="1.1")
    write_series(tmp_path / "b", RAMP, SeriesInstanceUID="1.2", SeriesNumber=number)
    with pytest.raises(InputError, match=rf"1.2 mm apart.*; {choice}: 40 axial .*--series"):
        read_dicom(tmp_path)
    with pytest.raises(InputError, match="no CT series 7"):
        read_dicom(tmp_path, "7")
    assert_volumes_equal(read_dicom(tmp_path, choice), RAMP)


@pytest.mark.parametrize("compression", [None, "rle"])
def test_enhanced_multi_frame_file_is_read(tmp_path, compression):
    files = write_series(tmp_path / "classic", CT, tilt_degrees=10)[::-1]
    slices = [pydicom.dcmread(file) for file in files]
    multi_frame = pydicom.dcmread(files[0])
    multi_frame.SOPClassUID = multi_frame.file_meta.MediaStorageSOPClassUID = (
        uid.EnhancedCTImageStorage
    )
    multi_frame.NumberOfFrames, multi_frame.PixelData = (
        len(slices),
        b"".join(s.PixelData for s in slices),
    )
    multi_frame.SharedFunctionalGroupsSequence = create_sequence(
        PlaneOrientationSequence=create_sequence(
            ImageOrientationPatient=multi_frame.ImageOrientationPatient
        ),
        PixelMeasuresSequence=create_sequence(PixelSpacing=multi_frame.PixelSpacing),
    )
    multi_frame.PerFrameFunctionalGroupsSequence = [
        create_sequence(
            PlanePositionSequence=create_sequence(ImagePositionPatient=each.ImagePositionPatient),
            PixelValueTransformationSequence=create_sequence(
                RescaleSlope=1, RescaleIntercept=-1024
            ),
        )[0]
        for each in slices
    ]
    del (
        multi_frame.ImagePositionPatient,
        multi_frame.ImageOrientationPatient,
        multi_frame.PixelSpacing,
    )
    del multi_frame.RescaleSlope, multi_frame.RescaleIntercept
    if compression:
        multi_frame.compress(uid.RLELossless)
    multi_frame.save_as(tmp_path / "whole.dcm")
    assert_volumes_equal(read_dicom(tmp_path / "whole.dcm"), apply_gantry_tilt(CT, 10))


@pytest.mark.parametrize("missing_indices", [[17], [k for k in range(13, 39) if k % 3]])
def test_one_missing_thin_slice_or_a_spacing_change_is_interpolated(tmp_path, missing_indices):
    files = write_series(tmp_path, RAMP)
    for k in missing_indices:
        files[k].unlink()
    assert_volumes_equal(read_dicom(tmp_path), RAMP)


def test_consecutive_missing_slices_are_rejected(tmp_path):
    for file in write_series(tmp_path, RAMP)[20:24]:
        file.unlink()
    with pytest.raises(InputError, match="gap of 5 mm after slice 20"):
        read_dicom(tmp_path)


def write_faulty_series(directory, fault):
    files = write_series(directory, CT, compression="jpeg" if fault == "jpeg" else None)
    if fault == "patients":
        write_series(directory, CT, SeriesNumber=3, PatientID="7731905b")
    elif fault == "series":
        write_series(directory, CT, SeriesNumber=3)
    elif fault == "MR":
        write_series(directory, CT, SOPClassUID=uid.MRImageStorage)
    elif fault == "slice":
        return files[0]
    else:
        files[4].write_bytes(files[4].read_bytes()[:-1500])
    return directory


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("patients", "mixes 2 patients"),
        ("series", "several CT series"),
        ("MR", "MR images"),
        ("slice", "give its directory"),
        ("short", "slice 5 of 12 is damaged"),
        ("jpeg", "slice 5 of 12 is damaged"),
    ],
)
def test_error_is_one_line_without_patient_identifiers(tmp_path, capfd, caplog, fault, cause):
    path = write_faulty_series(tmp_path, fault)
    caplog.clear()
    with caplog.at_level(logging.DEBUG), pytest.raises(InputError, match=cause) as caught:
        read_bone_values(path)
    assert "\n" not in str(caught.value)
    assert not any(
        text in "".join(traceback.format_exception(caught.value)) for text in IDENTIFYING_STRINGS
    )
    assert capfd.readouterr() == ("", "")
    assert not caplog.text


@pytest.mark.parametrize("length", [140, 400, 700])
def test_truncated_last_slice_is_rejected(tmp_path, length):
    files = write_series(tmp_path, CT)
    last = max(files, key=lambda file: pydicom.dcmread(file).ImagePositionPatient[2])
    last.write_bytes(last.read_bytes()[:length])
    with pytest.raises(InputError, match="damaged"):
        read_dicom(tmp_path)


@pytest.mark.parametrize("compression", [None, "jpeg", "jpeg2000", "rle"])
def test_slice_with_truncated_pixel_data_is_rejected(tmp_path, compression):
    file = write_series(tmp_path, CT, compression=compression)[4]
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(InputError, match="slice 5 of 12 is damaged"):
        read_dicom(tmp_path)


def test_slices_with_one_uid_are_all_read(tmp_path):
    write_series(tmp_path, CT, SOPInstanceUID="1.2.3")
    assert_volumes_equal(read_dicom(tmp_path), CT)


def write_second_pass(directory, first, shift_mm, count=40, **fields):
    """Add slices to the series of RAMP, with other values, so that any mixing shows."""
    shifted = Volume(RAMP.array_kji[:count] + 5, build_affine(np.eye(3), (0, 0, first + shift_mm)))
    write_series(directory / "a", RAMP, SeriesInstanceUID="1.1", AcquisitionNumber=1)
    write_series(directory / "b", shifted, SeriesInstanceUID="1.1", **fields)
    return shifted


@pytest.mark.parametrize(("first", "shift_mm", "count"), [(0, 0, 40), (0, 0.5, 40), (20, 0, 12)])
def test_repeated_acquisition_is_a_separate_series(tmp_path, first, shift_mm, count):
    second = write_second_pass(tmp_path, first, shift_mm, count, AcquisitionNumber=2)
    with pytest.raises(InputError, match="several CT series"):
        read_dicom(tmp_path)
    assert_volumes_equal(read_dicom(tmp_path, "2.1"), RAMP)
    assert_volumes_equal(read_dicom(tmp_path, "2.2"), second)


def test_overlapping_acquisitions_are_concatenated(tmp_path):
    second = write_second_pass(tmp_path, 34, 0, 30, AcquisitionNumber=2)
    joined_kji = np.r_[RAMP.array_kji, second.array_kji[6:]]
    assert_volumes_equal(read_dicom(tmp_path), Volume(joined_kji, RAMP.ijk_to_mm))


@pytest.mark.parametrize("slices_per_rotation", [1, 4, 8])
def test_sequential_passes_are_split_by_acquisition_order(tmp_path, slices_per_rotation):
    passes = [RAMP, Volume(RAMP.array_kji + 5, RAMP.ijk_to_mm)]
    files = [
        file
        for n, each in enumerate(passes)
        for file in write_series(tmp_path / str(n), each, SeriesInstanceUID="1.1")
    ]
    for n, file in enumerate(files):
        dataset = pydicom.dcmread(file)
        dataset.AcquisitionNumber = 1 + n // slices_per_rotation
        dataset.save_as(file)
    for n, each in enumerate(passes, 1):
        assert_volumes_equal(read_dicom(tmp_path, f"2.{n}"), each)


def test_acquisition_may_start_within_a_step_of_the_last(tmp_path):
    second = write_second_pass(tmp_path, 39, 0.5, 30, AcquisitionNumber=2)
    assert (read_dicom(tmp_path).array_kji[40] < second.array_kji[1] + 1).all()


def test_indistinguishable_scans_are_rejected_but_duplicate_exports_are_not(tmp_path):
    write_second_pass(tmp_path, 0, 0, AcquisitionNumber=1)
    with pytest.raises(InputError, match="two different scans"):
        read_dicom(tmp_path)
    write_series(tmp_path / "b", RAMP, SeriesInstanceUID="1.1", AcquisitionNumber=1)
    assert_volumes_equal(read_dicom(tmp_path), RAMP)


def test_few_slices_with_another_field_of_view_are_not_dropped(tmp_path):
    write_second_pass(tmp_path, 40, 0, 5, PixelSpacing=[0.8, 0.8])
    with pytest.raises(InputError, match="field of view for 5 slices"):
        read_dicom(tmp_path)


@pytest.mark.parametrize("content", [b"", bytes(3000)])
def test_blank_files_count_as_damaged(tmp_path, content):
    files = write_series(tmp_path, RAMP)
    (tmp_path / "LOCKFILE").touch()
    for file in files[-10:]:
        file.write_bytes(content)
    with pytest.raises(InputError, match="10 damaged files"):
        read_dicom(tmp_path)


def test_adjacent_gaps_are_not_a_spacing_change(tmp_path):
    files = write_series(tmp_path, RAMP)
    for file in files[10:16] + files[17:23]:
        file.unlink()
    with pytest.raises(InputError, match="gap of 7 mm"):
        read_dicom(tmp_path)


def test_derived_series_of_another_study_is_listed(tmp_path):
    write_series(tmp_path, CT, StudyDate="20240501")
    later = {"StudyDate": "20240502", "StudyInstanceUID": "1.0", "ImageType": ["DERIVED", "MPR"]}
    write_series(tmp_path, CT, SeriesNumber=1, **later)
    with pytest.raises(InputError, match=r"1: .*derived, of study 2 by date; 2: .*study 1 by"):
        read_dicom(tmp_path)


@pytest.mark.parametrize("compression", [None, "jpeg"])
def test_padding_is_air_and_not_metal(tmp_path, compression):
    padded_kji, plain_kji = HU_KJI.copy(), HU_KJI.copy()
    padded_kji[:, :3], plain_kji[:, :3] = 4095 - 1024, -1024
    for file in write_series(tmp_path, Volume(padded_kji, CT.ijk_to_mm), compression=compression):
        dataset = pydicom.dcmread(file)
        dataset.add_new("PixelPaddingValue", "US", 4095)
        dataset.save_as(file)
    assert_volumes_equal(read_dicom(tmp_path), Volume(plain_kji, CT.ijk_to_mm))


def edit_files(files, deleted_keywords=(), **fields):
    for file in files:
        dataset = pydicom.dcmread(file)
        dataset.update(fields)
        for keyword in deleted_keywords:
            delattr(dataset, keyword)
        dataset.save_as(file)


@pytest.mark.parametrize("compression", [None, "jpeg", "jpeg2000", "rle"])
def test_zero_slice_spacing_and_monochrome1_change_nothing(tmp_path, compression):
    files = write_series(tmp_path, CT, compression=compression)
    edit_files(files, SpacingBetweenSlices=0, PhotometricInterpretation="MONOCHROME1")
    assert_volumes_equal(read_dicom(tmp_path), CT)


def test_signed_twelve_bit_values_survive_decompression(tmp_path):
    for k, file in enumerate(write_series(tmp_path, CT)):
        dataset = pydicom.dcmread(file)
        dataset.update({"PixelRepresentation": 1, "BitsStored": 12, "HighBit": 11})
        dataset.RescaleIntercept, dataset.PixelData = 1000, (HU_KJI[k] - 1000).tobytes()
        dataset.compress(uid.RLELossless)
        dataset.save_as(file)
    assert_volumes_equal(read_dicom(tmp_path), CT)


def write_multi_frame_file(directory, compression=None, **fields):
    """Write CT as one file of the plain CT class, which positions only its first frame."""
    slices = [pydicom.dcmread(file) for file in write_series(directory / "classic", CT)]
    dataset = slices[0]
    dataset.PixelData = b"".join(each.PixelData for each in slices)
    dataset.update({"NumberOfFrames": len(slices), **fields})
    if compression:
        dataset.compress(compression)
    dataset.save_as(directory / "whole.dcm")
    return directory / "whole.dcm"


@pytest.mark.parametrize("compression", [None, uid.RLELossless])
@pytest.mark.parametrize(
    "fields", [{"SpacingBetweenSlices": 1.25}, {"SliceLocationVector": list(np.arange(12) * 1.25)}]
)
def test_multi_frame_file_of_plain_ct_class_is_read(tmp_path, compression, fields):
    assert_volumes_equal(read_dicom(write_multi_frame_file(tmp_path, compression, **fields)), CT)


def test_slice_thickness_is_not_taken_for_the_spacing_of_frames(tmp_path):
    path = write_multi_frame_file(tmp_path, SliceThickness=2.5)
    with pytest.raises(InputError, match=r"SpacingBetweenSlices.*--spacing"):
        read_dicom(path)
    assert_volumes_equal(read_dicom(path, stated=StatedGeometry((0.5, 0.7, 1.25))), CT)


@pytest.mark.parametrize(
    "keyword", ["PixelSpacing", "ImageOrientationPatient", "ImagePositionPatient"]
)
def test_missing_geometry_field_is_named_and_can_be_stated(tmp_path, keyword):
    for number, file in enumerate(write_series(tmp_path, CT)):
        edit_files([file], [keyword], InstanceNumber=number)
    with pytest.raises(InputError, match=rf"\({keyword}\).*state that with --"):
        read_dicom(tmp_path)
    actual = read_dicom(tmp_path, stated=StatedGeometry((0.5, 0.7, 1.25), "LPS"))
    np.testing.assert_array_equal(actual.array_kji, HU_KJI)
    np.testing.assert_allclose(actual.ijk_to_mm[:3, :3], CT.ijk_to_mm[:3, :3])
    assert keyword in " ".join(actual.notes)


def test_cone_beam_class_is_read(tmp_path):
    write_series(tmp_path, CT, SOPClassUID=uid.XRay3DCraniofacialImageStorage, Modality="DX")
    assert_volumes_equal(read_dicom(tmp_path), CT)


@pytest.mark.parametrize("compression", [None, "jpeg"])
def test_files_that_begin_with_group_2_are_read(tmp_path, compression):
    for file in write_series(tmp_path, CT, compression=compression):
        file.write_bytes(file.read_bytes()[132:])
    assert_volumes_equal(read_dicom(tmp_path), CT)


@pytest.mark.parametrize(
    "fields",
    [
        {"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"]},
        {"ImageType": ["DERIVED", "SECONDARY"]},
        {"SamplesPerPixel": 3},
        {"Rows": 20},
    ],
)
def test_screen_capture_inside_series_is_ignored_but_unpositioned_slice_is_not(tmp_path, fields):
    files = write_series(tmp_path, CT)
    capture = shutil.copy(files[0], tmp_path / "capture")
    edit_files([capture], ["ImagePositionPatient"], PatientName="Q. Zzyzx", **fields)
    assert_volumes_equal(read_dicom(tmp_path), CT)
    edit_files(files[-1:], ["ImagePositionPatient"])
    with pytest.raises(InputError, match="1 damaged files"):
        read_dicom(tmp_path)


def test_report_with_another_spelling_of_the_name_is_ignored(tmp_path):
    write_series(tmp_path, CT)
    report_fields = {"SOPClassUID": uid.BasicTextSRStorage, "PatientName": "Quentin Zzyzx"}
    write_series(tmp_path, CT, SeriesNumber=9, **report_fields)
    assert_volumes_equal(read_dicom(tmp_path), CT)


def test_structure_set_is_not_called_mr(tmp_path):
    write_series(tmp_path, CT, SOPClassUID=uid.RTStructureSetStorage)
    with pytest.raises(InputError, match="holds an RT structure set but no images"):
        read_dicom(tmp_path)


def test_mr_series_is_read_on_request_without_clipping(tmp_path):
    bright = Volume(HU_KJI + np.float32(40_000), CT.ijk_to_mm)
    write_series(tmp_path, bright, SOPClassUID=uid.MRImageStorage)
    assert_volumes_equal(read_dicom(tmp_path, as_float=True, modalities=("CT", "MR")), bright)


def write_reconstructions(directory, **bone_fields):
    """Write series 2, 3 and 4: soft at 1 mm, bone at 2 mm, and bone at 1 mm."""
    thick = Volume(RAMP.array_kji[::2], np.diag([1.0, 1, 2, 1]))
    bone = Volume(RAMP.array_kji + 5, RAMP.ijk_to_mm)
    shared = {"FrameOfReferenceUID": "1.5", "AcquisitionTime": "101500", "AcquisitionNumber": 1}
    write_series(directory, RAMP, SeriesNumber=2, ConvolutionKernel="H30s", **shared)
    write_series(directory, thick, SeriesNumber=3, ConvolutionKernel="BONEPLUS", **shared)
    fields = {"ConvolutionKernel": ["Hr64h", "3"]} | shared | bone_fields
    return bone, write_series(directory, bone, SeriesNumber=4, **fields)


def test_thinnest_bone_series_of_one_scan_is_chosen_and_noted(tmp_path):
    bone, files = write_reconstructions(tmp_path)
    actual = read_dicom(tmp_path)
    assert_volumes_equal(actual, bone)
    assert "series 4 was chosen" in actual.notes[0] and "Hr64h (bone)" in actual.notes[0]
    assert not read_dicom(tmp_path, "2").notes
    for file in files[20:]:  # it now covers half of the scan
        file.unlink()
    with pytest.raises(InputError, match=r"2: .*extent 8 x 8 x 39 mm; .*4: .*8 x 8 x 19 mm"):
        read_dicom(tmp_path)


@pytest.mark.parametrize(
    ("fields", "description"),
    [
        ({"ContrastBolusAgent": "Zzyzx's iodine"}, r"Hr64h \(bone\), with contrast"),
        ({"AcquisitionTime": "103000"}, "kernel H30s, no contrast"),
        ({"FrameOfReferenceUID": "1.6", "ConvolutionKernel": "Zzyzx"}, "unknown kernel"),
    ],
)
def test_series_of_different_scans_are_listed_with_what_differs(tmp_path, fields, description):
    write_reconstructions(tmp_path, **fields)
    with pytest.raises(InputError, match=description) as caught:
        read_dicom(tmp_path)
    assert "Zzyzx" not in str(caught.value)


def test_lossy_compression_is_noted(tmp_path):
    files = write_series(tmp_path, CT, compression="jpeg2000")
    assert not read_dicom(tmp_path).notes
    edit_files(files, LossyImageCompression="01")
    assert "lossy compression" in read_dicom(tmp_path).notes[0]
