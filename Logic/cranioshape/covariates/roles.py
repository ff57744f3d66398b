"""Decides each column's role in a table that is being read: as stated, or else as inferred.

A stored table has no roles beside its headers. So `apply_roles` gives it headers from which
`find_column_roles` recovers the roles, whatever later releases infer.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from cranioshape.covariates.schema import (
    AGE_UNITS,
    SPELLINGS,
    STOP_WORDS,
    SUBJECT_WORDS,
    Row,
    find_column_roles,
    infer_role,
    is_missing,
    normalize_text,
    split_words,
)
from cranioshape.schema.errors import InputError
from cranioshape.schema.notes import Note, NoteCode
from cranioshape.schema.table_format import NO_ROLE

DATE_ROLES = ("birth_date", "scan_date")
_IGNORED_WORDS = {*STOP_WORDS - {"scan"}, *SUBJECT_WORDS, "patients", "pt", "s", "of", "the", "num"}
_SCAN_WORDS = {"scan", "visit", "exam", "study", "photo", "photograph", "acquisition", "series"}
_SCAN_WORDS |= {"3d", "3dmd", "ct", "mri", "image", "imaging", "capture"}
_DATE_FORMAT_WORD = re.compile("[dmy]+")
_BIRTH_PATTERN = re.compile("dob|born|birth(date|day)?|date(of)?birth")
# By decreasing reliability. All but the names outrank a column that is only called "id".
_SUBJECT_PATTERNS = (
    "(patient|subject|participant|child|person|pat|pt|subj)(id|identifier|no|number|num|code|mrn)?",
    "mrn|mrno|uhid|medicalrecord(no|number)?|(hospital|nhs|chart)(id|no|number)",
    "record(id|no|number)|pid|pseudonym",
    "id",
    "(patient|subject|participant|child)s?name",
)
_TRAIT_PATTERNS = {
    "sex": ("(sex|gender)?(mf|fm|malefemale)?(birth)?", ("male", "female")),
    "side": ("(side|laterality)?(lr|rl|leftright)?", ("left", "right")),
}
_SUGGESTED_ROLES = {
    "age": ("age_days, age_months or age_years", {"age"}),
    "sex": ("sex", {"sex", "gender"}),
    "side": ("side", {"side", "laterality"}),
}
_MAX_MEAN_VISIT_COUNT = 5
_MIN_SUBJECT_COUNT = 3


def match_stated_roles(columns: Collection[str], stated_roles: Mapping[str, str]) -> dict[str, str]:
    """Return the stated roles of those `columns` that have one, by their spelling in `columns`."""
    roles = {normalize_text(column): role for column, role in stated_roles.items()}
    return {c: roles[normalize_text(c)] for c in columns if normalize_text(c) in roles}


def get_role_kind(role: str) -> str:
    """Return "age" for an age in any unit, and otherwise `role`."""
    return "age" if role.startswith("age") else role


def _get_header_role(column: str) -> str:
    """Return the role, as `COLUMN_ROLES` names it, that `column` has in a stored table."""
    if normalize_text(column) == "group":
        return "group"
    role = infer_role(column) or NO_ROLE
    return "child" if role in (*SUBJECT_WORDS, "id") else role.replace(" in ", "_")


def _infer_date_role(column: str) -> str:
    column = re.sub(r"(?i)\bd\W*o\W*b\b", "dob", column)
    words = [
        word
        for word in split_words(re.sub("(?i)(scan|study)(date)", r"\1 \2", column))
        if word not in _IGNORED_WORDS and not _DATE_FORMAT_WORD.fullmatch(word)
    ]
    if _BIRTH_PATTERN.fullmatch("".join(words).removeprefix("patient")):
        return "birth_date"
    is_scan_date = "date" in words and set(words) - {"date"} <= _SCAN_WORDS
    return "scan_date" if is_scan_date else NO_ROLE


def _infer_synonym_role(column: str, cells: Sequence[str]) -> str:
    """Return an age, sex or side role for a header that a stored table would not recognise."""
    words = [word for word in split_words(column) if word not in _IGNORED_WORDS | _SCAN_WORDS]
    if words == ["age"]:
        return "age"
    if len(words) == 2 and words[0] == "age" and words[1].removesuffix("s") in AGE_UNITS:
        return f"age_{AGE_UNITS[words[1].removesuffix('s')]}"
    values = set(map(normalize_text, cells))
    for role, (pattern, choices) in _TRAIT_PATTERNS.items():
        # Laterality may also be "unilateral" or "bilateral", which names no side.
        has_choice = any(values & set(SPELLINGS[role][choice]) for choice in choices)
        if words and re.fullmatch(pattern, "".join(words)) and has_choice:
            return role
    return NO_ROLE


def _find_subject_column(columns: Collection[str]) -> str | None:
    column = find_column_roles(c for c in columns if _get_header_role(c) == "child").get("child")
    if column and infer_role(column) != "id":
        return column
    texts = {c: "".join(split_words(re.sub(r"[(\[].*", "", c))) for c in columns}
    matches = (
        c for pattern in _SUBJECT_PATTERNS for c in columns if re.fullmatch(pattern, texts[c])
    )
    return next(matches, None)


def assign_roles(rows: Sequence[Row], stated_roles: Mapping[str, str]) -> dict[str, str]:
    """Return one of `COLUMN_ROLES` for each column of `rows`. A stated role is not inferred too."""
    roles = match_stated_roles(rows[0], stated_roles)
    for role, count in Counter(roles.values()).items():
        if count > 1 and role != NO_ROLE:
            raise InputError(f"{count} columns are given the role {role}; give it to one")

    def assign_unused_roles(inferred_roles: Mapping[str, str]) -> None:
        used_kinds = {NO_ROLE, *map(get_role_kind, roles.values())}
        for column, role in inferred_roles.items():
            if column not in roles and get_role_kind(role) not in used_kinds:
                roles[column] = role

    columns = [column for column in rows[0] if column not in roles]
    if "child" not in roles.values() and (subject_column := _find_subject_column(columns)):
        roles[subject_column] = "child"
    assign_unused_roles({column: _get_header_role(column) for column in columns})
    for column in columns:
        assign_unused_roles({column: _infer_synonym_role(column, [row[column] for row in rows])})
    date_roles = {column: _infer_date_role(column) for column in columns}
    dates = [c for c in columns if "date" in split_words(c) and date_roles[c] != "birth_date"]
    # Beside a date of surgery, a column that is only called "date" could be anything.
    bare_dates = [c for c in dates if len(dates) > 1 and not _SCAN_WORDS & set(split_words(c))]
    assign_unused_roles({c: role for c, role in date_roles.items() if c not in bare_dates})
    return {column: roles.get(column, NO_ROLE) for column in rows[0]}


def apply_roles(
    table: Mapping[str, Row], roles: Mapping[str, str]
) -> tuple[dict[str, Row], list[Note]]:
    """Return `table` with headers that give `roles`, and a note for each column that is copied.

    A column whose header lacks its role is copied under the role's name. One whose header gives a
    role that it does not have gets the prefix "given_".
    """
    header_roles = {column: _get_header_role(column) for column in roles}
    copies = {
        role: column
        for column, role in roles.items()
        if role not in (header_roles[column], NO_ROLE, *DATE_ROLES)
    }
    subject_column = copies.get("child") and "child"
    subject_column = subject_column or next((c for c in roles if roles[c] == "child"), None)

    def is_misleading(column: str) -> bool:
        if header_roles[column] in (NO_ROLE, roles[column]):
            return False
        if header_roles[column] == "child" and subject_column:
            ranks = [(*SUBJECT_WORDS, "id").index(infer_role(c)) for c in (column, subject_column)]
            return ranks[0] <= ranks[1]
        return True

    names = {column: f"given_{column}" if is_misleading(column) else column for column in roles}
    renamed_table = {
        name: {names.get(column, column): cell for column, cell in row.items()}
        | {role: row[column] for role, column in copies.items()}
        for name, row in table.items()
    }
    notes = [Note(NoteCode.COLUMN_ROLE, column_names=(c, role)) for role, c in copies.items()]
    return renamed_table, notes


def _could_identify_subjects(cells: Sequence[str]) -> bool:
    """Labels of groups are too few, and most measurements have decimals."""
    values = [normalize_text(cell) for cell in cells if not is_missing(cell)]
    min_count = max(_MIN_SUBJECT_COUNT, len(cells) / _MAX_MEAN_VISIT_COUNT)
    has_decimals = any(re.fullmatch(r"-?\d+[.,]\d+", value) for value in values)
    return min_count <= len(set(values)) < len(values) and not has_decimals


def note_unused_columns(
    rows: Sequence[Row], roles: Mapping[str, str], stated_roles: Mapping[str, str]
) -> list[Note]:
    """Note the columns without a role that could have one which no other column has."""
    stated_columns = match_stated_roles(roles, stated_roles)
    columns = [c for c, role in roles.items() if role == NO_ROLE and c not in stated_columns]
    used_kinds, suggestions = set(map(get_role_kind, roles.values())), dict(_SUGGESTED_ROLES)
    if "age" not in used_kinds:
        if "birth_date" in used_kinds:
            suggestions["scan_date"] = ("scan_date", {"date"})
        if "scan_date" in used_kinds:
            suggestions["birth_date"] = ("birth_date", {"date", "birth"})
    notes = [
        Note(NoteCode.UNUSED_COLUMN, column_names=(column, suggestion))
        for column in columns
        for kind, (suggestion, words) in suggestions.items()
        if kind not in used_kinds and words & set(split_words(column))
    ]
    subject_columns = [column for column, role in roles.items() if role == "child"]
    if not any(
        c in stated_columns or len({row[c] for row in rows}) < len(rows) for c in subject_columns
    ):
        notes += [
            Note(NoteCode.POSSIBLE_SUBJECT_COLUMN, column_names=(column,))
            for column in columns
            if _could_identify_subjects([row[column] for row in rows])
        ]
    return notes
