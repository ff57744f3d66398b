"""A flat cut across a bone, such as each end of a mandible's segment."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.mesh import build_orthonormal_frames
from cranioshape.geometry.signed_distance import interpolate_volume
from cranioshape.geometry.volume import Volume
from cranioshape.implant.guides.specimen import (
    MAX_EXCESS_MM,
    Face,
    Specimen,
    evaluate_on_grid,
    measure_mask_distances_mm,
)
from cranioshape.segmentation.cut_shapes import CutPlane

SECTION_PIXEL_MM = 0.5
_SECTION_RADIUS_MM = 55.0
_MIN_FACE_COHERENCE = 0.6
_BLADE_ANGLES_RAD = np.radians(np.arange(0, 360, 20))
_OVERSIZE_MM, _OTHER_BONE_GAP_MM = 3.0, 2.0


@dataclass(frozen=True)
class PlaneCut:
    normal: np.ndarray
    """Points into the resected piece."""
    section_mm: np.ndarray
    """(N, 3) points of the plane inside the bone, `SECTION_PIXEL_MM` apart."""

    @property
    def centre_mm(self) -> np.ndarray:
        return self.section_mm.mean(0)

    def compute_depths_mm(self, points_mm: np.ndarray) -> np.ndarray:
        """Return the signed distances of (N, 3) points from the plane, positive in the piece."""
        return (points_mm - self.centre_mm) @ self.normal

    def list_blade_directions(self, points_mm: np.ndarray) -> list[np.ndarray]:
        """Return (N, 3) arrays of the directions in the plane, any of which a blade may take."""
        first, second, _ = build_orthonormal_frames(self.normal)
        return [
            np.broadcast_to(np.cos(angle) * first + np.sin(angle) * second, points_mm.shape)
            for angle in _BLADE_ANGLES_RAD
        ]


def fit_face_normal(face: Face) -> np.ndarray:
    """Return the normal of the least-squares plane of `face`, on the side of its own normals."""
    normal = np.linalg.eigh(np.cov(face.points_mm.T, aweights=face.areas_mm2))[1][:, 0]
    return normal * np.copysign(1, face.areas_mm2 @ face.normals @ normal)


def sample_section_mm(
    occupancy: Volume, origin_mm: np.ndarray, normal: np.ndarray, near_mm: np.ndarray
) -> np.ndarray:
    """Return a lattice over the bone's sections in a plane that lie over the points `near_mm`."""
    steps_mm = np.arange(-_SECTION_RADIUS_MM, _SECTION_RADIUS_MM, SECTION_PIXEL_MM)
    axes = build_orthonormal_frames(normal)[:2]
    points_mm = origin_mm + np.stack(np.meshgrid(steps_mm, steps_mm, indexing="ij"), -1) @ axes
    labels = ndimage.label(interpolate_volume(occupancy, points_mm) > 0.5)[0]
    pixels = np.rint(((near_mm - origin_mm) @ axes.T + _SECTION_RADIUS_MM) / SECTION_PIXEL_MM)
    near_labels = labels[*pixels.astype(int).clip(0, len(steps_mm) - 1).T]
    return points_mm[np.isin(labels, near_labels[near_labels > 0])]


def _create_plane_cut(
    intact: Volume, face: Face, origin_mm: np.ndarray, normal: np.ndarray
) -> PlaneCut | None:
    """Return the plane's section at `face`, or None if that is empty or too large for a slot."""
    centre_mm = np.average(face.points_mm, 0, face.areas_mm2)
    centre_mm += ((origin_mm - centre_mm) @ normal) * normal
    section_mm = sample_section_mm(intact, centre_mm, normal, face.points_mm)
    radius_mm = np.linalg.norm(section_mm - centre_mm, axis=1).max(initial=0)
    return PlaneCut(normal, section_mm) if 0 < radius_mm < _SECTION_RADIUS_MM - 1 else None


def _fit_plane_cut(intact: Volume, specimen: Specimen, face: Face) -> PlaneCut | None:
    """Return the plane just behind `face`, or None if it cuts bone far from the specimen."""
    normal = fit_face_normal(face)
    heights_mm = face.points_mm @ normal
    coherence = np.average(face.normals @ normal, weights=face.areas_mm2)
    if coherence < _MIN_FACE_COHERENCE or np.ptp(heights_mm) > MAX_EXCESS_MM:
        return None
    cut = _create_plane_cut(intact, face, np.quantile(heights_mm, 0.005) * normal, normal)
    if cut is None:
        return None
    distances_mm = build_kd_tree(specimen.surface.vertices).query(cut.section_mm[::7])[0]
    return cut if distances_mm.max() < MAX_EXCESS_MM else None


def fit_plane_cuts(
    specimen: Specimen, intact: Volume, stated_planes: Sequence[CutPlane]
) -> list[PlaneCut]:
    """Return the one or two planes that free `specimen`, or none if it needs another cut.

    Args:
        stated_planes: The user's planes, which are kept as they are.
    """
    face = specimen.face
    if stated_planes:
        nearest = np.argmin(
            [build_kd_tree(plane.section_mm).query(face.points_mm)[0] for plane in stated_planes], 0
        )
        cuts = [
            _create_plane_cut(intact, face.select(nearest == index), plane.origin_mm, plane.normal)
            for index, plane in enumerate(stated_planes)
            if index in nearest
        ]
    elif len(faces := face.split_components()) <= 2:
        cuts = [_fit_plane_cut(intact, specimen, end) for end in faces]
    else:
        return []
    return sorted(filter(None, cuts), key=lambda cut: cut.centre_mm[0]) if all(cuts) else []


def compute_segment_hole_mm(specimen: Specimen, cuts: list[PlaneCut]) -> np.ndarray:
    """Return the signed distance of the hole on the specimen's grid, positive inside."""
    grid = specimen.occupancy.grid
    limits_mm, is_removed = [], specimen.is_bone & (specimen.depths_mm > 0)
    for cut in cuts:
        depths_mm = evaluate_on_grid(cut.compute_depths_mm, grid, 4.0)
        is_section = np.zeros(grid.shape_kji, bool)
        is_section[*grid.find_voxel_indices(cut.section_mm).T] = True
        from_section_mm = measure_mask_distances_mm(is_section, grid)
        is_removed |= (
            specimen.is_bone
            & (depths_mm > 0)
            & (from_section_mm < MAX_EXCESS_MM)
            & (specimen.depths_mm > -MAX_EXCESS_MM)
        )
        # A plane counts only near its own section, as it may cross the jaw's other side too.
        limits_mm.append(np.maximum(depths_mm, from_section_mm - MAX_EXCESS_MM))
    between_mm = np.minimum.reduce(limits_mm)
    # The hole is a little larger than the piece, but spares other bone beside it.
    labels_kji = ndimage.label(specimen.is_bone & (between_mm > 0))[0]
    is_other = ~np.isin(labels_kji, [0, *np.unique(labels_kji[is_removed])])
    envelope_mm = np.minimum(
        _OVERSIZE_MM - measure_mask_distances_mm(is_removed, grid),
        measure_mask_distances_mm(is_other, grid) - _OTHER_BONE_GAP_MM,
    )
    return np.minimum(between_mm, np.maximum(envelope_mm, specimen.depths_mm))
