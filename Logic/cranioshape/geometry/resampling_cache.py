"""Resamples one volume repeatedly, onto grids that mostly share their voxels."""

import numpy as np

from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.volume import Grid, Volume

_PADDING_COUNT = 5


def _find_box(grid: Grid, other: Grid) -> np.ndarray | None:
    """Return the (2, 3) starts and stops of `other` in `grid`, if both lie on one lattice."""
    start_kji = grid.to_indices_kji(other.ijk_to_mm[:3, 3])
    has_same_axes = np.allclose(grid.ijk_to_mm[:3, :3], other.ijk_to_mm[:3, :3], 0, 1e-9)
    if not has_same_axes or not np.allclose(start_kji, start_kji.round(), 0, 1e-6):
        return None
    return np.array([start_kji, start_kji + other.shape_kji]).round().astype(int)


class CachedResampler:
    """Keeps its last result with some padding, and crops it for any grid that lies within it."""

    def __init__(self, volume: Volume, fill_value: float) -> None:
        self._source = self._result = volume
        self._fill_value = fill_value

    def resample(self, grid: Grid) -> np.ndarray:
        """Return a new (K, J, I) array."""
        result, limits = self._result, np.array([(0, 0, 0), grid.shape_kji])
        box = _find_box(grid, result.grid)
        if box is None or (box[0] > 0).any() or (box[1] < limits[1]).any():
            limits += [[-_PADDING_COUNT], [_PADDING_COUNT]]
            if box is not None:
                limits = np.sort(np.vstack([limits, box]), 0)[[0, -1]]
            larger = grid.crop(tuple(map(slice, *limits)))
            result = self._result = resample_volume(self._source, larger, self._fill_value)
        return result.crop_to_grid(grid).array_kji
