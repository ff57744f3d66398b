"""The figures of a shape model, as SVG."""

import base64
import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cranioshape.reports.colours import GROUP_RGBS

_MARKERS = "os^Dv"
_QUALITY_TITLES = {
    "compactness": "Compactness: share of the variance",
    "generalisation_mm": "Generalisation, mm",
    "specificity_mm": "Specificity, mm",
}
_GREY = "#8a939e"


def encode_svg(svg: str) -> str:
    """Return `svg` as a data URL."""
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode(errors="replace")).decode()


def _create_figure(size_in: tuple[float, float], **settings: Any) -> Any:
    # Imported here, as scoring and models of one or two subjects draw no plot.
    from matplotlib.figure import Figure

    return Figure(size_in, **settings)


def _render_figure(figure: Any) -> str:
    from matplotlib import rc_context

    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    buffer = io.StringIO()
    # Text stays text, so the viewer's fonts draw labels in every script.
    with (
        rc_context({"svg.fonttype": "none", "svg.hashsalt": "cranioshape"}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()


def _escape_label(label: str) -> str:
    """Keep a user's text from being read as mathematics, or from making invalid XML."""
    return "".join(c if c.isprintable() else " " for c in label).replace("$", r"\$")


def _get_group_style(index: int) -> dict[str, Any]:
    marker_index, colour_index = divmod(index, len(GROUP_RGBS))
    return {"color": GROUP_RGBS[colour_index], "marker": _MARKERS[marker_index % len(_MARKERS)]}


def _add_legend(figure: Any, handles: Sequence[Any], labels: Sequence[str]) -> None:
    if len(labels) > 1:
        texts = list(map(_escape_label, labels))
        figure.legend(handles, texts, loc="outside right upper", frameon=False)


def plot_quality(rows: Sequence[Mapping[str, float]]) -> str:
    figure = _create_figure((10, 2.8))
    figure.subplots_adjust(0.05, 0.17, 0.99, 0.88, 0.22)
    for axes, (column, title) in zip(figure.subplots(1, 3), _QUALITY_TITLES.items(), strict=True):
        values = [row[column] for row in rows]
        axes.plot([row["modes"] for row in rows], values, "o-", markersize=4)
        axes.set(xlabel="Modes", ylim=(0, 1.08 * max(values)))
        axes.set_title(title, fontsize=10)
        axes.locator_params("x", integer=True)
    return _render_figure(figure)


def plot_points(points: Mapping[str, Sequence[Sequence[float]]], x_label: str, y_label: str) -> str:
    """Scatter the (S, 2) `points` of each group."""
    figure = _create_figure((7, 4), layout="constrained")
    axes = figure.subplots()
    handles = [
        axes.scatter(*np.transpose(group_points), s=22, **_get_group_style(index))
        for index, group_points in enumerate(points.values())
    ]
    axes.set(xlabel=_escape_label(x_label), ylabel=y_label)
    _add_legend(figure, handles, list(points))
    return _render_figure(figure)


def plot_intervals(
    intervals: Mapping[str, Mapping[str, tuple[float, float, float]]], x_label: str
) -> str:
    """Draw a forest plot: for each series, the estimate and its two bounds in each named row."""
    rows = list(dict.fromkeys(name for series in intervals.values() for name in series))
    row_height_in = 0.17 + 0.06 * len(intervals)
    figure = _create_figure((9, 0.9 + row_height_in * len(rows)), layout="constrained")
    axes, handles = figure.subplots(), []
    for index, series in enumerate(intervals.values()):
        shift = 0.7 * ((index + 0.5) / len(intervals) - 0.5)
        y, style = [rows.index(name) + shift for name in series], _get_group_style(index)
        estimates, lows, highs = np.transpose(list(series.values()))
        axes.hlines(y, lows, highs, color=style["color"], linewidth=1)
        handles.append(axes.scatter(estimates, y, s=14, **style))
    axes.axvline(0, color=_GREY, linewidth=0.8)
    axes.set_yticks(range(len(rows)), rows)
    axes.set(xlabel=x_label, ylim=(len(rows) - 0.5, -0.5))
    _add_legend(figure, handles, list(intervals))
    return _render_figure(figure)


def plot_severities(severities_sd: Mapping[str, Mapping[str, Sequence[float]]]) -> str:
    """Draw a row for each direction, in which each group's scans have their severities."""
    figure = _create_figure((9, 1.0 + 0.9 * len(severities_sd)), layout="constrained")
    axes, handles = figure.subplots(), {}
    for row, by_group in enumerate(severities_sd.values()):
        for index, (group, values_sd) in enumerate(by_group.items()):
            y = np.full(len(values_sd), row + 0.7 * ((index + 0.5) / len(by_group) - 0.5))
            handles[group] = axes.scatter(values_sd, y, s=14, alpha=0.7, **_get_group_style(index))
    axes.axvline(0, color=_GREY, linewidth=0.8)
    labels = [f"Towards {_escape_label(direction)}" for direction in severities_sd]
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlabel="Severity, standard deviations", ylim=(len(labels) - 0.5, -0.5))
    _add_legend(figure, list(handles.values()), list(handles))
    return _render_figure(figure)
