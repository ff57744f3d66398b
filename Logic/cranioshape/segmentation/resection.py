"""Applies the user's regions to the bone: one to resect, as around a tumour, and one to fill."""

from dataclasses import replace

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.morphology import apply_maximum_filter
from cranioshape.geometry.repair import repair_closed_surface
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.signed_distance import interpolate_volume
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.geometry.voxelising import voxelise_shells
from cranioshape.schema.bone_annotations import (
    ChangeCode,
)
from cranioshape.schema.errors import InputError, prefix_input_errors
from cranioshape.schema.implant_inputs import Box, ClosedCurve, CuttingPlanes, Region
from cranioshape.segmentation.bone import Bone
from cranioshape.segmentation.changes import list_changes_by_label
from cranioshape.segmentation.cut_shapes import BoxCut, CutShape, MaskCut, MeshCut
from cranioshape.segmentation.fill_region import FillRegion
from cranioshape.segmentation.markup_regions import (
    create_box_region,
    cut_along_curve,
    cut_along_planes,
)
from cranioshape.segmentation.planned_cut import PlannedCut

# A condyle has over 1,000 mm³.
_MAX_FRAGMENT_MM3 = 300.0
_FRAGMENT_SEARCH_MM = 15.0
# A scan cropped to what remains of a jaw ends this far short of the lost condyle.
_MAX_FILL_DISTANCE_MM = 100.0
_MIN_ENCLOSING_MARGIN_MM = 1.0
# A point this near to the other jaw's surface counts as its bone.
_OTHER_JAW_DISTANCE_MM = 2.0
_MIN_OTHER_JAW_RATIO = 4
_MISSED_BONE_MESSAGE = "the region to remove misses the bone; check that they overlay in Slicer"
_CONNECTIVITY = np.ones((3, 3, 3), bool)


def _validate_region(region: Volume | Mesh, description: str) -> tuple[Volume | Mesh, np.ndarray]:
    """Return `region` as a trimmed mask or a closed mesh, and points whose box holds it."""
    if isinstance(region, Mesh):
        with prefix_input_errors(description):
            region = repair_closed_surface(region)[0]
        return region, region.vertices
    if not region.array_kji.any():
        raise InputError(f"{description} is empty")
    region = Volume(region.array_kji != 0, region.ijk_to_mm).crop_to_foreground().pad(1)
    return region, region.grid.corners_mm


def _voxelise_region(
    mask: Volume, region: Volume | Mesh, corners_mm: np.ndarray, margin_mm: float
) -> tuple[Volume, np.ndarray]:
    """Return `mask` cropped around `region` and its margin, and there the region's voxels."""
    margin_voxels = np.ceil(margin_mm / mask.grid.spacing_kji_mm).astype(int) + 1
    box = mask.grid.get_bounding_box(corners_mm, margin_mm + _FRAGMENT_SEARCH_MM)
    starts = np.maximum([axis.start for axis in box], -margin_voxels)
    stops = np.minimum([axis.stop for axis in box], mask.array_kji.shape + margin_voxels)
    cropped = mask.crop(tuple(map(slice, starts, np.maximum(stops, starts + 1))))
    if isinstance(region, Mesh):
        return cropped, voxelise_shells(region, cropped.grid).array_kji
    return cropped, resample_volume(region, cropped.grid).array_kji >= 0.5


def is_on_other_jaw(bone: Bone, region: Region) -> bool:
    """Return whether `region` was drawn on the other jaw of a CT, and hardly on `bone`."""
    if not len(other_mm := bone.findings.other_jaw_mm):
        return False
    tree = build_kd_tree(other_mm)
    match region:
        case CuttingPlanes():
            return _is_nearer_than_bone(tree, bone, region.origins_and_normals[:, 0])
        case ClosedCurve():
            return _is_nearer_than_bone(tree, bone, region.points_lps_mm)
        case Box():
            region = create_box_region(region.lps_to_box)
    region, corners_mm = _validate_region(region, "the region to remove")
    other_mm = other_mm[((other_mm > corners_mm.min(0)) & (other_mm < corners_mm.max(0))).all(1)]
    if not len(other_mm):
        return False
    cropped, region_kji = _voxelise_region(bone.mask, region, corners_mm, 0)
    points_mm = Volume(region_kji, cropped.ijk_to_mm).get_foreground_points_mm(20_000)
    other_count = np.isfinite(
        tree.query(points_mm, distance_upper_bound=_OTHER_JAW_DISTANCE_MM)[0]
    ).sum()
    own_count = np.count_nonzero(interpolate_volume(cropped, points_mm) > 0.5)
    return bool(other_count > _MIN_OTHER_JAW_RATIO * own_count)


def _is_nearer_than_bone(tree: KDTree, bone: Bone, points_mm: np.ndarray) -> bool:
    bone_tree = build_kd_tree(bone.mask.get_foreground_points_mm(100_000))
    return bool((tree.query(points_mm)[0] < bone_tree.query(points_mm)[0]).all())


def _create_shape(
    region: Volume | Mesh, cropped: Volume, region_kji: np.ndarray, margin_mm: float
) -> CutShape:
    """Return the shape of a mask or mesh, whose voxels in the bone `cropped` are `region_kji`."""
    bone_kji = cropped.array_kji
    if margin_mm < _MIN_ENCLOSING_MARGIN_MM and (bone_kji & ~region_kji).any():
        # A segment of the bone itself ends at the bone's surface, which is no cut.
        is_beside_bone = apply_maximum_filter(bone_kji & region_kji, False) & ~bone_kji
        if 2 * np.count_nonzero(is_beside_bone & region_kji) <= np.count_nonzero(is_beside_bone):
            return MaskCut.fit(Volume(region_kji, cropped.ijk_to_mm), bone_kji & ~region_kji)
    return MeshCut(region) if isinstance(region, Mesh) else MaskCut.fit(region)


def _plan_resection(
    bone: Bone, region: Region, margin_mm: float
) -> tuple[PlannedCut, Volume, np.ndarray, np.ndarray]:
    """Return the cut, the bone's mask around it, and there the region without and with margin."""
    shape: CutShape | None = None
    match region:
        case Box(lps_to_box=lps_to_box):
            region, shape = create_box_region(lps_to_box), BoxCut(lps_to_box)
        case ClosedCurve():
            region, shape = cut_along_curve(bone, region.points_lps_mm)
        case CuttingPlanes():
            region, shape = cut_along_planes(bone, region.origins_and_normals.tolist())
    validated, corners_mm = _validate_region(region, "the region to remove")
    cropped, region_kji = _voxelise_region(bone.mask, validated, corners_mm, margin_mm)
    if not region_kji.any():
        raise InputError(_MISSED_BONE_MESSAGE)
    cut = PlannedCut(
        region,
        shape or _create_shape(validated, cropped, region_kji, margin_mm),
        margin_mm,
        bone.occupancy or bone.mask,
        np.array([corners_mm.min(0) - margin_mm, corners_mm.max(0) + margin_mm]),
    )
    cut_kji = region_kji.copy()
    if margin_mm > 0:
        margin_voxels = np.ceil(margin_mm / cropped.grid.spacing_kji_mm).astype(int) + 1
        is_candidate = apply_maximum_filter(cropped.array_kji, True) & ~region_kji
        is_candidate &= ndimage.maximum_filter(region_kji, 2 * margin_voxels + 3)
        cut_kji |= cut.sample_depths_mm(cropped.grid, is_candidate) > 0
    # In a label map, a tumour has already taken its voxels from the bone.
    if not (cropped.array_kji & apply_maximum_filter(cut_kji, True)).any():
        raise InputError(_MISSED_BONE_MESSAGE)
    return cut, cropped, region_kji, cut_kji


def plan_cut(bone: Bone, region: Region, margin_mm: float) -> PlannedCut:
    """Return the exact cut that removes `region` and `margin_mm` around it from `bone`."""
    return _plan_resection(bone, region, margin_mm)[0]


def _label_fragments(remaining: Volume, cut_kji: np.ndarray) -> Volume:
    """Label the small components of `remaining` that `cut_kji` disconnected."""
    labels_kji, label_count = ndimage.label(remaining.array_kji, _CONNECTIVITY)
    sizes_mm3 = (
        np.bincount(labels_kji[remaining.array_kji], minlength=label_count + 1)
        * remaining.grid.voxel_mm3
    )
    is_fragment = np.zeros(label_count + 1, bool)
    is_fragment[labels_kji[ndimage.maximum_filter(cut_kji, 3) & remaining.array_kji]] = True
    is_fragment &= sizes_mm3 < _MAX_FRAGMENT_MM3
    for axis in range(3):
        is_fragment[labels_kji.take([0, -1], axis)] = False
    labels_kji *= is_fragment[labels_kji]
    return Volume(labels_kji, remaining.ijk_to_mm)


def resect_region(bone: Bone, region: Region, margin_mm: float) -> Bone:
    """Return `bone` without `region`, which may lie on any grid, and `margin_mm` around it."""
    planned_cut, cropped, region_kji, cut_kji = _plan_resection(bone, region, margin_mm)
    fragments = _label_fragments(Volume(cropped.array_kji & ~cut_kji, cropped.ijk_to_mm), cut_kji)
    cut_kji |= fragments.array_kji > 0
    removed_kji = Volume(cut_kji, cropped.ijk_to_mm).crop_to_grid(bone.mask.grid).array_kji
    mask = Volume(np.greater(bone.mask.array_kji, removed_kji), bone.mask.ijk_to_mm)
    if not mask.array_kji.any():
        raise InputError("the region to remove takes all of the bone")
    # In a label map, the region's own voxels stand for the bone that it replaced.
    lost_kji = cropped.array_kji & cut_kji if (cropped.array_kji & cut_kji).any() else cut_kji
    cut_face = Volume(
        cropped.array_kji & ~cut_kji & apply_maximum_filter(lost_kji, False), cropped.ijk_to_mm
    )
    findings = bone.findings.apply_removal(Volume(cut_kji, cropped.ijk_to_mm), cropped)
    occupancy = bone.occupancy
    if occupancy is not None:
        # The partial volumes beside the removed bone would still reveal its shape.
        near_remaining_kji = ndimage.maximum_filter(cropped.array_kji & ~cut_kji, 3)
        cut_kji |= ndimage.maximum_filter(cut_kji, 5) & ~near_remaining_kji
        removed_kji = Volume(cut_kji, cropped.ijk_to_mm).crop_to_grid(occupancy.grid).array_kji
        occupancy = Volume(
            np.where(removed_kji, np.float32(0), occupancy.array_kji), occupancy.ijk_to_mm
        )
    changes = list_changes_by_label(fragments, ChangeCode.RESECTION_FRAGMENT)
    return replace(
        bone,
        mask=mask,
        occupancy=occupancy,
        findings=findings,
        changes=(*bone.changes, *changes),
        fill_region=FillRegion(((Volume(region_kji, cropped.ijk_to_mm), margin_mm),)),
        cut_face_lps_mm=cut_face.get_foreground_points_mm(),
        planned_cut=planned_cut,
    )


def restrict_to_region(bone: Bone, region: Volume | Mesh) -> Bone:
    """Return `bone`, of which only `region` and any removed region are to be filled."""
    region, corners_mm = _validate_region(region, "the region to fill")
    bounds_mm = bone.mask.grid.corners_mm
    min_mm, max_mm = (
        bounds_mm.min(0) - _MAX_FILL_DISTANCE_MM,
        bounds_mm.max(0) + _MAX_FILL_DISTANCE_MM,
    )
    if isinstance(region, Mesh):
        region = voxelise_shells(
            region, Grid.from_points(corners_mm.clip(min_mm, max_mm), 1.0, 1.0)
        )
    removed_masks = bone.fill_region.masks_lps if bone.fill_region else ()
    return replace(bone, fill_region=FillRegion((*removed_masks, (region, 0.0)), is_exclusive=True))
