"""Labels on a spherical cap, read back from the engraved mesh as a person would see it."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import trimesh
from scipy import ndimage
from scipy.spatial.transform import Rotation

from benchmarks.inspection import is_solid
from cranioshape import Design, InputError
from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.meshing import extract_isosurface
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.implant.label import check_label, engrave_labels
from cranioshape.io.meshes import write_mesh
from cranioshape.reports.render import render_meshes
from cranioshape.schema.sign_off import validate_label

RADIUS_MM, PIXEL_MM = 70.0, 0.125
LEFT, TOP = (1, 0, 0), (0, 0, 1)


@cache
def create_cap(direction, width_mm=44, thickness_mm=4.0, hole_mm=0.0):
    """Return a part with only what engraving reads."""
    centre_mm = RADIUS_MM * np.array(direction)
    grid = Grid.from_points(centre_mm + np.outer([-1, 1], [width_mm / 2] * 3), 0.7, 2)
    radii_mm = np.linalg.norm(grid.centres_mm, axis=-1)
    lateral_mm = np.linalg.norm(np.cross(grid.centres_mm, direction), axis=-1)
    depths_mm = np.minimum.reduce(
        [
            thickness_mm / 2 - np.abs(radii_mm - RADIUS_MM + thickness_mm / 2),
            width_mm / 2 - lateral_mm,
            lateral_mm - hole_mm if hole_mm else radii_mm,
        ]
    )
    mesh = extract_isosurface(Volume(1 + depths_mm, grid.ijk_to_mm), 1.0)
    face_mm = mesh.vertices[np.linalg.norm(mesh.vertices, axis=1) > RADIUS_MM - 0.05]
    preform = SimpleNamespace(face=(build_kd_tree(face_mm), face_mm / RADIUS_MM))
    return SimpleNamespace(mesh=mesh, preform=preform, design=Design(), drainage_holes=[])


def read_glyphs(label, direction):
    """Return each engraved shape's mask, by the line and then the column of its centre."""
    depths_mm = RADIUS_MM - np.linalg.norm(label.mesh.vertices, axis=1)
    is_stroke = (depths_mm > 0.25) & (depths_mm < 0.6) & (label.mesh.vertex_normals @ direction > 0)
    colours = np.outer(is_stroke, np.ones(3))
    image = render_meshes(
        [(label.mesh, colours)], direction, RADIUS_MM * np.array(direction), 30, 240
    )
    labels = ndimage.label(image[..., 0] > 100)[0]
    boxes = sorted(
        ndimage.find_objects(labels),
        key=lambda box: (box[0].start + box[0].stop > 240, box[1].start),
    )
    return [labels[box] > 0 for box in boxes]


@pytest.mark.parametrize(("direction", "expected"), [(LEFT, "superior"), (TOP, "anterior")])
def test_text_is_upright_and_not_mirrored_from_outside(direction, expected):
    (label,) = engrave_labels([create_cap(direction)], "L1", np.eye(4))
    arrow, _, letter, digit = read_glyphs(label, direction)
    assert label.site.direction_name == expected
    assert PIXEL_MM * len(letter) == pytest.approx(5, abs=0.3)
    # An L has its stem on the left and its bar at the bottom.
    assert letter[:, 3].mean() > 0.9 > 0.3 > letter[:, -4].mean()
    assert letter[-4].mean() > 0.9 > 0.4 > letter[3].mean()
    assert digit[-4].mean() > 0.9
    assert arrow.sum(1).argmax() < len(arrow) / 2


def test_arrow_follows_the_patient_and_not_the_scanner():
    upside_down = build_affine(Rotation.from_rotvec([np.pi, 0, 0]).as_matrix())
    (label,) = engrave_labels([create_cap(LEFT)], "L1", upside_down)
    arrow = read_glyphs(label, LEFT)[-1]
    assert arrow.sum(1).argmax() > len(arrow) / 2


@pytest.mark.parametrize("thickness_mm", [4.0, 1.6])
def test_engraved_part_is_a_solid_that_differs_only_in_its_outer_face(thickness_mm, tmp_path):
    part = create_cap(LEFT, thickness_mm=thickness_mm, hole_mm=3.0)
    (label,) = engrave_labels([part], "CS-08", np.eye(4))
    write_mesh(tmp_path / "part.stl", label.mesh)
    reloaded = trimesh.load_mesh(tmp_path / "part.stl")
    assert is_solid(tmp_path / "part.stl")
    assert reloaded.euler_number == 0
    original_mm = part.mesh.vertices
    is_moved = (label.mesh.vertices[: len(original_mm)] != original_mm).any(1)
    assert np.linalg.norm(original_mm[is_moved], axis=1).min() > RADIUS_MM - 0.05
    assert np.linalg.norm(original_mm[is_moved, 1:], axis=1).min() > 3.5
    assert label.depth_mm == pytest.approx(0.5 if thickness_mm > 2 else 0.3, abs=0.03)
    assert label.min_wall_mm == pytest.approx(thickness_mm - label.depth_mm, abs=0.08)
    assert check_label(0, part, label).passed
    assert not check_label(0, part, replace(label, min_wall_mm=0.7)).passed


def test_label_stays_off_a_lip_that_rests_on_bone():
    bone = SimpleNamespace(contains=lambda points_mm: points_mm[:, 2] > 0)
    changes = {"design": Design(edge="rebate"), "host_bone": bone}
    (label,) = engrave_labels([SimpleNamespace(**vars(create_cap(LEFT)) | changes)], "7", np.eye(4))
    assert label.mesh.vertices[label.depth_fractions > 0, 2].max() < 0


def test_label_that_fits_no_part_is_refused_and_an_unlabelled_part_fails_its_check():
    small = create_cap(TOP, width_mm=12)
    with pytest.raises(InputError, match="'CS-0142' does not fit"):
        engrave_labels([small], "CS-0142", np.eye(4))
    first, second = engrave_labels([create_cap(LEFT), small], "CS-0142", np.eye(4))
    assert (first.site.text_height_mm, second) == (5, None)
    assert not check_label(1, small, second).passed


@pytest.mark.parametrize("text", ["", " - ", "Zoë", "病例1", "a\nb", "<b>", 'a"', "x" * 21, 12])
def test_text_that_cannot_be_engraved_is_refused(text):
    with pytest.raises(InputError, match="label"):
        validate_label(text)
