import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation

from cranioshape import build_shape_model, score_scans
from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.meshing import extract_isosurface, smooth_mesh
from cranioshape.geometry.transforms import MIRROR_X, build_affine
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.io.landmarks import read_landmarks, write_landmarks
from cranioshape.io.meshes import read_mesh, write_mesh
from cranioshape.io.tables import read_records
from cranioshape.runtime.device import select_device
from cranioshape.trace.custom_template import build_custom_template
from cranioshape.trace.fit import CustomTemplateFitter
from cranioshape.trace.head_template import load_head_template


def create_thin_bone():
    """A asymmetric, twisted scoop about 20 mm long, whose wall is 0.5 mm thick."""
    grid = Grid.create_centred((44, 64, 92), 0.25)
    x, y, z = grid.to_positions_mm(np.moveaxis(np.indices(grid.shape_kji), 0, -1)).transpose(
        3, 0, 1, 2
    )
    wall_distance = np.abs(
        z
        + 2
        - 0.03 * x**2
        - 0.06 * y**2
        - 0.04 * x * y
        - 1.5 * np.exp(-((x - 4) ** 2 + (y - 2) ** 2) / 5)
    )
    inside = 1 - np.hypot(x / 10, (y - 0.02 * x**2) / (5 + 0.2 * x))
    return smooth_mesh(
        extract_isosurface(
            Volume(np.minimum(0.3 - wall_distance, 3 * inside) + 0.5, grid.ijk_to_mm)
        ),
        0.1,
    )


def deform_bone(bone, seed, mirror=False):
    rng = np.random.default_rng(seed)
    deformed = bone.vertices + 0.5 * np.sin(
        bone.vertices @ rng.normal(0, 0.15, (3, 3)) + rng.normal(size=3)
    )
    linear = (
        Rotation.random(None, seed).as_matrix() * rng.uniform(0.85, 1.2, 3) * (-1 if mirror else 1)
    )
    return bone.with_vertices(deformed).apply_transform(build_affine(linear, rng.normal(0, 50, 3)))


@pytest.fixture(scope="module")
def model_run(tmp_path_factory):
    directory, bone = tmp_path_factory.mktemp("custom"), create_thin_bone()
    write_mesh(directory / "template.ply", bone)
    write_landmarks(
        directory / "template.mrk.json", {"tip": bone.vertices[bone.vertices[:, 0].argmax()]}
    )
    truths = {
        "a": deform_bone(bone, 1),
        "b": deform_bone(bone, 2),
        "other_side": deform_bone(bone, 3, mirror=True),
    }
    (directory / "in").mkdir()
    for name, truth in truths.items():
        write_mesh(
            directory / f"in/{name}.stl",
            Mesh(truth.vertices, truth.triangles[:, ::-1]) if name == "b" else truth,
        )
    write_mesh(
        directory / "in/metres.ply", truths["a"].apply_transform(build_affine(np.eye(3) / 1000))
    )
    ring = trimesh.creation.torus(7, 3)
    write_mesh(directory / "in/ring.ply", Mesh(np.array(ring.vertices), np.array(ring.faces)))
    template_keywords = {
        "template": directory / "template.ply",
        "template_landmarks": directory / "template.mrk.json",
    }
    build_shape_model([directory / "in"], directory / "out", mirror=True, **template_keywords)
    return (
        directory,
        bone,
        truths,
        {row["name"]: row for row in read_records(directory / "out/subjects.csv")},
    )


@pytest.mark.parametrize("name", ["a", "b", "other_side"])
def test_both_surfaces_of_a_thin_bone_are_fitted_in_correspondence(model_run, name):
    directory, bone, truths, rows = model_run
    fitted, truth = read_mesh(directory / f"out/fitted/{name}.ply"), truths[name]
    assert (rows[name]["used"], rows[name]["mirrored"]) == (
        "yes",
        "yes" if name == "other_side" else "no",
    )
    assert float(rows[name]["fit_error_mm"]) < 0.02
    assert fitted.volume == pytest.approx(truth.volume, rel=0.05)
    assert np.linalg.norm(fitted.vertices - truth.vertices, axis=1).mean() < 0.5
    tip = read_landmarks(directory / f"out/landmarks/{name}.mrk.json")["tip"]
    assert np.linalg.norm(tip - truth.vertices[bone.vertices[:, 0].argmax()]) < 1


def test_wrong_unit_and_other_shape_are_flagged(model_run):
    rows = model_run[3]
    assert "check its unit" in rows["metres"]["reason"]
    assert (rows["ring"]["used"], rows["metres"]["used"]) == ("no", "no")


def test_score_uses_the_stored_template(model_run, tmp_path):
    directory, bone, _, _ = model_run
    write_mesh(tmp_path / "new.ply", deform_bone(bone, 4, mirror=True))
    assert score_scans(directory / "out", [tmp_path / "new.ply"], tmp_path / "out").exit_status == 0
    assert 0.05 < float(read_records(tmp_path / "out/subjects.csv")[0]["distance_mm"]) < 1


def test_symmetric_template_has_no_other_side():
    head = load_head_template().mesh_mm
    x, y, _ = head.vertices.T
    skewed = head.with_vertices(head.vertices + np.outer(0.08 * x, (0, 1, 0)) * (y > 0)[:, None])
    template = build_custom_template(skewed, {})
    # The template's mirror image fits better mirrored, but a head has no contralateral one.
    scan = skewed.apply_transform(MIRROR_X)
    fit = CustomTemplateFitter(template, None, select_device()).fit_scan(scan)
    assert (fit.is_mirrored, fit.flag) == (False, None)
    nose_mm = fit.vertices[template.mesh_mm.vertices[:, 1].argmin()]
    assert np.linalg.norm(nose_mm - scan.vertices[y.argmin()]) < 3
