"""Accuracy of the classifier and of the percentile, through `model`, `export` and `score`.

The heads are those of heads/infant_samples.npz, on which nothing was designed or tuned.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cranioshape import build_shape_model, export_shape_model, rebuild_shape_model
from cranioshape.covariates.schema import parse_covariates
from cranioshape.geometry.mesh import Mesh
from cranioshape.io.meshes import write_mesh
from cranioshape.io.tables import read_records, write_table
from cranioshape.jobs.shape_stages import analyze_scans
from cranioshape.shape_model.classifier import NO_GROUP
from cranioshape.shape_model.scan_result import ScanResult
from cranioshape.shape_model.scoring import score_analyses
from cranioshape.storage.fits import FitStore
from cranioshape.storage.model_directory import read_stored_model
from cranioshape.storage.reference import read_reference
from training.data_files import get_data_directory

CLASSES = ("control", "coronal", "metopic", "sagittal")


def get_class(name: str) -> str:
    return name.partition("_")[0]


def write_heads(directory: Path, count: int) -> None:
    """Write the first `count` heads of each class as CLASS_NN.ply."""
    directory.mkdir(parents=True, exist_ok=True)
    with np.load(get_data_directory() / "heads/infant_samples.npz") as arrays:
        for label in CLASSES:
            mean_mm, modes_mm = arrays[f"{label}_mean"], arrays[f"{label}_modes"].astype(np.float32)
            for index, scores in enumerate(arrays[f"{label}_scores"][:count]):
                head_mm = Mesh(mean_mm + np.tensordot(scores, modes_mm, 1), arrays["triangles"])
                write_mesh(directory / f"{label}_{index:02}.ply", head_mm)


def print_results(title: str, results: Sequence[ScanResult]) -> None:
    classes = np.array([get_class(result.name) for result in results])
    predicted = np.array([r.prediction.predicted_group if r.prediction else "" for r in results])
    percentiles = np.array(
        [r.deviation.percentiles[0] for r in results if r.deviation and r.deviation.percentiles]
    )
    medians = (f"{label} {np.median(percentiles[classes == label]):.0f}" for label in CLASSES)
    print(
        f"{title}: {(predicted == classes).sum()} of {len(results)} right, "
        f"{(predicted == NO_GROUP).sum()} like no group; median percentile {', '.join(medians)}; "
        f"{np.mean(percentiles[classes == 'control'] >= 90):.0%} of controls at 90 or more",
        flush=True,
    )


def measure_split(directory: Path, training_names: Sequence[str]) -> None:
    """Build a model from the stored fits of `training_names`, and score all other fits."""
    stored = read_stored_model(directory / "all")
    records = {n: record for n, record in stored.records.items() if n not in training_names}
    table = directory / "groups.csv"
    write_table(table, [{"scan": name, "group": get_class(name)} for name in training_names])
    with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
        model, export = Path(temporary_directory, "model"), Path(temporary_directory, "export")
        rebuild_shape_model(
            directory / "all", model, covariates=table, reference="control", drop=records
        )
        export_shape_model(model, export)
        rows = read_records(model / "classification.csv")
        print(f"Cross-validated: {np.mean([float(row['accuracy']) for row in rows]):.1%}")
        analyses = list(analyze_scans(records, parse_covariates(records, {}), stored.study))
        usable = [analysis for analysis in analyses if analysis.is_usable]
        print(f"Flagged: {len(analyses) - len(usable)} of {len(analyses)}")
        for path in (model, export):
            results = score_analyses(usable, FitStore(records), read_reference(path))
            print_results(path.name, list(results.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heads", type=int, default=50, help="of each class")
    parser.add_argument("--training", type=int, nargs="+", default=[10, 40], help="of each class")
    parser.add_argument("--splits", type=int, default=5, help="of the heads, for each size")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep and reuse the fits here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, head_count = options.keep or Path(temporary_directory), options.heads
        if not (directory / "all/report.html").exists():
            write_heads(directory / "scans", head_count)
            build_shape_model([directory / "scans"], directory / "all")
        for count in options.training:
            for split in range(options.splits):
                indices = (np.arange(count) + split * head_count // options.splits) % head_count
                print(f"{count} heads of each class, from head {indices[0]}")
                measure_split(directory, [f"{c}_{i:02}" for c in CLASSES for i in indices])


if __name__ == "__main__":
    main()
