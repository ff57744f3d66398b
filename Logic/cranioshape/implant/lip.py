"""A bevel's or a rebate's lip, which rests on the outer table so that the part cannot sink."""

import numpy as np

from cranioshape.geometry.mesh import Mesh, compute_smooth_step, normalize_vectors
from cranioshape.geometry.signed_distance import compute_smooth_minimum, interpolate_volume
from cranioshape.geometry.volume import Volume
from cranioshape.implant.contour import BLEND_WIDTH_MM, Contour
from cranioshape.implant.features import TAB_THICKNESS_MM, Tab
from cranioshape.schema.settings import Design

_ROOT_DEPTH_MM = 1.0
_FILLET_MM = 0.5
_BEVEL_TIP_MM = 0.4


def attach_lip(depths_mm: Volume, contour: Contour, design: Design) -> None:
    """Add a lip of a tab's thickness, which rises smoothly from the outer face."""
    heights_mm, offsets_mm, margins_mm = (
        resampler.resample(depths_mm.grid) for resampler in contour.coordinate_resamplers
    )
    is_near = (offsets_mm < design.effective_overlap_mm + 2) & (heights_mm < 6)
    heights_mm, offsets_mm = heights_mm[is_near], offsets_mm[is_near]
    rise_mm = design.clearance_mm + TAB_THICKNESS_MM + _ROOT_DEPTH_MM
    top_mm = rise_mm * compute_smooth_step(1 + offsets_mm / BLEND_WIDTH_MM) - _ROOT_DEPTH_MM
    outline_mm = np.minimum(design.effective_overlap_mm - offsets_mm, margins_mm[is_near])
    lip_mm = compute_smooth_minimum(top_mm - heights_mm, outline_mm, _FILLET_MM)
    lip_mm = np.minimum(lip_mm, heights_mm + _ROOT_DEPTH_MM)
    union_mm = np.maximum(depths_mm.array_kji[is_near], lip_mm)
    depths_mm.array_kji[is_near] = union_mm


def taper_lip(mesh: Mesh, contour: Contour, design: Design, tabs: list[Tab]) -> Mesh:
    """Thin the lip toward its edge, by compressing the mesh, as the tip is finer than the grid.

    The displacement is continuous, and monotonic along the normals, so that the mesh cannot fold.
    """
    indices = np.flatnonzero(interpolate_volume(contour.envelope.wall_mm, mesh.vertices) < 0.5)
    points_mm, (height_field_mm, offset_field_mm, _) = (
        mesh.vertices[indices],
        contour.coordinate_fields_mm,
    )
    heights_mm = interpolate_volume(height_field_mm, points_mm)
    steps_mm = np.array([np.eye(3), -np.eye(3)])[:, None]
    normals = normalize_vectors(
        np.subtract(*interpolate_volume(contour.envelope.cover_mm, points_mm[:, None] + steps_mm))
    )
    fractions = (interpolate_volume(offset_field_mm, points_mm) / design.effective_overlap_mm).clip(
        0, 1
    )
    for tab in tabs:
        fractions *= compute_smooth_step(-tab.measure_depths_mm(points_mm) / 2)
    thickness_mm = (heights_mm - design.clearance_mm).clip(0, TAB_THICKNESS_MM + 0.5)
    shifts_mm = np.nan_to_num(fractions * thickness_mm * (1 - _BEVEL_TIP_MM / TAB_THICKNESS_MM))
    vertices_mm = mesh.vertices.copy()
    vertices_mm[indices] -= shifts_mm[:, None] * normals
    return mesh.with_vertices(vertices_mm)
