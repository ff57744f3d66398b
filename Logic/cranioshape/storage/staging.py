"""Transactions on an output directory, which replace only what an earlier run wrote.

A run writes into `.unfinished/new`. Renaming that to `ready` commits it. Any later process can
complete the swap, because the files' locations show how far it has progressed.
"""

import json
import logging
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from cranioshape.runtime.reader_subprocess import call_in_subprocess
from cranioshape.schema.errors import InputError, OutputError

_log = logging.getLogger("cranioshape")
_MANIFEST, _LOCK, _WORK = ".cranioshape-files.json", ".cranioshape.lock", ".unfinished"
# Up to 0.4.0, an implant's transaction held this file instead of naming an archive.
_LEGACY_SOURCE = ".cranioshape-source"
_NEW, _READY, _EARLIER = (Path(_WORK, name) for name in ("new", "ready", "earlier"))
# Holds the path, relative to the output directory, to which all earlier results move.
_ARCHIVE = Path(_WORK, "archive")


def _list_files(directory: Path) -> dict[str, Path]:
    return {p.relative_to(directory).as_posix(): p for p in directory.rglob("*") if p.is_file()}


def read_manifest(directory: Path) -> dict[str, int]:
    """Return the CRC-32 of each file that the last run wrote, by relative path."""
    manifest = directory / _MANIFEST
    try:
        checksums = json.loads(manifest.read_bytes()) if manifest.exists() else {}
        if not isinstance(checksums, dict):
            raise ValueError("Expected a JSON object.")
    except ValueError as error:
        raise OutputError(f"{manifest}: is damaged; choose another --out") from error
    return checksums


def list_outputs(directory: Path) -> set[Path]:
    """Return the files that the last run wrote into `directory`."""
    checksums = read_manifest(directory)
    # Only existing files match, so that an edited manifest cannot point outside `directory`.
    return (
        {path for name, path in _list_files(directory).items() if name in checksums}
        if checksums
        else set()
    )


def require_writable(
    directory: Path, input_paths: Iterable[Path], file_names: Iterable[str]
) -> None:
    """Raise `OutputError` if writing `file_names` would replace an input or a user's file."""
    outputs, protected = list_outputs(directory), {path.resolve() for path in input_paths}
    if conflicts := sorted(file for file in outputs if file.resolve() in protected):
        raise OutputError(
            f"{conflicts[0]}: is an input, and would be replaced; choose another --out"
        )
    for target in (directory / name for name in file_names):
        # `exists` follows the file system, which may ignore case.
        if target.exists() and target not in outputs and not any(map(target.samefile, outputs)):
            raise OutputError(f"{target}: exists, and no run wrote it; choose another --out")


def _find_unused_path(prefix: Path) -> Path:
    return next(path for n in count(1) if not (path := Path(f"{prefix}_{n}")).exists())


def _request_archive(directory: Path, prefix: Path) -> None:
    """Store the path, so that an interrupted swap resumes into the same archive."""
    relative_path = os.path.relpath(_find_unused_path(prefix).resolve(), directory.resolve())
    (directory / _ARCHIVE).write_bytes(os.fsencode(relative_path))


def _plan_moves(directory: Path, archive_directory: Path) -> Iterator[tuple[Path, Path]]:
    """Yield (source, target) pairs: old files out, report first; then new files in, report last."""
    ready = directory / _READY
    if (ready / _MANIFEST).exists():
        checksums, archives_all = read_manifest(directory), (directory / _ARCHIVE).exists()
        discard_directory = archive_directory if archives_all else directory / _EARLIER
        for file in directory.glob("edited_[0-9]*") if archives_all else ():
            yield file, archive_directory / file.name
        for file in sorted(list_outputs(directory), key=lambda path: path.stem != "report"):
            name = file.relative_to(directory).as_posix()
            is_edited = checksums[name] != zlib.crc32(file.read_bytes())
            yield file, (archive_directory if is_edited else discard_directory) / name
        if (directory / _MANIFEST).exists():
            yield directory / _MANIFEST, discard_directory / _MANIFEST
        yield ready / _MANIFEST, directory / _MANIFEST
    for name, file in sorted(_list_files(ready).items(), key=lambda pair: pair[1].stem == "report"):
        if name != _MANIFEST:
            yield file, directory / name


def _move_all(directory: Path, archive_directory: Path) -> None:
    """Apply all moves. If one fails, as for a file that is open in Excel, roll all back."""
    try:
        moves = list(_plan_moves(directory, archive_directory))
        with ExitStack() as undo:
            for source, target in moves:
                target.parent.mkdir(parents=True, exist_ok=True)
                source.replace(target)
                undo.callback(target.replace, source)
            undo.pop_all()
    except OSError:
        is_undone = not _list_files(directory / _EARLIER) and not _list_files(archive_directory)
        if (directory / _READY / _MANIFEST).exists() and is_undone:
            (directory / _READY).rename(directory / _NEW)
        raise
    for emptied in {source.parent for source, _ in moves} - {directory}:
        with suppress(OSError):  # only an empty directory is removed
            emptied.rmdir()
    for part in (_EARLIER, _READY):
        shutil.rmtree(directory / part, ignore_errors=True)


def _swap_results(directory: Path) -> Path | None:
    """Complete a committed transaction. Return the archive of earlier results, if there is one."""
    with FileLock(directory / _WORK / _LOCK):  # a killed run's subprocess may hold it
        archive = directory / _ARCHIVE
        if (directory / _READY / _LEGACY_SOURCE).exists() and not archive.exists():
            _request_archive(directory, Path(f"{directory}_earlier"))
        if archive.exists():
            archive_directory = (directory / os.fsdecode(archive.read_bytes())).resolve()
        else:
            archive_directory = _find_unused_path(directory / "edited")
        _move_all(directory, archive_directory)
    return archive_directory if archive_directory.exists() else None


def _complete_swap(directory: Path) -> None:
    try:
        if (directory / _READY).exists() and (
            archive_directory := call_in_subprocess(_swap_results, directory, survives_parent=True)
        ):
            _log.warning(
                "Earlier results, edited or of another input, are kept in %s.", archive_directory
            )
    except InputError:
        raise OutputError(f"{directory}: the swap of results was interrupted; run again") from None


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` against other runs, and clean up after a killed one."""
    try:
        lock = FileLock(directory / _LOCK).acquire(timeout=4)  # a cancelled worker takes three
    except Timeout:
        raise OutputError(f"{directory}: another run is writing there") from None
    with ExitStack() as after_release, lock:
        try:
            _complete_swap(directory)
            shutil.rmtree(directory / _WORK, ignore_errors=True)
            yield
        finally:
            if not (directory / _READY).exists():
                shutil.rmtree(directory / _WORK, ignore_errors=True)
            # After the release, this could delete the file that the next run has just locked.
            try:
                (directory / _LOCK).unlink(missing_ok=True)
            except PermissionError:  # Windows deletes only a file that no process has open
                after_release.enter_context(suppress(OSError))
                after_release.callback((directory / _LOCK).unlink)


def recover_transaction(directory: Path) -> None:
    """Complete any interrupted swap in `directory`. Call this before reading results."""
    if (directory / _READY).exists():
        with _lock_directory(directory):
            pass


@dataclass(frozen=True)
class Transaction:
    directory: Path

    @property
    def staging_directory(self) -> Path:
        return self.directory / _NEW

    def commit(self, archive_prefix: Path | None = None) -> None:
        """Swap the staged files in. Earlier results move to `ARCHIVE_PREFIX_N`, if one is given.

        Raises:
            OutputError: A staged file would replace one that no run wrote.
        """
        files = _list_files(self.staging_directory)
        require_writable(self.directory, (), files)
        checksums = {name: zlib.crc32(files[name].read_bytes()) for name in sorted(files)}
        (self.staging_directory / _MANIFEST).write_text(json.dumps(checksums))
        if archive_prefix:
            _request_archive(self.directory, archive_prefix)
        self.staging_directory.rename(self.directory / _READY)
        _complete_swap(self.directory)


@contextmanager
def open_transaction(directory: Path) -> Iterator[Transaction]:
    """Lock `directory`. Staged files are discarded unless the block commits them."""
    is_new, transaction = not directory.exists(), Transaction(directory)
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with _lock_directory(directory):
            transaction.staging_directory.mkdir(parents=True)
            yield transaction
    finally:
        if is_new:
            with suppress(OSError):  # only an empty directory is removed
                directory.rmdir()
