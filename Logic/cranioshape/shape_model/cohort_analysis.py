"""From the analyses of single scans to a shape model, its statistics and its classifier."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from cranioshape.covariates.schema import get_group_labels, normalize_text, parse_covariates
from cranioshape.schema.errors import InputError
from cranioshape.schema.flags import Flag, FlagCode
from cranioshape.shape_model.alignment import Alignment
from cranioshape.shape_model.classifier import Classifier
from cranioshape.shape_model.classifier_training import (
    MIN_GROUP_SUBJECT_COUNT,
    ClassifierTrainer,
    LabelledScans,
)
from cranioshape.shape_model.cohort_statistics import (
    CohortStatistics,
    collect_observations,
    compute_statistics,
    read_variables,
)
from cranioshape.shape_model.groups import rate_baseline, sort_groups
from cranioshape.shape_model.norms import ScanKind
from cranioshape.shape_model.patches import PatchSpace
from cranioshape.shape_model.pca import PcaModel, build_pca_model, compute_procrustes_mean
from cranioshape.shape_model.quality import ModelQuality, compute_model_quality
from cranioshape.shape_model.reference import create_reference
from cranioshape.shape_model.scan_analysis import ScanAnalysis
from cranioshape.shape_model.scan_result import ScanResult
from cranioshape.shape_model.scoring import predict_group, score_analysis
from cranioshape.shape_model.shape_tests import Observations
from cranioshape.shape_model.study import Study
from cranioshape.trace.fit import Fit

_log = logging.getLogger("cranioshape")
# Relative to the size of a scan. It allows for coordinates that are rounded to 0.001 mm.
_MOMENT_TOLERANCE = 2e-6


@dataclass(frozen=True)
class Grouping:
    labels: dict[str, str]
    """The group of each subject that has one."""
    reference_names: set[str]
    """The subjects that define the model. The others are scored."""


@dataclass(frozen=True)
class CohortAnalysis:
    scans: list[ScanResult]
    group_labels: dict[str, str]
    model: PcaModel | None = None
    """None if every reference subject is flagged or excluded."""
    quality: list[ModelQuality] = field(default_factory=list)
    statistics: CohortStatistics = field(default_factory=CohortStatistics)
    labelled_scans: LabelledScans | None = None
    """None unless the baseline and another group have enough people for a classifier."""
    classifier: Classifier | None = None


def resolve_groups(study: Study, names: Collection[str]) -> Grouping:
    """Raise `InputError` if `study.analysis` names a subject, column or group that is absent."""
    settings = study.analysis
    if unknown_names := [name for name in settings.exclude if name not in names]:
        raise InputError(f"there is no subject '{unknown_names[0]}' to leave out")
    if columns := (*settings.predictors, *settings.adjust):
        read_variables(columns, list(parse_covariates(names, study.covariates).values()), {})
    labels = get_group_labels(study.covariates, settings.compare)
    if settings.reference is None:
        return Grouping(labels, set(names))
    # Controls may define the model while another column, such as the visit, is compared.
    memberships = [*labels.items(), *get_group_labels(study.covariates, None).items()]
    reference = normalize_text(settings.reference)
    if members := {name for name, label in memberships if normalize_text(label) == reference}:
        return Grouping(labels, members)
    known = ", ".join(sorted({label for _, label in memberships}))
    raise InputError(
        f"no subject is in the group '{settings.reference}' "
        f"({known or 'the covariates name no groups'})"
    )


def flag_duplicates(analyses: Iterable[ScanAnalysis]) -> list[ScanAnalysis]:
    """Flag copies of a usable scan, which would double its weight in every statistic."""
    names_by_key: dict[str, str] = {}

    def flag_duplicate(analysis: ScanAnalysis) -> ScanAnalysis:
        if analysis.is_usable:
            first_name = names_by_key.setdefault(analysis.record.key, analysis.name)
            if first_name != analysis.name:
                return replace(analysis, flag=Flag(FlagCode.DUPLICATE, detail=first_name))
        return analysis

    return list(map(flag_duplicate, analyses))


def group_equal_surfaces(analyses: Iterable[ScanAnalysis]) -> list[list[str]]:
    """Return the names of usable scans that hold the same surface, as a PLY and its STL do."""
    records = {a.name: a.record for a in analyses if a.is_usable and a.record.surface_moments}
    moments = np.array([record.surface_moments for record in records.values()])
    groups: dict[int, list[str]] = {}
    for name, each in zip(records, moments, strict=True):
        is_equal = np.abs(moments - each).max(1) <= _MOMENT_TOLERANCE * each[0]
        groups.setdefault(int(is_equal.argmax()), []).append(name)
    return [names for names in groups.values() if len(names) > 1]


def merge_equal_subjects(analyses: Sequence[ScanAnalysis]) -> list[ScanAnalysis]:
    """Give scans of the same surface one subject identifier, so that they count as one person."""
    subject_ids = {analysis.name: analysis.covariates.subject_id for analysis in analyses}
    for names in group_equal_surfaces(analyses):
        _log.warning("%s hold the same surface, so count as one person.", ", ".join(names))
        merged_ids, first_id = {subject_ids[name] for name in names}, subject_ids[names[0]]
        subject_ids = {
            n: first_id if each in merged_ids else each for n, each in subject_ids.items()
        }
    return [
        replace(a, covariates=replace(a.covariates, subject_id=subject_ids[a.name]))
        for a in analyses
    ]


def _build_model(
    members: Sequence[ScanAnalysis], fits: Mapping[str, Fit], study: Study
) -> tuple[PcaModel, np.ndarray, dict[str, ScanResult]]:
    """Return the model, the Procrustes mean that `members` are aligned to, and their results."""
    template_mm, keep_size = study.region_mesh_mm, study.analysis.keep_size
    alignments = {a.name: Alignment.from_summary(a.summary, study) for a in members if a.summary}
    shapes_mm = np.empty((len(members), *template_mm.vertices.shape), np.float32)

    def align_members(target_mm: np.ndarray) -> None:
        for index, (name, alignment) in enumerate(alignments.items()):
            fit = fits[name]
            alignments[name] = alignment.register_to(fit, target_mm, keep_size)
            shapes_mm[index] = alignments[name].transform_fit(fit)

    # Aligned first, as float32 would be too coarse far from the origin.
    align_members(template_mm.vertices)
    mean_mm = compute_procrustes_mean(shapes_mm, template_mm.vertices, keep_size)
    align_members(mean_mm)
    covariates = [member.covariates for member in members]
    model = build_pca_model(shapes_mm, template_mm.triangles, list(alignments), covariates)
    results = {
        member.name: ScanResult(member, alignments[member.name], scores)
        for member, scores in zip(members, model.scores, strict=True)
    }
    return model, mean_mm, results


def _collect_labelled_scans(
    scans: Sequence[ScanResult],
    observations: Observations,
    labels: np.ndarray,
    reference: str | None,
    space: PatchSpace,
) -> LabelledScans | None:
    """Return those of `scans` that a classifier can learn from, or None if there are too few."""
    covariates = [scan.analysis.covariates for scan in scans]
    subject_ids, groups = (
        np.array([c.subject_id for c in covariates]),
        sort_groups(labels, reference),
    )
    is_baseline_named = bool(groups) and any(rate_baseline(groups[0], reference))
    if not is_baseline_named:
        groups.sort(key=lambda g: len(set(subject_ids[labels == g])) < MIN_GROUP_SUBJECT_COUNT)
    labelled = LabelledScans(
        labels=tuple(groups),
        patch_mask=np.ones(space.patches.count, bool),
        names=np.array([scan.name for scan in scans]),
        offsets_mm=np.array(list(map(space.compute_offsets_mm, observations.shapes_mm))),
        group_indices=np.array([groups.index(label) if label else -1 for label in labels]),
        subject_ids=subject_ids,
        ages_days=np.array([each.age_days for each in covariates], float),
        has_side=np.array([each.side in ("left", "right") for each in covariates]),
    ).select_scans(labels != "", MIN_GROUP_SUBJECT_COUNT)
    if labelled is None:
        return None
    if not is_baseline_named:
        _log.warning(
            "No group is named like a control, so severities are measured from '%s'. "
            "Give --reference to choose another.",
            groups[0],
        )
    is_shown = observations.select_shown_vertices(labels == label for label in labelled.labels)
    return replace(labelled, patch_mask=space.patches.select_observed(is_shown))


def _predict_groups(
    scans: Sequence[ScanResult],
    observations: Observations,
    trainer: ClassifierTrainer,
    space: PatchSpace,
) -> tuple[Classifier | None, dict[str, ScanResult]]:
    """Return the classifier for a complete scan, and `scans` with their predictions."""
    if (validation := trainer.cross_validate(ScanKind(has_age=True, has_sex=True))) is None:
        return None, {}
    classifier, predictions = validation
    held_out, results = dict(zip(trainer.scans.names, predictions, strict=True)), {}
    for scan, shape_mm, mask in zip(
        scans, observations.shapes_mm, observations.trusted_masks, strict=True
    ):
        covariates = scan.analysis.covariates
        prediction = held_out.get(scan.name) or predict_group(
            shape_mm, mask, covariates, ScanKind.from_covariates(covariates), trainer, space
        )
        results[scan.name] = replace(scan, prediction=prediction)
    return classifier, results


def analyze_cohort(
    analyses: Sequence[ScanAnalysis], fits: Mapping[str, Fit], study: Study, grouping: Grouping
) -> CohortAnalysis:
    """Model the usable reference subjects, score the other usable ones, and test the groups."""
    usable = [analysis for analysis in analyses if analysis.is_usable]
    members = [analysis for analysis in usable if analysis.name in grouping.reference_names]
    others = [analysis for analysis in usable if analysis.name not in grouping.reference_names]
    if not members:
        if not any(analysis.problem for analysis in analyses):
            raise InputError("every subject that could define the model is left out")
        return CohortAnalysis(list(map(ScanResult, analyses)), grouping.labels)

    model, mean_mm, results = _build_model(members, fits, study)
    reference, settings = create_reference(study, model), study.analysis
    results |= {a.name: score_analysis(a, fits[a.name], reference, mean_mm) for a in others}
    statistics, labelled, classifier = CohortStatistics(), None, None
    if grouping.labels or settings.predictors:
        aligned, space = [results[analysis.name] for analysis in usable], reference.space
        observations = collect_observations(aligned, fits, model, study)
        labels = np.array([grouping.labels.get(scan.name, "") for scan in aligned])
        covariates = [analysis.covariates for analysis in usable]
        statistics = compute_statistics(observations, covariates, labels, settings)
        labelled = _collect_labelled_scans(aligned, observations, labels, settings.reference, space)
        if labelled:
            trainer = ClassifierTrainer(labelled, space, study.region_masks)
            classifier, predicted = _predict_groups(aligned, observations, trainer, space)
            results |= predicted
    return CohortAnalysis(
        scans=[results.get(analysis.name) or ScanResult(analysis) for analysis in analyses],
        group_labels=grouping.labels,
        model=model,
        quality=compute_model_quality(model, study.particle_indices),
        statistics=statistics,
        labelled_scans=labelled,
        classifier=classifier,
    )
