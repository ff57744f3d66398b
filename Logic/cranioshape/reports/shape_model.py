"""The reports of the `model` and `score` jobs."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cranioshape.covariates.schema import find_column_roles
from cranioshape.geometry.mesh import Mesh
from cranioshape.reports.colours import compute_colour_limit
from cranioshape.reports.findings import Figures, FindingsRenderer, group_values
from cranioshape.reports.methods import describe_methods
from cranioshape.reports.page import encode_images, render_page
from cranioshape.reports.plots import plot_points, plot_quality
from cranioshape.reports.render import FRONT, LEFT, TOP
from cranioshape.reports.shape_renderer import ShapeRenderer, map_signed_colours
from cranioshape.reports.tables import (
    TableRow,
    assign_report_codes,
    build_quality_table,
    build_subject_row,
)
from cranioshape.reports.visits import render_change
from cranioshape.schema.flags import FlagCode
from cranioshape.schema.measures import MEASURES
from cranioshape.shape_model.cohort_analysis import CohortAnalysis, group_equal_surfaces
from cranioshape.shape_model.measures import MIN_OBSERVED_FRACTION
from cranioshape.shape_model.pca import PcaModel
from cranioshape.shape_model.records import ScanRecord
from cranioshape.shape_model.scan_result import ScanResult
from cranioshape.shape_model.study import Study
from cranioshape.trace.fit import Fit
from cranioshape.trace.template import Region

_MODE_COUNT, _MODE_STDS = 5, 2.0
# How many scans of each kind are pictured.
_WORST_FIT_COUNT, _MAX_FLAGGED_COUNT, _MAX_SCORED_COUNT, _ASYMMETRIC_COUNT = 4, 40, 40, 2
_ASYMMETRY_LIMIT_MM = 5.0


@dataclass(frozen=True)
class ReportSources:
    """What a report needs beside the results. The job decides where it comes from."""

    study: Study
    fits: Mapping[str, Fit]
    get_raw_scan: Callable[[ScanRecord], Mesh | None]
    """Called only if the study shows faces. None if the scan is no longer available."""
    device_name: str


def _build_mode_section(renderer: ShapeRenderer, model: PcaModel, index: int) -> dict[str, Any]:
    outwards_mm = model.compute_normal_mode_mm(index)
    limit_mm, pictures = compute_colour_limit(_MODE_STDS * outwards_mm), []
    for score in (-_MODE_STDS, _MODE_STDS):
        shape = model.head_mm([0] * index + [score])
        colours = map_signed_colours(score * outwards_mm, limit_mm)
        views = renderer.render_views(shape, colours, (LEFT, TOP), 220, model.mean_shape_mm)
        pictures.append(encode_images(*views))
    variance_ratio = model.variance_shares[index]
    return {"variance_ratio": variance_ratio, "limit_mm": limit_mm, "pictures": pictures}


def _build_model_section(
    renderer: ShapeRenderer, model: PcaModel, cohort: CohortAnalysis, figures: Figures
) -> dict[str, Any]:
    mean, mode_count = model.mean_shape_mm, len(model.std_mm)
    quality = scatter = None
    if quality_rows := build_quality_table(cohort.quality):
        quality = figures.add_figure("quality", plot_quality(quality_rows))
    scores = [
        (scan.name, scan.scores[:2].tolist()) for scan in cohort.scans if len(scan.scores) > 1
    ]
    if scores:
        labels = (f"Mode {number}, standard deviations" for number in (1, 2))
        scatter = figures.add_figure("scores", plot_points(group_values(cohort, scores), *labels))
    return {
        "mean": encode_images(*renderer.render_views(mean, renderer.rgb, (FRONT, LEFT, TOP), 300)),
        "modes": [
            _build_mode_section(renderer, model, index)
            for index in range(min(mode_count, _MODE_COUNT))
        ],
        "mode_count": mode_count,
        "findings": FindingsRenderer(renderer, mean, cohort, figures).build_sections(),
        "quality": quality,
        "scores": scatter,
    }


def _select_worst_fits(scans: Sequence[ScanResult]) -> list[ScanResult]:
    """Return the flagged fits, and then a few others, each by decreasing error."""
    errors_mm = {s.name: s.analysis.summary.mean_error_mm for s in scans if s.analysis.summary}
    fitted = [scan for scan in scans if scan.name in errors_mm]
    fitted.sort(key=lambda scan: errors_mm[scan.name], reverse=True)
    flagged = [scan for scan in fitted if scan.analysis.problem]
    others = [scan for scan in fitted if not scan.analysis.problem]
    return flagged[:_MAX_FLAGGED_COUNT] + others[:_WORST_FIT_COUNT]


def _select_largest(
    scans: Sequence[ScanResult], values: Mapping[str, Any], count: int
) -> list[ScanResult]:
    """Return the `count` scans with the largest `values`, by decreasing value."""
    candidates = [scan for scan in scans if scan.name in values]
    return sorted(candidates, key=lambda scan: values[scan.name], reverse=True)[:count]


def build_report_row(scan: ScanResult, study: Study, labels: Mapping[str, str]) -> TableRow:
    """Return the row of `scan`, with `labels` for every subject's name and without its path."""
    row, flag = build_subject_row(scan, study.template), scan.analysis.flag
    row |= {"name": labels[scan.name], "file": None}
    if scan.change:
        row["earlier_visit"] = labels[scan.change.earlier_name]
    if flag and flag.code is FlagCode.DUPLICATE:
        row["reason"] = replace(flag, detail=labels[flag.detail]).message
    elif flag and flag.code is FlagCode.FIT_FAILED and not study.analysis.names:
        # A reader's error message may quote the path.
        row["reason"] = "cannot be read or fitted; subjects.csv gives the cause"
    return row


def _build_subject_sections(
    sources: ReportSources,
    renderer: ShapeRenderer,
    scans: Sequence[ScanResult],
    pictured: Sequence[ScanResult],
) -> dict[str, Any]:
    """All `scans` are tabulated. Pictures are selected from `pictured`."""
    study = sources.study
    labels = {s.name: s.name for s in scans} if study.analysis.names else assign_report_codes(scans)
    rows = {scan.name: build_report_row(scan, study, labels) for scan in scans}
    notes = [
        replace(note, scan_names=tuple(labels[name] for name in note.scan_names if name in labels))
        for note in study.notes
    ]

    def render_fit(scan: ScanResult) -> str:
        fit = sources.fits[scan.name]
        raw_scan = sources.get_raw_scan(scan.analysis.record) if study.analysis.faces else None
        return renderer.render_fit(fit, scan.build_vertex_maps(fit)["error_mm"], raw_scan)

    def render_deviations(scan: ScanResult) -> dict[str, Any]:
        fit, prediction = sources.fits[scan.name], scan.prediction
        maps, pictures = scan.build_vertex_maps(fit), {}
        is_like_baseline = prediction and prediction.predicted_group not in prediction.severities_sd
        for name in {"deviation_mm", *([] if is_like_baseline else ["severity_sd"])} & maps.keys():
            limit = compute_colour_limit(maps[name])
            pictures[name] = (renderer.render_map(fit, maps[name], limit), limit)
        return {"maps": pictures, "prediction": prediction}

    def render_asymmetry(scan: ScanResult) -> str:
        fit = sources.fits[scan.name]
        asymmetry_mm = scan.build_vertex_maps(fit)["asymmetry_mm"]
        return renderer.render_map(fit, asymmetry_mm, _ASYMMETRY_LIMIT_MM)

    ranks = {
        scan.name: (scan.deviation.percentiles or (math.inf,), scan.deviation.distance_mm)
        for scan in pictured
        if scan.deviation
    }
    farthest_names = {s.name for s in _select_largest(pictured, ranks, _MAX_SCORED_COUNT)}
    asymmetries_mm = {
        scan.name: value
        for scan in pictured
        if (value := scan.analysis.measure_values.get("asymmetry_mm"))
    }
    return {
        "study": study,
        "has_measures": Region.CRANIUM in study.template.regions,
        "hides_faces": renderer.hides_faces,
        "notes": [note.redact().message for note in notes],
        "device": sources.device_name,
        "copies": [
            [labels[name] for name in names]
            for names in group_equal_surfaces(s.analysis for s in scans)
        ],
        "roles": find_column_roles(next(iter(study.covariates.values()), {})),
        "rows": list(rows.values()),
        "has_predictions": any(scan.prediction for scan in scans),
        "worst": [(rows[scan.name], render_fit(scan)) for scan in _select_worst_fits(pictured)],
        "scored": [
            (rows[scan.name], render_deviations(scan))
            for scan in pictured
            if scan.name in farthest_names
        ],
        "changes": {
            labels[scan.name]: render_change(renderer, sources.fits[scan.name], scan.change)
            for scan in pictured
            if scan.change and scan.name in farthest_names
        },
        "asymmetric": [
            (rows[scan.name], render_asymmetry(scan))
            for scan in _select_largest(pictured, asymmetries_mm, _ASYMMETRIC_COUNT)
        ],
        "error_limit_mm": renderer.error_limit_mm,
        "measures": MEASURES,
        "min_observed_fraction": MIN_OBSERVED_FRACTION,
    }


def render_model_report(sources: ReportSources, cohort: CohortAnalysis) -> dict[str, str]:
    """Return the page, its figures and its methods paragraph, by relative path."""
    renderer, figures, model = ShapeRenderer(sources.study), Figures(), cohort.model
    methods = describe_methods(sources.study, cohort) if model else None
    html = render_page(
        "shape_model.html",
        model=_build_model_section(renderer, model, cohort, figures) if model else None,
        methods=methods,
        mode_stds=_MODE_STDS,
        **_build_subject_sections(sources, renderer, cohort.scans, cohort.scans),
    )
    files = {f"figures/{name}.svg": svg for name, svg in figures.svgs.items()}
    return files | ({"methods.txt": methods.text} if methods else {}) | {"report.html": html}


def render_score_report(
    sources: ReportSources, scans: Sequence[ScanResult], latest_names: Collection[str]
) -> str:
    """Picture the latest run's scans first, and then earlier runs' scans, newest first."""
    latest = [scan for scan in scans if scan.name in latest_names]
    earlier = [scan for scan in reversed(scans) if scan.name not in latest_names]
    # This run's `faces` applies only to its own scans.
    earlier_count = 0 if sources.study.analysis.faces else max(0, _MAX_SCORED_COUNT - len(latest))
    pictured, renderer = latest + earlier[:earlier_count], ShapeRenderer(sources.study)
    return render_page("score.html", **_build_subject_sections(sources, renderer, scans, pictured))
