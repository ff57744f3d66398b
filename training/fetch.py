"""Downloads the public data sets, verifies them, and converts them to the data directory's layout.

`public_files.csv` lists each file with its source, at a fixed commit, and its checksum.
"""

import csv
import hashlib
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import urlopen

import numpy as np

from cranioshape.geometry.volume import Volume
from cranioshape.io.atomic import write_atomically
from cranioshape.io.volumes import read_volume, write_mask
from cranioshape.runtime.progress import track_progress
from cranioshape.schema.errors import InputError

_MANIFEST_PATH = Path(__file__).with_name("public_files.csv")
_TIMEOUT_S = 60
_MANDIBLE_MARGIN_MM = 25.0
_ICT_MODE_COUNT = 100
# The skin of the face, head and neck comes first; the mouth's interior and the eyes follow.
_ICT_SKIN_VERTEX_COUNT = 11248
# The vertex indices of the 68 Multi-PIE landmarks, as the model's documentation lists them.
_ICT_LANDMARK_INDICES = """
    1225 1888 1052 367 1719 1722 2199 1447 966 3661 4390 3927 3924 2608 3272 4088 3443 268 493
    1914 2044 1401 3615 4240 4114 2734 2509 978 4527 4942 4857 1140 2075 1147 4269 3360 1507 1542
    1537 1528 1518 1511 3742 3751 3756 3721 3725 3732 5708 5695 2081 0 4275 6200 6213 6346 6461
    5518 5957 5841 5702 5711 5533 6216 6207 6470 5517 5966
"""


@dataclass(frozen=True)
class PublicFile:
    data_set: str
    path: str
    """Relative to the data directory."""
    source: str
    """Relative to the server's URL."""
    conversion: str
    """A key of `_CONVERSIONS`."""
    checksum: str


def list_public_files() -> list[PublicFile]:
    with _MANIFEST_PATH.open(newline="", encoding="utf-8") as file:
        return [PublicFile(**row) for row in csv.DictReader(file)]


def _download_file(url: str, path: Path) -> None:
    try:
        with urlopen(url, timeout=_TIMEOUT_S) as response:
            path.write_bytes(response.read())
    except (OSError, HTTPException) as error:
        raise InputError(f"Could not download {url}: {error}") from error


def _read_mask(path: Path) -> Volume:
    volume = read_volume(path)
    return Volume(volume.array_kji > 0, volume.ijk_to_mm)


def _fetch_skull(url: str, path: Path) -> None:
    _download_file(url, path)
    write_mask(path, _read_mask(path))


def _fetch_mandible(url: str, path: Path) -> None:
    _download_file(url, path)
    mask = _read_mask(path)
    corners_mm = mask.crop_to_foreground().grid.corners_mm
    write_mask(path, mask.crop(mask.grid.get_bounding_box(corners_mm, _MANDIBLE_MARGIN_MM)))


def _fetch_face_model(directory_url: str, path: Path) -> None:
    """Pack the ICT model's skin. OBJ readers reorder vertices, which the modes must not."""

    def download_text(name: str) -> str:
        _download_file(f"{directory_url}/{name}", path)
        return path.read_text(encoding="utf-8")

    def select_records(text: str, keyword: str) -> list[list[str]]:
        return [line.split()[1:] for line in text.splitlines() if line.startswith(f"{keyword} ")]

    def parse_skin_mm(text: str) -> np.ndarray:
        return 10 * np.array(select_records(text, "v")[:_ICT_SKIN_VERTEX_COUNT], float)

    neutral_text = download_text("generic_neutral_mesh.obj")
    neutral_mm = parse_skin_mm(neutral_text)
    polygons = [
        [int(corner.split("/")[0]) - 1 for corner in record]
        for record in select_records(neutral_text, "f")
    ]
    quads = np.array([polygon for polygon in polygons if max(polygon) < _ICT_SKIN_VERTEX_COUNT])
    modes_mm = [
        parse_skin_mm(download_text(f"identity{index:03}.obj")) - neutral_mm
        for index in range(_ICT_MODE_COUNT)
    ]
    np.savez_compressed(
        path,
        neutral=neutral_mm.astype(np.float32),
        triangles=quads[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3).astype(np.int32),
        modes=np.array(modes_mm, np.float16),
        landmarks68=np.array(_ICT_LANDMARK_INDICES.split(), np.int32),
    )


def _serialize_mask(path: Path) -> bytes:
    mask_kji = _read_mask(path).crop_to_foreground().array_kji
    return np.array(mask_kji.shape, "<i4").tobytes() + np.packbits(mask_kji).tobytes()


def _serialize_face_topology(path: Path) -> bytes:
    with np.load(path) as arrays:
        return bytes(arrays["triangles"].tobytes() + arrays["landmarks68"].tobytes())


# How a file is fetched, and which content its checksum covers. Converted files are not
# reproducible byte for byte, as their headers hold a date and their compressor may change.
_CONVERSIONS: dict[str, tuple[Callable[[str, Path], None], Callable[[Path], bytes]]] = {
    "none": (_download_file, Path.read_bytes),
    "skull": (_fetch_skull, _serialize_mask),
    "mandible": (_fetch_mandible, _serialize_mask),
    "face_model": (_fetch_face_model, _serialize_face_topology),
}


def compute_checksum(path: Path, conversion: str) -> str:
    return hashlib.sha256(_CONVERSIONS[conversion][1](path)).hexdigest()


def _fetch_file(file: PublicFile, path: Path, server_url: str) -> None:
    url = f"{server_url.rstrip('/')}/{file.source}"
    with TemporaryDirectory() as directory:
        fetched_path = Path(directory, path.name)
        _CONVERSIONS[file.conversion][0](url, fetched_path)
        if compute_checksum(fetched_path, file.conversion) != file.checksum:
            raise InputError(f"{url} does not match its checksum, and was discarded.")
        with write_atomically(path) as temporary_path:
            shutil.copyfile(fetched_path, temporary_path)


def fetch_files(files: Sequence[PublicFile], data_directory: Path, server_url: str) -> None:
    """Fetch those of `files` that `data_directory` lacks, and verify the others.

    Raises:
        InputError: With one line for each file that failed. The other files are kept.
    """
    failures = []
    with track_progress("Fetching", len(files), "file") as set_completed:
        for index, file in enumerate(files):
            path = data_directory / file.path
            try:
                if not path.exists():
                    _fetch_file(file, path, server_url)
                elif compute_checksum(path, file.conversion) != file.checksum:
                    raise InputError("does not match its checksum; move it away to fetch it again")
            except (InputError, ValueError) as error:
                failures.append(f"{file.path}: {error}")
            set_completed(index + 1)
    if failures:
        raise InputError("\n".join([f"{len(failures)} of {len(files)} files failed:", *failures]))
