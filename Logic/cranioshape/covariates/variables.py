"""Reads any column of the covariates as a variable of a statistical model."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cranioshape.covariates.schema import (
    SubjectCovariates,
    find_column_roles,
    get_group_labels,
    is_missing,
    normalize_text,
)
from cranioshape.schema.errors import InputError
from cranioshape.schema.settings import DAYS_PER_UNIT

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class Variable:
    name: str
    values: np.ndarray
    """(S,) numbers, NaN where unknown, or else labels, empty where unknown."""
    role: str = ""
    """Either "age" or "sex", if it is that covariate."""

    @property
    def is_numeric(self) -> bool:
        return self.values.dtype.kind == "f"

    def build_regressors(self) -> np.ndarray:
        """Return (S, P) regressors of about unit size, NaN where unknown."""
        if not self.is_numeric:
            indicators = self.values[:, None] == np.unique(self.values)
            return np.where(self.values[:, None] == "", math.nan, indicators)
        known = self.values[np.isfinite(self.values)]
        centre, scale = (known.mean(), known.std() or 1) if len(known) else (0, 1)
        return ((self.values - centre) / scale)[:, None]


def find_covariate_role(name: str, covariates: Sequence[SubjectCovariates]) -> str:
    """Return the role of the column `name`, as `find_column_roles` names it, or an empty string."""
    cells = _list_cells(name, covariates)
    columns = dict.fromkeys(column for each in covariates for column in each.row)
    for role, column in find_column_roles(columns).items():
        # The column of a stated role is a copy of the user's.
        if any(cells) and _list_cells(column, covariates) == cells:
            return role
    return ""


def _parse_numbers(name: str, cells: Sequence[str]) -> np.ndarray | None:
    """Return None unless most of the `cells` that have a value are numbers."""
    texts = [re.sub(r"[\s']", "", normalize_text(c)).replace("\u2212", "-") for c in cells]
    known = {text: cell for text, cell in zip(texts, cells, strict=True) if not is_missing(cell)}
    invalid_cells = [cell for text, cell in known.items() if not _NUMBER.fullmatch(text)]
    if known and 2 * len(invalid_cells) >= len(known):
        return None
    if invalid_cells:
        raise InputError(f"'{invalid_cells[0]}' under '{name}' is not a number, unlike the others")
    with_commas = [text for text in known if "," in text]
    if 0 < len(with_commas) < len(known) and all(map(_THOUSANDS.fullmatch, with_commas)):
        raise InputError(
            f"'{known[with_commas[0]]}' under '{name}' is ambiguous; drop any thousands separator"
        )
    return np.array([float(t.replace(",", ".")) if t in known else math.nan for t in texts])


def _list_cells(name: str, covariates: Sequence[SubjectCovariates]) -> list[str]:
    key = normalize_text(name)
    return [
        next((cell for column, cell in each.row.items() if normalize_text(column) == key), "")
        for each in covariates
    ]


def parse_variable(name: str, covariates: Sequence[SubjectCovariates]) -> Variable:
    """Read the column `name`. "age" and "sex" name those covariates, whatever their headers.

    Raises:
        InputError: There is no such column, or it mixes numbers with text.
    """
    cells, key = _list_cells(name, covariates), normalize_text(name)
    role = find_covariate_role(name, covariates)
    if role.startswith("age") or key == "age":
        unit_name = role.partition(" in ")[2] or "months"
        ages_days = np.array([each.age_days for each in covariates], float)
        if np.isfinite(ages_days).any():
            return Variable(f"age_{unit_name}", ages_days / DAYS_PER_UNIT[unit_name], "age")
    if "sex" in (role, key) and any(each.sex for each in covariates):
        return Variable("sex", np.array([each.sex for each in covariates]), "sex")
    table = {str(index): each.row for index, each in enumerate(covariates) if each.row}
    labels = get_group_labels(table, name)  # raises for an absent column
    if (numbers := _parse_numbers(name, cells)) is not None:
        return Variable(name, numbers)
    return Variable(name, np.array([labels.get(str(index), "") for index in range(len(cells))]))
