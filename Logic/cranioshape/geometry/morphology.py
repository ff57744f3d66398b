"""Morphology on masks. Dilation uses array shifts, which is many times faster than scipy."""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

from cranioshape.geometry.volume import Volume


def apply_maximum_filter(array_kji: np.ndarray, include_diagonals: bool) -> np.ndarray:
    """Return the maximum over each voxel's 26-neighbourhood, or else its 6-neighbourhood."""
    result_kji = array_kji.copy()
    for axis in range(3):
        source = np.moveaxis(result_kji.copy() if include_diagonals else array_kji, axis, 0)
        target = np.moveaxis(result_kji, axis, 0)
        np.maximum(target[1:], source[:-1], out=target[1:])
        np.maximum(target[:-1], source[1:], out=target[:-1])
    return result_kji


def dilate(mask_kji: np.ndarray, radius: int) -> np.ndarray:
    """Dilate by an approximate sphere of `radius` voxels."""
    for step in range(radius):
        mask_kji = apply_maximum_filter(mask_kji, include_diagonals=step % 5 in (1, 3))
    return mask_kji


def erode(mask_kji: np.ndarray, radius: int) -> np.ndarray:
    return ~dilate(~mask_kji, radius)


def sum_blocks(values_kji: np.ndarray) -> np.ndarray:
    """Sum each block of 2 x 2 x 2, in an array with even sides."""
    sums = values_kji[::2] + values_kji[1::2]
    sums = sums[:, ::2] + sums[:, 1::2]
    return sums[..., ::2] + sums[..., 1::2]


def find_boundary_voxels_mm(mask: Volume) -> np.ndarray:
    """Return the centres of the voxels on a mask's surface."""
    return Volume(
        mask.array_kji & ~ndimage.binary_erosion(mask.array_kji), mask.ijk_to_mm
    ).get_foreground_points_mm()


def iterate_label_masks(labels: Volume) -> Iterator[tuple[tuple[slice, ...], Volume]]:
    """Yield each label's bounding box, and its mask cropped to that box."""
    for label, box in enumerate(ndimage.find_objects(labels.array_kji), 1):
        cropped = labels.crop(box)
        yield box, Volume(cropped.array_kji == label, cropped.ijk_to_mm)


def _label_runs(starts: np.ndarray, lengths: np.ndarray, shape_kji: tuple[int, ...]) -> np.ndarray:
    """Label runs of voxels along i, from their ascending flat `starts`, in order of occurrence.

    Bone fills a few percent of a scan, so this needs a fraction of the time and memory of an array
    of labels.
    """
    # An empty row and column keep the neighbours of a run from wrapping around.
    row_count, column_count = shape_kji[1] + 1, shape_kji[2] + 1
    k, j, i = np.unravel_index(starts, shape_kji)
    starts = (k * row_count + j) * column_count + i
    stops, pairs = starts + lengths, []
    for offset in column_count * np.array([1, row_count - 1, row_count, row_count + 1]):
        first = stops.searchsorted(starts + offset)
        counts = starts.searchsorted(stops + offset, "right") - first
        neighbours = np.arange(counts.sum()) + (first + counts - counts.cumsum()).repeat(counts)
        pairs.append([np.arange(len(starts)).repeat(counts), neighbours])
    edges = np.concatenate(pairs, 1)
    graph = coo_matrix((np.ones(edges.shape[1], bool), tuple(edges)), (len(starts), len(starts)))
    return connected_components(graph, directed=False)[1]


class ConnectedComponents:
    """The 26-connected components of a mask. In per-label arrays, index 0 is the background."""

    def __init__(self, mask_kji: np.ndarray) -> None:
        self.shape_kji = mask_kji.shape
        self.flat_indices = np.flatnonzero(mask_kji)
        is_run_start = np.diff(self.flat_indices, prepend=-2) != 1
        row_starts = np.flatnonzero(mask_kji[..., 0]) * mask_kji.shape[2]
        is_run_start[self.flat_indices.searchsorted(row_starts)] = True
        lengths = np.diff(np.flatnonzero(is_run_start), append=len(is_run_start))
        run_labels = 1 + _label_runs(self.flat_indices[is_run_start], lengths, mask_kji.shape)
        self.labels = run_labels.repeat(lengths)
        self.sizes = np.bincount(run_labels, lengths, 1).astype(np.intp)

    def compute_fractions_in(self, region_kji: np.ndarray) -> np.ndarray:
        counts = np.bincount(self.labels, region_kji.ravel()[self.flat_indices], len(self.sizes))
        return counts / np.maximum(self.sizes, 1)

    def build_mask(self, is_selected: np.ndarray) -> np.ndarray:
        mask_kji = np.zeros(self.shape_kji, bool)
        mask_kji.flat[self.flat_indices[is_selected[self.labels]]] = True
        return mask_kji
