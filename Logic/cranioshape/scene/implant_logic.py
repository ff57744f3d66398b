"""The ImplantCompletion module's part, built from the estimate or a sample, without its widgets."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.volume import Volume
from cranioshape.reports.colours import BONE_RGB, IMPLANT_RGB
from cranioshape.scene import display, nodes
from cranioshape.scene import implant_views as views
from cranioshape.scene.hashing import hash_node
from cranioshape.scene.implant_guides import GuidesLogic
from cranioshape.scene.implant_import import add_opened_markups, select_opened_inputs, set_direction
from cranioshape.scene.implant_inputs import (
    MARKUP_ROLES,
    POINT_ROLES,
    collect_design_keywords,
    collect_inputs,
    collect_job_arguments,
    get_export_settings,
    get_job_settings,
    get_label,
    list_input_paths,
)
from cranioshape.scene.implant_samples import (
    RESULT_ROLES,
    Callback,
)
from cranioshape.scene.implant_segmentation import SegmentationLogic
from cranioshape.scene.implant_stages import THROUGH_INPUT
from cranioshape.scene.implant_summaries import describe_failed_checks, summarize_parts
from cranioshape.scene.implant_surfaces import read_surfaces
from cranioshape.scene.nodes import Node
from cranioshape.scene.placement import start_placing
from cranioshape.schema import implant_requests as requests
from cranioshape.schema.errors import InputError
from cranioshape.schema.implant_state import (
    BONE_STAGE,
    ESTIMATE_STAGE,
    GUIDES,
    GUIDES_STAGE,
    IMPLANT,
    PART_STAGE,
    PART_VIEWS,
    RESTORED,
    RESTORED_STAGE,
    SAMPLES_STAGE,
    BoneChoice,
    ImplantModuleResults,
    PartSource,
    PartStatus,
)
from cranioshape.schema.settings import Design
from cranioshape.schema.sign_off import validate_label


class ImplantLogic(GuidesLogic, SegmentationLogic):
    def _accept_estimate(
        self, bone: Node, choice: BoneChoice, estimate: requests.EstimateResult
    ) -> None:
        self.set_nodes("generated_from", [bone])
        self.results = replace(self.results, bone_choice=choice, requested_hashes={})
        self._add_estimate(bone, estimate)
        self._set_source("Estimate", estimate.surface, estimate.missing_mask)
        views.update_display(self)

    def generate_implant(self, on_estimate: Callback = lambda: None) -> None:
        """Estimate, sample and build the part. A bone without a defect is only shown.

        Args:
            on_estimate: Called once the estimate is shown, while the rest is in progress.
        """
        bone, choice = self.get_node("bone"), self.bone_choice
        request = requests.GenerateEstimate(*collect_job_arguments(self))
        bone_hashes = self.hash_inputs(BONE_STAGE)
        # Points and a direction apply only to the bone that they were placed on.
        outdated_roles = MARKUP_ROLES if self.is_for_another_bone else ()

        def on_result(result: requests.EstimateResult | requests.SegmentedBone) -> None:
            self._detach_nodes(*outdated_roles)
            if isinstance(result, requests.SegmentedBone):
                self._detach_nodes(*RESULT_ROLES)
                self.results = ImplantModuleResults()
                self.record_inputs(BONE_STAGE, bone_hashes)
                self._add_intact_bone(request.bone_name, result)
                return
            self._accept_estimate(bone, choice, result)
            self._complete_new_estimate()
            on_estimate()

        self._invalidate_cache()
        self.submit_stage(ESTIMATE_STAGE, request, on_result)

    def open_result(self, directory: Path, on_estimate: Callback = lambda: None) -> None:
        """Continue from one bone's results of the command, or of `export_results`."""

        def on_result(opened: requests.OpenedResult) -> None:
            self._detach_nodes(*MARKUP_ROLES)
            select_opened_inputs(self, opened)
            self.record_inputs(ESTIMATE_STAGE)
            self._accept_estimate(self.get_node("bone"), self.bone_choice, opened.estimate)
            add_opened_markups(self, opened, self.get_variance_node())
            if opened.source_sample:
                name = f"Stored sample {opened.settings.source_sample_number}"
                self._set_source(name, *opened.source_sample)
            elif opened.source_name not in (None, self.results.source.name):
                note = f"The stored part was made from '{opened.source_name}'; this one is not."
                self.results = replace(self.results, summary=f"{self.results.summary} {note}")
            self._complete_new_estimate()
            on_estimate()

        selected_inputs = None
        with suppress(InputError):
            selected_inputs = collect_inputs(self)
        self._invalidate_cache()
        request = requests.OpenResult(directory, selected_inputs, get_job_settings(self))
        self.submit(request, on_result)

    def _set_source(self, name: str, surface: Mesh, mask: Volume) -> None:
        """Store the missing bone that the part is built from, as a model and as a segment."""
        variance = self.get_variance_node()
        model = self.ensure_node("source", "Model", "Missing bone (kept)", variance)
        nodes.set_mesh(model, surface, {})
        display.set_visible(model, False)
        self.cache.source_hash = None
        segmentation = self.ensure_node("segments", "Segmentation", "Implant segments", variance)
        segmentation.GetDisplayNode().SetAllSegmentsVisibility(False)
        segment_id = nodes.add_segment(segmentation, name, mask, IMPLANT_RGB)
        source = PartSource(name, segment_id, hash_node(segmentation, segment_id))
        self.results = replace(self.results, source=source)

    def keep_displayed_surface(self) -> None:
        """Build the part from the surface in view, which gets its own segment."""
        self.require_current(SAMPLES_STAGE)
        name, displacements_mm = views.get_displayed_displacements(self)
        # Without the bend through the user's points, which the part adds and checks itself.
        estimate = read_surfaces(self.get_variance_node()).estimate
        surface = estimate.with_vertices(estimate.vertices + displacements_mm)

        def on_result(mask: Volume) -> None:
            self._set_source(name, surface, mask)
            self.settings = replace(self.settings, view=IMPLANT)
            self.build_part()

        self.submit(requests.VoxeliseSurface(surface, np.array(self.results.ijk_to_lps)), on_result)

    def _ensure_source(self, callback: Callback) -> None:
        """Call `callback` once the worker holds the source: its surface, or its edited segment."""
        mask_hash, source = self.hash_source_segment(), self.results.source
        if self.cache.source_hash == mask_hash:
            callback()
            return
        if self.get_node("source") is None:
            raise InputError("The kept missing bone was deleted. Keep a surface again.")
        geometry: Mesh | Volume = nodes.get_local_mesh(self.get_node("source"))
        if mask_hash != source.mask_hash:
            if not mask_hash:
                raise InputError("The implant's segment is empty.")
            geometry = nodes.get_world_geometry(self.get_node("segments"), source.segment_id)

        def on_result(_: None) -> None:
            self.cache.source_hash = mask_hash
            self._ensure_source(callback)  # the segment may have been edited meanwhile

        self.submit(requests.SelectSource(geometry), on_result)

    def _show_parts(self, parts: requests.PartsResult) -> None:
        name = f"Implant ({self.results.source.name.lower()})"
        views.set_solid_model(self, "implant", name, parts.mesh, parts.maps_mm, IMPLANT_RGB)
        line = [parts.face_centre_mm.tolist(), parts.insertion_axis.tolist()]
        status = PartStatus(
            summarize_parts(parts), line, describe_failed_checks(parts.check_results)
        )
        self.results = replace(self.results, part=status)
        views.update_display(self)

    def build_part(self, callback: Callback = lambda: None) -> None:
        """Build the part with the current settings. Nothing is sampled."""

        def on_result(parts: requests.PartsResult) -> None:
            self._show_parts(parts)
            callback()

        def submit_design() -> None:
            self.mark_requested(PART_STAGE)
            if label := get_label(self):
                validate_label(label)
            request = requests.BuildParts(Design(**collect_design_keywords(self)), label)
            self.submit_stage(PART_STAGE, request, on_result)

        self.mark_requested(PART_STAGE)
        self._ensure_estimate(lambda: self._ensure_source(submit_design))

    def restore_mandible(self) -> None:
        """Join the remaining and the missing bone into one solid."""

        def on_result(mesh: Mesh) -> None:
            is_new = self.get_node("restored") is None
            views.set_solid_model(self, "restored", "Restored mandible", mesh, {}, BONE_RGB)
            if is_new:
                display.set_visible(self.get_node("restored"), False)
            views.update_display(self)

        def submit_design() -> None:
            request = requests.RestoreMandible(Design(**collect_design_keywords(self)))
            self.submit_stage(RESTORED_STAGE, request, on_result)

        self.mark_requested(RESTORED_STAGE)
        self.require_current(PART_STAGE)
        self._ensure_estimate(lambda: self._ensure_source(submit_design))

    def _complete_new_estimate(self) -> None:
        self.mark_requested(SAMPLES_STAGE, PART_STAGE)
        self._draw_samples(lambda: self.build_part(self.update_guides))

    def update_results(self, on_estimate: Callback = lambda: None) -> None:
        """Compute every stage that is out of date or missing."""

        def update_part() -> None:
            if self.is_current(PART_STAGE):
                self.update_guides()
            else:
                self.build_part(self.update_guides)

        if not self.is_current(ESTIMATE_STAGE):
            self.generate_implant(on_estimate)
        elif not self.is_current(SAMPLES_STAGE):
            self.update_samples(update_part)
        else:
            update_part()

    def follow_inputs(self) -> None:
        """Update a result that follows the estimate, if its own inputs have changed."""
        if not self.is_current(ESTIMATE_STAGE):
            return
        view, is_part_due = self.settings.view, self.is_update_due(PART_STAGE)
        is_part_shown = view in (*PART_VIEWS, RESTORED)
        if self.is_update_due(SAMPLES_STAGE) and not (is_part_due and is_part_shown):
            self.update_samples()
        elif is_part_due:
            if not is_part_shown and self.list_changed_inputs(PART_STAGE) != [THROUGH_INPUT]:
                self.settings = replace(self.settings, view=IMPLANT)
            self.build_part()
        elif self.settings.guide and not self.is_requested(GUIDES_STAGE):
            self.settings = replace(self.settings, view=GUIDES)
            self.build_guides()
        elif (
            view == RESTORED
            and not self.is_requested(RESTORED_STAGE)
            and self.is_current(PART_STAGE)
        ):
            self.restore_mandible()

    def cancel(self) -> None:
        """Stop the worker, and start no follow-up work until another input changes."""
        self.worker.stop()
        self.mark_requested(SAMPLES_STAGE, PART_STAGE, GUIDES_STAGE)

    def place_direction(self, role: str = "direction") -> None:
        """Add a line along the part's or the first guide's current axis, for the user to rotate."""
        status = self.results.part if role == "direction" else self.results.guides
        if not status.insertion_line:
            raise InputError("Generate an implant first.")
        start_mm, axis = np.array(status.insertion_line)
        set_direction(self, role, start_mm, axis, self.get_variance_node())

    def place_points(self, role: str) -> None:
        """Let clicks in the views add to the point list with `role`."""
        points = self.get_node(role) or self.ensure_node(
            role, "MarkupsFiducial", POINT_ROLES[role], self.get_variance_node()
        )
        start_placing(points)

    def export_parts(self, path: Path) -> None:
        """Write the part as STL or 3MF."""
        self.require_current(PART_STAGE)
        request = requests.ExportParts(path, nodes.get_world_mesh(self.get_node("implant")))
        self._ensure_verified(lambda: self.submit(request, lambda _: None))

    def export_results(self, output_directory: Path, on_result: Callable[[Path], None]) -> None:
        """Write what the command would, and pass the report's path to `on_result`."""
        for stage in (PART_STAGE, *self.required_stages):
            self.require_current(stage)
        source = self.results.source
        is_edited = self.hash_source_segment() != source.mask_hash
        request = requests.ExportResults(
            output_directory=output_directory,
            input_paths=list_input_paths(self),
            settings=get_export_settings(self),
            source_name=f"{source.name}, edited" if is_edited else source.name,
        )
        self._ensure_estimate(lambda: self._ensure_source(lambda: self.submit(request, on_result)))
