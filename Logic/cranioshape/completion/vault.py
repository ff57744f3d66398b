"""A Gaussian process that interpolates the cranial vault across a hole."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property

import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from cranioshape.completion import rays
from cranioshape.networks.weights import get_pretrained_path, load_arrays

# A ray that differs this much from its neighbours, in radius or thickness, grazes a rim or has
# found some other bone.
_MAX_JUMP_MM = 2.5
# This near to a hole, a ray counts only if its lines agree this well on the outer and inner table.
_RIM_RAY_COUNT = 3
_MAX_BUNDLE_DEVIATIONS_MM = (0.3, 0.7)
_MAX_DISTANCE_MM = 6.0
_POSE_STD_MM = 1.5
_BAND_EDGES_RAYS = (2.4, 6.5)
_BLOCK_ROW_COUNT = 192


@dataclass(frozen=True)
class VaultGaussianProcess:
    """The prior over R rays. Axes of length 2 hold the outer radius, then the thickness."""

    domain: Tensor
    """(SIDE, SIDE): the rays that cross one clean layer of bone in nearly every skull."""
    examples_mm: Tensor
    """(2, S, R): the training skulls."""
    roughness_mm: Tensor
    """(2, R): how far a ray typically lies from the mean of its neighbours."""
    log_kernel: Tensor
    """(2, 16): logarithms of the weights and lengths that `_compute_covariance` names."""

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Tensor]) -> "VaultGaussianProcess":
        return cls(
            arrays["domain"], arrays["examples_mm"], arrays["roughness_mm"], arrays["log_kernel"]
        )

    def to_arrays(self) -> dict[str, Tensor]:
        return {
            "domain": self.domain,
            "examples_mm": self.examples_mm,
            "roughness_mm": self.roughness_mm,
            "log_kernel": self.log_kernel,
        }

    def to(self, device: torch.device) -> "VaultGaussianProcess":
        return replace(
            self, **{field.name: getattr(self, field.name).to(device) for field in fields(self)}
        )

    @cached_property
    def ray_indices(self) -> Tensor:
        """(R,): each ray's index in a flattened map."""
        return self.domain.flatten().nonzero()[:, 0]

    @cached_property
    def _nearest_ray_map(self) -> Tensor:
        """(SIDE, SIDE): the closest ray of the domain."""
        row, column = ndimage.distance_transform_edt(
            ~self.domain.cpu().numpy(), return_distances=False, return_indices=True
        )
        positions = torch.from_numpy(row * rays.MAP_SIZE + column).to(self.ray_indices)
        return torch.searchsorted(self.ray_indices, positions)

    @cached_property
    def mirror_indices(self) -> Tensor:
        """(R,): the index of each ray's mirror image."""
        return self._nearest_ray_map.flip(1).flatten()[self.ray_indices]

    @cached_property
    def mean_mm(self) -> Tensor:
        mean_mm = self.examples_mm.mean(1)
        return (mean_mm + mean_mm[:, self.mirror_indices]) / 2

    def to_maps(self, values: Tensor) -> Tensor:
        """Arrange (..., R) values as maps, extrapolated beyond the domain."""
        return values[..., self._nearest_ray_map]

    @cached_property
    def _left_indices(self) -> Tensor:
        """(R / 2,): the rays of one side."""
        return (self.ray_indices % rays.MAP_SIZE >= rays.MAP_SIZE // 2).nonzero()[:, 0]

    def _blur_rays(self, values: Tensor, width_rays: float) -> Tensor:
        steps = torch.arange(rays.MAP_SIZE, device=values.device) / width_rays
        gaussian = (-(steps[:, None] - steps).square().clamp(max=60) / 2).exp()
        sums = gaussian @ (self.to_maps(values) * self.domain) @ gaussian
        return (sums / (gaussian @ self.domain.float() @ gaussian)).flatten(-2)[
            ..., self.ray_indices
        ]

    def _compute_pose_modes(self) -> Tensor:
        """Return (R, 7) changes of radius for translations, rotations and scaling of 1 mm."""
        directions = rays.get_directions(self.domain.device)
        radius_mm = self.to_maps(self.mean_mm[0])
        surface = directions * (radius_mm + radius_mm.flip(1))[..., None] / (2 * radius_mm.mean())
        first, second = torch.gradient(surface, dim=(0, 1))
        normals = first.cross(second, -1)
        normals = normals / (normals * directions).sum(-1, keepdim=True)
        modes = [normals, surface.cross(normals, -1), (surface * normals).sum(-1, keepdim=True)]
        return torch.cat(modes, -1).flatten(0, 1)[self.ray_indices]

    def _compute_covariance(self, field: int) -> Tensor:
        """Return one field's (2, R / 2, R / 2) covariance in mm squared.

        That is between one side and itself, then between it and the other side; symmetry gives
        the rest.
        """
        (
            empirical_weight, tapered_weight, taper_mm,
            long_weight, long_mm, long_mirror_odds,
            short_weight, short_mm, short_mirror_odds,
            noise_variance, roughness_weight, broad_weight, middle_weight,
            fine_weight, fine_mm, fine_mirror_odds,
        ) = self.log_kernel[field].exp()  # fmt: skip
        sides = torch.stack([self._left_indices, self.mirror_indices[self._left_indices]])
        directions = rays.get_directions(self.domain.device).flatten(0, 1)[self.ray_indices]
        surface_mm = (directions * self.mean_mm[0, :, None])[sides]
        residuals_mm = self.examples_mm[field] - self.mean_mm[field]
        residuals_mm = (
            torch.cat([residuals_mm, residuals_mm[:, self.mirror_indices]])
            / (2 * len(residuals_mm)) ** 0.5
        )
        # With so few skulls, broad and fine features, and distant fine features, correlate by
        # chance. Treating three frequency bands separately removes those correlations.
        smooth_mm, broad_mm = (self._blur_rays(residuals_mm, width) for width in _BAND_EDGES_RAYS)
        untapered_mm = [
            broad_weight.sqrt() * broad_mm,
            middle_weight.sqrt() * (smooth_mm - broad_mm),
        ]
        if field == 0:
            # The examples were aligned whole. A skull with a large hole is aligned less well.
            untapered_mm.append(_POSE_STD_MM * self._compute_pose_modes().T)
        factors_mm = [
            factor_mm.T[sides]
            for factor_mm in (residuals_mm, residuals_mm - smooth_mm, torch.cat(untapered_mm))
        ]

        def compute_rows(start: int, stop: int) -> Tensor:
            """Both blocks are symmetric, so the columns end at the diagonal."""
            distances_mm = torch.cdist(
                surface_mm[:1, start:stop],
                surface_mm[:, :stop],
                compute_mode="donot_use_mm_for_euclid_dist",
            )

            def evaluate_matern(length_mm: Tensor, mirror_odds: Tensor) -> Tensor:
                scaled = (distances_mm * (3**0.5 / length_mm)).clamp(max=30)
                kernel = (1 + scaled) * (-scaled).exp()
                return kernel + mirror_odds / (1 + mirror_odds) * kernel.flip(0)

            empirical, fine_empirical, untapered = (
                factor_mm[0, start:stop] @ factor_mm[:, :stop].mT for factor_mm in factors_mm
            )
            return (
                empirical
                * (empirical_weight + tapered_weight * evaluate_matern(taper_mm, long_mirror_odds))
                + fine_weight * fine_empirical * evaluate_matern(fine_mm, fine_mirror_odds)
                + untapered
                + long_weight * evaluate_matern(long_mm, long_mirror_odds)
                + short_weight * evaluate_matern(short_mm, short_mirror_odds)
            )

        ray_count = len(self._left_indices)
        covariance = surface_mm.new_empty(2, ray_count, ray_count)
        for start in range(0, ray_count, _BLOCK_ROW_COUNT):
            stop = start + _BLOCK_ROW_COUNT
            covariance[:, start:stop, :stop] = rows = compute_rows(start, stop)
            covariance[:, :start, start:stop] = rows[..., :start].mT
        covariance[0].diagonal().add_(
            noise_variance + roughness_weight * self.roughness_mm[field, self._left_indices] ** 2
        )
        return covariance

    def compute_side_precision(self, field: int) -> Tensor:
        """Return the inverse of `_compute_covariance`, in its layout. It needs float64."""
        # A skull's symmetric and antisymmetric parts are independent, and each has half the size.
        same_side, other_side = self._compute_covariance(field).double()
        even, odd = (
            torch.cholesky_inverse(torch.linalg.cholesky(block)).T / 2
            for block in (same_side + other_side, same_side - other_side)
        )
        return torch.stack([even + odd, even - odd])

    def get_precision_rows(self, side_precision: Tensor, ray_indices: Tensor) -> Tensor:
        """Return the (N, R) rows of the full precision matrix for `ray_indices`."""
        positions = torch.cat(
            [self._left_indices, self.mirror_indices[self._left_indices]]
        ).argsort()
        rows, ray_count = side_precision.flatten(0, 1), len(positions)
        sides = (positions[ray_indices], (positions[ray_indices] + ray_count // 2) % ray_count)
        block = torch.cat([rows.index_select(0, side) for side in sides], 1)
        return block.gather(1, positions.expand_as(block))

    @cached_property
    def precision(self) -> list[Tensor]:
        return [self.compute_side_precision(field) for field in range(2)]

    def measure_rays(self, occupancy: Tensor, spacing_mm: float) -> tuple[Tensor, Tensor]:
        """Return (B, 2, R) measurements of (B, 1, K, J, I) bones, and which are unreliable."""
        mean_maps_mm = self.to_maps(self.mean_mm)
        lines_mm, hits = rays.cast_rays(occupancy, spacing_mm, mean_maps_mm[0])
        hit, all_hit = hits[:, :1], hits.all(1, keepdim=True)
        maps_mm = torch.where(all_hit, lines_mm.mean(1), lines_mm[:, 0])
        is_observed = (hit & self.domain).float()
        deviations_mm = (maps_mm - mean_maps_mm) * is_observed
        local_mm = functional.avg_pool2d(deviations_mm, 3, 1, 1)
        local_mm = local_mm / functional.avg_pool2d(is_observed, 3, 1, 1).clamp(min=0.1)
        allowed_mm = _MAX_JUMP_MM + 2 * self.to_maps(self.roughness_mm)
        is_outlier = ((deviations_mm - local_mm).abs() > allowed_mm).any(1, keepdim=True)

        # The bone next to a hole is the most informative, but a bevel there would bias it.
        outer_mm, thickness_mm = (lines_mm - lines_mm[:, :1]).unbind(2)
        is_outer_consistent = outer_mm.abs().amax(1) < _MAX_BUNDLE_DEVIATIONS_MM[0]
        is_inner_consistent = (outer_mm - thickness_mm).abs().amax(1) < _MAX_BUNDLE_DEVIATIONS_MM[1]
        is_consistent = (
            torch.stack([is_outer_consistent, is_outer_consistent & is_inner_consistent], 1)
            & all_hit
        )
        is_unknown = (
            rays.dilate_maps(~hit & self.domain, _RIM_RAY_COUNT) & ~is_consistent
        ) | is_outlier
        return maps_mm.flatten(2)[..., self.ray_indices], is_unknown.flatten(2)[
            ..., self.ray_indices
        ]

    def impute_rays(self, values_mm: Tensor, is_unknown: Tensor) -> Tensor:
        """Replace the unknown ones of (B, 2, R) values by their conditional mean."""
        filled_mm = (values_mm - self.mean_mm).masked_fill(is_unknown, 0).double()
        for batch_index, field in is_unknown.any(2).nonzero().tolist():
            unknown_indices = is_unknown[batch_index, field].nonzero()[:, 0]
            rows = self.get_precision_rows(self.precision[field], unknown_indices)
            cholesky_factor = torch.linalg.cholesky_ex(rows[:, unknown_indices]).L
            right_hand_side = rows @ filled_mm[batch_index, field, :, None]
            filled_mm[batch_index, field, unknown_indices] = -torch.cholesky_solve(
                right_hand_side, cholesky_factor
            )[:, 0]
        return filled_mm.float() + self.mean_mm

    def compute_guide(self, occupancy: Tensor, spacing_mm: float) -> Tensor:
        """Return the completed vault of (B, 1, K, J, I) bones as three volumes.

        They hold the depth below the outer table and the height above the inner one, in mm, and
        1 where the vault is inferred, 0 where it was observed and -1 beyond the process's domain.
        """
        values_mm, is_unknown = self.measure_rays(occupancy, spacing_mm)
        values_mm = self.impute_rays(values_mm, is_unknown)
        maps = self.to_maps(torch.cat([values_mm, is_unknown.any(1, keepdim=True) + 1.0], 1))
        maps[:, 2] *= self.domain
        volumes, radius_mm = rays.project_maps_to_voxels(
            maps, tuple(occupancy.shape[2:]), spacing_mm
        )
        outer_mm, thickness_mm, state = volumes.unbind(1)
        depth_mm = outer_mm - radius_mm
        covered = state.clamp(max=1)
        tables_mm = [
            distance_mm.clamp(-_MAX_DISTANCE_MM, _MAX_DISTANCE_MM) * covered
            for distance_mm in (depth_mm, thickness_mm - depth_mm)
        ]
        return torch.stack([*tables_mm, state - 1], 1)


@cache
def load_vault(anatomy_name: str, device: torch.device) -> VaultGaussianProcess | None:
    """Return the pretrained Gaussian process, or None if the anatomy has no vault."""
    arrays = load_arrays(get_pretrained_path(f"{anatomy_name}_prior"))[0]
    del arrays["atlas"]
    return VaultGaussianProcess.from_arrays(arrays).to(device) if arrays else None
