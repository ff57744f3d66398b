"""A few hundred overlapping patches of the modelled surface, on which covariances are estimated."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from cranioshape.geometry.mesh import Mesh, dot
from cranioshape.geometry.sampling import sample_farthest_indices

_MAX_PATCH_COUNT, _MIN_VERTICES_PER_PATCH, _OVERLAP_COUNT = 400, 6, 4
# In the fitting frame. Normals count towards distance, which keeps a thin wall's two sides apart.
_NORMAL_LENGTH_MM = 8.0
_MIN_OBSERVED_FRACTION = 0.7


@dataclass(frozen=True)
class SurfacePatches:
    """The K patches depend on the template alone, so stored values need no description of them."""

    frame_mesh_mm: Mesh
    """The template's modelled region in the fitting frame, where it has the size of a head."""
    mirror_vertex_indices: np.ndarray | None = None
    """(V,), if the mesh is symmetric about x = 0."""

    @cached_property
    def _points_mm(self) -> np.ndarray:
        mesh = self.frame_mesh_mm
        return np.c_[mesh.vertices, _NORMAL_LENGTH_MM * mesh.vertex_normals]

    @cached_property
    def _centre_indices(self) -> np.ndarray:
        vertices_mm = self.frame_mesh_mm.vertices
        count = min(_MAX_PATCH_COUNT, len(vertices_mm) // _MIN_VERTICES_PER_PATCH)
        if self.mirror_vertex_indices is None:
            return sample_farthest_indices(vertices_mm, count)
        spacing_mm = math.sqrt(self.frame_mesh_mm.vertex_areas.sum() / count)
        left = np.flatnonzero(vertices_mm[:, 0] > spacing_mm / 4)
        left = left[sample_farthest_indices(vertices_mm[left], count // 2)]
        return np.c_[left, self.mirror_vertex_indices[left]].ravel()

    @property
    def count(self) -> int:
        """Every prefix of the patches that has an even length is evenly distributed."""
        return len(self._centre_indices)

    @cached_property
    def mirror_indices(self) -> np.ndarray:
        """(K,): each patch's counterpart on the other side, or itself if there is no symmetry."""
        return np.arange(self.count) ^ (self.mirror_vertex_indices is not None)

    @cached_property
    def _kernels(self) -> dict[float, np.ndarray]:
        return {}

    def get_kernel(self, width_mm: float) -> np.ndarray:
        """Return the (K, K) Gaussian of the distances between patches, in the fitting frame."""
        if width_mm not in self._kernels:
            centres = self._points_mm[self._centre_indices] / width_mm
            # The floor avoids subnormal numbers, which make matrix products slow.
            self._kernels[width_mm] = np.exp(
                -cdist(centres, centres, "sqeuclidean").clip(0, 80) / 2
            )
        return self._kernels[width_mm]

    def smooth_values(self, values: np.ndarray, width_mm: float) -> np.ndarray:
        """Return local means of (..., N) `values`, which belong to the first N patches."""
        kernel = self.get_kernel(width_mm)[: values.shape[-1], : values.shape[-1]]
        return values @ kernel / kernel.sum(0)

    @cached_property
    def _memberships(self) -> sparse.csr_array:
        """(V, K); each row sums to 1."""
        tree = KDTree(self._points_mm[self._centre_indices])
        distances_mm, indices = tree.query(self._points_mm, _OVERLAP_COUNT)
        exponents = (distances_mm / distances_mm[:, 0].mean()) ** 2 / 2
        weights = np.exp(exponents[:, :1] - exponents)
        weights /= weights.sum(1, keepdims=True)
        row_starts = np.arange(0, weights.size + 1, _OVERLAP_COUNT)
        return sparse.csr_array((weights.ravel(), indices.ravel(), row_starts))

    @cached_property
    def _averaging(self) -> sparse.csr_array:
        weights = self._memberships.T * (self.frame_mesh_mm.vertex_areas + 1e-9)
        return sparse.csr_array(weights / weights.sum(1)[:, None])

    def average_values(self, values: np.ndarray) -> np.ndarray:
        """Return the (K,) or (N, K) means of (V,) or (N, V) `values`."""
        return (self._averaging @ values.T).T

    def interpolate_values(self, values: np.ndarray) -> np.ndarray:
        """Return (V,) values from (K,)."""
        return self._memberships @ values

    def select_observed(self, vertex_mask: np.ndarray) -> np.ndarray:
        """Return the (K,) mask of the patches that lie mostly within `vertex_mask`."""
        return self.average_values(vertex_mask.astype(float)) >= _MIN_OBSERVED_FRACTION


def compute_similarity_offsets(mesh_mm: Mesh) -> np.ndarray:
    """Return the (V, 7) normal offsets of three shifts, three rotations and, last, a scaling."""
    normals = mesh_mm.vertex_normals
    points_mm = mesh_mm.vertices - np.average(mesh_mm.vertices, 0, mesh_mm.vertex_areas)
    return np.c_[normals, np.cross(points_mm, normals), dot(points_mm, normals)]


@dataclass(frozen=True)
class PatchSpace:
    """Describes a shape by the (K,) normal offsets of its patches from a model's mean."""

    patches: SurfacePatches
    mean_mm: Mesh
    keep_size: bool = True

    @cached_property
    def origin_mm(self) -> Mesh:
        """The mean, made symmetric if the template is, so that mirroring permutes the offsets."""
        if (indices := self.patches.mirror_vertex_indices) is None:
            return self.mean_mm
        vertices_mm = self.mean_mm.vertices
        return self.mean_mm.with_vertices((vertices_mm + vertices_mm[indices] * (-1, 1, 1)) / 2)

    @cached_property
    def similarity_offsets(self) -> np.ndarray:
        """(K, 7), as `compute_similarity_offsets` orders them."""
        return self.patches.average_values(compute_similarity_offsets(self.origin_mm).T).T

    @property
    def resolution_mm(self) -> float:
        """Smaller offsets are rounding errors."""
        return 1e-5 * float(np.ptp(self.mean_mm.vertices))

    def compute_offsets_mm(self, aligned_mm: np.ndarray) -> np.ndarray:
        """Return the (K,) offsets of the (V, 3) `aligned_mm`."""
        origin = self.origin_mm
        return self.patches.average_values(dot(aligned_mm - origin.vertices, origin.vertex_normals))

    def can_compare(self, mask: np.ndarray) -> bool:
        """Return whether the patches in `mask` determine anything but pose and size."""
        return bool(mask.sum() > self.similarity_offsets.shape[1])

    def split_size(self, offsets_mm: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (N, K) `offsets_mm` without pose and size, and the (N,) relative sizes less 1.

        Both are fitted by least squares to the patches in `mask`.
        """
        amounts = offsets_mm[:, mask] @ np.linalg.pinv(self.similarity_offsets[mask], 1e-8).T
        return offsets_mm - amounts @ self.similarity_offsets.T, amounts[:, -1]
