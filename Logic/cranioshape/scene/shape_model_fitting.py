"""Builds the TRACE module's model from scans, and updates its fits."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from uuid import uuid4

from cranioshape.io.landmarks import index_by_label
from cranioshape.scene import display, nodes, shape_inputs
from cranioshape.scene.nodes import Node
from cranioshape.scene.shape_inputs import SCAN_HASH_ATTRIBUTE, get_workspace_directory
from cranioshape.scene.shape_model_store import (
    ANALYSIS_FIELDS,
    NO_TABLE,
    Callback,
    ModelStore,
    do_nothing,
    get_path_change,
    get_table_format,
)
from cranioshape.scene.shape_state import (
    FITS_STAGE,
    INPUT_ROLES,
    MODEL_STAGE,
    SCAN_INPUTS,
    SUBJECT_ROLES,
)
from cranioshape.schema import shape_requests as requests
from cranioshape.schema.errors import InputError, prefix_input_errors
from cranioshape.schema.requests import Request
from cranioshape.schema.shape_requests import ModelView
from cranioshape.schema.shape_settings import (
    AnalysisChanges,
    ModelSettings,
)
from cranioshape.schema.table_format import TableFormat
from cranioshape.schema.trace_state import TraceSettings


class ModelFitting(ModelStore):
    def _get_selection(self) -> tuple[list[Path], dict[Path, Node], Path]:
        """Return the selected scans' paths, the nodes among them, and their workspace directory."""
        settings = self.settings
        directories = [Path(settings.scans_directory)] if settings.scans_directory else []
        scan_nodes = shape_inputs.assign_scan_paths(self.get_nodes("scan_models"))
        templates = shape_inputs.assign_scan_paths(self.get_nodes("template"))
        source = [*directories, *(Path(*path.parts[-2:]) for path in (*scan_nodes, *templates))]
        workspace = get_workspace_directory(directories[0].name if directories else "model", source)
        return [*directories, *scan_nodes], scan_nodes, workspace

    def _create_build_request(self, output_directory: Path) -> requests.BuildModel:
        """Give every selected input. The widgets' empty values leave a model's stored ones."""
        settings, (scans, scan_nodes, _) = self.settings, self._get_selection()
        templates = shape_inputs.assign_scan_paths(self.get_nodes("template"))
        landmarks = None
        if markups := self.get_node("template_landmarks"):
            path = shape_inputs.get_scene_scans_directory() / uuid4().hex / "landmarks.mrk.json"
            with prefix_input_errors(markups.GetName()):
                points = index_by_label(nodes.get_control_points(markups))
            landmarks = requests.SceneLandmarks(path, points)
        job_settings = ModelSettings(
            scans=tuple(scans),
            output_directory=output_directory,
            backbone=settings.backbone,
            refine=settings.refine,
            covariates=Path(settings.covariates) if settings.covariates else None,
            table_format=get_table_format(settings),
            template=next(iter(templates), None),
            template_landmarks=landmarks.path if landmarks else None,
            weights=Path(settings.weights) if settings.weights else None,
            adapt_steps=settings.adapt_steps,
            analysis=self.get_analysis(),
        )
        scene_scans = shape_inputs.read_scan_nodes(scan_nodes | templates)
        return requests.BuildModel(job_settings, scene_scans, landmarks)

    def _submit_fitting(
        self,
        request: Request[ModelView],
        is_addition: bool,
        on_shown: Callable[[ModelView], None],
    ) -> None:
        _, scan_nodes, workspace = self._get_selection()

        def finish_fitting(model: ModelView) -> None:
            self.results = replace(
                self.results,
                source_id=workspace.name,
                has_only_selected_scans=model.has_only_given_scans,
            )
            for path, node in scan_nodes.items():
                node.SetAttribute(SCAN_HASH_ATTRIBUTE, path.parent.name)
            # The inputs lie where the results do, and would occlude them.
            for node in (node for role in INPUT_ROLES for node in self.get_nodes(role)):
                if not node.IsA("vtkMRMLVolumeNode"):
                    display.set_visible(node, False)
            on_shown(model)

        # A rebuild must not replace the model's merged table with the one that was added.
        cleared_settings = NO_TABLE if is_addition else None
        self.submit_model(request, (FITS_STAGE, MODEL_STAGE), finish_fitting, cleared_settings)

    def build_model(self) -> None:
        """Build a model from the selected scans, or add them to the one in the output directory."""
        settings, results, (scans, _, workspace) = (
            self.settings,
            self.results,
            self._get_selection(),
        )
        if not scans:
            raise InputError("Choose a folder of scans, or models in the scene.")
        directory = Path(settings.output_directory or workspace)
        is_same_source = results.source_id == workspace.name and bool(results.model_directory)
        if is_same_source and settings.output_directory in ("", results.model_directory):
            self.update_fits(do_nothing)
            return
        if results.model_directory and Path(results.model_directory) == directory:
            self.add_scans()
            return

        request = self._create_build_request(directory)
        # The widgets' defaults must not reset the settings of a model that they do not show.
        defaults = TraceSettings()
        stated: dict[str, Any] = {
            name: None if getattr(settings, name) == getattr(defaults, name) else value
            for name, value in vars(request.settings.analysis).items()
            if name in ANALYSIS_FIELDS
        }
        # Unticked subjects and landmarks belong to the model that is shown.
        if is_same_source:
            stated["landmarks"] = request.settings.analysis.landmarks or None
        else:
            stated["exclude"] = None
        job_settings = replace(
            request.settings,
            backbone=None if settings.backbone == defaults.backbone else settings.backbone,
            refine=None if settings.refine else False,
            analysis=AnalysisChanges(**stated),
        )

        def finish_build(_: ModelView) -> None:
            self.forget_subjects()
            self.results = replace(self.results, is_read_only=False)

        is_addition = (directory / "study.json").exists()
        self._submit_fitting(replace(request, settings=job_settings), is_addition, finish_build)

    def add_scans(self) -> None:
        """Add the selected scans to the model that is shown, in its own directory."""
        if not self._get_selection()[0]:
            raise InputError("Choose a folder of scans, or models in the scene.")
        self.update_fits(do_nothing, is_addition=True)

    def _list_edited_subjects(self) -> tuple[str, ...]:
        """Return the subjects whose nodes have been edited or moved since they were fitted."""
        fitted_hashes = {
            node.GetAttribute(SCAN_HASH_ATTRIBUTE)
            for path, node in self._get_selection()[1].items()
            if node.GetAttribute(SCAN_HASH_ATTRIBUTE) != path.parent.name
        }
        subjects = self.results.subjects
        return tuple(s.name for s in subjects if Path(s.scan_path).parent.name in fitted_hashes)

    def _restrict_to_changes(self, given: ModelSettings, is_addition: bool) -> ModelSettings:
        """Adapt `given` to the model that is shown, whose cleared inputs must be removed."""
        settings, changed = self.settings, set(self.list_changed_inputs(FITS_STAGE))
        scan_nodes = self._get_selection()[1]
        # A scene from another computer names files that do not exist here.
        scans = tuple(path for path in given.scans if path in scan_nodes or path.exists())
        if scans != given.scans and SCAN_INPUTS[0] in changed:
            raise InputError(f"{settings.scans_directory}: does not exist")
        covariates = self.get_covariates_change()
        if given.covariates and given.covariates.exists():
            covariates = given.covariates  # it may have rows for new scans
        elif is_addition:
            covariates = covariates or None
        has_new_template = "template" in changed
        has_new_landmarks = has_new_template or "template's landmarks" in changed
        has_new_weights = bool(changed & {"weights", "weights file", "adaptation"})
        return replace(
            given,
            scans=scans,
            drop=self._list_edited_subjects(),
            covariates=covariates,
            table_format=given.table_format if covariates else TableFormat(),
            template=given.template or get_path_change("", has_new_template),
            template_landmarks=given.template_landmarks or get_path_change("", has_new_landmarks),
            weights=get_path_change(settings.weights, has_new_weights),
            analysis=replace(given.analysis, landmarks=()) if has_new_template else given.analysis,
        )

    def update_fits(self, on_done: Callback, is_addition: bool = False) -> None:
        def submit_update(directory: Path, revision: str) -> None:
            settings, results = self.settings, self.results
            build = self._create_build_request(
                directory if is_addition else self.get_writable_directory()
            )
            job_settings = self._restrict_to_changes(build.settings, is_addition)
            fitter_changes = set(self.list_changed_inputs(FITS_STAGE)) - set(SCAN_INPUTS)
            refits_all = bool(fitter_changes) or settings.adapt_steps > 0
            scene_scans = build.scene_scans + (self.read_subject_scans() if refits_all else ())
            is_merged = is_addition or not results.has_only_selected_scans
            is_in_workspace = not is_addition and not settings.output_directory
            has_all_scans = bool(job_settings.scans) and job_settings.scans == build.settings.scans
            request = requests.UpdateModel(
                build=replace(build, settings=job_settings, scene_scans=scene_scans),
                directory=directory,
                revision=revision,
                refits_all=refits_all,
                drops_other_subjects=is_in_workspace and has_all_scans and not is_merged,
                backup_directory=self.create_copy_directory() if is_in_workspace else None,
            )

            def finish_update(model: ModelView) -> None:
                is_read_only = results.is_read_only and model.directory == directory
                self.remove_nodes(*SUBJECT_ROLES)
                self.results = replace(self.results, is_read_only=is_read_only)
                on_done()

            self._submit_fitting(request, is_merged, finish_update)

        self.call_with_directory(submit_update)
