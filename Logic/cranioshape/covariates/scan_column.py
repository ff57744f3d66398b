"""Finds the column of a table that names the scans."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from cranioshape.covariates.roles import match_stated_roles
from cranioshape.covariates.schema import (
    SUBJECT_WORDS,
    Row,
    find_column_roles,
    normalize_text,
    split_words,
)
from cranioshape.io.files import get_suffix
from cranioshape.io.meshes import MESH_SUFFIXES
from cranioshape.schema.errors import InputError

type ScanMatcher = Callable[[str], list[str]]
"""Returns the scans that a cell could name."""
_SCAN_WORDS = {"name", "scan", "file", "filename", "mesh"}
KEY_WORDS = {*_SCAN_WORDS, *SUBJECT_WORDS, "id"}
_NUMBER = re.compile(r"(0|[1-9]\d*)\.?")


def _normalize_scan_name(name: str) -> str:
    name = normalize_text(Path(name).stem if get_suffix(Path(name)) in MESH_SUFFIXES else name)
    # Spreadsheets strip the zeros from 007.
    return str(int(name)) if name.isdecimal() else name


def build_scan_matcher(names: Collection[str]) -> ScanMatcher:
    names_by_key: dict[str, list[str]] = {}
    for name in names:
        names_by_key.setdefault(_normalize_scan_name(name), []).append(name)

    @cache
    def match_scans(cell: str) -> list[str]:
        # A scan's name begins with its parent directories if two files have the same name.
        is_path = any(map(str.isalpha, cell))  # and no date
        parts = re.split(r"[/\\]", cell) if is_path else [cell]
        suffix_matches = (
            names_by_key.get(_normalize_scan_name("_".join(parts[n:]))) for n in range(len(parts))
        )
        return [cell] if cell in names else next(filter(None, suffix_matches), [])

    return match_scans


@dataclass(frozen=True)
class ScanColumn:
    """A column that names some of the scans."""

    column: str
    rows: list[Row]
    matches: list[tuple[str, Row]]
    added_names: Collection[str]
    """Scans being added to a model. A column of patient IDs may name only their first visits."""

    @cached_property
    def rows_by_scan(self) -> dict[str, Row]:
        return dict(self.matches)

    @property
    def is_unambiguous(self) -> bool:
        """Scans numbered 1, 2, 3 also match a column of visits, ranks or row numbers."""
        is_numbered = all(_NUMBER.fullmatch(row[self.column]) for _, row in self.matches)
        return not is_numbered or bool(_SCAN_WORDS & set(split_words(self.column)))

    @property
    def _is_row_index(self) -> bool:
        """R and pandas write one, with an empty header."""
        return self.column == "column 1" and not self.is_unambiguous

    @property
    def is_unique(self) -> bool:
        cells = [row[self.column] for row in self.rows if _NUMBER.fullmatch(row[self.column])]
        return len(set(cells)) == len(cells) and not self._is_row_index

    @property
    def score(self) -> tuple[bool, bool, int, int, bool]:
        words = set(split_words(self.column))
        names_each_once = (
            len(self.rows_by_scan) > 0.7 * len(self.matches) and not self._is_row_index
        )
        count = len(self.rows_by_scan) * (2 if words & KEY_WORDS else 1)
        added_count = len(self.rows_by_scan.keys() & self.added_names)
        return names_each_once, self.is_unambiguous, added_count, count, bool(words & _SCAN_WORDS)

    def contradicts(self, other: "ScanColumn") -> bool:
        pairs = ((row, other.rows_by_scan.get(name, {})) for name, row in self.rows_by_scan.items())
        return any(b.get(column, cell) != cell for a, b in pairs for column, cell in a.items())


def _list_candidate_columns(header: Collection[str], stated_roles: Mapping[str, str]) -> list[str]:
    roles = match_stated_roles(header, stated_roles)
    return [column for column in header if roles.get(column) == "scan"] or [
        column
        for column in header
        if roles.get(column, "child") == "child"
        and not set(find_column_roles([column])) - {"child"}
    ]


def find_scan_column(
    sheets: list[list[Row]],
    match_scans: ScanMatcher,
    added_names: Collection[str],
    stated_roles: Mapping[str, str],
) -> ScanColumn | None:
    candidates = [
        ScanColumn(
            column,
            rows,
            [(name, row) for row in rows for name in match_scans(row[column])],
            added_names,
        )
        for rows in filter(None, sheets)
        for column in _list_candidate_columns(rows[0], stated_roles)
    ]
    max_match_count = max((len(candidate.rows_by_scan) for candidate in candidates), default=0)
    candidates = [
        candidate for candidate in candidates if 2 * len(candidate.rows_by_scan) > max_match_count
    ]
    if not candidates:
        return None
    best = max(candidates, key=lambda candidate: candidate.score)
    for alternative in filter(best.contradicts, candidates):
        if alternative.rows is not best.rows and alternative.score == best.score:
            raise InputError("has two sheets that disagree; hide or delete the one that is unused")
        if alternative.rows is best.rows and alternative.is_unique and not best.is_unambiguous:
            raise InputError(
                f"either '{best.column}' or '{alternative.column}' could hold the scans' names; "
                "name that column 'scan', or give it that role"
            )
    return best
