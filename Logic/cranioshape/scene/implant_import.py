"""Converts an opened result's inputs and settings to the ImplantCompletion module's."""

from dataclasses import replace

import numpy as np

from cranioshape.geometry.mesh import normalize_vectors
from cranioshape.geometry.volume import Volume
from cranioshape.scene import nodes
from cranioshape.scene.implant_inputs import LINE_ROLES, POINT_ROLES, ImplantState
from cranioshape.scene.implant_planning import add_volume_node
from cranioshape.scene.nodes import Node
from cranioshape.schema.guide_settings import GuideSettings
from cranioshape.schema.implant_requests import OpenedResult
from cranioshape.schema.implant_settings import ImplantSettings
from cranioshape.schema.implant_state import ANY_MATERIAL, AUTOMATIC

_DIRECTION_LINE_MM = 50


def set_direction(
    state: ImplantState, role: str, start_mm: np.ndarray, axis: np.ndarray, location: Node
) -> None:
    line = state.ensure_node(role, "MarkupsLine", LINE_ROLES[role], location)
    end_mm = start_mm + _DIRECTION_LINE_MM * normalize_vectors(axis)
    nodes.set_control_points(line, {"seated": start_mm, "lifted": end_mm})


def _select_bone(state: ImplantState, name: str, mask: Volume) -> None:
    """Select `mask`, to which any regions and reference have been applied already."""
    for role in ("corrected", "defect", "remove", "second_plane", "fill", "reference"):
        state.set_nodes(role, [])
    state.set_nodes("bone", [add_volume_node(name, mask)])
    state.settings = replace(state.settings, label=0, mirror=False)


def _select_settings(state: ImplantState, settings: ImplantSettings) -> None:
    design, sampling, guide = settings.design, settings.sampling, settings.guide or GuideSettings()
    state.settings = replace(
        state.settings,
        anatomy=settings.anatomy_name or AUTOMATIC,
        threshold_hu=round(settings.threshold_hu or 0),
        margin_mm=settings.margin_mm,
        resamplings=settings.resampling_count,
        samples=sampling.sample_count,
        seed=sampling.seed,
        steps=sampling.step_count,
        thickness_mm=design.thickness_mm or 0.0,
        min_thickness_mm=design.min_thickness_mm,
        clearance_mm=design.clearance_mm,
        drainage_mm=design.drainage_mm or 0.0,
        drainage_spacing_mm=design.drainage_spacing_mm,
        screw_mm=design.screw_mm,
        keep_undercuts=design.keep_undercuts,
        edge=design.edge,
        overlap_mm=design.overlap_mm or 0.0,
        auto_screws=design.auto_screws,
        screw_count=design.screw_count or 0,
        min_screw_bone_mm=design.min_screw_bone_mm,
        flatten_mm=design.flatten_mm,
        temple_mm=design.temple_mm,
        crest_mm=design.crest_mm,
        label_text=settings.label or "",
        guide=settings.guide is not None,
        kerf_mm=guide.kerf_mm,
        guide_thickness_mm=guide.thickness_mm,
        guide_clearance_mm=guide.clearance_mm,
        guide_screw_mm=guide.screw_mm,
        guide_arms_mm=guide.max_arm_mm,
        mould=settings.mould,
        material=settings.material or ANY_MATERIAL,
        names=settings.names,
    )


def select_opened_inputs(state: ImplantState, opened: OpenedResult) -> None:
    """Select the bone and the settings that give the opened result."""
    if opened.bone_mask:
        _select_bone(state, opened.name, opened.bone_mask)
    _select_settings(state, opened.settings)


def add_opened_markups(state: ImplantState, opened: OpenedResult, location: Node) -> None:
    guide = opened.settings.guide or GuideSettings()
    values = vars(opened.settings.design) | {
        "guide_holes": guide.holes,
        "guide_direction": guide.direction,
    }
    for role, name in POINT_ROLES.items():
        if points_mm := values[role]:
            points = state.ensure_node(role, "MarkupsFiducial", name, location)
            nodes.set_control_points(points, {str(n): p for n, p in enumerate(points_mm, 1)})
    for role in LINE_ROLES:
        if values[role]:
            start_mm = opened.estimate.surface.vertices.mean(0)
            set_direction(state, role, start_mm, np.array(values[role]), location)
