"""Run the demo, the tests or the linters from a fresh clone, with nothing installed but Python.

python bootstrap.py demo [--out DIR]
python bootstrap.py test [pytest's options]
python bootstrap.py lint

Packages go into two virtual environments beside this file, and nowhere else:

.venv         the latest libraries, on the Python in .python-version if it is installed
.venv-slicer  for `test` only: Slicer's Python, with each library at its lower bound
"""

import ast
import hashlib
import http.client
import os
import shutil
import subprocess
import sys
import tomllib
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent
IS_WINDOWS = os.name == "nt"
SLICER_PYTHON_VERSION = (3, 12)
TORCH_CPU_INDEX_URL = "https://download.pytorch.org/whl/cpu"
INDEX_TIMEOUT_S = 5
LINT_COMMANDS = ("ruff check", "ruff format --check", "mypy", "lint-imports --no-cache")
_PYTEST_NO_TESTS_COLLECTED = 5
_VERSION_QUERY = "import sys; print(*sys.version_info[:2], ascii(sys._base_executable))"


class BootstrapError(Exception):
    """An environment could not be prepared."""


class Interpreter(NamedTuple):
    version: tuple[int, ...]
    base_executable: str


def format_version(version: Sequence[int]) -> str:
    return ".".join(map(str, version))


def get_executable(environment_directory: Path, name: str = "python") -> Path:
    return environment_directory / (f"Scripts/{name}.exe" if IS_WINDOWS else f"bin/{name}")


def query_interpreter(command: Sequence[str | Path], **variables: str) -> Interpreter | None:
    """Run the Python `command` with extra environment `variables`; return None if it fails."""
    try:
        output = subprocess.check_output(
            [*command, "-c", _VERSION_QUERY],
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        major, minor, executable = output.split(maxsplit=2)
        return Interpreter((int(major), int(minor)), ast.literal_eval(executable))
    except (OSError, ValueError, subprocess.CalledProcessError):
        return None


def list_interpreter_commands(version: str) -> Iterator[list[str]]:
    """Yield each command that may start Python `version`, such as "3.12"."""
    yield [sys.executable]
    # All of PATH, because a version manager's shim can fail and hide a working interpreter.
    for directory in os.get_exec_path():
        if executable := shutil.which(f"python{version}", path=directory):
            yield [executable]
    if launcher := shutil.which("py"):
        yield [launcher, f"-{version}"]


def find_interpreter(version: tuple[int, ...]) -> Interpreter | None:
    text = format_version(version)
    for command in list_interpreter_commands(text):
        # A pyenv shim runs only the selected version, and Windows' launcher may install one.
        interpreter = query_interpreter(
            command, PYENV_VERSION=text, PYTHON_MANAGER_AUTOMATIC_INSTALL="false"
        )
        if interpreter and interpreter.version == version:
            return interpreter
    return None


def select_interpreter(environment_directory: Path) -> Interpreter:
    """Prefer the version in .python-version, then the existing environment's, then this one."""
    preferred = tuple(map(int, (ROOT / ".python-version").read_text().split(".")))
    # Windows cannot delete the environment that this process runs in.
    is_locked = IS_WINDOWS and Path(sys.prefix).resolve() == environment_directory.resolve()
    for interpreter in (
        None if is_locked else find_interpreter(preferred),
        query_interpreter([get_executable(environment_directory)]),
        query_interpreter([sys.executable]),
    ):
        if interpreter and interpreter.version >= SLICER_PYTHON_VERSION:
            return interpreter
    raise BootstrapError(
        f"CranioShape requires Python {format_version(SLICER_PYTHON_VERSION)} or later, but "
        f"{sys.executable} is {format_version(sys.version_info[:2])}. Deactivate any virtual "
        "environment, and run this file with a later Python."
    )


def create_environment(directory: Path, interpreter: Interpreter) -> None:
    """Create a virtual environment, unless `directory` has a working one of that version."""
    existing = query_interpreter([get_executable(directory)])
    has_pip = get_executable(directory, "pip").exists()
    if existing and existing.version == interpreter.version and has_pip:
        return
    if not (directory / "pyvenv.cfg").exists() and any(directory.glob("*")):
        raise BootstrapError(f"{directory} is not a virtual environment. Move it and run again.")
    action = "Recreating" if directory.exists() else "Creating"
    print(f"{action} {directory.name} with Python {format_version(interpreter.version)}.")
    if subprocess.call([interpreter.base_executable, "-m", "venv", "--clear", directory.resolve()]):
        raise BootstrapError(f"{interpreter.base_executable} could not create {directory}.")


def find_cpu_torch_url() -> str | None:
    """Return the page of torch's CPU wheels, or None if the default index is the better source."""
    # Only on Linux do the default index's wheels depend on CUDA.
    if sys.platform != "linux" or shutil.which("nvidia-smi"):
        return None
    if not (index_url := os.environ.get("CRANIOSHAPE_TORCH_INDEX_URL", TORCH_CPU_INDEX_URL)):
        return None
    url = f"{index_url.rstrip('/')}/torch/"
    try:
        # pip would retry an unreachable host for minutes.
        request = urllib.request.Request(url, headers={"User-Agent": "cranioshape-bootstrap"})
        urllib.request.urlopen(request, timeout=INDEX_TIMEOUT_S).close()
    except (OSError, ValueError, http.client.HTTPException) as error:
        print(f"Cannot reach {url} ({error}); using torch's larger default build.")
        return None
    return url


def install_packages(directory: Path, requirements: Sequence[str]) -> None:
    """Run `pip install` with `requirements`, unless it has succeeded with this pyproject.toml."""
    inputs = repr([str(ROOT), *requirements]).encode() + (ROOT / "pyproject.toml").read_bytes()
    stamp = directory / f".installed-{hashlib.sha256(inputs).hexdigest()[:16]}"
    if stamp.exists():
        return
    print(f"Installing into {directory.name}; the first time takes a few minutes.")
    command = [str(get_executable(directory)), "-m", "pip", "--quiet", "install"]
    # pip ranks version 2.16.0+cpu above 2.16.0, and takes no other package from that page.
    sources = [["--find-links", url], []] if (url := find_cpu_torch_url()) else [[]]
    for source in sources:
        if subprocess.call([*command, *source, *requirements], cwd=ROOT) == 0:
            stamp.touch()
            return
    raise BootstrapError(f"pip could not install the packages into {directory}.")


def list_lower_bound_pins() -> list[str]:
    """Return `name==version` for each dependency that pyproject.toml gives as `name>=version`."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    pins = [text.replace(">=", "==", 1) for text in project["dependencies"] if ">=" in text]
    # slicer-core is compiled against one release of vtk, and pins it.
    return [pin for pin in pins if not pin.startswith("vtk==")]


def prepare_latest_environment(package: str) -> Path:
    directory = ROOT / ".venv"
    create_environment(directory, select_interpreter(directory))
    install_packages(directory, ["--editable", package])
    return directory


def prepare_slicer_environment() -> Path | None:
    """Return the environment's directory, or None if Slicer's Python version is not installed."""
    directory = ROOT / ".venv-slicer"
    if not (interpreter := find_interpreter(SLICER_PYTHON_VERSION)):
        return None
    create_environment(directory, interpreter)
    install_packages(directory, ["--editable", ".[test,slicer-test]", *list_lower_bound_pins()])
    return directory


def run_pytest(directory: Path, environment_name: str, options: Sequence[str]) -> int:
    print(f"Testing in {directory.name}.")
    selection = f"--environment={environment_name}"
    return subprocess.call([get_executable(directory), "-m", "pytest", selection, *options])


def run_tests(options: Sequence[str]) -> int:
    """Run pytest with `options` in both environments, and return the first failing status."""
    statuses = [run_pytest(prepare_latest_environment(".[test]"), "latest", options)]
    if directory := prepare_slicer_environment():
        statuses.append(run_pytest(directory, "slicer", options))
    else:
        print(
            f"Python {format_version(SLICER_PYTHON_VERSION)} was not found, so the Slicer, spconv "
            "and lower-bound tests did NOT run. Install it and run this command again.",
            file=sys.stderr,
        )
        if "--forbid-skips" in options:
            statuses.append(1)
    # The options may select tests of only one environment.
    statuses = [status for status in statuses if status != _PYTEST_NO_TESTS_COLLECTED] or statuses
    return next(filter(None, statuses), 0)


def run_linters() -> int:
    directory = prepare_latest_environment(".[test,lint]")
    statuses = [
        subprocess.call([get_executable(directory, name), *options], cwd=ROOT)
        for name, *options in map(str.split, LINT_COMMANDS)
    ]
    return int(any(statuses))


def main(arguments: list[str]) -> int:
    try:
        match arguments:
            case ["demo", *_]:
                python = get_executable(prepare_latest_environment("."))
                return subprocess.call([python, "-m", "cranioshape", *arguments])
            case ["test", *options]:
                return run_tests(options)
            case ["lint"]:
                return run_linters()
    except BootstrapError as error:
        print(error, file=sys.stderr)
        return 1
    print(__doc__, file=sys.stderr)
    return 2


if __name__ == "__main__":
    # Keeps these messages in order with the subprocesses' output in a pipe.
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    sys.exit(main(sys.argv[1:]))
