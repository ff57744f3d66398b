"""Trains a classifier of a cohort's groups, and calibrates it by cross-validation by person."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import special

from cranioshape.shape_model.classifier import (
    NO_GROUP,
    NO_GROUP_FRACTION,
    Classifier,
    Prediction,
    compute_log_probabilities,
)
from cranioshape.shape_model.covariance import BasisSelector
from cranioshape.shape_model.departure import calibrate_departures, estimate_bumps
from cranioshape.shape_model.discriminant import (
    Discriminant,
    Evidence,
    find_mirrored_scans,
    fit_discriminant,
)
from cranioshape.shape_model.folds import compute_visit_weights, split_by_subject
from cranioshape.shape_model.growth import compute_age_range_days, compute_log_ages
from cranioshape.shape_model.norms import ScanKind
from cranioshape.shape_model.patches import PatchSpace, SurfacePatches
from cranioshape.trace.template import Region

MIN_GROUP_SUBJECT_COUNT, MAX_FOLD_COUNT = 3, 10
# Growth is told from the groups' differences if this fraction of the age variance is within groups.
_MIN_WITHIN_AGE_FRACTION = 0.25
_IGNORED_SIZE_STD = 1e3
_SHARPNESS_CANDIDATES = np.geomspace(1e-4, 10, 51)


@dataclass(frozen=True)
class LabelledScans:
    """The S scans that a classifier learns from."""

    labels: tuple[str, ...]
    """Of the G groups, the baseline first."""
    patch_mask: np.ndarray
    """(K,): the patches that enough scans of every group show."""
    names: np.ndarray
    offsets_mm: np.ndarray
    """(S, K), from `PatchSpace.compute_offsets_mm`."""
    group_indices: np.ndarray
    subject_ids: np.ndarray
    ages_days: np.ndarray
    has_side: np.ndarray
    """(S,): whether the covariates state an affected side, which is then on the left."""

    def select_scans(self, scan_mask: np.ndarray, min_subject_count: int) -> "LabelledScans | None":
        """Return the scans in `scan_mask` whose groups have enough people.

        Returns:
            None unless the baseline and another group do.
        """
        kept_indices = [
            index
            for index in range(len(self.labels))
            if len(set(self.subject_ids[scan_mask & (self.group_indices == index)]))
            >= min_subject_count
        ]
        if len(kept_indices) < 2 or kept_indices[0] != 0:
            return None
        scan_mask = scan_mask & np.isin(self.group_indices, kept_indices)
        return LabelledScans(
            tuple(self.labels[index] for index in kept_indices),
            self.patch_mask,
            self.names[scan_mask],
            self.offsets_mm[scan_mask],
            np.searchsorted(kept_indices, self.group_indices[scan_mask]),
            self.subject_ids[scan_mask],
            self.ages_days[scan_mask],
            self.has_side[scan_mask],
        )

    def convert_offsets(
        self, shapes_mm: Iterable[np.ndarray], patches: SurfacePatches, space: PatchSpace
    ) -> "LabelledScans":
        """Move from `patches` to `space`, given each scan's (V, 3) aligned shape."""
        vertex_mask = patches.interpolate_values(self.patch_mask.astype(float)) > 0.5
        return replace(
            self,
            patch_mask=space.patches.select_observed(vertex_mask),
            offsets_mm=np.array(list(map(space.compute_offsets_mm, shapes_mm))),
        )

    @cached_property
    def weights(self) -> np.ndarray:
        """(S,): a person counts once in each group that they have scans in."""
        subject_indices = np.unique(self.subject_ids, return_inverse=True)[1]
        return compute_visit_weights(subject_indices * len(self.labels) + self.group_indices)

    @cached_property
    def indicators(self) -> np.ndarray:
        return np.eye(len(self.labels))[self.group_indices]

    @cached_property
    def _age_components(self) -> tuple[np.ndarray, np.ndarray]:
        """The (S,) mean log age of each scan's group, and its difference from that, or else 0."""
        log_ages = compute_log_ages(self.ages_days)
        known_weights = self.weights * np.isfinite(log_ages)
        known_counts = known_weights @ self.indicators
        if (known_counts <= self.weights @ self.indicators / 2).any():
            return np.zeros(len(log_ages)), np.zeros(len(log_ages))
        means = (known_weights * np.nan_to_num(log_ages)) @ self.indicators / known_counts
        return means[self.group_indices], np.nan_to_num(log_ages - means[self.group_indices])

    @property
    def is_age_confounded(self) -> bool:
        """Whether the groups' ages overlap too little to tell growth from their differences."""
        means, differences = self._age_components
        return bool(
            differences.var() + 1e-6 < _MIN_WITHIN_AGE_FRACTION * (means + differences).var()
        )

    @property
    def log_ages(self) -> np.ndarray | None:
        """(S,), with the group's mean where unknown. None if growth cannot be estimated."""
        means, differences = self._age_components
        return None if self.is_age_confounded or differences.var() < 1e-6 else means + differences


def _fit_sharpness(
    scans: LabelledScans, log_likelihoods: np.ndarray, fractions: np.ndarray
) -> float:
    """Return the factor on `log_likelihoods` that gives the best held-out probabilities."""
    # As in Platt scaling: n people, all named correctly, justify no more than (n + 1) / (n + 2).
    error_rate = 1 / (scans.weights.sum() + 2)
    targets = np.where(scans.indicators, 1 - error_rate, error_rate / (len(scans.labels) - 1))
    weights = scans.weights / (scans.weights @ scans.indicators)[scans.group_indices]

    def compute_loss(sharpness: float) -> float:
        log_probabilities = compute_log_probabilities(log_likelihoods, fractions, sharpness)
        return -float(weights @ (targets * log_probabilities).sum(1))

    return float(min(_SHARPNESS_CANDIDATES, key=compute_loss))


def _compute_max_baseline_departure(scans: LabelledScans, departures: np.ndarray) -> float:
    """Return the baseline's log-normal prediction limit, from the (S,) held-out `departures`."""
    logarithms, counts = np.log(departures), scans.weights @ scans.indicators
    means = (scans.weights * logarithms) @ scans.indicators / counts
    degrees_of_freedom = counts.sum() - len(counts)
    variance = scans.weights @ (logarithms - means[scans.group_indices]) ** 2 / degrees_of_freedom
    t = special.stdtrit(degrees_of_freedom, NO_GROUP_FRACTION)
    return float(np.exp(means[0] + t * np.sqrt(variance * (1 + 1 / counts[0]))))


def train_classifier(
    scans: LabelledScans,
    space: PatchSpace,
    mask: np.ndarray,
    by_age: bool,
    select_basis: BasisSelector | None = None,
) -> tuple[Classifier, list[Prediction]]:
    """Return the classifier, and each scan's prediction by one that never saw its person.

    Args:
        mask: (K,) patches to use.
        by_age: Adjust for `scans.log_ages`.
        select_basis: As for `NormEstimator`.
    """
    log_ages = scans.log_ages if by_age else np.zeros(len(scans.names))
    assert log_ages is not None, "only scans with ages are adjusted for them"
    regressors, weights = np.c_[scans.indicators, log_ages], scans.weights
    # Where sides are stated, all deformities are on the left, but a new scan's side may be unknown.
    is_sided = scans.has_side @ scans.indicators > 0
    is_sided[0] = False

    def fit_scans(is_used: np.ndarray) -> Discriminant:
        offsets_mm, used_weights = scans.offsets_mm[is_used], weights[is_used]
        is_mirrored = find_mirrored_scans(
            offsets_mm,
            scans.group_indices[is_used],
            used_weights,
            scans.has_side[is_used],
            mask,
            space,
        )
        fitted = fit_discriminant(
            offsets_mm, regressors[is_used], used_weights, is_mirrored, mask, space
        )
        if scans.is_age_confounded:  # size would then tell the age, and not the group
            fitted = replace(
                fitted, covariance=replace(fitted.covariance, size_std=_IGNORED_SIZE_STD)
            )
        if select_basis:
            basis = select_basis(scans.subject_ids[~is_used], mask)
            fitted = replace(fitted, covariance=fitted.covariance.restrict_factors(basis))
        return replace(
            fitted, mirrored_fractions=np.where(is_sided, 0.5, fitted.mirrored_fractions)
        )

    folds = split_by_subject(scans.subject_ids, MAX_FOLD_COUNT, scans.group_indices)
    parts, heights, residuals_mm = [], [], np.empty(scans.offsets_mm.shape)
    for is_held_out in folds:
        fold = fit_scans(~is_held_out)
        residuals_mm[is_held_out] = fold.subtract_baseline(scans.offsets_mm, log_ages)[is_held_out]
        parts.append(fold.compute_evidence(residuals_mm[is_held_out], mask, space))
        heights.append(estimate_bumps(parts[-1].unexplained_mm, mask, fold.covariance, space)[0])
    order = np.argsort(np.concatenate(list(map(np.flatnonzero, folds))))
    columns = zip(*(vars(part).values() for part in parts), strict=True)
    evidence = Evidence(*(np.concatenate(column)[order] for column in columns))

    discriminant = fit_scans(np.ones(len(weights), bool))
    baseline_weights = weights * scans.indicators[:, 0]
    baseline_means = np.average(evidence.projections, 0, baseline_weights)
    squares = baseline_weights @ (evidence.projections - baseline_means) ** 2
    # With no estimate of growth, a severity means something only at the baseline's ages.
    is_comparable = (scans.group_indices == 0) | (not scans.is_age_confounded)
    departures = calibrate_departures(
        np.concatenate(heights)[order], scans.subject_ids, mask, discriminant.covariance, space
    )
    held_out_departures = departures.list_departures()
    classifier = Classifier(
        labels=scans.labels,
        discriminant=discriminant,
        patch_mask=mask,
        by_age=by_age,
        age_range_days=compute_age_range_days(scans.ages_days[is_comparable]),
        sharpness=_fit_sharpness(scans, evidence.log_likelihoods, discriminant.mirrored_fractions),
        baseline_means=baseline_means,
        baseline_stds=np.sqrt(squares / (baseline_weights.sum() - 1)) + 1e-6,
        departures=departures,
        max_baseline_departure=_compute_max_baseline_departure(scans, held_out_departures),
        confusion=np.zeros(0),
    )
    predictions = [
        classifier.interpret_evidence(evidence, index, departure, residuals_mm[index], mask, space)
        for index, departure in enumerate(held_out_departures)
    ]
    outcomes = np.array([each.predicted_group for each in predictions])[:, None]
    confusion = (weights * scans.indicators.T) @ (outcomes == [*scans.labels, NO_GROUP])
    return replace(classifier, confusion=confusion), predictions


class ClassifierTrainer:
    """Trains the classifier for each kind of scan when it is first needed."""

    def __init__(
        self,
        scans: LabelledScans,
        space: PatchSpace,
        region_masks: Mapping[Region, np.ndarray],
        select_basis: BasisSelector | None = None,
    ) -> None:
        """Store the arguments, which are as for `NormEstimator`."""
        self.scans, self._space, self._region_masks = scans, space, region_masks
        self._select_basis = select_basis
        self._results: dict[tuple[bool, Region], tuple[Classifier, list[Prediction]]] = {}

    def cross_validate(self, kind: ScanKind) -> tuple[Classifier, list[Prediction]] | None:
        """Return the result of `train_classifier`, or None if the groups do not show the region."""
        scans, space = self.scans, self._space
        mask = scans.patch_mask & space.patches.select_observed(self._region_masks[kind.region])
        if not space.can_compare(mask):
            return None
        by_age = kind.has_age and scans.log_ages is not None
        if (key := (by_age, kind.region)) not in self._results:
            self._results[key] = train_classifier(scans, space, mask, by_age, self._select_basis)
        return self._results[key]

    def get_classifier(self, kind: ScanKind) -> Classifier | None:
        result = self.cross_validate(kind)
        return result[0] if result else None
