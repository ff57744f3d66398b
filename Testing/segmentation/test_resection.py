import numpy as np
import pytest
import trimesh
from scipy import ndimage

from cranioshape.geometry.mesh import Mesh, concatenate_meshes
from cranioshape.geometry.overlap import compute_dice
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.io.meshes import write_mesh
from cranioshape.io.volumes import write_mask
from cranioshape.jobs.bone_inputs import read_region
from cranioshape.schema.bone_annotations import (
    ChangeCode,
)
from cranioshape.schema.errors import InputError
from cranioshape.schema.implant_inputs import Box, ClosedCurve, CuttingPlanes
from cranioshape.segmentation.bone import Bone
from cranioshape.segmentation.findings import Findings
from cranioshape.segmentation.markup_regions import cut_along_curve, cut_along_planes
from cranioshape.segmentation.resection import is_on_other_jaw, plan_cut, resect_region

GRID = Grid.create_centred((110, 110, 110), 1.5).apply_transform(
    build_affine([[1, 0, 0], [0, 1, 0], [0, 0.25, 1]])
)
POINTS = GRID.to_positions_mm(np.moveaxis(np.indices(GRID.shape_kji), 0, -1))
X, Y, Z = np.moveaxis(POINTS, -1, 0)
RADIUS = np.linalg.norm(POINTS, axis=-1)
SHELL = np.abs(RADIUS - 70) < 4
# Half a ring, open to the back.
JAW = (np.hypot(np.hypot(X, Y) - 45, Z) < 8) & (Y < 10)


def to_volume(array_kji):
    return Volume(array_kji, GRID.ijk_to_mm)


def create_ball(centre_mm, radius_mm):
    sphere = trimesh.creation.icosphere(3, radius_mm)
    return Mesh(np.array(sphere.vertices) + centre_mm, np.array(sphere.faces))


@pytest.mark.parametrize("margin_mm", [0, 8])
@pytest.mark.parametrize("form", ["mesh", "mask on another grid"])
def test_region_and_its_margin_are_removed(form, margin_mm):
    region = create_ball([0, 0, 70], 12)
    if form != "mesh":
        inside = np.linalg.norm(np.indices((49, 49, 49)) - 24, axis=0) <= 24
        region = Volume(inside, build_affine(np.eye(3) / 2, [-12, -12, 58]))
    remaining_kji = resect_region(Bone(to_volume(SHELL)), region, margin_mm).mask.array_kji
    beyond_mm = np.linalg.norm(POINTS - [0, 0, 70], axis=-1) - 12 - margin_mm
    assert not remaining_kji[beyond_mm < -1].any()
    np.testing.assert_array_equal(remaining_kji[beyond_mm > 0.5], SHELL[beyond_mm > 0.5])


def test_nothing_of_removed_bone_is_left_in_occupancy():
    tumour = np.linalg.norm(POINTS - [0, 0, 72], axis=-1) < 12
    results = []
    for bone_kji in (SHELL & ~tumour, SHELL | tumour):
        halo = ndimage.maximum_filter(bone_kji | SHELL, 3)
        occupancy = np.where(bone_kji | SHELL, 1, 0.3 * halo).astype(np.float32)
        results.append(
            resect_region(
                Bone(to_volume(occupancy > 0.5), to_volume(occupancy)), to_volume(tumour), 0
            )
        )
    far = ~ndimage.maximum_filter(results[1].mask.array_kji, 3)
    assert not results[1].occupancy.array_kji[far].any()
    np.testing.assert_array_equal(results[0].mask.array_kji, results[1].mask.array_kji)
    np.testing.assert_array_equal(results[1].occupancy.array_kji > 0.5, results[1].mask.array_kji)


def test_small_fragment_is_dropped_and_reported_but_large_one_remains():
    off_axis = np.hypot(X, Y)
    for island_mm, fragment_count in ((2.5, 1), (10, 0)):
        ring = (off_axis > island_mm) & (off_axis < 20) & (Z > 0)
        bone = resect_region(Bone(to_volume(SHELL)), to_volume(ring), 0)
        assert [change.code for change in bone.changes] == [
            ChangeCode.RESECTION_FRAGMENT
        ] * fragment_count
        assert ndimage.label(bone.mask.array_kji)[1] == 2 - fragment_count


@pytest.mark.parametrize(
    ("region", "cause"),
    [
        (create_ball([0, 0, 0], 10), "misses the bone"),
        (create_ball([900, 0, 0], 10), "misses the bone"),
        (create_ball([0, 0, 0], 100), "all of the bone"),
        (to_volume(RADIUS < 0), "is empty"),
    ],
)
def test_region_that_removes_nothing_or_everything_is_refused(region, cause):
    with pytest.raises(InputError, match=cause):
        resect_region(Bone(to_volume(SHELL)), region, 0)


@pytest.mark.parametrize("radius_mm", [12, 55])
@pytest.mark.parametrize("orientation", [1, -1])
def test_curve_selects_full_thickness_on_its_own_side(radius_mm, orientation):
    angles = orientation * np.linspace(0, 2 * np.pi, 40, endpoint=False)
    height_mm = np.sqrt(74**2 - radius_mm**2)
    curve = np.c_[np.full(40, height_mm), radius_mm * np.cos(angles), radius_mm * np.sin(angles)]
    region = cut_along_curve(Bone(to_volume(SHELL)), curve)[0].crop_to_grid(GRID).array_kji
    assert compute_dice(region, SHELL & (RADIUS * height_mm / 74 < X)) > 0.97


def test_curve_off_bone_or_along_line_is_refused():
    with pytest.raises(InputError, match="does not lie on the bone"):
        cut_along_curve(Bone(to_volume(SHELL)), [[200, 0, 0], [200, 20, 0], [200, 0, 20]])
    with pytest.raises(InputError, match="encloses nothing"):
        cut_along_curve(Bone(to_volume(SHELL)), [[74, 0, 0], [74, 5, 0], [74, 9, 0]])


@pytest.mark.parametrize("signs", [(1, 1), (1, -1), (-1, 1), (-1, -1)])
def test_two_planes_select_bone_between_them_on_one_side_only(signs):
    planes = [([44, -10, 0], [0, signs[0], 0]), ([28, -33, 0], [0, signs[1], 0])]
    region = cut_along_planes(Bone(to_volume(JAW)), planes)[0].crop_to_grid(GRID).array_kji
    np.testing.assert_array_equal(region, JAW & (X > 0) & (Y < -10) & (Y > -33))


@pytest.mark.parametrize("sign", [1, -1])
def test_one_plane_selects_smaller_fragment(sign):
    region = cut_along_planes(Bone(to_volume(JAW)), [([-44, -10, 0], [0, sign, 0])])[0]
    np.testing.assert_array_equal(region.crop_to_grid(GRID).array_kji, JAW & (X < 0) & (Y > -10))


@pytest.mark.parametrize("y_mm", [-40, -38], ids=["sides joined", "sides apart"])
def test_plane_through_both_sides_is_refused(y_mm):
    planes = [([10, y_mm, 0], [0, 1, 0]), ([40, -22, 0], [0, 1, 0])]
    with pytest.raises(InputError, match="not between the two"):
        cut_along_planes(Bone(to_volume(JAW)), planes)


def test_piece_around_chin_may_pass_behind_a_plane():
    planes = [([28, -35, 0], [0.8, 0.6, 0]), ([-45, 3, 0], [0, 1, 0])]
    points_mm = cut_along_planes(Bone(to_volume(JAW)), planes)[0].get_foreground_points_mm()
    assert (points_mm[:, 0].min(), points_mm[:, 1].max()) == pytest.approx((-52, 3), abs=1.5)


@pytest.mark.parametrize(("centre_mm", "expected"), [((45, 0, 0), True), ((0, 0, 70), False)])
def test_region_on_other_jaw_is_recognised(centre_mm, expected):
    skull = Bone(to_volume(SHELL), findings=Findings(other_jaw_mm=POINTS[JAW]))
    regions = [
        create_ball(centre_mm, 12),
        to_volume(np.linalg.norm(POINTS - centre_mm, axis=-1) < 12),
        Box(np.linalg.inv(build_affine(12 * np.eye(3), centre_mm))),
        CuttingPlanes(np.array([[centre_mm, (0.0, 1, 0)]])),
        ClosedCurve(centre_mm + 6 * np.eye(3)),
    ]
    assert [is_on_other_jaw(skull, region) for region in regions] == [expected] * len(regions)
    assert not is_on_other_jaw(skull, create_ball((58, 0, 0), 18))  # takes both bones
    assert not is_on_other_jaw(Bone(skull.mask), regions[0])


def test_plane_that_cuts_nothing_off_is_refused():
    ring = np.hypot(np.hypot(X, Y) - 45, Z) < 8
    with pytest.raises(InputError, match="does not cut the bone in two"):
        cut_along_planes(Bone(to_volume(ring)), [([45, 0, 0], [0, 1, 0])])
    with pytest.raises(InputError, match="misses the bone"):
        cut_along_planes(Bone(to_volume(JAW)), [([0, 0, 40], [0, 0, 1])])


def test_region_is_file_files_segment_or_segment_of_bones_file(tmp_path, ellipsoid_mesh):
    labels = tmp_path / "labels.nrrd"
    write_mask(labels, Volume(np.array([[[0, 1, 4, 4]]]), np.eye(4)))
    write_mesh(tmp_path / "ellipsoid.stl", ellipsoid_mesh)
    assert read_region("4", labels).array_kji.sum() == 2
    assert read_region(f"{labels}:1", tmp_path).array_kji.sum() == 1
    assert read_region(str(tmp_path / "ellipsoid.stl"), labels).weld_vertices().is_closed
    with pytest.raises(InputError, match=r"\(1, 4\); choose one with --remove FILE:VALUE"):
        read_region(str(labels), tmp_path)
    with pytest.raises(InputError, match="no mask or mesh file"):
        read_region("tumour", tmp_path)
    with pytest.raises(InputError, match=r"lost\.nrrd: does not exist"):
        read_region("lost.nrrd", labels)


def sample_circle_mm(radius_mm, height_mm):
    angles = np.linspace(0, 2 * np.pi, 90, endpoint=False)
    return np.c_[radius_mm * np.cos(angles), radius_mm * np.sin(angles), np.full(90, height_mm)]


@pytest.mark.parametrize(
    ("form", "margin_mm", "tolerance_mm"),
    [("mesh", 4, 0.1), ("curve", 0, 0.1), ("curve", 4, 0.1), ("mask", 4, 0.3), ("segment", 0, 0.4)],
)
def test_planned_cut_is_exact_between_voxels(form, margin_mm, tolerance_mm):
    is_in_cylinder = (np.hypot(X, Y) < 20) & (Z > 40)
    region = {
        "mesh": create_ball([0, 0, 67], 20),
        "curve": ClosedCurve(sample_circle_mm(20 * 74 / 70, 67 * 74 / 70)),
        "mask": to_volume(is_in_cylinder),
        "segment": to_volume(is_in_cylinder & SHELL),
    }[form]
    cut = plan_cut(Bone(to_volume(SHELL)), region, margin_mm)
    depths_mm = cut.compute_depths_mm(sample_circle_mm(20, 67))
    assert np.abs(depths_mm - margin_mm).max() < tolerance_mm
    assert (cut.compute_depths_mm(sample_circle_mm(16, 76)) > 0).all()
    assert (cut.compute_depths_mm(sample_circle_mm(20, -67)) < -10).all()


def test_box_and_overlapping_shells_have_exact_depths():
    bone = Bone(to_volume(SHELL))
    box = Box(np.linalg.inv(build_affine(np.diag([10, 20, 15]), (0, 0, 70))))
    depths_mm = plan_cut(bone, box, 1).compute_depths_mm([[7, 0, 70], [13, 24, 70]])
    np.testing.assert_allclose(depths_mm, [4, -4])
    shells = concatenate_meshes([create_ball([x_mm, 0, 70], 10) for x_mm in (0, 10)])
    depths_mm = plan_cut(bone, shells, 0).compute_depths_mm([[10, 0, 70], [-12, 0, 70]])
    np.testing.assert_allclose(depths_mm, [10, -2], atol=0.1)


@pytest.mark.parametrize("sign", [1, -1])
def test_margin_shifts_planes_and_spares_other_side(sign):
    planes = np.array([([44, -10, 0], [0, sign, 0]), ([28, -33, 0], [0, 1, 0])], float)
    bone = resect_region(Bone(to_volume(JAW)), CuttingPlanes(planes), 3.2)
    removed_kji = JAW & (X > 0) & (Y < -6.8) & (Y > -36.2)
    np.testing.assert_array_equal(bone.mask.array_kji, JAW & ~removed_kji)
    first, second = bone.planned_cut.planes
    assert (first.normal[1], second.normal[1]) == (-1, 1)
    assert (first.origin_mm[1], second.origin_mm[1]) == pytest.approx((-6.8, -36.2))
