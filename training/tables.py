"""A reproduction's tables, plots and tests of significance."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import wilcoxon
from statsmodels.stats.multitest import multipletests

from training.experiment import Scores

ScoreTable = Mapping[str, Scores]
"""By method."""


def _list_metrics_by_dataset(table: ScoreTable) -> dict[str, list[str]]:
    """Return each data set's metrics."""
    columns: dict[str, dict[str, None]] = {}
    for scores in table.values():
        for dataset, metrics in scores.items():
            columns.setdefault(dataset, {}).update(dict.fromkeys(metrics))
    return {dataset: list(metrics) for dataset, metrics in columns.items()}


def _format_markdown_table(rows: list[list[str]]) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:])]


def _write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def write_table(output_directory: Path, name: str, table: ScoreTable) -> None:
    """Write the means as NAME.csv and NAME.md."""
    means = {
        (method, dataset, metric): f"{np.mean(values):.4g}"
        for method, scores in table.items()
        for dataset, metrics in scores.items()
        for metric, values in metrics.items()
    }
    header = ("method", "dataset", "metric", "value")
    _write_csv(
        output_directory / f"{name}.csv", [header, *((*key, mean) for key, mean in means.items())]
    )
    lines = []
    for dataset, metrics in _list_metrics_by_dataset(table).items():
        rows = [
            [method, *(means.get((method, dataset, metric), "") for metric in metrics)]
            for method in table
            if dataset in table[method]
        ]
        lines += [f"## {dataset}", "", *_format_markdown_table([["method", *metrics], *rows]), ""]
    (output_directory / f"{name}.md").write_text("\n".join(lines), encoding="utf-8")


def write_significance_tests(
    path: Path, table: ScoreTable, metric: str, pairs: Sequence[tuple[str, str]]
) -> None:
    """Write Wilcoxon's test of `metric` for each of `pairs`, Holm-corrected per data set."""
    rows: list[Sequence[object]] = [("dataset", "metric", "first", "second", "n", "p", "p_holm")]
    for dataset in _list_metrics_by_dataset(table):
        values = {
            method: scores[dataset][metric]
            for method, scores in table.items()
            if metric in scores.get(dataset, {})
        }
        scored_pairs = [pair for pair in pairs if set(pair) <= set(values)]
        if not scored_pairs:
            continue
        p_values = [
            1.0
            if values[first] == values[second]
            else wilcoxon(values[first], values[second]).pvalue
            for first, second in scored_pairs
        ]
        adjusted_p_values = multipletests(p_values, method="holm")[1]
        for (first, second), p_value, adjusted_p_value in zip(
            scored_pairs, p_values, adjusted_p_values, strict=True
        ):
            rows.append(
                (
                    dataset,
                    metric,
                    first,
                    second,
                    len(values[first]),
                    f"{p_value:.3g}",
                    f"{adjusted_p_value:.3g}",
                )
            )
    _write_csv(path, rows)


def plot_methods(path: Path, table: ScoreTable, metrics: Sequence[str]) -> None:
    """Plot each method's per-case values and mean, for each data set and metric."""
    if not (datasets := list(_list_metrics_by_dataset(table))):
        return
    figure_size = (2.2 + 2.4 * len(metrics), len(datasets) * (0.9 + 0.25 * len(table)))
    figure = Figure(figure_size, layout="constrained")
    grid = figure.subplots(len(datasets), len(metrics), squeeze=False, sharey=True)
    for row, dataset in zip(grid, datasets, strict=True):
        for axes, metric in zip(row, metrics, strict=True):
            for method_index, scores in enumerate(table.values()):
                values = scores.get(dataset, {}).get(metric, [])
                axes.plot(values, [method_index] * len(values), ".", color="C0", alpha=0.4)
                if values:
                    axes.plot([np.mean(values)], [method_index], "k|", ms=12)
            axes.set_title(f"{dataset}: {metric}", fontsize=9)
            axes.set_yticks(range(len(table)), list(table))
    grid[0, 0].invert_yaxis()
    figure.savefig(path, dpi=100)


def plot_curves(
    path: Path, curves: Mapping[str, Sequence[Scores]], x_metric: str, y_metric: str
) -> None:
    """Plot `y_metric` against `x_metric`, with one line for each of `curves`."""
    runs = {
        f"{name} {index}": run for name, curve in curves.items() for index, run in enumerate(curve)
    }
    if not (datasets := list(_list_metrics_by_dataset(runs))):
        return
    figure = Figure((2 + 3.2 * len(datasets), 3), layout="constrained")
    for axes, dataset in zip(
        figure.subplots(1, len(datasets), squeeze=False)[0], datasets, strict=True
    ):
        for name, curve in curves.items():
            scored_runs = [scores[dataset] for scores in curve if dataset in scores]
            axes.plot(
                *([np.mean(run[metric]) for run in scored_runs] for metric in (x_metric, y_metric)),
                "o-",
                label=name,
            )
        axes.set(title=dataset, xlabel=x_metric, ylabel=y_metric, xscale="log")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=100)
