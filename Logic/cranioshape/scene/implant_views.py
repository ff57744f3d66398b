"""Shows the ImplantCompletion module's results in the 3D and slice views."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import slicer
import vtk

from cranioshape.geometry.mesh import Mesh, concatenate_meshes, dot
from cranioshape.geometry.transforms import transform_points
from cranioshape.geometry.vtk_bridge import run_filter, set_point_array, to_polydata
from cranioshape.io.files import RAS_TO_LPS
from cranioshape.reports.colours import IMPLANT_RGB, IMPLANT_SCALES, OUTLINE_RGB
from cranioshape.scene import display, nodes
from cranioshape.scene.implant_stages import ImplantStages
from cranioshape.scene.implant_surfaces import read_surfaces
from cranioshape.scene.nodes import Node
from cranioshape.schema import implant_state as schema

OUTLINES_NAME = "CranioShape sample outlines"
_MAX_OUTLINE_COUNT = 8
_OUTDATED_SUFFIX, _OUTDATED_OPACITY = " (out of date)", 0.3
_STAGE_ROLES = {
    schema.SAMPLES_STAGE: ("variance", "sample_model", "points_model"),
    schema.PART_STAGE: ("implant",),
    schema.GUIDES_STAGE: ("guides", "resected"),
    schema.RESTORED_STAGE: ("restored",),
}
_POINT_SIZE_PX = 5
_LPS_TO_RAS_SIGNS = np.diag(RAS_TO_LPS)[:3]


def _colour_by_scale(model: Node, array_name: str) -> None:
    scale = IMPLANT_SCALES[array_name]
    display.colour_by_array(model, array_name, scale.title, scale.min_mm, scale.max_mm)


def set_solid_model(
    state: ImplantStages,
    role: str,
    name: str,
    mesh: Mesh,
    arrays: Mapping[str, np.ndarray],
    rgb: Sequence[float],
) -> None:
    """Store a printable result beside the estimate, outlined in the slice views."""
    model = state.ensure_node(role, "Model", name, state.get_variance_node())
    nodes.set_mesh(model, mesh, arrays)
    display.set_solid_colour(model, rgb)
    model.GetDisplayNode().SetVisibility2D(True)


def list_views(state: ImplantStages) -> list[str]:
    """Return the views that the current input and results can give."""
    implant = state.get_node("implant")
    conditions = {
        schema.POINTS: state.get_node("points"),
        schema.SKIN: implant and schema.PART_MAPS[schema.SKIN] in nodes.get_model_arrays(implant),
        schema.GUIDES: state.has_result(schema.GUIDES_STAGE),
        schema.RESTORED: state.results.anatomy_name == "mandible",
    }
    return [view for view in schema.VIEWS if conditions.get(view, True)]


def set_points(model: Node, points_lps_mm: np.ndarray, arrays: Mapping[str, np.ndarray]) -> None:
    points_ras = Mesh(transform_points(RAS_TO_LPS, points_lps_mm), np.zeros((0, 3), np.int64))
    polydata = run_filter(vtk.vtkVertexGlyphFilter(), to_polydata(points_ras))
    for name, values in arrays.items():
        set_point_array(polydata, name, values)
    model.SetAndObservePolyData(polydata)


def get_displayed_displacements(state: ImplantStages) -> tuple[str, np.ndarray]:
    """Return the name of the surface in view, and its (V, 3) displacements from the centre."""
    surfaces, settings = read_surfaces(state.get_variance_node()), state.settings
    samples_mm, sequence = surfaces.displacements_mm, state.results.sample_sequence
    if settings.view == schema.MODES and surfaces.modes_mm:
        scores = ", ".join(f"{score:+.1f}" for score in settings.mode_scores)
        return f"Modes at {scores} SD", surfaces.combine_modes_mm(settings.mode_scores)
    if settings.view == schema.MEAN and samples_mm and sequence:
        return f"Mean of {len(samples_mm)}, seed {sequence.seed}", np.mean(samples_mm, 0)
    if settings.view in (schema.SAMPLE, schema.POINTS) and samples_mm and sequence:
        number = min(int(settings.sample), len(samples_mm))
        return f"Sample {number}, seed {sequence.seed}", samples_mm[number - 1]
    return "Estimate", np.zeros_like(surfaces.centre.vertices)


def _show_surface(state: ImplantStages) -> None:
    variance = state.get_variance_node()
    centre = read_surfaces(variance).centre
    name, displacements_mm = get_displayed_displacements(state)
    outwards_mm = dot(displacements_mm, centre.vertex_normals)
    vertices_mm = centre.vertices + displacements_mm
    model = state.ensure_node("sample_model", "Model", name, variance)
    if state.settings.view == schema.MODES and "outwards_mm" in nodes.get_model_arrays(model):
        # In place, with the centre's normals, so that the surface keeps up with a slider.
        arrays = nodes.get_model_arrays(model)
        arrays["outwards_mm"][:] = outwards_mm
        arrays["Normals"][:] = centre.vertex_normals * _LPS_TO_RAS_SIGNS
        slicer.util.arrayFromModelPoints(model)[:] = vertices_mm * _LPS_TO_RAS_SIGNS
        for array_name in arrays:
            slicer.util.arrayFromModelPointDataModified(model, array_name)
        slicer.util.arrayFromModelPointsModified(model)
        return
    nodes.set_mesh(model, centre.with_vertices(vertices_mm), {"outwards_mm": outwards_mm})
    _colour_by_scale(model, "outwards_mm")
    model.GetDisplayNode().SetVisibility2D(True)
    model.GetDisplayNode().SetSliceIntersectionThickness(2)


def _show_points(state: ImplantStages, stored: Node) -> None:
    """Show the points of the selected sample, coloured by the variance map."""
    arrays = nodes.get_model_arrays(stored)
    is_selected = arrays["sample"] == int(state.settings.sample)
    points_mm = slicer.util.arrayFromModelPoints(stored)[is_selected] * _LPS_TO_RAS_SIGNS
    name = f"Points of sample {int(state.settings.sample)}"
    model = state.ensure_node("points_model", "Model", name, stored)
    set_points(model, points_mm, {"std_mm": arrays["std_mm"][is_selected]})
    _colour_by_scale(model, "std_mm")
    model.GetDisplayNode().SetPointSize(_POINT_SIZE_PX)
    model.GetDisplayNode().SetLighting(False)


def _show_part(implant: Node, view: str) -> None:
    if (array_name := schema.PART_MAPS.get(view, "")) in nodes.get_model_arrays(implant):
        _colour_by_scale(implant, array_name)
    else:
        display.set_solid_colour(implant, IMPLANT_RGB)


def update_display(state: ImplantStages) -> None:
    """Show the results that the setting `view` selects, and hide the others."""
    variance, view = state.get_variance_node(), state.settings.view
    implant, points = state.get_node("implant"), state.get_node("points")
    if view == schema.VARIANCE and state.has_result(schema.SAMPLES_STAGE):
        _colour_by_scale(variance, "std_mm")
    elif view in schema.SURFACE_VIEWS:
        _show_surface(state)
    elif view == schema.POINTS and points:
        _show_points(state, points)
    elif view in schema.PART_VIEWS and implant:
        _show_part(implant, view)
    display.set_visible(variance, view == schema.VARIANCE)
    display.set_visible(state.get_node("sample_model"), view in schema.SURFACE_VIEWS)
    display.set_visible(state.get_node("points_model"), view == schema.POINTS)
    display.set_visible(implant, view in schema.PART_VIEWS)
    for role in _STAGE_ROLES[schema.GUIDES_STAGE]:
        display.set_visible(state.get_node(role), view == schema.GUIDES)
    if restored := state.get_node("restored"):
        # It contains the remaining bone, whose coarse outline would show through it.
        if bool(restored.GetDisplayNode().GetVisibility()) != (view == schema.RESTORED):
            bone = state.get_node("context") or state.get_node("generated_from")
            display.set_visible(bone, view != schema.RESTORED)
        display.set_visible(restored, view == schema.RESTORED)


def mark_outdated_nodes(state: ImplantStages, outdated_stages: Collection[str]) -> None:
    """Rename and fade the nodes of `outdated_stages`, so that other modules show it too."""
    for stage, roles in _STAGE_ROLES.items():
        is_outdated = stage in outdated_stages
        for node in filter(None, map(state.get_node, roles)):
            if is_outdated or node.GetName().endswith(_OUTDATED_SUFFIX):
                name = node.GetName().removesuffix(_OUTDATED_SUFFIX)
                node.SetName(name + is_outdated * _OUTDATED_SUFFIX)
            if is_outdated or node.GetDisplayNode().GetOpacity() == _OUTDATED_OPACITY:
                node.GetDisplayNode().SetOpacity(_OUTDATED_OPACITY if is_outdated else 1.0)


def _create_outlines_model() -> Node:
    """Not saved with the scene, which holds the samples already. So no role may refer to it."""
    model = slicer.vtkMRMLModelNode()
    model.SetName(OUTLINES_NAME)
    model.SetHideFromEditors(True)
    model.SetSelectable(False)
    slicer.mrmlScene.AddNode(model).CreateDefaultDisplayNodes()
    outlines = model.GetDisplayNode()
    for node in (model, outlines):
        node.SetSaveWithScene(False)
    outlines.SetVisibility3D(False)
    outlines.SetVisibility2D(True)
    outlines.SetColor(*OUTLINE_RGB)
    return model


def update_outlines(state: ImplantStages, is_visible: bool) -> None:
    """Draw the first samples in the slice views."""
    model = slicer.mrmlScene.GetFirstNode(OUTLINES_NAME, "vtkMRMLModelNode")
    if is_visible:
        model, variance = model or _create_outlines_model(), state.get_variance_node()
        version = str(variance.GetPolyData().GetPoints().GetMTime())
        if model.GetAttribute("CranioShape.version") != version:
            surfaces = read_surfaces(variance)
            samples = map(surfaces.displace_centre, surfaces.displacements_mm[:_MAX_OUTLINE_COUNT])
            mesh_ras = concatenate_meshes(list(samples)).apply_transform(RAS_TO_LPS)
            model.SetAndObservePolyData(to_polydata(mesh_ras))
            model.SetAttribute("CranioShape.version", version)
    display.set_visible(model, is_visible)


def centre_slice_views(bone: Node, centre_lps_mm: np.ndarray) -> None:
    """Show `bone` in the slice views, if it is a volume, and move them to `centre_lps_mm`."""
    if bone.IsA("vtkMRMLLabelMapVolumeNode"):
        slicer.util.setSliceViewerLayers(label=bone)
    elif bone.IsA("vtkMRMLScalarVolumeNode"):
        slicer.util.setSliceViewerLayers(background=bone)
    for slice_node in slicer.util.getNodesByClass("vtkMRMLSliceNode"):
        slice_node.JumpSliceByCentering(*transform_points(RAS_TO_LPS, centre_lps_mm))
