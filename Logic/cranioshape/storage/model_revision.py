"""The hash by which a scene detects that its model's directory has changed."""

from pathlib import Path

from cranioshape.storage.hashing import hash_file

_DIGITS_PER_FILE = 16


def compute_revision(directory: Path) -> str:
    """Return an empty string if `directory` holds no model."""
    names = ("subjects.csv", "study.json")
    return "".join(hash_file(directory / name)[:_DIGITS_PER_FILE] for name in names)


def has_revision(directory: Path, revision: str) -> bool:
    # A scene of CranioShape 0.4.0 stores only the first file's digits.
    return bool(revision) and compute_revision(directory).startswith(revision)
