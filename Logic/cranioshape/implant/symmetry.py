"""The distance of a part from the mirror image of the healthy side."""

from weakref import WeakKeyDictionary

import numpy as np

from cranioshape.completion.reconstruction import Reconstruction
from cranioshape.geometry.closest_points import SurfaceLocator, build_kd_tree
from cranioshape.geometry.transforms import fit_similarity, transform_points
from cranioshape.implant.preform import ImplantPreform

_MIN_HEALTHY_FRACTION = 0.85
_MIN_DEFECT_DISTANCE_MM = 8.0
_RING_RANGE_MM = (3.0, 25.0)
_ICP_ITERATION_COUNT = 8
# No setting of the part changes a preform's fit.
_fits: WeakKeyDictionary[ImplantPreform, tuple[np.ndarray, SurfaceLocator] | None] = (
    WeakKeyDictionary()
)


def measure_mirror_distances_mm(
    reconstruction: Reconstruction, preform: ImplantPreform, face_mm: np.ndarray
) -> np.ndarray | None:
    """Return the signed height of (N, 3) `face_mm` above it, or None if no side is healthy.

    The mirror image is first fitted rigidly to the bone around the defect.
    """
    mirror = reconstruction.estimate.registration.reflection_lps
    to_defects_mm = build_kd_tree(reconstruction.surface.vertices[::5]).query(
        transform_points(mirror, face_mm), distance_upper_bound=_MIN_DEFECT_DISTANCE_MM
    )[0]
    if (to_defects_mm > _MIN_DEFECT_DISTANCE_MM).mean() < _MIN_HEALTHY_FRACTION:
        return None
    if preform not in _fits:
        _fits[preform] = _fit_mirror(reconstruction, preform)
    if (fit := _fits[preform]) is None:
        return None
    mirror, surface = fit
    return -surface.compute_signed_distances(transform_points(mirror, face_mm))


def _fit_mirror(
    reconstruction: Reconstruction, preform: ImplantPreform
) -> tuple[np.ndarray, SurfaceLocator] | None:
    """Return the fitted reflection and the bone's outer surface, or None if too little remains."""
    mirror = reconstruction.estimate.registration.reflection_lps
    outer = reconstruction.bone_surface.select_triangles(
        (preform.compute_facing(reconstruction.bone_surface) > 0.2)[
            reconstruction.bone_surface.triangles[:, 0]
        ]
    )
    from_rim_mm = preform.rim.query(outer.vertices, distance_upper_bound=_RING_RANGE_MM[1])[0]
    ring_mm = outer.vertices[(from_rim_mm > _RING_RANGE_MM[0]) & np.isfinite(from_rim_mm)]
    if len(ring_mm) < 50:
        return None
    ring_mm, surface = ring_mm[:: len(ring_mm) // 600 + 1], SurfaceLocator(outer)
    for _ in range(_ICP_ITERATION_COUNT):
        mirrored_mm = transform_points(mirror, ring_mm)
        closest = surface.find_closest(mirrored_mm)
        weights = 1 / (1 + closest.distances**2)
        mirror = fit_similarity(mirrored_mm, closest.points, weights, scaling=False) @ mirror
    return mirror, surface
