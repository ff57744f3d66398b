"""Compares scans with a model that they are not part of."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from cranioshape.covariates.schema import SubjectCovariates
from cranioshape.schema.flags import FlagCode
from cranioshape.shape_model.alignment import Alignment
from cranioshape.shape_model.classifier import Prediction
from cranioshape.shape_model.normative_model import compute_deviation
from cranioshape.shape_model.norms import ScanKind
from cranioshape.shape_model.patches import PatchSpace
from cranioshape.shape_model.reference import ClassifierSource, Reference
from cranioshape.shape_model.scan_analysis import ScanAnalysis, get_trusted_mask
from cranioshape.shape_model.scan_result import ScanResult
from cranioshape.shape_model.study import Study
from cranioshape.trace.fit import Fit
from cranioshape.trace.template import Region


def narrow_to_shown_region(analysis: ScanAnalysis, study: Study) -> ScanAnalysis:
    """Make a scan of only the cranium or the face usable for a score against a whole head."""
    flag = analysis.flag
    if (
        flag
        and flag.code is FlagCode.LOW_COVERAGE
        and flag.detail
        and study.analysis.region == Region.WHOLE
    ):
        return replace(analysis, flag=None, partial_region=Region(flag.detail))
    return analysis


def predict_group(
    aligned_mm: np.ndarray,
    observed_mask: np.ndarray,
    covariates: SubjectCovariates,
    kind: ScanKind,
    classifiers: ClassifierSource,
    space: PatchSpace,
) -> Prediction | None:
    if (classifier := classifiers.get_classifier(kind)) is None:
        return None
    offsets_mm = space.compute_offsets_mm(aligned_mm)
    return classifier.predict_group(offsets_mm, observed_mask, covariates.age_days, space)


def score_analysis(
    analysis: ScanAnalysis, fit: Fit, reference: Reference, target_mm: np.ndarray
) -> ScanResult:
    """Align the usable `analysis` to `target_mm`, and compare it with `reference`."""
    assert analysis.summary, "a usable scan has a fit"
    study, model, space = reference.study, reference.model, reference.space
    covariates, region = analysis.covariates, analysis.partial_region
    alignment = Alignment.from_summary(analysis.summary, study)
    alignment = alignment.register_to(fit, target_mm, study.analysis.keep_size)
    aligned_mm = alignment.transform_fit(fit)
    kind = ScanKind.from_covariates(covariates, region or Region.WHOLE)
    mask = get_trusted_mask(fit, analysis.record) & study.template.regions[kind.region]
    mask = mask[alignment.vertex_indices]

    outwards_mm = model.compute_normal_offsets_mm(aligned_mm)
    is_member = covariates.is_identified and covariates.subject_id in model.children
    deviation = compute_deviation(
        outwards_mm,
        mask,
        covariates,
        reference.norms.get_norm(kind),
        space,
        is_partial=bool(region),
        is_member=is_member or reference.norms.has_scan(outwards_mm),
    )
    scores, remarks = model.project_shape(aligned_mm), []
    if region:
        scores = scores[:0]  # a mode spans the whole head
        remarks.append(f"on the {region} alone")
        deviation = replace(
            deviation,
            outwards_mm=np.where(mask, deviation.outwards_mm, np.nan),
            outwards_sd=np.where(mask, deviation.outwards_sd, np.nan),
        )
    prediction = None
    if reference.classifiers:
        prediction = predict_group(aligned_mm, mask, covariates, kind, reference.classifiers, space)
        if not prediction:
            remarks.append("the groups do not cover this age or this part, so none is predicted")
    if analysis.record.fitter_id != study.fitter_id:
        remarks.append("the model's fits are another release's")
    deviation = replace(deviation, description="; ".join([deviation.description, *remarks]))
    return ScanResult(analysis, alignment, scores, deviation, prediction=prediction)


def score_analyses(
    analyses: Sequence[ScanAnalysis], fits: Mapping[str, Fit], reference: Reference
) -> dict[str, ScanResult]:
    mean_mm = reference.model.mean_mm
    return {a.name: score_analysis(a, fits[a.name], reference, mean_mm) for a in analyses}
