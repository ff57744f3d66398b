"""Head circumference against the WHO Child Growth Standards, from birth to five years."""

from functools import cache

import numpy as np
import scipy  # its interpolators load on first use, which a scan without an age never causes

from cranioshape.schema.settings import DAYS_PER_UNIT

# Days; then the median in cm and the coefficient of variation, for boys and for girls.
_STANDARD = np.array(
    [
        (0, 34.4618, 0.03686, 33.8787, 0.03496),
        (7, 35.1634, 0.03472, 34.5529, 0.03374),
        (14, 35.8649, 0.03258, 35.2272, 0.03251),
        (28, 37.0926, 0.03148, 36.3761, 0.03215),
        (42, 38.0609, 0.03072, 37.2711, 0.03191),
        (61, 39.1349, 0.02997, 38.2580, 0.03168),
        (91, 40.5008, 0.02918, 39.5210, 0.03140),
        (122, 41.6401, 0.02868, 40.5895, 0.03119),
        (152, 42.5524, 0.02837, 41.4540, 0.03102),
        (183, 43.3393, 0.02817, 42.2079, 0.03087),
        (244, 44.5384, 0.02796, 43.3753, 0.03063),
        (304, 45.4004, 0.02790, 44.2273, 0.03044),
        (365, 46.0637, 0.02789, 44.8940, 0.03027),
        (456, 46.8021, 0.02792, 45.6510, 0.03006),
        (548, 47.3718, 0.02800, 46.2431, 0.02987),
        (730, 48.2494, 0.02821, 47.1799, 0.02958),
        (913, 48.9347, 0.02847, 47.9336, 0.02933),
        (1096, 49.4619, 0.02871, 48.5106, 0.02912),
        (1461, 50.2115, 0.02912, 49.3321, 0.02878),
        (1826, 50.7372, 0.02945, 49.9225, 0.02850),
    ]
)
MAX_AGE_DAYS = 5 * DAYS_PER_UNIT["years"]
"""A quarter of a day beyond the table."""
# From five years to adulthood, the circumference grows by about a tenth.
_ADULT_AGE_DAYS, _ADULT_GROWTH = 18 * 365, 1.11


@cache
def _build_interpolator() -> "scipy.interpolate.PchipInterpolator":
    return scipy.interpolate.PchipInterpolator(_STANDARD[:, 0], _STANDARD[:, 1:])


def _interpolate_standard(age_days: float, sex: str) -> tuple[float, float]:
    """Return the median in mm and the coefficient of variation, up to `MAX_AGE_DAYS`."""
    median_cm, variation = _build_interpolator()(age_days).reshape(2, 2)[int(sex == "female")]
    return float(10 * median_cm), float(variation)


def compute_circumference_z(circumference_mm: float, age_days: float, sex: str) -> float | None:
    """Return None unless the sex is known and the age is within the standard."""
    if not (sex and 0 <= age_days <= MAX_AGE_DAYS):
        return None
    median_mm, variation = _interpolate_standard(age_days, sex)
    return float((circumference_mm / median_mm - 1) / variation)


def compute_circumference_mm(z: float, age_days: float, sex: str) -> float:
    """Invert `compute_circumference_z`."""
    median_mm, variation = _interpolate_standard(age_days, sex)
    return median_mm * (1 + z * variation)


def _estimate_standard(age_days: float, sex: str) -> list[tuple[float, float]]:
    """Return the median in mm and the coefficient of variation at any age, for `sex` or both."""
    growth = float(np.interp(age_days, (MAX_AGE_DAYS, _ADULT_AGE_DAYS), (1, _ADULT_GROWTH)))
    standards = [
        _interpolate_standard(min(age_days, MAX_AGE_DAYS), each)
        for each in ([sex] if sex else ["male", "female"])
    ]
    return [(growth * median_mm, variation) for median_mm, variation in standards]


def estimate_circumference_z(circumference_mm: float, age_days: float, sex: str) -> float:
    """Return a z-score for a test of plausibility, at any age and for an unknown sex too."""
    standards = _estimate_standard(age_days, sex)
    return min(((circumference_mm / m - 1) / variation for m, variation in standards), key=abs)


def estimate_size_ratio(earlier_age_days: float, later_age_days: float, sex: str) -> float:
    """Return the factor by which the median circumference grows between two ages."""
    earlier_mm, later_mm = (
        sum(median_mm for median_mm, _ in _estimate_standard(age_days, sex))
        for age_days in (earlier_age_days, later_age_days)
    )
    return later_mm / earlier_mm
