"""A mandible's plan, on a half ring whose every measure is known."""

import numpy as np
import pytest

from cranioshape import InputError
from cranioshape.atlas.regions import ARCH_CENTRE_Y_MM
from cranioshape.geometry.meshing import extract_isosurface
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.implant.crest import lower_crest
from cranioshape.implant.dental_arch import ArchProfile
from cranioshape.implant.guides.site import MandibleSite
from cranioshape.implant.mandible_plan import measure_gap, restore_mandible

RADIUS_MM, HALF_WIDTH_MM, HALF_HEIGHT_MM, END_RAD = 40.0, 5.0, 12.0, 1.5
SECTION_MM2 = np.pi * HALF_WIDTH_MM * HALF_HEIGHT_MM
GRID = Grid((32, 56, 100), build_affine(np.eye(3), (-49.6, ARCH_CENTRE_Y_MM - 50.3, -15.4)))
X, Y, Z = np.moveaxis(GRID.centres_mm - (0, ARCH_CENTRE_Y_MM, 0), -1, 0)
ANGLES_RAD = np.arctan2(X, -Y)
RING_MM = np.minimum(
    HALF_WIDTH_MM
    * (1 - np.hypot((np.hypot(X, Y) - RADIUS_MM) / HALF_WIDTH_MM, Z / HALF_HEIGHT_MM)),
    RADIUS_MM * (END_RAD - np.abs(ANGLES_RAD)),
)


def cut_ring(start_rad, stop_rad, floor_mm=-99):
    """Return the occupancy of the ring without a sector, and the surface of that sector."""
    sector_mm = RADIUS_MM * np.minimum(ANGLES_RAD - start_rad, stop_rad - ANGLES_RAD)
    sector_mm = np.minimum(sector_mm, Z - floor_mm)
    remaining, missing = (
        Volume((0.5 + np.minimum(RING_MM, sign * sector_mm) / 2).clip(0, 1), GRID.ijk_to_mm)
        for sign in (-1, 1)
    )
    return remaining, extract_isosurface(missing)


def test_gap_has_the_arc_length_chord_and_sections_of_the_ring():
    remaining, missing = cut_ring(-0.5, 0.9)
    gap = measure_gap(missing, remaining, None)
    assert gap.length_mm == pytest.approx(1.4 * RADIUS_MM, abs=0.8)
    assert gap.chord_mm == pytest.approx(2 * RADIUS_MM * np.sin(0.7), abs=0.5)
    for section, angle_rad, sign in zip(gap.sections, (-0.5, 0.9), (1, -1), strict=True):
        assert section.area_mm2 == pytest.approx(SECTION_MM2, rel=0.03)
        assert (section.height_mm, section.width_mm) == pytest.approx((24, 10), abs=0.6)
        tangent = sign * np.array([np.cos(angle_rad), np.sin(angle_rad), 0])
        np.testing.assert_allclose(section.normal_lps, tangent, atol=0.03)


def test_gap_that_takes_the_end_has_one_section():
    remaining, missing = cut_ring(0.3, 3)
    gap = measure_gap(missing, remaining, None)
    assert len(gap.sections) == 1
    assert gap.length_mm == pytest.approx((END_RAD - 0.3) * RADIUS_MM, rel=0.1)


def test_notch_is_measured_along_the_jaw_and_not_into_it():
    remaining, missing = cut_ring(-0.4, 0.4, floor_mm=2)
    gap = measure_gap(missing, remaining, None)
    assert gap.length_mm == pytest.approx(0.8 * RADIUS_MM, rel=0.12)
    assert gap.sections == ()


def test_restored_jaw_is_one_solid_and_a_part_that_misses_a_stump_fails_the_check():
    remaining = cut_ring(-0.5, 0.5)[0]
    restored, result = restore_mandible(remaining, [cut_ring(-0.49, 0.49)[1]])
    assert result.passed
    assert restored.volume == pytest.approx(SECTION_MM2 * 2 * END_RAD * RADIUS_MM, rel=0.03)
    assert not restore_mandible(remaining, [cut_ring(-0.5, 0.3)[1]])[1].passed


def test_crest_is_lowered_by_the_stated_height_at_any_scale_and_the_border_stays():
    remaining, missing = cut_ring(-0.5, 0.5)
    lps_to_atlas = build_affine(1.25 * np.eye(3), (0, -0.25 * ARCH_CENTRE_Y_MM, 0))
    lowered = lower_crest(missing, remaining, lps_to_atlas, 8)
    assert lowered.is_closed
    assert lowered.vertices[:, 2].max() == pytest.approx(HALF_HEIGHT_MM - 8, abs=0.3)
    assert lowered.vertices[:, 2].min() == pytest.approx(-HALF_HEIGHT_MM, abs=0.3)
    with pytest.raises(InputError, match="leaves under 6 mm"):
        lower_crest(missing, remaining, lps_to_atlas, 20)


def test_crest_leaves_a_defect_in_the_ramus_unchanged():
    remaining, missing = cut_ring(1.05, 1.4)
    assert lower_crest(missing, remaining, np.eye(4), 8) is missing


def test_teeth_are_high_on_the_body_but_not_on_the_ramus():
    border = ArchProfile.fit(np.eye(4), GRID.centres_mm[RING_MM > 0], is_upper=False)
    points_mm = np.array([(0, -10, 11), (0, -10, 4), (0, -10, -5), (40, 25, 11)], float)
    assert MandibleSite(border).is_dental(points_mm).tolist() == [True, False, False, False]
    assert MandibleSite(border).is_unsafe_for_screw(points_mm).tolist() == [
        True,
        True,
        False,
        False,
    ]
