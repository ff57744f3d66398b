import os
import signal
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.slicer


def get_interpreter_pid(app, worker):
    """The launcher's child."""
    children = Path(f"/proc/{worker.pid}/task/{worker.pid}/children")
    app.run_until(children.read_text)
    return int(children.read_text())


def has_exited(pid):
    return not Path(f"/proc/{pid}").exists()


def test_window_stays_responsive_and_cancel_stops_the_worker_and_keeps_fits(
    app, open_panel, tmp_path
):
    panel = open_panel("TRACE")
    panel.ui.output_directory.currentPath = str(tmp_path)
    assert not app.click_and_wait(panel, "demo")
    pid, ticks_s = get_interpreter_pid(app, panel.logic.worker), []
    app.click(panel.ui.build)
    app.run_until(lambda: ticks_s.append(time.monotonic()) or panel.ui.progress.value > 0)
    assert len(ticks_s) > 20
    assert panel.ui.progress.format.startswith("Fitting")
    assert not panel.ui.build.enabled

    assert not app.click_and_wait(panel, "cancel")
    assert panel.ui.build.enabled
    app.run_until(lambda: has_exited(pid), timeout_s=30)
    assert [path.name for path in tmp_path.iterdir()] == [".resume"]
    assert list(tmp_path.glob(".resume/*.npz"))


def test_killed_worker_is_reported_and_restarted_and_closing_the_scene_stops_it(app, open_panel):
    import slicer

    panel = open_panel("ImplantCompletion")
    app.click(panel.ui.demo)
    os.kill(get_interpreter_pid(app, panel.logic.worker), signal.SIGKILL)
    (dialog,) = app.wait_until_idle(panel)
    assert "worker stopped" in dialog

    assert not app.click_and_wait(panel, "demo")
    assert panel.ui.bone.currentNode().GetName() == "Demo skull"
    pid = get_interpreter_pid(app, panel.logic.worker)
    assert not app.click_and_wait(panel, "demo")
    assert get_interpreter_pid(app, panel.logic.worker) == pid
    slicer.mrmlScene.Clear(0)
    app.run_until(lambda: has_exited(pid), timeout_s=30)
    assert not panel.ui.generate.enabled


def test_worker_uses_the_interpreter_and_device_settings(app, open_panel):
    panel = open_panel("ImplantCompletion")
    panel.ui.interpreter.currentPath = "/no/such/python"
    (dialog,) = app.click_and_wait(panel, "demo")
    assert dialog.startswith("Cannot start /no/such/python")

    panel.ui.interpreter.currentPath, panel.ui.device.currentText = sys.executable, "CPU"
    app.click(panel.ui.demo)
    process = Path(f"/proc/{panel.logic.worker.pid}")
    assert (process / "cmdline").read_text().startswith(sys.executable)
    assert "CUDA_VISIBLE_DEVICES=-1" in (process / "environ").read_text()
    panel.ui.interpreter.currentPath = ""
    assert sys.executable not in str(panel.logic.get_parameter_node())


def test_packages_to_install_match_pyproject(app):
    import tomllib

    from packaging.requirements import Requirement

    from cranioshape.scene import python

    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    expected = {
        f"{requirement.name}{requirement.specifier}"
        for requirement in map(Requirement, project["dependencies"])
        if requirement.name not in python.BUNDLED
        and (not requirement.marker or requirement.marker.evaluate())
    }
    assert expected == {python.TORCH, *python.PACKAGES}
