"""A spherical head, whose scalp has sunk into a defect by a known depth."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

from cranioshape.geometry.meshing import extract_isosurface
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.implant.host_bone import HostBone
from cranioshape.implant.preform import ImplantPreform
from cranioshape.implant.scalp import locate_skin, measure_scalp
from cranioshape.segmentation.bone import Bone

GRID = Grid.create_centred((110, 110, 110), 1.2).apply_transform(
    build_affine(Rotation.from_rotvec([0, 0, 0.4]).as_matrix())
)
OUTER_MM, SCALP_MM, FLAP_MM, DEFECT_RADIUS_MM = 52.0, 6.0, 44.0, 34.0


@pytest.fixture(scope="module")
def head():
    x, y, z = np.moveaxis(GRID.centres_mm, -1, 0)
    radii_mm, is_defect = np.sqrt(x**2 + y**2 + z**2), (np.hypot(y, z) < DEFECT_RADIUS_MM) & (x > 0)
    shell = np.float32(0.5 + (3 - np.abs(radii_mm - OUTER_MM + 3)) / 1.2).clip(0, 1)
    is_body = (radii_mm < OUTER_MM + SCALP_MM) & (x < FLAP_MM)
    hu_kji = ndimage.gaussian_filter(1035.0 * is_body - 1000 + 1300 * shell * ~is_defect, 0.6)
    hu_kji += 15 * np.random.default_rng(0).standard_normal(hu_kji.shape)
    ct, occupancy = (
        Volume(np.float32(each), GRID.ijk_to_mm) for each in (hu_kji, shell * ~is_defect)
    )
    mesh = extract_isosurface(Volume(shell * is_defect, GRID.ijk_to_mm))
    part = SimpleNamespace(
        mesh=mesh,
        preform=ImplantPreform(mesh, occupancy, np.zeros(3)),
        host_bone=HostBone(occupancy, mesh.vertices),
    )
    is_outer = np.linalg.norm(mesh.vertices, axis=1) > OUTER_MM - 0.2
    return (
        Bone(Volume(occupancy.array_kji > 0.5, GRID.ijk_to_mm), occupancy, ct),
        part,
        SimpleNamespace(face_points_mm=mesh.vertices[is_outer]),
    )


def test_map_gives_the_signed_height_over_a_sunken_flap(head):
    bone, part, measurements = head
    (scalp,) = measure_scalp(locate_skin(bone), [part], [measurements])
    x_mm = measurements.face_points_mm[:, 0]
    is_over_flap = x_mm > FLAP_MM - 1.5
    np.testing.assert_allclose(scalp.face_mm[is_over_flap], x_mm[is_over_flap] - FLAP_MM, atol=0.6)
    assert np.nanmin(scalp.face_mm) < -3
    assert scalp.thickness_beside_mm == pytest.approx(SCALP_MM, abs=0.5)
    assert scalp.vertex_mm[part.mesh.vertices[:, 0].argmax()] == pytest.approx(
        OUTER_MM - FLAP_MM, abs=0.6
    )
    assert np.isnan(
        scalp.vertex_mm[np.linalg.norm(part.mesh.vertices, axis=1) < OUTER_MM - 5.8]
    ).all()


def test_skin_that_the_scan_cuts_off_gives_no_value(head):
    bone, part, measurements = head
    ct = bone.ct.crop((slice(0, 60), slice(0, 110), slice(0, 110)))
    (scalp,) = measure_scalp(
        locate_skin(replace(bone, ct=ct, mask=bone.mask.crop_to_grid(ct.grid))),
        [part],
        [measurements],
    )
    z_mm = measurements.face_points_mm[:, 2]
    assert np.isnan(scalp.face_mm[z_mm > 8]).all()
    assert np.isfinite(scalp.face_mm[z_mm < 0]).all()


def test_label_map_and_dry_skull_have_no_skin(head):
    bone = head[0]
    dry = Volume(2300 * bone.occupancy.array_kji - 1000, GRID.ijk_to_mm)
    assert locate_skin(replace(bone, ct=None)) is None
    assert locate_skin(replace(bone, ct=dry)) is None
    is_solid = np.linalg.norm(GRID.centres_mm, axis=-1) < 30
    solid, ct = (
        Volume(each, GRID.ijk_to_mm)
        for each in (is_solid, 1200 * is_solid + bone.ct.array_kji.clip(max=-970))
    )
    ct.array_kji[is_solid] += bone.ct.array_kji[is_solid] + 1000
    assert locate_skin(Bone(solid, None, ct)) is None
