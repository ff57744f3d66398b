"""Meshes a guide's layout: its plate, its seating face, the blade's space and the fixing holes."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from cranioshape.geometry.mesh import Mesh, compute_norms, dot
from cranioshape.geometry.morphology import ConnectedComponents, dilate, erode
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.signed_distance import (
    accumulate_along_k,
    compute_smooth_minimum,
    extract_zero_surface,
    mask_near_points,
)
from cranioshape.geometry.volume import Volume
from cranioshape.implant.features import Hole, drill_hole, format_point
from cranioshape.implant.guides.footprint import measure_footprint_depths_mm
from cranioshape.implant.guides.layout import Layout
from cranioshape.implant.guides.seat import Seat, create_aligned_grid
from cranioshape.implant.host_bone import HostBone
from cranioshape.schema.errors import InputError
from cranioshape.schema.guide_settings import GuideSettings

MIN_SCREW_BONE_MM = 2.0
_PREFERRED_SCREW_BONE_MM = 4.0
_HOLE_WALL_MM, _MIN_HOLE_SPACING_MM = 1.8, 7.0
_MAX_HOLE_OFFSET_MM = 8.0
_NECK_FRACTION, _MIN_LOBE_CORE_MM3 = 0.62, 2.0
_BODY_SPACING_MM, _BODY_BLUR_MM = 1.0, 0.6
_SPACING_MM, _MAX_VOXEL_COUNT = 0.45, 6e6
_FILLET_MM, _SAMPLE_OFFSET_MM = 0.4, 0.2
# The seating face spans a groove of the voxels that is deeper than this, such as a slice's step.
_MAX_GROOVE_MM = 0.15


@dataclass(frozen=True)
class Guide:
    mesh: Mesh
    seat: Seat
    host_bone: HostBone
    """The uncut bone around the guide."""
    holes: list[Hole]
    """Each enters at the bone's surface."""
    arm_count: int


def _select_screw_vertices(
    seat: Seat, layout: Layout, host_bone: HostBone, is_eligible: np.ndarray
) -> list[int]:
    """Spread the screws over `is_eligible`, preferring thick bone."""
    indices = np.flatnonzero(is_eligible)
    indices = indices[:: len(indices) // 600 + 1]
    points_mm = seat.surface.vertices[indices]
    bone_mm = host_bone.measure_thickness_mm(points_mm, seat.surface.vertex_normals[indices])
    if not (bone_mm >= MIN_SCREW_BONE_MM).any():
        return []
    weights = (bone_mm / _PREFERRED_SCREW_BONE_MM).clip(max=1) ** 2 * (bone_mm >= MIN_SCREW_BONE_MM)
    selected = [int((weights * compute_norms(points_mm - points_mm.mean(0))).argmax())]
    while len(selected) < layout.screw_count:
        distances_mm = compute_norms(points_mm[:, None] - points_mm[selected]).min(1)
        scores = weights * distances_mm * (distances_mm >= _MIN_HOLE_SPACING_MM)
        if not scores.any():
            break
        selected.append(int(scores.argmax()))
    return indices[selected].tolist()


def _place_holes(
    seat: Seat,
    layout: Layout,
    host_bone: HostBone,
    is_safe: np.ndarray,
    inset_mm: np.ndarray,
    settings: GuideSettings,
) -> list[Hole]:
    """Return the holes at `settings.holes`, or else automatic ones."""
    vertices, normals = seat.surface.vertices, seat.surface.vertex_normals
    is_enclosed = layout.is_screw_site & (inset_mm > settings.screw_mm / 2 + _HOLE_WALL_MM)
    if not settings.holes:
        indices = _select_screw_vertices(seat, layout, host_bone, is_enclosed & is_safe)
        return [Hole(vertices[i], normals[i], settings.screw_mm / 2, 2.0) for i in indices]
    holes = []
    for point_mm in np.array(settings.holes):
        distance_mm, index = seat.tree.query(point_mm)
        if distance_mm > _MAX_HOLE_OFFSET_MM or not layout.footprint.is_covered[index]:
            raise InputError(f"the guide's hole at {format_point(point_mm)} is off the guide")
        entry_mm = point_mm - ((point_mm - vertices[index]) @ normals[index]) * normals[index]
        holes.append(Hole(entry_mm, normals[index], settings.screw_mm / 2, 2.0))
    return holes


def _compute_body_mm(
    seat: Seat, layout: Layout, inset_mm: np.ndarray, clearance_mm: float
) -> Volume:
    """Return the coarse signed distance of the plate and the addition. It reaches into the bone."""
    vertices, normals = seat.surface.vertices, seat.surface.vertex_normals
    heights_mm = layout.plate_heights_mm + clearance_mm
    bottoms_mm = vertices[layout.is_plate]
    tops_mm = (vertices + heights_mm[:, None] * normals)[layout.is_plate]
    grid = create_aligned_grid(
        seat.lift_axis, np.r_[bottoms_mm, tops_mm, layout.addition_mm], _BODY_SPACING_MM, 6.0
    )
    band = Volume(mask_near_points(np.r_[bottoms_mm, tops_mm], grid, 3.0), grid.ijk_to_mm)
    points_mm = band.get_foreground_points_mm()
    distances_mm, nearest = seat.tree.query(points_mm, 6)
    sides = dot(points_mm - vertices[nearest[:, 0]], normals[nearest[:, 0]])
    above_mm = np.copysign(distances_mm[:, 0], sides)
    body_mm = np.full(grid.shape_kji, -2.5, np.float32)
    body_mm[band.array_kji] = np.minimum.reduce(
        [inset_mm[nearest].mean(1), heights_mm[nearest].mean(1) - above_mm, above_mm + 2.5]
    ).clip(-2.5)
    if len(layout.addition_mm):
        addition_mm = layout.compute_addition_depths_mm(grid.centres_mm.reshape(-1, 3))
        np.maximum(body_mm, addition_mm.reshape(grid.shape_kji), out=body_mm, casting="same_kind")
    return Volume(
        ndimage.gaussian_filter(body_mm, _BODY_BLUR_MM / _BODY_SPACING_MM), grid.ijk_to_mm
    )


def remove_fragile_lobes(solid: Volume, neck_mm: float) -> None:
    """Remove whatever hangs on a neck thinner than `neck_mm`, as it could snap off in the wound."""
    radius = max(int(neck_mm / 2 / solid.grid.spacing_kji_mm[0]), 1)
    cores = ConnectedComponents(erode(solid.array_kji > 0, radius))
    is_main = np.arange(len(cores.sizes)) == cores.sizes.argmax()
    is_lobe = ~is_main & (cores.sizes * solid.grid.voxel_mm3 > _MIN_LOBE_CORE_MM3)
    if is_lobe.any():
        lobes_kji = dilate(cores.build_mask(is_lobe), 4 * radius + 4)  # with their necks
        main_kji = dilate(cores.build_mask(is_main), radius + 1)
        solid.array_kji[lobes_kji & ~main_kji] = -0.5


def build_guide(seat: Seat, layout: Layout, is_safe: np.ndarray, settings: GuideSettings) -> Guide:
    """Mesh `layout`, without whatever would stop it from lifting off.

    Args:
        is_safe: (V,) the seat's vertices under which a screw meets no root or sinus.
    """
    inset_mm = measure_footprint_depths_mm(seat, layout.is_plate)
    body = _compute_body_mm(seat, layout, inset_mm, settings.clearance_mm)
    inside_mm = Volume(body.array_kji > 0, body.ijk_to_mm).get_foreground_points_mm()
    bounds_mm = np.r_[inside_mm, seat.find_overhang_top_mm(inside_mm)[None]]
    box_mm3 = np.prod(create_aligned_grid(seat.lift_axis, bounds_mm, 1.0, 2.0).shape_kji)
    spacing_mm = min(max(_SPACING_MM, np.cbrt(box_mm3 / _MAX_VOXEL_COUNT)), layout.max_spacing_mm)
    grid = create_aligned_grid(seat.lift_axis, bounds_mm, spacing_mm, 2.0)
    solid = resample_volume(body, grid, -2.5)

    host_bone, clearance_mm = HostBone(seat.intact, bounds_mm), settings.clearance_mm
    is_near = solid.array_kji > -1.5 * spacing_mm
    free_mm = host_bone.compute_signed_distances_mm(
        grid, accumulate_along_k(np.logical_or, is_near), clearance_mm + 2 * spacing_mm
    )
    # Those distances are to samples of the surface, which lie up to this far to the side.
    np.sqrt((free_mm**2 - _SAMPLE_OFFSET_MM**2).clip(0), out=free_mm, where=free_mm > 0)
    np.minimum(
        free_mm, resample_volume(seat.heights_mm, grid, 9).array_kji + _MAX_GROOVE_MM, out=free_mm
    )
    free_mm = accumulate_along_k(np.minimum, free_mm[::-1])[::-1]
    near_mm = compute_smooth_minimum(
        solid.array_kji[is_near], free_mm[is_near] - clearance_mm, _FILLET_MM
    )
    points_mm = Volume(is_near, grid.ijk_to_mm).get_foreground_points_mm()
    solid.array_kji[is_near] = np.minimum(near_mm, -layout.compute_blade_depths_mm(points_mm))

    remove_fragile_lobes(solid, _NECK_FRACTION * settings.thickness_mm)
    holes = _place_holes(seat, layout, host_bone, is_safe, inset_mm, settings)
    for hole in holes:
        # A hole is drilled from above, through the plate's whole height.
        rise_mm = layout.plate_heights_mm.max()
        top_mm = hole.entry_mm + rise_mm * hole.outward_normal
        drill_hole(
            solid, Hole(top_mm, hole.outward_normal, hole.radius_mm, rise_mm + hole.length_mm)
        )
    return Guide(extract_zero_surface(solid), seat, host_bone, holes, layout.footprint.arm_count)
