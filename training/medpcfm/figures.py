"""The paper's qualitative figures (4 to 6 and 9), from each run's stored points."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from cranioshape.completion.point_cloud_flow import PointCloudFlow, complete_points_mm
from cranioshape.networks.weights import load_network
from cranioshape.reports.colours import BONE_RGB, IMPLANT_RGB, map_to_colours
from cranioshape.reports.render import render_meshes
from training.experiment import slugify
from training.figure_grid import TILE_SIZE_PX, build_point_markers, write_image_grid
from training.medpcfm.examples import EvaluationCase
from training.medpcfm.runner import MethodRunner

_CASES_PER_DATASET, _SAMPLE_COUNT, _SHOWN_SAMPLE_COUNT = 3, 8, 4
_TRUTH_RGB = (0.3, 0.65, 0.35)


class CaseRenderer:
    """Draws points over one case's bone, seen from the defect."""

    def __init__(self, case: EvaluationCase) -> None:
        vertices_mm = case.bone_mm.vertices
        centre_mm = (vertices_mm.min(0) + vertices_mm.max(0)) / 2
        width_mm = 1.2 * np.ptp(vertices_mm, axis=0).max()
        self._camera = (case.missing_mm.mean(0) - centre_mm, centre_mm, width_mm, TILE_SIZE_PX)
        self._bone_image = render_meshes([(case.bone_mm, BONE_RGB)], *self._camera)
        self._radius_mm = 2 * width_mm / TILE_SIZE_PX

    def render_points(self, points_mm: np.ndarray, colours: ArrayLike = IMPLANT_RGB) -> np.ndarray:
        """`colours` is one RGB colour, or one for each point."""
        vertex_colours = np.broadcast_to(colours, points_mm.shape).repeat(6, 0)
        markers = build_point_markers(points_mm, self._radius_mm)
        image = render_meshes([(markers, vertex_colours)], *self._camera)
        return np.where((image == 255).all(2, keepdims=True), self._bone_image, image)


def write_comparison(runner: MethodRunner, path: Path, run_names: Mapping[str, str]) -> None:
    """Draw a row for each of the first cases, and a column for each title in `run_names`."""
    rows = {}
    for dataset, cases in runner.evaluation_cases.items():
        for case in cases[:_CASES_PER_DATASET]:
            predictions = {
                title: points_mm
                for title, name in run_names.items()
                if (points_mm := runner.load_points_mm(name, dataset, case)) is not None
            }
            if predictions:
                renderer = CaseRenderer(case)
                truth_mm = case.missing_mm[: min(map(len, predictions.values()))]
                rows[f"{dataset}\n{case.name}"] = {
                    "Ground truth": renderer.render_points(truth_mm, _TRUTH_RGB),
                    **{title: renderer.render_points(p) for title, p in predictions.items()},
                }
    write_image_grid(path, rows)


def render_variability(case: EvaluationCase, samples_mm: np.ndarray) -> dict[str, np.ndarray]:
    """Match each point of the first of (K, N, 3) `samples_mm` to the nearest in the others."""
    renderer = CaseRenderer(case)
    matched_mm = np.array([each[KDTree(each).query(samples_mm[0])[1]] for each in samples_mm])
    mean_mm, variances_mm2 = matched_mm.mean(0), matched_mm.var(0, ddof=1).sum(1)
    limit_mm2 = np.quantile(variances_mm2, 0.98)
    return {
        **{
            f"Sample {number}": renderer.render_points(points_mm)
            for number, points_mm in enumerate(samples_mm[:_SHOWN_SAMPLE_COUNT], 1)
        },
        "Mean": renderer.render_points(mean_mm),
        f"Variance to {limit_mm2:.1f} sq. mm": renderer.render_points(
            mean_mm, map_to_colours(variances_mm2, 0, limit_mm2)
        ),
    }


def write_variability(runner: MethodRunner, path: Path, run_name: str) -> None:
    """Draw samples of the PCFM run `run_name` for one input, with their mean and variance."""
    experiment = runner.experiment
    dataset, (case, *_) = next(iter(runner.evaluation_cases.items()))
    weights_path = runner.get_weights_path(run_name, case.anatomy)
    if not weights_path.exists():
        return

    def sample_completions() -> dict[str, np.ndarray]:
        flow = load_network(weights_path, PointCloudFlow, experiment.device)
        generator = torch.Generator().manual_seed(0)
        # Every sample has the same points on the bone, and other noise.
        arguments = (case.bone_mm, flow.points[0], 0, experiment.device)
        samples_mm = [
            complete_points_mm(lambda bone, _: flow.sample(None, bone, generator), *arguments)
            for _ in range(_SAMPLE_COUNT)
        ]
        return {"samples_mm": np.array(samples_mm)}

    with experiment.get_cached_arrays(f"samples/{slugify(run_name)}", sample_completions) as arrays:
        tiles = render_variability(case, arrays["samples_mm"])
    write_image_grid(path, {f"{dataset}\n{case.name}": tiles})
