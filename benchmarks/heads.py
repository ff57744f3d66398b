"""Accuracy and time of `cranioshape model` on scans with a ground-truth head."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.command import run_command
from cranioshape.geometry.closest_points import SurfaceLocator
from cranioshape.geometry.mesh import Mesh
from cranioshape.io.meshes import read_mesh, write_mesh
from cranioshape.io.tables import read_records
from cranioshape.schema.measures import MEASURES
from cranioshape.schema.settings import BACKBONES, DEFAULT_BACKBONE
from cranioshape.shape_model.measures import measure_head
from cranioshape.trace.head_template import load_head_template
from cranioshape.trace.simulated_scans import simulate_scan
from training.data_files import get_data_directory
from training.ground_truth import COVERAGE_DISTANCE_MM, read_mesh_mm, score_fits

MAX_CORRESPONDENCE_ERROR_MM = 10.0
# A scan is bare if it shows this fraction of the true head: no wig, thick cap or missing side.
_MIN_BARE_FRACTION = 0.75


def score_output_directory(output_directory: Path, cohort_directory: Path) -> dict[str, float]:
    """Score one run: the means are over the scans in the model, the counts over all."""
    rows = read_records(output_directory / "subjects.csv")
    fitted_rows = [row for row in rows if (output_directory / f"fitted/{row['name']}.ply").exists()]
    fit_paths, truth_paths, scan_paths = (
        [directory / f"{row['name']}.ply" for row in fitted_rows]
        for directory in (
            output_directory / "fitted",
            cohort_directory / "truth",
            cohort_directory / "scans",
        )
    )
    scores = score_fits(map(read_mesh_mm, fit_paths), map(read_mesh_mm, truth_paths))
    used_mask = np.array([row["used"] == "yes" for row in fitted_rows])
    to_scan_mm, visible_fractions = [], []
    for fit_path, truth_path, scan_path, is_used in zip(
        fit_paths, truth_paths, scan_paths, used_mask, strict=True
    ):
        surface = SurfaceLocator(read_mesh_mm(scan_path))
        to_scan_mm += (
            [surface.find_closest(read_mesh_mm(fit_path).vertices).distances] if is_used else []
        )
        distances_mm = surface.find_closest(read_mesh_mm(truth_path).vertices[::10]).distances
        visible_fractions.append(np.mean(distances_mm < COVERAGE_DISTANCE_MM))
    is_failed = scores["correspondence_mm"] > MAX_CORRESPONDENCE_ERROR_MM
    is_bare = np.array(visible_fractions) >= _MIN_BARE_FRACTION
    return {name: float(values[used_mask].mean()) for name, values in scores.items()} | {
        "p2f_mm": np.array(to_scan_mm)[:, load_head_template().control_indices].mean(),
        "s2s_mm": np.mean(to_scan_mm),
        "flagged": len(rows) - int(used_mask.sum()),
        "lost": int(is_failed.sum()) + len(rows) - len(fitted_rows),
        "bare": int(is_bare.sum()),
        "bare_flagged": int((is_bare & ~used_mask).sum()),
        "bare_lost": int((is_bare & is_failed).sum()),
        "median_surface_mm": float(np.median(scores["surface_mm"])),
        "lost_unflagged": int((is_failed & used_mask).sum()),
    }


def compute_measure_errors(output_directory: Path, cohort_directory: Path) -> dict[str, float]:
    """Return each measure's median error, for truths in the template's own topology."""
    errors: dict[str, list[float]] = {name: [] for name in MEASURES}
    for row in read_records(output_directory / "subjects.csv"):
        truth = read_mesh(cohort_directory / f"truth/{row['name']}.ply")
        for name, value in measure_head(truth, np.ones(len(truth.vertices), bool)).values.items():
            errors[name] += [abs(float(row[name]) - value)] if row[name] else []
    return {f"{name}_error": float(np.median(values)) for name, values in errors.items()}


def simulate_cohort(directory: Path, scan_count: int) -> Path:
    """Write `scan_count` scans at full augmentation strength, in the cohort's layout."""
    for subdirectory in ("scans", "truth"):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
    for seed in range(scan_count):
        if (directory / f"truth/{seed:03}.ply").exists():
            continue
        scan, truth = simulate_scan(1000 + seed, augmentation_strength=1)
        write_mesh(directory / f"scans/{seed:03}.ply", scan)
        write_mesh(directory / f"truth/{seed:03}.ply", truth)
    return directory


def read_cohort_mm(directory: Path) -> tuple[list[Mesh], list[Mesh]]:
    """Return the scans in `directory`, and their clean heads."""
    scans_mm, truths_mm = (
        [read_mesh_mm(path) for path in sorted((directory / name).iterdir())]
        for name in ("scans", "truth")
    )
    return scans_mm, truths_mm


def print_scores(label: str, scores: dict[str, float]) -> None:
    print(
        f"{label}:", ", ".join(f"{name} {value:.3g}" for name, value in scores.items()), flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to the command.")
    parser.add_argument("--backbones", nargs="+", choices=BACKBONES, default=[DEFAULT_BACKBONE])
    parser.add_argument(
        "--simulated", type=int, metavar="N", help="N simulated scans, not the cohort"
    )
    parser.add_argument("--data", choices=["cohort", "syndromic"], default="cohort")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep scans and results here")
    options, command_options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = options.keep or Path(temporary_directory)
        cohort_directory = (
            simulate_cohort(directory, options.simulated)
            if options.simulated
            else get_data_directory() / "heads" / options.data
        )
        for backbone in options.backbones:
            output_directory = directory / backbone
            measurement = run_command(
                "model",
                cohort_directory / "scans",
                "--out",
                output_directory,
                "--backbone",
                backbone,
                *command_options,
            )
            scores = score_output_directory(output_directory, cohort_directory) | (
                compute_measure_errors(output_directory, cohort_directory)
                if options.simulated
                else {}
            )
            scores["seconds_a_scan"] = measurement.seconds / len(
                list((cohort_directory / "scans").iterdir())
            )
            print_scores(backbone, scores | {"peak_gb": measurement.peak_gb})


if __name__ == "__main__":
    main()
