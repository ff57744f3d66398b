import numpy as np
import pytest
import trimesh

from cranioshape.geometry.mesh import Mesh, concatenate_meshes
from cranioshape.geometry.meshing import extract_isosurface
from cranioshape.geometry.overlap import (
    compute_boundary_dice,
    compute_dice,
    compute_hausdorff_95_mm,
)
from cranioshape.geometry.resampling import compute_occupancy
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.geometry.voxelising import voxelise, voxelise_shells

LEFT_HANDED_SHEARED = Grid(
    (40, 90, 130), build_affine([[-0.6, 0, 0], [0, 0.6, 0.2], [0, 0, 0.9]], [88, -100, -2])
)


def test_voxelisation_round_trips_on_a_left_handed_sheared_grid(ellipsoid_mesh):
    surface = extract_isosurface(voxelise(ellipsoid_mesh, LEFT_HANDED_SHEARED))
    assert surface.is_closed
    assert surface.volume == pytest.approx(ellipsoid_mesh.volume, rel=0.01)
    np.testing.assert_allclose(surface.vertices.mean(0), [50, -70, 15], atol=0.15)


def test_occupancy_keeps_volume_and_position(ellipsoid_mesh):
    grid = Grid.from_points(ellipsoid_mesh.vertices, 1.5, 5)
    occupancy_kji = compute_occupancy(voxelise(ellipsoid_mesh, LEFT_HANDED_SHEARED), grid).array_kji
    assert occupancy_kji.sum() * grid.voxel_mm3 == pytest.approx(ellipsoid_mesh.volume, rel=0.01)
    centre_kji = (
        np.indices(occupancy_kji.shape).reshape(3, -1) @ occupancy_kji.ravel() / occupancy_kji.sum()
    )
    np.testing.assert_allclose(grid.to_positions_mm(centre_kji), [50, -70, 15], atol=0.05)


def test_cropping_past_the_edge_pads_and_can_be_undone(ellipsoid_mesh):
    mask = voxelise(ellipsoid_mesh, LEFT_HANDED_SHEARED)
    wide = mask.crop(mask.grid.get_bounding_box(ellipsoid_mesh.vertices, 30))
    np.testing.assert_allclose(wide.get_foreground_points_mm(), mask.get_foreground_points_mm())
    np.testing.assert_array_equal(
        wide.crop_to_foreground().crop_to_grid(mask.grid).array_kji, mask.array_kji
    )


def test_overlap_measures_on_slabs():
    def create_slab(first, last):
        array_kji = np.zeros((40, 60, 60), bool)
        array_kji[first:last] = True
        return Volume(array_kji, build_affine(np.diag([1, 1, 2])))

    bone, truth, short = create_slab(0, 5), create_slab(5, 25), create_slab(5, 22)
    assert compute_dice(truth.array_kji, short.array_kji) == pytest.approx(34 / 37)
    assert compute_hausdorff_95_mm(truth, short) == pytest.approx(6)
    assert compute_boundary_dice(truth, short, bone) == 1


def test_isosurface_voxelises_to_its_mask_when_rows_hit_vertices():
    mask = Volume(np.random.default_rng(0).random((9, 10, 11)) > 0.5, LEFT_HANDED_SHEARED.ijk_to_mm)
    surface, part = extract_isosurface(mask), mask.crop((slice(3, 4), slice(-2, 6), slice(4, 20)))
    for expected in (mask, part):
        np.testing.assert_array_equal(
            voxelise(surface, expected.grid).array_kji, expected.array_kji
        )


def create_ball_with_internal_face(from_x_mm):
    """Three triangles meet at each edge of the wall's rim."""
    sphere = trimesh.creation.icosphere(5, 20)
    ball = Mesh(np.array(sphere.vertices), np.array(sphere.faces))
    cap = ball.select_triangles(ball.triangle_centres[:, 0] > from_x_mm)
    wall = cap.with_vertices(cap.vertices - np.outer(~cap.is_boundary_vertex, [2, 0, 0]))
    return ball, concatenate_meshes([ball, wall]).weld_vertices()


@pytest.mark.parametrize("from_x_mm", [19.92, 8])
def test_internal_face_does_not_change_the_mask(from_x_mm):
    grid, (ball, defective) = (
        Grid.create_centred((90, 90, 120), 0.5),
        create_ball_with_internal_face(from_x_mm),
    )
    assert not defective.is_closed
    differs = voxelise_shells(defective, grid).array_kji != voxelise(ball, grid).array_kji
    assert differs.sum() < 30


def create_self_intersecting_tube():
    """A capped tube of radius 4 mm on a circle of radius 15 mm, which overlaps itself by 90°."""
    along, around = np.meshgrid(
        np.radians(np.linspace(-45, 405, 91)), np.arange(24) * np.pi / 12, indexing="ij"
    )
    radii_mm = 15 + 4 * np.cos(around)
    vertices = np.stack([radii_mm * np.cos(along), radii_mm * np.sin(along), 4 * np.sin(around)])
    a = np.arange(along.size).reshape(along.shape)
    b = np.roll(a, -1, 1)
    sides = [np.stack([a[:-1], a[1:], b[1:]], -1), np.stack([a[:-1], b[1:], b[:-1]], -1)]
    fan = np.array([[0, n, n + 1] for n in range(1, 23)])
    triangles = [*(side.reshape(-1, 3) for side in sides), a[0][fan], a[-1][fan[:, ::-1]]]
    return Mesh(vertices.reshape(3, -1).T, np.concatenate(triangles))


@pytest.mark.parametrize("corner_order", [[0, 1, 2], [2, 1, 0]])
def test_self_intersecting_shell_is_solid(corner_order):
    tube, grid = create_self_intersecting_tube(), Grid.create_centred((24, 84, 84), 0.5)
    mask = voxelise_shells(Mesh(tube.vertices, tube.triangles[:, corner_order]), grid)
    assert mask.foreground_mm3 == pytest.approx(2 * np.pi**2 * 15 * 4**2, rel=0.03)
    assert voxelise(tube, grid).foreground_mm3 < 0.8 * mask.foreground_mm3


def test_inconsistently_oriented_shell_gives_the_same_mask(ellipsoid_mesh):
    is_flipped = np.random.default_rng(0).random((len(ellipsoid_mesh.triangles), 1)) < 0.5
    flipped = Mesh(
        ellipsoid_mesh.vertices,
        np.where(is_flipped, ellipsoid_mesh.triangles[:, ::-1], ellipsoid_mesh.triangles),
    )
    np.testing.assert_array_equal(
        voxelise_shells(flipped, LEFT_HANDED_SHEARED).array_kji,
        voxelise(ellipsoid_mesh, LEFT_HANDED_SHEARED).array_kji,
    )
