"""Assembly of individually positioned parallel slices into a regular grid."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Volume
from cranioshape.schema.errors import InputError

# Headers round positions, some to a tenth of a millimetre.
_TOLERANCE_MM = 0.11
_MAX_STEP_MM = 7.6
_MAX_ISOLATED_GAP_MM = 3.1
_MIN_STEP_MM = 0.4


@dataclass(frozen=True)
class SliceStack:
    order: np.ndarray
    """The indices of the slices to use, from first to last."""
    origins_ijk: np.ndarray
    """(N, 3): where the first pixel of each lies on the grid."""
    ijk_to_mm: np.ndarray

    def list_spacings_mm(self, depth: int) -> np.ndarray:
        """Return the distance between the scanned slices around each of `depth` grid slices."""
        depths = self.origins_ijk[:, 2]
        indices = (depths.searchsorted(np.arange(depth)) - 1).clip(0, len(depths) - 2)
        return np.diff(depths)[indices] * np.linalg.norm(self.ijk_to_mm[:3, 2])

    def build_volume(self, slices_kji: np.ndarray) -> Volume:
        """Place slices that are in `order`, interpolating them if they are unevenly spaced."""
        errors_ijk = self.origins_ijk - np.arange(len(self.order))[:, None] * [0, 0, 1]
        if np.linalg.norm(errors_ijk @ self.ijk_to_mm[:3, :3].T, axis=1).max() < _TOLERANCE_MM:
            return Volume(slices_kji, self.ijk_to_mm)
        for image, (i, j, _) in zip(slices_kji, self.origins_ijk, strict=True):
            if max(abs(i), abs(j)) > 0.1:
                image[:] = ndimage.shift(image, (j, i), order=1, mode="nearest")
        depths = self.origins_ijk[:, 2]
        source_indices = np.interp(np.arange(round(depths[-1]) + 1), depths, np.arange(len(depths)))
        resampled_kji = np.empty((len(source_indices), *slices_kji.shape[1:]), slices_kji.dtype)
        for k, source_index in enumerate(source_indices):
            low = min(int(source_index), len(depths) - 2)
            weight = np.float32(source_index - low)
            image = (1 - weight) * slices_kji[low] + weight * slices_kji[low + 1]
            resampled_kji[k] = image if slices_kji.dtype.kind == "f" else np.rint(image)
        return Volume(resampled_kji, self.ijk_to_mm)


def _require_no_gaps(steps_mm: np.ndarray) -> None:
    # A scan may change from thin slices to thick ones; one or two wide steps mean lost files.
    is_isolated = steps_mm > 1.6 * ndimage.median_filter(steps_mm, 5, mode="mirror")
    gaps = np.flatnonzero(
        (steps_mm > _MAX_STEP_MM) | is_isolated & (steps_mm > _MAX_ISOLATED_GAP_MM)
    )
    if len(gaps):
        raise InputError(
            f"has a gap of {steps_mm[gaps[0]]:.3g} mm after slice {gaps[0] + 1} of "
            f"{len(steps_mm) + 1}, so slices are missing or too far apart; export the thin series"
        )


def build_slice_stack(origins_mm: np.ndarray, pixel_steps_mm: np.ndarray) -> SliceStack:
    """Sort slices and drop duplicates. A gantry tilt gives a sheared grid, with no resampling.

    Args:
        origins_mm: (N, 3) centres of the slices' first pixels.
        pixel_steps_mm: (2, 3) steps to the next column and to the next row.
    """
    normal = np.cross(*pixel_steps_mm)
    if not np.isfinite(origins_mm).all() or not np.linalg.norm(normal) > 0:
        raise InputError("has no valid voxel size or orientation")
    heights_mm = origins_mm @ normal / np.linalg.norm(normal)
    order = np.argsort(heights_mm, kind="stable")
    order = order[np.diff(heights_mm[order], prepend=-np.inf) > 0.01]
    if len(order) < 3:
        raise InputError("has fewer than 3 distinct slice positions")
    steps_mm = np.diff(heights_mm[order])
    _require_no_gaps(steps_mm)
    step_count = len(steps_mm)
    if np.ptp(steps_mm) > 2 * _TOLERANCE_MM:
        step_count = round(steps_mm.sum() / max(np.quantile(steps_mm, 0.1), _MIN_STEP_MM))
    first_mm, last_mm = origins_mm[order[[0, -1]]]
    axes = np.stack([*pixel_steps_mm, (last_mm - first_mm) / step_count], 1)
    origins_ijk = np.linalg.solve(axes, (origins_mm[order] - first_mm).T).T
    return SliceStack(order, origins_ijk, build_affine(axes, first_mm))
