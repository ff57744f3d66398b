"""The ground truth that the product and the papers' methods are scored against."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from cranioshape.geometry.closest_points import SurfaceLocator
from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Volume
from cranioshape.io.meshes import read_mesh
from cranioshape.jobs.bone_inputs import read_bone
from training.data_files import VALIDATION_NUMBERS, get_data_directory

COVERAGE_DISTANCE_MM = 3.0
SKULLBREAK_SITES = ("skullfix", "parietotemporal", "bilateral", "frontoorbital", "random")
SITES: dict[str, tuple[str, Sequence[int]]] = {
    **dict.fromkeys(
        (
            *SKULLBREAK_SITES,
            "suboccipital",
            "retrosigmoid",
            "brows",
            "sphenoorbital",
            "hemicraniectomy",
        ),
        ("skulls", VALIDATION_NUMBERS["skull"]),
    ),
    # The other scans end above the cheek.
    "zygoma": ("skulls", (70, 75, 76, 78, 79)),
    **dict.fromkeys(("central", "lateral"), ("mandibles", VALIDATION_NUMBERS["mandible"])),
}


def load_validation_case(site: str, number: int) -> tuple[Volume, Volume]:
    """Return the defective bone and the missing bone."""
    directory = get_data_directory() / SITES[site][0]
    complete = read_bone(directory / f"complete/{number:03}.nrrd").mask
    missing = read_bone(directory / f"implant/{site}/{number:03}.nrrd").mask
    return Volume(complete.array_kji & ~missing.array_kji, complete.ijk_to_mm), missing


def read_mesh_mm(path: Path) -> Mesh:
    """Read a mesh in millimetres. One that is less than five units across is in metres."""
    mesh = read_mesh(path)
    return (
        mesh.apply_transform(build_affine(1000 * np.eye(3)))
        if np.ptp(mesh.vertices, axis=0).max() < 5
        else mesh
    )


def score_fits(fits_mm: Iterable[Mesh], truths_mm: Iterable[Mesh]) -> dict[str, np.ndarray]:
    """Return each scan's area-weighted errors. All of `truths_mm` have one topology."""
    surface_errors_mm, coverage, mapped_points_mm, weights = [], [], [], []
    reference = None
    for fit, truth in zip(fits_mm, truths_mm, strict=True):
        surface, reference = SurfaceLocator(truth), reference or truth
        closest = surface.find_closest(fit.vertices, candidate_count=8)
        # Vertices beyond the ground truth's boundary are not scored.
        is_scored = surface.interpolate(truth.is_boundary_vertex * 1.0, closest) < 0.999
        areas = fit.vertex_areas * (is_scored + 1e-9) + 1e-20
        surface_errors_mm.append(np.average(closest.distances, weights=areas))
        mapped_points_mm.append(surface.interpolate(reference.vertices, closest))
        weights.append(areas)
        is_covered = (
            SurfaceLocator(fit).find_closest(truth.vertices, 2).distances < COVERAGE_DISTANCE_MM
        )
        coverage.append(np.average(is_covered, weights=truth.vertex_areas))
    deviations_mm = np.linalg.norm(
        np.array(mapped_points_mm) - np.median(mapped_points_mm, 0), axis=-1
    )
    return {
        "surface_mm": np.array(surface_errors_mm),
        "correspondence_mm": np.average(deviations_mm, 1, np.array(weights)),
        "coverage": np.array(coverage),
    }
