"""An onlay: a sheet of uniform thickness over the defect and the bone around it.

It may be thinner than a grid's voxels, so it is built from the contour's mesh, not as a field.
"""

import numpy as np

from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.mesh import Mesh, dot
from cranioshape.geometry.remeshing import split_edges
from cranioshape.geometry.sheets import thicken_sheet, trim_sheet
from cranioshape.geometry.signed_distance import compute_smooth_minimum, interpolate_volume
from cranioshape.geometry.volume import Volume
from cranioshape.implant.contour import Contour
from cranioshape.implant.envelope import ENVELOPE_SPACING_MM
from cranioshape.implant.features import Hole, Tab, format_point
from cranioshape.implant.preform import ImplantPreform
from cranioshape.implant.solid import Solid, should_trim_undercuts
from cranioshape.schema.errors import InputError
from cranioshape.schema.settings import Design

_HOLE_EDGE_MM, _MAX_SPLIT_COUNT = 0.45, 3
_OUTLINE_SMOOTHING_STEPS, _CORNER_MM = 6, 3.0
# These convert the depth under overhanging bone, and a cosine, to distances along the sheet.
_UNDERCUT_SLOPE, _UNDERCUT_RADIUS_MM = 4.0, 30.0
_NORMAL_STEPS_PER_MM2, _MIN_FOLD_MM2 = 3.0, 0.01
_MIN_DRAFT = 0.05


def _compute_outline_depths_mm(contour: Contour, design: Design, tabs: list[Tab]) -> np.ndarray:
    """Return the (V,) signed distances of the contour's vertices, positive within the onlay."""
    depths_mm = contour.mesh.smooth_vertex_values(
        design.effective_overlap_mm - contour.offsets_mm, _OUTLINE_SMOOTHING_STEPS
    )
    depths_mm = compute_smooth_minimum(depths_mm, contour.margins_mm, _CORNER_MM)
    for tab in tabs:
        tab_mm = np.minimum(tab.measure_depths_mm(contour.mesh.vertices), contour.offsets_mm)
        depths_mm = np.maximum(depths_mm, tab_mm)
    return np.minimum(depths_mm, contour.margins_mm + 0.5)


def _cut_holes(sheet: Mesh, holes: list[Hole]) -> Mesh:
    entries_mm = np.array([hole.entry_mm for hole in holes])
    axes = np.array([hole.outward_normal for hole in holes])
    radii_mm, tree = np.array([hole.radius_mm for hole in holes]), build_kd_tree(entries_mm)

    def measure_distances_mm(points_mm: np.ndarray) -> np.ndarray:
        distances_mm, nearest = tree.query(points_mm)
        is_near, nearest = distances_mm < 8, nearest[distances_mm < 8]
        radial_mm = np.cross(points_mm[is_near] - entries_mm[nearest], axes[nearest])
        distances_mm[is_near] = np.linalg.norm(radial_mm, axis=1) - radii_mm[nearest]
        return distances_mm

    def is_coarse(midpoints_mm: np.ndarray, lengths_mm: np.ndarray) -> np.ndarray:
        is_split = lengths_mm > _HOLE_EDGE_MM
        distances_mm = measure_distances_mm(midpoints_mm[is_split])
        is_split[is_split] = np.abs(distances_mm) < 0.6 * lengths_mm[is_split]
        return is_split

    for _ in range(_MAX_SPLIT_COUNT):
        sheet = split_edges(sheet, is_coarse)
    return trim_sheet(sheet, measure_distances_mm(sheet.vertices))


def _build_sheet(
    contour: Contour, depths_mm: np.ndarray, design: Design, holes: list[Hole]
) -> tuple[Mesh, float]:
    """Return the solid where the (V,) `depths_mm` are positive, and its connected fraction."""
    sheet = trim_sheet(contour.mesh, depths_mm)
    if not len(sheet.triangles):
        return sheet, 0.0
    if holes:
        sheet = _cut_holes(sheet, holes)
    largest = sheet.extract_largest_component()
    # Normals that converge in a hollow would cross within the sheet's thickness.
    step_count = round(_NORMAL_STEPS_PER_MM2 * design.face_offset_mm**2)
    directions = contour.mesh.smooth_vertex_values(contour.normals, step_count)
    directions /= dot(directions, contour.normals).clip(0.5)[:, None]
    directions = contour.locator.interpolate(
        directions, contour.locator.find_closest(largest.vertices)
    )
    underside, top = (
        largest.with_vertices(largest.vertices + offset_mm * directions)
        for offset_mm in (design.clearance_mm, design.face_offset_mm)
    )
    is_folded = dot(top.triangle_normals, largest.triangle_normals) < 0
    if (is_folded & (largest.triangle_areas > _MIN_FOLD_MM2)).any():
        raise InputError(
            f"an onlay of thickness_mm {design.effective_min_thickness_mm:g} would fold at "
            f"{format_point(top.triangle_centres[is_folded][0])}; lower it, or the overlap"
        )
    return (
        thicken_sheet(underside, top.vertices - underside.vertices),
        float(largest.triangle_areas.sum() / sheet.triangle_areas.sum()),
    )


def build_onlay(
    contour: Contour,
    preform: ImplantPreform,
    design: Design,
    direction: np.ndarray,
    tabs: list[Tab],
    holes: list[Hole],
) -> Solid:
    depths_mm = _compute_outline_depths_mm(contour, design, tabs)
    lift_mm = design.face_offset_mm + 0.5
    points_mm = contour.mesh.vertices + lift_mm * contour.normals
    grid = preform.create_aligned_grid(direction, points_mm, 2.0, ENVELOPE_SPACING_MM)
    free_mm, swept_mm = (
        interpolate_volume(Volume(space_mm, grid.ijk_to_mm), points_mm)
        for space_mm in contour.envelope.compute_free_space_mm(grid)
    )
    insertable_mm = np.minimum(
        _UNDERCUT_SLOPE * (swept_mm - free_mm.clip(max=lift_mm) + 0.4),
        _UNDERCUT_RADIUS_MM * (contour.normals @ direction - _MIN_DRAFT),
    )
    # The margin keeps the smoothed outline out of the undercuts.
    insertable_mm = contour.mesh.smooth_vertex_values(insertable_mm.clip(-3, 1.5), 4) - 0.3
    areas_mm2 = contour.mesh.vertex_areas * (depths_mm > 0)
    undercut_fraction = float(areas_mm2[insertable_mm < 0].sum() / max(areas_mm2.sum(), 1e-6))
    if should_trim_undercuts(undercut_fraction, design):
        depths_mm = np.minimum(depths_mm, 2 * insertable_mm)
    mesh, connected_fraction = _build_sheet(contour, depths_mm, design, holes)
    return Solid(mesh, undercut_fraction, connected_fraction)
