import numpy as np
import pytest
from output_directories import copy_released

from cranioshape.storage.hashing import hash_values
from cranioshape.trace.fit import Fitter


@pytest.fixture(scope="session")
def cached_fits():
    return {}


@pytest.fixture(autouse=True)
def cache_fits(monkeypatch, cached_fits):
    """Fit each distinct input once. These tests give the same few scans to many runs."""
    fit_scan = Fitter.fit_scan

    def fit_once(fitter, scan, landmarks, *options):
        template = fitter.template
        arrays = (template.mesh_mm.vertices, scan.vertices, scan.triangles, *landmarks.values())
        key = (hash_values(*arrays), *landmarks, *options, fitter.network)
        if key not in cached_fits:
            cached_fits[key] = fit_scan(fitter, scan, landmarks, *options)
        return cached_fits[key]

    monkeypatch.setattr(Fitter, "fit_scan", fit_once)


@pytest.fixture
def fit_calls(monkeypatch, cache_fits):
    """The landmarks of each call to the fitter."""
    calls, fit = [], Fitter.fit_scan

    def record_call(fitter, scan, landmarks=None, *options):
        calls.append(landmarks)
        return fit(fitter, scan, landmarks, *options)

    monkeypatch.setattr(Fitter, "fit_scan", record_call)
    return calls


@pytest.fixture(scope="module")
def released_fitter_version():
    """Let new fits of a custom template join the released ones, whatever the current version."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cranioshape.storage.fitter_id.FITTER_VERSION", 1)
        yield


@pytest.fixture
def model_directory(tmp_path, released_fitter_version):
    """A released model, whose scans are no longer at their stored paths."""
    return copy_released("model", tmp_path / "model")


@pytest.fixture
def skip_pictures(monkeypatch):
    """Pictures take most of a small model's time, and no stored result depends on them."""
    picture = np.zeros((9, 9, 3), np.uint8)
    monkeypatch.setattr("cranioshape.reports.shape_renderer.render_meshes", lambda *_: picture)
    for name in (
        "shape_model.plot_quality",
        "shape_model.plot_points",
        "findings.plot_intervals",
        "findings.plot_severities",
    ):
        monkeypatch.setattr(f"cranioshape.reports.{name}", lambda *_: "")
