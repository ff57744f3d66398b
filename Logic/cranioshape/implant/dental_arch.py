"""Positions along and across a mandible's body, which bears the teeth."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from cranioshape.atlas.regions import ARCH_CENTRE_Y_MM, BODY_HALF_ANGLE_RAD
from cranioshape.geometry.transforms import transform_points

_BIN_RAD = 0.04
_BIN_ANGLES_RAD = np.arange(-BODY_HALF_ANGLE_RAD - 0.3, BODY_HALF_ANGLE_RAD + 0.3, _BIN_RAD)


def compute_arch_angles_rad(atlas_mm: np.ndarray) -> np.ndarray:
    """Return the angles of (N, 3) points from the midline, seen from behind the chin."""
    return np.arctan2(atlas_mm[:, 0], ARCH_CENTRE_Y_MM - atlas_mm[:, 1])


@dataclass(frozen=True)
class ArchProfile:
    """A smooth line along the body, such as its lower border or its crest."""

    lps_to_atlas: np.ndarray
    levels_mm: np.ndarray
    """The line's superior coordinate in the atlas frame, at each of `_BIN_ANGLES_RAD`."""

    @classmethod
    def fit(cls, lps_to_atlas: np.ndarray, points_mm: np.ndarray, is_upper: bool) -> "ArchProfile":
        """Follow the highest or the lowest of (N, 3) points, and continue level past them."""
        atlas_mm, sign = transform_points(lps_to_atlas, points_mm), 1 if is_upper else -1
        bins = np.rint((compute_arch_angles_rad(atlas_mm) - _BIN_ANGLES_RAD[0]) / _BIN_RAD)
        extremes_mm = np.full(len(_BIN_ANGLES_RAD), -np.inf)
        np.maximum.at(
            extremes_mm, bins.astype(int).clip(0, len(extremes_mm) - 1), sign * atlas_mm[:, 2]
        )
        is_known = np.isfinite(extremes_mm)
        levels_mm = np.interp(_BIN_ANGLES_RAD, _BIN_ANGLES_RAD[is_known], extremes_mm[is_known])
        return cls(lps_to_atlas, sign * ndimage.gaussian_filter1d(levels_mm, 1.5, mode="nearest"))

    def measure_heights_mm(self, points_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the heights of (N, 3) points above the line, and their absolute arch angles.

        Heights are in the atlas frame, so they scale with the jaw.
        """
        atlas_mm = transform_points(self.lps_to_atlas, points_mm)
        angles_rad = compute_arch_angles_rad(atlas_mm)
        levels_mm = np.interp(angles_rad, _BIN_ANGLES_RAD, self.levels_mm)
        return atlas_mm[:, 2] - levels_mm, np.abs(angles_rad)
