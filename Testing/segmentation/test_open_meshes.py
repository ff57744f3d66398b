import numpy as np
import pytest
import trimesh
from check_results import list_failed_codes

from cranioshape.atlas.anatomy import SKULL
from cranioshape.geometry.mesh import Mesh, compute_norms, concatenate_meshes
from cranioshape.geometry.overlap import compute_dice
from cranioshape.geometry.resampling import resample_volume
from cranioshape.implant.reconstruction_checks import check_input
from cranioshape.jobs.bone_inputs import read_bone
from cranioshape.schema.bone_annotations import (
    BoneNoteCode,
)
from cranioshape.schema.checks import CheckCode
from cranioshape.schema.errors import InputError
from cranioshape.segmentation.bone import segment_bone

INNER_MM, OUTER_MM = 30.0, 36.0


def create_sphere(radius_mm, is_kept=lambda x, y, z: z < np.inf):
    sphere = trimesh.creation.icosphere(5, radius_mm)
    mesh = Mesh(np.array(sphere.vertices), np.array(sphere.faces))
    return mesh.select_triangles(is_kept(*mesh.triangle_centres.T))


def compare_with_shell(bone, is_kept):
    """Return the mask of `bone`, the expected mask and the voxel centres, around the shell."""
    grid = bone.mask.grid.crop(bone.mask.grid.get_bounding_box(np.outer([-1, 1], [38] * 3), 0))
    centres_mm = grid.centres_mm
    is_shell = (compute_norms(centres_mm) > INNER_MM) & (compute_norms(centres_mm) < OUTER_MM)
    expected_kji = is_shell & is_kept(*np.moveaxis(centres_mm, -1, 0))
    return bone.mask.crop_to_grid(grid).array_kji, expected_kji, centres_mm


@pytest.mark.parametrize("flipped_fraction", [0, 0.5, 1])
def test_tables_are_joined_at_cut_and_at_defect_that_stays_open(flipped_fraction):
    def is_kept(x, y, z):
        return (z > -15) & ((np.hypot(x, y) > 14) | (z < 0))

    mesh = concatenate_meshes(
        [create_sphere(radius_mm, is_kept) for radius_mm in (INNER_MM, OUTER_MM)]
    )
    is_flipped = np.random.default_rng(0).random((len(mesh.triangles), 1)) < flipped_fraction
    bone = segment_bone(
        Mesh(mesh.vertices, np.where(is_flipped, mesh.triangles[:, ::-1], mesh.triangles))
    )
    mask_kji, expected_kji, centres_mm = compare_with_shell(bone, is_kept)
    assert compute_dice(mask_kji, expected_kji) > 0.97
    assert not mask_kji[compute_norms(centres_mm[..., :2]) < 12.5].any()
    assert bone.notes[-1].code is BoneNoteCode.MESH_NOT_WATERTIGHT
    assert "winding number" in bone.notes[-1].message
    assert not list_failed_codes(check_input(bone, SKULL, np.array([[14.0, 0, 30]])))


def test_wide_opening_in_one_table_is_spanned_and_fails_check_only_near_defect():
    outer = create_sphere(OUTER_MM, lambda x, y, z: (np.hypot(x, y) > 13) | (z < 0))
    bone = segment_bone(concatenate_meshes([outer, create_sphere(INNER_MM)]))
    mask_kji, expected_kji, _ = compare_with_shell(bone, lambda x, y, z: True)
    assert compute_dice(mask_kji, expected_kji) > 0.98
    assert mask_kji[-20:, 76, 76].any()
    for point_mm, is_passed in (((12.0, 0, 33), False), ((0.0, 0, -33), True)):
        (result,) = check_input(bone, SKULL, np.array([point_mm]))
        assert (result.code, result.passed) == (CheckCode.NO_MESH_OPENING, is_passed)


@pytest.mark.parametrize("min_z_mm", [-30, 28])
def test_single_sheet_is_refused(min_z_mm):
    with pytest.raises(InputError, match="open surface with no inner side"):
        segment_bone(create_sphere(40, lambda x, y, z: z > min_z_mm))


def test_real_mandible_of_open_patches_matches_its_closed_version(data_directory):
    closed = read_bone(data_directory / "meshes/jaw_smooth.obj").mask.crop_to_foreground()
    patched = read_bone(data_directory / "meshes/jaw_t.obj").mask
    assert (
        compute_dice(resample_volume(patched, closed.grid).array_kji > 0.5, closed.array_kji) > 0.9
    )


def test_real_skull_with_walls_at_its_sutures_has_empty_cavity(data_directory):
    points_mm = read_bone(data_directory / "meshes/Skull.obj").mask.get_foreground_points_mm()
    assert compute_norms(points_mm - (-127, 90, -65)).min() > 35
