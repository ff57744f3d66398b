"""Opens a report in the user's browser."""

import platform
import subprocess
from contextlib import suppress
from pathlib import Path

import qt
import slicer

from cranioshape.schema.errors import InputError

# xdg-open fails at once, but some browsers keep it running until they close.
_LAUNCH_TIMEOUT_S = 1.0


def _launch_with_xdg_open(url: str) -> bool:
    """Qt would pass on Slicer's LD_LIBRARY_PATH, whose libraries crash the browser."""
    try:
        process = subprocess.Popen(
            ["xdg-open", url], env=slicer.util.startupEnvironment(), start_new_session=True
        )
    except OSError:
        return False
    with suppress(subprocess.TimeoutExpired):
        process.wait(_LAUNCH_TIMEOUT_S)
    return not process.returncode


def open_in_browser(path: Path) -> None:
    if not path.exists():
        raise InputError(f"{path}: does not exist")
    if platform.system() == "Linux":
        is_launched = _launch_with_xdg_open(path.absolute().as_uri())
    else:
        is_launched = qt.QDesktopServices.openUrl(qt.QUrl.fromLocalFile(str(path)))
    if not is_launched:
        raise InputError(f"Cannot start a browser. Open {path} in one.")
