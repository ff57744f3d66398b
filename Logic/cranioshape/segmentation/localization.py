"""Localization of the skull or the mandible among the dense voxels of a CT."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from cranioshape.atlas.anatomy import MANDIBLE, SKULL, Anatomy
from cranioshape.atlas.registration import register_to_atlas
from cranioshape.atlas.volumes import load_atlas, to_atlas_volume
from cranioshape.geometry.morphology import dilate, erode
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.transforms import build_affine, get_scale_factor
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.schema.errors import InputError

AIR_HU = -400
_HEAD_HEIGHT_MM = 260.0
# At these thresholds, the mandible's cortex stays connected and separates at its joints.
_CORTEX_THRESHOLDS_HU = (600, 900)
_ENAMEL_HU = 2200
_MANDIBLE_COMPONENT_RANGE_MM3 = (2_000, 120_000)
_WORKAROUND = "segment the bone and give that label map"


@dataclass(frozen=True)
class AtlasPose:
    """The pose of an atlas in the scan."""

    anatomy: Anatomy
    lps_to_atlas: np.ndarray
    overlap: float

    @classmethod
    def from_mask(cls, bone_lps: Volume, anatomy: Anatomy) -> "AtlasPose":
        registration = register_to_atlas(bone_lps, load_atlas(anatomy.name))
        return cls(anatomy, registration.lps_to_atlas, registration.overlap)

    @property
    def lps_to_skull_atlas(self) -> np.ndarray:
        """Approximate if only the mandible was located."""
        return build_affine(np.eye(3), self.anatomy.origin_in_skull_atlas_mm) @ self.lps_to_atlas

    @property
    def is_plausible(self) -> bool:
        """A low overlap is accepted only at a human size, near the orientation in the header."""
        min_natural_overlap, min_any_overlap = self.anatomy.min_ct_overlaps
        scale = get_scale_factor(self.lps_to_atlas)
        cosine = (np.trace(self.lps_to_atlas[:3, :3]) / scale - 1) / 2
        is_natural = cosine > np.cos(np.radians(50)) and 0.75 < scale < 1.9
        return self.overlap >= (min_natural_overlap if is_natural else min_any_overlap)

    def compute_prior_mask(
        self, grid: Grid, min_density: float, dilation_count: int = 0
    ) -> np.ndarray:
        """Return where the atlas exceeds `min_density` on `grid`, dilated in steps of 3 mm."""
        prior = to_atlas_volume(dilate(load_atlas(self.anatomy.name) > min_density, dilation_count))
        return (
            resample_volume(prior.apply_transform(np.linalg.inv(self.lps_to_atlas)), grid).array_kji
            > 0.5
        )


def register_mandible(mandible: Volume) -> AtlasPose:
    """Return the pose of a mask that was separated from the other bones as the mandible."""
    pose = AtlasPose.from_mask(mandible, MANDIBLE) if mandible.array_kji.any() else None
    if pose is None or not pose.is_plausible:
        raise InputError(f"shows no mandible that can be told from the other bones; {_WORKAROUND}")
    return pose


def _find_skull(dense: Volume) -> AtlasPose | None:
    """Search in overlapping slabs of a head's height, as the scan may show a whole body."""
    flat_indices, heights_mm = (
        np.flatnonzero(dense.array_kji),
        dense.get_foreground_points_mm()[:, 2],
    )
    poses = []
    for offset_mm in np.arange(
        0, max(np.ptp(heights_mm) - _HEAD_HEIGHT_MM / 2, 1), _HEAD_HEIGHT_MM / 2
    ):
        depths_mm = heights_mm.max() - offset_mm - heights_mm
        slab_kji = np.zeros_like(dense.array_kji)
        slab_kji.flat[flat_indices[(depths_mm >= 0) & (depths_mm < _HEAD_HEIGHT_MM)]] = True
        if slab_kji.any():
            poses.append(AtlasPose.from_mask(Volume(slab_kji, dense.ijk_to_mm), SKULL))
            if poses[-1].overlap > SKULL.min_ct_overlaps[1]:
                break
    return max(
        (pose for pose in poses if pose.is_plausible), key=lambda pose: pose.overlap, default=None
    )


def _find_mandible(coarse_ct: Volume) -> AtlasPose | None:
    """Search the components of cortical bone, for a scan that shows too little of the skull."""
    # Clenched teeth would join the two jaws.
    is_bone_kji = ~dilate(coarse_ct.array_kji > _ENAMEL_HU, 1)
    for threshold_hu in _CORTEX_THRESHOLDS_HU:
        labels_kji = ndimage.label((coarse_ct.array_kji > threshold_hu) & is_bone_kji)[0]
        sizes_mm3 = np.bincount(labels_kji[labels_kji > 0]) * coarse_ct.grid.voxel_mm3
        candidates = [
            [int(label)]
            for label in np.argsort(-sizes_mm3)
            if _MANDIBLE_COMPONENT_RANGE_MM3[0]
            < sizes_mm3[label]
            < _MANDIBLE_COMPONENT_RANGE_MM3[1]
        ][:5]
        best_pose: AtlasPose | None = None
        # First single components; then the best with each other one, as a resection leaves two.
        selected: list[int] = []
        for _ in range(2):
            for group in [
                selected + candidate for candidate in candidates if candidate != selected
            ]:
                pose = AtlasPose.from_mask(
                    Volume(np.isin(labels_kji, group), coarse_ct.ijk_to_mm), MANDIBLE
                )
                if best_pose is None or pose.overlap > best_pose.overlap:
                    best_pose, selected = pose, group
        if best_pose and best_pose.is_plausible:
            return best_pose
    return None


def locate_bone(coarse_ct: Volume, min_hu: float, anatomy: Anatomy | None) -> AtlasPose:
    """Return the skull's pose in a coarse CT, or else the mandible's."""
    # The shells of a table lie next to air.
    is_dense_kji = (coarse_ct.array_kji > min_hu) & erode(coarse_ct.array_kji > AIR_HU, 1)
    if not is_dense_kji.any():
        raise InputError(f"has no bone above {min_hu:g} HU")
    pose = _find_skull(Volume(is_dense_kji, coarse_ct.ijk_to_mm))
    if pose is None and anatomy is not SKULL:
        pose = _find_mandible(coarse_ct)
    if pose is None:
        name = anatomy.name if anatomy else "skull or mandible"
        raise InputError(f"shows no {name} that can be recognised; {_WORKAROUND}")
    return pose
