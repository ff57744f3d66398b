"""A part that lies in the defect, built as a field of signed distances."""

import numpy as np

from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.signed_distance import (
    compute_smooth_minimum,
    extract_zero_surface,
    interpolate_volume,
    mask_near_points,
)
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.implant import features
from cranioshape.implant.contour import Contour
from cranioshape.implant.envelope import Envelope
from cranioshape.implant.features import Hole, Tab
from cranioshape.implant.lip import attach_lip, taper_lip
from cranioshape.implant.preform import DISTANCE_BAND_MM, ImplantPreform
from cranioshape.implant.solid import Solid, should_trim_undercuts
from cranioshape.schema.settings import BEVEL, INLAY, Design

_FILLET_MM = 0.5
# Thickening starts under the outer face, and extends past the face's last vertices.
_THICKENING_START_MM, _THICKENING_OVERHANG_MM = 0.5, 1.8


def _apply_thickness(preform: ImplantPreform, design: Design, grid: Grid) -> Volume:
    shape = Volume(preform.shape_resampler.resample(grid), grid.ijk_to_mm)
    depths_mm, min_thickness_mm = shape.array_kji, design.effective_min_thickness_mm
    tree, normals = preform.face
    inner_points_mm = tree.data - min_thickness_mm * normals
    is_thin = (interpolate_volume(preform.signed_distance_mm, inner_points_mm) <= 0) & (
        interpolate_volume(preform.bone_occupancy, inner_points_mm) < 0.5
    )
    if design.thickness_mm or (min_thickness_mm and is_thin.any()):
        face_depths_mm, lateral_mm = (
            resampler.resample(grid) for resampler in preform.face_distance_resamplers
        )
        slab_mm = np.minimum(
            min_thickness_mm - face_depths_mm,
            _THICKENING_OVERHANG_MM + min_thickness_mm / 8 - lateral_mm,
        )
        thin_mm = np.concatenate(np.linspace(tree.data[is_thin], inner_points_mm[is_thin], 4))
        added_mm = np.minimum(slab_mm, face_depths_mm - _THICKENING_START_MM)
        np.maximum(depths_mm, added_mm, out=depths_mm, where=mask_near_points(thin_mm, grid, 3.0))
        if design.thickness_mm:
            max_depths_mm = np.minimum(min_thickness_mm - face_depths_mm, 5 - lateral_mm)
            np.minimum(depths_mm, max_depths_mm, out=depths_mm)
    return shape


def build_inlay(
    preform: ImplantPreform,
    design: Design,
    direction: np.ndarray,
    envelope: Envelope,
    contour: Contour | None,
    tabs: list[Tab],
    holes: list[Hole],
) -> Solid:
    """Build a part that lies in the defect, with the lip of a bevel or a rebate."""
    tree, normals = preform.face
    point_sets_mm = [
        preform.surface.vertices,
        tree.data - design.effective_min_thickness_mm * normals,
    ]
    for tab in tabs:
        extents_mm = (tab.half_width_mm + 1) * np.r_[np.eye(3), -np.eye(3)]
        point_sets_mm.append(tab.screw.entry_mm + extents_mm)
    if design.temple_mm:
        build_up_mm, top_mm = preform.temple.compute_build_up(design.temple_mm)
        point_sets_mm.append(top_mm)
    lip_contour = contour if design.edge != INLAY else None
    if lip_contour:
        is_lip = np.abs(lip_contour.offsets_mm) < design.effective_overlap_mm
        lifted_mm = lip_contour.mesh.vertices + design.clearance_mm * lip_contour.normals
        point_sets_mm.append(lifted_mm[is_lip])
    grid = preform.create_aligned_grid(direction, np.concatenate(point_sets_mm), preform.margin_mm)
    shape = _apply_thickness(preform, design, grid)
    if design.temple_mm:
        box, cropped = features.crop_grid(grid, build_up_mm.grid.corners_mm, 0)
        added_mm = resample_volume(build_up_mm, cropped, -DISTANCE_BAND_MM).array_kji
        np.maximum(
            shape.array_kji[box], added_mm.clip(max=DISTANCE_BAND_MM), out=shape.array_kji[box]
        )
    if lip_contour:
        attach_lip(shape, lip_contour, design)
    for tab in tabs:
        features.attach_tab(shape, tab, envelope, design.clearance_mm)

    # Only the voxels in and around the shape are computed.
    indices = np.flatnonzero(shape.array_kji > -DISTANCE_BAND_MM)
    shape_mm = shape.array_kji.take(indices)
    free_space_mm, swept_free_space_mm = (
        space_mm.take(indices) - design.clearance_mm
        for space_mm in envelope.compute_free_space_mm(grid)
    )
    seated_count, insertable_count = (
        int(np.count_nonzero((shape_mm > 0) & (space_mm > 0)))
        for space_mm in (free_space_mm, swept_free_space_mm)
    )
    undercut_fraction = 1 - insertable_count / max(seated_count, 1)
    if should_trim_undercuts(undercut_fraction, design):
        free_space_mm = swept_free_space_mm
    shape.array_kji.put(indices, compute_smooth_minimum(shape_mm, free_space_mm, _FILLET_MM))
    for hole in holes:
        features.drill_hole(shape, hole, 6 + design.temple_mm)
    mesh = extract_zero_surface(shape)
    if not len(mesh.triangles):
        return Solid(mesh, undercut_fraction, 0.0)
    connected_fraction = mesh.volume / (np.count_nonzero(shape.array_kji > 0) * grid.voxel_mm3)
    if lip_contour and design.edge == BEVEL:
        mesh = taper_lip(mesh, lip_contour, design, tabs)
    return Solid(mesh, undercut_fraction, connected_fraction)
