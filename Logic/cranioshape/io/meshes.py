"""Mesh files, placed where Slicer places them: in LPS, unless the file is marked as RAS."""

import os
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from vtkmodules.vtkCommonCore import vtkStringArray
from vtkmodules.vtkIOGeometry import vtkSTLWriter
from vtkmodules.vtkIOPLY import vtkPLYWriter
from vtkmodules.vtkIOXML import vtkXMLPolyDataReader, vtkXMLPolyDataWriter

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.repair import MeshDefects, repair_mesh
from cranioshape.geometry.vtk_bridge import get_point_arrays, set_point_array, to_polydata
from cranioshape.io.annotated import AnnotatedMesh
from cranioshape.io.files import RAS_TO_LPS, get_suffix, wrap_read_errors
from cranioshape.io.limits import require_within_limit
from cranioshape.io.mesh_formats import READERS, find_comments
from cranioshape.io.polygons import require_valid_indices
from cranioshape.io.units import find_unit_statement_mm
from cranioshape.runtime.reader_subprocess import call_in_subprocess
from cranioshape.schema.errors import InputError

MESH_SUFFIXES = tuple(READERS)
_HEADER_BYTES, SPACE_MARKER_BYTES = 2**18, 1024
_MAX_COORDINATE = 1e15
_OPC = "http://schemas.openxmlformats.org/package/2006"
_3MF = "http://schemas.microsoft.com/3dmanufacturing"


def convert_to_lps(mesh: Mesh, header: bytes) -> Mesh:
    """Convert `mesh` if the first bytes of its file have Slicer's marker for RAS."""
    is_ras = b"SPACE=RAS" in header[:SPACE_MARKER_BYTES]
    return mesh.apply_transform(RAS_TO_LPS) if is_ras else mesh


def _find_unit_mm(path: Path, header: bytes) -> float | None:
    return find_unit_statement_mm(find_comments(get_suffix(path), header))


def read_stated_unit(path: Path) -> str | None:
    """Return the unit that a mesh file states, in the form that `--unit` takes, from its header."""
    with suppress(OSError), path.open("rb") as file:  # reading the mesh reports the cause
        if length_mm := _find_unit_mm(path, file.read(_HEADER_BYTES)):
            return f"{length_mm:g}"
    return None


def _read_validated_mesh(path: Path, accepts_points: bool = False) -> Mesh:
    with wrap_read_errors(path, "mesh", MESH_SUFFIXES):
        with path.open("rb") as file:
            header = file.read(_HEADER_BYTES)
        mesh = READERS[get_suffix(path)](path, header)
        is_finite = (np.abs(mesh.vertices) < _MAX_COORDINATE).all(1)
        if len(mesh.triangles):
            _validate_triangles(mesh, is_finite)
        elif accepts_points and is_finite.any():
            require_within_limit(len(mesh.vertices), "vertices")
            mesh = Mesh(mesh.vertices[is_finite], mesh.triangles)
        else:
            raise InputError("holds no triangles; export a surface, not a point cloud")
    mesh = convert_to_lps(mesh, header)
    return AnnotatedMesh(mesh.vertices, mesh.triangles, _find_unit_mm(path, header))


def _validate_triangles(mesh: Mesh, is_vertex_finite: np.ndarray) -> None:
    require_within_limit(len(mesh.triangles), "triangles")
    require_valid_indices(mesh.triangles, len(mesh.vertices))
    if not is_vertex_finite.all() and not is_vertex_finite[mesh.triangles].all():
        raise InputError("has coordinates that are not finite")
    if not mesh.triangle_areas.any():
        raise InputError("has a surface with no area")


def _read_repaired_mesh(path: Path) -> tuple[Mesh, MeshDefects]:
    return repair_mesh(_read_validated_mesh(path))


def read_mesh(path: Path) -> Mesh:
    """Return the file's surface in LPS and in its own unit, with its vertices in order."""
    return call_in_subprocess(_read_validated_mesh, path)


def read_mesh_or_points(path: Path) -> Mesh:
    """Like `read_mesh`, but a file with no faces gives its finite vertices and (0, 3) triangles."""
    return call_in_subprocess(_read_validated_mesh, path, True)


def read_scan(path: Path) -> tuple[Mesh, MeshDefects]:
    """Return the repaired surface in LPS, and the counts of its mesh defects."""
    return call_in_subprocess(_read_repaired_mesh, path)


def read_point_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return the point arrays of a VTP file that `write_mesh` wrote."""
    reader: Any = vtkXMLPolyDataReader()
    reader.SetFileName(os.fsencode(path))
    reader.Update()
    return get_point_arrays(reader.GetOutput())


def _write_3mf(path: Path, mesh_mm: Mesh) -> None:
    """trimesh takes five times as long, which would be a tenth of the whole implant job."""

    def format_elements(pattern: str, rows: np.ndarray) -> str:
        return (pattern * len(rows)) % tuple(rows.ravel().tolist())

    parts = {
        "[Content_Types].xml": f'<Types xmlns="{_OPC}/content-types"><Default Extension="rels" '
        'ContentType="application/vnd.openxmlformats-package.relationships+xml"/><Default '
        'Extension="model" ContentType="application/vnd.ms-package.3dmanufacturing-3dmodel+xml"/>'
        "</Types>",
        "_rels/.rels": f'<Relationships xmlns="{_OPC}/relationships"><Relationship Id="rel0" '
        f'Target="/3D/3dmodel.model" Type="{_3MF}/2013/01/3dmodel"/></Relationships>',
        # Four decimals keep all vertices distinct.
        "3D/3dmodel.model": f'<model unit="millimeter" xmlns="{_3MF}/core/2015/02"><resources>'
        '<object id="1" type="model"><mesh><vertices>'
        + format_elements('<vertex x="%.4f" y="%.4f" z="%.4f"/>', mesh_mm.vertices)
        + "</vertices><triangles>"
        + format_elements('<triangle v1="%d" v2="%d" v3="%d"/>', mesh_mm.triangles)
        + '</triangles></mesh></object></resources><build><item objectid="1"/></build></model>',
    }
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as package:
        for name, text in parts.items():
            package.writestr(name, f'<?xml version="1.0" encoding="UTF-8"?>\n{text}')


def write_mesh(path: Path, mesh_lps: Mesh, arrays: Mapping[str, np.ndarray] | None = None) -> None:
    """Write PLY, STL or VTP, marked as LPS, or 3MF in mm. Only VTP keeps point arrays."""
    if get_suffix(path) == ".3mf":
        _write_3mf(path, mesh_lps)
        return
    polydata = to_polydata(mesh_lps)
    for name, values in (arrays or {}).items():
        set_point_array(polydata, name, values)
        polydata.GetPointData().SetActiveScalars(name)
    writer: Any
    match get_suffix(path):
        case ".ply":
            writer = vtkPLYWriter()
            writer.AddComment("SPACE=LPS")
        case ".stl":
            writer = vtkSTLWriter()
            writer.SetFileTypeToBinary()
            writer.SetHeader("CranioShape SPACE=LPS")
        case ".vtp":
            writer = vtkXMLPolyDataWriter()
            writer.SetCompressionLevel(1)
            space = vtkStringArray()
            space.SetName("SPACE")
            space.InsertNextValue("LPS")
            polydata.GetFieldData().AddArray(space)
        case other:
            raise ValueError(f"Expected a .ply, .stl, .vtp or .3mf path, got {other}.")
    writer.SetFileName(os.fsencode(path))
    writer.SetInputData(polydata)
    is_complete = writer.Write() and not writer.GetErrorCode()
    if is_complete and get_suffix(path) == ".ply":  # the PLY writer ignores a full disk
        body = path.read_bytes().partition(b"end_header\n")[2]
        is_complete = len(body) == 12 * len(mesh_lps.vertices) + 13 * len(mesh_lps.triangles)
    if not is_complete:
        raise OSError(f"Could not write {path}; is the disk full?")
