"""A thread pool that divides the cores. Unlike processes, threads load each library once."""

from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Event

import torch
from threadpoolctl import threadpool_limits

_MAX_THREAD_COUNT = 8
_pool_closed: ContextVar[Event | None] = ContextVar("pool_closed", default=None)


def raise_if_cancelled() -> None:
    """Stop a long task whose pool has closed, as after Ctrl-C, which only the main thread gets."""
    if (closed := _pool_closed.get()) and closed.is_set():
        raise CancelledError


@contextmanager
def open_thread_pool(task_count: int) -> Iterator[tuple[ThreadPoolExecutor, int]]:
    """Yield a pool and its thread count, and limit torch's and BLAS's threads accordingly."""
    core_count = torch.get_num_threads()
    thread_count = max(1, min(core_count, task_count, _MAX_THREAD_COUNT))
    closed = Event()

    def initialize_thread() -> None:
        torch.set_num_threads(core_count // thread_count)
        _pool_closed.set(closed)

    # numpy and scipy each load a BLAS, and the idle threads of one would block the other.
    with threadpool_limits(1, "blas"):
        pool = ThreadPoolExecutor(thread_count, initializer=initialize_thread)
        try:
            yield pool, thread_count
        finally:
            closed.set()
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(core_count)
