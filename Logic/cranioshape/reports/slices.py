"""Sections through a scan, with the outlines of solids."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from cranioshape.geometry.mesh import Mesh, build_orthonormal_frames, normalize_vectors
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.geometry.voxelising import voxelise
from cranioshape.implant.host_bone import HostBone
from cranioshape.reports.colours import BONE_RGB, IMPLANT_RGB

BONE_WINDOW_HU = (-400.0, 1500.0)
_OUTLINE_RGBS = ((60, 190, 255), (255, 160, 40))
_DETAIL_WIDTH_MM, _SCALE_BAR_MM, _MARKER_RADIUS_MM = 30.0, 5.0, 1.2
_MARKER_RGB = (208, 30, 30)
# Rightwards and downwards in the picture, in LPS, as radiologists look: axial, coronal, sagittal.
_PLANES = (((1, 0, 0), (0, 1, 0)), ((1, 0, 0), (0, 0, -1)), ((0, 1, 0), (0, 0, -1)))


def render_sections(
    scan: Volume,
    window: tuple[float, float],
    solids: Sequence[Mesh],
    point_mm: np.ndarray,
    size_px: int = 320,
) -> list[np.ndarray]:
    """Return the three planes through a point, each framing and outlining one or two `solids`."""
    vertices_mm = np.concatenate([solid.vertices for solid in solids])
    min_mm, max_mm = vertices_mm.min(0), vertices_mm.max(0)
    pixel_mm = ((max_mm - min_mm).max() + 30) / size_px
    images = []
    for right, down in np.array(_PLANES):
        normal = np.cross(right, down)
        centre_mm = np.where(normal, point_mm, (min_mm + max_mm) / 2)
        plane_to_lps = build_affine(np.stack([right, down, normal], 1), centre_mm)
        grid = Grid.create_centred((1, size_px, size_px), pixel_mm).apply_transform(plane_to_lps)
        greys = np.interp(resample_volume(scan, grid, window[0]).array_kji[0], window, (0, 255))
        image = np.repeat(greys.astype(np.uint8)[..., None], 3, -1)
        for index, solid in enumerate(solids):
            is_inside = voxelise(solid, grid).array_kji[0]
            is_outline = is_inside & ~ndimage.binary_erosion(is_inside, iterations=2)
            image[is_outline] = _OUTLINE_RGBS[index]
        images.append(image)
    return images


def render_detail_section(
    bone: HostBone,
    part: Mesh,
    point_mm: np.ndarray,
    up: np.ndarray,
    along: np.ndarray,
    size_px: int = 360,
) -> np.ndarray:
    """Return a magnified section through `point_mm`, which is marked, with a scale bar.

    Args:
        up: The unit vector that points up in the picture.
        along: Another direction that the plane contains.
    """
    right = normalize_vectors(along - (along @ up) * up + 1e-6 * build_orthonormal_frames(up)[0])
    pixel_mm = _DETAIL_WIDTH_MM / size_px
    plane_to_lps = build_affine(np.stack([right, -up, np.cross(up, right)], 1), point_mm)
    grid = Grid.create_centred((1, size_px, size_px), pixel_mm).apply_transform(plane_to_lps)
    colours = np.ones((size_px, size_px, 3))
    for mask, rgb in (
        (bone.resample_occupancy(grid).array_kji[0] > 0.5, BONE_RGB),
        (voxelise(part, grid).array_kji[0], IMPLANT_RGB),
    ):
        colours[mask] = 0.5 * np.array(rgb)
        colours[ndimage.binary_erosion(mask, border_value=1)] = rgb
    image = Image.fromarray((255 * colours).astype(np.uint8))
    canvas, bar_y_px = ImageDraw.Draw(image), size_px - 14
    canvas.circle((size_px / 2, size_px / 2), _MARKER_RADIUS_MM / pixel_mm, None, _MARKER_RGB, 2)
    canvas.line((12, bar_y_px, 12 + _SCALE_BAR_MM / pixel_mm, bar_y_px), "black", 3)
    font = ImageFont.load_default(18)
    canvas.text((12, bar_y_px - 6), f"{_SCALE_BAR_MM:g} mm", "black", font, "ls")
    return np.asarray(image)
