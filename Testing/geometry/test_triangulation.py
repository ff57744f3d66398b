import numpy as np
import pytest

from cranioshape import InputError
from cranioshape.geometry.closest_points import SurfaceLocator
from cranioshape.geometry.mesh import dot, normalize_vectors
from cranioshape.geometry.triangulation import triangulate_points


@pytest.mark.parametrize("point_count", [3000, 70_000])
def test_random_points_on_a_sphere_give_its_outward_surface_with_its_hole(point_count):
    points = normalize_vectors(np.random.default_rng(0).normal(size=(point_count, 3)))
    mesh = triangulate_points(points[points[:, 2] < 0.8] + 50)
    assert mesh.triangle_areas.sum() == pytest.approx(2 * np.pi * 1.8, rel=0.03)
    is_outward = dot(mesh.triangle_normals, mesh.triangle_centres - 50) > 0
    assert np.average(is_outward, weights=mesh.triangle_areas) > 0.999
    assert SurfaceLocator(mesh).find_closest(np.array([[50.0, 50, 51]])).distances > 0.5


def test_regular_grid_is_covered_once():
    points = np.c_[np.indices((30, 30)).reshape(2, -1).T, np.zeros(900)]
    assert triangulate_points(points).triangle_areas.sum() == pytest.approx(29**2, rel=0.02)


@pytest.mark.parametrize("points", [np.eye(3), np.arange(500.0)[:, None] * (1, 0, 0)])
def test_points_that_span_no_surface_are_refused(points):
    with pytest.raises(InputError, match="has no triangles"):
        triangulate_points(points)
