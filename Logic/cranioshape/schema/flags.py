"""The role of a scan in a model, and the reasons for which it is left out."""

from dataclasses import dataclass
from enum import StrEnum


class Usage(StrEnum):
    """The role of a scan in a model. The values are those of the `used` column."""

    MODELLED = "yes"
    SCORED = "scored"
    MEASURED = "measured"
    UNUSED = "no"


class FlagCode(StrEnum):
    """Fits store these values, so they never change."""

    HEAD_NOT_RECOGNIZED = "head_not_recognized"
    """The value is the locator's predicted error in mm."""
    MULTIPLE_HEADS = "multiple_heads"
    """The value is the distance between the two heads' centres, in head widths."""
    CRANIUM_OCCLUDED = "cranium_occluded"
    """The value is the occluded fraction of the cranium."""
    EXCESSIVE_STRAIN = "excessive_strain"
    """The value is the mean absolute logarithm of the ratios of edge lengths."""
    LOW_COVERAGE = "low_coverage"
    """The value is the fraction of the fitted surface that the scan shows. The detail is a region
    that it shows well enough, if any."""
    IMPLAUSIBLE_SIZE = "implausible_size"
    """The value is the size relative to the template's."""
    IMPLAUSIBLE_SIZE_FOR_AGE = "implausible_size_for_age"
    """The value is the circumference in standard deviations from the median at that age."""
    UNKNOWN_UNIT = "unknown_unit"
    """The detail lists the units that were tried."""
    OPPOSITE_SIDE = "opposite_side"
    DUPLICATE = "duplicate"
    """The detail is the name of the subject with the same content."""
    FIT_FAILED = "fit_failed"
    """The detail is the error message."""


_MESSAGE_FORMATS = {
    FlagCode.HEAD_NOT_RECOGNIZED: "no head was recognised with confidence; look at the fit",
    FlagCode.MULTIPLE_HEADS: (
        "holds more than one head of similar size; crop it, or place three landmarks on the patient"
    ),
    FlagCode.CRANIUM_OCCLUDED: "the cranium is hidden, as by thick hair or a loose cap",
    FlagCode.EXCESSIVE_STRAIN: "does not resemble the template; look at the fit",
    FlagCode.LOW_COVERAGE: "the scan shows only {value:.0%} of the fitted surface",
    FlagCode.IMPLAUSIBLE_SIZE: "would be {value:.2g} times the template's size; check its unit",
    FlagCode.IMPLAUSIBLE_SIZE_FOR_AGE: (
        "would be {value:+.0f} standard deviations from the circumference for its age; check the "
        "age and the scale, and if both are right, state the unit or accept the fit"
    ),
    FlagCode.UNKNOWN_UNIT: "the head's size is implausible in {detail}; give its scale",
    FlagCode.OPPOSITE_SIDE: "is from the other side of the body than the template; allow mirroring",
    FlagCode.DUPLICATE: "is a copy of '{detail}'",
    FlagCode.FIT_FAILED: "{detail}",
}


@dataclass(frozen=True)
class Flag:
    code: FlagCode
    value: float | None = None
    limit: float | None = None
    """The threshold that `value` crossed."""
    detail: str = ""

    @property
    def message(self) -> str:
        message = _MESSAGE_FORMATS[self.code].format(value=self.value, detail=self.detail)
        if self.code is FlagCode.LOW_COVERAGE and self.detail:
            return f"{message}; it suffices for --region {self.detail}"
        return message
