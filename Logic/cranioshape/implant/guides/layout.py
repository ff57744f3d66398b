"""What the two styles of guide, a frame and a slotted block, have in common."""

from dataclasses import dataclass

import numpy as np

from cranioshape.implant.guides.footprint import Footprint
from cranioshape.implant.guides.specimen import DepthFunction


@dataclass(frozen=True)
class Layout:
    """A guide before it is meshed: a plate over the seat, with a solid added and one taken away."""

    footprint: Footprint
    is_plate: np.ndarray
    """(V,): the seat's vertices under the plate, before the blade's space is taken from it."""
    plate_heights_mm: np.ndarray
    """(V,): the plate's thickness over each."""
    is_screw_site: np.ndarray
    """(V,): the vertices on remaining bone, far enough from the cut for a screw's head."""
    screw_count: int
    addition_mm: np.ndarray
    """(N, 3) points whose bounding box holds the added solid."""
    compute_addition_depths_mm: DepthFunction
    compute_blade_depths_mm: DepthFunction
    """The signed distance from the space that the blade needs, positive inside."""
    max_spacing_mm: float
    """The coarsest grid that resolves that space."""
