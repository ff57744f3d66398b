"""The base class of both modules' widgets: data binding, progress and error dialogs."""

import logging
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import qt
import slicer
import vtk
from slicer.ScriptedLoadableModule import ScriptedLoadableModuleWidget
from slicer.util import VTKObservationMixin

from cranioshape.scene.python import INTERPRETER_SETTING, get_custom_interpreter
from cranioshape.scene.stages import StagedState
from cranioshape.scene.state import ModuleState
from cranioshape.schema.errors import USER_ERRORS, describe_unexpected_error
from cranioshape.schema.module_state import DEVICES

type Callback = Callable[[], None]
# For each class of widget, the property that holds its value and the signal of a change.
_BINDINGS = {
    "QCheckBox": ("checked", "toggled(bool)"),
    "QComboBox": ("currentText", "currentIndexChanged(int)"),
    "QDoubleSpinBox": ("value", "valueChanged(double)"),
    "QLineEdit": ("text", "textChanged(QString)"),
    "QSpinBox": ("value", "valueChanged(int)"),
    "ctkPathLineEdit": ("currentPath", "textChanged(QString)"),
    "ctkSliderWidget": ("value", "valueChanged(double)"),
}
_MULTIPLE_NODE_SELECTOR = "qMRMLCheckableNodeComboBox"
_BUSY_POLL_INTERVAL_MS, _IDLE_POLL_INTERVAL_MS = 10, 250
# Hashing a large input that is being edited may take only this fraction of the time.
_MAX_HASHING_FRACTION = 0.1


class Panel(ScriptedLoadableModuleWidget, VTKObservationMixin):
    """A widget in the .ui file that is named like a field of the settings shows and edits it."""

    def __init__(self, parent: Any = None) -> None:
        VTKObservationMixin.__init__(self)  # first, as with no parent the next line calls setup
        ScriptedLoadableModuleWidget.__init__(self, parent)

    def load_ui(
        self,
        state: ModuleState[Any, Any],
        combo_box_items: Mapping[str, Sequence[str]],
        selector_roles: Mapping[str, str],
        on_click: Mapping[str, Callback],
        on_change: Mapping[str, Callback],
    ) -> None:
        """Build the panel. The keys of each mapping are names of widgets.

        Args:
            selector_roles: The role of the nodes that each node selector chooses.
            on_change: Called after the user has changed a setting.
        """
        self._state = state
        self._is_refreshing = self._was_busy = self._are_selectors_stale = False
        self.changed_inputs: dict[str, list[str]] = {}
        """By stage. It is current during `show_state`."""
        self._is_handling_signal = False
        self._next_input_check_s = 0.0
        root = slicer.util.loadUI(self.resourcePath(f"UI/{self.moduleName}.ui"))
        self.layout.addWidget(root)
        self.ui = slicer.util.childWidgetVariables(root)
        for name, items in {"device": DEVICES, **combo_box_items}.items():
            getattr(self.ui, name).addItems(list(items))
        names = [field.name for field in fields(state.settings) if hasattr(self.ui, field.name)]
        self._setting_widgets = {name: getattr(self.ui, name) for name in names}
        self._selectors = {role: getattr(self.ui, name) for name, role in selector_roles.items()}
        for name, widget in self._setting_widgets.items():
            self._connect_edit(widget, partial(self._store_setting, name, on_change.get(name)))
        for role, selector in self._selectors.items():
            self._bind_selector(role, selector)
        for name, callback in {"cancel": state.worker.stop, **on_click}.items():
            self.connect_signal(getattr(self.ui, name), "clicked()", callback)
        self._connect_edit(self.ui.interpreter, self._store_interpreter)

        self._timer = qt.QTimer()
        self._timer.connect("timeout()", self._poll_worker)
        self._timer.start(_IDLE_POLL_INTERVAL_MS)
        scene = slicer.mrmlScene
        self.observe_events(
            scene, scene.EndCloseEvent, scene.EndImportEvent, scene.EndBatchProcessEvent
        )
        for event in (scene.StartImportEvent, scene.NodeAboutToBeRemovedEvent):
            self.addObserver(scene, event, self._invalidate_selectors)
        self.refresh_widgets()

    def cleanup(self) -> None:
        self._timer.stop()
        self.removeObservers()
        self._state.worker.stop()

    def enter(self) -> None:
        self.refresh_widgets()

    def connect_signal(self, widget: Any, signal: str, callback: Callback) -> None:
        """Call `callback` when the user, and not `refresh_widgets`, causes `signal`."""

        def handle_signal() -> None:
            if not self._is_refreshing and not slicer.mrmlScene.IsBatchProcessing():
                with self._display_errors(), self._defer_refresh():
                    callback()
                self.refresh_widgets()

        widget.connect(signal, handle_signal)

    @contextmanager
    def _defer_refresh(self) -> Iterator[None]:
        """Ignore the observed events, of which one action may cause many."""
        self._is_handling_signal = True
        try:
            yield
        finally:
            self._is_handling_signal = False

    def _refresh_on_event(self, *_: object) -> None:
        if not self._is_handling_signal:
            self.refresh_widgets()

    def observe_events(self, observed: Any, *events: int) -> None:
        """Refresh the widgets whenever the VTK object `observed` invokes one of `events`."""
        for event in events:
            if not self.hasObserver(observed, event, self._refresh_on_event):
                self.addObserver(observed, event, self._refresh_on_event)

    def enable_widgets(self, conditions: Mapping[tuple[str, ...], object]) -> None:
        for names, condition in conditions.items():
            for name in names:
                getattr(self.ui, name).enabled = bool(condition)

    def _connect_edit(self, widget: Any, callback: Callback) -> None:
        # A path field emits no signal for text that it considers invalid, such as empty text.
        is_path = widget.className() == "ctkPathLineEdit"
        senders = slicer.util.findChildren(widget, className="QLineEdit") if is_path else [widget]
        for sender in senders:
            self.connect_signal(sender, _BINDINGS[widget.className()][1], callback)

    def _store_setting(self, name: str, on_change: Callback | None) -> None:
        widget = self._setting_widgets[name]
        value = getattr(widget, _BINDINGS[widget.className()][0])
        self._state.settings = replace(self._state.settings, **{name: value})
        if on_change:
            on_change()

    def _invalidate_selectors(self, *_: object) -> None:
        """Selectors change when nodes are removed or scenes load. The next poll resets them."""
        self._are_selectors_stale = True

    def _bind_selector(self, role: str, selector: Any) -> None:
        def store_checked_nodes() -> None:
            if not self._are_selectors_stale:
                self._state.set_nodes(role, selector.checkedNodes())

        def store_current_node() -> None:
            self._state.set_nodes(role, [selector.currentNode()])

        selector.setMRMLScene(slicer.mrmlScene)
        if selector.className() == _MULTIPLE_NODE_SELECTOR:
            self.connect_signal(selector, "checkedNodesChanged()", store_checked_nodes)
        else:
            self.connect_signal(selector, "nodeActivated(vtkMRMLNode*)", store_current_node)

    def _store_interpreter(self) -> None:
        qt.QSettings().setValue(INTERPRETER_SETTING, self.ui.interpreter.currentPath)

    @contextmanager
    def _display_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            message = str(error)
            if not isinstance(error, USER_ERRORS):
                logging.exception("CranioShape failed.")
                message = describe_unexpected_error(error)
            self.refresh_widgets()
            slicer.util.errorDisplay(message, "CranioShape", textFormat=qt.Qt.PlainText)

    def _poll_worker(self) -> None:
        worker = self._state.worker
        with self._display_errors():
            # Blocking releases the GIL, which Python's other threads need within Slicer.
            worker.poll(timeout_s=0.01 if worker.is_busy else 0.001)
            if not worker.is_busy and not slicer.mrmlScene.IsBatchProcessing():
                self.on_idle()
        if worker.is_busy != self._was_busy or self._are_selectors_stale or self._poll_inputs():
            self.refresh_widgets()
            self._are_selectors_stale = slicer.mrmlScene.IsBatchProcessing()
        elif worker.is_busy:
            self._show_progress()

    def _list_changed_inputs(self) -> dict[str, list[str]]:
        state = self._state
        if not isinstance(state, StagedState):
            return {}
        return {stage: state.list_changed_inputs(stage) for stage in state.UPSTREAM_STAGES}

    def _poll_inputs(self) -> bool:
        """Return whether other inputs are changed than the widgets show."""
        start_s = time.monotonic()
        is_postponed = start_s < self._next_input_check_s or self._state.worker.is_busy
        if is_postponed or slicer.mrmlScene.IsBatchProcessing():
            return False
        changed_inputs = self._list_changed_inputs()
        self._next_input_check_s = start_s + (time.monotonic() - start_s) / _MAX_HASHING_FRACTION
        return changed_inputs != self.changed_inputs

    def _show_progress(self) -> None:
        progress, bar = self._state.worker.progress, self.ui.progress
        bar.maximum, bar.value = progress.total_count, progress.completed_count
        bar.format = f"{progress.label}: %p%"

    def refresh_widgets(self) -> None:
        if self._is_refreshing or slicer.mrmlScene.IsBatchProcessing():
            return
        self._is_refreshing, state = True, self._state
        try:
            self.observe_events(state.get_parameter_node(), vtk.vtkCommand.ModifiedEvent)
            is_busy = self._was_busy = state.worker.is_busy
            self._timer.setInterval(_BUSY_POLL_INTERVAL_MS if is_busy else _IDLE_POLL_INTERVAL_MS)
            self.ui.working.visible = is_busy
            self._show_progress()
            self.changed_inputs, self._next_input_check_s = self._list_changed_inputs(), 0.0
            self.show_state(is_busy)
            self._show_settings()
            self._show_selected_nodes()
        finally:
            self._is_refreshing = False

    def _show_settings(self) -> None:
        if self.ui.interpreter.currentPath.strip() != get_custom_interpreter():
            self.ui.interpreter.currentPath = get_custom_interpreter()
        settings = self._state.settings
        for name, widget in self._setting_widgets.items():
            property_name, value = _BINDINGS[widget.className()][0], getattr(settings, name)
            if getattr(widget, property_name) != value:  # assigning would move the text cursor
                setattr(widget, property_name, value)

    def _show_selected_nodes(self) -> None:
        for role, selector in self._selectors.items():
            if selector.className() == _MULTIPLE_NODE_SELECTOR:
                selected = set(self._state.get_nodes(role))
                for node in selected ^ set(selector.checkedNodes()):
                    check_state = qt.Qt.Checked if node in selected else qt.Qt.Unchecked
                    selector.setCheckState(node, check_state)
            else:
                selector.setCurrentNode(self._state.get_node(role))

    def on_idle(self) -> None:
        """Called at each poll while the worker is idle, to start any work that the scene needs."""

    @abstractmethod
    def show_state(self, is_busy: bool) -> None:
        """Update what is not bound to a setting: lists, labels, and which widgets are enabled."""


def confirm_output_directory(directory: str, verb: str = "Replace") -> bool:
    """Ask the user if `directory` holds results. Jobs themselves protect other inputs' results."""
    file_names = ("subjects.csv", "report.html")
    has_results = directory and any(Path(directory, name).exists() for name in file_names)
    return not has_results or slicer.util.confirmOkCancelDisplay(
        f"{verb} the results in {directory}?"
    )


def set_items(combo_box: Any, items: Sequence[str]) -> None:
    if [combo_box.itemText(index) for index in range(combo_box.count)] != list(items):
        combo_box.clear()
        combo_box.addItems(list(items))
