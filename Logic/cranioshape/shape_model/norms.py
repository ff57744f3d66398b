"""What a model's subjects say about the shape to expect at an age and a sex."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cranioshape.covariates.schema import SubjectCovariates
from cranioshape.shape_model.covariance import BasisSelector, PatchCovariance, estimate_covariance
from cranioshape.shape_model.departure import (
    DepartureNorm,
    calibrate_departures,
    estimate_bumps,
)
from cranioshape.shape_model.folds import compute_visit_weights, split_by_subject
from cranioshape.shape_model.growth import build_growth_regressors, compute_age_range_days
from cranioshape.shape_model.patches import PatchSpace, compute_similarity_offsets
from cranioshape.shape_model.pca import PcaModel
from cranioshape.trace.template import Region

# The reference subjects that are needed for a percentile, and for regression on age and sex.
_MIN_SUBJECT_COUNT, _MIN_AGE_SUBJECT_COUNT, _MIN_COUNT_PER_SEX = 3, 6, 6
_MAX_FOLD_COUNT = 20


class ScanKind(NamedTuple):
    """What is known about a scan, which determines the norm and the classifier that apply."""

    has_age: bool
    has_sex: bool
    region: Region = Region.WHOLE
    """The part of the model that the scan is scored on."""

    @classmethod
    def from_covariates(
        cls, covariates: SubjectCovariates, region: Region = Region.WHOLE
    ) -> "ScanKind":
        return cls(math.isfinite(covariates.age_days), bool(covariates.sex), region)


@dataclass(frozen=True)
class Norm:
    subject_count: int
    by_age: bool
    by_sex: bool
    age_range_days: tuple[float, float]
    coefficients_mm: np.ndarray
    """(P, V): of the normal offsets from the model's mean, on `build_growth_regressors`."""
    inverse_gram: np.ndarray
    variances_mm2: np.ndarray
    """(V,) of the offsets of a person who is left out, at no leverage."""
    covariance: PatchCovariance
    departures: DepartureNorm | None
    """None if there are too few people."""


def remove_pose(outwards_mm: np.ndarray, vertex_mask: np.ndarray, space: PatchSpace) -> np.ndarray:
    """Align (..., V) normal offsets again within `vertex_mask`, to first order."""
    motions = compute_similarity_offsets(space.mean_mm)[:, : 6 if space.keep_size else 7]
    weighted = (space.mean_mm.vertex_areas * (vertex_mask + 1e-9))[:, None] * motions
    return outwards_mm - outwards_mm @ weighted @ np.linalg.pinv(motions.T @ weighted) @ motions.T


def compute_inflations(regressors: np.ndarray, inverse_gram: np.ndarray) -> np.ndarray:
    """Return the (N,) factors by which the regression's own uncertainty raises a variance."""
    return 1 + (regressors @ inverse_gram * regressors).sum(1)


def select_regressors(model: PcaModel, kind: ScanKind) -> tuple[ScanKind, np.ndarray, np.ndarray]:
    """Return what `model` can match of `kind`, the (S,) scans that do, and their regressors."""

    def count_subjects(scan_mask: np.ndarray) -> int:
        return len(set(model.children[scan_mask]))

    has_age = np.isfinite(model.ages_days)
    by_age = kind.has_age and count_subjects(has_age) >= _MIN_AGE_SUBJECT_COUNT
    scan_mask = has_age | (not by_age)
    by_sex = kind.has_sex and all(
        count_subjects(scan_mask & (model.sexes == sex)) >= _MIN_COUNT_PER_SEX
        for sex in ("male", "female")
    )
    scan_mask &= (model.sexes != "") | (not by_sex)
    regressors = build_growth_regressors(
        model.ages_days[scan_mask] if by_age else None,
        model.sexes[scan_mask] if by_sex else None,
        count_subjects(scan_mask),
        int(scan_mask.sum()),
    )
    return ScanKind(by_age, by_sex, kind.region), scan_mask, regressors


def _compute_left_out_errors(
    residuals: np.ndarray, regressors: np.ndarray, subject_ids: np.ndarray
) -> np.ndarray:
    """Return each scan's error when its person is left out of the regression, at no leverage."""
    errors, inverse_gram = residuals.copy(), np.linalg.pinv(regressors.T @ regressors)
    for subject_id in set(subject_ids):
        is_subject = subject_ids == subject_id
        rows = regressors[is_subject]
        inflation = np.linalg.pinv(np.eye(len(rows)) - rows @ inverse_gram @ rows.T)
        errors[is_subject] = inflation @ errors[is_subject]
        errors[is_subject] /= np.sqrt(np.diag(inflation).clip(1))[:, None]
    return errors


class NormEstimator:
    """Estimates each norm from a model's subjects when it is first needed."""

    def __init__(
        self,
        model: PcaModel,
        space: PatchSpace,
        region_masks: Mapping[Region, np.ndarray],
        select_basis: BasisSelector | None = None,
    ) -> None:
        """Store the arguments.

        Args:
            region_masks: (V,) masks of the model's vertices.
            select_basis: Given for an export, whose covariances must not span its subjects.
        """
        self._model, self._space, self._region_masks = model, space, region_masks
        self._select_basis = select_basis
        self._norms: dict[ScanKind, Norm] = {}

    @cached_property
    def _outwards_mm(self) -> np.ndarray:
        return (self._model.scores * self._model.std_mm) @ self._model.compute_mode_offsets()

    def has_scan(self, outwards_mm: np.ndarray) -> bool:
        """Return whether a scan of the model has the (V,) normal offsets `outwards_mm`."""
        # Two fits of one scan agree far better than this, and two people never do.
        tolerance_mm = 2e-4 * np.ptp(self._model.mean_mm, axis=0).max()
        differences_mm = self._outwards_mm[:, ::20] - outwards_mm[::20]
        distances_mm = np.abs(differences_mm).mean(1)
        return bool(distances_mm.min() < tolerance_mm)

    def get_norm(self, kind: ScanKind) -> Norm:
        kind, scan_mask, regressors = select_regressors(self._model, kind)
        if kind not in self._norms:
            self._norms[kind] = self._estimate_norm(kind, scan_mask, regressors)
        return self._norms[kind]

    def _estimate_norm(self, kind: ScanKind, scan_mask: np.ndarray, regressors: np.ndarray) -> Norm:
        space, vertex_mask = self._space, self._region_masks[kind.region]
        outwards_mm, subject_ids = self._outwards_mm[scan_mask], self._model.children[scan_mask]
        weights, subject_count = compute_visit_weights(subject_ids), len(set(subject_ids))
        offsets_mm = space.patches.average_values(outwards_mm)
        patch_mask = space.patches.select_observed(vertex_mask)

        def fit_patches(is_used: np.ndarray) -> tuple[PatchCovariance, np.ndarray]:
            """Return the covariance of the scans `is_used`, and residuals for all scans."""
            inverse_gram = np.linalg.pinv(regressors[is_used].T @ regressors[is_used])
            coefficients_mm = inverse_gram @ regressors[is_used].T @ offsets_mm[is_used]
            residuals_mm = offsets_mm - regressors @ coefficients_mm
            covariance = estimate_covariance(
                residuals_mm[is_used], weights[is_used], patch_mask, space
            )
            inflations = compute_inflations(regressors, inverse_gram)
            if self._select_basis:
                basis = self._select_basis(subject_ids[~is_used], patch_mask)
                covariance = covariance.restrict_factors(basis)
            return covariance, residuals_mm / np.sqrt(inflations)[:, None]

        covariance, departures = fit_patches(np.ones(len(regressors), bool))[0], None
        if subject_count >= _MIN_SUBJECT_COUNT:
            folds, heights = split_by_subject(subject_ids, _MAX_FOLD_COUNT), []
            for is_held_out in folds:
                fold_covariance, residuals_mm = fit_patches(~is_held_out)
                held_out_mm = residuals_mm[is_held_out]
                heights.append(estimate_bumps(held_out_mm, patch_mask, fold_covariance, space)[0])
            fold_ids = np.concatenate([subject_ids[is_held_out] for is_held_out in folds])
            departures = calibrate_departures(
                np.concatenate(heights), fold_ids, patch_mask, covariance, space
            )

        inverse_gram = np.linalg.pinv(regressors.T @ regressors)
        coefficients_mm = inverse_gram @ regressors.T @ outwards_mm
        residuals_mm = outwards_mm - regressors @ coefficients_mm
        errors_mm = _compute_left_out_errors(residuals_mm, regressors, subject_ids)
        if kind.region is not Region.WHOLE:
            errors_mm = remove_pose(errors_mm, vertex_mask, space)
        return Norm(
            subject_count=subject_count,
            by_age=kind.has_age,
            by_sex=kind.has_sex,
            age_range_days=compute_age_range_days(self._model.ages_days[scan_mask]),
            coefficients_mm=coefficients_mm,
            inverse_gram=inverse_gram,
            variances_mm2=weights @ errors_mm**2 / subject_count,
            covariance=covariance,
            departures=departures,
        )
