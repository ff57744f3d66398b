"""The settings of the cutting guides."""

from dataclasses import dataclass

from cranioshape.schema.errors import InputError
from cranioshape.schema.settings import Points, parse_vector

# The minimum and maximum of each `GuideSettings` length.
GUIDE_RANGES_MM = {
    "kerf_mm": (0.3, 3.0),
    "thickness_mm": (2.0, 6.0),
    "clearance_mm": (0.1, 0.5),
    "screw_mm": (1.2, 4.0),
    "max_arm_mm": (0.0, 80.0),
}
GUIDE_OPTION_FIELDS = {
    "kerf_mm": "kerf_mm",
    "guide_thickness_mm": "thickness_mm",
    "guide_clearance_mm": "clearance_mm",
    "guide_screw_mm": "screw_mm",
    "guide_arms_mm": "max_arm_mm",
    "guide_holes": "holes",
    "guide_direction": "direction",
}
"""The field of `GuideSettings` that each of the command's options or module's widgets fills."""


@dataclass(frozen=True)
class GuideSettings:
    """Points are in LPS mm, and go to the nearest guide. No field changes the hole."""

    kerf_mm: float = 1.0
    """The width of the blade's cut, which is taken from the resected piece."""
    thickness_mm: float = 3.0
    clearance_mm: float = 0.2
    """The gap between the guide and the bone."""
    screw_mm: float = 2.2
    """The diameter of the fixing holes."""
    max_arm_mm: float = 45.0
    """The length of the longest arm that may be added so that a guide cannot slide."""
    holes: Points = ()
    """Fixing holes, which replace the automatic ones of their guide."""
    direction: tuple[float, ...] | None = None
    """The lift-off direction, for the guide that faces it; by default the best one."""

    def __post_init__(self) -> None:
        for name, (minimum, maximum) in GUIDE_RANGES_MM.items():
            if not minimum <= (value := getattr(self, name)) <= maximum:
                raise InputError(
                    f"the guide's {name} must be from {minimum:g} to {maximum:g}, not {value:g}"
                )
        holes = tuple(parse_vector(point, "the guide's holes") for point in self.holes)
        object.__setattr__(self, "holes", holes)
        if self.direction is not None:
            direction = parse_vector(self.direction, "the guide's direction")
            if not any(direction):
                raise InputError("the guide's direction must not be zero")
            object.__setattr__(self, "direction", direction)
