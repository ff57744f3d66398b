"""Printable solids from occupancies."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from cranioshape.geometry.mesh import Mesh, concatenate_meshes
from cranioshape.geometry.meshing import extract_isosurface
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.geometry.voxelising import voxelise

_BONE_SPACING_RANGE_MM = (0.6, 0.8)
MIN_PIECE_MM3 = 500.0
# No sinus is this large, but a cranial cavity whose foramina have closed is.
_MIN_CAVITY_MM3 = 1e5


@dataclass(frozen=True)
class PrintableModel:
    mesh: Mesh
    piece_count: int
    dropped_mm3: float
    """The volume of the loose pieces that are too small to print."""
    filled_mm3: float
    """The volume of the sealed spaces, which would trap resin or powder."""


def paste_occupancies(occupancy: Volume, patches: Iterable[Volume], gain: float = 1.0) -> None:
    """Raise `occupancy` in place to each of `patches`, which may have any grid, times `gain`."""
    for patch in patches:
        box = occupancy.grid.get_bounding_box(patch.grid.corners_mm, 0)
        box = tuple(
            slice(*np.clip((axis.start, axis.stop), 0, size).tolist())
            for axis, size in zip(box, occupancy.array_kji.shape, strict=True)
        )
        if (view_kji := occupancy.array_kji[box]).size:
            patch_kji = gain * resample_volume(patch, occupancy.grid.crop(box)).array_kji
            np.maximum(view_kji, patch_kji.clip(max=1), out=view_kji)


def resample_bone(occupancy: Volume) -> Volume:
    """Return `occupancy` at a printer's resolution, on nearly cubic voxels with the same ends."""
    spacing_kji_mm = occupancy.grid.spacing_kji_mm
    spacing_mm = np.clip(spacing_kji_mm.min(), *_BONE_SPACING_RANGE_MM)
    return resample_volume(occupancy, occupancy.grid.resize(spacing_mm))


def build_printable_model(occupancy: Volume) -> PrintableModel | None:
    """Return the surface of `occupancy` without specks and sealed spaces; None if it is empty."""
    surface = extract_isosurface(occupancy)
    if not len(surface.triangles):
        return None
    shells = surface.split_components()
    volumes_mm3 = np.array([shell.volume for shell in shells])
    is_kept = (volumes_mm3 >= min(MIN_PIECE_MM3, volumes_mm3.max())) | (
        volumes_mm3 < -_MIN_CAVITY_MM3
    )
    # An island in a space that is filled would be a solid inside a solid.
    for space_index in np.flatnonzero(~is_kept & (volumes_mm3 < -MIN_PIECE_MM3)):
        for index in np.flatnonzero(is_kept):
            point = Grid((1, 1, 1), build_affine(np.eye(3), shells[index].vertices[0]))
            is_kept[index] = not voxelise(shells[space_index], point).array_kji.any()
    return PrintableModel(
        concatenate_meshes([shells[index] for index in np.flatnonzero(is_kept)]),
        int(np.count_nonzero(volumes_mm3[is_kept] > 0)),
        float(volumes_mm3[~is_kept].clip(min=0).sum()),
        float(-volumes_mm3[~is_kept].clip(max=0).sum()),
    )
