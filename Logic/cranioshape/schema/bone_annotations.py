"""What segmentation and completion changed, assumed or rejected.

report.json stores the values of these enums, so they never change.
"""

from dataclasses import dataclass
from enum import StrEnum


class ChangeKind(StrEnum):
    CLOSED_HOLE = "closed hole"
    DROPPED_PIECE = "dropped piece"
    METAL = "metal"
    POSSIBLE_DEFECT = "possible defect"


class ChangeCode(StrEnum):
    METAL = "metal"
    POSSIBLE_DEFECT = "possible_defect"
    THIN_BONE = "thin_bone"
    MARROW = "marrow"
    ORBITAL_WALL = "orbital_wall"
    SKULL = "skull"
    MANDIBLE = "mandible"
    SPINE = "spine"
    OTHER_BONE = "other_bone"
    SUPPORT = "support"
    DISTANT_OBJECT = "distant_object"
    UNIDENTIFIED_OBJECT = "unidentified_object"
    SMALL_COMPONENTS = "small_components"
    SURFACE_NOISE = "surface_noise"
    MASK_NOISE = "mask_noise"
    RESECTION_FRAGMENT = "resection_fragment"
    USER_ADDED = "user_added"
    USER_ERASED = "user_erased"


_DROPPED = ChangeKind.DROPPED_PIECE
_CHANGE_KINDS_AND_FORMATS = {
    ChangeCode.METAL: (ChangeKind.METAL, ""),
    ChangeCode.POSSIBLE_DEFECT: (
        ChangeKind.POSSIBLE_DEFECT,
        "only a faint ridge; closed as thin bone",
    ),
    ChangeCode.THIN_BONE: (ChangeKind.CLOSED_HOLE, ""),
    ChangeCode.MARROW: (ChangeKind.CLOSED_HOLE, "all marrow and canals inside the bone"),
    ChangeCode.ORBITAL_WALL: (ChangeKind.CLOSED_HOLE, "an orbit's thin walls"),
    ChangeCode.SKULL: (_DROPPED, "skull"),
    ChangeCode.MANDIBLE: (_DROPPED, "mandible"),
    ChangeCode.SPINE: (_DROPPED, "spine"),
    ChangeCode.OTHER_BONE: (_DROPPED, "other bone"),
    ChangeCode.SUPPORT: (_DROPPED, "table, headrest or other object in air"),
    ChangeCode.DISTANT_OBJECT: (_DROPPED, "table or body, far off"),
    ChangeCode.UNIDENTIFIED_OBJECT: (_DROPPED, ""),
    ChangeCode.SMALL_COMPONENTS: (_DROPPED, "{count} specks, each under {limit:g} mm³"),
    ChangeCode.SURFACE_NOISE: (_DROPPED, "specks by the bone"),
    ChangeCode.MASK_NOISE: (
        _DROPPED,
        "specks, each under {limit:g} mm³, which the part disregards",
    ),
    ChangeCode.RESECTION_FRAGMENT: (_DROPPED, "left loose by the removal"),
    ChangeCode.USER_ADDED: (ChangeKind.CLOSED_HOLE, "added in the corrected bone"),
    ChangeCode.USER_ERASED: (_DROPPED, "erased in the corrected bone"),
}


@dataclass(frozen=True)
class BoneChange:
    """Voxels that were added to the input's bone, or removed from it."""

    code: ChangeCode
    volume_mm3: float
    centre_lps_mm: tuple[float, float, float]
    component_count: int | None = None
    limit_mm3: float | None = None
    """For small components, the volume under which each one is removed."""

    @property
    def kind(self) -> ChangeKind:
        return _CHANGE_KINDS_AND_FORMATS[self.code][0]

    @property
    def description(self) -> str:
        """Empty if `kind` says all that is known."""
        text_format = _CHANGE_KINDS_AND_FORMATS[self.code][1]
        return text_format.format(count=self.component_count, limit=self.limit_mm3)


class BoneNoteCode(StrEnum):
    MESH_SCALED = "mesh_scaled"
    """The value is the input's unit in mm."""
    MESH_DEFECTS = "mesh_defects"
    """The detail lists them."""
    MESH_HOLES_FILLED = "mesh_holes_filled"
    """The detail lists the mesh's defects."""
    MESH_NOT_WATERTIGHT = "mesh_not_watertight"
    """The value is the maximum distance of the added surface from the mesh, in mm."""
    INTENSITY_CALIBRATED = "intensity_calibrated"
    """The detail describes the calibration."""
    INPUT_HEADER = "input_header"
    """The detail is a conflict in the file's header, or a choice that its reader made."""
    ESTIMATE_RESTORED = "estimate_restored"
    MODEL_ABSENT = "model_absent"
    """The detail is the model's name, as for the three codes below."""
    MODEL_TRUNCATED = "model_truncated"
    MODEL_IN_PIECES = "model_in_pieces"
    """The value is their number."""
    MODEL_CORRECTED = "model_corrected"


_NOTE_FORMATS = {
    BoneNoteCode.MESH_SCALED: "The mesh was scaled by {value:g}; results are in millimetres.",
    BoneNoteCode.MESH_DEFECTS: "The mesh had {detail}.",
    BoneNoteCode.MESH_HOLES_FILLED: (
        "The mesh had {detail}. Its holes, all under 10 mm, were filled with triangles."
    ),
    BoneNoteCode.MESH_NOT_WATERTIGHT: (
        "The mesh was not watertight. Its inside was taken where its generalized winding number "
        "exceeds 0.5, which ignores internal walls, joins borders that face each other and spans "
        "the others. The added surface lies up to {value:.0f} mm from the mesh."
    ),
    BoneNoteCode.INTENSITY_CALIBRATED: "{detail}",
    BoneNoteCode.INPUT_HEADER: "{detail}",
    BoneNoteCode.MODEL_ABSENT: "No {detail} was recognised in the CT, so there is no {detail}.stl.",
    BoneNoteCode.MODEL_TRUNCATED: "The scan cuts off the {detail}; its model is closed flat there.",
    BoneNoteCode.MODEL_IN_PIECES: "The {detail} has {value:g} separate pieces, which print apart.",
    BoneNoteCode.MODEL_CORRECTED: "The {detail} is the corrected segment that was given.",
    BoneNoteCode.ESTIMATE_RESTORED: (
        "The estimate is the one that the scene stored. The current weights and input give "
        "another, and the samples and the variance come from those."
    ),
}


@dataclass(frozen=True)
class BoneNote:
    """An assumption about the input, or a repair of it."""

    code: BoneNoteCode
    value: float | None = None
    detail: str = ""

    @property
    def message(self) -> str:
        return _NOTE_FORMATS[self.code].format(value=self.value, detail=self.detail)


class DropReason(StrEnum):
    TOO_SMALL = "too_small"
    LOW_CONFIDENCE = "low_confidence"
    DISCONNECTED = "disconnected"
    OUTSIDE_SCAN = "outside_scan"
    SLIVER = "sliver"
    SCREW_SITE = "screw_site"
    LOST_END = "lost_end"


_DROP_DESCRIPTIONS = {
    DropReason.TOO_SMALL: "too small",
    DropReason.LOW_CONFIDENCE: "too doubtful",
    DropReason.DISCONNECTED: "touches no bone",
    DropReason.OUTSIDE_SCAN: "beyond the scan",
    DropReason.SLIVER: "a sliver along the bone or the scan's edge",
    DropReason.SCREW_SITE: "the site of a screw",
    DropReason.LOST_END: "a lost end of a jaw that is also in pieces",
}


@dataclass(frozen=True)
class DroppedComponent:
    """A connected component of the network's prediction that is not a defect."""

    reason: DropReason
    volume_mm3: float
    centre_lps_mm: tuple[float, float, float]

    @property
    def description(self) -> str:
        return _DROP_DESCRIPTIONS[self.reason]


class ReferenceKind(StrEnum):
    SCAN = "scan"
    MIRROR = "mirror"
    ATLAS = "atlas"


@dataclass(frozen=True)
class ReferenceFit:
    """The registration of a reference, from which a defect takes its shape."""

    kind: ReferenceKind
    median_residual_mm: float
    """From the remaining bone to the registered reference, before blending."""
    span_mm: float
    """Twice the maximum distance from the missing bone to the remaining bone."""
