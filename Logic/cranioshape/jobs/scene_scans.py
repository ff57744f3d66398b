"""Temporary files for the nodes that the TRACE module gives to a job."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.volume import Volume
from cranioshape.io.landmarks import write_landmarks
from cranioshape.io.meshes import write_mesh
from cranioshape.schema.shape_requests import SCENE_SCANS_DIRECTORY, SceneLandmarks, SceneScans
from cranioshape.storage.fits import write_scan_record
from cranioshape.storage.model_directory import read_stored_model


def _write_volume(path: Path, volume: Volume) -> None:
    """Write NRRD. pynrrd would add the time, and a scan is identified by its file's bytes."""
    values_kji = volume.array_kji
    is_integral = np.can_cast(values_kji.dtype, np.int16)
    *directions, origin = (
        f"({','.join(f'{value + 0.0:.6f}' for value in column)})"
        for column in volume.ijk_to_mm[:3].T.round(6)
    )
    header = (
        f"NRRD0004\ntype: {'int16' if is_integral else 'float'}\ndimension: 3\n"
        f"space: left-posterior-superior\nsizes: {' '.join(map(str, values_kji.shape[::-1]))}\n"
        f"space directions: {' '.join(directions)}\nspace origin: {origin}\n"
        "kinds: domain domain domain\nendian: little\nencoding: raw\n\n"
    )
    with path.open("wb") as file:
        file.write(header.encode())
        values_kji.astype("<i2" if is_integral else "<f4").tofile(file)


def _remove_file(path: Path) -> None:
    path.unlink(missing_ok=True)
    with suppress(OSError):  # not empty
        path.parent.rmdir()


@contextmanager
def write_scene_scans(scans: SceneScans, landmarks: SceneLandmarks | None = None) -> Iterator[None]:
    """Write each of `scans` and `landmarks` to its path, and delete them on exit."""
    with ExitStack() as stack:

        def reserve_path(path: Path) -> Path:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            stack.callback(_remove_file, path)
            return path

        for path, geometry in dict(scans).items():
            if isinstance(geometry, Mesh):
                write_mesh(reserve_path(path), geometry)
            else:
                _write_volume(reserve_path(path), geometry)
        if landmarks:
            write_landmarks(reserve_path(landmarks.path), landmarks.points_lps)
        yield


def relocate_scene_scans(model_directory: Path, scene_scans_directory: Path) -> None:
    """Point the fits of scene nodes, which another computer may have made, at this one's paths."""
    for record in read_stored_model(model_directory).records.values():
        parts = re.split(r"[\\/]", str(record.path))
        if record.fit_path and parts[-3:-2] == [SCENE_SCANS_DIRECTORY]:
            path = scene_scans_directory.joinpath(*parts[-2:])
            write_scan_record(record.fit_path, replace(record, path=path))
