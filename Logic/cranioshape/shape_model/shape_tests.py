"""Tests one contrast at each vertex, on the whole shape and on each measure."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from cranioshape.shape_model import sign_flip
from cranioshape.shape_model.contrasts import UntestableError
from cranioshape.shape_model.outcome_tests import (
    SIGNIFICANCE_LEVEL,
    ContrastBuilder,
    OutcomeTest,
    run_global_tests,
    run_measure_tests,
)

# A vertex is tested if this fraction of the scans of every group shows it.
_MIN_TRUSTED_FRACTION = 0.6
UNDERPOWERED_TEXT = "With so few people no result could have been significant"


@dataclass(frozen=True)
class Observations:
    """The outcomes of S aligned scans."""

    shapes_mm: np.ndarray
    """(S, V, 3)."""
    outwards_mm: np.ndarray
    """(S, V) distances from the mean, along its normals."""
    trusted_masks: np.ndarray
    """(S, V)."""
    particle_indices: np.ndarray
    """The vertices of the test of the whole shape."""
    measures: dict[str, np.ndarray] = field(default_factory=dict)
    """(S,) each, NaN where a scan lacks it."""
    has_size: bool = True
    """Whether `shapes_mm` have their true sizes."""

    def select_shown_vertices(self, scan_masks: Iterable[np.ndarray]) -> np.ndarray:
        """Return the (V,) mask of what most scans in each of the (S,) `scan_masks` show."""
        # Where one group's scans end or are covered, its fits would differ for that alone.
        fractions = [self.trusted_masks[mask].mean(0) for mask in scan_masks if mask.any()]
        return (
            np.min([np.ones(self.trusted_masks.shape[1]), *fractions], 0) >= _MIN_TRUSTED_FRACTION
        )


@dataclass(frozen=True, kw_only=True)
class ShapeTests:
    method: str
    """Who was compared and what was adjusted for, or why there is no test."""
    outwards_mm: np.ndarray | None = None
    """(V,): the effect along the mean's normals. NaN where a vertex is not tested."""
    p: np.ndarray | None = None
    """(V,), corrected for all vertices and all comparisons."""
    min_attainable_p: float = 0.0
    """No data could give a smaller `p` with this number of people and of comparisons."""
    global_tests: tuple[OutcomeTest, ...] = ()
    measure_tests: tuple[OutcomeTest, ...] = ()

    @property
    def can_be_significant(self) -> bool:
        return self.min_attainable_p <= SIGNIFICANCE_LEVEL

    def compute_significant_fraction(self, vertex_areas: np.ndarray) -> float:
        assert self.p is not None, "only a tested comparison has p-values"
        return float(np.average(self.p <= SIGNIFICANCE_LEVEL, weights=vertex_areas))


def run_shape_tests(
    observations: Observations,
    is_tested: np.ndarray,
    build_contrast: ContrastBuilder,
    test_count: int,
) -> ShapeTests:
    """Test the vertices in the (V,) `is_tested`, as one of `test_count` contrasts."""
    particle_indices = observations.particle_indices[is_tested[observations.particle_indices]]
    try:
        if not len(particle_indices):
            raise UntestableError("too few of the scans show any one part")
        contrast = build_contrast(np.ones(len(observations.outwards_mm), bool))
    except UntestableError as error:
        return ShapeTests(method=f"Not tested: {error}.")

    method = contrast.method
    min_p = min(1.0, test_count * max(contrast.min_p, 1 / (1 + sign_flip.DRAW_COUNT)))
    if min_p > SIGNIFICANCE_LEVEL:
        method += f" {UNDERPOWERED_TEXT}: the smallest possible p is {min_p:.3g}."
    p, tested_mm = np.ones(len(is_tested)), observations.outwards_mm[:, is_tested]
    p[is_tested] = test_count * sign_flip.run_vertex_tests(contrast.rows @ tested_mm, contrast)
    particles_mm = observations.shapes_mm[:, particle_indices]
    return ShapeTests(
        method=method,
        outwards_mm=np.where(is_tested, contrast.scan_weights @ observations.outwards_mm, np.nan),
        p=p.clip(min_p, 1),
        min_attainable_p=min_p,
        global_tests=run_global_tests(particles_mm, observations.has_size, contrast, test_count),
        measure_tests=run_measure_tests(observations.measures, build_contrast, test_count),
    )
