"""The search for a smooth, unperforated area of a part's outer face that a label fits on."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import ndimage

from cranioshape.geometry.crossings import iterate_crossings
from cranioshape.geometry.mesh import Mesh, compute_norms, normalize_vectors
from cranioshape.geometry.transforms import build_affine, transform_points
from cranioshape.geometry.volume import Grid
from cranioshape.implant.lettering import ARROW, Layout, build_rotation_2d, list_layouts
from cranioshape.implant.part import Part
from cranioshape.schema.settings import INLAY, ONLAY

_PIXEL_MM, _MAP_SIZE_PX = 0.5, 201
_MAX_SLOPE = np.tan(np.radians(38))
_MARGIN_MM = 0.6
_PATCH_COUNT, _PATCH_SPACING_MM = 14, 12.0
_MAX_SUPERIOR_COSINE = 0.85
# Heights of the capitals, and rotations of the text in degrees. Upright text is preferred.
_ROTATED_DEG = sorted(range(-85, 91, 5), key=abs)
_STYLES = ((5.0, [0]), (4.0, [0]), (3.0, [0]), (3.0, _ROTATED_DEG), (2.5, _ROTATED_DEG))
MIN_TEXT_HEIGHT_MM = _STYLES[-1][0]


@dataclass(frozen=True)
class HeightMap:
    """A solid as seen along -z of a frame, in (Y, X) pixels about its origin; NaN beside it."""

    front_mm: np.ndarray
    thickness_mm: np.ndarray
    """Of the first wall, along z."""

    @classmethod
    def from_mesh(cls, mesh: Mesh, frame_to_lps: np.ndarray) -> "HeightMap":
        corner_mm = -_PIXEL_MM * (_MAP_SIZE_PX // 2)
        ijk_to_frame = build_affine(
            np.array([[0, _PIXEL_MM, 0], [0, 0, _PIXEL_MM], [1, 0, 0]]), (corner_mm, corner_mm, 0)
        )
        grid = Grid((_MAP_SIZE_PX, _MAP_SIZE_PX, 1), frame_to_lps @ ijk_to_frame)
        front_mm, back_mm = np.full((2, _MAP_SIZE_PX, _MAP_SIZE_PX), np.nan)
        for z_mm, x, y, _, is_exit in iterate_crossings(mesh, grid):
            np.fmax.at(front_mm, (y[is_exit], x[is_exit]), z_mm[is_exit])
            np.fmax.at(back_mm, (y[~is_exit], x[~is_exit]), z_mm[~is_exit])
        return cls(front_mm, front_mm - back_mm)

    @property
    def slopes(self) -> np.ndarray:
        return np.hypot(*np.gradient(self.front_mm, _PIXEL_MM))

    @property
    def normal_thickness_mm(self) -> np.ndarray:
        return self.thickness_mm / np.hypot(1, self.slopes)


def list_pixel_positions_mm() -> np.ndarray:
    """Return the (Y, X, 2) x and y of the pixels of a `HeightMap`."""
    indices = np.indices((_MAP_SIZE_PX, _MAP_SIZE_PX))[::-1]
    return _PIXEL_MM * (np.moveaxis(indices, 0, -1) - _MAP_SIZE_PX // 2)


def interpolate_map(values: np.ndarray, points_mm: np.ndarray) -> np.ndarray:
    """Interpolate the (Y, X) `values` of a `HeightMap` at (..., 2) x and y; 0 beyond it."""
    pixels = np.moveaxis(points_mm[..., ::-1], -1, 0) / _PIXEL_MM + _MAP_SIZE_PX // 2
    return ndimage.map_coordinates(values, pixels, float, order=1)


@dataclass(frozen=True)
class LabelSite:
    frame_to_lps: np.ndarray
    """Rigid. The text is centred on the origin, runs along x, and is read from +z."""
    layout: Layout
    text_height_mm: float
    arrow_angle_rad: float
    direction_name: str
    """Where the arrow points: "superior" or "anterior"."""


@dataclass(frozen=True)
class _Patch:
    frame_to_lps: np.ndarray
    """Its y axis points along `direction_name`."""
    direction_name: str
    is_usable: np.ndarray


def _list_patch_centres(part: Part) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield spaced points of the outer face with their normals, from its middle outwards."""
    tree, normals = part.preform.face
    distances_mm = compute_norms(tree.data - tree.data.mean(0))
    for _ in range(_PATCH_COUNT):
        if np.isinf(distances_mm[index := distances_mm.argmin()]):
            return
        neighbours = tree.query_ball_point(tree.data[index], _PATCH_SPACING_MM)
        distances_mm[neighbours] = np.inf
        yield tree.data[index], normalize_vectors(normals[neighbours].mean(0))


def _create_patch(
    part: Part,
    centre_mm: np.ndarray,
    normal: np.ndarray,
    lps_to_upright: np.ndarray,
    min_thickness_mm: float,
) -> _Patch:
    _, posterior, superior = lps_to_upright[:3, :3]
    is_level = abs(normal @ superior) > _MAX_SUPERIOR_COSINE
    right = normalize_vectors(np.cross(-posterior if is_level else superior, normal))
    frame_to_lps = build_affine(np.stack([right, np.cross(normal, right), normal], 1), centre_mm)
    heights = HeightMap.from_mesh(part.mesh, frame_to_lps)
    is_usable = (heights.slopes < _MAX_SLOPE) & (heights.normal_thickness_mm >= min_thickness_mm)
    if part.design.edge not in (INLAY, ONLAY):  # The lip carries the load, and is thin.
        behind_mm = heights.front_mm - heights.thickness_mm - part.design.clearance_mm - 1
        points_mm = np.dstack([list_pixel_positions_mm(), behind_mm])[is_usable]
        is_usable[is_usable] = ~part.host_bone.contains(transform_points(frame_to_lps, points_mm))
    return _Patch(frame_to_lps, "anterior" if is_level else "superior", is_usable)


def _find_rectangle_mm(is_usable: np.ndarray, size_mm: np.ndarray) -> np.ndarray | None:
    """Return the centre of a usable rectangle, as near to the origin as possible."""
    width_px, height_px = 2 * np.ceil((size_mm / 2 + _MARGIN_MM) / _PIXEL_MM).astype(int) + 1
    fits = ndimage.minimum_filter(is_usable, (height_px, width_px), mode="constant")
    centres_mm = _PIXEL_MM * (np.argwhere(fits)[:, ::-1] - _MAP_SIZE_PX // 2)
    # Farther out, the patch's axes no longer give the surface's directions.
    centres_mm = centres_mm[compute_norms(centres_mm) <= _PATCH_SPACING_MM]
    return centres_mm[compute_norms(centres_mm).argmin()] if len(centres_mm) else None


def find_label_site(
    part: Part, text: str, lps_to_upright: np.ndarray, min_thickness_mm: float
) -> LabelSite | None:
    """Return the largest style of `text` that fits where `part` has `min_thickness_mm`."""
    centres, pixels_mm = list(_list_patch_centres(part)), list_pixel_positions_mm()

    @cache
    def get_patch(index: int) -> _Patch:
        return _create_patch(part, *centres[index], lps_to_upright, min_thickness_mm)

    @cache
    def get_usable_mask(index: int, angle_rad: float) -> np.ndarray:
        rotated_mm = pixels_mm @ build_rotation_2d(angle_rad).T
        return interpolate_map(get_patch(index).is_usable, rotated_mm) > 0.5

    for height_mm, angles_deg in _STYLES:
        for angle_rad in np.radians(angles_deg):
            for index in range(len(centres)):
                patch, is_usable = get_patch(index), get_usable_mask(index, angle_rad)
                for layout in list_layouts(text, ARROW + patch.direction_name[0].upper()):
                    centre_mm = _find_rectangle_mm(is_usable, height_mm * layout.size)
                    if centre_mm is None:
                        continue
                    rotation = np.eye(3)
                    rotation[:2, :2] = build_rotation_2d(angle_rad)
                    frame_to_lps = patch.frame_to_lps @ build_affine(
                        rotation, rotation[:, :2] @ centre_mm
                    )
                    return LabelSite(
                        frame_to_lps, layout, height_mm, -angle_rad, patch.direction_name
                    )
    return None
