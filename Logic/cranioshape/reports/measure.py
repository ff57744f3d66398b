"""The report of the `measure` job: one sheet for each child."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from statistics import NormalDist
from typing import Any

import numpy as np

from cranioshape.reports.colours import IMPLANT_RGB, NO_VALUE_RGB, OUTLINE_RGB, SKIN_RGB
from cranioshape.reports.measure_charts import build_growth_chart, build_outline_figure
from cranioshape.reports.page import render_page
from cranioshape.reports.shape_model import ReportSources, build_report_row
from cranioshape.reports.shape_renderer import ShapeRenderer
from cranioshape.reports.tables import assign_report_codes
from cranioshape.reports.visits import colour_change
from cranioshape.schema.measures import MEASURES
from cranioshape.schema.settings import DAYS_PER_UNIT
from cranioshape.schema.visit_regions import describe_visit_change
from cranioshape.shape_model.child_history import compute_outlines, group_visits
from cranioshape.shape_model.measures import MIN_OBSERVED_FRACTION
from cranioshape.shape_model.scan_result import ScanResult

_MAX_COLUMN_COUNT = 4
# A measure is marked if the scan shows less than this of what it depends on.
_MIN_UNMARKED_FRACTION = 0.9
_STATE_RGBS = np.array([SKIN_RGB, OUTLINE_RGB, NO_VALUE_RGB])
"""By `VertexState`."""
# From the latest visit backwards. They also differ in lightness, for a monochrome printer.
_VISIT_COLOURS = ("#1d2733", "#d6402f", "#3f8fd1", "#8fbf6a")
_EARLY_VISIT_COLOUR = "#b9c0c8"


def _format_css_colour(rgb: Sequence[float]) -> str:
    return "#" + bytes(round(255 * part) for part in rgb).hex()


def _build_visit(
    scan: ScanResult, sources: ReportSources, labels: Mapping[str, str]
) -> dict[str, Any]:
    """Return the row of `scan`, with its age in months and its WHO percentile."""
    age_days = scan.analysis.covariates.age_days
    z = scan.analysis.measure_values.get("circumference_z")
    return build_report_row(scan, sources.study, labels) | {
        "age_months": age_days / DAYS_PER_UNIT["months"] if math.isfinite(age_days) else None,
        "who_percentile": None if z is None else 100 * NormalDist().cdf(z),
    }


def _render_pictures(
    scan: ScanResult, sources: ReportSources, renderer: ShapeRenderer
) -> dict[str, Any]:
    fit = sources.fits[scan.name]
    pictures: dict[str, Any] = {}
    colours = _STATE_RGBS[fit.vertex_states]
    if change := scan.change:
        colours[change.region_mask] = IMPLANT_RGB
        change_colours, limit_mm = colour_change(change)
        pictures = {"change": renderer.render_colours(fit, change_colours), "limit_mm": limit_mm}
    return pictures | {"coverage": renderer.render_colours(fit, colours)}


def _build_sheet(
    scans: Sequence[ScanResult],
    sources: ReportSources,
    labels: Mapping[str, str],
    renderer: ShapeRenderer,
) -> dict[str, Any]:
    """`scans` are one child's, earliest first. At least one has a fit."""
    visits = {scan.name: _build_visit(scan, sources, labels) for scan in scans}
    measured = [scan for scan in scans if scan.is_measured]
    tabulated = measured or [scan for scan in scans if scan.analysis.summary][-1:]
    if len(tabulated) > _MAX_COLUMN_COUNT:
        tabulated = [tabulated[0], *tabulated[1 - _MAX_COLUMN_COUNT :]]
    latest, outlines = tabulated[-1], compute_outlines(scans, sources.fits)
    sex = next(filter(None, (scan.analysis.covariates.sex for scan in reversed(scans))), "")
    charted = [
        (scan.name, scan.analysis.covariates.age_days, values["circumference_mm"])
        for scan in measured
        if "circumference_z" in (values := scan.analysis.measure_values)
        and scan.analysis.covariates.sex == sex
    ]
    colours = dict.fromkeys(visits, _EARLY_VISIT_COLOUR)
    colours |= zip((scan.name for scan in reversed(tabulated)), _VISIT_COLOURS, strict=False)
    return {
        "sex": sex,
        "visits": visits,
        "columns": [scan.name for scan in tabulated],
        "latest": visits[latest.name],
        "colours": colours,
        "pictures": _render_pictures(latest, sources, renderer),
        "hides_faces": renderer.hides_faces,
        "outline": build_outline_figure(outlines) if outlines else None,
        "chart": build_growth_chart(charted, sex) if charted else None,
    }


def render_measure_report(
    sources: ReportSources, scans: Sequence[ScanResult], latest_names: Collection[str]
) -> str:
    """Give the latest run's children their sheets first, and then earlier runs' children."""
    study = sources.study
    labels = {s.name: s.name for s in scans} if study.analysis.names else assign_report_codes(scans)
    # This run's `faces` applies only to its own scans.
    renderers = {
        True: ShapeRenderer(study),
        False: ShapeRenderer(replace(study, analysis=replace(study.analysis, faces=False))),
    }
    sheets: dict[bool, list[dict[str, Any]]] = {True: [], False: []}
    failures = []
    for visits in group_visits(scans):
        is_latest = any(scan.name in latest_names for scan in visits)
        if any(scan.analysis.summary for scan in visits):
            sheets[is_latest].append(_build_sheet(visits, sources, labels, renderers[is_latest]))
        elif is_latest:
            failures += [labels[scan.name] for scan in visits]
    return render_page(
        "measure.html",
        sheets=sheets[True] + sheets[False][::-1],
        failures=failures,
        shows_names=study.analysis.names,
        measures=MEASURES,
        sources=list(dict.fromkeys(each.source for each in MEASURES.values() if each.source)),
        describe_visit_change=describe_visit_change,
        min_observed_fraction=MIN_OBSERVED_FRACTION,
        min_unmarked_fraction=_MIN_UNMARKED_FRACTION,
        key_colours=[_format_css_colour(rgb) for rgb in (*_STATE_RGBS, IMPLANT_RGB)],
    )
