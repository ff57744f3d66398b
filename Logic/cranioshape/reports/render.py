"""Pictures of meshes, drawn without OpenGL, which servers and remote desktops often lack."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from cranioshape.geometry.mesh import Mesh, normalize_vectors

# Directions from the subject to the camera, in LPS.
FRONT, LEFT, TOP = (0, -1, 0), (1, 0, 0), (0, 0, 1)
_LIGHT_DIRECTION = normalize_vectors(np.array([-0.3, 0.45, 1.0]))
_PIXELS_PER_BATCH = 50_000


def build_view_axes(view_direction: ArrayLike) -> np.ndarray:
    """Return the picture's rightward, upward and outward unit vectors, as rows."""
    forward = normalize_vectors(np.asarray(view_direction, float))
    right = normalize_vectors(
        np.cross([0, 0, 1] if abs(forward[2]) < 0.99 else [0, -1, 0], forward)
    )
    return np.stack([right, np.cross(forward, right), forward])


def render_meshes(
    layers: Sequence[tuple[Mesh, ArrayLike]],
    view_direction: ArrayLike,
    centre_mm: ArrayLike,
    width_mm: float,
    size_px: int = 320,
) -> np.ndarray:
    """Return a (size_px, size_px, 3) orthographic view, with z up where it can be.

    Args:
        layers: Meshes with one RGB colour each, or one per vertex, from 0 to 1.
    """
    axes = build_view_axes(view_direction)
    depth, image = np.full(size_px**2, -np.inf), np.ones((size_px**2, 3))
    for mesh, rgb in layers:
        light = 0.3 + 0.7 * np.abs(mesh.vertex_normals @ (_LIGHT_DIRECTION @ axes))
        colours = np.asarray(rgb) * light[:, None]
        screen = axes @ (mesh.vertices - centre_mm).T * (size_px / width_mm) + (size_px - 1) / 2
        for pixel_indices, corners, weights in _rasterize_triangles(
            screen[:2], mesh.triangles.T, size_px
        ):
            fragment_depths = (weights * screen[2].take(corners)).sum(0)
            np.maximum.at(depth, pixel_indices, fragment_depths)
            front = np.flatnonzero(fragment_depths == depth[pixel_indices])
            shades = colours.take(corners[:, front], 0)
            image[pixel_indices[front]] = np.einsum("cn,cnd->nd", weights[:, front], shades)
    return (255 * image.clip(0, 1)).astype(np.uint8).reshape(size_px, size_px, 3)[::-1]


def _rasterize_triangles(
    xy: np.ndarray, corners: np.ndarray, size_px: int
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield covered pixels, each with a triangle's (3, N) corners and their weights there."""
    xy, corners = xy.astype(np.float32), np.ascontiguousarray(corners)
    corner_positions = xy.take(corners, 1)
    low = np.ceil(corner_positions.min(1)).clip(0, size_px).astype(np.int32)
    extent = np.maximum(
        np.floor(corner_positions.max(1)).clip(-1, size_px - 1).astype(np.int32) + 1 - low, 0
    )
    counts = extent[0] * extent[1]
    for batch in np.array_split(np.flatnonzero(counts), counts.sum() // _PIXELS_PER_BATCH + 1):
        triangle_indices, starts = (
            batch.repeat(counts[batch]),
            counts[batch].cumsum() - counts[batch],
        )
        offsets = (np.arange(len(triangle_indices)) - starts.repeat(counts[batch])).astype(np.int32)
        pixel_positions = low.take(triangle_indices, 1) + np.stack(
            np.divmod(offsets, extent[0].take(triangle_indices))[::-1]
        )
        x, y = (
            corner_positions.take(triangle_indices, 2) - pixel_positions.astype(np.float32)[:, None]
        )
        areas = np.stack([x[p] * y[q] - y[p] * x[q] for p, q in ((1, 2), (2, 0), (0, 1))])
        with np.errstate(divide="ignore", invalid="ignore"):  # edge-on triangles give NaN
            weights = areas / areas.sum(0)
        inside = np.flatnonzero(weights.min(0) >= 0)
        pixel_indices = (pixel_positions[0] + size_px * pixel_positions[1]).take(inside)
        yield pixel_indices, corners.take(triangle_indices[inside], 1), weights.take(inside, 1)
