"""Edges, screws and reshaping on a spherical skull, whose every measure is known."""

from dataclasses import replace

import numpy as np
import pytest
import trimesh
from check_results import index_by_code, list_failed_codes
from scipy.spatial import KDTree

from benchmarks.inspection import has_self_intersection
from cranioshape import Design, InputError
from cranioshape.atlas.anatomy import SKULL
from cranioshape.completion.surfaces import extract_mask_surface
from cranioshape.geometry.mesh import Mesh, normalize_vectors
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.implant.dental_arch import ArchProfile
from cranioshape.implant.guides.site import MandibleSite
from cranioshape.implant.measurements import measure_part
from cranioshape.implant.part import build_part, distribute_design
from cranioshape.implant.part_checks import check_other_parts, check_part
from cranioshape.implant.preform import ImplantPreform
from cranioshape.implant.trial_bone import build_rim_collar
from cranioshape.io.slices import build_slice_stack
from cranioshape.schema.checks import CheckCode
from cranioshape.schema.implant_inputs import Box
from cranioshape.segmentation.bone import Bone
from cranioshape.segmentation.resection import resect_region

OUTER_MM, HOLE_MM = 50.0, 18.0
# Slices are stacked along y, which tilts them against the wall and the tables alike.
FINE_MM, THICK_MM = (0.8, 0.8, 0.8), (0.6, 4.0, 0.6)


def create_shell(spacing_mm, is_thin=lambda x, y: False):
    """Return a 5 mm shell, 2 mm where it is thin, and its voxels' distances from the z axis."""
    shape_kji = tuple((np.array([34, 72, 72]) / spacing_mm[::-1]).astype(int))
    grid = Grid.create_centred(shape_kji, 1).apply_transform(
        build_affine(np.diag(spacing_mm), (0.1, 0.7, 38))
    )
    x, y, z = np.moveaxis(grid.centres_mm, -1, 0)
    depths_mm = OUTER_MM - np.sqrt(x**2 + y**2 + z**2)
    shell_kji = (depths_mm > 0) & (depths_mm < np.where(is_thin(x, y), 2, 5))
    return Volume(shell_kji, grid.ijk_to_mm), np.hypot(x, y)


def create_preform(shell, remaining_kji, **fields):
    lost = Volume(shell.array_kji & ~remaining_kji, shell.ijk_to_mm).crop_to_foreground()
    bone = Volume(remaining_kji, shell.ijk_to_mm).pad(1)
    return ImplantPreform(extract_mask_surface(lost), bone, np.zeros(3), **fields)


def create_holed_preform(spacing_mm, is_thin=lambda x, y: False, **fields):
    shell, radii_mm = create_shell(spacing_mm, is_thin)
    return create_preform(shell, shell.array_kji & (radii_mm > HOLE_MM), **fields)


@pytest.fixture(scope="module")
def preform():
    """The bone is thin in a sector toward +x, and a temple lies toward -x."""
    temples_mm = np.array([[-4, 0, OUTER_MM], [0, 0, -OUTER_MM]])
    return create_holed_preform(
        FINE_MM, lambda x, y: (x > 19) & (abs(y) < 10), temple_centres_mm=temples_mm
    )


@pytest.fixture(scope="module")
def inlay(preform):
    return build_part(preform, Design())


def run_checks(part):
    return check_part(0, part, measure_part(part), SKULL)


def move_vertices(part, shifts_mm):
    return replace(part, mesh=part.mesh.with_vertices(part.mesh.vertices + shifts_mm))


def compute_axis_distances_mm(mesh):
    return np.hypot(*mesh.vertices[:, :2].T)


def compute_heights_mm(mesh):
    return np.linalg.norm(mesh.vertices, axis=1) - OUTER_MM


def measure_outline_mm(mesh):
    """Return the largest distance from the z axis in each sector of 4 degrees."""
    sectors = np.degrees(np.arctan2(*mesh.vertices[:, :2].T)) // 4 % 90
    outline_mm = np.zeros(90)
    np.maximum.at(outline_mm, sectors.astype(int), compute_axis_distances_mm(mesh))
    return outline_mm


@pytest.mark.parametrize(("form", "slice_mm"), [("mesh", 7.0), ("mask", 4.0)])
def test_wall_follows_planned_cut_on_thick_slices(form, slice_mm):
    shell, radii_mm = create_shell((0.6, slice_mm, 0.6))
    cylinder = trimesh.creation.cylinder(HOLE_MM, 200, 90)
    region = Mesh(np.array(cylinder.vertices), np.array(cylinder.faces))
    if form == "mask":
        region = Volume(radii_mm < HOLE_MM, shell.ijk_to_mm)
    bone = resect_region(Bone(shell), region, 0)
    part = build_part(create_preform(shell, bone.mask.array_kji, cut=bone.planned_cut), Design())
    max_error_mm = 0.15 if form == "mesh" else 0.5
    assert np.abs(measure_outline_mm(part.mesh) - (HOLE_MM - 0.3)).max() < max_error_mm
    results = index_by_code(run_checks(part))
    assert results[CheckCode.FOLLOWS_CUT].criterion.value < 0.3
    assert results[CheckCode.KEEPS_CLEARANCE].passed
    assert results[CheckCode.INSERTABLE].passed
    assert not results[CheckCode.SPACING_SUFFICIENT].passed

    shifts_mm = -0.04 * part.mesh.vertices * [1, 1, 0] * (part.mesh.vertices[:, :1] > 0)
    assert CheckCode.FOLLOWS_CUT in list_failed_codes(run_checks(move_vertices(part, shifts_mm)))


def test_found_defect_on_thick_slices_has_smooth_outline_and_needs_more_clearance():
    thick = create_holed_preform(THICK_MM)
    part = build_part(thick, Design())
    outline_mm = measure_outline_mm(part.mesh)
    # The steps of the voxels themselves reach 2 mm.
    assert np.abs(np.roll(outline_mm, 1) - 2 * outline_mm + np.roll(outline_mm, -1)).max() < 0.5
    results = index_by_code(run_checks(part))
    assert results[CheckCode.KEEPS_CLEARANCE].passed
    assert results[CheckCode.INSERTABLE].passed
    criterion = results[CheckCode.SPACING_SUFFICIENT].criterion
    assert (criterion.value, criterion.limit, criterion.passed) == (4, 3, False)
    wider = build_part(thick, Design(clearance_mm=1.5))
    assert index_by_code(run_checks(wider))[CheckCode.SPACING_SUFFICIENT].passed


@pytest.mark.parametrize(
    ("spacing_mm", "cut_axis", "is_planned", "min_clearance_mm"),
    [
        ((1, 1, 2.5), 0, False, 0.05),
        ((1, 1, 2.5), 2, False, 0.65),
        ((1, 1, 2.5), 2, True, 0.05),
        ((1, 1, 4), 0, False, 0.8),
        ((1, 1, 4), 0, True, 0.8),
    ],
)
def test_spacing_counts_across_wall_unless_cut_is_planned(
    spacing_mm, cut_axis, is_planned, min_clearance_mm
):
    grid = Grid.create_centred(tuple((40 / np.array(spacing_mm[::-1])).astype(int)), 1)
    grid = grid.apply_transform(build_affine(np.diag(spacing_mm)))
    along_mm = np.abs(grid.centres_mm[..., cut_axis])
    radii_mm = np.linalg.norm(np.delete(grid.centres_mm, cut_axis, -1), axis=-1)
    rod = Volume((radii_mm < 9) & (along_mm < 17), grid.ijk_to_mm)
    half_sizes_mm = np.where(np.arange(3) == cut_axis, 7.6, 15)
    bone = resect_region(Bone(rod), Box(build_affine(np.diag(1 / half_sizes_mm))), 0)
    preform = create_preform(rod, bone.mask.array_kji, cut=bone.planned_cut if is_planned else None)
    part = build_part(replace(preform, interior_point_mm=np.array([0, 50, 0])), Design())
    measurements = measure_part(part)
    for clearance_mm, is_expected in ((min_clearance_mm, True), (0.6 * min_clearance_mm, False)):
        other = replace(part, design=Design(clearance_mm=clearance_mm))
        results = index_by_code(check_part(0, other, measurements, SKULL))
        assert results[CheckCode.SPACING_SUFFICIENT].passed == is_expected


def test_defaults_pass_on_voxels_of_one_and_a_half_mm():
    assert not list_failed_codes(run_checks(build_part(create_holed_preform((1.5,) * 3), Design())))


def test_spacing_of_uneven_slices_is_that_at_the_defect(preform):
    for heights_mm, expected_mm in (
        (np.r_[0:30:1, 30:61:5], 5),
        (np.r_[0:30:5, 30:61:1], 1),
    ):
        stack = build_slice_stack(np.outer(heights_mm, [0, 0, 1.0]), np.eye(3)[:2])
        spacings_mm = Volume(stack.list_spacings_mm(61)[:, None, None], stack.ijk_to_mm)
        uneven = replace(preform, slice_spacings_mm=spacings_mm)
        assert uneven.scan_spacing_mm == pytest.approx(expected_mm)


def test_zero_clearance_touches_bone_and_fails_a_larger_clearance(preform, inlay):
    part = build_part(preform, Design(clearance_mm=0))
    assert np.quantile(measure_part(part).gaps_mm, 0.02) < 0.05
    assert part.mesh.volume > inlay.mesh.volume
    assert not list_failed_codes(run_checks(part))
    too_tight = replace(part, design=Design(clearance_mm=0.6))
    assert list_failed_codes(run_checks(too_tight)) == [CheckCode.KEEPS_CLEARANCE]


@pytest.mark.parametrize(("edge", "tip_range_mm"), [("bevel", (0.3, 1)), ("rebate", (1.3, 1.8))])
def test_lip_rests_on_bone_and_an_inlay_does_not(preform, inlay, edge, tip_range_mm):
    part = build_part(preform, Design(edge=edge, overlap_mm=5))
    measurements = measure_part(part)
    assert not list_failed_codes(check_part(0, part, measurements, SKULL))
    assert measurements.edge.overlap_mm == pytest.approx(5, abs=0.3)
    distances_mm = compute_axis_distances_mm(part.mesh)
    is_tip = abs(distances_mm - HOLE_MM - 3.7) < 0.3
    heights_mm = compute_heights_mm(part.mesh)[is_tip]
    is_top = part.mesh.vertex_normals[is_tip, 2] > 0
    assert (
        tip_range_mm[0] < heights_mm[is_top].mean() - heights_mm[~is_top].mean() < tip_range_mm[1]
    )
    assert part.host_bone.measure_penetration_mm(part.mesh.vertices - [0, 0, 1.5]) > 0.5
    assert inlay.host_bone.measure_penetration_mm(inlay.mesh.vertices - [0, 0, 1.5]) < 0.1
    assert list_failed_codes(run_checks(replace(part, mesh=inlay.mesh))) == [
        CheckCode.RESTS_ON_BONE
    ]


def test_onlay_has_its_thickness_overlap_and_holes(preform):
    design = Design(edge="onlay", thickness_mm=0.4, overlap_mm=7, screw_count=4, drainage_mm=2)
    part = build_part(preform, design)
    measurements, mesh = (
        measure_part(part),
        trimesh.Trimesh(part.mesh.vertices, part.mesh.triangles),
    )
    assert not list_failed_codes(check_part(0, part, measurements, SKULL))
    assert mesh.is_volume
    assert not has_self_intersection(mesh)
    assert 1 - mesh.euler_number // 2 == len(part.drainage_holes) + 4 > 4
    np.testing.assert_allclose(measurements.thickness_mm, 0.4, atol=0.02)
    assert np.median(measure_outline_mm(part.mesh)) == pytest.approx(HOLE_MM + 6.3, abs=0.6)
    assert 0 < compute_heights_mm(part.mesh).min() < compute_heights_mm(part.mesh).max() < 1.2

    is_top = np.sum(part.mesh.vertex_normals * part.mesh.vertices, 1, keepdims=True) > 0
    thinned = move_vertices(part, -0.2 * is_top * normalize_vectors(part.mesh.vertices))
    assert CheckCode.MIN_THICKNESS in list_failed_codes(run_checks(thinned))
    assert CheckCode.RESTS_ON_BONE in list_failed_codes(run_checks(move_vertices(part, [0, 0, 2])))


def test_automatic_screws_are_even_and_avoid_thin_bone_and_metal(preform):
    metal_mm = np.array([[-23.0, 0, 44]])
    part = build_part(replace(preform, obstacles_mm=(metal_mm,)), Design(screw_count=5))
    measurements = measure_part(part)
    assert not list_failed_codes(check_part(0, part, measurements, SKULL))
    positions_mm = np.array([screw.position_mm for screw in measurements.edge.screws])
    angles = np.sort(np.degrees(np.arctan2(positions_mm[:, 1], positions_mm[:, 0])))
    np.testing.assert_allclose(np.diff(angles, append=angles[0] + 360), 72, atol=20)
    assert np.abs(angles).min() > 25
    assert np.linalg.norm(positions_mm - metal_mm, axis=1).min() > 4.5
    for screw in measurements.edge.screws:
        assert screw.bone_thickness_mm == pytest.approx(5, abs=0.6)

    kept = [screw for screw in part.screw_holes if screw.entry_mm[1] > 0][:1]
    result = index_by_code(run_checks(replace(part, screw_holes=kept)))[
        CheckCode.SCREWS_DISTRIBUTED
    ]
    assert (result.passed, result.criterion.quantity) == (False, "screw_distance_mm")


def test_screws_avoid_roots_and_onlay_avoids_gum(preform):
    # The shell stands in for a chin: its +y is superior, and its lower border lies at y = -20.
    lps_to_atlas = build_affine([[1, 0, 0], [0, 0, -1], [0, 1, 0]])
    border = ArchProfile.fit(lps_to_atlas, np.array([[0, -20, OUTER_MM]]), is_upper=False)
    jaw = replace(preform, site=MandibleSite(border))
    part = build_part(jaw, Design(edge="onlay", screw_count=3))
    assert len(part.screw_holes) == 3
    assert max(screw.entry_mm[1] for screw in part.screw_holes) < -6.5
    is_over_bone = compute_axis_distances_mm(part.mesh) > HOLE_MM + 1.5
    assert -5 < part.mesh.vertices[is_over_bone, 1].max() < 1


@pytest.mark.parametrize("edge", ["onlay", "rebate"])
def test_parts_of_adjacent_defects_share_bridge_between_them(edge):
    shell = create_shell((1, 1, 1))[0]
    x, y, _ = np.moveaxis(shell.grid.centres_mm, -1, 0)
    bone = Volume(shell.array_kji & (np.hypot(abs(x) - 11, y) > 8), shell.ijk_to_mm)
    surfaces = [
        extract_mask_surface(Volume(shell.array_kji & ~bone.array_kji & side, shell.ijk_to_mm))
        for side in (x > 0, x < 0)
    ]
    design = Design(edge=edge, overlap_mm=5, auto_screws=True)
    right, left = (
        build_part(ImplantPreform(own, bone.pad(1), np.zeros(3), other_defects=(other,)), design)
        for own, other in (surfaces, surfaces[::-1])
    )
    assert 0.1 < right.mesh.vertices[:, 0].min() < 2
    assert -2 < left.mesh.vertices[:, 0].max() < -0.1
    assert len(right.bone_screws) == len(left.bone_screws) == 4
    assert [result.passed for result in check_other_parts(0, [right, left])] == [True]
    overlapping = [right, move_vertices(left, (5, 0, 0))]
    assert list_failed_codes(check_other_parts(0, overlapping)) == [CheckCode.CLEARS_OTHER_PARTS]


def test_trial_bone_holds_both_stumps_of_an_arch_clear_of_part():
    shell = create_shell((1, 1, 1))[0]
    x, y, _ = np.moveaxis(shell.grid.centres_mm, -1, 0)
    arch = Volume(shell.array_kji & (abs(y) < 10), shell.ijk_to_mm)
    preform = create_preform(arch, arch.array_kji & (abs(x) > 10))
    collar = build_rim_collar(preform)
    assert collar.is_closed
    assert len(collar.split_components()) == 1
    assert collar.vertices[:, 0].min() < -20 < 20 < collar.vertices[:, 0].max()
    over_gap_mm = collar.vertices[abs(collar.vertices[:, 0]) < 8]
    assert KDTree(preform.surface.vertices).query(over_gap_mm)[0].min() > 2
    assert np.linalg.norm(over_gap_mm, axis=1).max() < OUTER_MM - 5


def test_screws_fail_their_checks_where_bone_is_too_thin(preform):
    stated = build_part(preform, Design(tabs=[(24, 0, 44)]))
    assert measure_part(stated).edge.screws[0].bone_thickness_mm == pytest.approx(2, abs=0.6)
    assert list_failed_codes(run_checks(stated)) == [CheckCode.SCREWS_IN_BONE]
    automatic = build_part(preform, Design(auto_screws=True, min_screw_bone_mm=8))
    assert not automatic.screw_holes
    assert list_failed_codes(run_checks(automatic)) == [CheckCode.SCREWS_DISTRIBUTED]


@pytest.mark.parametrize(
    ("settings", "outer_shift_mm", "inner_shift_mm"),
    [({"flatten_mm": 1.5}, -1.5, -1.5), ({"temple_mm": 3}, 3, 0)],
)
def test_reshaping_moves_faces_by_set_amount_and_keeps_rim(
    preform, inlay, settings, outer_shift_mm, inner_shift_mm
):
    part = build_part(preform, Design(**settings))
    before, after = inlay.mesh, part.mesh
    central_mm = [
        compute_heights_mm(mesh)[compute_axis_distances_mm(mesh) < 2] for mesh in (before, after)
    ]
    assert np.diff(list(map(max, central_mm))) == pytest.approx(outer_shift_mm, abs=0.25)
    assert np.diff(list(map(min, central_mm))) == pytest.approx(inner_shift_mm, abs=0.15)
    rim_mm = after.vertices[compute_axis_distances_mm(after) > HOLE_MM - 0.7]
    assert KDTree(before.vertices).query(rim_mm)[0].max() < 0.01
    assert not list_failed_codes(run_checks(part))
    unchanged = replace(part, mesh=inlay.mesh)
    assert list_failed_codes(run_checks(unchanged)) == [CheckCode.CONTOUR_MATCHES_DESIGN]


def test_flattened_onlay_passes_through_stated_point(preform):
    design = Design(edge="onlay", flatten_mm=1.5, through=[(0, 0, OUTER_MM + 1)])
    mesh = build_part(preform, design).mesh
    top_mm = mesh.vertices[compute_axis_distances_mm(mesh) < 1.5, 2].max()
    assert top_mm == pytest.approx(OUTER_MM + 1, abs=0.25)


@pytest.mark.parametrize(
    ("settings", "temple_count", "cause"),
    [
        ({"flatten_mm": 8}, 2, r"rises only 2\.\d mm"),
        ({"temple_mm": 2}, 1, "no part covers a temple"),
        ({"flatten_mm": 1}, 0, "only to a skull"),
    ],
)
def test_infeasible_reshaping_raises_input_error(preform, settings, temple_count, cause):
    other = replace(preform, temple_centres_mm=preform.temple_centres_mm[2 - temple_count :])
    with pytest.raises(InputError, match=cause):
        build_part(other, Design(**settings))


def test_temple_goes_only_to_part_that_covers_it(preform):
    distant = replace(preform, temple_centres_mm=preform.temple_centres_mm[1:])
    first, second = distribute_design(Design(temple_mm=2), [distant, preform])
    assert (first.temple_mm, second.temple_mm) == (0, 2)
