"""Finds the header of a sheet, and keys its rows by that."""

from collections.abc import Mapping

from cranioshape.covariates.roles import match_stated_roles
from cranioshape.covariates.scan_column import KEY_WORDS, ScanMatcher
from cranioshape.covariates.schema import Row, normalize_text, split_words
from cranioshape.io.tables import Sheet
from cranioshape.schema.errors import InputError

_HEADER_WORDS = {*KEY_WORDS, "age", "sex", "gender", "group", "side", "visit", "date", "dob"}


def parse_sheet(
    sheet: Sheet, match_scans: ScanMatcher, stated_roles: Mapping[str, str]
) -> list[Row]:
    """Return the rows below the header, which is below any title and above the first scan."""
    rows = [row for row in sheet if sum(map(bool, row)) > 1 or any(map(match_scans, row))]
    first_scan_index = next(
        (i for i, row in enumerate(rows) if i and any(map(match_scans, row))), 0
    )
    if not first_scan_index:
        return []

    def score_header(index: int) -> tuple[int, int, int]:
        # Names such as scan_01 contain header words too, but headers contain no digits.
        cells = [cell for cell in rows[index] if cell and not any(map(str.isdigit, cell))]
        header_word_count = sum(bool(_HEADER_WORDS & set(split_words(cell))) for cell in cells)
        return len(match_stated_roles(rows[index], stated_roles)), header_word_count, len(cells)

    header_index = max(range(first_scan_index), key=score_header)
    header = [name or f"column {i}" for i, name in enumerate(rows[header_index], 1)]
    normalized_names = list(map(normalize_text, header))
    if duplicates := [name for name in header if normalized_names.count(normalize_text(name)) > 1]:
        raise InputError(f"has two columns named '{duplicates[0]}'")
    body = [row for row in rows[header_index + 1 :] if row != rows[header_index]]
    if long_rows := [row for row in body if any(row[len(header) :])]:
        raise InputError(f"the row of '{long_rows[0][0]}' has more cells than the header")
    return [dict(zip(header, row + [""] * len(header), strict=False)) for row in body]
