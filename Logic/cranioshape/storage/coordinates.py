"""Writes all subjects' particles as one CSV file and one TPS file, for geomorph and Morpho."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from cranioshape.io.tables import write_table

# geomorph finds a TPS file's fields by searching every line for these, in any letter case.
_TPS_KEYWORD = re.compile("(?i)=|scale|image|curves|points|comment")


def format_points(points: np.ndarray) -> str:
    """Return a line of three numbers for each of the (N, 3) `points`."""
    return ("%.7g %.7g %.7g\n" * len(points)) % tuple(points.ravel().tolist())


def write_coordinates(
    directory: Path, particles_mm: Mapping[str, np.ndarray], codes: Mapping[str, str]
) -> None:
    """Write the (P, 3) `particles_mm` of each subject, in the same order in both files.

    Args:
        codes: The report code of each subject, for a name that cannot be the ID of a TPS file.
    """
    point_count = len(next(iter(particles_mm.values())))
    columns = [f"{axis}{number}" for number in range(1, point_count + 1) for axis in "xyz"]
    rows = (
        {"name": name, **dict(zip(columns, points_mm.ravel().tolist(), strict=True))}
        for name, points_mm in particles_mm.items()
    )
    # R would read a byte-order mark as part of the first column's name.
    write_table(directory / "coordinates.csv", rows, ["name", *columns], encoding="utf-8")
    with (directory / "coordinates.tps").open("w", encoding="utf-8", errors="replace") as file:
        for name, points_mm in particles_mm.items():
            label = codes[name] if _TPS_KEYWORD.search(name) else re.sub(r"\s", "_", name)
            file.write(f"LM3={point_count}\n{format_points(points_mm)}ID={label}\nSCALE=1\n")
