"""The `measure` job: cranial measures and a sheet for each child, without a model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cranioshape.io.files import AnyPath, to_names, to_paths
from cranioshape.jobs.head_inputs import collect_head_inputs
from cranioshape.jobs.scan_prefetch import prefetch_first_scan
from cranioshape.schema.results import JobResult
from cranioshape.schema.settings import AUTO_DEVICE, DEFAULT_BACKBONE, Analysis, StatedGeometry
from cranioshape.schema.shape_settings import MeasureSettings, VolumeOptions, to_correction_paths
from cranioshape.schema.table_format import TableFormat
from cranioshape.schema.visit_regions import UNCHANGED_REGION
from cranioshape.storage.record import Job

if TYPE_CHECKING:
    from cranioshape.shape_model.scan_result import ScanResult


def _describe_problem(scan: "ScanResult") -> str | None:
    analysis = scan.analysis
    if problem := analysis.problem:
        return f"{'partly' if analysis.measure_values else 'not'} measured: {problem.message}"
    if "circumference_mm" not in analysis.measure_values:
        return "partly measured: too much of the slice is covered or missing"
    return None


def run_measure_job(settings: MeasureSettings) -> JobResult:
    paths = collect_head_inputs(settings.scans, settings.volume_options)
    read = prefetch_first_scan(paths.values())
    # These import torch, which takes seconds. The first scan is read meanwhile.
    from cranioshape.jobs.scan_history import HistoryJob, run_history_job
    from cranioshape.reports.measure import render_measure_report
    from cranioshape.shape_model.child_history import select_measured_scan
    from cranioshape.shape_model.study import Study
    from cranioshape.storage.fitter_id import compute_fitter_id
    from cranioshape.trace.head_template import load_head_template

    study = Study(load_head_template(), DEFAULT_BACKBONE, Analysis())
    fitter_id = compute_fitter_id(study)
    job = HistoryJob(
        job=Job.MEASURE,
        study=replace(study, fitter_id=fitter_id),
        fitter_id=fitter_id,
        model_id=fitter_id.key,
        failure_prefix="not measured: ",
        evaluate_scans=lambda analyses, _fits, _study: list(map(select_measured_scan, analyses)),
        describe_problem=_describe_problem,
        render_report=render_measure_report,
    )
    return run_history_job(job, settings, paths, read)


def create_measure_settings(
    scans: Iterable[AnyPath],
    out: AnyPath,
    *,
    covariates: AnyPath | None = None,
    column_roles: Mapping[str, str] | None = None,
    encoding: str | None = None,
    age_months: float | Sequence[float | None] | None = None,
    sex: str | None = None,
    side: str | None = None,
    visits: bool = False,
    align_on: str = UNCHANGED_REGION,
    unit: str | None = None,
    faces: bool = False,
    names: bool = False,
    series: str | None = None,
    spacing_mm: Sequence[float] | float | None = None,
    orientation: str | None = None,
    corrections: Mapping[str, AnyPath] | None = None,
    accept: Iterable[str] = (),
    bare: Iterable[str] = (),
    revoke: Iterable[str] = (),
    device: str = AUTO_DEVICE,
) -> MeasureSettings:
    """Convert the keywords of `measure_scans` and `score_scans`.

    Args:
        age_months: One for all scans, or one for each. Like `sex` and `side`, it applies where the
            covariates give none.
        visits: The scans are all of one child. Visits follow their ages, or else the order given.
        align_on: The region on which visits are aligned: a key of `VISIT_REGIONS`.
        names: Show the scans' names in the report, instead of their codes.
        series: The number of the series to read from each DICOM directory.
        spacing_mm, orientation: Of every volume, instead of those in its header.
        device: "cpu", "cuda", "cuda:INDEX", or "auto" for a GPU if one works and else the CPU.
        corrections, accept, bare, revoke: As for `rebuild_shape_model`, for some of `scans`. They
            are stored in `out`, and apply whenever those scans are given again.
    """
    return MeasureSettings(
        scans=tuple(to_paths(scans)),
        output_directory=Path(out),
        covariates=Path(covariates) if covariates else None,
        table_format=TableFormat.from_keywords(column_roles, encoding),
        ages_months=None if age_months is None else tuple(np.array(age_months, object, ndmin=1)),
        sex=sex,
        side=side,
        visits=visits,
        align_on=align_on,
        unit=Analysis(unit=unit).unit,
        faces=faces,
        names=names,
        volume_options=VolumeOptions(series, StatedGeometry(spacing_mm, orientation)),
        corrections=to_correction_paths(corrections),
        accept=to_names(accept),
        bare=to_names(bare),
        revoke=to_names(revoke),
        device=device,
    )


def measure_scans(scans: Iterable[AnyPath], out: AnyPath, **options: Any) -> JobResult:
    """Fit and measure `scans`, and write a sheet for each child.

    The results are added to those in `out`. If another release fitted those, they move to
    `out/earlier_N/`.

    Args:
        options: Keywords of `create_measure_settings`, such as `age_months`, `sex` and `visits`.
    """
    return run_measure_job(create_measure_settings(scans, out, **options))
