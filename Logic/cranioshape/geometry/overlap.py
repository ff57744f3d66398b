"""Overlap metrics of two masks on one grid, as the implant literature defines them."""

import numpy as np
from scipy.spatial import KDTree

from cranioshape.geometry.morphology import find_boundary_voxels_mm
from cranioshape.geometry.volume import Volume

# Larger than any implant. A mask that exceeds them is subsampled with a stride.
_MAX_VOXEL_COUNT, _MAX_BOUNDARY_VOXEL_COUNT = 1_000_000, 300_000


def compute_dice(first_kji: np.ndarray, second_kji: np.ndarray) -> float:
    total_count = np.count_nonzero(first_kji) + np.count_nonzero(second_kji)
    return 2 * np.count_nonzero(first_kji & second_kji) / total_count if total_count else 0.0


def compute_hausdorff_95_mm(first: Volume, second: Volume) -> float:
    """Return the 95th percentile of both directions' surface distances, pooled."""
    first_mm, second_mm = (
        find_boundary_voxels_mm(first.crop_to_foreground()),
        find_boundary_voxels_mm(second.crop_to_foreground()),
    )
    stride = 1 + max(len(first_mm), len(second_mm)) // _MAX_BOUNDARY_VOXEL_COUNT
    distances_mm = np.r_[
        KDTree(first_mm).query(second_mm[::stride])[0],
        KDTree(second_mm).query(first_mm[::stride])[0],
    ]
    return float(np.percentile(distances_mm, 95))


def compute_boundary_dice(
    first: Volume, second: Volume, bone: Volume, max_distance_mm: float = 10.0
) -> float:
    """Return the Dice score of the voxels within `max_distance_mm` of `bone`."""
    union_indices = np.flatnonzero(first.array_kji | second.array_kji)
    union_indices = union_indices[:: 1 + len(union_indices) // _MAX_VOXEL_COUNT]
    indices_kji = np.unravel_index(union_indices, first.array_kji.shape)
    points_mm = first.grid.to_positions_mm(np.stack(indices_kji, 1))
    tree = KDTree(
        find_boundary_voxels_mm(
            bone.crop(bone.grid.get_bounding_box(points_mm, max_distance_mm + 2))
        )
    )
    is_near = (
        tree.query(points_mm, distance_upper_bound=max_distance_mm, workers=-1)[0]
        <= max_distance_mm
    )
    return compute_dice(
        first.array_kji[indices_kji][is_near], second.array_kji[indices_kji][is_near]
    )
