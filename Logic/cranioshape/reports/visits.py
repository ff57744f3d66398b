"""The columns and the pictures of the change between two visits."""

import numpy as np

from cranioshape.io.tables import Cell
from cranioshape.reports.colours import IMPLANT_RGB, SKIN_RGB, compute_colour_limit
from cranioshape.reports.shape_renderer import ShapeRenderer, map_signed_colours
from cranioshape.schema.visit_regions import LEAST_CHANGED_REGION, describe_visit_change
from cranioshape.shape_model.visit_change import VisitChange
from cranioshape.trace.fit import Fit

# With a narrower range, the fits' noise would fill the colour scale.
_MIN_COLOUR_LIMIT_MM = 2.0


def build_visit_cells(change: VisitChange) -> dict[str, Cell]:
    cells: dict[str, Cell] = {
        "earlier_visit": change.earlier_name,
        "change_mm": change.rms_mm,
        "aligned_on": LEAST_CHANGED_REGION if change.is_approximate else change.region_name,
        "aligned_share": change.region_fraction,
        "alignment_error_mm": change.region_rms_mm,
    }
    cells["max_inward_change_mm"], cells["max_outward_change_mm"] = change.compute_extremes_mm()
    if growth := change.growth:
        cells["growth_percent"] = 100 * (growth.size_ratio - 1)
        cells["expected_growth_percent"] = 100 * (growth.expected_size_ratio - 1)
        cells["change_beyond_growth_mm"] = growth.remainder_rms_mm
    return cells | {f"{name}_change": value for name, value in change.measure_changes.items()}


def colour_change(change: VisitChange) -> tuple[np.ndarray, float]:
    """Return (V, 3) colours of the change, without growth if that is known, and their limit."""
    values_mm = change.net_outwards_mm
    limit_mm = max(compute_colour_limit(values_mm), _MIN_COLOUR_LIMIT_MM)
    return map_signed_colours(values_mm, limit_mm), limit_mm


def colour_alignment_region(change: VisitChange) -> np.ndarray:
    return np.where(change.region_mask[:, None], IMPLANT_RGB, SKIN_RGB)


def render_change(renderer: ShapeRenderer, fit: Fit, change: VisitChange) -> dict[str, str | float]:
    """Return the arguments of the `show_change` macro in visits.html."""
    colours, limit_mm = colour_change(change)
    return {
        "description": describe_visit_change(build_visit_cells(change)),
        "change_picture": renderer.render_colours(fit, colours),
        "region_picture": renderer.render_colours(fit, colour_alignment_region(change)),
        "limit_mm": limit_mm,
    }
