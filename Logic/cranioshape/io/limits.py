"""Size limits, which are checked against a file's header before its data is allocated."""

from cranioshape.schema.errors import InputError

MAX_COUNTS = {"vertices": 30_000_000, "triangles": 30_000_000, "voxels": 2_000_000_000}


def require_within_limit(count: int, element_name: str) -> None:
    if count > MAX_COUNTS[element_name]:
        advice = "crop or resample it" if element_name == "voxels" else "decimate it"
        raise InputError(
            f"states {count:,} {element_name}, and the limit is {MAX_COUNTS[element_name]:,}; "
            f"unless the file is damaged or mislabelled, {advice}"
        )
