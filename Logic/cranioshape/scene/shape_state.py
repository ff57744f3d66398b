"""The TRACE module's stages, and the roles of its nodes."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import ClassVar

import numpy as np

from cranioshape.geometry.mesh import compute_norms
from cranioshape.io.landmarks import index_by_label
from cranioshape.scene import display, nodes
from cranioshape.scene.hashing import hash_node, hash_path, hash_setting
from cranioshape.scene.nodes import Node
from cranioshape.scene.shape_inputs import hash_scan_directory
from cranioshape.scene.stages import InputHashes, StagedState
from cranioshape.schema.errors import prefix_input_errors
from cranioshape.schema.trace_state import SCORE_STAGE, TraceResults, TraceSettings
from cranioshape.storage.trace_scene import RESULTS_SERIALIZER, SETTINGS_SERIALIZER

# Scenes store the names of stages, inputs, roles and point arrays.
FITS_STAGE, MODEL_STAGE = "fits", "model"
MEASURE_STAGE, REFERENCE_STAGE = "measurement", "reference score"
"""Of a new scan, as `SCORE_STAGE` is, but independent of the model that is shown."""
INPUT_ROLES = ("scan_models", "template", "template_landmarks")
SCORE_INPUT_ROLES = ("earlier_scan_node", "new_scan_node")
SHAPE_ROLES = ("shape", "mode_row", "mode_labels", "arrows", "mean_landmarks")
SUBJECT_ROLES = ("fit", "scan", "texture", "stage", "control_points", "landmarks")
GALLERY_ROLES = ("gallery", "gallery_labels")
MEAN_ARRAY, TEMPLATE_INDEX_ARRAY = "mean_lps", "template_index"
SCAN_INPUTS = ("choice of scans", "scan files")

_SHARED_SETTINGS = {"unit": "unit", "faces in reports": "faces", "names in reports": "names"}
_NEW_SCAN_SETTINGS = {
    "age": "age_months",
    "earlier age": "earlier_age_months",
    "sex": "sex",
    "affected side": "side",
    "alignment": "align_on",
}
_SCORE_SETTINGS = _NEW_SCAN_SETTINGS | {"reference model": "reference_model"}
_SETTINGS_BY_INPUT = {
    FITS_STAGE: {
        "backbone": "backbone",
        "refinement": "refine",
        "weights": "weights",
        "adaptation": "adapt_steps",
    },
    MODEL_STAGE: {
        "covariates": "covariates",
        "encoding": "encoding",
        "column roles": "column_roles",
        "region": "region",
        "size": "keep_size",
        "reference group": "reference",
        "group column": "compare",
        "predictors": "predictors",
        "adjustments": "adjust",
        "mirroring": "mirror",
        **_SHARED_SETTINGS,
    },
    SCORE_STAGE: _SCORE_SETTINGS,
    REFERENCE_STAGE: _SCORE_SETTINGS | _SHARED_SETTINGS,
    MEASURE_STAGE: _NEW_SCAN_SETTINGS | _SHARED_SETTINGS,
}


class ShapeState(StagedState[TraceSettings, TraceResults]):
    UPSTREAM_STAGES: ClassVar = {
        FITS_STAGE: None,
        MODEL_STAGE: FITS_STAGE,
        SCORE_STAGE: MODEL_STAGE,
        REFERENCE_STAGE: None,
        MEASURE_STAGE: None,
    }

    def __init__(self) -> None:
        super().__init__("TRACE", SETTINGS_SERIALIZER, RESULTS_SERIALIZER)

    def has_result(self, stage: str) -> bool:
        results = self.results
        if stage in (FITS_STAGE, MODEL_STAGE):
            return bool(results.model_directory)
        return bool(results.score_report) and stage == results.scan_stage

    def hash_inputs(self, stage: str) -> InputHashes:
        return self.hash_inputs_with(stage, self.settings)

    def hash_inputs_with(self, stage: str, settings: TraceSettings) -> InputHashes:
        """Hash the inputs of `stage`, with `settings` in place of the current ones."""
        hashes: dict[str, str | None] = {
            name: hash_setting(getattr(settings, field_name))
            for name, field_name in _SETTINGS_BY_INPUT[stage].items()
        }
        if stage == FITS_STAGE:
            scans = sorted((n.GetName(), hash_node(n)) for n in self.get_nodes("scan_models"))
            return hashes | {
                SCAN_INPUTS[0]: hash_setting(settings.scans_directory, scans),
                SCAN_INPUTS[1]: hash_scan_directory(settings.scans_directory),
                "template": hash_node(self.get_node("template")),
                "template's landmarks": hash_node(self.get_node("template_landmarks")),
                "weights file": hash_path(settings.weights),
            }
        if stage == MODEL_STAGE:
            return hashes | {
                "covariates file": hash_path(settings.covariates),
                "ticked subjects": hash_setting(sorted(settings.exclude)),
                "landmarks": hash_setting(sorted(self._list_mean_landmarks())),
            }
        for name, field_name in (("scan to score", "new_scan"), ("earlier visit", "earlier_scan")):
            path_text, node = getattr(settings, field_name), self.get_node(f"{field_name}_node")
            hashes[name] = hash_setting(path_text, hash_node(node))
            hashes[f"file of the {name}"] = hash_path(path_text)
        if stage == REFERENCE_STAGE:
            return hashes | {"files of the reference model": hash_path(settings.reference_model)}
        return hashes | ({"model": self.results.revision} if stage == SCORE_STAGE else {})

    def _list_mean_landmarks(self) -> list[tuple[str, int]]:
        markups, stored = self.get_node("mean_landmarks"), self.results.landmark_indices
        arrays = nodes.get_model_arrays(self.get_node("shape"))
        if markups is None or TEMPLATE_INDEX_ARRAY not in arrays:
            return list(stored.items())
        template_indices = arrays[TEMPLATE_INDEX_ARRAY]
        # A landmark outside the modelled region has no point in the list.
        return [pair for pair in stored.items() if pair[1] not in template_indices] + [
            (label, int(template_indices[compute_norms(arrays[MEAN_ARRAY] - point).argmin()]))
            for label, point in nodes.get_control_points(markups)
        ]

    def get_mean_landmarks(self) -> tuple[tuple[str, int], ...]:
        """Return the label and the template's vertex of each point on the mean shape."""
        landmarks = self._list_mean_landmarks()
        with prefix_input_errors("The list of landmarks"):
            index_by_label([(label, np.array(index)) for label, index in landmarks])
        return tuple(landmarks)

    def ensure_result_node(self, role: str, node_type: str, name: str) -> Node:
        """Return a node in the subject hierarchy folder of the subjects table.

        Without a model, it is in the folder of the new scan's table.
        """
        if role != "table" and not (self.get_node("table") or self.results.model_directory):
            location = self.get_node("score_table") or "New scan"
        else:
            location = self.get_node("table") or self.ensure_node(
                "table", "Table", "Subjects", "Shape model"
            )
        return self.ensure_node(role, node_type, name, location)

    def store_text(self, role: str, name: str, text: str) -> None:
        node = self.ensure_result_node(role, "Text", name)
        node.SetForceCreateStorageNode(node.CreateStorageNodeAlways)
        node.SetText(text)

    def is_visible(self, role: str) -> bool:
        node = self.get_node(role)
        return bool(node and node.GetDisplayNode() and node.GetDisplayNode().GetVisibility())

    def show_only(self, roles: Collection[str]) -> None:
        """Show the result nodes that have `roles`, and hide the others."""
        for role in (*SHAPE_ROLES, *SUBJECT_ROLES, *GALLERY_ROLES):
            display.set_visible(self.get_node(role), role in roles)

    def clear_selection(self) -> None:
        self.results = replace(self.results, selected_subject="", caption="")


def to_point_lists(points: Mapping[str, np.ndarray]) -> dict[str, list[float]]:
    return {label: point.tolist() for label, point in points.items()}
