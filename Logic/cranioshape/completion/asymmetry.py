"""Defects of the face that leave the cranial cavity closed, found against the other side."""

from functools import cache

import numpy as np

from cranioshape.atlas.anatomy import SKULL, SPACING_MM
from cranioshape.atlas.regions import FACE_REGION
from cranioshape.atlas.volumes import load_atlas, to_atlas_volume
from cranioshape.completion.scan_extent import ScanExtent
from cranioshape.geometry.morphology import ConnectedComponents, dilate
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.volume import Volume

_MIN_ATLAS_DENSITY = 0.3
# One of 68 intact training skulls has more bone than this with no counterpart within 3 voxels.
_MIN_UNMATCHED_MM3, _TOLERANCE_VOXELS = 700.0, 3
_MIN_SCAN_DEPTH_MM = 4.0
# Bone that is displaced, not missing, has unmatched bone of its own nearby.
_DISPLACEMENT_VOXELS, _MAX_DISPLACED_FRACTION = 10, 0.25


@cache
def _get_face_mask() -> np.ndarray:
    grid = SKULL.grid
    is_face = dilate(
        resample_volume(to_atlas_volume(load_atlas(SKULL.name)), grid).array_kji
        > _MIN_ATLAS_DENSITY,
        2,
    )
    points_mm = Volume(is_face, grid.ijk_to_mm).get_foreground_points_mm()
    is_face[is_face] = FACE_REGION.contains(points_mm)
    return is_face


def find_one_sided_defects(bone_lps: Volume, scan_extent: ScanExtent) -> list[np.ndarray]:
    """Return a region around each part of the face that only the other side has.

    Args:
        bone_lps: The mask of the bone and any estimate, on the skull's grid.
    """
    is_bone = bone_lps.array_kji
    is_unmatched = is_bone[..., ::-1] & ~dilate(is_bone, _TOLERANCE_VOXELS)
    is_surplus = is_unmatched[..., ::-1].copy()
    is_unmatched &= _get_face_mask()
    points_mm = Volume(is_unmatched, bone_lps.ijk_to_mm).get_foreground_points_mm()
    is_unmatched[is_unmatched] = scan_extent.measure_depths_mm(points_mm) > _MIN_SCAN_DEPTH_MM
    if np.count_nonzero(is_unmatched) * SPACING_MM**3 < _MIN_UNMATCHED_MM3:
        return []
    components, regions = ConnectedComponents(is_unmatched), []
    for label in np.flatnonzero(components.sizes * SPACING_MM**3 >= _MIN_UNMATCHED_MM3):
        is_component = components.build_mask(np.arange(len(components.sizes)) == label)
        surplus_count = np.count_nonzero(is_surplus & dilate(is_component, _DISPLACEMENT_VOXELS))
        if surplus_count < _MAX_DISPLACED_FRACTION * components.sizes[label]:
            regions.append(dilate(is_component, _TOLERANCE_VOXELS + 2))
    return regions
