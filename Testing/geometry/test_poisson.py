import numpy as np
import pytest
import torch

from cranioshape.geometry.closest_points import SurfaceLocator
from cranioshape.geometry.meshing import extract_isosurface
from cranioshape.geometry.poisson import compute_indicator_field, reconstruct_surface
from cranioshape.geometry.sampling import sample_even_points, sample_farthest_indices
from cranioshape.geometry.volume import Grid, Volume


def test_oriented_points_on_a_ball_give_its_inside():
    normals = torch.nn.functional.normalize(torch.randn(4000, 3), dim=1)
    centre = np.array([0.15, -0.1, 0.05])
    field = compute_indicator_field(
        0.2 * normals + torch.tensor(centre).float(), normals, 32
    ).numpy()
    inside = Volume(field > 0, Grid.create_centred(field.shape, 1 / 32).ijk_to_mm)
    np.testing.assert_allclose(inside.get_foreground_points_mm().mean(0), centre, atol=0.01)
    assert inside.array_kji.mean() == pytest.approx(4 / 3 * np.pi * 0.2**3, rel=0.1)


def test_points_on_a_thin_cap_give_its_solid():
    grid = Grid.create_centred((160, 160, 160), 1.0)
    centres_mm = grid.centres_mm
    signed_distance_mm = np.minimum(
        3 - abs(np.linalg.norm(centres_mm, axis=-1) - 70), centres_mm[..., 2] - 50
    )
    cap = extract_isosurface(Volume(signed_distance_mm + 10, grid.ijk_to_mm), 10)
    reconstructed = reconstruct_surface(
        sample_even_points(cap, 1600, np.random.default_rng(0)), torch.device("cpu")
    )
    assert reconstructed.is_closed and reconstructed.volume == pytest.approx(cap.volume, rel=0.1)
    assert SurfaceLocator(cap).find_closest(reconstructed.vertices).distances.mean() < 0.3


def test_each_point_is_the_farthest_from_those_before_it():
    points = np.random.default_rng(0).random((300, 3))
    indices = sample_farthest_indices(points, 60)
    for rank in range(1, 60):
        distances = np.linalg.norm(points[:, None] - points[indices[:rank]], axis=2).min(1)
        assert distances.argmax() == indices[rank]
