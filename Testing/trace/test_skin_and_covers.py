"""The fit follows the skin of a child's head that is deformed, covered, cut or accompanied."""

import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation
from scipy.special import expit

from cranioshape.geometry.closest_points import SurfaceLocator
from cranioshape.geometry.mesh import (
    Mesh,
    compute_norms,
    concatenate_meshes,
    dot,
    normalize_vectors,
)
from cranioshape.geometry.transforms import build_affine, fit_similarity, transform_points
from cranioshape.io.meshes import read_mesh
from cranioshape.networks.weights import get_pretrained_path, load_arrays
from cranioshape.schema.flags import Flag, FlagCode
from cranioshape.trace.fit import HeadFitter
from cranioshape.trace.head_selection import locate_patient
from cranioshape.trace.head_template import load_head_template
from cranioshape.trace.outer_surface import extract_outer_surface
from cranioshape.trace.point_pool import PointCloud, PointPool
from cranioshape.trace.simulated_scans import simulate_scan
from cranioshape.trace.template import Region, name_vertex
from cranioshape.trace.vault_pose import estimate_vault_pose
from cranioshape.trace.vertex_states import VertexState, check_region, compute_state_fractions

TUFT_DIRECTION = (0.5, 0.8, 0.3)


@pytest.fixture(scope="module")
def reference(data_directory, fitter):
    """A head that is not the template, and its fit, both in the fitting frame."""
    scan = read_mesh(data_directory / "heads/craniumpy/template_xy.ply")
    fit = fitter.fit_scan(scan)
    return scan.apply_transform(fit.scan_to_frame), fit.to_mesh(fitter.template).apply_transform(
        fit.scan_to_frame
    )


@pytest.fixture
def head(reference):
    return reference[0]


@pytest.fixture
def posed_fitter(fitter, monkeypatch):
    """Skips the locator, for scans that are in the fitting frame."""
    monkeypatch.setattr(HeadFitter, "estimate_pose", lambda *_: (np.eye(4), None))
    return fitter


def evaluate_gaussian(points_mm, centre_mm, std_mm):
    return np.exp(-((points_mm - centre_mm) ** 2).sum(1, keepdims=True) / (2 * std_mm**2))


def offset_radially(head, offsets_mm):
    return head.with_vertices(
        head.vertices + np.reshape(offsets_mm, (-1, 1)) * normalize_vectors(head.vertices)
    )


def find_vertex(mesh, direction):
    return int(np.argmax(normalize_vectors(mesh.vertices) @ direction))


def measure_max_errors_mm(fit, truth):
    """Return the largest distances from the vault and nose of `truth` to `fit`, and back."""
    template = load_head_template()
    fitted = fit.to_mesh(template)
    locator = SurfaceLocator(fitted)
    closest = locator.find_closest(truth.vertices)
    indices = fitted.triangles[closest.triangle_indices, 0]
    template_mm = template.mesh_mm.vertices
    tip_mm = template.interpolate_landmarks(template_mm)["pronasale"]
    is_nose = compute_norms(template_mm - tip_mm) < 22
    # The nostrils' cavities lie inside the fit, which does not enter them.
    is_outside = (
        dot(truth.vertices - closest.points, locator.interpolate(fitted.vertex_normals, closest))
        > 0
    )
    ridge_mm = fitted.vertices[is_nose & (template_mm[:, 2] > tip_mm[2])]
    return [
        closest.distances[template.regions[Region.CRANIUM][indices]].max(),
        closest.distances[is_nose[indices] & is_outside].max(),
        SurfaceLocator(truth).find_closest(ridge_mm).distances.max(),
    ]


def get_occluded_fraction(fit, region):
    return compute_state_fractions(fit.vertex_states, load_head_template(), region)[
        VertexState.OCCLUDED
    ]


def deform_head(head, deformity):
    points_mm = head.vertices
    x, y, z = np.split(points_mm, 3, 1)
    outwards, vault = normalize_vectors(points_mm), expit((z - 15) / 14)
    mirrored_mm, front = np.c_[abs(x), y, z], vault * (np.minimum(y, 0) / 80) ** 2
    displacements_mm = {
        "tower_and_retruded_midface": vault * points_mm * (-0.05, -0.15, 0.45)
        + 14 * outwards * evaluate_gaussian(points_mm, (0, -45, 70), 22)
        + evaluate_gaussian(points_mm, (0, -80, -35), 26) * (0, 15, 4)
        + evaluate_gaussian(points_mm, (0, -90, -30), 11) * (0, -9, -4),
        "cloverleaf": 22 * outwards * evaluate_gaussian(mirrored_mm, (68, -10, 15), 22)
        + 22 * outwards * evaluate_gaussian(points_mm, (0, -30, 80), 24),
        "large_bossed_vault": 0.35 * vault * points_mm
        + 11 * outwards * evaluate_gaussian(mirrored_mm, (30, -62, 45), 17),
        "metopic_ridge": front * np.c_[-0.25 * x, 0.45 * np.hypot(x, 3) - 10, 0 * x]
        + 3 * front * outwards * np.exp(-(x**2) / 50),
    }
    return head.with_vertices(points_mm + displacements_mm[deformity])


def add_cap(head, thickness_mm):
    return offset_radially(head, thickness_mm * (head.vertices @ (0, 0.35, 1) > 14))


@pytest.mark.parametrize(
    "deformity", ["tower_and_retruded_midface", "cloverleaf", "large_bossed_vault", "metopic_ridge"]
)
def test_deformity_is_fitted_within_1_mm(posed_fitter, head, deformity):
    truth = deform_head(head, deformity)
    fit = posed_fitter.fit_scan(truth)
    assert fit.flag is None
    assert max(measure_max_errors_mm(fit, truth)) < 1
    assert get_occluded_fraction(fit, Region.CRANIUM) == 0


@pytest.mark.parametrize("name", ["apert", "crouzon", "muenke"])
def test_clean_syndromic_head_is_fitted_within_1_mm(data_directory, fitter, name):
    truth = read_mesh(data_directory / f"heads/syndromic/clean/{name}.ply")
    fit = fitter.fit_scan(truth)
    assert (fit.flag, check_region(fit.vertex_states, fitter.template, Region.WHOLE)) == (
        None,
        None,
    )
    assert max(measure_max_errors_mm(fit, truth)) < 1


def test_tufts_are_occluded_and_kept_out(posed_fitter, head):
    directions = (TUFT_DIRECTION, (-0.5, -0.5, 0.7), (-0.6, 0.6, 0.4))
    smooth, rough, flat = (head.vertices[find_vertex(head, each)] for each in directions)
    noise_mm = np.random.default_rng(0).normal(0, 0.8, (len(head.vertices), 1))
    offsets_mm = 6 * evaluate_gaussian(head.vertices, smooth, 9)
    offsets_mm += (6 + noise_mm) * evaluate_gaussian(head.vertices, rough, 12)
    offsets_mm += 6 * expit((20 - compute_norms(head.vertices - flat)) / 1.5)[:, None]
    fit = posed_fitter.fit_scan(offset_radially(head, offsets_mm))
    fitted = fit.to_mesh(posed_fitter.template)
    assert {fit.vertex_states[find_vertex(fitted, each)] for each in directions} == {
        VertexState.OCCLUDED
    }
    assert measure_max_errors_mm(fit, head)[0] < 2
    assert check_region(fit.vertex_states, posed_fitter.template, Region.CRANIUM) is None


def test_correction_on_a_cap_clears_only_its_neighbourhood(posed_fitter, reference):
    head, fitted = reference
    scan, index = add_cap(head, 3), find_vertex(fitted, TUFT_DIRECTION)
    point_mm = SurfaceLocator(scan).find_closest(fitted.vertices[[index]]).points[0]
    fit = posed_fitter.fit_scan(scan, {name_vertex(index): point_mm})
    assert np.linalg.norm(fit.vertices[index] - point_mm) < 1
    assert fit.vertex_states[index] == VertexState.OBSERVED
    assert get_occluded_fraction(fit, Region.CRANIUM) > 0.9
    flag = check_region(fit.vertex_states, posed_fitter.template, Region.WHOLE)
    assert flag.code == FlagCode.CRANIUM_OCCLUDED
    assert check_region(fit.vertex_states, posed_fitter.template, Region.FACE) is None


@pytest.mark.parametrize("seed", [1034, 1045], ids=["creased", "ct_slices"])
def test_steps_on_a_vault_that_trace_labels_as_skin_are_no_cover(fitter, seed):
    scan, truth = simulate_scan(seed, augmentation_strength=1)
    fit = fitter.fit_scan(scan)
    assert get_occluded_fraction(fit, Region.CRANIUM) < 0.1
    vault_mm = fit.vertices[fitter.template.regions[Region.CRANIUM]]
    assert np.median(SurfaceLocator(truth).find_closest(vault_mm).distances) < 0.5


def test_head_declared_bare_is_followed_over_a_step(posed_fitter, head):
    fit = posed_fitter.fit_scan(add_cap(head, 3), is_bare=True)
    assert VertexState.OCCLUDED not in fit.vertex_states
    assert fit.observed_mask[posed_fitter.template.regions[Region.CRANIUM]].mean() > 0.99


def test_mask_occludes_the_nose_and_mouth_only(posed_fitter, head):
    distances_mm, radii_mm = (
        compute_norms(head.vertices - (0, -85, -52)),
        compute_norms(head.vertices),
    )
    weights = expit((48 - distances_mm) / 1.5)
    gaps_mm = radii_mm[weights > 0.5].max() - distances_mm**2 / 200 - radii_mm
    fit = posed_fitter.fit_scan(offset_radially(head, weights * np.maximum(gaps_mm, 1.5)))
    states = posed_fitter.template.interpolate_landmarks(fit.vertex_states)
    assert states["pronasale"] == states["cheilion_left"] == VertexState.OCCLUDED
    assert get_occluded_fraction(fit, Region.CRANIUM) == 0
    assert check_region(fit.vertex_states, posed_fitter.template, Region.FACE)


def test_interior_surfaces_are_ignored(posed_fitter, head):
    truth = offset_radially(head, 10 * expit((head.vertices[:, 2] - 20) / 15))
    fit = posed_fitter.fit_scan(concatenate_meshes([truth, offset_radially(head, -3)]))
    assert max(measure_max_errors_mm(fit, truth)) < 1


def test_cut_face_of_a_volume_is_missing_and_changes_nothing(posed_fitter, reference):
    (head, complete), level_mm = reference, -45.0
    kept = head.select_triangles((head.vertices[head.triangles, 2] > level_mm).any(1))
    vertices_mm = np.r_[np.maximum(kept.vertices, (-np.inf, -np.inf, level_mm)), [[0, 0, level_mm]]]
    edges = np.transpose((kept.adjacency == 1).nonzero())
    edges = edges[(edges[:, 0] < edges[:, 1]) & (vertices_mm[edges, 2] == level_mm).all(1)]
    fan = np.c_[edges, np.full(len(edges), len(kept.vertices))]
    fit = posed_fitter.fit_scan(
        Mesh(*trimesh.remesh.subdivide_to_size(vertices_mm, np.r_[kept.triangles, fan], 20))
    )
    assert (fit.vertex_states[complete.vertices[:, 2] < level_mm - 5] == VertexState.MISSING).all()
    assert check_region(fit.vertex_states, posed_fitter.template, Region.CRANIUM) is None
    mask = fit.observed_mask & ~posed_fitter.template.regions[Region.EARS]
    alignment = fit_similarity(fit.vertices[mask], complete.vertices[mask], scaling=False)
    changes_mm = dot(
        transform_points(alignment, fit.vertices) - complete.vertices, complete.vertex_normals
    )
    assert np.abs(changes_mm[mask]).max() < 1


@pytest.mark.parametrize(
    ("scale", "expected_code"), [(1.35, None), (1.03, FlagCode.MULTIPLE_HEADS)]
)
def test_smaller_of_two_heads_is_selected(fitter, head, scale, expected_code):
    other = head.apply_transform(build_affine(scale * np.diag([-1, -1, 1]), (200, 120, 60)))
    to_frame, flag = locate_patient(PointPool(concatenate_meshes([other, head])), fitter.device)
    assert (flag and flag.code) == expected_code
    assert flag or np.linalg.norm(to_frame[:3, 3]) < 10


def test_one_correction_does_not_clear_a_pose_flag(fitter, reference, monkeypatch):
    (head, fitted), flag = reference, Flag(FlagCode.MULTIPLE_HEADS, 1.5)
    monkeypatch.setattr(HeadFitter, "estimate_pose", lambda *_: (np.eye(4), flag))
    points_mm = fitter.template.interpolate_landmarks(fitted.vertices)
    assert fitter.fit_scan(head, {"nasion": points_mm["nasion"]}, refine=False).flag == flag
    fit = fitter.fit_scan(head, points_mm, refine=False)
    assert fit.flag is None
    assert check_region(fit.vertex_states, fitter.template, Region.WHOLE) is None
    final_stage_mm = fit.vertices[fitter.template.control_indices[: fit.stage_controls.shape[1]]]
    assert compute_norms(fit.stage_controls[-1] - final_stage_mm).mean() < 0.2


def test_vault_alone_suffices_for_the_cranium_region_only(fitter, head):
    scan = cut_above(head, (0, 0, 1), -30)
    fit = fitter.fit_scan(scan)
    assert fit.flag is None
    assert check_region(fit.vertex_states, fitter.template, Region.CRANIUM) is None
    assert (
        check_region(fit.vertex_states, fitter.template, Region.FACE).code == FlagCode.LOW_COVERAGE
    )
    assert measure_max_errors_mm(fit, scan)[0] < 1


def cut_above(mesh, normal, level_mm):
    return mesh.select_triangles((mesh.vertices[mesh.triangles] @ normal > level_mm).all(1))


@pytest.mark.parametrize("flag", [None, Flag(FlagCode.HEAD_NOT_RECOGNIZED, 30.0)])
def test_vault_cut_through_the_nasion_and_tragi_keeps_its_correspondence(
    fitter, reference, monkeypatch, flag
):
    head, complete = reference
    # With a flag, the locator has found only the scan's centre and size.
    rotation = Rotation.from_rotvec((2.0, 1.0, 0.5) if flag else (0.07, 0, 0)).as_matrix()
    pose = build_affine(1.1 * rotation, rotation @ (0, 0, -20 if flag else -3))
    monkeypatch.setattr(HeadFitter, "estimate_pose", lambda *_: (pose, flag))
    fit = fitter.fit_scan(cut_above(head, (0, 0.19, 1), -21))
    assert fit.flag is None
    assert check_region(fit.vertex_states, fitter.template, Region.CRANIUM) is None
    is_cranium = fitter.template.regions[Region.CRANIUM]
    assert compute_norms(fit.vertices - complete.vertices)[is_cranium].mean() < 6
    assert not fitter.template.interpolate_landmarks(fit.observed_mask)["pronasale"]


def test_vault_cut_above_the_ears_is_recognized_but_an_ellipsoid_is_not():
    head = load_head_template().mesh_mm
    sphere = trimesh.creation.icosphere(4)
    ellipsoid = Mesh(sphere.vertices * (68, 85, 85), np.array(sphere.faces))
    to_scan = build_affine(Rotation.from_rotvec((2.0, 1.0, 0.5)).as_matrix())
    vault_pose, ellipsoid_pose = (
        estimate_vault_pose(
            extract_outer_surface(PointPool(cut_above(mesh, (0, 0.1, 1), 4)), to_scan)
        )
        for mesh in (head, ellipsoid)
    )
    assert np.abs((vault_pose.to_frame @ to_scan - np.eye(4))[:3, :3]).max() < 0.1
    assert ellipsoid_pose is None


@pytest.mark.parametrize(("heading", "is_flagged"), [(1, False), (-1, True)])
def test_vault_cut_above_the_ears_is_flagged_if_located_backwards(
    posed_fitter, heading, is_flagged
):
    vault = cut_above(posed_fitter.template.mesh_mm, (0, 0, 1), 4)
    scan = vault.apply_transform(build_affine(np.diag([heading, heading, 1])))
    flag = posed_fitter.fit_scan(scan, refine=False).flag
    assert flag == (Flag(FlagCode.HEAD_NOT_RECOGNIZED) if is_flagged else None)


def test_points_of_a_hand_on_the_head_get_little_weight(posed_fitter):
    template, arrays = posed_fitter.template, load_arrays(get_pretrained_path("scan_props"))[0]
    hand = Mesh(
        0.8 * arrays["hand_vertices_mm"][0].double().numpy() + (0, 0, 100),
        arrays["hand_triangles"][0].long().numpy(),
    )
    pool = PointPool(concatenate_meshes([template.mesh_mm, hand]))
    prediction = posed_fitter._predict_controls(
        extract_outer_surface(pool, np.eye(4)), np.eye(4), None
    )
    rng = np.random.default_rng(0)
    skin_weights, hand_weights = (
        prediction.surface.compute_skin_weights(
            PointCloud(*mesh.sample_surface(500, rng)).apply_transform(prediction.scan_to_frame)
        )
        for mesh in (template.mesh_mm, hand)
    )
    assert skin_weights.mean() > 0.9
    assert hand_weights.mean() < 0.3
