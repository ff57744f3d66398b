"""The settings of the implant job."""

from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path

from cranioshape.schema.errors import InputError
from cranioshape.schema.guide_settings import GuideSettings
from cranioshape.schema.settings import (
    ANATOMY_NAMES,
    AUTO_DEVICE,
    DEFAULT_SAMPLES,
    DEFAULT_STEPS,
    NO_STATED_GEOMETRY,
    ONLAY,
    Design,
    StatedGeometry,
    parse_mm_per_unit,
    validate_device_name,
)
from cranioshape.schema.sign_off import validate_label, validate_material


def _require_minimum(keyword: str, value: int, minimum: int) -> None:
    if value < minimum:
        raise InputError(f"{keyword} must be at least {minimum}, not {value}")


@dataclass(frozen=True)
class SamplingSettings:
    sample_count: int = DEFAULT_SAMPLES
    seed: int = 0
    step_count: int = DEFAULT_STEPS
    """The number of network calls for each sample."""

    def __post_init__(self) -> None:
        _require_minimum("samples", self.sample_count, 1)
        _require_minimum("seed", self.seed, 0)
        _require_minimum("steps", self.step_count, 1)

    @property
    def drawn_count(self) -> int:
        """A standard deviation needs several samples, however few are requested."""
        return max(self.sample_count, DEFAULT_SAMPLES)


@dataclass(frozen=True)
class ImplantSettings:
    """`make_implants` documents the fields."""

    # Which files are read. The Slicer module sends its nodes as `ImplantInputs` instead.
    series: str | None = None
    geometry: StatedGeometry = NO_STATED_GEOMETRY
    corrected: str | None = None
    remove: str | None = None
    fill: str | None = None
    reference: str | None = None

    anatomy_name: str | None = None
    segment: str | None = None
    threshold_hu: float | None = None
    unit: str | None = None
    margin_mm: float = 0.0

    device: str = AUTO_DEVICE
    weights_path: Path | None = None
    resampling_count: int = 1
    sampling: SamplingSettings = SamplingSettings()
    source_sample_number: int | None = None
    """The sample that the part is made from, counted from 1; by default the estimate."""

    design: Design = field(default_factory=Design)
    mould: bool = False
    guide: GuideSettings | None = None
    label: str | None = None
    material: str | None = None
    names: bool = False

    def __post_init__(self) -> None:
        if self.anatomy_name not in (None, *ANATOMY_NAMES):
            raise InputError(
                f"anatomy must be {' or '.join(ANATOMY_NAMES)}, not {self.anatomy_name!r}"
            )
        validate_device_name(self.device)
        _require_minimum("resamplings", self.resampling_count, 1)
        sample_numbers = range(1, self.sampling.sample_count + 1)
        number = self.source_sample_number
        if number is not None and not (isinstance(number, Integral) and number in sample_numbers):
            raise InputError(
                f"use_sample must be from 1 to the {len(sample_numbers)} samples that are drawn, "
                f"not {number!r}"
            )
        if not 0 <= self.margin_mm <= 100:
            raise InputError(f"the margin must be from 0 to 100 mm, not {self.margin_mm:g}")
        if self.unit:
            parse_mm_per_unit(self.unit)
        if self.label is not None:
            validate_label(self.label)
        if self.material is not None:
            validate_material(self.material)
        if self.mould and self.design.edge == ONLAY:
            raise InputError("an onlay is too thin to cast in a mould; choose another edge")
