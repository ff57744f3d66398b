"""Replaces the user's region by the hole that straight saw cuts make around it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cranioshape.geometry.mesh import Mesh, concatenate_meshes
from cranioshape.geometry.meshing import extract_isosurface
from cranioshape.geometry.volume import Volume
from cranioshape.implant.guides.cone_cut import ConeCut, compute_cone_hole_mm, fit_cone_cut
from cranioshape.implant.guides.plane_cut import PlaneCut, compute_segment_hole_mm, fit_plane_cuts
from cranioshape.implant.guides.specimen import (
    Face,
    Specimen,
    extract_bone_inside,
    extract_cut_face,
    sample_specimen,
    split_specimen,
)
from cranioshape.schema.errors import InputError
from cranioshape.schema.implant_inputs import Region
from cranioshape.segmentation.bone import Bone
from cranioshape.segmentation.resection import plan_cut

type SawCut = ConeCut | PlaneCut
_NO_CUT_MESSAGE = "the region to remove takes no bone that needs a saw, so there is no cut to guide"


@dataclass(frozen=True)
class Resection:
    """One specimen, and the cuts that free it."""

    specimen: Specimen
    cuts: tuple[SawCut, ...]
    """One cone, one or two planes, or none for a piece that is loose already."""
    hole_mm: Volume
    """The signed distance from the hole's surface on the specimen's grid, positive inside."""

    @cached_property
    def removed(self) -> Mesh:
        """The bone inside the hole, of which the kerf is a part."""
        return extract_bone_inside(self.specimen.occupancy, self.hole_mm.array_kji)

    @cached_property
    def faces(self) -> list[Face]:
        """The face that each of `cuts` leaves on the remaining bone."""
        if not self.cuts:
            return []
        face = extract_cut_face(self.removed, self.specimen.occupancy, self.hole_mm)
        nearest = np.argmin([np.abs(cut.compute_depths_mm(face.points_mm)) for cut in self.cuts], 0)
        return [face.select(nearest == index) for index in range(len(self.cuts))]


@dataclass(frozen=True)
class SawPlan:
    intact: Volume
    """The occupancy of the uncut bone."""
    interior_point_mm: np.ndarray
    """Inside the cranium or the dental arch."""
    resections: tuple[Resection, ...]
    stated_region: Mesh | Volume
    """The user's, with a markup converted to a mask."""

    @cached_property
    def region(self) -> Mesh:
        """The closed surface of the holes, to be resected with no margin."""
        holes_mm = [resection.hole_mm for resection in self.resections]
        return concatenate_meshes(
            [extract_isosurface(Volume(hole.array_kji + 1, hole.ijk_to_mm), 1) for hole in holes_mm]
        )


def plan_saw_cuts(bone: Bone, region: Region, margin_mm: float) -> SawPlan:
    """Enclose each part of `region` and its margin by planes if they sever `bone`, else by a cone.

    Raises:
        InputError: `region` misses the bone, or separates no bone from the rest.
    """
    planned = plan_cut(bone, region, margin_mm)
    intact = planned.intact_occupancy
    strides = np.ceil(2 / intact.grid.spacing_kji_mm).astype(int)
    sparse = Volume(
        intact.array_kji[tuple(slice(None, None, stride) for stride in strides)] > 0.5,
        intact.ijk_to_mm @ np.diag([*strides[::-1], 1]),
    )
    bone_mm, resections = sparse.get_foreground_points_mm(), []
    interior_point_mm = bone_mm.mean(0)
    # A region may be far larger than the bone in it, as a half space is.
    min_mm, max_mm = planned.bounding_points_mm.min(0) - 4, planned.bounding_points_mm.max(0) + 4
    nearby_mm = bone_mm[((bone_mm > min_mm) & (bone_mm < max_mm)).all(1)]
    bounds_mm = nearby_mm[planned.compute_depths_mm(nearby_mm) > -2]
    if not len(bounds_mm):
        raise InputError(_NO_CUT_MESSAGE)
    whole = sample_specimen(intact, planned.compute_depths_mm, bounds_mm)
    for specimen in [whole] if planned.planes else split_specimen(whole):
        cuts: tuple[SawCut, ...]
        if not specimen.face.split_components():
            cuts, hole_mm = (), specimen.depths_mm
        elif planes := fit_plane_cuts(specimen, intact, planned.planes):
            cuts, hole_mm = tuple(planes), compute_segment_hole_mm(specimen, planes)
        else:
            cone = fit_cone_cut(specimen, interior_point_mm)
            cuts, hole_mm = (cone,), compute_cone_hole_mm(specimen, cone)
        resections.append(Resection(specimen, cuts, Volume(hole_mm, specimen.occupancy.ijk_to_mm)))
    if not any(resection.cuts for resection in resections):
        raise InputError(_NO_CUT_MESSAGE)
    return SawPlan(intact, interior_point_mm, tuple(resections), planned.region)
