import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def _application(tmp_path_factory):
    from slicer_host.application import Application

    app = Application(tmp_path_factory.mktemp("slicer"))
    app.modules = app.load_modules(ROOT / "TRACE") | app.load_modules(ROOT / "ImplantCompletion")
    return app


@pytest.fixture
def app(_application):
    """The application, with an empty scene and no worker."""
    import slicer

    yield _application
    slicer.mrmlScene.Clear(0)
    _application.run_until(lambda: True)
    assert not _application.dialogs
    assert not _application.dialog_answers


@pytest.fixture
def open_panel(app):
    panels = []

    def open_module_panel(name):
        panels.append(app.open_panel(app.modules[name]))
        return panels[-1]

    yield open_module_panel
    for panel in panels:
        panel.cleanup()


@pytest.fixture
def reopen_scene(app, tmp_path):
    """Save the scene as a bundle, close it and open it again."""
    import slicer

    def reopen():
        assert slicer.mrmlScene.WriteToMRB(str(tmp_path / "scene.mrb"))
        slicer.mrmlScene.Clear(0)
        assert not slicer.mrmlScene.GetNumberOfNodesByClass("vtkMRMLModelNode")
        assert slicer.mrmlScene.ReadFromMRB(str(tmp_path / "scene.mrb"), False)

    return reopen


@pytest.fixture
def host_environment():
    return os.environ | {"PYTHONPATH": str(ROOT / "Testing/support")}


@pytest.fixture
def run_slicer(host_environment):
    def run(*arguments):
        command = [sys.executable, "-m", "slicer_host", *map(str, arguments)]
        return subprocess.run(command, env=host_environment, capture_output=True, text=True)

    return run
