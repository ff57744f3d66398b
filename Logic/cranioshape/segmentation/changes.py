"""Summarizes changed voxels as `BoneChange`s."""

import numpy as np
from scipy import ndimage

from cranioshape.geometry.volume import Volume
from cranioshape.schema.bone_annotations import BoneChange, ChangeCode


def list_changes_by_label(
    labels: Volume,
    code: ChangeCode,
    component_count: int | None = None,
    limit_mm3: float | None = None,
) -> list[BoneChange]:
    """Return one change for each label, largest first. A mask is one label."""
    flat_indices = np.flatnonzero(labels.array_kji)
    if not len(flat_indices):
        return []
    _, label_indices, counts = np.unique(
        labels.array_kji.flat[flat_indices], return_inverse=True, return_counts=True
    )
    indices_kji = np.unravel_index(flat_indices, labels.array_kji.shape)
    centres_kji = np.stack([np.bincount(label_indices, axis) / counts for axis in indices_kji], 1)
    centres_mm = labels.grid.to_positions_mm(centres_kji).round(1).tolist()
    volumes_mm3 = (counts * labels.grid.voxel_mm3).round(1).tolist()
    return [
        BoneChange(code, volumes_mm3[index], tuple(centres_mm[index]), component_count, limit_mm3)
        for index in np.argsort(-counts, kind="stable")
    ]


def list_changes_by_component(mask: Volume, code: ChangeCode) -> list[BoneChange]:
    """Return one change for each connected component of `mask`, largest first."""
    if not mask.array_kji.any():
        return []
    mask = mask.crop_to_foreground()
    labels_kji = ndimage.label(mask.array_kji, np.ones((3, 3, 3)))[0]
    return list_changes_by_label(Volume(labels_kji, mask.ijk_to_mm), code)
