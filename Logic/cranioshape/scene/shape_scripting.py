"""The TRACE module for scripts: blocking methods that take and return nodes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import slicer

from cranioshape.geometry.mesh import Mesh
from cranioshape.io.files import AnyPath
from cranioshape.scene import nodes
from cranioshape.scene.nodes import Node
from cranioshape.scene.shape_logic import ShapeLogic
from cranioshape.scene.shape_model_store import COLUMN_LIST_FIELDS
from cranioshape.scene.shape_state import MODEL_STAGE
from cranioshape.schema.errors import InputError
from cranioshape.schema.trace_state import TraceSettings, format_column_list, get_map_title


@dataclass(frozen=True)
class ModelNodes:
    """The module's own nodes, which the next build or update overwrites."""

    mean_shape: Node | None
    """None if no scan could be modelled."""
    subjects: Node
    """The table of subjects.csv."""


@dataclass(frozen=True)
class FitNodes:
    """New nodes, in the scan's coordinates."""

    fit: Node
    """A model with the maps as point arrays."""
    landmarks: Node


@dataclass(frozen=True)
class ScoreNodes(FitNodes):
    table: Node
    """One row with the columns of subjects.csv."""


def _add_model(name: str, mesh: Mesh, arrays: Mapping[str, Any]) -> Node:
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLModelNode", name)
    node.CreateDefaultDisplayNodes()
    nodes.set_mesh(node, mesh, arrays)
    return node


class ShapeScripting(ShapeLogic):
    """Shares its state with the module's panel. Bad input raises `InputError` or `WorkerError`."""

    def _apply_settings(self, settings: Mapping[str, Any]) -> None:
        values = {n: fspath(v) if isinstance(v, PathLike) else v for n, v in settings.items()}
        for name in COLUMN_LIST_FIELDS:
            if not isinstance(values.get(name, ""), str):
                values[name] = format_column_list(values[name])
        self.settings = replace(self.settings, **values)

    def _wait_for_model(self) -> ModelNodes:
        self.worker.wait()
        return ModelNodes(self.get_node("shape"), self.get_node("table"))

    def build_shape_model(
        self,
        scans: Iterable[Node] | AnyPath,
        template: Node | None = None,
        template_landmarks: Node | None = None,
        **settings: Any,
    ) -> ModelNodes:
        """Fit and model `scans`, which are models or volumes, or a directory.

        Args:
            settings: Fields of `TraceSettings`, such as `covariates`, `region` or `refine`.
        """
        directory, scan_nodes = (scans, ()) if isinstance(scans, str | PathLike) else ("", scans)
        self._apply_settings({"scans_directory": directory, **settings})
        self.set_nodes("scan_models", scan_nodes)
        self.set_nodes("template", [template])
        self.set_nodes("template_landmarks", [template_landmarks])
        self.build_model()
        return self._wait_for_model()

    def update_shape_model(self, **settings: Any) -> ModelNodes:
        """Apply `settings`, and every other input that has changed."""
        self._apply_settings(settings)
        self.rebuild_model()
        return self._wait_for_model()

    def open_shape_model(self, directory: AnyPath) -> ModelNodes:
        self.open_model(Path(directory).absolute())
        return self._wait_for_model()

    def save_shape_model(self, directory: AnyPath) -> None:
        self.save_model(Path(directory).absolute())
        self.worker.wait()

    def export_shape_model(self, directory: AnyPath) -> None:
        """Write the model without its subjects, as `cranioshape export` does."""
        self.export_model(Path(directory).absolute(), lambda _: None)
        self.worker.wait()

    def create_group_mean(self, group: str) -> Node:
        self.require_current(MODEL_STAGE)
        return _add_model(f"Mean of {group}", self.get_group_mean(group), {})

    def create_predicted_shape(self, predictor: str, value: float) -> Node:
        """Return a new model of the shape that the regression on `predictor` gives for `value`."""
        self.require_current(MODEL_STAGE)
        return _add_model(f"{predictor} {value:g}", self.predict_shape(predictor, value), {})

    def create_shape(self, scores: Sequence[float]) -> Node:
        """Return a new model with `scores` on the first modes, in standard deviations."""
        self.require_current(MODEL_STAGE)
        if len(scores) > (mode_count := self.stored_mode_count):
            raise InputError(f"there are {len(scores)} scores for {mode_count} modes")
        return _add_model("Shape", self.deform_mean(dict(enumerate(scores, 1))), {})

    def _copy_fit(self) -> tuple[Node, Node]:
        self.worker.wait()
        if (fit := self.get_node("fit")) is None:
            raise InputError(self.results.caption)
        maps = {n: values for n, values in nodes.get_model_arrays(fit).items() if get_map_title(n)}
        landmarks = slicer.mrmlScene.AddNewNodeByClass(
            "vtkMRMLMarkupsFiducialNode", f"{fit.GetName()} landmarks"
        )
        nodes.set_control_points(landmarks, self.results.fitted_landmarks)
        return _add_model(f"{fit.GetName()} copy", nodes.get_local_mesh(fit), maps), landmarks

    def create_fit(self, subject_name: str) -> FitNodes:
        self.require_current(MODEL_STAGE)
        self.select_subject(subject_name)
        return FitNodes(*self._copy_fit())

    def _select_new_scan(self, scan: Node, earlier_scan: Node | None, **settings: Any) -> None:
        """A setting that is None takes its default."""
        defaults = TraceSettings()
        self._apply_settings(
            {"new_scan": "", "earlier_scan": ""}
            | {n: getattr(defaults, n) if value is None else value for n, value in settings.items()}
        )
        self.set_nodes("new_scan_node", [scan])
        self.set_nodes("earlier_scan_node", [earlier_scan])

    def _copy_new_scan(self, table_name: str) -> ScoreNodes:
        fit, landmarks = self._copy_fit()
        table = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLTableNode")
        table.CopyContent(self.get_node("score_table"))
        table.SetName(table_name)
        return ScoreNodes(fit, landmarks, table)

    def measure_node(
        self,
        scan: Node,
        earlier_scan: Node | None = None,
        age_months: float | None = None,
        sex: str | None = None,
        *,
        earlier_age_months: float | None = None,
        align_on: str | None = None,
    ) -> ScoreNodes:
        """Measure `scan` without a model, and compare it with `earlier_scan` of the same child."""
        self._select_new_scan(
            scan,
            earlier_scan,
            age_months=age_months,
            earlier_age_months=earlier_age_months,
            sex=sex,
            side=None,
            align_on=align_on,
        )
        self.measure_scan()
        return self._copy_new_scan(f"{scan.GetName()} measures")

    def score_node(
        self,
        scan: Node,
        earlier_scan: Node | None = None,
        age_months: float | None = None,
        sex: str | None = None,
        side: str | None = None,
        *,
        earlier_age_months: float | None = None,
        align_on: str | None = None,
        reference_model: AnyPath | None = None,
    ) -> ScoreNodes:
        """Compare `scan` with the model, and with `earlier_scan` of the same child.

        Args:
            reference_model: The directory of a model or an export to use instead.
        """
        self._select_new_scan(
            scan,
            earlier_scan,
            age_months=age_months,
            earlier_age_months=earlier_age_months,
            sex=sex,
            side=side,
            align_on=align_on,
            reference_model=reference_model and Path(reference_model).absolute(),
        )
        self.score_scan()
        return self._copy_new_scan(f"{scan.GetName()} score")
