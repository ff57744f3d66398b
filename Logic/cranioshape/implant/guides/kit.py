"""Builds a guide for each cut of a plan, and the resected pieces, and checks them."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from cranioshape.completion.reconstruction import Reconstruction
from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.mesh import Mesh, concatenate_meshes, normalize_vectors
from cranioshape.geometry.signed_distance import interpolate_volume
from cranioshape.geometry.volume import Volume
from cranioshape.implant.dental_arch import ArchProfile
from cranioshape.implant.guides.checks import check_guide, measure_guide
from cranioshape.implant.guides.cone_cut import ConeCut
from cranioshape.implant.guides.frame import lay_out_frame
from cranioshape.implant.guides.play import MAX_PLAY_MM
from cranioshape.implant.guides.saw_plan import Resection, SawCut, SawPlan
from cranioshape.implant.guides.seat import Seat
from cranioshape.implant.guides.site import MandibleSite, Site, SkullSite
from cranioshape.implant.guides.slot import lay_out_slot, list_slot_axes
from cranioshape.implant.guides.solid import Guide, build_guide
from cranioshape.implant.guides.specimen import Face, extract_bone_inside
from cranioshape.schema.checks import (
    CheckCode,
    CheckResult,
    evaluate_check,
    require_at_most,
    select_failed,
)
from cranioshape.schema.guide_report import GuideSummary, ResectionSummary
from cranioshape.schema.guide_settings import GuideSettings

# The seat extends this far past the cut, besides the arms.
_SEAT_MARGIN_MM = 24.0
_GUIDE_GAP_MM = 3.0
# The final mesh touches less than its footprint, so arms aim under the limit, and then further.
_TARGET_PLAYS_MM = (0.8 * MAX_PLAY_MM, 0.5 * MAX_PLAY_MM)
_MAX_RESIDUE_MM = 0.6
# A flat cut past a round tumour takes about 3 mm.
_MAX_MEAN_EXCESS_MM = 4.0
_MIN_PIECE_MM3 = 20.0


@dataclass(frozen=True)
class GuideKit:
    guides: list[Guide]
    resected_pieces: list[Mesh]
    summary: ResectionSummary
    check_results: list[CheckResult]

    @property
    def meshes(self) -> list[Mesh]:
        return [guide.mesh for guide in self.guides]


def _extract_piece(resection: Resection, kerf_mm: float) -> Mesh:
    """Return the bone that comes out: the hole's content, less the kerf along the saw's cuts."""
    occupancy, depths_mm = resection.specimen.occupancy, resection.hole_mm.array_kji.copy()
    band = Volume((depths_mm > -1.5) & (depths_mm < kerf_mm + 1.5), occupancy.ijk_to_mm)
    points_mm, band_mm = band.get_foreground_points_mm(), depths_mm[band.array_kji]
    for cut in resection.cuts:
        wall_mm = cut.compute_depths_mm(points_mm)
        band_mm = np.where(wall_mm > -2, np.minimum(band_mm, wall_mm - kerf_mm), band_mm)
    depths_mm[band.array_kji] = band_mm
    surface = extract_bone_inside(occupancy, depths_mm)
    shells = surface.split_components() if len(surface.triangles) else []
    # A cavity has a negative volume, and is filled.
    solids = [shell for shell in shells if shell.volume > _MIN_PIECE_MM3]
    return concatenate_meshes(solids) if solids else surface


def _measure_max_excess_mm(resection: Resection) -> float:
    """Return how far the removed bone extends beyond the specimen."""
    specimen, points_mm = resection.specimen, resection.removed.vertices
    excesses_mm = -interpolate_volume(specimen.region_mm, points_mm)
    # Between planes the region's distance jumps at bone that is not attached to the specimen.
    is_far = excesses_mm > 1
    distances_mm = build_kd_tree(specimen.surface.vertices).query(points_mm[is_far])[0]
    far_excesses_mm = np.minimum(excesses_mm[is_far], distances_mm)
    excesses_mm[is_far] = far_excesses_mm
    return float(excesses_mm.max(initial=0))


def check_cuts(plan: SawPlan) -> CheckResult:
    """Check the bone that the cuts leave in the region, and the layer that they take beyond it."""
    criteria = []
    for resection in (resection for resection in plan.resections if resection.cuts):
        specimen = resection.specimen
        excess_mm3 = resection.removed.volume - specimen.surface.volume
        residue_mm = -interpolate_volume(resection.hole_mm, specimen.surface.vertices).min()
        criteria += [
            require_at_most(
                "mean_excess_mm", excess_mm3 / specimen.face.areas_mm2.sum(), _MAX_MEAN_EXCESS_MM
            ),
            require_at_most("residue_mm", residue_mm, _MAX_RESIDUE_MM),
        ]
    return evaluate_check(CheckCode.CUT_FOLLOWS_REGION, *criteria)


def _distribute_settings(
    settings: GuideSettings, faces: list[Face], axes: list[np.ndarray]
) -> list[GuideSettings]:
    """Assign each hole to the nearest cut, and the direction to the guide that faces it."""
    points_mm = np.reshape(settings.holes, (-1, 3))
    nearest = np.argmin([build_kd_tree(face.points_mm).query(points_mm)[0] for face in faces], 0)
    stated = normalize_vectors(np.array(settings.direction or (0.0, 0.0, 0.0)))
    cosines = np.array(axes) @ stated
    if cosines.max() < 0:  # the user gave the inward direction
        stated, cosines = -stated, -cosines
    direction = tuple(stated) if settings.direction else None
    return [
        replace(
            settings,
            holes=tuple(map(tuple, points_mm[nearest == index])),
            direction=direction if index == cosines.argmax() else None,
        )
        for index in range(len(faces))
    ]


def _design_guide(
    plan: SawPlan,
    cut: SawCut,
    face: Face,
    other_faces: list[Face],
    axis: np.ndarray,
    site: Site,
    settings: GuideSettings,
    target_play_mm: float,
) -> Guide:
    margin_mm = _SEAT_MARGIN_MM + settings.max_arm_mm
    seat = Seat.create(plan.intact, site.obstacles_mm, axis, face.points_mm, margin_mm)
    vertices = seat.surface.vertices
    tops_mm = vertices + settings.thickness_mm * seat.surface.vertex_normals
    is_free = seat.is_bearing & ~site.is_dental(vertices) & ~site.is_near_eye(tops_mm, 0)
    if other_faces:
        # All guides are screwed on before the first cut, so each keeps to its own side.
        own_mm, other_mm = (
            build_kd_tree(np.concatenate([each.points_mm[::5] for each in faces])).query(
                vertices[is_free], eps=0.02
            )[0]
            for faces in ([face], other_faces)
        )
        is_free[is_free] = own_mm + 2 * _GUIDE_GAP_MM < other_mm
    if isinstance(cut, ConeCut):
        layout = lay_out_frame(seat, cut, face, is_free, site, settings, target_play_mm)
    else:
        layout = lay_out_slot(seat, cut, is_free, site, settings, target_play_mm)
    return build_guide(seat, layout, ~site.is_unsafe_for_screw(vertices), settings)


def design_guides(plan: SawPlan, site: Site, settings: GuideSettings) -> GuideKit:
    """Build, measure and check a guide for each cut of `plan`."""
    cuts = [cut for resection in plan.resections for cut in resection.cuts]
    faces = [face for resection in plan.resections for face in resection.faces]
    axes = [
        [cut.projection.axis]
        if isinstance(cut, ConeCut)
        else list_slot_axes(plan.intact, cut, plan.interior_point_mm, site)
        for cut in cuts
    ]
    guides, summaries, check_results = [], [], [check_cuts(plan)]
    all_settings = _distribute_settings(settings, faces, [candidates[0] for candidates in axes])
    for index, own_settings in enumerate(all_settings):
        cut, face, other_faces = cuts[index], faces[index], faces[:index] + faces[index + 1 :]
        trials: list[tuple[Guide, GuideSummary, list[CheckResult]]] = []
        own_axes = [np.array(own_settings.direction)] if own_settings.direction else axes[index]
        for axis, target_mm in product(own_axes, _TARGET_PLAYS_MM):
            if target_mm != _TARGET_PLAYS_MM[0] and trials[-1][1].play_mm <= MAX_PLAY_MM:
                continue
            guide = _design_guide(plan, cut, face, other_faces, axis, site, own_settings, target_mm)
            measured = measure_guide(guide, cut, face, site, settings)
            trials.append((guide, measured, check_guide(index, guide, measured, site)))
            if not select_failed(trials[-1][2]):
                break
        guide, measured, results = min(trials, key=lambda trial: len(select_failed(trial[2])))
        guides.append(guide)
        summaries.append(measured)
        check_results += results
    pieces = [_extract_piece(resection, settings.kerf_mm) for resection in plan.resections]
    pieces = [piece for piece in pieces if len(piece.triangles)]
    summary = ResectionSummary(
        kerf_mm=settings.kerf_mm,
        planned_mm3=sum(resection.specimen.surface.volume for resection in plan.resections),
        removed_mm3=sum(resection.removed.volume for resection in plan.resections),
        max_excess_mm=max(map(_measure_max_excess_mm, plan.resections)),
        piece_mm3=tuple(piece.volume for piece in pieces),
        guides=tuple(summaries),
    )
    return GuideKit(guides, pieces, summary, check_results)


def build_guide_kit(
    plan: SawPlan,
    reconstruction: Reconstruction,
    settings: GuideSettings,
    screws_mm: tuple[np.ndarray, ...] = (),
) -> GuideKit:
    """Design the guides of `plan`, for the anatomy and obstacles of `reconstruction`.

    Args:
        screws_mm: The (3,) entries of the implant's screws, which automatic fixing holes avoid.
    """
    estimate, obstacles_mm = reconstruction.estimate, reconstruction.bone.findings.obstacles_mm
    lps_to_atlas = estimate.registration.lps_to_atlas
    if estimate.anatomy.has_cranial_cavity:
        return design_guides(plan, SkullSite(lps_to_atlas, obstacles_mm, screws_mm), settings)
    mask = Volume(plan.intact.array_kji > 0.5, plan.intact.ijk_to_mm)
    border = ArchProfile.fit(lps_to_atlas, mask.get_foreground_points_mm(100_000), is_upper=False)
    return design_guides(plan, MandibleSite(border, obstacles_mm, screws_mm), settings)
