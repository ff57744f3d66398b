"""The defects on the input's own grid, from the logits on the anatomy's."""

from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from cranioshape.atlas.anatomy import SPACING_MM
from cranioshape.completion.gaps import (
    MIN_DEFECT_MM3,
    NO_GAP_LOGIT,
    create_dropped_component,
    measure_scanned_fraction,
)
from cranioshape.completion.unet import compute_log_probability
from cranioshape.geometry.morphology import dilate, find_boundary_voxels_mm, iterate_label_masks
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.schema.bone_annotations import (
    DroppedComponent,
    DropReason,
)

MIN_LISTED_MM3 = 20.0
# A defect has this much bone that lies clear of both the remaining bone and the scan's edge.
_MIN_CORE_MM3, _CORE_EDGE_DISTANCE_MM = 40.0, 2.0
_SAMPLED_POINT_COUNT = 4000


@dataclass(frozen=True)
class Defect:
    mask: Volume
    """Cropped, with the input's voxels."""
    scanned_fraction: float
    """The fraction of it that lies inside the input's grid."""

    @property
    def volume_mm3(self) -> float:
        return self.mask.foreground_mm3


def resample_logits(logits: Tensor, source: Grid, target: Grid) -> list[Tensor]:
    """Return each logit as (1, 1, K, J, I) on another grid."""
    volumes = (Volume(channel, source.ijk_to_mm) for channel in logits[0].cpu().numpy())
    resampled = (resample_volume(volume, target, NO_GAP_LOGIT) for volume in volumes)
    return [torch.from_numpy(volume.array_kji)[None, None] for volume in resampled]


def resample_log_probability(target: Grid, logits: Tensor, source: Grid) -> np.ndarray:
    """Return the log probability on `target`. Interpolating logits gives sub-voxel surfaces."""
    channels = resample_logits(logits, source, target)
    return reduce(Tensor.add_, map(compute_log_probability, channels))[0].numpy()


def _measure_core_mm3(
    component: Volume, points_mm: np.ndarray, near_bone: Volume, scan_lps: Grid
) -> float:
    indices_kji = scan_lps.to_indices_kji(points_mm)
    to_edges_mm = np.minimum(indices_kji, np.array(scan_lps.shape_kji) - 1 - indices_kji)
    is_scanned = (to_edges_mm * scan_lps.spacing_kji_mm).min(1) > _CORE_EDGE_DISTANCE_MM
    is_near_bone = near_bone.array_kji[*near_bone.grid.find_voxel_indices(points_mm[is_scanned]).T]
    return component.foreground_mm3 * np.count_nonzero(~is_near_bone) / len(points_mm)


def extract_defects(
    logits: Tensor, observed_lps: Volume, bone_lps: Volume, is_stated: np.ndarray
) -> tuple[list[Defect], list[DroppedComponent]]:
    """Return the defects, largest first, and the components that are not defects.

    Args:
        is_stated: On the grid of `observed_lps`, where the user states that bone is missing. The
            largest component in each connected region is kept, however thin.
    """
    grid = observed_lps.grid
    near_gaps = Volume((logits[0, 2] > NO_GAP_LOGIT).cpu().numpy(), grid.ijk_to_mm)
    if not near_gaps.array_kji.any():
        return [], []
    # The box may reach beyond the input's grid, which is often cropped to the remaining bone.
    cropped_bone = bone_lps.crop(
        bone_lps.grid.get_bounding_box(find_boundary_voxels_mm(near_gaps), margin_mm=1)
    )
    is_missing = resample_log_probability(cropped_bone.grid, logits, grid) > np.log(0.5)
    labels = Volume(ndimage.label(is_missing & ~cropped_bone.array_kji)[0], cropped_bone.ijk_to_mm)
    components = [
        component
        for _, component in iterate_label_masks(labels)
        if component.foreground_mm3 >= MIN_LISTED_MM3
    ]

    near_bone = Volume(dilate(observed_lps.array_kji > 0.25, 1), grid.ijk_to_mm)
    region_labels = (
        ndimage.label(is_stated, np.ones((3, 3, 3)))[0] if is_stated.any() else is_stated
    )
    volume_scale, filled_labels = grid.voxel_mm3 / SPACING_MM**3, {0}
    defects, dropped = [], []
    for component in sorted(components, key=lambda component: -component.foreground_mm3):
        points_mm = component.get_foreground_points_mm(_SAMPLED_POINT_COUNT)
        touched_labels = set(
            np.unique(region_labels[*grid.find_voxel_indices(points_mm).T]).tolist()
        )
        is_stated_defect = bool(touched_labels - filled_labels)
        filled_labels |= touched_labels
        core_mm3 = _measure_core_mm3(component, points_mm, near_bone, bone_lps.grid)
        if not is_stated_defect and component.foreground_mm3 < MIN_DEFECT_MM3 * volume_scale:
            dropped.append(create_dropped_component(component, DropReason.TOO_SMALL))
        elif not is_stated_defect and core_mm3 < _MIN_CORE_MM3 * volume_scale:
            dropped.append(create_dropped_component(component, DropReason.SLIVER))
        else:
            defects.append(Defect(component, measure_scanned_fraction(component, bone_lps.grid)))
    return defects, dropped


def merge_defects(defects: list[Defect], grid: Grid) -> Volume:
    first, *others = (defect.mask.crop_to_grid(grid) for defect in defects)
    for other in others:
        np.logical_or(first.array_kji, other.array_kji, out=first.array_kji)
    return first
