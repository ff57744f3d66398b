"""What `measure` and `score` share: they fit scans, and add them to a directory's earlier ones."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from pathlib import Path

from cranioshape.covariates.schema import SubjectCovariates, parse_covariates
from cranioshape.covariates.table import fill_blank_cells
from cranioshape.io.files import normalize_name
from cranioshape.jobs.covariates import load_covariates, log_notes
from cranioshape.jobs.fitting import ScanReader, fit_scans, read_record_scan, remove_cached_fits
from cranioshape.jobs.model import list_subject_files
from cranioshape.jobs.review import apply_review
from cranioshape.jobs.shape_stages import analyze_scans, create_report_sources, write_scan_results
from cranioshape.reports.shape_model import ReportSources
from cranioshape.runtime.device import DeviceRunner
from cranioshape.schema.errors import InputError
from cranioshape.schema.flags import Usage
from cranioshape.schema.notes import Note, NoteCode
from cranioshape.schema.results import JobResult
from cranioshape.schema.shape_settings import MeasureSettings
from cranioshape.shape_model.records import FitterId, ScanRecord
from cranioshape.shape_model.scan_analysis import ScanAnalysis
from cranioshape.shape_model.scan_result import ScanResult
from cranioshape.shape_model.score_history import ScoredScan, merge_history, select_subject_label
from cranioshape.shape_model.study import Study
from cranioshape.shape_model.visit_alignment import require_visit_region
from cranioshape.shape_model.visits import compare_visits, find_earlier_visits
from cranioshape.storage.fits import FitStore, create_scan_record
from cranioshape.storage.output_directory import open_output_directory
from cranioshape.storage.pages import write_page
from cranioshape.storage.record import Job, Record
from cranioshape.storage.score_history import HISTORY_FILE, read_history, write_history

_SUMMARY_FILES = ("subjects.csv", "report.html", HISTORY_FILE)


@dataclass(frozen=True)
class HistoryJob:
    """The steps in which `measure` and `score` differ."""

    job: Job
    study: Study
    """The template, the fitter and the analysis settings, without this run's covariates."""
    fitter_id: FitterId
    """Of the fits that this release makes for `study`."""
    model_id: str
    """A hash of what the results refer to. Earlier results with another one are archived."""
    failure_prefix: str
    """Of the problem of a scan that cannot be fitted."""
    evaluate_scans: Callable[[Sequence[ScanAnalysis], FitStore, Study], list[ScanResult]]
    """Returns a result for each analysis."""
    describe_problem: Callable[[ScanResult], str | None]
    """Called for each fitted scan of this run."""
    render_report: Callable[[ReportSources, Sequence[ScanResult], Collection[str]], str]
    """Receives every scan in the directory, and the names of this run's."""


def _derive_study(job: HistoryJob, settings: MeasureSettings, names: list[str]) -> Study:
    """Return the job's study, with this run's covariates and notes."""
    analysis = replace(
        job.study.analysis, exclude=(), unit=None, faces=settings.faces, names=settings.names
    )
    needs_ages = settings.ages_months is None
    study = load_covariates(
        replace(job.study, analysis=analysis),
        settings.covariates,
        names,
        needs_ages,
        settings.table_format,
    )
    if job.fitter_id != job.study.fitter_id:
        study = replace(study, notes=(*study.notes, Note(NoteCode.OUTDATED_FITTER)))
    return study


def _resolve_covariates(
    records: Mapping[str, ScanRecord],
    study: Study,
    settings: MeasureSettings,
    subject_label: str,
    default_unit: str | None,
) -> dict[str, SubjectCovariates]:
    """Take from `settings` whatever the table has no value for, and else `default_unit`."""
    names = list(records)
    ages_months = (None,) if settings.ages_months is None else settings.ages_months
    if len(ages_months) not in (1, len(names)):
        raise InputError(f"there are {len(ages_months)} ages for {len(names)} scans")
    values = {"sex": settings.sex, "side": settings.side, "child": subject_label}
    table = {
        name: fill_blank_cells(study.covariates.get(name, {}), {**values, "age_months": age_months})
        for name, age_months in zip(names, cycle(ages_months))
    }
    covariates = parse_covariates(names, table)
    for name, record in records.items():
        unit = settings.unit or (None if record.stated_unit else default_unit)
        if not covariates[name].unit and not record.is_volume:
            covariates[name] = replace(covariates[name], unit=unit)
    return covariates


def _reuse_stored_fits(
    records: Mapping[str, ScanRecord], stored: Mapping[str, ScoredScan]
) -> dict[str, ScanRecord]:
    """Return `records` with their stored reviews, and their stored fits if those correspond."""
    fitted = {name: scan.record for name, scan in stored.items() if scan.record.fit_path}
    by_hash, reused = {record.scan_hash: record for record in fitted.values()}, {}
    for name, record in records.items():
        # Copies of one scan can have different reviews.
        is_rescored = name in fitted and fitted[name].scan_hash == record.scan_hash
        earlier = fitted[name] if is_rescored else by_hash.get(record.scan_hash, record)
        earlier = earlier if earlier.key == record.key else earlier.discard_fit()
        reused[name] = replace(earlier, path=record.path, fitter_id=record.fitter_id)
    return reused


def _check_scan_order(settings: MeasureSettings, paths: Mapping[str, Path]) -> bool:
    """Return whether `paths` are in the user's order, which several ages require."""
    # A directory lists "after" before "before", and "visit_10" before "visit_2".
    is_chronological = not any(p.is_dir() and p not in paths.values() for p in settings.scans)
    is_paired = is_chronological and len(paths) == len(settings.scans)
    if len(settings.ages_months or ()) > 1 and not is_paired:
        raise InputError(
            "several ages cannot be paired with a directory or a repeated scan; list each scan "
            "once, in the order of the ages, or give the ages in --covariates"
        )
    return is_chronological


def _add_visit_changes(
    scans: Sequence[ScanResult], history: Mapping[str, ScoredScan], fits: FitStore, study: Study
) -> tuple[list[ScanResult], dict[str, str]]:
    """Return `scans` with their changes, and by name the cause of each failed comparison."""
    results, failures = {s.name: s for s in scans if s.usage is not Usage.UNUSED}, {}
    for name, result in results.items():
        if earlier_names := [each for each in result.earlier_visits if each in results]:
            earlier = results[earlier_names[-1]]
            try:
                results[name] = compare_visits(earlier, result, fits, study, history[name].align_on)
            except InputError as error:
                failures[name] = f"not compared with '{earlier.name}': {error}"
    return [results.get(scan.name, scan) for scan in scans], failures


def run_history_job(
    job: HistoryJob,
    settings: MeasureSettings,
    paths: Mapping[str, Path],
    read: ScanReader = read_record_scan,
) -> JobResult:
    """Add the scans in `paths`, which are those of `settings` by name, to the output directory."""
    directory, runner, result = (
        settings.output_directory,
        DeviceRunner(settings.device),
        JobResult(),
    )
    is_chronological = _check_scan_order(settings, paths)
    require_visit_region(settings.align_on, job.study.template)
    study = _derive_study(job, settings, list(paths))
    log_notes(study)
    # Unless its size reveals a scan's unit, that is taken to be the model's.
    unit = None if study.template.recognized_units else job.study.analysis.unit
    records = {
        name: replace(create_scan_record(path, settings.volume_options), fitter_id=job.fitter_id)
        for name, path in paths.items()
    }
    input_paths = [
        *paths.values(),
        *filter(None, [settings.covariates]),
        *settings.correction_paths,
    ]
    expected_files = [*_SUMMARY_FILES, *list_subject_files(paths)]
    with open_output_directory(directory, job.job, input_paths, expected_files) as output:
        is_same_model = output.record is not None and output.record.model_id == job.model_id
        # Reviews and fits depend on no model, so they outlast a change of it.
        stored = read_history(directory) if output.record else {}
        records = _reuse_stored_fits(records, stored)
        records |= apply_review(records, settings, study.template)
        stored = stored if is_same_model else {}
        hashes = {record.scan_hash for record in records.values()}
        subject_label = select_subject_label(stored, hashes) if settings.visits else ""
        covariates = _resolve_covariates(records, study, settings, subject_label, unit)
        earlier_visits = find_earlier_visits(covariates, is_chronological)

        records = runner.run_stage(partial(fit_scans, records, study, directory, read=read))
        # A scan that cannot be fitted takes no name from an earlier result.
        fitted_names = {normalize_name(name) for name, s in stored.items() if s.record.fit_path}
        latest = {}
        for name, record in records.items():
            if record.failure:
                result.add_problem(record.path, job.failure_prefix + record.failure)
            if record.fit_path or normalize_name(name) not in fitted_names:
                visits = earlier_visits[name]
                latest[name] = ScoredScan(record, covariates[name], visits, settings.align_on)
        if not any(record.fit_path for record in records.values()):
            return result

        history = merge_history(stored, latest)
        all_records = {name: scan.record for name, scan in history.items()}
        all_covariates = {name: scan.covariates for name, scan in history.items()}
        fits, analyses = FitStore(all_records), analyze_scans(all_records, all_covariates, study)
        scans = [
            replace(
                scan,
                earlier_visits=history[scan.name].earlier_visits,
                code_number=history[scan.name].code_number,
            )
            for scan in job.evaluate_scans(list(analyses), fits, study)
        ]
        scans, failures = _add_visit_changes(scans, history, fits, study)
        for scan in (s for s in scans if s.name in latest and s.analysis.summary):
            for problem in filter(None, [job.describe_problem(scan), failures.get(scan.name)]):
                result.add_problem(scan.analysis.record.path, problem)

        write_scan_results(output.staging_directory, scans, fits, study)
        write_history(output.staging_directory, history)
        html = job.render_report(create_report_sources(study, fits, runner.device), scans, latest)
        write_page(output.staging_directory / "report.html", html)
        inputs = {name: record.scan_hash for name, record in all_records.items()}
        output.commit(
            Record(job.job, inputs, job.model_id), None if stored else directory / "earlier"
        )
        remove_cached_fits(records.values(), directory)
    result.reports.append(directory / "report.html")
    return result
