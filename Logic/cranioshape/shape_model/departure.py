"""One number for how far a shape departs from what is expected, wherever it does so.

Each of several hundred bumps, of three widths, is tested for with its matched filter. The departure
is a high power mean of those scores, so a local deformity is not averaged away.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from cranioshape.shape_model.covariance import PatchCovariance
from cranioshape.shape_model.folds import compute_visit_weights
from cranioshape.shape_model.patches import PatchSpace, SurfacePatches

# The width of each kind of bump in the fitting frame, and the fraction of patches that centre one.
_BUMP_FRACTIONS = {10.0: 1.0, 20.0: 0.4, 40.0: 0.125}
# The first notices a shape that the sample lacks. The second notices an excess of one that it has.
_FACTOR_WEIGHTS = (1.0, 0.03)
_POWER, _SIZE_WEIGHT, _STD_BLUR_MM = 8, 0.1, 20.0


def _list_bump_counts(patches: SurfacePatches) -> list[int]:
    return [2 * max(1, int(each * patches.count / 2)) for each in _BUMP_FRACTIONS.values()]


def estimate_bumps(
    residuals_mm: np.ndarray, mask: np.ndarray, covariance: PatchCovariance, space: PatchSpace
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, F) heights of bumps in (N, K) `residuals_mm`, and their (F,) precisions.

    A height times its precision is a score, in the standard deviations of `covariance`. Heights are
    NaN outside `mask`. The last one is the size.
    """
    counts = _list_bump_counts(space.patches)
    kernels = map(space.patches.get_kernel, _BUMP_FRACTIONS)
    bumps = np.concatenate([kernel[:count] for kernel, count in zip(kernels, counts, strict=True)])
    is_observed, heights, norms = np.concatenate([mask[:count] for count in counts]), [], []
    for weight in _FACTOR_WEIGHTS:
        whitened = covariance.whiten_offsets(np.r_[bumps, residuals_mm], mask, space, weight)
        filters, residuals = np.split(whitened, [len(bumps)])
        norms.append(np.linalg.norm(filters, axis=1) + 1e-30)
        heights.append(np.where(is_observed, residuals @ filters.T / norms[-1] ** 2, np.nan))
    sizes = covariance.size_std * covariance.whiten_sizes(residuals_mm, mask, space)
    return np.hstack([*heights, sizes]), np.hstack([*norms, 1 / covariance.size_std])


def compute_local_scores(
    residuals_mm: np.ndarray, mask: np.ndarray, covariance: PatchCovariance, space: PatchSpace
) -> np.ndarray:
    """Return the (F,) scores of the (K,) `residuals_mm`, as `estimate_bumps` defines them."""
    (heights,), precisions = estimate_bumps(residuals_mm[None], mask, covariance, space)
    return heights * precisions


def _smooth_variances(variances: np.ndarray, patches: SurfacePatches) -> np.ndarray:
    """Pool (N, F) `variances` over neighbouring and opposite bumps of the same kind."""

    def pool_values(values: np.ndarray) -> np.ndarray:
        values = values + values[:, patches.mirror_indices[: values.shape[1]]]
        return patches.smooth_values(values, _STD_BLUR_MM)

    ends = np.cumsum(_list_bump_counts(patches) * len(_FACTOR_WEIGHTS))
    *blocks, size_variances = np.split(variances, ends, 1)
    pooled = [pool_values(np.nan_to_num(b)) / pool_values(np.isfinite(b) + 1e-30) for b in blocks]
    return np.hstack([*pooled, size_variances]) + 1e-6


def _combine_scores(scores: np.ndarray) -> np.ndarray:
    powers = scores**_POWER
    is_known = np.isfinite(powers[:, :-1])
    local = np.nansum(powers[:, :-1], 1) / is_known.sum(1).clip(1)
    return ((1 - _SIZE_WEIGHT) * local + _SIZE_WEIGHT * powers[:, -1]) ** (1 / _POWER) + 1e-6


@dataclass(frozen=True)
class HeldOutScores:
    """The local scores of a reference's scans, each judged without its own person."""

    scores: np.ndarray
    """(S, F)."""
    other_squares: np.ndarray
    """(S, F): the smoothed sum of the other people's squared scores."""
    weights: np.ndarray
    """(S,): the weights of one person's visits sum to 1."""

    def compute_departures(self) -> np.ndarray:
        other_count = self.weights.sum() - 1
        return _combine_scores(self.scores / np.sqrt(self.other_squares / other_count))


@dataclass(frozen=True)
class DepartureNorm:
    """The distribution of departures among people whom the covariance was estimated without."""

    score_stds: np.ndarray
    """(F,)."""
    log_mean: float
    log_std: float
    subject_count: int
    held_out: HeldOutScores | None = None
    """None in an exported model, where a log-normal distribution stands for them."""

    def compute_departure(self, scores: np.ndarray) -> float:
        return float(_combine_scores(scores[None] / self.score_stds)[0])

    def predict_fraction_below(self, departure: float) -> float:
        """Return the probability that a new person departs less, by the log-normal distribution."""
        count = self.subject_count
        t = (np.log(departure) - self.log_mean) / (self.log_std * np.sqrt(1 + 1 / count))
        return float(special.stdtr(count - 1, t))

    def count_nearer(self, scores: np.ndarray, patches: SurfacePatches) -> float:
        """Return how many of the people depart less than the (F,) `scores`, where those exist."""
        departure, count = self.compute_departure(scores), self.subject_count
        if (held_out := self.held_out) is None:
            return min(count, (count + 1) * self.predict_fraction_below(departure))
        # Each person, the new one too, is standardized by all the others, so ranks are uniform.
        variances = (held_out.other_squares + _smooth_variances(scores[None] ** 2, patches)) / count
        standardized = np.where(np.isnan(scores), np.nan, held_out.scores / np.sqrt(variances))
        return float(held_out.weights @ (_combine_scores(standardized) < departure))

    def list_departures(self) -> np.ndarray:
        """Return the (S,) departures of the scans that this norm was calibrated on."""
        assert self.held_out, "an exported model has no scans"
        return self.held_out.compute_departures()


def calibrate_departures(
    heights: np.ndarray,
    subject_ids: np.ndarray,
    mask: np.ndarray,
    covariance: PatchCovariance,
    space: PatchSpace,
) -> DepartureNorm:
    """Summarize the (S, F) cross-validated `heights` of at least two people.

    Args:
        covariance: Of all the people. With each fold's own precisions, an unusual person would
            shrink the others' scores, and so seem more unusual than a new person would.
    """
    patches = space.patches
    scores = heights * estimate_bumps(np.zeros((0, len(mask))), mask, covariance, space)[1]
    subject_indices = np.unique(subject_ids, return_inverse=True)[1]
    count, weights = len(set(subject_ids)), compute_visit_weights(subject_ids)
    squares = np.zeros((count, scores.shape[1]))
    np.add.at(squares, subject_indices, weights[:, None] * scores**2)
    other_squares = _smooth_variances((squares.sum(0) - squares).clip(0), patches)
    held_out = HeldOutScores(scores, other_squares[subject_indices], weights)
    logarithms = np.log(held_out.compute_departures())
    log_mean = weights @ logarithms / count
    return DepartureNorm(
        score_stds=np.sqrt(_smooth_variances(squares.mean(0)[None], patches)[0]),
        log_mean=float(log_mean),
        log_std=float(np.sqrt(weights @ (logarithms - log_mean) ** 2 / (count - 1))) + 1e-6,
        subject_count=count,
        held_out=held_out,
    )
