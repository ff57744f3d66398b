"""The client of the one worker process that both modules share."""

import logging
import queue
import subprocess
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import slicer

from cranioshape.messages import decode_message, encode_message
from cranioshape.scene import python
from cranioshape.scene.installation import Installation, confirm_installation
from cranioshape.schema.errors import InputError, WorkerError
from cranioshape.schema.requests import Failure, Progress, Reply, Request

_log = logging.getLogger("cranioshape")
# Longer than the worker's own timeout.
_SHUTDOWN_TIMEOUT_S = 14.0


class _WorkerProcess:
    """A process whose pipes are served by threads, so that they never block the window."""

    def __init__(self, cpu_only: bool) -> None:
        self.settings = (python.get_custom_interpreter(), cpu_only)
        self.stderr_file = tempfile.TemporaryFile()  # noqa: SIM115
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.stderr_file}
        self.process = python.start_process(
            "cranioshape.worker:serve_requests", [], cpu_only, **streams
        )
        self.requests: queue.SimpleQueue[Request[Any] | None] = queue.SimpleQueue()
        """None terminates the process."""
        # On Python 3.12, `SimpleQueue.get` blocks forever if its timeout passes before it waits.
        self.replies: queue.Queue[Reply | None] = queue.Queue()
        """None means that the process has exited."""
        for target in (self._write_requests, self._read_replies):
            threading.Thread(target=target, daemon=True).start()

    def _write_requests(self) -> None:
        assert self.process.stdin
        with suppress(OSError), self.process.stdin as stream:
            while request := self.requests.get():
                stream.write(encode_message(request))
                stream.flush()
        # Closing its input ends the worker. Killing would stop only PythonSlicer, its launcher.
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_SHUTDOWN_TIMEOUT_S)
        self.process.kill()
        self.process.wait()

    def _read_replies(self) -> None:
        assert self.process.stdout
        try:
            with self.process.stdout as stream:
                for reply in filter(None, map(decode_message, stream)):
                    self.replies.put(reply)
        finally:
            self.replies.put(None)


class WorkerClient:
    """Runs one request at a time. Results arrive through `poll`, on the caller's thread."""

    def __init__(self) -> None:
        self._process: _WorkerProcess | None = None
        self._installation: tuple[Installation, Request[Any], bool] | None = None
        """With the request that waits for it, and its `cpu_only`."""
        self._on_result: Callable[[Any], None] | None = None
        self._caches: dict[type, Any] = {}
        self.progress = Progress("")

    @property
    def is_busy(self) -> bool:
        return self._on_result is not None

    @property
    def pid(self) -> int | None:
        return self._process.process.pid if self._process else None

    def get_cache[Cache](self, cache_type: type[Cache]) -> Cache:
        """Return a module's record of what the process holds. It is reset when the process ends."""
        return self._caches.setdefault(cache_type, cache_type())

    def apply_settings(self, cpu_only: bool) -> None:
        """Stop an idle process that was started with another interpreter or `cpu_only`."""
        if self.is_busy:
            raise InputError("CranioShape is still working. Wait, or click Cancel.")
        if self._process and self._process.settings != (python.get_custom_interpreter(), cpu_only):
            self.stop()

    def submit[Result](
        self, request: Request[Result], on_result: Callable[[Result], None], cpu_only: bool
    ) -> None:
        self.apply_settings(cpu_only)
        # Slicer's timers run during the confirmation, and they must find the worker busy.
        self._on_result = on_result
        try:
            if self._process or not python.list_missing_packages():
                self._send_request(request, cpu_only)
            elif confirm_installation() and self.is_busy:
                self._installation = (Installation(), request, cpu_only)
                self.progress = self._installation[0].progress
            else:
                self.stop()
        except Exception:
            self.stop()
            raise

    def _send_request(self, request: Request[Any], cpu_only: bool) -> None:
        self._process = self._process or _WorkerProcess(cpu_only)
        self.progress = Progress("Working")
        self._process.requests.put(request)

    def _poll_installation(self, timeout_s: float) -> None:
        assert self._installation
        installation, request, cpu_only = self._installation
        try:
            is_complete = installation.poll(timeout_s)
            self.progress = installation.progress
            if is_complete:
                self._installation = None
                self._send_request(request, cpu_only)
        except Exception:
            self.stop()
            raise

    def poll(self, timeout_s: float) -> None:
        """Handle the replies that have arrived.

        Raises:
            WorkerError: The request failed, or the process exited.
            InputError: The installation of the worker's packages failed.
        """
        if self._installation:
            self._poll_installation(timeout_s)
        while process := self._process:
            try:
                reply = process.replies.get(timeout=timeout_s)
            except queue.Empty:
                return
            if reply is None:
                process.stderr_file.seek(0)
                stderr = process.stderr_file.read().decode(errors="replace")
                _log.error("The worker's output:\n%s", stderr)
                self.stop()
                raise WorkerError(
                    "CranioShape's worker stopped, perhaps for lack of memory; the log has the "
                    "details. The next click starts a new one."
                )
            if isinstance(reply, Progress):
                self.progress = reply
                continue
            on_result, self._on_result = self._on_result, None
            if isinstance(reply, Failure):
                _log.error("%s", reply.traceback)
                raise WorkerError(reply.message)
            if on_result:
                on_result(reply.result)
            return

    def wait(self) -> None:
        """Block until no request is pending. For scripts."""
        while self.is_busy:
            self.poll(0.1)

    def stop(self) -> None:
        """Terminate the process or the installation, and discard the pending request."""
        if self._installation:
            self._installation[0].cancel()
            self._installation = None
        process, self._process, self._on_result, self._caches = self._process, None, None, {}
        if process:
            process.requests.put(None)
            process.stderr_file.close()
            # Slicer releases the GIL only while Python code runs, so yield to the writer thread.
            with suppress(subprocess.TimeoutExpired):
                process.process.wait(0.05)


@cache
def get_worker_client() -> WorkerClient:
    client = WorkerClient()
    # Node IDs repeat between scenes, so a cached result could be mistaken for another patient's.
    for event in (slicer.vtkMRMLScene.StartCloseEvent, slicer.vtkMRMLScene.StartImportEvent):
        slicer.mrmlScene.AddObserver(event, lambda *_: client.stop())
    return client
