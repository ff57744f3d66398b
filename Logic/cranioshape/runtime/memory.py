"""The allocator of glibc, which trades page faults against resident memory."""

import ctypes
import sys

# The parameters of `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_MALLOC_OPTIONS = {_M_MMAP_THRESHOLD: 32 * 2**20, _M_TRIM_THRESHOLD: 256 * 2**20, _M_ARENA_MAX: 1}


def keep_freed_memory() -> None:
    """Let all threads reuse freed blocks of up to 32 MiB, instead of faulting in new pages."""
    if sys.platform == "linux":
        for parameter, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(parameter, value)


def release_free_memory() -> None:
    """Return freed blocks to the system, as a stage leaves hundreds of megabytes of them."""
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
