"""Content hashes, which identify an input regardless of its name and path."""

import hashlib
from contextlib import suppress
from pathlib import Path

import numpy as np

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.volume import Volume

_HEX_DIGIT_COUNT = 32


def _compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_checksums(directory: Path) -> dict[str, str]:
    """Return the SHA-256 of each file under `directory`, by its relative path."""
    paths = sorted(path for path in directory.rglob("[!.]*") if path.is_file())
    return {path.relative_to(directory).as_posix(): _compute_sha256(path) for path in paths}


def hash_file(path: Path) -> str:
    """Return an empty string if `path` cannot be opened; its reader reports the cause."""
    with suppress(OSError):
        return _compute_sha256(path)[:_HEX_DIGIT_COUNT]
    return ""


def hash_values(*values: str | np.ndarray) -> str:
    """Hash strings and arrays in order, including each one's dtype and shape."""
    digest = hashlib.sha256()
    for array in map(np.ascontiguousarray, values):
        digest.update(f"{array.dtype.str}{array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:_HEX_DIGIT_COUNT]


def _quantize_coordinates(coordinates: np.ndarray) -> np.ndarray:
    """Remove the rounding noise that file headers and transforms add."""
    return np.rint(1e4 * coordinates).astype(np.int64)


def hash_geometry(geometry: Mesh | Volume) -> str:
    """Hash every vertex or voxel, and its position. A mask's empty margin is ignored."""
    if isinstance(geometry, Mesh):
        return hash_values(_quantize_coordinates(geometry.vertices[geometry.triangles]))
    if geometry.array_kji.dtype == bool and geometry.array_kji.any():
        geometry = geometry.crop_to_foreground()
    return hash_values(geometry.array_kji, _quantize_coordinates(geometry.ijk_to_mm))


def derive_case_code(scan: Volume) -> str:
    """Return a code that tells scans apart and holds no name, such as "CS-3F9A2C"."""
    return f"CS-{hash_values(scan.array_kji[::3, ::3, ::3].astype(np.float32))[:6].upper()}"
