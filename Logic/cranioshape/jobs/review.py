"""Applies a reviewer's corrections, acceptances and declarations to the records of scans."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from cranioshape.io.landmarks import read_landmarks
from cranioshape.schema.errors import InputError, prefix_input_errors
from cranioshape.schema.shape_settings import ReviewSettings
from cranioshape.shape_model.measures import EXTREMAL_LANDMARKS
from cranioshape.shape_model.records import ScanRecord
from cranioshape.storage.fits import require_unchanged_scan
from cranioshape.trace.fit import Landmarks
from cranioshape.trace.template import Template


def _read_corrections(path: Path | None, template: Template) -> Landmarks:
    if path is None:
        return {}
    with prefix_input_errors(path):
        points = {n: p for n, p in read_landmarks(path).items() if n not in EXTREMAL_LANDMARKS}
        # Raises for a label that names no point of the template.
        template.interpolate_correction_targets(points, template.mesh_mm.vertices)
    return points


def apply_review(
    records: Mapping[str, ScanRecord], settings: ReviewSettings, template: Template
) -> dict[str, ScanRecord]:
    """Return the records that `settings` names. Those that must be fitted again have no fit."""
    if settings.bare and template.is_custom:
        raise InputError("only a head can be declared bare, and this model has a custom template")
    reviewed = {}
    for name in settings.reviewed_names:
        if name not in records:
            raise InputError(f"there is no subject '{name}' to correct, accept or declare bare")
        stored, is_revoked = records[name], name in settings.revoke
        record = replace(
            stored, is_bare=name in settings.bare or (stored.is_bare and not is_revoked)
        )
        if name in settings.corrections:
            corrections = _read_corrections(settings.corrections[name], template)
            record = replace(record, corrections=corrections)
        if not record.has_same_constraints(stored):
            with prefix_input_errors(record.path):
                require_unchanged_scan(record)
            record = record.discard_fit()
        is_accepted = name in settings.accept or (record.is_accepted and not is_revoked)
        reviewed[name] = replace(record, is_accepted=is_accepted)
    return reviewed


def require_reviewed_fits(records: Mapping[str, ScanRecord], settings: ReviewSettings) -> None:
    """Raise `InputError` if a reviewed scan has no fit, so that its stored fit is not lost."""
    for name in settings.reviewed_names:
        if not records[name].fit_path:
            raise InputError(f"{records[name].path}: {records[name].failure}")
