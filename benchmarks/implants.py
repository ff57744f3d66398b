"""Accuracy, fit, time and memory of `cranioshape implant` on the validation cases."""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from benchmarks.command import run_command
from benchmarks.inspection import Inspection, inspect_implant
from cranioshape.geometry.overlap import (
    compute_boundary_dice,
    compute_dice,
    compute_hausdorff_95_mm,
)
from cranioshape.geometry.signed_distance import interpolate_volume
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.geometry.voxelising import voxelise
from cranioshape.io.meshes import read_mesh
from cranioshape.io.volumes import write_mask
from cranioshape.jobs.bone_inputs import read_bone
from training.ground_truth import SITES, load_validation_case

_TABLE_HEADERS = (
    "| Site | Dice | Boundary Dice | HD95, mm | Worst Dice | Slowest, s | Peak, GB |",
    "| Site | Solids | Penetration | Collision | Median gap | Median step | 95% step | Exit 0 |",
    "| Site | Found | Wrong | Wrong with status 0 | Good | Good with status 0 |",
)
_COVERED_WITHIN_MM, _MAX_UNCOVERED_FRACTION = 2.0, 0.15


def load_validation_cases(site: str) -> Iterator[tuple[str, Volume, Volume]]:
    """Yield each case's name, defective bone and missing bone."""
    for number in SITES[site][1]:
        yield f"{number:03}", *load_validation_case(site, number)


def measure_uncovered_fraction(directory: Path, lost: Volume) -> float:
    """Return how much of the `lost` bone lies over 2 mm from every part in `directory`."""
    points_mm = lost.crop_to_foreground().get_foreground_points_mm(5000)
    is_uncovered = np.ones(len(points_mm), bool)
    for path in directory.glob("implant*.stl"):
        part = read_mesh(path).weld_vertices()
        inside = voxelise(part, Grid.from_points(part.vertices, 0.8, 2))
        is_uncovered &= KDTree(part.vertices).query(points_mm)[0] > _COVERED_WITHIN_MM
        is_uncovered &= interpolate_volume(inside, points_mm) < 0.5
    return float(is_uncovered.mean())


def _format_status_row(
    site: str, exit_statuses: list[int], uncovered_fractions: list[float]
) -> str:
    is_found, is_passed = np.not_equal(exit_statuses, 1), np.equal(exit_statuses, 0)
    is_good = np.less_equal(uncovered_fractions, _MAX_UNCOVERED_FRACTION)
    is_wrong = is_found & ~is_good
    counts = [
        str(mask.sum()) for mask in (is_wrong, is_wrong & is_passed, is_good, is_good & is_passed)
    ]
    return f"| {site} | {is_found.sum()} of {len(exit_statuses)} | {' | '.join(counts)} |"


def _format_part_row(site: str, inspections: list[Inspection], exit_statuses: list[int]) -> str:
    gaps_mm = [inspection.gap_mm for inspection in inspections]
    return (
        f"| {site} | {sum(inspection.is_solid for inspection in inspections)} "
        f"of {len(exit_statuses)} "
        f"| {max(inspection.penetration_mm for inspection in inspections):.2f} "
        f"| {max(inspection.collision_mm for inspection in inspections):.2f} "
        f"| {min(gaps_mm):.2f}-{max(gaps_mm):.2f} "
        f"| {max(np.median(inspection.steps_mm) for inspection in inspections):.2f} "
        f"| {max(np.quantile(inspection.steps_mm, 0.95) for inspection in inspections):.2f} "
        f"| {exit_statuses.count(0)} |"
    )


def _score_site(site: str, output_directory: Path) -> tuple[str, str, str]:
    """Return the site's rows for the estimate, the part and the exit status."""
    names, rows, inspections, exit_statuses, uncovered_fractions = [], [], [], [], []
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, bone, truth in load_validation_cases(site):
        write_mask(output_directory / f"{name}.nrrd", bone)
        measurement = run_command(
            "implant", output_directory / f"{name}.nrrd", "--out", output_directory
        )
        scores = [0.0, 0.0, np.inf]
        if measurement.exit_status != 1:
            predicted = read_bone(output_directory / name / "missing_bone.nrrd").mask
            scores = [
                compute_dice(predicted.array_kji, truth.array_kji),
                compute_boundary_dice(predicted, truth, bone),
                compute_hausdorff_95_mm(predicted, truth),
            ]
            insertion = json.loads((output_directory / name / "report.json").read_text())[
                "implants"
            ][0]["insertion"]
            inspections.append(
                inspect_implant(
                    output_directory / name / "implant.stl",
                    insertion["outward_direction_lps"],
                    bone,
                    truth,
                )
            )
        names.append(name)
        uncovered_fractions.append(measure_uncovered_fraction(output_directory / name, truth))
        exit_statuses.append(measurement.exit_status)
        rows.append([*scores, measurement.seconds, measurement.peak_gb])
        print(site, name, np.round(rows[-1], 3), file=sys.stderr, flush=True)
    table = np.array(rows)
    mean, worst_index = table.mean(0), table[:, 0].argmin()
    estimate_row = (
        f"| {site} | {mean[0]:.3f} | {mean[1]:.3f} | {mean[2]:.2f} "
        f"| {table[worst_index, 0]:.3f} ({names[worst_index]}) "
        f"| {table[:, 3].max():.1f} | {table[:, 4].max():.1f} |"
    )
    return (
        estimate_row,
        _format_part_row(site, inspections, exit_statuses),
        _format_status_row(site, exit_statuses, uncovered_fractions),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", nargs="+", choices=SITES, default=list(SITES))
    parser.add_argument("--out", type=Path, help="keep the results here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        rows = [
            _score_site(site, (options.out or Path(temporary_directory)) / site)
            for site in options.sites
        ]
    for header, column in zip(_TABLE_HEADERS, zip(*rows, strict=True), strict=True):
        print(header, *column, "", sep="\n")


if __name__ == "__main__":
    main()
