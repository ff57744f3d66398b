"""The serializer of scoring.json, which lets later `score` runs add to a directory."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cranioshape.covariates.schema import SubjectCovariates, get_placeholder_id
from cranioshape.schema.errors import OutputError
from cranioshape.shape_model.score_history import ScoredScan
from cranioshape.storage.fits import get_fit_path, read_scan_record, write_scan_record

FORMAT_VERSION = 1
HISTORY_FILE = "scoring.json"


def _serialize_scan(scan: ScoredScan) -> dict[str, Any]:
    covariates = scan.covariates
    return {
        "child": covariates.subject_id if covariates.is_identified else None,
        "age_days": covariates.age_days if math.isfinite(covariates.age_days) else None,
        "sex": covariates.sex,
        "side": covariates.side,
        "unit": covariates.unit,
        "covariates": covariates.row,
        "earlier_visits": scan.earlier_visits,
        "align_on": scan.align_on,
        "code_number": scan.code_number,
    }


def _deserialize_scan(directory: Path, name: str, entry: Mapping[str, Any]) -> ScoredScan:
    covariates = SubjectCovariates(
        subject_id=entry["child"] or get_placeholder_id(name),
        age_days=math.nan if entry["age_days"] is None else entry["age_days"],
        sex=entry["sex"],
        side=entry["side"],
        unit=entry["unit"],
        row=entry["covariates"],
    )
    record = read_scan_record(get_fit_path(directory, name))
    return ScoredScan(
        record, covariates, tuple(entry["earlier_visits"]), entry["align_on"], entry["code_number"]
    )


def write_history(directory: Path, scans: Mapping[str, ScoredScan]) -> None:
    for name, scan in scans.items():
        write_scan_record(get_fit_path(directory, name), scan.record)
    entries = {name: _serialize_scan(scan) for name, scan in scans.items()}
    stored = {"format_version": FORMAT_VERSION, "scans": entries}
    (directory / HISTORY_FILE).write_text(json.dumps(stored, indent=1) + "\n")


def read_history(directory: Path) -> dict[str, ScoredScan]:
    """Return no scans if a file is missing or damaged, so that the results are not extended."""
    path = directory / HISTORY_FILE
    try:
        stored = json.loads(path.read_bytes())
        if (version := stored["format_version"]) > FORMAT_VERSION:
            raise OutputError(f"{path}: has format {version}; upgrade CranioShape to read it")
        return {name: _deserialize_scan(directory, name, e) for name, e in stored["scans"].items()}
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return {}
