"""Creates the worker's private environment in subprocesses, so that the window stays responsive.

Slicer's own Python is left alone: it cannot load a current torch on a Mac, torch's paths under it
can exceed Windows' limit, and other extensions depend on its packages.
"""

import logging
import os
import platform
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import slicer

from cranioshape.scene import python
from cranioshape.schema.errors import InputError
from cranioshape.schema.requests import Progress

_log = logging.getLogger("cranioshape")
_PYTHON_VERSION = "3.14"
_UV_REQUIREMENT = "uv>=0.11"
_QUOTED_LINE_COUNT = 4


@dataclass(frozen=True)
class _Step:
    label: str
    command: list[str]
    environment: dict[str, str]


def _uses_cuda() -> bool:
    return platform.system() != "Darwin" and shutil.which("nvidia-smi") is not None


def _estimate_sizes_gb() -> tuple[float, float]:
    """Return the size of the download, and that on disk."""
    return (3.5, 8.0) if _uses_cuda() else (0.5, 2.5)


def confirm_installation() -> bool:
    """Ask the user whether to create the private environment.

    Raises:
        InputError: It cannot be created on this computer.
    """
    if platform.system() == "Darwin" and not python.is_apple_silicon():
        raise InputError(
            "CranioShape cannot run on a Mac with an Intel processor, for which there is no "
            "current PyTorch. It runs on Apple silicon, Windows and Linux."
        )
    if slicer.app.testingEnabled():  # which would answer the question by itself
        raise InputError("Under --testing, CranioShape does not install its packages.")
    directory, (download_gb, disk_gb) = python.get_private_directory(), _estimate_sizes_gb()
    return slicer.util.confirmOkCancelDisplay(
        f"CranioShape needs Python packages, among them PyTorch. It will download up to about "
        f"{download_gb:g} GB, and use up to about {disk_gb:g} GB in {directory}. Slicer's own "
        "packages stay as they are, and you can keep working meanwhile."
    )


def _list_steps(directory: Path, is_update: bool) -> list[_Step]:
    uv_directory, interpreter = directory / "uv", str(python.get_private_interpreter())
    uv_path = str(uv_directory / "bin" / ("uv.exe" if platform.system() == "Windows" else "uv"))
    # Slicer, and so uv, is x86-64 code on every Mac.
    platform_suffix = "-macos-aarch64-none" if python.is_apple_silicon() else ""
    defaults = {
        "UV_CACHE_DIR": str(directory / "cache"),
        "UV_PYTHON_INSTALL_DIR": str(directory / "python"),
        "UV_PYTHON_PREFERENCE": "only-managed",
        "UV_SYSTEM_CERTS": "1",  # a hospital's proxy has its own root certificate
    }
    if platform.system() != "Darwin":
        defaults["UV_TORCH_BACKEND"] = "auto" if _uses_cuda() else "cpu"
    environment = defaults | python.get_private_environment()
    pip_install = [python.find_slicer_interpreter(), "-m", "pip", "install", "--only-binary=:all:"]
    uv_install = [uv_path, "pip", "install", "--only-binary=:all:", "--compile-bytecode"]
    return [
        _Step(
            "Downloading the installer",
            [*pip_install, "--upgrade", "--target", str(uv_directory), _UV_REQUIREMENT],
            dict(os.environ),
        ),
        _Step(
            "Downloading Python",
            [
                *(uv_path, "venv", "--no-project", "--allow-existing" if is_update else "--clear"),
                *("--python", f"cpython-{_PYTHON_VERSION}{platform_suffix}"),
                str(directory / python.ENVIRONMENT_DIRECTORY),
            ],
            environment,
        ),
        _Step(
            "Downloading packages",
            [*uv_install, "--python", interpreter, *python.ALL_REQUIREMENTS],
            environment,
        ),
        _Step(
            "Removing downloads",
            [uv_path, "cache", "clean", "--cache-dir", defaults["UV_CACHE_DIR"]],
            environment,
        ),
        _Step(
            "Checking packages", [interpreter, "-c", "import SimpleITK, torch, vtk"], environment
        ),
    ]


class Installation:
    """Starts at once, and advances in `poll`."""

    def __init__(self) -> None:
        self._directory = python.get_private_directory()
        self._directory.mkdir(parents=True, exist_ok=True)
        self._record_path = self._directory / python.REQUIREMENTS_FILE
        # Without the record, an earlier installation was interrupted, and may have broken files.
        self._steps = _list_steps(self._directory, is_update=self._record_path.exists())
        self._record_path.unlink(missing_ok=True)
        self._start_step(0)

    @property
    def progress(self) -> Progress:
        return Progress(self._steps[self._step_index].label, self._step_index, len(self._steps))

    def _start_step(self, index: int) -> None:
        self._step_index, step = index, self._steps[index]
        self._output_file = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                step.command,
                env=step.environment,
                cwd=self._directory,
                stdin=subprocess.DEVNULL,
                stdout=self._output_file,
                stderr=subprocess.STDOUT,
                creationflags=python.CREATION_FLAGS,
            )
        except OSError as error:
            self._output_file.close()
            raise InputError(self._describe_failure(f"{step.command[0]}: {error}")) from error

    def _describe_failure(self, output: str) -> str:
        cause = "\n".join(output.strip().splitlines()[-_QUOTED_LINE_COUNT:])
        return (
            f"{self.progress.label} failed. Check the network connection and the free space in "
            f"{self._directory}, and click again.\n\n{cause}"
        )

    def poll(self, timeout_s: float) -> bool:
        """Return whether the environment is complete.

        Raises:
            InputError: A step failed.
        """
        try:
            exit_status = self._process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            return False
        with self._output_file:
            self._output_file.seek(0)
            output = self._output_file.read().decode(errors="replace")
        _log.info("%s:\n%s", self.progress.label, output)
        if exit_status:
            raise InputError(self._describe_failure(output))
        if self._step_index + 1 < len(self._steps):
            self._start_step(self._step_index + 1)
            return False
        self._record_path.write_text("\n".join(python.ALL_REQUIREMENTS))
        return True

    def cancel(self) -> None:
        self._process.kill()
        self._process.wait()
        self._output_file.close()
