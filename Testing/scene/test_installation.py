"""The first click, with shell scripts in place of pip and uv."""

import platform
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slicer
APPLE_SILICON_VERSION = "Darwin Kernel Version 24.1.0: root:xnu-11215.41.3~2/RELEASE_ARM64_T6000"
INTEL_VERSION = "Darwin Kernel Version 23.6.0: root:xnu-10063.141.2~1/RELEASE_X86_64"


class FakeInstaller:
    """uv waits while the file `blocked` exists, and then fails if `failing` does."""

    def __init__(self, directory):
        self.directory, self.pip_path = directory, directory / "pip"
        self.home_directory = home = directory / "home dir"
        scripts = {
            "pip": f'mkdir -p "{home}/uv/bin"; cp {directory}/uv "{home}/uv/bin"',
            "uv": f"""
                echo "$* backend=$UV_TORCH_BACKEND libraries=$LD_LIBRARY_PATH" >> {directory}/log
                echo $$ > {directory}/pid
                while [ -e {directory}/blocked ]; do sleep 0.05; done
                if [ -e {directory}/failing ]; then echo "No space left on device"; exit 2; fi
                mkdir -p "{home}/env/bin"; cp {directory}/python "{home}/env/bin"
                """,
            "python": f'case "$2" in *torch*) exit 0;; esac; exec "{sys.executable}" "$@"',
        }
        for name, script in scripts.items():
            (directory / name).write_text(f"#!/bin/sh\n{script}\n")
            (directory / name).chmod(0o755)
        (directory / "log").touch()

    @property
    def uv_calls(self):
        return (self.directory / "log").read_text().splitlines()


@pytest.fixture
def installer(app, monkeypatch, tmp_path):
    from cranioshape.scene import installation, python

    fake = FakeInstaller(tmp_path)
    monkeypatch.setenv("CRANIOSHAPE_HOME", str(fake.home_directory))
    monkeypatch.setattr(python, "find_slicer_interpreter", lambda: str(fake.pip_path))
    monkeypatch.setattr(python, "_get_installed_version", lambda name: None)
    monkeypatch.setattr(installation, "_uses_cuda", lambda: False)
    return fake


def test_declined_installation_states_its_size_and_changes_nothing(app, open_panel, installer):
    app.dialog_answers.append(False)
    (question,) = app.click_and_wait(open_panel("TRACE"), "demo")
    assert "0.5 GB" in question and str(installer.home_directory) in question
    assert not installer.home_directory.exists()


def test_installation_can_be_cancelled_reports_failure_and_then_runs_the_request(
    app, open_panel, installer, monkeypatch
):
    from cranioshape.scene import python

    panel, directory = open_panel("ImplantCompletion"), installer.directory
    app.dialog_answers += [True] * 3
    (directory / "blocked").touch()
    app.click(panel.ui.demo)
    app.run_until(lambda: (directory / "pid").exists() and (directory / "pid").read_text())
    app.run_until(lambda: panel.ui.progress.format.startswith("Downloading Python"))
    assert len(app.click_and_wait(panel, "cancel")) == 1
    assert not Path("/proc", (directory / "pid").read_text().strip()).exists()

    (directory / "blocked").rename(directory / "failing")
    _, error = app.click_and_wait(panel, "demo")
    assert error.startswith("Downloading Python failed") and "No space left on device" in error
    assert python.list_missing_packages()

    (directory / "failing").unlink()
    assert len(app.click_and_wait(panel, "demo")) == 1
    assert panel.ui.bone.currentNode().GetName() == "Demo skull"
    assert not python.list_missing_packages()
    venv_call, install_call, _ = installer.uv_calls[2:]
    assert "--clear --python cpython-3.14 " in venv_call
    assert " ".join(python.ALL_REQUIREMENTS) + " backend=cpu" in install_call
    assert "Slicer-lib" not in "".join(installer.uv_calls)
    assert "Slicer-lib" not in Path(f"/proc/{panel.logic.worker.pid}/environ").read_text()

    monkeypatch.setattr(python, "ALL_REQUIREMENTS", (*python.ALL_REQUIREMENTS, "new-package"))
    assert python.list_missing_packages()


@pytest.fixture
def set_mac_version(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    return lambda version: monkeypatch.setattr(platform, "version", lambda: version)


def test_apple_silicon_gets_an_arm64_environment(app, installer, set_mac_version):
    from cranioshape.scene.installation import Installation, confirm_installation

    set_mac_version(APPLE_SILICON_VERSION)
    app.dialog_answers.append(True)
    assert confirm_installation() and app.dialogs.pop()
    installation = Installation()
    app.run_until(lambda: installation.poll(0.1))
    assert "--python cpython-3.14-macos-aarch64-none " in installer.uv_calls[0]
    assert "backend= " in installer.uv_calls[1]


def test_intel_mac_is_refused_before_any_download(app, open_panel, installer, set_mac_version):
    set_mac_version(INTEL_VERSION)
    (error,) = app.click_and_wait(open_panel("TRACE"), "demo")
    assert "Intel processor" in error
    assert not installer.home_directory.exists()
