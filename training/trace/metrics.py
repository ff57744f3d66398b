"""The paper's six metrics, and the errors against the ground truth where it is known."""

import numpy as np
import torch

from cranioshape.geometry.closest_points import SurfaceLocator
from cranioshape.geometry.mesh import Mesh
from cranioshape.shape_model.pca import compute_principal_axes
from cranioshape.shape_model.quality import compute_generalisation_mm, compute_specificity_mm
from cranioshape.trace.losses import TopologyLoss
from training.experiment import group_by_metric
from training.ground_truth import score_fits
from training.trace.scans import Scan

_EXPLAINED_VARIANCE_RATIO = 0.95
_SURFACE_STRIDE = 4


def compute_model_metrics(controls_mm: np.ndarray) -> dict[str, float]:
    """Score the model of (S, K, 3) points, with the modes that explain 95% of their variance."""
    shapes_mm = (controls_mm - controls_mm.mean(0)).reshape(len(controls_mm), -1)
    _, singular_mm, modes = compute_principal_axes(shapes_mm)
    cumulative_variance = np.cumsum(singular_mm**2)
    mode_count = (
        int(
            np.sum(
                cumulative_variance < _EXPLAINED_VARIANCE_RATIO * cumulative_variance.max(initial=0)
            )
        )
        + 1
    )
    singular_mm, modes = singular_mm[:mode_count, None], modes[:mode_count]
    return {
        "compactness": mode_count,
        "generalisation_mm": compute_generalisation_mm(
            shapes_mm, np.arange(len(shapes_mm)), mode_count
        )[-1],
        "specificity_mm": compute_specificity_mm(
            shapes_mm, modes * singular_mm / (len(shapes_mm) - 1) ** 0.5
        ),
        # ShapeWorks takes the singular values for variances.
        "shapeworks_specificity_mm": compute_specificity_mm(shapes_mm, modes * singular_mm**0.5),
    }


def compute_scan_metrics(
    scans: list[Scan], template_mm: np.ndarray, controls_mm: np.ndarray, fits_mm: list[Mesh]
) -> dict[str, list[float]]:
    """Score (S, K, 3) points, given their (K, 3) template coordinates and the warped templates."""
    template = torch.tensor(template_mm)
    topology, case_scores = TopologyLoss(template), []
    for scan, points_mm, fit in zip(scans, controls_mm, fits_mm, strict=True):
        surface = SurfaceLocator(scan.mesh_mm)
        case_scores.append(
            {
                "p2f_mm": surface.find_closest(points_mm).distances.mean(),
                "s2s_mm": surface.find_closest(fit.vertices[::_SURFACE_STRIDE]).distances.mean(),
                "topo": float(topology(torch.tensor(points_mm)[None], template[None])),
            }
        )
    scores = group_by_metric(case_scores) | group_by_metric([compute_model_metrics(controls_mm)])
    if truths_mm := [scan.truth_mm for scan in scans if scan.truth_mm]:
        scores |= {name: values.tolist() for name, values in score_fits(fits_mm, truths_mm).items()}
    return scores
