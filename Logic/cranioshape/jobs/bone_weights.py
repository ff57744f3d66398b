"""Reads the weights that a user gives to the implant job."""

from pathlib import Path

import torch
from torch import nn

from cranioshape.atlas.anatomy import ANATOMIES, MANDIBLE, SKULL
from cranioshape.completion.displacement_flow import DisplacementFlow
from cranioshape.completion.model import FLOW_NAME, CompletionModel
from cranioshape.completion.point_cloud_flow import PointCloudFlow
from cranioshape.completion.unet import CompletionUNet
from cranioshape.networks.weights import get_pretrained_path, load_arrays, load_network
from cranioshape.schema.errors import WeightsError
from cranioshape.schema.implant_settings import ImplantSettings


def _load_custom_network(path: Path, device: torch.device) -> tuple[str, nn.Module]:
    """Return the name of the pretrained network that `path` replaces, and the loaded network."""
    settings = load_arrays(path)[1]
    if "guided" in settings:
        anatomy = SKULL if settings["guided"] else MANDIBLE
        return anatomy.name, load_network(path, CompletionUNet, device)
    if "denoiser" in settings:
        flow = load_network(path, PointCloudFlow, device)
        return flow.anatomy, flow
    return FLOW_NAME, load_network(path, DisplacementFlow, device)


def load_custom_networks(weights_path: Path | None, device: torch.device) -> dict[str, nn.Module]:
    """Load one weights file, or those in a directory that are named like the pretrained ones."""
    paths = [weights_path] if weights_path else []
    if weights_path and weights_path.is_dir():
        names = [get_pretrained_path(name).name for name in (*ANATOMIES, FLOW_NAME)]
        if not (paths := [weights_path / name for name in names if (weights_path / name).exists()]):
            raise WeightsError(f"{weights_path}: holds none of {', '.join(names)}")
    return dict(_load_custom_network(path, device) for path in paths)


def load_completion_model(settings: ImplantSettings, device: torch.device) -> CompletionModel:
    """Load any custom weights onto `device`."""
    custom_networks = load_custom_networks(settings.weights_path, device)
    return CompletionModel(device, custom_networks, settings.resampling_count)
