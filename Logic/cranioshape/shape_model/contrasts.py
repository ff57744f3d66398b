"""Reduces scans to one row for each person, so that repeated visits never count as independent."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from cranioshape.covariates.schema import SubjectCovariates
from cranioshape.shape_model.folds import compute_visit_weights
from cranioshape.shape_model.growth import build_growth_regressors, compute_orthonormal_basis

MIN_SUBJECT_COUNT = 3
# A contrast is identifiable only if this fraction of it is orthogonal to what is adjusted for.
_MIN_RESIDUAL_FRACTION = 0.15
# With more of a predictor's variance, a slope is one person's shape and has no standard error.
_MAX_SUBJECT_FRACTION = 0.8


class UntestableError(Exception):
    """The people do not determine the contrast. The message gives the cause."""


@dataclass(frozen=True)
class Adjustments:
    """What the tests of S scans are adjusted for."""

    covariates: Sequence[SubjectCovariates]
    stated: Mapping[str, np.ndarray] = field(default_factory=dict)
    """(S, P) regressors by column, NaN where unknown."""
    required: Collection[str] = ()
    """Those of "age" and "sex" to adjust for, even if most scans lack them."""
    omitted: str = ""
    """The one of those that is under test, if any."""

    @cached_property
    def subject_ids(self) -> np.ndarray:
        return np.array([each.subject_id for each in self.covariates])

    @cached_property
    def _ages_days(self) -> np.ndarray:
        return np.array([each.age_days for each in self.covariates])

    @cached_property
    def _sexes(self) -> np.ndarray:
        return np.array([each.sex for each in self.covariates])

    def select_covariates(self, groups: Sequence[np.ndarray]) -> tuple[list[str], np.ndarray]:
        """Return what to adjust the (S,) masks `groups` for, and their scans that have it."""
        # A covariate that most subjects have is adjusted for, at the cost of those that lack it.
        known_masks = {
            name: is_known
            for name, is_known in (
                ("age", np.isfinite(self._ages_days)),
                ("sex", self._sexes != ""),
            )
            if name != self.omitted
            and (name in self.required or all(2 * is_known[g].sum() > g.sum() for g in groups))
        }
        known_masks |= {name: np.isfinite(each).all(1) for name, each in self.stated.items()}
        for name, is_known in known_masks.items():
            if any(mask.any() and not is_known[mask].any() for mask in groups):
                raise UntestableError(f"its scans have no value of {name} to adjust for")
        return list(known_masks), np.all([np.any(groups, 0), *known_masks.values()], 0)

    def build_regressors(self, names: Collection[str], subject_count: int) -> np.ndarray:
        """Return (S, P) regressors: a constant, and those of `names`."""
        growth = build_growth_regressors(
            self._ages_days if "age" in names else None,
            self._sexes if "sex" in names else None,
            subject_count,
            len(self.covariates),
        )
        return np.nan_to_num(np.hstack([growth, *self.stated.values()]))


@dataclass(frozen=True)
class Contrast:
    """A linear model of N people: `rows @ outcome = effect * values + nuisance + error`."""

    rows: np.ndarray
    """(N, S): a person's mean over their scans or, if paired, their change between them."""
    values: np.ndarray
    """(N,), orthogonal to `nuisance`."""
    nuisance: np.ndarray
    """(N, P), orthonormal."""
    group_indices: np.ndarray
    """(N,). People with different indices may differ in variance."""
    is_paired: bool
    is_difference: bool
    """Whether the effect is a difference between groups, and not a slope."""
    min_p: float
    """The smallest p that relabelling these people could give."""
    method: str

    @cached_property
    def basis(self) -> np.ndarray:
        """(N, P + 1) orthonormal regressors, `values` last."""
        return np.c_[self.nuisance, self.values / np.linalg.norm(self.values)]

    @property
    def scan_weights(self) -> np.ndarray:
        """(S,): the effect on any outcome is its dot product with these."""
        return self.values @ self.rows / (self.values @ self.values)


def _join_names(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def _adjust_values(
    rows: np.ndarray,
    values: np.ndarray,
    adjustments: Adjustments,
    names: Sequence[str],
    is_paired: bool,
    subject: str,
) -> tuple[np.ndarray, np.ndarray, str]:
    """Return `values` without the nuisance, its basis, and the end of the method's sentence."""
    unadjusted_norm = np.linalg.norm(values if is_paired else values - values.mean())
    # Visits at fixed ages cannot be told from growth, but their difference is still of interest.
    stated_names = [n for n in names if n in (*adjustments.stated, *adjustments.required)]
    for adjusted in [names, stated_names] if is_paired else [names]:
        regressors = adjustments.build_regressors(adjusted, len(rows))
        nuisance = compute_orthonormal_basis(rows @ regressors)
        residuals = values - nuisance @ (nuisance.T @ values)
        if (
            np.linalg.norm(residuals) >= _MIN_RESIDUAL_FRACTION * unadjusted_norm
            and len(rows) >= nuisance.shape[1] + 3
        ):
            text = f", adjusted for {_join_names(adjusted)}." if adjusted else ", not adjusted."
            if is_paired and "age" not in (*adjusted, adjustments.omitted):
                text += " Growth between the visits is part of the difference."
            return residuals, nuisance, text
    raise UntestableError(f"these people cannot tell {subject} apart from {_join_names(adjusted)}")


def _describe_unused_scans(count: int) -> str:
    text = f" Scans left out for lack of a covariate or a place in this design: {count}."
    return text if count else ""


def build_group_contrast(
    adjustments: Adjustments, is_group: np.ndarray, is_baseline: np.ndarray
) -> Contrast:
    """Compare two (S,) masks of scans: in pairs, if they are mostly of the same people."""
    subject_ids, masks = adjustments.subject_ids, (is_group, is_baseline)
    names, is_usable = adjustments.select_covariates(masks)
    group_ids, baseline_ids = (set(subject_ids[is_usable & mask]) for mask in masks)
    common_ids = group_ids & baseline_ids
    id_sets = (group_ids - common_ids, baseline_ids - common_ids)
    if is_paired := len(common_ids) >= max(1, min(map(len, id_sets))):
        id_sets = (common_ids, common_ids)
    if min(map(len, id_sets)) < MIN_SUBJECT_COUNT:
        raise UntestableError(f"each side needs at least {MIN_SUBJECT_COUNT} people")

    first, second = (
        (np.array(sorted(ids))[:, None] == subject_ids) & is_usable & mask
        for ids, mask in zip(id_sets, masks, strict=True)
    )
    unused_count = int((is_group | is_baseline).sum() - (first.any(0) | second.any(0)).sum())
    first, second = (each / each.sum(1, keepdims=True) for each in (first, second))
    rows = first - second if is_paired else np.r_[first, second]
    is_first = np.arange(len(rows)) < len(first)
    values, nuisance, text = _adjust_values(
        rows, 1.0 * is_first, adjustments, names, is_paired, "the groups"
    )
    method = f"{len(first)} people" + (", paired" if is_paired else f" against {len(second)}")
    # The observed labelling is one of those possible, and its mirror image has the same t.
    labelling_count = 2 ** len(rows) if is_paired else math.comb(len(rows), len(first))
    return Contrast(
        rows=rows,
        values=values,
        nuisance=nuisance,
        group_indices=is_first.astype(int),
        is_paired=is_paired,
        is_difference=True,
        min_p=(2 if len(first) == len(second) else 1) / labelling_count,
        method=method + text + _describe_unused_scans(unused_count),
    )


def build_slope_contrast(adjustments: Adjustments, predictor: np.ndarray) -> Contrast:
    """Regress on the (S,) `predictor`, NaN where unknown: within people if it varies more so."""
    names, is_usable = adjustments.select_covariates([np.isfinite(predictor)])
    subject_ids, predictor = adjustments.subject_ids, np.where(is_usable, predictor, 0)
    is_own = (np.unique(subject_ids[is_usable])[:, None] == subject_ids) & is_usable
    if len(is_own) <= MIN_SUBJECT_COUNT:
        raise UntestableError(f"it needs at least {MIN_SUBJECT_COUNT + 1} people with a value")
    if np.ptp(predictor[is_usable]) == 0:
        raise UntestableError("all scans have the same value")

    rows = is_own / is_own.sum(1, keepdims=True)
    changes = is_own * (predictor - (rows @ predictor)[:, None])
    weights = compute_visit_weights(subject_ids[is_usable])
    within_variance = np.average(changes.sum(0)[is_usable] ** 2, weights=weights)
    norms = np.linalg.norm(changes, axis=1)
    has_change = norms > 1e-9 * np.abs(predictor).max()
    is_paired = within_variance > (rows @ predictor).var() and has_change.sum() >= MIN_SUBJECT_COUNT
    if is_paired:
        rows, is_own = changes[has_change] / norms[has_change, None], is_own[has_change]
    elif np.ptp(rows @ predictor) <= 1e-9 * np.abs(predictor).max():
        raise UntestableError("all people have the same mean value")
    values, nuisance, text = _adjust_values(
        rows, rows @ predictor, adjustments, names, is_paired, "it"
    )
    if (values**2).max() > _MAX_SUBJECT_FRACTION * (values @ values):
        raise UntestableError("one person alone would determine the slope")
    method = f"{len(rows)} people" + (", each against their own visits" if is_paired else "")
    return Contrast(
        rows=rows,
        values=values,
        nuisance=nuisance,
        group_indices=np.zeros(len(rows), int),
        is_paired=bool(is_paired),
        is_difference=False,
        min_p=2 / 2 ** len(rows),
        method=method + text + _describe_unused_scans(len(predictor) - int(is_own.sum())),
    )
