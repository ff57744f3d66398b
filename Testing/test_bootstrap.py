"""bootstrap.py, against real virtual environments, fake interpreters and a local package index."""

import os
import socket
import subprocess
import sys
import threading
import time
import tomllib
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import bootstrap
from bootstrap import BootstrapError, Interpreter

ROOT = Path(__file__).parents[1]
CURRENT = Interpreter(sys.version_info[:2], sys._base_executable)
needs_shell = pytest.mark.skipif(os.name == "nt", reason="the fake interpreters are shell scripts")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a CPU index")


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    """A project directory. PATH has only its `bin`, and pip has only its `default_index`."""
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "PATH": tmp_path / "bin",
        "CRANIOSHAPE_TORCH_INDEX_URL": "",
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": 1,
        "PIP_NO_CACHE_DIR": 1,
        "PIP_FIND_LINKS": (tmp_path / "default_index").as_uri(),
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(bootstrap, "ROOT", tmp_path)
    (tmp_path / ".python-version").write_text("3.90\n")
    (tmp_path / "pyproject.toml").write_text("")
    return tmp_path


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def write_interpreter(path, minor, condition="true"):
    """Write a script that answers the version query as Python 3.`minor` if `condition` holds."""
    write_script(path, f"{condition} && echo \"3 {minor} '/base dir/python3.{minor}'\"")
    return Interpreter((3, minor), f"/base dir/python3.{minor}")


@needs_shell
@pytest.mark.parametrize(
    ("name", "condition"),
    [
        ("python3.90", "true"),
        ("python3.90", '[ "$PYENV_VERSION" = 3.90 ]'),
        ("py", '[ "$1" = -3.90 ]'),
    ],
    ids=["path", "unselected_pyenv_shim", "windows_launcher"],
)
def test_interpreter_from_python_version_file_is_selected(checkout, name, condition):
    expected = write_interpreter(checkout / "bin" / name, 90, condition)
    write_interpreter(checkout / ".venv/bin/python", 12)
    assert bootstrap.select_interpreter(checkout / ".venv") == expected


@needs_shell
@pytest.mark.parametrize("shim", ["exit 127", "echo not found", "echo \"3 89 '/other'\""])
def test_failing_shim_does_not_hide_later_path_entry(checkout, monkeypatch, shim):
    write_script(checkout / "shims/python3.90", shim)
    monkeypatch.setenv("PATH", f"{checkout / 'shims'}:{checkout / 'bin'}")
    assert bootstrap.find_interpreter((3, 90)) is None
    expected = write_interpreter(checkout / "bin/python3.90", 90)
    assert bootstrap.find_interpreter((3, 90)) == expected


@needs_shell
def test_fallback_is_supported_environment_then_current_interpreter(checkout):
    assert bootstrap.select_interpreter(checkout / ".venv") == CURRENT
    write_interpreter(checkout / ".venv/bin/python", 11)
    assert bootstrap.select_interpreter(checkout / ".venv") == CURRENT
    expected = write_interpreter(checkout / ".venv/bin/python", 80)
    assert bootstrap.select_interpreter(checkout / ".venv") == expected


@needs_shell
def test_unsupported_python_is_refused(checkout, monkeypatch, capsys):
    write_interpreter(checkout / "bin/python", 11)
    monkeypatch.setattr(sys, "executable", str(checkout / "bin/python"))
    assert bootstrap.main(["demo"]) == 1
    assert "requires Python 3.12 or later" in capsys.readouterr().err
    assert not (checkout / ".venv").exists()


@needs_shell
def test_stale_environment_is_recreated_and_current_one_is_kept(checkout):
    directory = checkout / ".venv"
    write_interpreter(directory / "bin/python", 11)
    for name in ("pyvenv.cfg", "bin/pip", "marker"):
        (directory / name).touch()
    bootstrap.create_environment(directory, CURRENT)
    assert bootstrap.query_interpreter([directory / "bin/python"]).version == CURRENT.version
    assert not (directory / "marker").exists()

    (directory / "marker").touch()
    bootstrap.create_environment(directory, CURRENT)
    assert (directory / "marker").exists()


def test_directory_that_is_not_an_environment_is_never_cleared(checkout):
    (checkout / ".venv").mkdir()
    (checkout / ".venv/notes.txt").touch()
    with pytest.raises(BootstrapError, match="not a virtual environment"):
        bootstrap.create_environment(checkout / ".venv", CURRENT)
    assert (checkout / ".venv/notes.txt").exists()


def write_torch_wheel(directory, version):
    directory.mkdir(parents=True)
    path, info = directory / f"torch-{version}-py3-none-any.whl", f"torch-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {version}"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{info}/RECORD", "")
    return path


@pytest.fixture
def cpu_wheel(checkout, monkeypatch):
    """Serve a CPU index on loopback, beside a default index with the same release."""
    write_torch_wheel(checkout / "default_index", "2.5.0")
    wheel = write_torch_wheel(checkout / "cpu_index/torch", "2.5.0+cpu")
    handler = partial(SimpleHTTPRequestHandler, directory=checkout / "cpu_index")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("CRANIOSHAPE_TORCH_INDEX_URL", f"http://127.0.0.1:{server.server_port}")
        yield wheel
        server.shutdown()


@pytest.fixture(scope="module")
def empty_environment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("environment")
    bootstrap.create_environment(directory, CURRENT)
    return directory


@pytest.fixture
def install_torch(checkout, empty_environment):
    """Install with real pip, and return the installed version."""

    def install(requirement="torch"):
        target = checkout / "target"
        bootstrap.install_packages(empty_environment, ["--target", str(target), requirement])
        (info,) = target.glob("torch-*.dist-info")
        return info.stem.removeprefix("torch-")

    return install


@needs_linux
@pytest.mark.parametrize("requirement", ["torch", "torch==2.5"])
def test_cpu_build_is_installed_without_nvidia_driver(cpu_wheel, install_torch, requirement):
    assert install_torch(requirement) == "2.5.0+cpu"


@needs_linux
def test_default_build_is_installed_with_nvidia_driver(checkout, cpu_wheel, install_torch):
    write_script(checkout / "bin/nvidia-smi", "true")
    assert install_torch() == "2.5.0"


@needs_linux
def test_default_build_is_installed_if_cpu_wheel_is_corrupt(cpu_wheel, install_torch):
    cpu_wheel.write_bytes(b"truncated")
    assert install_torch() == "2.5.0"


@needs_linux
@pytest.mark.parametrize("is_listening", [False, True], ids=["refused", "unresponsive"])
def test_unreachable_cpu_index_costs_one_timeout(
    checkout, monkeypatch, capsys, install_torch, is_listening
):
    write_torch_wheel(checkout / "default_index", "2.5.0")
    monkeypatch.setattr(bootstrap, "INDEX_TIMEOUT_S", 0.2)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if is_listening:
            server.listen()
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        monkeypatch.setenv("CRANIOSHAPE_TORCH_INDEX_URL", url)
        start_s = time.monotonic()
        assert bootstrap.find_cpu_torch_url() is None
        assert time.monotonic() - start_s < 3
        assert install_torch() == "2.5.0"
    assert f"Cannot reach {url}" in capsys.readouterr().out


@needs_shell
def test_pip_runs_again_only_after_failure_or_pyproject_change(checkout):
    directory, log = checkout / ".venv", checkout / "calls.log"
    write_script(directory / "bin/python", "exit 1")
    with pytest.raises(BootstrapError, match="pip could not install"):
        bootstrap.install_packages(directory, ["."])
    write_script(directory / "bin/python", f"echo call >> '{log}'")
    for pyproject, expected_call_count in [("", 1), ("", 1), ("# changed", 2)]:
        (checkout / "pyproject.toml").write_text(pyproject)
        bootstrap.install_packages(directory, ["."])
        assert log.read_text().count("call") == expected_call_count


@needs_shell
@pytest.mark.parametrize(
    ("latest_status", "slicer_status", "expected"),
    [(0, 0, 0), (1, 0, 1), (0, 1, 1), (5, 0, 0), (0, 5, 0), (5, 1, 1), (5, 5, 5)],
)
def test_exit_status_combines_both_environments(
    checkout, monkeypatch, capfd, latest_status, slicer_status, expected
):
    for name, status in [("latest", latest_status), ("slicer", slicer_status)]:
        write_script(checkout / name / "bin/python", f'echo "$@"; exit {status}')
    monkeypatch.setattr(bootstrap, "prepare_slicer_environment", lambda: checkout / "slicer")
    monkeypatch.setattr(bootstrap, "prepare_latest_environment", lambda _: checkout / "latest")
    assert bootstrap.main(["test", "-k", "mesh"]) == expected
    output = capfd.readouterr().out
    assert "-m pytest --environment=latest -k mesh" in output
    assert "-m pytest --environment=slicer -k mesh" in output


@needs_shell
@pytest.mark.parametrize(("options", "expected"), [([], 0), (["--forbid-skips"], 1)])
def test_missing_slicer_python_is_reported(checkout, monkeypatch, capsys, options, expected):
    write_script(checkout / ".venv/bin/python", "true")
    monkeypatch.setattr(bootstrap, "prepare_latest_environment", lambda _: checkout / ".venv")
    monkeypatch.setattr(bootstrap, "find_interpreter", lambda _: None)
    assert bootstrap.main(["test", *options]) == expected
    assert "Python 3.12 was not found" in capsys.readouterr().err


def test_slicer_environment_pins_every_lower_bound_except_vtk(monkeypatch):
    monkeypatch.setattr(bootstrap, "ROOT", ROOT)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    bounded = {r.name for r in map(Requirement, project["dependencies"]) if r.specifier}
    pins = bootstrap.list_lower_bound_pins()
    assert {Requirement(pin).name for pin in pins} == bounded - {"vtk"}
    slicer_5_10 = "numpy==2.0.2 scipy==1.13.1 SimpleITK==2.5.2 pydicom==2.4.4 pillow==11.2.1"
    assert set(slicer_5_10.split()) <= set(pins)
    assert project["requires-python"] == ">=3.12"


def test_every_test_is_selected_in_an_environment_that_can_run_it():
    def collect(*options):
        paths = ["networks/test_backends.py", "scene/test_host.py", "test_bootstrap.py"]
        command = [sys.executable, "-m", "pytest", "--collect-only", "--quiet", *options, *paths]
        output = subprocess.check_output(command, cwd=ROOT / "Testing", text=True)
        return {line for line in output.splitlines() if "::" in line}

    latest, slicer = collect("--environment=latest"), collect("--environment=slicer")
    assert latest | slicer == collect()
    assert slicer - latest == {
        test for test in slicer if "scene/" in test or "::test_spconv" in test
    }
    assert any("test_flash_attention" in test for test in latest & slicer)
    assert not any("test_bootstrap" in test for test in slicer)
