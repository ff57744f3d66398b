"""Regresses shape and the measures on a column of numbers."""

from dataclasses import dataclass, field

import numpy as np

from cranioshape.shape_model.contrasts import Adjustments, Contrast, build_slope_contrast
from cranioshape.shape_model.folds import compute_visit_weights
from cranioshape.shape_model.shape_tests import Observations, ShapeTests, run_shape_tests


@dataclass(frozen=True)
class ShapeTrend:
    """The shape at `value` is `shape_mm + (value - mean) * slope_mm`."""

    predictor: str
    method: str
    minimum: float
    mean: float
    maximum: float
    shape_mm: np.ndarray
    """(V, 3), in the model's frame."""
    slope_mm: np.ndarray
    """(V, 3) for each unit of the predictor."""
    outwards_mm: np.ndarray
    """(V,): the slope along the model's normals. NaN where a vertex is not tested."""
    p: np.ndarray

    def predict_shape_mm(self, value: float) -> np.ndarray:
        return self.shape_mm + (value - self.mean) * self.slope_mm


@dataclass(frozen=True)
class Regression(ShapeTests):
    """Its effects are for each unit of the predictor."""

    predictor: str
    trend: ShapeTrend | None = None
    """None if there is no test."""
    points: dict[int, tuple[float, float]] = field(default_factory=dict)
    """By the index of each scan used: its value, and its offset in mm along the trend's slope."""


def regress_shape(
    observations: Observations,
    adjustments: Adjustments,
    predictor: str,
    values: np.ndarray,
    test_count: int = 1,
) -> Regression:
    """Regress on the (S,) `values` of the column `predictor`, which are NaN where unknown."""

    def build_contrast(scan_mask: np.ndarray) -> Contrast:
        return build_slope_contrast(adjustments, np.where(scan_mask, values, np.nan))

    is_known = np.isfinite(values)
    # Scans that show less may lie at one end of the range, as infants under a hand do.
    is_low = values <= (np.median(values[is_known]) if is_known.any() else 0)
    is_tested = observations.select_shown_vertices([is_low, is_known & ~is_low])
    tests = run_shape_tests(observations, is_tested, build_contrast, test_count)
    if tests.p is None or tests.outwards_mm is None:
        return Regression(predictor, **vars(tests))

    contrast = build_contrast(is_known)
    is_used = contrast.rows.any(0)
    weights = compute_visit_weights(adjustments.subject_ids[is_used])
    weights /= weights.sum()
    trend = ShapeTrend(
        predictor=predictor,
        method=tests.method,
        minimum=float(values[is_used].min()),
        mean=float(weights @ values[is_used]),
        maximum=float(values[is_used].max()),
        shape_mm=np.tensordot(weights, observations.shapes_mm[is_used], 1),
        slope_mm=np.tensordot(contrast.scan_weights, observations.shapes_mm, 1),
        outwards_mm=tests.outwards_mm,
        p=tests.p,
    )
    direction = trend.slope_mm / (np.linalg.norm(trend.slope_mm) + 1e-30) / len(is_tested) ** 0.5
    points = {
        index: (values[index], np.vdot(observations.shapes_mm[index] - trend.shape_mm, direction))
        for index in np.flatnonzero(is_used).tolist()
    }
    return Regression(predictor, trend, points, **vars(tests))
