import os
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh

from cranioshape.geometry.mesh import Mesh

# Each of these markers is named after the module that its tests import.
SLICER_ENVIRONMENT_MARKERS = ("slicer", "spconv")
# Tests that call the libraries most directly run in both environments. The Slicer tests cover the
# rest at the lower bounds, since they run both jobs.
LOWER_BOUND_PATHS = [
    Path(__file__).parent / name for name in ("geometry", "io", "learning", "networks", "reports")
]


def pytest_addoption(parser):
    parser.addoption(
        "--environment",
        choices=["latest", "slicer"],
        help="select the tests that bootstrap.py runs in .venv, or in .venv-slicer",
    )
    parser.addoption("--forbid-skips", action="store_true", help="fail any skip but a GPU test's")


def list_required_modules(item):
    return [name for name in SLICER_ENVIRONMENT_MARKERS if item.get_closest_marker(name)]


def is_selected(item, environment):
    if list_required_modules(item):
        return environment == "slicer"
    return environment == "latest" or any(map(item.path.is_relative_to, LOWER_BOUND_PATHS))


def pytest_collection_modifyitems(config, items):
    if environment := config.getoption("--environment"):
        deselected = [item for item in items if not is_selected(item, environment)]
        config.hook.pytest_deselected(items=deselected)
        items[:] = [item for item in items if is_selected(item, environment)]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    for module in list_required_modules(item):
        if not find_spec(module):
            pytest.skip(f"needs {module}, from the slicer-test extra (x86-64 Linux, Python 3.12)")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    may_skip = item.get_closest_marker("gpu") or not item.config.getoption("--forbid-skips")
    if report.skipped and not may_skip:
        report.outcome, report.longrepr = "failed", f"Only GPU tests may skip: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def data_directory():
    if not os.environ.get("CRANIOSHAPE_DATA"):
        pytest.skip("real data: set CRANIOSHAPE_DATA to its directory")
    return Path(os.environ["CRANIOSHAPE_DATA"])


@pytest.fixture
def ellipsoid_mesh():
    """A closed mesh away from the origin, with a different length along each axis."""
    sphere = trimesh.creation.icosphere(3)
    return Mesh(np.array(sphere.vertices) * [30, 20, 10] + [50, -70, 15], np.array(sphere.faces))
