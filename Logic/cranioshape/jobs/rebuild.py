"""The `rebuild` job: analyses a model's stored fits again."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from cranioshape.io.files import AnyPath, to_names
from cranioshape.jobs.covariates import load_covariates, log_notes
from cranioshape.jobs.fitting import fit_scans, list_outdated_names, remove_cached_fits
from cranioshape.jobs.model import SUMMARY_FILES
from cranioshape.jobs.review import apply_review, require_reviewed_fits
from cranioshape.jobs.shape_stages import analyze_and_write_model
from cranioshape.runtime.device import DeviceRunner
from cranioshape.schema.errors import InputError
from cranioshape.schema.notes import Note, NoteCode
from cranioshape.schema.results import JobResult
from cranioshape.schema.settings import AUTO_DEVICE
from cranioshape.schema.shape_settings import (
    AnalysisChanges,
    RebuildSettings,
    to_correction_paths,
    to_path_change,
)
from cranioshape.schema.table_format import TableFormat
from cranioshape.shape_model.records import ScanRecord
from cranioshape.shape_model.study import Study, require_applicable_changes
from cranioshape.storage.fits import is_scan_available
from cranioshape.storage.fitter_id import compute_fitter_id, require_unchanged_template
from cranioshape.storage.model_directory import (
    read_stored_model,
    require_model_directory,
    require_replaceable,
)
from cranioshape.storage.output_directory import open_output_directory
from cranioshape.storage.record import Job

_log = logging.getLogger("cranioshape")


def _review_and_refit(
    records: Mapping[str, ScanRecord], study: Study, settings: RebuildSettings, device: torch.device
) -> tuple[dict[str, ScanRecord], Study]:
    """Apply the review in `settings`, and fit the scans whose constraints it changes."""
    reviewed = apply_review(records, settings, study.template)
    if all(record.fit_path for record in reviewed.values()):
        return {**records, **reviewed}, study
    if outdated_names := list_outdated_names(records, study):
        if absent_names := [n for n in outdated_names if not is_scan_available(records[n])]:
            raise InputError(
                "a new fit would not correspond to the stored fits, which another CranioShape "
                f"release made, and the scan of '{absent_names[0]}' has moved or changed; first "
                "give all the scans to `cranioshape model` again"
            )
        _log.warning("%s", Note(NoteCode.REFITTED).message)
        reviewed = {name: records[name].discard_fit() for name in outdated_names} | {
            name: replace(record.discard_fit(), is_accepted=name in settings.accept)
            for name, record in reviewed.items()
        }
    fitted = fit_scans(reviewed, study, settings.output_directory, device)
    require_reviewed_fits(fitted, settings)
    return {**records, **fitted}, replace(study, fitter_id=compute_fitter_id(study))


def run_rebuild_job(settings: RebuildSettings) -> JobResult:
    model_directory, directory = settings.model_directory, settings.output_directory
    runner, result = DeviceRunner(settings.device), JobResult()
    require_model_directory(model_directory)
    input_paths = [path for path in (settings.covariates, *settings.correction_paths) if path]
    # Read under the lock, or the results of a run that ends meanwhile would be overwritten.
    with open_output_directory(directory, Job.MODEL, input_paths, SUMMARY_FILES) as output:
        stored = read_stored_model(model_directory, settings.drop)
        require_unchanged_template(stored.study, model_directory)
        require_replaceable(output, stored, settings.reviewed_names)
        stored = stored.drop_subjects(settings.drop)

        records, staging_directory = dict(stored.records), output.staging_directory
        require_applicable_changes(settings.analysis, stored.study.template)
        study = replace(stored.study, analysis=settings.analysis.apply_to(stored.study.analysis))
        if settings.covariates is not None:
            path, table_format = settings.covariates or None, settings.table_format
            study = load_covariates(study, path, list(records), table_format=table_format)
            log_notes(study)
        records, study = runner.run_stage(partial(_review_and_refit, records, study, settings))
        if not any(record.fit_path for record in records.values()):
            raise InputError(f"{model_directory}: no fitted subject would remain")

        analyze_and_write_model(study, records, staging_directory, runner.device, result)
        output.commit(stored.create_directory_record(records))
        if settings.reviewed_names:
            remove_cached_fits(records.values(), directory)
    result.reports.append(directory / "report.html")
    return result


def rebuild_shape_model(
    folder: AnyPath,
    out: AnyPath | None = None,
    *,
    covariates: AnyPath | None = None,
    column_roles: Mapping[str, str] | None = None,
    encoding: str | None = None,
    corrections: Mapping[str, AnyPath] | None = None,
    accept: Iterable[str] = (),
    bare: Iterable[str] = (),
    revoke: Iterable[str] = (),
    drop: Iterable[str] = (),
    device: str = AUTO_DEVICE,
    **analysis: Any,
) -> JobResult:
    """Analyse the fits in `folder` again. Settings that are not given keep their stored values.

    Args:
        out: By default, `folder` itself. It may hold an earlier copy of this model, but no other.
        covariates: A table that replaces the stored one. An empty string clears that.
        corrections: For subjects with poor fits, Slicer point lists of a few landmarks on their
            scans. These subjects alone are fitted again. An empty string clears a correction.
        accept: Subjects whose fits are to be used in spite of their flags.
        bare: Subjects with no hair, cap or mask. They are fitted again, following the whole scan.
        revoke: Subjects for which an earlier `accept` or `bare` is withdrawn.
        drop: Subjects to remove, with their fits.
        device: "cpu", "cuda", "cuda:INDEX", or "auto" for a GPU if one works and else the CPU.
        analysis: The fields of `cranioshape.Analysis`.
    """
    settings = RebuildSettings(
        model_directory=Path(folder),
        output_directory=Path(out or folder),
        covariates=to_path_change(covariates),
        table_format=TableFormat.from_keywords(column_roles, encoding),
        corrections=to_correction_paths(corrections),
        accept=to_names(accept),
        bare=to_names(bare),
        revoke=to_names(revoke),
        drop=to_names(drop),
        device=device,
        analysis=AnalysisChanges.from_keywords(**analysis),
    )
    return run_rebuild_job(settings)
