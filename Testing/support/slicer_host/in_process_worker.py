"""A stand-in for `WorkerClient` that runs each request in the test's own process."""

from pkgutil import resolve_name

from cranioshape.messages import decode_message, encode_message
from cranioshape.schema.errors import USER_ERRORS, InputError, WorkerError
from cranioshape.schema.requests import Progress
from cranioshape.worker import HANDLERS


def _round_trip(message):
    return decode_message(encode_message(message).lstrip())


class InProcessWorker:
    def __init__(self):
        self.progress, self._pending = Progress(""), None

    @property
    def is_busy(self):
        return self._pending is not None

    def submit(self, request, on_result, *_):
        if self.is_busy:
            raise InputError("CranioShape is still working. Wait, or click Cancel.")
        self._pending = (_round_trip(request), on_result)

    def poll(self, timeout_s):
        if self._pending:
            (request, on_result), self._pending = self._pending, None
            try:
                result = resolve_name(HANDLERS[type(request)])(request)
            except USER_ERRORS as error:
                raise WorkerError(str(error)) from error
            on_result(_round_trip(result))

    def wait(self):
        while self.is_busy:
            self.poll(0)

    def stop(self):
        self._pending = None
