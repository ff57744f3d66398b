"""Shows the mean shape, its modes, its groups, its regressions and its landmarks."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from cranioshape.geometry.mesh import Mesh, compute_norms, concatenate_meshes
from cranioshape.reports.colours import compute_colour_limit
from cranioshape.scene import display, nodes, shape_glyphs
from cranioshape.scene.placement import start_placing
from cranioshape.scene.shape_state import MEAN_ARRAY, TEMPLATE_INDEX_ARRAY, ShapeState
from cranioshape.schema.errors import InputError
from cranioshape.schema.shape_requests import ShapeView, TrendSummary
from cranioshape.schema.trace_state import (
    DISPLACEMENT_MAP,
    MODE_SLIDERS,
    MODEL_MEAN,
    VIEW_DIRECTIONS_LPS,
)

EXTREME_SCORE = 2.0
"""In standard deviations: of the outer heads that are side by side, and of an animation."""
_VALUES_ARRAY = "outwards_mm"
_ARROW_RGB = (0.15, 0.15, 0.15)
# The longest arrows are magnified to about this fraction of the shape's size.
_ARROW_LENGTH_FRACTION = 0.1
_ROW_SPACING = 1.25


def _get_size(mesh: Mesh) -> float:
    return float(np.ptp(mesh.vertices, axis=0).max())


class ModeDisplay(ShapeState):
    def store_shape(self, shape: ShapeView) -> None:
        """Store the modes on the node, so that the sliders need no model directory."""
        mean = shape.mean_mm
        arrays = {f"mode_{number}": mode for number, mode in enumerate(shape.modes_mm, 1)}
        arrays |= {f"difference_{i}": v for i, v in enumerate(shape.differences_mm.values())}
        arrays |= {f"group_mean_{i}": v for i, v in enumerate(shape.group_means_mm.values())}
        for index, (shape_mm, slope_mm) in enumerate(shape.trend_coefficients_mm):
            arrays |= {f"trend_shape_{index}": shape_mm, f"trend_slope_{index}": slope_mm}
        arrays |= {MEAN_ARRAY: mean.vertices, TEMPLATE_INDEX_ARRAY: shape.template_indices}
        nodes.set_mesh(self.ensure_result_node("shape", "Model", "Mean shape"), mean, arrays)

    def _get_mean(self) -> tuple[Mesh, dict[str, np.ndarray]]:
        node = self.get_node("shape")
        if node is None or MEAN_ARRAY not in (arrays := nodes.get_model_arrays(node)):
            raise InputError("The mean shape has lost its modes. Open the model again.")
        return Mesh(arrays[MEAN_ARRAY].astype(float), nodes.get_local_mesh(node).triangles), arrays

    @property
    def stored_mode_count(self) -> int:
        names = nodes.get_model_arrays(self.get_node("shape"))
        return sum(name.startswith("mode_") for name in names)

    @property
    def is_shape_visible(self) -> bool:
        return self.is_visible("shape") or self.is_visible("mode_row")

    def deform_mean(self, scores: Mapping[int, float]) -> Mesh:
        """Return the shape with `scores`, in standard deviations by mode number."""
        mean, arrays = self._get_mean()
        displacements = (score * arrays[f"mode_{number}"] for number, score in scores.items())
        return mean.with_vertices(sum(displacements, mean.vertices))

    def list_base_shapes(self) -> list[str]:
        """Return the titles of the model's mean, each group's mean and each regression."""
        results = self.results
        groups = [f"Mean of group {label}" for label in results.group_labels]
        return [MODEL_MEAN, *groups, *(f"By {trend.predictor}" for trend in results.trends)]

    def _get_base_shape_index(self) -> int:
        titles, title = self.list_base_shapes(), self.settings.base_shape
        return titles.index(title) if title in titles else 0

    @property
    def selected_trend(self) -> TrendSummary | None:
        index = self._get_base_shape_index() - 1 - len(self.results.group_labels)
        return self.results.trends[index] if index >= 0 else None

    def get_group_mean(self, label: str) -> Mesh:
        (mean, arrays), labels = self._get_mean(), self.results.group_labels
        if label not in labels:
            raise InputError(f"the model has no group '{label}' ({', '.join(labels) or 'none'})")
        return mean.with_vertices(arrays[f"group_mean_{labels.index(label)}"].astype(float))

    def predict_shape(self, predictor: str, value: float) -> Mesh:
        """Return the shape that the regression on `predictor` gives for `value`."""
        (mean, arrays), trends = self._get_mean(), self.results.trends
        if predictor not in (names := [trend.predictor for trend in trends]):
            raise InputError(
                f"the model has no regression on '{predictor}' ({', '.join(names) or 'none'})"
            )
        index = names.index(predictor)
        slope_mm = arrays[f"trend_slope_{index}"].astype(float)
        offsets_mm = (value - trends[index].mean) * slope_mm
        return mean.with_vertices(arrays[f"trend_shape_{index}"] + offsets_mm)

    def _list_base_offsets_mm(self, mean: Mesh) -> list[np.ndarray]:
        """Return (V, 3) offsets from `mean`: the base shape's, and then those of its alternatives.

        The alternatives are the other groups, or both ends of the predictor's range.
        """
        labels, index = self.results.group_labels, self._get_base_shape_index()
        if trend := self.selected_trend:
            values = (self.settings.predictor_value, trend.minimum, trend.maximum)
            shapes = [self.predict_shape(trend.predictor, value) for value in values]
        else:
            shapes = list(map(self.get_group_mean, [labels[index - 1], *labels] if index else ()))
        return [shape.vertices - mean.vertices for shape in shapes]

    def apply_base_shape(self) -> None:
        """Show the selected base shape; a regression at its predictor's mean."""
        if trend := self.selected_trend:
            self.settings = replace(self.settings, predictor_value=trend.mean)
        self.show_shape()

    def _show_arrows(self, mean: Mesh, shapes: list[tuple[Mesh, np.ndarray]], limit: float) -> None:
        """Draw each of `shapes`' (V, 3) vectors, magnified for a longest one of `limit`."""
        indices = shape_glyphs.select_arrow_indices(mean)
        factor = max(1, round(_ARROW_LENGTH_FRACTION * _get_size(mean) / limit))
        meshes = [
            shape_glyphs.build_arrows(
                mesh.vertices[indices], mesh.vertex_normals[indices], factor * vectors[indices]
            )
            for mesh, vectors in shapes
        ]
        node = self.ensure_result_node("arrows", "Model", f"Arrows at {factor} times their length")
        nodes.set_mesh(node, concatenate_meshes(meshes), {})
        display.set_solid_colour(node, _ARROW_RGB)

    def _show_single_shape(self, scores: dict[int, float]) -> list[str]:
        (mean, arrays), settings = self._get_mean(), self.settings
        base_offsets_mm, normals = self._list_base_offsets_mm(mean), mean.vertex_normals
        mesh = mean.with_vertices(sum(base_offsets_mm[:1], self.deform_mean(scores).vertices))
        vectors_mm = mesh.vertices - mean.vertices
        values_mm, title = (vectors_mm * normals).sum(1), "Outwards (mm)"
        # The colour scale is constant while one slider moves, so that the colours grow with it.
        numbers = [number for number, score in scores.items() if score]
        numbers = numbers or ([] if base_offsets_mm else list(scores)[:1])
        modes_mm = [3 * arrays[f"mode_{number}"] for number in numbers] + base_offsets_mm[1:]
        limit_mm = max((compute_colour_limit((m * normals).sum(1)) for m in modes_mm), default=1.0)
        length_mm = max((compute_colour_limit(compute_norms(m)) for m in modes_mm), default=1.0)
        if settings.shape_map in (labels := self.results.difference_labels):
            index = labels.index(settings.shape_map)
            values_mm = arrays[f"difference_{index}"]
            title = "Difference (mm)" if values_mm.any() else "Not significant"
            # Each difference is followed by its significant part, which shares its scale.
            limit_mm = length_mm = compute_colour_limit(arrays[f"difference_{index - index % 2}"])
            vectors_mm = values_mm[:, None] * normals
        node = self.get_node("shape")
        nodes.set_mesh(node, mesh, arrays | {_VALUES_ARRAY: values_mm})
        display.colour_by_array(node, _VALUES_ARRAY, title, -limit_mm, limit_mm)
        if settings.arrows:
            self._show_arrows(mean, [(mesh, vectors_mm)], length_mm)
        if not self.is_visible("shape"):
            direction = np.array(VIEW_DIRECTIONS_LPS["Oblique"])
            display.frame_mesh(mean, direction, shape_glyphs.UP_LPS)
        # The landmarks lie on the undeformed mean.
        return ["shape"] if any(scores.values()) or base_offsets_mm else ["shape", "mean_landmarks"]

    def _show_mode_row(self, mode_number: int, middle_score: float) -> list[str]:
        mean, arrays = self._get_mean()
        rotation = shape_glyphs.get_view_rotation(self.settings.view_direction)
        mode_mm = arrays[f"mode_{mode_number}"] @ rotation
        mean = mean.with_vertices((mean.vertices - mean.vertices.mean(0)) @ rotation)
        width_mm = _ROW_SPACING * np.ptp(mean.vertices[:, 0]) + 2 * np.abs(mode_mm[:, 0]).max()
        scores = np.array([-EXTREME_SCORE, middle_score, EXTREME_SCORE])
        centres_mm = np.outer((-1, 0, 1), (width_mm, 0, 0))
        vertices_mm = mean.vertices + centres_mm[:, None] + scores[:, None, None] * mode_mm
        row = shape_glyphs.repeat_mesh(vertices_mm, mean.triangles)
        outwards_mm = (mode_mm * mean.vertex_normals).sum(1)
        node = self.ensure_result_node("mode_row", "Model", f"Mode {mode_number}")
        is_framed = self.is_visible("mode_row") and node.GetPolyData()
        nodes.set_mesh(node, row, {_VALUES_ARRAY: np.outer(scores, outwards_mm).ravel()})
        limit_mm = compute_colour_limit(EXTREME_SCORE * outwards_mm)
        display.colour_by_array(node, _VALUES_ARRAY, "Outwards (mm)", -limit_mm, limit_mm)
        middle_label = f"{middle_score:+.2f} SD" if middle_score else "Mean"
        labels = self.ensure_result_node("mode_labels", "MarkupsFiducial", "Mode labels")
        shape_glyphs.set_labels(
            labels,
            [f"{-EXTREME_SCORE:+g} SD", middle_label, f"{EXTREME_SCORE:+g} SD"],
            centres_mm + np.array([0, 0, vertices_mm[::2, :, 2].min() - 0.15 * _get_size(mean)]),
            3.0,
        )
        labels.GetDisplayNode().SetGlyphScale(0.1)
        if self.settings.arrows:
            shapes = [
                (mean.with_vertices(vertices), score * mode_mm)
                for vertices, score in zip(vertices_mm, scores, strict=True)
            ]
            self._show_arrows(mean, shapes, compute_colour_limit(3 * compute_norms(mode_mm)))
        if not is_framed:
            shape_glyphs.frame_grid(row)
        return ["mode_row", "mode_labels"]

    def show_shape(self, animated_score: float | None = None) -> None:
        """Show the shape that the settings select, and frame it if it was hidden.

        Args:
            animated_score: Replaces the score on the selected mode.
        """
        settings, mode_count = self.settings, self.stored_mode_count
        mode_number = min(settings.selected_mode, mode_count)
        if settings.side_by_side and mode_count:
            roles = self._show_mode_row(mode_number, animated_score or 0.0)
        else:
            scores = dict(enumerate(settings.mode_scores[:mode_count], 1))
            if animated_score is not None and mode_count:
                scores[mode_number] = animated_score
            roles = self._show_single_shape(scores)
        self.show_only([*roles, "arrows"] if settings.arrows else roles)
        self.clear_selection()

    def describe_shape(self) -> str:
        """Return the test's result for the difference that is shown, and the arrows' scale."""
        settings, results = self.settings, self.results
        labels, captions = results.difference_labels, results.comparison_captions
        if settings.shape_map in labels and not settings.side_by_side:
            # A scene of CranioShape 0.4.0 has no captions.
            name = f"difference_{labels.index(settings.shape_map) | 1}"
            values_mm = nodes.get_model_arrays(self.get_node("shape")).get(name, np.ones(1))
            default = "" if values_mm.any() else "No part of the surface differs significantly."
            sentences = [captions.get(settings.shape_map, default)]
        elif (trend := self.selected_trend) and not settings.side_by_side:
            sentences = [trend.caption]
        else:
            sentences = [text for label, text in captions.items() if label not in labels]
        if (arrows := self.get_node("arrows")) and self.is_visible("arrows"):
            sentences.append(f"{arrows.GetName()}.")
        return " ".join(sentences).strip()

    def reset_sliders(self) -> None:
        zeros: dict[str, Any] = dict.fromkeys(MODE_SLIDERS, 0.0)
        self.settings = replace(self.settings, base_shape=MODEL_MEAN, **zeros)

    def show_mean(self) -> None:
        self.reset_sliders()
        self.settings = replace(self.settings, side_by_side=False)
        self.show_shape()

    def store_mean_landmarks(self) -> None:
        """Fill the point list with the model's landmarks that lie in its region."""
        mean, arrays = self._get_mean()
        points = {
            label: mean.vertices[indices[0]]
            for label, template_index in self.results.landmark_indices.items()
            if len(indices := np.flatnonzero(arrays[TEMPLATE_INDEX_ARRAY] == template_index))
        }
        markups = self.ensure_result_node("mean_landmarks", "MarkupsFiducial", "Landmarks")
        nodes.set_control_points(markups, points)

    @property
    def accepts_landmarks(self) -> bool:
        return TEMPLATE_INDEX_ARRAY in nodes.get_model_arrays(self.get_node("shape"))

    def place_mean_landmarks(self) -> None:
        """Let the user click points on the mean, which the next update gives to every subject."""
        if self.get_node("mean_landmarks") is None:
            self.store_mean_landmarks()
        self.settings = replace(self.settings, arrows=False, shape_map=DISPLACEMENT_MAP)
        self.show_mean()
        start_placing(self.get_node("mean_landmarks"))
