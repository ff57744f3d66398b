"""Applies a non-linear parent transform to a volume.

Slicer loads a CT with a tilted gantry or uneven slices under such a transform.
"""

from typing import Any

import numpy as np
import vtk
from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy

from cranioshape.geometry.transforms import build_affine, transform_points
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.geometry.vtk_bridge import from_image, run_filter, to_image
from cranioshape.io.files import RAS_TO_LPS

# DICOM headers round positions, some to a tenth of a millimetre.
_MAX_AFFINE_ERROR_MM = 0.11
_IN_PLANE_SAMPLE_COUNT = 17
_MAX_REFINEMENT_FACTOR = 4.0
_MAX_LABEL_COUNT = 32


def _sample_transform(grid: Grid, to_world_ras: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return (K, J, I, 3) indices k, j, i on every slice of `grid`, and their world positions."""
    depth, *plane_shape = grid.shape_kji
    axes = [np.linspace(0, size - 1, _IN_PLANE_SAMPLE_COUNT) for size in plane_shape]
    indices_kji = np.stack(np.meshgrid(np.arange(depth), *axes, indexing="ij"), -1)
    local_ras = transform_points(RAS_TO_LPS, grid.to_positions_mm(indices_kji.reshape(-1, 3)))
    local_points, world_points = vtk.vtkPoints(), vtk.vtkPoints()
    local_points.SetData(numpy_to_vtk(local_ras, deep=True))
    world_points.SetDataTypeToDouble()
    to_world_ras.TransformPoints(local_points, world_points)
    world_mm = transform_points(RAS_TO_LPS, vtk_to_numpy(world_points.GetData()))
    return indices_kji, world_mm.reshape(indices_kji.shape)


def _fit_grid(grid: Grid, indices_kji: np.ndarray, world_mm: np.ndarray) -> Grid:
    """Return the affine grid nearest to the samples. An axis of one voxel keeps its step."""
    local_mm = grid.to_positions_mm(indices_kji.reshape(-1, 3))
    centre_mm, displacements_mm = local_mm.mean(0), world_mm.reshape(-1, 3) - local_mm
    gradient = np.linalg.lstsq(local_mm - centre_mm, displacements_mm, rcond=1e-9)[0].T
    translation_mm = displacements_mm.mean(0) - gradient @ centre_mm
    return grid.apply_transform(build_affine(np.eye(3) + gradient, translation_mm))


def _create_covering_grid(fitted_grid: Grid, world_mm: np.ndarray) -> Grid:
    """Return a grid along `fitted_grid` that covers `world_mm` and resolves its thin slices."""
    steps = np.diff(fitted_grid.to_indices_kji(world_mm)[..., 0], axis=0)
    step = np.clip(np.quantile(steps, 0.1) if steps.size else 1, 1 / _MAX_REFINEMENT_FACTOR, 1)
    grid = Grid(fitted_grid.shape_kji, fitted_grid.ijk_to_mm @ np.diag([1, 1, step, 1]))
    return grid.crop(grid.get_bounding_box(world_mm.reshape(-1, 3), margin_mm=0))


def _holds_label_codes(array_kji: np.ndarray) -> bool:
    """Interpolation would put label 1 between labels 0 and 2. Zeros and ones interpolate well."""
    if array_kji.dtype.kind not in "iu" or array_kji.min() < 0 or array_kji.max() <= 1:
        return False
    return len(np.unique(array_kji[::3, ::3, ::3])) <= _MAX_LABEL_COUNT


def _resample_to_grid(volume: Volume, to_world_ras: Any, grid: Grid, is_label_map: bool) -> Volume:
    target_to_source = vtk.vtkGeneralTransform()
    target_to_source.PostMultiply()
    target_to_source.Concatenate((RAS_TO_LPS @ grid.ijk_to_mm).ravel().tolist())
    target_to_source.Concatenate(to_world_ras.GetInverse())
    target_to_source.Concatenate(np.linalg.inv(RAS_TO_LPS @ volume.ijk_to_mm).ravel().tolist())
    array_kji, (depth, height, width) = volume.array_kji, grid.shape_kji
    reslice = vtk.vtkImageReslice()
    reslice.SetResliceTransform(target_to_source)
    reslice.SetOutputOrigin(0, 0, 0)
    reslice.SetOutputSpacing(1, 1, 1)
    reslice.SetOutputExtent(0, width - 1, 0, height - 1, 0, depth - 1)
    if not (is_label_map and array_kji.max() > 1) and not _holds_label_codes(array_kji):
        reslice.SetInterpolationModeToLinear()
    # In a CT, 0 is water.
    reslice.SetBackgroundLevel(min(0.0, float(np.nanmin(array_kji))))
    resampled_kji = from_image(run_filter(reslice, to_image(array_kji)))
    return Volume(resampled_kji.astype(array_kji.dtype), grid.ijk_to_mm)


def warp_volume(volume_lps: Volume, to_world_ras: Any, is_label_map: bool) -> Volume:
    """Return the whole of `volume_lps`, moved by the VTK transform `to_world_ras`.

    A transform that is affine within the volume, as for a tilted gantry, changes only the grid.
    """
    indices_kji, world_mm = _sample_transform(volume_lps.grid, to_world_ras)
    fitted_grid = _fit_grid(volume_lps.grid, indices_kji, world_mm)
    errors_mm = np.linalg.norm(fitted_grid.to_positions_mm(indices_kji) - world_mm, axis=-1)
    if errors_mm.max() < _MAX_AFFINE_ERROR_MM:
        return Volume(volume_lps.array_kji, fitted_grid.ijk_to_mm)
    grid = _create_covering_grid(fitted_grid, world_mm)
    return _resample_to_grid(volume_lps, to_world_ras, grid, is_label_map)
