"""Converts the ImplantCompletion module's settings and input nodes to the job's values."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import slicer

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.volume import Volume
from cranioshape.scene import nodes
from cranioshape.scene.nodes import Node
from cranioshape.scene.state import ModuleState
from cranioshape.schema.errors import InputError
from cranioshape.schema.guide_settings import GUIDE_OPTION_FIELDS, GuideSettings
from cranioshape.schema.implant_inputs import (
    Box,
    ClosedCurve,
    CuttingPlanes,
    DefectSelection,
    ImplantInputs,
    Region,
)
from cranioshape.schema.implant_settings import ImplantSettings, SamplingSettings
from cranioshape.schema.implant_state import (
    ANY_MATERIAL,
    AUTOMATIC,
    ImplantModuleResults,
    ImplantModuleSettings,
)
from cranioshape.schema.settings import Design

ImplantState = ModuleState[ImplantModuleSettings, ImplantModuleResults]
POINT_ROLES = {
    "holes": "Screw holes",
    "tabs": "Tabs",
    "through": "Pass through",
    "guide_holes": "Fixing holes",
}
"""The name of each role's point list."""
LINE_ROLES = {"direction": "Way out", "guide_direction": "Guide's way out"}
MARKUP_ROLES = (*LINE_ROLES, *POINT_ROLES)
SEGMENT_SETTINGS = {
    "bone": "segment",
    "corrected": "corrected_segment",
    "remove": "remove_segment",
    "fill": "fill_segment",
    "reference": "reference_segment",
}
"""The setting that holds the selected segment of each role's segmentation."""
INPUT_ROLES = (*SEGMENT_SETTINGS, "second_plane", "defect", *MARKUP_ROLES)


def get_segment_names(state: ImplantState, role: str) -> dict[str, str]:
    """Return the names of the segments of the node with `role`, by their IDs."""
    node = state.get_node(role)
    if node is None or not node.IsA("vtkMRMLSegmentationNode"):
        return {}
    segmentation = node.GetSegmentation()
    return {
        segment_id: segmentation.GetSegment(segment_id).GetName()
        for segment_id in segmentation.GetSegmentIDs()
    }


def get_segment_id(state: ImplantState, role: str) -> str:
    if not (names := get_segment_names(state, role)):
        return ""
    segment_id = getattr(state.settings, SEGMENT_SETTINGS[role])
    return segment_id if segment_id in names else next(iter(names))


def get_points_mm(node: Node | None) -> list[list[float]]:
    # Rounded, so that saving and opening a scene does not count as moving them.
    return [point.round(3).tolist() for _, point in nodes.get_control_points(node)] if node else []


def get_region(state: ImplantState, role: str) -> Region | None:
    node = state.get_node(role)
    if node is None:
        return None
    if node.IsA("vtkMRMLMarkupsROINode"):
        return Box(nodes.get_lps_to_box(node))
    if node.IsA("vtkMRMLMarkupsClosedCurveNode"):
        if len(get_points_mm(node)) < 3:
            raise InputError(f"{node.GetName()}: needs at least three points")
        curve_ras_mm = slicer.util.arrayFromMarkupsCurvePoints(node, world=True)
        return ClosedCurve(curve_ras_mm * [-1.0, -1.0, 1.0])
    if node.IsA("vtkMRMLMarkupsPlaneNode"):
        second_node = state.get_node("second_plane")
        planes = [node, second_node] if second_node and second_node is not node else [node]
        return CuttingPlanes(np.array([nodes.get_world_plane(plane) for plane in planes]))
    return nodes.get_world_geometry(node, get_segment_id(state, role))


def _get_geometry(state: ImplantState, role: str) -> Mesh | Volume | None:
    node = state.get_node(role)
    return nodes.get_world_geometry(node, get_segment_id(state, role)) if node else None


def _get_reference(state: ImplantState) -> Mesh | Volume | Literal["mirror"] | None:
    if state.get_node("reference") and state.settings.mirror:
        raise InputError("Choose either an earlier scan or the mirrored healthy side, not both.")
    return "mirror" if state.settings.mirror else _get_geometry(state, "reference")


def _get_defect_selection(state: ImplantState) -> DefectSelection | None:
    node = state.get_node("defect")
    if node and node.IsA("vtkMRMLMarkupsROINode"):
        return Box(nodes.get_lps_to_box(node))
    points_mm = get_points_mm(node)
    return np.array(points_mm) if points_mm else None


def get_bone_node(state: ImplantState) -> Node:
    if (bone := state.get_node("bone")) is None:
        raise InputError("Choose the bone first.")
    return bone


def is_ct_node(node: Node | None) -> bool:
    return node is not None and node.GetClassName() == "vtkMRMLScalarVolumeNode"


def list_input_paths(state: ImplantState) -> list[Path]:
    """Return the input nodes' files. An export must not replace one, such as a corrected bone."""
    input_nodes = filter(None, map(state.get_node, SEGMENT_SETTINGS))
    storage_nodes = filter(None, (node.GetStorageNode() for node in input_nodes))
    return [Path(node.GetFileName()) for node in storage_nodes if node.GetFileName()]


def get_job_settings(state: ImplantState) -> ImplantSettings:
    """Return the settings that determine the estimate."""
    bone, settings = state.get_node("bone"), state.settings
    has_label = settings.label and bone and bone.IsA("vtkMRMLVolumeNode")
    return ImplantSettings(
        anatomy_name=None if settings.anatomy == AUTOMATIC else settings.anatomy,
        segment=str(settings.label) if has_label else None,
        threshold_hu=settings.threshold_hu or None,
        unit="mm",
        margin_mm=settings.margin_mm,
        weights_path=Path(settings.weights) if settings.weights else None,
        resampling_count=settings.resamplings,
        guide=GuideSettings() if settings.guide else None,
    )


def collect_bone_inputs(state: ImplantState) -> ImplantInputs:
    """Return what determines the bone before any removal."""
    bone = nodes.get_world_geometry(get_bone_node(state), get_segment_id(state, "bone"))
    return ImplantInputs(bone, corrected_bone=_get_geometry(state, "corrected"))


def collect_inputs(state: ImplantState) -> ImplantInputs:
    return replace(
        collect_bone_inputs(state),
        removal_region=get_region(state, "remove"),
        fill_region=get_region(state, "fill"),
        reference=_get_reference(state),
        selection=_get_defect_selection(state),
    )


def collect_job_arguments(state: ImplantState) -> tuple[str, ImplantInputs, ImplantSettings]:
    """Return the bone's name, and the inputs and settings that determine its estimate."""
    return get_bone_node(state).GetName(), collect_inputs(state), get_job_settings(state)


def get_sampling_settings(state: ImplantState) -> SamplingSettings:
    settings = state.settings
    return SamplingSettings(settings.samples, settings.seed, settings.steps)


def _get_direction(state: ImplantState, role: str) -> list[float] | None:
    line_mm = get_points_mm(state.get_node(role))
    return np.subtract(line_mm[1], line_mm[0]).tolist() if len(line_mm) == 2 else None


def collect_design_keywords(state: ImplantState) -> dict[str, Any]:
    """Return the arguments of a `Design`, as JSON values, which compare equal once stored."""
    settings = state.settings
    return {
        "thickness_mm": settings.thickness_mm or None,
        "min_thickness_mm": settings.min_thickness_mm,
        "clearance_mm": settings.clearance_mm,
        "drainage_mm": settings.drainage_mm or None,
        "drainage_spacing_mm": settings.drainage_spacing_mm,
        "screw_mm": settings.screw_mm,
        "keep_undercuts": settings.keep_undercuts,
        "direction": _get_direction(state, "direction"),
        **{role: get_points_mm(state.get_node(role)) for role in ("holes", "tabs", "through")},
        "edge": settings.edge,
        "overlap_mm": settings.overlap_mm or None,
        "auto_screws": settings.auto_screws,
        "screw_count": settings.screw_count or None,
        "min_screw_bone_mm": settings.min_screw_bone_mm,
        "flatten_mm": settings.flatten_mm,
        "temple_mm": settings.temple_mm,
        "crest_mm": settings.crest_mm,
    }


def collect_guide_keywords(state: ImplantState) -> dict[str, Any]:
    """Return the arguments of `GuideSettings`, as JSON values."""
    values = vars(state.settings) | {
        "guide_holes": get_points_mm(state.get_node("guide_holes")),
        "guide_direction": _get_direction(state, "guide_direction"),
    }
    return {field_name: values[name] for name, field_name in GUIDE_OPTION_FIELDS.items()}


def get_label(state: ImplantState) -> str | None:
    return state.settings.label_text.strip() or None


def get_export_settings(state: ImplantState) -> ImplantSettings:
    """Return the settings that follow the estimate."""
    settings = state.settings
    return ImplantSettings(
        sampling=get_sampling_settings(state),
        design=Design(**collect_design_keywords(state)),
        mould=settings.mould,
        guide=GuideSettings(**collect_guide_keywords(state)) if settings.guide else None,
        label=get_label(state),
        material=None if settings.material == ANY_MATERIAL else settings.material,
        names=settings.names,
    )
