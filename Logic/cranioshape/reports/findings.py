"""The sections and figures of a model's report that show its groups and regressions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cranioshape.geometry.mesh import Mesh
from cranioshape.reports.colours import compute_colour_limit
from cranioshape.reports.page import encode_images, render_page
from cranioshape.reports.plots import encode_svg, plot_intervals, plot_points, plot_severities
from cranioshape.reports.render import FRONT, LEFT, TOP
from cranioshape.reports.shape_renderer import ALL_VIEWS, ShapeRenderer, map_signed_colours
from cranioshape.reports.statistics_tables import summarize_group
from cranioshape.schema.measures import MEASURES
from cranioshape.shape_model.classifier import NO_GROUP, Classifier
from cranioshape.shape_model.cohort_analysis import CohortAnalysis
from cranioshape.shape_model.cohort_statistics import CENTROID_SIZE
from cranioshape.shape_model.groups import GroupComparison
from cranioshape.shape_model.normative_model import compute_binomial_interval
from cranioshape.shape_model.outcome_tests import SIGNIFICANCE_LEVEL
from cranioshape.shape_model.regression import Regression
from cranioshape.shape_model.shape_tests import ShapeTests

OUTCOME_HEADINGS = {
    CENTROID_SIZE: "Centroid size, mm",
    **{name: measure.heading for name, measure in MEASURES.items()},
    "circumference_z": "WHO z",
}
_MAX_PICTURED_GROUP_COUNT = 12


@dataclass
class Figures:
    """Collects the SVG files of a report."""

    svgs: dict[str, str] = field(default_factory=dict)
    """By the stem of the file's name."""

    def add_figure(self, name: str, svg: str) -> str:
        """Store `svg`, and return its data URL."""
        self.svgs[name] = svg
        return encode_svg(svg)


def group_values[Value](
    cohort: CohortAnalysis, values: Iterable[tuple[str, Value]]
) -> dict[str, list[Value]]:
    """Collect the values of named scans by group, in the order that gives groups their colours."""
    grouped: dict[str, list[Value]] = {mean.label: [] for mean in cohort.statistics.group_means}
    for name, value in values:
        grouped.setdefault(cohort.group_labels.get(name, "no group"), []).append(value)
    return {label: each for label, each in grouped.items() if each}


def summarize_classifier(classifier: Classifier) -> dict[str, Any]:
    confusion = classifier.confusion
    correct_count, total_count = float(np.trace(confusion)), float(confusion.sum())
    return {
        "labels": classifier.labels,
        "predicted_labels": [*classifier.labels, NO_GROUP],
        "confusion": confusion.tolist(),
        "by_age": classifier.by_age,
        "accuracy": correct_count / total_count,
        "interval": compute_binomial_interval(correct_count, total_count),
        "balanced_accuracy": float((np.diag(confusion) / confusion.sum(1)).mean()),
    }


class FindingsRenderer:
    def __init__(
        self, renderer: ShapeRenderer, mean_mm: Mesh, cohort: CohortAnalysis, figures: Figures
    ) -> None:
        self._renderer, self._mean_mm = renderer, mean_mm
        self._cohort, self._figures = cohort, figures

    def _build_test_section(
        self, tests: ShapeTests, figure_name: str, title: str, scale: float = 1.0
    ) -> dict[str, Any]:
        """The map shows `scale` times the effect, and below it only where that is significant."""
        if tests.p is None or tests.outwards_mm is None:
            return {"tests": tests}
        outwards_mm, is_significant = scale * tests.outwards_mm, tests.p <= SIGNIFICANCE_LEVEL
        limit_mm, maps_mm = compute_colour_limit(outwards_mm), [outwards_mm]
        if is_significant.any():
            maps_mm.append(np.where(is_significant, outwards_mm, np.nan))
        pictures = [
            encode_images(*self._renderer.render_views(self._mean_mm, colours, ALL_VIEWS, 190))
            for colours in (map_signed_colours(values_mm, limit_mm) for values_mm in maps_mm)
        ]
        title = "".join(filter(str.isprintable, title))
        svg = render_page("surface_map.svg", title=title, pictures=pictures, limit_mm=limit_mm)
        return {
            "tests": tests,
            "map": self._figures.add_figure(figure_name, svg),
            "significant_fraction": tests.compute_significant_fraction(self._mean_mm.vertex_areas),
        }

    def _render_shape(self, vertices_mm: np.ndarray) -> str:
        renderer, mean_mm = self._renderer, self._mean_mm
        shape_mm, views = mean_mm.with_vertices(vertices_mm), (FRONT, LEFT, TOP)
        return encode_images(*renderer.render_views(shape_mm, renderer.rgb, views, 150, mean_mm))

    def _build_regression_section(self, number: int, regression: Regression) -> dict[str, Any]:
        if (trend := regression.trend) is None:
            return {"tests": regression}
        title = f"Change from {trend.predictor} {trend.minimum:.4g} to {trend.maximum:.4g}"
        name, span = f"regression_{number:02}", trend.maximum - trend.minimum
        names = [scan.name for scan in self._cohort.scans if scan.alignment]
        points = [(names[index], point) for index, point in regression.points.items()]
        svg = plot_points(group_values(self._cohort, points), trend.predictor, "Shape score, mm")
        return self._build_test_section(regression, name, title, span) | {
            "scatter": self._figures.add_figure(f"{name}_scores", svg),
            "ends": [
                (value, self._render_shape(trend.predict_shape_mm(value)))
                for value in (trend.minimum, trend.maximum)
            ],
        }

    def _plot_effect_sizes(self, comparisons: Sequence[GroupComparison]) -> str | None:
        intervals = {}
        for comparison in comparisons:
            series = {}
            for test in comparison.measure_tests:
                if test.interval and test.cohens_d:
                    low, high = np.multiply(test.interval, test.cohens_d / test.estimate)
                    series[OUTCOME_HEADINGS[test.outcome]] = (test.cohens_d, low, high)
            if series:
                intervals[f"{comparison.group} against {comparison.baseline}"] = series
        if not intervals:
            return None
        svg = plot_intervals(intervals, "Difference in standard deviations, with its 95% interval")
        return self._figures.add_figure("measures", svg)

    def _build_classifier_section(self, classifier: Classifier) -> dict[str, Any]:
        predictions = {s.name: s.prediction for s in self._cohort.scans if s.prediction}
        severities_sd = {
            label: group_values(
                self._cohort, ((n, each.severities_sd[label]) for n, each in predictions.items())
            )
            for label in classifier.labels[1:]
        }
        scans = self._cohort.labelled_scans
        picture = self._figures.add_figure("severities", plot_severities(severities_sd))
        return summarize_classifier(classifier) | {
            "severities": picture,
            "is_age_confounded": bool(scans and scans.is_age_confounded),
        }

    def build_sections(self) -> dict[str, Any]:
        statistics, classifier = self._cohort.statistics, self._cohort.classifier
        return {
            "classifier": self._build_classifier_section(classifier) if classifier else None,
            "groups": [(each.label, summarize_group(each)) for each in statistics.group_means],
            "group_pictures": [
                (each.label, self._render_shape(each.shape_mm))
                for each in statistics.group_means[:_MAX_PICTURED_GROUP_COUNT]
            ],
            "comparisons": [
                self._build_test_section(
                    each, f"difference_{number:02}", f"{each.group} against {each.baseline}"
                )
                for number, each in enumerate(statistics.comparisons, 1)
            ],
            "effect_sizes": self._plot_effect_sizes(statistics.comparisons),
            "regressions": [
                self._build_regression_section(number, each)
                for number, each in enumerate(statistics.regressions, 1)
            ],
            "headings": OUTCOME_HEADINGS,
            "significance": SIGNIFICANCE_LEVEL,
        }
