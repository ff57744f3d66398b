"""How far a skull's proportions differ from the atlas's, which reveals a wrong slice spacing."""

import numpy as np
import torch
from scipy import ndimage

from cranioshape.atlas.registration import AtlasRegistration, PoseSearch, optimize_poses
from cranioshape.atlas.volumes import ATLAS_SPACING_MM
from cranioshape.geometry.transforms import transform_points
from cranioshape.geometry.volume import Volume

_STRETCH_SEARCH = PoseSearch(parameter_mask=(1,) * 10)
_BLURS_MM, _STEP_COUNT, _POINT_COUNT = (4.5, 1.5), 25, 3000
# The levels in the atlas that the bone must span. A cropped vault seems too flat.
_MAX_BOTTOM_MM, _MIN_TOP_MM = -58.0, 40.0


def measure_height_stretch(
    bone_lps: Volume, registration: AtlasRegistration, atlas_kji: np.ndarray
) -> float:
    """Return the factor, at least 1, by which the bone is too tall or too flat for the atlas.

    Length against width is left out, because it varies by over 10% among healthy skulls. The
    factor is 1 if the bone is cropped too far to tell.
    """
    lps_mm = bone_lps.get_foreground_points_mm(_POINT_COUNT)
    points_mm = torch.tensor(transform_points(registration.lps_to_atlas, lps_mm)).float()
    bottom_mm, top_mm = np.quantile(points_mm[:, 2].numpy(), (0.02, 0.98))
    if bottom_mm > _MAX_BOTTOM_MM or top_mm < _MIN_TOP_MM:
        return 1.0
    linear, translation_mm = torch.eye(3)[None], torch.zeros(1, 3)
    for blur_mm in _BLURS_MM:
        density = ndimage.gaussian_filter(atlas_kji.astype(np.float32), blur_mm / ATLAS_SPACING_MM)
        linear, translation_mm = optimize_poses(
            torch.from_numpy(density), points_mm, linear, translation_mm, _STEP_COUNT, blur_mm,
            _STRETCH_SEARCH,
        )  # fmt: skip
    scales = np.linalg.norm(linear[0].numpy() @ registration.lps_to_atlas[:3, :3], axis=1)
    ratio = float(scales[2] / np.sqrt(scales[0] * scales[1]))
    return max(ratio, 1 / ratio)
