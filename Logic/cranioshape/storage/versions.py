"""The check of a stored file's format number."""

from cranioshape.schema.errors import InputError


def require_supported_format(version: int, max_version: int) -> None:
    """Raise `InputError`, to which the caller adds the path, if a newer release wrote the file."""
    if version > max_version:
        raise InputError(f"has format {version}; upgrade CranioShape to read it")
