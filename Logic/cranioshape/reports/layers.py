"""Simplified meshes in the patient's upright frame, for a page's pictures and its 3D view."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

from cranioshape.geometry.mesh import Mesh, compute_norms, normalize_vectors
from cranioshape.geometry.remeshing import cluster_vertices
from cranioshape.reports.page import encode_images
from cranioshape.reports.render import FRONT, LEFT, TOP, build_view_axes, render_meshes

STANDARD_VIEWS = {
    "Front": FRONT,
    "Patient's left": LEFT,
    "Patient's right": (-1, 0, 0),
    "Back": (0, 1, 0),
    "Top": TOP,
    "Below": (0, 0, -1),
}
"""Directions from the patient to the camera."""
_ENGRAVING_DARKNESS = 0.7


@dataclass(frozen=True)
class Layer:
    name: str
    mesh: Mesh
    source_indices: np.ndarray
    """(V,): each vertex's index in the original mesh."""
    rgb: tuple[float, float, float]
    shades: np.ndarray
    """(V,) factors of `rgb`, from 0 to 1."""

    @classmethod
    def create(
        cls,
        name: str,
        mesh_lps: Mesh,
        rgb: tuple[float, float, float],
        lps_to_upright: np.ndarray,
        cell_mm: float,
        engraved_fractions: np.ndarray | None = None,
    ) -> "Layer":
        """Simplify `mesh_lps` to cells of `cell_mm`.

        Args:
            engraved_fractions: (V,) darkens a label's strokes, and is NaN where detail may go.
        """
        if engraved_fractions is None:
            engraved_fractions = np.full(len(mesh_lps.vertices), np.nan)
        mesh, indices = cluster_vertices(mesh_lps, cell_mm, np.isfinite(engraved_fractions))
        shades = 1 - _ENGRAVING_DARKNESS * np.nan_to_num(engraved_fractions[indices])
        return cls(name, mesh.apply_transform(lps_to_upright), indices, rgb, shades)


def compute_view_bounds(meshes: Sequence[Mesh]) -> tuple[np.ndarray, float]:
    """Return the centre and the width of a view that contains `meshes` from any direction."""
    points_mm = np.concatenate([mesh.vertices for mesh in meshes])
    centre_mm = (points_mm.min(0) + points_mm.max(0)) / 2
    return centre_mm, 2.05 * float(compute_norms(points_mm - centre_mm).max())


def render_layers(
    layers: Sequence[Layer],
    direction: ArrayLike,
    bounds: tuple[np.ndarray, float] | None = None,
    size_px: int = 320,
    numbered_points_mm: Sequence[np.ndarray] = (),
) -> str:
    """Return the data URL of a view.

    Args:
        bounds: Its centre and width; by default all is shown.
        numbered_points_mm: Each is marked with its number, from 1.
    """
    coloured = [(layer.mesh, np.outer(layer.shades, layer.rgb)) for layer in layers]
    centre_mm, width_mm = bounds or compute_view_bounds([layer.mesh for layer in layers])
    width_mm *= 1.2 if numbered_points_mm else 1
    image = Image.fromarray(render_meshes(coloured, direction, centre_mm, width_mm, size_px))
    for number, point_mm in enumerate(numbered_points_mm, 1):
        # Away from the middle, so that the number hides neither its point nor a label.
        offset = build_view_axes(direction)[:2] @ (point_mm - centre_mm) / width_mm
        x, y = size_px * (0.5 + (offset + 0.06 * normalize_vectors(offset)) * (1, -1))
        ImageDraw.Draw(image).text(
            (x, y), str(number), "black", ImageFont.load_default(size_px / 16), "mm",
            stroke_width=2, stroke_fill="white",
        )  # fmt: skip
    return encode_images(np.asarray(image))


def render_standard_views(layers: Sequence[Layer], size_px: int = 280) -> dict[str, str]:
    """Return a data URL for each of `STANDARD_VIEWS`, all at one scale."""
    centre_mm = compute_view_bounds([layer.mesh for layer in layers])[0]
    width_mm = 2.06 * max(np.abs(layer.mesh.vertices - centre_mm).max() for layer in layers)
    return {
        name: render_layers(layers, direction, (centre_mm, width_mm), size_px)
        for name, direction in STANDARD_VIEWS.items()
    }
