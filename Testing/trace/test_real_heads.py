import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from benchmarks.heads import score_output_directory
from cranioshape import build_shape_model
from cranioshape.geometry.mesh import Mesh, normalize_vectors
from cranioshape.geometry.transforms import build_affine, transform_points
from cranioshape.io.meshes import read_mesh
from cranioshape.schema.settings import BACKBONES
from cranioshape.trace.head_template import load_head_template
from cranioshape.trace.template import Region
from cranioshape.trace.vertex_states import check_region


@pytest.mark.parametrize("backbone", BACKBONES)
def test_cohort_errors_are_within_limits(data_directory, tmp_path, backbone):
    scans_directory = data_directory / "heads/cohort/scans"
    assert build_shape_model([scans_directory], tmp_path, backbone).exit_status == 0
    scores = score_output_directory(tmp_path, data_directory / "heads/cohort")
    assert scores["flagged"] == scores["lost"] == 0
    limits = {"surface_mm": 0.15, "correspondence_mm": 1.5, "p2f_mm": 0.29, "s2s_mm": 0.67}
    assert [name for name, limit in limits.items() if scores[name] >= limit] == []
    assert scores["coverage"] >= 0.9


def test_adult_head_is_fitted_in_the_correct_orientation(data_directory, fitter):
    scan = read_mesh(data_directory / "heads/real/hrtf_head.ply")
    fit = fitter.fit_scan(scan)
    assert fit.flag is None
    _, backwards, up = normalize_vectors(fit.scan_to_frame[:3, :3])
    assert backwards[0] < -0.9  # the file has x to the front and z up
    assert up[2] > 0.9
    nose_mm = load_head_template().interpolate_landmarks(fit.vertices)["pronasale"]
    assert np.linalg.norm(nose_mm - scan.vertices[scan.vertices[:, 0].argmax()]) < 8


@pytest.mark.parametrize("path", ["craniumpy/test_mesh.ply", "syndromic/scans/01_crouzon.ply"])
def test_fit_is_invariant_to_pose_unit_and_winding(data_directory, fitter, path):
    scan = read_mesh(data_directory / "heads" / path)
    pose = build_affine(Rotation.random(None, 1).as_matrix() / 1000, 0.3)
    stored_vertices = transform_points(pose, scan.vertices).astype(np.float32).astype(float)
    fit, other = map(fitter.fit_scan, (scan, Mesh(stored_vertices, scan.triangles[::-1, ::-1])))
    assert (fit.flag, other.flag) == (None, None)
    restored_mm = transform_points(np.linalg.inv(pose), other.vertices)
    assert np.linalg.norm(restored_mm - fit.vertices, axis=1).mean() < 0.3


@pytest.mark.parametrize("name", ["demoFace.obj", "james.obj"])
def test_face_alone_suffices_for_the_face_region_only(data_directory, fitter, name):
    fit = fitter.fit_scan(read_mesh(data_directory / "heads/real" / name))
    assert fit.flag is None
    assert check_region(fit.vertex_states, fitter.template, Region.FACE) is None
    assert check_region(fit.vertex_states, fitter.template, Region.WHOLE)
    assert check_region(fit.vertex_states, fitter.template, Region.CRANIUM)


def test_other_anatomy_is_flagged(data_directory, fitter):
    assert fitter.fit_scan(read_mesh(data_directory / "femur/z001_L.ply")).flag
