"""The bone's surface as a guide meets it: seen along the lift axis, and without voxel noise."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage, sparse, special
from scipy.spatial import KDTree

from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.mesh import Mesh, build_orthonormal_frames, compute_norms
from cranioshape.geometry.meshing import extract_contour
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.signed_distance import (
    accumulate_along_k,
    interpolate_volume,
    mask_near_points,
)
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Grid, Volume

_SPACING_MM = 1.25
_MIN_BLUR_MM, _BLUR_VOXELS = 1.2, 0.55
_MIN_FACING = 0.12
# The fraction of bone, and of what it hides, around a point in a recess such as the orbit.
_RECESS_BLUR_MM, _MAX_RECESS_FRACTION = 7.0, 0.64


def create_aligned_grid(
    axis: np.ndarray, points_mm: np.ndarray, spacing_mm: float, margin_mm: float
) -> Grid:
    """Return a grid around `points_mm` whose k axis is `axis`."""
    axes = build_orthonormal_frames(axis)
    return Grid.from_points(points_mm @ axes.T, spacing_mm, margin_mm).apply_transform(
        build_affine(axes.T)
    )


def compute_edge_lengths_mm(mesh: Mesh) -> sparse.csr_array:
    """Return `mesh` as a (V, V) graph, for shortest paths."""
    edges = mesh.adjacency.tocoo()
    lengths_mm = compute_norms(mesh.vertices[edges.row] - mesh.vertices[edges.col]) + 1e-6
    # The shortest paths of scipy 1.13, which Slicer 5.10 bundles, need 32-bit indices.
    return sparse.csr_array((lengths_mm, tuple(np.array(edges.coords, np.int32))), edges.shape)


@dataclass(frozen=True)
class Seat:
    intact: Volume
    lift_axis: np.ndarray
    shadow: Volume
    """The occupancy of the bone and the obstacles, swept against `lift_axis`, which is k."""
    blur_mm: float

    @classmethod
    def create(
        cls,
        intact: Volume,
        obstacles_mm: tuple[np.ndarray, ...],
        lift_axis: np.ndarray,
        points_mm: np.ndarray,
        margin_mm: float,
    ) -> "Seat":
        """Return the seat within `margin_mm` of the bounding box of `points_mm`."""
        grid = create_aligned_grid(lift_axis, points_mm, _SPACING_MM, margin_mm)
        # The sweep takes half steps, so that it skips no thin bone.
        depth, height, width = grid.shape_kji
        halved = Grid((2 * depth - 1, height, width), grid.ijk_to_mm @ np.diag([1, 1, 0.5, 1]))
        shadow_kji = accumulate_along_k(np.maximum, resample_volume(intact, halved).array_kji[::-1])
        shadow_kji = np.ascontiguousarray(shadow_kji[::-2])
        blur_mm = max(_MIN_BLUR_MM, _BLUR_VOXELS * intact.grid.spacing_kji_mm.max())
        if obstacles_mm:
            is_obstacle = mask_near_points(np.concatenate(obstacles_mm), grid, blur_mm)
            shadow_kji[accumulate_along_k(np.logical_or, is_obstacle[::-1])[::-1]] = 1
        return cls(intact, lift_axis, Volume(shadow_kji, grid.ijk_to_mm), blur_mm)

    @cached_property
    def heights_mm(self) -> Volume:
        """The signed distance above the smoothed shadow, valid to about twice `blur_mm`."""
        # Bone that is thinner than a voxel never reaches an occupancy of 1, so it is renormalized.
        shadow_kji = self.shadow.array_kji
        columns = shadow_kji[0]
        shadow_kji = shadow_kji / np.where(columns > 0.5, columns, np.float32(1))
        blurred = ndimage.gaussian_filter(
            shadow_kji, self.blur_mm / _SPACING_MM, mode="nearest", truncate=3.5
        )
        heights_mm = -self.blur_mm * special.ndtri(blurred.clip(1e-3, 1 - 1e-3))
        return Volume(heights_mm.astype(np.float32), self.shadow.ijk_to_mm)

    @cached_property
    def surface(self) -> Mesh:
        heights_mm = self.heights_mm
        return extract_contour(Volume(-heights_mm.array_kji, heights_mm.ijk_to_mm), 0.0)

    @cached_property
    def tree(self) -> KDTree:
        return build_kd_tree(self.surface.vertices)

    @cached_property
    def edge_lengths_mm(self) -> sparse.csr_array:
        return compute_edge_lengths_mm(self.surface)

    @cached_property
    def is_bearing(self) -> np.ndarray:
        """(V,): whether each vertex is on bone that faces a guide, outside any recess."""
        vertices, normals = self.surface.vertices, self.surface.vertex_normals
        probes_mm = vertices - (self.blur_mm * np.arange(-0.5, 1.6, 0.4))[:, None, None] * normals
        is_bone = (interpolate_volume(self.intact, probes_mm) > 0.5).any(0)
        coarse_kji = self.shadow.array_kji[::3, ::3, ::3]
        fractions = Volume(
            ndimage.gaussian_filter(
                coarse_kji, _RECESS_BLUR_MM / (3 * _SPACING_MM), mode="nearest"
            ),
            self.shadow.ijk_to_mm @ np.diag([3, 3, 3, 1]),
        )
        is_open = interpolate_volume(fractions, vertices) < _MAX_RECESS_FRACTION
        return is_bone & is_open & (normals @ self.lift_axis > _MIN_FACING)

    def measure_path_lengths_mm(
        self, is_start: np.ndarray, is_allowed: np.ndarray, max_length_mm: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each vertex's distance from `is_start` over `is_allowed`, and its predecessor."""
        graph = self.edge_lengths_mm.copy()
        graph.data[~is_allowed[graph.indices]] = np.inf
        return sparse.csgraph.dijkstra(
            graph, True, np.flatnonzero(is_start), True, limit=max_length_mm, min_only=True
        )[:2]

    def find_overhang_top_mm(self, points_mm: np.ndarray) -> np.ndarray:
        """Return the highest point of the shadow that lies over any of (N, 3) `points_mm`."""
        grid = self.shadow.grid
        tops = ndimage.maximum_filter((self.shadow.array_kji > 0.2).sum(0), 3)
        _, j, i = grid.find_voxel_indices(points_mm).T
        highest = tops[j, i].argmax()
        return grid.to_positions_mm([tops[j, i][highest], j[highest], i[highest]])
