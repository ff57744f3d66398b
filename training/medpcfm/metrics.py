"""Chamfer distance, Dice, boundary Dice and HD95."""

import numpy as np
from scipy.spatial import KDTree

from cranioshape.completion.point_cloud_flow import compute_unit_box_transform
from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.overlap import (
    compute_boundary_dice,
    compute_dice,
    compute_hausdorff_95_mm,
)
from cranioshape.geometry.transforms import get_scale_factor
from cranioshape.geometry.volume import Volume
from cranioshape.geometry.voxelising import voxelise
from training.medpcfm.examples import EvaluationCase, subsample_mask


def compute_chamfer_metrics(case: EvaluationCase, points_mm: np.ndarray) -> dict[str, float]:
    """Return the sum of both directions' mean distances, to as many ground-truth points."""
    truth_mm = case.missing_mm[: len(points_mm)]
    point_set_pairs = ((points_mm, truth_mm), (truth_mm, points_mm))
    atlas_chamfer_mm = sum(
        KDTree(target).query(source)[0].mean() for source, target in point_set_pairs
    )
    return {
        "chamfer": atlas_chamfer_mm
        * get_scale_factor(compute_unit_box_transform(case.bone_mm.vertices)),
        "chamfer_mm": atlas_chamfer_mm / get_scale_factor(case.to_atlas),
        "points": len(points_mm),
    }


def compute_voxel_metrics(
    predicted: Mesh | Volume, bone: Volume, truth: Volume, stride: int
) -> dict[str, float]:
    """Score a closed surface in LPS, or a mask on the case's grid, excluding `bone`."""
    bone, truth = subsample_mask(bone, stride), subsample_mask(truth, stride)
    mask = (
        voxelise(predicted, bone.grid)
        if isinstance(predicted, Mesh)
        else subsample_mask(predicted, stride)
    )
    mask = Volume(mask.array_kji & ~bone.array_kji, bone.ijk_to_mm)
    if not mask.array_kji.any():
        diagonal_mm = float(
            np.linalg.norm(np.ptp(bone.crop_to_foreground().grid.corners_mm, axis=0))
        )
        return {"dice": 0.0, "boundary_dice": 0.0, "hd95_mm": diagonal_mm}
    return {
        "dice": compute_dice(mask.array_kji, truth.array_kji),
        "boundary_dice": compute_boundary_dice(mask, truth, bone),
        "hd95_mm": compute_hausdorff_95_mm(mask, truth),
    }
