"""The correspondence and the transform between a fit and a model."""

from dataclasses import dataclass, replace

import numpy as np

from cranioshape.geometry.transforms import (
    MIRROR_X,
    build_affine,
    fit_similarity,
    get_scale_factor,
    transform_points,
)
from cranioshape.shape_model.scan_analysis import FitSummary
from cranioshape.shape_model.study import Study
from cranioshape.trace.fit import Fit


@dataclass(frozen=True)
class Alignment:
    vertex_indices: np.ndarray
    """The vertex of the fit that corresponds to each vertex of the model."""
    scan_to_model: np.ndarray
    swaps_sides: bool
    """Whether `vertex_indices` exchanges the left and right of a symmetric template."""

    @classmethod
    def from_summary(cls, summary: FitSummary, study: Study) -> "Alignment":
        """Return an alignment that only converts to millimetres, and mirrors if necessary."""
        scaling = build_affine(summary.unit.length_mm * np.eye(3))
        if not summary.is_mirrored:
            return cls(study.region_indices, scaling, swaps_sides=False)
        if (mirror_indices := study.template.mirror_indices) is None:
            return cls(study.region_indices, scaling @ MIRROR_X, swaps_sides=False)
        return cls(mirror_indices[study.region_indices], scaling @ MIRROR_X, swaps_sides=True)

    def transform_fit(self, fit: Fit) -> np.ndarray:
        """Return the (V, 3) vertices of the modelled region, in the model's frame."""
        return transform_points(self.scan_to_model, fit.vertices[self.vertex_indices])

    def register_to(self, fit: Fit, target_mm: np.ndarray, keep_size: bool) -> "Alignment":
        step = fit_similarity(self.transform_fit(fit), target_mm, None, not keep_size)
        return replace(self, scan_to_model=step @ self.scan_to_model)

    def restore_size(self, summary: FitSummary) -> "Alignment":
        """Return the alignment to the model's pose, at the scan's true size in mm."""
        scale = summary.unit.length_mm / get_scale_factor(self.scan_to_model)
        return replace(self, scan_to_model=build_affine(scale * np.eye(3)) @ self.scan_to_model)

    def transform_landmarks(self, summary: FitSummary) -> dict[str, np.ndarray]:
        """Return the landmarks in the model's pose, but always at their true size in mm."""
        scan_to_mm, landmarks = self.restore_size(summary).scan_to_model, summary.landmarks
        if self.swaps_sides:
            landmarks = {
                name: summary.opposite_landmarks[name]
                if name in summary.opposite_landmarks
                else landmarks[_swap_side(name)]
                for name in landmarks
            }
        return {name: transform_points(scan_to_mm, point) for name, point in landmarks.items()}


def _swap_side(landmark_name: str) -> str:
    stem, _, side = landmark_name.rpartition("_")
    return {"left": f"{stem}_right", "right": f"{stem}_left"}.get(side, landmark_name)
