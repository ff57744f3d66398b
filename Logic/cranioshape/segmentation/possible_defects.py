"""Which of the holes that segmentation closed may be real: a resorbed or a cement flap."""

import numpy as np

from cranioshape.atlas.regions import THIN_BONE_REGIONS, is_in_regions
from cranioshape.geometry.mesh import build_orthonormal_frames, compute_norms, normalize_vectors
from cranioshape.geometry.morphology import ConnectedComponents, dilate
from cranioshape.geometry.transforms import transform_points
from cranioshape.geometry.volume import Volume
from cranioshape.schema.bone_annotations import BoneChange, ChangeCode

# Discs of 15 mm, the smallest defect, and of 30 mm, which healthy thin bone seldom exceeds.
_MIN_AREA_MM2, _MIN_THIN_REGION_AREA_MM2 = 175.0, 700.0
# A flap resorbs in patches, with remnants of bone between them.
_CLUSTER_RADIUS_MM = 3
# Healthy bone is thin on both sides of the head.
_MIRROR_DISTANCE_MM, _MIN_MIRROR_AREA_FRACTION = 20.0, 0.3
_THIN_REGION_FRACTION = 0.75


def _measure_area_mm2(points_mm: np.ndarray, centre_mm: np.ndarray) -> float:
    """Return the area that voxels of 1 mm cover, as seen from `centre_mm`."""
    tangents = build_orthonormal_frames(normalize_vectors(points_mm.mean(0) - centre_mm))[:2]
    return float(len(np.unique(np.floor(points_mm @ tangents.T), axis=0)))


def find_possible_defects(
    patches: Volume, centre_kji: np.ndarray, lps_to_atlas: np.ndarray
) -> list[Volume]:
    """Return a cropped mask for each cluster of `patches` that thin bone does not explain.

    Args:
        patches: The mask of the closed holes, on a grid of 1 mm voxels.
        centre_kji: The centre of the vault.
    """
    if not patches.array_kji.any():
        return []
    centre_mm, patches = patches.grid.to_positions_mm(centre_kji), patches.crop_to_foreground()
    clusters = ConnectedComponents(dilate(patches.array_kji, _CLUSTER_RADIUS_MM))
    labels = np.arange(len(clusters.sizes))
    masks = [
        Volume(
            clusters.build_mask(labels == label) & patches.array_kji, patches.ijk_to_mm
        ).crop_to_foreground()
        for label in labels[1:]
    ]
    areas_mm2 = np.array(
        [_measure_area_mm2(mask.get_foreground_points_mm(), centre_mm) for mask in masks]
    )
    atlas_mm = [transform_points(lps_to_atlas, mask.get_foreground_points_mm()) for mask in masks]
    centres_mm = np.array([points_mm.mean(0) for points_mm in atlas_mm])
    selected = []
    for index in np.flatnonzero(areas_mm2 >= _MIN_AREA_MM2):
        is_thin_region = is_in_regions(THIN_BONE_REGIONS, atlas_mm[index])
        is_mirror = compute_norms(centres_mm * [-1, 1, 1] - centres_mm[index]) < _MIRROR_DISTANCE_MM
        is_mirror[index] = False
        is_symmetric = areas_mm2[is_mirror].sum() >= _MIN_MIRROR_AREA_FRACTION * areas_mm2[index]
        is_small = areas_mm2[index] < _MIN_THIN_REGION_AREA_MM2
        if not (is_thin_region.mean() >= _THIN_REGION_FRACTION and (is_small or is_symmetric)):
            selected.append(masks[index])
    return selected


def describe_possible_defects(changes: tuple[BoneChange, ...]) -> str | None:
    """Return an error message that locates the possible defects among `changes`, if any."""
    centres = [
        "({:.0f}, {:.0f}, {:.0f})".format(*change.centre_lps_mm)
        for change in changes
        if change.code is ChangeCode.POSSIBLE_DEFECT
    ]
    if not centres:
        return None
    return (
        f"has a possible defect at L, P, S = {' and '.join(centres)} mm, such as a resorbed or "
        "cement flap, which was closed as thin bone; to fill it, give --threshold or --remove"
    )
