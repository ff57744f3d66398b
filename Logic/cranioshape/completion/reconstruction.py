"""One bone's estimate, with its surfaces and their sampler."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.spatial.distance import cdist

from cranioshape.completion.estimate import Estimate, Mirror, NoDefectError, estimate_missing_bone
from cranioshape.completion.gaps import create_dropped_component
from cranioshape.completion.model import CompletionModel
from cranioshape.completion.point_cloud_flow import PointCloudFlow
from cranioshape.completion.sampler import DisplacementSampler, PointCloudSampler, Sampler
from cranioshape.completion.surfaces import compute_displacement_weights, extract_defect_surface
from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.mesh import Mesh, concatenate_meshes
from cranioshape.geometry.meshing import extract_isosurface
from cranioshape.geometry.transforms import transform_points
from cranioshape.geometry.volume import Volume
from cranioshape.schema.bone_annotations import DropReason
from cranioshape.schema.implant_inputs import Box, DefectSelection
from cranioshape.segmentation.bone import Bone
from cranioshape.segmentation.possible_defects import describe_possible_defects
from cranioshape.segmentation.small_components import remove_small_components

_SCREW_SITE_RADIUS_MM, _MAX_SCREW_SITE_MM3 = 4.0, 1000.0


@dataclass(frozen=True, eq=False)
class Reconstruction:
    bone: Bone
    bone_occupancy: Volume
    """The bone, cropped with an empty border. Its surface lies at 0.5."""
    estimate: Estimate
    defect_surfaces: list[Mesh]
    """The closed surface of each defect's missing bone, in LPS mm."""
    model: CompletionModel
    is_selection: bool = False
    """Whether the user selected the defects to fill."""

    @cached_property
    def surface(self) -> Mesh:
        """The concatenation of `defect_surfaces`."""
        return concatenate_meshes(self.defect_surfaces)

    def split_surface(self, displaced: Mesh) -> list[Mesh]:
        """Return each defect's part of `displaced`, which has the triangles of `surface`."""
        stops = np.cumsum([len(mesh.vertices) for mesh in self.defect_surfaces])
        vertex_blocks = np.split(displaced.vertices, stops[:-1])
        return list(map(Mesh.with_vertices, self.defect_surfaces, vertex_blocks))

    @cached_property
    def bone_surface(self) -> Mesh:
        """The remaining bone's surface at the network's resolution."""
        return extract_isosurface(self.estimate.occupancy)

    @cached_property
    def displacement_weights(self) -> np.ndarray:
        """(V,): 0 where `surface` is in contact with bone, rising to 1 past the rim."""
        return compute_displacement_weights(self.surface, self.bone.mask)

    @cached_property
    def sampler(self) -> Sampler:
        estimator = self.model.get_estimator(self.estimate.anatomy)
        if isinstance(estimator, PointCloudFlow):
            return PointCloudSampler(estimator, self.estimate, self.surface)
        return DisplacementSampler(
            self.model.get_flow(), self.estimate, self.surface, self.displacement_weights
        )


def select_defects(estimate: Estimate, selection: DefectSelection) -> Estimate:
    defect_points_mm = [
        defect.mask.get_foreground_points_mm(max_count=20_000) for defect in estimate.defects
    ]
    if isinstance(selection, Box):
        indices = {
            index
            for index, points_mm in enumerate(defect_points_mm)
            if (np.abs(transform_points(selection.lps_to_box, points_mm)) <= 1).all(1).any()
        }
    else:
        distances_mm = [cdist(selection, points_mm).min(1) for points_mm in defect_points_mm]
        indices = set(np.argmin(distances_mm, 0))
    if not indices:
        raise NoDefectError("no defect found in the region")
    return estimate.with_defects([estimate.defects[index] for index in sorted(indices)])


def _drop_screw_sites(estimate: Estimate, bone: Bone) -> Estimate:
    """Segmentation clears metal and its blooming from the bone, which leaves a hole at a screw."""
    if not len(bone.findings.metal_mm):
        return estimate
    metal_tree, grid = build_kd_tree(bone.findings.metal_mm), estimate.occupancy.grid
    stated_kji = bone.fill_region.compute_mask(grid) if bone.fill_region else None
    defects, dropped = [], []
    for defect in estimate.defects:
        points_mm = defect.mask.get_foreground_points_mm(2000)
        distances_mm = metal_tree.query(points_mm, distance_upper_bound=_SCREW_SITE_RADIUS_MM)[0]
        is_screw_site = defect.volume_mm3 < _MAX_SCREW_SITE_MM3 and np.median(distances_mm) < np.inf
        if is_screw_site and stated_kji is not None:
            is_screw_site = not stated_kji[*grid.find_voxel_indices(points_mm).T].any()
        if is_screw_site:
            dropped.append(create_dropped_component(defect.mask, DropReason.SCREW_SITE))
        else:
            defects.append(defect)
    if not defects:
        raise NoDefectError("no defect found")
    if not dropped:
        return estimate
    dropped = sorted(dropped + estimate.dropped, key=lambda component: -component.volume_mm3)
    return replace(estimate.with_defects(defects), dropped=dropped)


def reconstruct_bone(
    bone: Bone,
    model: CompletionModel,
    anatomy_name: str | None = None,
    reference: Volume | Mirror | None = None,
    selection: DefectSelection | None = None,
) -> Reconstruction:
    """Fill every defect of `bone`, or only those of `selection`.

    Args:
        reference: The intact bone from an earlier scan, or "mirror", to take the shape from.
    """
    region, other_jaw_mm = bone.fill_region, bone.findings.other_jaw_mm
    try:
        estimate = estimate_missing_bone(
            bone.mask, model, anatomy_name, bone.occupancy, region, reference, other_jaw_mm
        )
        estimate = _drop_screw_sites(estimate, bone)
        if selection is not None:
            estimate = select_defects(estimate, selection)
    except NoDefectError as error:
        if message := describe_possible_defects(bone.changes):
            raise NoDefectError(message) from error
        raise
    occupancy = (bone.occupancy or bone.mask.crop_to_foreground()).pad(1)
    if bone.occupancy is not None:  # so that only one copy is kept
        bone = replace(bone, occupancy=occupancy)
    if bone.ct is None:
        bone = replace(bone, changes=(*bone.changes, *remove_small_components(occupancy)))
    surfaces = [extract_defect_surface(estimate, defect, occupancy) for defect in estimate.defects]
    is_selection = selection is not None or bone.is_restricted
    return Reconstruction(bone, occupancy, estimate, surfaces, model, is_selection)
