"""Compactness, generalisation and specificity of a shape model, by its number of modes."""

from dataclasses import dataclass

import numpy as np

from cranioshape.shape_model.folds import split_by_subject
from cranioshape.shape_model.pca import PcaModel, compute_principal_axes

_MAX_MODE_COUNT, _MAX_FOLD_COUNT, _SAMPLE_COUNT = 30, 20, 1000
# Errors are averaged over this many evenly distributed particles.
_PARTICLE_COUNT = 512


@dataclass(frozen=True)
class ModelQuality:
    mode_count: int
    compactness: float
    generalisation_mm: float
    specificity_mm: float


def _compute_mean_distances_mm(differences_mm: np.ndarray) -> np.ndarray:
    squares = differences_mm**2
    return np.sqrt(squares[:, 0::3] + squares[:, 1::3] + squares[:, 2::3]).mean(1)


def compute_generalisation_mm(
    shapes_mm: np.ndarray, subject_ids: np.ndarray, mode_count: int
) -> np.ndarray:
    """Cross-validate by subject: leave-one-out, or 20-fold in a larger cohort."""
    totals_mm = np.zeros(mode_count)
    for is_held_out in split_by_subject(subject_ids, _MAX_FOLD_COUNT):
        mean_mm = shapes_mm[~is_held_out].mean(0)
        modes = compute_principal_axes(shapes_mm[~is_held_out] - mean_mm)[2]
        residuals_mm = shapes_mm[is_held_out] - mean_mm
        for index in range(mode_count):
            mode = modes[index : index + 1]
            residuals_mm -= residuals_mm @ mode.T @ mode
            totals_mm[index] += _compute_mean_distances_mm(residuals_mm).sum()
    return totals_mm / len(shapes_mm)


def compute_specificity_mm(shapes_mm: np.ndarray, basis_mm: np.ndarray) -> float:
    """Return the mean distance from random samples of `basis_mm` to the nearest real shape."""
    scores = np.random.default_rng(0).standard_normal((len(basis_mm), _SAMPLE_COUNT), np.float32)
    shapes_mm, samples_mm = shapes_mm.astype(np.float32), scores.T @ basis_mm.astype(np.float32)
    nearest_indices = ((shapes_mm**2).sum(1) - 2 * samples_mm @ shapes_mm.T).argmin(1)
    return float(_compute_mean_distances_mm(samples_mm - shapes_mm[nearest_indices]).mean())


def compute_model_quality(model: PcaModel, particle_indices: np.ndarray) -> list[ModelQuality]:
    """Return the quality at each number of modes; none for a model of fewer than three people."""
    mode_count = min(_MAX_MODE_COUNT, len(model.std_mm))
    if len(set(model.children)) < 3 or not mode_count:
        return []
    basis_mm = model.modes[:, particle_indices[:_PARTICLE_COUNT]].reshape(len(model.std_mm), -1)
    basis_mm = basis_mm * model.std_mm[:, None]
    shapes_mm = model.scores @ basis_mm
    generalisations_mm = compute_generalisation_mm(shapes_mm, model.children, mode_count)
    return [
        ModelQuality(
            mode_count=count,
            compactness=float(model.variance_shares[:count].sum()),
            generalisation_mm=float(generalisations_mm[count - 1]),
            specificity_mm=compute_specificity_mm(shapes_mm, basis_mm[:count]),
        )
        for count in range(1, mode_count + 1)
    ]
