"""Reads a job's first scan while the job imports torch."""

from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.repair import MeshDefects
from cranioshape.io.files import get_suffix
from cranioshape.io.meshes import MESH_SUFFIXES
from cranioshape.jobs.head_inputs import read_head_scan
from cranioshape.runtime.reader_subprocess import prefetch_files

if TYPE_CHECKING:
    from cranioshape.shape_model.records import ScanRecord


def prefetch_first_scan(
    paths: Iterable[Path],
) -> Callable[["ScanRecord"], tuple[Mesh, MeshDefects]]:
    """Start reading the first of `paths` if it is a mesh, and return a reader for `fit_scans`."""
    mesh_paths = [path for path in islice(paths, 1) if get_suffix(path) in MESH_SUFFIXES]
    read_file = prefetch_files(read_head_scan, mesh_paths)

    def read_scan(record: "ScanRecord") -> tuple[Mesh, MeshDefects]:
        if record.is_volume:
            return read_head_scan(record.path, record.volume_options)
        return read_file(record.path)

    return read_scan
