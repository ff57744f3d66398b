"""The record of an output directory, its serializer and its migration."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from cranioshape.schema.errors import OutputError
from cranioshape.storage.staging import read_manifest

FORMAT_VERSION = 1
RECORD_FILE = ".cranioshape-record.json"


class Job(StrEnum):
    """The command that owns a directory. `rebuild` counts as `model`."""

    MODEL = "model"
    SCORE = "score"
    MEASURE = "measure"
    EXPORT = "export"
    IMPLANT = "implant"
    SEGMENT = "segment"
    DEMO = "demo"


@dataclass(frozen=True)
class Record:
    job: Job
    inputs: Mapping[str, str] = field(default_factory=dict)
    """The content hash of each input, by subject name or by role. Empty if unknown."""
    model_id: str = ""
    """For `model`, a random identifier, which additions and copies retain. For `score`,
    a hash of the model that the scores refer to. Empty if unknown."""


def write_record(directory: Path, record: Record) -> None:
    serialized = {
        "format_version": FORMAT_VERSION,
        "job": record.job.value,
        "inputs": dict(record.inputs),
        "model_id": record.model_id,
    }
    (directory / RECORD_FILE).write_text(json.dumps(serialized, indent=1) + "\n")


def _infer_record(file_names: Collection[str]) -> Record:
    """Migrate a directory from 0.4.0, whose manifest identifies only the job."""
    for file_name, job in (
        ("study.json", Job.MODEL),
        ("subjects.csv", Job.SCORE),
        ("report.json", Job.IMPLANT),
    ):
        if file_name in file_names:
            return Record(job)
    return Record(Job.DEMO)


def read_record(directory: Path) -> Record | None:
    """Return None if `directory` holds no results, as when the user has deleted them all."""
    file_names, path = read_manifest(directory), directory / RECORD_FILE
    if not any((directory / name).exists() for name in file_names if not name.startswith(".")):
        return None
    if RECORD_FILE not in file_names or not path.exists():
        return _infer_record(file_names)
    try:
        serialized = json.loads(path.read_bytes())
        if (version := serialized["format_version"]) > FORMAT_VERSION:
            raise OutputError(f"{path}: has format {version}; upgrade CranioShape to read it")
        return Record(Job(serialized["job"]), dict(serialized["inputs"]), serialized["model_id"])
    except (ValueError, KeyError, TypeError) as error:
        raise OutputError(f"{path}: is damaged; delete this file and run again") from error
