"""The deviation of a subject from a model's subjects of the same age and sex."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from cranioshape.covariates.schema import SubjectCovariates
from cranioshape.shape_model.departure import compute_local_scores
from cranioshape.shape_model.growth import build_growth_regressors
from cranioshape.shape_model.norms import Norm, compute_inflations, remove_pose
from cranioshape.shape_model.patches import PatchSpace


@dataclass(frozen=True)
class Deviation:
    outwards_mm: np.ndarray
    """(V,) from the expected surface."""
    outwards_sd: np.ndarray
    """The same, in the standard deviations of the reference."""
    distance_mm: float
    percentiles: tuple[float, float, float] | None
    """Of the departure among the reference's, then the ends of its 95% interval."""
    description: str
    """Of the reference, with the reason if `percentiles` is None."""


def compute_deviation(
    outwards_mm: np.ndarray,
    observed_mask: np.ndarray,
    covariates: SubjectCovariates,
    norm: Norm,
    space: PatchSpace,
    *,
    is_partial: bool = False,
    is_member: bool = False,
) -> Deviation:
    """Compare the (V,) normal offsets of a scan from the model's mean, within `observed_mask`.

    Args:
        is_partial: The rest of the fit is too uncertain to align on, so it is aligned within
            `observed_mask`.
        is_member: The person is one of the model's.
    """
    min_age_days, max_age_days = norm.age_range_days
    regressors = build_growth_regressors(
        np.clip([covariates.age_days], min_age_days, max_age_days) if norm.by_age else None,
        np.array([covariates.sex]) if norm.by_sex else None,
        norm.subject_count,
        1,
    )
    outwards_mm = outwards_mm - regressors[0] @ norm.coefficients_mm
    if is_partial:
        outwards_mm = remove_pose(outwards_mm, observed_mask, space)
    weights = space.mean_mm.vertex_areas * (observed_mask + 1e-9)
    distance_mm = math.sqrt(np.average(outwards_mm**2, weights=weights))

    matched = " and ".join(n for n, used in (("age", norm.by_age), ("sex", norm.by_sex)) if used)
    description = f"{norm.subject_count} people, " + (
        f"matched for {matched}" if matched else "of any age"
    )
    patch_mask = space.patches.select_observed(observed_mask)
    if norm.departures is None:
        reason = "too few for a percentile"
    elif covariates.age_days < min_age_days or covariates.age_days > max_age_days:
        reason = "none is near this age, so there is no percentile"
    elif is_member:
        reason = "this person is among them, so there is no percentile"
    elif not space.can_compare(patch_mask):
        reason = "the scan shows too little for a percentile"
    else:
        # The expected surface is itself uncertain, more so at an age that few subjects have.
        scaled_mm = outwards_mm / np.sqrt(compute_inflations(regressors, norm.inverse_gram))
        offsets_mm = space.patches.average_values(scaled_mm)
        scores = compute_local_scores(offsets_mm, patch_mask, norm.covariance, space)
        nearer_count = norm.departures.count_nearer(scores, space.patches)
        percentiles = _compute_percentiles(nearer_count, norm.subject_count)
        outwards_sd = scaled_mm / np.sqrt(norm.variances_mm2 + 1e-12)
        return Deviation(outwards_mm, outwards_sd, distance_mm, percentiles, description)
    unknown = np.full(len(outwards_mm), np.nan)
    return Deviation(outwards_mm, unknown, distance_mm, None, f"{description}; {reason}")


def compute_binomial_interval(count: float, total_count: float) -> tuple[float, float]:
    """Return the 95% Clopper-Pearson interval of `count / total_count`. Counts may be fractions."""
    other_count = total_count - count
    low = special.betaincinv(count, other_count + 1, 0.025) if count > 1e-9 else 0.0
    high = special.betaincinv(count + 1, other_count, 0.975) if other_count > 1e-9 else 1.0
    return float(low), float(high)


def _compute_percentiles(nearer_count: float, subject_count: int) -> tuple[float, float, float]:
    low, high = compute_binomial_interval(nearer_count, subject_count)
    return 100 * nearer_count / (subject_count + 1), 100 * low, 100 * high
