"""Linear discriminant analysis of patch offsets, which ignores the patches that a scan lacks."""

from dataclasses import dataclass

import numpy as np

from cranioshape.shape_model.covariance import PatchCovariance, estimate_covariance
from cranioshape.shape_model.patches import PatchSpace

# A group's deformity, at this multiple of its mean, is the mildest that resembles the group.
_MIN_RELATIVE_SEVERITY = 0.3


@dataclass(frozen=True)
class Evidence:
    log_likelihoods: np.ndarray
    """(N, G, 2): of each group, and of its mirror image."""
    projections: np.ndarray
    """(N, G): from the baseline towards each group's likelier side, in no calibrated unit."""
    is_mirrored: np.ndarray
    """(N, G): whether that side is the mirror image."""
    unexplained_mm: np.ndarray
    """(N, K): what the likeliest group does not account for."""


@dataclass(frozen=True)
class Discriminant:
    """The first of its G groups is the baseline."""

    means_mm: np.ndarray
    """(G, K), at a log age of 0."""
    age_slopes_mm: np.ndarray
    """(K,) for each unit of log age."""
    mirrored_fractions: np.ndarray
    """(G,): how often a group's deformity lies on the other side than in `means_mm`."""
    covariance: PatchCovariance
    baseline_stds_mm: np.ndarray
    """(K,), without pose and size."""

    def get_differences_mm(self, space: PatchSpace) -> np.ndarray:
        """Return the (G, 2, K) differences of each group and its mirror image from the baseline."""
        sides_mm = np.stack([self.means_mm, self.means_mm[:, space.patches.mirror_indices]], 1)
        return sides_mm - self.means_mm[0]

    def subtract_baseline(self, offsets_mm: np.ndarray, log_ages: np.ndarray) -> np.ndarray:
        return offsets_mm - self.means_mm[0] - np.outer(log_ages, self.age_slopes_mm)

    def compute_evidence(
        self, residuals_mm: np.ndarray, mask: np.ndarray, space: PatchSpace
    ) -> Evidence:
        """Judge (N, K) results of `subtract_baseline` on the patches in `mask`."""
        differences_mm = self.get_differences_mm(space).reshape(-1, len(mask))
        rows_mm = np.r_[differences_mm, residuals_mm]
        covariance, count = self.covariance, len(residuals_mm)
        whitened = np.c_[
            covariance.whiten_offsets(rows_mm, mask, space),
            covariance.whiten_sizes(rows_mm, mask, space),
        ]
        differences, residuals = np.split(whitened, [len(differences_mm)])
        products, squares = residuals @ differences.T, (differences**2).sum(1) + 1e-12
        side_fractions = np.c_[1 - self.mirrored_fractions, self.mirrored_fractions]
        log_likelihoods = np.where(side_fractions.ravel() > 0, products - squares / 2, -np.inf)

        # A more severe case than any in its group still resembles that group.
        nearest = log_likelihoods.argmax(1)
        amounts = (products / squares)[np.arange(count), nearest].clip(_MIN_RELATIVE_SEVERITY)
        unexplained_mm = residuals_mm - amounts[:, None] * differences_mm[nearest]
        log_likelihoods = log_likelihoods.reshape(count, -1, 2)
        is_mirrored = log_likelihoods.argmax(2) == 1
        projections = (products / np.sqrt(squares)).reshape(count, -1, 2)
        return Evidence(
            log_likelihoods,
            np.where(is_mirrored, projections[..., 1], projections[..., 0]),
            is_mirrored,
            unexplained_mm,
        )


def find_mirrored_scans(
    offsets_mm: np.ndarray,
    group_indices: np.ndarray,
    weights: np.ndarray,
    has_side: np.ndarray,
    mask: np.ndarray,
    space: PatchSpace,
) -> np.ndarray:
    """Return the (S,) scans whose group's commonest asymmetry lies on its rarer side.

    Without mirroring those, one-sided deformities would cancel in the group's mean.

    Args:
        has_side: (S,) scans whose side is stated. They stay, and the others follow them.
    """
    is_mirrored, is_baseline = np.zeros(len(offsets_mm), bool), group_indices == 0
    if space.patches.mirror_vertex_indices is None:
        return is_mirrored
    mirror_indices = space.patches.mirror_indices
    mask = mask & mask[mirror_indices]
    if not space.can_compare(mask):
        return is_mirrored
    baseline_mm = offsets_mm[is_baseline] - offsets_mm[is_baseline].mean(0)
    covariance = estimate_covariance(baseline_mm, weights[is_baseline], mask, space)
    asymmetries_mm = offsets_mm - offsets_mm[:, mirror_indices]
    asymmetries = covariance.whiten_offsets(asymmetries_mm, mask, space)
    for group_index in set(group_indices) - {0}:
        is_member = group_indices == group_index
        rows = np.sqrt(weights[is_member])[:, None] * asymmetries[is_member]
        signs = np.sign(np.linalg.eigh(rows @ rows.T)[1][:, -1])
        votes = weights * has_side if has_side[is_member].any() else weights
        is_mirrored[is_member] = signs == (-1 if votes[is_member] @ signs >= 0 else 1)
    return is_mirrored & ~has_side


def fit_discriminant(
    offsets_mm: np.ndarray,
    regressors: np.ndarray,
    weights: np.ndarray,
    is_mirrored: np.ndarray,
    mask: np.ndarray,
    space: PatchSpace,
) -> Discriminant:
    """Fit to (S, K) `offsets_mm` within `mask`.

    Args:
        regressors: (S, G + 1): the indicator of each group, and then the log age.
        is_mirrored: (S,), from `find_mirrored_scans`.
    """
    mirrored_mm = offsets_mm[:, space.patches.mirror_indices]
    offsets_mm = np.where(is_mirrored[:, None], mirrored_mm, offsets_mm)
    roots, indicators = np.sqrt(weights)[:, None], regressors[:, :-1]
    coefficients_mm = np.linalg.pinv(roots * regressors) @ (roots * offsets_mm)
    residuals_mm = offsets_mm - regressors @ coefficients_mm
    shapes_mm = space.split_size(residuals_mm, mask)[0]
    return Discriminant(
        means_mm=coefficients_mm[:-1],
        age_slopes_mm=coefficients_mm[-1],
        mirrored_fractions=(weights * is_mirrored) @ indicators / (weights @ indicators + 1e-12),
        covariance=estimate_covariance(residuals_mm, weights, mask, space),
        baseline_stds_mm=np.sqrt(np.average(shapes_mm**2, 0, weights * indicators[:, 0] + 1e-12)),
    )
