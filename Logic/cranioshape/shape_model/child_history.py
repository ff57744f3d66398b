"""Each child's measured visits in order, with their slices in one frame."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from cranioshape.geometry.transforms import build_affine, transform_points
from cranioshape.schema.flags import FlagCode
from cranioshape.shape_model.head_slices import compute_anatomical_frame, find_longest_slice
from cranioshape.shape_model.scan_analysis import ScanAnalysis
from cranioshape.shape_model.scan_result import ScanResult
from cranioshape.shape_model.visits import get_known_ages_days, sort_known_values
from cranioshape.trace.fit import Fit
from cranioshape.trace.head_template import load_head_template
from cranioshape.trace.template import Region


@dataclass(frozen=True)
class Outline:
    points_mm: np.ndarray
    """(360, 2) by bearing in degrees, in the anatomical frame of the child's latest visit."""
    observed_mask: np.ndarray
    """(360,)."""


def select_measured_scan(analysis: ScanAnalysis) -> ScanResult:
    """Return the result of `measure`, which needs the cranium and not the whole head."""
    flag, summary = analysis.flag, analysis.summary
    if flag and flag.code is FlagCode.LOW_COVERAGE:
        flag = None if flag.detail == Region.CRANIUM else replace(flag, detail="")
    is_measured = bool(summary and summary.unit.is_known and analysis.measure_values)
    return ScanResult(replace(analysis, flag=flag), is_measured=is_measured)


def group_visits(scans: Sequence[ScanResult]) -> list[list[ScanResult]]:
    """Return each child's scans, earliest first.

    Scans are of one child only if a run gave them as visits. The tables of two runs may use the
    same identifier for different children.
    """
    scans_by_name = {scan.name: scan for scan in scans}
    children = DisjointSet(scans_by_name)
    # Runs that share a scan form a chain, in which a visit's index is that of its longest path.
    indices = dict.fromkeys(scans_by_name, 0)
    links = [(s.name, name) for s in scans for name in s.earlier_visits if name in scans_by_name]
    for later_name, earlier_name in links:
        children.merge(later_name, earlier_name)
    for _ in range(max(map(len, children.subsets()))):
        for later_name, earlier_name in links:
            indices[later_name] = max(indices[later_name], indices[earlier_name] + 1)
    names_by_child: dict[str, list[str]] = {}
    for name in scans_by_name:
        names_by_child.setdefault(children[name], []).append(name)
    ages_days = get_known_ages_days({scan.name: scan.analysis.covariates for scan in scans})
    return [
        [scans_by_name[n] for n in sort_known_values(sort_known_values(names, indices), ages_days)]
        for names in names_by_child.values()
    ]


def compute_outlines(visits: Sequence[ScanResult], fits: Mapping[str, Fit]) -> dict[str, Outline]:
    """Return the slice of each measured visit, aligned as for its change if that is known."""
    template, outlines = load_head_template(), {}
    scan_to_latest: dict[str, np.ndarray] = {}
    for visit in reversed(visits):
        if not (visit.is_measured and (summary := visit.analysis.summary)):
            continue
        fit, scan_to_mm = fits[visit.name], build_affine(summary.unit.length_mm * np.eye(3))
        landmarks_mm = template.interpolate_landmarks(summary.unit.length_mm * fit.vertices)
        to_anatomical = compute_anatomical_frame(landmarks_mm) @ scan_to_mm
        to_latest = scan_to_latest.get(visit.name, to_anatomical)
        if change := visit.change:
            scan_to_latest.setdefault(change.earlier_name, to_latest @ change.earlier_to_later)
        head_mm = fit.to_mesh(template).apply_transform(to_anatomical)
        head_slice = find_longest_slice(head_mm, fit.observed_mask)
        points_mm = transform_points(
            to_latest @ np.linalg.inv(to_anatomical), head_slice.outline_mm
        )
        outlines[visit.name] = Outline(points_mm[:, :2], head_slice.observed_by_bearing > 0.5)
    return dict(reversed(outlines.items()))
