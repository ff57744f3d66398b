from dataclasses import replace

import numpy as np
import pytest
import torch
from check_results import index_by_code, list_failed_codes
from samples import MODEL

from cranioshape import Design
from cranioshape.atlas.anatomy import MANDIBLE, SKULL
from cranioshape.atlas.mean_bone import build_mean_bone
from cranioshape.completion.asymmetry import find_one_sided_defects
from cranioshape.completion.defects import extract_defects
from cranioshape.completion.gaps import NO_GAP_LOGIT
from cranioshape.completion.reconstruction import reconstruct_bone
from cranioshape.completion.scan_extent import ScanExtent
from cranioshape.geometry.overlap import compute_dice
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.signed_distance import compute_signed_distance, extract_zero_surface
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.implant.measurements import measure_part
from cranioshape.implant.part import build_part
from cranioshape.implant.part_checks import check_closure, check_part
from cranioshape.implant.preform import create_preforms
from cranioshape.implant.reconstruction_checks import check_reconstruction
from cranioshape.jobs.demo import remove_sphere
from cranioshape.schema.bone_annotations import (
    DropReason,
)
from cranioshape.schema.checks import CheckCode, select_failed
from cranioshape.segmentation.bone import Bone
from cranioshape.segmentation.findings import Findings
from cranioshape.segmentation.resection import resect_region


@pytest.fixture(scope="module")
def skull():
    return build_mean_bone("skull")


@pytest.fixture(scope="module")
def two_holes(skull):
    """A reconstruction with a large and a small defect, and their parts."""
    result = reconstruct_bone(
        Bone(remove_sphere(remove_sphere(skull, (45, 10, 45), 30), (-35, -45, 45), 15)), MODEL
    )
    design = Design(drainage_mm=6)
    return result, [
        build_part(preform, design) for preform in create_preforms(result, result.defect_surfaces)
    ]


def run_part_check(code, part, measurements, anatomy=SKULL):
    return index_by_code(check_part(0, part, measurements, anatomy))[code]


def crop_part(part, min_y_mm):
    depths_mm = compute_signed_distance(
        part.mesh, Grid.from_points(part.mesh.vertices, 0.6, 2), 1.2
    )
    cropped_mm = np.minimum(depths_mm.array_kji, depths_mm.grid.centres_mm[..., 1] - min_y_mm)
    return replace(part, mesh=extract_zero_surface(Volume(cropped_mm, depths_mm.ijk_to_mm)))


def test_whole_parts_close_cavity_even_with_drainage_holes(two_holes):
    result, parts = two_holes
    assert parts[0].drainage_holes
    assert not any(map(list_failed_codes, check_closure(result, parts)))
    assert run_part_check(CheckCode.COVERS_DEFECT, parts[0], measure_part(parts[0])).passed


def test_part_that_leaves_gap_fails_closure_and_coverage(two_holes):
    result, (large, small) = two_holes
    cropped = crop_part(large, 0)
    assert list(map(list_failed_codes, check_closure(result, [cropped, small]))) == [
        [CheckCode.CLOSES_OPENING],
        [],
    ]
    assert not run_part_check(CheckCode.COVERS_DEFECT, cropped, measure_part(cropped)).passed


def test_unfilled_hole_fails_unless_user_selected_other(two_holes):
    result, (large, _) = two_holes
    assert list_failed_codes(check_closure(result, [large])[0]) == [CheckCode.NO_OTHER_OPENING]
    assert not list_failed_codes(check_closure(replace(result, is_selection=True), [large])[0])


@pytest.mark.parametrize("anatomy", [SKULL, MANDIBLE], ids=["skull", "mandible"])
def test_step_on_tenth_of_rim_fails_flush_check(two_holes, anatomy):
    part = two_holes[1][0]
    measurements = measure_part(part)
    assert run_part_check(CheckCode.FLUSH, part, measurements, anatomy).passed
    steps_mm = np.where(np.arange(len(measurements.steps_mm)) % 10, measurements.steps_mm, 3.4)
    result = run_part_check(
        CheckCode.FLUSH, part, replace(measurements, steps_mm=steps_mm), anatomy
    )
    assert not result.passed
    assert (result.criterion.quantity, result.criterion.value) == ("rim_step_p95_mm", 3.4)
    assert result.description == f"implant.stl is flush with the {anatomy.name}"


def test_cut_edge_that_estimate_does_not_meet_fails(two_holes, skull):
    result = two_holes[0]
    holes = Volume(skull.array_kji & ~result.bone.mask.array_kji, skull.ijk_to_mm)
    cut = replace(result, bone=resect_region(Bone(skull), holes, 0))
    assert not list_failed_codes(check_reconstruction(cut))
    assert list_failed_codes(
        check_reconstruction(replace(cut, defect_surfaces=cut.defect_surfaces[:1]))
    ) == [CheckCode.MEETS_CUT_EDGES]


def test_child_fails_size_check_without_earlier_scan():
    child = build_mean_bone("mandible").apply_transform(build_affine(0.75 * np.eye(3)))
    bone = Bone(remove_sphere(child, (22, -9, -19), 14))
    (failure,) = select_failed(check_reconstruction(reconstruct_bone(bone, MODEL)))
    assert (failure.code, failure.criterion.limit) == (CheckCode.ADULT_SIZE, 0.82)
    assert failure.criterion.value == pytest.approx(0.75, abs=0.03)
    assert not list_failed_codes(
        check_reconstruction(reconstruct_bone(bone, MODEL, reference=child))
    )


def test_restored_condyle_fails_check_unless_it_is_from_earlier_scan():
    jaw = build_mean_bone("mandible")
    bone = Bone(remove_sphere(jaw, (50, 30, 30), 45))
    assert list_failed_codes(check_reconstruction(reconstruct_bone(bone, MODEL))) == [
        CheckCode.CONDYLES_KNOWN
    ]
    assert not list_failed_codes(check_reconstruction(reconstruct_bone(bone, MODEL, reference=jaw)))


def test_site_of_screw_is_no_defect(skull):
    defective = remove_sphere(remove_sphere(skull, (45, 10, 45), 30), (-20, 0, 64), 7)
    assert len(reconstruct_bone(Bone(defective), MODEL).defect_surfaces) == 2
    screw_mm = np.indices((5, 5, 9)).reshape(3, -1).T + np.array([-22.0, -2, 60])
    result = reconstruct_bone(Bone(defective, findings=Findings(metal_mm=screw_mm)), MODEL)
    assert len(result.defect_surfaces) == 1
    assert result.estimate.dropped[0].reason is DropReason.SCREW_SITE


def test_displaced_cheek_is_no_defect(skull):
    grid = SKULL.grid
    is_bone = resample_volume(skull, grid).array_kji > 0.5
    is_cheek = is_bone & (np.linalg.norm(grid.centres_mm - (48, -55, -46), axis=-1) < 17)
    scan_extent = ScanExtent(grid, np.array([[-np.inf], [np.inf]]))
    for shift_voxels, region_count in ((0, 0), (None, 1), (7, 0)):
        is_moved = False if shift_voxels is None else np.roll(is_cheek, shift_voxels, 2)
        bone = Volume(is_bone & ~is_cheek | is_moved, grid.ijk_to_mm)
        assert len(find_one_sided_defects(bone, scan_extent)) == region_count


@pytest.mark.parametrize(
    ("centre_mm", "radius_mm"), [((0, 66, -52), 21), ((48, -55, -46), 17)], ids=["base", "zygoma"]
)
def test_defect_below_vault_is_found_without_region(skull, centre_mm, radius_mm):
    defective = remove_sphere(skull, centre_mm, radius_mm)
    missing = reconstruct_bone(Bone(defective), MODEL).estimate.missing
    assert compute_dice(missing.array_kji, skull.array_kji & ~defective.array_kji) > 0.8


@pytest.mark.parametrize(
    ("min_z_mm", "max_z_mm", "is_stated", "is_defect"),
    [(0, 1.5, False, False), (0, 1.5, True, True), (0, 8, False, True), (22, 30, False, False)],
    ids=["film on the bone", "stated film", "block", "cap on the scan's edge"],
)
def test_sliver_is_no_defect_unless_it_is_stated(min_z_mm, max_z_mm, is_stated, is_defect):
    grid = Grid.create_centred((48, 32, 32), 1.5)
    x_mm, y_mm, z_mm = np.moveaxis(grid.centres_mm, -1, 0)
    observed = Volume((z_mm < 0).astype(np.float32), grid.ijk_to_mm)
    bone = Volume((z_mm < 0)[:40], grid.ijk_to_mm)
    is_component = (np.hypot(x_mm, y_mm) < 15) & (z_mm > min_z_mm) & (z_mm < max_z_mm)
    logits = torch.full((1, 3, *grid.shape_kji), -NO_GAP_LOGIT)
    logits[0, 2, ~is_component] = NO_GAP_LOGIT
    defects, dropped = extract_defects(logits, observed, bone, is_component & is_stated)
    assert len(defects) == is_defect
    assert [component.reason for component in dropped] == ([] if is_defect else [DropReason.SLIVER])
