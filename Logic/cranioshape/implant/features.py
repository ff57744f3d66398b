"""Holes and tabs: their placement, and their signed distance fields."""

from dataclasses import dataclass

import numpy as np

from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.mesh import (
    build_orthonormal_frames,
    compute_smooth_step,
    normalize_vectors,
)
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.signed_distance import compute_smooth_minimum, interpolate_volume
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.implant.envelope import Envelope
from cranioshape.implant.host_bone import HostBone
from cranioshape.implant.preform import ImplantPreform
from cranioshape.schema.errors import InputError

TAB_THICKNESS_MM = 1.5
SCREW_MARGIN_MM = 2.2
TAB_ROOT_MM, _TAB_LENGTH_RANGE_MM = 6.0, (4.5, 20.0)
_MIN_DRAIN_RIM_DISTANCE_MM, _MAX_DRAIN_LENGTH_MM = 7.0, 16.0
_MAX_FACE_DISTANCE_MM, _MAX_TAB_HEIGHT_MM = 12.0, 10.0


@dataclass(frozen=True)
class Hole:
    entry_mm: np.ndarray
    outward_normal: np.ndarray
    radius_mm: float
    length_mm: float


@dataclass(frozen=True)
class Tab:
    root_mm: np.ndarray
    screw: Hole

    @classmethod
    def create(
        cls,
        preform: ImplantPreform,
        root_mm: np.ndarray,
        entry_mm: np.ndarray,
        outward_normal: np.ndarray,
        diameter_mm: float,
    ) -> "Tab":
        """Return a tab from the point of the outer face that is nearest to `root_mm`."""
        tree = preform.face[0]
        screw = Hole(entry_mm, outward_normal, diameter_mm / 2, 2.5)
        return cls(tree.data[tree.query(root_mm)[1]], screw)

    @property
    def half_width_mm(self) -> float:
        return self.screw.radius_mm + SCREW_MARGIN_MM

    def locate_points(self, points_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the heights of (..., 3) points over the centre line, and their depths in plan."""
        normal, span_mm = self.screw.outward_normal, self.screw.entry_mm - self.root_mm
        offsets_mm, tangent_mm = points_mm - self.root_mm, span_mm - (span_mm @ normal) * normal
        fractions = (offsets_mm @ tangent_mm / (tangent_mm @ tangent_mm)).clip(0, 1)
        offsets_mm -= fractions[..., None] * span_mm
        heights_mm = offsets_mm @ normal
        radial_mm = np.linalg.norm(offsets_mm - heights_mm[..., None] * normal, axis=-1)
        return heights_mm, self.half_width_mm - radial_mm

    def measure_depths_mm(self, points_mm: np.ndarray) -> np.ndarray:
        """Return the signed distances from the tab's outline, positive on it."""
        heights_mm, depths_mm = self.locate_points(points_mm)
        return np.minimum(depths_mm, _MAX_TAB_HEIGHT_MM - np.abs(heights_mm))


def format_point(point_mm: np.ndarray) -> str:
    return "({:.0f}, {:.0f}, {:.0f})".format(*point_mm)


def _create_hole(
    preform: ImplantPreform, vertex: int, diameter_mm: float, min_thickness_mm: float
) -> Hole:
    """Return a hole that passes through the first layer of the part, and nothing behind it."""
    tree, normals = preform.face
    entry_mm, outward_normal = tree.data[vertex], normals[vertex]
    steps_mm = np.arange(1.0, 40.0, 0.5)
    is_inside = (
        interpolate_volume(
            preform.signed_distance_mm, entry_mm - steps_mm[:, None] * outward_normal
        )
        > 0
    )
    length_mm = max(steps_mm[np.argmin(is_inside)], min_thickness_mm) + 1 + diameter_mm
    return Hole(entry_mm, outward_normal, diameter_mm / 2, length_mm)


def create_screw_hole(
    preform: ImplantPreform, point_mm: np.ndarray, diameter_mm: float, min_thickness_mm: float
) -> Hole:
    distances_mm, vertex = preform.face[0].query(point_mm)
    hole = _create_hole(preform, vertex, diameter_mm, min_thickness_mm)
    if (
        distances_mm > _MAX_FACE_DISTANCE_MM
        or preform.rim.query(hole.entry_mm)[0] < hole.radius_mm + 1.5
    ):
        raise InputError(
            f"the hole at {format_point(point_mm)} is off the implant, or too near its rim"
        )
    offset_mm = point_mm - hole.entry_mm
    lateral_offset_mm = offset_mm - (offset_mm @ hole.outward_normal) * hole.outward_normal
    return Hole(
        hole.entry_mm + lateral_offset_mm, hole.outward_normal, hole.radius_mm, hole.length_mm
    )


def create_drainage_holes(
    preform: ImplantPreform,
    diameter_mm: float,
    spacing_mm: float,
    min_thickness_mm: float,
    existing_holes: list[Hole],
) -> list[Hole]:
    """Return holes on a hexagonal lattice over the outer face, clear of the rim and of screws."""
    tree, _ = preform.face
    # An equidistant map about the middle keeps the spacing on a large, curved part.
    rays_mm = (tree.data - preform.interior_point_mm) @ build_orthonormal_frames(
        normalize_vectors(tree.data.mean(0) - preform.interior_point_mm)
    ).T
    radius_mm = np.linalg.norm(rays_mm, axis=1)
    arcs_mm = np.arccos((rays_mm[:, 2] / radius_mm).clip(-1, 1)) * radius_mm.mean()
    mapped_mm = normalize_vectors(rays_mm[:, :2]) * arcs_mm[:, None]
    steps = np.indices((61, 61)).reshape(2, -1).T - 30
    lattice_mm = steps @ (spacing_mm * np.array([[1, 0], [0.5, 0.75**0.5]]))
    distances_mm, vertices = build_kd_tree(mapped_mm).query(lattice_mm, distance_upper_bound=0.8)
    holes = []
    for vertex in vertices[np.isfinite(distances_mm)]:
        hole = _create_hole(preform, vertex, diameter_mm, min_thickness_mm)
        end_mm = hole.entry_mm - (hole.length_mm - diameter_mm) * hole.outward_normal
        from_rim_mm = preform.rim.query([hole.entry_mm, end_mm])[0] - hole.radius_mm
        # A long one would tunnel along a wall, such as the orbit's roof.
        is_short = hole.length_mm - diameter_mm < _MAX_DRAIN_LENGTH_MM
        if (
            is_short
            and (from_rim_mm > (_MIN_DRAIN_RIM_DISTANCE_MM, 2)).all()
            and all(
                np.linalg.norm(hole.entry_mm - other.entry_mm)
                > other.radius_mm + hole.radius_mm + 3
                for other in existing_holes
            )
        ):
            holes.append(hole)
    return holes


def find_bone_entry_mm(
    host_bone: HostBone, point_mm: np.ndarray, outward_normal: np.ndarray, max_distance_mm: float
) -> np.ndarray:
    """Return where a screw through `point_mm` enters the bone.

    Raises:
        InputError: There is no bone within `max_distance_mm` along the screw.
    """
    path_mm = (
        point_mm + np.arange(max_distance_mm, -max_distance_mm, -0.1)[:, None] * outward_normal
    )
    is_bone = host_bone.contains(path_mm)
    if not is_bone.any():
        raise InputError(f"the tab at {format_point(point_mm)} has no bone under it")
    return path_mm[is_bone.argmax()]


def create_tab(preform: ImplantPreform, point_mm: np.ndarray, diameter_mm: float) -> Tab:
    """Return a strip from the outer face to a screw in the bone, at or beyond the point."""
    tree, normals = preform.face
    rim_mm = preform.rim.data[preform.rim.query(point_mm)[1]]
    nearby_indices = tree.query_ball_point(rim_mm, tree.query(rim_mm)[0] + 8)
    outward_normal = normalize_vectors(normals[nearby_indices].mean(0))
    tangent_projection = np.eye(3) - np.outer(outward_normal, outward_normal)
    tab_direction = normalize_vectors(
        tangent_projection @ (rim_mm - tree.data[nearby_indices].mean(0))
    )
    if np.linalg.norm(point_mm - rim_mm) > _TAB_LENGTH_RANGE_MM[1]:
        raise InputError(
            f"the tab at {format_point(point_mm)} is over {_TAB_LENGTH_RANGE_MM[1]:g} mm "
            "from the rim"
        )
    screw_mm = (
        point_mm
        + max(_TAB_LENGTH_RANGE_MM[0] - (point_mm - rim_mm) @ tab_direction, 0) * tab_direction
    )
    entry_mm = find_bone_entry_mm(preform.host_bone, screw_mm, outward_normal, 10.0)
    root_mm = rim_mm - TAB_ROOT_MM * tab_direction
    return Tab.create(preform, root_mm, entry_mm, outward_normal, diameter_mm)


def crop_grid(grid: Grid, ends_mm: np.ndarray, margin_mm: float) -> tuple[tuple[slice, ...], Grid]:
    ranges = zip(grid.get_bounding_box(ends_mm, margin_mm), grid.shape_kji, strict=True)
    box = tuple(slice(max(axis.start, 0), min(max(axis.stop, 1), size)) for axis, size in ranges)
    return box, grid.crop(box)


def drill_hole(depths_mm: Volume, hole: Hole, height_mm: float = 6.0) -> None:
    """Remove the hole, from `height_mm` above its entry."""
    ends_mm = hole.entry_mm + np.outer([height_mm, -hole.length_mm], hole.outward_normal)
    box, grid = crop_grid(depths_mm.grid, ends_mm, hole.radius_mm + 1.5)
    offsets_mm = grid.centres_mm - hole.entry_mm
    axial_mm = offsets_mm @ hole.outward_normal
    radial_mm = np.linalg.norm(offsets_mm - axial_mm[..., None] * hole.outward_normal, axis=-1)
    outside_hole_mm = np.maximum(
        radial_mm - hole.radius_mm, np.maximum(-hole.length_mm - axial_mm, axial_mm - height_mm)
    )
    np.minimum(
        depths_mm.array_kji[box], outside_hole_mm, out=depths_mm.array_kji[box], casting="same_kind"
    )


def attach_tab(depths_mm: Volume, tab: Tab, envelope: Envelope, clearance_mm: float) -> None:
    """Lay a tab over the outer face and the bone, following both."""
    ends_mm = np.array([tab.root_mm, tab.screw.entry_mm])
    box, grid = crop_grid(depths_mm.grid, ends_mm, tab.half_width_mm + 4)
    above_line_mm, outline_mm = tab.locate_points(centres_mm := grid.centres_mm)
    heights_mm = resample_volume(envelope.cover_mm, grid, 99).array_kji
    # Toward its root, the tab descends into the outer face.
    along_mm = (centres_mm - tab.root_mm) @ normalize_vectors(tab.screw.entry_mm - tab.root_mm)
    rise = compute_smooth_step(
        (along_mm + tab.half_width_mm) / (TAB_ROOT_MM + tab.half_width_mm - 1)
    )
    below_top_mm = rise * (clearance_mm + TAB_THICKNESS_MM + 0.5) - 0.5 - heights_mm
    strip_mm = np.minimum(
        compute_smooth_minimum(outline_mm, below_top_mm, 0.5), above_line_mm + 1.5
    )
    np.maximum(
        depths_mm.array_kji[box], strip_mm, out=depths_mm.array_kji[box], casting="same_kind"
    )
