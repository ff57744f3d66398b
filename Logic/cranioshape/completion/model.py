"""The networks that complete a bone, on one device: pretrained, or replaced by custom ones."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor, nn

from cranioshape.atlas.anatomy import SPACING_MM, Anatomy
from cranioshape.completion.defects import resample_logits
from cranioshape.completion.displacement_flow import DisplacementFlow
from cranioshape.completion.gaps import NO_GAP_LOGIT
from cranioshape.completion.point_cloud_flow import PointCloudFlow
from cranioshape.completion.unet import CompletionUNet
from cranioshape.completion.vault import load_vault
from cranioshape.geometry.meshing import extract_isosurface
from cranioshape.geometry.poisson import reconstruct_surface
from cranioshape.geometry.resampling import compute_occupancy
from cranioshape.geometry.signed_distance import compute_signed_distance
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Volume
from cranioshape.networks.precision import use_mixed_precision
from cranioshape.networks.weights import get_pretrained_path, load_network
from cranioshape.runtime.memory import release_free_memory
from cranioshape.schema.errors import InputError
from cranioshape.segmentation.fill_region import FillRegion, compute_region_input

FLOW_NAME = "flow"
_MIN_POOLED_SAMPLE_COUNT = 8


@cache
def _load_pretrained_network(name: str, device: torch.device) -> nn.Module:
    network_class = DisplacementFlow if name == FLOW_NAME else CompletionUNet
    return load_network(get_pretrained_path(name), network_class, device)


@dataclass(frozen=True)
class CompletionModel:
    device: torch.device
    custom_networks: Mapping[str, nn.Module] = field(default_factory=dict)
    """By the name of the pretrained network that each replaces: an anatomy, or `FLOW_NAME`."""
    resampling_count: int = 1
    """The number of resampled inputs over which a prediction is averaged."""

    def get_estimator(self, anatomy: Anatomy) -> CompletionUNet | PointCloudFlow:
        name, custom_anatomies = anatomy.name, set(self.custom_networks) - {FLOW_NAME}
        if custom_anatomies and name not in custom_anatomies:
            raise InputError(f"is a {name}, but the weights are for a {custom_anatomies.pop()}")
        network = self._get_network(name)
        assert isinstance(network, CompletionUNet | PointCloudFlow)
        return network

    def get_flow(self) -> DisplacementFlow:
        network = self._get_network(FLOW_NAME)
        assert isinstance(network, DisplacementFlow)
        return network

    def predict_logits(
        self, anatomy: Anatomy, bone_lps: Volume, observed_lps: Volume, region: FillRegion | None
    ) -> Tensor:
        """Return the (1, 3, K, J, I) logits of missing bone, on the grid of `observed_lps`.

        Args:
            bone_lps: The remaining bone's mask or occupancy, on the input's grid.
            observed_lps: Its occupancy on the anatomy's grid.
        """
        network = self.get_estimator(anatomy)
        if isinstance(network, PointCloudFlow):
            return self._run_point_cloud_flow(network, anatomy, observed_lps)
        logits = self._run_unet(network, anatomy, observed_lps, region)
        atlas_to_lps = observed_lps.ijk_to_mm @ np.linalg.inv(anatomy.grid.ijk_to_mm)
        rng = np.random.default_rng(0)
        for _ in range(self.resampling_count - 1):
            rotation = Rotation.from_rotvec(rng.normal(0, (0.02, 0.005, 0.005))).as_matrix()
            jitter = build_affine(rotation, rng.normal(0, (0.3, 1, 1)))
            grid = anatomy.grid.apply_transform(atlas_to_lps @ jitter)
            jittered = self._run_unet(network, anatomy, compute_occupancy(bone_lps, grid), region)
            channels = resample_logits(jittered, grid, observed_lps.grid)
            logits += torch.cat(channels, 1).to(self.device)
        return logits / self.resampling_count

    def _get_network(self, name: str) -> nn.Module:
        return self.custom_networks.get(name) or _load_pretrained_network(name, self.device)

    @torch.no_grad()
    def _run_unet(
        self, unet: CompletionUNet, anatomy: Anatomy, observed: Volume, region: FillRegion | None
    ) -> Tensor:
        def to_tensor(array_kji: np.ndarray) -> Tensor:
            return torch.from_numpy(array_kji)[None, None].to(self.device)

        occupancy, vault = to_tensor(observed.array_kji), load_vault(anatomy.name, self.device)
        guide = vault.compute_guide(occupancy, SPACING_MM) if vault else None
        region_mask = to_tensor(compute_region_input(region, observed)) if region else None
        release_free_memory()
        with use_mixed_precision(self.device):  # as in training
            return unet.predict_mirror_averaged(occupancy, guide, region_mask)

    def _run_point_cloud_flow(
        self, flow: PointCloudFlow, anatomy: Anatomy, observed: Volume
    ) -> Tensor:
        """Return logits for the Poisson surface through the pooled points of several samples."""
        grid = anatomy.grid
        bone_mm = extract_isosurface(Volume(observed.array_kji, grid.ijk_to_mm))
        seeds = range(max(self.resampling_count, _MIN_POOLED_SAMPLE_COUNT))
        points_mm = np.vstack([flow.sample_missing_points_mm(bone_mm, seed) for seed in seeds])
        surface = reconstruct_surface(points_mm, self.device)
        distances_mm = compute_signed_distance(surface, grid, 3 * SPACING_MM).array_kji
        logits = torch.full((1, 3, *grid.shape_kji), -NO_GAP_LOGIT)
        logits[0, 0] = 4 * torch.from_numpy(distances_mm)
        return logits
