"""Detect metal in a CT.

Thin titanium, and any metal in a scan with a low saturation value, stays below `METAL_HU`. It is
recognized relative to the scan's own cortical bone.
"""

import numpy as np

from cranioshape.atlas.regions import DENTAL_REGION, PETROUS_REGION, is_in_regions
from cranioshape.geometry.morphology import ConnectedComponents, dilate
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.transforms import transform_points
from cranioshape.geometry.volume import Volume
from cranioshape.segmentation.localization import AtlasPose

# Scanners saturate at 3071, and the densest bone stays under 2500.
METAL_HU = 2900
# Cortical bone stays under 2000, but for the overshoot of a sharp kernel, which raises all of it.
_MAX_CORTEX_HU, _MAX_ENAMEL_HU = 2000, 2500
_CORTEX_QUANTILE = 0.95
_METAL_TO_CORTEX_RATIO, _SATURATION_TO_CORTEX_RATIO = 1.35, 1.2
# Noise peaks are smaller, and a 1.5 x 4 mm screw has 7 mm³.
_MIN_FAINT_METAL_MM3 = 4.0


def find_metal(ct: Volume, dense_hu: np.ndarray, pose: AtlasPose) -> Volume | None:
    """Return the cropped mask of metal in the voxels of `ct`, or None if there is none.

    Args:
        dense_hu: (N,) values of the voxels above the bone threshold.
    """
    cortex_hu, max_hu = np.quantile(dense_hu, _CORTEX_QUANTILE), ct.array_kji.max()
    threshold_hu = max(_METAL_TO_CORTEX_RATIO * cortex_hu, _MAX_CORTEX_HU)
    if max_hu > _SATURATION_TO_CORTEX_RATIO * cortex_hu:
        threshold_hu = min(threshold_hu, max_hu)
    candidates = Volume(ct.array_kji >= min(threshold_hu, METAL_HU), ct.ijk_to_mm)
    if not candidates.array_kji.any():
        return None
    candidates = candidates.crop_to_foreground()
    hu_kji = ct.crop_to_grid(candidates.grid).array_kji
    # Enamel and the otic capsule are as bright as faint metal. There, only saturation counts.
    atlas_mm = transform_points(pose.lps_to_skull_atlas, candidates.get_foreground_points_mm())
    faint_kji = candidates.array_kji.copy()
    faint_kji[candidates.array_kji] = ~is_in_regions((DENTAL_REGION, PETROUS_REGION), atlas_mm)
    faint_kji |= hu_kji >= max(max_hu, _MAX_ENAMEL_HU)
    components = ConnectedComponents(faint_kji)
    metal_kji = components.build_mask(components.sizes * ct.grid.voxel_mm3 >= _MIN_FAINT_METAL_MM3)
    metal_kji |= hu_kji >= METAL_HU
    return Volume(metal_kji, candidates.ijk_to_mm).crop_to_foreground() if metal_kji.any() else None


def resample_metal(metal: Volume | None, dense: Volume) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of `metal`, without and with its blooming, on the 1 mm grid of `dense`."""
    if metal is None:
        return np.zeros_like(dense.array_kji), np.zeros_like(dense.array_kji)
    core_kji = resample_volume(metal, dense.grid).array_kji > 0.1
    # A thin plate can pass between the centres of the coarser voxels.
    core_kji[*dense.grid.find_voxel_indices(metal.get_foreground_points_mm()).T] = True
    blooming_kji = dilate(core_kji, 3)
    # Under a plate the bright voxels are bone after all, and join the bone beyond them.
    blooming_kji &= dilate(core_kji, 1) | ~dilate(dense.array_kji & ~blooming_kji, 2)
    return core_kji, blooming_kji
