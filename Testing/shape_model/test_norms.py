import numpy as np
import pytest
from simulated_cohorts import create_frame_mesh

from cranioshape.covariates.schema import SubjectCovariates
from cranioshape.shape_model.normative_model import compute_deviation
from cranioshape.shape_model.norms import NormEstimator, ScanKind
from cranioshape.shape_model.patches import PatchSpace, SurfacePatches
from cranioshape.shape_model.pca import build_pca_model
from cranioshape.trace.template import Region


def sample_shape_at_age(ellipsoid_mesh, rng, age_days):
    return ellipsoid_mesh.vertices * (0.1 * np.log(age_days + 60) + rng.normal(0, 0.01, 3))


def build_scorer(patches, ellipsoid_mesh, rng, count):
    """Return a function from a shape and an age to its deviation."""
    covariates = [
        SubjectCovariates(str(n), age) for n, age in enumerate(rng.uniform(30, 700, count))
    ]
    shapes = np.array(
        [sample_shape_at_age(ellipsoid_mesh, rng, each.age_days) for each in covariates]
    )
    names = [each.subject_id for each in covariates]
    model = build_pca_model(shapes, ellipsoid_mesh.triangles, names, covariates)
    space, mask = PatchSpace(patches, model.mean_shape_mm), np.ones(len(model.mean_mm), bool)
    norm = NormEstimator(model, space, {Region.WHOLE: mask}).get_norm(ScanKind(True, False))

    def score_shape(shape, age_days, **options):
        outwards_mm, subject = (
            model.compute_normal_offsets_mm(shape),
            SubjectCovariates("", age_days),
        )
        return compute_deviation(outwards_mm, mask, subject, norm, space, **options)

    return score_shape


@pytest.fixture
def patches(ellipsoid_mesh, monkeypatch):
    monkeypatch.setattr("cranioshape.shape_model.patches._MAX_PATCH_COUNT", 24)
    return SurfacePatches(create_frame_mesh(ellipsoid_mesh))


@pytest.mark.parametrize("count", [9, 39])
def test_percentiles_of_reference_population_are_uniform(patches, ellipsoid_mesh, count):
    rng, percentiles = np.random.default_rng(0), []
    for _ in range(900 // count):
        score_shape = build_scorer(patches, ellipsoid_mesh, rng, count)
        for age_days in rng.uniform(30, 700, 2 * count // 3):
            result = score_shape(sample_shape_at_age(ellipsoid_mesh, rng, age_days), age_days)
            percentiles += result.percentiles[:1] if result.percentiles else []
    assert max(percentiles) == pytest.approx(100 * count / (count + 1))
    assert np.mean(np.array(percentiles) >= 90) == pytest.approx(0.1, abs=0.04)
    assert np.mean(np.array(percentiles) >= 50) == pytest.approx(0.5, abs=0.07)


def test_deviation_is_age_matched_and_has_no_percentile_outside_the_age_range(
    patches, ellipsoid_mesh
):
    score_shape = build_scorer(patches, ellipsoid_mesh, np.random.default_rng(0), 39)
    older = ellipsoid_mesh.vertices * 0.1 * np.log(660)
    assert score_shape(older, 600).percentiles[0] < 20
    assert score_shape(older, 100).percentiles[0] == 97.5
    assert score_shape(older, 3000).percentiles is None
    assert score_shape(older, 600, is_member=True).percentiles is None
