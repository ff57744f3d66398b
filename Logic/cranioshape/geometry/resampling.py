"""Resampling of volumes onto other grids."""

import numpy as np
from vtkmodules.vtkCommonCore import VTK_FLOAT
from vtkmodules.vtkCommonMath import vtkMatrix4x4
from vtkmodules.vtkImagingCore import vtkImageReslice

from cranioshape.geometry.morphology import sum_blocks
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.geometry.vtk_bridge import from_image, run_filter, to_image


def resample_volume(volume: Volume, grid: Grid, fill_value: float = 0.0) -> Volume:
    """Interpolate linearly, as float32. A mask gives values between 0 and 1."""
    axes = vtkMatrix4x4()
    axes.DeepCopy((np.linalg.inv(volume.ijk_to_mm) @ grid.ijk_to_mm).ravel().tolist())
    depth, height, width = grid.shape_kji
    reslice = vtkImageReslice()
    reslice.SetResliceAxes(axes)
    reslice.SetOutputOrigin(0, 0, 0)
    reslice.SetOutputSpacing(1, 1, 1)
    reslice.SetOutputExtent(0, width - 1, 0, height - 1, 0, depth - 1)
    reslice.SetOutputScalarType(VTK_FLOAT)
    reslice.SetInterpolationModeToLinear()
    reslice.SetBackgroundLevel(fill_value)
    image = to_image(volume.array_kji)
    return Volume(from_image(run_filter(reslice, image)), grid.ijk_to_mm)


def compute_occupancy(mask: Volume, grid: Grid) -> Volume:
    """Return the fraction of each voxel of the coarser `grid` that `mask` fills."""
    fine_grid = Grid(
        tuple(2 * size for size in grid.shape_kji),
        grid.ijk_to_mm @ build_affine(np.eye(3) / 2, -0.25),
    )
    return Volume(sum_blocks(resample_volume(mask, fine_grid).array_kji) / 8, grid.ijk_to_mm)
