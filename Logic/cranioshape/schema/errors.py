"""The exceptions whose messages are shown to users."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """An input cannot be used. The message gives the cause in one line; callers name the file."""


class DeviceError(InputError):
    """The GPU that the user stated is absent or failed, so no input can be processed."""


class WeightsError(RuntimeError):
    """A weights file cannot be used, so no input can be processed."""


class OutputError(RuntimeError):
    """Writing results would overwrite a protected file, which the message names."""


class WorkerError(RuntimeError):
    """The Slicer modules' worker failed or exited. The message is a sentence for the user."""


USER_ERRORS = (InputError, OutputError, WeightsError, WorkerError, OSError)
"""The exception types that are reported without a traceback."""


def describe_unexpected_error(error: Exception) -> str:
    return f"CranioShape met an unexpected {type(error).__name__}; the log has the details."


def describe_failure(error: Exception) -> str:
    """Return a one-line cause of `error`, which may be of any type, for an input that failed."""
    if isinstance(error, USER_ERRORS):
        return str(error)
    if isinstance(error, MemoryError):
        return "needs more memory than this computer has; crop or decimate it"
    logging.getLogger("cranioshape").debug("An input failed.", exc_info=error)
    return f"cannot be processed ({type(error).__name__}: {' '.join(str(error).split())[:200]})"


@contextmanager
def prefix_input_errors(source: object) -> Iterator[None]:
    """Prefix the message of an `InputError` with `source`, the name of a required input."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from error
