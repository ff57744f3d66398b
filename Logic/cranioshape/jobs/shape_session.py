"""The worker's handlers for the TRACE module: they run the jobs, and return views."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from cranioshape.geometry.mesh import Mesh
from cranioshape.io.files import get_stem, to_valid_unicode
from cranioshape.io.landmarks import write_landmarks
from cranioshape.io.meshes import read_mesh
from cranioshape.io.tables import write_table
from cranioshape.io.textures import read_coloured_mesh
from cranioshape.jobs.covariates import summarize_table
from cranioshape.jobs.export import run_export_job
from cranioshape.jobs.head_inputs import collect_head_inputs
from cranioshape.jobs.measure import run_measure_job
from cranioshape.jobs.model import run_model_job
from cranioshape.jobs.rebuild import run_rebuild_job
from cranioshape.jobs.scene_scans import relocate_scene_scans, write_scene_scans
from cranioshape.jobs.score import run_score_job
from cranioshape.jobs.shape_views import load_gallery_view, load_model_view, load_subject_view
from cranioshape.schema import shape_requests as requests
from cranioshape.schema.errors import InputError, prefix_input_errors
from cranioshape.schema.results import JobResult
from cranioshape.schema.shape_requests import ModelView, Review
from cranioshape.schema.shape_settings import (
    ModelSettings,
    RebuildSettings,
    ReviewSettings,
    ScoreSettings,
)
from cranioshape.schema.table_format import TableFormat, TableSummary
from cranioshape.shape_model.records import ScanRecord
from cranioshape.storage.exported_model import is_exported_model
from cranioshape.storage.fits import (
    create_scan_record,
    get_fit_path,
    is_scan_available,
    read_scan_record,
)
from cranioshape.storage.hashing import hash_geometry
from cranioshape.storage.model_archive import unpack_model
from cranioshape.storage.model_directory import (
    StoredModel,
    read_stored_model,
    read_study,
    require_replaceable,
)
from cranioshape.storage.model_revision import compute_revision, has_revision
from cranioshape.storage.output_directory import open_output_directory
from cranioshape.storage.record import Job
from cranioshape.storage.reference import read_reference
from cranioshape.storage.staging import list_outputs
from cranioshape.trace.head_template import load_head_template
from cranioshape.trace.template import name_vertex


def _require_revision(directory: Path, revision: str) -> None:
    if not compute_revision(directory):
        raise InputError(
            f"The model's folder, {directory}, is gone. Open the model where it is now."
        )
    if not has_revision(directory, revision):
        raise InputError(f"The model in {directory} has changed since it was shown. Open it again.")


def _require_reports(result: JobResult) -> None:
    if not result.reports:
        raise InputError(result.problems[0] if result.problems else "There are no scans.")


def _substitute_stored_scans(request: requests.BuildModel, directory: Path) -> ModelSettings:
    """Give a subject's own file in place of a node with its geometry, which would count twice."""
    paths = {}
    for path, geometry in request.scene_scans:
        with suppress(InputError):  # no such subject, or its file is gone
            stored_path = read_scan_record(get_fit_path(directory, get_stem(path))).path
            if isinstance(geometry, Mesh) and (
                hash_geometry(read_mesh(stored_path)) == hash_geometry(geometry)
            ):
                paths[path] = stored_path
    return replace(request.settings, scans=tuple(paths.get(p, p) for p in request.settings.scans))


def _run_and_load_model(settings: ModelSettings) -> ModelView:
    _require_reports(run_model_job(settings))
    view = load_model_view(settings.output_directory)
    scan_count = len(collect_head_inputs(settings.scans))
    return replace(view, has_only_given_scans=scan_count == len(view.subjects))


def build_model(request: requests.BuildModel) -> ModelView:
    settings = _substitute_stored_scans(request, request.settings.output_directory)
    with write_scene_scans(request.scene_scans, request.scene_landmarks):
        return _run_and_load_model(settings)


def _plan_update(
    request: requests.UpdateModel, settings: ModelSettings, stored: StoredModel
) -> tuple[ModelSettings, list[str]]:
    """Return `settings` with all scans and drops, and the subjects whose scans were edited."""
    given = [create_scan_record(path) for path in collect_head_inputs(settings.scans).values()]
    hashes, paths = {scan.scan_hash for scan in given}, {scan.path.resolve() for scan in given}
    others = {n: record for n, record in stored.records.items() if record.scan_hash not in hashes}
    edited_names = [
        name
        for name, record in others.items()
        if name in settings.drop
        or (record.path.resolve() in paths and not is_scan_available(record))
    ]
    drop = list(others) if request.drops_other_subjects else edited_names
    stored_paths = [
        record.path
        for name, record in others.items()
        if request.refits_all and name not in drop and is_scan_available(record)
    ]
    if not given and not stored_paths:
        raise InputError("The model's scans are needed to fit them again. Choose their folder.")
    removed_names = set(drop) - set(edited_names)
    exclude = tuple(name for name in settings.analysis.exclude or () if name not in removed_names)
    return replace(
        settings,
        scans=(*settings.scans, *stored_paths),
        drop=tuple(drop),
        analysis=replace(settings.analysis, exclude=exclude),
        output_directory=(drop and request.backup_directory) or settings.output_directory,
    ), edited_names


def update_model(request: requests.UpdateModel) -> ModelView:
    directory, build = request.directory, request.build
    _require_revision(directory, request.revision)
    given_settings, stored = (
        _substitute_stored_scans(build, directory),
        read_stored_model(directory),
    )
    with (
        write_scene_scans(build.scene_scans, build.scene_landmarks),
        tempfile.TemporaryDirectory() as temporary_directory,
    ):
        settings, edited_names = _plan_update(request, given_settings, stored)
        table = stored.study.covariates
        # Dropping a subject deletes its covariates, which its edited scan must keep.
        rows = [{"scan": name, **table[name]} for name in edited_names if name in table]
        if rows and settings.covariates is None:
            write_table(table_path := Path(temporary_directory, "covariates.csv"), rows)
            settings = replace(settings, covariates=table_path)
        save_model(requests.SaveModel(directory, request.revision, settings.output_directory))
        view = _run_and_load_model(settings)
    is_complete = view.has_only_given_scans and settings.scans == given_settings.scans
    return replace(view, has_only_given_scans=is_complete)


def open_model(request: requests.OpenModel) -> ModelView:
    if is_exported_model(request.directory):
        raise InputError(
            f"{request.directory} is an exported model, which has no subjects to show. "
            "To score against it, choose it as the reference model."
        )
    return load_model_view(request.directory)


def restore_model(request: requests.RestoreModel) -> ModelView:
    with tempfile.TemporaryDirectory() as directory:
        unpack_model(request.archive, Path(directory))
        relocate_scene_scans(Path(directory), request.scene_scans_directory)
        run_rebuild_job(RebuildSettings(Path(directory), request.output_directory))
    return load_model_view(request.output_directory)


@contextmanager
def _apply_reviews[Settings: ReviewSettings](
    settings: Settings, reviews: Mapping[str, tuple[Review, ScanRecord]]
) -> Iterator[Settings]:
    """Yield `settings` with each subject's review, merged with the one in its record."""
    corrections: dict[str, Path | None] = {}
    accept, bare, revoke = [], [], []
    with tempfile.TemporaryDirectory() as directory:
        for index, (name, (review, record)) in enumerate(reviews.items()):
            vertex_points = {name_vertex(i): p for i, p in review.vertex_points_lps.items()}
            if points := review.points_lps | vertex_points:
                corrections[name] = path = Path(directory, f"{index}.mrk.json")
                write_landmarks(path, {**record.corrections, **points})
            elif review.clears_corrections:
                corrections[name] = None
            is_revoked = False in (review.is_accepted, review.is_bare)
            if is_revoked:
                revoke.append(name)
            if review.is_accepted:
                accept.append(name)
            # `revoke` withdraws both statements.
            if review.is_bare or (is_revoked and review.is_bare is None and record.is_bare):
                bare.append(name)
        yield replace(
            settings,
            corrections=corrections,
            accept=tuple(accept),
            bare=tuple(bare),
            revoke=tuple(revoke),
        )


def rebuild_model(request: requests.RebuildModel) -> ModelView:
    directory = request.settings.model_directory
    _require_revision(directory, request.revision)
    reviews = {
        name: (review, read_scan_record(get_fit_path(directory, name)))
        for name, review in request.reviews.items()
    }
    with (
        write_scene_scans(request.scene_scans),
        _apply_reviews(request.settings, reviews) as settings,
    ):
        _require_reports(run_rebuild_job(settings))
    return load_model_view(settings.output_directory)


def save_model(request: requests.SaveModel) -> None:
    directory = request.directory
    _require_revision(directory, request.revision)
    if request.output_directory.resolve() == directory.resolve():
        return
    with open_output_directory(request.output_directory, Job.MODEL) as output:
        stored = read_stored_model(directory)
        require_replaceable(output, stored)
        for source in list_outputs(directory) or filter(Path.is_file, directory.rglob("*")):
            target = output.staging_directory / source.relative_to(directory)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
        output.commit(stored.create_directory_record(stored.records))


def export_model(request: requests.ExportModel) -> Path:
    _require_revision(request.settings.model_directory, request.revision)
    return run_export_job(request.settings).reports[0]


def load_subject(request: requests.LoadSubject) -> requests.SubjectView:
    _require_revision(request.directory, request.revision)
    with write_scene_scans(request.scene_scans):
        template = read_study(request.directory).template
        return load_subject_view(template, request.directory, request.name)


def load_gallery(request: requests.LoadGallery) -> requests.GalleryView:
    _require_revision(request.directory, request.revision)
    return load_gallery_view(request.directory)


def load_texture(request: requests.LoadTexture) -> requests.TextureView:
    path = request.scan_path
    with prefix_input_errors(path):
        coloured = read_coloured_mesh(path) if path.is_file() else None
    return requests.TextureView(*(coloured or (None, np.zeros((0, 3), np.uint8))))


def score_scans(request: requests.ScoreScans) -> requests.ScoreView:
    with write_scene_scans(request.scene_scans):
        name, path = list(collect_head_inputs(request.settings.scans).items())[-1]
        reviews = {name: (request.review, ScanRecord(path, ""))}
        with _apply_reviews(request.settings, reviews) as settings:
            if isinstance(settings, ScoreSettings):
                if request.revision:
                    _require_revision(settings.model_directory, request.revision)
                result = run_score_job(settings)
                template = read_reference(settings.model_directory).study.template
            else:
                result, template = run_measure_job(settings), load_head_template()
        _require_reports(result)
        subject = load_subject_view(template, settings.output_directory, to_valid_unicode(name))
    report = result.reports[0]
    return requests.ScoreView(subject, report, report.read_text("utf-8"), tuple(result.problems))


def summarize_covariates(request: requests.SummarizeTable) -> TableSummary:
    directory = request.model_directory
    stored_format = read_study(directory).table_format if directory else TableFormat()
    names = list(dict.fromkeys([*collect_head_inputs(request.scans), *request.subject_names]))
    return summarize_table(request.path, names, request.table_format, stored_format)
