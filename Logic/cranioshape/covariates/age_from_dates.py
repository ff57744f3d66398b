"""Derives ages from the dates of birth and of scanning, in any unambiguous format."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta

from dateutil import parser

from cranioshape.covariates.roles import DATE_ROLES, assign_roles
from cranioshape.covariates.schema import Row, find_column_roles, is_missing
from cranioshape.schema.errors import InputError
from cranioshape.schema.notes import Note, NoteCode

type DatePairs = Mapping[str, Sequence[str]]
"""The texts of each scan's dates of birth and of scanning."""
_DAY_AND_MONTH = re.compile(r"(\d\d?)\s*([/.-])\s*(\d\d?)\s*\2\s*(\d{4}|\d\d)\b")
_FORMAT_IN_HEADER = re.compile(r"(?<![a-z])([dmy])\1*\W?([dmy])\2*\W?([dmy])\3*(?![a-z])")
_WORKBOOK_DATE = re.compile(r"\d{4}-\d\d-(\d\d) 00:00:00")
_SPREADSHEET_EPOCH = date(1899, 12, 30)
_FIRST_DATE = "1902-01-01"
_ORDERS = ("dmy", "mdy", "ymd")
_MIN_DATE_COUNT = 4
_ADVICE = "write dates as 2024-01-31, or their format in the header, as in DOB (dd/mm/yyyy)"


def _find_date_columns(table: Mapping[str, Row], roles: Mapping[str, str]) -> tuple[str, ...]:
    """Return the columns of birth and of scanning, or none unless there are both."""
    candidates = [[column for column in roles if roles[column] == role] for role in DATE_ROLES]
    if not all(candidates):
        return ()
    for first, *others in candidates:
        for other in others:
            if any(row[first] != row[other] for row in table.values()):
                raise InputError(
                    f"either '{first}' or '{other}' could be the {roles[first]}; give one that role"
                )
    return tuple(columns[0] for columns in candidates)


def _parse_header_order(column: str) -> str:
    """Return "dmy" for "DOB (dd/mm/yyyy)", and an empty string if `column` states no format."""
    match = _FORMAT_IN_HEADER.search(column.casefold())
    order = "".join(match.groups()) if match else ""
    return order if order in _ORDERS else ""


def _parse_date(text: str, order: str) -> date:
    """Parse `text`. If it consists of three numbers that could be swapped, they are in `order`."""
    if re.fullmatch(r"\d{5}([.,]\d+)?", text):
        return _SPREADSHEET_EPOCH + timedelta(int(text[:5]))
    if re.fullmatch(r"\d{6}", text) and not order:
        raise InputError(f"'{text}' could have its year first or last; {_ADVICE}")
    try:
        if match := _DAY_AND_MONTH.match(text) or re.fullmatch(r"(\d\d)()(\d\d)(\d\d)", text):
            fields = dict(zip(order, match.group(1, 3, 4), strict=True))
            year = parser.parserinfo().convertyear(int(fields["y"]))
            return date(year, int(fields["m"]), int(fields["d"]))
        # dateutil takes whatever is missing from the default, which two defaults reveal.
        (parsed_date,) = {parser.parse(text, default=datetime(n, n, n)).date() for n in (1, 3)}
    except (ValueError, OverflowError):
        raise InputError(f"'{text}' is not a whole date; {_ADVICE}") from None
    return parsed_date


def _is_possible_order(date_pairs: DatePairs, order: str) -> bool:
    try:
        dates = [[_parse_date(text, order) for text in pair] for pair in date_pairs.values()]
    except InputError:
        return False
    return all(birth_date <= scan_date <= date.today() for birth_date, scan_date in dates)


def _infer_dotted_order(date_pairs: DatePairs, matches: Sequence[re.Match[str]]) -> str:
    """Tell dd.mm.yy from yy.mm.dd: a cohort's years vary far less than its days of the month."""
    if not _is_possible_order(date_pairs, "ymd"):
        return "dmy"
    first_range, last_range = (
        max(int(m[index]) for m in matches) - min(int(m[index]) for m in matches)
        for index in (1, 4)
    )
    if len(matches) >= _MIN_DATE_COUNT and 3 * first_range < last_range:
        return "ymd"
    if len(matches) >= _MIN_DATE_COUNT and 3 * last_range < first_range:
        return "dmy"
    raise InputError(f"'{matches[0][0]}' could have its year first or last; {_ADVICE}")


def _infer_order(date_pairs: DatePairs, matches: Sequence[re.Match[str]]) -> str:
    """One of `matches` that can be read only one way decides for the whole table."""
    this_year = date.today().year % 100
    if all(len(m[4]) == 2 and int(m[1]) <= this_year and int(m[3]) <= 12 for m in matches):
        if all(m[2] == "." for m in matches):
            return _infer_dotted_order(date_pairs, matches)
        raise InputError(f"'{matches[0][0]}' could have its year first or last; {_ADVICE}")
    day_first = [m[0] for m in matches if int(m[1]) > 12 or (m[2] == "." and int(m[3]) <= 12)]
    month_first = [m[0] for m in matches if int(m[3]) > 12]
    if day_first and month_first:
        raise InputError(f"'{day_first[0]}' and '{month_first[0]}' differ in order; {_ADVICE}")
    for match in matches:
        if not day_first and not month_first and int(match[1]) != int(match[3]):
            raise InputError(f"'{match[0]}' could have its day or its month first; {_ADVICE}")
    return "dmy" if day_first else "mdy"


def _compute_ages_days(date_pairs: DatePairs, columns: Sequence[str]) -> dict[str, int]:
    texts = [text for pair in date_pairs.values() for text in pair]
    matches = [match for match in map(_DAY_AND_MONTH.match, texts) if match]
    converted_days = [int(m[1]) for m in map(_WORKBOOK_DATE.match, texts) if m]
    if matches and 0 < max(converted_days, default=0) <= 12:
        raise InputError(
            f"the spreadsheet left '{matches[0][0]}' as text, so it may have swapped day and month "
            "in the others; write dates as 2024-01-31"
        )
    orders = list(map(_parse_header_order, columns))
    default_order = max(orders) or (_infer_order(date_pairs, matches) if matches else "")
    ages_days = {}
    for name, pair in date_pairs.items():
        birth_date, scan_date = map(_parse_date, pair, (order or default_order for order in orders))
        if scan_date < birth_date:
            raise InputError(f"'{name}' was scanned ({pair[1]}) before birth ({pair[0]})")
        if birth_date.year > 1901:  # databases fill in such a date for an unknown one
            ages_days[name] = (scan_date - birth_date).days
    return ages_days


def parse_scan_days(table: Mapping[str, Row]) -> dict[str, int]:
    """Return each scan's date as days since a fixed one; nothing unless the dates are clear."""
    rows = {name: row for name, row in table.items() if row}
    with suppress(InputError, StopIteration):
        roles = assign_roles(list(rows.values()), {}) if rows else {}
        column = next(column for column, role in roles.items() if role == "scan_date")
        dates = {name: row.get(column, "") for name, row in rows.items()}
        pairs = {name: (_FIRST_DATE, text) for name, text in dates.items() if not is_missing(text)}
        return _compute_ages_days(pairs, ("", column))
    return {}


def derive_ages(
    table: dict[str, Row], roles: Mapping[str, str]
) -> tuple[dict[str, Row], list[Note]]:
    """Add an age in days to the rows of `table` that have both dates and no age."""
    header_roles = find_column_roles(next(iter(table.values())))
    age_columns = {role: c for role, c in header_roles.items() if role.startswith("age")}
    names_without_age = [
        name for name, row in table.items() if all(is_missing(row[c]) for c in age_columns.values())
    ]
    try:
        if not names_without_age or not (date_columns := _find_date_columns(table, roles)):
            return table, []
        dates = {name: [table[name][column] for column in date_columns] for name in table}
        ages_days = _compute_ages_days(
            {name: pair for name, pair in dates.items() if not any(map(is_missing, pair))},
            date_columns,
        )
    except InputError as error:
        return table, [Note(NoteCode.AGES_NOT_DERIVED, private_text=str(error))]
    column = age_columns.get("age in days", "age_days")
    completed_table = {name: {**row, column: row.get(column, "")} for name, row in table.items()}
    for name in names_without_age:
        completed_table[name][column] = str(ages_days.get(name, ""))
    code = NoteCode.MISSING_AGES_DERIVED if age_columns else NoteCode.AGES_DERIVED
    return completed_table, [Note(code, column_names=date_columns)]
