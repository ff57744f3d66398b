"""The TRACE module's charts: variance, scores and model quality."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import cycle
from typing import Any

import numpy as np

from cranioshape.reports.colours import GROUP_RGBS
from cranioshape.scene import nodes
from cranioshape.scene.nodes import Node
from cranioshape.scene.shape_state import ShapeState
from cranioshape.schema.shape_requests import ModelView

_MAX_SCREE_MODES = 20
QUALITY_CHARTS = {
    "compactness": ("compactness", "Variance explained (%)", 100),
    "generalisation": ("generalisation_mm", "Error on a subject that is left out (mm)", 1),
    "specificity": ("specificity_mm", "From a random shape to a real one (mm)", 1),
}
"""By role: the column of quality.csv, the title of the y axis, and the column's factor."""
CHART_ROLES = ("scree", "scatter", *QUALITY_CHARTS)


def _format_mode_column(mode_number: int) -> str:
    return f"Mode {mode_number} (SD)"


def _list_series(chart: Node | None) -> list[Node]:
    if chart is None:
        return []
    indices = range(chart.GetNumberOfPlotSeriesNodes())
    return list(filter(None, map(chart.GetNthPlotSeriesNode, indices)))


class ShapeCharts(ShapeState):
    def _set_chart(self, role: str, title: str, series: Mapping[str, Any]) -> list[Node]:
        """Plot the first two numeric columns of each of `series`, and return the new nodes."""
        chart, created_nodes = self.ensure_result_node(role, "PlotChart", title), []
        chart.RemoveAllPlotSeriesNodeIDs()
        chart.SetTitle(title)
        chart.SetLegendVisibility(len(series) > 1)
        for (name, columns), rgb in zip(series.items(), cycle(GROUP_RGBS)):
            table = self.add_node("Table", f"{title}: {name}", chart)
            nodes.set_table(table, columns)
            plot = self.add_node("PlotSeries", name, chart)
            plot.SetAndObserveTableNodeID(table.GetID())
            plot.SetPlotType(plot.PlotTypeScatter)
            plot.SetColor(*rgb)
            if "name" in columns:
                plot.SetLabelColumnName("name")
                plot.SetLineStyle(plot.LineStyleNone)
            chart.AddAndObservePlotSeriesNodeID(plot.GetID())
            created_nodes += [table, plot]
            self._set_axes(chart, *[column for column in columns if column != "name"][:2])
        return created_nodes

    def _set_axes(self, chart: Node, x_column: str, y_column: str) -> None:
        chart.SetXAxisTitle(x_column)
        chart.SetYAxisTitle(y_column)
        for plot in _list_series(chart):
            plot.SetXColumnName(x_column)
            plot.SetYColumnName(y_column)

    def store_charts(self, model: ModelView) -> None:
        charts: dict[str, tuple[str, dict[str, Any]]] = {}
        ratios = model.shape.explained_variance_ratios[:_MAX_SCREE_MODES] if model.shape else ()
        if len(ratios):
            columns = {"Mode": np.arange(len(ratios)) + 1, "Variance (%)": 100 * np.array(ratios)}
            charts["scree"] = ("Scree plot", {"variance": columns})
        if len(ratios) > 1:
            groups, is_scored = np.array(model.groups), np.isfinite(model.scores[:, 0])
            series = {}
            for group in sorted(set(groups[is_scored].tolist())):
                indices = np.flatnonzero(is_scored & (groups == group))
                series[group or "subjects"] = {
                    "name": [model.subjects[index].name for index in indices],
                    **{_format_mode_column(n): v for n, v in enumerate(model.scores[indices].T, 1)},
                }
            charts["scatter"] = ("Scores", series)
        for role, (column, axis_title, factor) in QUALITY_CHARTS.items() if model.quality else ():
            columns = {"Modes": model.quality["modes"], axis_title: factor * model.quality[column]}
            charts[role] = (role.capitalize(), {role: columns})
        # A chart node that remains stays in its plot view.
        self.remove_nodes("plot_data", *(role for role in CHART_ROLES if role not in charts))
        created_nodes = [n for role, chart in charts.items() for n in self._set_chart(role, *chart)]
        self.set_nodes("plot_data", created_nodes)
        self.show_plot_modes()

    @property
    def plot_mode_count(self) -> int:
        tables = [plot.GetTableNode() for plot in _list_series(self.get_node("scatter"))]
        return tables[0].GetNumberOfColumns() - 1 if tables and tables[0] else 0

    def show_plot_modes(self) -> None:
        """Plot the scores on the modes that the settings select."""
        if mode_count := self.plot_mode_count:
            settings = self.settings
            x_mode, y_mode = (
                min(n, mode_count) for n in (settings.plot_x_mode, settings.plot_y_mode)
            )
            self.settings = replace(settings, plot_x_mode=x_mode, plot_y_mode=y_mode)
            self._set_axes(self.get_node("scatter"), *map(_format_mode_column, (x_mode, y_mode)))

    def find_plotted_subject(self, series_id: str, row_index: int) -> str | None:
        """Return the subject of a point in the score plot, or None for another chart's point."""
        for plot in _list_series(self.get_node("scatter")):
            if plot.GetID() == series_id:
                return plot.GetTableNode().GetTable().GetColumnByName("name").GetValue(row_index)
        return None
