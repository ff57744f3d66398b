"""What the report.json of an implant and that of a segmentation have in common."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from cranioshape.schema.bone_annotations import BoneChange
from cranioshape.schema.checks import CheckResult

type Document = dict[str, Any]


def round_all(values: tuple[float, ...], digit_count: int) -> list[float]:
    return np.round(values, digit_count).tolist()


def round_optional(value: float | None, digit_count: int) -> float | None:
    """Return None for an infinity too, which JSON lacks."""
    return round(float(value), digit_count) if value is not None and math.isfinite(value) else None


def serialize_check_result(result: CheckResult) -> Document:
    criterion = result.criterion
    return {
        "check": result.description,
        "passed": result.passed,
        "code": result.code.value,
        "quantity": criterion.quantity,
        "value": round_optional(criterion.value, 4),
        "limit": round(criterion.limit, 4),
    }


def serialize_bone_change(change: BoneChange) -> Document:
    return {
        "kind": change.kind.value,
        "volume_mm3": change.volume_mm3,
        "centre_lps_mm": change.centre_lps_mm,
        "detail": change.description,
        "code": change.code.value,
    }


def write_report_json(path: Path, document: Document) -> None:
    path.write_text(json.dumps(document, indent=2, allow_nan=False) + "\n", encoding="utf-8")
