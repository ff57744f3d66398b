"""Measures the final mesh against the bone. The preform only selects the measured points."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from vtkmodules.vtkCommonCore import reference
from vtkmodules.vtkCommonDataModel import vtkStaticCellLocator

from cranioshape.geometry.closest_points import SurfaceLocator, build_kd_tree
from cranioshape.geometry.mesh import Mesh, build_orthonormal_frames, dot, normalize_vectors
from cranioshape.geometry.signed_distance import interpolate_volume
from cranioshape.geometry.volume import Volume
from cranioshape.geometry.vtk_bridge import to_polydata
from cranioshape.implant.edge_measurements import EdgeMeasurements, measure_edge
from cranioshape.implant.features import Hole
from cranioshape.implant.part import Part
from cranioshape.implant.preform import CONTACT_MM
from cranioshape.schema.settings import INLAY, ONLAY

_RAY_COUNT = 2500
_RIM_POINT_COUNT = 1500
_BAND_MM = (1.0, 2.5)
COVERED_WITHIN_MM = 2.0


@dataclass(frozen=True)
class PartMeasurements:
    face_mm2: float
    face_points_mm: np.ndarray
    """(N, 3) on the outer face, away from the rim and from holes."""
    thickness_mm: np.ndarray
    """(N,) along the normals there."""
    min_thickness_mm: float
    """The 2nd percentile of those, as a ray that grazes an edge measures no wall."""
    min_wall_thickness_mm: float
    """The same over all free faces, those of inner walls too."""
    wall_points_mm: np.ndarray
    """(M, 3) on the wall of the defect."""
    gaps_mm: np.ndarray
    """(M,) from those to the part."""
    uncovered_fraction: float
    """The fraction of the missing bone that lies over 2 mm from the part."""
    steps_mm: np.ndarray
    """How far the outer face stands above the bone's, at points along the rim."""
    penetration_mm: float
    collision_mm: float
    """The maximum penetration of bone along the insertion axis."""
    enclosed_screw_hole_count: int
    """The number of screw holes that the part surrounds completely."""
    edge: EdgeMeasurements


def _sample_indices(is_eligible: np.ndarray, count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(np.flatnonzero(is_eligible))[:count]


def _measure_thickness_mm(mesh: Mesh, vertices: np.ndarray) -> np.ndarray:
    locator: Any = vtkStaticCellLocator()
    locator.SetDataSet(to_polydata(mesh))
    locator.BuildLocator()
    start_mm, length_mm = 0.05, float(np.linalg.norm(np.ptp(mesh.vertices[::8], axis=0))) + 5
    points_mm, normals = mesh.vertices[vertices], mesh.vertex_normals[vertices]
    parameter: Any
    parameter, hit_point, weights, sub_id = reference(0.0), [0.0] * 3, [0.0] * 3, reference(0)
    ends = ((points_mm - start_mm * normals).tolist(), (points_mm - length_mm * normals).tolist())
    hit_parameters = [
        parameter.get()
        if locator.IntersectWithLine(start, end, 1e-6, parameter, hit_point, weights, sub_id)
        else 0
        for start, end in zip(*ends, strict=True)
    ]
    return start_mm + np.array(hit_parameters) * (length_mm - start_mm)


def _measure_steps_mm(part: Part, edge_mm: np.ndarray, table_mm: np.ndarray) -> np.ndarray:
    """Compare the outer face's edge with the bone's outer table across the gap."""
    tree, normals = part.preform.face
    edge_mm = edge_mm[tree.query(edge_mm)[0] < 1]  # not on a tab, or on a trimmed wall
    # A lip or an onlay stands above the bone by design.
    if part.design.edge != INLAY or not len(edge_mm) or not len(table_mm):
        return np.zeros(0)
    distances_mm, nearest = build_kd_tree(table_mm).query(edge_mm, min(12, len(table_mm)))
    distances_mm, nearest = (
        distances_mm.reshape(len(edge_mm), -1),
        nearest.reshape(len(edge_mm), -1),
    )
    outward_normal = normalize_vectors(normals[tree.query(edge_mm, min(30, tree.n))[1]].mean(1))
    steps_mm = ((edge_mm - table_mm[nearest].mean(1)) * outward_normal).sum(1)
    return steps_mm[distances_mm[:, 0] < 2 * _BAND_MM[1] + part.design.clearance_mm]


def is_hole_enclosed(mesh: Mesh, screw: Hole) -> bool:
    axes = build_orthonormal_frames(screw.outward_normal)
    is_near = np.abs(mesh.vertices @ axes[0] - screw.entry_mm @ axes[0]) < screw.radius_mm + 0.2
    x, y, axial_mm = axes @ (mesh.vertices[is_near] - screw.entry_mm).T
    on_wall = (np.hypot(x, y) < screw.radius_mm + 0.2) & (np.abs(axial_mm) < 8)
    return bool(np.histogram(np.arctan2(y, x)[on_wall], 6, (-np.pi, np.pi))[0].all())


def _is_clear_of_holes(part: Part, points_mm: np.ndarray) -> np.ndarray:
    if not (holes := part.screw_holes + part.drainage_holes):
        return np.ones(len(points_mm), bool)
    entry_tree = build_kd_tree(np.array([hole.entry_mm for hole in holes]))
    max_distance_mm = max(hole.radius_mm for hole in holes) + 1.5
    return np.isinf(entry_tree.query(points_mm, distance_upper_bound=max_distance_mm)[0])


def _measure_gaps_mm(
    part: Part, wall_mm: np.ndarray, near_rim: SurfaceLocator | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the points of `wall_mm` that the part must meet, and their distances to it."""
    if part.contour and part.design.edge == ONLAY:  # it meets the outer table, not the wall
        offsets_mm = part.contour.offsets_mm
        is_under = (offsets_mm > 0.5) & (offsets_mm < part.design.effective_overlap_mm - 0.5)
        is_under &= part.contour.margins_mm > 1
        under_mm = part.contour.mesh.vertices[_sample_indices(is_under, _RIM_POINT_COUNT)]
        wall_mm = part.host_bone.find_nearest_points_mm(under_mm)
        wall_mm = wall_mm[_is_clear_of_holes(part, wall_mm)]
    elif thickness_mm := part.design.thickness_mm:  # a thin part leaves the wall below it bare
        wall_mm = wall_mm[
            interpolate_volume(part.preform.face_distance_fields_mm[0], wall_mm) < thickness_mm
        ]
    if not len(wall_mm) or not near_rim:
        return np.zeros((0, 3)), np.zeros(0)
    return wall_mm, near_rim.find_closest(wall_mm).distances


def _measure_uncovered_fraction(part: Part) -> float:
    """Leave out what the design itself takes away: bone behind a thin plate, and holes."""
    design, preform = part.design, part.preform
    mesh = part.mesh if part.unbent_mesh is None else part.unbent_mesh
    points_mm = preform.face[0].data[:: preform.face[0].n // _RAY_COUNT + 1]
    if not design.thickness_mm and design.edge != ONLAY:
        inside = Volume(
            preform.signed_distance_mm.array_kji > 0, preform.signed_distance_mm.ijk_to_mm
        )
        points_mm = inside.get_foreground_points_mm(_RAY_COUNT)
        points_mm = points_mm[interpolate_volume(preform.bone_occupancy, points_mm) < 0.5]
    max_distance_mm = COVERED_WITHIN_MM + max(design.clearance_mm - 0.5, 0)
    distances_mm, nearest = build_kd_tree(mesh.vertices).query(points_mm, eps=0.1)
    is_uncovered = distances_mm > max_distance_mm
    offsets_mm = points_mm - mesh.vertices[nearest]
    is_uncovered &= dot(offsets_mm, mesh.vertex_normals[nearest]) > 0
    for hole in part.screw_holes + part.drainage_holes:
        radii_mm = np.linalg.norm(np.cross(points_mm - hole.entry_mm, hole.outward_normal), axis=1)
        is_uncovered &= radii_mm > hole.radius_mm
    return float(is_uncovered.mean())


def measure_part(part: Part) -> PartMeasurements:
    mesh, preform, host_bone, clearance_mm = (
        part.mesh,
        part.preform,
        part.host_bone,
        part.design.clearance_mm,
    )
    rim_mm = _BAND_MM[1] + clearance_mm
    from_bone_mm, facing = (
        host_bone.measure_distances_mm(mesh.vertices, rim_mm),
        preform.compute_facing(mesh),
    )
    is_clear_of_holes, is_free = _is_clear_of_holes(part, mesh.vertices), from_bone_mm == rim_mm
    is_outer = is_clear_of_holes & (facing > 0.6)
    # A part that is all rim, or has no outer face, is measured on what it has.
    candidate_masks = (is_outer & is_free, is_outer, facing == facing.max())
    face_indices = _sample_indices(next(mask for mask in candidate_masks if mask.any()), _RAY_COUNT)
    has_inner_walls = part.design.edge != ONLAY
    free_indices = _sample_indices(is_clear_of_holes & is_free & has_inner_walls, _RAY_COUNT // 2)
    thickness_mm = _measure_thickness_mm(mesh, np.r_[face_indices, free_indices])
    face_mm, walls_mm = np.split(thickness_mm, [len(face_indices)])

    bone = host_bone.surface
    from_rim_mm = preform.rim.query(bone.vertices, distance_upper_bound=_BAND_MM[1], workers=-1)[0]
    wall_mm = bone.vertices[_sample_indices(from_rim_mm < CONTACT_MM / 2, _RIM_POINT_COUNT)]
    is_table = (
        (from_rim_mm > _BAND_MM[0])
        & np.isfinite(from_rim_mm)
        & (preform.compute_facing(bone) > 0.5)
    )
    edge_indices = _sample_indices(
        is_outer & (from_bone_mm > clearance_mm + 0.5) & ~is_free, _RIM_POINT_COUNT
    )
    path_indices = np.r_[
        _sample_indices(from_bone_mm < _BAND_MM[0], 6000),
        _sample_indices(from_bone_mm >= _BAND_MM[0], 3000),
    ]
    is_near = ~is_free[mesh.triangles[:, 0]]
    near_rim = SurfaceLocator(mesh.select_triangles(is_near)) if is_near.any() else None
    wall_mm, gaps_mm = _measure_gaps_mm(part, wall_mm, near_rim)
    return PartMeasurements(
        face_mm2=float(mesh.vertex_areas[facing > 0.35].sum()),
        face_points_mm=mesh.vertices[face_indices],
        thickness_mm=face_mm,
        min_thickness_mm=float(np.quantile(face_mm, 0.02)),
        min_wall_thickness_mm=float(np.quantile(walls_mm if len(walls_mm) else face_mm, 0.02)),
        wall_points_mm=wall_mm,
        gaps_mm=gaps_mm,
        uncovered_fraction=_measure_uncovered_fraction(part),
        steps_mm=_measure_steps_mm(part, mesh.vertices[edge_indices], bone.vertices[is_table]),
        penetration_mm=host_bone.measure_penetration_mm(mesh.vertices[~is_free]),
        collision_mm=host_bone.measure_path_penetration_mm(
            mesh.vertices[path_indices], part.insertion_axis
        ),
        enclosed_screw_hole_count=sum(is_hole_enclosed(mesh, screw) for screw in part.screw_holes),
        edge=measure_edge(part, from_bone_mm, mesh.vertices[face_indices], near_rim),
    )
