"""Orders one person's visits, and measures the change from each to the next."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from cranioshape.covariates.age_from_dates import parse_scan_days
from cranioshape.covariates.schema import SubjectCovariates
from cranioshape.geometry.mesh import Mesh, dot
from cranioshape.geometry.transforms import MIRROR_X, build_affine, get_scale_factor
from cranioshape.schema.errors import InputError
from cranioshape.schema.visit_regions import UNCHANGED_REGION
from cranioshape.shape_model.scan_analysis import MEASURE_NAMES, get_trusted_mask
from cranioshape.shape_model.scan_result import ScanResult
from cranioshape.shape_model.study import Study
from cranioshape.shape_model.visit_alignment import register_visits
from cranioshape.shape_model.visit_change import Growth, VisitChange
from cranioshape.shape_model.who_growth_standards import estimate_size_ratio
from cranioshape.trace.fit import Fit

# A fit interpolates well across this many edges from what the scan shows.
_INTERPOLATED_EDGE_COUNT = 2
# Growth may be this many times the WHO median's. Any further enlargement counts as change.
_MAX_RELATIVE_GROWTH = 2.0


def sort_known_values(names: Sequence[str], values: Mapping[str, float]) -> list[str]:
    """Sort those of `names` that are in `values`. The others keep their positions."""
    known_names = iter(sorted((name for name in names if name in values), key=values.__getitem__))
    return [next(known_names) if name in values else name for name in names]


def get_known_ages_days(covariates: Mapping[str, SubjectCovariates]) -> dict[str, float]:
    return {name: c.age_days for name, c in covariates.items() if math.isfinite(c.age_days)}


def find_earlier_visits(
    covariates: Mapping[str, SubjectCovariates], is_chronological: bool
) -> dict[str, tuple[str, ...]]:
    """Return, for each scan, the same subject's earlier scans, by age and else by date.

    Args:
        is_chronological: The order of `covariates` decides where neither of those does.
    """
    ages_days = get_known_ages_days(covariates)
    scan_days = parse_scan_days({name: each.row for name, each in covariates.items()})
    names_by_subject: dict[str, list[str]] = {}
    for name, each in covariates.items():
        names_by_subject.setdefault(each.subject_id, []).append(name)
    earlier_visits: dict[str, tuple[str, ...]] = {}
    for names in names_by_subject.values():
        distinct_count = max(len({d[n] for n in names if n in d}) for d in (ages_days, scan_days))
        if not is_chronological and len(names) > max(distinct_count, 1):
            raise InputError(
                f"which of {', '.join(names)} came first? Give each its own age or date, or list "
                "them in order"
            )
        visits = sort_known_values(sort_known_values(names, scan_days), ages_days)
        earlier_visits |= {name: tuple(visits[:index]) for index, name in enumerate(visits)}
    return earlier_visits


def _load_visit(visit: ScanResult, fit: Fit, study: Study) -> tuple[Mesh, np.ndarray, np.ndarray]:
    """Return the fit in mm and on the template's side, its trusted mask, and its (4, 4) map."""
    summary = visit.analysis.summary
    assert summary, "only fitted visits are compared"
    length_mm = summary.unit.length_mm
    if visit.alignment:  # a model without size gives every scan the same one
        length_mm = get_scale_factor(visit.alignment.scan_to_model)
    scan_to_mm = build_affine(length_mm * np.eye(3)) @ (MIRROR_X if fit.is_mirrored else np.eye(4))
    mesh_mm = fit.to_mesh(study.template).apply_transform(scan_to_mm)
    return mesh_mm, get_trusted_mask(fit, visit.analysis.record), scan_to_mm


def _estimate_expected_ratio(earlier: ScanResult, later: ScanResult, study: Study) -> float | None:
    """Return the typical growth between the visits, if it can be separated from their change."""
    first, second = earlier.analysis.covariates, later.analysis.covariates
    has_ages = math.isfinite(first.age_days + second.age_days)
    if not has_ages or study.template.is_custom or not study.analysis.keep_size:
        return None
    return estimate_size_ratio(first.age_days, second.age_days, second.sex)


def compare_visits(
    earlier: ScanResult,
    later: ScanResult,
    fits: Mapping[str, Fit],
    study: Study,
    region_name: str = UNCHANGED_REGION,
) -> ScanResult:
    """Return `later` with its change since `earlier`, after a rigid alignment on `region_name`.

    Raises:
        InputError: The scans have too little of that region in common.
    """
    earlier_mm, earlier_mask, earlier_to_mm = _load_visit(earlier, fits[earlier.name], study)
    later_mm, later_mask, later_to_mm = _load_visit(later, fits[later.name], study)
    registration = register_visits(
        earlier_mm, earlier_mask, later_mm, later_mask, study.template, region_name
    )
    areas_mm2, region_mask = later_mm.vertex_areas, registration.region_mask
    is_modelled = np.isin(np.arange(len(areas_mm2)), study.region_indices)
    is_compared = registration.is_comparable & is_modelled
    if not is_compared.any():
        raise InputError(
            f"the visits have no part of the region '{study.analysis.region}' in common"
        )
    is_near = later_mm.smooth_vertex_values(is_compared, _INTERPOLATED_EDGE_COUNT) > 0
    is_known = is_compared | is_near & is_modelled

    # The registration includes a scale, so that growth does not displace it. Undoing that scale
    # about the region's centre leaves the rigid alignment on the region.
    size_ratio = 1 / get_scale_factor(registration.later_to_earlier)
    centre_mm = np.average(later_mm.vertices, 0, areas_mm2 * region_mask)
    radii_mm = dot(later_mm.vertices - centre_mm, later_mm.vertex_normals) / size_ratio
    shrinking = build_affine(np.eye(3) / size_ratio, centre_mm * (1 - 1 / size_ratio))
    earlier_to_later_mm = shrinking @ np.linalg.inv(registration.later_to_earlier)

    def compute_change_mm(growth_ratio: float) -> np.ndarray:
        """Return the (V,) change from the earlier surface enlarged by `growth_ratio`."""
        change_mm = size_ratio * registration.outwards_mm + (size_ratio - growth_ratio) * radii_mm
        return np.where(is_known, change_mm, np.nan).astype(np.float32)

    def compute_rms_mm(values_mm: np.ndarray) -> float:
        return float(
            np.sqrt(np.average(values_mm[is_compared] ** 2, weights=areas_mm2[is_compared]))
        )

    outwards_mm, growth = compute_change_mm(1.0), None
    if expected_ratio := _estimate_expected_ratio(earlier, later, study):
        growth_ratio = max(1.0, min(size_ratio, expected_ratio**_MAX_RELATIVE_GROWTH))
        remainder_mm = compute_change_mm(growth_ratio)
        growth = Growth(growth_ratio, expected_ratio, remainder_mm, compute_rms_mm(remainder_mm))
    before, after = earlier.analysis.measure_values, later.analysis.measure_values
    change = VisitChange(
        earlier_name=earlier.name,
        outwards_mm=outwards_mm,
        rms_mm=compute_rms_mm(outwards_mm),
        measure_changes={
            n: after[n] - before[n] for n in MEASURE_NAMES if n in before and n in after
        },
        region_name=region_name,
        region_mask=region_mask,
        region_fraction=float(areas_mm2 @ region_mask / (areas_mm2 @ registration.is_comparable)),
        region_rms_mm=registration.region_rms_mm,
        is_approximate=registration.is_approximate,
        earlier_to_later=np.linalg.inv(later_to_mm) @ earlier_to_later_mm @ earlier_to_mm,
        growth=growth,
    )
    return replace(later, change=change)
