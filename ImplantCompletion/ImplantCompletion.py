"""The ImplantCompletion module: its widget and wiring. The work is in cranioshape.scene."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import qt
import slicer
from slicer.ScriptedLoadableModule import ScriptedLoadableModule, ScriptedLoadableModuleLogic

# In a source checkout the package lies in Logic/; once installed, it lies beside this file.
_LOGIC = Path(__file__).resolve().parents[1] / "Logic"
if (_LOGIC / "cranioshape").is_dir() and str(_LOGIC) not in sys.path:
    sys.path.insert(0, str(_LOGIC))

from cranioshape.scene import implant_views as views
from cranioshape.scene import nodes
from cranioshape.scene.browser import open_in_browser
from cranioshape.scene.implant_inputs import (
    INPUT_ROLES,
    LINE_ROLES,
    MARKUP_ROLES,
    POINT_ROLES,
    SEGMENT_SETTINGS,
    get_segment_id,
    get_segment_names,
    is_ct_node,
)
from cranioshape.scene.implant_scripting import ImplantScripting
from cranioshape.scene.implant_stages import OTHER_BONE_MESSAGE
from cranioshape.scene.implant_surfaces import read_surfaces
from cranioshape.scene.panel import Panel, confirm_output_directory, set_items
from cranioshape.scene.self_test import PanelTest
from cranioshape.scene.stages import format_changed_inputs
from cranioshape.schema.errors import InputError
from cranioshape.schema.guide_settings import GUIDE_OPTION_FIELDS
from cranioshape.schema.implant_state import (
    ANY_MATERIAL,
    AUTOMATIC,
    ESTIMATE_STAGE,
    GUIDES,
    GUIDES_STAGE,
    MODE_SLIDERS,
    MODES,
    PART_STAGE,
    PART_VIEWS,
    RESTORED,
    SAMPLES_STAGE,
)
from cranioshape.schema.settings import (
    ANATOMY_NAMES,
    DEFAULT_ONLAY_THICKNESS_MM,
    DESIGN_RANGES_MM,
    EDGE_STYLES,
    INLAY,
    ONLAY,
    ONLAY_THICKNESS_RANGE_MM,
)
from cranioshape.schema.sign_off import MATERIALS

_PLACE_ADVICE = "To plan a resection, click Curve or Plane, draw on the bone, and generate again."


def _report_checks(subject: str, failed_checks: Sequence[str]) -> None:
    if failed_checks:
        raise InputError(
            f"The {subject} failed the check that {', and that '.join(failed_checks)}."
        )


class ImplantCompletion(ScriptedLoadableModule):
    def __init__(self, parent: Any) -> None:
        ScriptedLoadableModule.__init__(self, parent)
        parent.title = "Implant Completion"
        parent.categories = ["Shape Analysis"]
        parent.contributors = ["The CranioShape developers"]
        parent.helpText = (
            "Makes a printable implant for a skull or mandible, and shows where its shape is "
            "uncertain. Choose a CT, segment, label map or model, and click <b>Generate "
            "implant</b>. Then step through the samples, adjust the part and export it. To try it, "
            "click <b>Load demo data</b> first.<br><br>"
            "The default part comes from a Gaussian process and a U-Net, not from PCFM. A flow "
            "adds only the samples and the variance map. PCFM as published, from pure noise, runs "
            "only with such weights under <b>Advanced</b>.<br><br>"
            "This is research software, not a medical device."
        )
        parent.acknowledgementText = (
            "The method builds on MedPCFM (arXiv:2606.24433). The skull and flow weights derive "
            "from SkullFix, and are for non-commercial use (CC BY-NC-SA 4.0)."
        )


class ImplantCompletionLogic(ScriptedLoadableModuleLogic, ImplantScripting):
    """For scripts, start at `create_implant` or `open_implant`."""

    def __init__(self) -> None:
        ScriptedLoadableModuleLogic.__init__(self)
        ImplantScripting.__init__(self)


class ImplantCompletionWidget(Panel):
    def setup(self) -> None:
        super().setup()
        logic = self.logic = ImplantCompletionLogic()
        self.load_ui(
            logic,
            combo_box_items={
                "anatomy": (AUTOMATIC, *ANATOMY_NAMES),
                "edge": EDGE_STYLES,
                "material": (ANY_MATERIAL, *MATERIALS),
            },
            selector_roles={role: role for role in INPUT_ROLES},
            on_click={
                "demo": logic.load_demo,
                "generate": partial(logic.generate_implant, self._report_failed_checks),
                "update_results": partial(logic.update_results, self._report_failed_checks),
                "open_result": self._open_result,
                "cancel": logic.cancel,
                "segment_ct": partial(logic.segment_ct, partial(_report_checks, "segmentation")),
                "export_models": self._export_models,
                "place_remove_curve": partial(logic.place_curve, "remove"),
                "place_remove_plane": logic.place_plane,
                "place_fill_curve": partial(logic.place_curve, "fill"),
                "save_remove": partial(self._save_region, "remove"),
                "save_fill": partial(self._save_region, "fill"),
                "reset_modes": self._reset_modes,
                "previous": lambda: self._show_sample(logic.settings.sample - 1),
                "next": lambda: self._show_sample(logic.settings.sample + 1),
                "another": logic.draw_another_sample,
                "keep": logic.keep_displayed_surface,
                **{f"place_{role}": partial(logic.place_direction, role) for role in LINE_ROLES},
                **{f"place_{role}": partial(logic.place_points, role) for role in POINT_ROLES},
                "export_stl": self._export_parts,
                "export_all": self._export_results,
                "export_variance": logic.export_variance,
            },
            on_change=dict.fromkeys(("samples", "seed", "steps"), self.on_idle)
            | dict.fromkeys((*DESIGN_RANGES_MM, "keep_undercuts", "screw_count"), self.on_idle)
            | dict.fromkeys(GUIDE_OPTION_FIELDS, self.on_idle)
            | dict.fromkeys(MODE_SLIDERS, partial(logic.show_view, MODES))
            | {
                "edge": self._adapt_to_edge,
                "auto_screws": self._adapt_to_auto_screws,
                "view": self._show_view,
                "sample": lambda: self._show_sample(logic.settings.sample),
            },
        )
        for role in SEGMENT_SETTINGS:
            self.connect_signal(
                self._get_segment_combo_box(role),
                "currentIndexChanged(int)",
                partial(self._select_segment, role),
            )

    def enter(self) -> None:
        node_classes = (
            "vtkMRMLSegmentationNode",
            "vtkMRMLLabelMapVolumeNode",
            "vtkMRMLScalarVolumeNode",
        )
        candidates = filter(None, map(slicer.mrmlScene.GetFirstNodeByClass, node_classes))
        if not self.logic.get_node("bone") and not self.logic.get_node("variance"):
            self.logic.set_nodes("bone", [next(candidates, None)])
        super().enter()

    def on_idle(self) -> None:
        if not self.logic.worker.is_busy:
            self.logic.follow_inputs()

    def _adapt_to_edge(self) -> None:
        """Reset the settings that the new edge cannot have."""
        settings, is_onlay = self.logic.settings, self.logic.settings.edge == ONLAY
        min_mm, max_mm = ONLAY_THICKNESS_RANGE_MM if is_onlay else DESIGN_RANGES_MM["thickness_mm"]
        self.logic.settings = replace(
            settings,
            overlap_mm=0.0 if settings.edge == INLAY else settings.overlap_mm,
            thickness_mm=settings.thickness_mm if min_mm <= settings.thickness_mm <= max_mm else 0,
            mould=settings.mould and not is_onlay,
        )
        self.on_idle()

    def _adapt_to_auto_screws(self) -> None:
        self.logic.settings = replace(self.logic.settings, screw_count=0)
        self.on_idle()

    def _show_view(self) -> None:
        views.update_display(self.logic)
        if self.logic.settings.view == RESTORED:
            self.on_idle()

    def _get_segment_combo_box(self, role: str) -> Any:
        return getattr(self.ui, f"{SEGMENT_SETTINGS[role]}_list")

    def _select_segment(self, role: str) -> None:
        segment_ids = list(get_segment_names(self.logic, role))
        changes: dict[str, Any] = {
            SEGMENT_SETTINGS[role]: segment_ids[self._get_segment_combo_box(role).currentIndex]
        }
        self.logic.settings = replace(self.logic.settings, **changes)

    def _show_row(self, name: str, is_visible: object) -> None:
        for widget in (name, f"{name}_label"):
            getattr(self.ui, widget).visible = bool(is_visible)

    def _show_segments(self, role: str) -> None:
        node, names = self.logic.get_node(role), get_segment_names(self.logic, role)
        if node and node.IsA("vtkMRMLSegmentationNode"):
            events = slicer.vtkSegmentation
            self.observe_events(
                node, events.SegmentAdded, events.SegmentRemoved, events.SegmentModified
            )
        self._show_row(f"{SEGMENT_SETTINGS[role]}_list", names)
        set_items(self._get_segment_combo_box(role), list(names.values()))
        if names:
            self._get_segment_combo_box(role).currentIndex = list(names).index(
                get_segment_id(self.logic, role)
            )

    def _show_sample(self, number: float) -> None:
        number = (int(number) - 1) % self.logic.sample_count + 1
        self.logic.show_sample(number)

    def _reset_modes(self) -> None:
        self.logic.reset_modes()
        self.logic.show_view(MODES)

    def _report_failed_checks(self) -> None:
        _report_checks("implant", self.logic.results.failed_checks)

    def _open_result(self) -> None:
        if directory := qt.QFileDialog.getExistingDirectory(self.parent, "Open one bone's results"):
            self.logic.open_result(Path(directory), self._report_failed_checks)

    def _save_region(self, role: str) -> None:
        path = qt.QFileDialog.getSaveFileName(
            self.parent, f"Save for --{role}", f"{role}.mrk.json", "Markups (*.mrk.json)"
        )
        if path:
            self.logic.save_region(role, Path(path))

    def _export_parts(self) -> None:
        path = qt.QFileDialog.getSaveFileName(
            self.parent, "Export the implant", "implant.stl", "STL (*.stl);;3MF (*.3mf)"
        )
        if path:
            self.logic.export_parts(Path(path))

    def _export_results(self) -> None:
        directory = qt.QFileDialog.getExistingDirectory(self.parent, "Export everything into")
        if directory and confirm_output_directory(directory):
            self.logic.export_results(Path(directory), open_in_browser)

    def _export_models(self) -> None:
        def open_report(failed_checks: Sequence[str]) -> None:
            open_in_browser(Path(directory, "report.html"))
            _report_checks("segmentation", failed_checks)

        directory = qt.QFileDialog.getExistingDirectory(self.parent, "Export the models into")
        if directory and confirm_output_directory(directory):
            self.logic.export_models(Path(directory), open_report)

    def _show_inputs(self, is_busy: bool) -> None:
        bone, remove = self.logic.get_node("bone"), self.logic.get_node("remove")
        for role in SEGMENT_SETTINGS:
            self._show_segments(role)
        self._show_row("label", bone and bone.IsA("vtkMRMLLabelMapVolumeNode"))
        self._show_row("second_plane", remove and remove.IsA("vtkMRMLMarkupsPlaneNode"))
        self._show_row("margin_mm", remove)
        # A setting that cannot apply stays in view while it is set, as the job refuses it.
        self.ui.guide.visible = bool(remove or self.logic.settings.guide)
        is_ct = is_ct_node(bone)
        self._show_row("corrected", is_ct or self.logic.get_node("corrected"))
        self.ui.segment_ct.visible = self.ui.export_models.visible = is_ct
        for role in ("remove", "fill"):
            node = self.logic.get_node(role)
            getattr(self.ui, f"save_{role}").visible = bool(node and node.IsA("vtkMRMLMarkupsNode"))
        place_buttons = ("place_remove_curve", "place_remove_plane", "place_fill_curve")
        self.enable_widgets(
            {
                ("demo", "open_result", "samples", "seed", "steps"): not is_busy,
                ("generate", "segment_ct", "export_models", *place_buttons): bone and not is_busy,
            }
        )

    def _show_design(self) -> None:
        """Show only the settings that suit the edge and the anatomy."""
        ui, settings, anatomy_name = self.ui, self.logic.settings, self.logic.results.anatomy_name
        is_onlay = settings.edge == ONLAY
        ui.overlap_mm.visible = settings.edge != INLAY
        ui.min_thickness_mm.visible = ui.mould.visible = not is_onlay
        ui.thickness_mm.specialValueText = (
            f"{DEFAULT_ONLAY_THICKNESS_MM} mm" if is_onlay else "the bone's"
        )
        ui.thickness_mm.singleStep = ONLAY_THICKNESS_RANGE_MM[0] if is_onlay else 2.0
        ui.screw_count.visible = settings.auto_screws or settings.screw_count > 0
        for name, other_anatomy_name in (
            ("flatten_mm", "mandible"),
            ("temple_mm", "mandible"),
            ("crest_mm", "skull"),
        ):
            self._show_row(name, anatomy_name != other_anatomy_name or getattr(settings, name))
        ui.guide_section.visible = settings.guide

    def _describe_outdated(self, stage: str) -> str:
        """Return an empty string if the result of `stage` is current."""
        if self.logic.is_for_another_bone:
            return OTHER_BONE_MESSAGE
        if not self.logic.has_result(stage):
            return f"There is no {stage} yet."
        return format_changed_inputs(self.changed_inputs[stage])

    def _show_texts(self, outdated: dict[str, str]) -> None:
        """A result that is out of date shows neither its figures nor its checks."""
        ui, logic, results = self.ui, self.logic, self.logic.results
        ui.kept_text.text = results.source.name if logic.has_result(PART_STAGE) else ""
        if not logic.has_result(ESTIMATE_STAGE):
            is_intact = results.summary and logic.get_node("intact")
            advice = f"{results.summary}. {_PLACE_ADVICE}"
            ui.summary_text.text = advice if is_intact else "No implant yet."
            ui.figures_text.text = ui.part_text.text = ui.guide_text.text = ""
            return
        surfaces = read_surfaces(logic.get_variance_node())
        ui.summary_text.text = "Out of date." if outdated[ESTIMATE_STAGE] else results.summary
        ui.part_text.text = outdated[PART_STAGE] or results.part.summary
        ui.guide_text.text = outdated.get(GUIDES_STAGE) or results.guides.summary
        ui.figures_text.text = (
            ""
            if outdated[SAMPLES_STAGE]
            else surfaces.describe_uncertainty(logic.settings.tolerance_mm)
        )

    def show_state(self, is_busy: bool) -> None:
        ui, logic, settings = self.ui, self.logic, self.logic.settings
        outdated = {stage: self._describe_outdated(stage) for stage in logic.required_stages}
        has_estimate, count = logic.has_result(ESTIMATE_STAGE), logic.sample_count
        self._show_inputs(is_busy)
        self._show_design()
        self._show_texts(outdated)
        ui.outdated.visible = has_estimate and any(outdated.values()) and not is_busy
        ui.outdated_text.text = next(filter(None, outdated.values()), "")
        set_items(ui.view, views.list_views(logic))
        ui.sample.maximum = max(count, 1)
        is_ready = {stage: not text and not is_busy for stage, text in outdated.items()}
        has_modes = count and read_surfaces(logic.get_variance_node()).modes_mm
        self.enable_widgets(
            {
                ("view", "sample", "previous", "next"): count,
                (*MODE_SLIDERS, "reset_modes"): has_modes,
                ("another",): is_ready[ESTIMATE_STAGE],
                tuple(f"place_{role}" for role in MARKUP_ROLES): is_ready[ESTIMATE_STAGE],
                ("keep",): is_ready[SAMPLES_STAGE]
                and settings.view not in (*PART_VIEWS, GUIDES, RESTORED),
                ("export_variance",): is_ready[SAMPLES_STAGE],
                ("export_stl",): is_ready[PART_STAGE],
                ("export_all",): all(is_ready.values()),
            }
        )
        # A part that is following a drag does not fade at every step.
        if not is_busy:
            views.mark_outdated_nodes(
                logic, [stage for stage, names in self.changed_inputs.items() if names]
            )
        views.update_outlines(logic, settings.outlines and not outdated[SAMPLES_STAGE])


class ImplantCompletionTest(PanelTest):
    def runTest(self) -> None:
        self.setUp()
        self.test_demo_gives_closed_implant_with_samples()

    def test_demo_gives_closed_implant_with_samples(self) -> None:
        logic = self.panel.logic
        self.panel.ui.samples.value = 2
        for button_name in ("demo", "generate"):
            self.click_and_wait(button_name)
        implant = nodes.get_local_mesh(logic.get_node("implant"))
        self.assertTrue(implant.is_closed)
        self.assertGreater(implant.volume, 10_000)
        self.assertEqual(logic.sample_count, 2)
        self.assertTrue(self.panel.ui.export_stl.enabled)
        self.delayDisplay("Test passed")
