"""The colours of reports and of the Slicer modules."""

from dataclasses import dataclass

import numpy as np

from cranioshape.schema.segment_settings import (
    MANDIBLE_SEGMENT,
    METAL_SEGMENT,
    SKIN_SEGMENT,
    SKULL_SEGMENT,
)

BONE_RGB, SKIN_RGB, IMPLANT_RGB = (0.89, 0.86, 0.78), (0.9, 0.74, 0.62), (0.25, 0.56, 0.82)
OUTLINE_RGB, NO_VALUE_RGB = (1.0, 0.62, 0.15), (0.72, 0.72, 0.72)
GUIDE_RGB, RESECTED_RGB = (0.95, 0.6, 0.2), (0.85, 0.45, 0.45)
SEGMENT_RGBS = {
    SKULL_SEGMENT: BONE_RGB,
    MANDIBLE_SEGMENT: (0.72, 0.8, 0.62),
    METAL_SEGMENT: (0.84, 0.15, 0.16),
    SKIN_SEGMENT: SKIN_RGB,
}
GROUP_RGBS = (
    (0.12, 0.47, 0.71),
    (1.0, 0.5, 0.05),
    (0.17, 0.63, 0.17),
    (0.84, 0.15, 0.16),
    (0.58, 0.4, 0.74),
)
# Evenly spaced stops, which the pages' legends repeat as CSS gradients.
COLOUR_MAPS = {
    "skin": tuple([tuple(round(255 * part) for part in SKIN_RGB)] * 2),
    "rising": ((43, 84, 153), (66, 160, 178), (176, 212, 146), (248, 203, 82), (208, 62, 48)),
    "signed": ((33, 102, 172), (146, 197, 222), (240, 236, 230), (244, 165, 130), (178, 24, 43)),
}


def map_to_colours(
    values: np.ndarray, low: float, high: float, colour_map: str = "rising"
) -> np.ndarray:
    stops = np.array(COLOUR_MAPS[colour_map]) / 255
    positions = np.linspace(low, high, len(stops))
    return np.stack([np.interp(values, positions, channel) for channel in stops.T], -1)


@dataclass(frozen=True)
class ColourScale:
    """A fixed range, so that a colour means one length for every patient."""

    title: str
    min_mm: float
    max_mm: float

    @property
    def colour_map(self) -> str:
        return "signed" if self.min_mm < 0 else "rising"

    def map_to_colours(self, values_mm: np.ndarray) -> np.ndarray:
        colours = map_to_colours(values_mm, self.min_mm, self.max_mm, self.colour_map)
        return np.where(np.isnan(colours), NO_VALUE_RGB, colours)


IMPLANT_SCALES = {
    "std_mm": ColourScale("SD (mm)", 0, 2),
    "outwards_mm": ColourScale("Outwards (mm)", -3, 3),
    "thickness_mm": ColourScale("Thickness (mm)", 0, 12),
    "gap_mm": ColourScale("Gap (mm)", 0, 2),
    "mirror_mm": ColourScale("Over mirror (mm)", -4, 4),
    "skin_mm": ColourScale("Over skin (mm)", -15, 15),
}
"""By the name of the point array. The implant module and its report both use them."""


def compute_colour_limit(values: np.ndarray) -> float:
    """Return the 98th percentile of the magnitudes of `values`, to two significant digits."""
    limit = np.quantile(np.abs(np.nan_to_num(values)), 0.98)
    return float(f"{max(limit, 1e-3):.2g}")
