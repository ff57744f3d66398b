"""The vault as maps of outer radius and thickness, over rays from the centre of the cranium.

M is `MAP_SIZE`.
"""

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from cranioshape.atlas.regions import CRANIUM_CENTRE_MM
from cranioshape.geometry.torch_volumes import get_constant, get_grid_points_mm, sample_volumes

MAP_SIZE = 64
_MAX_POLAR_RAD = math.radians(120)
_STEP_MM = 0.75
_SEARCH_INWARDS_MM, _SEARCH_OUTWARDS_MM = 24.0, 18.0
_MIN_OCCUPANCY = 0.4
_BUNDLE_RADIUS_MM = 1.8
_SOLID_OCCUPANCY, _EMPTY_OCCUPANCY = 0.8, 0.01


@cache
def get_directions(device: torch.device) -> Tensor:
    """Return (M, M, 3) unit vectors: an azimuthal grid about the top, x along rows."""
    steps = (torch.arange(MAP_SIZE, device=device) + 0.5) * (2 / MAP_SIZE) - 1
    plane = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1)
    distance = plane.norm(dim=-1, keepdim=True)
    return torch.cat(
        [plane / distance * (_MAX_POLAR_RAD * distance).sin(), (_MAX_POLAR_RAD * distance).cos()],
        -1,
    )


def build_polar_mask() -> Tensor:
    """Return the (M, M) mask of the rays within the maximum polar angle."""
    steps = (torch.arange(MAP_SIZE) + 0.5) * (2 / MAP_SIZE) - 1
    return steps[:, None].hypot(steps) <= 1


def _compute_bundle_origins_mm(mean_outer_mm: Tensor) -> Tensor:
    """Return (5, M, M, 3) origins: each ray's, and four offset along the mean surface."""
    surface_mm = get_directions(mean_outer_mm.device) * mean_outer_mm[..., None]
    first, second = torch.gradient(surface_mm, dim=(0, 1))
    second = first.cross(second, -1).cross(first, -1)
    tangents = functional.normalize(
        torch.stack([0 * first, first, -first, second, -second]), dim=-1
    )
    return get_constant(CRANIUM_CENTRE_MM, first.device) + _BUNDLE_RADIUS_MM * tangents


def _is_beyond_bone(profile: Tensor) -> Tensor:
    """Find what lies past the last solid layer and an empty space, such as a film of skin."""
    is_past = (profile > _SOLID_OCCUPANCY).flip(-1).cumsum(-1).flip(-1) == 0
    return (is_past & (profile < _EMPTY_OCCUPANCY)).cumsum(-1) > 0


def cast_rays(occupancy: Tensor, spacing_mm: float, mean_outer_mm: Tensor) -> tuple[Tensor, Tensor]:
    """Measure (B, 1, K, J, I) bones near `mean_outer_mm`, an (M, M) map of the outer table.

    Each ray is a bundle of five parallel lines, the middle one first.

    Returns:
        (B, 5, 2, M, M) outer radius and thickness in mm, and (B, 5, M, M) whether
        each line passed into bone and out again.
    """
    device = occupancy.device
    depths_mm = torch.arange(-_SEARCH_INWARDS_MM, _SEARCH_OUTWARDS_MM, _STEP_MM, device=device)
    radii_mm = mean_outer_mm[..., None] + depths_mm
    along_mm = radii_mm[..., None] * get_directions(device)[:, :, None]
    points_mm = _compute_bundle_origins_mm(mean_outer_mm)[..., None, :] + along_mm
    profile = sample_volumes(
        occupancy, spacing_mm, points_mm.expand(len(occupancy), *points_mm.shape)
    )[:, 0]
    peak = profile.amax(-1, keepdim=True)
    # The area under a ramp places its edge to a fraction of a voxel; running maxima fill sinuses.
    profile = profile / peak.clamp(min=1e-3)
    profile = profile * ~_is_beyond_bone(profile)
    below_outer_mm = profile.flip(-1).cummax(-1).values.sum(-1) * _STEP_MM
    above_inner_mm = profile.cummax(-1).values.sum(-1) * _STEP_MM
    outer_mm = radii_mm[..., 0] - _STEP_MM / 2 + below_outer_mm
    thickness_mm = below_outer_mm + above_inner_mm - len(depths_mm) * _STEP_MM
    hit = (peak[..., 0] > _MIN_OCCUPANCY) & (profile[..., 0] + profile[..., -1] < 0.3)
    return torch.stack([outer_mm, thickness_mm], 2), hit


def dilate_maps(masks: Tensor, radius: int = 1) -> Tensor:
    return functional.max_pool2d(masks.float(), 2 * radius + 1, 1, radius) > 0


@cache
def get_voxel_map_coordinates(
    shape_kji: tuple[int, ...], spacing_mm: float, device: torch.device
) -> tuple[Tensor, Tensor]:
    offsets_mm = get_grid_points_mm(shape_kji, spacing_mm, device) - get_constant(
        CRANIUM_CENTRE_MM, device
    )
    axial_distances_mm = offsets_mm[..., :2].norm(dim=-1, keepdim=True).clamp(min=1e-3)
    coordinates = (
        offsets_mm[..., :2]
        / axial_distances_mm
        * axial_distances_mm.atan2(offsets_mm[..., 2:])
        / _MAX_POLAR_RAD
    )
    return coordinates.flatten(1, 2), offsets_mm.norm(dim=-1)


def project_maps_to_voxels(
    maps: Tensor, shape_kji: tuple[int, ...], spacing_mm: float
) -> tuple[Tensor, Tensor]:
    """Return (B, C, M, M) maps at each voxel's ray, and each voxel's radius in mm."""
    coordinates, radius_mm = get_voxel_map_coordinates(shape_kji, spacing_mm, maps.device)
    values = functional.grid_sample(
        maps, coordinates.expand(len(maps), -1, -1, -1), align_corners=False
    )
    return values.unflatten(-1, shape_kji[1:]), radius_mm
