"""User settings. This module has no heavy imports, so that `--help` is instant."""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from cranioshape.schema.errors import InputError

ANATOMY_NAMES = ("skull", "mandible")
AUTO_DEVICE = "auto"
BACKBONES = ("dgcnn", "ptv3", "pointnet")
DEFAULT_BACKBONE = "pointnet"
DEFAULT_ADAPT_STEPS = 200
DEFAULT_SAMPLES = 8
DEFAULT_STEPS = 4
MIRROR_REFERENCE = "mirror"
MM_PER_UNIT = {"mm": 1.0, "cm": 10.0, "m": 1000.0, "in": 25.4}
REGIONS = ("whole", "cranium", "face")
DAYS_PER_UNIT = {"days": 1.0, "weeks": 7.0, "months": 30.4375, "years": 365.25}


def validate_device_name(name: str) -> None:
    if not (isinstance(name, str) and re.fullmatch(f"{AUTO_DEVICE}|cpu|cuda(:[0-9]+)?", name)):
        raise InputError(f"device must be {AUTO_DEVICE}, cpu, cuda or cuda:INDEX, not {name!r}")


def parse_mm_per_unit(unit: str | float) -> float:
    """Return the length in mm of `unit`, which is a key of `MM_PER_UNIT` or a number."""
    text = str(unit).strip().lower()
    try:
        length_mm = MM_PER_UNIT.get(text) or float(text)
    except ValueError:
        length_mm = math.nan
    if not 0 < length_mm < math.inf:
        raise InputError(f"'{unit}' is neither {', '.join(MM_PER_UNIT)} nor a length in mm")
    return length_mm


@dataclass(frozen=True)
class Analysis:
    """Settings of the statistical analysis. Changing them refits no scan."""

    exclude: tuple[str, ...] = ()
    """Names of subjects to leave out."""
    region: str = "whole"
    keep_size: bool = True
    reference: str | None = None
    """The group that defines the model; the others are scored against it."""
    compare: str | None = None
    """The covariate whose values are the groups. By default `group`, if there is one."""
    unit: str | None = None
    """Of every scan: a name, or a length in mm. By default a head's size decides."""
    mirror: bool = False
    """With a custom template: mirror subjects from the other side of the body."""
    faces: bool = False
    """Show faces and raw scans in the report."""
    names: bool = False
    """Show subjects' names in the report, instead of their codes."""
    landmarks: tuple[tuple[str, int], ...] = ()
    """Further landmarks to give to every subject: a label and a vertex index of the template."""
    predictors: tuple[str, ...] = ()
    """Columns of the covariates, or measures, on each of which shape is regressed."""
    adjust: tuple[str, ...] = ()
    """Columns or measures that every test is adjusted for, beside age and sex."""

    def __post_init__(self) -> None:
        if self.region not in REGIONS:
            raise InputError(f"the region must be one of {', '.join(REGIONS)}, not '{self.region}'")
        for name in ("reference", "compare", "unit"):  # an empty string clears a stored setting
            object.__setattr__(self, name, str(getattr(self, name) or "").strip() or None)
        if self.unit is not None:
            parse_mm_per_unit(self.unit)
        for name in ("exclude", "predictors", "adjust"):
            names = getattr(self, name)
            names = [names] if isinstance(names, str) else names or ()
            object.__setattr__(self, name, tuple(filter(None, names)))
        object.__setattr__(self, "landmarks", tuple(dict(self.landmarks).items()))


@dataclass(frozen=True)
class StatedGeometry:
    """What the user states about a volume's grid. It replaces what the header has or lacks."""

    spacing_mm: Sequence[float] | float | None = None
    """The voxel size along the file's first, second and third axis. It is stored as three."""
    orientation: str | None = None
    """The patient's side towards which each of those axes points, such as "LPS"."""

    def __bool__(self) -> bool:
        return self.spacing_mm is not None or self.orientation is not None

    def __post_init__(self) -> None:
        if self.spacing_mm is not None:
            object.__setattr__(self, "spacing_mm", _parse_spacing_mm(self.spacing_mm))
        if self.orientation is not None:
            object.__setattr__(self, "orientation", str(self.orientation).upper())
            if not is_orientation_code(self.orientation):
                raise InputError(
                    "orientation must be three letters, one each of L or R, P or A, and S or I, "
                    f"not {self.orientation!r}"
                )


NO_STATED_GEOMETRY = StatedGeometry()


def is_orientation_code(code: str) -> bool:
    return sorted(code.translate(str.maketrans("RAI", "LPS"))) == ["L", "P", "S"]


def _parse_spacing_mm(values: Any) -> tuple[float, ...]:
    with suppress(TypeError, ValueError):
        is_sequence = isinstance(values, Iterable) and not isinstance(values, str)
        sizes_mm = tuple(map(float, values if is_sequence else [values]))
        if len(sizes_mm) in (1, 3) and all(0 < size_mm < math.inf for size_mm in sizes_mm):
            return sizes_mm * (3 // len(sizes_mm))
    raise InputError(f"spacing must be one or three positive lengths in mm, not {values!r}")


type Points = tuple[tuple[float, float, float], ...]
# The minimum and maximum of each `Design` length.
DESIGN_RANGES_MM = {
    "thickness_mm": (1.0, 12.0),
    "min_thickness_mm": (0.0, 8.0),
    "clearance_mm": (0.0, 2.0),
    "drainage_mm": (1.5, 6.0),
    "drainage_spacing_mm": (6.0, 40.0),
    "screw_mm": (1.2, 4.0),
    "overlap_mm": (2.0, 20.0),
    "min_screw_bone_mm": (1.0, 10.0),
    "flatten_mm": (0.0, 20.0),
    "temple_mm": (0.0, 10.0),
    "crest_mm": (0.0, 20.0),
}
INLAY, BEVEL, REBATE, ONLAY = EDGE_STYLES = ("inlay", "bevel", "rebate", "onlay")
DEFAULT_OVERLAPS_MM = {INLAY: 0.0, BEVEL: 4.0, REBATE: 4.0, ONLAY: 8.0}
DEFAULT_ONLAY_THICKNESS_MM, ONLAY_THICKNESS_RANGE_MM = 0.6, (0.3, 3.0)
SCREW_COUNT_RANGE = (2, 24)


@dataclass(frozen=True)
class Design:
    """How the missing bone becomes a part. Points are in LPS mm, and go to the nearest implant."""

    thickness_mm: float | None = None
    """A uniform thickness, which overrides the bone's thickness and `min_thickness_mm`."""
    min_thickness_mm: float = 1.5
    """Thinner bone is thickened on the inside."""
    clearance_mm: float = 0.3
    direction: tuple[float, float, float] | None = None
    """The insertion axis, for the implant that faces it; by default the best one."""
    keep_undercuts: bool = False
    drainage_mm: float | None = None
    """The diameter of the drainage holes."""
    drainage_spacing_mm: float = 12.0
    screw_mm: float = 2.0
    """The diameter of the holes at `holes` and `tabs`."""
    holes: Points = ()
    tabs: Points = ()
    """Screws in the bone beside the defect, to which the part reaches."""
    through: Points = ()
    """The outer face is bent to pass through these."""
    edge: str = INLAY
    """One of `EDGE_STYLES`."""
    overlap_mm: float | None = None
    """How far a lip or an onlay lies on the bone; by default `effective_overlap_mm`."""
    auto_screws: bool = False
    """Place screws around the rim: on tabs, or in an onlay's overlap."""
    screw_count: int | None = None
    """The number of those for each part, which implies `auto_screws`; by default by its rim."""
    min_screw_bone_mm: float = 3.0
    """The thickness of bone that a screw needs."""
    flatten_mm: float = 0.0
    """Lowers the outer face by this much at its highest. The rim stays."""
    temple_mm: float = 0.0
    """Raises the outer face by this much over the temporal muscle."""
    crest_mm: float = 0.0
    """The height that is taken off the crest of a mandible's part."""

    @property
    def effective_overlap_mm(self) -> float:
        return self.overlap_mm or DEFAULT_OVERLAPS_MM[self.edge]

    @property
    def face_offset_mm(self) -> float:
        """How far the outer face stands above the bone's contour, before any reshaping."""
        return self.clearance_mm + self.effective_min_thickness_mm if self.edge == ONLAY else 0.0

    @property
    def effective_min_thickness_mm(self) -> float:
        default_mm = DEFAULT_ONLAY_THICKNESS_MM if self.edge == ONLAY else self.min_thickness_mm
        return self.thickness_mm or default_mm

    def __post_init__(self) -> None:
        if self.edge not in EDGE_STYLES:
            raise InputError(f"edge must be one of {', '.join(EDGE_STYLES)}, not {self.edge!r}")
        ranges = DESIGN_RANGES_MM | {"screw_count": SCREW_COUNT_RANGE}
        if self.edge == ONLAY:
            ranges["thickness_mm"] = ONLAY_THICKNESS_RANGE_MM
        for name, (minimum, maximum) in ranges.items():
            if (value := getattr(self, name)) is not None and not minimum <= value <= maximum:
                raise InputError(f"{name} must be from {minimum:g} to {maximum:g}, not {value:g}")
        if self.screw_count is not None:
            if not isinstance(self.screw_count, Integral):
                raise InputError(f"screw_count must be an integer, not {self.screw_count!r}")
            object.__setattr__(self, "screw_count", int(self.screw_count))
            object.__setattr__(self, "auto_screws", True)
        if self.overlap_mm is not None and self.edge == INLAY:
            raise InputError("an inlay has no overlap_mm; choose another edge")
        if self.drainage_mm and self.drainage_spacing_mm < 2 * self.drainage_mm:
            raise InputError("drainage_spacing_mm must be at least twice drainage_mm")
        for name in ("holes", "tabs", "through"):
            object.__setattr__(
                self, name, tuple(parse_vector(p, name) for p in getattr(self, name))
            )
        if self.direction is not None:
            object.__setattr__(self, "direction", parse_vector(self.direction, "direction"))
            if not any(self.direction):
                raise InputError("the direction must not be zero")


def parse_vector(values: Iterable[float], name: str) -> tuple[float, ...]:
    with suppress(TypeError, ValueError):
        vector = tuple(map(float, values))
        if len(vector) == 3 and all(map(math.isfinite, vector)):
            return vector
    raise InputError(f"{name}: expected three numbers (L, P, S), got {values!r}")
