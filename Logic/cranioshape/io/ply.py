"""PLY files, in text or binary.

VTK's reader rounds doubles and ignores triangle strips, and trimesh's misreads mixed polygons.
"""

import re
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from cranioshape.geometry.mesh import Mesh
from cranioshape.io.limits import require_within_limit
from cranioshape.io.polygons import triangulate_polygons, triangulate_strip
from cranioshape.schema.errors import InputError

_TYPE_CODES = {
    "char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4",
    "float": "f4", "double": "f8",
}  # fmt: skip
_BYTE_ORDERS: dict[str, Literal["=", "<", ">"]] = {
    "ascii": "=",
    "binary_little_endian": "<",
    "binary_big_endian": ">",
}
_LIMITED_ELEMENTS = {"vertex": "vertices", "face": "triangles"}


@dataclass(frozen=True)
class _Property:
    name: str
    dtype: np.dtype
    length_dtype: np.dtype | None = None
    """Set for a list."""


@dataclass(frozen=True)
class _Element:
    name: str
    count: int
    properties: list[_Property] = field(default_factory=list)


@dataclass(frozen=True)
class PlyHeader:
    byte_count: int
    is_text: bool
    elements: list[_Element]


type _Columns = dict[str, tuple[np.ndarray, np.ndarray]]
"""For each property, the values of all records in turn, and how many each record has."""


def parse_ply_header(first_bytes: bytes) -> PlyHeader:
    text = re.match(rb"(?s)ply\s.*?[\r\n]end_header[ \t]*(?:\r\n|\r|\n)", first_bytes)
    encoding = text and re.search(rb"format\s+(ascii|binary_(little|big)_endian)", text[0])
    if not text or not encoding:
        raise ValueError("damaged, truncated or in another format")
    byte_order = _BYTE_ORDERS[encoding[1].decode()]

    def parse_type(name: str) -> np.dtype:
        return np.dtype(_TYPE_CODES.get(name, name)).newbyteorder(byte_order)

    elements: list[_Element] = []
    for line in text[0].splitlines():
        match line.decode("latin-1").split():
            case ["element", name, count]:
                elements.append(_Element(name, int(count)))
                if name in _LIMITED_ELEMENTS:
                    require_within_limit(int(count), _LIMITED_ELEMENTS[name])
            case ["property", "list", length_type, value_type, name]:
                elements[-1].properties.append(
                    _Property(name, parse_type(value_type), parse_type(length_type))
                )
            case ["property", value_type, name]:
                elements[-1].properties.append(_Property(name, parse_type(value_type)))
    return PlyHeader(text.end(), encoding[1] == b"ascii", elements)


class _BodyReader:
    """Reads elements in turn. Text is first converted to doubles, so one parser serves both."""

    def __init__(self, body: bytes, is_text: bool) -> None:
        if is_text and b"," in body:
            raise InputError("has decimal commas; export it with decimal points, or as binary")
        data = np.fromstring(body.rstrip(b"\0\x1a \t\r\n"), sep=" ") if is_text else body
        self._bytes, self._is_text, self._offset = np.frombuffer(data, np.uint8), is_text, 0

    @property
    def is_at_end(self) -> bool:
        return self._offset == len(self._bytes)

    def _get_stored_dtype(self, dtype: np.dtype) -> np.dtype:
        return np.dtype(float) if self._is_text else dtype

    def _read_values(self, dtype: np.dtype, count: int) -> np.ndarray:
        start = self._offset
        self._offset += count * dtype.itemsize
        if not start <= self._offset <= len(self._bytes):
            raise ValueError("truncated")
        return np.frombuffer(self._bytes, dtype, count, start)

    def _read_record(self, element: _Element) -> list[np.ndarray]:
        record = []
        for each in element.properties:
            length = 1
            if each.length_dtype is not None:
                length = int(self._read_values(self._get_stored_dtype(each.length_dtype), 1)[0])
            record.append(self._read_values(self._get_stored_dtype(each.dtype), length))
        return record

    def _read_uniform_records(self, element: _Element) -> _Columns | None:
        """Read all records at once, if each list has the same length as in the first record."""
        start = self._offset
        fields: list[tuple[str, np.dtype, tuple[int]]] = []
        lengths = [len(values) for values in self._read_record(element)]
        for index, (each, length) in enumerate(zip(element.properties, lengths, strict=True)):
            if each.length_dtype is not None:
                fields.append((f"length{index}", self._get_stored_dtype(each.length_dtype), (1,)))
            fields.append((f"values{index}", self._get_stored_dtype(each.dtype), (length,)))
        self._offset, dtype = start, np.dtype(fields)
        has_lists = len(fields) > len(lengths)
        if has_lists and start + element.count * dtype.itemsize > len(self._bytes):
            return None
        records, columns = self._read_values(dtype, element.count), {}
        for index, (each, length) in enumerate(zip(element.properties, lengths, strict=True)):
            if each.length_dtype is not None and (records[f"length{index}"] != length).any():
                self._offset = start
                return None
            columns[each.name] = records[f"values{index}"], np.broadcast_to(length, element.count)
        return columns

    def read_element(self, element: _Element) -> _Columns:
        if element.count < 1 or not element.properties:
            return {}
        if columns := self._read_uniform_records(element):
            return columns
        records = (self._read_record(element) for _ in range(element.count))
        return {
            each.name: (np.concatenate(lists), np.array([len(values) for values in lists]))
            for each, lists in zip(element.properties, zip(*records, strict=True), strict=True)
        }


def _get_vertex_indices(columns: _Columns) -> tuple[np.ndarray, np.ndarray]:
    name = next((name for name in columns if name.startswith("vertex_ind")), "")
    indices, lengths = columns.get(name, (np.zeros(0), np.zeros(0, int)))
    return indices.astype(np.int64).ravel(), lengths


def parse_ply_body(header: PlyHeader, body: bytes) -> Mesh:
    reader = _BodyReader(body, header.is_text)
    elements = {element.name: reader.read_element(element) for element in header.elements}
    if header.is_text and not reader.is_at_end:
        raise ValueError("it has more values than its header declares")
    if not (coordinates := elements.get("vertex")):
        return Mesh(np.zeros((0, 3)), np.zeros((0, 3), np.int64))
    properties = next(each.properties for each in header.elements if each.name == "vertex")
    # A text file's floats are rounded as a binary file's are, so that both give one result.
    dtypes = {
        each.name: each.dtype if each.dtype.kind == "f" else np.dtype(float) for each in properties
    }
    vertices = np.stack(
        [coordinates[axis][0].ravel().astype(dtypes[axis]) for axis in "xyz"], 1, dtype=float
    )
    triangles = triangulate_polygons(vertices, *_get_vertex_indices(elements.get("face", {})))
    indices, lengths = _get_vertex_indices(elements.get("tristrips", {}))
    if len(indices):
        indices = np.insert(indices, lengths.cumsum(), -1)
        triangles = np.r_[triangles, triangulate_strip(indices)]
    return Mesh(vertices, triangles)
