"""Writes and reads a model's group comparisons, group means, regressions and tests."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cranioshape.geometry.mesh import Mesh
from cranioshape.io.meshes import read_mesh, read_point_arrays, write_mesh
from cranioshape.io.tables import Cell, read_records, write_table
from cranioshape.reports.statistics_tables import (
    build_confusion_table,
    build_statistics_table,
    format_number,
    summarize_group,
)
from cranioshape.schema.errors import prefix_input_errors
from cranioshape.shape_model.classifier import Classifier
from cranioshape.shape_model.cohort_statistics import CohortStatistics
from cranioshape.shape_model.groups import GroupComparison, GroupMean
from cranioshape.shape_model.regression import Regression, ShapeTrend
from cranioshape.shape_model.shape_tests import ShapeTests

_MEANS_FILE, REGRESSIONS_FILE = "group_means.csv", "regressions.csv"

type _Row = dict[str, Cell]


def _write_map(
    directory: Path, relative_path: str, mesh_mm: Mesh, arrays: dict[str, np.ndarray] | None = None
) -> _Row:
    (directory / relative_path).parent.mkdir(exist_ok=True)
    write_mesh(directory / relative_path, mesh_mm, arrays)
    return {"file": relative_path}


def _summarize_vertex_tests(tests: ShapeTests, mean_mm: Mesh) -> _Row:
    assert tests.p is not None, "only a tested contrast has a map"
    fraction = tests.compute_significant_fraction(mean_mm.vertex_areas)
    return {"least_p": float(tests.p.min()), "significant_share": fraction}


def _write_comparisons(
    directory: Path, mean_mm: Mesh, comparisons: Sequence[GroupComparison]
) -> None:
    rows = []
    for number, each in enumerate(comparisons, 1):
        row: _Row = {"group": each.group, "baseline": each.baseline, "method": each.method}
        if each.p is not None and each.outwards_mm is not None:
            arrays = {"p": each.p, "difference_mm": each.outwards_mm}
            row |= _write_map(directory, f"groups/{number:02}.vtp", mean_mm, arrays)
            row |= _summarize_vertex_tests(each, mean_mm)
        rows.append(row)
    write_table(directory / "groups.csv", rows)


def _write_regressions(directory: Path, mean_mm: Mesh, regressions: Sequence[Regression]) -> None:
    rows = []
    for number, each in enumerate(regressions, 1):
        row: _Row = {"predictor": each.predictor, "method": each.method}
        if trend := each.trend:
            arrays = {"slope_mm": trend.slope_mm, "p": trend.p, "outwards_mm": trend.outwards_mm}
            shape_mm = mean_mm.with_vertices(trend.shape_mm)
            row |= _write_map(directory, f"regressions/{number:02}.vtp", shape_mm, arrays)
            row |= _summarize_vertex_tests(each, mean_mm)
            values = {"minimum": trend.minimum, "mean": trend.mean, "maximum": trend.maximum}
            row |= {column: format_number(value, 10) for column, value in values.items()}
        rows.append(row)
    write_table(directory / REGRESSIONS_FILE, rows)


def _write_group_means(directory: Path, mean_mm: Mesh, means: Sequence[GroupMean]) -> None:
    rows: list[_Row] = []
    for number, each in enumerate(means, 1):
        shape_mm = mean_mm.with_vertices(each.shape_mm)
        file_cell = _write_map(directory, f"groups/mean_{number:02}.ply", shape_mm)
        rows.append({"group": each.label, **file_cell, **summarize_group(each)})
    write_table(directory / _MEANS_FILE, rows)


def write_group_results(
    directory: Path, mean_mm: Mesh, statistics: CohortStatistics, classifier: Classifier | None
) -> None:
    if statistics.comparisons:
        _write_comparisons(directory, mean_mm, statistics.comparisons)
    if statistics.regressions:
        _write_regressions(directory, mean_mm, statistics.regressions)
    if statistics.group_means:
        _write_group_means(directory, mean_mm, statistics.group_means)
    if rows := build_statistics_table(statistics):
        write_table(directory / "statistics.csv", rows)
    if classifier:
        write_table(directory / "classification.csv", build_confusion_table(classifier))


def _read_rows_with_files(path: Path) -> list[dict[str, str]]:
    with prefix_input_errors(path):
        return [row for row in read_records(path) if row.get("file")] if path.exists() else []


def _read_vertices(path: Path) -> np.ndarray:
    with prefix_input_errors(path):
        return read_mesh(path).vertices


def read_group_means(directory: Path) -> dict[str, np.ndarray]:
    """Return the (V, 3) mean shape of each group, the baseline first."""
    rows = _read_rows_with_files(directory / _MEANS_FILE)
    return {row["group"]: _read_vertices(directory / row["file"]) for row in rows}


def read_regressions(directory: Path) -> list[ShapeTrend]:
    """Return the trend of each predictor that was tested."""
    trends = []
    for row in _read_rows_with_files(directory / REGRESSIONS_FILE):
        shape_mm = _read_vertices(directory / row["file"])
        arrays = read_point_arrays(directory / row["file"])
        trend = ShapeTrend(
            predictor=row["predictor"],
            method=row["method"],
            minimum=float(row["minimum"]),
            mean=float(row["mean"]),
            maximum=float(row["maximum"]),
            shape_mm=shape_mm,
            slope_mm=arrays["slope_mm"],
            outwards_mm=arrays["outwards_mm"],
            p=arrays["p"],
        )
        trends.append(trend)
    return trends
