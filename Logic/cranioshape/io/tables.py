"""Reads tables from CSV files and workbooks, and writes CSV."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from cranioshape.io.files import get_suffix, wrap_read_errors
from cranioshape.schema.errors import InputError

type Cell = str | float | None
type Sheet = list[list[str]]
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
UNEVALUATED_FORMULA = "#UNEVALUATED!"
"""The text of a workbook's cell whose formula has no stored result."""
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def format_cell(value: Cell) -> Cell:
    if isinstance(value, str):
        is_formula = value.startswith(_FORMULA_PREFIXES) and not re.fullmatch(r"-[\d.,]+", value)
        # A spreadsheet would run such text as a formula; the apostrophe marks it as text.
        return f"'{value}" if is_formula else value
    return value if value is None else round(value, 4 if abs(value) < 0.01 else 3)


def _unescape_formula(text: str) -> str:
    return text.removeprefix("'") if text[1:].startswith(_FORMULA_PREFIXES) else text


def write_table(
    path: Path,
    rows: Iterable[Mapping[str, Cell]],
    columns: Sequence[str] | None = None,
    encoding: str = "utf-8-sig",
) -> None:
    """Write CSV, by default with every column that any row has.

    Args:
        encoding: By default with a byte-order mark, without which Excel garbles accents.
    """
    if columns is None:
        rows = list(rows)
        columns = list(dict.fromkeys(column for row in rows for column in row))
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.writer(file)
        writer.writerow(map(format_cell, columns))
        writer.writerows([format_cell(row.get(column)) for column in columns] for row in rows)


def _score_regularity(rows: Sheet) -> tuple[int, int]:
    widths = Counter(len(row) for row in rows if len(row) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 0))


def has_legacy_encoding(path: Path) -> bool:
    """Return whether `path` is a text table in a code page, which the file cannot name."""
    import ftfy

    is_text = get_suffix(path) in _TEXT_SUFFIXES and path.is_file()
    return is_text and not ftfy.guess_bytes(path.read_bytes())[1].startswith("utf")


def _decode_text(path: Path, encoding: str) -> str:
    import ftfy

    if encoding:
        return path.read_bytes().decode(encoding)
    # UTF-16, UTF-8 or else Windows-1252. Statistical detection fails with few accents.
    text, assumed_encoding = ftfy.guess_bytes(path.read_bytes())
    # Western languages have no such runs, while other scripts consist of them.
    if not assumed_encoding.startswith("utf") and re.search(r"[^\0-\x7f\s]{3}", text):
        raise InputError(
            "is neither Unicode nor Western text. Save it as CSV UTF-8, or state its encoding, "
            "as in --encoding cp1251"
        )
    return text


def read_sheets(path: Path, encoding: str = "") -> list[Sheet]:
    """Return the rows of each visible sheet of a workbook, or of a CSV file, as text."""
    with wrap_read_errors(path, "table", (*_TEXT_SUFFIXES, *WORKBOOK_SUFFIXES)):
        if get_suffix(path) in WORKBOOK_SUFFIXES:
            from cranioshape.io.workbooks import read_workbook

            if encoding:
                raise InputError(f"is a workbook, so the encoding '{encoding}' does not apply")
            sheets = read_workbook(path)
        else:
            text = re.sub("[\0\ufeff]", "", _decode_text(path, encoding))
            candidates = (
                list(csv.reader(io.StringIO(text, newline=""), delimiter=d, skipinitialspace=True))
                for d in "\t;,|"
            )
            sheets = [max(candidates, key=_score_regularity)]
    return [[[_unescape_formula(cell.strip()) for cell in row] for row in rows] for rows in sheets]


def read_records(path: Path) -> list[dict[str, str]]:
    """Return the rows of a table that `write_table` wrote."""
    with (
        wrap_read_errors(path, "table", (".csv",)),
        path.open(newline="", encoding="utf-8-sig") as file,
    ):
        return [
            {_unescape_formula(c): _unescape_formula(v) for c, v in row.items()}
            for row in csv.DictReader(file)
        ]
