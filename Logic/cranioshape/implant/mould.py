"""A keyed mould in two halves, to cast a part in bone cement."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.signed_distance import (
    accumulate_along_k,
    compute_signed_distance,
    extract_zero_surface,
)
from cranioshape.geometry.volume import Volume
from cranioshape.implant.part import Part, build_part
from cranioshape.implant.preform import DISTANCE_BAND_MM

_FLANGE_MM, _WALL_MM = 13.0, 7.0
_KEY_RADIUS_MM, _KEY_HEIGHT_MM, _KEY_CLEARANCE_MM = 4.5, 3.5, 0.15
_PARTING_CLEARANCE_MM = 0.03
_PARTING_BLUR_MM = 1.2


@dataclass(frozen=True)
class Mould:
    outer: Mesh
    inner: Mesh
    excess_fraction: float
    """The cavity's relative excess volume, from filling undercuts that would lock the casting."""


def _compute_parting_heights_mm(is_part: np.ndarray, spacing_mm: float) -> np.ndarray:
    """Return the (J, I) height at which the halves meet: amid the part, and level from its edge."""
    covered = is_part.any(0)
    min_indices, max_indices = is_part.argmax(0), len(is_part) - 1 - is_part[::-1].argmax(0)
    distances, nearest = ndimage.distance_transform_edt(~covered, return_indices=True)
    mid_indices = ((min_indices + max_indices) / 2)[tuple(nearest)]
    lightly_smoothed, heavily_smoothed = (
        ndimage.gaussian_filter(mid_indices, blur_factor * _PARTING_BLUR_MM / spacing_mm)
        for blur_factor in (1, 4)
    )
    parting = lightly_smoothed + (distances * spacing_mm / 6).clip(max=1) * (
        heavily_smoothed - lightly_smoothed
    )
    return spacing_mm * np.where(covered, parting.clip(min_indices, max_indices), parting)


def _compute_key_heights_mm(x_mm: np.ndarray, y_mm: np.ndarray, clearance_mm: float) -> np.ndarray:
    """Return the height of cones at three corners, so that the halves fit only one way."""
    inset_mm = _FLANGE_MM / 2 + 0.5
    left, right, near, far = inset_mm, x_mm.max() - inset_mm, inset_mm, y_mm.max() - inset_mm
    distances_mm = np.minimum.reduce(
        [np.hypot(x_mm - x, y_mm - y) for x, y in ((left, near), (right, near), (left, far))]
    )
    return (1.6 * (_KEY_RADIUS_MM + clearance_mm - distances_mm)).clip(
        0, _KEY_HEIGHT_MM + clearance_mm
    )


def build_mould(part: Part) -> Mould:
    """Return two halves that separate from each other and the casting along the insertion axis.

    Holes and tabs are left out: cement is drilled once it has set.
    """
    plain_design = replace(
        part.design, holes=(), tabs=(), drainage_mm=None, auto_screws=False, screw_count=None
    )
    casting = (
        part.mesh if plain_design == part.design else build_part(part.preform, plain_design).mesh
    )
    spacing_mm = part.preform.spacing_mm
    grid = part.preform.create_aligned_grid(part.insertion_axis, casting.vertices, _FLANGE_MM)
    depths_mm = compute_signed_distance(casting, grid, DISTANCE_BAND_MM).array_kji
    above_mm = accumulate_along_k(np.maximum, depths_mm)
    below_mm = accumulate_along_k(np.maximum, depths_mm[::-1])[::-1]

    z_mm, y_mm, x_mm = (
        np.float32(spacing_mm) * steps.astype(np.float32)
        for steps in np.indices(grid.shape_kji, sparse=True)
    )
    sides_mm = np.minimum(np.minimum(x_mm, x_mm.max() - x_mm), np.minimum(y_mm, y_mm.max() - y_mm))
    ends_mm = np.minimum(z_mm, z_mm.max() - z_mm) - (_FLANGE_MM - _WALL_MM)
    block_mm = np.minimum(sides_mm - 1.5 * spacing_mm, ends_mm)
    above_parting_mm = z_mm - _compute_parting_heights_mm(depths_mm > 0, spacing_mm).astype(
        np.float32
    )
    outer_mm = np.minimum(
        above_parting_mm
        - _compute_key_heights_mm(x_mm, y_mm, _KEY_CLEARANCE_MM)
        - _PARTING_CLEARANCE_MM,
        -below_mm,
    )
    inner_mm = np.minimum(
        _compute_key_heights_mm(x_mm, y_mm, 0) - above_parting_mm - _PARTING_CLEARANCE_MM, -above_mm
    )
    outer, inner = (
        extract_zero_surface(Volume(np.minimum(half_mm, block_mm), grid.ijk_to_mm))
        for half_mm in (outer_mm, inner_mm)
    )
    cavity_count = np.count_nonzero(np.minimum(above_mm, below_mm) > 0)
    return Mould(outer, inner, cavity_count / np.count_nonzero(depths_mm > 0) - 1)
