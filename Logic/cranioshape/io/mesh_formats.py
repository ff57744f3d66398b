"""Readers of each mesh format, with checks for files that their libraries silently misread."""

import codecs
import io
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkCommonCore import vtkObject, vtkOutputWindow, vtkStringOutputWindow
from vtkmodules.vtkFiltersCore import vtkTriangleFilter
from vtkmodules.vtkFiltersGeometry import vtkGeometryFilter
from vtkmodules.vtkIOCore import vtkMemoryResourceStream
from vtkmodules.vtkIOGeometry import vtkOBJReader, vtkSTLReader
from vtkmodules.vtkIOLegacy import vtkDataSetReader
from vtkmodules.vtkIOXML import vtkXMLPolyDataReader

from cranioshape.geometry.mesh import Mesh, concatenate_meshes
from cranioshape.geometry.vtk_bridge import from_polydata, run_filter
from cranioshape.io.files import RAS_TO_LPS
from cranioshape.io.glb import parse_glb
from cranioshape.io.limits import MAX_COUNTS, require_within_limit
from cranioshape.io.ply import parse_ply_body, parse_ply_header
from cranioshape.schema.errors import InputError

_DAMAGED_MESSAGE = "damaged, truncated or in another format"
_NO_TRIANGLES = np.zeros((0, 3), np.int64)
_STL_FACET = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("colour", "<u2")])
# Text formats declare no counts. No real file uses 300 bytes per triangle.
_MAX_FILE_BYTES = 300 * MAX_COUNTS["triangles"]


def _check_counts(header: bytes, vertex_pattern: bytes, triangle_pattern: bytes) -> None:
    for pattern, element_name in ((vertex_pattern, "vertices"), (triangle_pattern, "triangles")):
        require_within_limit(
            sum(map(int, re.findall(pattern + rb"\s*(\d+)", header))), element_name
        )


def _require_size_within_limit(path: Path) -> None:
    if (size := path.stat().st_size) > _MAX_FILE_BYTES:
        raise InputError(f"has {size:,} bytes, and the limit is {_MAX_FILE_BYTES:,}; decimate it")


def _read_text(path: Path, tail_bytes: int = _MAX_FILE_BYTES) -> bytes:
    _require_size_within_limit(path)
    size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(max(0, size - tail_bytes))
        return file.read(size).removeprefix(codecs.BOM_UTF8)


def _to_mesh(data: Any) -> Mesh:
    if data.GetNumberOfPoints() and data.GetMaxCellSize() < 3 and data.IsA("vtkPointSet"):
        return Mesh(vtk_to_numpy(data.GetPoints().GetData()).astype(float), _NO_TRIANGLES)
    if not data.IsA("vtkPolyData"):
        data = run_filter(vtkGeometryFilter(), data)
    if data.GetNumberOfStrips() or data.GetPolys().IsHomogeneous() != 3:
        data = run_filter(vtkTriangleFilter(), data)
    return from_polydata(data)


def _read_with_vtk(reader: Any, path: Path) -> Mesh:
    # VTK reports a damaged file to its window, and then returns what it could read.
    messages = vtkStringOutputWindow()
    vtkOutputWindow.SetInstance(messages)
    vtkObject.GlobalWarningDisplayOn()
    reader.SetFileName(os.fsencode(path))
    reader.Update()
    if messages.GetOutput() or reader.GetOutput() is None:
        raise ValueError(_DAMAGED_MESSAGE)
    return _to_mesh(reader.GetOutput())


def _read_stl_with_trimesh(content: bytes) -> Mesh:
    import trimesh

    scene = trimesh.load_scene(io.BytesIO(content), "stl", process=False)
    parts = [
        Mesh(np.array(part.vertices), np.array(part.faces)) for part in scene.geometry.values()
    ]
    return concatenate_meshes([Mesh(np.zeros((0, 3)), _NO_TRIANGLES), *parts])


def _read_ply(path: Path, header: bytes) -> Mesh:
    ply_header = parse_ply_header(header)
    _require_size_within_limit(path)
    with path.open("rb") as file:
        file.seek(ply_header.byte_count)
        return parse_ply_body(ply_header, file.read())


def _read_obj(path: Path, header: bytes) -> Mesh:
    if re.search(rb"\nv\s+-?\d+,\d", header):
        raise InputError("has decimal commas; export it with decimal points")
    # Only positions and faces are kept, because VTK fails or crashes on many forms of the rest.
    text = re.sub(rb"#[^\r\n]*", b"", b"\n" + _read_text(path))
    text = re.sub(rb"\n(?:v[tn]|usemtl|mtllib|[gosl])\b[^\r\n]*", b"", text)
    text = re.sub(rb"/[^ \t\r\n]*", b"", text).replace(b" +", b" ")
    stream, reader = vtkMemoryResourceStream(), vtkOBJReader()
    stream.SetBuffer(text, len(text))
    reader.SetStream(stream)
    vtkObject.GlobalWarningDisplayOff()  # or each coloured vertex costs a warning
    if not reader.GetExecutive().Update() or not reader.GetOutput().GetNumberOfPoints():
        raise ValueError(_DAMAGED_MESSAGE)
    return _to_mesh(reader.GetOutput())


def _read_text_stl(path: Path, header: bytes) -> Mesh:
    if b"endsolid" not in _read_text(path, 1024).lower():
        raise ValueError("truncated")
    if re.search(rb"vertex\s+-?\d+,\d", header):
        raise InputError("has decimal commas; export it with decimal points, or as binary")
    # VTK is five times faster, but parses only the standard layout.
    if header.startswith(b"solid"):
        reader = vtkSTLReader()
        reader.MergingOff()
        with suppress(ValueError):
            return _read_with_vtk(reader, path)
    return _read_stl_with_trimesh(_read_text(path))


def _read_stl(path: Path, header: bytes) -> Mesh:
    # Binary files may begin with "solid" too, so only the count's zero byte tells them from text.
    if (
        b"\0" not in header[80:84]
        and header.lstrip(codecs.BOM_UTF8 + b" \t\r\n")[:5].lower() == b"solid"
    ):
        return _read_text_stl(path, header)
    declared_count, actual_count = (
        int.from_bytes(header[80:84], "little"),
        (path.stat().st_size - 84) // 50,
    )
    require_within_limit(max(declared_count, actual_count), "triangles")
    if actual_count < declared_count or 0 < declared_count < actual_count - 1:
        raise ValueError(_DAMAGED_MESSAGE)
    corners = np.fromfile(path, _STL_FACET, declared_count or actual_count, offset=84)["corners"]
    return Mesh(corners.astype(float).reshape(-1, 3), np.arange(corners.size // 3).reshape(-1, 3))


def _read_vtp(path: Path, header: bytes) -> Mesh:
    _check_counts(header, b'NumberOfPoints="', b'NumberOfPolys="')
    reader: Any = vtkXMLPolyDataReader()
    mesh = _read_with_vtk(reader, path)
    # Slicer marks other formats in their headers, and reads this field only from VTP.
    space = reader.GetOutput().GetFieldData().GetAbstractArray("SPACE")
    return mesh.apply_transform(RAS_TO_LPS) if space and space.GetValue(0) == "RAS" else mesh


def _read_vtk(path: Path, header: bytes) -> Mesh:
    _check_counts(header, b"\nPOINTS", b"\nPOLYGONS")
    return _read_with_vtk(vtkDataSetReader(), path)


def _read_glb(path: Path, header: bytes) -> Mesh:
    if re.search(rb"KHR_draco_mesh_compression|_meshopt_compression", header):
        raise InputError("has compressed geometry; export it without Draco or meshopt")
    _require_size_within_limit(path)
    return parse_glb(path.read_bytes())


READERS: dict[str, Callable[[Path, bytes], Mesh]] = {
    ".ply": _read_ply,
    ".obj": _read_obj,
    ".stl": _read_stl,
    ".vtp": _read_vtp,
    ".vtk": _read_vtk,
    ".glb": _read_glb,
}
"""Each takes the path and the first bytes. They may crash, and they change VTK's global state."""


def find_comments(suffix: str, header: bytes) -> list[str]:
    """Return the free text in the first bytes of a file, where exporters state the unit."""
    patterns = {
        ".ply": rb"(?m)^(?:comment|obj_info)\b(.*)",
        ".obj": rb"(?m)^(?:\xef\xbb\xbf)?#(.*)",
        ".stl": rb"\A([^\n]{0,80})",
        ".vtk": rb"\A.*\n(.*)",
        ".vtp": rb"(?s)<!--(.*?)-->",
    }
    if suffix not in patterns:
        return []
    text = header.partition(b"end_header")[0]
    return [comment.decode(errors="replace") for comment in re.findall(patterns[suffix], text)]
