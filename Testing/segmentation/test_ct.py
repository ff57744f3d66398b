import numpy as np
import pytest
from dicom_series import write_series
from scipy import ndimage
from scipy.spatial import KDTree

from cranioshape.atlas.volumes import load_atlas
from cranioshape.geometry.mesh import normalize_vectors
from cranioshape.geometry.meshing import extract_isosurface
from cranioshape.geometry.overlap import compute_dice
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.io.volumes import read_volume
from cranioshape.jobs.bone_inputs import read_bone
from cranioshape.schema.bone_annotations import (
    ChangeCode,
)
from cranioshape.schema.errors import InputError
from cranioshape.segmentation.bone import segment_bone

GRID = Grid.create_centred((190, 230, 180), 1.0)
# Directions from the middle of the vault.
DEFECT, BURR_HOLE, PINHOLE, THIN, PLATE = normalize_vectors(
    np.array([[1, 0.2, 0.7], [-1, -0.5, 0.8], [0, -0.8, 1], [-1, 0.4, 0.3], [-0.1, 0.6, 1]])
)


def resample_atlas(anatomy, grid):
    atlas = Volume(load_atlas(anatomy), Grid.create_centred(load_atlas(anatomy).shape, 3).ijk_to_mm)
    return resample_volume(atlas, grid).array_kji


def simulate_scan(hu_kji):
    noise = 25 * np.random.default_rng(0).standard_normal(hu_kji.shape, np.float32)
    blurred = ndimage.gaussian_filter(hu_kji.astype(np.float32), 0.5) + noise
    return blurred.clip(-1024, 3071).astype(np.int16)


@pytest.fixture(scope="module")
def phantom():
    """The mean skull with every artifact at once: its segmentation, and a mask of each feature."""
    z, y, x = (np.float32(axis - axis.mean()) for axis in np.indices(GRID.shape_kji, sparse=True))
    radius = np.sqrt(x**2 + y**2 + z**2)

    def select_cylinder(direction, radius_mm):
        along = x * direction[0] + y * direction[1] + z * direction[2]
        return (along > 40) & (radius**2 - along**2 < radius_mm**2)

    occupancy = resample_atlas("skull", GRID)
    skull = occupancy > 0.3
    head = (x / 82) ** 2 + (y / 106) ** 2 + (np.where(z > -20, z + 20, 0) / 108) ** 2
    inner = ndimage.minimum_filter(skull, 5) & (z > 0)
    ridge = (occupancy > 0.9 * ndimage.maximum_filter(occupancy, 5)) & skull
    features = {
        "defect": skull & select_cylinder(DEFECT, 30) & ~select_cylinder(DEFECT, 9),
        "island": skull & select_cylinder(DEFECT, 9),
        "burr hole": skull & select_cylinder(BURR_HOLE, 7.5),
        "pinhole": skull & select_cylinder(PINHOLE, 3),
        "thin": skull & select_cylinder(THIN, 11),
        "plate": select_cylinder(PLATE, 10) & (occupancy > 0.15) & ~skull & (radius > 69),
        "headrest": (head > 1) & (head < 1.06) & (y > 60),
        "speck": radius < 2,
        "brain": (radius < 45) & (z > 0),
    }
    holes = features["defect"] | features["burr hole"] | features["pinhole"] | features["thin"]
    hu = np.where(head < 1, 35, -1000)
    hu[skull], hu[inner], hu[holes] = 1400, 60, 35
    hu[features["thin"] & ridge] = 150
    hu[features["plate"]], hu[features["headrest"]], hu[features["speck"]] = 8000, 600, 900
    features["diploe"] = inner & ~holes
    features["rim"] = features["diploe"] & ndimage.maximum_filter(features["defect"], 5)
    features["vault"] = skull & ~holes & (z > 0)
    return segment_bone(Volume(simulate_scan(hu), GRID.ijk_to_mm)), features


def get_bone_fraction(phantom, name):
    bone, features = phantom
    return bone.mask.array_kji[features[name]].mean()


def list_nearby_changes(phantom, kind, name):
    """The changes of a kind within 6 mm of a part's centre."""
    bone, features = phantom
    centre_mm = Volume(features[name], GRID.ijk_to_mm).get_foreground_points_mm().mean(0)
    near = [
        change for change in bone.changes if np.linalg.norm(change.centre_lps_mm - centre_mm) < 6
    ]
    return [change for change in near if change.kind == kind]


def test_mask_is_occupancy_above_half(phantom):
    bone = phantom[0]
    assert bone.occupancy.array_kji.dtype == np.float32
    assert 0 == bone.occupancy.array_kji.min() < bone.occupancy.array_kji.max() == 1
    np.testing.assert_array_equal(
        bone.occupancy.crop_to_grid(GRID).array_kji > 0.5, bone.mask.array_kji
    )


def test_diploe_is_filled_up_to_defects_rim_and_cavity_is_not(phantom):
    assert get_bone_fraction(phantom, "vault") > 0.98
    assert get_bone_fraction(phantom, "diploe") > 0.99
    assert get_bone_fraction(phantom, "rim") > 0.85
    assert get_bone_fraction(phantom, "brain") == 0


def test_real_holes_stay_open_and_island_stays(phantom):
    assert get_bone_fraction(phantom, "defect") < 0.02
    assert get_bone_fraction(phantom, "burr hole") < 0.1
    assert get_bone_fraction(phantom, "island") > 0.9


@pytest.mark.parametrize(("name", "direction"), [("pinhole", PINHOLE), ("thin", THIN)])
def test_false_holes_are_closed_and_listed(phantom, name, direction):
    ray_kji = GRID.to_indices_kji(np.arange(45, 85, 0.5)[:, None] * direction).round().astype(int)
    assert phantom[0].mask.array_kji[*ray_kji.T].any()
    assert list_nearby_changes(phantom, "closed hole", name)


@pytest.mark.parametrize(("name", "kind"), [("plate", "metal"), ("headrest", "dropped piece")])
def test_metal_and_headrest_are_kept_out_and_listed(phantom, name, kind):
    assert get_bone_fraction(phantom, name) < 0.01
    assert list_nearby_changes(phantom, kind, name)


def test_surface_lies_within_fraction_of_voxel():
    fine = Grid.create_centred((240, 300, 240), 0.75)
    occupancy = resample_atlas("skull", fine)
    hu = np.where(occupancy > 0.3, np.int16(1400), np.int16(40))
    hu[:, :8] = -1000
    coarse = hu.reshape(120, 2, 150, 2, 120, 2).mean((1, 3, 5), dtype=np.float32)
    bone = segment_bone(Volume(coarse, fine.ijk_to_mm @ build_affine(2 * np.eye(3), 0.5)), "skull")
    truth = extract_isosurface(Volume(occupancy, fine.ijk_to_mm), 0.3)
    surface_mm = extract_isosurface(bone.occupancy).vertices
    surface_mm = surface_mm[surface_mm[:, 2] > 10][::20]
    nearest = KDTree(truth.vertices).query(surface_mm)[1]
    errors_mm = ((surface_mm - truth.vertices[nearest]) * truth.vertex_normals[nearest]).sum(1)
    assert np.abs(errors_mm).mean() < 0.15


def test_jaw_scanned_alone_is_recognised_and_keeps_both_pieces():
    grid = Grid.create_centred((130, 130, 140), 1.0)
    jaw = resample_atlas("mandible", grid) > 0.4
    jaw[:, :55, 80:100] = False
    hu = np.where(jaw, 1300, 35)
    hu[:, :5] = -1000
    bone = segment_bone(Volume(simulate_scan(hu), grid.ijk_to_mm))
    assert compute_dice(bone.mask.array_kji, jaw) > 0.95
    assert ndimage.label(bone.mask.array_kji)[1] == 2


def test_ct_without_bone_raises_input_error():
    hu = np.full((60, 60, 60), -1000, np.int16)
    hu[5:55, 5:55, 5:55] = 40
    with pytest.raises(InputError, match="no bone above 200 HU"):
        segment_bone(Volume(hu, np.eye(4)))
    hu[10:50, 25:35, 25:35] = 1200
    with pytest.raises(InputError, match="no skull or mandible that can be recognised"):
        segment_bone(Volume(hu, np.eye(4)))
    with pytest.raises(InputError, match="no mandible"):
        segment_bone(Volume(hu, np.eye(4)), "mandible")
    with pytest.raises(InputError, match="threshold must be"):
        segment_bone(Volume(hu, np.eye(4)), threshold_hu=-5)


@pytest.fixture(scope="module")
def head(data_directory):
    ct = read_volume(data_directory / "ct/head.nrrd")
    return ct, segment_bone(ct)


def test_real_skull_excludes_spine_and_mandible(head):
    bone = head[1]
    dropped_cm3 = {change.code: change.volume_mm3 / 1000 for change in bone.changes}
    assert 40 < dropped_cm3[ChangeCode.MANDIBLE] < 70
    assert 50 < dropped_cm3[ChangeCode.SPINE] < 100
    assert np.ptp(bone.mask.get_foreground_points_mm()[:, 2]) < 165


def test_real_mandible_is_separated_from_skull_at_its_joints(head):
    jaw = segment_bone(head[0], "mandible").mask
    assert not (jaw.array_kji & head[1].mask.array_kji).any()
    assert 35_000 < jaw.array_kji.sum() < 60_000
    top_mm = jaw.get_foreground_points_mm()[jaw.get_foreground_points_mm()[:, 2] > 1585]
    assert np.ptp(top_mm[:, 0]) > 100  # both condyles


def test_resected_mandible_is_found_in_scan_that_stops_at_orbits(head):
    hu_kji = head[0].array_kji[:125].copy()
    hu_kji[20:75, 65:100, 205:240] = 40
    jaw = segment_bone(Volume(hu_kji, head[0].ijk_to_mm), "mandible").mask
    assert jaw.array_kji[head[1].mask.array_kji[:125]].sum() < 200
    assert 25_000 < jaw.array_kji.sum() < 45_000
    assert np.ptp(jaw.get_foreground_points_mm()[:, 0]) > 100


def test_tilted_series_gives_same_skull(head, tmp_path):
    write_series(tmp_path, head[0], tilt_degrees=15)
    mask_kji = resample_volume(read_bone(tmp_path).occupancy, head[0].grid).array_kji > 0.5
    assert compute_dice(mask_kji, head[1].mask.array_kji) > 0.95
