"""The worker's interpreter: its selection, its requirements and its start."""

import os
import platform
import shutil
import subprocess
from pathlib import Path
from typing import Any

import qt
import slicer

import cranioshape
from cranioshape.schema.errors import InputError

# An application setting, never a scene's: opening a scene must not choose a program to run.
INTERPRETER_SETTING = "CranioShape/Interpreter"
TORCH = "torch>=2.5"
PACKAGES = (
    "filelock",
    "ftfy",
    "h5py",
    "jinja2",
    "matplotlib>=3.8.4",
    "nibabel",
    "pynrrd",
    "python-calamine>=0.12",
    "python-dateutil",
    "safetensors",
    "statsmodels",
    "threadpoolctl",
    "tqdm",
    "trimesh>=4.6",
)
BUNDLED = ("numpy", "scipy", "vtk", "SimpleITK", "pillow", "pydicom")
ALL_REQUIREMENTS = (TORCH, *PACKAGES, *BUNDLED)
ENVIRONMENT_DIRECTORY = "env"
REQUIREMENTS_FILE = "requirements.txt"
"""Written last, so it lists what a complete private environment has."""
CREATION_FLAGS = getattr(subprocess, "CREATE_NO_WINDOW", 0)


def get_custom_interpreter() -> str:
    """Return the path that the user set, or an empty string if there is none."""
    return str(qt.QSettings().value(INTERPRETER_SETTING) or "").strip()


def is_apple_silicon() -> bool:
    """Under Rosetta, only the kernel's version string reveals the processor."""
    return platform.system() == "Darwin" and "ARM64" in platform.version()


def find_slicer_interpreter() -> str:
    return shutil.which("PythonSlicer") or "PythonSlicer"


def get_private_directory() -> Path:
    """Return the directory for the private environment. Its path is short, for Windows' sake."""
    return Path(os.environ.get("CRANIOSHAPE_HOME") or Path.home() / ".cranioshape").absolute()


def get_private_interpreter() -> Path:
    relative_path = "Scripts/python.exe" if platform.system() == "Windows" else "bin/python"
    return get_private_directory() / ENVIRONMENT_DIRECTORY / relative_path


def get_private_environment() -> dict[str, str]:
    """Return the environment variables without Slicer's, or those of the user's own Python."""
    variables = slicer.util.startupEnvironment()
    return {name: v for name, v in variables.items() if name not in ("PYTHONHOME", "PYTHONPATH")}


def _is_private_environment_complete() -> bool:
    path = get_private_directory() / REQUIREMENTS_FILE
    is_installed = path.exists() and get_private_interpreter().exists()
    return is_installed and set(ALL_REQUIREMENTS) <= set(path.read_text().splitlines())


def _select_interpreter() -> tuple[list[str], dict[str, str]]:
    """Return the command that starts the worker's Python, and its environment variables."""
    if custom_interpreter := get_custom_interpreter():
        # A universal Python would start as Intel code, like Slicer, and its arm64 wheels not load.
        arch_prefix = ["/usr/bin/arch", "-arm64", "-x86_64"] if is_apple_silicon() else []
        # Slicer's variables would make any other Python load Slicer's libraries.
        return [*arch_prefix, custom_interpreter], slicer.util.startupEnvironment()
    if _is_private_environment_complete():
        return [str(get_private_interpreter())], get_private_environment()
    return [find_slicer_interpreter()], dict(os.environ)


def start_process(
    entry_point: str, arguments: list[str], cpu_only: bool, **popen_options: Any
) -> subprocess.Popen[bytes]:
    """Call `entry_point`, as "module:function", in a subprocess that exits with its result."""
    command, environment = _select_interpreter()
    environment["PYTHONIOENCODING"] = "utf-8"
    if cpu_only:
        environment["CUDA_VISIBLE_DEVICES"] = "-1"
    module, function = entry_point.split(":")
    code = (
        "import sys; sys.path[0] = sys.argv.pop(1); "
        f"from {module} import {function}; sys.exit({function}())"
    )
    try:
        return subprocess.Popen(
            [*command, "-c", code, str(Path(cranioshape.__file__).parents[1]), *arguments],
            env=environment,
            creationflags=CREATION_FLAGS,
            **popen_options,
        )
    except OSError as error:
        raise InputError(
            f"Cannot start {command[-1]} ({error.strerror}). Check Python under Advanced."
        ) from error


def _get_installed_version(name: str) -> str | None:
    import importlib.metadata  # like packaging, it would slow down Slicer's start

    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def list_missing_packages() -> list[str]:
    """Return the requirements that Slicer's Python lacks, unless the worker has another."""
    if get_custom_interpreter() or _is_private_environment_complete():
        return []
    from packaging.requirements import Requirement

    def is_satisfied(requirement: Requirement) -> bool:
        version = _get_installed_version(requirement.name)
        return bool(version and requirement.specifier.contains(version, prereleases=True))

    return [text for text in (TORCH, *PACKAGES) if not is_satisfied(Requirement(text))]
