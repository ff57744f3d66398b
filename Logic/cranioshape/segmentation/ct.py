"""Automatic segmentation of one bone from a CT in Hounsfield units.

What to keep and what to fill is decided on 1 mm voxels along an atlas's axes, so that neither
the scan's voxels nor its pose matter. The surface then comes from the scan's own voxels.
"""

from dataclasses import dataclass

import numpy as np

from cranioshape.atlas.anatomy import Anatomy
from cranioshape.atlas.regions import INTERIOR_POINT_MM
from cranioshape.geometry.morphology import ConnectedComponents, apply_maximum_filter, dilate, erode
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.signed_distance import interpolate_volume
from cranioshape.geometry.transforms import build_affine, transform_points
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.io.intensity import MIN_BONE_HU, SOFT_TISSUE_HU
from cranioshape.runtime.memory import release_free_memory
from cranioshape.schema.bone_annotations import (
    BoneChange,
    ChangeCode,
)
from cranioshape.segmentation.changes import list_changes_by_component, list_changes_by_label
from cranioshape.segmentation.cradle import find_cradle
from cranioshape.segmentation.findings import Findings
from cranioshape.segmentation.hole_filling import find_false_holes, find_marrow
from cranioshape.segmentation.localization import AtlasPose, locate_bone
from cranioshape.segmentation.metal import find_metal, resample_metal
from cranioshape.segmentation.possible_defects import find_possible_defects
from cranioshape.segmentation.separation import label_bones, select_target_bone
from cranioshape.segmentation.small_components import MIN_COMPONENT_MM3

# A blurred edge lies at half of the local peak. The upper limit biases dense bone outwards, as a
# slightly undersized part can still be inserted.
_SURFACE_RANGE_HU = (MIN_BONE_HU, 700.0)
_MIN_MARROW_SPACE_MM3 = 60
_SLAB_VOXEL_COUNT = 4_000_000


@dataclass(frozen=True)
class LabelledCt:
    """What the segmentations of all bones in one CT share. Arrays lie on `grid`."""

    ct: Volume
    """Cropped to `grid`."""
    threshold_hu: float | None
    pose: AtlasPose
    grid: Grid
    hu_kji: np.ndarray
    dense_kji: np.ndarray
    metal: Volume | None
    """On the scan's own voxels."""
    metal_kji: np.ndarray
    cradle_kji: np.ndarray
    exposed_kji: np.ndarray
    labels_kji: np.ndarray
    changes: list[BoneChange]
    distant_changes: list[BoneChange]


def subsample_ct(ct: Volume, spacing_mm: float) -> Volume:
    """Return a strided copy of `ct`, with a spacing of about `spacing_mm` or its own."""
    strides_kji = np.maximum(np.rint(spacing_mm / ct.grid.spacing_kji_mm), 1).astype(int)
    return Volume(
        np.nan_to_num(
            ct.array_kji[tuple(slice(None, None, stride) for stride in strides_kji)], nan=-1000
        ),
        ct.ijk_to_mm @ build_affine(np.diag(strides_kji[::-1])),
    )


def _create_working_grid(dense: Volume, pose: AtlasPose) -> tuple[Grid, list[BoneChange]]:
    """Return a 1 mm grid around the dense voxels near the atlas, and a change for the others."""
    atlas_mm = transform_points(pose.lps_to_atlas, dense.get_foreground_points_mm())
    min_mm, max_mm = pose.anatomy.bounds_mm
    is_near = ((atlas_mm > min_mm) & (atlas_mm < max_mm)).all(1)
    distant_kji = np.zeros_like(dense.array_kji)
    distant_kji[dense.array_kji] = ~is_near
    distant_changes = list_changes_by_label(
        Volume(distant_kji, dense.ijk_to_mm), ChangeCode.DISTANT_OBJECT
    )
    return Grid.from_points(atlas_mm[is_near], 1.0, 9.0).apply_transform(
        np.linalg.inv(pose.lps_to_atlas)
    ), distant_changes


def _crop_to_points(ct: Volume, points_mm: np.ndarray, margin_mm: float) -> Volume:
    """Return a view of `ct` that covers the (N, 3) `points_mm`."""
    box = ct.grid.get_bounding_box(points_mm, margin_mm)
    starts = np.maximum([axis.start for axis in box], 0)
    view_kji = ct.array_kji[tuple(map(slice, starts, [axis.stop for axis in box]))]
    return Volume(view_kji, ct.ijk_to_mm @ build_affine(np.eye(3), starts[::-1]))


def _compute_native_occupancy(
    ct: Volume, gain: Volume, solid: Volume
) -> tuple[Volume, list[BoneChange]]:
    """Return the bone's occupancy on the grid of `ct`, and the noise that was removed from it."""
    occupancy_kji = np.empty(ct.array_kji.shape, np.float32)
    slab_size = max(1, _SLAB_VOXEL_COUNT // occupancy_kji[0].size)
    for k in range(0, len(occupancy_kji), slab_size):
        slab_kji = occupancy_kji[k : k + slab_size]
        grid = Grid(slab_kji.shape, ct.ijk_to_mm @ build_affine(np.eye(3), (0, 0, k)))
        np.subtract(ct.array_kji[k : k + slab_size], np.float32(SOFT_TISSUE_HU), out=slab_kji)
        slab_kji *= resample_volume(gain, grid).array_kji
        np.fmax(slab_kji, resample_volume(solid, grid).array_kji, out=slab_kji)
    occupancy = Volume(occupancy_kji.clip(0, 1, out=occupancy_kji), ct.ijk_to_mm)
    components = ConnectedComponents(occupancy_kji > 0.5)
    is_noise = components.sizes * ct.grid.voxel_mm3 < MIN_COMPONENT_MM3
    noise_kji = components.build_mask(is_noise)
    occupancy_kji[noise_kji] = 0
    return occupancy, list_changes_by_label(
        Volume(noise_kji, ct.ijk_to_mm), ChangeCode.SURFACE_NOISE
    )


def _get_surface_range_hu(threshold_hu: float | None) -> tuple[float, float]:
    return _SURFACE_RANGE_HU if threshold_hu is None else (threshold_hu, threshold_hu)


def _find_centre_kji(grid: Grid, pose: AtlasPose) -> np.ndarray:
    return grid.apply_transform(pose.lps_to_atlas).to_indices_kji(np.array(INTERIOR_POINT_MM))


def label_ct(ct: Volume, anatomy: Anatomy | None, threshold_hu: float | None) -> LabelledCt:
    """Locate the head, and tell its bones from each other, from metal and from a cradle."""
    min_hu = _get_surface_range_hu(threshold_hu)[0]
    coarse_ct = subsample_ct(ct, 2.0)
    pose = locate_bone(coarse_ct, min_hu, anatomy)
    grid, distant_changes = _create_working_grid(
        Volume(coarse_ct.array_kji > min_hu, coarse_ct.ijk_to_mm), pose
    )
    ct = _crop_to_points(ct, grid.corners_mm, 0)
    hu = resample_volume(ct, grid, fill_value=np.nan)
    cradle_kji, exposed_kji = find_cradle(
        hu.apply_transform(pose.lps_to_skull_atlas), min_hu, _find_centre_kji(grid, pose)
    )
    hu_kji = np.nan_to_num(hu.array_kji, copy=False, nan=-1000)

    def to_volume(array_kji: np.ndarray) -> Volume:
        return Volume(array_kji, grid.ijk_to_mm)

    dense_kji = hu_kji > min_hu
    metal = find_metal(ct, hu_kji[dense_kji], pose)
    metal_core_kji, metal_kji = resample_metal(metal, to_volume(dense_kji))
    changes = list_changes_by_component(to_volume(metal_core_kji), ChangeCode.METAL)
    changes += list_changes_by_component(to_volume(cradle_kji), ChangeCode.SUPPORT)
    # Over a defect, a cradle would be mistaken for thin bone.
    hu_kji[cradle_kji] = SOFT_TISSUE_HU
    candidates = to_volume(dense_kji & ~metal_kji & ~cradle_kji)
    labels_kji = label_bones(candidates, hu_kji, pose)
    return LabelledCt(
        ct, threshold_hu, pose, grid, hu_kji, dense_kji, metal, metal_kji, cradle_kji, exposed_kji,
        labels_kji, changes, distant_changes,
    )  # fmt: skip


def extract_bone(
    labelled: LabelledCt, anatomy: Anatomy
) -> tuple[Volume, list[BoneChange], Findings]:
    """Return the bone's cropped occupancy, the changes to it, and the other findings."""
    grid, pose, hu_kji, metal = labelled.grid, labelled.pose, labelled.hu_kji, labelled.metal
    dense_kji, metal_kji, cradle_kji = labelled.dense_kji, labelled.metal_kji, labelled.cradle_kji
    min_hu, max_hu = _get_surface_range_hu(labelled.threshold_hu)
    centre_kji, changes = _find_centre_kji(grid, pose), list(labelled.changes)

    def to_volume(array_kji: np.ndarray) -> Volume:
        return Volume(array_kji, grid.ijk_to_mm)

    bone_kji, other_jaw_kji, separation_changes = select_target_bone(
        to_volume(dense_kji & ~metal_kji & ~cradle_kji), labelled.labels_kji, hu_kji, pose, anatomy
    )
    foreign_kji = metal_kji | dense_kji & ~bone_kji

    added_kji, vault_centre_kji = np.zeros_like(bone_kji), None
    possible_defects = []
    if anatomy.has_cranial_cavity:
        vault_centre_kji = centre_kji
        patches_kji = find_false_holes(bone_kji | metal_kji, hu_kji, centre_kji)
        possible_defects = find_possible_defects(
            to_volume(patches_kji > 0), centre_kji, pose.lps_to_atlas
        )
        if labelled.threshold_hu is not None:
            # The user has stated that so faint a ridge is not bone.
            for mask in possible_defects:
                patches_kji[mask.crop_to_grid(grid).array_kji] = 0
            possible_defects = []
        for mask in possible_defects:
            changes += list_changes_by_label(mask, ChangeCode.POSSIBLE_DEFECT)
        changes += list_changes_by_label(to_volume(patches_kji), ChangeCode.THIN_BONE)
        added_kji = patches_kji > 0
    marrow_kji = find_marrow(
        bone_kji | added_kji, hu_kji, anatomy.marrow_radius_mm, vault_centre_kji
    )
    marrow_kji &= ~metal_kji
    changes += list_changes_by_label(to_volume(marrow_kji), ChangeCode.MARROW)
    filled_kji = bone_kji | added_kji | marrow_kji
    # Small spaces are filled only in the interior; at the surface they would form bumps.
    marrow_components = ConnectedComponents(marrow_kji)
    added_kji |= marrow_components.build_mask(marrow_components.sizes > _MIN_MARROW_SPACE_MM3)

    peak_hu_kji = apply_maximum_filter(hu_kji, include_diagonals=True)
    surface_hu_kji = ((peak_hu_kji + np.float32(SOFT_TISSUE_HU)) / 2).clip(min_hu, max_hu)
    # The outermost layer is left to the scan's own values, which place it within a voxel.
    closed_kji = erode(dilate(added_kji | bone_kji & (hu_kji > surface_hu_kji), 2), 2) & filled_kji
    beside_added_kji = dilate(added_kji, 2) & (
        erode(filled_kji, 1) | closed_kji & (hu_kji <= surface_hu_kji)
    )
    solid_kji = added_kji | beside_added_kji | erode(filled_kji, 2)
    is_allowed_kji = dilate(filled_kji, 2) & ~dilate(foreign_kji, 1) | filled_kji
    gain_kji = is_allowed_kji / (2 * (surface_hu_kji - np.float32(SOFT_TISSUE_HU)))
    del peak_hu_kji, surface_hu_kji, closed_kji, beside_added_kji, marrow_components, is_allowed_kji
    release_free_memory()
    ct = _crop_to_points(
        labelled.ct, to_volume(filled_kji & ~erode(filled_kji, 1)).get_foreground_points_mm(), 3
    )
    occupancy, noise_changes = _compute_native_occupancy(
        ct, to_volume(gain_kji), to_volume(solid_kji)
    )
    # The outermost layer is partial volume.
    other_jaw_kji = erode(other_jaw_kji, 1)
    metal_mm = metal.get_foreground_points_mm() if metal else np.zeros((0, 3))
    findings = Findings(
        scanned_metal=metal,
        metal_mm=metal_mm[interpolate_volume(to_volume(cradle_kji), metal_mm) == 0],
        other_jaw_mm=to_volume(other_jaw_kji & ~erode(other_jaw_kji, 1)).get_foreground_points_mm(),
        possible_defects=tuple(possible_defects),
        exposed_mm=to_volume(labelled.exposed_kji & bone_kji).get_foreground_points_mm(),
    )
    changes += separation_changes + noise_changes + labelled.distant_changes
    return occupancy, changes, findings
