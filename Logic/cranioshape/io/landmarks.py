"""Named points, in Slicer's markups format, which SlicerMorph reads too."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cranioshape.geometry.transforms import build_affine, transform_points
from cranioshape.io.files import RAS_TO_LPS, wrap_read_errors
from cranioshape.io.units import get_mm_per_stated_unit
from cranioshape.schema.errors import InputError

MARKUPS_SUFFIX = ".mrk.json"
# An identifier that Slicer requires; nothing fetches it.
_SCHEMA = (
    "https://raw.githubusercontent.com/slicer/slicer/master/Modules/Loadable/Markups/"
    "Resources/Schema/markups-schema-v1.0.3.json#"
)


def get_markup_to_lps(markup: Mapping[str, Any]) -> np.ndarray:
    """Return the map from a markup's coordinate system and unit to LPS mm."""
    unit = markup.get("coordinateUnits", "mm")  # a symbol, or a coded triple that starts with one
    unit_mm = get_mm_per_stated_unit(unit if isinstance(unit, str) else unit[0])
    to_lps = RAS_TO_LPS if markup.get("coordinateSystem") == "RAS" else np.eye(4)
    return to_lps @ build_affine(unit_mm * np.eye(3))


def parse_points(markup: Mapping[str, Any]) -> list[tuple[str, np.ndarray]]:
    """Return the labels and LPS positions of one markup's placed points."""
    to_lps = get_markup_to_lps(markup)
    return [
        (point.get("label", ""), transform_points(to_lps, np.array(point["position"], float)))
        for point in markup["controlPoints"]
        if point.get("positionStatus", "defined") == "defined"
    ]


def read_points(path: Path) -> list[tuple[str, np.ndarray]]:
    """Return the labels and LPS positions of the placed points, from every list in a file."""
    with wrap_read_errors(path, "point list", (MARKUPS_SUFFIX,)):
        markups = json.loads(path.read_bytes())["markups"]
        return [point for markup in markups for point in parse_points(markup)]


def write_markups(path: Path, markups_lps: Sequence[Mapping[str, Any]]) -> None:
    markups = [{**markup, "coordinateSystem": "LPS"} for markup in markups_lps]
    path.write_text(json.dumps({"@schema": _SCHEMA, "markups": markups}, indent=1) + "\n")


def index_by_label(points: Sequence[tuple[str, np.ndarray]]) -> dict[str, np.ndarray]:
    if len(dict(points)) < len(points):
        raise InputError("gives two points the same label")
    return dict(points)


def read_landmarks(path: Path) -> dict[str, np.ndarray]:
    return index_by_label(read_points(path))


def write_landmarks(
    path: Path, points_lps: Mapping[str, np.ndarray], descriptions: Mapping[str, str] | None = None
) -> None:
    points = [
        {
            "label": name,
            "position": point.tolist(),
            "positionStatus": "defined",
            "description": (descriptions or {}).get(name, ""),
        }
        for name, point in points_lps.items()
    ]
    write_markups(path, [{"type": "Fiducial", "controlPoints": points}])
