"""Where the anatomy lets a guide rest, and where it lets a screw go."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

from cranioshape.atlas.regions import BODY_HALF_ANGLE_RAD, DENTAL_REGION, AtlasRegion
from cranioshape.geometry.transforms import transform_points
from cranioshape.implant.dental_arch import ArchProfile

# Heights above a mandible's lower border, in its atlas frame.
_GUM_HEIGHT_MM, _ROOT_HEIGHT_MM = 20.0, 13.0
# The left globe with its lids, in the skull's atlas frame.
_EYE_CENTRE_MM, _EYE_RADIUS_MM = (30.0, -66.0, -37.0), 15.0
_SAGITTAL_SINUS_REGION = AtlasRegion((0, 10), superior_mm=(-35, np.inf))
# Between centres. This leaves about 3 mm of bone between two holes.
_MIN_SCREW_DISTANCE_MM = 5.0


def _is_near_screw(points_mm: np.ndarray, screws_mm: tuple[np.ndarray, ...]) -> np.ndarray:
    return (cdist(points_mm, np.reshape(screws_mm, (-1, 3))) < _MIN_SCREW_DISTANCE_MM).any(1)


@dataclass(frozen=True)
class SkullSite:
    lps_to_atlas: np.ndarray
    obstacles_mm: tuple[np.ndarray, ...] = ()
    """(N, 3) points of metal and of the other jaw."""
    screws_mm: tuple[np.ndarray, ...] = ()
    """The (3,) entry of each screw that is already planned."""

    @property
    def wrap_direction(self) -> np.ndarray:
        """A vault has no border for a guide to wrap around."""
        return np.zeros(3)

    def is_dental(self, points_mm: np.ndarray) -> np.ndarray:
        return DENTAL_REGION.contains(transform_points(self.lps_to_atlas, points_mm))

    def is_near_eye(self, points_mm: np.ndarray, margin_mm: float) -> np.ndarray:
        atlas_mm = transform_points(self.lps_to_atlas, points_mm)
        atlas_mm[:, 0] = np.abs(atlas_mm[:, 0])
        return np.linalg.norm(atlas_mm - _EYE_CENTRE_MM, axis=1) < _EYE_RADIUS_MM + margin_mm

    def is_unsafe_for_screw(self, points_mm: np.ndarray) -> np.ndarray:
        atlas_mm = transform_points(self.lps_to_atlas, points_mm)
        return _SAGITTAL_SINUS_REGION.contains(atlas_mm) | _is_near_screw(points_mm, self.screws_mm)


@dataclass(frozen=True)
class MandibleSite:
    lower_border: ArchProfile
    obstacles_mm: tuple[np.ndarray, ...] = ()
    """(N, 3) points of metal and of the other jaw."""
    screws_mm: tuple[np.ndarray, ...] = ()
    """The (3,) entry of each screw that is already planned."""

    @property
    def wrap_direction(self) -> np.ndarray:
        """Towards the lower border of the body, and the posterior border of the ramus."""
        return np.linalg.solve(self.lower_border.lps_to_atlas[:3, :3], [0, 0.5, -0.85])

    def _is_above(self, points_mm: np.ndarray, height_mm: float) -> np.ndarray:
        heights_mm, angles_rad = self.lower_border.measure_heights_mm(points_mm)
        return (heights_mm > height_mm) & (angles_rad < BODY_HALF_ANGLE_RAD)

    def is_dental(self, points_mm: np.ndarray) -> np.ndarray:
        """Return which points are on teeth or under the gum, where a guide finds no bare bone."""
        return self._is_above(points_mm, _GUM_HEIGHT_MM)

    def is_near_eye(self, points_mm: np.ndarray, margin_mm: float) -> np.ndarray:
        return np.zeros(len(points_mm), bool)

    def is_unsafe_for_screw(self, points_mm: np.ndarray) -> np.ndarray:
        return self._is_above(points_mm, _ROOT_HEIGHT_MM) | _is_near_screw(
            points_mm, self.screws_mm
        )


type Site = SkullSite | MandibleSite
