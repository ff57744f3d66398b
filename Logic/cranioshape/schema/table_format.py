"""What the user can state about a table of covariates, and how its columns were interpreted."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from cranioshape.schema.errors import InputError

NO_ROLE = "none"
# A column that is named after a role has it. study.json stores these names.
COLUMN_ROLES = (
    "scan",
    "child",
    "group",
    "age",
    "age_days",
    "age_weeks",
    "age_months",
    "age_years",
    "birth_date",
    "scan_date",
    "sex",
    "side",
    "scale",
    NO_ROLE,
)


@dataclass(frozen=True)
class TableFormat:
    column_roles: tuple[tuple[str, str], ...] = ()
    """Pairs of a column's header and one of `COLUMN_ROLES`. Other columns' roles are inferred."""
    encoding: str = ""
    """Of a CSV file. By default Unicode, or else Windows-1252."""

    def __post_init__(self) -> None:
        for column, role in self.column_roles:
            if role not in COLUMN_ROLES:
                raise InputError(
                    f"the role of the column '{column}' must be one of "
                    f"{', '.join(COLUMN_ROLES)}, not '{role}'"
                )
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise InputError(
                f"'{self.encoding}' is not a text encoding, such as cp1250, cp1251 or shift_jis"
            ) from None

    @classmethod
    def from_keywords(
        cls,
        column_roles: Mapping[str, str] | Iterable[tuple[str, str]] | None,
        encoding: str | None,
    ) -> "TableFormat":
        return cls(tuple(dict(column_roles or ()).items()), encoding or "")

    def require_table(self, table_path: object) -> None:
        """Raise `InputError` if this format states anything, but there is no table."""
        if (self.column_roles or self.encoding) and not table_path:
            raise InputError(
                "column roles and an encoding describe a table; give the covariates too"
            )

    def apply_to(self, stored: "TableFormat") -> "TableFormat":
        """Return `stored` with what this format states. A role leaves the column that had it."""
        headers = {column.casefold() for column, _ in self.column_roles}
        roles = {role for _, role in self.column_roles} - {NO_ROLE}
        retained = [
            (column, role)
            for column, role in stored.column_roles
            if column.casefold() not in headers and role not in roles
        ]
        return TableFormat((*retained, *self.column_roles), self.encoding or stored.encoding)


INFERRED_FORMAT = TableFormat()


@dataclass(frozen=True)
class ColumnSummary:
    name: str
    role: str
    """One of `COLUMN_ROLES`: the stated role, or else the inferred one."""
    example: str
    """The column's first cell that is not empty."""


@dataclass(frozen=True)
class TableSummary:
    columns: tuple[ColumnSummary, ...]
    """Empty if the file cannot be read."""
    messages: tuple[str, ...]
    """The notes that a job would log, or the error that it would raise."""
