"""What the vertex states, the age and a review make of a fit. The fits are exact."""

from pathlib import Path

import numpy as np
import pytest

from cranioshape import Analysis
from cranioshape.covariates.schema import parse_covariates
from cranioshape.geometry.closest_points import SurfaceLocator
from cranioshape.geometry.transforms import build_affine
from cranioshape.schema.flags import Flag, FlagCode
from cranioshape.shape_model.cohort_analysis import Grouping, analyze_cohort
from cranioshape.shape_model.records import ScanRecord
from cranioshape.shape_model.reference import create_reference
from cranioshape.shape_model.scan_analysis import analyze_scan
from cranioshape.shape_model.scoring import narrow_to_shown_region, score_analyses
from cranioshape.shape_model.study import Study
from cranioshape.shape_model.visits import compare_visits
from cranioshape.trace.fit import Fit
from cranioshape.trace.head_template import load_head_template
from cranioshape.trace.template import Region
from cranioshape.trace.vertex_states import VertexState

TEMPLATE = load_head_template()
VERTICES_MM = TEMPLATE.mesh_mm.vertices
IS_BELOW_BROWS, IS_BEHIND_FACE = VERTICES_MM[:, 2] < -2, VERTICES_MM[:, 1] > -30
IS_VAULT = TEMPLATE.regions[Region.CRANIUM]


def create_fit(missing=False, occluded=False, scale=1.0, vertices_mm=VERTICES_MM, flag=None):
    states = np.zeros(len(vertices_mm), np.uint8)
    states[missing], states[occluded] = VertexState.MISSING, VertexState.OCCLUDED
    distances, to_frame = np.zeros(len(states), np.float32), build_affine(np.eye(3) / scale)
    return Fit(scale * vertices_mm, to_frame, distances, flag, states, np.empty((0, 0, 3)))


def create_study(**settings):
    return Study(TEMPLATE, "dgcnn", Analysis(**settings))


def analyze(fit, row=None, name="a", settings=None, **record_fields):
    record = ScanRecord(Path(name), name, **record_fields)
    covariates = parse_covariates([name], {name: row or {}})[name]
    return analyze_scan(name, record, fit, covariates, create_study(**settings or {}))


def sample_head_mm(seed):
    rng = np.random.default_rng(seed)
    waves = np.sin(VERTICES_MM @ rng.normal(0, 0.03, (3, 8)) + rng.uniform(0, 7, 8))
    return VERTICES_MM + 0.7 * waves.sum(1, keepdims=True) * TEMPLATE.mesh_mm.vertex_normals


@pytest.mark.parametrize(
    ("missing", "region", "expected", "withheld"),
    [
        (IS_BELOW_BROWS, "cranium", {"circumference_mm", "cephalic_index", "cvai"}, {"volume_ml"}),
        (
            IS_BEHIND_FACE,
            "face",
            {"frontal_angle_deg"},
            {"circumference_mm", "cephalic_index", "volume_ml"},
        ),
    ],
)
def test_partial_scan_serves_the_region_and_measures_that_it_shows(
    missing, region, expected, withheld
):
    fit = create_fit(missing)
    analysis = analyze(fit)
    assert analysis.flag.message.endswith(f"--region {region}")
    assert expected <= analysis.measure_values.keys()
    assert not withheld & analysis.measure_values.keys()
    usable = [r for r in ("cranium", "face") if analyze(fit, settings={"region": r}).is_usable]
    assert usable == [region]


def test_tuft_on_a_diagonal_withholds_only_the_measures_that_end_there():
    is_under_tuft = np.linalg.norm(VERTICES_MM - (42, 68, 8), axis=1) < 20
    complete, analysis = analyze(create_fit()), analyze(create_fit(occluded=is_under_tuft))
    assert analysis.is_usable
    withheld = complete.measure_values.keys() - analysis.measure_values.keys()
    assert withheld == {"cvai", "occipital_bulleting_deg"}


def test_capped_head_is_measured_only_if_accepted():
    fit = create_fit(occluded=IS_VAULT)
    analysis, accepted = analyze(fit), analyze(fit, is_accepted=True)
    assert not analysis.is_usable
    assert not {"circumference_mm", "length_mm", "volume_ml"} & analysis.measure_values.keys()
    assert analysis.summary.occluded_fraction > 0.4
    assert accepted.is_usable
    assert accepted.measure_values == analyze(create_fit()).measure_values
    assert accepted.summary.measures.observed_fractions["volume_ml"] < 0.5


def test_acceptance_overrides_a_fits_flag_but_not_an_unknown_unit():
    flag = Flag(FlagCode.HEAD_NOT_RECOGNIZED)
    assert analyze(create_fit(flag=flag)).flag == flag
    assert analyze(create_fit(flag=flag), is_accepted=True).is_usable
    assert analyze(create_fit(scale=0.01), is_accepted=True).flag.code is FlagCode.UNKNOWN_UNIT


@pytest.mark.parametrize(
    ("row", "scale"),
    [
        ({"age_months": "6", "sex": "M"}, 0.9),
        ({"age_months": "6"}, 0.9),
        ({"age_years": "30"}, 1.15),
    ],
)
@pytest.mark.parametrize("error", [0.7, 1.3])
def test_size_that_is_implausible_for_the_age_is_a_unit_error_until_stated(row, scale, error):
    assert analyze(create_fit(scale=scale), row).is_usable
    fit = create_fit(scale=scale * error)
    analysis = analyze(fit, row)
    assert analysis.flag.code is FlagCode.IMPLAUSIBLE_SIZE_FOR_AGE
    assert "cephalic_index" in analysis.measure_values
    assert not {"circumference_mm", "circumference_z"} & analysis.measure_values.keys()
    for stated in (
        analyze(fit, row | {"scale": "mm"}),
        analyze(fit, row, settings={"unit": "mm"}),
        analyze(fit, row, is_accepted=True),
    ):
        assert stated.is_usable
        assert "circumference_mm" in stated.measure_values


def test_unit_that_a_file_states_applies_unless_the_user_gives_one():
    fit = create_fit(scale=1 / 25.4)
    assert analyze(fit, stated_unit="25.4").summary.unit.length_mm == 25.4
    assert analyze(fit, settings={"unit": "20"}, stated_unit="25.4").summary.unit.length_mm == 20


def test_unit_of_the_meshes_does_not_apply_to_a_volume():
    analysis = analyze(create_fit(), settings={"unit": "cm"}, is_volume=True)
    assert (analysis.is_usable, analysis.summary.unit.length_mm) == (True, 1)


@pytest.fixture(scope="module")
def cohort():
    """Two groups of one population. The scans of `cut` lack the chin, where its fits are wrong."""
    is_chin, fits = VERTICES_MM[:, 2] < -70, {}
    offsets_mm = 15 * is_chin[:, None] * TEMPLATE.mesh_mm.vertex_normals
    for seed in range(8):
        fits[f"whole_{seed}"] = create_fit(vertices_mm=sample_head_mm(seed))
        fits[f"cut_{seed}"] = create_fit(
            is_chin, vertices_mm=sample_head_mm(seed + 8) + offsets_mm / 3
        )
    analyses = [analyze(fit, name=name) for name, fit in fits.items()]
    labels = {name: name.partition("_")[0] for name in fits}
    grouping = Grouping(labels, {name for name in fits if labels[name] == "whole"})
    return analyze_cohort(analyses, fits, create_study(), grouping), is_chin


def test_group_test_omits_what_one_groups_scans_lack(cohort):
    (comparison,), is_chin = cohort[0].statistics.comparisons, cohort[1]
    assert (comparison.p[is_chin] == 1).all()
    np.testing.assert_array_equal(np.isnan(comparison.outwards_mm), is_chin)


@pytest.mark.parametrize(("scale", "expected_range_mm"), [(1, (0, 0.15)), (1.05, (2.5, 4.5))])
def test_vertices_that_slid_on_a_vault_are_no_change_but_growth_is(
    cohort, scale, expected_range_mm
):
    model, study = cohort[0].model, create_study()
    head_mm = TEMPLATE.mesh_mm.with_vertices(sample_head_mm(99))
    slid_mm = SurfaceLocator(head_mm).find_closest(head_mm.vertices + np.array([0, 0, 6])).points
    fits = {
        "whole": create_fit(vertices_mm=head_mm.vertices),
        "vault": create_fit(IS_BELOW_BROWS, scale=scale, vertices_mm=slid_mm),
    }
    analyses = [narrow_to_shown_region(analyze(f, name=n), study) for n, f in fits.items()]
    results = score_analyses(analyses, fits, create_reference(study, model)).values()
    minimum_mm, maximum_mm = expected_range_mm
    assert minimum_mm <= compare_visits(*results, fits, study).change.rms_mm < maximum_mm


def test_vault_is_scored_and_compared_regardless_of_the_inferred_face(cohort):
    model, study, head_mm = cohort[0].model, create_study(), sample_head_mm(99)
    wrong_mm = head_mm + IS_BELOW_BROWS[:, None] * (0, 6, -8)
    fits = {
        "whole": create_fit(vertices_mm=head_mm),
        "vault": create_fit(IS_BELOW_BROWS, vertices_mm=head_mm),
        "wrong": create_fit(IS_BELOW_BROWS, vertices_mm=wrong_mm),
    }
    analyses = [narrow_to_shown_region(analyze(f, name=n), study) for n, f in fits.items()]
    whole, vault, wrong = score_analyses(analyses, fits, create_reference(study, model)).values()
    assert (len(whole.scores), len(vault.scores)) == (7, 0)
    assert vault.deviation.description.endswith("on the cranium alone")
    assert wrong.deviation.distance_mm == pytest.approx(vault.deviation.distance_mm, abs=0.1)
    change = compare_visits(wrong, whole, fits, study).change
    assert change.rms_mm < 0.01
    assert np.isnan(change.outwards_mm[VERTICES_MM[:, 2] < -20]).all()
    assert np.isfinite(change.outwards_mm[IS_VAULT & ~IS_BELOW_BROWS]).all()
