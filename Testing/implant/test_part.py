"""Parts for a spherical skull, whose every measure is known."""

from dataclasses import replace

import numpy as np
import pytest
import trimesh
from check_results import list_failed_codes
from manifold3d import Manifold
from manifold3d import Mesh as ManifoldMesh

from benchmarks.inspection import has_self_intersection, inspect_implant, is_solid
from cranioshape import Design, InputError
from cranioshape.atlas.anatomy import SKULL
from cranioshape.completion.surfaces import extract_mask_surface
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.implant.measurements import measure_part
from cranioshape.implant.mould import build_mould
from cranioshape.implant.part import build_part, distribute_design
from cranioshape.implant.part_checks import check_part
from cranioshape.implant.preform import ImplantPreform
from cranioshape.implant.trial_bone import build_rim_collar
from cranioshape.io.meshes import write_mesh
from cranioshape.schema.checks import CheckCode

INNER_MM, OUTER_MM, HOLE_MM = 64.0, 70.0, 22.0
SHEARED = build_affine([[-0.5, 0, 0], [0, 0.5, 0], [0, 0.1, 0.6]], (0, 0, 58))


class SphericalDefect:
    def __init__(self, is_lost, inner_mm=INNER_MM):
        grid = Grid.create_centred((80, 170, 170), 1).apply_transform(SHEARED)
        x, y, z = np.moveaxis(grid.centres_mm, -1, 0)
        radius_mm = np.sqrt(x**2 + y**2 + z**2)
        shell = (radius_mm > inner_mm) & (radius_mm < OUTER_MM)
        lost = shell & is_lost(x, y, z, OUTER_MM - radius_mm)
        self.bone, self.lost = (
            Volume(mask_kji, grid.ijk_to_mm) for mask_kji in (shell & ~lost, lost)
        )
        self.preform = ImplantPreform(
            extract_mask_surface(self.lost.crop_to_foreground()), self.bone.pad(1), np.zeros(3)
        )

    def create_part(self, **settings):
        return build_part(self.preform, Design(**settings))

    def inspect_part(self, part, directory):
        write_mesh(directory / "part.stl", part.mesh)
        return inspect_implant(directory / "part.stl", part.insertion_axis, self.bone, self.lost)


@pytest.fixture(scope="module")
def round_defect():
    return SphericalDefect(lambda x, y, z, depth: np.hypot(x, y) < HOLE_MM)


def to_trimesh(mesh):
    return trimesh.Trimesh(mesh.vertices, mesh.triangles)


def to_manifold(mesh):
    return Manifold(
        ManifoldMesh(mesh.vertices.astype(np.float32), mesh.triangles.astype(np.uint32))
    )


def compute_radii_mm(part, within_mm=15):
    vertices = part.mesh.vertices[np.hypot(*part.mesh.vertices[:, :2].T) < within_mm]
    return np.linalg.norm(vertices, axis=1)


def list_failed_checks(part):
    return list_failed_codes(check_part(0, part, measure_part(part), SKULL))


@pytest.mark.parametrize("clearance_mm", [0, 0.3, 1.0])
def test_part_is_flush_solid_with_its_clearance(round_defect, tmp_path, clearance_mm):
    part = round_defect.create_part(clearance_mm=clearance_mm)
    inspection, measurements = round_defect.inspect_part(part, tmp_path), measure_part(part)
    assert inspection.is_solid
    assert max(inspection.penetration_mm, inspection.collision_mm) <= 0.1
    assert inspection.gap_mm == pytest.approx(max(clearance_mm, 0.2), abs=0.1)
    assert np.median(measurements.gaps_mm) == pytest.approx(inspection.gap_mm, abs=0.05)
    assert np.median(measurements.thickness_mm) == pytest.approx(OUTER_MM - INNER_MM, abs=0.1)
    assert not list_failed_checks(part)
    outer_mm = compute_radii_mm(part, HOLE_MM - 2)
    assert np.abs(outer_mm[outer_mm > 67] - OUTER_MM).max() < 0.25


def test_insertion_axis_follows_slanted_cut_and_wrong_axis_loses_volume(tmp_path):
    case = SphericalDefect(lambda x, y, z, depth: np.hypot(x - 0.6 * (z - 67), y) < 16)
    best, straight = case.create_part(), case.create_part(direction=(0, 0, -2))
    assert best.insertion_axis @ [0.6, 0, 1] / np.hypot(0.6, 1) > np.cos(np.radians(6))
    assert straight.insertion_axis.tolist() == [0, 0, 1]
    assert straight.mesh.volume < 0.95 * best.mesh.volume
    assert case.inspect_part(straight, tmp_path).collision_mm == 0


def test_undercuts_are_trimmed_unless_they_are_kept(tmp_path):
    case = SphericalDefect(lambda x, y, z, depth: np.hypot(x, y) < HOLE_MM + 0.5 * depth)
    trimmed, kept = case.create_part(), case.create_part(keep_undercuts=True)
    assert case.inspect_part(trimmed, tmp_path).collision_mm == 0
    assert trimmed.mesh.volume > 0.99 * case.create_part(direction=(0, 0, 1)).mesh.volume
    assert not list_failed_checks(trimmed)
    assert case.inspect_part(kept, tmp_path).collision_mm > 0.5
    assert list_failed_checks(kept) == [CheckCode.INSERTABLE]


def test_where_no_direction_works_part_is_untrimmed_and_check_fails():
    case = SphericalDefect(lambda x, y, z, depth: np.hypot(x, y) < 9 + 2.5 * depth)
    part = case.create_part()
    assert not part.undercuts_removed
    assert part.mesh.volume > 0.8 * case.preform.surface.volume
    assert CheckCode.INSERTABLE in list_failed_checks(part)


@pytest.mark.parametrize(
    ("settings", "thickness_mm"),
    [({"thickness_mm": 3}, 3), ({"thickness_mm": 9}, 9), ({"min_thickness_mm": 8}, 8)],
)
def test_thickness_changes_on_inside_alone(round_defect, settings, thickness_mm):
    part = round_defect.create_part(**settings)
    assert compute_radii_mm(part).max() == pytest.approx(OUTER_MM, abs=0.2)
    assert compute_radii_mm(part).min() == pytest.approx(OUTER_MM - thickness_mm, abs=0.25)
    assert not list_failed_checks(part)


def test_thin_bone_is_thickened_by_default():
    part = SphericalDefect(
        lambda x, y, z, depth: np.hypot(x, y) < HOLE_MM, OUTER_MM - 1.1
    ).create_part()
    assert np.ptp(compute_radii_mm(part)) > Design.min_thickness_mm
    assert not list_failed_checks(part)


def test_holes_and_tabs_pass_through_where_they_were_placed(round_defect, tmp_path):
    hole_mm, tab_mm = np.array([0, 15, 68.4]), np.array([28, 0, 64.2])
    part = round_defect.create_part(
        drainage_mm=2, drainage_spacing_mm=9, screw_mm=3, holes=[hole_mm], tabs=[tab_mm]
    )
    inspection, mesh = round_defect.inspect_part(part, tmp_path), to_trimesh(part.mesh)
    assert inspection.is_solid
    assert inspection.penetration_mm == inspection.collision_mm == 0
    assert len(part.drainage_holes) >= 5
    assert 1 - mesh.euler_number // 2 == len(part.drainage_holes) + 2
    for screw_mm in (hole_mm, tab_mm):
        axis = screw_mm / np.linalg.norm(screw_mm)
        entry_vertices = mesh.vertices[np.abs(mesh.vertices @ axis - 70.2) < 1.5]
        assert np.linalg.norm(np.cross(entry_vertices, axis), axis=1).min() == pytest.approx(
            1.5, abs=0.3
        )
    assert not list_failed_checks(part)


@pytest.mark.parametrize("lift_mm", [3, -2])
def test_surface_follows_point_while_rim_stays(round_defect, lift_mm):
    before, after = (
        round_defect.create_part().mesh,
        round_defect.create_part(through=[(0, 0, OUTER_MM + lift_mm)]).mesh,
    )
    from_axis_mm, displacements_mm = (
        np.hypot(*before.vertices[:, :2].T),
        after.vertices - before.vertices,
    )
    assert after.vertices[from_axis_mm < 0.6, 2].max() == pytest.approx(OUTER_MM + lift_mm, abs=0.1)
    assert np.abs(displacements_mm[from_axis_mm > HOLE_MM - 2]).max() < 0.01
    assert not has_self_intersection(to_trimesh(after))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"holes": [(40, 0, 57)]}, "off the implant"),
        ({"tabs": [(60, 0, 36)]}, "over 20 mm from the rim"),
        ({"through": [(20, 0, 75)]}, "cannot bend smoothly"),
        ({"clearance_mm": float("nan")}, "must be from 0 to 2"),
        ({"direction": (0, 0, 0)}, "must not be zero"),
        ({"holes": [(1, 2)]}, "three numbers"),
        ({"holes": [1, 2, 3]}, "three numbers"),
        ({"direction": ("L", "P", "S")}, "three numbers"),
    ],
)
def test_infeasible_setting_raises_input_error(round_defect, settings, cause):
    with pytest.raises(InputError, match=cause):
        round_defect.create_part(**settings)


def test_design_points_and_direction_are_assigned_to_nearest_preform(round_defect):
    rotation = build_affine(np.diag([1, -1, -1]))
    below = ImplantPreform(
        round_defect.preform.surface.apply_transform(rotation),
        round_defect.preform.bone_occupancy.apply_transform(rotation),
        np.zeros(3),
    )
    design = Design(direction=(0, 0.2, -1), holes=[(0, 5, 70)], tabs=[(25, 0, -65)])
    upper, lower = distribute_design(design, [round_defect.preform, below])
    assert (upper.direction, upper.holes, upper.tabs) == (None, design.holes, ())
    assert (lower.direction, lower.holes, lower.tabs) == (design.direction, (), design.tabs)


def test_mould_cavity_matches_part_and_halves_separate(round_defect, tmp_path):
    part = round_defect.create_part(thickness_mm=4)
    halves = build_mould(round_defect.create_part(thickness_mm=4, drainage_mm=2))
    for half in (halves.outer, halves.inner):
        write_mesh(tmp_path / "half.stl", half)
        assert is_solid(tmp_path / "half.stl")
    outer, inner, casting = map(to_manifold, (halves.outer, halves.inner, part.mesh))
    # A cylinder about the part holds the cavity, and a film of the parting's play.
    core = Manifold.cylinder(17, HOLE_MM + 3).translate((0, 0, 57))
    cavity = core - outer - inner
    assert (cavity ^ casting).volume() > 0.99 * casting.volume()
    assert cavity.volume() < 1.02 * casting.volume()
    for step_mm in (0, 0.5, 2, 5):
        translation_mm = tuple(step_mm * part.insertion_axis)
        for lifted, fixed in ((outer, inner), (outer, casting), (casting, inner)):
            assert (lifted.translate(translation_mm) ^ fixed).volume() < 0.003 * casting.volume()

    # Without the keys, the halves could slide along their level flanges.
    corners = Manifold.cube((200, 200, 200), True) - Manifold.cylinder(200, HOLE_MM + 12)
    assert (outer.translate((1.5, 0, 0)) ^ inner ^ corners).volume() > 30


def test_trial_bone_is_solid_collar_that_fits_part(round_defect, tmp_path):
    ring, part = build_rim_collar(round_defect.preform), round_defect.create_part().mesh
    write_mesh(tmp_path / "ring.stl", ring)
    assert is_solid(tmp_path / "ring.stl")
    assert to_trimesh(ring).euler_number == 0
    assert (to_manifold(ring) ^ to_manifold(part)).volume() < 0.1
    assert np.hypot(*ring.vertices[:, :2].T).min() == pytest.approx(HOLE_MM, abs=0.4)


def test_inspection_detects_self_intersection_and_penetration(round_defect, tmp_path):
    ball = trimesh.creation.icosphere(3)
    assert not has_self_intersection(ball)
    ball.vertices[0] *= -1.2
    assert has_self_intersection(ball)
    part = round_defect.create_part()
    write_mesh(
        tmp_path / "off.stl", part.mesh.apply_transform(build_affine(np.eye(3), (1.3, 0, 0)))
    )
    inspection = inspect_implant(
        tmp_path / "off.stl", part.insertion_axis, round_defect.bone, round_defect.lost
    )
    assert inspection.penetration_mm == pytest.approx(1.1, abs=0.25)


def test_coverage_is_measured_for_a_bent_part(round_defect):
    part = round_defect.create_part(through=[(0, 0, OUTER_MM + 3)])
    assert measure_part(part).uncovered_fraction < 0.01
    half = part.unbent_mesh.select_triangles(part.mesh.vertices[part.mesh.triangles[:, 0], 0] > 0)
    shifted = half.apply_transform(build_affine(np.eye(3), (0, 0, 4)))
    assert measure_part(replace(part, unbent_mesh=shifted)).uncovered_fraction > 0.3


def test_bending_leaves_tab_on_bone(round_defect):
    before, after = (
        round_defect.create_part(tabs=[(34, 0, 61)], through=points_mm).mesh
        for points_mm in ([], [(4, 0, 67)])
    )
    on_tab = before.vertices[:, 0] > HOLE_MM + 1
    assert on_tab.any()
    assert np.abs(after.vertices - before.vertices)[on_tab].max() < 0.01
