"""Initialisation of the command's or the worker's process, before the heavy imports."""

import atexit
import gc

from cranioshape.runtime import reader_subprocess
from cranioshape.runtime.environment import set_library_environment
from cranioshape.runtime.memory import keep_freed_memory


def prepare_process() -> None:
    set_library_environment()
    keep_freed_memory()
    reader_subprocess.start_subprocess()
    # Imports create a million permanent objects, and scanning them for cycles takes a second.
    gc.set_threshold(50_000, 20, 100)
    atexit.register(gc.freeze)
