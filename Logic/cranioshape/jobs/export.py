"""The `export` job: writes a model without its subjects, for others to score scans against."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from cranioshape.io.files import AnyPath
from cranioshape.reports.exported_model import render_export_report
from cranioshape.schema.errors import InputError, OutputError, prefix_input_errors
from cranioshape.schema.results import JobResult
from cranioshape.schema.shape_settings import ExportSettings
from cranioshape.shape_model.deidentification import (
    MIN_SUBJECT_COUNT,
    Omissions,
    deidentify_model,
    select_exported_subjects,
)
from cranioshape.shape_model.reference import create_patch_space
from cranioshape.shape_model.study import Study
from cranioshape.storage.exported_model import EXPORT_FILE, NORMS_FILE, write_exported_model
from cranioshape.storage.exports import read_aligned_shape
from cranioshape.storage.fitter_id import compute_fitter_id, require_unchanged_template
from cranioshape.storage.labelled_scans import read_labelled_scans
from cranioshape.storage.model_directory import read_study
from cranioshape.storage.model_file import MODEL_FILE, get_model_directory, read_model_file
from cranioshape.storage.output_directory import open_output_directory
from cranioshape.storage.pages import write_page
from cranioshape.storage.record import Job, Record
from cranioshape.storage.staging import list_outputs
from cranioshape.storage.template_files import read_stored_template, write_stored_template

_log = logging.getLogger("cranioshape")
_FILES = (MODEL_FILE, NORMS_FILE, EXPORT_FILE, "report.html")


def _replace_private_fitter(study: Study, mean_mm: np.ndarray, directory: Path) -> Study:
    """Return `study` without its weights and its template, which patients' scans may have made."""
    assert study.fitter_id, "a stored study has fits"
    if study.custom_weights_path and not study.refine:
        raise InputError(
            "the fits are those of the model's own weights alone, which are never exported; "
            "build the model again with --refine"
        )
    public = replace(study, custom_weights_path=None)
    if study.template.is_custom:
        # A stored template is identified by the vertices that are read from its file.
        mesh_mm = study.template.mesh_mm.with_vertices(mean_mm)
        write_stored_template(directory, replace(study.template, mesh_mm=mesh_mm))
        public = replace(public, template=read_stored_template(directory))
    elif not study.custom_weights_path:
        return study
    return replace(
        public, fitter_id=replace(compute_fitter_id(public), version=study.fitter_id.version)
    )


def _log_omissions(omissions: Omissions) -> None:
    if omissions.scan_names:
        _log.warning(
            "Left out of the export, whose means would have revealed them: %s. Their covariates "
            "are incomplete, or far from the others'.",
            ", ".join(omissions.scan_names),
        )
    if omissions.labels:
        _log.warning(
            "Left out of the export's classifier, which needs %d people in the baseline and in "
            "each other group: %s.",
            MIN_SUBJECT_COUNT,
            ", ".join(omissions.labels),
        )


def _require_only_exported_files(directory: Path) -> None:
    """An export's directory is shared whole, so other files in it would be published too."""
    for path in sorted(set(directory.iterdir()) - list_outputs(directory)):
        if not path.name.startswith("."):
            raise OutputError(
                f"{directory}: holds '{path.name}', which would be shared with the export; "
                "choose an empty output directory"
            )


def run_export_job(settings: ExportSettings) -> JobResult:
    model_directory, directory = settings.model_directory, settings.output_directory
    study = read_study(model_directory)
    require_unchanged_template(study, model_directory)
    stored_model, labelled = read_model_file(model_directory), read_labelled_scans(model_directory)
    with open_output_directory(directory, Job.EXPORT, (), _FILES) as output:
        _require_only_exported_files(directory)
        staging_directory = output.staging_directory
        with prefix_input_errors(model_directory):
            model, labelled, omissions = select_exported_subjects(stored_model, labelled)
            public_study = _replace_private_fitter(study, model.mean_mm, staging_directory)
        _log_omissions(omissions)
        if labelled:
            shapes_mm = (read_aligned_shape(model_directory, name) for name in labelled.names)
            space = create_patch_space(public_study, model)
            labelled = labelled.convert_offsets(shapes_mm, study.patches, space)
        exported = deidentify_model(public_study, model, labelled)
        write_exported_model(staging_directory, public_study, exported)
        html = render_export_report(public_study, exported, bool(study.custom_weights_path))
        write_page(staging_directory / "report.html", html)
        output.commit(Record(Job.EXPORT))
    return JobResult([directory / "report.html"])


def export_shape_model(model: AnyPath, out: AnyPath) -> JobResult:
    """Write the mean, first modes, norms and classifier of `model`, which `score_scans` accepts.

    The export holds no name, date, path, or values of one subject. Its report says what it reveals.

    Args:
        model: A directory that `build_shape_model` wrote.

    Raises:
        InputError: The model has fewer than five people.
    """
    return run_export_job(ExportSettings(get_model_directory(model), Path(out)))
