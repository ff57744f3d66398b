"""A frame around a cone cut. It lies on the bone that remains, and the blade runs inside it."""

from dataclasses import replace

import numpy as np
from scipy import ndimage
from scipy.spatial.distance import cdist

from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.mesh import normalize_vectors
from cranioshape.geometry.signed_distance import interpolate_volume
from cranioshape.implant.guides.cone_cut import ConeCut
from cranioshape.implant.guides.footprint import Footprint, plan_footprint, select_spaced_points
from cranioshape.implant.guides.layout import Layout
from cranioshape.implant.guides.seat import Seat
from cranioshape.implant.guides.site import Site
from cranioshape.implant.guides.specimen import Face
from cranioshape.schema.guide_settings import GuideSettings

_WIDTH_MM = 12.0
# The plate rises by this much along the cut, within this distance of it.
_LIP_HEIGHT_MM, _LIP_WIDTH_MM = 2.0, 3.0
_OVERHANG_MM = 7.0
_MAX_PAD_COUNT = 6
_STRUT_RADIUS_MM, _MAX_STRUT_RISE_MM = 2.5, 8.0
_STRUT_END_SPACING_MM, _MAX_STRUT_TRIAL_COUNT = 5.0, 60
_OUTLINE_PER_SCREW_MM, _SCREW_COUNT_RANGE = 60.0, (3, 6)
_SCREW_HEAD_MM = 5.5


def _route_strut_mm(seat: Seat, cut: ConeCut, ends_mm: np.ndarray) -> np.ndarray:
    """Return the middle line of an arch between two points, over the bone and outside the cut."""
    length_mm = np.linalg.norm(ends_mm[1] - ends_mm[0])
    fractions = np.linspace(0, 1, int(2 * length_mm) + 3)[:, None]
    line_mm = ends_mm[0] + fractions * (ends_mm[1] - ends_mm[0])
    line_mm += np.sin(np.pi * fractions) * min(length_mm / 4, _MAX_STRUT_RISE_MM) * seat.lift_axis
    for _ in range(30):
        depths_mm = cut.compute_depths_mm(line_mm)
        gradients = [cut.compute_depths_mm(line_mm + step) - depths_mm for step in np.eye(3)]
        intrusions_mm = (depths_mm + _STRUT_RADIUS_MM + 0.5).clip(0, 2)
        line_mm -= intrusions_mm[:, None] * normalize_vectors(np.transpose(gradients))
        sags_mm = (_STRUT_RADIUS_MM - interpolate_volume(seat.heights_mm, line_mm)).clip(0, 1)
        line_mm += sags_mm[:, None] * seat.lift_axis
        line_mm[[0, -1]] = ends_mm
        line_mm[1:-1] = ndimage.gaussian_filter1d(line_mm, 1.5, 0, mode="nearest")[1:-1]
    return np.linspace(line_mm[:-1], line_mm[1:], 4, endpoint=False).reshape(-1, 3)


def _join_pads(
    seat: Seat, cut: ConeCut, footprint: Footprint, site: Site
) -> tuple[Footprint, np.ndarray]:
    """Join pads by the shortest struts that cross no eye.

    Returns:
        The pads that could be joined, and (N, 3) points on the struts' middle lines.
    """
    surface, labels = seat.surface, footprint.pad_labels.copy()
    # A strut starts well inside a pad, or as far inside as a narrow pad allows.
    cores = surface.smooth_vertex_values(footprint.is_covered.astype(float), 12)
    for label in range(labels.max() + 1):
        labels[(labels == label) & (cores < 0.8 * cores[labels == label].max())] = -1
    indices = np.flatnonzero(labels >= 0)
    indices = indices[select_spaced_points(surface.vertices[indices], _STRUT_END_SPACING_MM)]
    tops_mm = (surface.vertices + _STRUT_RADIUS_MM * surface.vertex_normals)[indices]
    labels, joined_labels, lines_mm = labels[indices], [0], [np.zeros((0, 3))]
    while len(loose := np.flatnonzero(labels > 0)):
        joined = np.flatnonzero(labels == 0)
        lengths_mm = cdist(tops_mm[joined], tops_mm[loose])
        for pair in lengths_mm.argsort(None)[:_MAX_STRUT_TRIAL_COUNT]:
            start, stop = joined[pair // len(loose)], loose[pair % len(loose)]
            line_mm = _route_strut_mm(seat, cut, tops_mm[[start, stop]])
            if not site.is_near_eye(line_mm, _STRUT_RADIUS_MM).any():
                break
        else:
            break
        lines_mm.append(line_mm)
        joined_labels.append(labels[stop])
        labels[labels == labels[stop]] = 0
    pad_labels = np.where(np.isin(footprint.pad_labels, joined_labels), footprint.pad_labels, -1)
    return replace(footprint, pad_labels=pad_labels), np.concatenate(lines_mm)


def lay_out_frame(
    seat: Seat,
    cut: ConeCut,
    face: Face,
    is_free: np.ndarray,
    site: Site,
    settings: GuideSettings,
    target_play_mm: float,
) -> Layout:
    """Lay a frame along the parts of `face` that lie in the cone's wall.

    Args:
        is_free: (V,) the seat's vertices on which this guide may rest.
    """
    vertices = seat.surface.vertices
    depths_mm = cut.compute_depths_mm(vertices)
    wall_mm = face.points_mm[np.abs(cut.compute_depths_mm(face.points_mm)) < 0.5]
    from_wall_mm = build_kd_tree(wall_mm).query(vertices, distance_upper_bound=_WIDTH_MM)[0]
    is_beside = is_free & np.isfinite(from_wall_mm)
    is_outside = is_free & (depths_mm < 0)
    footprint = plan_footprint(
        seat,
        is_beside & is_outside,
        is_outside,
        settings.max_arm_mm,
        _MAX_PAD_COUNT,
        target_play_mm,
    )
    footprint, struts_mm = _join_pads(seat, cut, footprint, site)
    # The plate overhangs the cut, so that a leaning wall still has its whole height.
    from_footprint_mm = seat.measure_path_lengths_mm(footprint.is_covered, is_free, _OVERHANG_MM)[0]
    is_overhang = np.isfinite(from_footprint_mm) & (depths_mm >= 0)
    lip_fractions = (depths_mm / 2 + _LIP_WIDTH_MM / 2 + 1).clip(0, 1)
    strut_tree = build_kd_tree(struts_mm)

    def compute_strut_depths_mm(points_mm: np.ndarray) -> np.ndarray:
        distances_mm = strut_tree.query(points_mm, distance_upper_bound=2 * _STRUT_RADIUS_MM)[0]
        return (_STRUT_RADIUS_MM - distances_mm).clip(-_STRUT_RADIUS_MM)

    outline_mm = seat.surface.vertex_areas[is_beside & is_outside].sum() / _WIDTH_MM
    return Layout(
        footprint=footprint,
        is_plate=footprint.is_covered | is_overhang,
        plate_heights_mm=settings.thickness_mm + _LIP_HEIGHT_MM * lip_fractions,
        is_screw_site=footprint.is_covered & (depths_mm < -_SCREW_HEAD_MM - settings.screw_mm / 2),
        screw_count=int(np.clip(outline_mm // _OUTLINE_PER_SCREW_MM, *_SCREW_COUNT_RANGE)),
        addition_mm=struts_mm,
        compute_addition_depths_mm=compute_strut_depths_mm,
        compute_blade_depths_mm=cut.compute_depths_mm,
        max_spacing_mm=np.inf,
    )
