import json

import numpy as np
import pytest

from cranioshape.io.landmarks import read_landmarks, write_landmarks
from cranioshape.io.region_markups import read_markup_region
from cranioshape.schema.errors import InputError

POINT = {"label": "a", "position": [1, 2, 3]}
PLANE = {"type": "Plane", "center": [1, 2, 3], "normal": [1, 0, 0], "controlPoints": [POINT]}
BOX = {
    "type": "ROI",
    "center": [1, 2, 3],
    "orientation": [1, 0, 0, 0, 1, 0, 0, 0, 1],
    "size": [2, 4, 6],
    "controlPoints": [POINT],
}


def write_markups(directory, *markups):
    (path := directory / "region.mrk.json").write_text(json.dumps({"markups": markups}))
    return path


def test_written_points_are_marked_as_placed(tmp_path):
    write_landmarks(path := tmp_path / "points.mrk.json", {"a": np.ones(3)})
    (point,) = json.loads(path.read_text())["markups"][0]["controlPoints"]
    assert point["positionStatus"] == "defined"


@pytest.mark.parametrize("unit", ["cm", ["cm", "UCUM", "centimeter"]])
def test_stated_frame_and_unit_are_converted(tmp_path, unit):
    frame = {"coordinateSystem": "RAS", "coordinateUnits": unit}
    path = write_markups(tmp_path, PLANE | frame)
    np.testing.assert_allclose(read_landmarks(path)["a"], [-10, -20, 30])
    np.testing.assert_allclose(read_markup_region(path).origins_and_normals[0, 0], [-10, -20, 30])
    box = read_markup_region(write_markups(tmp_path, BOX | frame))
    np.testing.assert_allclose(box.lps_to_box @ [-20, -40, 60, 1], 1)


@pytest.mark.parametrize(
    ("markups", "message"),
    [
        ([], "holds no markup"),
        ([{"type": "Fiducial", "controlPoints": [POINT]}], "holds Fiducial, but a region is"),
        ([PLANE] * 3, "one or two Planes"),
        ([PLANE | {"controlPoints": []}], "a plane is not placed"),
        ([{"type": "ClosedCurve", "controlPoints": [POINT] * 2}], "at least three points"),
        ([BOX | {"size": [2, 0, 6]}], "has no volume"),
        ([BOX | {"insideOut": True}], "inside out"),
        ([{"type": "ROI"}], "cannot be read as .mrk.json"),
    ],
)
def test_markups_that_are_no_region_are_refused(tmp_path, markups, message):
    with pytest.raises(InputError, match=message):
        read_markup_region(write_markups(tmp_path, *markups))
