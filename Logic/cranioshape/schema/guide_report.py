"""The figures of the cutting guides and of a mandible's plan, as plain numbers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GuideSummary:
    style: str
    """Either "frame", whose inner edge gives the cut, or "slot"."""
    volume_mm3: float
    lift_axis_lps: tuple[float, ...]
    contact_mm2: float
    """The area that rests on the bone."""
    play_mm: float
    """How far the guide can slide before a gap opens under it that a surgeon would see."""
    arm_count: int
    """The arms that were added to reduce that."""
    penetration_mm: float
    collision_mm: float
    """The maximum penetration of bone along the lift axis."""
    guided_fraction: float
    """The fraction of the cut's face that a straight blade makes, lying against the guide."""
    max_depth_mm: float
    """The length of blade that the cut needs, from the top of the guide."""
    hole_bone_mm: tuple[float, ...]
    """The bone's thickness under each fixing hole."""


@dataclass(frozen=True)
class ResectionSummary:
    kerf_mm: float
    planned_mm3: float
    """The bone within the user's region and its margin."""
    removed_mm3: float
    """The bone that the straight cuts remove, with the kerf."""
    max_excess_mm: float
    """How far those cuts go beyond the region and its margin."""
    piece_mm3: tuple[float, ...]
    """The volume of each resected piece."""
    guides: tuple[GuideSummary, ...]


@dataclass(frozen=True)
class SectionSummary:
    """The face of a mandible's stump."""

    centre_lps_mm: tuple[float, ...]
    normal_lps: tuple[float, ...]
    """Points into the gap."""
    area_mm2: float
    height_mm: float
    """The section's longest extent."""
    width_mm: float
    """Its extent across that."""


@dataclass(frozen=True)
class GapSummary:
    length_mm: float
    """Along the middle of the restored bone, from section to section, or to the bone's end."""
    chord_mm: float
    """The straight distance between the same two points."""
    sections: tuple[SectionSummary, ...]
    """From the patient's right to the left. A gap that includes a condyle has one.
    A notch has none."""
