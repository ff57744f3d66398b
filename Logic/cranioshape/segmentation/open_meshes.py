"""Validate and describe how the openings of a bone's mesh were closed."""

import numpy as np

from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.morphology import erode, find_boundary_voxels_mm
from cranioshape.geometry.volume import Volume
from cranioshape.schema.bone_annotations import (
    BoneNote,
    BoneNoteCode,
)
from cranioshape.schema.errors import InputError

_COARSE_STEP = 3
# No bone of the head holds a ball of this radius.
_MAX_BONE_RADIUS_MM = 24
# The wall that joins the two tables of a vault lies nearer to their borders than this.
_MAX_WALL_DISTANCE_MM = 7.0
_MIN_BOUNDING_FRACTION, _MAX_ADDED_FRACTION = 0.5, 0.2
_SINGLE_SHEET_MESSAGE = (
    "is an open surface with no inner side, so the bone's thickness is unknown; "
    "export both sides of the bone, or give a label map"
)
# The mesh is sampled once for each mm², at random.
_SAMPLING_TOLERANCE_MM = 2.0


def inspect_closure(open_mm: Mesh, mask: Volume) -> tuple[np.ndarray, BoneNote]:
    """Return (N, 3) points where `mask` spans wide openings of `open_mm`, and a note.

    Raises:
        InputError: The mesh is a single sheet, which encloses nothing or the whole cranium.
    """
    spacing_mm = float(mask.grid.spacing_kji_mm[0])
    coarse_kji = mask.array_kji[::_COARSE_STEP, ::_COARSE_STEP, ::_COARSE_STEP]
    is_solid = erode(coarse_kji, round(_MAX_BONE_RADIUS_MM / spacing_mm / _COARSE_STEP)).any()
    samples_mm = open_mm.sample_surface(
        int(open_mm.triangle_areas.sum()), np.random.default_rng(0)
    )[0]
    boundary_mm = (
        find_boundary_voxels_mm(mask.crop_to_foreground())
        if mask.array_kji.any()
        else np.zeros((0, 3))
    )
    is_bounding = np.isfinite(
        build_kd_tree(boundary_mm).query(samples_mm[::10], distance_upper_bound=3 * spacing_mm)[0]
    )
    if is_solid or is_bounding.sum() <= _MIN_BOUNDING_FRACTION * len(is_bounding):
        raise InputError(_SINGLE_SHEET_MESSAGE)
    boundary_mm = boundary_mm[::4]
    distances_mm = build_kd_tree(np.r_[samples_mm, open_mm.vertices]).query(boundary_mm)[0]
    is_added = distances_mm > _SAMPLING_TOLERANCE_MM
    if is_added.mean() > _MAX_ADDED_FRACTION:
        raise InputError(_SINGLE_SHEET_MESSAGE)
    note = BoneNote(BoneNoteCode.MESH_NOT_WATERTIGHT, float(distances_mm.max()))
    added_mm = boundary_mm[is_added]
    from_border_mm = build_kd_tree(open_mm.vertices[open_mm.is_boundary_vertex]).query(added_mm)[0]
    return added_mm[np.isfinite(from_border_mm) & (from_border_mm > _MAX_WALL_DISTANCE_MM)], note
