from concurrent.futures import CancelledError
from threading import Event

import pytest

from cranioshape.runtime.threads import open_thread_pool, raise_if_cancelled


def test_interrupt_stops_a_running_task():
    started = Event()

    def run_until_cancelled():
        started.set()
        while True:
            raise_if_cancelled()

    with pytest.raises(KeyboardInterrupt), open_thread_pool(1) as (pool, _):
        future = pool.submit(run_until_cancelled)
        started.wait()
        raise KeyboardInterrupt
    assert isinstance(future.exception(), CancelledError)
    raise_if_cancelled()  # other threads are unaffected
