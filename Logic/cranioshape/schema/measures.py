"""The names, definitions and sources of the cranial measures."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Measure:
    heading: str
    summary: str
    """One line for a reader who is no specialist."""
    definition: str
    source: str = ""
    """The publication that defines it, or on which it is modelled."""
    digit_count: int = 1
    """The decimals that reports show."""
    is_signed: bool = False
    """Whether a mirror image has the opposite value."""


_CRANIUMPY = "Abdel-Alim, CraniumPy, doi:10.5281/zenodo.5634153"
_PLAGIOCEPHALY = "Kunz et al. 2022, doi:10.1038/s41598-022-24555-1"
_SCAPHOCEPHALY = "Cleft Palate Craniofac J 2023, doi:10.1177/10556656221111307"
_COMPARTMENTS = "Liaw et al. 2019, doi:10.1097/GOX.0000000000002171"
_FRONTAL_BOSSING = "Bins et al. 2022, doi:10.1177/27325016221116768"
_FACIAL_NORMS = "Kesterke et al. 2016, doi:10.1186/s13293-016-0076-8"

MEASURES = {
    "length_mm": Measure(
        "Length, mm",
        "From the forehead to the back of the head.",
        "The slice's extent from front to back.",
        _CRANIUMPY,
    ),
    "width_mm": Measure(
        "Width, mm",
        "From side to side, above the ears.",
        "The slice's extent from side to side.",
        _CRANIUMPY,
    ),
    "cephalic_index": Measure(
        "Cephalic index",
        "Width in percent of length. Lower is longer and narrower.",
        "100 times width over length.",
        _CRANIUMPY,
    ),
    "circumference_mm": Measure(
        "Circumference, mm",
        "Around the head, as a taut tape would lie.",
        "The length of a taut tape around the slice.",
        _CRANIUMPY,
    ),
    "cvai": Measure(
        "CVAI, %",
        "A against B. Positive is flatter at the back left.",
        "Cranial vault asymmetry index: the difference of the slice's diagonals, 30° either side "
        "of the midline, in percent of the longer. Positive when the diagonal from left forehead "
        "to right occiput is the longer, as with flattening at the left of the occiput.",
        _PLAGIOCEPHALY,
        is_signed=True,
    ),
    "frontal_angle_deg": Measure(
        "Frontal angle, °",
        "The forehead seen from above. Smaller is more pointed.",
        "The angle at the front of the slice's midline, towards the front ends of the two "
        "diagonals. Smaller is more pointed. It is not the interfrontal angle of CT.",
    ),
    "volume_ml": Measure(
        "Volume, ml",
        "Above the nose and the ears, with scalp and bone.",
        "The volume above the base plane. It includes scalp and bone.",
        _CRANIUMPY,
        digit_count=0,
    ),
    "asymmetry_mm": Measure(
        "Asymmetry, mm",
        "How far the cranium differs from its mirror image.",
        "The mean distance between the cranium and its best-fitting mirror image.",
    ),
    "height_mm": Measure(
        "Height, mm",
        "From the level of the ears to the top of the head.",
        "The distance of the highest point from the base plane.",
        _SCAPHOCEPHALY,
    ),
    "turricephaly_index": Measure(
        "Turricephaly index",
        "Height in percent of length. Higher is taller and shorter.",
        "100 times height over length.",
        _SCAPHOCEPHALY,
    ),
    "anterior_volume_ml": Measure(
        "Anterior volume, ml",
        "The part of the volume in front of the ears.",
        "The part of the volume in front of the coronal plane.",
        _COMPARTMENTS,
        digit_count=0,
    ),
    "posterior_volume_ml": Measure(
        "Posterior volume, ml",
        "The part of the volume behind the ears.",
        "The part of the volume behind the coronal plane.",
        _COMPARTMENTS,
        digit_count=0,
    ),
    "frontal_bossing_index": Measure(
        "Frontal bossing index",
        "How far the upper forehead juts. Higher is further.",
        "The distances of two points of the forehead from the coronal plane, summed, over that of "
        "the nasion. They lie at half the height, and either side of the midline by 15% of the "
        "distance between the tragi. Published cut-offs do not transfer.",
        _FRONTAL_BOSSING,
        digit_count=2,
    ),
    "occipital_bulleting_deg": Measure(
        "Occipital bulleting, °",
        "The back seen from above. Smaller is more pointed.",
        "The angle at the back of the slice's midline, towards the back ends of the two diagonals. "
        "Smaller is more pointed. It is not the occipital bullet index of Bins et al.",
        _SCAPHOCEPHALY,
    ),
    "bitemporal_width_mm": Measure(
        "Bitemporal width, mm",
        "From temple to temple.",
        "The slice's width halfway between the exocanthia and the tragi. It lies further back than "
        "the minimum frontal width of calipers.",
        _FACIAL_NORMS,
    ),
    "ear_offset_mm": Measure(
        "Ear offset, mm",
        "How far the left ear lies in front of the right.",
        "The distance by which the left tragion lies in front of the right, along the midline.",
        _PLAGIOCEPHALY,
        is_signed=True,
    ),
    "intercanthal_width_mm": Measure(
        "Intercanthal width, mm",
        "Between the inner corners of the eyes.",
        "The distance between the endocanthia.",
        _FACIAL_NORMS,
    ),
    "outer_canthal_width_mm": Measure(
        "Outer canthal width, mm",
        "Between the outer corners of the eyes.",
        "The distance between the exocanthia.",
        _FACIAL_NORMS,
    ),
}
"""By the name of the column."""
