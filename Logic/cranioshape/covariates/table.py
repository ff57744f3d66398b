"""Joins a spreadsheet of covariates to the scans."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from cranioshape.covariates.age_from_dates import derive_ages
from cranioshape.covariates.header import parse_sheet
from cranioshape.covariates.invalid_cells import clear_invalid_cells, note_missing_groups
from cranioshape.covariates.roles import (
    apply_roles,
    assign_roles,
    get_role_kind,
    match_stated_roles,
    note_unused_columns,
)
from cranioshape.covariates.scan_column import build_scan_matcher, find_scan_column
from cranioshape.covariates.schema import (
    SPELLINGS,
    Row,
    find_column_roles,
    is_missing,
    normalize_text,
    parse_covariates,
)
from cranioshape.io.tables import Sheet
from cranioshape.schema.errors import InputError
from cranioshape.schema.notes import Note, NoteCode


@dataclass(frozen=True)
class JoinedTable:
    """The rows of the scans, as they are written, and the roles of the columns."""

    rows: dict[str, Row]
    """By scan, without `scan_column`."""
    scan_column: str
    roles: dict[str, str]
    """One of `COLUMN_ROLES` for each column of `rows`."""
    notes: list[Note]


def _merge_repeated_row(name: str, first: Row, second: Row) -> Row:
    if any(cell and first[column] and cell != first[column] for column, cell in second.items()):
        raise InputError(f"has different rows for '{name}'; give each scan one")
    return {column: first[column] or cell for column, cell in second.items()}


def join_table(
    sheets: Sequence[Sheet],
    names: Collection[str],
    stated_roles: Mapping[str, str],
    added_names: Collection[str] = (),
) -> JoinedTable:
    """Find the row of each scan in `names`, and the role of each column.

    Args:
        stated_roles: By header. One that `sheets` lack is ignored.
        added_names: Those of `names` that this run adds to an existing model.
    """
    match_scans = build_scan_matcher(names)
    parsed_sheets = [parse_sheet(sheet, match_scans, stated_roles) for sheet in sheets]
    scan_column = find_scan_column(parsed_sheets, match_scans, added_names, stated_roles)
    if not scan_column:
        example = next(iter(names), "")
        raise InputError(f"has no header over a column of the scans' names, such as '{example}'")
    table: dict[str, Row] = {}
    unmatched_cells = []
    # Where a column is stated to name both the scans and the people, it stays in the rows.
    stated_role = match_stated_roles([scan_column.column], stated_roles).get(scan_column.column)
    for row in scan_column.rows:
        cells = {c: row[c] for c in row if c != scan_column.column or stated_role == "child"}
        match match_scans(cell := row[scan_column.column]):
            case []:
                if not is_missing(cell):
                    unmatched_cells.append(cell)
            case [name]:
                table[name] = _merge_repeated_row(name, table.get(name, cells), cells)
            case candidates:
                raise InputError(f"'{cell}' could be the scan {' or '.join(candidates)}")

    rows, notes = list(table.values()), note_unmatched_scans(names, table)
    if unmatched_cells:
        notes.append(Note(NoteCode.UNMATCHED_ROWS, private_text=", ".join(unmatched_cells)))
    roles = assign_roles(rows, stated_roles)
    notes += note_unused_columns(rows, roles, stated_roles)
    return JoinedTable(table, scan_column.column, roles, notes)


def interpret_table(joined: JoinedTable, needs_ages: bool) -> tuple[dict[str, Row], list[Note]]:
    """Return the validated rows of `joined`, as a study stores them, and all notes.

    Args:
        needs_ages: Derive missing ages from dates.
    """
    table, cell_notes = clear_invalid_cells(joined.rows, joined.roles)
    table, role_notes = apply_roles(table, joined.roles)
    parse_covariates(table, table)  # raises for an invalid cell
    table, age_notes = derive_ages(table, joined.roles) if needs_ages else (table, [])
    return table, [*joined.notes, *role_notes, *cell_notes, *age_notes, *note_missing_groups(table)]


def fill_blank_cells(row: Row, values_by_role: Mapping[str, object]) -> Row:
    """Return `row` with those of `values_by_role` for which it has no value.

    Args:
        values_by_role: By "child", "sex", "side" or "age_months". None and "" are no value.
    """
    columns = {role.replace(" in ", "_"): c for role, c in find_column_roles(row).items()}
    stated_kinds = {
        get_role_kind(role)
        for role, column in columns.items()
        if not is_missing(row[column])
        and normalize_text(row[column]) not in SPELLINGS.get(role, {}).get("", ())
    }
    return row | {
        columns.get(role, role): str(value)
        for role, value in values_by_role.items()
        if value not in (None, "") and get_role_kind(role) not in stated_kinds
    }


def note_unmatched_scans(names: Collection[str], table: Mapping[str, Row]) -> list[Note]:
    unmatched_names = tuple(name for name in names if name not in table)
    return [Note(NoteCode.UNMATCHED_SCANS, scan_names=unmatched_names)] if unmatched_names else []


def merge_covariates(stored: Mapping[str, Row], given: Mapping[str, Row]) -> dict[str, Row]:
    """Add the `given` rows to `stored`, replacing those of the same subjects.

    Columns are one column if they have the same name or role, such as "Sex" and "gender". Every
    row of the result has every column.
    """
    retained = {name: row for name, row in stored.items() if name not in given}
    stored_columns, given_columns = (next(iter(t.values()), {}) for t in (retained, given))
    by_name, by_role = (
        {normalize_text(c): c for c in given_columns},
        find_column_roles(given_columns),
    )
    aliases = {
        c: by_name[normalize_text(c)] for c in stored_columns if normalize_text(c) in by_name
    }
    for role, column in find_column_roles(stored_columns).items():
        if role in by_role and by_role[role] not in aliases.values():
            aliases[column] = by_role[role]
    rows = {n: {aliases.get(c, c): cell for c, cell in row.items()} for n, row in retained.items()}
    rows |= given
    blank_row = {column: "" for row in rows.values() for column in row}
    return {name: blank_row | rows[name] for name in {**stored, **given}}
