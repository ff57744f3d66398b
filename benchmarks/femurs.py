"""`cranioshape model --template` on femurs, against the landmarks of five raters."""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.command import run_command
from cranioshape.io.landmarks import read_landmarks, write_landmarks
from cranioshape.io.tables import read_records
from training.data_files import get_data_directory


def read_annotations(directory: Path) -> dict[str, dict[str, list[list[float]]]]:
    """Return all raters' landmark positions, by femur and landmark."""
    annotations: dict[str, dict[str, list[list[float]]]] = defaultdict(lambda: defaultdict(list))
    for row in read_records(directory / "landmarks.csv"):
        point_mm = [float(row[axis]) for axis in "xyz"]
        annotations[f"{row['subject']}_{row['side']}"][row["landmark"]].append(point_mm)
    return annotations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--template", default="z001_L")
    options, command_options = parser.parse_known_args()
    femur_directory = get_data_directory() / "femur"
    annotations = read_annotations(femur_directory)
    consensus = {
        name: {label: np.median(points_mm, 0) for label, points_mm in landmarks.items()}
        for name, landmarks in annotations.items()
    }
    with tempfile.TemporaryDirectory() as temporary_directory:
        landmarks_path = Path(temporary_directory, "template.mrk.json")
        output_directory = Path(temporary_directory, "out")
        write_landmarks(landmarks_path, consensus[options.template])
        template_options = (
            "--template",
            femur_directory / f"{options.template}.ply",
            "--template-landmarks",
            landmarks_path,
        )
        measurement = run_command(
            "model",
            femur_directory,
            "--out",
            output_directory,
            "--mirror",
            *template_options,
            *command_options,
        )
        rows = [
            row
            for row in read_records(output_directory / "subjects.csv")
            if row["name"] != options.template
        ]
        predicted_errors_mm = []
        rater_errors_mm: list[np.floating] = []
        for name in (row["name"] for row in rows):
            for label, point_mm in read_landmarks(
                output_directory / f"landmarks/{name}.mrk.json"
            ).items():
                predicted_errors_mm.append(np.linalg.norm(point_mm - consensus[name][label]))
                rater_errors_mm.extend(
                    np.linalg.norm(annotations[name][label] - consensus[name][label], axis=1)
                )
    print(
        f"carried landmarks {np.mean(predicted_errors_mm):.2f} mm, "
        f"a single pick {np.mean(rater_errors_mm):.2f} mm, "
        f"fit error {np.mean([float(row['fit_error_mm']) for row in rows]):.3f} mm, "
        f"exit status {measurement.exit_status}, "
        f"{measurement.seconds:.0f} s, {measurement.peak_gb:.1f} GB"
    )


if __name__ == "__main__":
    main()
