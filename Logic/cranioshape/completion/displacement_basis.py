"""Smooth displacement fields on a surface: the flow's noise, and the space of its results."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cranioshape.geometry.neighbours import compute_squared_distances
from cranioshape.geometry.sampling import sample_farthest_indices

# The Gaussian radial basis functions of each band: their count, width in mm and share of variance.
_BANDS = ((96, 13.0, 0.5), (24, 28.0, 0.5))
# The estimate's error is mostly a shift of both tables together. The rest changes the thickness.
_SHIFT_VARIANCE_FRACTION = 0.7
# A fit treats this variance of each point's value as noise, where the field's own is 1.
_FIT_NOISE_VARIANCE = 0.5
COEFFICIENT_COUNT = 4 * sum(count for count, _, _ in _BANDS)


def select_centres_mm(surface_points_mm: Tensor) -> Tensor:
    """Return the (B, M, 3) centres of a basis for each of (B, N, 3) surfaces.

    Any first few of them are spread evenly, so all bands share them.
    """
    count = max(count for count, _, _ in _BANDS)
    centres_mm = [
        points_mm[sample_farthest_indices(points_mm, count)]
        for points_mm in surface_points_mm.cpu().numpy()
    ]
    return torch.from_numpy(np.stack(centres_mm)).to(surface_points_mm.device)


@dataclass(frozen=True)
class DisplacementBasis:
    """Maps coefficients to displacements along the normals of N points of a surface.

    Each radial basis function has three coefficients that shift the surface, and one that
    thickens it. Standard normal coefficients give unit variance at every point.
    """

    radial_values: Tensor
    """(B, N, COEFFICIENT_COUNT / 4)."""
    direction_weights: Tensor
    """(B, N, 4)."""

    @classmethod
    def from_points(
        cls, centres_mm: Tensor, points_mm: Tensor, normals: Tensor
    ) -> "DisplacementBasis":
        squares = compute_squared_distances(points_mm, centres_mm)
        # The square root of a softmax is a Gaussian, normalised without underflow.
        bands = [
            (fraction * (squares[..., :count] / -(width_mm**2)).clamp(min=-60).softmax(-1)).sqrt()
            for count, width_mm, fraction in _BANDS
        ]
        direction_weights = functional.pad(
            _SHIFT_VARIANCE_FRACTION**0.5 * normals,
            (0, 1),
            value=(1 - _SHIFT_VARIANCE_FRACTION) ** 0.5,
        )
        return cls(torch.cat(bands, -1), direction_weights)

    def evaluate_fields(self, coefficients: Tensor) -> Tensor:
        """Map (B, COEFFICIENT_COUNT, S) coefficients to (B, N, S) displacements."""
        components = self.radial_values @ coefficients.unflatten(1, (-1, 4)).flatten(2)
        return (components.unflatten(2, (4, -1)) * self.direction_weights[..., None]).sum(2)

    def compute_projection(self) -> Tensor:
        """Return the (B, COEFFICIENT_COUNT, N) matrix that fits coefficients to displacements."""
        design = (self.radial_values[..., None] * self.direction_weights[:, :, None]).flatten(2)
        gram = design.mT @ design
        gram.diagonal(dim1=1, dim2=2).add_(_FIT_NOISE_VARIANCE)
        return torch.cholesky_solve(design.mT, torch.linalg.cholesky_ex(gram).L)
