"""Loads a model's results as the views that the TRACE module shows."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from cranioshape.covariates.schema import get_group_labels
from cranioshape.geometry.closest_points import SurfaceLocator
from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.transforms import fit_similarity, get_scale_factor, transform_points
from cranioshape.io.meshes import read_point_arrays
from cranioshape.io.tables import format_cell, read_records
from cranioshape.jobs.fitting import read_recorded_scan
from cranioshape.schema.errors import InputError, prefix_input_errors
from cranioshape.schema.flags import Usage
from cranioshape.schema.settings import parse_mm_per_unit
from cranioshape.schema.shape_requests import (
    FitView,
    GalleryView,
    ModelView,
    ShapeView,
    SubjectSummary,
    SubjectView,
    TableColumns,
    TrendSummary,
)
from cranioshape.shape_model.outcome_tests import SIGNIFICANCE_LEVEL
from cranioshape.shape_model.records import ScanRecord
from cranioshape.shape_model.shape_tests import UNDERPOWERED_TEXT
from cranioshape.shape_model.study import Study
from cranioshape.storage.fits import FitStore, get_fit_path, read_fit, read_scan_record
from cranioshape.storage.group_results import REGRESSIONS_FILE, read_group_means, read_regressions
from cranioshape.storage.model_archive import pack_model
from cranioshape.storage.model_directory import read_stored_model, read_study
from cranioshape.storage.model_file import MODEL_FILE, ShapeModel
from cranioshape.storage.model_revision import compute_revision
from cranioshape.trace.fit import Fit
from cranioshape.trace.template import Template

_MAX_MODE_COUNT = 10
_MAX_ON_FIT_DISTANCE_MM = 0.6
_MAX_GALLERY_VERTEX_COUNT = 400_000
_QUALITY_COLUMNS = ("modes", "compactness", "generalisation_mm", "specificity_mm")

type _Row = Mapping[str, str]


def _read_optional_table(path: Path) -> list[dict[str, str]]:
    with prefix_input_errors(path):
        return read_records(path) if path.exists() else []


def _parse_column(name: str, cells: list[str]) -> np.ndarray | list[str]:
    """Return numbers where possible. Identifiers with leading zeros stay text."""
    is_label = name == "name" or any(cell[:1] == "0" and cell[1:2].isdigit() for cell in cells)
    if any(cells) and not is_label:
        with suppress(ValueError):
            return np.array([float(cell or "nan") for cell in cells])
    return [str(format_cell(cell)) for cell in cells]


def _read_optional_columns(path: Path) -> TableColumns:
    rows = _read_optional_table(path)
    return {name: _parse_column(name, [row[name] for row in rows]) for name in next(iter(rows), ())}


def _summarize_subject(directory: Path, row: _Row, study: Study) -> SubjectSummary:
    usage, record = Usage(row["used"]), ScanRecord(Path(row["file"]), "")
    with suppress(InputError):  # selecting the subject reports a damaged fit
        record = read_scan_record(get_fit_path(directory, row["name"]))
    return SubjectSummary(
        name=row["name"],
        usage=usage,
        reason=row["reason"],
        fit_error_mm=float(row["fit_error_mm"]) if row["fit_error_mm"] else None,
        is_flagged=usage is Usage.UNUSED and row["name"] not in study.analysis.exclude,
        review=record.review_marks,
        scan_path=str(record.path),
    )


def _describe_test(p_values: np.ndarray, mean_mm: Mesh) -> str:
    fraction = np.average(p_values <= SIGNIFICANCE_LEVEL, weights=mean_mm.vertex_areas)
    extent = f"{fraction:.1%} of the surface" if fraction else "No part of the surface"
    return (
        f"{extent} differs significantly (the smallest corrected p is {np.nanmin(p_values):.2g})."
    )


def _load_shape_view(directory: Path, study: Study) -> ShapeView:
    with prefix_input_errors(directory / MODEL_FILE):
        model = ShapeModel.load(directory / MODEL_FILE)
    mean_mm = model.mean_shape_mm
    differences_mm: dict[str, np.ndarray] = {}
    captions: dict[str, str] = {}

    def add_difference(label: str, method: str, values_mm: np.ndarray, p_values: np.ndarray) -> str:
        caption = f"{label}: {method.rstrip('.')}."
        if UNDERPOWERED_TEXT not in method:
            caption = f"{_describe_test(p_values, mean_mm)} {caption}"
        is_significant = p_values <= SIGNIFICANCE_LEVEL
        for title, mask in ((label, True), (f"{label}, where significant", is_significant)):
            differences_mm[title] = np.where(mask, np.nan_to_num(values_mm), 0)  # NaN is untested
            captions[title] = caption
        return caption

    for row in _read_optional_table(directory / "groups.csv"):
        label = f"{row['group']} - {row['baseline']}"
        if row.get("file"):
            arrays = read_point_arrays(directory / row["file"])
            add_difference(label, row["method"], arrays["difference_mm"], arrays["p"])
        else:
            captions[label] = f"{label}: {row['method'].rstrip('.')}."
    for row in _read_optional_table(directory / REGRESSIONS_FILE):
        if not row.get("file"):
            captions[row["predictor"]] = f"{row['predictor']}: {row['method'].rstrip('.')}."
    trends, summaries = read_regressions(directory), []
    for each in trends:
        label = f"{each.predictor} from {each.minimum:.4g} to {each.maximum:.4g}"
        values_mm = (each.maximum - each.minimum) * each.outwards_mm
        caption = add_difference(label, each.method, values_mm, each.p)
        summaries.append(
            TrendSummary(each.predictor, each.minimum, each.mean, each.maximum, caption)
        )
    return ShapeView(
        mean_mm=mean_mm,
        modes_mm=model.modes[:_MAX_MODE_COUNT] * model.std_mm[:_MAX_MODE_COUNT, None, None],
        explained_variance_ratios=model.variance_shares,
        differences_mm=differences_mm,
        comparison_captions=captions,
        template_indices=study.region_indices,
        group_means_mm=read_group_means(directory),
        trends=tuple(summaries),
        trend_coefficients_mm=tuple(np.stack([each.shape_mm, each.slope_mm]) for each in trends),
    )


def load_model_view(directory: Path) -> ModelView:
    study, rows = read_study(directory), _read_subject_rows(directory)
    subjects = sorted(
        (_summarize_subject(directory, row, study) for row in rows.values()),
        key=lambda subject: (not subject.is_flagged, -(subject.fit_error_mm or 0)),
    )
    sorted_rows = [rows[subject.name] for subject in subjects]
    has_shape = any(subject.usage is Usage.MODELLED for subject in subjects)
    shape = _load_shape_view(directory, study) if has_shape else None
    mode_count = len(shape.explained_variance_ratios) if shape else 0
    score_columns = [f"score_{index + 1}" for index in range(mode_count)]
    groups = get_group_labels(study.covariates, study.analysis.compare)
    quality_rows = _read_optional_table(directory / "quality.csv")
    return ModelView(
        directory=directory,
        revision=compute_revision(directory),
        archive=pack_model(directory),
        analysis=study.analysis,
        backbone=study.backbone,
        refine=study.refine,
        notes=tuple(note.message for note in study.notes),
        subjects=tuple(subjects),
        groups=tuple(groups.get(subject.name, "") for subject in subjects),
        table={
            column: _parse_column(column, [row[column] for row in sorted_rows])
            for column in sorted_rows[0]
            if column not in score_columns[_MAX_MODE_COUNT:]
        },
        shape=shape,
        scores=np.array([[float(row[c] or "nan") for c in score_columns] for row in sorted_rows]),
        quality={
            column: np.array([float(row[column]) for row in quality_rows])
            for column in _QUALITY_COLUMNS
            if quality_rows
        },
        statistics=_read_optional_columns(directory / "statistics.csv"),
        classification=_read_optional_columns(directory / "classification.csv"),
    )


def _compute_stage_vertices(fit: Fit, template: Template) -> np.ndarray:
    stages_mm = [
        template.spline(template.coarse_spline(transform_points(fit.scan_to_frame, controls)))
        for controls in fit.stage_controls
    ]
    vertices_mm = np.reshape(stages_mm, (-1, *fit.vertices.shape))
    return transform_points(np.linalg.inv(fit.scan_to_frame), vertices_mm).astype(np.float32)


def _get_mm_per_unit(fit: Fit, row: _Row) -> float:
    """If the scan's unit is unknown, return the length that gives `fit` the frame's size."""
    unit = row["unit"].removesuffix(" mm")
    return parse_mm_per_unit(unit) if unit else get_scale_factor(fit.scan_to_frame)


def _read_subject_rows(directory: Path) -> dict[str, dict[str, str]]:
    with prefix_input_errors(directory / "subjects.csv"):
        return {row["name"]: row for row in read_records(directory / "subjects.csv")}


def load_subject_view(template: Template, directory: Path, name: str) -> SubjectView:
    """Load the subject `name` from `directory`, which holds a model, scores or measures."""
    if (row := _read_subject_rows(directory).get(name)) is None:
        raise InputError(f"The model has no subject '{name}'.")
    record, scan, scan_error = read_scan_record(get_fit_path(directory, name)), None, ""
    try:
        scan = read_recorded_scan(record)
    except InputError as error:
        scan_error = f"The scan {record.path} {error}."
    if not record.fit_path:
        return SubjectView(row, scan, scan_error)

    fit, maps_path = read_fit(record), directory / f"maps/{name}.vtp"
    mesh, is_off_fit = fit.to_mesh(template), None
    maps = read_point_arrays(maps_path) if maps_path.exists() else {}
    if scan:
        distances = SurfaceLocator(mesh).find_closest(scan.vertices, candidate_count=2).distances
        is_off_fit = get_scale_factor(fit.scan_to_frame) * distances > _MAX_ON_FIT_DISTANCE_MM
    landmarks = template.interpolate_landmarks(mesh.vertices)
    fit_view = FitView(
        mesh=mesh,
        maps={key: values for key, values in maps.items() if key not in ("seen", "state")},
        template_to_scan=fit_similarity(template.mesh_mm.vertices, mesh.vertices),
        landmarks=landmarks,
        is_scan_off_fit=is_off_fit,
        vertex_states=fit.vertex_states,
        stage_vertices=_compute_stage_vertices(fit, template),
        control_indices=template.control_indices,
        mm_per_unit=_get_mm_per_unit(fit, row),
    )
    return SubjectView(
        row, scan, scan_error, fit_view, record.review_marks, dict(record.corrections)
    )


def cluster_template_vertices(
    template: Template, vertex_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return at most `vertex_count` of the template's vertex indices, and triangles on them."""
    mesh = template.mesh_mm
    if len(mesh.vertices) <= vertex_count:
        return np.arange(len(mesh.vertices)), mesh.triangles
    indices = template.control_indices[:vertex_count]
    triangles = KDTree(mesh.vertices[indices]).query(mesh.vertices)[1][mesh.triangles]
    return indices, triangles[(triangles != np.roll(triangles, 1, 1)).all(1)]


def load_gallery_view(directory: Path) -> GalleryView:
    stored, rows = read_stored_model(directory), _read_subject_rows(directory)
    fits, template = FitStore(stored.records), stored.study.template
    indices, triangles = cluster_template_vertices(template, _MAX_GALLERY_VERTEX_COUNT // len(fits))
    vertices_mm, errors_mm = [], []
    for name, fit in fits.items():
        vertices_mm.append(transform_points(fit.scan_to_frame, fit.vertices[indices]))
        errors_mm.append(_get_mm_per_unit(fit, rows[name]) * fit.distances[indices])
    return GalleryView(
        tuple(fits), np.array(vertices_mm, np.float32), triangles, np.array(errors_mm)
    )
