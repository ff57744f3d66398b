"""A table of rendered images, for the papers' qualitative figures."""

from collections.abc import Mapping
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cranioshape.geometry.mesh import Mesh

TILE_SIZE_PX = 200
_ROW_TITLE_WIDTH_PX, _COLUMN_TITLE_HEIGHT_PX = 230, 30
_OCTAHEDRON = Mesh(np.r_[np.eye(3), -np.eye(3)], np.array(list(product((0, 3), (1, 4), (2, 5)))))


def build_point_markers(points_mm: np.ndarray, radius_mm: float) -> Mesh:
    """Return an octahedron of six consecutive vertices around each of `points_mm`."""
    vertices_mm = points_mm[:, None] + radius_mm * _OCTAHEDRON.vertices
    triangles = _OCTAHEDRON.triangles + 6 * np.arange(len(points_mm))[:, None, None]
    # All faces point outward, so that the vertex normals do not cancel.
    is_inward = np.linalg.det(_OCTAHEDRON.vertices[_OCTAHEDRON.triangles]) < 0
    triangles[:, is_inward] = triangles[:, is_inward, ::-1]
    return Mesh(vertices_mm.reshape(-1, 3), triangles.reshape(-1, 3))


def write_image_grid(path: Path, rows: Mapping[str, Mapping[str, np.ndarray]]) -> None:
    """Write images, given by row title and column title. With no image, write nothing."""
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    if not columns:
        return
    size_px = (
        _ROW_TITLE_WIDTH_PX + TILE_SIZE_PX * len(columns),
        _COLUMN_TITLE_HEIGHT_PX + TILE_SIZE_PX * len(rows),
    )
    image, font = Image.new("RGB", size_px, "white"), ImageFont.load_default(15)
    draw = ImageDraw.Draw(image)
    for index, column in enumerate(columns):
        x_px = _ROW_TITLE_WIDTH_PX + (index + 0.5) * TILE_SIZE_PX
        draw.text((x_px, _COLUMN_TITLE_HEIGHT_PX / 2), column, "black", font, "mm")
    for row_index, (title, tiles) in enumerate(rows.items()):
        y_px = _COLUMN_TITLE_HEIGHT_PX + row_index * TILE_SIZE_PX
        draw.text((8, y_px + TILE_SIZE_PX / 2), title, "black", font, "lm")
        for column, tile in tiles.items():
            x_px = _ROW_TITLE_WIDTH_PX + columns.index(column) * TILE_SIZE_PX
            image.paste(Image.fromarray(tile), (x_px, y_px))
    image.save(path)
