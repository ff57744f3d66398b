"""Tests by flipping the sign of each person's residuals, a wild bootstrap.

Exchanging people instead would assume that all of them vary alike.
"""

from collections.abc import Callable

import numpy as np

from cranioshape.shape_model.contrasts import Contrast

DRAW_COUNT = 1999
_BATCH_SIZE = 50

type _Statistic = Callable[[np.ndarray, np.ndarray], np.ndarray]


def _estimate_effects(
    basis: np.ndarray, weights: np.ndarray, values: np.ndarray, squares: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (B, V) effects of the last of (B, N, P) orthonormal regressors, and variances.

    The variance is estimated from each person's own residual, as patients often vary more than
    controls. Its sum is expanded into matrix products, so that no residuals are ever formed.
    """
    batch_size, subject_count, term_count = basis.shape
    weighted = basis * weights[..., None]
    effects, weighted_effects = (
        (each.transpose(0, 2, 1).reshape(-1, subject_count) @ values).reshape(
            batch_size, term_count, -1
        )
        for each in (basis, weighted)
    )
    fitted = (basis.transpose(0, 2, 1) @ weighted) @ effects
    return effects[:, -1], weights @ squares + (effects * (fitted - 2 * weighted_effects)).sum(1)


def _compute_p_values(values: np.ndarray, contrast: Contrast, statistic: _Statistic) -> np.ndarray:
    """Rank each `statistic` of the (N, V) `values` among the largest of each draw."""
    basis, nuisance = contrast.basis.astype(np.float32), contrast.nuisance
    residual_fractions = (1 - (basis**2).sum(1)).clip(1e-3)
    weights = (basis[:, -1] ** 2 / residual_fractions)[None]
    values = residuals = (values - nuisance @ (nuisance.T @ values)).astype(np.float32)
    (observed,) = statistic(*_estimate_effects(basis[None], weights, values, values**2))
    # Paired differences are symmetric about 0 as they are. Residuals about a mean that two groups
    # share would pass the noise of a small, variable group on to the other.
    if contrast.is_difference and not contrast.is_paired:
        residuals = (values - basis @ (basis.T @ values)) / np.sqrt(residual_fractions)[:, None]

    squares, rng, maxima = residuals**2, np.random.default_rng(0), []
    for start in range(0, DRAW_COUNT, _BATCH_SIZE):
        shape = (min(_BATCH_SIZE, DRAW_COUNT - start), len(values), 1)
        signs = rng.choice(np.array([-1, 1], np.float32), shape)
        maxima.append(
            statistic(*_estimate_effects(signs * basis, weights, residuals, squares)).max(1)
        )
    # A draw that repeats the observed labels must count, whatever its rounding.
    smaller_counts = np.searchsorted(np.sort(np.concatenate(maxima)), observed * (1 - 1e-3))
    return (1 + DRAW_COUNT - smaller_counts) / (1 + DRAW_COUNT)


def _compute_t_values(effects: np.ndarray, variances: np.ndarray) -> np.ndarray:
    # Pooled halfway with the whole surface's, or a chance small variance would set the threshold.
    variances = (variances + variances.mean(1, keepdims=True)) / 2
    return np.abs(effects) / np.sqrt(variances.clip(1e-12))


def _compute_pooled_t(effects: np.ndarray, variances: np.ndarray) -> np.ndarray:
    return np.sqrt((effects**2).sum(1) / variances.sum(1).clip(1e-12))[:, None]


def run_vertex_tests(values: np.ndarray, contrast: Contrast) -> np.ndarray:
    """Return the (V,) family-wise p of the (N, V) `values`, which have a row for each person."""
    return _compute_p_values(values, contrast, _compute_t_values)


def run_global_test(values: np.ndarray, contrast: Contrast) -> float:
    """Return one p for all (N, D) `values`, by Goodall's F with a robust denominator."""
    # The statistic depends only on the rows' dot products, which N columns can hold.
    values = values - contrast.nuisance @ (contrast.nuisance.T @ values)
    reduced = np.linalg.qr(values.T, mode="r").T
    return float(_compute_p_values(reduced, contrast, _compute_pooled_t)[0])
