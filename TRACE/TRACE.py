"""The TRACE module: its widget and wiring. The work is in cranioshape.scene.shape_logic."""

import math
import shutil
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import qt
import slicer
from slicer.ScriptedLoadableModule import (
    ScriptedLoadableModule,
    ScriptedLoadableModuleLogic,
)

# In a source checkout the package lies in Logic/; once installed, it lies beside this file.
_LOGIC = Path(__file__).resolve().parents[1] / "Logic"
if (_LOGIC / "cranioshape").is_dir() and str(_LOGIC) not in sys.path:
    sys.path.insert(0, str(_LOGIC))

from cranioshape.scene import display, nodes
from cranioshape.scene.browser import open_in_browser
from cranioshape.scene.column_roles import ColumnRolesTable
from cranioshape.scene.hashing import hash_path
from cranioshape.scene.panel import Panel, confirm_output_directory, set_items
from cranioshape.scene.python import list_missing_packages
from cranioshape.scene.self_test import PanelTest
from cranioshape.scene.shape_charts import CHART_ROLES
from cranioshape.scene.shape_model_store import RESULT_TABLE_ROLES
from cranioshape.scene.shape_modes import EXTREME_SCORE
from cranioshape.scene.shape_scripting import ShapeScripting
from cranioshape.scene.shape_selection import SubjectSelection
from cranioshape.scene.shape_state import INPUT_ROLES, MODEL_STAGE, SCORE_INPUT_ROLES
from cranioshape.scene.stages import format_changed_inputs
from cranioshape.schema.flags import Usage
from cranioshape.schema.settings import BACKBONES, REGIONS
from cranioshape.schema.shape_requests import ACCEPTED, BARE, CORRECTED, Review
from cranioshape.schema.table_format import TableSummary
from cranioshape.schema.trace_state import (
    DISPLACEMENT_MAP,
    MODE_SLIDERS,
    NOT_GIVEN,
    VIEW_DIRECTIONS_LPS,
)
from cranioshape.schema.visit_regions import VISIT_REGIONS

_ANIMATION_INTERVAL_MS, _ANIMATION_PERIOD_S = 50, 3.0
_TABLE_ROLES = ("table", "score_table", *RESULT_TABLE_ROLES)
_SLIDER_STEP_COUNT = 100
_NO_SUMMARY = TableSummary((), ())


class TRACE(ScriptedLoadableModule):
    def __init__(self, parent: Any) -> None:
        ScriptedLoadableModule.__init__(self, parent)
        parent.title = "TRACE Shape Model"
        parent.categories = ["Shape Analysis"]
        parent.contributors = ["The CranioShape developers"]
        parent.helpText = (
            "<p>Builds a statistical shape model from raw 3D photographs, CT or MRI of heads. "
            "Choose a folder of scans, in any pose and with shoulders, hands and holes left in, "
            "and click <b>Build shape model</b>. Then move the sliders to explore the modes, look "
            "at the poorest fits, and score new scans. To try it, click <b>Load demo data</b> "
            "first.</p>"
            "<p>One child needs no model. Under <b>Measure or score a scan</b>, choose the scan "
            "and perhaps an earlier visit, and click <b>Measure</b>.</p>"
            "<p>The TRACE network only gives each fit its start. A refinement that is not in the "
            "TRACE paper then does most of the work, and gives almost the same surface after an "
            "untrained network. To see the network's own result, choose a <b>Stage</b> under "
            "<b>Fit</b>, or untick <b>Refine the network's fits</b> under <b>Advanced</b>.</p>"
            "<p>This is research software, not a medical device.</p>"
        )
        parent.acknowledgementText = "The method builds on TRACE (arXiv:2608.22131)."


class TRACELogic(ScriptedLoadableModuleLogic, ShapeScripting):
    """`ShapeScripting` has the methods for scripts, which take and return nodes."""

    def __init__(self) -> None:
        ScriptedLoadableModuleLogic.__init__(self)
        ShapeScripting.__init__(self)


class TRACEWidget(Panel):
    def setup(self) -> None:
        super().setup()
        logic = self.logic = TRACELogic()
        self._table_summary, self._summarized_table = _NO_SUMMARY, ""
        self._selection = SubjectSelection(self, logic)
        self._columns: ColumnRolesTable | None = None
        self._animation_timer = qt.QTimer()
        shape_settings = (
            *(*MODE_SLIDERS, "predictor_value", "shape_map"),
            *("selected_mode", "side_by_side", "arrows"),
        )
        self.load_ui(
            logic,
            combo_box_items={
                "backbone": BACKBONES,
                "region": REGIONS,
                "sex": (NOT_GIVEN, "male", "female"),
                "side": (NOT_GIVEN, "left", "right"),
                "align_on": tuple(VISIT_REGIONS),
                "view_direction": tuple(VIEW_DIRECTIONS_LPS),
            },
            selector_roles={role: role for role in (*INPUT_ROLES, *SCORE_INPUT_ROLES)},
            on_click={
                "demo": logic.load_demo,
                "build": self._build_model,
                "add_scans": logic.add_scans,
                "open": self._open_model,
                "update_results": logic.update_results,
                "save": self._save_model,
                "export_model": self._export_model,
                "report": logic.open_report,
                "reset": logic.show_mean,
                "animate": self._toggle_animation,
                "add_landmarks": logic.place_mean_landmarks,
                **{f"show_{role}": partial(self._show_table, role) for role in _TABLE_ROLES},
                **{f"show_{role}": partial(self._show_chart, role) for role in CHART_ROLES},
                "show_gallery": logic.show_gallery,
                "rebuild": logic.rebuild_model,
                "drop_subject": self._drop_subject,
                "place_landmarks": logic.place_landmarks,
                "add_points": logic.place_surface_points,
                "refit": logic.refit_subject,
                "clear_correction": lambda: logic.review_fit(Review(clears_corrections=True)),
                "accept": lambda: logic.review_fit(Review(is_accepted=self.ui.accept.checked)),
                "bare": lambda: logic.review_fit(Review(is_bare=self.ui.bare.checked)),
                "measure": logic.measure_scan,
                "score": logic.score_scan,
                "show_score_report": logic.open_score_report,
            },
            on_change=dict.fromkeys(shape_settings, logic.show_shape)
            | dict.fromkeys(("plot_x_mode", "plot_y_mode"), logic.show_plot_modes)
            | dict.fromkeys(("subject_map", "fit_stage", "control_points"), logic.show_fit)
            | {
                "base_shape": logic.apply_base_shape,
                "covariates": logic.clear_table_format,
                "texture": logic.apply_texture_setting,
                "view_direction": logic.apply_view_direction,
            },
        )
        self._selection.connect_list()
        self._columns = ColumnRolesTable(self, self.ui.columns_table, logic.set_column_role)
        self._animation_timer.connect("timeout()", self._show_animation_frame)

    def cleanup(self) -> None:
        self._stop_animation()
        self._selection.disconnect_plots()
        super().cleanup()

    def exit(self) -> None:
        self._stop_animation()

    def _build_model(self) -> None:
        if confirm_output_directory(self.logic.settings.output_directory, "Add to"):
            self.logic.build_model()

    def _drop_subject(self) -> None:
        question = f"Delete {self.logic.results.selected_subject} from the model, with its fit?"
        if slicer.util.confirmOkCancelDisplay(question):
            self.logic.drop_subject()

    def _open_model(self) -> None:
        caption = "Open a shape model's folder"
        if directory := qt.QFileDialog.getExistingDirectory(self.parent, caption):
            self.logic.open_model(Path(directory))

    def _save_model(self) -> None:
        caption = "Save the shape model in a folder"
        directory = qt.QFileDialog.getExistingDirectory(self.parent, caption)
        if directory and confirm_output_directory(directory):
            self.logic.save_model(Path(directory))

    def _export_model(self) -> None:
        caption = "Export the model, without its subjects, to a folder"
        directory = qt.QFileDialog.getExistingDirectory(self.parent, caption)
        if directory and confirm_output_directory(directory):
            self.logic.export_model(Path(directory), open_in_browser)

    def _show_table(self, role: str) -> None:
        display.show_table(self.logic.get_node(role))

    def _show_chart(self, role: str) -> None:
        display.show_chart(self.logic.get_node(role))
        if role == "scatter":
            self._selection.connect_plots()

    def _toggle_animation(self) -> None:
        if self.ui.animate.checked:
            self.logic.show_shape()
            self._animation_timer.start(_ANIMATION_INTERVAL_MS)
        else:
            self._stop_animation()

    def _stop_animation(self) -> None:
        was_running = self._animation_timer.active
        self._animation_timer.stop()
        self.ui.animate.checked = False
        if was_running and self.logic.is_shape_visible:
            self.logic.show_shape()

    def _show_animation_frame(self) -> None:
        if self.logic.is_shape_visible and not slicer.mrmlScene.IsBatchProcessing():
            phase_rad = 2 * math.pi * time.monotonic() / _ANIMATION_PERIOD_S
            self.logic.show_shape(EXTREME_SCORE * math.sin(phase_rad))
        else:
            self._stop_animation()

    def _summarize_table(self) -> None:
        request = self.logic.create_table_request()
        key = f"{request} {hash_path(str(request.path))}" if request else ""
        if key == self._summarized_table:
            return

        def show_summary(summary: TableSummary) -> None:
            self._table_summary = summary
            self.refresh_widgets()

        self._summarized_table = key
        # Choosing a file must not open the dialog that installs packages.
        if request and not list_missing_packages():
            self.logic.submit(request, show_summary)
        else:
            show_summary(_NO_SUMMARY)

    def on_idle(self) -> None:
        self._selection.submit_pending()
        if not self.logic.worker.is_busy:
            self._summarize_table()

    def _show_base_shapes(self) -> None:
        ui, titles, trend = self.ui, self.logic.list_base_shapes(), self.logic.selected_trend
        set_items(ui.base_shape, titles)
        ui.base_shape.visible = ui.base_shape_label.visible = len(titles) > 1
        slider = ui.predictor_value
        slider.visible = ui.predictor_value_label.visible = trend is not None
        if trend:
            exponent = math.floor(math.log10((trend.maximum - trend.minimum) / _SLIDER_STEP_COUNT))
            slider.decimals = max(-exponent, 0)
            slider.minimum, slider.maximum = trend.minimum, trend.maximum
            slider.singleStep, slider.pageStep = 10.0**exponent, 10.0 ** (exponent + 1)

    def _show_model_state(self) -> None:
        ui, logic, results = self.ui, self.logic, self.logic.results
        ui.summary_text.text = results.summary or "No model yet."
        ui.directory_text.text = results.model_directory
        ratios = results.explained_variance_ratios if logic.get_node("shape") else ()
        for index, name in enumerate(MODE_SLIDERS):
            label = getattr(ui, f"{name}_label")
            label.visible = getattr(ui, name).visible = index < len(ratios)
            label.text = f"Mode {index + 1} ({ratios[index]:.0%}):" if index < len(ratios) else ""
        self._show_base_shapes()
        set_items(ui.shape_map, [DISPLACEMENT_MAP, *results.difference_labels])
        ui.selected_mode.maximum = max(logic.stored_mode_count, 1)
        ui.plot_x_mode.maximum = ui.plot_y_mode.maximum = max(logic.plot_mode_count, 2)
        if self._columns:
            self._columns.show_columns(self._table_summary.columns)

    def show_state(self, is_busy: bool) -> None:
        ui, logic, results = self.ui, self.logic, self.logic.results
        has_model, selected = bool(results.model_directory), results.selected_subject
        self._selection.show_subjects(is_busy)
        self._show_model_state()
        model_changes, score_changes = (
            format_changed_inputs(self.changed_inputs[stage])
            for stage in (MODEL_STAGE, results.scan_stage)
        )
        texts = {
            "columns_text": "\n".join(self._table_summary.messages),
            "stale_text": model_changes,
            "shape_text": logic.describe_shape(),
            "caption_text": logic.describe_fit(),
            "score_text": score_changes or ("" if selected else results.caption),
        }
        for name, text in texts.items():
            getattr(ui, name).text, getattr(ui, name).visible = text, bool(text)
        ui.stale.visible = bool(model_changes) and not is_busy
        set_items(ui.subject_map, logic.list_subject_maps())
        set_items(ui.fit_stage, logic.list_fit_stages())
        review = results.review if results.caption else ()
        if not is_busy:
            ui.accept.checked, ui.bare.checked = ACCEPTED in review, BARE in review
        has_fit = results.caption and logic.get_node("fit")
        conditions: dict[tuple[str, ...], object] = {
            ("demo", "build", "open", "measure"): not is_busy,
            ("add_scans", "update_results", "rebuild", "show_gallery"): has_model and not is_busy,
            ("score",): (has_model or logic.settings.reference_model) and not is_busy,
            ("save", "export_model", "report"): has_model and not is_busy and not model_changes,
            ("subject_list",): has_model,
            ("reset",): logic.get_node("shape"),
            ("shape_map", "base_shape", "predictor_value", *MODE_SLIDERS): logic.get_node("shape")
            and not logic.settings.side_by_side,
            ("selected_mode", "side_by_side", "animate", "arrows"): logic.stored_mode_count,
            ("add_landmarks",): logic.accepts_landmarks and not is_busy,
            **{(f"show_{role}",): logic.get_node(role) for role in (*_TABLE_ROLES, *CHART_ROLES)},
            ("plot_x_mode", "plot_y_mode"): logic.get_node("scatter"),
            ("subject_map", "fit_stage", "control_points"): has_fit,
            ("texture",): results.caption and logic.get_node("scan") and not is_busy,
            ("place_landmarks", "add_points", "refit", "bare"): logic.is_correctable
            and not is_busy,
            ("accept",): has_fit and not is_busy,
            ("clear_correction",): has_fit and not is_busy and CORRECTED in review,
            ("drop_subject",): selected and not is_busy,
            ("show_score_report",): results.score_report and not score_changes,
            ("show_score_table",): logic.get_node("score_table") and not score_changes,
        }
        self.enable_widgets(conditions)


class TRACETest(PanelTest):
    def runTest(self) -> None:
        self.setUp()
        self.test_demo_builds_a_model_whose_first_mode_deforms_the_mean()

    def test_demo_builds_a_model_whose_first_mode_deforms_the_mean(self) -> None:
        ui, logic = self.panel.ui, self.panel.logic
        self.click_and_wait("demo")
        with tempfile.TemporaryDirectory() as directory:
            for path in sorted(Path(ui.scans_directory.currentPath).glob("*.ply"))[:3]:
                shutil.copy(path, directory)
            ui.scans_directory.currentPath = directory
            ui.output_directory.currentPath = str(Path(directory, "model"))
            self.click_and_wait("build")
        logic.settings = replace(logic.settings, output_directory="")
        self.assertEqual([s.usage for s in logic.results.subjects], [Usage.MODELLED] * 3)
        self.assertEqual(ui.subject_list.count, 3)
        mean = nodes.get_local_mesh(logic.get_node("shape"))
        ui.mode_1.value = 2.0
        deformed = nodes.get_local_mesh(logic.get_node("shape"))
        self.assertGreater(abs(deformed.vertices - mean.vertices).max(), 1)
        self.delayDisplay("Test passed")
