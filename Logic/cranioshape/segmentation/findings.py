"""What an input shows besides the bone, and where its bone is unreliable. All is in LPS mm."""

from dataclasses import dataclass, field, replace

import numpy as np

from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.morphology import ConnectedComponents, find_boundary_voxels_mm
from cranioshape.geometry.signed_distance import interpolate_volume
from cranioshape.geometry.volume import Volume

# Segmentation clears up to 3 mm of blooming around metal.
_ATTACHMENT_MM = 3.5
# A possible defect counts as resected when less of it remains.
_MIN_REMAINING_FRACTION = 0.15


def _create_empty_points() -> np.ndarray:
    return np.zeros((0, 3))


@dataclass(frozen=True)
class Findings:
    scanned_metal: Volume | None = None
    """All metal in the CT, as a cropped mask. Its streaks remain if it is resected."""
    metal_mm: np.ndarray = field(default_factory=_create_empty_points)
    """(N, 3): the voxels of that metal which remain in the patient."""
    other_jaw_mm: np.ndarray = field(default_factory=_create_empty_points)
    """(N, 3) just inside the surface of the mandible for a skull, or the skull for a mandible."""
    possible_defects: tuple[Volume, ...] = ()
    """Masks of the holes that were closed although they may be a resorbed or cement flap."""
    exposed_mm: np.ndarray = field(default_factory=_create_empty_points)
    """(N, 3) on bone that no skin covers, which may be a cradle."""
    interpolated_mm: np.ndarray = field(default_factory=_create_empty_points)
    """(N, 3) on the surface that spans the wide openings of a mesh."""

    @property
    def obstacles_mm(self) -> tuple[np.ndarray, ...]:
        """The non-empty point sets that a part must pass."""
        return tuple(points for points in (self.metal_mm, self.other_jaw_mm) if len(points))

    def list_remaining_defects(self, region: Volume) -> tuple[Volume, ...]:
        """Return the possible defects that the mask `region` does not take out."""
        return tuple(
            mask
            for mask in self.possible_defects
            if (interpolate_volume(region, mask.get_foreground_points_mm()) < 0.5).mean()
            >= _MIN_REMAINING_FRACTION
        )

    def apply_removal(self, region: Volume, bone: Volume) -> "Findings":
        """Drop what is resected with `region`. `bone` is the mask before that, on the same grid."""
        metal_mm = self.metal_mm
        if self.scanned_metal is not None:
            metal_mm = _find_remaining_metal_mm(self.scanned_metal, region, bone)
        return replace(
            self, metal_mm=metal_mm, possible_defects=self.list_remaining_defects(region)
        )


def _find_remaining_metal_mm(metal: Volume, region: Volume, bone: Volume) -> np.ndarray:
    """Drop the metal inside `region`, and any component that only the resected bone holds."""
    points_mm, components = metal.get_foreground_points_mm(), ConnectedComponents(metal.array_kji)

    def is_attached(mask_kji: np.ndarray) -> np.ndarray:
        tree = build_kd_tree(find_boundary_voxels_mm(Volume(mask_kji, bone.ijk_to_mm)))
        distances_mm = tree.query(points_mm, distance_upper_bound=_ATTACHMENT_MM)[0]
        return np.bincount(components.labels, np.isfinite(distances_mm))[components.labels] > 0

    is_loose = is_attached(bone.array_kji & region.array_kji)
    is_loose &= ~is_attached(bone.array_kji & ~region.array_kji)
    return points_mm[(interpolate_volume(region, points_mm) < 0.5) & ~is_loose]
