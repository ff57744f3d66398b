"""Lowers the missing bone of a mandible at its crest, to leave room for teeth."""

import numpy as np

from cranioshape.atlas.regions import BODY_HALF_ANGLE_RAD
from cranioshape.completion.reconstruction import Reconstruction
from cranioshape.geometry.mesh import Mesh, normalize_vectors
from cranioshape.geometry.meshing import smooth_mesh
from cranioshape.geometry.signed_distance import (
    compute_signed_distance,
    compute_smooth_minimum,
    extract_zero_surface,
    interpolate_volume,
)
from cranioshape.geometry.transforms import get_scale_factor, transform_points
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.implant.dental_arch import ArchProfile, compute_arch_angles_rad
from cranioshape.schema.errors import InputError

_SPACING_MM, _BAND_MM, _FILLET_MM = 0.6, 2.5, 2.0
_MIN_HEIGHT_MM = 6.0
# Behind the last molar the reduction fades out over this angle, into the ramus.
_FADE_RAD, _RAMUS_ANGLE_RAD = 0.12, 1.3


def lower_crest(
    surface: Mesh, bone_occupancy: Volume, lps_to_atlas: np.ndarray, crest_mm: float
) -> Mesh:
    """Return `surface` without the top `crest_mm` of its tooth-bearing part.

    Raises:
        InputError: Less than `_MIN_HEIGHT_MM` would remain.
    """
    vertices, normals = surface.vertices, surface.vertex_normals
    is_free = interpolate_volume(bone_occupancy, vertices + 1.5 * normals) < 0.25
    slopes = normals @ normalize_vectors(lps_to_atlas[2, :3])
    angles_rad = np.abs(compute_arch_angles_rad(transform_points(lps_to_atlas, vertices)))
    is_body = angles_rad < BODY_HALF_ANGLE_RAD - _FADE_RAD
    has_ramus = angles_rad.max() > _RAMUS_ANGLE_RAD
    # A part that ends at the ramus is lowered to its end, where a fade would leave a thin fin.
    if not (is_top := is_free & (slopes > 0.5) & (is_body | has_ramus)).any() or not is_body.any():
        return surface
    crest = ArchProfile.fit(lps_to_atlas, vertices[is_top], is_upper=True)
    scale = get_scale_factor(lps_to_atlas)
    heights_mm = crest.measure_heights_mm(vertices)[0]
    height_mm = -np.quantile(heights_mm[is_body], 0.03) / scale
    if height_mm - crest_mm < _MIN_HEIGHT_MM:
        raise InputError(
            f"the missing bone is {height_mm:.0f} mm high, so a crest_mm of {crest_mm:g} leaves "
            f"under {_MIN_HEIGHT_MM:g} mm of it"
        )

    solid = compute_signed_distance(surface, Grid.from_points(vertices, _SPACING_MM, 3), _BAND_MM)
    near = Volume(solid.array_kji > -_BAND_MM, solid.ijk_to_mm)
    heights_mm, angles_rad = crest.measure_heights_mm(near.get_foreground_points_mm())
    fade = ((angles_rad - BODY_HALF_ANGLE_RAD) / _FADE_RAD + 1).clip(0) * has_ramus
    below_mm = -heights_mm / scale - crest_mm + (crest_mm + _FILLET_MM) * fade**2
    below_mm[fade > 1.5] = np.inf
    solid.array_kji[near.array_kji] = compute_smooth_minimum(
        solid.array_kji[near.array_kji], below_mm, _FILLET_MM
    )
    return smooth_mesh(extract_zero_surface(solid), pass_band=0.1)


def lower_crests(
    reconstruction: Reconstruction, surfaces: list[Mesh], crest_mm: float
) -> list[Mesh]:
    """Lower the crest of each of a mandible's `surfaces`. One in the ramus alone is unchanged.

    Raises:
        InputError: `crest_mm` is not 0, and the bone is a skull or too low.
    """
    if not crest_mm:
        return surfaces
    estimate = reconstruction.estimate
    if estimate.anatomy.has_cranial_cavity:
        raise InputError("crest_mm lowers a mandible's crest, but this bone is a skull")
    lps_to_atlas = estimate.registration.lps_to_atlas
    return [
        lower_crest(surface, reconstruction.bone_occupancy, lps_to_atlas, crest_mm)
        for surface in surfaces
    ]
