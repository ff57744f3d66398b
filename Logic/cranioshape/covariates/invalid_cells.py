"""Finds cells that hold no value although they are not empty."""

import re
from collections.abc import Mapping

from cranioshape.covariates.schema import Row, get_group_labels, normalize_text
from cranioshape.io.tables import UNEVALUATED_FORMULA
from cranioshape.schema.errors import InputError
from cranioshape.schema.notes import Note, NoteCode
from cranioshape.schema.settings import DAYS_PER_UNIT
from cranioshape.schema.table_format import NO_ROLE

_MISSING_VALUE_CODE = re.compile("99+|888+|777+")
_MIN_OTHER_AGE_COUNT = 3
_FORMULA_ADVICE = "a formula has no stored result; open and save the file in a spreadsheet program"


def _find_missing_value_codes(cells: list[str], unit_name: str) -> set[str]:
    """Return the codes, such as 999, among the ages `cells`. An age of 99 days is no code."""
    codes = set(filter(_MISSING_VALUE_CODE.fullmatch, cells))
    ages = [
        float(cell.replace(",", "."))
        for cell in cells
        if cell not in codes and re.fullmatch(r"\d+([.,]\d+)?", cell)
    ]
    return {
        code
        for code in codes
        if len(code) > (3 if unit_name == "days" else 2)
        or (len(ages) >= _MIN_OTHER_AGE_COUNT and int(code) > 2 * max(ages))
    }


def clear_invalid_cells(
    table: Mapping[str, Row], roles: Mapping[str, str]
) -> tuple[dict[str, Row], list[Note]]:
    """Return `table` without codes for an unknown age and without unevaluated formulas.

    Raises:
        InputError: A column with a role has an unevaluated formula.
    """
    cleared_table, notes = {name: dict(row) for name, row in table.items()}, []
    for column, role in roles.items():
        cells, causes = [row[column] for row in table.values()], {}
        if UNEVALUATED_FORMULA in cells:
            if role != NO_ROLE:
                name = list(table)[cells.index(UNEVALUATED_FORMULA)]
                raise InputError(f"subject '{name}': under '{column}', {_FORMULA_ADVICE}")
            causes[UNEVALUATED_FORMULA] = _FORMULA_ADVICE
        if (unit_name := role.removeprefix("age_")) in DAYS_PER_UNIT:
            for code in sorted(_find_missing_value_codes(cells, unit_name)):
                causes[code] = f"{code} is a code for an unknown age; add its unit if it is real"
        for row in cleared_table.values():
            row[column] = "" if row[column] in causes else row[column]
        notes += [Note(NoteCode.CELLS_READ_AS_EMPTY, (), (column,), c) for c in causes.values()]
    return cleared_table, notes


def note_missing_groups(table: Mapping[str, Row]) -> list[Note]:
    """Note the cells, such as "NA", that have text but put their scan in no group."""
    labels = get_group_labels(table, None)
    cells = {
        cell
        for name, row in table.items()
        for column, cell in row.items()
        if cell and name not in labels and normalize_text(column) == "group"
    }
    text = f"{', '.join(map(repr, sorted(cells)))} names no group"
    return [Note(NoteCode.CELLS_READ_AS_EMPTY, (), ("group",), text)] if cells else []
