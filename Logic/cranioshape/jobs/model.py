"""The `model` job: from files of raw scans to fits, a shape model and a report."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from cranioshape.io.files import AnyPath, to_names, to_paths
from cranioshape.jobs.head_inputs import collect_head_inputs
from cranioshape.jobs.scan_prefetch import prefetch_first_scan
from cranioshape.runtime.distributed import SINGLE_PROCESS, DistributedContext
from cranioshape.schema.errors import USER_ERRORS
from cranioshape.schema.results import JobResult
from cranioshape.schema.settings import AUTO_DEVICE, StatedGeometry
from cranioshape.schema.shape_settings import (
    AnalysisChanges,
    ModelSettings,
    VolumeOptions,
    to_correction_paths,
    to_path_change,
)
from cranioshape.schema.table_format import TableFormat
from cranioshape.storage.output_directory import OutputDirectory, open_output_directory
from cranioshape.storage.record import Job

SUMMARY_FILES = ("subjects.csv", "model.npz", "report.html", "study.json")


def list_subject_files(names: Iterable[str]) -> list[str]:
    """Return the files that `model` and `score` write for each fitted scan."""
    patterns = ("fits/{}.npz", "fitted/{}.ply", "maps/{}.vtp")
    return [pattern.format(name) for name in names for pattern in patterns]


@contextmanager
def _lock_in_main_process(
    directory: Path,
    input_paths: Sequence[Path],
    expected_files: Sequence[str],
    process_group: DistributedContext,
) -> Iterator[OutputDirectory | None]:
    """Yield None in other processes, once the main one has the lock. All raise its refusal."""
    with ExitStack() as stack:
        output, refusal = None, None
        if process_group.is_main_process:
            try:
                output = stack.enter_context(
                    open_output_directory(directory, Job.MODEL, input_paths, expected_files)
                )
            except USER_ERRORS as error:
                refusal = error
        if refusal := process_group.all_gather(refusal)[0]:
            raise refusal
        yield output


def run_model_job(
    settings: ModelSettings, process_group: DistributedContext = SINGLE_PROCESS
) -> JobResult:
    scans = collect_head_inputs(settings.scans, settings.volume_options)
    read = prefetch_first_scan(process_group.select_shard(scans).values())
    # These import torch, which takes seconds. The first scan is read meanwhile.
    from cranioshape.jobs.adaptation import adapt_study
    from cranioshape.jobs.fitting import fit_scans, remove_cached_fits
    from cranioshape.jobs.model_plan import plan_model
    from cranioshape.jobs.review import require_reviewed_fits
    from cranioshape.jobs.shape_stages import analyze_and_write_model
    from cranioshape.runtime.device import DeviceRunner
    from cranioshape.storage.fitter_id import compute_fitter_id

    directory, result = settings.output_directory, JobResult()
    runner = DeviceRunner(settings.device)
    input_paths = [*scans.values(), *settings.auxiliary_paths]
    expected_files = [*SUMMARY_FILES, *list_subject_files(scans)]
    with _lock_in_main_process(directory, input_paths, expected_files, process_group) as output:
        plan = plan_model(scans, settings)
        study = plan.study
        given = {name: plan.cohort.records[name] for name in plan.pending_names}
        if plan.adapt_steps:
            with process_group.main_process_first():
                study = runner.run_stage(
                    partial(adapt_study, study, given, plan.adapt_steps, directory)
                )
        study = replace(study, fitter_id=compute_fitter_id(study))

        if process_group.world_size > 1:  # the main process then finds these fits in the cache
            unfitted = {name: record for name, record in given.items() if not record.fit_path}
            shard = process_group.select_shard(unfitted)
            runner.run_stage(partial(fit_scans, shard, study, directory, read=read))
            process_group.barrier()
        if output:
            for path in plan.cohort.missing_paths:
                result.add_problem(path, "cannot be opened; its stored subject is unchanged")
            given = runner.run_stage(partial(fit_scans, given, study, directory, read=read))
            require_reviewed_fits(given, settings)
            if any(given[name].fit_path for name in plan.cohort.given_names):
                records = plan.cohort.records | given
                analyze_and_write_model(
                    study,
                    records,
                    output.staging_directory,
                    runner.device,
                    result,
                    plan.reported_names,
                )
                output.commit(plan.stored.create_directory_record(records))
                remove_cached_fits(records.values(), directory)
                result.reports.append(directory / "report.html")
            else:
                for record in (each for each in given.values() if each.failure):
                    result.add_problem(record.path, record.failure)
    return process_group.all_gather(result)[0]


def build_shape_model(
    scans: Iterable[AnyPath],
    out: AnyPath,
    backbone: str | None = None,
    *,
    covariates: AnyPath | None = None,
    column_roles: Mapping[str, str] | None = None,
    encoding: str | None = None,
    template: AnyPath | None = None,
    template_landmarks: AnyPath | None = None,
    adapt_steps: int = 0,
    weights: AnyPath | None = None,
    drop: Iterable[str] = (),
    refine: bool | None = None,
    series: str | None = None,
    spacing_mm: Sequence[float] | float | None = None,
    orientation: str | None = None,
    corrections: Mapping[str, AnyPath] | None = None,
    accept: Iterable[str] = (),
    bare: Iterable[str] = (),
    revoke: Iterable[str] = (),
    device: str = AUTO_DEVICE,
    process_group: DistributedContext = SINGLE_PROCESS,
    **analysis: Any,
) -> JobResult:
    """Fit every scan and model the good fits. A scan that cannot be used does not stop the rest.

    If `out` holds a model, the scans are added to it. Its fits are reused, and so is every setting
    that is not given. An empty string clears a setting.

    Args:
        scans: Meshes, point clouds, CT or MR volumes, directories of them, or DICOM directories.
        backbone: "dgcnn", "ptv3" or "pointnet".
        covariates: A CSV file or workbook with a row for each scan. Other stored rows remain.
        column_roles: The roles of columns of `covariates`, by header, such as {"MRN": "child"}.
        encoding: Of `covariates`, if that is a CSV file and not Unicode.
        template: A mesh of any other anatomy, to be used instead of the head.
        template_landmarks: A Slicer point list on that mesh, to be transferred to every subject.
        adapt_steps: Train TRACE on these scans first, without labels.
        weights: Custom weights for TRACE. They determine the backbone.
        drop: Stored subjects to remove before the scans are added.
        refine: If False, the fits are TRACE's predictions, with no refinement against the scans.
        series: The number of the series to read from each DICOM directory.
        spacing_mm, orientation: Of every volume, instead of those in its header.
        device: "cpu", "cuda", "cuda:INDEX", or "auto" for a GPU if one works and else the CPU.
        corrections, accept, bare, revoke: As for `rebuild_shape_model`.
        process_group: The processes that divide the scans. Each returns the main one's result.
        analysis: The fields of `cranioshape.Analysis`.

    Raises:
        InputError: The template, the covariates or a setting cannot be used.
        OutputError: The scans or settings conflict with the results in `out`.
    """
    settings = ModelSettings(
        scans=tuple(to_paths(scans)),
        output_directory=Path(out),
        backbone=backbone,
        covariates=to_path_change(covariates),
        table_format=TableFormat.from_keywords(column_roles, encoding),
        template=to_path_change(template),
        template_landmarks=to_path_change(template_landmarks),
        weights=to_path_change(weights),
        adapt_steps=adapt_steps,
        drop=to_names(drop),
        refine=refine,
        volume_options=VolumeOptions(series, StatedGeometry(spacing_mm, orientation)),
        corrections=to_correction_paths(corrections),
        accept=to_names(accept),
        bare=to_names(bare),
        revoke=to_names(revoke),
        device=device,
        analysis=AnalysisChanges.from_keywords(**analysis),
    )
    return run_model_job(settings, process_group)
