"""Selects the components of the network's prediction that are defects, on the anatomy's grid."""

import numpy as np
from scipy import ndimage

from cranioshape.atlas.anatomy import SPACING_MM, Anatomy
from cranioshape.atlas.regions import ARCH_CENTRE_Y_MM, BODY_HALF_ANGLE_RAD
from cranioshape.geometry.morphology import iterate_label_masks
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.schema.bone_annotations import DroppedComponent, DropReason

# In the atlas frame. A 15 mm hole in thin bone has about 350 mm³.
MIN_DEFECT_MM3 = 200.0
_CORE_PROBABILITY, _MIN_CORE_FRACTION = 0.9, 0.15
_MIN_SCANNED_FRACTION = 0.15
_CONNECTIVITY = np.ones((3, 3, 3))

NO_GAP_LOGIT = -20.0


def create_dropped_component(mask_lps: Volume, reason: DropReason) -> DroppedComponent:
    points_mm = mask_lps.get_foreground_points_mm()
    volume_mm3 = len(points_mm) * mask_lps.grid.voxel_mm3
    return DroppedComponent(reason, volume_mm3, tuple(points_mm.mean(0).tolist()))


def measure_scanned_fraction(mask_lps: Volume, scan_lps: Grid) -> float:
    points_mm = mask_lps.get_foreground_points_mm(50_000)
    return len(scan_lps.find_voxel_indices(points_mm)) / len(points_mm)


def _find_lost_end(is_missing: np.ndarray, is_bone: np.ndarray, grid: Grid) -> np.ndarray:
    """Return the prediction past a mandible's last fragment, if another gap joins fragments.

    An end is mirrored from the other side, but separate fragments give no reliable midline.
    """
    x_mm, y_mm, _ = np.moveaxis(grid.centres_mm, -1, 0)
    angles_rad = np.arctan2(x_mm, ARCH_CENTRE_Y_MM - y_mm)
    is_end = np.zeros_like(is_missing)
    for signed_angles_rad in (angles_rad, -angles_rad):
        if (max_angle_rad := signed_angles_rad[is_bone].max(initial=-np.pi)) < BODY_HALF_ANGLE_RAD:
            is_end |= is_missing & (signed_angles_rad > max_angle_rad)
    bone_labels = ndimage.maximum_filter(ndimage.label(is_bone, _CONNECTIVITY)[0], 3)
    labels, label_count = ndimage.label(is_missing & ~is_end, _CONNECTIVITY)
    is_large = np.bincount(labels.ravel()) * SPACING_MM**3 > 5 * MIN_DEFECT_MM3
    gap_labels = [
        label for label in range(1, label_count + 1)
        if is_large[label] and np.count_nonzero(np.unique(bone_labels[labels == label])) > 1
    ]  # fmt: skip
    if not gap_labels:
        return np.zeros_like(is_end)
    # Past a slanted cut, the end begins before the bone stops.
    stub_labels = np.setdiff1d(labels[ndimage.maximum_filter(is_end, 3)], [0, *gap_labels])
    return is_end | np.isin(labels, stub_labels)


def _find_largest_labels(labels: np.ndarray, is_stated: np.ndarray) -> set[int]:
    """Return the label that fills the most of each connected component of `is_stated`."""
    is_filled = is_stated & (labels > 0)
    if not is_filled.any():
        return set()
    components, labels = ndimage.label(is_stated, _CONNECTIVITY)[0][is_filled], labels[is_filled]
    return {
        int(np.bincount(labels[components == label]).argmax()) for label in np.unique(components)
    }


def select_real_gaps(
    probability_lps: Volume,
    is_bone: np.ndarray,
    anatomy: Anatomy,
    scan_lps: Grid,
    is_stated: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, list[DroppedComponent]]:
    """Return the mask of the real gaps, its neighbourhood, and the dropped components.

    Args:
        is_stated: Where the user states that bone is missing. The largest component in each
            connected region is kept, whatever its size or probability.
    """
    is_missing, dropped = (probability_lps.array_kji > 0.5) & ~is_bone, []
    is_lost_end = np.zeros_like(is_missing)
    if anatomy.has_condyles:
        is_lost_end = _find_lost_end(is_missing, is_bone, anatomy.grid)
        is_lost_end &= not (is_lost_end & is_stated).any()
    if is_lost_end.any():
        is_missing &= ~is_lost_end
        dropped.append(
            create_dropped_component(
                Volume(is_lost_end, probability_lps.ijk_to_mm), DropReason.LOST_END
            )
        )
    labels = Volume(ndimage.label(is_missing, _CONNECTIVITY)[0], probability_lps.ijk_to_mm)
    is_beside_bone = ndimage.maximum_filter(is_bone, 3)
    stated_labels = _find_largest_labels(labels.array_kji, is_stated)
    for label, (box, component) in enumerate(iterate_label_masks(labels), 1):
        if label in stated_labels:
            continue
        is_component = component.array_kji
        rejections = {
            DropReason.TOO_SMALL: is_component.sum() * SPACING_MM**3 < MIN_DEFECT_MM3,
            DropReason.LOW_CONFIDENCE: (
                probability_lps.array_kji[box][is_component] > _CORE_PROBABILITY
            ).mean()
            < _MIN_CORE_FRACTION,
            DropReason.DISCONNECTED: not is_beside_bone[box][is_component].any(),
            DropReason.OUTSIDE_SCAN: measure_scanned_fraction(component, scan_lps)
            < _MIN_SCANNED_FRACTION,
        }
        if any(rejections.values()):
            is_missing[box] &= ~is_component
            dropped.append(
                create_dropped_component(component, next(filter(rejections.get, rejections)))
            )
    near_gaps = ndimage.maximum_filter(is_missing, 7) & ~ndimage.maximum_filter(is_lost_end, 3)
    return is_missing, near_gaps, dropped
