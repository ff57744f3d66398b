"""The regions on which two visits can be aligned. Tables and scenes store their names."""

from collections.abc import Mapping
from typing import Any

from cranioshape.schema.errors import InputError

UNCHANGED_REGION = "unchanged"
LEAST_CHANGED_REGION = "least changed"
"""Reported in place of `UNCHANGED_REGION` if no region is unchanged."""
VISIT_REGIONS = {
    UNCHANGED_REGION: "the region that did not change",
    "whole": "the whole surface",
    "base": "the root of the nose and the ears",
    "face": "the face",
    "cranium": "the cranium",
    "front": "the front half",
    "back": "the back half",
    "left": "the left half",
    "right": "the right half",
}
"""The description of each region, by its name."""


def validate_visit_region(name: str) -> None:
    if name not in VISIT_REGIONS:
        raise InputError(f"align_on must be one of {', '.join(VISIT_REGIONS)}, not {name!r}")


def describe_visit_change(row: Mapping[str, Any]) -> str:
    """Return sentences on the alignment, the growth and the change in a row of subjects.csv."""

    def format_cell(column: str) -> str:
        return f"{float(row[column]):.1f}"

    region = VISIT_REGIONS.get(row["aligned_on"], "the least changed region, as none is unchanged")
    growth = "Growth included"
    if row.get("growth_percent") not in (None, ""):
        growth = (
            f"Growth enlarged the head by {format_cell('growth_percent')}% (WHO median: "
            f"{format_cell('expected_growth_percent')}%). Beyond that"
        )
    return (
        f"Aligned on {region}: {float(row['aligned_share']):.0%} of what both scans show, matching "
        f"within {format_cell('alignment_error_mm')} mm. {growth}, the surface moved up to "
        f"{format_cell('max_outward_change_mm')} mm outwards and "
        f"{format_cell('max_inward_change_mm')} mm inwards."
    )
