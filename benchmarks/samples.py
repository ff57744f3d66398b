"""What the flow adds to its initial noise, and whether its variance matches the real error."""

import argparse
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.stats import spearmanr

from benchmarks.implants import load_validation_cases
from cranioshape.completion.model import CompletionModel
from cranioshape.completion.reconstruction import reconstruct_bone
from cranioshape.completion.sampler import DisplacementSampler
from cranioshape.completion.samples import compute_std_mm
from cranioshape.completion.surfaces import extract_mask_surface
from cranioshape.geometry.closest_points import SurfaceLocator, build_kd_tree
from cranioshape.geometry.mesh import Mesh, build_orthonormal_frames
from cranioshape.geometry.morphology import find_boundary_voxels_mm
from cranioshape.geometry.overlap import compute_dice
from cranioshape.geometry.volume import Volume
from cranioshape.geometry.voxelising import voxelise
from cranioshape.implant.preform import create_preforms
from cranioshape.runtime.device import select_device
from cranioshape.schema.implant_settings import SamplingSettings
from cranioshape.schema.settings import DEFAULT_SAMPLES, DEFAULT_STEPS
from cranioshape.segmentation.bone import Bone
from training.ground_truth import SITES

_VERTEX_STRIDE = 7
_MIN_BONE_DISTANCE_MM = 2.0
_PLOTTED_STEPS = (1, 2, 4, 8, 16)
_PATCH_RADIUS_MM, _PATCH_COUNT = 12.0, 60


def measure_roughness_mm(surface: Mesh, centres_mm: np.ndarray, normals: np.ndarray) -> float:
    """Return the median RMS residual of a cubic fit to the outer table, around each centre."""
    residuals_mm = []
    patches = build_kd_tree(surface.vertices).query_ball_point(centres_mm, _PATCH_RADIUS_MM)
    for centre_mm, normal, indices in zip(centres_mm, normals, patches, strict=True):
        is_outer = surface.vertex_normals[indices] @ normal > 0.7
        offsets_mm = surface.vertices[indices][is_outer] - centre_mm
        x, y, heights_mm = build_orthonormal_frames(normal) @ offsets_mm.T
        if len(x) > 50:
            terms = np.stack([x**i * y**j for i in range(4) for j in range(4 - i)], 1)
            residuals_mm.append(np.std(terms @ np.linalg.lstsq(terms, heights_mm)[0] - heights_mm))
    return float(np.median(residuals_mm))


class SamplingCase:
    """Dice is on the input's grid; the rest is over the surface more than 2 mm from the bone."""

    def __init__(self, bone: Volume, truth: Volume, device: torch.device) -> None:
        result = reconstruct_bone(Bone(bone), CompletionModel(device))
        self.estimate_dice = compute_dice(result.estimate.missing.array_kji, truth.array_kji)
        true_surface = SurfaceLocator(extract_mask_surface(truth.crop_to_foreground()))
        assert isinstance(result.sampler, DisplacementSampler)
        self._sampler, vertices_mm = result.sampler, result.surface.vertices
        boundary_tree = build_kd_tree(
            find_boundary_voxels_mm(bone.crop(bone.grid.get_bounding_box(vertices_mm, 5)))
        )
        bone_distances_mm = boundary_tree.query(
            vertices_mm, distance_upper_bound=_MIN_BONE_DISTANCE_MM
        )[0]
        self._scored_indices = np.flatnonzero(np.isinf(bone_distances_mm))[::_VERTEX_STRIDE]
        self._errors_mm = true_surface.compute_signed_distances(vertices_mm[self._scored_indices])
        self._samples, self._true_surface = (
            result.sampler.draw_samples(SamplingSettings()),
            true_surface.mesh,
        )
        preform = create_preforms(result, result.defect_surfaces)[0]
        face, normals = preform.face
        rim_distances_mm = preform.rim.query(face.data)[0]
        indices = np.flatnonzero(
            rim_distances_mm > min(_PATCH_RADIUS_MM, rim_distances_mm.max() / 2)
        )
        indices = indices[:: len(indices) // _PATCH_COUNT + 1]
        self._patches = face.data[indices], normals[indices]
        all_vertices_mm = np.r_[vertices_mm, true_surface.mesh.vertices]
        self._truth = truth.crop(truth.grid.get_bounding_box(all_vertices_mm, 6))

    def _score_offsets(self, offsets_mm: np.ndarray) -> dict[str, float]:
        masks = (
            voxelise(self._samples.displace_surface(sample_mm), self._truth.grid)
            for sample_mm in offsets_mm
        )
        sampled_mm, sample_count = offsets_mm[:, self._scored_indices], len(offsets_mm)
        mean_error_mm = np.abs(sampled_mm - self._errors_mm).mean()
        # The unbiased estimate, so that CRPS does not depend on the sample count.
        pairwise_distance_mm = (
            np.abs(sampled_mm[:, None] - sampled_mm).mean() * sample_count / (sample_count - 1)
        )
        std_mm, errors_mm = compute_std_mm(sampled_mm), np.abs(self._errors_mm)
        return {
            "Dice": float(
                np.mean([compute_dice(mask.array_kji, self._truth.array_kji) for mask in masks])
            ),
            "distance": mean_error_mm,
            "CRPS": mean_error_mm - pairwise_distance_mm / 2,
            "within 1.645 std": float(np.mean(errors_mm < 1.645 * std_mm)),
            "Spearman": float(spearmanr(std_mm, errors_mm).statistic),
        }

    def _sample_initial_noise(self) -> np.ndarray:
        return self._sampler.sample_normalized_offsets(range(DEFAULT_SAMPLES), 0, 0)

    def score_initial_noise(self) -> dict[str, float]:
        return self._score_offsets(
            self._sample_initial_noise() * self._sampler.displacement_weights
        )

    def score_scaled_noise(self) -> dict[str, float]:
        return self._score_offsets(self._sample_initial_noise() * self._sampler.expected_std_mm)

    def score_flow(self, steps: int = DEFAULT_STEPS) -> dict[str, float]:
        samples = self._sampler.draw_samples(SamplingSettings(step_count=steps))
        roughness_mm = [
            measure_roughness_mm(surface, *self._patches)
            for surface in (self._true_surface, *samples.iterate_surfaces())
        ]
        return self._score_offsets(samples.offsets_mm) | {
            "roughness": float(np.mean(roughness_mm[1:])),
            "the bone's roughness": roughness_mm[0],
        }


def average_scores(scores: list[dict[str, float]]) -> dict[str, float]:
    return {
        name: float(np.mean([case_scores[name] for case_scores in scores])) for name in scores[0]
    }


def _plot_scores(path: Path, rows: dict[str | int, dict[str, float]]) -> None:
    figure = Figure((9, 2.6), layout="constrained")
    titles = {"Dice": "A sample's Dice", "CRPS": "CRPS, mm", "within 1.645 std": "Within 1.645 std"}
    for axes, (name, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        axes.plot(
            _PLOTTED_STEPS, [rows[steps][name] for steps in _PLOTTED_STEPS], "o-", label="flow"
        )
        for stage, style in (("start", ":"), ("spread alone", "--")):
            axes.axhline(rows[stage][name], color="grey", linestyle=style, label=stage)
        axes.set_xscale("log")
        axes.set_xticks([], minor=True)
        axes.set(title=title, xlabel="Steps", xticks=_PLOTTED_STEPS, xticklabels=_PLOTTED_STEPS)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", nargs="+", choices=SITES, default=list(SITES))
    parser.add_argument("--plot", type=Path, help="plot SkullFix's accuracy against steps here")
    options, device = parser.parse_args(), select_device()
    for site in options.sites:
        is_plotted = options.plot and site == "skullfix"
        scores: dict[str | int, list[dict[str, float]]] = {}
        for _, bone, truth in load_validation_cases(site):
            case = SamplingCase(bone, truth, device)
            scores.setdefault("start", []).append(case.score_initial_noise())
            scores.setdefault("spread alone", []).append(case.score_scaled_noise())
            for steps in _PLOTTED_STEPS if is_plotted else [DEFAULT_STEPS]:
                scores.setdefault(steps, []).append(case.score_flow(steps))
        rows = {stage: average_scores(case_scores) for stage, case_scores in scores.items()}
        for stage, row in rows.items():
            summary = ", ".join(f"{name} {value:.3f}" for name, value in row.items())
            label = f"{stage} steps" if isinstance(stage, int) else stage
            print(f"{site}, {label}: {summary}", flush=True)
        if is_plotted:
            _plot_scores(options.plot, rows)


if __name__ == "__main__":
    main()
