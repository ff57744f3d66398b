"""The shapes of a planned cut, as signed distances in mm that are positive in the removed space."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage
from scipy.spatial import KDTree
from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy
from vtkmodules.vtkCommonCore import vtkDoubleArray
from vtkmodules.vtkFiltersCore import vtkImplicitPolyDataDistance

from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.mesh import Mesh, compute_norms, dot, normalize_vectors
from cranioshape.geometry.meshing import extract_isosurface, orient_outward, smooth_mesh
from cranioshape.geometry.morphology import apply_maximum_filter
from cranioshape.geometry.resampling import compute_occupancy
from cranioshape.geometry.signed_distance import interpolate_volume
from cranioshape.geometry.surface_fitting import find_crossings, fit_surface
from cranioshape.geometry.transforms import transform_points
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.geometry.vtk_bridge import to_polydata

_RASTER_SIZE = 2048
_CURVE_STEP_MM = 0.1
_MAX_SELECTION_POINT_COUNT = 20_000
# A plane extends this far beyond its section, and decides the side of the points this near to it.
_PLANE_OVERHANG_MM = 6.0
_FIT_SPACING_MM = 1.5
WALL_EXTENSION_MM = 12.0
"""How far the wall of a mask that holds only bone continues through the air."""


@dataclass(frozen=True)
class BoxCut:
    lps_to_box: np.ndarray

    def compute_depths_mm(self, points_mm: np.ndarray) -> np.ndarray:
        half_sizes_mm = 1 / compute_norms(self.lps_to_box[:3, :3])
        beyond_mm = (np.abs(transform_points(self.lps_to_box, points_mm)) - 1) * half_sizes_mm
        return -compute_norms(beyond_mm.clip(0)) - beyond_mm.max(1).clip(max=0)


@dataclass(frozen=True)
class MeshCut:
    """The union of a closed mesh's shells."""

    mesh: Mesh

    def compute_depths_mm(self, points_mm: np.ndarray) -> np.ndarray:
        depths_mm = np.full(len(points_mm), -np.inf)
        for shell in sorted(self.mesh.split_components(), key=lambda shell: -len(shell.vertices)):
            # No point is nearer to a shell than to its bounding box.
            to_box_mm = compute_norms(
                points_mm - points_mm.clip(shell.vertices.min(0), shell.vertices.max(0))
            )
            indices = np.flatnonzero((to_box_mm == 0) | (-to_box_mm > depths_mm))
            if len(indices):
                function: Any = vtkImplicitPolyDataDistance()
                function.SetInput(to_polydata(orient_outward(shell)))
                function.FunctionValue(numpy_to_vtk(points_mm[indices]), values := vtkDoubleArray())
                depths_mm[indices] = np.maximum(depths_mm[indices], -vtk_to_numpy(values))
        return depths_mm


@dataclass(frozen=True)
class MaskCut:
    """The smooth surface that a mask samples."""

    surface: Mesh
    occupancy: Volume
    """Coarse. It gives the side of the points that are far from `surface`."""

    @classmethod
    def fit(cls, mask: Volume, bone_kji: np.ndarray | None = None) -> "MaskCut":
        """Fit the surface of `mask`, whose border is empty.

        Args:
            bone_kji: The remaining bone on the grid of `mask`, if only the mask's contact with it
                is a cut. The wall then continues through the air, midway between the two.
        """
        points_mm = mask.get_foreground_points_mm()
        margin_mm = mask.grid.spacing_kji_mm.max() + 2 * _FIT_SPACING_MM
        margin_mm += 0 if bone_kji is None else WALL_EXTENSION_MM
        grid = Grid.from_points(points_mm, _FIT_SPACING_MM, margin_mm)
        occupancy_kji = compute_occupancy(mask, grid).array_kji
        if bone_kji is None:
            # What is thinner than these voxels must still have a surface.
            is_thin = ~apply_maximum_filter(occupancy_kji > 0.5, True)[
                *(indices_kji := grid.find_voxel_indices(points_mm)).T
            ]
            occupancy_kji[*indices_kji[is_thin].T] = 1
        else:
            bone_occupancy_kji = compute_occupancy(Volume(bone_kji, mask.ijk_to_mm), grid).array_kji
            to_mask_mm, to_bone_mm = (
                ndimage.distance_transform_edt(first_kji <= second_kji, _FIT_SPACING_MM)
                for first_kji, second_kji in (
                    (occupancy_kji, bone_occupancy_kji),
                    (bone_occupancy_kji, occupancy_kji),
                )
            )
            is_inside = to_mask_mm < to_bone_mm.clip(max=WALL_EXTENSION_MM)
            occupancy_kji = is_inside.astype(np.float32)
        occupancy = Volume(occupancy_kji, grid.ijk_to_mm)
        outside_kji = ~mask.array_kji if bone_kji is None else bone_kji
        initial = smooth_mesh(extract_isosurface(occupancy), pass_band=0.1)
        return cls(fit_surface(initial, find_crossings(mask, outside_kji)), occupancy)

    @cached_property
    def _tree(self) -> KDTree:
        return build_kd_tree(self.surface.vertices)

    def compute_depths_mm(self, points_mm: np.ndarray) -> np.ndarray:
        distances_mm, nearest = self._tree.query(points_mm)
        to_plane_mm = dot(
            self.surface.vertices[nearest] - points_mm, self.surface.vertex_normals[nearest]
        )
        # The tangent plane is exact over a face; the vertex bounds the distance beyond an edge.
        magnitudes_mm = np.maximum(np.abs(to_plane_mm), distances_mm - _FIT_SPACING_MM)
        is_far = distances_mm > 3 * _FIT_SPACING_MM
        to_plane_mm[is_far] = interpolate_volume(self.occupancy, points_mm[is_far]) - 0.5
        return np.copysign(magnitudes_mm, to_plane_mm)


@dataclass(frozen=True)
class BoneSelection:
    """The bone that a markup selects, and other bone that its unbounded surfaces would cut too."""

    selected_mm: np.ndarray
    spared_mm: np.ndarray

    @cached_property
    def _trees(self) -> list[KDTree]:
        return [
            build_kd_tree(points_mm[:: len(points_mm) // _MAX_SELECTION_POINT_COUNT + 1])
            for points_mm in (self.selected_mm, self.spared_mm)
        ]

    def compute_depths_mm(self, points_mm: np.ndarray) -> np.ndarray:
        """Return the distances to the boundary midway between the two, or inf if there is none."""
        if not len(self.spared_mm):
            return np.full(len(points_mm), np.inf)
        to_selected_mm, to_spared_mm = (tree.query(points_mm, eps=0.05)[0] for tree in self._trees)
        return (to_spared_mm - to_selected_mm) / 2


@dataclass(frozen=True)
class Cone:
    """The rays from an apex through a closed curve."""

    apex_mm: np.ndarray
    axes: np.ndarray
    """(3, 3) orthonormal rows, of which the last points at the curve."""
    curve_mm: np.ndarray

    def to_offsets_mm(self, points_mm: np.ndarray) -> np.ndarray:
        return (points_mm - self.apex_mm) @ self.axes.T

    def project_points(self, points_mm: np.ndarray) -> np.ndarray:
        """Return the (N, 2) central projections onto a plane across the axis."""
        offsets_mm = self.to_offsets_mm(points_mm)
        return offsets_mm[:, :2] / offsets_mm[:, 2:].clip(1e-3)

    def contains(self, points_mm: np.ndarray) -> np.ndarray:
        polygon_xy, points_xy = map(self.project_points, (self.curve_mm, points_mm))
        min_xy, size = polygon_xy.min(0), np.ptp(polygon_xy, axis=0).max()
        scale = (_RASTER_SIZE - 3) / size
        image = Image.new("1", (_RASTER_SIZE, _RASTER_SIZE))
        ImageDraw.Draw(image).polygon(((polygon_xy - min_xy) * scale + 1).ravel().tolist(), fill=1)
        x, y = ((points_xy - min_xy) * scale + 1).clip(0, _RASTER_SIZE - 1).astype(int).T
        return np.asarray(image)[y, x] & ((points_mm - self.apex_mm) @ self.axes[2] > 0)


@dataclass(frozen=True)
class CurveCut:
    cone: Cone
    selection: BoneSelection

    def compute_depths_mm(self, points_mm: np.ndarray) -> np.ndarray:
        starts_mm = self.cone.curve_mm
        dense_mm = np.concatenate(
            [
                np.linspace(start, end, int(np.linalg.norm(end - start) / _CURVE_STEP_MM) + 2)
                for start, end in zip(starts_mm, np.roll(starts_mm, -1, 0), strict=True)
            ]
        )
        rays, offsets_mm = dense_mm - self.cone.apex_mm, points_mm - self.cone.apex_mm
        chords = build_kd_tree(normalize_vectors(rays)).query(normalize_vectors(offsets_mm))[0]
        distances_mm = compute_norms(offsets_mm) * np.sin(2 * np.arcsin(chords.clip(0, 1.4) / 2))
        is_inside = self.cone.contains(points_mm)
        distances_mm[is_inside] = np.minimum(
            distances_mm[is_inside], self.selection.compute_depths_mm(points_mm[is_inside])
        )
        return np.where(is_inside, distances_mm, -distances_mm)


@dataclass(frozen=True)
class CutPlane:
    origin_mm: np.ndarray
    """The centre of the bone's section."""
    normal: np.ndarray
    """The unit vector into the removed bone."""
    section_mm: np.ndarray
    """(N, 3): the voxels of the section, projected onto the plane."""


@dataclass(frozen=True)
class PlanesCut:
    """Each plane cuts only around its own section, as it would otherwise cut the other side too."""

    planes: Sequence[CutPlane]
    selection: BoneSelection

    def compute_depths_mm(self, points_mm: np.ndarray) -> np.ndarray:
        distances_mm, sides = np.full(len(points_mm), np.inf), np.zeros(len(points_mm))
        for plane in self.planes:
            heights_mm = (points_mm - plane.origin_mm) @ plane.normal
            lateral_mm = build_kd_tree(plane.section_mm).query(
                points_mm - heights_mm[:, None] * plane.normal, eps=0.05
            )[0]
            # The section widens with the height, so that a margin shifts an oblique cut as a plane.
            beyond_mm = (lateral_mm - _PLANE_OVERHANG_MM - np.abs(heights_mm)).clip(0)
            to_section_mm = np.hypot(heights_mm, beyond_mm)
            is_decided = (lateral_mm < _PLANE_OVERHANG_MM) & (to_section_mm < _PLANE_OVERHANG_MM)
            is_nearest = to_section_mm < distances_mm
            sides[is_nearest] = (np.copysign(1, heights_mm) * is_decided)[is_nearest]
            np.minimum(distances_mm, to_section_mm, out=distances_mm)
        sides[sides == 0] = self.selection.compute_depths_mm(points_mm[sides == 0])
        return np.copysign(distances_mm, sides)


type CutShape = BoxCut | MeshCut | MaskCut | CurveCut | PlanesCut
