"""The group tests, the regressions and the group means of a cohort's aligned scans."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from cranioshape.covariates.schema import SubjectCovariates, normalize_text
from cranioshape.covariates.variables import Variable, find_covariate_role, parse_variable
from cranioshape.schema.measures import MEASURES
from cranioshape.schema.settings import Analysis
from cranioshape.shape_model.contrasts import MIN_SUBJECT_COUNT, Adjustments
from cranioshape.shape_model.groups import (
    GroupComparison,
    GroupMean,
    compare_groups,
    compute_group_mean,
    sort_groups,
)
from cranioshape.shape_model.pca import PcaModel
from cranioshape.shape_model.regression import Regression, regress_shape
from cranioshape.shape_model.scan_analysis import MEASURE_NAMES, get_trusted_mask
from cranioshape.shape_model.scan_result import ScanResult
from cranioshape.shape_model.shape_tests import Observations
from cranioshape.shape_model.study import Study
from cranioshape.trace.fit import Fit

CENTROID_SIZE = "centroid_size_mm"
_OUTCOME_NAMES = (CENTROID_SIZE, *MEASURE_NAMES)


@dataclass(frozen=True)
class CohortStatistics:
    comparisons: list[GroupComparison] = field(default_factory=list)
    """Of the groups, and then of the values of each predictor that is text."""
    regressions: list[Regression] = field(default_factory=list)
    group_means: list[GroupMean] = field(default_factory=list)


def _get_outcome(scan: ScanResult, name: str) -> float:
    """Return the measure of the head as it enters the model, which may be its mirror image."""
    summary = scan.analysis.summary
    assert summary, "only a fitted scan is aligned"
    if name == CENTROID_SIZE:
        return summary.centroid_size_mm if summary.unit.is_known else math.nan
    is_negated = summary.is_mirrored and name in MEASURES and MEASURES[name].is_signed
    return (-1 if is_negated else 1) * scan.analysis.measure_values.get(name, math.nan)


def collect_observations(
    scans: Sequence[ScanResult], fits: Mapping[str, Fit], model: PcaModel, study: Study
) -> Observations:
    """Gather the outcomes of `scans`, all of which are aligned."""
    shapes_mm = np.empty((len(scans), *model.mean_mm.shape), np.float32)
    outwards_mm, trusted_masks = (np.empty(shapes_mm.shape[:2], t) for t in (np.float32, bool))
    for index, scan in enumerate(scans):
        fit, alignment = fits[scan.name], scan.alignment
        assert alignment, "only aligned scans are tested"
        shapes_mm[index] = shape_mm = alignment.transform_fit(fit)
        outwards_mm[index] = model.compute_normal_offsets_mm(shape_mm)
        trusted_masks[index] = get_trusted_mask(fit, scan.analysis.record)[alignment.vertex_indices]
    measures = {name: np.array([_get_outcome(s, name) for s in scans]) for name in _OUTCOME_NAMES}
    measures = {name: values for name, values in measures.items() if np.isfinite(values).any()}
    return Observations(
        shapes_mm,
        outwards_mm,
        trusted_masks,
        study.particle_indices,
        measures,
        study.analysis.keep_size,
    )


def read_variables(
    names: Sequence[str],
    covariates: Sequence[SubjectCovariates],
    measures: Mapping[str, np.ndarray],
) -> list[Variable]:
    """Read columns of the covariates, or else measures. Raise `InputError` for any other name."""
    columns = {normalize_text(column) for each in covariates for column in each.row}
    variables = (
        Variable(name, measures.get(name, np.full(len(covariates), math.nan)))
        if name in _OUTCOME_NAMES and normalize_text(name) not in columns
        else parse_variable(name, covariates)
        for name in names
    )
    return list({normalize_text(variable.name): variable for variable in variables}.values())


def _select_adjustments(
    covariates: Sequence[SubjectCovariates], stated: Sequence[Variable], name: str, role: str
) -> Adjustments:
    """Return the adjustments for a test of the column `name`, which omit that column."""
    regressors = {
        variable.name: variable.build_regressors()
        for variable in stated
        if not variable.role and normalize_text(variable.name) != normalize_text(name)
    }
    required = [variable.role for variable in stated if variable.role]
    return Adjustments(covariates, regressors, required, omitted=role.partition(" ")[0])


def _label_values(variable: Variable, subject_ids: np.ndarray) -> np.ndarray:
    """Return the (S,) groups of a text predictor. A value that few people have is left out."""
    labels = {
        value: f"{variable.name}: {value}"
        for value in set(variable.values) - {""}
        if len(set(subject_ids[variable.values == value])) >= MIN_SUBJECT_COUNT
    }
    return np.array([labels.get(value, "") for value in variable.values])


def compute_statistics(
    observations: Observations,
    covariates: Sequence[SubjectCovariates],
    labels: np.ndarray,
    settings: Analysis,
) -> CohortStatistics:
    """Test the (S,) group `labels`, empty for none, and each of `settings.predictors`."""
    stated = read_variables(settings.adjust, covariates, observations.measures)
    predictors = read_variables(settings.predictors, covariates, observations.measures)
    group_column = settings.compare or "group"
    role = find_covariate_role(group_column, covariates)
    adjustments = _select_adjustments(covariates, stated, group_column, role)
    comparisons = compare_groups(observations, adjustments, labels, settings.reference)
    subject_ids, regressions = adjustments.subject_ids, []
    for predictor in predictors:
        name, count = predictor.name, len(predictors)
        adjustments = _select_adjustments(covariates, stated, name, predictor.role)
        if predictor.is_numeric:
            regressions.append(
                regress_shape(observations, adjustments, name, predictor.values, count)
            )
        elif found := compare_groups(
            observations, adjustments, _label_values(predictor, subject_ids), None, count
        ):
            comparisons += found
        else:
            reason = f"no two of its values have {MIN_SUBJECT_COUNT} people each"
            regressions.append(Regression(name, method=f"Not tested: {reason}."))
    group_means = [
        compute_group_mean(observations, subject_ids, label, labels == label)
        for label in sort_groups(labels, settings.reference)
    ]
    return CohortStatistics(comparisons, regressions, group_means)
