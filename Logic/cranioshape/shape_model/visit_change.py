"""The change of one person's surface between two visits."""

from dataclasses import dataclass

import numpy as np

# A few vertices, as in the folds of an ear, match the wrong surface.
_OUTLIER_FRACTION = 0.005


@dataclass(frozen=True)
class Growth:
    """The part of a change that is a uniform enlargement, and the remainder."""

    size_ratio: float
    """The later size over the earlier one that is attributed to growth."""
    expected_size_ratio: float
    """That of the WHO median circumference between the same ages."""
    remainder_mm: np.ndarray
    """(V,): `VisitChange.outwards_mm` without the growth."""
    remainder_rms_mm: float


@dataclass(frozen=True)
class VisitChange:
    """Its arrays have a value for each vertex of the later fit."""

    earlier_name: str
    outwards_mm: np.ndarray
    """From the earlier visit's surface, growth included. NaN where either scan lacks it."""
    rms_mm: float
    measure_changes: dict[str, float]
    region_name: str
    """The key in `VISIT_REGIONS` of the region on which the visits are aligned."""
    region_mask: np.ndarray
    region_fraction: float
    """Of the area that both scans show."""
    region_rms_mm: float
    """The residual of the alignment within the region, after scaling."""
    is_approximate: bool
    """Whether an unchanged region was searched for, but even the best one changed."""
    earlier_to_later: np.ndarray
    """(4, 4), between the coordinates of the two scans. It converts units and removes no growth."""
    growth: Growth | None
    """None unless both visits have an age and a size."""

    @property
    def net_outwards_mm(self) -> np.ndarray:
        """`outwards_mm`, without the growth if that is known."""
        return self.growth.remainder_mm if self.growth else self.outwards_mm

    def compute_extremes_mm(self) -> tuple[float, float]:
        """Return the greatest inward and outward magnitudes of `net_outwards_mm`."""
        quantiles = (_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION)
        low_mm, high_mm = np.nanquantile(self.net_outwards_mm, quantiles).tolist()
        return max(0.0, -low_mm), max(0.0, high_mm)

    def build_vertex_maps(self) -> dict[str, np.ndarray]:
        maps = {"change_mm": self.outwards_mm, "alignment_region": self.region_mask}
        if self.growth:
            maps["growth_mm"] = self.outwards_mm - self.growth.remainder_mm
            maps["change_beyond_growth_mm"] = self.growth.remainder_mm
        return maps
