"""Weights files: safetensors arrays, with the settings that construct their network."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from cranioshape.io.atomic import write_atomically
from cranioshape.networks.storable import StorableNetwork
from cranioshape.schema.errors import WeightsError

FORMAT_VERSION = 2
PRETRAINED_DIRECTORY = Path(__file__).parents[1] / "weights"
_CHECKSUMS_FILE_NAME = "checksums.json"


def get_pretrained_path(name: str) -> Path:
    return PRETRAINED_DIRECTORY / f"{name}.safetensors"


def _compute_checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def record_checksums() -> None:
    """Store the current checksums of the pretrained files, which `load_arrays` verifies."""
    paths = sorted(PRETRAINED_DIRECTORY.glob("[!.]*.safetensors"))
    checksums = {path.name: _compute_checksum(path) for path in paths}
    (PRETRAINED_DIRECTORY / _CHECKSUMS_FILE_NAME).write_text(json.dumps(checksums, indent=1) + "\n")


def save_arrays(path: Path, arrays: Mapping[str, Tensor], settings: Mapping[str, Any]) -> None:
    header = {"cranioshape": json.dumps({"format": FORMAT_VERSION, "settings": settings})}
    with write_atomically(path) as temporary_path:
        cpu_arrays = {name: array.detach().cpu().contiguous() for name, array in arrays.items()}
        temporary_path.write_bytes(save(cpu_arrays, header))
    if path.parent == PRETRAINED_DIRECTORY:
        record_checksums()


def load_arrays(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the arrays of `path`, with float16 converted to float32, and its settings."""
    is_pretrained = path.parent == PRETRAINED_DIRECTORY
    try:
        # safetensors does not detect corrupted array data.
        if is_pretrained:
            checksums = json.loads((PRETRAINED_DIRECTORY / _CHECKSUMS_FILE_NAME).read_bytes())
            if _compute_checksum(path) != checksums[path.name]:
                raise ValueError("Checksum mismatch.")
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["cranioshape"])
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        advice = (
            "copy it again from the same release, or install CranioShape again"
            if is_pretrained
            else "give weights from its training"
        )
        raise WeightsError(f"{path}: is missing, damaged or not CranioShape's; {advice}") from error
    if header["format"] > FORMAT_VERSION:
        raise WeightsError(f"{path}: has format {header['format']}; upgrade CranioShape to read it")
    arrays = {name: a.float() if a.dtype == torch.half else a for name, a in arrays.items()}
    return arrays, header["settings"]


def save_network(path: Path, network: StorableNetwork, settings: Mapping[str, Any]) -> None:
    """Store matrices in float16. Vectors stay in float32, because variances can overflow it.

    Args:
        settings: Those from which `from_settings` constructed `network`.
    """
    matrix_names = {name for name, parameter in network.named_parameters() if parameter.ndim > 1}
    arrays = {
        name: array.half() if name in matrix_names else array
        for name, array in network.state_dict().items()
    }
    save_arrays(path, arrays, settings)


def load_network[Network: StorableNetwork](
    path: Path, network_class: type[Network], device: torch.device
) -> Network:
    """Return the network that `path` stores, in evaluation mode on `device`."""
    arrays, settings = load_arrays(path)
    try:
        network = network_class.from_settings(settings)
        network.load_state_dict(arrays)
    except (TypeError, KeyError, RuntimeError) as error:
        raise WeightsError(f"{path}: holds no network that this job can use") from error
    return network.eval().to(device)
