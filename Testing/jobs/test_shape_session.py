"""The worker's side of the TRACE module."""

import numpy as np
import pytest
import trimesh
from output_directories import copy_released, get_revision, read_rows, write_scan
from PIL import Image
from samples import create_asymmetric_mesh
from scipy.spatial import KDTree

from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Volume
from cranioshape.io.meshes import read_mesh
from cranioshape.io.volumes import read_volume
from cranioshape.jobs import shape_session
from cranioshape.jobs.scene_scans import write_scene_scans
from cranioshape.schema.errors import InputError
from cranioshape.schema.shape_requests import BuildModel, LoadTexture, RestoreModel, UpdateModel
from cranioshape.schema.shape_settings import ModelSettings


def test_scene_scans_have_reproducible_bytes_and_are_deleted_after_an_error(tmp_path):
    sheared = build_affine(np.array([[0.5, 0, 0], [0, -0.7, 0.2], [0, 0, 1.25]]), (-3, 4, 9))
    volume = Volume(np.arange(-12, 12, dtype=np.int16).reshape(2, 3, 4), sheared)
    scans = {tmp_path / "1/ct.nrrd": volume, tmp_path / "2/head.ply": create_asymmetric_mesh(0)}
    with write_scene_scans(tuple(scans.items())):
        contents = [path.read_bytes() for path in scans]
        stored = read_volume(tmp_path / "1/ct.nrrd")
    np.testing.assert_array_equal(stored.array_kji, volume.array_kji)
    np.testing.assert_allclose(stored.ijk_to_mm, sheared)

    def interrupt_job():
        with write_scene_scans(tuple(scans.items())):
            assert [path.read_bytes() for path in scans] == contents
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupt_job()
    assert not list(tmp_path.iterdir())


def test_node_of_a_stored_scan_counts_once_and_an_edited_scan_keeps_its_covariates(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("cranioshape.storage.fitter_id.FITTER_VERSION", 1)
    directory = copy_released("model", tmp_path / "model")
    paths = (copy_released("scans", tmp_path / "scans") / "b.ply",)
    shape_session.build_model(BuildModel(ModelSettings(paths, directory)))

    node_path = tmp_path / "node/b.vtp"
    request = BuildModel(
        ModelSettings((node_path,), directory), ((node_path, read_mesh(paths[0])),)
    )
    assert len(shape_session.build_model(request).subjects) == 3

    earlier_row = read_rows(directory)["b"]
    build = BuildModel(ModelSettings((write_scan(paths[0], 8),), directory))
    shape_session.update_model(
        UpdateModel(build, directory, get_revision(directory), False, False, None)
    )
    row = read_rows(directory)["b"]
    assert (len(read_rows(directory)), row["age_months"]) == (3, earlier_row["age_months"])
    assert row["score_1"] != earlier_row["score_1"]


def test_damaged_archive_is_reported(tmp_path):
    with pytest.raises(InputError, match="copy of the model is damaged"):
        shape_session.restore_model(RestoreModel("UEsDBA==", tmp_path / "model", tmp_path))


@pytest.mark.parametrize("suffix", [".obj", ".glb", ".ply"])
def test_texture_has_each_colour_at_its_position_on_the_scan(tmp_path, suffix):
    mesh, path = create_asymmetric_mesh(0), tmp_path / f"scan{suffix}"
    coloured = trimesh.Trimesh(mesh.vertices, mesh.triangles, process=False)
    red_rgb, blue_rgb = (200, 0, 0), (0, 0, 200)
    if suffix == ".ply":
        coloured.visual.vertex_colors = np.where(mesh.vertices[:, :1] < 0, red_rgb, blue_rgb)
    else:
        pixels = np.repeat(np.array([[red_rgb, blue_rgb]] * 8, np.uint8), 32, 1)
        uv = 0.5 + mesh.vertices[:, :2] / 100
        coloured.visual = trimesh.visual.TextureVisuals(uv, image=Image.fromarray(pixels))
    coloured.export(path)
    texture = shape_session.load_texture(LoadTexture(path))
    x_mm = texture.mesh.vertices[:, 0]
    assert (texture.colours_rgb[x_mm < -3] == red_rgb).all()
    assert (texture.colours_rgb[x_mm > 3] == blue_rgb).all()
    assert KDTree(texture.mesh.vertices).query(read_mesh(path).vertices)[0].max() < 1e-4


def test_scan_whose_image_is_absent_has_no_texture(data_directory):
    request = LoadTexture(data_directory / "heads/real/demoFace.obj")
    assert shape_session.load_texture(request).mesh is None
