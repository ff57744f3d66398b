"""Serializes a module's dataclasses as the text parameters of its parameter node."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cranioshape.schema.errors import InputError

FORMAT_VERSION = 3
VERSION_KEY = "format_version"
INPUT_HASHES_KEY = "input_hashes"
"""Since format 3: a JSON object with each stage's hashes, by the names of its inputs."""


def _identity(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class Parameter:
    key: str
    """The stored name, which never changes."""
    field_name: str
    serialize: Callable[[Any], Any] = _identity
    """From the field's value to JSON types."""
    deserialize: Callable[[Any], Any] = _identity


def require_supported_version(version_text: str) -> None:
    """Raise `InputError` if `version_text`, the parameter `VERSION_KEY`, is of a newer release."""
    if (version := int(version_text or 0)) > FORMAT_VERSION:
        raise InputError(f"This scene's settings have format {version}; upgrade CranioShape.")


@dataclass(frozen=True)
class ParameterSerializer[Value]:
    value_type: type[Value]
    """A dataclass in which every field has a default."""
    parameters: Sequence[Parameter]

    def serialize(self, value: Value) -> Mapping[str, str]:
        return {VERSION_KEY: str(FORMAT_VERSION)} | {
            parameter.key: json.dumps(parameter.serialize(getattr(value, parameter.field_name)))
            for parameter in self.parameters
        }

    def deserialize(self, get_text: Callable[[str], str]) -> Value:
        """Read each key with `get_text`. An empty text gives the field's default."""
        fields = {
            parameter.field_name: parameter.deserialize(json.loads(text))
            for parameter in self.parameters
            if (text := get_text(parameter.key))
        }
        return self.value_type(**fields)
