"""A saddle across a plane cut, with a slotted block that holds the blade in the plane."""

import numpy as np

from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.mesh import normalize_vectors
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.implant.guides.footprint import plan_footprint
from cranioshape.implant.guides.layout import Layout
from cranioshape.implant.guides.plane_cut import PlaneCut
from cranioshape.implant.guides.seat import Seat
from cranioshape.implant.guides.site import Site
from cranioshape.schema.guide_settings import GuideSettings

SLOT_PLAY_MM = 0.1
"""By how much a slot is wider than the kerf."""
# The saddle is short on the resected side, where a tumour may cover the bone.
_KEPT_LENGTH_MM, _RESECTED_LENGTH_MM = 20.0, 6.0
_BLOCK_HEIGHT_MM, _CHEEK_MM = 8.0, 3.5
# The slot passes the bone's border by this much, before the bridge that joins the two cheeks.
_OVERRUN_MM = 2.0
_BRIDGE_DEPTH_MM = 4.0
_NEIGHBOURHOOD_MM, _RADIAL_PRIOR_MM2 = 16.0, 12.0
_WRAP_TILT, _LEANS = 0.6, (0.0, 0.5, 1.0)
_SCREW_HEAD_MM = 2.0


def list_slot_axes(
    intact: Volume, cut: PlaneCut, interior_point_mm: np.ndarray, site: Site
) -> list[np.ndarray]:
    """Return lift axes to try: the outward normal at `cut`, tilted around the bone's border.

    The later ones also lean towards the remaining bone, so that an arm can follow its curve.
    """
    centre_mm = cut.centre_mm
    nearby = resample_volume(intact, Grid.from_points(centre_mm[None], 1.0, _NEIGHBOURHOOD_MM))
    offsets_mm = Volume(nearby.array_kji > 0.5, nearby.ijk_to_mm).get_foreground_points_mm()
    offsets_mm = np.r_[offsets_mm, cut.section_mm[::8]] - centre_mm
    offsets_mm = offsets_mm[np.linalg.norm(offsets_mm, axis=1) < _NEIGHBOURHOOD_MM]
    # A round bone, such as the condyle's neck, has no flat side, so the radial direction decides.
    radial = normalize_vectors(centre_mm - interior_point_mm)
    moments_mm2 = np.cov(offsets_mm.T) - _RADIAL_PRIOR_MM2 * np.outer(radial, radial)
    outward_normal = np.linalg.eigh(moments_mm2)[1][:, 0]
    outward_normal *= np.copysign(1, outward_normal @ radial)
    across = np.cross(cut.normal, outward_normal)
    tilt = _WRAP_TILT * np.sign(across @ site.wrap_direction)
    axis = outward_normal + tilt * across
    return [normalize_vectors(axis - lean * cut.normal) for lean in _LEANS]


def lay_out_slot(
    seat: Seat,
    cut: PlaneCut,
    is_free: np.ndarray,
    site: Site,
    settings: GuideSettings,
    target_play_mm: float,
) -> Layout:
    """Lay a saddle across `cut`, with a slot that spans the bone's section.

    Args:
        is_free: (V,) the seat's vertices on which this guide may rest.
    """
    vertices, section_mm = seat.surface.vertices, cut.section_mm
    depths_mm, tree = cut.compute_depths_mm(vertices), build_kd_tree(section_mm[::3])
    from_section_mm = tree.query(vertices, distance_upper_bound=_KEPT_LENGTH_MM)[0]
    is_band = is_free & np.isfinite(from_section_mm) & (depths_mm < _RESECTED_LENGTH_MM)
    footprint = plan_footprint(
        seat, is_band, is_free & (depths_mm < -2), settings.max_arm_mm, 1, target_play_mm
    )

    across = normalize_vectors(np.cross(cut.normal, seat.lift_axis))
    forward = np.cross(across, cut.normal)
    ends_mm = section_mm[[(section_mm @ across).argmin(), (section_mm @ across).argmax()]]
    # The slot spans the section, seen along the normal of its longest chord.
    span = np.linalg.eigh(np.cov(section_mm.T))[1][:, 2]
    span = across if abs(span @ across) < 0.5 else span
    start_mm, stop_mm = (section_mm @ span).min(), (section_mm @ span).max()
    half_slot_mm = (settings.kerf_mm + SLOT_PLAY_MM) / 2

    def measure_from_slot_mm(points_mm: np.ndarray) -> np.ndarray:
        return np.abs(cut.compute_depths_mm(points_mm) - settings.kerf_mm / 2) - half_slot_mm

    def compute_block_depths_mm(points_mm: np.ndarray) -> np.ndarray:
        block_mm = _CHEEK_MM - measure_from_slot_mm(points_mm)
        is_near = block_mm > -3
        near_mm = points_mm[is_near]
        in_plane_mm = near_mm - cut.compute_depths_mm(near_mm)[:, None] * cut.normal
        back_mm = np.interp(near_mm @ across, ends_mm @ across, ends_mm @ forward)
        block_mm[is_near] = np.minimum.reduce([
            block_mm[is_near],
            _BLOCK_HEIGHT_MM - tree.query(in_plane_mm, distance_upper_bound=12)[0],
            near_mm @ forward - back_mm + _BRIDGE_DEPTH_MM,
            1 - 2.0 * site.is_dental(near_mm),
        ])  # fmt: skip
        return block_mm.clip(-3)

    def compute_slot_depths_mm(points_mm: np.ndarray) -> np.ndarray:
        positions_mm = points_mm @ span
        lengthwise_mm = np.minimum(positions_mm - start_mm, stop_mm - positions_mm) + _OVERRUN_MM
        return np.minimum(-measure_from_slot_mm(points_mm), lengthwise_mm)

    from_cut_mm = _CHEEK_MM + _SCREW_HEAD_MM + settings.screw_mm / 2
    return Layout(
        footprint=footprint,
        is_plate=footprint.is_covered,
        plate_heights_mm=np.full(len(vertices), settings.thickness_mm),
        is_screw_site=footprint.is_covered & (depths_mm < -from_cut_mm),
        screw_count=2,
        addition_mm=(ends_mm[:, None] + _BLOCK_HEIGHT_MM * np.r_[np.eye(3), -np.eye(3)]).reshape(
            -1, 3
        ),
        compute_addition_depths_mm=compute_block_depths_mm,
        compute_blade_depths_mm=compute_slot_depths_mm,
        max_spacing_mm=0.7 * half_slot_mm,
    )
