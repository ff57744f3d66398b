"""Places screws evenly around a defect, where the bone is thick enough."""

import numpy as np
from scipy.spatial.distance import cdist

from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.mesh import build_orthonormal_frames, normalize_vectors
from cranioshape.implant.contour import Contour
from cranioshape.implant.features import SCREW_MARGIN_MM, TAB_ROOT_MM, Hole, Tab, find_bone_entry_mm
from cranioshape.implant.preform import ImplantPreform
from cranioshape.schema.settings import Design

_OUTLINE_PER_SCREW_MM, _MIN_SCREW_COUNT = 45.0, 4
_MIN_EDGE_DISTANCE_MM = 4.0
_CANDIDATE_BAND_MM = 1.2
# Beyond the screw's radius, the bone must have its thickness this far around.
_BONE_MARGIN_MM = 1.0
_MIN_METAL_DISTANCE_MM = 4.0
_MIN_AXIS_COSINE = 0.12
_MIN_SCREW_DISTANCE_MM = 7.0
_RELAXATION_COUNT = 30


def get_screw_offset_mm(design: Design) -> float:
    """Return the distance of automatic screws from the outline."""
    radius_mm = design.screw_mm / 2
    return max(
        radius_mm + _MIN_EDGE_DISTANCE_MM,
        design.effective_overlap_mm - radius_mm - SCREW_MARGIN_MM - _CANDIDATE_BAND_MM / 2,
    )


def get_screw_count(contour: Contour, design: Design) -> int:
    default_count = round(contour.outline_length_mm / _OUTLINE_PER_SCREW_MM)
    return design.screw_count or max(default_count, _MIN_SCREW_COUNT)


def _find_candidates(
    preform: ImplantPreform, contour: Contour, design: Design, insertion_axis: np.ndarray
) -> np.ndarray:
    """Return the vertices of the contour at which a screw would hold and could be reached."""
    host_bone, radius_mm = contour.envelope.host_bone, design.screw_mm / 2
    indices = np.flatnonzero(
        (np.abs(contour.offsets_mm - get_screw_offset_mm(design)) < _CANDIDATE_BAND_MM / 2)
        & (contour.margins_mm > radius_mm + 1)
    )
    points_mm, normals = contour.mesh.vertices[indices], contour.normals[indices]
    # The part around a screw must not be trimmed as an undercut.
    steep = build_kd_tree(
        contour.mesh.vertices[contour.normals @ insertion_axis < _MIN_AXIS_COSINE]
    )
    is_eligible = np.isinf(
        steep.query(points_mm, distance_upper_bound=radius_mm + SCREW_MARGIN_MM)[0]
    )
    is_eligible &= preform.measure_room_mm(points_mm) > radius_mm + SCREW_MARGIN_MM
    if preform.site:
        is_eligible &= ~preform.site.is_unsafe_for_screw(points_mm)
        is_eligible &= ~preform.site.is_near_eye(points_mm, radius_mm)
    for obstacle_mm in preform.obstacles_mm:
        distances_mm = build_kd_tree(obstacle_mm).query(
            points_mm, distance_upper_bound=radius_mm + _MIN_METAL_DISTANCE_MM
        )[0]
        is_eligible &= np.isinf(distances_mm)
    tangents = build_orthonormal_frames(normals)[:, :2]
    for step in ((0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)):
        directions = np.array(step) @ tangents
        outside_mm = points_mm + (radius_mm + SCREW_MARGIN_MM + 1) * directions + 2.5 * normals
        is_eligible &= ~host_bone.is_blocked(outside_mm, insertion_axis)
        probes_mm = points_mm + (radius_mm + _BONE_MARGIN_MM) * directions
        thickness_mm = host_bone.measure_thickness_mm(probes_mm[is_eligible], normals[is_eligible])
        is_eligible[is_eligible] = thickness_mm > design.min_screw_bone_mm + 0.1
    return indices[is_eligible]


def _select_evenly(candidates_mm: np.ndarray, fixed_mm: np.ndarray, count: int) -> list[int]:
    """Return the indices of up to `count` candidates, which repel each other and `fixed_mm`."""
    distances_mm = cdist(candidates_mm, np.r_[candidates_mm, fixed_mm])
    energies = np.where(distances_mm < _MIN_SCREW_DISTANCE_MM, np.inf, (distances_mm + 1e-6) ** -3)
    fixed = list(range(len(candidates_mm), energies.shape[1]))
    selected: list[int] = []
    while len(selected) < count:
        totals = energies[:, selected + fixed].sum(1)
        if not np.isfinite(totals).any():
            break
        selected.append(int(totals.argmin()))
    for _ in range(_RELAXATION_COUNT * len(selected)):
        others = selected[1:]
        selected = [*others, int(energies[:, others + fixed].sum(1).argmin())]
    return selected


def place_screws(
    preform: ImplantPreform,
    contour: Contour,
    design: Design,
    insertion_axis: np.ndarray,
    existing_holes: list[Hole],
) -> list[Tab]:
    """Return a tab for each screw. There are fewer than requested if the bone has no room."""
    indices = _find_candidates(preform, contour, design, insertion_axis)
    fixed_mm = np.array([hole.entry_mm for hole in existing_holes]).reshape(-1, 3)
    selected = _select_evenly(
        contour.mesh.vertices[indices], fixed_mm, get_screw_count(contour, design)
    )
    tabs = []
    for index in indices[selected]:
        point_mm, normal = contour.mesh.vertices[index], contour.normals[index]
        edge_mm = contour.outline.data[contour.outline.query(point_mm)[1]]
        root_mm = edge_mm + TAB_ROOT_MM * normalize_vectors(edge_mm - point_mm)
        entry_mm = find_bone_entry_mm(contour.envelope.host_bone, point_mm, normal, 4.0)
        tabs.append(Tab.create(preform, root_mm, entry_mm, normal, design.screw_mm))
    return tabs
