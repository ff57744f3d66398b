"""Builds a part from a preform: screws, edge, clearance, undercuts, holes, then reshaping."""

from dataclasses import dataclass, replace

import numpy as np

from cranioshape.geometry.mesh import Mesh, normalize_vectors
from cranioshape.implant import features
from cranioshape.implant.contour import Contour
from cranioshape.implant.envelope import Envelope
from cranioshape.implant.features import Hole, Tab
from cranioshape.implant.host_bone import HostBone
from cranioshape.implant.inlay import build_inlay
from cranioshape.implant.onlay import build_onlay
from cranioshape.implant.preform import ImplantPreform
from cranioshape.implant.reshaping import require_feasible_reshaping, reshape_mesh
from cranioshape.implant.screws import get_screw_offset_mm, place_screws
from cranioshape.implant.solid import should_trim_undercuts
from cranioshape.schema.errors import InputError
from cranioshape.schema.settings import INLAY, ONLAY, Design


@dataclass(frozen=True)
class Part:
    mesh: Mesh
    preform: ImplantPreform
    envelope: Envelope
    design: Design
    insertion_axis: np.ndarray
    """The unit vector along which the part is lifted out."""
    undercut_fraction: float
    """The fraction of the volume that bone blocks along that axis."""
    undercuts_removed: bool
    connected_fraction: float
    """The fraction of the volume in the largest connected component, which is `mesh`."""
    screw_holes: list[Hole]
    drainage_holes: list[Hole]
    unbent_mesh: Mesh | None = None
    """`mesh` before it was bent, flattened or built up, if it was."""
    bone_screws: tuple[Hole, ...] = ()
    """Those of `screw_holes` that lead into bone, with their entries on it."""
    contour: Contour | None = None
    """The surface that the edge or the automatic screws lie on, if the design has either."""

    @property
    def host_bone(self) -> HostBone:
        return self.envelope.host_bone


def distribute_design(design: Design, preforms: list[ImplantPreform]) -> list[Design]:
    """Assign each point to the nearest preform, and the direction to the one that faces it.

    The temple's build-up goes to the preforms that cover a temple. The highest one is flattened by
    the set amount, and the others by as much of that as their height allows.
    """

    def find_nearest_index(point_mm: tuple[float, ...]) -> int:
        return int(np.argmin([preform.face[0].query(point_mm)[0] for preform in preforms]))

    facing_index = np.argmax(
        [preform.outward_normal @ (design.direction or np.zeros(3)) for preform in preforms]
    )
    has_temple = [bool(design.temple_mm) and preform.temple.is_covered for preform in preforms]
    heights_mm = [design.flatten_mm and preform.dome.height_mm for preform in preforms]
    heights_mm[np.argmax(heights_mm)] = np.inf
    return [
        replace(
            design,
            temple_mm=design.temple_mm if has_temple[index] or not any(has_temple) else 0.0,
            flatten_mm=min(design.flatten_mm, heights_mm[index]),
            direction=design.direction if index == facing_index else None,
            holes=tuple(point for point in design.holes if find_nearest_index(point) == index),
            tabs=tuple(point for point in design.tabs if find_nearest_index(point) == index),
            through=tuple(point for point in design.through if find_nearest_index(point) == index),
        )
        for index in range(len(preforms))
    ]


def _select_direction(preform: ImplantPreform, design: Design) -> np.ndarray:
    if design.direction is None:
        return preform.onlay_axis if design.edge == ONLAY else preform.insertion_axis
    direction = normalize_vectors(np.array(design.direction))
    is_inward = direction @ preform.outward_normal < -0.3
    return -direction if is_inward else direction


def _create_stated_screws(preform: ImplantPreform, design: Design) -> tuple[list[Tab], list[Hole]]:
    tab_points_mm, holes = list(map(np.array, design.tabs)), []
    for point_mm in map(np.array, design.holes):
        if design.edge != INLAY and preform.get_contour(0).locate_points(point_mm[None])[1][0] > 0:
            tab_points_mm.append(point_mm)  # on the overlap, which must surround it
        else:
            holes.append(
                features.create_screw_hole(
                    preform, point_mm, design.screw_mm, design.effective_min_thickness_mm
                )
            )
    return [features.create_tab(preform, point, design.screw_mm) for point in tab_points_mm], holes


def build_part(preform: ImplantPreform, design: Design) -> Part:
    require_feasible_reshaping(preform, design)
    direction = _select_direction(preform, design)
    tabs, stated_holes = _create_stated_screws(preform, design)
    screw_offsets_mm = [preform.rim.query(tab.screw.entry_mm)[0] for tab in tabs]
    screw_offsets_mm += [get_screw_offset_mm(design)] * design.auto_screws
    tab_radius_mm = design.screw_mm / 2 + features.SCREW_MARGIN_MM
    extent_mm = max([design.effective_overlap_mm, *np.add(screw_offsets_mm, tab_radius_mm)])
    envelope = preform.get_envelope(extent_mm)
    contour = preform.get_contour(extent_mm) if design.edge != INLAY or design.auto_screws else None
    if contour and design.auto_screws:
        existing_holes = [tab.screw for tab in tabs] + stated_holes
        tabs += place_screws(preform, contour, design, direction, existing_holes)

    bone_screws = tuple(tab.screw for tab in tabs)
    screw_holes, drainage_holes = [*bone_screws, *stated_holes], []
    if design.drainage_mm:
        drainage_holes = features.create_drainage_holes(
            preform,
            design.drainage_mm,
            design.drainage_spacing_mm,
            design.effective_min_thickness_mm,
            screw_holes,
        )
    holes = screw_holes + drainage_holes
    fitted = replace(design, clearance_mm=preform.compute_corner_gap_mm(design.clearance_mm))
    if contour and design.edge == ONLAY:
        solid = build_onlay(contour, preform, fitted, direction, tabs, holes)
    else:
        solid = build_inlay(preform, fitted, direction, envelope, contour, tabs, holes)
    if not len(solid.mesh.triangles):
        raise InputError("these settings leave nothing of an implant; lower the clearance")
    is_reshaped = bool(design.through or design.flatten_mm or design.temple_mm)
    return Part(
        reshape_mesh(solid.mesh, preform, design, envelope.host_bone)
        if is_reshaped
        else solid.mesh,
        preform,
        envelope,
        design,
        direction,
        solid.undercut_fraction,
        should_trim_undercuts(solid.undercut_fraction, design),
        solid.connected_fraction,
        screw_holes,
        drainage_holes,
        solid.mesh if is_reshaped else None,
        bone_screws,
        contour,
    )
