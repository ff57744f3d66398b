"""The study and the records in a model's directory, and when one model may replace another."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from uuid import uuid4

from cranioshape.schema.errors import InputError, OutputError
from cranioshape.shape_model.records import ScanRecord
from cranioshape.shape_model.study import Study
from cranioshape.storage.fits import create_scan_record, get_fit_path, hash_scan, read_scan_record
from cranioshape.storage.hashing import hash_values
from cranioshape.storage.model_file import MODEL_FILE
from cranioshape.storage.output_directory import OutputDirectory
from cranioshape.storage.record import Job, Record, read_record
from cranioshape.storage.staging import recover_transaction
from cranioshape.storage.study_file import read_study_file


@dataclass(frozen=True)
class StoredModel:
    directory: Path
    study: Study
    records: dict[str, ScanRecord]
    model_id: str
    """`Record.model_id`; empty for a model that has no fit yet."""

    def drop_subjects(self, names: Collection[str]) -> "StoredModel":
        """Remove subjects with their fits, corrections, covariates and exclusions."""
        if unknown_names := [name for name in names if name not in self.records]:
            raise InputError(f"there is no subject '{unknown_names[0]}' to drop")
        records = {name: record for name, record in self.records.items() if name not in names}
        study = self.study.rename_subjects({name: name for name in records})
        return replace(self, study=study, records=records)

    def create_directory_record(self, records: Mapping[str, ScanRecord]) -> Record:
        """Return the record of this model's directory once it holds `records`."""
        inputs = {name: record.scan_hash for name, record in records.items()}
        return Record(Job.MODEL, inputs, self.model_id or uuid4().hex)


def require_model_directory(directory: Path) -> None:
    recover_transaction(directory)
    record = read_record(directory)
    has_results = (directory / "subjects.csv").exists() or (directory / MODEL_FILE).exists()
    if not has_results or (record and record.job != Job.MODEL):
        raise InputError(f"{directory}: is not a folder that `cranioshape model` wrote")


def read_study(directory: Path) -> Study:
    require_model_directory(directory)
    return read_study_file(directory)[0]


def read_stored_model(
    directory: Path, dropped_names: Collection[str] = (), scans: Mapping[str, Path] | None = None
) -> StoredModel:
    """Read the study and the record of every subject.

    Args:
        dropped_names: Subjects that the caller will drop, so that their fits may be damaged.
        scans: By name, scans from which the caller can make a damaged fit again.
    """
    require_model_directory(directory)
    study, names = read_study_file(directory)
    directory_record, records = read_record(directory) or Record(Job.MODEL), {}
    for name in names:
        try:
            records[name] = read_scan_record(get_fit_path(directory, name), study.fitter_id)
        except InputError as error:
            scan_path = (scans or {}).get(name)
            if name in dropped_names:
                records[name] = ScanRecord(Path(name), "")
            elif scan_path and directory_record.inputs.get(name, "") in ("", hash_scan(scan_path)):
                records[name] = create_scan_record(scan_path)
            else:
                raise InputError(
                    f"{error}; give the scan of '{name}' to `cranioshape model` again, "
                    "or remove the subject with --drop"
                ) from error
    # CranioShape 0.4.0 stored no identifier, so its models are identified by their fits.
    fits_hash = hash_values(*sorted(record.key for record in records.values() if record.fit_path))
    return StoredModel(directory, study, records, directory_record.model_id or fits_hash)


def require_replaceable(
    output: OutputDirectory, source: StoredModel, reviewed_names: Collection[str] = ()
) -> None:
    """Raise `OutputError` unless `output` is empty or holds nothing that `source` lacks.

    Args:
        reviewed_names: Subjects whose review this run sets.
    """
    if not output.record or output.path.samefile(source.directory):
        return
    target, advice = read_stored_model(output.path), "choose another output directory"
    if target.model_id != source.model_id:
        raise OutputError(
            f"{output.path}: holds another shape model than {source.directory}; {advice}"
        )
    fitted = [record for record in source.records.values() if record.fit_path or record.corrections]
    for name, record in target.records.items():
        copies = [other for other in fitted if other.scan_hash == record.scan_hash]
        if record.fit_path and not copies:
            raise OutputError(
                f"{output.path}: holds the subject '{name}', which {source.directory} lacks; "
                + advice
            )
        is_retained = any(
            copy.has_same_constraints(record) and (copy.is_accepted or not record.is_accepted)
            for copy in copies
        )
        is_reviewed = record.is_constrained or record.is_accepted
        if is_reviewed and not is_retained and name not in reviewed_names:
            kind = "correction" if record.corrections else "review"
            raise OutputError(
                f"{output.path}: holds a {kind} of '{name}', which {source.directory} lacks; "
                + advice
            )
