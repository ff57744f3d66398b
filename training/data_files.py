"""The data directory, and the compressed, pickle-free storage of prepared masks."""

import io
import lzma
import os
from pathlib import Path

import numpy as np

VALIDATION_NUMBERS = {"skull": range(70, 80), "mandible": range(26, 34)}
"""The complete bones with lower numbers are for training."""


def get_data_directory() -> Path:
    if "CRANIOSHAPE_DATA" not in os.environ:
        raise SystemExit(
            "Set CRANIOSHAPE_DATA to the data directory; docs/training.md describes it."
        )
    return Path(os.environ["CRANIOSHAPE_DATA"])


def list_complete_training_paths(anatomy: str) -> list[Path]:
    paths = sorted((get_data_directory() / f"{anatomy}s/complete").glob("*.nrrd"))
    return [path for path in paths if int(path.stem) < VALIDATION_NUMBERS[anatomy].start]


def get_extracranial_path(bone_path: Path) -> Path:
    """Return where the mask of a prepared skull's mandible and spine is stored."""
    # The complete and the incomplete skulls are different people with the same numbers.
    group = "complete" if bone_path.parent.name == "complete" else "incomplete"
    return bone_path.parents[1] / "extracranial" / group / bone_path.name


def save_mask(path: Path, mask_kji: np.ndarray) -> None:
    # Adjacent slices are nearly equal, so their difference compresses far better.
    difference_kji = np.diff(mask_kji, axis=0, prepend=False)
    buffer = io.BytesIO()
    np.save(buffer, np.packbits(difference_kji, axis=0))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(lzma.compress(buffer.getvalue()))


def load_mask(path: Path) -> np.ndarray:
    packed = np.load(io.BytesIO(lzma.decompress(path.read_bytes())))
    return np.logical_xor.accumulate(np.unpackbits(packed, axis=0).view(bool), axis=0)
