"""The serializer of the notes in study.json, and their migration from sentences."""

import re
from collections.abc import Mapping
from typing import Any

from cranioshape.schema.notes import Note, NoteCode

# The sentences of study.json 1. They must not follow the wording of `Note.message`.
_PRIVATE_PATTERNS = {
    NoteCode.UNMATCHED_ROWS: r"Rows of covariates with no scan: (.*)\.",
    NoteCode.AGES_NOT_DERIVED: r"No ages were taken from the dates: (.*)\.",
}
_COLUMN_PATTERNS = {
    NoteCode.AGES_DERIVED: r"Ages are the days from '(.*)' to '(.*)'\.",
    NoteCode.MISSING_AGES_DERIVED: r"Missing ages are the days from '(.*)' to '(.*)'\.",
    NoteCode.UNUSED_COLUMN: r"The column '(.*)' is not used\. If it should be, name it (.*)\.",
}
_UNMATCHED_SCANS_PATTERN = r"Scans with no row of covariates: (.*)\."


def serialize_note(note: Note) -> dict[str, Any]:
    return {
        "code": note.code.value,
        "scan_names": list(note.scan_names),
        "column_names": list(note.column_names),
        "private_text": note.private_text,
    }


def deserialize_note(stored: Mapping[str, Any]) -> Note:
    return Note(
        code=NoteCode(stored["code"]),
        scan_names=tuple(stored["scan_names"]),
        column_names=tuple(stored["column_names"]),
        private_text=stored["private_text"],
    )


def migrate_note(sentence: str) -> Note:
    """Parse a note of study.json 1. An unrecognised `sentence` is private as a whole."""
    for code, pattern in _PRIVATE_PATTERNS.items():
        if match := re.fullmatch(pattern, sentence, re.DOTALL):
            return Note(code, private_text=match[1])
    for code, pattern in _COLUMN_PATTERNS.items():
        if match := re.fullmatch(pattern, sentence, re.DOTALL):
            return Note(code, column_names=match.groups())
    if match := re.fullmatch(_UNMATCHED_SCANS_PATTERN, sentence, re.DOTALL):
        return Note(NoteCode.UNMATCHED_SCANS, scan_names=tuple(match[1].split(", ")))
    return Note(NoteCode.UNRECOGNIZED, private_text=sentence.removesuffix("."))
