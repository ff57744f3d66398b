"""Encodes the worker's requests and replies as lines of JSON.

Pickle is not used, because the two sides may run different versions of Python and numpy. Both run
the same copy of this package, so class and field names need no stored format.
"""

import base64
import io
import json
import zlib
from dataclasses import fields, is_dataclass
from enum import Enum
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.volume import Grid, Volume

# Distinguishes messages from the output of a launcher or a library.
MESSAGE_PREFIX = b"cranioshape:"
_SCHEMA_PACKAGE = "cranioshape.schema."


def _encode_array(array: np.ndarray) -> str:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    # Masks compress a hundredfold; compressing coordinates would only cost time.
    level = 1 if array.ndim == 3 else 0
    return base64.b64encode(zlib.compress(buffer.getbuffer(), level)).decode()


def _get_type_name(value: object) -> str:
    value_type = type(value)
    if not value_type.__module__.startswith(_SCHEMA_PACKAGE):
        raise TypeError(f"Cannot send a {value_type.__name__}, as `schema` does not define it.")
    return f"{value_type.__module__.removeprefix(_SCHEMA_PACKAGE)}:{value_type.__name__}"


def _resolve_type(type_name: str) -> Any:
    module_name, class_name = type_name.split(":")
    return getattr(import_module(_SCHEMA_PACKAGE + module_name), class_name)


def _to_json(value: Any) -> Any:
    """Return JSON types. Every JSON object has one key, which is a type tag."""
    match value:
        case Enum():
            return {"enum": [_get_type_name(value), value.name]}
        case np.generic():
            return value.item()
        case None | int() | float() | str():
            return value
        case list():
            return list(map(_to_json, value))
        case tuple():
            return {"tuple": _to_json(list(value))}
        case dict():
            return {"dict": [[_to_json(key), _to_json(item)] for key, item in value.items()]}
        case Path():
            return {"path": str(value)}
        case np.ndarray():
            return {"array": _encode_array(value)}
        case Mesh():
            return {"mesh": _to_json([value.vertices, value.triangles])}
        case Grid():
            return {"grid": _to_json([value.shape_kji, value.ijk_to_mm])}
        case Volume():
            return {"volume": _to_json([value.array_kji, value.ijk_to_mm])}
        case _ if is_dataclass(value):
            values = {field.name: getattr(value, field.name) for field in fields(value)}
            return {"dataclass": [_get_type_name(value), _to_json(values)]}
    raise TypeError(f"Cannot send a {type(value).__name__}.")


def _from_json(tagged: dict[str, Any]) -> object:
    match tagged:
        case {"enum": [type_name, member_name]}:
            return _resolve_type(type_name)[member_name]
        case {"tuple": items}:
            return tuple(items)
        case {"dict": pairs}:
            return dict(pairs)
        case {"path": text}:
            return Path(text)
        case {"array": text}:
            return np.load(io.BytesIO(zlib.decompress(base64.b64decode(text))))
        case {"mesh": arguments}:
            return Mesh(*arguments)
        case {"grid": arguments}:
            return Grid(*arguments)
        case {"volume": arguments}:
            return Volume(*arguments)
        case {"dataclass": [type_name, values]}:
            return _resolve_type(type_name)(**values)
    raise ValueError(f"Unknown type tag in a message: {list(tagged)}.")


def encode_message(message: object) -> bytes:
    return b"\n" + MESSAGE_PREFIX + json.dumps(_to_json(message)).encode() + b"\n"


def decode_message(line: bytes) -> Any:
    """Return None if `line` is not a complete message."""
    if line.startswith(MESSAGE_PREFIX) and line.endswith(b"\n"):
        return json.loads(line[len(MESSAGE_PREFIX) :], object_hook=_from_json)
    return None
