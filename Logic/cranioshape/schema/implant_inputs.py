"""The geometry that the implant job takes, in LPS millimetres."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import numpy as np

    from cranioshape.geometry.mesh import Mesh
    from cranioshape.geometry.volume import Volume


@dataclass(frozen=True)
class Box:
    lps_to_box: np.ndarray
    """(4, 4): maps the box onto the cube from -1 to 1."""


@dataclass(frozen=True)
class ClosedCurve:
    points_lps_mm: np.ndarray
    """(N, 3) on the bone."""


@dataclass(frozen=True)
class CuttingPlanes:
    origins_and_normals: np.ndarray
    """(1 or 2, 2, 3)."""


type Region = Mesh | Volume | Box | ClosedCurve | CuttingPlanes
type DefectSelection = Box | np.ndarray
"""A box selects the defects that it touches. Each of (N, 3) points selects the nearest one."""


@dataclass(frozen=True)
class ImplantInputs:
    """The values of one bone's files, or of the module's nodes."""

    bone: Mesh | Volume
    """A CT, a label map, a mask or a mesh."""
    removal_region: Region | None = None
    fill_region: Region | None = None
    reference: Mesh | Volume | Literal["mirror"] | None = None
    selection: DefectSelection | None = None
    corrected_bone: Mesh | Volume | None = None
    """Replaces the automatic segmentation of a CT, where the two differ."""
