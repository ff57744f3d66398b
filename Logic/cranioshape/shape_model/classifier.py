"""Names the group that a shape resembles, and says how severely it has each group's deformity."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from cranioshape.shape_model.departure import DepartureNorm, compute_local_scores
from cranioshape.shape_model.discriminant import Discriminant, Evidence
from cranioshape.shape_model.growth import compute_log_ages
from cranioshape.shape_model.patches import PatchSpace

NO_GROUP = "like no group"
NO_GROUP_FRACTION = 0.995
"""A shape is like no group if it is farther from the likeliest than this fraction of members."""


@dataclass(frozen=True)
class Prediction:
    probabilities: dict[str, float]
    """By group, if the shape belongs to one of them and all are equally common."""
    severities_sd: dict[str, float]
    """For each group but the baseline, in the baseline's standard deviations."""
    severity_maps_sd: dict[str, np.ndarray]
    """(V,): the deviation from the baseline, weighted by the group's. NaN where not observed."""
    is_like_a_group: bool

    @property
    def likeliest_group(self) -> str:
        return max(self.probabilities, key=self.probabilities.__getitem__)

    @property
    def likeliest_deformity(self) -> str:
        """The likeliest group other than the baseline."""
        return max(self.severities_sd, key=self.probabilities.__getitem__)

    @property
    def predicted_group(self) -> str:
        return self.likeliest_group if self.is_like_a_group else NO_GROUP


def compute_log_probabilities(
    log_likelihoods: np.ndarray, mirrored_fractions: np.ndarray, sharpness: float
) -> np.ndarray:
    """Return (N, G) from `Evidence.log_likelihoods`, which `sharpness` multiplies."""
    side_fractions = np.c_[1 - mirrored_fractions, mirrored_fractions].clip(1e-12)
    logits = special.logsumexp(sharpness * log_likelihoods + np.log(side_fractions), 2)
    return special.log_softmax(logits, 1)


@dataclass(frozen=True)
class Classifier:
    """A discriminant, with what its cross-validation has shown."""

    labels: tuple[str, ...]
    """The baseline first."""
    discriminant: Discriminant
    patch_mask: np.ndarray
    """(K,): the patches that it was fitted on."""
    by_age: bool
    age_range_days: tuple[float, float]
    sharpness: float
    baseline_means: np.ndarray
    """(G,) of the baseline's `Evidence.projections`."""
    baseline_stds: np.ndarray
    departures: DepartureNorm
    """Of all groups' members."""
    max_baseline_departure: float
    """Its own members' limit. Patients vary more, so theirs would admit unknown deformities."""
    confusion: np.ndarray
    """(G, G + 1) people, by their group and by the predicted one. `NO_GROUP` is the last."""

    def predict_group(
        self, offsets_mm: np.ndarray, observed_mask: np.ndarray, age_days: float, space: PatchSpace
    ) -> Prediction | None:
        """Judge (K,) `offsets_mm` within the (V,) `observed_mask`.

        Returns:
            None for an age that no group has, or if the scan shows too little.
        """
        mask = self.patch_mask & space.patches.select_observed(observed_mask)
        min_age_days, max_age_days = self.age_range_days
        if age_days < min_age_days or age_days > max_age_days or not space.can_compare(mask):
            return None
        log_ages = compute_log_ages(np.array([age_days])) if self.by_age else np.zeros(1)
        residuals_mm = self.discriminant.subtract_baseline(offsets_mm[None], log_ages)
        evidence = self.discriminant.compute_evidence(residuals_mm, mask, space)
        covariance = self.discriminant.covariance
        scores = compute_local_scores(evidence.unexplained_mm[0], mask, covariance, space)
        departure = self.departures.compute_departure(scores)
        return self.interpret_evidence(evidence, 0, departure, residuals_mm[0], mask, space)

    def interpret_evidence(
        self,
        evidence: Evidence,
        index: int,
        departure: float,
        residuals_mm: np.ndarray,
        mask: np.ndarray,
        space: PatchSpace,
    ) -> Prediction:
        """Return the prediction for row `index`, which judged (K,) `residuals_mm` in `mask`."""
        discriminant, labels = self.discriminant, self.labels
        (log_probabilities,) = compute_log_probabilities(
            evidence.log_likelihoods[[index]], discriminant.mirrored_fractions, self.sharpness
        )
        severities_sd = (evidence.projections[index] - self.baseline_means) / self.baseline_stds
        side_indices = evidence.is_mirrored[index].astype(int)
        differences_mm = discriminant.get_differences_mm(space)[range(len(labels)), side_indices]
        shapes_mm = space.split_size(np.r_[residuals_mm[None], differences_mm[1:]], mask)[0]
        shapes_sd = mask * shapes_mm / (discriminant.baseline_stds_mm + space.resolution_mm)
        coverage = space.patches.interpolate_values(mask.astype(float))
        coverage = np.where(coverage > 0.5, coverage, math.nan)

        def build_map(pattern: np.ndarray) -> np.ndarray:
            values_sd = shapes_sd[0] * pattern / (np.abs(pattern).max() + 1e-12)
            return (space.patches.interpolate_values(values_sd) / coverage).astype(np.float32)

        if log_probabilities.argmax() == 0:
            is_like_a_group = departure <= self.max_baseline_departure
        else:
            is_like_a_group = self.departures.predict_fraction_below(departure) <= NO_GROUP_FRACTION
        return Prediction(
            dict(zip(labels, np.exp(log_probabilities).tolist(), strict=True)),
            dict(zip(labels[1:], severities_sd[1:].tolist(), strict=True)),
            dict(zip(labels[1:], map(build_map, shapes_sd[1:]), strict=True)),
            bool(is_like_a_group),
        )
