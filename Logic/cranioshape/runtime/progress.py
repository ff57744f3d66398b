"""Progress reporting, to a terminal's progress bar or to `progress_listener`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import RLock

from tqdm import tqdm

# From Python 3.14, tqdm's default multiprocessing lock starts a resource tracker process.
tqdm.set_lock(RLock())

progress_listener: ContextVar[Callable[[str, int, int], None] | None] = ContextVar(
    "listener", default=None
)
"""Receives a stage's label, completed count and total."""


@contextmanager
def track_progress(label: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the completed count, out of `total`."""
    listener = progress_listener.get()
    with tqdm(total=total, desc=label, unit=unit, disable=True if listener else None) as bar:

        def set_completed(completed_count: int) -> None:
            bar.update(completed_count - bar.n)
            if listener:
                listener(label, completed_count, total)

        set_completed(0)
        yield set_completed
