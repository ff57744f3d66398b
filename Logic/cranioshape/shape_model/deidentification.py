"""Reduces a model to sums over many people, from which no one person's shape can be rebuilt.

Every exported shape is a weighted sum of the scans. A person's leverage among all those weights
says how nearly any combination of the shapes isolates that person: at 1 it does so exactly.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from cranioshape.covariates.schema import SubjectCovariates
from cranioshape.schema.errors import InputError
from cranioshape.schema.settings import DAYS_PER_UNIT
from cranioshape.shape_model.classifier import Classifier
from cranioshape.shape_model.classifier_training import ClassifierTrainer, LabelledScans
from cranioshape.shape_model.covariance import BasisSelector
from cranioshape.shape_model.growth import compute_orthonormal_basis
from cranioshape.shape_model.norms import Norm, NormEstimator, ScanKind, select_regressors
from cranioshape.shape_model.patches import PatchSpace
from cranioshape.shape_model.pca import PcaModel, build_pca_model
from cranioshape.shape_model.reference import create_patch_space
from cranioshape.shape_model.study import Study

MIN_SUBJECT_COUNT = 5
MAX_LEVERAGE = 0.75
"""Half of a person's difference from the others then remains in any reconstruction."""
_SUBJECTS_PER_MODE, _MAX_MODE_COUNT = 3, 30
# Without a few people, a model's first modes still lie within this many of its present ones.
_SEARCHED_MODE_COUNT = 100
_COVARIATE_KINDS = [ScanKind(age, sex) for age, sex in product((False, True), repeat=2)]

type _Weights = tuple[np.ndarray, np.ndarray]
"""The (N,) names of scans, and their (N, M) weights in M shapes."""


@dataclass(frozen=True)
class ExportedModel:
    model: PcaModel
    """With its first modes, and no subject."""
    norms: Mapping[ScanKind, Norm]
    classifiers: Mapping[ScanKind, Classifier]

    def get_norm(self, kind: ScanKind) -> Norm:
        return self.norms[kind]

    def has_scan(self, outwards_mm: np.ndarray) -> bool:
        return False

    def get_classifier(self, kind: ScanKind) -> Classifier | None:
        return self.classifiers.get(kind)


@dataclass(frozen=True)
class Omissions:
    """What an export lacks of its model. This identifies people, so it is not exported."""

    scan_names: list[str]
    """Scans that the export would have revealed."""
    labels: list[str]
    """Groups with too few people."""


def _select_scans(model: PcaModel, scan_mask: np.ndarray) -> PcaModel:
    if scan_mask.all():
        return model
    shapes_mm = np.array([model.head_mm(scores).vertices for scores in model.scores[scan_mask]])
    columns = (model.children[scan_mask], model.ages_days[scan_mask], model.sexes[scan_mask])
    covariates = [SubjectCovariates(*each) for each in zip(*columns, strict=True)]
    return build_pca_model(shapes_mm, model.triangles, list(model.names[scan_mask]), covariates)


def _compute_other_modes(
    model: PcaModel, labelled: LabelledScans, held_out_ids: Collection[str] = ()
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the modes about their groups' means of the scans that are outside `model`.

    Returns:
        The (N,) names of those scans, their (N, M) weights, and the (M, K) modes.
    """
    is_used = ~np.isin(labelled.names, model.names)
    is_used &= ~np.isin(labelled.subject_ids, list(held_out_ids))
    indicators, offsets_mm = labelled.indicators[is_used], labelled.offsets_mm[is_used]
    residuals_mm = offsets_mm - indicators @ np.linalg.pinv(indicators) @ offsets_mm
    weights, _, modes = np.linalg.svd(residuals_mm, full_matrices=False)
    return labelled.names[is_used], weights, modes


def _find_most_exposed(
    model: PcaModel, labelled: LabelledScans | None, mode_weights: Sequence[_Weights] = ()
) -> tuple[str, float]:
    """Return the person with the highest leverage in all means and in some modes, and that."""
    subject_ids, blocks = dict(zip(model.names, model.children, strict=True)), list(mode_weights)
    for kind in _COVARIATE_KINDS:
        _, scan_mask, regressors = select_regressors(model, kind)
        blocks.append((model.names[scan_mask], regressors))
    if labelled:
        subject_ids |= zip(labelled.names, labelled.subject_ids, strict=True)
        ages = [] if labelled.log_ages is None else [labelled.log_ages]
        regressors = np.column_stack([labelled.indicators, *ages])
        blocks.append((labelled.names, labelled.weights[:, None] * regressors))
    row_indices, columns = {name: index for index, name in enumerate(subject_ids)}, []
    for names, block in blocks:
        columns.append(np.zeros((len(subject_ids), block.shape[1])))
        columns[-1][[row_indices[name] for name in names]] = block
    basis, row_ids = (
        compute_orthonormal_basis(np.hstack(columns)),
        np.array([*subject_ids.values()]),
    )
    leverages = {
        str(each): float(np.linalg.norm(basis[row_ids == each], 2) ** 2)
        for each in np.unique(row_ids)
    }
    return max(leverages.items(), key=lambda item: item[1])


def _remove_exposed_subjects(
    model: PcaModel, labelled: LabelledScans | None, removed_ids: Collection[str] = ()
) -> tuple[PcaModel, LabelledScans | None]:
    """Leave out people whom even the means would reveal, such as the only one without an age."""
    is_kept = ~np.isin(model.children, list(removed_ids))
    if (count := len(set(model.children[is_kept]))) < MIN_SUBJECT_COUNT:
        cause = " whom an export would not reveal" if removed_ids else ""
        raise InputError(
            f"has {count} people{cause}; an export needs at least {MIN_SUBJECT_COUNT}, or its "
            "mean would resemble each of them"
        )
    if labelled:
        is_labelled = ~np.isin(labelled.subject_ids, list(removed_ids))
        labelled = labelled.select_scans(is_labelled, MIN_SUBJECT_COUNT)
    kept_model = _select_scans(model, is_kept)
    subject_id, leverage = _find_most_exposed(kept_model, labelled)
    if leverage > MAX_LEVERAGE:
        return _remove_exposed_subjects(model, labelled, [*removed_ids, subject_id])
    return kept_model, labelled


def _count_safe_modes(model: PcaModel, labelled: LabelledScans | None) -> tuple[int, int]:
    """Return how many of the model's modes may be exported, and then of `_compute_other_modes`."""
    accepted: list[_Weights] = []

    def add_modes(names: np.ndarray, weights: np.ndarray, subject_count: int) -> int:
        count = min(subject_count // _SUBJECTS_PER_MODE, _MAX_MODE_COUNT, weights.shape[1])
        while count and (
            _find_most_exposed(model, labelled, [*accepted, (names, weights[:, :count])])[1]
            > MAX_LEVERAGE
        ):
            count -= 1
        accepted.append((names, weights[:, :count]))
        return count

    mode_count = add_modes(model.names, model.scores, len(set(model.children)))
    if not labelled:
        return mode_count, 0
    names, weights, _ = _compute_other_modes(model, labelled)
    other_ids = set(labelled.subject_ids[np.isin(labelled.names, names)])
    return mode_count, add_modes(names, weights, len(other_ids))


def _create_basis_selector(
    model: PcaModel,
    space: PatchSpace,
    mode_count: int,
    labelled: LabelledScans | None = None,
    other_mode_count: int = 0,
) -> BasisSelector:
    """Its basis spans the modes that would be exported if the held-out people were absent."""
    mode_offsets = space.patches.average_values(model.compute_mode_offsets()[:_SEARCHED_MODE_COUNT])

    def select_basis(held_out_ids: Collection[str], mask: np.ndarray) -> np.ndarray:
        scores_mm = (model.scores * model.std_mm)[~np.isin(model.children, list(held_out_ids))]
        scores_mm = (scores_mm - scores_mm.mean(0))[:, :_SEARCHED_MODE_COUNT]
        axes = np.linalg.svd(scores_mm, full_matrices=False)[2]
        modes = axes[:mode_count] @ mode_offsets
        if labelled:
            other_modes = _compute_other_modes(model, labelled, held_out_ids)[2]
            modes = np.r_[modes, other_modes[:other_mode_count]]
        return np.linalg.qr((mask * space.split_size(modes, mask)[0]).T)[0].T

    return select_basis


def _round_age_range(range_days: tuple[float, float]) -> tuple[float, float]:
    """Widen to whole months, as the ends derive from two people's ages."""
    low_months, high_months = np.divide(range_days, DAYS_PER_UNIT["months"])
    low_days, high_days = (
        DAYS_PER_UNIT["months"] * np.r_[np.floor(low_months), np.ceil(high_months)]
    )
    return float(low_days), float(high_days)


def _deidentify_norm(norm: Norm, space: PatchSpace) -> Norm:
    patches = space.patches
    return replace(
        norm,
        age_range_days=_round_age_range(norm.age_range_days),
        # At full resolution, the variance would trace the features of the most unusual face.
        variances_mm2=patches.interpolate_values(patches.average_values(norm.variances_mm2)),
        departures=norm.departures and replace(norm.departures, held_out=None),
    )


def _deidentify_classifier(classifier: Classifier) -> Classifier:
    return replace(
        classifier,
        age_range_days=_round_age_range(classifier.age_range_days),
        departures=replace(classifier.departures, held_out=None),
    )


def select_exported_subjects(
    full_model: PcaModel, all_labelled: LabelledScans | None
) -> tuple[PcaModel, LabelledScans | None, Omissions]:
    """Return the model and the classifier's scans without the people whom means would reveal.

    Raises:
        InputError: Too few people remain.
    """
    model, labelled = _remove_exposed_subjects(full_model, all_labelled)
    names, labels = set(full_model.names) - set(model.names), []
    if all_labelled:
        kept_labels = labelled.labels if labelled else ()
        kept_names = set(labelled.names) if labelled else set()
        labels = [label for label in all_labelled.labels if label not in kept_labels]
        scan_labels = np.array(all_labelled.labels)[all_labelled.group_indices]
        names |= set(all_labelled.names[np.isin(scan_labels, kept_labels)]) - kept_names
    return model, labelled, Omissions(sorted(map(str, names)), labels)


def deidentify_model(
    study: Study, model: PcaModel, labelled: LabelledScans | None
) -> ExportedModel:
    """Return what may be published of the results of `select_exported_subjects`.

    Args:
        labelled: With offsets in the patch space of `study` and `model`.
    """
    mode_count, other_mode_count = _count_safe_modes(model, labelled)
    space = create_patch_space(study, model)
    kinds = [k._replace(region=region) for k in _COVARIATE_KINDS for region in study.region_masks]
    select_basis = _create_basis_selector(model, space, mode_count)
    estimator = NormEstimator(model, space, study.region_masks, select_basis)
    norms = {kind: _deidentify_norm(estimator.get_norm(kind), space) for kind in kinds}
    classifiers = {}
    if labelled:
        select_basis = _create_basis_selector(model, space, mode_count, labelled, other_mode_count)
        trainer = ClassifierTrainer(labelled, space, study.region_masks, select_basis)
        for kind in kinds:
            if classifier := trainer.get_classifier(kind):
                classifiers[kind] = _deidentify_classifier(classifier)
    truncated = PcaModel(
        mean_mm=model.mean_mm,
        triangles=model.triangles,
        modes=model.modes[:mode_count],
        std_mm=model.std_mm[:mode_count],
        names=np.zeros(0, str),
        scores=np.zeros((0, mode_count)),
        children=np.zeros(0, str),
        ages_days=np.zeros(0),
        sexes=np.zeros(0, str),
    )
    return ExportedModel(truncated, norms, classifiers)
