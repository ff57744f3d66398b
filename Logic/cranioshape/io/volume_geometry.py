"""A volume's affine, from its header and from what the user states. Nothing is guessed."""

from dataclasses import dataclass
from itertools import permutations

import numpy as np

from cranioshape.geometry.transforms import build_affine
from cranioshape.io.annotated import AnnotatedVolume
from cranioshape.schema.errors import InputError
from cranioshape.schema.settings import StatedGeometry

_AXIS_LETTERS = "LPSRAI"
_SPACING_TOLERANCE = 2e-3


@dataclass(frozen=True)
class HeaderGeometry:
    ijk_to_lps_mm: np.ndarray
    """(4, 4). It holds placeholders for what the header lacks."""
    spacing_problem: str = ""
    """Why the header does not determine the voxel size. It names the field."""
    orientation_problem: str = ""
    notes: tuple[str, ...] = ()


def get_orientation_axes(code: str) -> np.ndarray:
    """Return a (3, 3) matrix whose columns are the LPS directions of the letters in `code`."""
    return np.c_[np.eye(3), -np.eye(3)][:, [_AXIS_LETTERS.index(letter) for letter in code]]


def find_orientation_code(axes: np.ndarray) -> str:
    """Return the code of the anatomical directions nearest to the columns of `axes`."""
    cosines, columns = axes / np.linalg.norm(axes, axis=0), np.arange(3)
    rows = max(permutations(range(3)), key=lambda rows: np.abs(cosines[rows, columns]).sum())
    return "".join(_AXIS_LETTERS[row + 3 * (cosines[row, n] < 0)] for n, row in enumerate(rows))


def is_same_spacing(first: np.ndarray, second: np.ndarray) -> bool:
    return np.allclose(first, second, rtol=_SPACING_TOLERANCE, atol=0)


def format_spacing(spacing: np.ndarray) -> str:
    return " x ".join(f"{size:.4g}" for size in spacing)


def describe_unit_conversion(mm_per_unit: float | np.ndarray) -> tuple[str, ...]:
    if np.all(mm_per_unit == 1):
        return ()
    lengths = " and ".join(f"{length_mm:g}" for length_mm in np.unique(mm_per_unit))
    return (f"The header's unit of length is {lengths} mm; results are in millimetres.",)


def describe_geometry_problems(
    spacing_problem: str, orientation_problem: str, stated: StatedGeometry
) -> str:
    """Return the error for the problems that `stated` does not settle, or an empty string."""
    unsettled = [
        (problem, option)
        for problem, value, option in (
            (spacing_problem, stated.spacing_mm, "--spacing I J K, in mm"),
            (orientation_problem, stated.orientation, "--orientation CODE, such as LPS"),
        )
        if problem and value is None
    ]
    if not unsettled:
        return ""
    problems, options = (
        ", and ".join(dict.fromkeys(texts)) for texts in zip(*unsettled, strict=True)
    )
    return f"{problems}; save it again with its geometry, or state that with {options}"


def build_volume(
    array_kji: np.ndarray, header: HeaderGeometry, stated: StatedGeometry
) -> AnnotatedVolume:
    """Place `array_kji` in LPS millimetres. `stated` takes precedence over `header`.

    Raises:
        InputError: Neither determines the voxel size, or the orientation.
    """
    axes, origin_mm = header.ijk_to_lps_mm[:3, :3], header.ijk_to_lps_mm[:3, 3]
    spacing_problem, orientation_problem = header.spacing_problem, header.orientation_problem
    if not np.isfinite(axes).all() or np.linalg.matrix_rank(axes) < 3:
        axes = np.eye(3)
        spacing_problem = orientation_problem = "has no valid voxel size or orientation"
    if message := describe_geometry_problems(spacing_problem, orientation_problem, stated):
        raise InputError(message)
    if not np.isfinite(origin_mm).all():
        raise InputError("states an origin that is not finite; save it again with its geometry")

    notes = list(header.notes)
    if stated.spacing_mm is not None:
        header_spacing_mm = np.linalg.norm(axes, axis=0)
        axes = axes / header_spacing_mm * stated.spacing_mm
        cause = spacing_problem or f"gives {format_spacing(header_spacing_mm)} mm"
        size = format_spacing(np.array(stated.spacing_mm))
        notes.append(f"The voxel size was stated as {size} mm. The file {cause}.")
    ijk_to_mm = build_affine(axes, origin_mm)
    if stated.orientation is not None:
        # Renaming the axes of space keeps a grid's obliquity and shear.
        code = find_orientation_code(axes)
        renaming = get_orientation_axes(stated.orientation) @ get_orientation_axes(code).T
        ijk_to_mm = build_affine(renaming) @ ijk_to_mm
        cause = orientation_problem or f"gives {code}"
        notes.append(f"The orientation was stated as {stated.orientation}. The file {cause}.")
    return AnnotatedVolume(array_kji, ijk_to_mm, tuple(notes))
