"""A head's anatomical frame, and its slices parallel to the base plane."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cranioshape.geometry.mesh import Mesh, normalize_vectors
from cranioshape.geometry.transforms import build_affine
from cranioshape.trace.head_template import load_head_template

BASE_LANDMARKS = ("nasion", "tragion_left", "tragion_right")
DIAGONAL_DEG = 30
# As fractions of the vault's height: from above the ears to the upper forehead.
_SLICE_HEIGHTS = np.linspace(0.25, 0.6, 15)
# On the template, only the ears lie this far from the midline.
_EAR_X_MM, _EAR_CLEARANCE_MM = 69.0, 3.0


@dataclass(frozen=True)
class HeadSlice:
    """Bearings run from the front towards the left, about the middle of the slice's midline."""

    points_mm: np.ndarray
    """(N, 3) in the anatomical frame, in no order."""
    observed_fractions: np.ndarray
    """(N,)."""

    @cached_property
    def centre_mm(self) -> np.ndarray:
        _, y, z = self.points_mm.T
        return np.array([0, (y.min() + y.max()) / 2, z[0]])

    def _resample_by_bearing(self, values: np.ndarray) -> np.ndarray:
        x, y, _ = (self.points_mm - self.centre_mm).T
        return np.interp(np.arange(360), np.degrees(np.arctan2(x, -y)), values, period=360)

    @cached_property
    def radii_mm(self) -> np.ndarray:
        """(360,): by bearing in degrees."""
        return self._resample_by_bearing(np.linalg.norm(self.points_mm - self.centre_mm, axis=1))

    @cached_property
    def observed_by_bearing(self) -> np.ndarray:
        """(360,) fractions."""
        return self._resample_by_bearing(self.observed_fractions)

    @cached_property
    def outline_mm(self) -> np.ndarray:
        """(360, 3): the point at each bearing."""
        angles = np.radians(np.arange(360))
        directions = np.c_[np.sin(angles), -np.cos(angles), 0 * angles]
        return self.centre_mm + self.radii_mm[:, None] * directions

    def get_observed_fraction(self, *bearings_deg: int, half_width_deg: int = 30) -> float:
        """Return the least observed fraction of the sectors around `bearings_deg`."""
        offsets_deg = np.arange(-half_width_deg, half_width_deg + 1)
        return min(self.observed_by_bearing[(b + offsets_deg) % 360].mean() for b in bearings_deg)

    def find_crossing(self, axis: int, value_mm: float, side: int) -> tuple[float, int]:
        """Return where the outline's coordinate `axis`, 0 or 1, equals `value_mm`.

        Args:
            side: 1 or -1, for the crossing with the greatest or the least other coordinate.

        Returns:
            That other coordinate, and the bearing. NaN if the outline does not reach `value_mm`.
        """
        offsets_mm, others_mm = self.outline_mm[:, axis] - value_mm, self.outline_mm[:, 1 - axis]
        starts = np.flatnonzero((offsets_mm < 0) != (np.roll(offsets_mm, -1) < 0))
        if not len(starts):
            return np.nan, 0
        start = int(starts[(side * others_mm[starts]).argmax()])
        end = (start + 1) % 360
        fraction = offsets_mm[start] / (offsets_mm[start] - offsets_mm[end])
        return others_mm[start] + fraction * (others_mm[end] - others_mm[start]), start


def compute_anatomical_frame(landmarks_mm: Mapping[str, np.ndarray]) -> np.ndarray:
    """Put the nasion and both tragi in the plane z = 0, with the face towards -y."""
    nasion, left, right = (landmarks_mm[n] for n in BASE_LANDMARKS)
    origin = (left + right) / 2
    backwards = normalize_vectors(origin - nasion)
    up = normalize_vectors(np.cross(left - right, backwards))
    axes = np.stack([np.cross(backwards, up), backwards, up])
    return build_affine(axes, -axes @ origin)


def cut_slices(head_mm: Mesh, observed_mask: np.ndarray, heights_mm: np.ndarray) -> list[HeadSlice]:
    """Cut `head_mm`, which is in its anatomical frame, at each of `heights_mm`."""
    points = np.c_[head_mm.vertices, observed_mask]
    start_indices, end_indices = load_head_template().mesh_mm.adjacency.nonzero()
    start_heights_mm, end_heights_mm = points[start_indices, 2], points[end_indices, 2]
    slices = []
    for height_mm in heights_mm:
        crosses = (start_heights_mm < height_mm) & (end_heights_mm >= height_mm)
        low, high = points[start_indices[crosses]], points[end_indices[crosses]]
        contour = low + (high - low) * ((height_mm - low[:, 2]) / (high[:, 2] - low[:, 2]))[:, None]
        slices.append(HeadSlice(contour[:, :3], contour[:, 3]))
    return slices


def find_longest_slice(head_mm: Mesh, observed_mask: np.ndarray) -> HeadSlice:
    """Return the slice above the ears that is longest from front to back."""
    x, _, z = load_head_template().mesh_mm.vertices.T
    heights_mm = head_mm.vertices[:, 2]
    top_mm, ear_top_mm = heights_mm.max(), heights_mm[(np.abs(x) > _EAR_X_MM) & (z < 0)].max()
    min_height_mm = min(ear_top_mm + _EAR_CLEARANCE_MM, _SLICE_HEIGHTS[-1] * top_mm)
    candidates_mm = np.unique((_SLICE_HEIGHTS * top_mm).clip(min_height_mm))
    slices = cut_slices(head_mm, observed_mask, candidates_mm)
    return max(slices, key=lambda each: np.ptp(each.points_mm[:, 1]))
