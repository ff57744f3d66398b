import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from cranioshape.covariates.schema import SubjectCovariates
from cranioshape.geometry.transforms import build_affine, fit_similarity, transform_points
from cranioshape.schema.errors import InputError
from cranioshape.shape_model.pca import build_pca_model, compute_procrustes_mean
from cranioshape.shape_model.quality import compute_model_quality
from cranioshape.storage import model_file
from cranioshape.storage.model_file import ShapeModel, write_model_file

STRETCHES = np.array([0.8, 0.9, 1.0, 1.15, 1.3])


def build_model(shapes, mesh, keep_size=True):
    shapes = [
        transform_points(build_affine(Rotation.random(None, seed).as_matrix(), 50.0 * seed), shape)
        for seed, shape in enumerate(shapes)
    ]
    mean = compute_procrustes_mean(shapes, mesh.vertices, keep_size)
    aligned = np.array(
        [transform_points(fit_similarity(s, mean, scaling=not keep_size), s) for s in shapes]
    )
    names = [f"é{number}" for number in range(len(shapes))]
    return build_pca_model(
        aligned, mesh.triangles, names, list(map(SubjectCovariates, names))
    ), aligned


@pytest.fixture
def stretched_model(ellipsoid_mesh):
    return build_model(
        [ellipsoid_mesh.vertices * [stretch, 1, 1] for stretch in STRETCHES], ellipsoid_mesh
    )


def test_pose_is_removed_and_single_mode_is_recovered(stretched_model):
    model, aligned = stretched_model
    assert model.variance_shares.tolist() == [1]
    expected = (STRETCHES - STRETCHES.mean()) / STRETCHES.std(ddof=1)
    np.testing.assert_allclose(model.scores[:, 0], expected)
    np.testing.assert_allclose(model.head_mm(model.scores[4]).vertices, aligned[4], atol=1e-4)
    np.testing.assert_allclose(model.project_shape(aligned[4]), model.scores[4], rtol=1e-4)
    assert np.ptp(aligned[4, :, 0]) == pytest.approx(78)


@pytest.mark.parametrize(("keep_size", "modes"), [(True, 1), (False, 0)])
def test_size_is_a_mode_only_if_it_is_kept(ellipsoid_mesh, keep_size, modes):
    model, _ = build_model(
        [ellipsoid_mesh.vertices * size for size in STRETCHES], ellipsoid_mesh, keep_size
    )
    assert model.scores.shape == (5, modes)


def test_single_shape_gives_a_mean_and_no_modes(ellipsoid_mesh):
    model, _ = build_model([ellipsoid_mesh.vertices], ellipsoid_mesh)
    assert model.scores.shape == (1, 0)
    np.testing.assert_allclose(model.head_mm([]).vertices, ellipsoid_mesh.vertices)
    with pytest.raises(InputError, match="got 1 scores, but the model has 0 modes"):
        model.head_mm([1.0])


def test_model_file_round_trips_and_newer_format_is_rejected(
    tmp_path, stretched_model, monkeypatch
):
    write_model_file(tmp_path / "model.npz", stretched_model[0])
    np.testing.assert_equal(vars(ShapeModel.load(tmp_path / "model.npz")), vars(stretched_model[0]))
    monkeypatch.setattr(model_file, "FORMAT_VERSION", 1)
    with pytest.raises(InputError, match="format 2"):
        ShapeModel.load(tmp_path / "model.npz")


def test_quality_metrics_of_a_model_with_two_modes(ellipsoid_mesh):
    stretches = 1 + np.random.default_rng(0).normal(0, (0.1, 0.05, 0), (200, 3))
    model, _ = build_model([ellipsoid_mesh.vertices * each for each in stretches], ellipsoid_mesh)
    one_mode, two_modes = compute_model_quality(model, np.arange(len(ellipsoid_mesh.vertices)))
    assert (one_mode.compactness, two_modes.compactness) == pytest.approx((0.9, 1), abs=0.03)
    # The second mode moves a point by 0.05 of a y whose mean magnitude is 10 mm.
    assert one_mode.generalisation_mm == pytest.approx(0.05 * 0.8 * 10, rel=0.1)
    assert two_modes.generalisation_mm < 1e-3
    assert 0.02 < two_modes.specificity_mm < 0.2
