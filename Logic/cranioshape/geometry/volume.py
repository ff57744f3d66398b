"""Voxel grids and arrays, with their affine to millimetres."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from cranioshape.geometry.transforms import build_affine, transform_points


@dataclass(frozen=True)
class Grid:
    """Voxel centres in space. The affine may be oblique, sheared or left-handed."""

    shape_kji: tuple[int, ...]
    ijk_to_mm: np.ndarray

    @classmethod
    def create_centred(cls, shape_kji: tuple[int, ...], spacing_mm: float) -> "Grid":
        """Return a grid about the origin, so that flipping its last axis mirrors x."""
        origin_mm = -spacing_mm * (np.array(shape_kji[::-1]) - 1) / 2
        return cls(tuple(shape_kji), build_affine(spacing_mm * np.eye(3), origin_mm))

    @classmethod
    def from_points(cls, points_mm: np.ndarray, spacing_mm: float, margin_mm: float) -> "Grid":
        low_mm, high_mm = points_mm.min(0) - margin_mm, points_mm.max(0) + margin_mm
        counts = np.ceil((high_mm - low_mm) / spacing_mm).astype(int) + 1
        return cls(tuple(counts[::-1].tolist()), build_affine(spacing_mm * np.eye(3), low_mm))

    @property
    def spacing_kji_mm(self) -> np.ndarray:
        return np.linalg.norm(self.ijk_to_mm[:3, :3], axis=0)[::-1]

    @property
    def voxel_mm3(self) -> float:
        return float(abs(np.linalg.det(self.ijk_to_mm[:3, :3])))

    @property
    def corners_mm(self) -> np.ndarray:
        """(8, 3): the centres of the outermost voxels."""
        return self.to_positions_mm(
            np.indices((2, 2, 2)).reshape(3, -1).T * (np.array(self.shape_kji) - 1)
        )

    @property
    def centres_mm(self) -> np.ndarray:
        """(K, J, I, 3)."""
        return self.to_positions_mm(np.moveaxis(np.indices(self.shape_kji), 0, -1))

    def to_positions_mm(self, indices_kji: ArrayLike) -> np.ndarray:
        return transform_points(self.ijk_to_mm, np.asarray(indices_kji)[..., ::-1])

    def to_indices_kji(self, points_mm: np.ndarray) -> np.ndarray:
        return transform_points(np.linalg.inv(self.ijk_to_mm), points_mm)[..., ::-1]

    def find_voxel_indices(self, points_mm: np.ndarray) -> np.ndarray:
        """Return the (N, 3) k, j, i indices of the voxels nearest to the points inside the grid."""
        indices_kji = self.to_indices_kji(points_mm).round().astype(int)
        return indices_kji[((indices_kji >= 0) & (indices_kji < self.shape_kji)).all(1)]

    def crop(self, box: tuple[slice, ...]) -> "Grid":
        shape_kji = tuple(int(axis.stop - axis.start) for axis in box)
        return Grid(
            shape_kji, self.ijk_to_mm @ build_affine(np.eye(3), [a.start for a in box[::-1]])
        )

    def resize(self, max_spacing_mm: float) -> "Grid":
        """Return a grid with the same axes and ends, and spacings of up to `max_spacing_mm`."""
        step_counts = np.array(self.shape_kji) - 1
        new_step_counts = np.ceil(step_counts * self.spacing_kji_mm / max_spacing_mm).astype(int)
        scaling = build_affine(np.diag((step_counts / np.maximum(new_step_counts, 1))[::-1]))
        return Grid(tuple((new_step_counts + 1).tolist()), self.ijk_to_mm @ scaling)

    def apply_transform(self, matrix: np.ndarray) -> "Grid":
        return Grid(self.shape_kji, matrix @ self.ijk_to_mm)

    def get_bounding_box(self, points_mm: np.ndarray, margin_mm: float) -> tuple[slice, ...]:
        """Return the index ranges that contain `points_mm`. They may extend beyond the grid."""
        indices_kji = self.to_indices_kji(points_mm)
        margin_kji = margin_mm / self.spacing_kji_mm
        low = np.floor(indices_kji.min(0) - margin_kji)
        high = np.ceil(indices_kji.max(0) + margin_kji) + 1
        return tuple(slice(int(a), int(b)) for a, b in zip(low, high, strict=True))


@dataclass(frozen=True)
class Volume:
    """A (K, J, I) array, in Slicer's order, with the affine from (i, j, k) to millimetres."""

    array_kji: np.ndarray
    ijk_to_mm: np.ndarray

    @property
    def grid(self) -> Grid:
        return Grid(self.array_kji.shape, self.ijk_to_mm)

    @property
    def foreground_mm3(self) -> float:
        return int(np.count_nonzero(self.array_kji)) * self.grid.voxel_mm3

    def apply_transform(self, matrix: np.ndarray) -> "Volume":
        return Volume(self.array_kji, matrix @ self.ijk_to_mm)

    def crop(self, box: tuple[slice, ...]) -> "Volume":
        """Copy the index ranges `box`, with zeros where they extend beyond the array."""
        starts = np.array([axis.start for axis in box])
        stops = np.array([axis.stop for axis in box])
        low = starts.clip(0, self.array_kji.shape)
        high = stops.clip(0, self.array_kji.shape)
        array_kji = np.zeros(stops - starts, self.array_kji.dtype)
        if (high > low).all():
            inside = self.array_kji[tuple(map(slice, low, high))]
            array_kji[tuple(map(slice, low - starts, high - starts))] = inside
        return Volume(array_kji, self.grid.crop(box).ijk_to_mm)

    def pad(self, voxel_count: int) -> "Volume":
        return self.crop(
            tuple(slice(-voxel_count, size + voxel_count) for size in self.array_kji.shape)
        )

    def crop_to_grid(self, grid: Grid) -> "Volume":
        """Crop or pad to a grid whose voxels coincide with this one's."""
        starts = self.grid.to_indices_kji(grid.ijk_to_mm[:3, 3]).round().astype(int)
        return Volume(
            self.crop(tuple(map(slice, starts, starts + grid.shape_kji))).array_kji,
            grid.ijk_to_mm,
        )

    def crop_to_foreground(self) -> "Volume":
        return self.crop(self.foreground_box)

    @property
    def foreground_box(self) -> tuple[slice, ...]:
        """The index ranges of the nonzero voxels, of which there must be at least one."""
        plane = np.asarray(self.array_kji.any(0))
        projections = (self.array_kji.any((1, 2)), plane.any(1), plane.any(0))
        limits = [np.flatnonzero(axis)[[0, -1]] for axis in projections]
        return tuple(slice(first, last + 1) for first, last in limits)

    def get_foreground_points_mm(self, max_count: int | None = None) -> np.ndarray:
        """Return the centres of the nonzero voxels, or a deterministic sample of `max_count`."""
        flat_indices = np.flatnonzero(self.array_kji)
        if max_count is not None:
            flat_indices = np.random.default_rng(0).choice(
                flat_indices, min(max_count, len(flat_indices)), replace=False
            )
        return self.grid.to_positions_mm(
            np.stack(np.unravel_index(flat_indices, self.array_kji.shape), 1)
        )
