"""The coordinates of the two SVG figures on a child's sheet."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from cranioshape.schema.settings import DAYS_PER_UNIT
from cranioshape.shape_model.child_history import Outline
from cranioshape.shape_model.head_slices import DIAGONAL_DEG
from cranioshape.shape_model.who_growth_standards import compute_circumference_mm

_CHART_WIDTH, _CHART_HEIGHT = 330, 200
_CHART_Z_SCORES = (-3, -2, 0, 2, 3)
_CHART_STEPS_MONTHS = {12: 2, 24: 3, 36: 6, 60: 6}
"""The interval of the ticks, by the last age of the axis."""
_MIN_OUTLINE_RADIUS_MM = 85.0


@dataclass(frozen=True)
class OutlineFigure:
    """Seen from above, with the forehead at the top. The unit is the millimetre."""

    radius_mm: float
    """Half the side of a square about the origin that holds every outline."""
    arcs: list[tuple[str, bool, str]]
    """The visit's name, whether the arc was observed, and its SVG points."""
    diagonals: list[tuple[str, list[float], float]]
    """Of the latest visit: a label, x and y of both ends, and the length."""


@dataclass(frozen=True)
class GrowthChart:
    """In SVG units, from the top left corner of the axes."""

    curves: list[tuple[int, str, float]]
    """A z-score, its SVG points, and the y of its end."""
    points: list[tuple[str, float, float]]
    """A visit's name, and its x and y."""
    age_ticks: list[tuple[int, float]]
    circumference_ticks: list[tuple[int, float]]
    """In centimetres."""
    width: int = _CHART_WIDTH
    height: int = _CHART_HEIGHT


def _format_points(points: np.ndarray) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)


def build_outline_figure(outlines: Mapping[str, Outline]) -> OutlineFigure:
    """`outlines` are by visit, earliest first."""
    latest_mm = list(outlines.values())[-1].points_mm
    centre_mm = (latest_mm.min(0) + latest_mm.max(0)) / 2
    radius_mm, arcs = _MIN_OUTLINE_RADIUS_MM, []
    for name, outline in outlines.items():
        # From above, the child's left is on the page's left.
        points_mm = (outline.points_mm - centre_mm) * (-1, 1)
        radius_mm = max(radius_mm, np.abs(points_mm).max())
        for is_observed, run in groupby(range(360), outline.observed_mask.__getitem__):
            indices = list(run)
            arc_mm = points_mm[[*indices, (indices[-1] + 1) % 360]]
            arcs.append((name, bool(is_observed), _format_points(arc_mm)))
    diagonals = []
    for label, bearing_deg in (("A", DIAGONAL_DEG), ("B", -DIAGONAL_DEG)):
        ends_mm = points_mm[[bearing_deg, bearing_deg + 180]]
        diagonals.append((label, ends_mm.ravel().round(1).tolist(), math.dist(*ends_mm)))
    return OutlineFigure(float(radius_mm), arcs, diagonals)


def build_growth_chart(visits: Sequence[tuple[str, float, float]], sex: str) -> GrowthChart:
    """Plot `visits`, each a name, an age in days and a circumference in mm, on the WHO curves."""
    days_per_month = DAYS_PER_UNIT["months"]
    _, ages_days, circumferences_mm = zip(*visits, strict=True)
    last_month = next(
        (
            months
            for months in _CHART_STEPS_MONTHS
            if max(ages_days) < 0.95 * months * days_per_month
        ),
        max(_CHART_STEPS_MONTHS),
    )
    curve_ages_days = np.linspace(0, 1, 40) ** 2 * last_month * days_per_month
    curves_mm = [
        [compute_circumference_mm(z, age_days, sex) for age_days in curve_ages_days]
        for z in _CHART_Z_SCORES
    ]
    values_mm = np.r_[np.ravel(curves_mm), circumferences_mm]
    low_cm, high_cm = 5 * math.floor(values_mm.min() / 50), 5 * math.ceil(values_mm.max() / 50)

    def convert_age(age_days: float) -> float:
        return round(_CHART_WIDTH * age_days / (last_month * days_per_month), 1)

    def convert_circumference(circumference_mm: float) -> float:
        return round(_CHART_HEIGHT * (high_cm - circumference_mm / 10) / (high_cm - low_cm), 1)

    curves = []
    for z, curve_mm in zip(_CHART_Z_SCORES, curves_mm, strict=True):
        y = list(map(convert_circumference, curve_mm))
        curves.append((z, _format_points(np.c_[list(map(convert_age, curve_ages_days)), y]), y[-1]))
    months = range(0, last_month + 1, _CHART_STEPS_MONTHS[last_month])
    return GrowthChart(
        curves,
        [(name, convert_age(age), convert_circumference(value)) for name, age, value in visits],
        [(month, convert_age(month * days_per_month)) for month in months],
        [(cm, convert_circumference(10 * cm)) for cm in range(low_cm, high_cm + 1, 5)],
    )
