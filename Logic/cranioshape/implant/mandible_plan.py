"""A mandible's plan: each gap's length and sections, and the restored jaw as one solid."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage, sparse

from cranioshape.completion.reconstruction import Reconstruction
from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.mesh import Mesh, build_orthonormal_frames, compute_norms
from cranioshape.geometry.meshing import extract_isosurface
from cranioshape.geometry.morphology import dilate, erode
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.signed_distance import compute_signed_distance
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.implant.bending import bend_through_points
from cranioshape.implant.guides.plane_cut import (
    SECTION_PIXEL_MM,
    fit_face_normal,
    sample_section_mm,
)
from cranioshape.implant.guides.seat import compute_edge_lengths_mm
from cranioshape.implant.guides.specimen import Face, extract_contact_face
from cranioshape.implant.part import Part
from cranioshape.implant.preform import ImplantPreform
from cranioshape.schema.checks import (
    CheckCode,
    CheckResult,
    evaluate_check,
    require_at_least,
)
from cranioshape.schema.guide_report import GapSummary, SectionSummary
from cranioshape.segmentation.planned_cut import PlannedCut

_SPACING_MM = 0.6
_STEP_BLUR_VOXELS = 0.6
_SEAM_MM = 1.8
_MIN_CONNECTED_FRACTION = 0.95
_MAX_FLAT_RMS_MM = 1.5
_CENTRELINE_STEP_MM = 8.0


@dataclass(frozen=True)
class MandiblePlan:
    restored: Mesh
    """The remaining bone and the missing bone, as one solid on which a plate can be bent."""
    gaps: tuple[GapSummary, ...]
    check_results: list[CheckResult]


def _project_on_cut(face: Face, cut: PlannedCut | None) -> Face | None:
    """Return `face` without its voxel steps, if it lies on a planned cut."""
    if cut is None:
        return None
    sparse_face = face.select(slice(None, None, len(face.points_mm) // 500 + 1))
    depths_mm = cut.compute_depths_mm(sparse_face.points_mm)
    if np.median(np.abs(depths_mm)) > _MAX_FLAT_RMS_MM:
        return None
    normals = cut.compute_normals(sparse_face.points_mm)
    areas_mm2 = sparse_face.areas_mm2 * face.areas_mm2.sum() / sparse_face.areas_mm2.sum()
    return Face(sparse_face.points_mm - depths_mm[:, None] * normals, normals, areas_mm2)


def _measure_section(
    face: Face, bone_occupancy: Volume, cut: PlannedCut | None
) -> tuple[SectionSummary, bool]:
    """Return the stump's section at `face`, and whether that is flat. If not, it is the face."""
    # A stump with no planned cut is measured behind its voxel steps.
    inset_mm = 0.5 + bone_occupancy.grid.spacing_kji_mm.max() / 2
    exact_face = _project_on_cut(face, cut)
    if cut and exact_face:
        face, bone_occupancy, inset_mm = exact_face, cut.intact_occupancy, 0.0
    normal, centre_mm = fit_face_normal(face), np.average(face.points_mm, 0, face.areas_mm2)
    points_mm, area_mm2 = face.points_mm, face.areas_mm2.sum()
    section_mm = sample_section_mm(bone_occupancy, centre_mm - inset_mm * normal, normal, points_mm)
    if cut and exact_face:  # the plane may run on through bone that is not cut
        section_mm = section_mm[cut.interpolate_depths_mm(section_mm) > -_MAX_FLAT_RMS_MM]
    is_flat = bool(len(section_mm) > 2 and np.std(points_mm @ normal) < _MAX_FLAT_RMS_MM)
    if is_flat:
        points_mm, area_mm2 = section_mm + inset_mm * normal, len(section_mm) * SECTION_PIXEL_MM**2
        centre_mm = points_mm.mean(0)
    in_plane_mm = points_mm @ build_orthonormal_frames(normal)[:2].T
    extents_mm = np.ptp(in_plane_mm @ np.linalg.eigh(np.cov(in_plane_mm.T))[1], axis=0)
    # The outermost samples lie inside the outline by up to their spacing.
    width_mm, height_mm = extents_mm + SECTION_PIXEL_MM
    summary = SectionSummary(
        tuple(centre_mm.tolist()),
        tuple(normal.tolist()),
        float(area_mm2),
        float(height_mm),
        float(width_mm),
    )
    return summary, is_flat


def _trace_centreline_mm(surface: Mesh, faces: list[Face]) -> np.ndarray:
    """Return the centres of the rings of `surface` from one face to the other, or to its end."""
    tree, graph = build_kd_tree(surface.vertices), compute_edge_lengths_mm(surface)

    def measure_paths_mm(points_mm: np.ndarray) -> np.ndarray:
        return sparse.csgraph.dijkstra(graph, indices=tree.query(points_mm)[1], min_only=True)

    ends_mm = [np.average(face.points_mm, 0, face.areas_mm2) for face in faces]
    paths_mm = [measure_paths_mm(face.points_mm) for face in faces]
    if len(faces) == 1:
        ends_mm.append(surface.vertices[paths_mm[0].argmax()])
        paths_mm.append(measure_paths_mm(ends_mm[1][None]))
    totals_mm = paths_mm[0] + paths_mm[1]
    step_count = max(round(totals_mm.min() / _CENTRELINE_STEP_MM), 1)
    rings = np.rint(step_count * paths_mm[0] / np.maximum(totals_mm, 1e-6))
    centres_mm = [
        np.average(surface.vertices[rings == ring], 0, surface.vertex_areas[rings == ring])
        for ring in np.unique(rings[(rings > 0) & (rings < step_count)])
    ]
    return np.array([ends_mm[0], *centres_mm, ends_mm[1]])


def measure_gap(surface: Mesh, bone_occupancy: Volume, cut: PlannedCut | None) -> GapSummary:
    """Measure the gap that the closed `surface` of the missing bone fills in `bone_occupancy`."""
    faces = extract_contact_face(surface, bone_occupancy).split_components()
    faces = sorted(faces, key=lambda face: -face.areas_mm2.sum())[:2]
    faces.sort(key=lambda face: face.points_mm[:, 0].mean())
    measured = [_measure_section(face, bone_occupancy, cut) for face in faces]
    if len(faces) == 2 or any(is_flat for _, is_flat in measured):
        line_mm = _trace_centreline_mm(surface, [_project_on_cut(f, cut) or f for f in faces])
    else:  # a notch, which leaves the jaw in one piece and has no section
        measured = []
        axis = np.linalg.eigh(np.cov(surface.vertices.T))[1][:, 2]
        line_mm = np.outer(np.quantile(surface.vertices @ axis, [0, 1]), axis)
    return GapSummary(
        length_mm=float(compute_norms(np.diff(line_mm, axis=0)).sum()),
        chord_mm=float(np.linalg.norm(line_mm[-1] - line_mm[0])),
        sections=tuple(section for section, _ in measured),
    )


def restore_mandible(bone_occupancy: Volume, surfaces: list[Mesh]) -> tuple[Mesh, CheckResult]:
    """Unite the bone with the closed `surfaces`, close the seams, and check the result."""
    mask = Volume(bone_occupancy.array_kji > 0.5, bone_occupancy.ijk_to_mm).crop_to_foreground()
    points_mm = np.concatenate([mask.grid.corners_mm, *(mesh.vertices for mesh in surfaces)])
    union = resample_volume(bone_occupancy, Grid.from_points(points_mm, _SPACING_MM, 6.5))
    radius = round(_SEAM_MM / _SPACING_MM)
    for surface in surfaces:
        box = union.grid.get_bounding_box(surface.vertices, 4.5)
        bone_kji, grid = union.array_kji[box], union.grid.crop(box)
        depths_mm = compute_signed_distance(surface, grid, _SPACING_MM).array_kji
        filled_kji = np.minimum(bone_kji + (0.5 + depths_mm / (2 * _SPACING_MM)), 1)
        is_seam = dilate(bone_kji > 0.5, 2 * radius) & dilate(depths_mm > 0, 2 * radius)
        is_closed = is_seam & erode(dilate(filled_kji > 0.5, radius), radius)
        blurred_kji = ndimage.gaussian_filter(np.maximum(filled_kji, is_closed), 1.0)
        bone_kji[:] = np.where(is_seam, np.maximum(filled_kji, blurred_kji), filled_kji)
    if bone_occupancy.array_kji.dtype == bool:
        # A label map's steps are blurred, and what the blur shrinks is added back.
        blur = _STEP_BLUR_VOXELS * bone_occupancy.grid.spacing_kji_mm.max() / _SPACING_MM
        blurred_kji = ndimage.gaussian_filter(union.array_kji, blur, truncate=3)
        twice_kji = ndimage.gaussian_filter(blurred_kji, blur, truncate=3)
        union = Volume((2 * blurred_kji - twice_kji).clip(0, 1), union.ijk_to_mm)
    shells = extract_isosurface(union).split_components()
    volumes_mm3 = np.array([shell.volume for shell in shells]).clip(0)
    restored = shells[volumes_mm3.argmax()]
    return restored, evaluate_check(
        CheckCode.RESTORED_MANDIBLE_SOLID,
        require_at_least(
            "connected_fraction", volumes_mm3.max() / volumes_mm3.sum(), _MIN_CONNECTED_FRACTION
        ),
        require_at_least("is_closed", restored.is_closed, 1),
    )


def measure_gaps(
    reconstruction: Reconstruction, preforms: list[ImplantPreform]
) -> tuple[GapSummary, ...]:
    """Return the gap that each of `preforms` fills in a mandible. A skull has none."""
    if reconstruction.estimate.anatomy.has_cranial_cavity:
        return ()
    occupancy, cut = reconstruction.bone_occupancy, reconstruction.bone.planned_cut
    return tuple(measure_gap(preform.surface, occupancy, cut) for preform in preforms)


def plan_mandible(reconstruction: Reconstruction, parts: list[Part]) -> MandiblePlan:
    """Measure each part's gap, and restore the jaw with the parts' shapes."""
    # A part has clearance, tabs and holes, which are no bone; only its bending is kept.
    surfaces = [
        bend_through_points(
            part.preform.surface, part.preform, part.host_bone, np.array(part.design.through)
        )
        if part.design.through
        else part.preform.surface
        for part in parts
    ]
    restored, check_result = restore_mandible(reconstruction.bone_occupancy, surfaces)
    gaps = measure_gaps(reconstruction, [part.preform for part in parts])
    return MandiblePlan(restored, gaps, [check_result])
