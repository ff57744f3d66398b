"""The smooth outer surface over a defect and the bone around it, on which edges and screws lie."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from cranioshape.geometry.closest_points import SurfaceLocator, build_kd_tree
from cranioshape.geometry.mesh import Mesh, compute_norms, dot, normalize_vectors
from cranioshape.geometry.meshing import extract_contour, smooth_mesh
from cranioshape.geometry.resampling_cache import CachedResampler
from cranioshape.geometry.sheets import trim_sheet
from cranioshape.geometry.signed_distance import interpolate_volume, mask_near_points
from cranioshape.geometry.volume import Volume
from cranioshape.implant.envelope import ENVELOPE_SPACING_MM, Envelope
from cranioshape.implant.guides.site import Site
from cranioshape.schema.errors import InputError

BLEND_WIDTH_MM = 10.0
"""A lip rises from the outer face over this distance."""
_MIN_FACING = 0.15
_MIN_COMPONENT_FRACTION = 0.1
_BOUNDARY_MM, _FAR_MM = 1.2, 30.0
_RAY_STEPS_MM = np.arange(2.0, 20.0, 1.5)


@dataclass(frozen=True)
class Contour:
    envelope: Envelope
    mesh: Mesh
    """An open surface, on the outer side of the envelope's cover."""
    normals: np.ndarray
    """(V, 3), smoothed."""
    margins_mm: np.ndarray
    """(V,): the distance within which a part may lie, up to an inward turn or another part."""
    outline: KDTree
    """Points on the curve in which the defect's wall meets `mesh`."""
    outline_length_mm: float

    @cached_property
    def tree(self) -> KDTree:
        return build_kd_tree(self.mesh.vertices)

    @cached_property
    def locator(self) -> SurfaceLocator:
        return SurfaceLocator(self.mesh)

    def measure_offsets_mm(self, points_mm: np.ndarray) -> np.ndarray:
        """Return the distances of points on `mesh` from the outline, positive over the bone."""
        wall_mm = interpolate_volume(self.envelope.wall_mm, points_mm)
        distances_mm = self.outline.query(points_mm, distance_upper_bound=_FAR_MM)[0]
        return np.copysign(distances_mm.clip(max=_FAR_MM), -wall_mm)

    @cached_property
    def offsets_mm(self) -> np.ndarray:
        """(V,): those distances at the vertices."""
        return self.measure_offsets_mm(self.mesh.vertices)

    def locate_points(self, points_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the heights of (N, 3) points above `mesh`, their offsets, and nearest vertices."""
        nearest = self.tree.query(points_mm)[1]
        normals, vertices_mm = self.normals[nearest], self.mesh.vertices[nearest]
        heights_mm = dot(points_mm - vertices_mm, normals)
        feet_mm = points_mm - heights_mm[:, None] * normals
        offsets_mm = self.measure_offsets_mm(feet_mm)
        offsets_mm[compute_norms(feet_mm - vertices_mm) > 1.5 * ENVELOPE_SPACING_MM] = _FAR_MM
        return heights_mm, offsets_mm, nearest

    @cached_property
    def coordinate_fields_mm(self) -> list[Volume]:
        """The height, the offset and the margin, around the edge of the defect; elsewhere NaN."""
        grid = self.envelope.grid
        is_edge = self.offsets_mm > -BLEND_WIDTH_MM
        points_mm = self.mesh.vertices[is_edge] + 1.5 * self.normals[is_edge]
        band = Volume(mask_near_points(points_mm, grid, 4.0), grid.ijk_to_mm)
        heights_mm, offsets_mm, nearest = self.locate_points(band.get_foreground_points_mm())
        fields_mm = np.full((3, *grid.shape_kji), np.nan, np.float32)
        fields_mm[:, band.array_kji] = heights_mm, offsets_mm, self.margins_mm[nearest]
        return [Volume(field_mm, grid.ijk_to_mm) for field_mm in fields_mm]

    @cached_property
    def coordinate_resamplers(self) -> list[CachedResampler]:
        return [CachedResampler(field_mm, np.nan) for field_mm in self.coordinate_fields_mm]


def _find_zero_crossings(mesh: Mesh, values: np.ndarray) -> np.ndarray:
    """Return the (N, 2, 3) segments in which the (V,) `values` are zero."""
    is_positive = values[mesh.triangles] > 0
    is_crossed = is_positive != np.roll(is_positive, -1, 1)
    starts, ends = mesh.triangles[is_crossed], np.roll(mesh.triangles, -1, 1)[is_crossed]
    fractions = (values[starts] / (values[starts] - values[ends]))[:, None]
    points_mm = (1 - fractions) * mesh.vertices[starts] + fractions * mesh.vertices[ends]
    return points_mm.reshape(-1, 2, 3)


def build_contour(
    envelope: Envelope,
    face: KDTree,
    interior_point_mm: np.ndarray,
    radius_mm: float,
    site: Site | None,
) -> Contour:
    """Return the cover where it faces away from `interior_point_mm`, within `radius_mm` of `face`.

    Raises:
        InputError: The outer face meets no bone.
    """
    cover = extract_contour(Volume(-envelope.cover_mm.array_kji, envelope.grid.ijk_to_mm), 0.0)
    sparse_face = build_kd_tree(face.data[::4])
    distances_mm = sparse_face.query(cover.vertices, eps=0.05, distance_upper_bound=radius_mm)[0]
    cover = smooth_mesh(cover.select_triangles(distances_mm[cover.triangles].max(1) < np.inf), 0.1)

    def compute_normals(mesh: Mesh) -> np.ndarray:
        return normalize_vectors(mesh.smooth_vertex_values(mesh.vertex_normals, 4))

    normals = compute_normals(cover)
    facing = dot(normals, normalize_vectors(cover.vertices - interior_point_mm))
    # Inner walls, as behind a sinus, may face outwards too, but other bone covers them.
    rays_mm = cover.vertices[:, None] + _RAY_STEPS_MM[:, None] * normals[:, None]
    facing[(interpolate_volume(envelope.cover_mm, rays_mm) < 0).any(1)] = -1
    if site:
        is_over_bone = interpolate_volume(envelope.wall_mm, cover.vertices) < 0
        facing[is_over_bone & site.is_dental(cover.vertices)] = -1
    facing = cover.smooth_vertex_values(facing, 8)
    outer = trim_sheet(cover, 10 * (facing - _MIN_FACING))
    nearest_triangles = build_kd_tree(outer.triangle_centres).query(sparse_face.data[::4])[1]
    counts = np.bincount(
        outer.component_labels[nearest_triangles], minlength=outer.component_labels.max() + 1
    )
    is_face = counts > _MIN_COMPONENT_FRACTION * counts.max()
    mesh = outer.select_triangles(is_face[outer.component_labels])

    segments_mm = _find_zero_crossings(mesh, interpolate_volume(envelope.wall_mm, mesh.vertices))
    if not len(segments_mm):
        raise InputError("the part's outer face meets no bone, so it can have no edge or screws")
    boundary = build_kd_tree(mesh.vertices[mesh.is_boundary_vertex])
    margins_mm = boundary.query(mesh.vertices, distance_upper_bound=8.0)[0].clip(max=8.0)
    return Contour(
        envelope,
        mesh,
        compute_normals(mesh),
        margins_mm - _BOUNDARY_MM,
        build_kd_tree(np.r_[segments_mm[:, 0], segments_mm.mean(1)]),
        float(compute_norms(segments_mm[:, 0] - segments_mm[:, 1]).sum()),
    )
