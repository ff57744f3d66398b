"""The bones that can be completed, each with its grid, its structures and its thresholds."""

from dataclasses import dataclass

from cranioshape.atlas.registration import PoseSearch
from cranioshape.geometry.volume import Grid

SPACING_MM = 1.5
"""Of every anatomy's grid."""

type _Point = tuple[float, float, float]


@dataclass(frozen=True)
class Anatomy:
    """The atlas frame has LPS axes, the midline at x = 0 and the mean adult's size."""

    name: str
    shape_kji: tuple[int, int, int]
    has_cranial_cavity: bool
    has_condyles: bool

    search: PoseSearch
    fallback_search: PoseSearch
    """For a bone whose overlap with the atlas is low after `search`."""

    bounds_mm: tuple[_Point, _Point]
    """The box in the atlas frame within which a CT is segmented."""
    origin_in_skull_atlas_mm: _Point
    min_ct_overlaps: tuple[float, float]
    """The overlap that identifies the bone in a CT: in a natural pose, and in any pose."""
    marrow_radius_mm: int
    """A space that a ball of this radius cannot enter is marrow."""

    min_overlap: float
    """The limit of the check against the atlas. A typical defective bone has 0.55."""
    min_adult_size: float
    """Relative to the atlas."""
    max_rim_steps_mm: tuple[float, float]
    """The limits of the step at a part's rim, at the median and the 95th percentile."""
    max_doubtful_fraction: float
    """The limit of the bone that the network expects beyond its estimate, over the estimate's.
    The network is overconfident, so several times as much can be missed."""

    @property
    def grid(self) -> Grid:
        """The grid that the networks read, in the atlas frame."""
        return Grid.create_centred(self.shape_kji, SPACING_MM)


SKULL = Anatomy(
    name="skull",
    shape_kji=(112, 144, 112),
    has_cranial_cavity=True,
    has_condyles=False,
    search=PoseSearch(),
    fallback_search=PoseSearch(parameter_mask=(1,) * 10, min_overlap_ratio=1.3),
    bounds_mm=((-100, -130, -175), (100, 125, 100)),
    origin_in_skull_atlas_mm=(0, 0, 0),
    min_ct_overlaps=(0.2, 0.35),  # a spine and a skull base reach 0.2 in unnatural poses
    marrow_radius_mm=5,
    min_overlap=0.27,
    min_adult_size=0.88,
    max_rim_steps_mm=(0.5, 2.5),
    max_doubtful_fraction=0.03,
)
MANDIBLE = Anatomy(
    name="mandible",
    shape_kji=(80, 96, 96),
    has_cranial_cavity=False,
    has_condyles=True,
    search=PoseSearch(scale_exponent=2.0),
    fallback_search=PoseSearch(
        scale_exponent=2.0,
        levels=((4.5, 3000, 100, 20), (3.0, 200, 400, 25), (1.5, 12, 3000, 35)),
        randomizes_translation=True,
    ),
    bounds_mm=((-85, -85, -75), (85, 85, 85)),
    origin_in_skull_atlas_mm=(0, -43, -93),  # puts the condyles into their fossae
    min_ct_overlaps=(0.28, 0.55),
    marrow_radius_mm=7,
    min_overlap=0.42,
    min_adult_size=0.82,
    max_rim_steps_mm=(1.0, 2.5),  # thick slices often leave terraces on its cut faces
    max_doubtful_fraction=0.15,  # the height of the crest is always in doubt
)
ANATOMIES = {anatomy.name: anatomy for anatomy in (SKULL, MANDIBLE)}
