"""The bone inside the region to remove, and its faces to the rest."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.mesh import Mesh, label_graph_components, normalize_vectors
from cranioshape.geometry.meshing import extract_isosurface
from cranioshape.geometry.morphology import dilate
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.signed_distance import interpolate_volume
from cranioshape.geometry.volume import Grid, Volume

type DepthFunction = Callable[[np.ndarray], np.ndarray]
"""Maps (N, 3) points to their signed distances from a cut, positive on the resected side."""

MAX_EXCESS_MM = 8.0
"""How far beyond the region a saw's cut may run."""
_SPACING_MM, _MAX_VOXEL_COUNT = 0.8, 1.5e6
_COARSE_SPACING_MM = 3.0
_MIN_SPECIMEN_MM3, _MIN_FACE_MM2 = 5.0, 10.0
_ABUTTING_MARGIN_MM = 1.5
# Teeth this near to a cut through the jaw belong to it.
_FACE_GAP_MM = 5.0


@dataclass(frozen=True)
class Face:
    """Points on a surface that a cut exposes."""

    points_mm: np.ndarray
    normals: np.ndarray
    """Point from the remaining bone into the hole."""
    areas_mm2: np.ndarray

    def select(self, selection: np.ndarray | slice) -> "Face":
        return Face(self.points_mm[selection], self.normals[selection], self.areas_mm2[selection])

    def split_components(self) -> list["Face"]:
        """Return the connected patches, without the negligible ones."""
        if not len(self.points_mm):
            return []
        cells, cell_indices = np.unique(np.floor(self.points_mm / 2), axis=0, return_inverse=True)
        pairs = build_kd_tree(2 * cells).query_pairs(_FACE_GAP_MM, output_type="ndarray")
        labels = label_graph_components(pairs[:, 0], pairs[:, 1], len(cells))[cell_indices]
        is_large = np.bincount(labels, self.areas_mm2) >= _MIN_FACE_MM2
        return [self.select(labels == label) for label in np.flatnonzero(is_large)]


def extract_bone_inside(occupancy: Volume, depths_mm: np.ndarray) -> Mesh:
    """Return the closed surface of the bone where `depths_mm`, on the same grid, is positive."""
    return extract_isosurface(
        Volume(np.minimum(occupancy.array_kji, 0.5 + depths_mm / 2), occupancy.ijk_to_mm)
    )


def extract_contact_face(surface: Mesh, occupancy: Volume) -> Face:
    """Return the vertices of a piece's `surface` in front of which `occupancy` has bone."""
    normals = normalize_vectors(surface.smooth_vertex_values(surface.vertex_normals, 2))
    probes_mm = surface.vertices + np.array([0.7, 1.5])[:, None, None] * normals
    is_face = (interpolate_volume(occupancy, probes_mm) > 0.5).all(0)
    return Face(surface.vertices, -normals, surface.vertex_areas).select(is_face)


def extract_cut_face(surface: Mesh, occupancy: Volume, depths_mm: Volume) -> Face:
    """Return the contact face on the zero level of `depths_mm`, without that of any crack."""
    face = extract_contact_face(surface, occupancy)
    return face.select(interpolate_volume(depths_mm, face.points_mm) < 0.5)


def evaluate_on_grid(compute_depths_mm: DepthFunction, grid: Grid, spacing_mm: float) -> np.ndarray:
    """Evaluate a function on a lattice of `spacing_mm`, and interpolate it on the finer `grid`."""
    steps = spacing_mm / grid.spacing_kji_mm
    counts = np.ceil((np.array(grid.shape_kji) - 1) / steps).astype(int) + 1
    coarse = Grid(tuple(counts.tolist()), grid.ijk_to_mm @ np.diag([*steps[::-1], 1]))
    depths_mm = compute_depths_mm(coarse.centres_mm.reshape(-1, 3)).reshape(coarse.shape_kji)
    return resample_volume(Volume(depths_mm.astype(np.float32), coarse.ijk_to_mm), grid).array_kji


def measure_mask_distances_mm(mask_kji: np.ndarray, grid: Grid) -> np.ndarray:
    """Return each voxel's distance to the mask, from a transform at half the resolution."""
    if not mask_kji.any():
        return np.full(mask_kji.shape, 1e3, np.float32)
    halved_kji = np.zeros(np.array(mask_kji.shape) // 2 + 1, bool)
    halved_kji[tuple((indices + 1) // 2 for indices in np.nonzero(mask_kji))] = True
    distances_mm = ndimage.distance_transform_edt(~halved_kji, 2 * grid.spacing_kji_mm)
    halved = Volume(distances_mm.astype(np.float32), grid.ijk_to_mm @ np.diag([2, 2, 2, 1]))
    return resample_volume(halved, grid).array_kji


@dataclass(frozen=True)
class Specimen:
    occupancy: Volume
    """The uncut bone, on an isotropic grid around the specimen."""
    depths_mm: np.ndarray
    """On that grid: the signed distance from the region with its margin, positive inside."""

    @property
    def region_mm(self) -> Volume:
        return Volume(self.depths_mm, self.occupancy.ijk_to_mm)

    @cached_property
    def surface(self) -> Mesh:
        return extract_bone_inside(self.occupancy, self.depths_mm)

    @cached_property
    def face(self) -> Face:
        return extract_cut_face(self.surface, self.occupancy, self.region_mm)

    @cached_property
    def is_bone(self) -> np.ndarray:
        return self.occupancy.array_kji > 0.5


def sample_specimen(
    intact: Volume, compute_depths_mm: DepthFunction, bounds_mm: np.ndarray
) -> Specimen:
    """Evaluate `compute_depths_mm` coarsely, and again at the voxels where it cuts bone.

    Args:
        intact: The occupancy of the uncut bone.
        bounds_mm: Points whose bounding box holds the bone that the region takes.
    """
    margin_mm = MAX_EXCESS_MM + 4
    box_mm3 = np.prod(np.ptp(bounds_mm, axis=0) + 2 * margin_mm)
    spacing_mm = max(_SPACING_MM, np.cbrt(box_mm3 / _MAX_VOXEL_COUNT))
    grid = Grid.from_points(bounds_mm, spacing_mm, margin_mm)
    depths_mm = evaluate_on_grid(compute_depths_mm, grid, _COARSE_SPACING_MM)
    occupancy = resample_volume(intact, grid)
    band = Volume(dilate(occupancy.array_kji > 0.5, 2) & (np.abs(depths_mm) < 2.5), grid.ijk_to_mm)
    depths_mm[band.array_kji] = compute_depths_mm(band.get_foreground_points_mm())
    # In a label map a tumour has taken its voxels from the bone, so the cut must pass beside it.
    is_bone, is_inside = occupancy.array_kji > 0.5, depths_mm > 0
    is_rim = is_bone & ~is_inside
    abutting_count, cut_count = (
        np.count_nonzero(is_rim & dilate(is_inside & mask, 1)) for mask in (~is_bone, is_bone)
    )
    if abutting_count > cut_count / 2:
        depths_mm += _ABUTTING_MARGIN_MM
    return Specimen(occupancy, depths_mm)


def split_specimen(whole: Specimen) -> list[Specimen]:
    """Return a specimen for each connected part of the region, the largest first."""
    grid, is_inside = whole.occupancy.grid, whole.depths_mm > 0
    labels_kji, label_count = ndimage.label(dilate(is_inside, 1))
    sizes_mm3 = grid.voxel_mm3 * np.bincount(
        labels_kji[is_inside & whole.is_bone], minlength=label_count + 1
    )
    labels = [label for label in np.argsort(-sizes_mm3) if sizes_mm3[label] >= _MIN_SPECIMEN_MM3]
    if len(labels) == 1:
        return [whole]
    specimens = []
    for label in labels:
        is_own = labels_kji == label
        depths_mm = np.minimum(
            whole.depths_mm, 99 * is_own - measure_mask_distances_mm(is_own, grid)
        )
        own_mm = Volume(is_own & whole.is_bone, grid.ijk_to_mm).get_foreground_points_mm()
        box = tuple(
            slice(max(axis.start, 0), min(axis.stop, size))
            for axis, size in zip(
                grid.get_bounding_box(own_mm, MAX_EXCESS_MM + 4), grid.shape_kji, strict=True
            )
        )
        specimens.append(Specimen(whole.occupancy.crop(box), np.float32(depths_mm[box])))
    return specimens
