import shutil
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import numpy as np
import pytest

from cranioshape.io.volumes import read_volume, write_mask
from cranioshape.schema.errors import InputError
from training.__main__ import main
from training.fetch import fetch_files, list_public_files

FILES = {file.path: file for file in list_public_files()}


@pytest.fixture
def server(tmp_path):
    """Yield a local server's URL, and a function that returns where it reads a file's source."""
    root = tmp_path / "server"

    def get_source_path(file):
        (root / file.source).parent.mkdir(parents=True, exist_ok=True)
        return root / file.source

    handler = partial(SimpleHTTPRequestHandler, directory=root)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as http_server:
        Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{http_server.server_port}", get_source_path
        http_server.shutdown()


def test_published_masks_are_converted(server, data_directory, tmp_path):
    url, get_source_path = server
    skull, mandible = (
        FILES[path] for path in ("skulls/implant/skullfix/070.nrrd", "mandibles/complete/000.nrrd")
    )
    shutil.copy(data_directory / "skulls/as_published/implant/070.nrrd", get_source_path(skull))
    expected_mandible = read_volume(data_directory / mandible.path)
    write_mask(get_source_path(mandible), expected_mandible.pad(20))

    fetch_files([skull, mandible], tmp_path / "data", url)

    for file in (skull, mandible):
        actual = read_volume(tmp_path / "data" / file.path)
        expected = read_volume(data_directory / file.path)
        assert actual.array_kji.dtype == np.uint8
        assert np.array_equal(actual.crop_to_grid(expected.grid).array_kji, expected.array_kji)
    margin_kji = np.array([axis.start for axis in actual.foreground_box])
    assert np.abs(margin_kji - 25 / actual.grid.spacing_kji_mm).max() < 2


def test_face_model_is_packed(server, data_directory, tmp_path, monkeypatch):
    url, get_source_path = server
    file = FILES["heads/ict_facekit.npz"]
    expected = np.load(data_directory / file.path)
    quads = expected["triangles"].reshape(-1, 6)[:, [0, 1, 2, 5]]
    eye_triangle = len(expected["neutral"]) + np.arange(3)
    faces = ["f " + " ".join(f"{index + 1}/1" for index in face) for face in [*quads, eye_triangle]]
    modes_mm = expected["modes"][:2].astype(float)
    offsets_mm = {"generic_neutral_mesh": 0, "identity000": modes_mm[0], "identity001": modes_mm[1]}
    source_directory = get_source_path(file)
    source_directory.mkdir()
    for name, offset_mm in offsets_mm.items():
        vertices_cm = np.vstack([expected["neutral"] + offset_mm, np.eye(3)]) / 10
        lines = [f"v {x} {y} {z}" for x, y, z in vertices_cm]
        (source_directory / f"{name}.obj").write_text("\n".join([*lines, "vt 0 0", *faces]))
    monkeypatch.setattr("training.fetch._ICT_MODE_COUNT", 2)

    fetch_files([file], tmp_path / "data", url)

    actual = np.load(tmp_path / "data" / file.path)
    np.testing.assert_allclose(actual["neutral"], expected["neutral"], atol=1e-4)
    np.testing.assert_allclose(actual["modes"], modes_mm, atol=1e-3)


def test_command_keeps_verified_files_and_resumes(server, data_directory, tmp_path, monkeypatch):
    url, get_source_path = server
    monkeypatch.setenv("CRANIOSHAPE_DATA", str(tmp_path / "data"))
    missing, corrupt, *intact = (file for file in FILES.values() if file.data_set == "meshes")
    get_source_path(corrupt).write_text("v 0 0 0")
    for file in intact:
        shutil.copy(data_directory / file.path, get_source_path(file))

    with pytest.raises(InputError, match=r"(?s)2 of 4 files failed.*404.*checksum"):
        main(["fetch", "meshes", "--server", url])
    assert {path.name for path in (tmp_path / "data/meshes").iterdir()} == {
        get_source_path(file).name for file in intact
    }

    for file in intact:
        get_source_path(file).unlink()
    for file in (missing, corrupt):
        shutil.copy(data_directory / file.path, get_source_path(file))
    main(["fetch", "meshes", "--server", url])
    for file in (missing, corrupt, *intact):
        assert (tmp_path / "data" / file.path).read_bytes() == (
            data_directory / file.path
        ).read_bytes()


def test_existing_file_with_other_content_is_reported_and_kept(server, tmp_path):
    (tmp_path / "own.obj").write_text("v 0 0 0")
    with pytest.raises(InputError, match=r"own\.obj: does not match"):
        fetch_files([replace(FILES["meshes/jaw_t.obj"], path="own.obj")], tmp_path, server[0])
    assert (tmp_path / "own.obj").read_text() == "v 0 0 0"
