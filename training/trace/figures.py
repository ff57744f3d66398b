"""The paper's qualitative figures (3 to 5), from each method's stored points."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.spline import ThinPlateSpline
from cranioshape.io.atomic import write_atomically
from cranioshape.reports.colours import IMPLANT_RGB, SKIN_RGB
from cranioshape.reports.render import FRONT, LEFT, render_meshes
from cranioshape.shape_model.pca import compute_principal_axes
from cranioshape.trace.head_template import load_head_template
from training.experiment import PRETRAINED_METHOD, Scores, slugify
from training.figure_grid import TILE_SIZE_PX, build_point_markers, write_image_grid
from training.trace.scans import Scan

_COMPARED_METHODS = ("Point2SSM++", "DG-TRACE", PRETRAINED_METHOD)
_RANKED_METHOD, _RANKED_METRICS = "DG-TRACE", ("p2f_mm", "s2s_mm", "topo")
_OBLIQUE, _BACK = (0.8, -1, 0.15), (0, 1, 0)
_CENTRE_MM, _WIDTH_MM, _POINT_RADIUS_MM = (0, 0, -20), 300, 2.5


def _get_points_path(output_directory: Path, method_name: str) -> Path:
    return output_directory / "data/points" / f"{slugify(method_name)}.npz"


def save_points(
    output_directory: Path, method_name: str, template_mm: np.ndarray, controls_mm: np.ndarray
) -> None:
    """Store a method's (K, 3) points on the template, and its (S, K, 3) points on the scans."""
    with write_atomically(_get_points_path(output_directory, method_name)) as temporary_path:
        np.savez(temporary_path, template_mm=template_mm, controls_mm=controls_mm)


@dataclass(frozen=True)
class _MethodPoints:
    template_mm: np.ndarray
    controls_mm: np.ndarray

    @cached_property
    def _spline(self) -> ThinPlateSpline:
        vertices_mm = load_head_template().mesh_mm.vertices
        return ThinPlateSpline(self.template_mm, vertices_mm, smoothing=0.5)

    def render_warp(self, points_mm: np.ndarray, view: tuple[float, ...]) -> np.ndarray:
        mesh = load_head_template().mesh_mm.with_vertices(self._spline(points_mm).astype(float))
        return _render_mesh(mesh, view)

    def render_prediction(
        self, scans: list[Scan], index: int, view: tuple[float, ...], prefix: str = ""
    ) -> dict[str, np.ndarray]:
        points_mm = self.controls_mm[index]
        return {
            f"{prefix}points": _render_mesh(scans[index].mesh_mm, view, points_mm),
            f"{prefix}warp": self.render_warp(points_mm, view),
        }


def _render_mesh(
    mesh_mm: Mesh, view: tuple[float, ...], points_mm: np.ndarray | None = None
) -> np.ndarray:
    layers = [(mesh_mm, SKIN_RGB)]
    if points_mm is not None:
        layers.append((build_point_markers(points_mm, _POINT_RADIUS_MM), IMPLANT_RGB))
    return render_meshes(layers, view, _CENTRE_MM, _WIDTH_MM, TILE_SIZE_PX)


def _load_points(output_directory: Path, names: Iterable[str]) -> dict[str, _MethodPoints]:
    points = {}
    for name in names:
        if (path := _get_points_path(output_directory, name)).exists():
            with np.load(path) as arrays:
                points[name] = _MethodPoints(arrays["template_mm"], arrays["controls_mm"])
    return points


def _render_modes(method: _MethodPoints, prefix: str) -> dict[str, dict[str, np.ndarray]]:
    mean_mm, scan_count = method.controls_mm.mean(0), len(method.controls_mm)
    _, singular_mm, modes = compute_principal_axes(
        (method.controls_mm - mean_mm).reshape(scan_count, -1)
    )
    modes_mm = (modes * singular_mm[:, None] / (scan_count - 1) ** 0.5)[:2]
    return {
        f"{prefix}, mode {number}": {
            f"{side}, {score:+} SD": method.render_warp(mean_mm + score * mode.reshape(-1, 3), view)
            for side, view in (("Side", LEFT), ("Front", FRONT))
            for score in (-2, 2)
        }
        for number, mode in enumerate(modes_mm, 1)
    }


def write_figures(
    output_directory: Path,
    dataset: str,
    scans: list[Scan],
    tables: Mapping[str, Mapping[str, Scores]],
) -> None:
    """Draw the methods in `tables` that have stored points on `scans`, the cases of `dataset`."""
    methods = _load_points(output_directory, _COMPARED_METHODS)
    comparison: dict[str, dict[str, np.ndarray]] = {}
    for index in range(2 if methods else 0):
        for side, view in (("front", FRONT), ("back", _BACK)):
            row = comparison[f"Scan {index + 1}, {side}"] = {}
            for name, method in methods.items():
                row |= method.render_prediction(scans, index, view, f"{name}: ")
    write_image_grid(output_directory / "figure-comparison.png", comparison)

    mode_rows: dict[str, dict[str, np.ndarray]] = {}
    for name, method in methods.items():
        mode_rows |= _render_modes(method, name)
    write_image_grid(output_directory / "figure-modes.png", mode_rows)

    if _RANKED_METHOD in methods and (scores := tables["results"][_RANKED_METHOD]):
        method = methods[_RANKED_METHOD]
        errors = np.sum([scores[dataset][metric] for metric in _RANKED_METRICS], 0)
        indices = errors.argsort()[[0, len(errors) // 2, -1]]
        ranking = {
            f"{rank}: error {errors[index]:.2f}": method.render_prediction(scans, index, _OBLIQUE)
            for rank, index in zip(("Best", "Median", "Worst"), indices, strict=True)
        }
        write_image_grid(output_directory / "figure-ranking.png", ranking)

    names = dict.fromkeys(n for title, table in tables.items() if title != "results" for n in table)
    ablations = {
        name: method.render_prediction(scans, 0, _OBLIQUE)
        for name, method in _load_points(output_directory, names).items()
    }
    write_image_grid(output_directory / "figure-ablations.png", ablations)
