"""Selects a subject from the list, the score plot or the gallery of the TRACE module."""

from dataclasses import replace
from typing import Any

import qt
import slicer

from cranioshape.scene.panel import Panel
from cranioshape.scene.shape_logic import ShapeLogic
from cranioshape.schema.shape_requests import SubjectSummary

_PLOT_SIGNAL = "dataSelected(vtkStringArray*, vtkCollection*)"
_FLAGGED_COLOUR = "#d9402f"


def _format_item(subject: SubjectSummary) -> str:
    error = "" if subject.fit_error_mm is None else f"{subject.fit_error_mm:.2f} mm"
    marks = f"  ({', '.join(subject.review)})" if subject.review else ""
    return f"{subject.name}:  {subject.reason if subject.is_flagged else error}{marks}"


class SubjectSelection:
    """A selection waits until the worker is idle, so the list is never disabled mid-click."""

    def __init__(self, panel: Panel, logic: ShapeLogic) -> None:
        self._panel, self._logic = panel, logic
        self._listed_subjects: tuple[SubjectSummary, ...] = ()
        self._pending_name: str | None = None
        self._plot_views: list[Any] = []

    def connect_list(self) -> None:
        subject_list, connect_signal = self._panel.ui.subject_list, self._panel.connect_signal
        connect_signal(subject_list, "currentRowChanged(int)", self._select_current_row)
        connect_signal(subject_list, "itemChanged(QListWidgetItem*)", self._store_exclusions)

    def connect_plots(self) -> None:
        manager = slicer.app.layoutManager()
        for widget in map(manager.plotWidget, range(manager.plotViewCount)):
            view_node = widget.mrmlPlotViewNode()
            view_node.SetInteractionMode(view_node.InteractionModeSelectPoints)
            if (view := widget.plotView()) not in self._plot_views:
                view.connect(_PLOT_SIGNAL, self._select_plotted_point)
                self._plot_views.append(view)

    def disconnect_plots(self) -> None:
        self._plot_views.clear()

    def _select_index(self, index: int) -> None:
        if 0 <= index < len(self._listed_subjects):
            self._pending_name = self._listed_subjects[index].name

    def _select_current_row(self) -> None:
        self._select_index(self._panel.ui.subject_list.currentRow)
        if not self._logic.worker.is_busy:
            self.submit_pending()

    def _select_plotted_point(self, series_ids: Any, selections: Any) -> None:
        if self._plot_views and series_ids.GetNumberOfValues():
            row_index = selections.GetItemAsObject(0).GetValue(0)
            self._pending_name = self._logic.find_plotted_subject(series_ids.GetValue(0), row_index)

    def _select_gallery_label(self, display_node: Any, _: object) -> None:
        self._select_index(display_node.GetActiveControlPoint())

    def submit_pending(self) -> None:
        name, self._pending_name = self._pending_name, None
        if name is not None and any(s.name == name for s in self._logic.results.subjects):
            self._logic.select_subject(name)

    def _store_exclusions(self) -> None:
        subject_list = self._panel.ui.subject_list
        exclude = tuple(
            subject.name
            for row, subject in enumerate(self._listed_subjects)
            if not subject.is_flagged and subject_list.item(row).checkState() == qt.Qt.Unchecked
        )
        self._logic.settings = replace(self._logic.settings, exclude=exclude)

    def _observe_gallery(self) -> None:
        labels = self._logic.get_node("gallery_labels")
        if display_node := labels and labels.GetDisplayNode():
            observation = (display_node, display_node.JumpToPointEvent, self._select_gallery_label)
            if not self._panel.hasObserver(*observation):
                self._panel.addObserver(*observation)

    def show_subjects(self, is_busy: bool) -> None:
        subject_list, results = self._panel.ui.subject_list, self._logic.results
        subjects, exclude = results.subjects, self._logic.settings.exclude
        if self._listed_subjects != subjects:
            self._listed_subjects = subjects
            subject_list.clear()
            for row, subject in enumerate(subjects):
                subject_list.addItem(_format_item(subject))
                if subject.is_flagged:
                    subject_list.item(row).setForeground(qt.QBrush(qt.QColor(_FLAGGED_COLOUR)))
        for row, subject in enumerate(subjects):
            if not subject.is_flagged:
                check_state = qt.Qt.Unchecked if subject.name in exclude else qt.Qt.Checked
                subject_list.item(row).setCheckState(check_state)
        if not is_busy and self._pending_name is None:
            names, selected = [subject.name for subject in subjects], results.selected_subject
            subject_list.currentRow = names.index(selected) if selected in names else -1
        self._observe_gallery()
