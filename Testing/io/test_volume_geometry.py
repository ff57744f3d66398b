"""A volume's voxel size and orientation come from its header or from the user, never a default."""

from itertools import product

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK
from scipy.spatial.transform import Rotation

from cranioshape.geometry.transforms import build_affine
from cranioshape.io.annotated import get_reader_notes
from cranioshape.io.bones import read_bone_values
from cranioshape.io.files import RAS_TO_LPS
from cranioshape.io.segments import read_segment
from cranioshape.io.volumes import read_volume
from cranioshape.schema.errors import InputError
from cranioshape.schema.settings import StatedGeometry

ARRAY_IJK = (np.random.default_rng(0).random((15, 12, 9)) > 0.6).astype(np.uint8)
SPACING_MM = (0.5, 0.7, 1.25)
AXES_MM = np.diag(SPACING_MM)
ALIGNED = build_affine(AXES_MM)
OBLIQUE = build_affine(Rotation.from_rotvec([0.1, 0.2, 0.05]).as_matrix() @ AXES_MM, [-20, 35, 7])
IDENTITY_TEXT, SPACING_TEXT = "1 0 0 0 1 0 0 0 1", "0.5 0.7 1.25"


def write_nrrd(directory, **fields):
    header = {name.replace("_", " "): value for name, value in fields.items()}
    nrrd.write(str(directory / "a.nrrd"), ARRAY_IJK, header)
    return directory / "a.nrrd"


def write_metaimage(directory, **fields):
    lines = {"NDims": 3, "DimSize": "15 12 9", **fields, "ElementType": "MET_UCHAR"}
    text = "".join(f"{name} = {value}\n" for name, value in lines.items())
    (directory / "a.mha").write_bytes(
        f"{text}ElementDataFile = LOCAL\n".encode() + ARRAY_IJK.tobytes("F")
    )
    return directory / "a.mha"


def write_nifti(directory, pixdim=SPACING_MM, qform=None, sform=None, codes=(1, 1)):
    header = nibabel.Nifti1Header()
    header.set_data_shape(ARRAY_IJK.shape)
    header.set_data_dtype(np.uint8)
    if qform is not None:
        header.set_qform(RAS_TO_LPS @ qform, codes[0])
    if sform is not None:
        header.set_sform(RAS_TO_LPS @ sform, codes[1])
    header["pixdim"][1:4], header["vox_offset"] = pixdim, 352
    (directory / "a.nii").write_bytes(header.binaryblock + bytes(4) + ARRAY_IJK.tobytes("F"))
    return directory / "a.nii"


def read_itk_affine(path):
    image = SimpleITK.ReadImage(str(path))
    axes = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    return build_affine(axes, image.GetOrigin())


LPS_FIELDS = {"space": "LPS", "space_directions": AXES_MM}
LAI_FIELDS = {"ElementSpacing": SPACING_TEXT, "AnatomicalOrientation": "LAI"}
WITHOUT_SPACING = {
    "ElementSpacing": (write_metaimage, {"TransformMatrix": IDENTITY_TEXT}),
    "pixdim": (write_nifti, {"pixdim": (0.5, 0, 1.25), "qform": ALIGNED}),
    "in the sform": (write_nifti, {"pixdim": (1, 1, 1), "sform": ALIGNED}),
    "in spacings": (write_nrrd, LPS_FIELDS | {"spacings": [1, 1, 1]}),
    "space units": (write_nrrd, LPS_FIELDS | {"space_units": ["pixel"] * 3}),
}
WITHOUT_ORIENTATION = {
    "qform_code": (write_nifti, {}),
    "space directions": (write_nrrd, {"spacings": SPACING_MM}),
    "space is missing": (write_nrrd, {"space_dimension": 3, "space_directions": AXES_MM}),
    "not anatomical": (write_nrrd, {"space": "3D-left-handed", "space_directions": AXES_MM}),
    "TransformMatrix": (write_metaimage, LAI_FIELDS),
    "LAI in Anatomical": (write_metaimage, LAI_FIELDS | {"TransformMatrix": IDENTITY_TEXT}),
}


@pytest.mark.parametrize("field_name", WITHOUT_SPACING)
def test_unknown_voxel_size_is_refused_until_stated(tmp_path, field_name):
    write, fields = WITHOUT_SPACING[field_name]
    path = write(tmp_path, **fields)
    with pytest.raises(InputError, match=f"{field_name}.*--spacing I J K, in mm$"):
        read_volume(path, StatedGeometry(orientation="LPS"))
    volume = read_volume(path, StatedGeometry(SPACING_MM))
    np.testing.assert_allclose(volume.ijk_to_mm, ALIGNED, atol=1e-6)
    assert "stated as 0.5 x 0.7 x 1.25 mm" in volume.notes[0]


@pytest.mark.parametrize("field_name", WITHOUT_ORIENTATION)
def test_unknown_orientation_is_refused_until_stated(tmp_path, field_name):
    write, fields = WITHOUT_ORIENTATION[field_name]
    path = write(tmp_path, **fields)
    with pytest.raises(InputError, match=f"{field_name}.*state that with --orientation"):
        read_volume(path)
    mask = read_bone_values(path, stated=StatedGeometry(orientation="asr"))
    expected_axes_mm = [[0, 0, -1.25], [-0.5, 0, 0], [0, 0.7, 0]]
    np.testing.assert_allclose(mask.ijk_to_mm[:3, :3], expected_axes_mm, atol=1e-6)
    assert "stated as ASR" in get_reader_notes(mask)[0]


def test_stated_geometry_overrides_header_and_keeps_obliquity(tmp_path):
    fields = {"space_directions": OBLIQUE[:3, :3].T, "space_origin": OBLIQUE[:3, 3]}
    path = write_nrrd(tmp_path, space="LPS", **fields)
    actual = read_segment(path, stated=StatedGeometry(2 * np.array(SPACING_MM), "RAS")).ijk_to_mm
    np.testing.assert_allclose(actual, RAS_TO_LPS @ OBLIQUE @ np.diag([2, 2, 2, 1]))


@pytest.mark.parametrize(
    "arguments", [(0,), (np.nan,), ((1, 2),), ("x",), (None, "LRS"), (None, "LP"), (None, "")]
)
def test_invalid_statement_is_refused(arguments):
    with pytest.raises(InputError, match="must be"):
        StatedGeometry(*arguments)


@pytest.mark.parametrize(
    "space",
    [
        "right anterior superior",
        "RightAnteriorSuperior",
        "RAS",
        "scanner-xyz",
    ],
)
def test_every_spelling_of_nrrd_space_is_read_as_in_itk(tmp_path, space):
    fields = {"space_directions": OBLIQUE[:3, :3].T, "space_origin": OBLIQUE[:3, 3]}
    path = write_nrrd(tmp_path, space=space, **fields)
    np.testing.assert_allclose(read_volume(path).ijk_to_mm, read_itk_affine(path), atol=1e-6)


def test_left_handed_anatomical_space_is_converted_to_lps(tmp_path):
    path = write_nrrd(tmp_path, space="left anterior superior", space_directions=AXES_MM)
    np.testing.assert_allclose(read_volume(path).ijk_to_mm, np.diag([1, -1, 1, 1]) @ ALIGNED)


@pytest.mark.parametrize("codes", list(product([1, 2], [1, 2, 4])))
@pytest.mark.parametrize("change", [build_affine(np.eye(3), [9, 0, 0]), np.diag([-1.0, 1, 1, 1])])
def test_conflict_of_sform_and_qform_is_settled_as_in_itk_and_noted(tmp_path, codes, change):
    path = write_nifti(tmp_path, qform=OBLIQUE, sform=change @ OBLIQUE, codes=codes)
    volume = read_volume(path)
    np.testing.assert_allclose(volume.ijk_to_mm, read_itk_affine(path), atol=1e-4)
    assert "sform and qform disagree" in volume.notes[0]
    assert ("mirror images" in volume.notes[0]) == (np.linalg.det(change) < 0)
    assert not read_volume(write_nifti(tmp_path, qform=OBLIQUE, sform=OBLIQUE, codes=codes)).notes


def test_gantry_tilt_in_sform_is_kept_although_qform_cannot_hold_it(tmp_path):
    sheared = OBLIQUE @ build_affine([[1, 0, 0], [0, 1, 0.6], [0, 0, 1]])
    volume = read_volume(write_nifti(tmp_path, qform=OBLIQUE, sform=sheared))
    np.testing.assert_allclose(volume.ijk_to_mm, sheared, atol=1e-4)
    assert "shear" in volume.notes[0]


@pytest.mark.parametrize(
    ("unit", "length_mm"), [("cm", 10), ("Meters", 1000), ("inch", 25.4), ("microns", 1e-3)]
)
def test_unit_of_nrrd_and_metaimage_is_honoured(tmp_path, unit, length_mm):
    fields = {"ElementSize": SPACING_TEXT, "AnatomicalOrientation": "RAI", "Offset": "1 2 3"}
    for path in (
        write_metaimage(tmp_path, DistanceUnits=unit, **fields),
        write_nrrd(tmp_path, **LPS_FIELDS, space_origin=[1, 2, 3], space_units=[unit] * 3),
    ):
        expected = length_mm * build_affine(AXES_MM, [1, 2, 3])[:3]
        np.testing.assert_allclose(read_volume(path).ijk_to_mm[:3], expected)
