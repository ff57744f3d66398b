"""Weights and cross-validation folds in which a person counts once, whatever their visits."""

import numpy as np


def compute_visit_weights(subject_ids: np.ndarray) -> np.ndarray:
    """Return (S,) weights that sum to 1 over the scans with equal `subject_ids`."""
    _, indices, counts = np.unique(subject_ids, return_inverse=True, return_counts=True)
    return 1 / counts[indices]


def split_by_subject(
    subject_ids: np.ndarray, max_fold_count: int, strata: np.ndarray | None = None
) -> list[np.ndarray]:
    """Return the (S,) mask of each fold. A person's scans are in one fold.

    Args:
        strata: (S,) values, such as groups, each of which is divided evenly among the folds.
    """
    _, first_indices, indices = np.unique(subject_ids, return_index=True, return_inverse=True)
    if strata is not None:
        indices = np.argsort(np.argsort(strata[first_indices], kind="stable"))[indices]
    folds = indices % max_fold_count
    return [folds == fold for fold in range(folds.max() + 1)]
