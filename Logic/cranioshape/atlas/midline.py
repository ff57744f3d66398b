"""Refinement of a registration by the bone's plane of symmetry."""

from dataclasses import replace

import numpy as np
import torch
from scipy import ndimage
from scipy.linalg import sqrtm

from cranioshape.atlas.registration import AtlasRegistration, PoseSearch, optimize_poses
from cranioshape.atlas.volumes import ATLAS_SPACING_MM
from cranioshape.geometry.resampling import compute_occupancy
from cranioshape.geometry.transforms import (
    MIRROR_X,
    build_affine,
    build_reflection,
    transform_points,
)
from cranioshape.geometry.volume import Grid, Volume

_MIDLINE_SEARCH = PoseSearch(parameter_mask=(0, 1, 1, 1, 0, 0, 0, 0, 0, 0))


def _apply_half(correction: np.ndarray, registration: AtlasRegistration) -> AtlasRegistration:
    """A mirror image moves twice as far as the plane of the mirror."""
    return replace(registration, lps_to_atlas=sqrtm(correction).real @ registration.lps_to_atlas)


def centre_on_midline(
    bone_lps: Volume, registration: AtlasRegistration, atlas_shape_kji: tuple[int, ...]
) -> AtlasRegistration:
    """Rotate and translate `registration` so that the bone best matches its mirror image.

    If one side is missing, registration fits the other to the atlas's width and moves the midline.
    """
    grid = Grid.create_centred(atlas_shape_kji, ATLAS_SPACING_MM).apply_transform(
        np.linalg.inv(registration.lps_to_atlas)
    )
    mirrored_kji = compute_occupancy(bone_lps, grid).array_kji[..., ::-1]
    points_mm = torch.tensor(
        transform_points(registration.lps_to_atlas, bone_lps.get_foreground_points_mm(6000))
    ).float()
    linear, translation_mm = torch.eye(3)[None], torch.zeros(1, 3)
    for blur_mm in (3.0, 1.0):
        density = torch.from_numpy(
            ndimage.gaussian_filter(mirrored_kji, blur_mm / ATLAS_SPACING_MM)
        )
        linear, translation_mm = optimize_poses(
            density, points_mm, linear, translation_mm, 20, blur_mm, _MIDLINE_SEARCH
        )
    return _apply_half(build_affine(linear[0].numpy(), translation_mm[0].numpy()), registration)


def centre_between_points(
    points_mm: tuple[np.ndarray, np.ndarray], registration: AtlasRegistration
) -> AtlasRegistration:
    """Rotate and translate `registration` so that two atlas points mirror each other."""
    return _apply_half(MIRROR_X @ build_reflection(*points_mm), registration)
