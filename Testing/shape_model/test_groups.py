import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.multitest import multipletests

from benchmarks.groups import (
    DESIGNS,
    SLOPE_DESIGNS,
    run_shape_tests,
    sample_head_offsets_mm,
    simulate_groups,
    simulate_slope,
)
from cranioshape import Analysis, InputError
from cranioshape.covariates.schema import SubjectCovariates, get_group_labels, parse_covariates
from cranioshape.shape_model import sign_flip
from cranioshape.shape_model.cohort_statistics import compute_statistics
from cranioshape.shape_model.contrasts import Adjustments
from cranioshape.shape_model.groups import compare_groups, sort_groups
from cranioshape.shape_model.shape_tests import Observations


@pytest.fixture(scope="module")
def pool_mm():
    return sample_head_offsets_mm(300, 24)


def create_observations(values, **measures):
    shapes_mm, indices = values[..., None] * (0, 0, 1), np.arange(values.shape[1])
    return Observations(shapes_mm, values, np.ones(values.shape, bool), indices, measures)


def compare_values(values, covariates, labels, **measures):
    observations = create_observations(values, **measures)
    return compare_groups(observations, Adjustments(covariates), np.array(labels))


def analyze_table(values, columns, **settings):
    """Return the statistics of scans whose covariates are the lists in `columns`."""
    table = {str(n): {c: str(cells[n]) for c, cells in columns.items()} for n in range(len(values))}
    covariates, analysis = list(parse_covariates(table, table).values()), Analysis(**settings)
    labels = get_group_labels(table, analysis.compare)
    observations = create_observations(values, length_mm=values.mean(1))
    return compute_statistics(
        observations, covariates, np.array([labels.get(name, "") for name in table]), analysis
    )


@pytest.mark.parametrize("design", [*DESIGNS, *SLOPE_DESIGNS])
def test_false_positive_rate_is_about_five_percent(pool_mm, design, monkeypatch):
    monkeypatch.setattr(sign_flip, "DRAW_COUNT", 99)
    monkeypatch.setattr(sign_flip, "_BATCH_SIZE", 99)
    rng, simulate = (
        np.random.default_rng(0),
        simulate_groups if design in DESIGNS else simulate_slope,
    )
    rates = np.mean([run_shape_tests(*simulate(design, pool_mm, rng)) for _ in range(700)], 0)
    # Three standard errors either side of 5%.
    assert rates == pytest.approx([0.05, 0.05], abs=0.025)
    effect_mm = 45 if design == "few patients who vary much more" else 15
    assert np.all([run_shape_tests(*simulate(design, pool_mm, rng, effect_mm)) for _ in range(3)])


@pytest.mark.parametrize(
    ("subject_ids", "labels", "expected_p"),
    [
        ("abcde" * 2, "x" * 5 + "y" * 5, 2 / 32),
        ("abcdef" * 2, "x" * 6 + "y" * 6, 2 / 64),
        ("abcdef" * 3, "x" * 6 + "y" * 6 + "z" * 6, 3 * 2 / 64),
        ("abcdef", "xxxyyy", 2 / 20),
        ("abcdefgh", "xxxxyyyy", 2 / 70),
    ],
)
def test_design_that_cannot_be_significant_is_reported(subject_ids, labels, expected_p):
    values = np.random.default_rng(0).normal(0, 0.1, (len(labels), 5))
    values += 10.0 * (np.array(list(labels)) == "y")[:, None]
    covariates = list(map(SubjectCovariates, subject_ids))
    result = compare_values(values, covariates, list(labels))[0]
    assert result.min_attainable_p == pytest.approx(expected_p)
    assert expected_p <= result.p.min() < 1.3 * expected_p
    assert result.can_be_significant == (expected_p <= 0.05)
    assert ("no result could have been significant" in result.method) == (expected_p > 0.05)


def test_difference_has_the_expected_location_and_size():
    values = np.random.default_rng(0).normal(0, 0.3, (24, 50))
    values[12:, :5] += 2
    covariates = [SubjectCovariates(str(n)) for n in range(24)]
    (result,) = compare_values(values, covariates, ["control"] * 12 + ["affected"] * 12)
    assert (result.group, result.baseline) == ("affected", "control")
    assert np.flatnonzero(result.p <= 0.005).tolist() == [0, 1, 2, 3, 4]
    assert result.outwards_mm[:5] == pytest.approx(2, abs=0.3)


def test_repeated_visits_of_two_subjects_are_not_tested():
    values = np.repeat([[0.0], [5.0]], 10, 0)
    (result,) = compare_values(
        values, [SubjectCovariates(c) for c in "a" * 10 + "b" * 10], ["x"] * 10 + ["y"] * 10
    )
    assert result.p is None


def test_groups_confounded_with_sex_are_not_tested():
    covariates = [SubjectCovariates(str(n), sex="male" if n < 6 else "female") for n in range(12)]
    (result,) = compare_values(np.eye(12), covariates, ["x"] * 6 + ["y"] * 6)
    assert "cannot tell the groups apart from sex" in result.method


def test_group_that_is_too_small_to_test_changes_no_other_comparison():
    values = np.random.default_rng(0).normal(size=(17, 6)) + 3 * (np.arange(17) < 8)[:, None]
    covariates, labels = [SubjectCovariates(str(n)) for n in range(17)], [*"b" * 8, *"a" * 8]
    (expected,) = compare_values(values[:16], covariates[:16], labels)
    observations = create_observations(values)
    observations.trusted_masks[16, :3] = False
    result, *others = compare_groups(
        observations, Adjustments(covariates), np.array([*labels, "c"])
    )
    np.testing.assert_array_equal(result.p, expected.p)
    assert [(other.group, other.p) for other in others] == [("c", None)] * 2


@pytest.mark.parametrize(
    "expected",
    [
        ["unaffected", "metopic"],
        ["Healthy control", "Coronal"],
        ["no synostosis", "coronal"],
        ["Pre-op", "Post-op"],
        ["preoperative", "postoperative"],
        ["T2", "T10"],
        ["Apert", "Non-syndromic"],
        ["full term", "preterm"],
    ],
)
def test_baseline_is_recognized_by_its_words(expected):
    assert sort_groups(expected[::-1], None) == expected
    assert sort_groups(expected, expected[1].upper()) == expected[::-1]


def test_unadjusted_measures_get_welchs_test_and_holms_correction():
    rng, labels = np.random.default_rng(0), ["patient"] * 5 + ["control"] * 15
    measures = {name: rng.normal(0, [3] * 5 + [1] * 15) + 2 * (np.arange(20) < 5) for name in "abc"}
    measures["a"][7] = np.nan
    covariates = [SubjectCovariates(str(n)) for n in range(20)]
    (result,) = compare_values(rng.normal(size=(20, 4)), covariates, labels, **measures)
    tests = result.measure_tests
    assert [test.subject_count for test in tests] == [19, 20, 20]
    for test, values in zip(tests, measures.values(), strict=True):
        first, second = values[:5], values[5:][np.isfinite(values[5:])]
        expected = stats.ttest_ind(first, second, equal_var=False)
        assert test.p == pytest.approx(expected.pvalue)
        assert test.interval == pytest.approx(tuple(expected.confidence_interval()))
        std = np.sqrt((first.var(ddof=1) + second.var(ddof=1)) / 2)
        assert test.cohens_d == pytest.approx((first.mean() - second.mean()) / std)
    expected_p = multipletests([test.p for test in tests], method="holm")[1]
    assert [test.corrected_p for test in tests] == pytest.approx(expected_p)


def test_paired_measure_gets_the_paired_t_test():
    values = np.random.default_rng(0).normal(size=16) + np.tile(10 * np.arange(8), 2)
    covariates, labels = list(map(SubjectCovariates, "abcdefgh" * 2)), ["pre"] * 8 + ["post"] * 8
    (result,) = compare_values(values[:, None], covariates, labels, size=values)
    assert result.measure_tests[0].p == pytest.approx(
        stats.ttest_rel(values[8:], values[:8]).pvalue
    )


def test_global_effect_size_is_that_of_a_procrustes_anova():
    values = np.random.default_rng(0).normal(size=(20, 30)) + (np.arange(20) < 8)[:, None]
    covariates = [SubjectCovariates(str(n)) for n in range(20)]
    (result,) = compare_values(values, covariates, ["b"] * 8 + ["a"] * 12)
    within = sum(((part - part.mean(0)) ** 2).sum() for part in (values[:8], values[8:]))
    form, difference = result.global_tests[1], values[:8].mean(0) - values[8:].mean(0)
    assert form.r_squared == pytest.approx(1 - within / ((values - values.mean(0)) ** 2).sum())
    assert form.estimate == pytest.approx(np.sqrt((difference**2).mean()))
    assert form.p < 0.002


def test_difference_of_size_alone_is_one_of_form_and_not_of_shape():
    rng, covariates = np.random.default_rng(0), [SubjectCovariates(str(n)) for n in range(20)]
    values = np.linspace(-50, 50, 30) + rng.normal(size=(20, 30))
    values[:8] *= 1.2
    (result,) = compare_values(values, covariates, ["b"] * 8 + ["a"] * 12)
    shape, form = result.global_tests
    assert (shape.outcome, form.outcome) == ("shape", "form")
    assert form.p < 0.002 < 0.1 < shape.p


def test_copies_of_each_visit_change_no_statistic():
    rng = np.random.default_rng(0)
    values, doses = rng.normal(size=(12, 6)), rng.normal(size=12)
    columns = {"child": np.arange(12), "group": np.array(["a", "b"] * 6), "dose": doses}
    results = []
    for indices in (np.arange(12), np.repeat(np.arange(12), rng.integers(1, 6, 12))):
        table = {name: cells[indices] for name, cells in columns.items()}
        results.append(analyze_table(values[indices], table, predictors=["dose"]))
    for kind in ("comparisons", "regressions"):
        (single,), (repeated,) = (getattr(result, kind) for result in results)
        np.testing.assert_allclose(repeated.p, single.p, atol=1e-3)
        for first, second in zip(
            *((*e.global_tests, *e.measure_tests) for e in (single, repeated)), strict=True
        ):
            assert (second.p, second.estimate) == pytest.approx((first.p, first.estimate))
    for single, repeated in zip(*(result.group_means for result in results), strict=True):
        np.testing.assert_allclose(repeated.shape_mm, single.shape_mm)


def test_regression_recovers_a_slope_and_adjustment_removes_a_confounded_difference():
    rng = np.random.default_rng(0)
    weights_g = rng.normal(3000, 400, 30) + 700 * (np.arange(30) < 15)
    values = rng.normal(0, 0.2, (30, 8)) + np.outer(weights_g, [0.004] * 4 + [0] * 4)
    columns = {"group": ["b"] * 15 + ["a"] * 15, "Weight (g)": [f"{w:.1f}" for w in weights_g]}
    columns["Weight (g)"][3] = "NA"
    plain = analyze_table(values, columns, predictors=["weight (g)"])
    (regression,) = plain.regressions
    assert regression.trend.slope_mm[:, 2] == pytest.approx([0.004] * 4 + [0] * 4, abs=3e-4)
    assert regression.trend.predict_shape_mm(3000)[0, 2] == pytest.approx(12, abs=0.2)
    assert (regression.p <= 0.05).tolist() == [True] * 4 + [False] * 4
    assert regression.method.startswith("29 people, not adjusted.")
    (adjusted,) = analyze_table(values, columns, adjust=["weight (g)"]).comparisons
    assert plain.comparisons[0].global_tests[1].p < 0.01 < adjusted.global_tests[1].p
    assert "adjusted for weight (g)" in adjusted.method


def test_empty_column_of_an_adjustment_is_named():
    columns = {"group": "ab" * 4, "site": [""] * 8}
    (comparison,) = analyze_table(np.eye(8), columns, adjust=["site"]).comparisons
    assert comparison.method == "Not tested: its scans have no value of site to adjust for."


def test_age_is_regressed_within_people_who_all_have_the_same_visits():
    rng, ages_months = np.random.default_rng(0), np.tile([6, 12], 8)
    values = np.repeat(rng.normal(0, 20, (8, 3)), 2, 0) + 0.5 * ages_months[:, None]
    columns = {"child": np.repeat(np.arange(8), 2), "Age": [f"{age} mo" for age in ages_months]}
    statistics = analyze_table(values + rng.normal(0, 0.1, (16, 3)), columns, predictors=["age"])
    (regression,) = statistics.regressions
    assert regression.predictor == "age_months"
    assert regression.method == "8 people, each against their own visits, not adjusted."
    assert regression.outwards_mm == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("settings", [{"compare": "Sex"}, {"predictors": ["sex"]}])
def test_sex_under_test_is_not_adjusted_for_itself(settings):
    values = np.random.default_rng(0).normal(0, 0.1, (12, 3)) + (np.arange(12) < 6)[:, None]
    (comparison,) = analyze_table(values, {"Sex": "M" * 6 + "F" * 6}, **settings).comparisons
    assert comparison.method == "6 people against 6, not adjusted."
    assert comparison.measure_tests[0].estimate == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        ([1] * 8, "all scans have the same value"),
        ([0] * 7 + [1], "one person alone would determine the slope"),
        ([1, 2, 3] + [""] * 5, "at least 4 people"),
        ("abcdefgh", "no two of its values have 3 people"),
        ([""] * 8, "at least 4 people"),
    ],
)
def test_predictor_that_determines_no_slope_is_not_tested(cells, reason):
    (regression,) = analyze_table(np.eye(8), {"x": cells}, predictors=["x"]).regressions
    assert regression.trend is None
    assert reason in regression.method


@pytest.mark.parametrize(
    ("column", "cells", "message"),
    [
        ("y", [1, 2, 3, 4], "have no column 'y'"),
        ("x", [1, 2, 3, "4 kg"], "'4 kg' under 'x' is not a number"),
        ("x", [900, 950, "1,200", 980], "'1,200' under 'x' is ambiguous"),
    ],
)
def test_unusable_column_is_refused(column, cells, message):
    with pytest.raises(InputError, match=message):
        analyze_table(np.eye(4), {"x": cells}, adjust=[column])
