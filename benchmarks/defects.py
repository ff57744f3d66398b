"""Accuracy of the estimate on other defects and scan geometries, cut from the validation bones."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation

from cranioshape.atlas.anatomy import ANATOMIES
from cranioshape.atlas.registration import register_to_atlas
from cranioshape.atlas.volumes import load_atlas
from cranioshape.completion.estimate import NoDefectError, estimate_missing_bone
from cranioshape.completion.model import CompletionModel
from cranioshape.geometry.overlap import compute_dice
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.jobs.bone_inputs import read_bone
from cranioshape.runtime.device import select_device
from cranioshape.schema.errors import InputError
from training.data_files import get_data_directory
from training.ground_truth import SITES

type Case = tuple[Volume, Volume]
"""The defective bone and the missing bone."""


@dataclass(frozen=True)
class IntactBone:
    """A bone in the atlas's pose, at its original scale."""

    mask: Volume
    points_mm: np.ndarray

    def remove_voxels(self, is_missing: np.ndarray) -> Case:
        missing_kji = np.zeros_like(self.mask.array_kji)
        missing_kji[self.mask.array_kji] = is_missing
        to_mm = self.mask.ijk_to_mm
        return Volume(self.mask.array_kji & ~missing_kji, to_mm), Volume(missing_kji, to_mm)

    def compute_axis_distances_mm(self, *direction: float) -> np.ndarray:
        """Return each voxel's distance from the ray along `direction` from the cranium's centre."""
        axis = np.array(direction) / np.linalg.norm(direction)
        axial_mm = self.points_mm @ axis
        radial_mm = np.linalg.norm(self.points_mm - axial_mm[:, None] * axis, axis=1)
        return np.where(axial_mm > 35, radial_mm, np.inf)


def load_intact_bone(anatomy: str, number: int) -> IntactBone:
    mask = read_bone(get_data_directory() / f"{anatomy}s/complete/{number:03}.nrrd").mask
    mask = mask.apply_transform(
        register_to_atlas(mask, load_atlas(anatomy), ANATOMIES[anatomy].search).lps_to_upright
    )
    return IntactBone(mask, mask.get_foreground_points_mm())


def _cut_hemicraniectomy(bone: IntactBone) -> Case:
    x, y, z = bone.points_mm.T
    return bone.remove_voxels((x > 15) & (z > -18) & (np.hypot(y / 75, (z - 20) / 60) < 1))


def _cut_bifrontal(bone: IntactBone) -> Case:
    _, y, z = bone.points_mm.T
    return bone.remove_voxels((y < -25) & (z > 12))


def _cut_hole(bone: IntactBone) -> Case:
    return bone.remove_voxels(bone.compute_axis_distances_mm(1, 0.2, 0.8) < 40)


def _cut_three_holes(bone: IntactBone) -> Case:
    axes = ((1, 0, 0.6), (-0.6, -0.7, 0.8), (-0.5, 1, 0.4))
    return bone.remove_voxels(
        np.min([bone.compute_axis_distances_mm(*axis) for axis in axes], 0) < 22
    )


def _cut_tapered_hole(bone: IntactBone) -> Case:
    """Return a defect with an irregular rim that tapers over 6 mm."""
    blurred_occupancy = ndimage.gaussian_filter(bone.mask.array_kji.astype(np.float32), 4)[
        bone.mask.array_kji
    ]
    rim_noise_mm = 2 * np.sin(bone.points_mm / [3, 4, 3.5]).sum(1)
    taper_mm = 6 * (0.9 - blurred_occupancy).clip(0, 0.4) / 0.4
    return bone.remove_voxels(
        bone.compute_axis_distances_mm(1, 0.2, 0.8) < 36 + rim_noise_mm + taper_mm
    )


def _cut_and_transform(matrix: np.ndarray, bone: IntactBone) -> Case:
    defective, missing = _cut_hole(bone)
    return defective.apply_transform(matrix), missing.apply_transform(matrix)


def resample_case(spacing_mm: tuple[float, ...], min_z_mm: float, case: Case) -> Case:
    counts = np.ceil(np.array([200, 240, 100 - min_z_mm]) / spacing_mm).astype(int)
    grid = Grid(tuple(counts[::-1]), build_affine(np.diag(spacing_mm), (-100, -120, min_z_mm)))
    defective, missing = (resample_volume(volume, grid).array_kji > 0.5 for volume in case)
    return Volume(defective, grid.ijk_to_mm), Volume(missing & ~defective, grid.ijk_to_mm)


def _keep_intact(bone: IntactBone) -> Case:
    return bone.remove_voxels(np.zeros(len(bone.points_mm), bool))


def _crop_top(bone: IntactBone) -> Case:
    flipped = (
        volume.apply_transform(build_affine(np.diag([-1, 1, -1]))) for volume in _keep_intact(bone)
    )
    return resample_case((0.6, 0.6, 0.6), -55, (next(flipped), next(flipped)))


_OBLIQUE_ROTATION = Rotation.from_rotvec([2.0, -1.0, 0.7]).as_matrix()
DEFECT_TYPES: dict[str, tuple[str, Callable[[IntactBone], Case]]] = {
    "80 mm hole": ("skull", _cut_hole),
    "The same, three quarters the size, tumbled": (
        "skull",
        partial(_cut_and_transform, build_affine(0.75 * _OBLIQUE_ROTATION)),
    ),
    "The same, stretched by 1.5 to 1": (
        "skull",
        partial(_cut_and_transform, build_affine(np.diag([0.8, 1.2, 1]))),
    ),
    "The same, 3 mm slices": (
        "skull",
        lambda bone: resample_case((0.5, 0.5, 3), -90, _cut_hole(bone)),
    ),
    "The same, cropped at the orbits": (
        "skull",
        lambda bone: resample_case((0.6,) * 3, -25, _cut_hole(bone)),
    ),
    "The same, ragged and tapered": ("skull", _cut_tapered_hole),
    "Hemicraniectomy, 150 mm": ("skull", _cut_hemicraniectomy),
    "Bifrontal": ("skull", _cut_bifrontal),
    "Across the midline": (
        "skull",
        lambda bone: bone.remove_voxels(bone.compute_axis_distances_mm(0, 0, 1) < 45),
    ),
    "Three holes": ("skull", _cut_three_holes),
    "15 mm hole": (
        "skull",
        lambda bone: bone.remove_voxels(bone.compute_axis_distances_mm(-1, 0, 0.5) < 7.5),
    ),
    "Intact skull": ("skull", _keep_intact),
    "Intact, cropped at the orbits": (
        "skull",
        lambda bone: resample_case((0.6,) * 3, -25, _keep_intact(bone)),
    ),
    "Intact, cropped at the top": ("skull", _crop_top),
    "Ramus and condyle": (
        "mandible",
        lambda bone: bone.remove_voxels(bone.points_mm[:, :2].min(1) > 0),
    ),
    "Intact mandible": ("mandible", _keep_intact),
}
# Mandible 031 is not intact.
BONE_NUMBERS = {
    "skull": list(SITES["skullfix"][1]),
    "mandible": [number for number in SITES["central"][1] if number != 31],
}


def score_estimate(case: Case, device: torch.device) -> float:
    """Return the Dice; where nothing is missing, 1 if no defect is found, and else 0."""
    defective, missing = case
    try:
        return compute_dice(
            estimate_missing_bone(defective, CompletionModel(device)).missing.array_kji,
            missing.array_kji,
        )
    except InputError as error:
        return float(isinstance(error, NoDefectError) and not missing.array_kji.any())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bones", type=int, default=10, help="of each anatomy, at most")
    parser.add_argument("--only", default="", help="the kinds whose names contain this")
    options, device = parser.parse_args(), select_device()
    scores: dict[str, list[float]] = {
        defect_type: [] for defect_type in DEFECT_TYPES if options.only in defect_type
    }
    for anatomy, numbers in BONE_NUMBERS.items():
        defect_types = [
            defect_type for defect_type in scores if DEFECT_TYPES[defect_type][0] == anatomy
        ]
        for number in numbers[: options.bones] if defect_types else []:
            bone = load_intact_bone(anatomy, number)
            for defect_type in defect_types:
                scores[defect_type].append(
                    score_estimate(DEFECT_TYPES[defect_type][1](bone), device)
                )
    print("| Case | Mean | Worst |")
    for defect_type, values in scores.items():
        print(f"| {defect_type} | {np.mean(values):.3f} | {np.min(values):.3f} |")


if __name__ == "__main__":
    main()
