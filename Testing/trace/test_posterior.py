import numpy as np

from cranioshape.geometry.mesh import compute_norms, normalize_vectors
from cranioshape.geometry.spline import LocalThinPlateSpline
from cranioshape.trace.head_template import load_head_template
from cranioshape.trace.posterior import DeformationPrior, PlaneConstraints, expand_along_axes
from cranioshape.trace.slide import slide_vertices
from cranioshape.trace.template import Region


def test_map_equals_dense_least_squares_with_separate_or_merged_constraints():
    rng = np.random.default_rng(0)
    mean_mm, initial_mm, current_mm = rng.normal(size=(3, 20, 3))
    prior = DeformationPrior(
        mean_mm, rng.normal(size=(20, 3, 4)).astype("f4"), rng.normal(size=(20, 5)).astype("f4")
    )
    indices, normals = rng.integers(20, size=60), normalize_vectors(rng.normal(size=(60, 3)))
    planes = PlaneConstraints(indices, normals, rng.normal(size=60), rng.random(60))
    basis_mm = np.concatenate([prior.modes_mm, expand_along_axes(prior.fields_mm)], 2)
    scales = np.sqrt(planes.precisions)
    rows = scales[:, None] * np.einsum("nd,ndc->nc", normals, basis_mm[indices])
    heights_mm = planes.heights_mm + ((current_mm - mean_mm)[indices] * normals).sum(1)
    coefficients = np.linalg.lstsq(
        np.r_[np.eye(19), basis_mm.reshape(60, -1) / 2, rows],
        np.r_[np.zeros(19), (initial_mm - mean_mm).ravel() / 2, scales * heights_mm],
    )[0]
    for constraints in (planes, planes.merge_by_control()):
        actual_mm = prior.solve_map_mm(initial_mm, 2.0, current_mm, [constraints])
        np.testing.assert_allclose(actual_mm, mean_mm + basis_mm @ coefficients, atol=1e-4)


def test_local_spline_reproduces_an_affine_map_of_coplanar_sources():
    rng = np.random.default_rng(0)
    sources, queries = (rng.uniform(0, 100, (count, 3)) * (1, 1, 0) for count in (200, 50))
    linear = rng.normal(size=(3, 3))
    actual = LocalThinPlateSpline(sources, queries, 0.5)(sources @ linear + 7)
    np.testing.assert_allclose(actual, queries @ linear + 7, atol=1e-3)


def test_sliding_undoes_a_drift_along_the_vault():
    template = load_head_template()
    head, is_crown = template.mesh_mm, template.mesh_mm.vertices[:, 2] > 50
    drift_mm = np.cross(head.vertex_normals, (7, 0, 0)) * (head.vertices[:, 2:] / 80).clip(0) ** 2
    drift_mm *= template.regions[Region.CRANIUM][:, None]
    expected, actual = map(slide_vertices, (head, head.with_vertices(head.vertices + drift_mm)))
    assert compute_norms(drift_mm[is_crown]).mean() > 4
    assert compute_norms(actual.vertices - expected.vertices)[is_crown].mean() < 0.5
