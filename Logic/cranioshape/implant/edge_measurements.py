"""Measures the final mesh's wall, overlap, screws and reshaping, against the bone and the cut."""

from dataclasses import dataclass

import numpy as np

from cranioshape.geometry.closest_points import SurfaceLocator, build_kd_tree
from cranioshape.geometry.mesh import dot, normalize_vectors
from cranioshape.geometry.signed_distance import interpolate_volume
from cranioshape.implant.contour import Contour
from cranioshape.implant.part import Part
from cranioshape.implant.reshaping import compute_reshaping_mm
from cranioshape.schema.settings import INLAY, ONLAY

_MAX_POINT_COUNT = 3000
# Nearer to either face, the edge is rounded.
_MIN_WALL_DEPTH_MM = 0.7
_MIN_WALL_POINT_COUNT = 30
_MAX_SEAT_GAP_MM = 0.7
_OUTLINE_STEP = 12
_MIN_PEAK_FRACTION = 0.8


@dataclass(frozen=True)
class ScrewMeasurement:
    position_mm: np.ndarray
    """Where the screw enters the bone, in LPS."""
    direction: np.ndarray
    """The outward unit vector along it."""
    bone_thickness_mm: float
    """Of the first layer of bone, along the screw."""


@dataclass(frozen=True)
class EdgeMeasurements:
    spacing_mm: float
    """The scan's coarsest spacing at the defect."""
    wall_spacing_mm: float
    """The mean spacing across the wall of an existing defect."""
    min_gap_mm: float
    """The 1st percentile of the distance to the bone, of the vertices that are near it."""
    wall_wander_mm: float | None
    """The 95th percentile of the wall's deviation from a planned cut plus the clearance."""
    seated_fraction: float | None
    """The fraction of the outline at which a lip or an onlay rests on bone."""
    overlap_mm: float | None
    """The median distance over which it does."""
    screws: tuple[ScrewMeasurement, ...]
    max_screw_distance_mm: float | None
    """From the outline to the nearest screw, if screws are placed automatically."""
    flattening_mm: float | None
    temple_mm: float | None


def _decimate(indices: np.ndarray, density: int = 1) -> np.ndarray:
    return indices[:: len(indices) // (density * _MAX_POINT_COUNT) + 1]


def _measure_wander_mm(part: Part, near_rim: SurfaceLocator | None) -> float | None:
    """Leave out the wall that is trimmed to pass an undercut, and that of an unplanned rim."""
    envelope, preform, design = part.envelope, part.preform, part.design
    if not near_rim or not len(envelope.rim.cut_points_mm) or design.edge == ONLAY:
        return None
    gap_mm = preform.compute_corner_gap_mm(design.clearance_mm)
    points_mm = envelope.rim.cut_points_mm + gap_mm * envelope.rim.cut_normals
    shape_mm = interpolate_volume(preform.signed_distance_mm, points_mm)
    is_wall = shape_mm > min(_MIN_WALL_DEPTH_MM, np.quantile(shape_mm, 0.75))
    if design.thickness_mm:
        depths_mm = interpolate_volume(preform.face_distance_fields_mm[0], points_mm)
        is_wall &= depths_mm < design.thickness_mm - _MIN_WALL_DEPTH_MM
    points_mm = points_mm[is_wall & envelope.is_beside_cut(points_mm)]
    if part.undercuts_removed:
        distances_mm = envelope.measure_path_distances_mm(points_mm, part.insertion_axis)
        points_mm = points_mm[distances_mm > gap_mm - 0.1]
    if len(points_mm) < _MIN_WALL_POINT_COUNT:
        return None
    return float(np.quantile(near_rim.find_closest(points_mm).distances, 0.95))


def _measure_seat(part: Part, contour: Contour, near_indices: np.ndarray) -> tuple[float, float]:
    """Return the fraction of the outline at which the part lies on bone, and its overlap."""
    points_mm, normals = part.mesh.vertices[near_indices], part.mesh.vertex_normals[near_indices]
    _, offsets_mm, nearest = contour.locate_points(points_mm)
    is_seat = (offsets_mm > 0.5) & (dot(normals, contour.normals[nearest]) < -0.3)
    points_mm, offsets_mm = points_mm[is_seat], offsets_mm[is_seat]
    max_gap_mm = part.design.clearance_mm + _MAX_SEAT_GAP_MM + part.preform.voxel_size_mm / 2
    steps_mm = np.linspace(0, max_gap_mm, 4)[1:, None] * contour.normals[nearest[is_seat], None]
    is_seat = part.host_bone.contains(points_mm[:, None] - steps_mm).any(1)
    if not is_seat.any():
        return 0.0, 0.0
    points_mm, offsets_mm = points_mm[is_seat], offsets_mm[is_seat]
    stations_mm = contour.outline.data[::_OUTLINE_STEP]
    distances_mm = build_kd_tree(points_mm).query(stations_mm)[0]
    overlaps_mm = np.zeros(len(stations_mm))
    np.maximum.at(overlaps_mm, build_kd_tree(stations_mm).query(points_mm)[1], offsets_mm)
    return (
        float(np.mean(distances_mm < part.design.effective_overlap_mm + max_gap_mm)),
        float(np.median(overlaps_mm[overlaps_mm > 0])),
    )


def _measure_reshaping_mm(part: Part, face_points_mm: np.ndarray) -> list[float | None]:
    """Return how far the final outer face is lowered and raised from the estimate's, at most."""
    design, (tree, normals) = part.design, part.preform.face
    if design.through or not (design.flatten_mm or design.temple_mm):
        return [None, None]
    indices = _decimate(np.arange(tree.n))
    face_mm = tree.data[indices] + design.face_offset_mm * normals[indices]
    shifts_mm = compute_reshaping_mm(part.preform, design, face_mm)
    final_tree, amounts_mm = build_kd_tree(face_points_mm), list[float | None]()
    for shift_mm, other_mm, set_mm in zip(
        shifts_mm, shifts_mm[::-1], (design.flatten_mm, design.temple_mm), strict=True
    ):
        if not set_mm:
            amounts_mm.append(None)
            continue
        lengths_mm = np.linalg.norm(shift_mm, axis=1)
        is_peak = lengths_mm > _MIN_PEAK_FRACTION * lengths_mm.max()
        starts_mm, directions = (face_mm + other_mm)[is_peak], normalize_vectors(shift_mm[is_peak])
        # Intersect each line with the plane through the final face's nearest points.
        neighbours_mm = face_points_mm[
            final_tree.query(starts_mm + shift_mm[is_peak], min(8, final_tree.n))[1]
        ].reshape(len(starts_mm), -1, 3)
        centres_mm = neighbours_mm.mean(1)
        planes = np.linalg.svd(neighbours_mm - centres_mm[:, None])[2][:, 2]
        travel_mm = dot(centres_mm - starts_mm, planes) / dot(directions, planes)
        amounts_mm.append(float(np.median(travel_mm + set_mm - lengths_mm[is_peak])))
    return amounts_mm


def measure_edge(
    part: Part,
    bone_distances_mm: np.ndarray,
    face_points_mm: np.ndarray,
    near_rim: SurfaceLocator | None,
) -> EdgeMeasurements:
    """Measure `part`.

    Args:
        bone_distances_mm: (V,) from its vertices.
        face_points_mm: (N, 3) on its outer face.
        near_rim: Its surface near the bone, if it has any.
    """
    design, host_bone, contour = part.design, part.host_bone, part.contour
    near_indices = np.flatnonzero(bone_distances_mm < design.clearance_mm + 2)
    gaps_mm = bone_distances_mm[near_indices] if len(near_indices) else bone_distances_mm
    seated_fraction = overlap_mm = max_screw_distance_mm = None
    if contour and design.edge != INLAY:
        seated_fraction, overlap_mm = _measure_seat(part, contour, _decimate(near_indices, 4))
    entries_mm = np.array([screw.entry_mm for screw in part.bone_screws]).reshape(-1, 3)
    axes = np.array([screw.outward_normal for screw in part.bone_screws]).reshape(-1, 3)
    thickness_mm = host_bone.measure_thickness_mm(entries_mm, axes).tolist()
    if contour and design.auto_screws:
        screws_mm = np.array([screw.entry_mm for screw in part.screw_holes]).reshape(-1, 3)
        max_screw_distance_mm = float(build_kd_tree(screws_mm).query(contour.outline.data)[0].max())
    return EdgeMeasurements(
        part.preform.scan_spacing_mm,
        part.preform.wall_spacing_mm,
        float(np.quantile(gaps_mm, 0.01)),
        _measure_wander_mm(part, near_rim),
        seated_fraction,
        overlap_mm,
        tuple(map(ScrewMeasurement, entries_mm, axes, thickness_mm)),
        max_screw_distance_mm,
        *_measure_reshaping_mm(part, face_points_mm),
    )
