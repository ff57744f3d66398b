"""The settings of the segment job, and the names of its segments."""

import math
from dataclasses import dataclass

from cranioshape.schema.errors import InputError

SKULL_SEGMENT, MANDIBLE_SEGMENT, METAL_SEGMENT, SKIN_SEGMENT = "Skull", "Mandible", "Metal", "Skin"
SEGMENTS = (SKULL_SEGMENT, MANDIBLE_SEGMENT, METAL_SEGMENT, SKIN_SEGMENT)
MODEL_SEGMENTS = (SKULL_SEGMENT, MANDIBLE_SEGMENT, SKIN_SEGMENT)
"""Those that become printable solids."""


def format_model_file_name(segment_name: str) -> str:
    return f"{segment_name.lower()}.stl"


@dataclass(frozen=True)
class SegmentSettings:
    """`segment_scans` documents the fields."""

    threshold_hu: float | None = None
    close_orbits: bool = True
    names: bool = False

    def __post_init__(self) -> None:
        if self.threshold_hu is not None and not math.isfinite(self.threshold_hu):
            raise InputError(f"threshold_hu must be finite, not {self.threshold_hu}")
