"""Compares groups of scans, and gives their mean shapes."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from cranioshape.covariates.schema import normalize_text, split_words
from cranioshape.shape_model.contrasts import MIN_SUBJECT_COUNT, Adjustments, build_group_contrast
from cranioshape.shape_model.folds import compute_visit_weights
from cranioshape.shape_model.shape_tests import Observations, ShapeTests, run_shape_tests

_MAX_PAIRWISE_GROUP_COUNT = 4
_BASELINE_WORD = re.compile(
    "controls?|ctr?l|normal|normocephal.*|healthy|unaffected|typical|no|non|none|nonsynosto.*"
    "|pre(op.*|surg.*|treatment)?|before|baseline"
)


@dataclass(frozen=True)
class GroupComparison(ShapeTests):
    """Its effects are the group's values less the baseline's."""

    group: str
    baseline: str


@dataclass(frozen=True)
class GroupMean:
    """Each person counts once in it. It is not adjusted for any covariate."""

    label: str
    subject_count: int
    scan_count: int
    shape_mm: np.ndarray
    """(V, 3), in the model's frame."""
    subject_measures: dict[str, np.ndarray]
    """For each measure, the mean of each person who has it."""


def rate_baseline(label: str, reference: str | None) -> tuple[bool, int]:
    """Return whether `label` is `reference`, and how many of its words describe a baseline."""
    # "Non-syndromic" and "not normal" describe patients.
    words = split_words(re.sub("(?i)\\b(non?\\W?syndrom|not\\W)\\w*", "", label))
    is_reference = normalize_text(label) == normalize_text(reference or "")
    return is_reference, sum(bool(_BASELINE_WORD.fullmatch(word)) for word in words)


def sort_groups(labels: Iterable[str], reference: str | None) -> list[str]:
    """Put the baseline first: `reference`, else one named like a control, else the first."""
    # T2 precedes T10.
    groups = sorted(
        set(labels) - {""}, key=lambda g: (re.sub(r"\d+", lambda m: m[0].zfill(9), g), g)
    )
    return sorted(map(str, groups), key=lambda label: rate_baseline(label, reference), reverse=True)


def _list_pairs(groups: Sequence[str]) -> list[tuple[str, str]]:
    pairs = [(group, baseline) for baseline, group in combinations(groups, 2)]
    return pairs if len(groups) <= _MAX_PAIRWISE_GROUP_COUNT else pairs[: len(groups) - 1]


def compare_groups(
    observations: Observations,
    adjustments: Adjustments,
    labels: np.ndarray,
    reference: str | None = None,
    family_count: int = 1,
) -> list[GroupComparison]:
    """Compare all pairs of up to four groups, and otherwise each group with the baseline.

    Args:
        labels: (S,) groups; empty for none.
        family_count: The number of such families of comparisons to correct for.
    """
    groups = sort_groups(labels, reference)
    # A group that is too small to be tested must not change the others' results.
    testable = [
        group
        for group in groups
        if len(set(adjustments.subject_ids[labels == group])) >= MIN_SUBJECT_COUNT
    ]
    tested_pairs = _list_pairs(testable)
    untested_pairs = [pair for pair in _list_pairs(groups) if not set(pair) <= set(testable)]

    def compare_pair(group: str, baseline: str) -> GroupComparison:
        is_group, is_baseline = labels == group, labels == baseline
        tests = run_shape_tests(
            observations,
            observations.select_shown_vertices([is_group, is_baseline]),
            lambda mask: build_group_contrast(adjustments, mask & is_group, mask & is_baseline),
            family_count * len(tested_pairs),
        )
        return GroupComparison(group, baseline, **vars(tests))

    return [compare_pair(*pair) for pair in (*tested_pairs, *untested_pairs)]


def compute_group_mean(
    observations: Observations, subject_ids: np.ndarray, label: str, scan_mask: np.ndarray
) -> GroupMean:
    def average_visits(values: np.ndarray) -> np.ndarray:
        is_known = scan_mask & np.isfinite(values)
        indices = np.unique(subject_ids[is_known], return_inverse=True)[1]
        return np.bincount(indices, values[is_known]) / np.bincount(indices)

    weights = compute_visit_weights(subject_ids[scan_mask])
    return GroupMean(
        label=label,
        subject_count=len(set(subject_ids[scan_mask])),
        scan_count=len(weights),
        shape_mm=np.tensordot(weights / weights.sum(), observations.shapes_mm[scan_mask], 1),
        subject_measures={n: average_visits(v) for n, v in observations.measures.items()},
    )
