"""Closed surfaces of missing bone."""

import numpy as np
from scipy import ndimage

from cranioshape.completion.defects import Defect, resample_log_probability
from cranioshape.completion.estimate import Estimate
from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.meshing import extract_isosurface, smooth_mesh
from cranioshape.geometry.morphology import find_boundary_voxels_mm, iterate_label_masks
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.signed_distance import extract_zero_surface
from cranioshape.geometry.volume import Grid, Volume

_SPACING_MM = 0.75
_BLUR_MM, _MIN_BLUR_VOXELS = 0.35, 0.45
_RIM_MM = 1.5
# An eraser leaves components that are too small to have a surface.
_MIN_COMPONENT_MM3 = 20.0
_MAX_RIPPLE_MM = 0.25


def _create_enclosing_grid(mask: Volume) -> Grid:
    return Grid.from_points(mask.get_foreground_points_mm(20_000), _SPACING_MM, margin_mm=6)


def _fair_surface(mesh: Mesh) -> Mesh:
    """Smooth `mesh` slightly, and remove ripples where it is flat."""
    mesh = smooth_mesh(mesh, pass_band=0.03)
    normals = mesh.smooth_vertex_values(mesh.vertex_normals, 16)
    flatness = ((np.linalg.norm(normals, axis=1) - 0.96) / 0.03).clip(0, 1)
    low_pass = smooth_mesh(mesh, pass_band=0.004, iterations=60)
    ripples_mm = ((low_pass.vertices - mesh.vertices) * normals).sum(1)
    ripples_mm = flatness * ripples_mm.clip(-_MAX_RIPPLE_MM, _MAX_RIPPLE_MM)
    return mesh.with_vertices(mesh.vertices + ripples_mm[:, None] * normals)


def extract_mask_surface(mask_lps: Volume) -> Mesh:
    """Return one closed surface, without staircase artifacts, cavities or small components."""
    padded, grid = mask_lps.pad(2), _create_enclosing_grid(mask_lps)
    blur_kji = np.maximum(_BLUR_MM / mask_lps.grid.spacing_kji_mm, _MIN_BLUR_VOXELS)
    blurred_kji = ndimage.gaussian_filter(padded.array_kji.astype(np.float32), blur_kji)
    occupancy = resample_volume(Volume(blurred_kji, padded.ijk_to_mm), grid)
    return _fair_surface(extract_isosurface(occupancy).extract_largest_component())


def extract_defect_surface(estimate: Estimate, defect: Defect, bone_occupancy: Volume) -> Mesh:
    """Return a defect's surface from the logits, which have no artifacts of thick slices."""
    padded, grid = defect.mask.pad(2), _create_enclosing_grid(defect.mask)
    log_probability = resample_log_probability(grid, estimate.logits, estimate.occupancy.grid).clip(
        -30, -1e-6
    )
    logits = log_probability - np.log(-np.expm1(log_probability))
    is_near = ndimage.maximum_filter(resample_volume(padded, grid).array_kji > 0.02, 3)
    level_set = np.minimum(logits / 4, 1 - 2 * resample_volume(bone_occupancy, grid).array_kji)
    return _fair_surface(
        extract_zero_surface(Volume(np.where(is_near, level_set, -1), grid.ijk_to_mm))
    )


def compute_displacement_weights(surface_lps: Mesh, bone_lps: Volume) -> np.ndarray:
    """Return (V,) weights: 0 for a vertex in contact with bone, rising to 1 past the rim."""
    cropped = bone_lps.crop(bone_lps.grid.get_bounding_box(surface_lps.vertices, 3 * _RIM_MM))
    tree = build_kd_tree(find_boundary_voxels_mm(cropped))
    distances_mm = tree.query(surface_lps.vertices, distance_upper_bound=3 * _RIM_MM, workers=-1)[0]
    return ((distances_mm - bone_lps.grid.spacing_kji_mm.min()) / _RIM_MM).clip(0, 1)


def extract_component_surfaces(mask_lps: Volume) -> list[Mesh]:
    """Return a closed surface for each connected component of an edited mask."""
    labels = Volume(ndimage.label(mask_lps.array_kji)[0], mask_lps.ijk_to_mm)
    return [
        extract_mask_surface(component)
        for _, component in iterate_label_masks(labels)
        if component.foreground_mm3 > _MIN_COMPONENT_MM3
    ]
