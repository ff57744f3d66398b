"""A CUDA device without a GPU, which finds tensors on the wrong device.

torch's fake tensors know CUDA's rules but have no values, so they cannot pass a branch on data or a
call of numpy. Here tensors keep their values on the CPU and carry a device label. A call that mixes
devices is repeated on fake tensors, which raise if CUDA would.
"""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

# No real GPU has this index, so caches that are keyed by device never mix the two.
SIMULATED_GPU = torch.device("cuda", 63)
_CPU = torch.device("cpu")
_HOST_ONLY_FUNCTIONS = (Tensor.numpy, Tensor.__array__)
_METADATA_FUNCTIONS = (Tensor.view_as, Tensor.expand_as, torch._has_compatible_shallow_copy_type)
_INDEXING_FUNCTIONS = (Tensor.__getitem__, Tensor.__setitem__)


def _get_device(tensor):
    return vars(tensor).get("simulated_device", _CPU)


def _list_tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _set_device(values, device):
    for tensor in _list_tensors(values):
        tensor.simulated_device = device
    return values


def _call_with_fake_tensors(function, args, kwargs):
    mode = FakeTensorMode()

    def to_fake(tensor):
        # Index 0, because a fake tensor initializes its GPU on a machine that has one.
        device = _CPU if _get_device(tensor) == _CPU else torch.device("cuda", 0)
        return FakeTensor(mode, torch.empty_like(tensor, device="meta"), device)

    args, kwargs = tree_map_only(Tensor, to_fake, (args, kwargs))
    with mode:
        function(*args, **kwargs)


def _move_tensor(tensor, *args, **kwargs):
    target = args[0] if args else kwargs.get("device")
    if isinstance(target, Tensor):
        device, dtype = _get_device(target), target.dtype
    else:
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    device = device or _get_device(tensor)
    return _set_device(tensor.to(dtype or tensor.dtype, copy=device != _get_device(tensor)), device)


class SimulatedGpuMode(TorchFunctionMode):
    """Provides `SIMULATED_GPU` in the current thread."""

    gpu_call_count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function == Tensor.device.__get__:
            return _get_device(args[0])
        if function == Tensor.is_cuda.__get__:
            return _get_device(args[0]) != _CPU
        if function == Tensor.data.__set__:
            _set_device(args[0], _get_device(args[1]))
        if function is Tensor.cpu:
            return _move_tensor(args[0], _CPU)
        if function is Tensor.to:
            return _move_tensor(*args, **kwargs)
        if function is torch._C._nn._parse_to:
            return function(*args, **kwargs)
        if function is Tensor.copy_ or function in _METADATA_FUNCTIONS:
            return _set_device(function(*args, **kwargs), _get_device(args[0]))

        devices = {_get_device(tensor) for tensor in _list_tensors((args, kwargs))}
        device = SIMULATED_GPU if SIMULATED_GPU in devices else _CPU
        if kwargs.get("device") is not None:
            device, kwargs["device"] = torch.device(kwargs["device"]), _CPU
        elif len(devices) > 1:
            self._check_mixed_call(function, args, kwargs)
        if device == SIMULATED_GPU:
            self.gpu_call_count += 1
            if function in _HOST_ONLY_FUNCTIONS:
                raise TypeError(f"Cannot convert a tensor on the device {device} to numpy.")
            if kwargs.get("generator") is not None:
                raise RuntimeError(f"Expected a generator for the device {device}, not the CPU.")
        return _set_device(function(*args, **kwargs), device)

    @staticmethod
    def _check_mixed_call(function, args, kwargs):
        if function not in _INDEXING_FUNCTIONS:
            _call_with_fake_tensors(function, args, kwargs)
        # Fake tensors accept any device here. CUDA accepts indices from the CPU, not the reverse.
        elif _get_device(args[0]) == _CPU and any(
            _get_device(index) != _CPU and index.ndim for index in _list_tensors(args[1])
        ):
            raise RuntimeError("Indices must be on the CPU or on the indexed tensor's device.")
