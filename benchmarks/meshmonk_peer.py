"""MeshMonk on the scans of `benchmarks.heads`, from our pose and from the true one."""

import argparse
import tempfile
import time
from pathlib import Path

import meshmonk
import numpy as np

from benchmarks.heads import (
    MAX_CORRESPONDENCE_ERROR_MM,
    print_scores,
    read_cohort_mm,
    simulate_cohort,
)
from cranioshape import Analysis
from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.transforms import fit_similarity
from cranioshape.jobs.fitting import load_fitter
from cranioshape.runtime.device import select_device
from cranioshape.schema.settings import DEFAULT_BACKBONE
from cranioshape.shape_model.study import Study
from cranioshape.trace.fit import Fitter
from cranioshape.trace.head_template import load_head_template
from training.data_files import get_data_directory
from training.ground_truth import read_mesh_mm, score_fits


def _register_template(template: Mesh, scan: Mesh) -> Mesh:
    floating, target = (
        np.c_[mesh.vertices, mesh.vertex_normals].astype(np.float32) for mesh in (template, scan)
    )
    result = meshmonk.pyramid_register(
        floating_features=floating,
        target_features=target,
        floating_faces=template.triangles.astype(np.int32),
        target_faces=scan.triangles.astype(np.int32),
        correspondences_symmetric=False,
    )
    return template.with_vertices(np.asarray(result.aligned_vertices, float))


def time_registration(scan_path: Path, head_path: Path) -> tuple[Mesh, float]:
    """Return the fit and its seconds, given the pose and size of a head in our topology."""
    template = load_head_template().mesh_mm
    posed = template.apply_transform(
        fit_similarity(template.vertices, read_mesh_mm(head_path).vertices)
    )
    scan_mm, started_s = read_mesh_mm(scan_path), time.perf_counter()
    return _register_template(posed, scan_mm), time.perf_counter() - started_s


def _find_true_poses(truths_mm: list[Mesh], fitter: Fitter) -> list[np.ndarray]:
    """Return each similarity from the template to `truths_mm`, from their own correspondence."""
    first = truths_mm[0]
    aligned = (t.apply_transform(fit_similarity(t.vertices, first.vertices)) for t in truths_mm)
    mean = first.with_vertices(np.mean([each.vertices for each in aligned], 0))
    to_mean = fit_similarity(fitter.template.mesh_mm.vertices, fitter.fit_scan(mean).vertices)
    return [fit_similarity(mean.vertices, truth.vertices) @ to_mean for truth in truths_mm]


def _print_row(label: str, fits: list[Mesh], truths_mm: list[Mesh]) -> None:
    scores = score_fits(fits, truths_mm)
    summary = {name: float(values.mean()) for name, values in scores.items()}
    summary["median_surface_mm"] = float(np.median(scores["surface_mm"]))
    summary["lost"] = int((scores["correspondence_mm"] > MAX_CORRESPONDENCE_ERROR_MM).sum())
    print_scores(label, summary)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulated", type=int, metavar="N", help="N simulated scans")
    parser.add_argument("--data", choices=["cohort", "syndromic"], default="cohort")
    parser.add_argument("--template", type=Path, metavar="MESH", help="a head, for MeshMonk")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        scans_mm, truths_mm = read_cohort_mm(
            simulate_cohort(Path(temporary_directory), options.simulated)
            if options.simulated
            else get_data_directory() / "heads" / options.data
        )
    fitter = load_fitter(Study(load_head_template(), DEFAULT_BACKBONE, Analysis()), select_device())
    ours = template = fitter.template.mesh_mm
    if options.template:
        template = read_mesh_mm(options.template)
        to_ours = fit_similarity(fitter.fit_scan(template).vertices, ours.vertices)
        template = template.apply_transform(to_ours)
    fits = [fitter.fit_scan(scan).to_mesh(fitter.template) for scan in scans_mm]
    _print_row("CranioShape", fits, truths_mm)
    # The true pose is fitted to the ground truth's vertices, so it reveals part of the answer.
    for label, poses in (
        ("our pose", [fit_similarity(ours.vertices, fit.vertices) for fit in fits]),
        ("the true pose", _find_true_poses(truths_mm, fitter)),
    ):
        peer_fits = list(map(_register_template, map(template.apply_transform, poses), scans_mm))
        _print_row(f"MeshMonk from {label}", peer_fits, truths_mm)


if __name__ == "__main__":
    main()
