"""Keeps the TRACE module's model in the scene, and in step with its directory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from cranioshape.scene import nodes, shape_inputs
from cranioshape.scene.hashing import clear_hash_cache
from cranioshape.scene.placement import stop_placing
from cranioshape.scene.shape_charts import ShapeCharts
from cranioshape.scene.shape_inputs import get_workspace_directory
from cranioshape.scene.shape_modes import ModeDisplay
from cranioshape.scene.shape_state import (
    FITS_STAGE,
    GALLERY_ROLES,
    MODEL_STAGE,
    SHAPE_ROLES,
    SUBJECT_ROLES,
)
from cranioshape.schema import shape_requests as requests
from cranioshape.schema.errors import InputError
from cranioshape.schema.flags import Usage
from cranioshape.schema.requests import Request
from cranioshape.schema.shape_requests import ModelView
from cranioshape.schema.shape_settings import (
    AnalysisChanges,
    PathChange,
)
from cranioshape.schema.table_format import TableFormat
from cranioshape.schema.trace_state import (
    DISPLACEMENT_MAP,
    MODE_SLIDERS,
    SCORE_STAGE,
    TraceSettings,
    format_column_list,
    parse_column_list,
)
from cranioshape.storage.model_revision import has_revision

type Callback = Callable[[], None]
COLUMN_LIST_FIELDS = ("predictors", "adjust")
RESULT_TABLE_ROLES = ("statistics", "classification")
ANALYSIS_FIELDS = (
    *("exclude", "region", "keep_size", "reference", "compare"),
    *("unit", "mirror", "faces", "names"),
    *COLUMN_LIST_FIELDS,
)
NO_TABLE: dict[str, Any] = {"covariates": "", "encoding": "", "column_roles": ()}


def do_nothing() -> None:
    pass


def get_table_format(settings: TraceSettings) -> TableFormat:
    if not settings.covariates:
        return TableFormat()
    return TableFormat(settings.column_roles, settings.encoding)


def _get_stored_settings(model: ModelView, stages: Sequence[str]) -> dict[str, Any]:
    values = {name: getattr(model.analysis, name) for name in ANALYSIS_FIELDS}
    values = {name: "" if value is None else value for name, value in values.items()}
    values |= {name: format_column_list(values[name]) for name in COLUMN_LIST_FIELDS}
    if FITS_STAGE in stages:
        values |= {"backbone": model.backbone, "refine": model.refine}
    return values


def get_path_change(path_text: str | Path, is_changed: bool) -> PathChange:
    """Keep the model's stored input unless the user has changed or cleared it."""
    if not is_changed:
        return None
    return Path(path_text) if path_text else ""


def _describe_model(model: ModelView) -> str:
    modelled_count = sum(subject.usage is Usage.MODELLED for subject in model.subjects)
    sentences = [f"{modelled_count} of {len(model.subjects)} scans are in the model."]
    if columns := model.classification:
        counts, accuracies = (np.asarray(columns[name], float) for name in ("people", "accuracy"))
        sentences.append(
            f"In cross-validation, {np.average(accuracies, weights=counts):.0%} of "
            f"{counts.sum():.0f} people are given their own group."
        )
    return " ".join([*sentences, *model.notes])


class ModelStore(ModeDisplay, ShapeCharts):
    """Each action returns at once, and finishes when the worker is polled."""

    def _store_model(self, model: ModelView) -> None:
        shape = model.shape
        nodes.set_table(self.ensure_result_node("table", "Table", "Subjects"), model.table)
        self.store_text("archive", "Model archive", model.archive)
        self.store_charts(model)
        self.remove_nodes(*GALLERY_ROLES)
        for role, columns in zip(
            RESULT_TABLE_ROLES, (model.statistics, model.classification), strict=True
        ):
            if columns:
                nodes.set_table(self.ensure_result_node(role, "Table", role.capitalize()), columns)
            else:
                self.remove_nodes(role)
        ratios = shape.explained_variance_ratios[: len(MODE_SLIDERS)].tolist() if shape else ()
        self.results = replace(
            self.results,
            model_directory=str(model.directory),
            revision=model.revision,
            summary=_describe_model(model),
            subjects=model.subjects,
            explained_variance_ratios=tuple(ratios),
            difference_labels=tuple(shape.differences_mm) if shape else (),
            group_labels=tuple(shape.group_means_mm) if shape else (),
            trends=shape.trends if shape else (),
            comparison_captions=shape.comparison_captions if shape else {},
        )
        if shape:
            self.store_shape(shape)
        else:
            self.remove_nodes(*SHAPE_ROLES)

    def _show_model(self, model: ModelView, keeps_landmark_edits: bool) -> None:
        self._store_model(model)
        self.results = replace(self.results, landmark_indices=dict(model.analysis.landmarks))
        self.reset_sliders()
        self.settings = replace(self.settings, shape_map=DISPLACEMENT_MAP)
        stop_placing()
        self.show_only(())
        self.clear_selection()
        if not keeps_landmark_edits:
            self.remove_nodes("mean_landmarks")
            if model.shape and model.analysis.landmarks:
                self.store_mean_landmarks()
        if model.shape:
            self.show_shape()

    def submit_model(
        self,
        request: Request[ModelView],
        stages: Sequence[str],
        on_shown: Callable[[ModelView], None],
        cleared_settings: Mapping[str, Any] | None = None,
        cleared_roles: Sequence[str] = (),
    ) -> None:
        """Show the resulting model, adopt its settings, and record the inputs of `stages`.

        An input that the user changes meanwhile stays changed, so the model is out of date.
        """
        clear_hash_cache()
        submitted = self.settings
        submitted_hashes = {stage: self.hash_inputs(stage) for stage in stages}

        def accept_model(model: ModelView) -> None:
            stored = _get_stored_settings(model, stages) | dict(cleared_settings or {})
            previous_hashes = {stage: self.hash_inputs_with(stage, submitted) for stage in stages}
            current, applied = self.settings, replace(submitted, **stored)
            self.settings = replace(
                current,
                **{n: v for n, v in stored.items() if getattr(current, n) == getattr(submitted, n)},
            )
            for role in cleared_roles:
                self.set_nodes(role, [])
            landmark_hashes = (previous_hashes[MODEL_STAGE], submitted_hashes[MODEL_STAGE])
            self._show_model(model, len({each["landmarks"] for each in landmark_hashes}) > 1)
            for stage in stages:
                adopted_hashes = {
                    name: input_hash
                    for name, input_hash in self.hash_inputs_with(stage, applied).items()
                    if input_hash != previous_hashes[stage][name]
                }
                self.record_inputs(stage, {**submitted_hashes[stage], **adopted_hashes})
            on_shown(model)

        self.submit(request, accept_model)

    def forget_subjects(self) -> None:
        """Remove what belongs to the model that was shown before."""
        self.remove_nodes(*SUBJECT_ROLES, "score_table", "score_page")
        self.results = replace(self.results, score_report="")

    def read_subject_scans(self, names: Sequence[str] | None = None) -> requests.SceneScans:
        """Return the nodes that the subjects `names` were fitted from; by default all."""
        paths = (s.scan_path for s in self.results.subjects if names is None or s.name in names)
        return shape_inputs.read_scan_nodes(shape_inputs.find_scan_nodes(paths))

    def create_copy_directory(self) -> Path:
        name = Path(self.results.model_directory.replace("\\", "/")).name
        return get_workspace_directory(name.rpartition("-")[0] or name, uuid4())

    def get_writable_directory(self) -> Path:
        # Without an archive, a saved scene depends on the directory as it is.
        is_read_only = self.results.is_read_only or self.get_node("archive") is None
        return self.create_copy_directory() if is_read_only else Path(self.results.model_directory)

    def call_with_directory(self, action: Callable[[Path, str], None]) -> None:
        """Call `action` with the model's directory and revision.

        If that directory has changed or is gone, the scene's archive is first restored elsewhere.
        """
        results, archive = self.results, self.get_node("archive")
        if not results.model_directory:
            raise InputError("Build or open a shape model first.")
        if archive is None or has_revision(Path(results.model_directory), results.revision):
            action(Path(results.model_directory), results.revision)
            return

        def accept_restored(model: ModelView) -> None:
            is_score_current = not self.list_changed_inputs(SCORE_STAGE)
            self._store_model(model)
            self.results = replace(self.results, is_read_only=False)
            if is_score_current:
                self.record_inputs(SCORE_STAGE)
            if self.is_shape_visible:
                self.show_shape()
            action(model.directory, model.revision)

        request = requests.RestoreModel(
            archive.GetText(),
            self.create_copy_directory(),
            shape_inputs.get_scene_scans_directory(),
        )
        self.submit(request, accept_restored)

    def get_analysis(self) -> AnalysisChanges:
        values = {name: getattr(self.settings, name) for name in ANALYSIS_FIELDS}
        values |= {name: parse_column_list(values[name]) for name in COLUMN_LIST_FIELDS}
        return AnalysisChanges(**values, landmarks=self.get_mean_landmarks())

    def get_covariates_change(self) -> PathChange:
        names = {"covariates", "covariates file", "encoding", "column roles"}
        is_changed = not names.isdisjoint(self.list_changed_inputs(MODEL_STAGE))
        return get_path_change(self.settings.covariates, is_changed)
