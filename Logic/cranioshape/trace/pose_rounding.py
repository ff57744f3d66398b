"""Rounds the poses that networks predict, so that every device gives the same fit.

A pose selects the points and voxels that the next network call reads. A difference in the last bits
of float32, as between a CPU and a GPU, would so grow to the noise of resampling the scan.
"""

import numpy as np
from scipy.spatial.transform import Rotation

from cranioshape.geometry.transforms import build_affine, get_scale_factor

_ROTATION_STEP_RAD = _LOG_SCALE_STEP = 0.005
_TRANSLATION_STEP_MM = 0.4


def round_similarity(to_frame_mm: np.ndarray) -> np.ndarray:
    """Return the nearest (4, 4) similarity on a lattice that is far finer than a pose's error."""
    scale = get_scale_factor(to_frame_mm)
    rotation_rad, log_scale, translation_mm = (
        step * np.round(values / step)
        for values, step in (
            (Rotation.from_matrix(to_frame_mm[:3, :3] / scale).as_rotvec(), _ROTATION_STEP_RAD),
            (np.log(scale), _LOG_SCALE_STEP),
            (to_frame_mm[:3, 3], _TRANSLATION_STEP_MM),
        )
    )
    rotation = Rotation.from_rotvec(rotation_rad).as_matrix()
    return build_affine(np.exp(log_scale) * rotation, translation_mm)
