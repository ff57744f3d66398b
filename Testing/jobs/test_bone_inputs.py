from functools import partial
from pathlib import Path

import nrrd
import numpy as np
import pytest

from cranioshape import Design, InputError
from cranioshape.geometry.volume import Volume
from cranioshape.io.bones import read_bone_values
from cranioshape.io.meshes import write_mesh
from cranioshape.io.volumes import write_mask
from cranioshape.jobs.bone_inputs import list_input_paths, read_inputs
from cranioshape.schema.guide_settings import GuideSettings
from cranioshape.schema.implant_settings import ImplantSettings
from cranioshape.schema.settings import StatedGeometry
from cranioshape.segmentation.bone import segment_bone

MASK = Volume(np.pad(np.ones((4, 5, 6), bool), 2), np.eye(4))


@pytest.mark.parametrize(
    ("fields", "refused_name", "accepted_name", "message"),
    [
        ({"series": "7"}, "a.nrrd", "dicom", "--series applies only"),
        ({"segment": "1"}, "dicom", "a.nrrd", "--segment applies only"),
        ({"threshold_hu": 0.0}, "a.stl", "dicom", "--threshold applies only"),
        ({"geometry": StatedGeometry(1)}, "a.stl", "a.mha", "--spacing or --orientation applies"),
        ({"unit": "cm"}, "a.nii.gz", "a.obj", "--unit applies only"),
    ],
)
def test_option_must_suit_one_input(fields, refused_name, accepted_name, message):
    settings, paths = ImplantSettings(**fields), [Path(refused_name), Path(accepted_name)]
    with pytest.raises(InputError, match=message):
        list_input_paths(paths[:1], settings)
    assert list_input_paths(paths, settings) == paths


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"threshold_hu": np.nan}, "must be finite"),
        ({"design": Design(drainage_spacing_mm=20)}, "give --drainage"),
        ({"design": Design(screw_mm=3)}, "give --holes, --tabs or --auto-screws"),
        ({"design": Design(min_screw_bone_mm=4)}, "give --tabs or --auto-screws"),
        ({"design": Design(edge="onlay", min_thickness_mm=1)}, "An onlay has one thickness"),
        ({"guide": GuideSettings()}, "give --remove"),
        ({"design": Design(thickness_mm=2, min_thickness_mm=3)}, "less than --min-thickness"),
    ],
)
def test_option_that_would_have_no_effect_is_refused(fields, message):
    with pytest.raises(InputError, match=message):
        list_input_paths([Path("a.nrrd")], ImplantSettings(**fields))


def test_threshold_is_refused_for_label_map_and_segment_for_ct():
    path, ct = Path("a.nrrd"), Volume(MASK.array_kji * 1000, np.eye(4))
    with pytest.raises(InputError, match="--threshold cannot apply"):
        read_inputs(path, ImplantSettings(threshold_hu=300), lambda _: MASK)
    with pytest.raises(InputError, match="--segment cannot apply"):
        read_inputs(path, ImplantSettings(segment="1"), lambda _: ct)


@pytest.mark.parametrize(("unit", "expected_mm"), [(None, 10), ("in", 25.4)])
def test_region_mesh_is_scaled_by_the_unit_that_is_stated(
    tmp_path, ellipsoid_mesh, unit, expected_mm
):
    write_mask(bone_path := tmp_path / "bone.nrrd", MASK)
    write_mesh(path := tmp_path / "region.ply", ellipsoid_mesh)
    path.write_bytes(path.read_bytes().replace(b"SPACE=LPS", b"units: cm"))
    settings = ImplantSettings(remove=str(path), unit=unit)
    assert list_input_paths([bone_path], settings) == [bone_path, path]
    region = read_inputs(bone_path, settings, read_bone_values).removal_region
    np.testing.assert_allclose(region.vertices, expected_mm * ellipsoid_mesh.vertices, rtol=1e-5)


def test_stated_geometry_is_reported_and_applies_to_volumes_of_the_bones_shape(tmp_path):
    bone_path, geometry = tmp_path / "bone.nrrd", StatedGeometry(2, "RAS")
    nrrd.write(str(bone_path), MASK.array_kji.astype(np.uint8), index_order="C")
    other_path = str(tmp_path / "other.nrrd")
    write_mask(Path(other_path), MASK.pad(1))
    settings = ImplantSettings(geometry=geometry, remove="1", reference=other_path)
    inputs = read_inputs(bone_path, settings, partial(read_bone_values, stated=geometry))
    for volume in (inputs.bone, inputs.removal_region):
        np.testing.assert_allclose(volume.ijk_to_mm, np.diag([-2, -2, 2, 1]))
    np.testing.assert_allclose(inputs.reference.ijk_to_mm, MASK.pad(1).ijk_to_mm)
    messages = " ".join(note.message for note in segment_bone(inputs.bone).notes)
    assert "stated as 2 x 2 x 2 mm" in messages and "stated as RAS" in messages
    settings = ImplantSettings(geometry=geometry, fill=other_path)
    with pytest.raises(InputError, match="cannot apply to the region to fill"):
        read_inputs(bone_path, settings, partial(read_bone_values, stated=geometry))
