"""Environment variables that numpy and torch read once, at import."""

import os


def set_library_environment() -> None:
    """Set performance defaults. They change no result, and never override the user's values."""
    # Idle BLAS threads sleep instead of spinning, which takes cores from torch and VTK.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    # torch requests huge pages, as numpy does. Without them, page faults take 20% of the time.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
