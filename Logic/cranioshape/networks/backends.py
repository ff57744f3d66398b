"""spconv and flash-attn, which replace PTv3's kernels on a GPU when they are installed."""

import logging
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from threading import Lock
from typing import Any

import torch
from torch import Tensor

from cranioshape.networks.serialization import Neighbourhood

_log = logging.getLogger("cranioshape")
# Scans are fitted in threads, and each call swaps its weights into the shared layer.
_SPCONV_LOCK = Lock()


def _can_import(module_name: str, attribute: str) -> bool:
    """Return whether an optional package provides `attribute`; warn if it is installed without."""
    if find_spec(module_name.partition(".")[0]) is None:
        return False
    try:
        getattr(import_module(module_name), attribute)
    except Exception as error:  # a build for another torch, or another package of this name
        _log.warning("%s cannot be used (%s); using plain torch instead.", module_name, error)
        return False
    return True


@cache
def uses_spconv(device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and _can_import("spconv.pytorch", "SubMConv3d")
        and not import_module("spconv.cppconstants").CPU_ONLY_BUILD
    )


@cache
def uses_flash_attention(device: torch.device, dtype: torch.dtype) -> bool:
    """It has no float32, so a float32 network keeps plain torch and agrees with the CPU."""
    return (
        device.type == "cuda"
        and dtype in (torch.float16, torch.bfloat16)
        and _can_import("flash_attn", "flash_attn_varlen_qkvpacked_func")
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


@cache
def _get_spconv_layer(in_channels: int, out_channels: int, size: int) -> Any:
    """Return a shared layer, whose weights `functional_call` replaces on each call."""
    with torch.random.fork_rng([]):
        return import_module("spconv.pytorch").SubMConv3d(
            in_channels, out_channels, size, bias=False, indice_key="shared"
        )


def convolve_with_spconv(features: Tensor, kernel: Tensor, neighbourhood: Neighbourhood) -> Tensor:
    """Convolve (V, S, C) features, each signal as a cloud of its own."""
    voxel_count, signal_count, in_channels = features.shape
    coordinates = neighbourhood.coordinates[:, None].repeat(1, signal_count, 1)
    coordinates[..., 0] = coordinates[..., 0] * signal_count + torch.arange(
        signal_count, device=coordinates.device
    )
    sparse = import_module("spconv.pytorch").SparseConvTensor(
        features.flatten(0, 1).float(),  # spconv has no bfloat16
        coordinates.flatten(0, 1).int(),
        [1 << neighbourhood.depth] * 3,
        neighbourhood.cloud_count * signal_count,
        indice_dict=neighbourhood.pairs.get(signal_count),
    )
    with _SPCONV_LOCK, torch.cuda.device_of(features), torch.autocast("cuda", enabled=False):
        layer = _get_spconv_layer(in_channels, len(kernel), neighbourhood.size).train(
            torch.is_grad_enabled()
        )
        result = torch.func.functional_call(layer, {"weight": kernel}, sparse)
    neighbourhood.pairs[signal_count] = result.indice_dict
    return result.features.view(voxel_count, signal_count, -1)


def apply_flash_attention(qkv: Tensor, is_valid: Tensor) -> Tensor:
    """Map (P, K, 3, H, D) patches to (P, K, H, D). The (P, K) mask `is_valid` is a prefix."""
    size = is_valid.shape[1]
    # A patch's padding attends to itself. Leaving it out would need its size, and so a sync.
    lengths = torch.stack([is_valid.sum(1), size - is_valid.sum(1)], 1).flatten()
    starts = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).int()
    attend = import_module("flash_attn").flash_attn_varlen_qkvpacked_func
    return attend(qkv.flatten(0, 1), starts, size).unflatten(0, is_valid.shape)
