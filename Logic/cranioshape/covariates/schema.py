"""The roles of a table's columns, and the typed covariates that its rows give."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from cranioshape.schema.errors import InputError, prefix_input_errors
from cranioshape.schema.settings import DAYS_PER_UNIT, parse_mm_per_unit

type Row = dict[str, str]
SUBJECT_WORDS = ("child", "patient", "participant", "subject")
MISSING_VALUES = {"", "-", "?", "na", "n/a", "#n/a", "nan", "null", "unknown"}
# These are also the names of genotypes and of test results.
_POSSIBLE_GROUP_LABELS = {"-", "null"}
STOP_WORDS = {"in", "at", "scan", "id", "no", "nr", "number", "code", "corrected", "affected"}
AGE_UNITS = {"d": "days", "w": "weeks", "wk": "weeks", "mo": "months", "y": "years", "yr": "years"}
AGE_UNITS |= {unit[:-1]: unit for unit in DAYS_PER_UNIT} | {"mth": "months"}
_AGE_TERM = r"(\d+(?:[.,]\d+)?) ?([a-z]+)\.?(?:[ ,+]|and\b)*"
_UNITS_BY_DENOMINATOR = {"7": "days", "52": "weeks", "12": "months"}
_UNKNOWN_SPELLINGS = ("u", "unk", "nk", "not known", "not recorded", "unspecified", "undetermined")
SPELLINGS = {
    "sex": {
        "male": ("m", "male", "boy", "man"),
        "female": ("f", "female", "girl", "woman", "w"),
        "": (*_UNKNOWN_SPELLINGS, "o", "other", "x"),
    },
    "side": {
        "left": ("l", "left", "lt", "left side", "left-sided"),
        "right": ("r", "right", "rt", "right side", "right-sided"),
        "both": ("b", "both", "bilat", "bilateral", "midline", "none", "no"),
        "": _UNKNOWN_SPELLINGS,
    },
}


@dataclass(frozen=True)
class SubjectCovariates:
    subject_id: str
    """The same for all visits of one person."""
    age_days: float = math.nan
    sex: str = ""
    """Male, female or empty."""
    side: str = ""
    """The affected side: left, right, or empty for both and for unknown."""
    unit: str | None = None
    """Of the scan: its length in mm, as text."""
    row: Row = field(default_factory=dict)
    """The scan's cells, by column."""

    @property
    def is_identified(self) -> bool:
        return not self.subject_id.startswith(get_placeholder_id(""))


def get_placeholder_id(name: str) -> str:
    """Return the `subject_id` of the scan `name` if none is given. No normalized text equals it."""
    return f"Scan {name}"


def normalize_text(text: str) -> str:
    """Remove differences of case, spacing, invisible characters and final full stops."""
    text = re.sub("[\0\xad\u200b-\u200f\ufeff]", "", unicodedata.normalize("NFKC", text))
    text = re.sub("^[\u2010-\u2015\u2212]$", "-", text)  # autocorrection replaces a lone hyphen
    return " ".join(text.casefold().replace("_", " ").split()).rstrip(".")


def is_missing(cell: str) -> bool:
    return normalize_text(cell) in MISSING_VALUES


def strip_leading_zeros(subject_id: str) -> str:
    """Equate 017, 17 and 17.0, as spreadsheets convert them, and p017 and p17."""
    match = re.fullmatch(r"([^\dA-Z]*)0*(\d+)(\.0)?", subject_id)
    return match[1] + match[2] if match else subject_id


def split_words(column: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", column).casefold())


def infer_role(column: str) -> str | None:
    """Age at scan (months) is an age, while gestational age and age at surgery are not."""
    words = [word for word in split_words(column) if word not in STOP_WORDS]
    if words[:1] == ["age"] and len(words) <= 2:
        if unit_name := AGE_UNITS.get(words[-1].removesuffix("s")):
            return f"age in {unit_name}"
        return "age" if words[1:] in ([], ["m"]) else None
    unbracketed_words = [
        word for word in split_words(re.sub(r"[(\[].*", "", column)) if word not in STOP_WORDS
    ]
    roles = {"gender": "sex"} | {word: word for word in ("sex", "side", "scale", *SUBJECT_WORDS)}
    return (
        roles.get(unbracketed_words[0])
        if len(unbracketed_words) == 1
        else "id"
        if split_words(column) == ["id"]
        else None
    )


def find_column_roles(columns: Iterable[str]) -> dict[str, str]:
    """Return the column that gives each of child, age in some unit, sex, side and scale."""
    roles: dict[str, str] = {}
    for column in columns:
        if (role := infer_role(column)) and roles.setdefault(role, column) != column:
            raise InputError(
                f"both '{roles[role]}' and '{column}' give the {role}; keep one, or state the roles"
            )
    subject_columns = [roles.pop(word) for word in (*SUBJECT_WORDS, "id") if word in roles]
    return roles | ({"child": subject_columns[0]} if subject_columns else {})


def _parse_number(text: str, column: str, reject_thousands: bool) -> float:
    if reject_thousands and re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text):
        raise InputError(f"'{text}' under '{column}' is ambiguous; drop any thousands separator")
    try:
        value = float(re.sub(r"[\s']", "", normalize_text(text)).replace(",", "."))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise InputError(f"'{text}' under '{column}' is not a number of zero or more")
    return value


def _parse_choice(text: str, column: str, role: str) -> str:
    for choice, spellings in SPELLINGS[role].items():
        if normalize_text(text) in spellings:
            return choice
    choices = " or ".join(filter(None, SPELLINGS[role]))
    raise InputError(f"'{text}' under '{column}' is unclear; write {choices}")


def _parse_age_terms(text: str) -> list[tuple[str, str]]:
    """Return the numbers and units of an age such as "1y 3m", "006M" or "6/12", or none."""
    text = normalize_text(text).removesuffix(" old")
    if match := re.fullmatch(r"(\d+)/(7|52|12)", text):
        return [(match[1], _UNITS_BY_DENOMINATOR[match[2]])]
    units = AGE_UNITS | {"m": "months", "mon": "months"}
    terms = [(n, units.get(unit.removesuffix("s"), "")) for n, unit in re.findall(_AGE_TERM, text)]
    has_distinct_units = len({unit for _, unit in terms} - {""}) == len(terms)
    return terms if has_distinct_units and re.fullmatch(f"(?:{_AGE_TERM})+", text) else []


def _parse_age(text: str, column: str, column_unit: str) -> tuple[float, float]:
    """Return the age and its precision, in days. A unit in `text` overrides `column_unit`."""
    terms = _parse_age_terms(text) or [(text, column_unit)]
    if not terms[0][1]:
        raise InputError(
            f"'{column}' has no unit in '{text}'; name the column age_days, age_months or "
            "age_years, give it that role, or write ages as 6 mo"
        )
    age_days = sum(_parse_number(n, column, u == "days") * DAYS_PER_UNIT[u] for n, u in terms)
    return age_days, min(DAYS_PER_UNIT[unit] for _, unit in terms)


def _parse_age_days(cells: Mapping[str, tuple[str, str]]) -> float:
    """Take the age in the finest unit given. Coarser ones must be that age, rounded."""
    ages = [
        _parse_age(*cells[f"age in {unit_name}"], unit_name)
        for unit_name in DAYS_PER_UNIT
        if f"age in {unit_name}" in cells
    ]
    if not ages and "age" in cells:
        ages = [_parse_age(*cells["age"], "")]
    if any(not -days / 2 <= ages[0][0] - age <= days for age, days in ages):
        raise InputError("has ages that disagree; give the whole age in one column")
    return ages[0][0] if ages else math.nan


def _parse_row(name: str, row: Row) -> SubjectCovariates:
    roles = find_column_roles(row).items()
    cells = {role: (row[c], c) for role, c in roles if not is_missing(row[c])}
    with prefix_input_errors(f"subject '{name}'"):
        unit = None
        if "scale" in cells:
            text = cells["scale"][0]
            unit = str(
                parse_mm_per_unit(text if text.isalpha() else _parse_number(*cells["scale"], True))
            )
        return SubjectCovariates(
            strip_leading_zeros(normalize_text(cells["child"][0]))
            if "child" in cells
            else get_placeholder_id(name),
            _parse_age_days(cells),
            _parse_choice(*cells["sex"], "sex") if "sex" in cells else "",
            _parse_choice(*cells["side"], "side") if "side" in cells else "",
            unit,
            row,
        )


def parse_covariates(
    names: Iterable[str], table: Mapping[str, Row]
) -> dict[str, SubjectCovariates]:
    """Parse the row of each scan in `names`. A subject's sex and side apply to all its visits."""
    covariates = {name: _parse_row(name, table.get(name, {})) for name in names}
    traits_by_subject: dict[str, dict[str, str]] = {
        each.subject_id: {} for each in covariates.values()
    }
    for each in covariates.values():
        for trait, value in (("sex", each.sex), ("side", each.side.replace("both", ""))):
            if value and traits_by_subject[each.subject_id].setdefault(trait, value) != value:
                raise InputError(f"the visits of '{each.subject_id}' differ in {trait}")
    return {
        name: replace(
            each,
            sex=traits_by_subject[each.subject_id].get("sex", ""),
            side=traits_by_subject[each.subject_id].get("side", ""),
        )
        for name, each in covariates.items()
    }


def get_group_labels(table: Mapping[str, Row], column: str | None) -> dict[str, str]:
    """Return each subject's group, spelt as it first appears. The default column may be absent."""
    expected_name, columns = normalize_text(column or "group"), next(iter(table.values()), {})
    group_column = next((name for name in columns if normalize_text(name) == expected_name), None)
    if group_column is None and column:
        raise InputError(f"the covariates have no column '{column}' ({', '.join(columns)})")
    cells = {name: row[group_column] for name, row in table.items() if group_column}
    labels = set(map(normalize_text, cells.values())) - MISSING_VALUES
    # Beside "+", or beside a single group, "-" is a group and not a gap.
    if len(labels) == 1 or any("+" in label for label in labels):
        labels |= _POSSIBLE_GROUP_LABELS
    spellings: dict[str, str] = {}
    return {
        name: spellings.setdefault(normalize_text(cell), cell)
        for name, cell in cells.items()
        if normalize_text(cell) in labels
    }
