"""The ImplantCompletion module's estimate and samples, without its widgets."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cranioshape.geometry.volume import Volume
from cranioshape.reports.colours import BONE_RGB, IMPLANT_SCALES
from cranioshape.scene import display, nodes
from cranioshape.scene import implant_views as views
from cranioshape.scene.implant_inputs import (
    collect_job_arguments,
    get_points_mm,
    get_sampling_settings,
)
from cranioshape.scene.implant_planning import PlanningLogic
from cranioshape.scene.implant_stages import SAMPLE_COUNT_INPUT
from cranioshape.scene.implant_summaries import describe_failed_checks, summarize_estimate
from cranioshape.scene.implant_surfaces import read_surfaces, store_samples
from cranioshape.scene.nodes import Node
from cranioshape.schema import implant_requests as requests
from cranioshape.schema.implant_state import (
    ESTIMATE_STAGE,
    MODE_SLIDERS,
    POINTS,
    SAMPLE,
    SAMPLES_STAGE,
    VARIANCE,
    PartStatus,
    SampleSequence,
)
from cranioshape.schema.settings import Design

type Callback = Callable[[], None]
RESULT_ROLES = (
    "variance", "sample_model", "points", "points_model", "context", "segments", "mask", "source",
    "implant", "guides", "resected", "restored",
)  # fmt: skip


@dataclass
class WorkerCache:
    """What the current worker process holds."""

    surface_node_id: str | None = None
    """The node whose estimate it has reconstructed."""
    source_hash: str | None = None
    """Of the segment that it builds parts from."""


class SamplesLogic(PlanningLogic):
    @property
    def cache(self) -> WorkerCache:
        return self.worker.get_cache(WorkerCache)

    @property
    def sample_count(self) -> int:
        if not self.has_result(SAMPLES_STAGE):
            return 0
        return len(read_surfaces(self.get_variance_node()).displacements_mm)

    def _invalidate_cache(self) -> None:
        self.cache.surface_node_id = self.cache.source_hash = None

    def _add_estimate(self, bone: Node, estimate: requests.EstimateResult) -> None:
        """Start a new folder. Earlier results are only hidden."""
        self._detach_nodes(*RESULT_ROLES)
        for role in ("intact", "intact_mask"):
            display.set_visible(self.get_node(role), False)
        surface, bone_surface, grid = estimate.surface, estimate.bone_surface, estimate.input_grid
        variance = self.ensure_node("variance", "Model", "Variance", f"{bone.GetName()} implant")
        nodes.set_mesh(variance, surface, {})
        self.cache.surface_node_id = variance.GetID()
        is_model = bone.IsA("vtkMRMLModelNode")
        if not is_model or estimate.bone_mask:
            context = self.ensure_node("context", "Model", "Bone (outline)", variance)
            nodes.set_mesh(context, bone_surface, {})
            display.set_solid_colour(context, BONE_RGB)
        if is_model:  # uncut, it would cover the results
            display.set_visible(bone, not estimate.bone_mask)
        self._add_segmentation("segments", "Implant segments", grid, variance)
        if estimate.bone_mask:
            segmentation = self._add_segmentation("mask", "Bone as used", grid, variance)
            nodes.add_segment(segmentation, "Bone", estimate.bone_mask, BONE_RGB)

        self.settings = replace(self.settings, view=VARIANCE, sample=1)
        self.reset_modes()
        self.results = replace(
            self.results,
            summary=summarize_estimate(bone.GetName(), estimate),
            failed_checks=describe_failed_checks(estimate.check_results),
            anatomy_name=estimate.anatomy_name,
            guides=PartStatus(),
            ijk_to_lps=grid.ijk_to_mm.tolist(),
            origin=estimate.origin,
            is_verified=True,
            sample_sequence=None,
        )
        vertices_mm = surface.extract_largest_component().vertices
        centre_mm = vertices_mm.mean(0)
        view_direction = centre_mm - bone_surface.vertices.mean(0)
        display.frame_mesh(bone_surface, view_direction, estimate.superior_axis)
        nearest = np.linalg.norm(vertices_mm - centre_mm, axis=1).argmin()
        views.centre_slice_views(bone, vertices_mm[nearest])

    def _store_points(self, samples: requests.SamplesResult) -> None:
        if not samples.points_mm:
            self.remove_nodes("points", "points_model")
            return
        model = self.ensure_node("points", "Model", "Generated points", self.get_variance_node())
        numbers = [np.full(len(points), n) for n, points in enumerate(samples.points_mm, 1)]
        arrays = {"sample": np.concatenate(numbers), "std_mm": np.concatenate(samples.point_std_mm)}
        views.set_points(model, np.concatenate(samples.points_mm), arrays)
        display.set_visible(model, False)

    def _draw_samples(self, callback: Callback) -> None:
        sampling = get_sampling_settings(self)
        reused_count = 0
        if set(self.list_changed_inputs(SAMPLES_STAGE)) <= {SAMPLE_COUNT_INPUT}:
            reused_count = min(self.sample_count, sampling.sample_count)

        def on_result(samples: requests.SamplesResult) -> None:
            store_samples(self.get_variance_node(), samples, reused_count)
            self._store_points(samples)
            sequence = SampleSequence(sampling.seed, sampling.step_count)
            self.results = replace(self.results, sample_sequence=sequence)
            number = min(self.settings.sample, sampling.sample_count)
            self.settings = replace(self.settings, sample=number)
            views.update_display(self)
            callback()

        keywords: dict[str, Any] = {"through": get_points_mm(self.get_node("through"))}
        request = requests.DrawSamples(sampling, reused_count, Design(**keywords).through)
        self.submit_stage(SAMPLES_STAGE, request, on_result)

    def _ensure_estimate(self, callback: Callback) -> None:
        """Call `callback` once the worker holds the scene's estimate, restoring it if necessary."""
        variance = self.get_variance_node()
        self.worker.apply_settings(self.is_cpu_only)
        if self.cache.surface_node_id == variance.GetID() and self.is_current(ESTIMATE_STAGE):
            callback()
            return

        def on_result(_: None) -> None:
            self.cache.surface_node_id = variance.GetID()
            self.results = replace(self.results, is_verified=True)
            callback()

        self.require_current(ESTIMATE_STAGE)
        surfaces = read_surfaces(variance)
        request = requests.RestoreEstimate(
            *collect_job_arguments(self),
            surface=surfaces.estimate,
            std_mm=surfaces.arrays.get("std_mm"),
            origin=self.results.origin,
        )
        self._invalidate_cache()
        self.submit(request, on_result)

    def _ensure_verified(self, callback: Callback) -> None:
        if self.results.is_verified:
            callback()
        else:
            self._ensure_estimate(callback)

    def update_samples(self, callback: Callback = lambda: None) -> None:
        """Draw the samples that the number, seed, steps and points call for."""
        self.mark_requested(SAMPLES_STAGE)
        self._ensure_estimate(lambda: self._draw_samples(callback))

    def draw_another_sample(self) -> None:
        count = self.sample_count + 1
        self.settings = replace(self.settings, samples=count)
        self.update_samples(lambda: self.show_sample(count))

    def show_sample(self, number: int) -> None:
        view = POINTS if self.settings.view == POINTS else SAMPLE
        self.settings = replace(self.settings, sample=number)
        self.show_view(view)

    def show_view(self, view: str) -> None:
        self.settings = replace(self.settings, view=view)
        views.update_display(self)

    def reset_modes(self) -> None:
        scores: dict[str, Any] = dict.fromkeys(MODE_SLIDERS, 0.0)
        self.settings = replace(self.settings, **scores)

    def export_variance(self) -> None:
        """Add the variance map to the scene as a volume, in the input's voxels."""
        self.require_current(SAMPLES_STAGE)
        variance = self.get_variance_node()

        def on_result(volume: Volume) -> None:
            node = self.add_node("ScalarVolume", "Standard deviation (mm)", variance)
            nodes.set_volume(node, volume)
            display.show_overlay_volume(node, IMPLANT_SCALES["std_mm"].max_mm)

        surfaces, ijk_to_lps = read_surfaces(variance), np.array(self.results.ijk_to_lps)
        request = requests.VoxeliseSurface(surfaces.centre, ijk_to_lps, surfaces.arrays["std_mm"])
        self._ensure_verified(lambda: self.submit(request, on_result))
