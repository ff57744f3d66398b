"""What building an inlay or an onlay returns, before it is reshaped."""

from dataclasses import dataclass

from cranioshape.geometry.mesh import Mesh
from cranioshape.schema.settings import Design

# With larger undercuts, trimming would leave much of the defect open.
_MAX_TRIMMED_FRACTION = 0.2


@dataclass(frozen=True)
class Solid:
    """`Part` documents the fields."""

    mesh: Mesh
    undercut_fraction: float
    connected_fraction: float


def should_trim_undercuts(undercut_fraction: float, design: Design) -> bool:
    return undercut_fraction <= _MAX_TRIMMED_FRACTION and not design.keep_undercuts
