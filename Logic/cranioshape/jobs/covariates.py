"""Reads the table of covariates for `model`, `rebuild` and `score`, and previews it."""

import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cranioshape.covariates.header import parse_sheet
from cranioshape.covariates.roles import apply_roles, assign_roles, match_stated_roles
from cranioshape.covariates.scan_column import build_scan_matcher
from cranioshape.covariates.schema import Row
from cranioshape.covariates.table import JoinedTable, interpret_table, join_table, merge_covariates
from cranioshape.io.tables import has_legacy_encoding, read_sheets
from cranioshape.schema.errors import InputError, prefix_input_errors
from cranioshape.schema.notes import Note, NoteCode
from cranioshape.schema.table_format import (
    INFERRED_FORMAT,
    ColumnSummary,
    TableFormat,
    TableSummary,
)
from cranioshape.shape_model.study import Study

_log = logging.getLogger("cranioshape")


def _select_encoding(path: Path, table_format: TableFormat, stored_format: TableFormat) -> str:
    return table_format.encoding or (stored_format.encoding if has_legacy_encoding(path) else "")


def _read_table(
    path: Path,
    names: Collection[str],
    added_names: Collection[str],
    table_format: TableFormat,
    stored_format: TableFormat,
) -> JoinedTable:
    encoding = _select_encoding(path, table_format, stored_format)
    sheets = read_sheets(path, encoding)
    roles = dict(table_format.apply_to(stored_format).column_roles)
    joined = join_table(sheets, names, roles, added_names)
    header = [joined.scan_column, *joined.roles]
    for column, role in table_format.column_roles:
        if not match_stated_roles(header, {column: role}):
            raise InputError(f"has no column '{column}' ({', '.join(header)})")
    if not encoding and has_legacy_encoding(path):
        example = next((c for rows in sheets for row in rows for c in row if not c.isascii()), "")
        note = Note(NoteCode.ASSUMED_ENCODING, private_text=f"'{example}'")
        return replace(joined, notes=[*joined.notes, note])
    return joined


def read_covariates(
    path: Path,
    names: Collection[str],
    needs_ages: bool = True,
    added_names: Collection[str] = (),
    table_format: TableFormat = INFERRED_FORMAT,
    stored_format: TableFormat = INFERRED_FORMAT,
) -> tuple[dict[str, Row], list[Note]]:
    """Return the row of each scan in `names`, and notes on the interpretation of `path`.

    Args:
        needs_ages: Derive missing ages from dates.
        added_names: Those of `names` that this run adds to an existing model.
        table_format: What this run states. All of it must apply to `path`.
        stored_format: What earlier runs stated. It is used where it applies.
    """
    with prefix_input_errors(path):
        joined = _read_table(path, names, added_names, table_format, stored_format)
        return interpret_table(joined, needs_ages)


def load_covariates(
    study: Study,
    path: Path | None,
    names: Collection[str],
    needs_ages: bool = True,
    table_format: TableFormat = INFERRED_FORMAT,
) -> Study:
    """Replace the covariates and notes of `study` by those of `path`. None clears them."""
    if not path:
        return replace(study, table_format=INFERRED_FORMAT).replace_covariates({}, [], names)
    table, notes = read_covariates(path, names, needs_ages, (), table_format, study.table_format)
    study = replace(study, table_format=table_format.apply_to(study.table_format))
    return study.replace_covariates(table, notes, names)


def add_covariates(
    study: Study,
    table: dict[str, Row],
    notes: list[Note],
    names: Collection[str],
    table_format: TableFormat,
) -> Study:
    """Add the rows of `table` to those of `study`, whose columns take this run's roles too."""
    table_format, stored = table_format.apply_to(study.table_format), study.covariates
    if stored:
        # A stored copy of a column, under its role's name, already has that role.
        columns = next(iter(stored.values()))
        stated_roles = {c: role for c, role in table_format.column_roles if role not in columns}
        stored, _ = apply_roles(stored, assign_roles(list(stored.values()), stated_roles))
    study = replace(study, table_format=table_format)
    return study.replace_covariates(merge_covariates(stored, table), notes, names)


def _summarize_columns(rows: Collection[Row], roles: Mapping[str, str]) -> list[ColumnSummary]:
    return [
        ColumnSummary(column, role, next((row[column] for row in rows if row[column]), ""))
        for column, role in roles.items()
    ]


def _summarize_unjoined_columns(
    path: Path, names: Collection[str], table_format: TableFormat, stored_format: TableFormat
) -> list[ColumnSummary]:
    """Return the columns of a table whose scan column is unclear, so that the user can state it."""
    roles = dict(table_format.apply_to(stored_format).column_roles)
    with suppress(InputError):
        for sheet in read_sheets(path, _select_encoding(path, table_format, stored_format)):
            if rows := parse_sheet(sheet, build_scan_matcher(names), roles):
                return _summarize_columns(rows, assign_roles(rows, roles))
    return []


def summarize_table(
    path: Path,
    names: Collection[str],
    table_format: TableFormat,
    stored_format: TableFormat = INFERRED_FORMAT,
) -> TableSummary:
    """Return the roles that a job would give the columns of `path`, and its notes or its error."""
    columns: list[ColumnSummary] = []
    try:
        joined = _read_table(path, names, (), table_format, stored_format)
        if joined.scan_column not in joined.roles:
            columns.append(ColumnSummary(joined.scan_column, "scan", next(iter(joined.rows))))
        columns += _summarize_columns(joined.rows.values(), joined.roles)
        messages = [note.message for note in interpret_table(joined, needs_ages=True)[1]]
    except InputError as error:
        columns = columns or _summarize_unjoined_columns(path, names, table_format, stored_format)
        messages = [f"{path.name}: {error}"]
    return TableSummary(tuple(columns), tuple(messages))


def log_notes(study: Study) -> None:
    """Log the notes in full. Reports show them redacted."""
    for note in study.notes:
        _log.warning("%s", note.message)
