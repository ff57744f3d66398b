"""What a scan shows at each vertex of a fit, and whether that suffices for a region."""

from enum import IntEnum

import numpy as np

from cranioshape.schema.flags import Flag, FlagCode
from cranioshape.trace.template import Region, Template

MAX_OBSERVED_DISTANCE_MM = 1.0
"""In the fitting frame."""
_MIN_OBSERVED_FRACTION = 0.75


class VertexState(IntEnum):
    """Fits store these values, so they never change."""

    OBSERVED = 0
    """The vertex lies on the subject's scanned surface."""
    OCCLUDED = 1
    """Hair, a cap, a mask or a hand covers the vertex, so its position is inferred."""
    MISSING = 2
    """The scan has a hole or has ended at the vertex, so its position is inferred."""


def classify_by_distance(
    distances_mm: np.ndarray, max_distance_mm: float = MAX_OBSERVED_DISTANCE_MM
) -> np.ndarray:
    """Return (V,) states with no occlusion, from distances to the scan in the fitting frame."""
    states = np.where(distances_mm < max_distance_mm, VertexState.OBSERVED, VertexState.MISSING)
    return states.astype(np.uint8)


def compute_state_fractions(
    vertex_states: np.ndarray, template: Template, region: Region
) -> np.ndarray:
    """Return the fraction of the area of `region` in each state, indexed by `VertexState`."""
    areas = template.mesh_mm.vertex_areas * template.regions[region]
    return np.bincount(vertex_states, areas, len(VertexState)) / areas.sum()


def check_region(vertex_states: np.ndarray, template: Template, region: Region) -> Flag | None:
    """Return a flag if too little of `region` is observed for a shape model or a score."""
    fractions = compute_state_fractions(vertex_states, template, region)
    observed_fraction = float(fractions[VertexState.OBSERVED])
    if observed_fraction >= _MIN_OBSERVED_FRACTION:
        return None
    if Region.CRANIUM in template.regions and region != Region.FACE:
        cranium_fractions = compute_state_fractions(vertex_states, template, Region.CRANIUM)
        occluded_fraction = float(cranium_fractions[VertexState.OCCLUDED])
        if occluded_fraction > 1 - _MIN_OBSERVED_FRACTION:
            return Flag(FlagCode.CRANIUM_OCCLUDED, occluded_fraction, 1 - _MIN_OBSERVED_FRACTION)
    return Flag(FlagCode.LOW_COVERAGE, observed_fraction, _MIN_OBSERVED_FRACTION)
