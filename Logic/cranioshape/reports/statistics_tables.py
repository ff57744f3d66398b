"""The rows of statistics.csv, group_means.csv and classification.csv: a stored format."""

import numpy as np

from cranioshape.io.tables import Cell
from cranioshape.shape_model.classifier import NO_GROUP, Classifier
from cranioshape.shape_model.cohort_statistics import CohortStatistics
from cranioshape.shape_model.groups import GroupMean
from cranioshape.shape_model.outcome_tests import OutcomeTest
from cranioshape.shape_model.shape_tests import ShapeTests


def format_number(value: float | None, digit_count: int = 5) -> str | None:
    """Keep significant digits, of which a table's fixed decimals would leave a small value none."""
    if value is None:
        return None
    return np.format_float_positional(value, digit_count, fractional=False, trim="-")


def _build_test_cells(test: OutcomeTest) -> dict[str, Cell]:
    low, high = test.interval or (None, None)
    return {
        "outcome": test.outcome,
        "people": test.subject_count,
        "estimate": format_number(test.estimate),
        "low": format_number(low),
        "high": format_number(high),
        "cohens_d": test.cohens_d,
        "r_squared": test.r_squared,
        "p": f"{test.p:.4g}",
        "p_corrected": f"{test.corrected_p:.4g}",
        "method": test.method,
    }


def build_statistics_table(statistics: CohortStatistics) -> list[dict[str, Cell]]:
    terms: list[tuple[str, str, ShapeTests]] = [
        (each.group, each.baseline, each) for each in statistics.comparisons
    ]
    terms += [(each.predictor, "", each) for each in statistics.regressions]
    return [
        {"term": term, "baseline": baseline, **_build_test_cells(test)}
        for term, baseline, tests in terms
        for test in (*tests.global_tests, *tests.measure_tests)
    ]


def summarize_group(group: GroupMean) -> dict[str, Cell]:
    """Return the counts, and each measure's mean and standard deviation over people."""
    cells: dict[str, Cell] = {"people": group.subject_count, "scans": group.scan_count}
    for name, values in group.subject_measures.items():
        cells[name] = float(values.mean()) if len(values) else None
        cells[f"{name}_sd"] = float(values.std(ddof=1)) if len(values) > 1 else None
    return cells


def build_confusion_table(classifier: Classifier) -> list[dict[str, Cell]]:
    columns = [f"predicted_{label}" for label in (*classifier.labels, NO_GROUP)]
    rows = zip(classifier.labels, classifier.confusion.tolist(), strict=True)
    return [
        {
            "group": label,
            "people": round(sum(counts)),
            "accuracy": counts[index] / sum(counts),
            **dict(zip(columns, counts, strict=True)),
        }
        for index, (label, counts) in enumerate(rows)
    ]
