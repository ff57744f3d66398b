"""Atomic replacement of a single file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden path with the suffix of `path`, and rename it to `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # The name is unique, because several machines may write the same file concurrently.
    temporary_path = path.with_name(f".{uuid4().hex}.partial{path.suffix}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
