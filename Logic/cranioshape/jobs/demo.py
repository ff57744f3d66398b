"""The `demo` job: runs `model` and `implant` on inputs simulated from the pretrained models."""

import shutil
import tempfile
from pathlib import Path

import numpy as np

from cranioshape.atlas.mean_bone import build_mean_bone
from cranioshape.geometry.volume import Volume
from cranioshape.io.meshes import write_mesh
from cranioshape.io.volumes import write_mask
from cranioshape.jobs.implant import make_implants
from cranioshape.jobs.model import build_shape_model
from cranioshape.schema.errors import OutputError
from cranioshape.schema.requests import CreateDemoSkull, WriteDemoScans
from cranioshape.schema.results import JobResult
from cranioshape.schema.settings import AUTO_DEVICE
from cranioshape.storage.hashing import hash_file, hash_values
from cranioshape.storage.model_directory import read_stored_model
from cranioshape.storage.output_directory import check_output_directory, open_output_directory
from cranioshape.storage.record import Job, Record
from cranioshape.storage.staging import list_outputs
from cranioshape.trace.simulated_scans import simulate_scan

_SCAN_COUNT = 5


def remove_sphere(bone: Volume, centre_mm: tuple[float, float, float], radius_mm: float) -> Volume:
    points_mm = bone.get_foreground_points_mm()
    kept_kji = bone.array_kji.copy()
    kept_kji[bone.array_kji] = np.linalg.norm(points_mm - centre_mm, axis=1) > radius_mm
    return Volume(kept_kji, bone.ijk_to_mm)


def create_demo_skull() -> Volume:
    return remove_sphere(build_mean_bone("skull"), (52, 5, 40), 42)


def handle_demo_skull_request(_: CreateDemoSkull) -> Volume:
    return create_demo_skull()


def write_demo_scans(directory: Path) -> list[Path]:
    names = [f"head_{number}.ply" for number in range(1, _SCAN_COUNT + 1)]
    with open_output_directory(directory, Job.DEMO, (), names) as output:
        for seed, name in enumerate(names):
            write_mesh(output.staging_directory / name, simulate_scan(seed)[0])
        output.commit(Record(Job.DEMO))
    return [directory / name for name in names]


def write_versioned_demo_scans(request: WriteDemoScans) -> Path:
    """Return a directory that is named after the scans' content, which library versions change."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        scans = write_demo_scans(Path(temporary_directory))
        content_hash = hash_values(*map(hash_file, scans))
        directory = request.parent_directory / f"CranioShape demo {content_hash[:8]}"
        return shutil.copytree(temporary_directory, directory, dirs_exist_ok=True)


def _read_demo_hashes(output_directory: Path) -> dict[str, str]:
    """Return the scan hashes of an earlier demo's subjects. Library versions change the scans.

    Raises:
        OutputError: The directory holds a user's model, which simulated heads would corrupt.
    """
    if not check_output_directory(output_directory / "model", Job.MODEL):
        return {}
    records = read_stored_model(output_directory / "model").records
    demo_paths = {path.resolve() for path in list_outputs(output_directory / "scans")}
    hashes = set(map(hash_file, demo_paths))
    for name, record in records.items():
        if record.scan_hash not in hashes and record.path.resolve() not in demo_paths:
            raise OutputError(
                f"{output_directory / 'model'}: holds the subject '{name}', which is not one of "
                f"the demo's scans in {output_directory / 'scans'}; choose another output directory"
            )
    return {name: record.scan_hash for name, record in records.items()}


def run_demo(output_directory: Path, device: str = AUTO_DEVICE) -> JobResult:
    earlier_hashes = _read_demo_hashes(output_directory)
    with open_output_directory(output_directory / "bones", Job.DEMO) as output:
        write_mask(output.staging_directory / "skull.nrrd", create_demo_skull())
        output.commit(Record(Job.DEMO))
    scans = write_demo_scans(output_directory / "scans")
    hashes = set(map(hash_file, scans))
    outdated_names = [name for name, scan_hash in earlier_hashes.items() if scan_hash not in hashes]
    model = build_shape_model(scans, output_directory / "model", drop=outdated_names, device=device)
    implant = make_implants(
        [output_directory / "bones/skull.nrrd"], output_directory / "implant", device=device
    )
    return JobResult.merge([model, implant])
