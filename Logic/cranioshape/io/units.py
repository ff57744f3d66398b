"""Units of length, as files state them."""

import re

from cranioshape.schema.errors import InputError

_UNIT_PATTERNS = {
    r"mm|millimet(?:er|re)s?": 1.0,
    r"cm|centimet(?:er|re)s?": 10.0,
    r"dm|decimet(?:er|re)s?": 100.0,
    r"m|met(?:er|re)s?": 1000.0,
    r"[uµμ]m|microns?|micromet(?:er|re)s?": 1e-3,
    r"nm|nanomet(?:er|re)s?": 1e-6,
    r"in|inch|inches|\[in_i\]": 25.4,
    r"ft|foot|feet": 304.8,
}
_ANY_UNIT = "|".join(_UNIT_PATTERNS)
_UNIT_STATEMENT = re.compile(
    rf"\bunits?(?:\s*[:=]\s*|\s+(?:are\s+|is\s+)?(?:in\s+)?)(?!in +[a-z]+\b(?!=))({_ANY_UNIT})\b"
    rf"|\buses ({_ANY_UNIT}) as units\b",
    re.IGNORECASE,
)


def get_mm_per_stated_unit(unit: str) -> float:
    """Return the length in mm of `unit`, a symbol or an English name."""
    for pattern, length_mm in _UNIT_PATTERNS.items():
        if re.fullmatch(pattern, unit.strip(), re.IGNORECASE):
            return length_mm
    raise InputError(f"states the unknown unit of length {unit[:20]!r}")


def find_unit_statement_mm(comments: list[str]) -> float | None:
    """Return the length of the unit in a comment such as "units: cm" or "uses inches as units"."""
    matches = filter(None, map(_UNIT_STATEMENT.search, comments))
    return next((get_mm_per_stated_unit(match[1] or match[2]) for match in matches), None)
