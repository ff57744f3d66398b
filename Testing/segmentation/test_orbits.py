"""A left orbit of known shape, in the atlas's frame, whose floor and medial wall do not show."""

import numpy as np
import pytest
from scipy import ndimage

from cranioshape.atlas.regions import ORBIT_CENTRE_MM
from cranioshape.geometry.signed_distance import interpolate_volume
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.segmentation.orbits import find_orbital_walls

# As after an imperfect registration.
CENTRE_MM = np.add(ORBIT_CENTRE_MM, (1.5, -2, 2))
GRID = Grid.create_centred((72, 72, 72), 0.9).apply_transform(build_affine(np.eye(3), CENTRE_MM))
RADIUS_MM, MEDIAL_MM = 18.0, 14.0
FISSURE, THIN_ROOF = np.array([[0.8, 0.6, 0.0], [0.0, 0.28, 0.96]])
FLUID_MM, FRACTURE_MM = np.array([[-MEDIAL_MM, 2, 6], [-MEDIAL_MM, 2, -5]])


@pytest.fixture(scope="module")
def closed_orbit():
    """Return the occupancy of the bone, and that of each orbit's added walls."""
    offsets_mm = GRID.centres_mm - CENTRE_MM
    x, y, z = np.moveaxis(offsets_mm, -1, 0)
    radii_mm = np.linalg.norm(offsets_mm, axis=-1)
    beyond_mm = np.maximum(radii_mm - RADIUS_MM, -x - MEDIAL_MM)

    def select_cone(direction, radius_mm):
        return np.linalg.norm(offsets_mm - RADIUS_MM * direction, axis=-1) < radius_mm

    def select_medial_cell(centre_mm):
        return (np.hypot(y - centre_mm[1], z - centre_mm[2]) < 4.5) & (x > -MEDIAL_MM - 6) & (x < 0)

    hu_kji = np.where(beyond_mm < 0, -80.0, 35.0)
    is_sinus = ((z < -9) | (x < -9)) & (beyond_mm > 0.5)
    hu_kji[is_sinus] = -1000
    hu_kji[select_medial_cell(FLUID_MM) & (beyond_mm > 0)] = 30
    hu_kji[select_medial_cell(FRACTURE_MM)] = -80
    is_bone = (beyond_mm > 0) & (beyond_mm < 2.5) & (z > -9) & (x > -9) & (y > -12)
    is_bone &= ~select_cone(FISSURE, 6)
    hu_kji[is_bone & select_cone(THIN_ROOF, 6) & (beyond_mm < 1.2)] = 260
    is_bone &= ~select_cone(THIN_ROOF, 6)
    hu_kji[is_bone] = 1200
    noise_hu = 20 * np.random.default_rng(0).standard_normal(hu_kji.shape)
    ct, skull, body = (
        Volume(np.float32(values_kji), GRID.ijk_to_mm)
        for values_kji in (ndimage.gaussian_filter(hu_kji, 0.5) + noise_hu, is_bone, y > -24)
    )
    return skull, find_orbital_walls(ct, skull, body, np.eye(4))


def find_wall_mm(closed_orbit, start_mm, direction):
    """Return the distance to the first bone or added wall along a ray, or None."""
    skull, (walls, _) = closed_orbit
    steps_mm = np.arange(0, 30, 0.1)
    points_mm = CENTRE_MM + start_mm + np.outer(steps_mm, direction)
    is_hit = (interpolate_volume(walls, points_mm) > 0.5) | (
        interpolate_volume(skull, points_mm) > 0.5
    )
    return steps_mm[is_hit.argmax()] if is_hit.any() else None


def test_floor_is_closed_within_a_millimetre_of_its_position(closed_orbit):
    for x, y in np.indices((11, 11)).reshape(2, -1).T * 1.2 - (5, 4):
        expected_mm = np.sqrt(RADIUS_MM**2 - x**2 - y**2)
        distance_mm = find_wall_mm(closed_orbit, (x, y, 0), (0, 0, -1))
        assert distance_mm == pytest.approx(expected_mm, abs=1.0)


def test_faint_ridge_is_closed_but_fissure_and_entrance_stay_open(closed_orbit):
    assert find_wall_mm(closed_orbit, 0, THIN_ROOF) == pytest.approx(RADIUS_MM, abs=1.0)
    assert find_wall_mm(closed_orbit, 0, FISSURE) is None
    assert find_wall_mm(closed_orbit, 0, (0, -1, 0)) is None


def test_medial_wall_spans_a_fluid_filled_cell_but_follows_herniated_fat(closed_orbit):
    fluid_mm, fracture_mm = (
        find_wall_mm(closed_orbit, point_mm * (0, 1, 1), (-1, 0, 0))
        for point_mm in (FLUID_MM, FRACTURE_MM)
    )
    assert fluid_mm == pytest.approx(MEDIAL_MM, abs=1.0)
    assert fracture_mm > MEDIAL_MM + 3


def test_orbit_outside_the_scan_gets_no_wall(closed_orbit):
    _, (_, right_walls) = closed_orbit
    assert not (right_walls.get_foreground_points_mm()[:, 0] < -10).any()
