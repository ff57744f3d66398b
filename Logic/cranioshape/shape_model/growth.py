"""The regressors that describe how shape follows age and sex."""

import math

import numpy as np

# With this offset, a head's size is nearly linear in the logarithm of age.
_AGE_OFFSET_DAYS = 60.0
_MIN_QUADRATIC_SUBJECT_COUNT = 20


def compute_log_ages(ages_days: np.ndarray) -> np.ndarray:
    return np.log((ages_days + _AGE_OFFSET_DAYS) / 365)


def compute_age_range_days(ages_days: np.ndarray) -> tuple[float, float]:
    """Return the ages to which a regression on `ages_days` applies. NaNs are ignored."""
    known_days = ages_days[np.isfinite(ages_days)]
    if not len(known_days):
        return 0, math.inf
    # A little beyond the youngest and oldest, growth still follows the curve.
    return 0.8 * float(known_days.min()) - 14, 1.2 * float(known_days.max()) + 14


def build_growth_regressors(
    ages_days: np.ndarray | None, sexes: np.ndarray | None, subject_count: int, row_count: int
) -> np.ndarray:
    """Return (row_count, P) regressors: a constant, then age and sex where they are given.

    Args:
        subject_count: The people in the regression. A quadratic term needs many.
    """
    columns = [np.ones(row_count)]
    if ages_days is not None:
        log_age = compute_log_ages(ages_days)
        columns += (
            [log_age, log_age**2] if subject_count >= _MIN_QUADRATIC_SUBJECT_COUNT else [log_age]
        )
    if sexes is not None:
        columns.append(sexes == "male")
    return np.stack(columns, 1)


def compute_orthonormal_basis(columns: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of (N, P) regressors, some of which may repeat or be zero."""
    left, singular_values, _ = np.linalg.svd(columns, full_matrices=False)
    return left[:, singular_values > 1e-6]
