"""Engraves a case code and an orientation mark in the outer face of a finished part.

The letters are finer than the grid on which a part is built, so its mesh is refined and displaced.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.remeshing import split_edges
from cranioshape.geometry.transforms import transform_points
from cranioshape.implant.label_site import (
    MIN_TEXT_HEIGHT_MM,
    HeightMap,
    LabelSite,
    find_label_site,
    interpolate_map,
    list_pixel_positions_mm,
)
from cranioshape.implant.part import Part
from cranioshape.schema.checks import CheckCode, CheckResult, evaluate_check, require_at_least
from cranioshape.schema.errors import InputError

# The engraving is shallower where the full depth would leave less than the minimum thickness.
_DEPTH_RANGE_MM, _MAX_DEPTH_FRACTION = (0.3, 0.5), 0.25
_THICKNESS_TOLERANCE_MM, _MIN_SITE_THICKNESS_MM = 0.2, 0.4
_MIN_LEGIBLE_DEPTH_MM = 0.08
# Relative to the capitals' height. A stroke is about 0.19 wide.
_EDGE_LENGTH, _WALL_WIDTH = 0.05, 0.06
_MAX_SPLIT_COUNT = 8
_FACE_TOLERANCE_MM = 0.2


@dataclass(frozen=True)
class Label:
    mesh: Mesh
    """The engraved part, in LPS."""
    site: LabelSite
    depth_fractions: np.ndarray
    """(V,) on `mesh`: 1 in the strokes, 0 between them, and NaN outside the label's rectangle."""
    depth_mm: float
    """The median in the strokes, measured on `mesh`."""
    min_wall_mm: float
    """The least material under the strokes, measured on `mesh`."""


def _get_min_site_thickness_mm(part: Part) -> float:
    min_thickness_mm = part.design.effective_min_thickness_mm - _THICKNESS_TOLERANCE_MM
    return max(min_thickness_mm, _MIN_SITE_THICKNESS_MM)


def _choose_depth_mm(thickness_mm: float, min_thickness_mm: float) -> float:
    depth_mm = np.clip(thickness_mm - min_thickness_mm, *_DEPTH_RANGE_MM)
    return float(min(depth_mm, _MAX_DEPTH_FRACTION * thickness_mm))


def _refine_outline(
    mesh: Mesh, measure_distances_mm: Callable[[np.ndarray], np.ndarray], text_height_mm: float
) -> Mesh:
    def is_coarse(midpoints_mm: np.ndarray, lengths_mm: np.ndarray) -> np.ndarray:
        max_distances_mm = (lengths_mm + _WALL_WIDTH * text_height_mm) / 2
        is_near = np.abs(measure_distances_mm(midpoints_mm)) < max_distances_mm
        return is_near & (lengths_mm > _EDGE_LENGTH * text_height_mm)

    for _ in range(_MAX_SPLIT_COUNT):
        vertex_count, mesh = len(mesh.vertices), split_edges(mesh, is_coarse)
        if len(mesh.vertices) == vertex_count:
            break
    return mesh


def _engrave_label(part: Part, site: LabelSite) -> Label:
    height_mm, lps_to_frame = site.text_height_mm, np.linalg.inv(site.frame_to_lps)
    lettering = site.layout.draw(site.arrow_angle_rad)
    plain = HeightMap.from_mesh(part.mesh, site.frame_to_lps)

    def measure_distances_mm(points_mm: np.ndarray) -> np.ndarray:
        """Return signed distances from the strokes' outline, and -inf off the labelled face."""
        points_mm = transform_points(lps_to_frame, points_mm)
        is_site = (np.abs(points_mm[:, :2]) < height_mm * (site.layout.size / 2 + 0.1)).all(1)
        front_mm = interpolate_map(plain.front_mm, points_mm[is_site, :2])
        is_site[is_site] = points_mm[is_site, 2] > front_mm - _FACE_TOLERANCE_MM
        distances_mm = np.full(len(points_mm), -np.inf)
        distances_mm[is_site] = height_mm * lettering.interpolate(
            points_mm[is_site, :2] / height_mm
        )
        return distances_mm

    pixels = list_pixel_positions_mm().reshape(-1, 2) / height_mm
    is_stroke = (lettering.interpolate(pixels) > 0).reshape(plain.front_mm.shape)
    depth_mm = _choose_depth_mm(
        plain.normal_thickness_mm[is_stroke].min(), part.design.effective_min_thickness_mm
    )
    mesh = _refine_outline(part.mesh, measure_distances_mm, height_mm)
    distances_mm = measure_distances_mm(mesh.vertices)
    fractions = (0.5 + distances_mm / (_WALL_WIDTH * height_mm)).clip(0, 1)
    # One direction for all vertices, so that the surface cannot fold.
    offsets_mm = np.outer(depth_mm * fractions, site.frame_to_lps[:3, 2])
    mesh = mesh.with_vertices(mesh.vertices - offsets_mm)

    engraved = HeightMap.from_mesh(mesh, site.frame_to_lps)
    walls_mm = engraved.thickness_mm / np.hypot(1, plain.slopes)
    return Label(
        mesh,
        site,
        np.where(np.isfinite(distances_mm), fractions, np.nan),
        float(np.median((plain.front_mm - engraved.front_mm)[is_stroke])),
        float(walls_mm[is_stroke].min()),
    )


def engrave_labels(parts: list[Part], text: str, lps_to_upright: np.ndarray) -> list[Label | None]:
    """Return each part's label, or None for a part that has no room for it.

    Raises:
        InputError: `text` fits on none of `parts`.
    """
    labels = []
    for part in parts:
        site = find_label_site(part, text.strip(), lps_to_upright, _get_min_site_thickness_mm(part))
        labels.append(_engrave_label(part, site) if site else None)
    if not any(labels):
        has_drainage = any(part.drainage_holes for part in parts)
        raise InputError(
            f"the label {text!r} does not fit on the part's outer face in letters "
            f"{MIN_TEXT_HEIGHT_MM:g} mm high, on a smooth area at least "
            f"{_get_min_site_thickness_mm(parts[0]):g} mm thick; shorten it"
            + (", or increase --drainage-spacing" if has_drainage else "")
        )
    return labels


def check_label(part_index: int, part: Part, label: Label | None) -> CheckResult:
    criteria = [
        require_at_least("label_depth_mm", label.depth_mm if label else 0, _MIN_LEGIBLE_DEPTH_MM)
    ]
    if label:
        thickness_mm = _get_min_site_thickness_mm(part)
        min_wall_mm = thickness_mm - _choose_depth_mm(thickness_mm, thickness_mm)
        criteria.append(require_at_least("label_wall_mm", label.min_wall_mm, 0.95 * min_wall_mm))
    return evaluate_check(CheckCode.LABEL_ENGRAVED, *criteria, part_index=part_index)
