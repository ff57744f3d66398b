import numpy as np
import pytest
import torch
import trimesh
from scipy.interpolate import RBFInterpolator
from scipy.spatial.transform import Rotation

from cranioshape.geometry.closest_points import SurfaceLocator
from cranioshape.geometry.neighbours import sample_mask_indices
from cranioshape.geometry.spline import ThinPlateSpline
from cranioshape.geometry.transforms import build_affine, fit_similarity, transform_points


def test_similarity_is_recovered_and_a_mirror_image_is_not(ellipsoid_mesh):
    matrix = build_affine(0.001 * Rotation.from_rotvec([2, -1, 0.5]).as_matrix(), [4, 5, 6])
    np.testing.assert_allclose(
        fit_similarity(ellipsoid_mesh.vertices, transform_points(matrix, ellipsoid_mesh.vertices)),
        matrix,
        atol=1e-10,
    )
    assert (
        np.linalg.det(fit_similarity(ellipsoid_mesh.vertices, ellipsoid_mesh.vertices * [-1, 1, 1]))
        > 0
    )


def test_spline_matrix_agrees_with_scipy():
    sources, targets, queries = np.random.default_rng(0).normal(size=(3, 40, 3))
    expected = RBFInterpolator(sources, targets, kernel="linear", degree=1)(queries)
    np.testing.assert_allclose(
        ThinPlateSpline(sources, queries).to_matrix() @ targets, expected, atol=1e-4
    )


def test_closest_points_agree_with_a_search_of_every_triangle(ellipsoid_mesh):
    bowl = ellipsoid_mesh.select_triangles(ellipsoid_mesh.triangle_centres[:, 2] < 15)
    points = ellipsoid_mesh.vertices[::9] + np.random.default_rng(0).normal(
        size=ellipsoid_mesh.vertices[::9].shape
    )
    surface = SurfaceLocator(bowl)
    closest = surface.find_closest(points, candidate_count=40)
    _, expected, _ = trimesh.proximity.closest_point_naive(
        trimesh.Trimesh(bowl.vertices, bowl.triangles), points
    )
    np.testing.assert_allclose(closest.distances, expected, atol=1e-6)
    np.testing.assert_allclose(surface.interpolate(bowl.vertices, closest), closest.points)


def test_mirroring_keeps_a_solid_outward(ellipsoid_mesh):
    assert ellipsoid_mesh.apply_transform(np.diag([-1.0, 1, 1, 1])).volume == pytest.approx(
        4 / 3 * np.pi * 6000, rel=0.01
    )


def test_mask_indices_are_true_entries_and_repeat_if_too_few():
    mask = torch.zeros(2, 100, dtype=torch.bool)
    mask[0, 10:90], mask[1, [3, 99]] = True, True
    indices = sample_mask_indices(mask, 8)
    assert mask.gather(1, indices).all()
    assert [len(row.unique()) for row in indices] == [8, 2]
