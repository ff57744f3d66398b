import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from cranioshape.atlas.mean_bone import build_mean_bone
from cranioshape.atlas.midline import centre_on_midline
from cranioshape.atlas.regions import CRANIUM_CENTRE_MM
from cranioshape.atlas.registration import AtlasRegistration, register_to_atlas
from cranioshape.atlas.volumes import load_atlas
from cranioshape.completion import rays
from cranioshape.completion.vault import load_vault
from cranioshape.geometry.torch_volumes import get_grid_points_mm, sample_volumes
from cranioshape.geometry.transforms import build_affine, transform_points
from cranioshape.jobs.demo import remove_sphere


@pytest.mark.parametrize("skin", [0.0, 0.6])
def test_rays_measure_shell_to_tenth_of_voxel(skin):
    points_mm = get_grid_points_mm((120,) * 3, 1.5, torch.device("cpu"))
    radius_mm = (points_mm - torch.tensor(CRANIUM_CENTRE_MM)).norm(dim=-1)
    shell = (0.5 + (71.3 - radius_mm).minimum(radius_mm - 66.1) / 1.5).clamp(0, 1)
    shell += skin * (1 - (radius_mm - 79).abs() / 1.5).clamp(0, 1)
    maps_mm, hit = rays.cast_rays(
        shell[None, None], 1.5, torch.full((rays.MAP_SIZE, rays.MAP_SIZE), 75.0)
    )
    assert hit.all()
    assert maps_mm.mean((0, 1, 3, 4)).tolist() == pytest.approx([71.3, 5.2], abs=0.15)


def test_completion_is_textbook_conditional_mean():
    vault = load_vault("skull", torch.device("cpu"))
    values_mm = vault.examples_mm[:, :2].mean(1)
    is_unknown = (torch.arange(values_mm.shape[1]) // 300) == 4
    imputed_mm = vault.impute_rays(
        values_mm.masked_fill(is_unknown, 0)[None], is_unknown.expand(1, 2, -1)
    )[0, 1]
    precision = vault.get_precision_rows(vault.precision[1], torch.arange(len(vault.ray_indices)))
    covariance, deviations_mm = precision.inverse(), (values_mm - vault.mean_mm)[1].double()
    expected_mm = covariance[is_unknown][:, ~is_unknown] @ torch.linalg.solve(
        covariance[~is_unknown][:, ~is_unknown], deviations_mm[~is_unknown]
    )
    torch.testing.assert_close(
        imputed_mm[is_unknown],
        expected_mm.float() + vault.mean_mm[1, is_unknown],
        atol=5e-3,
        rtol=0,
    )
    torch.testing.assert_close(imputed_mm[~is_unknown], values_mm[1, ~is_unknown])


@pytest.mark.parametrize(
    ("name", "hole_mm"), [("skull", (65, 0, 20)), ("mandible", (30, -15, -25))]
)
@pytest.mark.parametrize(("seed", "size"), [(0, 1.1), (1, 0.75)])
def test_defective_bone_is_aligned_from_any_pose_and_size(name, hole_mm, seed, size):
    bone = remove_sphere(build_mean_bone(name), hole_mm, 55 if name == "skull" else 25)
    pose = build_affine(size * Rotation.random(None, seed).as_matrix(), [300, -100, 900])
    registration = register_to_atlas(bone.apply_transform(pose), load_atlas(name))
    points_mm = bone.get_foreground_points_mm(500)
    assert (
        np.linalg.norm(
            transform_points(registration.lps_to_atlas @ pose, points_mm) - points_mm, axis=1
        ).mean()
        < 1.5
    )


def create_mean_shell(vault, shift_mm=(0, 0, 0)):
    points_mm = get_grid_points_mm((112, 144, 112), 1.5, torch.device("cpu"))
    maps_mm, radius_mm = rays.project_maps_to_voxels(
        vault.to_maps(vault.mean_mm)[None], (112, 144, 112), 1.5
    )
    depth_mm = maps_mm[0, 0] - radius_mm
    shell = (0.5 + depth_mm.minimum(maps_mm[0, 1] - depth_mm) / 1.5).clamp(0, 1)
    return sample_volumes(
        shell[None, None], 1.5, points_mm[None] - torch.tensor(shift_mm)
    ), points_mm


def test_misaligned_skull_is_interpolated_across_half_of_its_vault():
    vault = load_vault("skull", torch.device("cpu"))
    shell, points_mm = create_mean_shell(vault, (2, 0, 1))
    values_mm, unknown = vault.measure_rays(shell * (points_mm[..., 0] < 15), 1.5)
    errors_mm = vault.impute_rays(values_mm, unknown) - vault.measure_rays(shell, 1.5)[0]
    assert errors_mm[0, 0, unknown[0, 0]].abs().median() < 0.6


def test_rays_are_reliable_up_to_square_rim_but_not_on_bevel():
    vault = load_vault("skull", torch.device("cpu"))
    shell, points_mm = create_mean_shell(vault)
    from_axis_mm, z_mm = points_mm[..., :2].norm(dim=-1), points_mm[..., 2]
    truth_mm = vault.measure_rays(shell, 1.5)[0]
    for slope in (0, 1.5):
        remaining = (0.5 + (from_axis_mm - 25 - slope * (z_mm - 64)) / 1.5).clamp(0, 1)
        values_mm, unknown = vault.measure_rays(shell * remaining, 1.5)
        assert (values_mm - truth_mm)[0, 0, ~unknown[0, 0]].abs().max() < 0.5


def test_midline_is_found_from_what_remains_of_both_sides():
    bone = remove_sphere(build_mean_bone("skull"), (70, 0, 20), 60)
    misalignment = build_affine(Rotation.from_rotvec([0, 0.03, -0.02]).as_matrix(), [2.5, 0, 0])
    registration = centre_on_midline(
        bone, AtlasRegistration(misalignment, 1.0), load_atlas("skull").shape
    )
    points_mm = bone.get_foreground_points_mm(500)
    assert (
        np.abs(transform_points(registration.lps_to_atlas, points_mm) - points_mm)[:, 0].mean()
        < 0.3
    )
