"""Selection of the torch device, and the fallback from a GPU that fails to the CPU."""

import logging
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import torch

from cranioshape.runtime.progress import progress_listener
from cranioshape.schema.errors import DeviceError
from cranioshape.schema.settings import AUTO_DEVICE, validate_device_name

CPU = torch.device("cpu")
_log = logging.getLogger("cranioshape")
# Only torch's own allocator raises OutOfMemoryError. The CUDA libraries raise RuntimeError.
_GPU_FAILURE_PATTERN = re.compile(
    r"CUDA (driver )?error|cuda failed|CU(BLAS|DNN|SOLVER|SPARSE)_STATUS|cuDNN|cuFFT error"
    r"|unable to find an engine"
)


def is_gpu_failure(error: BaseException) -> bool:
    """Return whether `error` comes from a GPU's memory, driver or kernels, not from an input."""
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and bool(_GPU_FAILURE_PATTERN.search(str(error)))
    )


def _describe_gpu_failure(device: torch.device, error: Exception) -> str:
    if re.search("out of memory|ALLOC(ATION)?_FAILED", str(error)):
        return f"The GPU {device} is out of memory"
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return f"The GPU {device} does not work with torch {torch.__version__} ({cause})"


def _report_fallback(cause: str) -> None:
    message = f"{cause}; using the CPU instead."
    _log.warning("%s", message)
    if listener := progress_listener.get():
        listener(message, 0, 0)


def _run_test_kernels(device: torch.device) -> None:
    ones = torch.ones(8, 8, device=device)
    (ones @ ones).sum().item()


@cache
def _probe_gpu(device: torch.device) -> str | None:
    """Return why `device` cannot be used, or None. `is_available` is true of unsupported cards."""
    try:
        _run_test_kernels(device)
    except Exception as error:
        return _describe_gpu_failure(device, error)
    return None


def select_device(name: str = AUTO_DEVICE) -> torch.device:
    """Return the device that `name` states. "auto" is this process's GPU if it works, or the CPU.

    Raises:
        DeviceError: `name` states a GPU that is absent or does not work.
    """
    validate_device_name(name)
    if name == CPU.type or (name == AUTO_DEVICE and not torch.cuda.is_available()):
        return CPU
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    # torchrun sets LOCAL_RANK to the index of the process on its machine.
    default_index = int(os.environ.get("LOCAL_RANK", 0)) % max(gpu_count, 1)
    index = int(name.partition(":")[2] or default_index)
    if index >= gpu_count:
        raise DeviceError(
            f"The device '{name}' is not available: torch {torch.__version__} finds "
            f"{gpu_count} CUDA devices. Use --device cpu."
        )
    device = torch.device("cuda", index)
    if not (failure := _probe_gpu(device)):
        return device
    if name != AUTO_DEVICE:
        raise DeviceError(f"{failure}. Use --device cpu.")
    _report_fallback(failure)
    return CPU


class DeviceRunner:
    """Runs a job's stages on its device. With "auto", a GPU failure moves the job to the CPU."""

    def __init__(self, name: str = AUTO_DEVICE) -> None:
        self.device, self._allows_fallback = select_device(name), name == AUTO_DEVICE

    def run_stage[Result](self, stage: Callable[[torch.device], Result]) -> Result:
        """Return `stage(self.device)`. `stage` must be safe to call again after it has failed.

        Raises:
            DeviceError: A GPU that the user stated failed.
        """
        try:
            return stage(self.device)
        except RuntimeError as error:
            if self.device == CPU or not is_gpu_failure(error):
                raise
            failure = _describe_gpu_failure(self.device, error)
            if not self._allows_fallback:
                raise DeviceError(f"{failure}. Use --device cpu.") from error
        # Outside the handler, whose traceback keeps the stage's tensors alive.
        with suppress(RuntimeError):  # a CUDA error can leave the context unusable
            torch.cuda.empty_cache()
        _report_fallback(failure)
        self.device = CPU
        return stage(CPU)
