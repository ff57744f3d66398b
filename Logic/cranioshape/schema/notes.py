"""Notes on how a table of covariates was interpreted, and on a model's fitter."""

from dataclasses import dataclass, replace
from enum import StrEnum


class NoteCode(StrEnum):
    """study.json stores these values, so they never change."""

    UNMATCHED_SCANS = "unmatched_scans"
    UNMATCHED_ROWS = "unmatched_rows"
    AGES_DERIVED = "ages_derived"
    MISSING_AGES_DERIVED = "missing_ages_derived"
    AGES_NOT_DERIVED = "ages_not_derived"
    UNUSED_COLUMN = "unused_column"
    COLUMN_ROLE = "column_role"
    POSSIBLE_SUBJECT_COLUMN = "possible_subject_column"
    CELLS_READ_AS_EMPTY = "cells_read_as_empty"
    ASSUMED_ENCODING = "assumed_encoding"
    OUTDATED_FITTER = "outdated_fitter"
    REFITTED = "refitted"
    UNRECOGNIZED = "unrecognized"
    """A sentence from study.json 1 that matches no other code."""


_MESSAGE_FORMATS = {
    NoteCode.UNMATCHED_SCANS: "Scans with no row of covariates: {scan_names}.",
    NoteCode.UNMATCHED_ROWS: "Rows of covariates with no scan: {private_text}.",
    NoteCode.AGES_DERIVED: "Ages are the days from '{columns[0]}' to '{columns[1]}'.",
    NoteCode.MISSING_AGES_DERIVED: (
        "Missing ages are the days from '{columns[0]}' to '{columns[1]}'."
    ),
    NoteCode.AGES_NOT_DERIVED: "No ages were taken from the dates: {private_text}.",
    NoteCode.UNUSED_COLUMN: (
        "The column '{columns[0]}' is not used. If it should be, give it the role {columns[1]}."
    ),
    NoteCode.COLUMN_ROLE: "The column '{columns[0]}' is read as {columns[1]}.",
    NoteCode.POSSIBLE_SUBJECT_COLUMN: (
        "Each scan counts as another person, but values repeat in the column '{columns[0]}'. "
        "If it identifies the person, give it the role child, and otherwise the role none."
    ),
    NoteCode.CELLS_READ_AS_EMPTY: "Some cells of '{columns[0]}' are read as empty: {private_text}.",
    NoteCode.ASSUMED_ENCODING: (
        "The table is not Unicode, and is read as Western text: {private_text}. "
        "If that is misspelt, state the table's encoding."
    ),
    NoteCode.OUTDATED_FITTER: (
        "Another CranioShape release fitted the model. Build it again for exact scores."
    ),
    NoteCode.REFITTED: "Another CranioShape release made the stored fits, so all are made again.",
    NoteCode.UNRECOGNIZED: "Note: {private_text}.",
}


@dataclass(frozen=True)
class Note:
    code: NoteCode
    scan_names: tuple[str, ...] = ()
    column_names: tuple[str, ...] = ()
    private_text: str = ""
    """Anything taken from the table's cells, which hold dates of birth and other people's rows."""

    @property
    def message(self) -> str:
        return _MESSAGE_FORMATS[self.code].format(
            scan_names=", ".join(self.scan_names),
            columns=self.column_names,
            private_text=self.private_text,
        )

    def redact(self) -> "Note":
        """Return the note as a report may show it, whatever the wording of its message."""
        return replace(self, private_text="see the run's messages")
