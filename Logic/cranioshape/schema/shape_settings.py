"""The settings of the `model`, `rebuild`, `measure` and `score` jobs.

For a setting that a model stores, None keeps the stored value and an empty string clears it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from cranioshape.schema.errors import InputError
from cranioshape.schema.settings import (
    AUTO_DEVICE,
    BACKBONES,
    NO_STATED_GEOMETRY,
    Analysis,
    StatedGeometry,
    parse_mm_per_unit,
)
from cranioshape.schema.table_format import INFERRED_FORMAT, TableFormat
from cranioshape.schema.visit_regions import UNCHANGED_REGION, validate_visit_region

type PathChange = Path | Literal[""] | None


def to_path_change(path: str | PathLike[str] | None) -> PathChange:
    if path is None:
        return None
    return Path(path) if path else ""


@dataclass(frozen=True)
class AnalysisChanges:
    """New values for some fields of `Analysis`."""

    exclude: tuple[str, ...] | None = None
    region: str | None = None
    keep_size: bool | None = None
    reference: str | None = None
    compare: str | None = None
    unit: str | None = None
    mirror: bool | None = None
    faces: bool | None = None
    names: bool | None = None
    landmarks: tuple[tuple[str, int], ...] | None = None
    predictors: tuple[str, ...] | None = None
    adjust: tuple[str, ...] | None = None

    @classmethod
    def from_keywords(cls, **keywords: Any) -> "AnalysisChanges":
        """Validate the API's keywords, in which an explicit None clears a setting."""
        analysis = vars(Analysis(**keywords))
        keywords = {name: "" if analysis[name] is None else analysis[name] for name in keywords}
        return cls(**keywords)

    def apply_to(self, analysis: Analysis) -> Analysis:
        changes = {name: value for name, value in vars(self).items() if value is not None}
        return replace(analysis, **changes)


@dataclass(frozen=True)
class VolumeOptions:
    """How to read a CT or an MRI. They are stored with its fit."""

    series: str | None = None
    """The number of the series, in a DICOM directory that holds several."""
    geometry: StatedGeometry = NO_STATED_GEOMETRY

    def __bool__(self) -> bool:
        return bool(self.series or self.geometry)


NO_VOLUME_OPTIONS = VolumeOptions()


@dataclass(frozen=True, kw_only=True)
class ReviewSettings:
    """A reviewer's decisions, by subject name. They are stored with the fits."""

    corrections: dict[str, Path | None] = field(default_factory=dict)
    """A point list for each subject to fit again; None removes the subject's correction."""
    accept: tuple[str, ...] = ()
    """Subjects whose fits are used in spite of their flags."""
    bare: tuple[str, ...] = ()
    """Subjects to fit again, taking the whole surface of the head as skin."""
    revoke: tuple[str, ...] = ()
    """Subjects for which an earlier `accept` or `bare` is withdrawn."""

    @property
    def reviewed_names(self) -> list[str]:
        return list(dict.fromkeys([*self.corrections, *self.accept, *self.bare, *self.revoke]))

    @property
    def correction_paths(self) -> list[Path]:
        return [path for path in self.corrections.values() if path]


def to_correction_paths(
    corrections: Mapping[str, str | PathLike[str]] | None,
) -> dict[str, Path | None]:
    return {name: Path(path) if path else None for name, path in (corrections or {}).items()}


@dataclass(frozen=True)
class ModelSettings(ReviewSettings):
    """`build_shape_model` documents the fields."""

    scans: tuple[Path, ...]
    output_directory: Path
    backbone: str | None = None
    covariates: PathChange = None
    table_format: TableFormat = field(default=INFERRED_FORMAT, kw_only=True)
    template: PathChange = None
    template_landmarks: PathChange = None
    weights: PathChange = None
    adapt_steps: int = 0
    drop: tuple[str, ...] = ()
    analysis: AnalysisChanges = AnalysisChanges()
    refine: bool | None = None
    volume_options: VolumeOptions = NO_VOLUME_OPTIONS
    device: str = AUTO_DEVICE

    def __post_init__(self) -> None:
        self.table_format.require_table(self.covariates)
        if self.backbone not in (None, *BACKBONES):
            raise InputError(
                f"backbone must be one of {', '.join(BACKBONES)}, not {self.backbone!r}"
            )
        if self.adapt_steps < 0:
            raise InputError(f"adapt_steps must be at least 0, not {self.adapt_steps}")

    @property
    def auxiliary_paths(self) -> list[Path]:
        """The input files other than the scans."""
        paths = (self.template, self.template_landmarks, self.covariates, self.weights)
        return [path for path in paths if path] + self.correction_paths


@dataclass(frozen=True)
class ExportSettings:
    model_directory: Path
    output_directory: Path


@dataclass(frozen=True)
class RebuildSettings(ReviewSettings):
    """`rebuild_shape_model` documents the fields."""

    model_directory: Path
    output_directory: Path
    covariates: PathChange = None
    table_format: TableFormat = field(default=INFERRED_FORMAT, kw_only=True)
    drop: tuple[str, ...] = ()
    analysis: AnalysisChanges = AnalysisChanges()
    device: str = AUTO_DEVICE

    def __post_init__(self) -> None:
        self.table_format.require_table(self.covariates)


@dataclass(frozen=True)
class MeasureSettings(ReviewSettings):
    """`create_measure_settings` documents the fields."""

    scans: tuple[Path, ...]
    output_directory: Path
    covariates: Path | None = None
    table_format: TableFormat = field(default=INFERRED_FORMAT, kw_only=True)
    ages_months: tuple[float | None, ...] | None = None
    """One age for all scans, or one for each."""
    sex: str | None = None
    side: str | None = None
    visits: bool = False
    align_on: str = field(default=UNCHANGED_REGION, kw_only=True)
    unit: str | None = None
    faces: bool = False
    names: bool = False
    volume_options: VolumeOptions = NO_VOLUME_OPTIONS
    device: str = AUTO_DEVICE

    def __post_init__(self) -> None:
        self.table_format.require_table(self.covariates)
        validate_visit_region(self.align_on)
        if self.unit:
            parse_mm_per_unit(self.unit)
        for age_months in self.ages_months or ():
            if age_months is not None and not 0 <= float(age_months) < math.inf:
                raise InputError(f"age_months must be finite and at least 0, not {age_months}")


@dataclass(frozen=True, kw_only=True)
class ScoreSettings(MeasureSettings):
    """Adds the model that the scans are compared with."""

    model_directory: Path
