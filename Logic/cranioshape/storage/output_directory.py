"""The one way in which jobs write results.

A job locks its output directory, compares the record there with its own inputs, and then adds to
the results, replaces its own, archives them or raises `OutputError`.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from cranioshape.schema.errors import OutputError
from cranioshape.storage.record import Job, Record, read_record, write_record
from cranioshape.storage.staging import (
    Transaction,
    open_transaction,
    recover_transaction,
    require_writable,
)


@dataclass(frozen=True)
class OutputDirectory:
    """A locked directory. Nothing in it changes before `commit`."""

    path: Path
    record: Record | None
    """Of the results that the directory holds."""
    _transaction: Transaction

    @property
    def staging_directory(self) -> Path:
        """Where the job writes its complete set of results."""
        return self._transaction.staging_directory

    def commit(self, record: Record, archive_prefix: Path | None = None) -> None:
        """Replace the directory's results with the staged ones.

        Args:
            archive_prefix: Move earlier results to `ARCHIVE_PREFIX_N`, instead of deleting them.
        """
        write_record(self.staging_directory, record)
        self._transaction.commit(archive_prefix if self.record else None)


def _read_job_record(path: Path, job: Job) -> Record | None:
    record = read_record(path)
    if record and record.job != job:
        raise OutputError(
            f"{path}: holds the results of `cranioshape {record.job}`, which those of "
            f"`cranioshape {job}` would replace; choose another output directory"
        )
    return record


def check_output_directory(
    path: Path, job: Job, input_paths: Iterable[Path] = (), expected_files: Iterable[str] = ()
) -> Record | None:
    """Raise what `open_output_directory` would, without creating or locking `path`."""
    recover_transaction(path)
    record = _read_job_record(path, job)
    require_writable(path, input_paths, expected_files)
    return record


@contextmanager
def open_output_directory(
    path: Path, job: Job, input_paths: Iterable[Path] = (), expected_files: Iterable[str] = ()
) -> Iterator[OutputDirectory]:
    """Lock `path` for one run of `job`.

    Args:
        expected_files: Files that will be written, to be checked before the expensive work.

    Raises:
        OutputError: Another run has the lock, another job owns the directory, or the results would
            replace an input or a file that no run wrote.
    """
    with open_transaction(path) as transaction:
        record = check_output_directory(path, job, input_paths, expected_files)
        yield OutputDirectory(path, record, transaction)
