"""The tests of one contrast on the whole shape and on each measure, with effect sizes."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from cranioshape.shape_model.contrasts import Contrast, UntestableError
from cranioshape.shape_model.sign_flip import run_global_test

SIGNIFICANCE_LEVEL = 0.05
SHAPE_OUTCOME, FORM_OUTCOME = "shape", "form"
"""All points without their size, and with it."""

type ContrastBuilder = Callable[[np.ndarray], Contrast]
"""Takes the (S,) mask of the scans that have the outcome."""


@dataclass(frozen=True)
class OutcomeTest:
    outcome: str
    """`SHAPE_OUTCOME`, `FORM_OUTCOME` or the name of a measure."""
    method: str
    subject_count: int
    estimate: float
    """The difference, or the slope. For all points, its root mean square over the points, in mm."""
    r_squared: float
    """The fraction that the contrast explains of the variance that the adjustments leave."""
    p: float
    corrected_p: float
    interval: tuple[float, float] | None = None
    """95%, of `estimate`."""
    cohens_d: float | None = None


def _compute_r_squared(values: np.ndarray, contrast: Contrast) -> float:
    total = ((values - contrast.nuisance @ (contrast.nuisance.T @ values)) ** 2).sum()
    return float(((contrast.basis[:, -1] @ values) ** 2).sum() / (total + 1e-12))


def _run_points_test(
    outcome: str, points_mm: np.ndarray, contrast: Contrast, test_count: int
) -> OutcomeTest:
    points_mm = points_mm - points_mm.mean(0, float)
    values_mm = contrast.rows @ points_mm.reshape(len(points_mm), -1)
    effects_mm = np.tensordot(contrast.scan_weights, points_mm, 1)
    p = max(run_global_test(values_mm, contrast), contrast.min_p)
    return OutcomeTest(
        outcome=outcome,
        method=contrast.method,
        subject_count=len(values_mm),
        estimate=float(np.sqrt((effects_mm**2).sum(1).mean())),
        r_squared=_compute_r_squared(values_mm, contrast),
        p=p,
        corrected_p=min(1.0, test_count * p),
    )


def run_global_tests(
    points_mm: np.ndarray, has_size: bool, contrast: Contrast, test_count: int
) -> tuple[OutcomeTest, ...]:
    """Test the shape of the (S, P, 3) `points_mm`, and their form too if they have their size.

    Args:
        test_count: Multiplies each p.
    """
    centred_mm = points_mm - points_mm.mean(1, float, keepdims=True)
    sizes_mm = np.linalg.norm(centred_mm, axis=(1, 2), keepdims=True) + 1e-12
    mean_size_mm = np.average(sizes_mm.ravel(), weights=np.abs(contrast.rows).sum(0))
    outcomes = {SHAPE_OUTCOME: centred_mm * mean_size_mm / sizes_mm}
    if has_size:
        outcomes[FORM_OUTCOME] = points_mm
    return tuple(_run_points_test(*each, contrast, test_count) for each in outcomes.items())


def _run_measure_test(name: str, scan_values: np.ndarray, contrast: Contrast) -> OutcomeTest:
    """Least squares with HC2 errors and Satterthwaite's degrees of freedom: Welch's t, adjusted."""
    # Imported here, as it takes a second and most runs test nothing.
    from statsmodels.regression.linear_model import OLS

    values, basis = contrast.rows @ np.nan_to_num(scan_values), contrast.basis
    # A person who alone has some level of a covariate is fitted exactly, and tells nothing.
    is_used = (basis**2).sum(1) < 1 - 1e-6
    left, singular_values, _ = np.linalg.svd(contrast.nuisance[is_used], full_matrices=False)
    regressors = np.c_[left[:, singular_values > 1e-2], contrast.values[is_used]]
    fitted = OLS(values[is_used], regressors).fit(cov_type="HC2")
    if fitted.ssr <= 1e-16 * (values @ values):
        raise UntestableError(f"{name} is determined by the regressors")

    residual_maker = np.eye(len(regressors)) - regressors @ np.linalg.pinv(regressors)
    residual_fractions, groups = np.diag(residual_maker), contrast.group_indices[is_used]
    groups = np.unique(groups, return_inverse=True)[1]
    variances = np.bincount(groups, fitted.resid**2) / np.bincount(groups, residual_fractions)
    scaled = residual_maker * regressors[:, -1] / np.sqrt(residual_fractions)
    quadratic_form = scaled.T @ (variances[groups, None] * scaled)
    degrees_of_freedom = np.trace(quadratic_form) ** 2 / (quadratic_form**2).sum()
    estimate, standard_error = float(fitted.params[-1]), float(fitted.bse[-1])
    p = float(2 * special.stdtr(degrees_of_freedom, -abs(estimate) / standard_error))
    margin = standard_error * float(special.stdtrit(degrees_of_freedom, 1 - SIGNIFICANCE_LEVEL / 2))
    return OutcomeTest(
        outcome=name,
        method=contrast.method,
        subject_count=len(values),
        estimate=estimate,
        r_squared=_compute_r_squared(values, contrast),
        p=p,
        corrected_p=p,
        interval=(estimate - margin, estimate + margin),
        cohens_d=estimate / float(np.sqrt(variances.mean())) if contrast.is_difference else None,
    )


def run_measure_tests(
    measures: Mapping[str, np.ndarray], build_contrast: ContrastBuilder, test_count: int
) -> tuple[OutcomeTest, ...]:
    """Test each (S,) measure that enough people have. It is NaN where a scan lacks it.

    Args:
        test_count: Multiplies each p after Holm's correction for the measures.
    """
    tests = []
    for name, values in measures.items():
        with suppress(UntestableError):
            tests.append(_run_measure_test(name, values, build_contrast(np.isfinite(values))))
    # Not with statsmodels' multipletests, each call of which runs the garbage collector.
    p_values = np.array([test.p for test in tests])
    order = np.argsort(p_values)
    p_values[order] = np.maximum.accumulate(p_values[order] * np.arange(len(tests), 0, -1))
    return tuple(
        replace(test, corrected_p=min(1.0, test_count * float(p)))
        for test, p in zip(tests, p_values, strict=True)
    )
