"""Noise in a user's mask or mesh. A part would otherwise be trimmed to pass each component."""

import numpy as np

from cranioshape.geometry.morphology import ConnectedComponents, sum_blocks
from cranioshape.geometry.volume import Volume
from cranioshape.schema.bone_annotations import (
    BoneChange,
    ChangeCode,
)
from cranioshape.segmentation.changes import list_changes_by_label

MIN_COMPONENT_MM3 = 20.0


def remove_small_components(occupancy: Volume) -> list[BoneChange]:
    """Zero the components under `MIN_COMPONENT_MM3` in place, and return the change if any."""
    is_bone = (
        occupancy.array_kji if occupancy.array_kji.dtype == bool else occupancy.array_kji > 0.5
    )
    # Labelling blocks is eight times faster. What lies within a block of the bone counts as bone.
    counts_kji = sum_blocks(
        np.pad(is_bone, [(0, size % 2) for size in is_bone.shape]).view(np.uint8)
    )
    components = ConnectedComponents(counts_kji > 0)
    sizes_mm3 = (
        components.compute_fractions_in(counts_kji) * components.sizes * occupancy.grid.voxel_mm3
    )
    if not (is_small := (sizes_mm3 > 0) & (sizes_mm3 < MIN_COMPONENT_MM3)).any():
        return []
    blocks_kji = components.build_mask(is_small).repeat(2, 2).repeat(2, 1).repeat(2, 0)
    removed_kji = is_bone & blocks_kji[tuple(map(slice, is_bone.shape))]
    occupancy.array_kji[removed_kji] = 0
    return list_changes_by_label(
        Volume(removed_kji, occupancy.ijk_to_mm), ChangeCode.MASK_NOISE, limit_mm3=MIN_COMPONENT_MM3
    )
