"""The command, for scripts that Slicer runs without its window."""

import subprocess
import sys

import slicer

from cranioshape.scene import python
from cranioshape.schema.errors import InputError


def run_command(command: str, arguments: list[str]) -> int:
    """Run `cranioshape COMMAND` in the worker's Python, and return its exit status."""
    if python.list_missing_packages():
        print(
            "CranioShape's packages are not installed. Click Load demo data in one of its modules "
            "once, with Slicer's window open; it offers to install them.",
            file=sys.stderr,
        )
        return 1
    # Slicer may pass on the "--" that keeps it from taking the options for its own.
    arguments = arguments[1:] if arguments[:1] == ["--"] else arguments
    try:
        process = python.start_process(
            "cranioshape.cli:main",
            [command, *arguments],
            cpu_only=False,
            cwd=slicer.app.startupWorkingPath,  # any module may have changed the current directory
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    except InputError as error:
        print(error, file=sys.stderr)
        return 1
    with process:
        # Relayed, so that it reaches Slicer's log where there is no terminal.
        for line in process.stdout or ():
            print(line.decode(errors="replace").rstrip(), flush=True)
    return process.returncode if process.returncode >= 0 else 1
