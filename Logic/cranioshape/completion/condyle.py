"""An estimated condyle, moved into the skull's mandibular fossa."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from cranioshape.atlas.anatomy import MANDIBLE
from cranioshape.atlas.regions import CONDYLE_AXIS, CONDYLE_HEIGHT_MM, MIN_RAMUS_X_MM
from cranioshape.completion.gaps import NO_GAP_LOGIT
from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.mesh import compute_norms
from cranioshape.geometry.transforms import build_reflection, fit_similarity, transform_points
from cranioshape.geometry.volume import Volume

# The skull within each radius of the intact condyle is registered on the other side in turn.
_REGISTRATION_RADII_MM = (120.0,) * 50 + (45.0,) * 10 + (25.0,) * 10
_REGISTRATION_POINT_COUNT = 1500
_MAX_FOSSA_RESIDUAL_MM, _MAX_JOINT_SPACE_MM, _MAX_SHIFT_MM = 2.0, 15.0, 25.0


def find_condyles_mm(is_bone: np.ndarray, is_missing: np.ndarray) -> list[list[np.ndarray]]:
    """Return the atlas coordinates of the intact condyles, then those of the estimated ones.

    Args:
        is_bone, is_missing: The remaining and the estimated bone on the mandible's grid.
    """
    is_jaw = is_bone | is_missing
    points_mm = Volume(is_jaw, MANDIBLE.grid.ijk_to_mm).get_foreground_points_mm()
    heights_mm, is_estimated = points_mm @ CONDYLE_AXIS, is_missing[is_jaw]
    condyles_mm: list[list[np.ndarray]] = [[], []]
    for is_ramus in (points_mm[:, 0] > MIN_RAMUS_X_MM, points_mm[:, 0] < -MIN_RAMUS_X_MM):
        if is_ramus.any():
            is_head = is_ramus & (heights_mm > heights_mm[is_ramus].max() - CONDYLE_HEIGHT_MM)
            condyles_mm[int(is_estimated[is_head].mean() > 0.5)].append(points_mm[is_head].mean(0))
    return condyles_mm


def locate_fossa_mm(
    skull_mm: np.ndarray, intact_mm: np.ndarray, estimated_mm: np.ndarray
) -> np.ndarray | None:
    """Return the point that lies in the other fossa as `intact_mm` does in its own.

    It is None unless the (N, 3) surface points `skull_mm` show two fossae that match.
    """
    distances_mm = compute_norms(skull_mm - intact_mm)
    if distances_mm.min(initial=np.inf) > _MAX_JOINT_SPACE_MM:
        return None
    mirror = build_reflection(intact_mm, estimated_mm)
    tree, order = build_kd_tree(skull_mm), np.random.default_rng(0).permutation(len(skull_mm))
    for radius_mm in _REGISTRATION_RADII_MM:
        selected = order[distances_mm[order] < radius_mm][:_REGISTRATION_POINT_COUNT]
        mirrored_mm = transform_points(mirror, skull_mm[selected])
        residuals_mm, nearest = tree.query(mirrored_mm)
        weights = 1 / (1 + (residuals_mm / (radius_mm / 15)) ** 2)
        mirror = fit_similarity(mirrored_mm, skull_mm[nearest], weights, scaling=False) @ mirror
    fossa_mm = transform_points(mirror, intact_mm)
    is_matched = np.quantile(residuals_mm, 0.75) <= _MAX_FOSSA_RESIDUAL_MM
    return (
        fossa_mm if is_matched and compute_norms(fossa_mm - estimated_mm) <= _MAX_SHIFT_MM else None
    )


def move_condyle(
    logits: Tensor,
    is_bone: np.ndarray,
    is_missing: np.ndarray,
    source_mm: np.ndarray,
    target_mm: np.ndarray,
) -> Tensor:
    """Bend the estimate in `logits`, so that `source_mm` moves to `target_mm` and the rim stays."""
    grid = MANDIBLE.grid
    is_rim = is_bone & ndimage.maximum_filter(is_missing, 3)
    centres_mm = grid.centres_mm
    rim_tree = build_kd_tree(centres_mm[is_rim])
    to_rim_mm = ndimage.distance_transform_edt(~is_rim, grid.spacing_kji_mm)
    # The whole head of the condyle moves as one.
    length_mm = max(rim_tree.query(target_mm)[0] - CONDYLE_HEIGHT_MM, CONDYLE_HEIGHT_MM)
    weights = np.sin(np.pi / 2 * (to_rim_mm / length_mm).clip(max=1)) ** 2
    indices_kji = grid.to_indices_kji(centres_mm - weights[..., None] * (target_mm - source_mm))
    channels = [
        ndimage.map_coordinates(
            channel, np.moveaxis(indices_kji, -1, 0), order=1, cval=NO_GAP_LOGIT
        )
        for channel in logits[0].cpu().numpy()
    ]
    return torch.from_numpy(np.stack(channels))[None].to(logits.device)
