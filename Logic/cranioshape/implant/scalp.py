"""How far a part's outer face stands from the skin that the CT shows."""

from dataclasses import dataclass

import numpy as np

from cranioshape.geometry.closest_points import SurfaceLocator
from cranioshape.geometry.mesh import Mesh, dot
from cranioshape.implant.maps import interpolate_to_vertices
from cranioshape.implant.measurements import PartMeasurements
from cranioshape.implant.part import Part
from cranioshape.schema.errors import InputError
from cranioshape.segmentation.bone import Bone
from cranioshape.segmentation.ct import subsample_ct
from cranioshape.segmentation.skin import extract_skin

_SKIN_SPACING_MM = 2.0
_MIN_FACING = 0.3
_RING_RANGE_MM, _RING_POINT_COUNT = (5.0, 15.0), 600
_MIN_SHOWN_FRACTION = 0.05


@dataclass(frozen=True)
class ScalpMap:
    """Signed distances from the skin: positive beyond it, and NaN where the CT shows none."""

    face_mm: np.ndarray
    """(N,) at `PartMeasurements.face_points_mm`."""
    vertex_mm: np.ndarray
    """(V,) on the part's mesh; NaN off its outer face."""
    thickness_beside_mm: float | None
    """The median depth of the bone's outer surface under the skin, around the defect."""


def _measure_heights_mm(skin: SurfaceLocator, points_mm: np.ndarray) -> np.ndarray:
    closest = skin.find_closest(points_mm)
    normals = skin.interpolate(skin.mesh.vertex_normals, closest)
    heights_mm = closest.distances * np.sign(dot(points_mm - closest.points, normals))
    is_at_border = skin.mesh.is_boundary_vertex[skin.mesh.triangles[closest.triangle_indices]]
    return np.where(is_at_border.any(1), np.nan, heights_mm)


def _select_outer_ring_mm(part: Part, bone_surface: Mesh) -> np.ndarray:
    """Return points of the bone's outer table around the defect."""
    points_mm = bone_surface.vertices[part.preform.compute_facing(bone_surface) > 0.5]
    distances_mm = part.preform.rim.query(points_mm, distance_upper_bound=_RING_RANGE_MM[1])[0]
    ring_mm = points_mm[np.isfinite(distances_mm) & (distances_mm > _RING_RANGE_MM[0])]
    return ring_mm[:: len(ring_mm) // _RING_POINT_COUNT + 1]


def _map_part(skin: SurfaceLocator, part: Part, face_points_mm: np.ndarray) -> ScalpMap | None:
    face_mm = _measure_heights_mm(skin, face_points_mm)
    if np.isfinite(face_mm).mean() < _MIN_SHOWN_FRACTION:
        return None
    vertex_mm = interpolate_to_vertices(part.mesh, face_points_mm, face_mm)
    facing = part.mesh.smooth_vertex_values(part.preform.compute_facing(part.mesh), 6)
    vertex_mm[facing < _MIN_FACING] = np.nan
    ring_mm = _select_outer_ring_mm(part, part.host_bone.surface)
    depths_mm = -_measure_heights_mm(skin, ring_mm) if len(ring_mm) else np.zeros(0)
    depths_mm = depths_mm[np.isfinite(depths_mm)]
    return ScalpMap(face_mm, vertex_mm, float(np.median(depths_mm)) if len(depths_mm) else None)


def locate_skin(bone: Bone) -> SurfaceLocator | None:
    """Return None if the input is no CT, or shows no skin, as a dry specimen does."""
    if bone.ct is None:
        return None
    ct = subsample_ct(bone.ct, 0.6 * _SKIN_SPACING_MM)
    try:
        return SurfaceLocator(extract_skin(ct, _SKIN_SPACING_MM, bone.mask))
    except InputError:
        return None


def measure_scalp(
    skin: SurfaceLocator | None, parts: list[Part], measurements: list[PartMeasurements]
) -> list[ScalpMap | None]:
    """Return each part's map, or None if there is no skin near the part."""
    return [
        _map_part(skin, part, measured.face_points_mm) if skin else None
        for part, measured in zip(parts, measurements, strict=True)
    ]
