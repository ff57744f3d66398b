"""What a `model` run will do, decided and validated before any scan is fitted."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from cranioshape.covariates.schema import parse_covariates
from cranioshape.io.files import get_stem, list_qualified_names, normalize_name
from cranioshape.jobs.adaptation import get_adapted_file_name
from cranioshape.jobs.cohort import Cohort, merge_scans
from cranioshape.jobs.covariates import add_covariates, load_covariates, log_notes, read_covariates
from cranioshape.jobs.fitting import ADAPTED_PREFIX, list_outdated_names
from cranioshape.jobs.review import apply_review
from cranioshape.networks.weights import load_arrays, load_network
from cranioshape.schema.errors import InputError, OutputError
from cranioshape.schema.notes import Note, NoteCode
from cranioshape.schema.settings import DEFAULT_BACKBONE, Analysis
from cranioshape.schema.shape_settings import ModelSettings
from cranioshape.shape_model.cohort_analysis import resolve_groups
from cranioshape.shape_model.scan_analysis import resolve_unit
from cranioshape.shape_model.study import Study, require_applicable_changes
from cranioshape.storage.fits import is_scan_available, read_fit
from cranioshape.storage.fitter_id import compute_fitter_id
from cranioshape.storage.model_directory import StoredModel, read_stored_model
from cranioshape.storage.record import read_record
from cranioshape.storage.template_files import attach_landmarks, read_template
from cranioshape.trace.head_template import load_head_template
from cranioshape.trace.network import Trace
from cranioshape.trace.template import Template

_log = logging.getLogger("cranioshape")
_MAX_LISTED_NAMES = 5


@dataclass(frozen=True)
class ModelPlan:
    stored: StoredModel
    study: Study
    cohort: Cohort
    pending_names: list[str]
    """The given subjects, and the stored ones that are to be fitted again."""
    adapt_steps: int
    reported_names: set[str]
    """Subjects for which this run changes nothing that could flag them."""


def _has_same_mesh(first: Template, second: Template) -> bool:
    return np.array_equal(first.mesh_mm.vertices, second.mesh_mm.vertices)


def _select_template(stored: Template, settings: ModelSettings) -> Template:
    landmarks_path = settings.template_landmarks or None
    keeps_landmarks = settings.template_landmarks is None
    if settings.template:
        template = read_template(settings.template, landmarks_path)
        return stored if keeps_landmarks and _has_same_mesh(template, stored) else template
    if settings.template is None and stored.is_custom:
        if keeps_landmarks:
            return stored
        return attach_landmarks(stored.mesh_mm, "the stored template", landmarks_path)
    if landmarks_path:
        raise InputError(f"{landmarks_path}: these landmarks need the template that they lie on")
    return load_head_template()


def _select_analysis(stored: Analysis, settings: ModelSettings, cohort: Cohort) -> Analysis:
    analysis = settings.analysis.apply_to(stored)
    if not analysis.exclude:
        return analysis
    # Excluding one of the added scans must not restore the subjects that were excluded earlier.
    restated_names = () if cohort.added_names else cohort.given_names
    retained_names = [name for name in stored.exclude if name not in restated_names]
    names = [n if n in cohort.records else cohort.new_names.get(n, n) for n in analysis.exclude]
    return replace(analysis, exclude=tuple(dict.fromkeys([*retained_names, *names])))


def _read_backbone(weights_path: Path) -> str:
    """Raise `WeightsError` now, and not at the first scan, unless the file holds a TRACE."""
    load_network(weights_path, Trace, torch.device("cpu"))
    return load_arrays(weights_path)[1]["backbone"]


def _apply_settings(stored: Study, settings: ModelSettings, cohort: Cohort) -> Study:
    template = _select_template(stored.template, settings)
    backbone, weights_path = settings.backbone or stored.backbone, stored.custom_weights_path
    is_adapted = weights_path and weights_path.name.startswith(ADAPTED_PREFIX)
    if settings.weights:
        backbone, weights_path = _read_backbone(settings.weights), settings.weights
    elif (
        settings.weights == ""
        or backbone != stored.backbone
        or not _has_same_mesh(template, stored.template)
        or (is_adapted and settings.adapt_steps)
    ):
        weights_path = None
    require_applicable_changes(settings.analysis, template)
    analysis = stored.analysis
    if not _has_same_mesh(template, stored.template):
        analysis = replace(analysis, landmarks=())
    return replace(
        stored,
        template=template,
        backbone=backbone,
        custom_weights_path=weights_path,
        refine=stored.refine if settings.refine is None else settings.refine,
        analysis=_select_analysis(analysis, settings, cohort),
    )


def _require_unambiguous_rows(table_path: Path, row_names: Collection[str], cohort: Cohort) -> None:
    """Raise `InputError` if a given scan has no row, and another subject's row could mean it."""
    by_normalized_name = {normalize_name(n): n for n in set(row_names) - set(cohort.given_names)}
    for name in (name for name in cohort.given_names if name not in row_names):
        path = cohort.records[name].path
        for alias in map(normalize_name, list_qualified_names(path, get_stem(path))):
            if len(alias) < len(name) and (other_name := by_normalized_name.get(alias)):
                raise InputError(
                    f"{table_path}: the row for '{other_name}' could mean that stored subject or "
                    f"the scan {path}; name that scan '{name}' in the table"
                )


def _apply_covariates(study: Study, settings: ModelSettings, cohort: Cohort) -> Study:
    path, names = settings.covariates, list(cohort.records)
    if path is None:
        notes = [note for note in study.notes if note.code is not NoteCode.UNMATCHED_ROWS]
        return study.replace_covariates(study.covariates, notes, names)
    if path == "":
        return load_covariates(study, None, names)
    table, notes = read_covariates(
        path,
        names,
        added_names=cohort.added_names,
        table_format=settings.table_format,
        stored_format=study.table_format,
    )
    _require_unambiguous_rows(path, table, cohort)
    return add_covariates(study, table, notes, names, settings.table_format)


def _invalidate_stale_fits(
    cohort: Cohort, stored: Study, study: Study, will_adapt: bool, directory: Path
) -> None:
    """Remove the fits that would not correspond to this run's, keeping their corrections.

    If only the release has changed, scans that are still at their stored paths need not be given.

    Raises:
        OutputError: This run does not have the scan of such a fit.
    """
    records = cohort.records
    stale_names = list_outdated_names(records, study)
    if will_adapt:
        stale_names = [name for name, record in records.items() if record.fit_path]
    absent_names = [name for name in stale_names if name not in cohort.given_names]
    if will_adapt or compute_fitter_id(study) != compute_fitter_id(stored):
        cause = (
            "another template, backbone, weights or refinement than this run's (to add scans with "
            "the stored ones, omit --template, --backbone, --weights, --adapt and --refine)"
        )
    else:
        cause = "the fitter, template or pretrained weights of another CranioShape release"
        absent_names = [name for name in absent_names if not is_scan_available(records[name])]
        if stale_names and not absent_names:
            _log.warning("%s", Note(NoteCode.REFITTED).message)
    if absent_names:
        listed = ", ".join(absent_names[:_MAX_LISTED_NAMES])
        if len(absent_names) > _MAX_LISTED_NAMES:
            listed += ", ..."
        raise OutputError(
            f"{directory}: its fits were made with {cause}, and one model cannot mix them with new "
            f"ones. Give all its scans, to fit them again ({len(absent_names)} missing: {listed}), "
            "or choose another output directory"
        )
    for name in stale_names:
        records[name] = records[name].discard_fit()


def _require_unchanged_units(stored: Study, study: Study, cohort: Cohort, directory: Path) -> None:
    """Raise `OutputError` if this run's `unit` would rescale a subject that it does not give."""
    if study.analysis.unit == stored.analysis.unit:
        return
    covariates = parse_covariates(cohort.records, study.covariates)
    for name, record in cohort.records.items():
        has_own_unit = covariates[name].unit or record.is_volume
        if name in cohort.given_names or not record.fit_path or has_own_unit:
            continue
        fit = read_fit(record)
        before, after = (
            resolve_unit(fit, s.template, s.analysis.unit or record.stated_unit)
            for s in (stored, study)
        )
        if before.is_known and before != after:
            raise OutputError(
                f"{directory}: --unit applies to every subject, and would change the unit of "
                f"'{name}' ({before.length_mm:g} mm). Give the new scans' unit in a `scale` column "
                "of --covariates, or change all units with `cranioshape rebuild --unit`"
            )


def _find_reported_names(stored: Study, study: Study, cohort: Cohort) -> set[str]:
    names = list(cohort.records)

    def get_flag_criteria(each: Study) -> dict[str, object]:
        analysis, covariates = each.analysis, parse_covariates(names, each.covariates)
        shared = (analysis.unit, analysis.keep_size, analysis.mirror, analysis.region)
        return {
            name: (shared, subject.unit, repr(subject.age_days), name in analysis.exclude)
            for name, subject in covariates.items()
        }

    before, after = get_flag_criteria(stored), get_flag_criteria(study)
    return {name for name in names if before[name] == after[name]} - set(cohort.given_names)


def plan_model(scans: Mapping[str, Path], settings: ModelSettings) -> ModelPlan:
    """Combine `scans` and `settings` with the model in the locked output directory."""
    directory = settings.output_directory
    if read_record(directory):
        stored = read_stored_model(directory, settings.drop, scans)
    else:
        default_study = Study(load_head_template(), DEFAULT_BACKBONE, Analysis())
        stored = StoredModel(directory, default_study, {}, "")
    stored = stored.drop_subjects(settings.drop)
    cohort = merge_scans(stored.records, scans, settings.volume_options)
    stored_study = stored.study.rename_subjects(cohort.new_names)
    study = _apply_settings(stored_study, settings, cohort)
    study = _apply_covariates(study, settings, cohort)
    log_notes(study)
    resolve_groups(study, cohort.records)  # raises for an unknown name

    given, stored_weights_path = cohort.given_records, stored_study.custom_weights_path
    adapt_steps = settings.adapt_steps if given else 0
    if (
        adapt_steps
        and stored_weights_path
        and stored_weights_path.name == get_adapted_file_name(given, study, adapt_steps)
    ):
        study, adapt_steps = replace(study, custom_weights_path=stored_weights_path), 0

    fitted_names = [name for name, record in cohort.records.items() if record.fit_path]
    _invalidate_stale_fits(cohort, stored_study, study, adapt_steps > 0, directory)
    _require_unchanged_units(stored_study, study, cohort, directory)
    cohort.records |= apply_review(cohort.records, settings, study.template)
    refitted_names = [name for name in fitted_names if not cohort.records[name].fit_path]
    pending_names = [
        *dict.fromkeys([*cohort.given_names, *refitted_names, *settings.reviewed_names])
    ]
    reported_names = _find_reported_names(stored_study, study, cohort) - set(pending_names)
    return ModelPlan(stored, study, cohort, pending_names, adapt_steps, reported_names)
