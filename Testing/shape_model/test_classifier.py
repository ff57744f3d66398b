"""The classifier, the severities, the percentile and their export, on exact fits."""

from dataclasses import replace

import numpy as np
import pytest
from simulated_cohorts import (
    VERTICES_MM,
    build_cohort,
    create_analysis,
    create_fit,
    get_deformity_weights,
    sample_head_mm,
)

from cranioshape import InputError
from cranioshape.covariates.schema import SubjectCovariates
from cranioshape.shape_model import sign_flip
from cranioshape.shape_model.classifier import NO_GROUP
from cranioshape.shape_model.classifier_training import train_classifier
from cranioshape.shape_model.deidentification import deidentify_model, select_exported_subjects
from cranioshape.shape_model.discriminant import find_mirrored_scans
from cranioshape.shape_model.folds import split_by_subject
from cranioshape.shape_model.reference import Reference, create_patch_space, create_reference
from cranioshape.shape_model.scoring import score_analyses
from cranioshape.trace.template import Region

SUBJECT_COUNT = 10


@pytest.fixture(scope="module")
def cohort():
    """The group `sided` has its deformity on either side, and the table does not say which."""
    rng, heads_mm, table = np.random.default_rng(0), {}, {}
    for index in range(SUBJECT_COUNT):
        side = ("left", "right")[index % 2]
        for group, deformity in (("control", "control"), ("ridge", "ridge"), ("sided", side)):
            name, age_months = f"{group}_{index}", rng.uniform(3, 12)
            heads_mm[name] = sample_head_mm(rng, deformity, rng.uniform(0.8, 1.2), age_months)
            table[name] = {"group": group, "age_months": f"{age_months:.2f}"}
    table["control_0"]["age_months"] = ""
    heads_mm["unlabelled"] = sample_head_mm(rng, "ridge")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sign_flip, "DRAW_COUNT", 19)
        return *build_cohort(heads_mm, table, reference="control"), heads_mm


@pytest.fixture(scope="module")
def export(cohort):
    study, analysis, heads_mm = cohort
    # Norms for the cranium and the face would triple the time.
    study = replace(study)
    vars(study)["region_masks"] = {Region.WHOLE: study.region_masks[Region.WHOLE]}
    model, labelled, omissions = select_exported_subjects(analysis.model, analysis.labelled_scans)
    shapes_mm = [
        scan.alignment.transform_fit(create_fit(heads_mm[scan.name]))
        for scan in analysis.scans
        if scan.name in labelled.names
    ]
    labelled = labelled.convert_offsets(shapes_mm, study.patches, create_patch_space(study, model))
    return deidentify_model(study, model, labelled), omissions


@pytest.fixture(scope="module")
def full_reference(cohort):
    study, analysis, _ = cohort
    return create_reference(study, analysis.model, analysis.labelled_scans)


@pytest.fixture(scope="module", params=["model", "export"])
def reference(request, full_reference):
    if request.param == "model":
        return full_reference
    study, (exported, _) = full_reference.study, request.getfixturevalue("export")
    space = create_patch_space(study, exported.model)
    return Reference(study, exported.model, space, exported, exported)


def score_head(reference, head_mm, age_months=6.0, missing=False, region=None):
    analysis = create_analysis("new", SubjectCovariates("new", 30.4375 * age_months), region)
    return score_analyses([analysis], {"new": create_fit(head_mm, missing)}, reference)["new"]


def test_cross_validation_names_the_groups_and_an_unlabelled_scan(cohort):
    classifier, scans = cohort[1].classifier, {scan.name: scan for scan in cohort[1].scans}
    assert (classifier.labels, classifier.by_age) == (("control", "ridge", "sided"), True)
    assert classifier.confusion.sum(1).tolist() == [SUBJECT_COUNT] * 3
    is_correct = [n.startswith(scan.prediction.predicted_group) for n, scan in scans.items()]
    assert np.trace(classifier.confusion) == sum(is_correct) >= 28
    assert scans["unlabelled"].prediction.predicted_group == "ridge"


@pytest.mark.parametrize(
    ("deformity", "group"), [("ridge", "ridge"), ("left", "sided"), ("right", "sided")]
)
def test_local_deformity_is_named_ranked_and_mapped(reference, deformity, group):
    mild, severe = (
        score_head(reference, sample_head_mm(np.random.default_rng(1), deformity, severity))
        for severity in (1, 2.5)
    )
    for result in (mild, severe):
        assert result.prediction.predicted_group == group
        assert result.prediction.probabilities[group] > 0.7
        assert sum(result.prediction.probabilities.values()) == pytest.approx(1)
        assert result.deviation.percentiles[0] >= 85
    assert 3 < mild.prediction.severities_sd[group] < severe.prediction.severities_sd[group] / 1.5
    severity_map = severe.build_vertex_maps(create_fit(VERTICES_MM))["severity_sd"]
    assert get_deformity_weights(deformity)[np.nanargmax(severity_map)] > 0.3


def test_unseen_controls_are_ordinary(reference):
    rng = np.random.default_rng(2)
    ages_months = rng.uniform(4, 11, 12)
    results = [score_head(reference, sample_head_mm(rng, age_months=a), a) for a in ages_months]
    assert sum(result.prediction.predicted_group == "control" for result in results) >= 11
    severities_sd = [list(result.prediction.severities_sd.values()) for result in results]
    assert 0.4 < np.sqrt(np.mean(np.square(severities_sd))) < 1.8
    assert 20 < np.mean([result.deviation.percentiles[0] for result in results]) < 75


def test_deformity_of_no_group_is_said_to_be_so(reference):
    result = score_head(reference, sample_head_mm(np.random.default_rng(3), "occipital"))
    assert result.prediction.predicted_group == NO_GROUP
    assert result.deviation.percentiles[0] >= 85


def test_variable_patients_do_not_admit_a_deformity_to_the_baseline(cohort, full_reference):
    scans, space = cohort[1].labelled_scans, full_reference.space
    scans = scans.select_scans(scans.group_indices < 2, 3)
    noise_mm = np.random.default_rng(0).normal(0, 6, scans.offsets_mm.shape)
    noise_mm = space.patches.smooth_values(noise_mm, 20)
    scans = replace(scans, offsets_mm=scans.offsets_mm + scans.indicators[:, 1:] * noise_mm)
    classifier, _ = train_classifier(scans, space, scans.patch_mask, by_age=False)
    assert classifier.confusion[:, 0].tolist() == [SUBJECT_COUNT, 0]
    bump_mm = 5 * space.patches.average_values(get_deformity_weights("occipital"))
    offsets_mm = classifier.discriminant.means_mm[0] + bump_mm
    mask = np.ones(len(VERTICES_MM), bool)
    prediction = classifier.predict_group(offsets_mm, mask, np.nan, space)
    assert (prediction.likeliest_group, prediction.predicted_group) == ("control", NO_GROUP)


def test_part_that_a_scan_lacks_has_no_effect(full_reference):
    head_mm = sample_head_mm(np.random.default_rng(3), "occipital")
    result = score_head(full_reference, head_mm, missing=get_deformity_weights("occipital") > 0.005)
    assert result.prediction.predicted_group == "control"
    assert np.isnan(result.prediction.severity_maps_sd["ridge"]).any()

    head_mm, is_below = sample_head_mm(np.random.default_rng(4), "left"), VERTICES_MM[:, 2] < -2
    head_mm += ((-2 - VERTICES_MM[:, 2:]) / 40).clip(0, 1) ** 2 * (0, 6, -8)
    result = score_head(full_reference, head_mm, missing=is_below, region=Region.CRANIUM)
    assert result.prediction.predicted_group == "sided"


def test_age_that_no_group_has_gets_no_prediction(reference):
    result = score_head(reference, sample_head_mm(np.random.default_rng(5), age_months=60), 60)
    assert result.prediction is None
    assert "none is predicted" in result.deviation.description


def test_repeated_visits_do_not_inflate_the_accuracy(cohort, full_reference):
    """The groups are random, so only a classifier that saw a person could name them."""
    scans, space = cohort[1].labelled_scans, full_reference.space
    indices = np.repeat(np.flatnonzero(scans.group_indices == 0), 3)
    visits = replace(
        scans,
        labels=("even", "odd"),
        names=np.arange(len(indices)).astype(str),
        offsets_mm=scans.offsets_mm[indices],
        group_indices=np.repeat(np.arange(SUBJECT_COUNT) % 2, 3),
        subject_ids=scans.subject_ids[indices],
        has_side=scans.has_side[indices],
    )
    classifier, _ = train_classifier(visits, space, scans.patch_mask, by_age=False)
    assert classifier.confusion.sum() == pytest.approx(SUBJECT_COUNT)
    assert np.trace(classifier.confusion) <= 7


def test_unstated_sides_follow_a_stated_one(cohort, full_reference):
    scans = cohort[1].labelled_scans
    is_left = np.isin(scans.names, [f"sided_{index}" for index in range(0, SUBJECT_COUNT, 2)])
    is_sided = scans.group_indices == 2
    for is_kept in (is_left, is_sided & ~is_left):
        has_side = np.arange(len(is_kept)) == is_kept.argmax()
        arguments = (scans.offsets_mm, scans.group_indices, scans.weights, has_side)
        is_mirrored = find_mirrored_scans(*arguments, scans.patch_mask, full_reference.space)
        np.testing.assert_array_equal(is_mirrored[is_sided], ~is_kept[is_sided])


def test_baseline_with_too_few_people_gives_no_classifier(cohort):
    scans = cohort[1].labelled_scans
    is_kept = (scans.group_indices > 0) | np.isin(scans.names, ["control_1", "control_2"])
    assert scans.select_scans(is_kept, 2).labels == scans.labels
    assert scans.select_scans(is_kept, 3) is None


def test_size_is_no_evidence_if_the_groups_differ_in_age(cohort, full_reference):
    scans, space = cohort[1].labelled_scans, full_reference.space
    scans = scans.select_scans(scans.group_indices < 2, 3)
    is_young, shrinking_mm = scans.group_indices == 1, -0.2 * space.similarity_offsets[:, -1]
    scans = replace(
        scans,
        offsets_mm=scans.offsets_mm + np.outer(is_young, shrinking_mm),
        ages_days=np.where(is_young, 60.0, 400.0) + np.arange(len(is_young)),
    )
    assert (scans.is_age_confounded, scans.log_ages) == (True, None)
    classifier, _ = train_classifier(scans, space, scans.patch_mask, by_age=False)
    offsets_mm = space.compute_offsets_mm(space.mean_mm.vertices) + shrinking_mm
    mask = np.ones(len(VERTICES_MM), bool)
    assert classifier.predict_group(offsets_mm, mask, 60, space) is None
    assert classifier.predict_group(offsets_mm, mask, np.nan, space).predicted_group == "control"


def test_folds_keep_a_person_together_and_divide_each_group():
    subject_ids, groups = np.array(list("aabbccddeeff")), np.array([0, 0, 1, 1] * 3)
    for fold in split_by_subject(subject_ids, 3, groups):
        assert not set(subject_ids[fold]) & set(subject_ids[~fold])
        assert sorted(groups[fold]) == [0, 0, 1, 1]


def test_export_leaves_out_the_only_person_without_an_age(export):
    exported, omissions = export
    assert omissions.scan_names == ["control_0"]
    assert {norm.subject_count for norm in exported.norms.values()} == {SUBJECT_COUNT - 1}


def test_no_subject_lies_in_the_span_of_an_export(cohort, export, full_reference):
    scans, (exported, _) = cohort[1].labelled_scans, export
    assert 1 <= len(exported.model.std_mm) <= SUBJECT_COUNT // 3
    space = full_reference.space
    origin_mm = space.compute_offsets_mm(exported.model.mean_mm)
    rows = [origin_mm[None], space.patches.average_values(exported.model.compute_mode_offsets())]
    for norm in exported.norms.values():
        rows += [space.patches.average_values(norm.coefficients_mm), norm.covariance.factors_mm]
    for classifier in exported.classifiers.values():
        each = classifier.discriminant
        rows += [each.means_mm, each.age_slopes_mm[None], each.covariance.factors_mm]
    span = np.r_[np.concatenate(rows), space.similarity_offsets.T].T
    span /= np.linalg.norm(span, axis=0) + 1e-9
    rng, projection = np.random.default_rng(6), span @ np.linalg.pinv(span, 1e-3)
    unseen_mm = np.array([space.compute_offsets_mm(sample_head_mm(rng)) for _ in range(5)])
    own_errors_mm, unseen_errors_mm = (
        np.linalg.norm(offsets_mm - offsets_mm @ projection, axis=1)
        for offsets_mm in (scans.offsets_mm, unseen_mm)
    )
    assert own_errors_mm.min() > 0.1 * np.median(unseen_errors_mm)


def test_export_of_four_people_is_refused():
    rng = np.random.default_rng(0)
    _, cohort = build_cohort({name: sample_head_mm(rng) for name in "abcd"}, {})
    with pytest.raises(InputError, match="has 4 people; an export needs at least 5"):
        select_exported_subjects(cohort.model, None)
