"""A subprocess that isolates calls from the job's process.

A damaged file can crash or hang a compiled reader, and a swap of results must complete even if the
job is killed. multiprocessing is not used, because it would rerun a user's unguarded script.
"""

import atexit
import os
import pickle
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from threading import Event, RLock, Thread, Timer
from typing import Any

from cranioshape.schema.errors import USER_ERRORS, InputError, WorkerError

_PRELOADED_MODULE = "cranioshape.io.meshes"
# Far longer than any file within the size limits needs on a local disk.
_TIMEOUT_S = 900.0
_lock, _must_survive = RLock(), Event()
_processes: list[subprocess.Popen[bytes]] = []


def start_subprocess() -> subprocess.Popen[bytes]:
    with _lock:
        if _processes and _processes[0].poll() is not None:
            _stop_subprocess()
        if not _processes:
            python_path = os.pathsep.join(map(os.path.abspath, sys.path))
            _processes.append(
                subprocess.Popen(
                    [sys.executable, "-P", "-c", f"import {__name__} as m; m.serve_requests()"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    # Readers' warnings would obscure the error message, and may quote headers.
                    stderr=subprocess.DEVNULL,
                    env=os.environ | {"PYTHONPATH": python_path, "OPENBLAS_NUM_THREADS": "1"},
                    start_new_session=True,
                    creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
                )
            )
        return _processes[0]


@atexit.register
def _stop_subprocess() -> None:
    """Kill the subprocess, or wait for it if its current call has `survives_parent`."""
    while _processes:
        process = _processes.pop()
        if not _must_survive.is_set():
            process.kill()
        for pipe in filter(None, (process.stdin, process.stdout)):
            with suppress(OSError):
                pipe.close()
        process.wait()


def call_in_subprocess[Result](
    function: Callable[..., Result], *arguments: Any, survives_parent: bool = False
) -> Result:
    """Call a module-level `function` in the subprocess, through private pipes and pickle."""
    request = (Path.cwd(), function, arguments)
    with _lock:
        process = start_subprocess()
        assert process.stdin and process.stdout
        deadline_s = time.monotonic() + _TIMEOUT_S
        watchdog = Timer(_TIMEOUT_S, process.kill)
        watchdog.daemon = True
        try:
            if survives_parent:
                _must_survive.set()
            else:
                watchdog.start()
            pickle.dump(request, process.stdin, 5)
            process.stdin.flush()
            result, error = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            if time.monotonic() >= deadline_s:
                _stop_subprocess()
                raise InputError(
                    f"was not read in {_TIMEOUT_S / 60:g} minutes; "
                    "unless it is damaged, copy it to a local disk"
                ) from None
            with suppress(subprocess.TimeoutExpired):
                if process.wait(1) == 1:  # the status of an uncaught exception, not of a crash
                    raise WorkerError(
                        f"{sys.executable} cannot import {_PRELOADED_MODULE}"
                    ) from None
            _stop_subprocess()
            raise InputError("crashed its reader, so is damaged or too large for memory") from None
        except BaseException:
            _stop_subprocess()
            raise
        finally:
            watchdog.cancel()
            _must_survive.clear()
    if error:
        raise error
    return result


def prefetch_files[Result](
    read: Callable[[Path], Result], prefetched_paths: list[Path]
) -> Callable[[Path], Result]:
    """Start reading `prefetched_paths` in threads, and return a `read` that uses the results."""
    futures: dict[Path, Future[Result]] = {path: Future() for path in prefetched_paths}

    def resolve_future(path: Path, future: Future[Result]) -> None:
        try:
            future.set_result(read(path))
        except Exception as error:
            future.set_exception(error)

    for pair in list(futures.items()):  # an executor's thread would delay exit
        Thread(target=resolve_future, args=pair, daemon=True).start()
    return lambda path: futures.pop(path).result() if path in futures else read(path)


def _handle_request(
    working_directory: Path, function: Callable[..., Any], arguments: tuple
) -> tuple:
    try:
        os.chdir(working_directory)
        return function(*arguments), None
    except Exception as error:
        if not isinstance(error, USER_ERRORS):
            error.add_note(traceback.format_exc())
        return None, error
    finally:
        os.chdir(working_directory.anchor)  # Windows cannot delete a working directory


def serve_requests() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    import_module(_PRELOADED_MODULE)  # while the parent is still starting
    while True:
        pickle.dump(_handle_request(*pickle.load(sys.stdin.buffer)), replies, 5)
        replies.flush()
