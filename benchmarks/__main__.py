"""Time every feature through every interface, beside the peers, and print the tables."""

import argparse
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks.command import Measurement, run_command, run_python
from benchmarks.inputs import BenchmarkInputs
from benchmarks.paper_sampler import time_samplers
from cranioshape.runtime.device import select_device
from training.data_files import get_data_directory

ROOT = Path(__file__).parents[1]
Rows = Iterator[tuple[object, ...]]


def _measure_nrrd_copy(volume_path: Path, output_directory: Path) -> Measurement:
    statement = "nrrd.write(sys.argv[2], *nrrd.read(sys.argv[1]), compression_level=1)"
    return run_python(
        "-c", f"import sys, torch, nrrd; {statement}", volume_path, output_directory / "copy.nrrd"
    )


def _require_success(measurement: Measurement) -> Measurement:
    if measurement.exit_status not in (0, 3):
        raise RuntimeError(
            f"A timed run exited with status {measurement.exit_status} (expected 0 or 3)."
        )
    return measurement


def _measure_median(run: Callable[[Path], Measurement], repeat_count: int = 1) -> Measurement:
    """Return the median of `repeat_count` runs, each in an empty output directory."""
    measurements = []
    for _ in range(repeat_count):
        with tempfile.TemporaryDirectory() as output_directory:
            measurements.append(_require_success(run(Path(output_directory))))
    return sorted(measurements, key=lambda measurement: measurement.seconds)[repeat_count // 2]


def _measure_job(*arguments: object, repeat_count: int = 1) -> Measurement:
    return _measure_median(
        lambda output_directory: run_command(*arguments, "--out", output_directory), repeat_count
    )


def _format_cells(measurement: Measurement) -> tuple[str, str]:
    return f"{measurement.seconds:.3g}", f"{measurement.peak_gb:.1f}"


def benchmark_peers(inputs: BenchmarkInputs, device: torch.device) -> Rows:
    from benchmarks.meshmonk_peer import time_registration

    yield "Work", "Ours, s", "Peak, GB", "Peer", "Its time, s", "Ours over its"

    def format_row(label: str, ours: Measurement, peer: str, peer_s: float) -> tuple[object, ...]:
        return label, *_format_cells(ours), peer, f"{peer_s:.3g}", f"{ours.seconds / peer_s:.2g}"

    cohorts = {
        "12 scans": sorted((inputs.cohort_directory / "scans").iterdir()),
        "12 hard simulated scans": inputs.get_scan_paths(112)[100:],  # never used for tuning
    }
    for description, scans in cohorts.items():
        with tempfile.TemporaryDirectory() as output_directory:
            ours = _require_success(run_command("model", *scans, "--out", output_directory))
            # Our fits give MeshMonk each head's pose and size.
            peer_s = sum(
                time_registration(path, Path(output_directory, "fitted", path.name))[1]
                for path in scans
            )
        yield format_row(f"`model`, {description}", ours, "MeshMonk's registration alone", peer_s)
    skulls = {
        "as published": inputs.published_skull_path,
        "in bytes": inputs.get_bone_path("skullfix", 76),
    }
    for description, skull in skulls.items():
        baseline = _measure_median(partial(_measure_nrrd_copy, skull), 3)
        ours = _measure_job("implant", skull, repeat_count=3)
        yield format_row(
            f"`implant`, a skull {description}",
            ours,
            "Import torch, read and write",
            baseline.seconds,
        )
    ours_s, paper_s = time_samplers(inputs.published_skull_path, device)
    peer = "MedPCFM's configuration"
    yield "One sample", f"{ours_s:.2g}", "", peer, f"{paper_s:.3g}", f"1/{paper_s / ours_s:.0f}"


def benchmark_features(inputs: BenchmarkInputs) -> Rows:
    def time_job(label: str, *arguments: object) -> tuple[str, ...]:
        return label, *_format_cells(_measure_job(*arguments))

    yield "Work", "Seconds", "Peak, GB"
    yield "`--help`", *_format_cells(_measure_median(lambda _: run_command("--help"), 5))
    yield time_job("`demo`", "demo")
    scans = sorted((inputs.cohort_directory / "scans").iterdir())
    yield time_job("`model`, one scan of 50,000 triangles", "model", scans[0])
    for file_type in ("ply", "obj", "stl", "stl_ascii"):
        label = f"`model`, one of 2 million, {file_type.upper().replace('_ASCII', ' as text')}"
        yield time_job(label, "model", inputs.get_dense_scan_path(file_type))
    with tempfile.TemporaryDirectory() as model_directory:
        measurement = _require_success(run_command("model", *scans[:6], "--out", model_directory))
        yield "`model`, 6 scans", *_format_cells(measurement)
        yield time_job("`rebuild` of those", "rebuild", model_directory)
        table = Path(model_directory, "groups.txt")
        rows = [f"{scan.name},{index % 2}" for index, scan in enumerate(scans)]
        table.write_text("\n".join(["scan,group", *rows]))
        label = "The same with a group test"
        yield time_job(label, "rebuild", model_directory, "--covariates", table)
        yield time_job("`score`, one scan", "score", model_directory, scans[-1])
    yield time_job("`model --adapt`, 6 scans", "model", *scans[:6], "--adapt")
    femurs = sorted((get_data_directory() / "femur").glob("*.ply"))[:6]
    options: tuple[object, ...] = ("--template", femurs[0], "--mirror")
    yield time_job("`model --template`, 6 femurs", "model", *femurs, *options)
    yield time_job("`implant`, a mandible", "implant", inputs.get_bone_path("lateral", 27))
    options = ("--thickness", 4, "--drainage", 2, "--mould")
    skull = inputs.get_bone_path("bilateral", 78)
    yield time_job("`implant`, a skull with drainage and a mould", "implant", skull, *options)
    yield time_job("`implant`, a skull of 2.6 million triangles", "implant", inputs.skull_mesh_path)
    skull = get_data_directory() / "skulls/complete/075.nrrd"
    options = ("--remove", get_data_directory() / "skulls/implant/random/075.nrrd", "--margin", 3)
    yield time_job("`implant --remove`, a skull", "implant", skull, *options)
    yield time_job("The same with `--guide`", "implant", skull, *options, "--guide")
    options = ("--edge", "rebate", "--auto-screws", "--label", "CASE-1")
    label = "`implant`, a skull with a rebate, screws and a label"
    yield time_job(label, "implant", inputs.get_bone_path("skullfix", 76), *options)
    yield time_job("`segment`, a CT of 1 mm", "segment", get_data_directory() / "ct/head.nrrd")


def benchmark_interfaces(inputs: BenchmarkInputs) -> Rows:
    yield "Through", "6 scans, s", "Peak, GB", "A skull, s", "Peak, GB"
    jobs = {
        "model": sorted((inputs.cohort_directory / "scans").iterdir())[:6],
        "implant": [inputs.published_skull_path],
    }
    functions = {"model": "build_shape_model", "implant": "make_implants"}

    def run_api(job: str, output_directory: Path) -> Measurement:
        statement = (
            f"import sys, cranioshape; cranioshape.{functions[job]}(sys.argv[2:], sys.argv[1])"
        )
        return run_python("-c", statement, output_directory, *jobs[job])

    def run_batch_script(job: str, output_directory: Path) -> Measurement:
        (script,) = ROOT.glob(f"*/Resources/Batch/batch_{job}.py")
        host_arguments = ("-m", "slicer_host", "--no-main-window", "--python-script", script, "--")
        environment = os.environ | {"PYTHONPATH": str(ROOT / "Testing/support")}
        return run_python(*host_arguments, *jobs[job], "--out", output_directory, env=environment)

    interfaces = {
        "The command": lambda job, output_directory: run_command(
            job, *jobs[job], "--out", output_directory
        ),
        "A Python script": run_api,
        "A batch script, with the test host's start": run_batch_script,
    }
    for name, run_interface in interfaces.items():
        measurements = [_measure_median(partial(run_interface, job)) for job in jobs]
        yield name, *_format_cells(measurements[0]), *_format_cells(measurements[1])


def benchmark_modules(inputs: BenchmarkInputs) -> Rows:
    yield "In the modules", "Seconds"
    results_path, scans = inputs.directory / "modules.json", inputs.cohort_directory / "scans"
    measurement = _require_success(
        run_python("-m", "benchmarks.modules", results_path, inputs.published_skull_path, scans)
    )
    for label, seconds in json.loads(results_path.read_text()).items():
        yield label, f"{seconds:.2g}"
    yield "Peak of the host and its worker, GB", f"{measurement.peak_gb:.1f}"


def benchmark_scaling(inputs: BenchmarkInputs) -> Rows:
    yield "Work", "Usual size", "Seconds", "Peak, GB", "Ten times that", "Seconds", "Peak, GB"
    skull = inputs.published_skull_path
    jobs: list[tuple[str, int, Callable[[int], list[object]]]] = [
        ("Samples", 8, lambda count: ["implant", skull, "--samples", count]),
        ("DICOM slices", 100, lambda count: ["implant", inputs.get_dicom_directory(count)]),
        ("Skulls in a batch", 5, lambda count: ["implant", *inputs.get_skull_paths(count)]),
        ("Hard simulated scans", 100, lambda count: ["model", *inputs.get_scan_paths(count)]),
    ]
    for label, typical_size, arguments in jobs:
        small, large = (
            _measure_job(*arguments(size)) for size in (typical_size, 10 * typical_size)
        )
        yield label, typical_size, *_format_cells(small), 10 * typical_size, *_format_cells(large)


def main() -> None:
    tables: dict[str, Callable[[BenchmarkInputs], Rows]] = {
        "peers": partial(benchmark_peers, device=select_device()),
        "features": benchmark_features,
        "interfaces": benchmark_interfaces,
        "modules": benchmark_modules,
        "scale": benchmark_scaling,
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=tables, default=list(tables))
    parser.add_argument(
        "--inputs", type=Path, metavar="DIR", help="cache the generated inputs here"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        inputs = BenchmarkInputs(options.inputs or Path(temporary_directory))
        inputs.directory.mkdir(parents=True, exist_ok=True)
        for name in options.only:
            for index, row in enumerate(tables[name](inputs)):
                print("|", " | ".join(map(str, row)), "|", flush=True)
                if not index:
                    print("|---" * len(row) + "|")
            print()


if __name__ == "__main__":
    main()
