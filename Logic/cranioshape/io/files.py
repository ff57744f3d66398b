"""Suffixes, input names and error messages that all readers share."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from os import PathLike
from pathlib import Path

import numpy as np

from cranioshape.schema.errors import InputError

type AnyPath = str | PathLike[str]
RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
# The missing bone may extend beyond the remaining bone: a whole ramus, or half of the vault.
BONE_MARGIN_MM = 45.0
_DOUBLE_SUFFIXES = (".nii.gz", ".seg.nrrd", ".mrk.json")
_UNSUPPORTED_MESH_SUFFIXES = (
    ".3ds",
    ".3mf",
    ".dae",
    ".fbx",
    ".gltf",
    ".off",
    ".tsb",
    ".usdz",
    ".wrl",
    ".x3d",
)
# File systems allow 255 bytes, and outputs add suffixes.
_MAX_NAME_BYTES = 230


def get_suffix(path: Path) -> str:
    name = path.name.lower()
    return next((s for s in _DOUBLE_SUFFIXES if name.endswith(s)), path.suffix.lower())


@contextmanager
def wrap_read_errors(path: Path, kind: str, suffixes: Sequence[str]) -> Iterator[None]:
    """Validate `path`, then convert any exception in the block to a one-line `InputError`."""
    if not path.exists():
        raise InputError("does not exist")
    if path.is_dir():
        raise InputError(f"is a directory with no {kind} in it ({', '.join(suffixes)})")
    if get_suffix(path) not in suffixes:
        advice = "unpack it first" if get_suffix(path) == ".zip" else ", ".join(suffixes)
        raise InputError(f"is not in a supported {kind} format ({advice})")
    if not path.stat().st_size:
        raise InputError("is empty")
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # each library fails on a damaged file in its own ways
        detail = (str(error).strip().splitlines() or [type(error).__name__])[-1]
        raise InputError(f"cannot be read as {get_suffix(path)} ({detail[:200]})") from error


def to_paths(paths: AnyPath | Iterable[AnyPath]) -> list[Path]:
    return [Path(path) for path in ([paths] if isinstance(paths, str | PathLike) else paths)]


def to_names(names: str | Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def to_valid_unicode(name: object) -> str:
    """Replace the undecodable bytes of a file name, which CSV and HTML cannot encode."""
    return str(name).encode(errors="replace").decode()


def _list_input_files(path: Path, suffixes: Sequence[str]) -> list[Path]:
    # macOS writes a "._" metadata file beside each file on a shared drive.
    entries = [p for p in sorted(path.iterdir()) if p.name[0] != "."] if path.is_dir() else []
    stems = {get_stem(p) for p in entries if get_suffix(p) in suffixes}
    # A subject in an unsupported format must be reported, not silently skipped.
    unsupported = {
        p
        for p in entries
        if stems and get_suffix(p) in _UNSUPPORTED_MESH_SUFFIXES and p.stem not in stems
    }
    return [p for p in entries if get_suffix(p) in suffixes or p in unsupported]


def collect_named_inputs(paths: Iterable[AnyPath], suffixes: Sequence[str]) -> dict[str, Path]:
    """Expand directories, drop duplicates, and key each file by the name of its outputs.

    A path that does not exist is kept, so that its reader reports it.
    """
    files: dict[Path, Path] = {}
    for path in to_paths(paths):
        for file in _list_input_files(path, suffixes) or [path]:
            files.setdefault(file.resolve(), file)

    stem_counts = Counter(
        (file.absolute().parent, normalize_name(get_stem(file))) for file in files.values()
    )
    candidate_names = []
    for file in files.values():
        name = get_stem(file)
        # Parent directories cannot distinguish two formats of one file.
        if stem_counts[file.absolute().parent, normalize_name(name)] > 1:
            name += get_suffix(file).replace(".", "_")
        candidate_names.append(list_qualified_names(file, name))

    while (
        max(
            (counts := Counter(normalize_name(names[0]) for names in candidate_names)).values(),
            default=1,
        )
        > 1
    ):
        for index, names in enumerate(candidate_names):
            if counts[normalize_name(names[0])] > 1:
                candidate_names[index] = names[1:] or [f"{names[0]}_{index + 1}"]
    return {names[0]: file for names, file in zip(candidate_names, files.values(), strict=True)}


def list_qualified_names(path: Path, name: str) -> list[str]:
    """Return `name`, then `name` prefixed with one, two and more parent directories of `path`."""
    parts = [*(part for part in path.absolute().parent.parts[1:] if part != ".."), name]
    return [_sanitize_name("_".join(parts[-n:])) for n in range(1, len(parts) + 1)]


def find_unused_name(prefix: str, used_names: Iterable[str]) -> str:
    """Return `PREFIX_N` with the lowest N that matches none of `used_names` on any file system."""
    used = set(map(normalize_name, used_names))
    return next(name for n in count(1) if normalize_name(name := f"{prefix}_{n}") not in used)


def get_stem(path: Path) -> str:
    if path.is_dir():
        return (path.resolve() if path.name in ("", "..") else path).name.rstrip(". ") or "input"
    return path.name[: len(path.name) - len(get_suffix(path))].rstrip(". ") or "input"


def _sanitize_name(name: str) -> str:
    return to_valid_unicode(name).encode()[:_MAX_NAME_BYTES].decode(errors="ignore")


def normalize_name(name: str) -> str:
    # Windows and macOS take names that differ in case or accent encoding for the same file.
    return unicodedata.normalize("NFC", name).casefold()
