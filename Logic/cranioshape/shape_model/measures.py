"""Cranial measures and landmarks, taken in the head's own anatomical frame."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.spatial import ConvexHull

from cranioshape.geometry.mesh import Mesh, compute_norms, normalize_vectors
from cranioshape.geometry.transforms import fit_similarity, transform_points
from cranioshape.schema.measures import MEASURES
from cranioshape.shape_model.head_slices import (
    BASE_LANDMARKS,
    DIAGONAL_DEG,
    HeadSlice,
    compute_anatomical_frame,
    cut_slices,
    find_longest_slice,
)
from cranioshape.trace.head_template import load_head_template
from cranioshape.trace.template import Region

type _Results = dict[str, tuple[float, float]]
"""By measure: its value, and the observed fraction of the part of the head that it depends on."""

MIN_OBSERVED_FRACTION = 0.7
EXTREMAL_LANDMARKS = ("glabella", "opisthocranion", "euryon_left", "euryon_right", "vertex")
"""Landmarks that follow from a head's shape, and not from the template's correspondence."""
# The base plane is known if this fraction is observed around two of its three landmarks, and around
# the nose or the chin. With neither, a fit can place the whole face several millimetres too high.
_BASE_RADIUS_MM, _MIN_BASE_FRACTION = 20.0, 0.4
# The shape of a skewed vault alone would rotate the midline. The brows suffice to prevent that.
_MIN_MIDLINE_FRACTION = 0.3
_BASE_MEASURES = ("volume_ml", "height_mm", "turricephaly_index")
_FACE_MEASURES = ("intercanthal_width_mm", "outer_canthal_width_mm")
_CORONAL_MEASURES = (
    *("anterior_volume_ml", "posterior_volume_ml"),
    *("frontal_bossing_index", "bitemporal_width_mm"),
)
_MIDLINE_MEASURES = ("cvai", "frontal_angle_deg", "occipital_bulleting_deg")
_LANDMARK_RADIUS_MM, _VERTEX_RADIUS_MM = 10.0, 25.0
# Of the head's height, and of the distance between the tragi.
_BOSSING_HEIGHT_FRACTION, _BOSSING_OFFSET_FRACTION = 0.5, 0.15


@dataclass(frozen=True)
class HeadMeasures:
    values: dict[str, float]
    observed_fractions: dict[str, float]
    """For each measure, the observed fraction of the part of the head that it depends on."""
    landmarks: dict[str, np.ndarray]
    """The extreme points behind the measures, in the head's own coordinates."""
    asymmetry_mm: np.ndarray
    """(V,): how far each point lies outside the mirror image."""
    fitted_circumference_mm: float
    """Of the fit, however little of it was observed."""


def _compute_asymmetry_mm(head_mm: Mesh, weights: np.ndarray) -> np.ndarray:
    image_mm = load_head_template().mirror_vertices(head_mm.vertices)
    image_mm = transform_points(
        fit_similarity(image_mm, head_mm.vertices, weights, scaling=False), image_mm
    )
    # Along the mean of the two normals, sliding within the curved surface contributes nothing.
    normals = normalize_vectors(
        head_mm.vertex_normals + head_mm.with_vertices(image_mm).vertex_normals
    )
    return ((head_mm.vertices - image_mm) * normals).sum(1)


def _compute_local_fraction(observed_mask: np.ndarray, index: int, radius_mm: float) -> float:
    """Return the observed fraction within `radius_mm` of the template's vertex `index`."""
    mesh_mm = load_head_template().mesh_mm
    is_near = compute_norms(mesh_mm.vertices - mesh_mm.vertices[index]) < radius_mm
    return float(np.average(observed_mask[is_near], weights=mesh_mm.vertex_areas[is_near]))


def _compute_landmark_fractions(observed_mask: np.ndarray, radius_mm: float) -> dict[str, float]:
    return {
        name: _compute_local_fraction(observed_mask, indices[0], radius_mm)
        for name, (indices, _) in load_head_template().landmarks.items()
    }


def _compute_plane_limits(observed_mask: np.ndarray) -> dict[str, float]:
    """Return an upper limit for the fraction of each measure that needs an undetermined plane."""
    fractions = _compute_landmark_fractions(observed_mask, _BASE_RADIUS_MM)
    nasion, left, right = plane_fractions = [fractions[name] for name in BASE_LANDMARKS]
    face = max(fractions["pronasale"], fractions["gnathion"])
    base = min(sorted(plane_fractions)[1], face)
    coronal, midline = min(base, left, right), max(nasion, min(left, right))
    planes = [
        (face, _MIN_BASE_FRACTION, _FACE_MEASURES),
        (base, _MIN_BASE_FRACTION, _BASE_MEASURES),
        (coronal, _MIN_BASE_FRACTION, _CORONAL_MEASURES),
        (midline, _MIN_MIDLINE_FRACTION, _MIDLINE_MEASURES),
    ]
    return {name: value for value, minimum, names in planes if value < minimum for name in names}


def _measure_pole_angle(head_slice: HeadSlice, pole_deg: int) -> tuple[float, float]:
    """Return the angle at the bearing `pole_deg` towards the diagonals' nearer ends."""
    ends_deg = pole_deg + np.array([DIAGONAL_DEG, -DIAGONAL_DEG])
    radii_mm, angle = head_slice.radii_mm, np.radians(DIAGONAL_DEG)
    depths_mm = radii_mm[pole_deg] - radii_mm[ends_deg] * np.cos(angle)
    return (
        np.degrees(np.arctan2(radii_mm[ends_deg] * np.sin(angle), depths_mm).sum()),
        head_slice.get_observed_fraction(pole_deg, *ends_deg, half_width_deg=20),
    )


def _measure_slice(head_slice: HeadSlice) -> _Results:
    width_mm, length_mm = np.ptp(head_slice.points_mm[:, :2], axis=0)
    get_fraction, ends = head_slice.get_observed_fraction, np.array([DIAGONAL_DEG, -DIAGONAL_DEG])
    diagonals_mm = head_slice.radii_mm[ends] + head_slice.radii_mm[ends + 180]
    return {
        "length_mm": (length_mm, get_fraction(0, 180)),
        "width_mm": (width_mm, get_fraction(90, -90)),
        "cephalic_index": (100 * width_mm / length_mm, get_fraction(0, 180, 90, -90)),
        # A tape spans hollows, so it follows the hull, whose "area" in 2D is its perimeter.
        "circumference_mm": (
            ConvexHull(head_slice.points_mm[:, :2]).area,
            head_slice.observed_by_bearing.mean(),
        ),
        "cvai": (
            100 * (diagonals_mm[0] - diagonals_mm[1]) / diagonals_mm.max(),
            get_fraction(*ends, *(ends + 180), half_width_deg=25),
        ),
        "frontal_angle_deg": _measure_pole_angle(head_slice, 0),
        "occipital_bulleting_deg": _measure_pole_angle(head_slice, 180),
    }


def _measure_volume(head_mm: Mesh, observed_mask: np.ndarray, side: int) -> tuple[float, float]:
    """Measure above the base plane: in front for a `side` of -1, behind for 1, and all for 0."""
    _, y, z = head_mm.vertices.T
    columns_mm3 = z.clip(0)[head_mm.triangles].mean(1) * head_mm.triangle_areas
    if side:
        depths_mm = side * y[head_mm.triangles]
        columns_mm3 *= (0.5 + depths_mm.mean(1) / (np.ptp(depths_mm, axis=1) + 1e-9)).clip(0, 1)
    areas_mm2 = head_mm.vertex_areas * ((z > 0) & (side * y >= 0))
    return (
        columns_mm3 @ head_mm.triangle_normals[:, 2] / 1000,
        areas_mm2 @ observed_mask / (areas_mm2.sum() + 1e-9),
    )


def _measure_crossings(
    head_slice: HeadSlice, axis: int, values_and_sides: list[tuple[float, int]]
) -> tuple[float, float]:
    """Return the summed distances of the crossings from the midline or the coronal plane."""
    crossings = [head_slice.find_crossing(axis, *each) for each in values_and_sides]
    distance_mm = sum(abs(coordinate_mm) for coordinate_mm, _ in crossings)
    fraction = head_slice.get_observed_fraction(*(b for _, b in crossings), half_width_deg=10)
    return distance_mm, fraction if np.isfinite(distance_mm) else 0.0


def _measure_landmarks(
    landmarks_mm: Mapping[str, np.ndarray], seen: Mapping[str, float]
) -> _Results:
    def measure_width(name: str) -> tuple[float, float]:
        left, right = f"{name}_left", f"{name}_right"
        width_mm = compute_norms(landmarks_mm[left] - landmarks_mm[right])
        return float(width_mm), min(seen[left], seen[right])

    return {
        "ear_offset_mm": (
            landmarks_mm["tragion_right"][1] - landmarks_mm["tragion_left"][1],
            min(seen[name] for name in BASE_LANDMARKS),
        ),
        "intercanthal_width_mm": measure_width("endocanthion"),
        "outer_canthal_width_mm": measure_width("exocanthion"),
    }


def _measure_forehead(head_mm: Mesh, observed_mask: np.ndarray, head_slice: HeadSlice) -> _Results:
    landmarks_mm = load_head_template().interpolate_landmarks(head_mm.vertices)
    heights_mm = np.array([_BOSSING_HEIGHT_FRACTION * head_mm.vertices[:, 2].max()])
    tragi_mm = landmarks_mm["tragion_left"][0] - landmarks_mm["tragion_right"][0]
    protrusion_mm, bossing_fraction = _measure_crossings(
        cut_slices(head_mm, observed_mask, heights_mm)[0],
        0,
        [(side * _BOSSING_OFFSET_FRACTION * tragi_mm, -1) for side in (1, -1)],
    )
    temple_y_mm = (landmarks_mm["exocanthion_left"][1] + landmarks_mm["exocanthion_right"][1]) / 4
    width_mm, fraction = _measure_crossings(head_slice, 1, [(temple_y_mm, 1), (temple_y_mm, -1)])
    nasion_index = load_head_template().landmarks["nasion"][0][0]
    nasion_fraction = _compute_local_fraction(observed_mask, nasion_index, _LANDMARK_RADIUS_MM)
    return {
        "frontal_bossing_index": (
            protrusion_mm / -landmarks_mm["nasion"][1],
            min(bossing_fraction, nasion_fraction),
        ),
        "bitemporal_width_mm": (width_mm, fraction),
    }


def measure_head(head_mm: Mesh, observed_mask: np.ndarray) -> HeadMeasures:
    """Measure a head in the template's topology, whatever its pose."""
    template = load_head_template()
    to_anatomical = compute_anatomical_frame(template.interpolate_landmarks(head_mm.vertices))
    head_mm = head_mm.apply_transform(to_anatomical)
    head_slice = find_longest_slice(head_mm, observed_mask)
    results = _measure_slice(head_slice)
    results |= _measure_forehead(head_mm, observed_mask, head_slice)
    results |= _measure_landmarks(
        template.interpolate_landmarks(head_mm.vertices),
        _compute_landmark_fractions(observed_mask, _LANDMARK_RADIUS_MM),
    )

    top_index = int(head_mm.vertices[:, 2].argmax())
    top_mm, (length_mm, length_fraction) = head_mm.vertices[top_index], results["length_mm"]
    top_fraction = _compute_local_fraction(observed_mask, top_index, _VERTEX_RADIUS_MM)
    is_pair_observed = observed_mask & observed_mask[template.mirror_indices]
    areas_mm2 = template.mesh_mm.vertex_areas
    asymmetry_mm = _compute_asymmetry_mm(head_mm, areas_mm2 * (is_pair_observed + 1e-6))
    cranium_mm2 = areas_mm2 * template.regions[Region.CRANIUM]
    results |= {
        "height_mm": (top_mm[2], top_fraction),
        "turricephaly_index": (100 * top_mm[2] / length_mm, min(top_fraction, length_fraction)),
        "volume_ml": _measure_volume(head_mm, observed_mask, 0),
        "anterior_volume_ml": _measure_volume(head_mm, observed_mask, -1),
        "posterior_volume_ml": _measure_volume(head_mm, observed_mask, 1),
        "asymmetry_mm": (
            np.average(np.abs(asymmetry_mm), weights=cranium_mm2 * (is_pair_observed + 1e-6)),
            np.average(is_pair_observed, weights=cranium_mm2),
        ),
    }

    x, y, _ = head_slice.points_mm.T
    extremes_mm = [*head_slice.points_mm[[y.argmin(), y.argmax(), x.argmax(), x.argmin()]], top_mm]
    extremes_mm = list(transform_points(np.linalg.inv(to_anatomical), np.array(extremes_mm)))
    limits = _compute_plane_limits(observed_mask)
    fractions = {name: float(min(results[name][1], limits.get(name, 1))) for name in MEASURES}
    return HeadMeasures(
        {n: float(results[n][0]) for n in MEASURES if fractions[n] >= MIN_OBSERVED_FRACTION},
        fractions,
        dict(zip(EXTREMAL_LANDMARKS, extremes_mm, strict=True)),
        asymmetry_mm,
        float(results["circumference_mm"][0]),
    )
