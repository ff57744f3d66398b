"""Reads a mesh, a point cloud, a CT or an MRI as a surface. It imports no torch."""

import logging
from collections.abc import Iterable
from pathlib import Path

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.repair import MeshDefects, repair_mesh
from cranioshape.geometry.triangulation import triangulate_points
from cranioshape.io.bones import BONE_SUFFIXES, collect_bone_inputs, is_dicom_input
from cranioshape.io.dicom import read_dicom
from cranioshape.io.files import (
    AnyPath,
    collect_named_inputs,
    get_stem,
    get_suffix,
    to_paths,
    wrap_read_errors,
)
from cranioshape.io.meshes import MESH_SUFFIXES, read_mesh_or_points
from cranioshape.io.volumes import read_volume
from cranioshape.runtime.reader_subprocess import call_in_subprocess
from cranioshape.schema.errors import InputError
from cranioshape.schema.shape_settings import NO_VOLUME_OPTIONS, VolumeOptions
from cranioshape.segmentation.skin import extract_skin

_log = logging.getLogger("cranioshape")


def collect_head_inputs(
    paths: Iterable[AnyPath], options: VolumeOptions = NO_VOLUME_OPTIONS
) -> dict[str, Path]:
    """Key each mesh, volume and DICOM directory by the name of its outputs.

    In a directory, a volume that has a mesh's name is taken to be the source of that mesh.
    """
    given_paths = to_paths(paths)
    inputs = collect_bone_inputs(given_paths).values()
    if options.series and all(get_suffix(path) in BONE_SUFFIXES for path in inputs):
        raise InputError(f"series {options.series} was given, but no scan is a DICOM directory")
    if options.geometry and all(get_suffix(path) in MESH_SUFFIXES for path in inputs):
        raise InputError("a spacing or an orientation was given, but no scan is a volume")
    mesh_stems = {(p.parent, get_stem(p)) for p in inputs if get_suffix(p) in MESH_SUFFIXES}
    selected_paths = [
        path
        for path in inputs
        if get_suffix(path) in MESH_SUFFIXES
        or path in given_paths
        or (path.parent, get_stem(path)) not in mesh_stems
    ]
    return collect_named_inputs(selected_paths, BONE_SUFFIXES)


def _read_skin(path: Path, options: VolumeOptions) -> tuple[Mesh, tuple[str, ...]]:
    """Return the skin, and the reader's notes."""
    if is_dicom_input(path):
        image = read_dicom(
            path, options.series, as_float=True, modalities=("CT", "MR"), stated=options.geometry
        )
    else:
        with wrap_read_errors(path, "mesh, volume or DICOM series", BONE_SUFFIXES):
            image = read_volume(path, options.geometry)
    return extract_skin(image), image.notes


def read_head_scan(
    path: Path, options: VolumeOptions = NO_VOLUME_OPTIONS
) -> tuple[Mesh, MeshDefects]:
    """Return the repaired surface in LPS, and the counts of its defects if `path` is a mesh."""
    if get_suffix(path) not in MESH_SUFFIXES:
        skin_mm, notes = call_in_subprocess(_read_skin, path, options)
        for note in notes:
            _log.warning("%s: %s", path, note)
        return repair_mesh(skin_mm)[0], {}
    mesh = read_mesh_or_points(path)
    if not len(mesh.triangles):
        return repair_mesh(triangulate_points(mesh.vertices))[0], {}
    mesh, defects = repair_mesh(mesh)
    # A fit needs these, and a job's first scan is read while torch is imported.
    _ = mesh.triangle_areas, mesh.triangle_centres
    return mesh, defects
