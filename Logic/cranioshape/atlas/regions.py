"""Named regions and points of each anatomy, in millimetres in its atlas frame."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import inf

import numpy as np


@dataclass(frozen=True)
class AtlasRegion:
    """A box and its mirror image. `lateral_mm` is the range of distances from the midline."""

    lateral_mm: tuple[float, float] = (0, inf)
    posterior_mm: tuple[float, float] = (-inf, inf)
    superior_mm: tuple[float, float] = (-inf, inf)

    def contains(self, atlas_mm: np.ndarray) -> np.ndarray:
        """Return whether each of the (..., 3) points `atlas_mm` lies in the region."""
        x_mm, y_mm, z_mm = np.moveaxis(atlas_mm, -1, 0)
        ranges_mm = (self.lateral_mm, self.posterior_mm, self.superior_mm)
        is_inside = np.ones(x_mm.shape, bool)
        for values_mm, (min_mm, max_mm) in zip((np.abs(x_mm), y_mm, z_mm), ranges_mm, strict=True):
            is_inside &= (values_mm >= min_mm) & (values_mm <= max_mm)
        return is_inside


def is_in_regions(regions: Iterable[AtlasRegion], atlas_mm: np.ndarray) -> np.ndarray:
    """Return whether each of the (..., 3) points `atlas_mm` lies in any of `regions`."""
    return np.any([region.contains(atlas_mm) for region in regions], 0)


INTERIOR_POINT_MM = (0.0, 5.0, 5.0)
"""Inside the cranium in the skull's atlas, and inside the dental arch in the mandible's."""

# The skull's atlas.
CRANIUM_CENTRE_MM = (0.0, 4.0, -4.0)
"""The origin of the rays that measure the vault."""
FORAMEN_MAGNUM_CENTRE_MM, FORAMEN_MAGNUM_RADIUS_MM = (0.0, 22.0, -62.0), 26.0
ORBIT_CENTRE_MM, ORBIT_AXIS = (27.0, -61.0, -35.0), (-0.35, 0.94, 0.0)
"""Of the left orbit, behind the globe. The axis points to the apex."""
FACE_REGION = AtlasRegion(posterior_mm=(-inf, -15), superior_mm=(-66, 0))
"""Anterior to the jaw joints, from above the teeth to the brows."""
DENTAL_REGION = AtlasRegion((0, 40), (-105, -22), (-122, -76))
"""The crowns of both dental arches, with the mouth closed."""
JAW_REGION = AtlasRegion(DENTAL_REGION.lateral_mm, DENTAL_REGION.posterior_mm, (-145, -60))
"""From the palate to the chin, without the rami and the joints."""
TEMPLE_CENTRES_MM = ((-58.0, -27.0, -14.0), (58.0, -27.0, -14.0))
"""Behind the lateral orbital rim and above the zygomatic arch, where the muscle wastes."""
PETROUS_REGION = AtlasRegion((15, 52), (-10, 26), (-60, -28))
THIN_BONE_REGIONS = (
    AtlasRegion((0, 80), (-75, 30), (-80, 5)),  # temporal squama, orbital roof and middle fossa
    AtlasRegion((0, 50), (30, 80), (-80, -45)),  # cerebellar fossa
)
AIR_FILLED_REGIONS = (
    AtlasRegion((0, 67), (-130, 45), (-200, -20)),  # face and skull base
    AtlasRegion((0, 35), (-130, -50), (-20, 12)),  # frontal sinus
)

# Each of these can hold only one bone, in any position of the jaw and the neck.
CRANIUM_SEED_REGIONS = (
    AtlasRegion(superior_mm=(-44, inf)),
    AtlasRegion(posterior_mm=(45, inf), superior_mm=(-68, inf)),  # occiput
    AtlasRegion((40, inf), (12, inf), (-68, inf)),  # mastoids
)
MIDFACE_SEED_REGIONS = (
    AtlasRegion(posterior_mm=(-inf, -55), superior_mm=(-58, -40)),  # cheeks
    AtlasRegion((0, 24), (-inf, -45), (-76, -40)),  # palate
)
MANDIBLE_SEED_REGIONS = (
    AtlasRegion((36, inf), (-38, -6), (-inf, -82)),  # rami
    AtlasRegion(posterior_mm=(-inf, -25), superior_mm=(-inf, -112)),  # body
)
SPINE_SEED_REGIONS = (
    AtlasRegion((0, 30), (-3, 40), (-inf, -85)),
    AtlasRegion(posterior_mm=(10, inf), superior_mm=(-inf, -105)),
)

# The mandible's atlas.
ARCH_CENTRE_Y_MM, BODY_HALF_ANGLE_RAD = 30.0, 1.0
"""Seen from this point on the y axis, the body spans this angle on each side of the midline."""
MIN_RAMUS_X_MM = 25.0
CONDYLE_AXIS, CONDYLE_HEIGHT_MM = (0.0, 0.6, 0.8), 8.0
"""A condyle is the end of its ramus along this axis."""
