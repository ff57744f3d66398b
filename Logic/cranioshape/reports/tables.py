"""The rows of subjects.csv and quality.csv. Their column names are a stored format."""

from collections.abc import Sequence

from cranioshape.geometry.repair import MESH_DEFECT_NAMES
from cranioshape.io.files import to_valid_unicode
from cranioshape.io.tables import Cell
from cranioshape.reports.visits import build_visit_cells
from cranioshape.schema.settings import MM_PER_UNIT
from cranioshape.shape_model.cohort_statistics import CENTROID_SIZE
from cranioshape.shape_model.quality import ModelQuality
from cranioshape.shape_model.scan_analysis import MEASURE_NAMES, FitSummary, ScanAnalysis
from cranioshape.shape_model.scan_result import ScanResult
from cranioshape.trace.template import Region, Template

type TableRow = dict[str, Cell]
_FIT_COLUMNS = ("unit", "fit_error_mm", "seen_share", "occluded_share", "missing_share", "mirrored")
_PERCENTILE_COLUMNS = ("percentile", "percentile_low", "percentile_high")


def _format_reason(analysis: ScanAnalysis) -> str | None:
    if analysis.flag:
        return analysis.flag.message
    return "left out by the user" if analysis.is_excluded else None


def assign_report_codes(scans: Sequence[ScanResult]) -> dict[str, str]:
    """Return the code that stands for each scan's name in a report."""
    return {scan.name: f"S{scan.code_number or number:03}" for number, scan in enumerate(scans, 1)}


def _build_fit_cells(summary: FitSummary) -> TableRow:
    cells: TableRow = {
        "seen_share": summary.observed_fraction,
        "occluded_share": summary.occluded_fraction,
        "missing_share": summary.missing_fraction,
        "mirrored": "yes" if summary.is_mirrored else "no",
    }
    if summary.unit.is_known:
        length_mm = summary.unit.length_mm
        unit_names = (name for name, mm in MM_PER_UNIT.items() if mm == length_mm)
        cells["unit"] = next(unit_names, f"{length_mm:g} mm")
        cells["fit_error_mm"] = summary.mean_error_mm
        cells[CENTROID_SIZE] = summary.centroid_size_mm
    if measures := summary.measures:
        cells |= measures.values
        cells |= {f"{name}_seen": value for name, value in measures.observed_fractions.items()}
    return cells


def build_subject_row(scan: ScanResult, template: Template) -> TableRow:
    """Return the results of `scan`, without its scores and covariates."""
    analysis = scan.analysis
    row: TableRow = {
        "name": analysis.name,
        "file": to_valid_unicode(analysis.record.path),
        "used": scan.usage.value,
        "reason": _format_reason(analysis),
        "review": ", ".join(analysis.record.review_marks) or None,
        **dict.fromkeys((*_FIT_COLUMNS, *MESH_DEFECT_NAMES)),
        **dict.fromkeys(MEASURE_NAMES if Region.CRANIUM in template.regions else ()),
        CENTROID_SIZE: None,
        **analysis.record.mesh_defects,
    }
    if analysis.summary:
        row |= _build_fit_cells(analysis.summary)
    if deviation := scan.deviation:
        row["distance_mm"] = deviation.distance_mm
        row |= zip(_PERCENTILE_COLUMNS, deviation.percentiles or [None] * 3, strict=True)
        row["compared_with"] = deviation.description
    if prediction := scan.prediction:
        row["predicted_group"] = prediction.predicted_group
        row |= {f"probability_{group}": value for group, value in prediction.probabilities.items()}
        row |= {f"severity_{group}": value for group, value in prediction.severities_sd.items()}
    if change := scan.change:
        row |= build_visit_cells(change)
    return row


def build_subject_table(
    scans: Sequence[ScanResult], template: Template
) -> tuple[list[TableRow], list[str]]:
    """Return the rows and the columns: results, then scores, then the user's covariates."""
    codes = assign_report_codes(scans)
    rows = [build_subject_row(scan, template) | {"report_code": codes[scan.name]} for scan in scans]
    score_columns = [f"score_{index + 1}" for index in range(max(len(s.scores) for s in scans))]
    result_columns = dict.fromkeys([*(column for row in rows for column in row), *score_columns])
    covariate_columns: dict[str, None] = {}
    for row, scan in zip(rows, scans, strict=True):
        row |= zip(score_columns, scan.scores.tolist(), strict=False)
        for column, cell in scan.analysis.covariates.row.items():
            column = f"given_{column}" if column in result_columns else column
            row[column], covariate_columns[column] = cell, None
    return rows, [*result_columns, *covariate_columns]


def build_quality_table(quality: Sequence[ModelQuality]) -> list[dict[str, float]]:
    return [
        {
            "modes": each.mode_count,
            "compactness": each.compactness,
            "generalisation_mm": each.generalisation_mm,
            "specificity_mm": each.specificity_mm,
        }
        for each in quality
    ]
