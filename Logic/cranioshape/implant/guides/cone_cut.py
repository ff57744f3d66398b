"""A cut around a closed outline. Its wall is a cone or a prism, so a straight blade lies in it."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from cranioshape.geometry.mesh import build_orthonormal_frames, dot, normalize_vectors
from cranioshape.geometry.morphology import dilate
from cranioshape.geometry.transforms import build_affine, transform_points
from cranioshape.geometry.volume import Volume
from cranioshape.implant.guides.specimen import (
    MAX_EXCESS_MM,
    Face,
    Specimen,
    evaluate_on_grid,
    measure_mask_distances_mm,
)

_VAULT_RADIUS_MM, _MIN_APEX_DISTANCE_MM = 75.0, 40.0
_PRIOR_WEIGHT = 0.01
_MIN_SCALE = 0.3
_PIXEL_MM, _OUTLINE_MARGIN_MM = 0.3, 22.0
_CLOSING_MM, _OUTLINE_BLUR_MM = 2.5, 1.5
# Where the bone ends in a free edge, the outline passes it by this much.
_OVERRUN_MM = 3.0
_MIN_OPENING_MM = 1.5


@dataclass(frozen=True)
class Projection:
    """A central projection from an apex under the bone, onto a plane through the cut."""

    lps_to_cone: np.ndarray
    """A rigid (4, 4) map whose z axis points out of the bone."""
    convergence_per_mm: float
    """The reciprocal of the apex's distance; 0 for a prism."""

    @property
    def axis(self) -> np.ndarray:
        return self.lps_to_cone[2, :3]

    def project_points(self, points_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (N, 2) images of (N, 3) points, and their (N,) distances over the plane's."""
        local_mm = transform_points(self.lps_to_cone, points_mm)
        scales = (1 + self.convergence_per_mm * local_mm[:, 2]).clip(0.01)
        return local_mm[:, :2] / scales[:, None], scales


@dataclass(frozen=True)
class ConeCut:
    projection: Projection
    corner_mm: np.ndarray
    """The position of the first pixel in the projection's plane."""
    depths_xy_mm: np.ndarray
    """The signed distance from the wall at each pixel of that plane, positive inside."""
    is_through: bool
    """Whether the specimen has the bone's full thickness anywhere, instead of a floor."""

    def compute_depths_mm(self, points_mm: np.ndarray) -> np.ndarray:
        """Return the signed distances of (N, 3) points from the wall, positive inside it."""
        images_mm, scales = self.projection.project_points(points_mm)
        pixels = (images_mm - self.corner_mm).T / _PIXEL_MM
        return scales * ndimage.map_coordinates(self.depths_xy_mm, pixels, order=1, mode="nearest")

    def list_blade_directions(self, points_mm: np.ndarray) -> list[np.ndarray]:
        """Return the one (N, 3) array of outward directions in which a blade fits the wall."""
        projection = self.projection
        slopes = projection.convergence_per_mm * projection.project_points(points_mm)[0]
        return [normalize_vectors(slopes @ projection.lps_to_cone[:2, :3] + projection.axis)]


def _fit_projection(specimen: Specimen, outward_normal: np.ndarray) -> Projection:
    """Find the apex whose rays are most nearly tangent to the specimen's face."""
    face, frame = specimen.face, build_orthonormal_frames(outward_normal)
    centre_mm = np.average(face.points_mm, 0, face.areas_mm2)
    offsets_mm = face.points_mm - centre_mm
    # A ray is outward_normal + tilt + convergence * offset, which is linear in the unknowns.
    jacobian = np.c_[face.normals @ frame[:2].T, dot(face.normals, offsets_mm) / _VAULT_RADIUS_MM]
    slopes, prior = face.normals @ outward_normal, np.array([0.0, 0.0, 1.0])
    max_depth_mm = max(-((specimen.surface.vertices - centre_mm) @ outward_normal).min(), 1)
    max_convergence = _VAULT_RADIUS_MM * min(
        1 / _MIN_APEX_DISTANCE_MM, (1 - _MIN_SCALE) / max_depth_mm
    )
    parameters = prior
    for scale in np.geomspace(0.6, 0.1, 12):
        # A floor under the specimen is tangent to no ray, so large residuals lose their weight.
        weights = face.areas_mm2 / (1 + ((jacobian @ parameters + slopes) / scale) ** 2)
        weighted = jacobian.T * (weights / face.areas_mm2.sum())
        prior_weights = _PRIOR_WEIGHT * scale * np.array([1, 1, 0.3])
        matrix = weighted @ jacobian + np.diag(prior_weights)
        vector = prior_weights * prior - weighted @ slopes
        convergence = np.clip(np.linalg.solve(matrix, vector)[2], 0, max_convergence)
        tilt = np.linalg.solve(matrix[:2, :2], vector[:2] - matrix[:2, 2] * convergence)
        parameters = np.r_[tilt / max(np.linalg.norm(tilt), 1), convergence]
    ray = outward_normal + parameters[:2] @ frame[:2]
    axes = build_orthonormal_frames(normalize_vectors(ray))
    return Projection(
        build_affine(axes, -axes @ centre_mm),
        float(parameters[2] / _VAULT_RADIUS_MM / np.linalg.norm(ray)),
    )


def _trace_outline(projection: Projection, points_mm: np.ndarray, face: Face) -> ConeCut:
    """Return the cone whose smooth outline encloses the silhouette of `points_mm`."""
    images_mm = projection.project_points(points_mm)[0]
    corner_mm = images_mm.min(0) - _OUTLINE_MARGIN_MM
    shape = np.ceil((images_mm.max(0) + _OUTLINE_MARGIN_MM - corner_mm) / _PIXEL_MM).astype(int)

    def measure_distances_mm(sites_mm: np.ndarray) -> np.ndarray:
        is_empty = np.ones(shape, bool)
        is_empty[*np.rint((sites_mm - corner_mm) / _PIXEL_MM).astype(int).T] = False
        return ndimage.distance_transform_edt(is_empty, _PIXEL_MM)

    def blur(values_mm: np.ndarray) -> np.ndarray:
        return ndimage.gaussian_filter(values_mm, _OUTLINE_BLUR_MM / _PIXEL_MM, truncate=3)

    outside_mm = measure_distances_mm(images_mm)
    is_dilated = ndimage.binary_fill_holes(outside_mm < _CLOSING_MM)
    inside_mm = ndimage.distance_transform_edt(is_dilated, _PIXEL_MM) - _CLOSING_MM - _PIXEL_MM / 2
    raw_mm = np.where(is_dilated, inside_mm, -outside_mm).astype(np.float32)
    # Blurring cuts corners, and each step returns what it has cut from the specimen.
    depths_mm = blur(raw_mm)
    for _ in range(3):
        depths_mm += blur((raw_mm - depths_mm).clip(0))
    from_face_mm = measure_distances_mm(projection.project_points(face.points_mm)[0])
    is_through = (raw_mm > 0) & (from_face_mm > _MIN_OPENING_MM)
    depths_mm += blur((from_face_mm - np.abs(raw_mm) - 2).clip(0, _OVERRUN_MM))

    # The wall leans, so a point is nearer to it than to the outline within the plane.
    positions_mm = np.indices(shape) * _PIXEL_MM + corner_mm[:, None, None]
    radial_mm = (positions_mm * np.gradient(depths_mm, _PIXEL_MM)).sum(0)
    depths_mm /= np.hypot(1, projection.convergence_per_mm * (depths_mm - radial_mm))
    return ConeCut(projection, corner_mm, depths_mm, bool(is_through.any()))


def fit_cone_cut(specimen: Specimen, interior_point_mm: np.ndarray) -> ConeCut:
    """Return the cone that encloses `specimen`, and opens away from `interior_point_mm`."""
    surface = specimen.surface
    rays = normalize_vectors(surface.vertices - interior_point_mm)
    weights = surface.vertex_areas * dot(surface.vertex_normals, rays).clip(0)
    outward_normal = normalize_vectors(weights @ (surface.vertex_normals + rays / 2))
    return _trace_outline(
        _fit_projection(specimen, outward_normal), surface.vertices, specimen.face
    )


def compute_cone_hole_mm(specimen: Specimen, cut: ConeCut) -> np.ndarray:
    """Return the signed distance of the hole on the specimen's grid, positive inside.

    The hole takes the wedge of bone between the region and the wall. Where bone runs on inside
    the cone, as the orbit's roof does, the region's own surface is the floor. So it is
    for a region that only thins the bone, which must not become a hole through it.
    """
    grid, region_mm = specimen.occupancy.grid, specimen.depths_mm
    wall_mm = evaluate_on_grid(cut.compute_depths_mm, grid, 2.0)
    band = Volume((np.abs(wall_mm) < 1.5) & (region_mm > -MAX_EXCESS_MM - 2), grid.ijk_to_mm)
    wall_mm[band.array_kji] = cut.compute_depths_mm(band.get_foreground_points_mm())

    if not cut.is_through:
        return np.minimum(wall_mm, region_mm)
    is_near = specimen.is_bone & (wall_mm > 0) & (region_mm > -MAX_EXCESS_MM - 1.5)
    labels_kji = ndimage.label(is_near)[0]
    is_attached = np.isin(labels_kji, np.unique(labels_kji[is_near & (region_mm > 0)]))
    is_wedge = is_attached & (region_mm > -MAX_EXCESS_MM)
    is_kept = is_near & ~is_wedge & (region_mm < -1)
    is_kept &= dilate(is_kept & (wall_mm > 0.5), 1)
    from_kept_mm = measure_mask_distances_mm(is_kept, grid)
    wedge_mm = np.minimum(region_mm + MAX_EXCESS_MM, from_kept_mm - MAX_EXCESS_MM)
    return np.minimum(wall_mm, np.maximum(region_mm, wedge_mm))
