"""Openings of the cranial cavity that remain with an estimate or the parts in place.

They are found by rays from the centre of the cranium. No network takes part, so a defect that the
network missed is found too.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import ndimage

from cranioshape.atlas.anatomy import SKULL
from cranioshape.atlas.regions import (
    CRANIUM_CENTRE_MM,
    FORAMEN_MAGNUM_CENTRE_MM,
    FORAMEN_MAGNUM_RADIUS_MM,
)
from cranioshape.atlas.volumes import load_atlas, to_atlas_volume
from cranioshape.completion.scan_extent import ScanExtent
from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.mesh import compute_norms, normalize_vectors
from cranioshape.geometry.morphology import dilate
from cranioshape.geometry.signed_distance import interpolate_volume
from cranioshape.geometry.transforms import get_scale_factor, transform_points
from cranioshape.geometry.volume import Grid, Volume

_RAY_STEP_RAD = np.radians(1.0)
_MAP_RADIUS = 155
_RADII_MM = np.arange(30.0, 115.0, 3.0)
# Along a ray, the cavity's wall starts where the atlas has gathered the first thickness of bone.
# Rays that gather less than the second pass through a foramen, a fissure or a very thin wall.
_WALL_START_MM, _MIN_WALL_MM = 1.5, 3.0
_WALL_RANGE_MM = np.arange(-24.0, 24.0, 1.2)
_MIN_BONE_OCCUPANCY = 0.1
MIN_DEFECT_WIDTH_MM = 12.0
"""A narrower opening may be a burr hole, or a wall too thin for the scan."""
_REGION_DEPTHS_MM = np.arange(-12.0, 15.0)


@dataclass(frozen=True)
class Opening:
    width_mm: float
    """The diameter of the largest circle that fits into it."""
    points_lps_mm: np.ndarray
    """(N, 3): where its rays cross the atlas's wall."""
    origin_lps_mm: np.ndarray
    """Where they start."""

    def compute_mask(self, grid: Grid) -> np.ndarray:
        """Return the voxels of `grid` in which this opening's missing wall must lie."""
        directions = normalize_vectors(self.points_lps_mm - self.origin_lps_mm)
        points_mm = self.points_lps_mm + _REGION_DEPTHS_MM[:, None, None] * directions
        mask_kji = np.zeros(grid.shape_kji, bool)
        mask_kji[*grid.find_voxel_indices(points_mm.reshape(-1, 3)).T] = True
        return dilate(mask_kji, 3)


def measure_opening_distances_mm(openings: list[Opening], points_lps_mm: np.ndarray) -> list[float]:
    """Return each opening's minimum distance to (N, 3) points, across its rays at its radius."""
    if not openings:
        return []
    origin_mm = openings[0].origin_lps_mm
    tree = build_kd_tree(normalize_vectors(points_lps_mm[::10] - origin_mm))
    offset_sets_mm = [opening.points_lps_mm - origin_mm for opening in openings]
    return [
        float(tree.query(normalize_vectors(offsets_mm))[0].min() * compute_norms(offsets_mm).mean())
        for offsets_mm in offset_sets_mm
    ]


@cache
def get_wall_rays() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return an azimuthal map of the rays that meet a wall, with their directions and its radii."""
    offsets = np.moveaxis(np.indices((2 * _MAP_RADIUS + 1,) * 2), 0, -1) - _MAP_RADIUS
    polar_rad = _RAY_STEP_RAD * np.linalg.norm(offsets, axis=-1)
    is_wall = polar_rad <= _RAY_STEP_RAD * _MAP_RADIUS
    polar_rad = polar_rad[is_wall, None]
    directions = np.c_[
        np.sinc(polar_rad / np.pi) * _RAY_STEP_RAD * offsets[is_wall], np.cos(polar_rad)
    ]
    densities = interpolate_volume(
        to_atlas_volume(load_atlas(SKULL.name)),
        CRANIUM_CENTRE_MM + _RADII_MM[:, None, None] * directions,
    )
    thickness_mm = densities.cumsum(0) * (_RADII_MM[1] - _RADII_MM[0])
    radii_mm = _RADII_MM[(thickness_mm > _WALL_START_MM).argmax(0)]
    wall_mm = CRANIUM_CENTRE_MM + radii_mm[:, None] * directions
    is_kept = thickness_mm[-1] > _MIN_WALL_MM
    is_kept &= np.linalg.norm(wall_mm - FORAMEN_MAGNUM_CENTRE_MM, axis=1) > FORAMEN_MAGNUM_RADIUS_MM
    is_wall[is_wall] = is_kept
    return is_wall, directions[is_kept], radii_mm[is_kept]


def find_openings(
    occupancy_lps: Volume,
    lps_to_atlas: np.ndarray,
    filled_points_lps_mm: np.ndarray,
    scan_extent: ScanExtent,
) -> list[Opening]:
    """Return the openings, widest first.

    Args:
        occupancy_lps: The remaining bone on the skull's grid.
        filled_points_lps_mm: (N, 3) points that cover what fills the defects densely.
    """
    is_wall, directions, radii_mm = get_wall_rays()
    is_solid = np.pad(occupancy_lps.array_kji > _MIN_BONE_OCCUPANCY, 1)
    is_solid[*(occupancy_lps.grid.find_voxel_indices(filled_points_lps_mm) + 1).T] = True
    atlas_grid, atlas_to_lps = (
        occupancy_lps.grid.apply_transform(lps_to_atlas),
        np.linalg.inv(lps_to_atlas),
    )
    open_rays = np.arange(len(directions))
    # Nearly every ray ends at its first few points, which are the nearest to the atlas's wall.
    for offset_mm in sorted(_WALL_RANGE_MM, key=abs):
        points_mm = (
            CRANIUM_CENTRE_MM + (radii_mm[open_rays, None] + offset_mm) * directions[open_rays]
        )
        indices_kji = (atlas_grid.to_indices_kji(points_mm) + 1.5).astype(int)
        open_rays = open_rays[~is_solid[*indices_kji.clip(0, np.array(is_solid.shape) - 1).T]]
    wall_mm, beyond_mm = (
        transform_points(
            atlas_to_lps, CRANIUM_CENTRE_MM + (radii_mm + offset_mm)[:, None] * directions
        )
        for offset_mm in (0, 8)
    )
    is_open_ray = np.zeros(len(directions), bool)
    is_open_ray[open_rays] = scan_extent.measure_depths_mm(beyond_mm[open_rays]) > 0
    is_open = np.zeros_like(is_wall)
    is_open[is_wall] = is_open_ray

    labels = ndimage.label(is_open)[0][is_wall]
    depths = ndimage.distance_transform_edt(is_open)[is_wall]
    widths_mm = 2 * depths * _RAY_STEP_RAD * radii_mm / get_scale_factor(lps_to_atlas)
    # The map stretches circles of latitude, and an opening's width by about this factor.
    polar_rad = np.arccos(directions[:, 2].clip(-1, 1))
    widths_mm *= np.sqrt(np.sinc(polar_rad / np.pi))
    origin_mm = transform_points(atlas_to_lps, np.array(CRANIUM_CENTRE_MM))
    openings = [
        Opening(float(widths_mm[rays].max()), wall_mm[rays], origin_mm)
        for rays in ndimage.value_indices(labels, ignore_value=0).values()
    ]
    return sorted(openings, key=lambda opening: -opening.width_mm)
