"""The `score` job: compares new scans with a model, and one child's visits with each other."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from cranioshape.io.files import AnyPath
from cranioshape.jobs.head_inputs import collect_head_inputs
from cranioshape.jobs.measure import create_measure_settings
from cranioshape.jobs.scan_history import HistoryJob, run_history_job
from cranioshape.reports.shape_model import render_score_report
from cranioshape.schema.results import JobResult
from cranioshape.schema.shape_settings import ScoreSettings
from cranioshape.shape_model.reference import Reference
from cranioshape.shape_model.scan_analysis import ScanAnalysis
from cranioshape.shape_model.scan_result import ScanResult
from cranioshape.shape_model.scoring import (
    narrow_to_shown_region,
    score_analyses,
)
from cranioshape.shape_model.study import Study
from cranioshape.storage.fits import FitStore
from cranioshape.storage.fitter_id import compute_fitter_id
from cranioshape.storage.model_file import get_model_directory
from cranioshape.storage.record import Job
from cranioshape.storage.reference import hash_reference, read_reference
from cranioshape.trace.template import Region


def _score_scans(
    reference: Reference, analyses: Sequence[ScanAnalysis], fits: FitStore, study: Study
) -> list[ScanResult]:
    analyses = [narrow_to_shown_region(analysis, study) for analysis in analyses]
    usable = [analysis for analysis in analyses if analysis.is_usable]
    results = score_analyses(usable, fits, reference)
    return [results.get(analysis.name) or ScanResult(analysis) for analysis in analyses]


def _describe_problem(scan: ScanResult) -> str | None:
    if problem := scan.analysis.problem:
        return f"not scored: {problem.message}"
    if scan.analysis.partial_region is Region.FACE:
        return "shows no cranium; only its face is scored"
    return None


def run_score_job(settings: ScoreSettings) -> JobResult:
    reference = read_reference(settings.model_directory)
    job = HistoryJob(
        job=Job.SCORE,
        study=reference.study,
        fitter_id=compute_fitter_id(reference.study),
        model_id=hash_reference(settings.model_directory, reference),
        failure_prefix="not scored: ",
        evaluate_scans=partial(_score_scans, reference),
        describe_problem=_describe_problem,
        render_report=render_score_report,
    )
    paths = collect_head_inputs(settings.scans, settings.volume_options)
    return run_history_job(job, settings, paths)


def score_scans(
    model: AnyPath, scans: Iterable[AnyPath], out: AnyPath, **options: Any
) -> JobResult:
    """Fit `scans` as the model's own were, and report where and how far each differs from those.

    The results are added to those in `out`. If those refer to another model, or to this one before
    it changed, they move to `out/earlier_N/`.

    Args:
        model: A directory that `build_shape_model` or `export_shape_model` wrote.
        options: Keywords of `create_measure_settings`, such as `age_months`, `sex` and `visits`.
    """
    model_directory = get_model_directory(model)
    settings = create_measure_settings(scans, out, **options)
    return run_score_job(ScoreSettings(**vars(settings), model_directory=model_directory))
