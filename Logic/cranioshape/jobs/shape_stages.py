"""The stages after fitting, which `model`, `rebuild` and `score` share."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from cranioshape.covariates.schema import SubjectCovariates, parse_covariates
from cranioshape.geometry.mesh import Mesh
from cranioshape.io.tables import write_table
from cranioshape.jobs.fitting import read_recorded_scan
from cranioshape.reports.shape_model import ReportSources, render_model_report
from cranioshape.reports.tables import build_quality_table, build_subject_table
from cranioshape.runtime.progress import track_progress
from cranioshape.runtime.threads import open_thread_pool
from cranioshape.schema.errors import InputError
from cranioshape.schema.results import JobResult
from cranioshape.shape_model.cohort_analysis import (
    CohortAnalysis,
    analyze_cohort,
    flag_duplicates,
    merge_equal_subjects,
    resolve_groups,
)
from cranioshape.shape_model.records import ScanRecord
from cranioshape.shape_model.scan_analysis import ScanAnalysis, analyze_scan
from cranioshape.shape_model.scan_result import ScanResult
from cranioshape.shape_model.study import Study
from cranioshape.storage.exports import write_exports
from cranioshape.storage.fits import (
    FitStore,
    get_fit_path,
    write_scan_record,
)
from cranioshape.storage.group_results import write_group_results
from cranioshape.storage.labelled_scans import write_labelled_scans
from cranioshape.storage.model_file import MODEL_FILE, write_model_file
from cranioshape.storage.pages import write_page
from cranioshape.storage.scan_results import write_overlays
from cranioshape.storage.study_file import write_study


def analyze_scans(
    records: Mapping[str, ScanRecord], covariates: Mapping[str, SubjectCovariates], study: Study
) -> Iterator[ScanAnalysis]:
    """Yield the analysis of each of `records` in order, computing on all cores."""
    fits = FitStore(records)
    with open_thread_pool(len(records)) as (pool, _):
        yield from pool.map(
            lambda name: analyze_scan(name, records[name], fits.get(name), covariates[name], study),
            records,
        )


def _read_raw_scan(record: ScanRecord) -> Mesh | None:
    with suppress(InputError):  # a stored subject's scan may have moved or changed
        return read_recorded_scan(record)
    return None


def create_report_sources(study: Study, fits: FitStore, device: torch.device) -> ReportSources:
    return ReportSources(study, fits, _read_raw_scan, device.type)


def write_scan_results(
    directory: Path, scans: Sequence[ScanResult], fits: FitStore, study: Study
) -> None:
    """Write subjects.csv, and the overlays of each fitted scan."""
    write_table(directory / "subjects.csv", *build_subject_table(scans, study.template))
    fitted = [scan for scan in scans if scan.analysis.summary]
    with open_thread_pool(len(fitted)) as (pool, _):
        list(pool.map(lambda s: write_overlays(directory, s, fits[s.name], study.template), fitted))


def _write_model_results(
    directory: Path, cohort: CohortAnalysis, fits: FitStore, study: Study
) -> None:
    write_scan_results(directory, cohort.scans, fits, study)
    for scan in cohort.scans:
        write_scan_record(get_fit_path(directory, scan.name), scan.analysis.record)
    write_study(directory, study, (scan.name for scan in cohort.scans))
    if model := cohort.model:
        write_model_file(directory / MODEL_FILE, model)
        write_exports(directory, study, model, cohort.scans, fits, cohort.group_labels)
        if cohort.quality:
            write_table(directory / "quality.csv", build_quality_table(cohort.quality))
        write_group_results(directory, model.mean_shape_mm, cohort.statistics, cohort.classifier)
        if cohort.labelled_scans:
            write_labelled_scans(directory, cohort.labelled_scans)


def analyze_and_write_model(
    study: Study,
    records: Mapping[str, ScanRecord],
    directory: Path,
    device: torch.device,
    job_result: JobResult,
    reported_names: Collection[str] = (),
) -> None:
    """Write every result into the empty `directory`. At least one of `records` must have a fit.

    Args:
        job_result: Receives a problem for each flagged scan.
        reported_names: Subjects whose flags an earlier run has reported.
    """
    grouping, fits = resolve_groups(study, records), FitStore(records)
    covariates = parse_covariates(records, study.covariates)
    with track_progress("Analysing", len(records) + 3, "step") as report_progress:
        analyses = []
        for analysis in analyze_scans(records, covariates, study):
            analyses.append(analysis)
            report_progress(len(analyses))
        analyses = merge_equal_subjects(flag_duplicates(analyses))
        for analysis in analyses:
            if analysis.problem and analysis.name not in reported_names:
                prefix = "left out of the model: " if analysis.summary else ""
                job_result.add_problem(analysis.record.path, prefix + analysis.problem.message)

        cohort = analyze_cohort(analyses, fits, study, grouping)
        report_progress(len(records) + 1)
        _write_model_results(directory, cohort, fits, study)
        report_progress(len(records) + 2)
        sources = create_report_sources(study, fits, device)
        for relative_path, text in render_model_report(sources, cohort).items():
            (directory / relative_path).parent.mkdir(exist_ok=True)
            write_page(directory / relative_path, text)
