"""A synthetic head CT in the frame of the skull's atlas, with 1 mm voxels."""

from functools import cache

import numpy as np
from scipy import ndimage

from cranioshape.atlas.volumes import load_atlas, to_atlas_volume
from cranioshape.geometry.mesh import normalize_vectors
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Grid, Volume

GRID = Grid((240, 236, 176), build_affine(np.eye(3), (-88, -112, -148)))
Z, Y, X = (
    np.float32(index + origin_mm)
    for index, origin_mm in zip(
        np.indices(GRID.shape_kji, sparse=True), GRID.ijk_to_mm[2::-1, 3], strict=True
    )
)
RADIUS_MM = np.sqrt(X**2 + Y**2 + Z**2)
BONE_HU, TISSUE_HU = 1400, 35


def select_cylinder(direction, radius_mm):
    """Return the mask of a cylinder that runs outwards from the centre of the vault."""
    x, y, z = normalize_vectors(np.array(direction, float)).astype(np.float32)
    axial_mm = X * x + Y * y + Z * z
    return (axial_mm > 35) & (RADIUS_MM**2 - axial_mm**2 < radius_mm**2)


def select_ball(centre_mm, radius_mm):
    x, y, z = np.float32(centre_mm)
    return (X - x) ** 2 + (Y - y) ** 2 + (Z - z) ** 2 < radius_mm**2


@cache
def get_skull_probability():
    return resample_volume(to_atlas_volume(load_atlas("skull")), GRID).array_kji


@cache
def get_skull_mask():
    return get_skull_probability() > 0.35


@cache
def get_distance_from_head_mm():
    """Return the distance from the skull, the cranial cavity, the face and the neck."""
    core = ((X / 58) ** 2 + ((Y + 5) / 90) ** 2 < 1) & (Z < 0) | (RADIUS_MM < 62)
    solid = ndimage.binary_fill_holes((core | get_skull_mask())[::2, ::2, ::2])
    coarse = Volume(2 * ndimage.distance_transform_edt(~solid), GRID.ijk_to_mm * [2, 2, 2, 1])
    return resample_volume(coarse, GRID, 99).array_kji


def create_head_hu(scalp_mm=6):
    """Return the noise-free values of an intact head, for a test to modify."""
    hu_kji = np.where(get_distance_from_head_mm() < scalp_mm, TISSUE_HU, -1000).astype(np.float32)
    hu_kji[get_skull_mask()] = BONE_HU
    return hu_kji


def simulate_scan(hu_kji):
    """Add the blur, noise and saturation of a scanner."""
    noise = 20 * np.random.default_rng(0).standard_normal(hu_kji.shape, np.float32)
    blurred = ndimage.gaussian_filter(hu_kji, 0.5) + noise
    return Volume(blurred.clip(-1024, 3071).astype(np.int16), GRID.ijk_to_mm)


def add_streaks(hu_kji, metal_kji, strength_hu):
    """Add the filtered back-projection of photon starvation along the rays through metal."""
    angles = np.linspace(0, np.pi, 120, endpoint=False)
    rng, size = np.random.default_rng(0), 512
    ramp = np.abs(np.fft.rfftfreq(size)) * np.exp(-((np.fft.rfftfreq(size) / 0.25) ** 2))
    errors = ndimage.gaussian_filter1d(rng.standard_normal(len(angles)), 0.7, mode="wrap")
    j, i = np.indices(hu_kji.shape[1:])
    for angle, error in zip(angles, errors, strict=True):
        offsets = (i - i.mean()) * np.cos(angle) + (j - j.mean()) * np.sin(angle)
        bins = np.rint(offsets + size / 2).astype(int)
        for k in np.flatnonzero(metal_kji.any((1, 2))):
            projection = np.bincount(bins[metal_kji[k]], minlength=size)
            filtered = np.fft.irfft(np.fft.rfft(projection) * ramp)
            hu_kji[k] += strength_hu * error * filtered[bins]
