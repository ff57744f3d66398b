"""What a model or a score directory knows about each scan, apart from the fit's arrays."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.repair import MeshDefects
from cranioshape.schema.shape_requests import ACCEPTED, BARE, CORRECTED
from cranioshape.schema.shape_settings import NO_VOLUME_OPTIONS, VolumeOptions
from cranioshape.trace.fit import Landmarks


def compute_surface_moments(scan: Mesh) -> tuple[float, ...]:
    """Return seven lengths, the first positive, that identify a surface in any file format."""
    areas = scan.triangle_areas
    centre = np.average(scan.triangle_centres, 0, areas)
    variances = np.average((scan.triangle_centres - centre) ** 2, 0, areas)
    return tuple(np.r_[np.sqrt(areas.sum()), centre, np.sqrt(variances)].tolist())


@dataclass(frozen=True)
class FitterId:
    """Everything but the scan that determines a fit. Fits correspond if these are equal."""

    version: int
    """`FITTER_VERSION` at the time of the fit."""
    template_hash: str
    weights_hash: str

    @property
    def key(self) -> str:
        return f"{self.version}.{self.template_hash[:16]}.{self.weights_hash[:16]}"


@dataclass(frozen=True)
class ScanRecord:
    path: Path
    scan_hash: str
    """Of the file's content; empty if it could not be opened."""
    fitter_id: FitterId | None = None
    """None until a fit has been attempted."""
    fit_path: Path | None = None
    """None if there is no fit. Fits stay on disk, to bound the memory of a large cohort."""
    failure: str = ""
    """The error message of a failed attempt."""
    mesh_defects: MeshDefects = field(default_factory=dict)
    """Empty if the scan was not read."""
    corrections: Landmarks = field(default_factory=dict)
    """The landmarks that the user placed on the scan, which constrain every later fit of it."""
    is_bare: bool = False
    """Whether the user declared that nothing covers the head. It constrains every later fit too."""
    is_accepted: bool = False
    """Whether the user accepted this fit, whatever its flag."""
    is_volume: bool = False
    """Whether the scan is a CT, an MRI or a label map, whose header gives its unit."""
    volume_options: VolumeOptions = NO_VOLUME_OPTIONS
    stated_unit: str | None = None
    """The unit that a mesh file states, in the form of `Analysis.unit`."""
    surface_moments: tuple[float, ...] = ()
    """From `compute_surface_moments`. Empty if the scan was not read, or was fitted by 0.4.0."""

    @property
    def key(self) -> str:
        """Equal for fits of the same content by the same fitter."""
        return f"{self.scan_hash}-{self.fitter_id.key if self.fitter_id else ''}"

    @property
    def is_constrained(self) -> bool:
        return bool(self.corrections) or self.is_bare

    @property
    def review_marks(self) -> tuple[str, ...]:
        marks = {CORRECTED: self.corrections, BARE: self.is_bare, ACCEPTED: self.is_accepted}
        return tuple(mark for mark, is_set in marks.items() if is_set)

    def has_same_constraints(self, other: "ScanRecord") -> bool:
        return (
            self.is_bare == other.is_bare
            and self.corrections.keys() == other.corrections.keys()
            and all(np.array_equal(p, other.corrections[n]) for n, p in self.corrections.items())
        )

    def discard_fit(self) -> "ScanRecord":
        """Return the record for a new fit. An acceptance applies only to the fit that was seen."""
        return replace(self, fit_path=None, failure="", is_accepted=False)
