"""What follows from one fit alone: its unit, its error, its measures and its flag."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from cranioshape.covariates.schema import SubjectCovariates
from cranioshape.geometry.transforms import get_scale_factor
from cranioshape.schema.flags import Flag, FlagCode
from cranioshape.schema.measures import MEASURES
from cranioshape.schema.settings import MM_PER_UNIT, parse_mm_per_unit
from cranioshape.shape_model.measures import HeadMeasures, measure_head
from cranioshape.shape_model.records import ScanRecord
from cranioshape.shape_model.study import Study
from cranioshape.shape_model.who_growth_standards import (
    compute_circumference_z,
    estimate_circumference_z,
)
from cranioshape.trace.fit import Fit
from cranioshape.trace.template import Region, Template
from cranioshape.trace.vertex_states import VertexState, check_region

MEASURE_NAMES = (*MEASURES, "circumference_z")
# A scale that is wrong by 30% gives about 10. Few patients exceed this.
_MAX_PLAUSIBLE_Z = 6.0


@dataclass(frozen=True)
class ScanUnit:
    length_mm: float
    """If the unit is unknown, the length that gives the fit the template's size."""
    flag: Flag | None = None

    @property
    def is_known(self) -> bool:
        return self.flag is None


@dataclass(frozen=True)
class CranialMeasures:
    values: dict[str, float]
    """Those of `MEASURE_NAMES` that the scan and its covariates determine."""
    observed_fractions: dict[str, float]
    landmarks: dict[str, np.ndarray]
    """The extremal points, in the scan's coordinates and unit."""
    asymmetry_mm: np.ndarray
    """(V,)."""


@dataclass(frozen=True)
class FitSummary:
    unit: ScanUnit
    mean_error_mm: float
    observed_fraction: float
    occluded_fraction: float
    missing_fraction: float
    centroid_size_mm: float
    """Of the modelled region's particles."""
    is_mirrored: bool
    """Whether the model holds the scan's mirror image."""
    landmarks: dict[str, np.ndarray]
    """The template's and the measures', in the scan's coordinates and unit."""
    measures: CranialMeasures | None
    opposite_landmarks: dict[str, np.ndarray] = field(default_factory=dict)
    """For each of `Analysis.landmarks`, its counterpart on the other side of the head."""


@dataclass(frozen=True)
class ScanAnalysis:
    name: str
    record: ScanRecord
    covariates: SubjectCovariates
    is_excluded: bool
    flag: Flag | None
    summary: FitSummary | None
    """None if there is no fit."""
    partial_region: Region | None = None
    """The part of the model that the scan is scored on, if it shows too little of the whole."""

    @property
    def is_usable(self) -> bool:
        return self.flag is None and not self.is_excluded

    @property
    def problem(self) -> Flag | None:
        """The flag, unless the user has excluded the scan anyway."""
        return None if self.is_excluded else self.flag

    @property
    def measure_values(self) -> dict[str, float]:
        return self.summary.measures.values if self.summary and self.summary.measures else {}


def resolve_unit(fit: Fit, template: Template, given_unit: str | None) -> ScanUnit:
    """Check `given_unit` against the size of `fit`, or infer the unit from that size."""
    template_scale, scan_scale = map(get_scale_factor, (template.to_frame, fit.scan_to_frame))
    size, fallback_mm = template_scale / scan_scale, scan_scale / template_scale
    min_size, max_size = template.relative_size_range
    if template.recognized_units and not given_unit:
        for unit in template.recognized_units:
            if min_size < size * MM_PER_UNIT[unit] < max_size:
                return ScanUnit(MM_PER_UNIT[unit])
        detail = ", ".join(template.recognized_units)
        return ScanUnit(fallback_mm, Flag(FlagCode.UNKNOWN_UNIT, detail=detail))

    length_mm = parse_mm_per_unit(given_unit or "mm")
    # A template of unknown unit may be in millimetres, or in the scans' unit.
    sizes = [size * length_mm] if template.recognized_units else [size * length_mm, size]
    if any(min_size < each < max_size for each in sizes):
        return ScanUnit(length_mm)
    limit = min_size if sizes[0] <= min_size else max_size
    return ScanUnit(fallback_mm, Flag(FlagCode.IMPLAUSIBLE_SIZE, sizes[0], limit))


def get_trusted_mask(fit: Fit, record: ScanRecord) -> np.ndarray:
    """Return the observed vertices, and the occluded ones too if a reviewer accepted `fit`."""
    return fit.vertex_states != VertexState.MISSING if record.is_accepted else fit.observed_mask


def _check_size_for_age(circumference_mm: float, covariates: SubjectCovariates) -> Flag | None:
    if math.isnan(covariates.age_days):
        return None
    z = estimate_circumference_z(circumference_mm, covariates.age_days, covariates.sex)
    if abs(z) <= _MAX_PLAUSIBLE_Z:
        return None
    return Flag(FlagCode.IMPLAUSIBLE_SIZE_FOR_AGE, z, math.copysign(_MAX_PLAUSIBLE_Z, z))


def _select_measures(
    measures: HeadMeasures, unit: ScanUnit, covariates: SubjectCovariates
) -> CranialMeasures:
    values = {
        name: value
        for name, value in measures.values.items()
        if unit.is_known or not name.endswith(("_mm", "_ml"))
    }
    if "circumference_mm" in values:
        z = compute_circumference_z(values["circumference_mm"], covariates.age_days, covariates.sex)
        if z is not None:
            values["circumference_z"] = z
    return CranialMeasures(
        values,
        measures.observed_fractions,
        {name: point_mm / unit.length_mm for name, point_mm in measures.landmarks.items()},
        measures.asymmetry_mm.astype(np.float32),
    )


def _summarize_fit(
    fit: Fit, record: ScanRecord, covariates: SubjectCovariates, study: Study, is_excluded: bool
) -> FitSummary:
    template, mesh = study.template, fit.to_mesh(study.template)
    given_unit = covariates.unit or ("mm" if record.is_volume else study.analysis.unit)
    unit = resolve_unit(fit, template, given_unit or record.stated_unit)
    landmarks, measures = template.interpolate_landmarks(fit.vertices), None
    added_indices, mirror_indices = dict(study.analysis.landmarks), template.mirror_indices
    landmarks |= {label: fit.vertices[index] for label, index in added_indices.items()}
    if (
        Region.CRANIUM in template.regions
        and (record.is_accepted or not fit.flag)
        and not is_excluded
    ):
        head_mm = mesh.with_vertices(unit.length_mm * mesh.vertices)
        head_measures = measure_head(head_mm, get_trusted_mask(fit, record))
        if record.is_accepted:
            fractions = measure_head(head_mm, fit.observed_mask).observed_fractions
            head_measures = replace(head_measures, observed_fractions=fractions)
        elif unit.is_known and not (covariates.unit or study.analysis.unit):
            flag = _check_size_for_age(head_measures.fitted_circumference_mm, covariates)
            unit = replace(unit, flag=flag)
        measures = _select_measures(head_measures, unit, covariates)
        landmarks |= measures.landmarks
    # With a symmetric template, every affected side is moved to the left.
    is_right_sided = template.mirror_indices is not None and covariates.side == "right"
    observed, occluded, missing = (
        float(np.average(fit.vertex_states == state, weights=mesh.vertex_areas))
        for state in VertexState
    )
    particles = fit.vertices[study.region_indices[study.particle_indices]]
    return FitSummary(
        unit=unit,
        mean_error_mm=float(np.average(unit.length_mm * fit.distances, weights=mesh.vertex_areas)),
        observed_fraction=observed,
        occluded_fraction=occluded,
        missing_fraction=missing,
        centroid_size_mm=unit.length_mm * float(np.linalg.norm(particles - particles.mean(0))),
        is_mirrored=fit.is_mirrored or is_right_sided,
        landmarks=landmarks,
        opposite_landmarks={
            label: fit.vertices[mirror_indices[index]]
            for label, index in added_indices.items()
            if mirror_indices is not None
        },
        measures=measures,
    )


def _check_modelled_region(fit: Fit, study: Study) -> Flag | None:
    """Return the flag of `study`'s region, with another region that the scan does show."""
    template = study.template
    flag = check_region(fit.vertex_states, template, Region(study.analysis.region))
    if flag and flag.code is FlagCode.LOW_COVERAGE:
        for region in (Region.CRANIUM, Region.FACE):
            if region in template.regions and not check_region(fit.vertex_states, template, region):
                return replace(flag, detail=region.value)
    return flag


def analyze_scan(
    name: str, record: ScanRecord, fit: Fit | None, covariates: SubjectCovariates, study: Study
) -> ScanAnalysis:
    settings = study.analysis
    is_excluded = name in settings.exclude
    if fit is None:
        failure = Flag(FlagCode.FIT_FAILED, detail=record.failure)
        return ScanAnalysis(name, record, covariates, is_excluded, failure, None)
    summary = _summarize_fit(fit, record, covariates, study, is_excluded)
    # No acceptance can supply a unit that is unknown.
    flag = summary.unit.flag if settings.keep_size else None
    if not record.is_accepted:
        side_flag = (
            Flag(FlagCode.OPPOSITE_SIDE) if fit.is_mirrored and not settings.mirror else None
        )
        flag = fit.flag or flag or side_flag or _check_modelled_region(fit, study)
    return ScanAnalysis(name, record, covariates, is_excluded, flag, summary)
