"""The label and the material of a part."""

import string
from dataclasses import dataclass

from cranioshape.schema.errors import InputError

MAX_LABEL_LENGTH = 20
_LABEL_PUNCTUATION = "-_./#+"


@dataclass(frozen=True)
class Material:
    title: str
    density_g_cm3: float

    def compute_mass_g(self, volume_mm3: float) -> float:
        return self.density_g_cm3 * volume_mm3 / 1000


MATERIALS = {
    "peek": Material("PEEK", 1.30),
    "pmma": Material("PMMA", 1.19),
    "titanium": Material("Ti-6Al-4V", 4.43),
}
"""report.json stores the keys."""


def validate_material(name: str) -> None:
    if name not in MATERIALS:
        raise InputError(f"material must be one of {', '.join(MATERIALS)}, not {name!r}")


def validate_label(text: str) -> None:
    """Require text that stays legible as an engraving a few millimetres high."""
    if not isinstance(text, str) or not any(map(str.isalnum, text)):
        raise InputError(f"label must be text with a letter or a digit, not {text!r}")
    if invalid := sorted(
        set(text) - {*string.ascii_letters, *string.digits, *_LABEL_PUNCTUATION, " "}
    ):
        raise InputError(
            f"label cannot be engraved with {', '.join(map(repr, invalid))}; "
            f"use A-Z, a-z, 0-9, spaces and {' '.join(_LABEL_PUNCTUATION)}"
        )
    if len(text) > MAX_LABEL_LENGTH:
        raise InputError(f"label must have at most {MAX_LABEL_LENGTH} characters, not {len(text)}")
