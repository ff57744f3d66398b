"""Cutting guides on phantoms, and on the mean mandible through the command."""

import json
from dataclasses import replace

import numpy as np
import pytest
import trimesh
from check_results import list_failed_codes
from samples import create_defective_mandible
from scipy.spatial import KDTree

from benchmarks.inspection import is_solid, measure_intrusions_mm
from cranioshape import GuideSettings, InputError
from cranioshape.cli import main
from cranioshape.geometry.mesh import Mesh, concatenate_meshes, dot, normalize_vectors
from cranioshape.geometry.signed_distance import interpolate_volume
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.geometry.voxelising import voxelise
from cranioshape.implant.guides.checks import check_guide, measure_guide
from cranioshape.implant.guides.kit import check_cuts, design_guides
from cranioshape.implant.guides.play import MAX_PLAY_MM, measure_play_mm
from cranioshape.implant.guides.saw_plan import plan_saw_cuts
from cranioshape.implant.guides.seat import Seat
from cranioshape.implant.guides.site import SkullSite
from cranioshape.implant.guides.solid import remove_fragile_lobes
from cranioshape.io.meshes import read_mesh, write_mesh
from cranioshape.io.region_markups import write_markup_region
from cranioshape.io.volumes import write_mask
from cranioshape.schema.checks import CheckCode
from cranioshape.schema.implant_inputs import CuttingPlanes
from cranioshape.segmentation.bone import Bone

UP = np.array([0.0, 0.0, 1.0])
# Far from the phantoms, so that they have no eye, teeth or sinus.
SITE = SkullSite(build_affine(np.eye(3), (500, 0, 0)))
SETTINGS = GuideSettings(kerf_mm=1.5, max_arm_mm=25)
TUMOUR_MM, TUMOUR_RADIUS_MM = np.array([0.0, 0.0, 69.0]), 13.0


def create_ball(centre_mm, radius_mm):
    sphere = trimesh.creation.icosphere(3)
    return Mesh(centre_mm + radius_mm * np.array(sphere.vertices), np.array(sphere.faces))


def create_vault(compute_relief_mm=lambda x, y: 0, spacing_mm=(1, 1, 1)):
    """Return the top of a spherical shell from 64 to 70 mm, with a relief on its outer face."""
    shape_kji = tuple(
        int(size / step) for size, step in zip((50, 110, 110), spacing_mm[::-1], strict=True)
    )
    grid = Grid(shape_kji, build_affine(np.diag(spacing_mm), (-54.7, -54.6, 30.3)))
    x, y, _ = np.moveaxis(grid.centres_mm, -1, 0)
    inside_mm = np.linalg.norm(grid.centres_mm, axis=-1) - 64
    inside_mm = np.minimum(inside_mm, 6 + compute_relief_mm(x, y) - inside_mm)
    mask = Volume(inside_mm > 0, grid.ijk_to_mm)
    if max(spacing_mm) > 1:
        return Bone(mask)
    return Bone(mask, Volume((0.5 + inside_mm / 2).clip(0, 1).astype(np.float32), grid.ijk_to_mm))


def compute_bumps_mm(x, y):
    """Two bumps that lie beyond a frame around the tumour, but within an arm's reach."""
    return sum(5 * np.exp(-((x - a) ** 2 + (y - b) ** 2) / 50) for a, b in ((34, 8), (-14, 33)))


@pytest.fixture(scope="module")
def vault():
    return create_vault(compute_bumps_mm)


@pytest.fixture(scope="module")
def plan(vault):
    return plan_saw_cuts(vault, create_ball(TUMOUR_MM, TUMOUR_RADIUS_MM - 3), 3.0)


@pytest.fixture(scope="module")
def kit(plan):
    return design_guides(plan, SITE, SETTINGS)


def test_frame_is_one_solid_that_seats_and_lifts_off(kit, vault, tmp_path):
    assert list_failed_codes(kit.check_results) == []
    (summary,) = kit.summary.guides
    assert (summary.style, len(summary.hole_bone_mm)) == ("frame", 3)
    assert min(summary.hole_bone_mm) > 5.5
    assert summary.arm_count >= 1
    write_mesh(tmp_path / "guide.stl", kit.meshes[0])
    assert is_solid(tmp_path / "guide.stl")
    written = trimesh.load_mesh(tmp_path / "guide.stl")
    assert written.euler_number == 2 - 2 * 4  # the window and three holes
    assert max(measure_intrusions_mm(written, summary.lift_axis_lps, vault.occupancy)) < 0.05


def test_straight_blade_along_frame_makes_the_hole_and_takes_kerf_from_piece(kit, plan):
    guide = kit.meshes[0]
    radii_mm, heights_mm = np.hypot(*guide.vertices[:, :2].T), guide.vertices[:, 2]
    inward = -dot(guide.vertex_normals[:, :2], normalize_vectors(guide.vertices[:, :2]))
    above_mm = np.linalg.norm(guide.vertices, axis=1) - 70
    is_wall = (radii_mm < 17) & (inward > 0.8) & (above_mm > 1) & (above_mm < 4)
    blade = np.polynomial.Polynomial.fit(heights_mm[is_wall], radii_mm[is_wall], 1)

    def measure_offsets_mm(mesh):
        vertices = mesh.vertices[np.abs(np.linalg.norm(mesh.vertices, axis=1) - 67) < 2]
        return blade(vertices[:, 2]) - np.hypot(*vertices[:, :2].T)

    assert np.abs(measure_offsets_mm(plan.region)).max() < 0.25
    assert np.median(measure_offsets_mm(kit.resected_pieces[0])) == pytest.approx(1.5, abs=0.15)
    # The blade passes outside the round region at every depth, and touches it.
    depths_mm = np.linspace(63, 68.5, 12)
    region_mm = np.sqrt(TUMOUR_RADIUS_MM**2 - (depths_mm - TUMOUR_MM[2]) ** 2)
    assert (blade(depths_mm) - region_mm).min() == pytest.approx(0, abs=0.2)
    assert kit.summary.piece_mm3[0] < kit.summary.planned_mm3 < kit.summary.removed_mm3


def translate(guide, offset_mm):
    return replace(guide, mesh=guide.mesh.with_vertices(guide.mesh.vertices + offset_mm))


FAULTS = {
    CheckCode.GUIDE_NO_PENETRATION: lambda guide: translate(guide, -0.6 * UP),
    CheckCode.GUIDE_SEATS: lambda guide: translate(guide, 1.0 * UP),
    CheckCode.GUIDE_GIVES_CUT: lambda guide: translate(guide, (0.8, 0, 0.3)),
    CheckCode.GUIDE_LIFTS_OFF: lambda guide: replace(
        guide, seat=replace(guide.seat, lift_axis=normalize_vectors(np.array([1, 0, 0.2])))
    ),
    CheckCode.GUIDE_WATERTIGHT: lambda guide: replace(
        guide, mesh=Mesh(guide.mesh.vertices, guide.mesh.triangles[1:])
    ),
    CheckCode.GUIDE_FIXED: lambda guide: replace(
        guide, holes=[replace(hole, entry_mm=hole.entry_mm * (0, 0, 1)) for hole in guide.holes]
    ),
}


@pytest.mark.parametrize("code", FAULTS)
def test_faulty_guide_fails_its_check(kit, plan, code):
    guide, resection = FAULTS[code](kit.guides[0]), plan.resections[0]
    summary = measure_guide(guide, resection.cuts[0], resection.faces[0], SITE, SETTINGS)
    assert code in list_failed_codes(check_guide(0, guide, summary, SITE))


def test_thin_bone_under_a_screw_fails_the_check(kit):
    summary = replace(kit.summary.guides[0], hole_bone_mm=(6, 6, 1.2))
    assert list_failed_codes(check_guide(0, kit.guides[0], summary, SITE)) == [
        CheckCode.GUIDE_FIXED
    ]


def test_frame_avoids_metal_that_would_fail_the_check_and_takes_stated_holes(kit, plan):
    site = replace(SITE, obstacles_mm=(np.linspace((0, -22, 67), (0, -22, 74), 15),))
    unaware = check_guide(0, kit.guides[0], kit.summary.guides[0], site)
    assert list_failed_codes(unaware) == [CheckCode.GUIDE_CLEARS_OBSTACLES]

    holes_mm = [(20, 0, 67), (-20, 0, 67)]
    settings = replace(SETTINGS, max_arm_mm=0, holes=holes_mm, direction=(0.1, 0, -1))
    aware = design_guides(plan, site, settings)
    # Without arms it is a ring on a sphere, and that is all that is wrong with it.
    assert list_failed_codes(aware.check_results) == [CheckCode.GUIDE_SEAT_UNIQUE]
    (guide,) = aware.guides
    np.testing.assert_allclose([hole.entry_mm for hole in guide.holes], holes_mm, atol=0.3)
    np.testing.assert_allclose(guide.seat.lift_axis, normalize_vectors(np.array([-0.1, 0, 1])))


def test_fixing_holes_avoid_screws_of_implant(kit, plan):
    screws_mm = tuple(hole.entry_mm for hole in kit.guides[0].holes)
    (guide,) = design_guides(plan, replace(SITE, screws_mm=screws_mm), SETTINGS).guides
    distances_mm = KDTree(screws_mm).query([hole.entry_mm for hole in guide.holes])[0]
    assert len(distances_mm) == 3
    assert distances_mm.min() >= 5


def test_lobe_on_a_thin_neck_is_removed_and_one_on_a_strut_stays():
    grid = Grid.create_centred((30, 30, 110), 0.45)
    x, y, z = np.moveaxis(grid.centres_mm, -1, 0)
    balls_mm = [
        radius - np.sqrt((x - a) ** 2 + y**2 + z**2) for a, radius in ((0, 6), (-15, 3), (15, 3))
    ]
    rods_mm = np.minimum(np.where(x < 0, 0.6, 2.0) - np.hypot(y, z), 15 - np.abs(x))
    solid = Volume(np.maximum.reduce([*balls_mm, rods_mm]), grid.ijk_to_mm)
    remove_fragile_lobes(solid, 1.9)
    kept_mm = x[solid.array_kji > 0]
    assert kept_mm.min() > -9
    assert kept_mm.max() > 17


def measure_ring_play_mm(bone):
    ends_mm = np.array([(-25, -25, 60), (25, 25, 70)])
    seat = Seat.create(bone.occupancy or bone.mask, (), UP, ends_mm, 20)
    radii_mm = np.hypot(*seat.surface.vertices[:, :2].T)
    return measure_play_mm(seat, seat.surface.vertices[(radii_mm > 14) & (radii_mm < 26)])


def test_steps_of_thick_slices_do_not_count_as_a_seat():
    assert measure_ring_play_mm(create_vault(spacing_mm=(1, 1, 3))) > 2 * MAX_PLAY_MM


def test_ring_that_also_fits_turned_round_has_no_unique_seat():
    def compute_ridge_mm(x, y):
        return 4 * np.exp(-(y**2) / 40)

    def compute_cross_mm(x, y):
        return compute_ridge_mm(x, y) + compute_ridge_mm(y, x) / 2

    def compute_tee_mm(x, y):
        return compute_ridge_mm(x, y) + compute_ridge_mm(y, x) * (y > 0)

    assert measure_ring_play_mm(create_vault(compute_cross_mm)) > 30
    assert measure_ring_play_mm(create_vault(compute_tee_mm)) < MAX_PLAY_MM


def test_cut_that_leaves_the_region_or_takes_far_more_fails_the_check(plan):
    (resection,) = plan.resections
    for offset_mm, quantity in ((-1.5, "residue_mm"), (5.0, "mean_excess_mm")):
        hole_mm = Volume(resection.hole_mm.array_kji + offset_mm, resection.hole_mm.ijk_to_mm)
        result = check_cuts(replace(plan, resections=(replace(resection, hole_mm=hole_mm),)))
        assert (result.passed, result.criterion.quantity) == (False, quantity)


def test_region_that_only_thins_the_vault_makes_no_hole_through_it(vault):
    (resection,) = plan_saw_cuts(vault, create_ball((0, 0, 80), 13), 0).resections
    assert np.linalg.norm(resection.removed.vertices, axis=1).min() > 66.5


def test_each_of_two_regions_gets_its_own_cut(vault):
    region = concatenate_meshes([create_ball((x, 0, 65), 7 + x / 12) for x in (-12, 12)])
    plan = plan_saw_cuts(vault, region, 0)
    centres_mm = [resection.removed.vertices.mean(0)[0] for resection in plan.resections]
    assert centres_mm == pytest.approx([12, -12], abs=1)
    assert len(plan.region.split_components()) == 2


def test_cut_encloses_a_tumour_that_has_replaced_the_bone(vault):
    tumour = voxelise(create_ball((0, 0, 67), 9), vault.mask.grid)
    bone = Bone(Volume(vault.mask.array_kji & ~tumour.array_kji, tumour.ijk_to_mm))
    is_hole = voxelise(plan_saw_cuts(bone, tumour, 0).region, tumour.grid).array_kji
    assert is_hole[tumour.array_kji & vault.mask.array_kji].all()


def test_plane_that_grazes_a_tooth_stays_a_plane():
    grid = Grid.create_centred((101, 41, 141), 0.5)
    x, y, z = np.moveaxis(grid.centres_mm, -1, 0)
    is_body = (np.hypot(y / 5, (z + 10) / 10) < 1) & (np.abs(x) < 30)
    is_tooth = (x > 9.2) & (x < 14) & (np.abs(y) < 3) & (z > -2) & (z < 18)
    planes = CuttingPlanes(np.array([[(10.0, 0, -10), (1, 0, 0)]]))
    plan = plan_saw_cuts(Bone(Volume(is_body | is_tooth, grid.ijk_to_mm)), planes, 0)
    (cut,) = plan.resections[0].cuts
    np.testing.assert_allclose(cut.section_mm[:, 0], 10, atol=1e-6)
    assert cut.section_mm[:, 2].max() > 17


def test_loose_piece_has_no_cut_to_guide():
    grid = Grid.create_centred((30, 30, 60), 1.0)
    pieces = concatenate_meshes([create_ball((x, 0, 0), 6) for x in (-15, 15)])
    with pytest.raises(InputError, match="no cut to guide"):
        plan_saw_cuts(Bone(voxelise(pieces, grid)), create_ball((15, 0, 0), 10), 0)


def test_command_writes_slots_at_the_planes_and_an_implant_that_fits_between(tmp_path):
    defective, missing = create_defective_mandible()
    jaw = Volume(defective.array_kji | missing.array_kji, defective.ijk_to_mm)
    origins_mm = np.array([(14.0, -37, -25), (34, -8, -15)])
    inward = normalize_vectors(np.array([(1, 0.6, 0), (-0.4, -1, -0.2)]))
    write_mask(tmp_path / "jaw.nrrd", jaw)
    write_markup_region(
        tmp_path / "cuts.mrk.json", CuttingPlanes(np.stack([origins_mm, inward], 1))
    )
    arguments = ["implant", tmp_path / "jaw.nrrd", "--remove", tmp_path / "cuts.mrk.json"]
    options = f"--anatomy mandible --margin 2 --guide --kerf 1.4 --samples 1 --out {tmp_path}/out"
    assert main([*map(str, arguments), *options.split()]) == 0

    directory = tmp_path / "out/jaw"
    report = json.loads((directory / "report.json").read_text())
    implant, piece = (read_mesh(directory / f"{name}.stl") for name in ("implant", "resected"))
    guides = [
        read_mesh(directory / summary["file"]).weld_vertices()
        for summary in report["resection"]["guides"]
    ]
    assert [summary["file"] for summary in report["resection"]["guides"]] == [
        "guide.stl",
        "guide_2.stl",
    ]
    in_gap_mm = implant.vertices[interpolate_volume(jaw, implant.vertices) > 0.9]
    for guide, origin_mm, normal in zip(guides, origins_mm - 2 * inward, inward, strict=True):
        assert guide.is_closed
        assert len(guide.split_components()) == 1
        depths_mm, facing = (guide.vertices - origin_mm) @ normal, guide.vertex_normals @ normal
        is_slot = np.abs(depths_mm - 0.7) < 2
        walls_mm = [np.median(depths_mm[is_slot & (sign * facing > 0.99)]) for sign in (1, -1)]
        assert walls_mm == pytest.approx([-0.05, 1.45], abs=0.02)
        assert ((piece.vertices - origin_mm) @ normal).min() == pytest.approx(1.4, abs=0.1)
        assert ((in_gap_mm - origin_mm) @ normal).min() == pytest.approx(0.3, abs=0.15)
    assert KDTree(guides[0].vertices).query(guides[1].vertices[::20])[0].min() > 3
    restored = read_mesh(directory / "restored_mandible.stl")
    assert restored.volume == pytest.approx(jaw.foreground_mm3, rel=0.04)
    assert len(report["implants"][0]["gap"]["sections"]) == 2
