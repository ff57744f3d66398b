"""A paragraph for a paper's methods, with this run's settings and its citations."""

from collections.abc import Iterator
from dataclasses import dataclass

import cranioshape
from cranioshape.schema.flags import Usage
from cranioshape.shape_model.classifier_training import MAX_FOLD_COUNT, LabelledScans
from cranioshape.shape_model.cohort_analysis import CohortAnalysis
from cranioshape.shape_model.cohort_statistics import CohortStatistics
from cranioshape.shape_model.outcome_tests import SIGNIFICANCE_LEVEL
from cranioshape.shape_model.scan_result import ScanResult
from cranioshape.shape_model.shape_tests import ShapeTests
from cranioshape.shape_model.sign_flip import DRAW_COUNT
from cranioshape.shape_model.study import Study

# By the key that the paragraph cites.
_REFERENCES = {
    "Bhandari et al. 2026": "Bhandari S, Khan N, Novotna A, et al. (2026). TRACE: Artifact-robust "
    "statistical shape modeling from imperfect surface scans. arXiv:2608.22131.",
    "Goodall 1991": "Goodall C (1991). Procrustes methods in the statistical analysis of shape. "
    "Journal of the Royal Statistical Society B 53: 285-339.",
    "Gower 1975": "Gower JC (1975). Generalized Procrustes analysis. Psychometrika 40: 33-51.",
    "Holm 1979": "Holm S (1979). A simple sequentially rejective multiple test procedure. "
    "Scandinavian Journal of Statistics 6: 65-70.",
    "Liu 1988": "Liu RY (1988). Bootstrap procedures under some non-i.i.d. models. "
    "The Annals of Statistics 16: 1696-1708.",
    "MacKinnon and White 1985": "MacKinnon JG, White H (1985). Some heteroskedasticity-consistent "
    "covariance matrix estimators with improved finite sample properties. "
    "Journal of Econometrics 29: 305-325.",
    "Nichols and Holmes 2002": "Nichols TE, Holmes AP (2002). Nonparametric permutation tests for "
    "functional neuroimaging: a primer with examples. Human Brain Mapping 15: 1-25.",
    "Seabold and Perktold 2010": "Seabold S, Perktold J (2010). Statsmodels: Econometric and "
    "statistical modeling with Python. Proceedings of the 9th Python in Science Conference.",
}


@dataclass(frozen=True)
class Methods:
    paragraph: str
    references: list[str]

    @property
    def text(self) -> str:
        return "\n".join([self.paragraph, "", *self.references, ""])


def _describe_scans(study: Study, scans: list[ScanResult]) -> Iterator[str]:
    used = [scan.analysis for scan in scans if scan.alignment]
    subject_count = len({each.covariates.subject_id for each in used})
    yield (
        f"{len(used)} scans of {subject_count} people were analysed with CranioShape "
        f"{cranioshape.__version__}."
    )
    if not any(each.covariates.is_identified for each in used):
        yield "No column identified the people, so each scan was taken to be of another person."
    if unused := [scan.analysis for scan in scans if not scan.alignment]:
        excluded_count = sum(each.is_excluded for each in unused)
        yield (
            f"Of {len(unused)} further scans, {len(unused) - excluded_count} failed the automatic "
            f"checks and {excluded_count} were excluded by the user."
        )
    template = "A custom template" if study.template.is_custom else "A head template"
    weights = (
        "weights trained for this study" if study.custom_weights_path else "pretrained weights"
    )
    network = f"TRACE (Bhandari et al. 2026; {study.backbone} backbone, {weights})"
    steps = [network] * study.uses_network + ["non-rigid surface registration"] * study.refine
    yield (
        f"{template} of {len(study.template.mesh_mm.vertices):,} vertices was fitted to each scan "
        f"by {' and then '.join(steps)}."
    )
    if reviewed_count := sum(bool(each.record.review_marks) for each in used):
        yield f"The user corrected or accepted {reviewed_count} of the fits."
    if mirrored_count := sum(bool(each.summary and each.summary.is_mirrored) for each in used):
        yield f"{mirrored_count} of the fits were mirrored, so that sides correspond."


def _describe_model(study: Study, scans: list[ScanResult]) -> Iterator[str]:
    settings = study.analysis
    region = "whole surface" if settings.region == "whole" else settings.region
    member_count = sum(scan.usage is Usage.MODELLED for scan in scans)
    members = f" of the group {settings.reference}" if settings.reference else ""
    yield (
        f"The {region} was aligned by generalized Procrustes analysis (Gower 1975), with size "
        f"{'kept' if settings.keep_size else 'removed'}, and principal components were computed "
        f"from {member_count} scans{members}."
    )
    yield f"Centroid size was taken over {len(study.particle_indices):,} evenly spread points."
    if any(scan.deviation and scan.deviation.percentiles for scan in scans):
        yield (
            "Every other scan was given the percentile of its departure from that group, a power "
            "mean of local matched-filter scores, among the group's cross-validated departures."
        )


def _describe_tests(statistics: CohortStatistics) -> Iterator[str]:
    named: list[tuple[str, ShapeTests]] = [
        (f"{each.group} against {each.baseline}", each) for each in statistics.comparisons
    ]
    named += [(f"the slope on {each.predictor}", each) for each in statistics.regressions]
    if not (tested := [(name, each) for name, each in named if each.global_tests]):
        return
    designs = (
        f"{name} ({each.global_tests[0].method.split('. ')[0].rstrip('.')})"
        for name, each in tested
    )
    yield f"Linear models tested {'; '.join(designs)}."
    yield (
        "Each person entered a test once, as the mean of their visits or as their change between "
        "visits."
    )
    yield (
        "The whole shape, scaled to one centroid size, was tested by Goodall's F (Goodall 1991) "
        "with a heteroscedasticity-consistent denominator, with partial R² as the effect size, and "
        "each vertex's normal displacement by the maximum t (Nichols and Holmes 2002), both "
        f"against {DRAW_COUNT:,} wild bootstrap draws (Liu 1988)."
    )
    if len(tested[0][1].global_tests) > 1:
        yield "Form, which retains size, was tested as shape was."
    if any(each.measure_tests for _, each in tested):
        yield (
            "Measures were tested in statsmodels (Seabold and Perktold 2010) by least squares with "
            "HC2 standard errors (MacKinnon and White 1985) and Satterthwaite's degrees of "
            "freedom, and corrected for their number (Holm 1979)."
        )
    yield (
        "P-values were multiplied by the number of comparisons of groups, or of predictors, and "
        f"the significance level was {SIGNIFICANCE_LEVEL}."
    )


def _describe_classifier(scans: LabelledScans, by_age: bool, patch_count: int) -> str:
    fold_count = min(MAX_FOLD_COUNT, len(set(scans.subject_ids)))
    return (
        f"The groups ({', '.join(scans.labels)}) were classified by regularized linear "
        f"discriminant analysis of the normal displacements of {patch_count} surface patches"
        f"{', adjusted for age' if by_age else ''}, with equal priors. Accuracy, and the standard "
        f"deviation of {scans.labels[0]} in which severity is given, came from {fold_count}-fold "
        "cross-validation by person."
    )


def describe_methods(study: Study, cohort: CohortAnalysis) -> Methods:
    sentences = [
        *_describe_scans(study, cohort.scans),
        *_describe_model(study, cohort.scans),
        *_describe_tests(cohort.statistics),
    ]
    if (classifier := cohort.classifier) and cohort.labelled_scans:
        patch_count = int(classifier.patch_mask.sum())
        sentences.append(
            _describe_classifier(cohort.labelled_scans, classifier.by_age, patch_count)
        )
    paragraph = " ".join(sentences)
    return Methods(paragraph, [text for key, text in _REFERENCES.items() if key in paragraph])
