from dataclasses import replace

import numpy as np
import pytest
from check_results import list_failed_codes

from cranioshape.completion.surfaces import extract_mask_surface
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.implant.part import build_part
from cranioshape.implant.part_checks import check_obstacles
from cranioshape.implant.preform import ImplantPreform
from cranioshape.schema.checks import CheckCode
from cranioshape.schema.settings import Design
from cranioshape.segmentation.findings import Findings


@pytest.fixture(scope="module")
def preform():
    """A plug in a plate whose hole widens upwards by 30 degrees."""
    grid = Grid.create_centred((24, 100, 100), 0.6)
    x, y, z = np.moveaxis(grid.centres_mm, -1, 0)
    plate_kji, hole_kji = abs(z) < 3, np.hypot(x, y) < 15 + 0.58 * z
    plug = extract_mask_surface(Volume(plate_kji & hole_kji, grid.ijk_to_mm).crop_to_foreground())
    return ImplantPreform(
        plug, Volume(plate_kji & ~hole_kji, grid.ijk_to_mm).pad(1), np.array([0, 0, -70])
    )


def create_wire_mm(x_mm, z_mm):
    return np.linspace((x_mm, -3, z_mm), (x_mm, 3, z_mm), 13)


def list_failures(part, findings):
    results = list(check_obstacles(0, part, findings))
    assert len(results) == 2
    return list_failed_codes(results)


@pytest.mark.parametrize(
    ("field", "seated_code", "path_code"),
    [
        ("metal_mm", CheckCode.CLEARS_METAL, CheckCode.PASSES_METAL),
        ("other_jaw_mm", CheckCode.CLEARS_OTHER_JAW, CheckCode.PASSES_OTHER_JAW),
    ],
)
def test_obstacle_in_part_or_on_its_path_fails_its_check(preform, field, seated_code, path_code):
    part = build_part(preform, Design(direction=(0, 0, 1)))
    for position_mm, expected in {
        (0, 0): [seated_code],
        (10, 17.5): [path_code],
        (10, 50.5): [path_code],
        (0, -4): [],
        (18, 10): [],
    }.items():
        assert list_failures(part, Findings(**{field: create_wire_mm(*position_mm)})) == expected


def test_default_direction_avoids_obstacle(preform):
    findings = Findings(metal_mm=create_wire_mm(13, 25))
    assert list_failures(build_part(preform, Design()), findings)
    part = build_part(replace(preform, obstacles_mm=findings.obstacles_mm), Design())
    assert not list_failures(part, findings)
    assert part.undercut_fraction < 0.02
