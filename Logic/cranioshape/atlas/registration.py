"""Registration of a bone to an atlas, from any initial pose."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from scipy.linalg import polar
from scipy.spatial.transform import Rotation
from torch import Tensor

from cranioshape.atlas.volumes import ATLAS_SPACING_MM, to_atlas_volume
from cranioshape.geometry.torch_volumes import build_rotation_matrices, sample_volumes
from cranioshape.geometry.transforms import MIRROR_X, build_affine, get_scale_factor
from cranioshape.geometry.volume import Volume

# Spine, jaw and table may lie anywhere, at this density relative to the atlas's bone.
_OUTLIER_DENSITY = 0.015
_LOG_SCALE_PENALTY = 1.0


@dataclass(frozen=True)
class PoseSearch:
    scale_exponent: float = 3.0
    """The power of the scale that multiplies the likelihood. Without it, shrinking the bone into
    the densest spot would win. 3 is the Jacobian: right for a whole bone, it inflates half of one.
    """
    levels: tuple[tuple[float, int, int, int], ...] = (
        (9.0, 360, 200, 14), (4.5, 24, 1000, 25), (1.5, 3, 8000, 35),
    )  # fmt: skip
    """From coarse to fine: the atlas's blur in mm, and the numbers of poses, points and steps."""
    randomizes_translation: bool = False
    """For a small remnant, whose centroid need not be near the atlas's."""
    parameter_mask: tuple[int, ...] = (1, 1, 1, 1, 1, 1, 1, 0, 0, 0)
    """1 if optimized: three rotations, three translations, the scale and three stretches."""
    min_overlap_ratio: float = 0.0
    """A fallback search is accepted only if it multiplies the overlap by this factor."""


@dataclass(frozen=True)
class AtlasRegistration:
    lps_to_atlas: np.ndarray
    overlap: float
    """The fraction of the bone inside the atlas, reduced if the bone has far less volume."""

    @property
    def stretch(self) -> float:
        """The largest scale over the smallest; 1 for a similarity."""
        return float(np.linalg.cond(self.lps_to_atlas[:3, :3]))

    @property
    def lps_to_upright(self) -> np.ndarray:
        """The same rotation and origin, without scaling."""
        rotation = polar(self.lps_to_atlas[:3, :3])[0]
        return build_affine(rotation, -rotation @ np.linalg.inv(self.lps_to_atlas)[:3, 3])

    @property
    def reflection_lps(self) -> np.ndarray:
        """The (4, 4) reflection across the midline."""
        return np.linalg.inv(self.lps_to_upright) @ MIRROR_X @ self.lps_to_upright

    @property
    def relative_size(self) -> float:
        """The bone's length divided by the atlas's."""
        return 1 / get_scale_factor(self.lps_to_atlas)


def register_to_atlas(
    bone_lps: Volume, atlas_kji: np.ndarray, search: PoseSearch | None = None
) -> AtlasRegistration:
    """Return the transform that maximizes the likelihood of the bone's points under the atlas.

    Args:
        atlas_kji: The fraction of bones that occupy each voxel of a centred 3 mm grid.
    """
    search = search or PoseSearch()
    levels = search.levels
    bone_lps_mm = bone_lps.get_foreground_points_mm(levels[-1][2])
    centre_mm = bone_lps_mm.mean(0)
    points_mm = torch.tensor(bone_lps_mm - centre_mm, dtype=torch.float32)
    atlas_kji = atlas_kji.astype(np.float32)
    atlas_points_mm, rng = (
        to_atlas_volume(atlas_kji > 0.3).get_foreground_points_mm(),
        np.random.default_rng(0),
    )

    linear = torch.tensor(Rotation.random(levels[0][1], rng).as_matrix(), dtype=torch.float32)
    linear[::40] = torch.eye(3)  # the header's orientation is often correct
    # A child's bone is about four fifths of the atlas's size.
    linear[1::2] *= 1.25
    start_points_mm = (
        rng.choice(atlas_points_mm, len(linear))
        if search.randomizes_translation
        else atlas_points_mm.mean(0)
    )
    translation_mm = torch.tensor(start_points_mm).float().expand(len(linear), 3)
    for blur_mm, pose_count, point_count, step_count in levels:
        density = torch.from_numpy(ndimage.gaussian_filter(atlas_kji, blur_mm / ATLAS_SPACING_MM))
        linear, translation_mm = optimize_poses(
            density,
            points_mm[:point_count],
            linear[:pose_count],
            translation_mm[:pose_count],
            step_count,
            blur_mm,
            search,
        )

    transformed_mm = points_mm @ linear[0].T + translation_mm[0]
    densities = sample_volumes(
        torch.from_numpy(atlas_kji)[None, None], ATLAS_SPACING_MM, transformed_mm[None]
    )
    matrix = build_affine(linear[0].numpy(), translation_mm[0].numpy()) @ build_affine(
        np.eye(3), -centre_mm
    )
    bone_mm3, atlas_mm3 = (
        bone_lps.foreground_mm3 * get_scale_factor(matrix) ** 3,
        atlas_kji.sum() * ATLAS_SPACING_MM**3,
    )
    return AtlasRegistration(
        matrix, float(densities.mean()) * min(1.0, float(1.5 * bone_mm3 / atlas_mm3))
    )


@torch.enable_grad()
def optimize_poses(
    density: Tensor,
    points_mm: Tensor,
    linear: Tensor,
    translation_mm: Tensor,
    step_count: int,
    max_step_mm: float,
    search: PoseSearch,
) -> tuple[Tensor, Tensor]:
    """Optimize a batch of poses with Rprop, and return them by descending likelihood."""
    lever_arm_mm = 70.0  # converts rotations and scales to millimetres, like translations
    start_log_scale = linear.det().log() / 3
    parameters_mm = torch.zeros(len(linear), 10, requires_grad=True)
    step_sizes_mm, previous_sign = (
        torch.full_like(parameters_mm, max_step_mm / 2),
        torch.zeros_like(parameters_mm),
    )
    for _ in range(step_count):
        log_scale_change = parameters_mm[:, 6] / lever_arm_mm
        log_scale = start_log_scale + log_scale_change
        stretch = parameters_mm[:, 7:] / lever_arm_mm
        scales = (log_scale_change[:, None] + stretch - stretch.mean(1, keepdim=True)).exp()
        new_linear = (
            build_rotation_matrices(parameters_mm[:, :3] / lever_arm_mm)
            @ linear
            * scales[..., None]
        )
        new_translation_mm = translation_mm + parameters_mm[:, 3:6]
        transformed_mm = points_mm @ new_linear.mT + new_translation_mm[:, None]
        densities = sample_volumes(density[None, None], ATLAS_SPACING_MM, transformed_mm[None])[
            0, 0
        ]
        likelihood = (
            (densities * (search.scale_exponent * log_scale[:, None]).exp() + _OUTLIER_DENSITY)
            .log()
            .mean(1)
        )
        strain = new_linear.norm(dim=2).log().var(1)
        likelihood = likelihood - _LOG_SCALE_PENALTY * (log_scale.square() + 2 * strain)
        sign = torch.autograd.grad(likelihood.sum(), parameters_mm)[0].sign()
        step_sizes_mm = (step_sizes_mm * torch.where(sign * previous_sign < 0, 0.5, 1.2)).clamp(
            max=max_step_mm
        )
        parameters_mm.data += sign * step_sizes_mm * torch.tensor(search.parameter_mask)
        previous_sign = sign
    order = likelihood.argsort(descending=True)
    return new_linear[order].detach(), new_translation_mm[order].detach()
