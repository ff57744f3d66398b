"""Independent checks of a written implant against its bone, using only the package's readers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from scipy import ndimage
from scipy.spatial import KDTree
from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy
from vtkmodules.vtkCommonCore import vtkDoubleArray
from vtkmodules.vtkFiltersCore import vtkImplicitPolyDataDistance, vtkMarchingCubes

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.volume import Volume
from cranioshape.geometry.vtk_bridge import from_polydata, run_filter, to_image, to_polydata


@dataclass(frozen=True)
class Inspection:
    is_solid: bool
    """One closed, outward manifold that does not intersect itself, after reloading."""
    penetration_mm: float
    collision_mm: float
    gap_mm: float
    """The median over the defect's wall."""
    steps_mm: np.ndarray
    """From the intact skull's outer surface, 1 to 2 mm inside the rim, to the part."""


def has_self_intersection(mesh: trimesh.Trimesh) -> bool:
    """Return whether an edge passes through a triangle with which it shares no vertex."""
    edges, corners = mesh.edges_unique, mesh.triangles
    starts, edge_vectors = mesh.vertices[edges[:, 0]], np.diff(mesh.vertices[edges], axis=1)[:, 0]
    search_radius = mesh.edges_unique_length.max() / 2
    search_radius += np.linalg.norm(corners - mesh.triangles_center[:, None], axis=2).max()
    triangle_tree = KDTree(mesh.triangles_center)
    plane_offsets = np.einsum("nd,nd->n", mesh.face_normals, corners[:, 0])
    for edge_batch in np.array_split(np.arange(len(edges)), len(edges) // 20_000 + 1):
        midpoint_tree = KDTree(starts[edge_batch] + edge_vectors[edge_batch] / 2)
        pairs = midpoint_tree.sparse_distance_matrix(
            triangle_tree, search_radius, output_type="ndarray"
        )
        edge, face = edge_batch[pairs["i"]], pairs["j"]
        start_distances = (
            np.einsum("nd,nd->n", mesh.face_normals[face], starts[edge]) - plane_offsets[face]
        )
        end_distances = start_distances + np.einsum(
            "nd,nd->n", mesh.face_normals[face], edge_vectors[edge]
        )
        is_crossing = (start_distances * end_distances < 0) & (
            np.minimum(abs(start_distances), abs(end_distances)) > 1e-5
        )
        edge, face, fractions = (
            edge[is_crossing],
            face[is_crossing],
            (start_distances / (start_distances - end_distances + 1e-30))[is_crossing],
        )
        points = starts[edge] + fractions[:, None] * edge_vectors[edge]
        if (
            len(points)
            and (trimesh.triangles.points_to_barycentric(corners[face], points) > 1e-4).all(1).any()
        ):
            return True
    return False


def is_solid(path: Path) -> bool:
    mesh = trimesh.load_mesh(path)
    return bool(mesh.is_volume and mesh.body_count == 1 and not has_self_intersection(mesh))


def _run_marching_cubes(volume: Volume) -> Mesh:
    cubes = vtkMarchingCubes()
    cubes.SetValue(0, 0.5)
    image = to_image(np.pad(volume.array_kji.astype(np.float32), 1))
    mesh = from_polydata(run_filter(cubes, image))
    return mesh.with_vertices(mesh.vertices - 1).apply_transform(volume.ijk_to_mm)


def _create_distance_function(surface: Mesh) -> Any:
    """Return a function that gives points' distances from a closed surface, negative inside."""
    field = vtkImplicitPolyDataDistance()
    field.SetInput(to_polydata(surface))

    def compute_distances_mm(points_mm: np.ndarray) -> np.ndarray:
        values = vtkDoubleArray()
        if not len(points_mm):
            return np.zeros(0)
        field.FunctionValue(numpy_to_vtk(np.ascontiguousarray(points_mm, float)), values)
        return vtk_to_numpy(values).copy()

    return compute_distances_mm


def _sample_mask(mask: Volume, points_mm: np.ndarray) -> np.ndarray:
    return ndimage.map_coordinates(mask.array_kji, mask.grid.to_indices_kji(points_mm).T, order=0)


def measure_intrusions_mm(
    part: trimesh.Trimesh, direction: list[float], bone: Volume
) -> tuple[float, float]:
    """Return the depth of `part` in `bone` when seated, and while lifted along `direction`."""
    bone = bone.crop(bone.grid.get_bounding_box(trimesh.bounds.corners(part.bounds), 8))
    compute_bone_distances_mm = _create_distance_function(_run_marching_cubes(bone))

    def compute_max_penetration_mm(points_mm: np.ndarray) -> float:
        occupancy = ndimage.map_coordinates(
            bone.array_kji, bone.grid.to_indices_kji(points_mm).T, float, 1
        )
        inside_mm = points_mm[occupancy > 0.5]
        return float(
            np.abs(compute_bone_distances_mm(inside_mm[:: len(inside_mm) // 2000 + 1])).max(
                initial=0
            )
        )

    dilated_bone = Volume(ndimage.maximum_filter(bone.array_kji > 0.5, 7), bone.ijk_to_mm)
    probe_points_mm = np.r_[
        part.vertices[_sample_mask(dilated_bone, part.vertices)], part.vertices[::10]
    ]
    path_offsets_mm = np.r_[np.arange(0.25, 10, 0.25), np.arange(10, 60, 1.5)]
    return compute_max_penetration_mm(np.r_[part.vertices, part.triangles_center]), max(
        compute_max_penetration_mm(probe_points_mm + offset_mm * np.array(direction))
        for offset_mm in path_offsets_mm
    )


def inspect_implant(
    path: Path, direction: list[float], bone: Volume, missing: Volume
) -> Inspection:
    """Measure the implant at `path`. `missing` is the ground truth, on the grid of `bone`."""
    part = trimesh.load_mesh(path)
    centre_mm = bone.get_foreground_points_mm(5000).mean(0)
    bone, missing = (
        volume.crop(volume.grid.get_bounding_box(trimesh.bounds.corners(part.bounds), 8))
        for volume in (bone, missing)
    )
    bone_surface = _run_marching_cubes(bone)
    penetration_mm, collision_mm = measure_intrusions_mm(part, direction, bone)
    compute_part_distances_mm = _create_distance_function(Mesh(part.vertices, part.faces))

    outside_mm = bone_surface.vertices + 0.4 * bone_surface.vertex_normals
    wall_mm = bone_surface.vertices[_sample_mask(missing, outside_mm)]
    intact_kji = (bone.array_kji | missing.array_kji).astype(np.float32)
    intact = _run_marching_cubes(Volume(ndimage.gaussian_filter(intact_kji, 1.0), bone.ijk_to_mm))
    rays = intact.vertices - centre_mm
    is_outer = (intact.vertex_normals * rays).sum(1) > 0.7 * np.linalg.norm(rays, axis=1)
    is_outer &= _sample_mask(missing, intact.vertices - 0.8 * intact.vertex_normals)
    wall_distances_mm = KDTree(wall_mm).query(intact.vertices[is_outer], distance_upper_bound=2)[0]
    edge_mm = intact.vertices[is_outer][(wall_distances_mm > 1) & (wall_distances_mm < 2)]
    return Inspection(
        is_solid=is_solid(path),
        penetration_mm=penetration_mm,
        collision_mm=collision_mm,
        gap_mm=float(np.median(np.abs(compute_part_distances_mm(wall_mm[::4])))),
        steps_mm=np.abs(compute_part_distances_mm(edge_mm[::2])),
    )
