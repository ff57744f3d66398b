import numpy as np
import pytest
from scipy import integrate, optimize
from scipy.spatial.transform import Rotation

from cranioshape.geometry.mesh import normalize_vectors
from cranioshape.geometry.transforms import build_affine, transform_points
from cranioshape.schema.measures import MEASURES
from cranioshape.shape_model.measures import measure_head
from cranioshape.shape_model.who_growth_standards import compute_circumference_z
from cranioshape.trace.head_template import load_head_template

A, B, C, BASE = 60.0, 80.0, 75.0, -30.0


def create_ellipsoid_head(shear=0.0):
    """The template's mesh on an ellipsoid, with its base plane at z = BASE.

    The shear adds y to x above that plane, which keeps the midline's frame and every volume.
    """
    template = load_head_template()
    directions = normalize_vectors(template.mesh_mm.vertices)
    vertices = directions * (A, B, C)
    section_scale = np.sqrt(1 - (BASE / C) ** 2)
    vertices[:, 0] += shear * vertices[:, 1]
    landmark_positions = {
        "nasion": (0, -B * section_scale),
        "tragion_left": (A * section_scale, 0),
        "tragion_right": (-A * section_scale, 0),
    }
    for name, (x, y) in landmark_positions.items():
        vertices[template.landmarks[name][0]] = x, y, BASE
    pose = build_affine(Rotation.random(None, 3).as_matrix(), 150)
    return template.mesh_mm.with_vertices(vertices).apply_transform(pose), directions, pose


def compute_radius(bearing_deg, shear=0.0):
    x, y = np.sin(np.radians(bearing_deg)), -np.cos(np.radians(bearing_deg))
    return 1 / np.hypot((x - shear * y) / A, y / B)


def test_ellipsoid_measures_match_analytic_values():
    head, directions, pose = create_ellipsoid_head()
    measures = measure_head(head, np.ones(len(directions), bool))
    height = C - BASE
    expected = {
        "length_mm": 2 * B,
        "width_mm": 2 * A,
        "cephalic_index": 75,
        "circumference_mm": integrate.quad(
            lambda t: np.hypot(A * np.sin(t), B * np.cos(t)), 0, 2 * np.pi
        )[0],
        "frontal_angle_deg": 2
        * np.degrees(np.arctan2(compute_radius(30) / 2, B - compute_radius(30) * 3**0.5 / 2)),
        "volume_ml": np.pi * A * B * height**2 * (3 * C - height) / (3 * C**2) / 1000,
    }
    assert {name: measures.values[name] for name in expected} == pytest.approx(expected, rel=0.01)
    assert (measures.values["cvai"], measures.values["asymmetry_mm"]) == pytest.approx(
        (0, 0), abs=0.01
    )
    assert (
        np.linalg.norm(measures.landmarks["vertex"] - transform_points(pose, np.array([0, 0, C])))
        < 2.5
    )


def test_published_measures_of_an_egg_match_analytic_values():
    """The half behind the tragi is stretched, so that front and back differ."""
    head, directions, pose = create_ellipsoid_head()
    template, stretch = load_head_template(), 1.25
    vertices = transform_points(np.linalg.inv(pose), head.vertices)
    vertices[:, 1] *= np.where(vertices[:, 1] > 0, stretch, 1)
    for name, (x, y) in {"endocanthion": (15, -70), "exocanthion": (36, -56)}.items():
        for side, sign in (("left", 1), ("right", -1)):
            vertices[template.landmarks[f"{name}_{side}"][0]] = sign * x, y, BASE
    head = head.with_vertices(transform_points(pose, vertices))
    values = measure_head(head, np.ones(len(directions), bool)).values

    height, length, section_scale = C - BASE, B * (1 + stretch), np.sqrt(1 - (BASE / C) ** 2)
    half_volume_ml = np.pi * A * B * height**2 * (3 * C - height) / (6 * C**2) / 1000
    forehead_x, forehead_z = 0.15 * 2 * A * section_scale, BASE + height / 2
    forehead_y = B * np.sqrt(1 - (forehead_x / A) ** 2 - (forehead_z / C) ** 2)
    # The diagonal starts from the middle of the midline, and ends on the stretched half.
    centre_y, (sine, cosine) = length / 2 - B, (0.5, 3**0.5 / 2)
    radius = optimize.brentq(
        lambda r: np.hypot(r * sine / A, (centre_y + r * cosine) / (stretch * B)) - 1, 0, length
    )
    expected = {
        "height_mm": height,
        "turricephaly_index": 100 * height / length,
        "anterior_volume_ml": half_volume_ml,
        "posterior_volume_ml": stretch * half_volume_ml,
        "frontal_bossing_index": 2 * forehead_y / (B * section_scale),
        "occipital_bulleting_deg": 2
        * np.degrees(np.arctan2(radius * sine, length / 2 - radius * cosine)),
        "bitemporal_width_mm": 2 * A * np.sqrt(1 - (28 / B) ** 2),
        "intercanthal_width_mm": 30,
        "outer_canthal_width_mm": 72,
    }
    assert {name: values[name] for name in expected} == pytest.approx(expected, rel=0.005)
    assert values["ear_offset_mm"] == pytest.approx(0, abs=1e-6)
    parts_ml = values["anterior_volume_ml"] + values["posterior_volume_ml"]
    assert parts_ml == pytest.approx(values["volume_ml"])


def test_only_signed_measures_change_in_a_mirror_image():
    template = load_head_template()
    vertices = template.mesh_mm.vertices.copy()
    vertices[:, 1] -= 0.05 * vertices[:, 0]  # the left half moves forwards
    values, mirrored = (
        measure_head(template.mesh_mm.with_vertices(each), np.ones(len(each), bool)).values
        for each in (vertices, template.mirror_vertices(vertices))
    )
    tragion_x = template.interpolate_landmarks(vertices)["tragion_left"][0]
    assert values["ear_offset_mm"] == pytest.approx(0.05 * 2 * tragion_x, rel=0.03)
    assert values["cvai"] > 3
    expected = {name: -v if MEASURES[name].is_signed else v for name, v in values.items()}
    assert list(values) == list(MEASURES)
    assert mirrored == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("centre_mm", "radius_mm", "expected"),
    [
        ((0, -5, 85), 28, {"height_mm", "turricephaly_index"}),
        ((18, -68, -13), 9, {"intercanthal_width_mm"}),
        ((-42, -61, -10), 9, {"outer_canthal_width_mm"}),
        (
            (65, 0, -21),
            22,
            {"ear_offset_mm", "anterior_volume_ml", "posterior_volume_ml"}
            | {"frontal_bossing_index", "bitemporal_width_mm"},
        ),
    ],
    ids=["vertex", "endocanthion", "exocanthion", "ear"],
)
def test_hidden_landmark_withholds_the_measures_that_depend_on_it(centre_mm, radius_mm, expected):
    head = load_head_template().mesh_mm
    is_observed = np.linalg.norm(head.vertices - centre_mm, axis=1) > radius_mm
    assert MEASURES.keys() - measure_head(head, is_observed).values.keys() == expected


@pytest.mark.parametrize(
    ("min_height_mm", "expected"),
    [(9, set()), (-7, {"cvai", "frontal_angle_deg", "occipital_bulleting_deg"})],
    ids=["above_the_brows", "through_the_eyes"],
)
def test_vault_gives_no_measure_that_needs_a_plane_of_the_face(min_height_mm, expected):
    head = load_head_template().mesh_mm
    _, y, z = head.vertices.T
    heights_mm = z + 21 + 0.19 * y  # above the base plane
    values = measure_head(head, heights_mm > min_height_mm).values
    sizes = {"length_mm", "width_mm", "cephalic_index", "circumference_mm", "asymmetry_mm"}
    assert values.keys() - {"ear_offset_mm"} == sizes | expected


@pytest.mark.parametrize("shear", [-0.15, 0.15])
def test_cvai_has_the_magnitude_and_sign_of_a_known_shear(shear):
    head, directions, _ = create_ellipsoid_head(shear)
    left_front, right_front = compute_radius(30, shear), compute_radius(-30, shear)
    expected = 100 * (left_front - right_front) / max(left_front, right_front)
    assert np.sign(expected) == -np.sign(shear)
    assert measure_head(head, np.ones(len(directions), bool)).values["cvai"] == pytest.approx(
        expected, rel=0.01
    )


def test_asymmetry_map_is_antisymmetric_at_a_bump():
    template = load_head_template()
    head = template.mesh_mm
    top = np.linalg.norm(head.vertices - (55, 30, 45), axis=1).argmin()
    bump_mm = 4 * np.exp(-((head.vertices - head.vertices[top]) ** 2).sum(1) / 10**2)
    bumped = head.with_vertices(head.vertices + bump_mm[:, None] * head.vertex_normals)
    asymmetry_mm = measure_head(bumped, np.ones(len(bump_mm), bool)).asymmetry_mm
    assert asymmetry_mm[[top, template.mirror_indices[top]]] == pytest.approx([4, -4], rel=0.01)


def test_only_measures_of_unobserved_regions_are_omitted():
    head, directions, _ = create_ellipsoid_head()
    measures = measure_head(head, directions[:, 1] < 0.85)
    assert {"width_mm", "frontal_angle_deg", "circumference_mm", "volume_ml"} <= set(
        measures.values
    )
    assert not {"length_mm", "cephalic_index", "cvai"} & set(measures.values)
    assert measures.observed_fractions["width_mm"] == 1
    assert measures.observed_fractions["circumference_mm"] == pytest.approx(1 - 50 / 360, abs=0.02)


def test_slice_passes_above_large_ears():
    head = load_head_template().mesh_mm
    is_ear, is_observed = (np.abs(head.vertices[:, 0]) > 69), np.ones(len(head.vertices), bool)
    is_upper_ear = is_ear & (np.abs(head.vertices[:, 2] + 6) < 6)
    enlarged = head.with_vertices(head.vertices + is_upper_ear[:, None] * (0, 0, 22))
    expected_mm = measure_head(head, is_observed).values["width_mm"]
    assert measure_head(enlarged, is_observed).values["width_mm"] == pytest.approx(
        expected_mm, abs=1.5
    )


def test_who_z_scores():
    assert compute_circumference_z(507.372, 60 * 30.4375, "male") == pytest.approx(0, abs=0.01)
    assert compute_circumference_z(460.637 * (1 + 2 * 0.02789), 365, "male") == pytest.approx(2)
    assert compute_circumference_z(338.787, 0, "female") == pytest.approx(0)
    assert [
        compute_circumference_z(450, *each) for each in [(2000, "male"), (np.nan, "male"), (9, "")]
    ] == [None] * 3
