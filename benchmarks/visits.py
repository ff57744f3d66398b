"""The error of `change_mm` on simulated operations, through fits of simulated raw scans."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation
from scipy.special import expit

from cranioshape import measure_scans
from cranioshape.geometry.closest_points import SurfaceLocator
from cranioshape.geometry.mesh import Mesh, compute_norms, normalize_vectors
from cranioshape.geometry.transforms import build_affine, fit_similarity, transform_points
from cranioshape.io.meshes import read_mesh, read_point_arrays, write_mesh
from cranioshape.trace.head_template import load_head_template
from cranioshape.trace.simulated_scans import simulate_scan

type Operation = Callable[[np.ndarray], np.ndarray]
"""Maps (N, 3) points in the template's frame to their displacements in mm."""

_AGES_MONTHS, _GROWTH_RATIO = (6, 12), 1.06
_INFANT_SCALE = 0.9
"""Of the template, which makes the circumference plausible for `_AGES_MONTHS`."""
_UNCHANGED_LIMIT_MM, _PEAK_FRACTION = 0.1, 0.9


def _advance_forehead(points_mm: np.ndarray) -> np.ndarray:
    _, y, z = points_mm.T
    return np.outer(expit((-y - 35) / 6) * expit((z - 5) / 3), (0, -11.5, 0))


def _bulge_forehead(points_mm: np.ndarray) -> np.ndarray:
    weights = np.exp(-((compute_norms(points_mm - (0, -75, 30)) / 35) ** 2) / 2)
    return np.outer(weights, (0, -11.5, 0))


def _expand_half_vault(points_mm: np.ndarray) -> np.ndarray:
    x, _, z = points_mm.T
    return (10 * expit(x / 5) * expit((z - 12) / 4))[:, None] * normalize_vectors(points_mm)


def _distract_posterior_vault(points_mm: np.ndarray) -> np.ndarray:
    _, y, z = points_mm.T
    return np.outer(expit((y - 22) / 4) * expit((z + 25) / 5), (0, 25, 0))


def _advance_midface(points_mm: np.ndarray) -> np.ndarray:
    _, y, z = points_mm.T
    return np.outer(expit((-y - 40) / 5) * expit(-z / 3) * expit((z + 60) / 4), (0, -12, 0))


OPERATIONS: dict[str, Operation] = {
    "forehead": _advance_forehead,
    "smooth_forehead": _bulge_forehead,
    "half_vault": _expand_half_vault,
    "posterior": _distract_posterior_vault,
    "midface": _advance_midface,
}


def simulate_visits(
    seed: int, operation: Operation, growth_ratio: float
) -> tuple[Mesh, Mesh, Mesh]:
    """Return two raw scans of one head, and the grown head without the operation.

    The scans have independent holes, noise and poses. The third mesh is posed as the second.
    """
    template_mm, rng = load_head_template().mesh_mm.vertices, np.random.default_rng(seed)
    scan, head = simulate_scan(seed)
    to_frame = fit_similarity(head.vertices, template_mm)
    scan, head = (mesh.apply_transform(to_frame) for mesh in (scan, head))
    visits = []
    for is_later in (False, True):
        holes = KDTree(template_mm[rng.choice(len(template_mm), 4)])
        visit = scan.select_triangles(holes.query(scan.triangle_centres)[0] > 8)
        scale = _INFANT_SCALE * (growth_ratio if is_later else 1)
        vertices_mm = visit.vertices + is_later * operation(visit.vertices) / scale
        vertices_mm += rng.normal(0, 0.1, vertices_mm.shape)
        pose = build_affine(scale * Rotation.random(None, rng).as_matrix(), rng.normal(0, 99, 3))
        visits.append(visit.with_vertices(transform_points(pose, vertices_mm)))
    return visits[0], visits[1], head.apply_transform(pose)


def compute_errors_mm(
    output_directory: Path, map_name: str, unoperated: Mesh
) -> tuple[float, float, float, float]:
    """Return the true and the measured change at the peak, and two errors where nothing moved.

    Those are the median and the 95th percentile of the magnitude.
    """
    fit = read_mesh(output_directory / "fitted/later.ply")
    change_mm = read_point_arrays(output_directory / "maps/later.vtp")[map_name]
    expected_mm = -SurfaceLocator(unoperated).compute_signed_distances(fit.vertices)
    is_known = np.isfinite(change_mm)
    is_peak = is_known & (expected_mm > _PEAK_FRACTION * np.quantile(expected_mm[is_known], 0.99))
    errors_mm = np.abs(change_mm[is_known & (np.abs(expected_mm) < _UNCHANGED_LIMIT_MM)])
    median_mm, high_mm = np.quantile(errors_mm, (0.5, 0.95))
    return expected_mm[is_peak].mean(), change_mm[is_peak].mean(), median_mm, high_mm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--operations", nargs="+", choices=OPERATIONS, default=list(OPERATIONS))
    parser.add_argument("--growth", action="store_true", help="the head also grows by 6%%")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep scans and results here")
    options = parser.parse_args()
    map_name = "change_beyond_growth_mm" if options.growth else "change_mm"
    print("operation, seed: true and measured peak; median and 95th percentile elsewhere, in mm")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in options.operations:
            for seed in options.seeds:
                directory = (options.keep or Path(temporary_directory)) / f"{name}_{seed}"
                directory.mkdir(parents=True, exist_ok=True)
                growth_ratio = _GROWTH_RATIO if options.growth else 1
                *scans, unoperated = simulate_visits(seed, OPERATIONS[name], growth_ratio)
                paths = [directory / "earlier.ply", directory / "later.ply"]
                for path, scan in zip(paths, scans, strict=True):
                    write_mesh(path, scan)
                ages_months = _AGES_MONTHS if options.growth else None
                measure_scans(paths, directory / "out", visits=True, age_months=ages_months)
                errors_mm = compute_errors_mm(directory / "out", map_name, unoperated)
                print(f"{name}, {seed}:", *(f"{value:.2f}" for value in errors_mm), flush=True)


if __name__ == "__main__":
    main()
