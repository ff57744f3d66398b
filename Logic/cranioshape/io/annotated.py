"""Values from a file, with what its header says beyond their geometry."""

from dataclasses import dataclass

import numpy as np

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.volume import Volume


@dataclass(frozen=True)
class AnnotatedMesh(Mesh):
    stated_unit_mm: float | None = None
    """The unit that the file states. The vertices are still in it, as Slicer shows them."""


@dataclass(frozen=True)
class AnnotatedVolume(Volume):
    notes: tuple[str, ...] = ()
    """Sentences for the report: conflicts in the header, and choices that the reader made."""
    slice_spacings_mm: np.ndarray | None = None
    """(K,): the scan's own spacing at each slice, which may be coarser than the grid's."""


def get_stated_unit(values: Mesh | Volume) -> str | None:
    """Return the unit that the file of `values` states, in the form that `--unit` takes."""
    length_mm = values.stated_unit_mm if isinstance(values, AnnotatedMesh) else None
    return None if length_mm is None else f"{length_mm:g}"


def get_reader_notes(values: Mesh | Volume) -> tuple[str, ...]:
    return values.notes if isinstance(values, AnnotatedVolume) else ()


def get_slice_spacings_mm(values: Volume) -> Volume | None:
    """Return `slice_spacings_mm` as a (K, 1, 1) volume, if the reader recorded it."""
    if not isinstance(values, AnnotatedVolume) or values.slice_spacings_mm is None:
        return None
    return Volume(values.slice_spacings_mm[:, None, None], values.ijk_to_mm)


def annotate_volume(volume: Volume, notes: tuple[str, ...]) -> AnnotatedVolume:
    return AnnotatedVolume(volume.array_kji, volume.ijk_to_mm, notes)
