"""The results of the implant job's checks."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum


class CheckCode(StrEnum):
    """report.json stores these values, so they never change."""

    DEFECT_INSIDE_SCAN = "defect_inside_scan"
    MATCHES_ATLAS = "matches_atlas"
    ADULT_SIZE = "adult_size"
    NO_POSSIBLE_DEFECT = "no_possible_defect"
    CRADLE_SEPARATED = "cradle_separated"
    NO_STREAKS = "no_streaks"
    NO_MESH_OPENING = "no_mesh_opening"
    EARLIER_SCAN_MATCHES = "earlier_scan_matches"
    MIRROR_MATCHES = "mirror_matches"
    ATLAS_FILL_SMALL = "atlas_fill_small"
    MEETS_CUT_EDGES = "meets_cut_edges"
    EXTENT_CERTAIN = "extent_certain"
    CONDYLES_KNOWN = "condyles_known"
    MANDIBLE_CONNECTED = "mandible_connected"
    MANDIBLE_HAS_BOTH_ENDS = "mandible_has_both_ends"
    WATERTIGHT = "watertight"
    CONNECTED = "connected"
    NO_PENETRATION = "no_penetration"
    INSERTABLE = "insertable"
    MEETS_RIM = "meets_rim"
    COVERS_DEFECT = "covers_defect"
    MIN_THICKNESS = "min_thickness"
    FLUSH = "flush"
    SCREW_HOLES_ENCLOSED = "screw_holes_enclosed"
    SPACING_SUFFICIENT = "spacing_sufficient"
    KEEPS_CLEARANCE = "keeps_clearance"
    FOLLOWS_CUT = "follows_cut"
    RESTS_ON_BONE = "rests_on_bone"
    SCREWS_IN_BONE = "screws_in_bone"
    SCREWS_DISTRIBUTED = "screws_distributed"
    CLEARS_OTHER_PARTS = "clears_other_parts"
    CONTOUR_MATCHES_DESIGN = "contour_matches_design"
    CLOSES_OPENING = "closes_opening"
    NO_OTHER_OPENING = "no_other_opening"
    CLEARS_METAL = "clears_metal"
    PASSES_METAL = "passes_metal"
    CLEARS_OTHER_JAW = "clears_other_jaw"
    PASSES_OTHER_JAW = "passes_other_jaw"
    LABEL_ENGRAVED = "label_engraved"
    MODELS_CLOSED = "models_closed"
    MODEL_SLICES_THIN = "model_slices_thin"
    MANDIBLE_RECOGNISED = "mandible_recognised"
    CASTABLE = "castable"
    CUT_FOLLOWS_REGION = "cut_follows_region"
    GUIDE_WATERTIGHT = "guide_watertight"
    GUIDE_NO_PENETRATION = "guide_no_penetration"
    GUIDE_SEATS = "guide_seats"
    GUIDE_SEAT_UNIQUE = "guide_seat_unique"
    GUIDE_LIFTS_OFF = "guide_lifts_off"
    GUIDE_GIVES_CUT = "guide_gives_cut"
    GUIDE_FIXED = "guide_fixed"
    GUIDE_CLEARS_OBSTACLES = "guide_clears_obstacles"
    RESTORED_MANDIBLE_SOLID = "restored_mandible_solid"
    POINTS_PLAUSIBLE = "points_plausible"


# Users' scripts may look a check up in report.json by this text.
_DESCRIPTION_FORMATS = {
    CheckCode.DEFECT_INSIDE_SCAN: "the defect of {file} lies inside the scan",
    CheckCode.MATCHES_ATLAS: "the bone resembles the {anatomy}s that the model knows",
    CheckCode.ADULT_SIZE: "the {anatomy} has an adult's size, as all that the model knows do",
    CheckCode.NO_POSSIBLE_DEFECT: (
        "the vault has no possible defect, such as a resorbed or cement flap"
    ),
    CheckCode.CRADLE_SEPARATED: "skin separates the bone from any cradle",
    CheckCode.NO_STREAKS: "no metal streaks obscure the defect",
    CheckCode.NO_MESH_OPENING: "the mesh has no wide opening at the defect",
    CheckCode.EARLIER_SCAN_MATCHES: "the reference matches the remaining bone",
    CheckCode.MIRROR_MATCHES: "the mirrored side matches the remaining bone",
    CheckCode.ATLAS_FILL_SMALL: (
        "the defect that was filled from the mean bone is small enough for that"
    ),
    CheckCode.MEETS_CUT_EDGES: "the estimate meets every edge that the removal cuts",
    CheckCode.EXTENT_CERTAIN: "it is certain how far the missing bone of {file} extends",
    CheckCode.CONDYLES_KNOWN: "both condyles are known, and not a guess",
    CheckCode.MANDIBLE_CONNECTED: "the completed mandible is one piece",
    CheckCode.MANDIBLE_HAS_BOTH_ENDS: "the completed mandible has both ends",
    CheckCode.WATERTIGHT: "{file} is a closed solid",
    CheckCode.CONNECTED: "{file} is in one piece",
    CheckCode.NO_PENETRATION: "{file} stays out of the bone",
    CheckCode.INSERTABLE: "{file} can be inserted in a straight line",
    CheckCode.MEETS_RIM: "{file} meets the rim",
    CheckCode.COVERS_DEFECT: "{file} covers the missing bone",
    CheckCode.MIN_THICKNESS: "{file} has its minimum thickness",
    CheckCode.FLUSH: "{file} is flush with the {anatomy}",
    CheckCode.SCREW_HOLES_ENCLOSED: "{file} has all its screw holes",
    CheckCode.SPACING_SUFFICIENT: "the scan's slices are fine enough for the clearance of {file}",
    CheckCode.KEEPS_CLEARANCE: "{file} keeps its clearance from the bone",
    CheckCode.FOLLOWS_CUT: "the wall of {file} follows the planned cut",
    CheckCode.RESTS_ON_BONE: "{file} rests on the bone, so that it cannot sink",
    CheckCode.SCREWS_IN_BONE: "the screws of {file} have enough bone",
    CheckCode.SCREWS_DISTRIBUTED: "the screws of {file} are distributed around its rim",
    CheckCode.CLEARS_OTHER_PARTS: "{file} stays clear of the other parts",
    CheckCode.CONTOUR_MATCHES_DESIGN: "{file} is flattened or built up by the set amount",
    CheckCode.CLOSES_OPENING: "{file} closes its opening in the skull",
    CheckCode.NO_OTHER_OPENING: "the cranial cavity has no other opening",
    CheckCode.CLEARS_METAL: "{file} stays clear of metal",
    CheckCode.PASSES_METAL: "{file} can be inserted past metal",
    CheckCode.CLEARS_OTHER_JAW: "{file} stays clear of the other jaw",
    CheckCode.PASSES_OTHER_JAW: "{file} can be inserted past the other jaw",
    CheckCode.LABEL_ENGRAVED: "{file} bears its label, over enough material",
    CheckCode.MODELS_CLOSED: "every model is a closed solid",
    CheckCode.MODEL_SLICES_THIN: "the slices are thin enough for an anatomical model",
    CheckCode.MANDIBLE_RECOGNISED: "the bone below the skull was recognised as a mandible",
    CheckCode.CASTABLE: "two mould halves can cast all of {file}'s shape",
    CheckCode.CUT_FOLLOWS_REGION: "the saw's straight cuts remove the region, and little else",
    CheckCode.GUIDE_WATERTIGHT: "{guide} is a closed solid",
    CheckCode.GUIDE_NO_PENETRATION: "{guide} stays out of the uncut bone",
    CheckCode.GUIDE_SEATS: "{guide} rests on the uncut bone",
    CheckCode.GUIDE_SEAT_UNIQUE: "{guide} seats in only one place",
    CheckCode.GUIDE_LIFTS_OFF: "{guide} lifts off in a straight line",
    CheckCode.GUIDE_GIVES_CUT: "{guide} leads a straight blade along its whole cut",
    CheckCode.GUIDE_FIXED: "{guide} has fixing holes over bone that can hold a screw",
    CheckCode.GUIDE_CLEARS_OBSTACLES: "{guide} stays clear of metal and the other jaw",
    CheckCode.RESTORED_MANDIBLE_SOLID: "restored_mandible.stl is one closed solid",
    CheckCode.POINTS_PLAUSIBLE: "the points that {file} passes through are plausible for this bone",
}


def format_numbered_stem(stem: str, index: int) -> str:
    """Return `stem` for index 0, `STEM_2` for index 1, and so on."""
    return f"{stem}_{index + 1}" if index else stem


def format_part_file_name(part_index: int) -> str:
    return f"{format_numbered_stem('implant', part_index)}.stl"


def format_guide_file_name(guide_index: int) -> str:
    return f"{format_numbered_stem('guide', guide_index)}.stl"


@dataclass(frozen=True)
class Criterion:
    """One measured value, compared with its limit."""

    quantity: str
    """The name of the value, with its unit. report.json stores it."""
    value: float
    limit: float
    passed: bool


def require_at_most(quantity: str, value: float, limit: float) -> Criterion:
    return Criterion(quantity, float(value), float(limit), bool(value <= limit))


def require_at_least(quantity: str, value: float, limit: float) -> Criterion:
    return Criterion(quantity, float(value), float(limit), bool(value >= limit))


@dataclass(frozen=True)
class CheckResult:
    code: CheckCode
    criterion: Criterion
    """The first of the check's criteria that failed, or else its first."""
    part_index: int = 0
    anatomy_name: str = ""

    @property
    def passed(self) -> bool:
        return self.criterion.passed

    @property
    def description(self) -> str:
        """The condition that is checked, as a clause."""
        return _DESCRIPTION_FORMATS[self.code].format(
            file=format_part_file_name(self.part_index),
            guide=format_guide_file_name(self.part_index),
            anatomy=self.anatomy_name,
        )


def evaluate_check(
    code: CheckCode, *criteria: Criterion, part_index: int = 0, anatomy_name: str = ""
) -> CheckResult:
    """Return a result that passes if all of `criteria` do."""
    criterion = min(criteria, key=lambda criterion: criterion.passed)
    return CheckResult(code, criterion, part_index, anatomy_name)


def select_failed(check_results: Iterable[CheckResult]) -> list[CheckResult]:
    return [result for result in check_results if not result.passed]
