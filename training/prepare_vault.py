"""Fit the vault's Gaussian process, and impute the holes of the incomplete training skulls."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from cranioshape.atlas.anatomy import SPACING_MM
from cranioshape.atlas.regions import CRANIUM_CENTRE_MM
from cranioshape.atlas.volumes import ATLAS_SPACING_MM
from cranioshape.completion import rays
from cranioshape.completion.vault import VaultGaussianProcess
from cranioshape.geometry.torch_volumes import get_constant, sample_volumes
from cranioshape.networks.weights import save_arrays
from training.data_files import load_mask, save_mask

_log = logging.getLogger(__name__)
_INITIAL_KERNEL = (
    (0.25, 0.06, 80, 1.5, 60, 4.5, 0.015, 10, 0.3, 0.005, 0.4, 0.9, 1.0, 1.0, 24, 4.5),
    (0.12, 0.24, 39, 0.2, 300, 6.0, 0.1, 7, 0.15, 0.01, 0.3, 0.6, 0.8, 0.9, 21, 3.0),
)
_KERNEL_STEP_COUNT = 48
_MIN_HOLE_RAY_COUNT = 12


def _load_occupancy(path: Path) -> Tensor:
    return functional.avg_pool3d(torch.from_numpy(load_mask(path))[None, None].float(), 2)


def _compute_atlas_outer_radii_mm(atlas_kji: Tensor) -> Tensor:
    radii_mm = torch.arange(35.0, 110.0)
    device = radii_mm.device
    points_mm = (
        get_constant(CRANIUM_CENTRE_MM, device)
        + radii_mm[:, None] * rays.get_directions(device)[:, :, None]
    )
    weights = (
        sample_volumes(atlas_kji[None, None], ATLAS_SPACING_MM, points_mm[None])[0, 0] ** 2 + 1e-9
    )
    return (weights * radii_mm).sum(-1) / weights.sum(-1) + 3


def _create_initial_process(occupancies: list[Tensor], atlas_kji: Tensor) -> VaultGaussianProcess:
    """Select the domain from intact skulls, imputing the median where a ray hits no bone."""
    casts = [
        rays.cast_rays(occupancy, SPACING_MM, _compute_atlas_outer_radii_mm(atlas_kji))
        for occupancy in occupancies
    ]
    maps_mm, is_hit = (torch.cat(parts)[:, 0] for parts in zip(*casts, strict=True))
    maps_mm, is_hit = torch.cat([maps_mm, maps_mm.flip(-1)]), torch.cat([is_hit, is_hit.flip(-1)])
    median_mm = maps_mm.masked_fill(~is_hit[:, None], torch.nan).nanmedian(0).values.nan_to_num()
    residuals_mm = (maps_mm - median_mm) * is_hit[:, None]
    roughness_mm = (
        (residuals_mm - functional.avg_pool2d(residuals_mm, 3, 1, 1)).square().mean(0).sqrt()
    )
    is_reliable = (
        rays.build_polar_mask() & (is_hit.float().mean(0) > 0.93) & (roughness_mm.amax(0) < 1.3)
    )
    component_labels = ndimage.label(ndimage.binary_opening(is_reliable.numpy()))[0]
    domain = torch.from_numpy(
        ndimage.binary_fill_holes(
            component_labels == component_labels[rays.MAP_SIZE // 2, rays.MAP_SIZE // 2]
        )
    )
    domain &= domain.flip(1)
    examples_mm = (median_mm + residuals_mm)[: len(occupancies), :, domain].transpose(0, 1)
    return VaultGaussianProcess(
        domain, examples_mm, roughness_mm[:, domain], torch.tensor(_INITIAL_KERNEL).log()
    )


def _fit_kernel(vault: VaultGaussianProcess, values_mm: Tensor, is_unknown: Tensor) -> Tensor:
    """Return the log kernel that minimises the error in masked patches of held-out skulls."""
    log_kernel = vault.log_kernel.clone().requires_grad_()
    optimiser = torch.optim.Adam([log_kernel], betas=(0.7, 0.95))
    directions = rays.get_directions(log_kernel.device).flatten(0, 1)[vault.ray_indices]
    for step in tqdm(range(_KERNEL_STEP_COUNT), "Kernel"):
        is_held_out = torch.arange(len(values_mm)) % 6 == step % 6
        fold_process = replace(
            vault, examples_mm=vault.examples_mm[:, ~is_held_out], log_kernel=log_kernel
        )
        centres = directions[torch.randint(len(directions), (12,))]
        patches = centres @ directions.T > torch.empty(12, 1).uniform_(0.35, 0.85).cos()
        optimiser.zero_grad()
        for field in range(2):
            precision = fold_process.get_precision_rows(
                fold_process.compute_side_precision(field), torch.arange(len(vault.ray_indices))
            )
            weighted_residuals = (
                precision
                @ (vault.examples_mm[field, is_held_out] - fold_process.mean_mm[field]).T.double()
            )
            errors_mm = [
                torch.linalg.solve(precision[patch.nonzero(), patch], weighted_residuals[patch])[
                    ~is_unknown[is_held_out, field].T[patch]
                ]
                for patch in patches
            ]
            error_mm = torch.cat(errors_mm).abs().mean()
            error_mm.backward()
            _log.info("field %d: %.3f mm", field, error_mm.item())
        optimiser.param_groups[0]["lr"] = 0.15 * (1 - step / _KERNEL_STEP_COUNT)
        optimiser.step()
    return log_kernel.detach()


def _impute_holes(
    vault: VaultGaussianProcess,
    values_mm: Tensor,
    is_unknown: Tensor,
    source_path: Path,
    directory: Path,
) -> None:
    """Fill a skull's holes, which the U-Net would otherwise learn to leave open."""
    component_labels = ndimage.label((vault.to_maps(is_unknown) & vault.domain).numpy())[0]
    is_hole = np.bincount(component_labels.ravel()) >= _MIN_HOLE_RAY_COUNT + 9
    holes = torch.from_numpy(is_hole[component_labels] & (component_labels > 0))[None]
    maps = torch.cat(
        [
            vault.to_maps(values_mm),
            rays.dilate_maps(holes) & vault.domain,
            rays.dilate_maps(holes, 2),
        ]
    )
    bone_kji = load_mask(source_path)
    volumes, radius_mm = rays.project_maps_to_voxels(maps[None], bone_kji.shape, SPACING_MM / 2)
    outer_mm, thickness_mm, hole_mask, dilated_hole_mask = volumes[0]
    shell = (radius_mm < outer_mm) & (radius_mm > outer_mm - thickness_mm) & (hole_mask > 0.5)
    save_mask(directory / "patched" / source_path.name, bone_kji | shell.numpy())
    save_mask(
        directory / "guessed" / source_path.name, (dilated_hole_mask[::4, ::4, ::4] > 0.5).numpy()
    )


def prepare_vault_prior(prepared_directory: Path) -> None:
    torch.manual_seed(0)
    directory = prepared_directory / "skull"
    complete, incomplete = (
        sorted((directory / group).iterdir()) for group in ("complete", "incomplete")
    )
    occupancies = [_load_occupancy(path) for path in tqdm(complete + incomplete, "Reading")]
    vault = _create_initial_process(
        occupancies[: len(complete)], torch.from_numpy(np.load(directory / "atlas.npy")).float()
    )
    observed = [vault.measure_rays(occupancy, SPACING_MM) for occupancy in occupancies]
    values_mm, is_unknown = (torch.cat(parts) for parts in zip(*observed, strict=True))

    vault = replace(vault, examples_mm=vault.impute_rays(values_mm, is_unknown).transpose(0, 1))
    vault = replace(vault, log_kernel=_fit_kernel(vault, values_mm, is_unknown))
    values_mm = vault.impute_rays(values_mm, is_unknown)
    save_arrays(
        directory / "vault.safetensors",
        replace(vault, examples_mm=values_mm.transpose(0, 1)).to_arrays(),
        {},
    )
    for index, path in enumerate(tqdm(incomplete, "Patching"), len(complete)):
        _impute_holes(vault, values_mm[index], is_unknown[index].any(0), path, directory)
