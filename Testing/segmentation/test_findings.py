"""A cradle, teeth in contact, faint flaps, metal and streaks, on a synthetic head."""

from dataclasses import replace

import numpy as np
import pytest
from check_results import index_by_code, list_failed_codes
from ct_phantom import (
    BONE_HU,
    GRID,
    RADIUS_MM,
    TISSUE_HU,
    X,
    Y,
    Z,
    add_streaks,
    create_head_hu,
    get_distance_from_head_mm,
    get_skull_mask,
    get_skull_probability,
    select_ball,
    select_cylinder,
    simulate_scan,
)
from samples import MODEL
from scipy import ndimage

from cranioshape.atlas.anatomy import MANDIBLE, SKULL
from cranioshape.atlas.mean_bone import build_mean_bone
from cranioshape.atlas.volumes import load_atlas, to_atlas_volume
from cranioshape.completion.reconstruction import reconstruct_bone
from cranioshape.geometry.mesh import normalize_vectors
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Volume
from cranioshape.implant.preform import create_preforms
from cranioshape.implant.reconstruction_checks import check_input, check_reconstruction
from cranioshape.io.volumes import read_volume
from cranioshape.jobs.implant_stages import engineer_parts
from cranioshape.schema.bone_annotations import (
    ChangeCode,
)
from cranioshape.schema.checks import CheckCode
from cranioshape.schema.errors import InputError
from cranioshape.schema.settings import Design
from cranioshape.segmentation.bone import Bone, segment_bone
from cranioshape.segmentation.findings import Findings
from cranioshape.segmentation.possible_defects import find_possible_defects
from cranioshape.segmentation.resection import resect_region

DEFECT, FLAP, TEMPLE = (1, 0.7, 0.6), (-0.6, -0.3, 1), (-1, -0.2, -0.08)


def to_volume(array_kji):
    return Volume(array_kji, GRID.ijk_to_mm)


def check_bone(bone, surface_mm=((0.0, 0, 70),)):
    return {result.code: result.passed for result in check_input(bone, SKULL, np.array(surface_mm))}


def replace_bone_by_ridge(hu_kji, region_kji):
    probability = get_skull_probability()
    hu_kji[region_kji & get_skull_mask()] = TISSUE_HU
    is_ridge = probability > np.maximum(0.85 * ndimage.maximum_filter(probability, 5), 0.1)
    hu_kji[region_kji & ndimage.maximum_filter(is_ridge, 2)] = 150


def add_cradle(hu_kji, scalp_mm, cradle_hu):
    distance_mm, is_behind = get_distance_from_head_mm(), (Y > 15) & (Z > -30) & (Z < 55)
    hu_kji[is_behind & (distance_mm > scalp_mm)] = -1000
    cradle_kji = is_behind & (distance_mm > scalp_mm) & (distance_mm < scalp_mm + 6)
    cradle_kji &= ~get_skull_mask()
    hu_kji[cradle_kji] = cradle_hu
    return cradle_kji


@pytest.fixture(scope="module")
def cradled():
    """A defect under a cradle, a clip in that defect, and thin temporal bone."""
    hu_kji = create_head_hu()
    defect_kji = select_cylinder(DEFECT, 22) & get_skull_mask()
    hu_kji[defect_kji] = TISSUE_HU
    replace_bone_by_ridge(hu_kji, select_cylinder(TEMPLE, 10))
    cradle_kji = add_cradle(hu_kji, 4, 700)
    hu_kji[select_ball(to_volume(defect_kji).get_foreground_points_mm().mean(0), 2)] = 2600
    hu_kji[cradle_kji & select_cylinder(DEFECT, 4)] = 8000  # a rivet, which is no obstacle
    return segment_bone(simulate_scan(hu_kji)), cradle_kji, defect_kji


def test_touching_cradle_is_dropped_and_defect_under_it_stays_open(cradled):
    bone, cradle_kji, defect_kji = cradled
    assert bone.mask.array_kji[cradle_kji].mean() < 0.005
    assert bone.mask.array_kji[defect_kji].mean() < 0.03
    assert bone.mask.array_kji[get_skull_mask() & ~defect_kji & (Y > 15) & (Z > -30)].mean() > 0.98
    listed_mm3 = sum(
        change.volume_mm3 for change in bone.changes if change.code is ChangeCode.SUPPORT
    )
    assert listed_mm3 > 0.8 * cradle_kji.sum()
    assert check_bone(bone)[CheckCode.CRADLE_SEPARATED]


def test_thin_temporal_bone_is_closed_and_is_no_possible_defect(cradled):
    ray_kji = GRID.find_voxel_indices(
        np.arange(45, 80, 0.5)[:, None] * normalize_vectors(np.array(TEMPLE))
    )
    assert cradled[0].mask.array_kji[*ray_kji.T].any()
    assert check_bone(cradled[0])[CheckCode.NO_POSSIBLE_DEFECT]


def test_clip_in_defect_fails_part_unless_it_is_resected(cradled):
    def list_metal_failures(bone):
        result = reconstruct_bone(bone, MODEL, selection=centre_mm[None])
        preforms = create_preforms(result, result.defect_surfaces)
        engineered = engineer_parts(result, preforms, Design())
        check_results = check_reconstruction(result) + engineered.check_results
        assert CheckCode.NO_STREAKS in index_by_code(check_results)
        metal_codes = {CheckCode.NO_STREAKS, CheckCode.CLEARS_METAL, CheckCode.PASSES_METAL}
        return metal_codes.intersection(list_failed_codes(check_results))

    bone, centre_mm = cradled[0], to_volume(cradled[2]).get_foreground_points_mm().mean(0)
    assert CheckCode.CLEARS_METAL in list_metal_failures(bone)
    assert not list_metal_failures(resect_region(bone, to_volume(select_cylinder(DEFECT, 25)), 0))


def test_cradle_that_is_fused_with_skull_fails_check():
    hu_kji = create_head_hu()
    hu_kji[ndimage.maximum_filter(get_skull_mask(), 5) & (Y > 15) & (Z > -30)] = BONE_HU
    add_cradle(hu_kji, 1, 700)
    assert not check_bone(segment_bone(simulate_scan(hu_kji)))[CheckCode.CRADLE_SEPARATED]


@pytest.fixture(scope="module")
def resorbed():
    hu_kji = create_head_hu()
    replace_bone_by_ridge(hu_kji, select_cylinder(FLAP, 20))
    return segment_bone(simulate_scan(hu_kji))


def test_resorbed_flap_is_possible_defect_until_it_is_removed(resorbed):
    (change,) = (change for change in resorbed.changes if change.code is ChangeCode.POSSIBLE_DEFECT)
    assert (
        normalize_vectors(np.array(change.centre_lps_mm)) @ normalize_vectors(np.array(FLAP)) > 0.99
    )
    assert not check_bone(resorbed)[CheckCode.NO_POSSIBLE_DEFECT]
    assert not check_bone(resect_region(resorbed, to_volume(select_cylinder(DEFECT, 22)), 0))[
        CheckCode.NO_POSSIBLE_DEFECT
    ]
    assert check_bone(resect_region(resorbed, to_volume(select_cylinder(FLAP, 22)), 0))[
        CheckCode.NO_POSSIBLE_DEFECT
    ]


def test_no_defect_error_locates_possible_defects(resorbed):
    intact = Bone(build_mean_bone("mandible"))
    for changes, message in ((resorbed.changes, "possible defect at L, P, S"), ((), "no defect")):
        with pytest.raises(InputError, match=message):
            reconstruct_bone(replace(intact, changes=changes), MODEL)


def test_stated_threshold_leaves_resorbed_flap_open(resorbed):
    bone = segment_bone(resorbed.ct, threshold_hu=300)
    assert not bone.mask.array_kji[select_cylinder(FLAP, 17)].any()
    assert check_bone(bone)[CheckCode.NO_POSSIBLE_DEFECT]


@pytest.mark.parametrize(
    ("discs", "expected_count"),
    [
        ([(FLAP, 6)], 0),
        ([(FLAP, 9)], 1),
        ([(FLAP, 6), ((-0.35, -0.3, 1), 6)], 1),
        ([(TEMPLE, 13)], 0),
        ([(TEMPLE, 18)], 1),
        ([((-1, -0.2, -0.25), 18), ((1, -0.2, -0.25), 12)], 0),
    ],
)
def test_possible_defects_depend_on_area_site_and_symmetry(discs, expected_count):
    patches_kji = np.any([select_cylinder(*disc) for disc in discs], 0) & (abs(RADIUS_MM - 65) < 1)
    centre_kji = GRID.to_indices_kji(np.zeros(3))
    assert (
        len(find_possible_defects(to_volume(patches_kji), centre_kji, np.eye(4))) == expected_count
    )


@pytest.mark.parametrize(
    ("strength_hu", "surface_z_mm", "is_passed"), [(0, 30, True), (900, 30, False), (900, 5, True)]
)
def test_streaks_fail_check_only_at_defect(strength_hu, surface_z_mm, is_passed):
    hu_kji, metal_kji = create_head_hu(), select_ball((20, 10, 30), 3)
    add_streaks(hu_kji, metal_kji, strength_hu)
    hu_kji[metal_kji] = 8000
    findings = Findings(scanned_metal=to_volume(metal_kji).crop_to_foreground())
    bone = Bone(to_volume(get_skull_mask()), ct=simulate_scan(hu_kji), findings=findings)
    defect_kji = get_skull_mask() & (X > 0) & (abs(Y) < 25) & (abs(Z - surface_z_mm) < 10)
    assert (
        check_bone(bone, to_volume(defect_kji).get_foreground_points_mm())[CheckCode.NO_STREAKS]
        == is_passed
    )


def test_metal_on_resected_bone_is_removed_and_plate_on_rim_stays():
    screw_kji, plate_kji = (
        select_ball((0, 0, 74), 2),
        (abs(X - 20) < 8) & select_ball((20, 0, 72), 9),
    )
    metal = to_volume(screw_kji | plate_kji & (abs(Y) < 2) & (abs(Z - 72) < 2)).crop_to_foreground()
    skull_kji = (abs(Z - 68) < 3) & (RADIUS_MM < 90)
    region = to_volume(skull_kji & select_cylinder((0, 0, 1), 20))
    findings = Findings(metal, metal.get_foreground_points_mm()).apply_removal(
        region, to_volume(skull_kji)
    )
    assert 10 < findings.metal_mm[:, 0].min() < 15


def test_teeth_in_contact_are_divided_between_jaws():
    mandible = to_atlas_volume(load_atlas("mandible")).apply_transform(
        build_affine(np.eye(3), MANDIBLE.origin_in_skull_atlas_mm)
    )
    mandible_kji = resample_volume(mandible, GRID).array_kji > 0.5
    height_mm = Z + 99 - 0.15 * (Y + 55)
    from_arch_mm = 28 * (np.hypot(X / 28, (Y + 35) / 48) - 1)
    arch_kji = (abs(from_arch_mm) < 4.5) & (Y < -38)
    hu_kji = create_head_hu()
    hu_kji[(Z < -72) & get_skull_mask()] = TISSUE_HU
    hu_kji[mandible_kji | arch_kji & (height_mm < 0) & (height_mm > -20)] = BONE_HU
    # The maxilla is the faintest link between the jaws.
    hu_kji[arch_kji & (height_mm > 0) & (Z < -62)] = 500
    hu_kji[arch_kji & (abs(height_mm) < 8)] = 2100
    hu_kji[arch_kji & (abs(height_mm) < 1) & (abs(from_arch_mm) > 1.5)] = 900
    bone = segment_bone(simulate_scan(hu_kji), "mandible")
    assert bone.mask.array_kji[arch_kji & (height_mm > 1.5) & (Z < -62)].mean() < 0.01
    assert bone.mask.array_kji[arch_kji & (height_mm < -1.5) & (height_mm > -20)].mean() > 0.95
    assert (bone.findings.other_jaw_mm[:, 2] < -85).any()


def test_real_mandible_with_teeth_in_contact_leaves_maxilla(data_directory):
    bone = segment_bone(read_volume(data_directory / "ct/head_male.nrrd"), "mandible")
    points_mm = bone.mask.get_foreground_points_mm()
    assert 50_000 < len(points_mm) < 80_000
    assert points_mm[points_mm[:, 1] < 190, 2].max() < 1088
