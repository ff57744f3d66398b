"""The covariance of patch offsets, from far fewer people than there are patches."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from cranioshape.shape_model.patches import PatchSpace

# In the fitting frame: the width of each band's correlation, and the blur that removes the band.
_BAND_WIDTHS_MM, _BAND_BLURS_MM = (8.0, 12.0, 24.0, 48.0), (10.0, 18.0, 36.0)
_VARIANCE_BLUR_MM = 20.0
_MAX_FACTOR_COUNT = 100

type BasisSelector = Callable[[Collection[str], np.ndarray], np.ndarray]
"""Returns the basis that factors are restricted to, given held-out people and a mask of patches."""


@dataclass(frozen=True)
class PatchCovariance:
    """The sample's covariance, plus smooth random fields with the sample's local amplitudes.

    The fields stand for the ways of varying that so few people do not show.
    """

    factors_mm: np.ndarray
    """(R, K) principal axes of the sample without pose and size, at one standard deviation."""
    band_stds_mm: np.ndarray
    """(4, K): the amplitude of each field, from the finest."""
    size_std: float

    def restrict_factors(self, basis: np.ndarray) -> "PatchCovariance":
        """Keep only the sample's variation within the orthonormal (B, K) `basis`."""
        return replace(self, factors_mm=_compute_factors(self.factors_mm @ basis.T) @ basis)

    def whiten_offsets(
        self, offsets_mm: np.ndarray, mask: np.ndarray, space: PatchSpace, factor_weight: float = 1
    ) -> np.ndarray:
        """Map (N, K) `offsets_mm` to vectors whose dot products are Mahalanobis products.

        The pose, and the patches outside `mask`, have no effect on the result.

        Args:
            factor_weight: The weight of the sample's covariance.
        """
        patches, mirror_indices = space.patches, space.patches.mirror_indices
        # A mirror image is as likely as the head itself, which doubles the sample.
        factors_mm = np.r_[self.factors_mm, self.factors_mm[:, mirror_indices]]
        matrix_mm2 = factor_weight / 2 * factors_mm.T @ factors_mm
        for stds_mm, width_mm in zip(self.band_stds_mm, _BAND_WIDTHS_MM, strict=True):
            matrix_mm2 += np.outer(stds_mm, stds_mm) * patches.get_kernel(width_mm)
        # Half of the finest band is independent noise.
        matrix_mm2 += np.diag(self.band_stds_mm[0] ** 2 + space.resolution_mm**2)
        lower = linalg.cholesky(matrix_mm2[mask][:, mask], lower=True, check_finite=False)
        columns = np.c_[space.similarity_offsets, offsets_mm.T][mask]
        columns = linalg.solve_triangular(lower, columns, lower=True, check_finite=False)
        similarity, whitened = np.split(columns, [space.similarity_offsets.shape[1]], 1)
        basis = np.linalg.qr(similarity)[0]
        return (whitened - basis @ (basis.T @ whitened)).T

    def whiten_sizes(
        self, offsets_mm: np.ndarray, mask: np.ndarray, space: PatchSpace
    ) -> np.ndarray:
        """Return the (N, 1) sizes in standard deviations, or zeros if the model has no size."""
        return space.keep_size * space.split_size(offsets_mm, mask)[1][:, None] / self.size_std


def _compute_factors(rows: np.ndarray) -> np.ndarray:
    """Return orthogonal rows with the second moments of `rows`, in which no single row survives."""
    _, singular_values, axes = np.linalg.svd(rows, full_matrices=False)
    return (singular_values[:, None] * axes)[:_MAX_FACTOR_COUNT]


def estimate_covariance(
    residuals_mm: np.ndarray, weights: np.ndarray, mask: np.ndarray, space: PatchSpace
) -> PatchCovariance:
    """Estimate from (S, K) `residuals_mm` within `mask`. The (S,) `weights` need not sum to 1."""
    patches, weights = space.patches, weights / weights.sum()
    shapes_mm, sizes = space.split_size(residuals_mm, mask)
    factors_mm = remainder_mm = _compute_factors(np.sqrt(weights)[:, None] * shapes_mm * mask)
    bands_mm = []
    for blur_mm in _BAND_BLURS_MM:
        coverage = patches.smooth_values(mask + 1e-9, blur_mm)
        smooth_mm = mask * patches.smooth_values(remainder_mm, blur_mm) / coverage
        bands_mm.append(remainder_mm - smooth_mm)
        remainder_mm = smooth_mm
    bands_mm = [bands_mm[0] / np.sqrt(2), *bands_mm[1:], remainder_mm]
    variances_mm2 = np.array(
        [
            patches.smooth_values((band_mm**2).sum(0), _VARIANCE_BLUR_MM + width_mm)
            / patches.smooth_values(mask + 1e-9, _VARIANCE_BLUR_MM + width_mm)
            for band_mm, width_mm in zip(bands_mm, (0, *_BAND_WIDTHS_MM[1:]), strict=True)
        ]
    )
    band_stds_mm = np.sqrt((variances_mm2 + variances_mm2[:, patches.mirror_indices]) / 2)
    return PatchCovariance(factors_mm, band_stds_mm, float(np.sqrt(weights @ sizes**2)) + 1e-5)
