"""Shows one fit over its scan: its maps, TRACE's stages, the texture and the corrections."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import slicer
from vtkmodules.util.numpy_support import numpy_to_vtk

from cranioshape.geometry.mesh import Mesh, compute_norms
from cranioshape.io.landmarks import index_by_label
from cranioshape.reports.colours import IMPLANT_RGB, SKIN_RGB, compute_colour_limit
from cranioshape.scene import display, nodes, shape_glyphs
from cranioshape.scene.nodes import Node
from cranioshape.scene.placement import start_placing
from cranioshape.scene.shape_state import ShapeState, to_point_lists
from cranioshape.schema.errors import InputError, prefix_input_errors
from cranioshape.schema.shape_requests import FitView, LoadTexture, Review, SubjectView, TextureView
from cranioshape.schema.trace_state import FINAL_FIT, MAP_TITLES, VIEW_DIRECTIONS_LPS, get_map_title
from cranioshape.schema.visit_regions import describe_visit_change

# Scenes store the names of point arrays.
_OFF_FIT_ARRAY, _CONTROL_ARRAY, _STATE_ARRAY = "off_fit", "is_control_point", "state"
_STAGE_DISTANCE_ARRAY, _COLOUR_ARRAY = "from_final_fit_mm", "rgb"
_STATE_RGBS = {
    "observed": (0.25, 0.56, 0.82),
    "occluded": (0.97, 0.7, 0.2),
    "missing": (0.82, 0.24, 0.19),
}
"""In the order of `VertexState`."""
_CATEGORIES = {
    _STATE_ARRAY: ("Vertex", _STATE_RGBS),
    "alignment_region": ("Alignment", {"not used": SKIN_RGB, "used": IMPLANT_RGB}),
}
"""For each point array of categories: its legend's title, and their colours by name."""
_NEW_SCAN_MAPS = ("deviation_mm", "change_beyond_growth_mm", "change_mm")
"""The first of these that a new scan has is shown."""
_CONTROL_POINT_RGB, _CONTROL_POINT_RADIUS_FRACTION = (0.1, 0.1, 0.1), 0.004
_STAGE_LIMIT_MM = 10.0
_CAPTION_FORMATS = {
    "distance_mm": "{:.1f} mm from the expected surface.",
    "circumference_mm": "Circumference {:.0f} mm.",
    "circumference_z": "WHO z {:+.1f}.",
    "cephalic_index": "Cephalic index {:.1f}.",
    "cvai": "CVAI {:+.1f}%.",
    "change_mm": "Changed by {:.1f} mm since the earlier visit.",
}


def _describe_prediction(row: Mapping[str, str], group: str) -> str:
    """`group` is a label, or the text for a head that is like no group."""
    details = [
        text.format(float(row[column]))
        for column, text in (
            (f"probability_{group}", "probability {:.0%}"),
            (f"severity_{group}", "severity {:.1f} SD"),
        )
        if row.get(column)
    ]
    return f"Predicted group: {', '.join([group, *details])}."


def _format_caption(subject: SubjectView) -> str:
    row = subject.row
    name = f"{row['name']} ({', '.join(subject.review)})" if subject.review else row["name"]
    sentences = [f"{name}: {row['reason']}." if row["reason"] else f"{name}."]
    if group := row.get("predicted_group"):
        sentences.append(_describe_prediction(row, group))
    if row.get("percentile"):
        rank, low, high = (float(row[f"percentile{suffix}"]) for suffix in ("", "_low", "_high"))
        sentences.append(f"Percentile {rank:.0f} (95% interval {low:.0f} to {high:.0f}).")
    sentences += [text.format(float(row[c])) for c, text in _CAPTION_FORMATS.items() if row.get(c)]
    if row.get("aligned_on"):
        sentences.append(describe_visit_change(row))
    if row.get("compared_with"):
        sentences.append(f"Reference: {row['compared_with']}.")
    if subject.scan_error:
        sentences.append(subject.scan_error)
    return " ".join(sentences)


def _build_fit_arrays(fit: FitView) -> dict[str, np.ndarray]:
    arrays = dict(fit.maps)
    arrays[_STATE_ARRAY] = fit.vertex_states
    arrays[_CONTROL_ARRAY] = np.isin(np.arange(len(fit.vertex_states)), fit.control_indices)
    for index, vertices in enumerate(fit.stage_vertices):
        arrays[f"stage_{index}_lps"] = vertices
        arrays[f"stage_{index}_mm"] = fit.mm_per_unit * compute_norms(vertices - fit.mesh.vertices)
    return arrays


def _colour_by_category(fit: Node, array_name: str) -> None:
    title, rgbs = _CATEGORIES[array_name]
    table_name = f"CranioShape {title.lower()} states"
    if (table := slicer.mrmlScene.GetFirstNode(table_name, "vtkMRMLColorTableNode")) is None:
        table = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLColorTableNode", table_name)
        table.SetTypeToUser()
        table.SetNumberOfColors(len(rgbs))
        for index, (name, rgb) in enumerate(rgbs.items()):
            table.SetColor(index, name, *rgb, 1.0)
    display.colour_by_array(fit, array_name, title, -0.5, len(rgbs) - 0.5)
    fit.GetDisplayNode().SetAndObserveColorNodeID(table.GetID())
    legend = slicer.vtkSlicerColorLogic.GetColorLegendDisplayNode(fit)
    with slicer.util.NodeModify(legend):
        legend.SetLabelFormat("%s")
        legend.SetUseColorNamesForLabels(True)


class SubjectDisplay(ShapeState):
    def _set_subject_mesh(
        self, role: str, label: str, mesh: Mesh | None, arrays: Mapping[str, np.ndarray]
    ) -> None:
        if mesh is None:
            self.remove_nodes(role)
        else:
            nodes.set_mesh(self.ensure_result_node(role, "Model", f"{label} {role}"), mesh, arrays)

    def show_subject(self, subject: SubjectView, name: str) -> None:
        """Show a fit over its scan. `name` is empty for a scan that is not among the subjects."""
        label, fit = subject.row["name"], subject.fit
        is_off_fit = fit.is_scan_off_fit if fit else None
        scan_arrays = {} if is_off_fit is None else {_OFF_FIT_ARRAY: is_off_fit}
        self.remove_nodes("texture")
        self._set_subject_mesh("scan", label, subject.scan, scan_arrays)
        fit_arrays = _build_fit_arrays(fit) if fit else {}
        self._set_subject_mesh("fit", label, fit.mesh if fit else None, fit_arrays)

        if not name or self.settings.subject_map not in self.list_subject_maps():
            map_name = next((n for n in _NEW_SCAN_MAPS if n in fit_arrays and not name), "error_mm")
            self.settings = replace(self.settings, subject_map=MAP_TITLES[map_name])
        if self.settings.fit_stage not in self.list_fit_stages():
            self.settings = replace(self.settings, fit_stage=FINAL_FIT)
        self.results = replace(
            self.results,
            selected_subject=name,
            caption=_format_caption(subject),
            scan_path=subject.row["file"] if subject.scan else "",
            review=subject.review,
            corrections=to_point_lists(subject.corrections),
            fitted_landmarks=to_point_lists(fit.landmarks if fit else {}),
        )
        self.show_fit()
        if mesh := (fit.mesh if fit else subject.scan):
            rotation = fit.template_to_scan[:3, :3] if fit else np.eye(3)
            direction = rotation @ VIEW_DIRECTIONS_LPS["Oblique"]
            display.frame_mesh(mesh, direction, rotation @ shape_glyphs.UP_LPS)

    def store_texture(self, texture: TextureView) -> None:
        """Without colours, the node stays empty, which records that they have been read."""
        node = self.ensure_result_node("texture", "Model", "Texture")
        if texture.mesh is None:
            return
        nodes.set_mesh(node, texture.mesh, {})
        colours = numpy_to_vtk(np.ascontiguousarray(texture.colours_rgb, np.uint8), deep=True)
        colours.SetName(_COLOUR_ARRAY)
        node.GetPolyData().GetPointData().AddArray(colours)
        display_node = node.GetDisplayNode()
        display_node.SetActiveScalar(_COLOUR_ARRAY, 0)
        display_node.SetScalarRangeFlag(display_node.UseDirectMapping)
        display_node.SetScalarVisibility(True)
        # A photograph already has its shading.
        display_node.SetAmbient(0.6)
        display_node.SetDiffuse(0.4)

    def apply_texture_setting(self) -> None:
        """Read the scan's texture if it is needed, and show the scan with or without it."""
        show = self.place_landmarks if self.is_visible("landmarks") else self.show_fit

        def on_result(texture: TextureView) -> None:
            self.store_texture(texture)
            if self.results.caption:
                show()

        if self.settings.texture and self.results.scan_path and not self.get_node("texture"):
            self.submit(LoadTexture(Path(self.results.scan_path)), on_result)
        else:
            show()

    @property
    def shows_texture(self) -> bool:
        arrays = nodes.get_model_arrays(self.get_node("texture"))
        return self.settings.texture and _COLOUR_ARRAY in arrays

    def list_subject_maps(self) -> list[str]:
        arrays = nodes.get_model_arrays(self.get_node("fit"))
        names = dict.fromkeys([*(name for name in MAP_TITLES if name in arrays), *arrays])
        return list(filter(None, map(get_map_title, names)))

    def list_fit_stages(self) -> list[str]:
        """Return the titles of TRACE's stages in order, and then that of the final fit."""
        count = sum(
            name.startswith("stage_") and name.endswith("_lps")
            for name in nodes.get_model_arrays(self.get_node("fit"))
        )
        titles = [f"Deformation {index}" if index else "Global alignment" for index in range(count)]
        return [*titles, FINAL_FIT]

    def _colour_fit(self) -> None:
        fit, title = self.get_node("fit"), self.settings.subject_map
        for name, values in nodes.get_model_arrays(fit).items():
            if get_map_title(name) != title:
                continue
            if name in _CATEGORIES:
                _colour_by_category(fit, name)
            elif name == "error_mm":
                display.colour_by_array(fit, name, title, 0, 1.0)
            else:
                limit = compute_colour_limit(values)
                display.colour_by_array(fit, name, title, -limit, limit)

    def _show_stage(self, title: str) -> Mesh:
        fit, index = self.get_node("fit"), self.list_fit_stages().index(title)
        arrays = nodes.get_model_arrays(fit)
        mesh = nodes.get_local_mesh(fit).with_vertices(arrays[f"stage_{index}_lps"].astype(float))
        node = self.ensure_result_node("stage", "Model", title)
        nodes.set_mesh(node, mesh, {_STAGE_DISTANCE_ARRAY: arrays[f"stage_{index}_mm"]})
        legend_title = "From final fit (mm)"
        display.colour_by_array(node, _STAGE_DISTANCE_ARRAY, legend_title, 0, _STAGE_LIMIT_MM)
        return mesh

    def _show_control_points(self, mesh: Mesh, is_control: np.ndarray) -> None:
        radius = _CONTROL_POINT_RADIUS_FRACTION * np.ptp(mesh.vertices, axis=0).max()
        node = self.ensure_result_node("control_points", "Model", "Control points")
        nodes.set_mesh(node, shape_glyphs.build_spheres(mesh.vertices[is_control], radius), {})
        display.set_solid_colour(node, _CONTROL_POINT_RGB)

    def _style_scan(self, opacity: float, is_clipped: bool) -> None:
        if scan := self.get_node("scan"):
            display.set_solid_colour(scan, SKIN_RGB, opacity)
            display.set_threshold(scan, _OFF_FIT_ARRAY, 0.5 if is_clipped else None)

    def show_fit(self) -> None:
        """Show the stored fit as the settings select."""
        settings, fit, roles = self.settings, self.get_node("fit"), ["fit", "scan"]
        # Where the scan coincides with the fit they would z-fight, so it is hidden there.
        is_clipped = _OFF_FIT_ARRAY in nodes.get_model_arrays(self.get_node("scan"))
        self._style_scan(0.6 if is_clipped else 1, is_clipped)
        if fit:
            self._colour_fit()
            mesh = nodes.get_local_mesh(fit)
            if settings.fit_stage in self.list_fit_stages()[:-1]:
                mesh, roles = self._show_stage(settings.fit_stage), ["stage", "scan"]
                self._style_scan(0.25, False)
            is_control = nodes.get_model_arrays(fit).get(_CONTROL_ARRAY)
            if settings.control_points and is_control is not None:
                self._show_control_points(mesh, is_control > 0)
                roles.append("control_points")
        if self.shows_texture:
            roles = ["texture", *roles[2:]]
        self.show_only(roles)

    def describe_fit(self) -> str:
        lacks_texture = (
            self.settings.texture and self.get_node("texture") and not self.shows_texture
        )
        caption = self.results.caption
        return f"{caption} The scan has no texture." if caption and lacks_texture else caption

    @property
    def is_correctable(self) -> bool:
        return bool(self.results.caption and self.get_node("fit") and self.get_node("scan"))

    def _get_markups_name(self) -> str:
        name = self.results.selected_subject
        return f"{name} landmarks" if name else "Landmarks of the scored scan"

    def place_landmarks(self) -> None:
        """Show the fit's landmarks on the scan alone, for the user to drag the wrong ones."""
        if not self.is_correctable:
            raise InputError("Select a subject whose scan and fit can be shown.")
        markups, results = self.get_node("landmarks"), self.results
        # Points that the user has moved, but not yet applied, keep their positions.
        if markups is None or markups.GetName() != self._get_markups_name():
            markups = self.ensure_result_node(
                "landmarks", "MarkupsFiducial", self._get_markups_name()
            )
            points = results.fitted_landmarks | results.corrections
            nodes.set_control_points(markups, points)
            self.results = replace(results, initial_landmarks=points)
        markups.GetDisplayNode().SetOccludedVisibility(True)
        markups.GetDisplayNode().SetTextScale(2.0)
        self._style_scan(1, False)
        self.show_only(["landmarks", "texture" if self.shows_texture else "scan"])

    def place_surface_points(self) -> None:
        """Let the user click points on the scan that the fit must pass through."""
        self.place_landmarks()
        start_placing(self.get_node("landmarks"))

    def get_moved_landmarks(self) -> list[tuple[str, np.ndarray]]:
        """Return the points that the user has dragged or added."""
        markups, initial_points = self.get_node("landmarks"), self.results.initial_landmarks
        if markups is None or markups.GetName() != self._get_markups_name():
            return []
        return [
            (label, point)
            for label, point in nodes.get_control_points(markups)
            if not np.allclose(point, initial_points.get(label, np.inf), 1e-6, 1e-6)
        ]

    def collect_correction(self) -> Review:
        """An added point corrects the fit's nearest vertex."""
        if not (points := self.get_moved_landmarks()):
            raise InputError("Drag a landmark to its place on the scan, or add a point, first.")
        labels = self.results.initial_landmarks
        vertices = nodes.get_local_mesh(self.get_node("fit")).vertices
        with prefix_input_errors(self._get_markups_name()):
            dragged_points = index_by_label([pair for pair in points if pair[0] in labels])
        vertex_points = {
            int(compute_norms(vertices - point).argmin()): point
            for label, point in points
            if label not in labels
        }
        return Review(dragged_points, vertex_points)
