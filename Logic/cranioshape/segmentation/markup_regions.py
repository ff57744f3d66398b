"""Converts Slicer's markups to masks and exact cuts: a box, a closed curve or cutting planes."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage
from scipy.spatial import KDTree

from cranioshape.geometry.mesh import Mesh, normalize_vectors
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.schema.errors import InputError
from cranioshape.schema.implant_inputs import Box, ClosedCurve, CuttingPlanes, Region
from cranioshape.segmentation.bone import Bone
from cranioshape.segmentation.cut_shapes import BoneSelection, Cone, CurveCut, CutPlane, PlanesCut

_VAULT_RADIUS_MM = 75.0
_MAX_CURVE_DISTANCE_MM = 8.0
_MAX_THICKNESS_MM = 22.0
_BOX_VOXEL_COUNT = 100
# Teeth this near to a cut through the jaw belong to it; the jaw's other side lies further off.
_SECTION_GAP_MM = 10.0
_MAX_PLANE_DISTANCE_MM = 40.0
# A plane may also sever this much, such as parts of teeth.
_MAX_LOOSE_MM3 = 1500.0
# A coronoid process stands this far beyond a cut under the condyle.
_MAX_OVERRUN_MM = 25.0


def create_box_region(lps_to_box: np.ndarray) -> Volume:
    """Return the box that `lps_to_box` maps onto the cube from -1 to 1."""
    grid = Grid.create_centred((_BOX_VOXEL_COUNT,) * 3, 2 / _BOX_VOXEL_COUNT)
    return Volume(np.ones(grid.shape_kji, bool), np.linalg.inv(lps_to_box) @ grid.ijk_to_mm)


def _crop_bone_mask(bone: Bone) -> Volume:
    if not bone.mask.array_kji.any():
        raise InputError("no bone found")
    return bone.mask.crop_to_foreground()


def _measure_depths_in_curve(
    mask: Volume, curve_lps_mm: ArrayLike, select_voxels: Callable[[Volume], Volume]
) -> tuple[Cone, Volume, np.ndarray, np.ndarray]:
    """Find the voxels inside a closed curve of (N, 3) points drawn on the bone `mask`.

    The region's walls converge inwards, approximately as the vault's normals do.

    Args:
        select_voxels: Maps the bone around the curve to the mask of the voxels to test.

    Returns:
        Those walls, that mask, the flat indices of its voxels inside the curve, and their depths
        under it in mm.
    """
    curve_mm = np.asarray(curve_lps_mm, float).reshape(-1, 3)
    if len(curve_mm) < 3 or not np.isfinite(curve_mm).all():
        raise InputError("the curve needs at least three points")
    centre_mm = curve_mm.mean(0)
    _, singular_values_mm, axes = np.linalg.svd(curve_mm - centre_mm, full_matrices=False)
    if singular_values_mm[1] < 0.5:
        raise InputError("the curve encloses nothing")
    axes[2] *= np.copysign(1, axes[2] @ (centre_mm - mask.get_foreground_points_mm(5000).mean(0)))
    radius_mm = np.linalg.norm(curve_mm - centre_mm, axis=1).max()
    apex_mm = centre_mm - axes[2] * np.sqrt(max(_VAULT_RADIUS_MM**2 - radius_mm**2, 45.0**2))
    ends_mm = np.array([centre_mm, centre_mm])
    cropped = select_voxels(
        mask.crop(mask.grid.get_bounding_box(ends_mm, 1.3 * radius_mm + _MAX_THICKNESS_MM))
    )
    if (
        KDTree(mask.get_foreground_points_mm(100_000)).query(curve_mm)[0].max()
        > _MAX_CURVE_DISTANCE_MM
    ):
        raise InputError("the curve does not lie on the bone")
    cone, points_mm = Cone(apex_mm, axes, curve_mm), cropped.get_foreground_points_mm()
    rim_mm = cone.to_offsets_mm(curve_mm)
    if rim_mm[:, 2].min() < 5:
        raise InputError("the curve wraps too far around the bone; remove that part with a mask")

    inside_indices = np.flatnonzero(cone.contains(points_mm))
    # The depth under the curve's own level, which is blended across its inside.
    weights, level_mm = np.zeros(len(inside_indices)), np.zeros(len(inside_indices))
    rim_xy, inside_xy = (
        cone.project_points(curve_mm),
        cone.project_points(points_mm[inside_indices]).T,
    )
    for index in range(0, len(rim_mm), max(1, len(rim_mm) // 24)):
        weight = 1 / (((inside_xy - rim_xy[index, :, None]) ** 2).sum(0) + 1e-3)
        weights += weight
        level_mm += weight * np.linalg.norm(rim_mm[index])
    depths_mm = level_mm / weights - np.linalg.norm(points_mm[inside_indices] - apex_mm, axis=1)
    return cone, cropped, np.flatnonzero(cropped.array_kji)[inside_indices], depths_mm


def create_curve_region(bone: Bone, curve_lps_mm: ArrayLike) -> Volume:
    """Return the space inside a closed curve around a defect, in which its bone must lie."""

    def select_all_voxels(cropped: Volume) -> Volume:
        grid = Grid.from_points(cropped.grid.corners_mm, 1.5, 0)
        return Volume(np.ones(grid.shape_kji, bool), grid.ijk_to_mm)

    _, cropped, flat_indices, depths_mm = _measure_depths_in_curve(
        _crop_bone_mask(bone), curve_lps_mm, select_all_voxels
    )
    region_kji = np.zeros_like(cropped.array_kji)
    region_kji.flat[flat_indices[np.abs(depths_mm) < _MAX_THICKNESS_MM]] = True
    return Volume(region_kji, cropped.ijk_to_mm)


def cut_along_curve(bone: Bone, curve_lps_mm: ArrayLike) -> tuple[Volume, CurveCut]:
    """Return the bone's full thickness under a closed curve of (N, 3) points, and the exact cut."""
    cone, cropped, flat_indices, depths_mm = _measure_depths_in_curve(
        _crop_bone_mask(bone), curve_lps_mm, lambda cropped: cropped
    )
    under_kji = np.zeros_like(cropped.array_kji)
    under_kji.flat[flat_indices[depths_mm < _MAX_THICKNESS_MM]] = True
    # Bone that lies wholly deeper, as the temple does under the zygomatic arch, stays.
    labels_kji = ndimage.label(under_kji)[0]
    outer_labels = np.unique(labels_kji.flat[flat_indices[depths_mm < _MAX_CURVE_DISTANCE_MM]])
    if not len(outer_labels):
        raise InputError("the curve encloses no bone")
    region = Volume(np.isin(labels_kji, outer_labels), cropped.ijk_to_mm)
    points_mm = cropped.grid.to_positions_mm(
        np.stack(np.unravel_index(flat_indices, labels_kji.shape), 1)
    )
    is_selected = region.array_kji.flat[flat_indices]
    selection = BoneSelection(points_mm[is_selected], points_mm[~is_selected])
    return region.crop_to_foreground(), CurveCut(cone, selection)


def _select_section(
    mask: Volume, points_mm: np.ndarray, origin_mm: np.ndarray, normal: np.ndarray
) -> np.ndarray:
    """Return which points form the layer just behind a plane, where it is nearest its origin."""
    heights_mm = (points_mm - origin_mm) @ normal
    axis_steps_mm = normal @ mask.ijk_to_mm[:3, :3]
    thickness_mm = 1.001 * np.abs(axis_steps_mm).max()
    layer = np.flatnonzero((heights_mm <= 0) & (heights_mm > -thickness_mm))
    distances_mm = np.linalg.norm(points_mm[layer] - origin_mm, axis=1)
    if not len(layer) or distances_mm.min() > _MAX_PLANE_DISTANCE_MM:
        raise InputError("a cutting plane misses the bone; place its centre on the jaw")
    is_selected = distances_mm == distances_mm.min()
    while True:
        is_dilated = (
            KDTree(points_mm[layer[is_selected]]).query(points_mm[layer])[0] < _SECTION_GAP_MM
        )
        if is_dilated.sum() == is_selected.sum():
            return np.isin(np.arange(len(points_mm)), layer[is_selected])
        is_selected = is_dilated


def cut_along_planes(
    bone: Bone, planes: Sequence[tuple[ArrayLike, ArrayLike]]
) -> tuple[Volume, PlanesCut]:
    """Return the bone between two planes, or the smaller fragment of one, and the exact cut.

    Args:
        planes: Origins and normals in LPS. Each cuts the jaw only where it is nearest its origin.
    """
    if len(planes) not in (1, 2):
        raise InputError(f"needs one or two cutting planes, not {len(planes)}")
    mask = _crop_bone_mask(bone)
    flat_indices, points_mm = np.flatnonzero(mask.array_kji), mask.get_foreground_points_mm()
    origins_mm, normals = np.array(planes, float).transpose(1, 0, 2)
    if not (np.linalg.norm(normals, axis=1) > 0).all():
        raise InputError("a cutting plane has no direction")
    normals = normalize_vectors(normals)
    sections = [
        _select_section(mask, points_mm, *plane) for plane in zip(origins_mm, normals, strict=True)
    ]
    cut_kji = mask.array_kji.copy()
    cut_kji.flat[flat_indices[np.any(sections, axis=0)]] = False
    labels = ndimage.label(cut_kji)[0].flat[flat_indices]

    sides = []
    for section, origin_mm, normal in zip(sections, origins_mm, normals, strict=True):
        max_distance_mm = 1.01 * mask.grid.spacing_kji_mm.max()
        distances_mm = KDTree(points_mm[section]).query(
            points_mm, distance_upper_bound=max_distance_mm
        )[0]
        is_adjacent, is_ahead = (
            np.isfinite(distances_mm) & (labels > 0),
            (points_mm - origin_mm) @ normal > 0,
        )
        front_labels, back_labels = (
            np.unique(labels[is_adjacent & side]) for side in (is_ahead, ~is_ahead)
        )
        if (
            not len(front_labels)
            or not len(back_labels)
            or np.isin(front_labels, back_labels).any()
        ):
            raise InputError("a cutting plane does not cut the bone in two")
        sides.append((np.isin(labels, front_labels), np.isin(labels, back_labels) | section))
    if len(planes) == 1:
        side_indices = [int(np.argmin([side.sum() for side in sides[0]]))]
    else:
        pairs = [(first, second) for first in (0, 1) for second in (0, 1)]
        first, second = max(
            pairs, key=lambda pair: np.count_nonzero(sides[0][pair[0]] & sides[1][pair[1]])
        )
        if not (sides[0][first] & sides[1][second]).any():
            raise InputError("the cutting planes have no single piece of bone between them")
        is_outside = (sides[0][first] ^ sides[1][second]) & (labels > 0)
        is_between = sides[0][first] & sides[1][second]
        # In a curved jaw, the piece may pass behind one plane, but only to reach the other cut.
        heights_mm = ((points_mm[:, None] - origins_mm) * normals).sum(2) * [
            1 - 2 * first,
            1 - 2 * second,
        ]
        overrun_mm = heights_mm[sections[0] | sections[1]].min(0) - heights_mm[is_between].min(0)
        if (
            np.count_nonzero(is_outside) * mask.grid.voxel_mm3 > _MAX_LOOSE_MM3
            or overrun_mm.max() > _MAX_OVERRUN_MM
        ):
            raise InputError(
                "a cutting plane also cuts off bone that is not between the two, such as the "
                "jaw's other side; turn it so that it crosses the jaw once"
            )
        side_indices = [first, second]
    is_resected, cut_planes = np.zeros(len(points_mm), bool), []
    for index, side_index in enumerate(side_indices):
        is_resected |= sides[index][side_index]
        normal, section_mm = (1 - 2 * side_index) * normals[index], points_mm[sections[index]]
        section_mm -= np.outer((section_mm - origins_mm[index]) @ normal, normal)
        cut_planes.append(CutPlane(section_mm.mean(0), normal, section_mm))
    region_kji = np.zeros_like(cut_kji)
    region_kji.flat[flat_indices[is_resected]] = True
    selection = BoneSelection(points_mm[is_resected], points_mm[~is_resected])
    return Volume(region_kji, mask.ijk_to_mm).crop_to_foreground(), PlanesCut(cut_planes, selection)


def resolve_fill_region(bone: Bone, region: Region) -> Mesh | Volume:
    """Convert a markup to a mask, and return a mask or a mesh unchanged."""
    match region:
        case Box():
            return create_box_region(region.lps_to_box)
        case ClosedCurve():
            return create_curve_region(bone, region.points_lps_mm)
        case CuttingPlanes():
            return cut_along_planes(bone, region.origins_and_normals.tolist())[0]
    return region
