"""Continues from a stored estimate, which the current weights may not reproduce."""

from dataclasses import replace

import numpy as np

from cranioshape.completion.defects import Defect
from cranioshape.completion.gaps import measure_scanned_fraction
from cranioshape.completion.reconstruction import Reconstruction
from cranioshape.completion.surfaces import compute_displacement_weights
from cranioshape.geometry.closest_points import SurfaceLocator, build_kd_tree
from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.morphology import apply_maximum_filter
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.geometry.voxelising import voxelise
from cranioshape.schema.bone_annotations import BoneNote, BoneNoteCode
from cranioshape.segmentation.bone import Bone
from cranioshape.segmentation.fill_region import FillRegion

_MIN_SUPPORTED_FRACTION = 0.95
_MAX_OVERLAP_FRACTION = 0.01
_CROP_MARGIN_MM = 10.0
_STATED_MARGIN_MM = 3.0
# Mean distances between two surfaces.
_IDENTICAL_WITHIN_MM, _SIMILAR_WITHIN_MM = 0.01, 0.5


def voxelise_surface(surface_lps: Mesh, ijk_to_lps: np.ndarray) -> Volume:
    """Return the interior of `surface_lps` as a cropped mask, on the lattice of `ijk_to_lps`."""
    grid = Grid((), ijk_to_lps)
    return voxelise(surface_lps, grid.crop(grid.get_bounding_box(surface_lps.vertices, 1)))


def is_seated(surface_lps: Mesh, bone_lps: Volume, is_rim: np.ndarray | None) -> bool:
    """Return whether the mask `bone_lps` supports the rim of `surface_lps`, and stays outside it.

    Both tests tolerate a shift by one voxel, as saving a scene can resample a segment.

    Args:
        is_rim: (V,) the vertices that were in contact with bone when the surface was estimated.
            If that is unknown, any contact suffices.
    """
    bone = bone_lps.crop(bone_lps.grid.get_bounding_box(surface_lps.vertices, _CROP_MARGIN_MM))
    if not bone.array_kji.any():
        return False
    if is_rim is None:
        is_rim = compute_displacement_weights(surface_lps, bone) == 0
    if not is_rim.any():
        return False
    rim_mm, spacing_mm = surface_lps.vertices[is_rim], bone.grid.spacing_kji_mm
    dilated = Volume(apply_maximum_filter(bone.array_kji, include_diagonals=True), bone.ijk_to_mm)
    gaps_mm = build_kd_tree(dilated.get_foreground_points_mm()).query(rim_mm)[0]
    interior_kji = voxelise(surface_lps, bone.grid).array_kji
    overlap_mm = Volume(interior_kji & bone.array_kji, bone.ijk_to_mm).get_foreground_points_mm()
    is_past_rim = build_kd_tree(rim_mm).query(overlap_mm)[0] > 2 * spacing_mm.max()
    return bool(
        np.mean(gaps_mm <= spacing_mm.min()) >= _MIN_SUPPORTED_FRACTION
        and is_past_rim.sum() <= _MAX_OVERLAP_FRACTION * interior_kji.sum()
    )


def _measure_mean_distance_mm(first: Mesh, second: Mesh) -> float:
    return max(
        SurfaceLocator(target).find_closest(source.vertices[::10]).distances.mean()
        for target, source in ((first, second), (second, first))
    )


def is_similar(reconstruction: Reconstruction, surface_lps: Mesh) -> bool:
    """Return whether `reconstruction` fills the same defects, so that its samples apply."""
    return _measure_mean_distance_mm(reconstruction.surface, surface_lps) <= _SIMILAR_WITHIN_MM


def state_missing_bone(bone: Bone, surface_lps: Mesh) -> tuple[Bone, np.ndarray]:
    """Add `surface_lps` to the bone's fill region, so that any weights find its defects.

    Returns:
        That bone, and (N, 3) points that select those defects.
    """
    region = bone.fill_region or FillRegion(())
    stated = (voxelise_surface(surface_lps, bone.mask.ijk_to_mm), _STATED_MARGIN_MM)
    points_mm = np.array([mesh.vertices.mean(0) for mesh in surface_lps.split_components()])
    region = replace(region, masks_lps=(*region.masks_lps, stated))
    return replace(bone, fill_region=region), points_mm


def _create_defect(surface_lps: Mesh, bone_lps: Volume) -> Defect:
    interior = voxelise_surface(surface_lps, bone_lps.ijk_to_mm)
    missing_kji = interior.array_kji & ~bone_lps.crop_to_grid(interior.grid).array_kji
    mask = Volume(missing_kji, interior.ijk_to_mm).crop_to_foreground()
    return Defect(mask, measure_scanned_fraction(mask, bone_lps.grid))


def replace_surface(reconstruction: Reconstruction, surface_lps: Mesh) -> Reconstruction:
    """Make `surface_lps` the estimate that is sampled, checked and written."""
    bone, estimate = reconstruction.bone, reconstruction.estimate
    surfaces = surface_lps.split_components()
    if _measure_mean_distance_mm(reconstruction.surface, surface_lps) > _IDENTICAL_WITHIN_MM:
        estimate = estimate.with_defects([_create_defect(mesh, bone.mask) for mesh in surfaces])
        bone = replace(bone, notes=(*bone.notes, BoneNote(BoneNoteCode.ESTIMATE_RESTORED)))
    return replace(reconstruction, bone=bone, estimate=estimate, defect_surfaces=surfaces)
