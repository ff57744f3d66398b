"""Meshes as scanners and editors write them. Each holds one square and one triangle."""

import codecs
import json
import struct
import zipfile
from xml.etree import ElementTree

import numpy as np
import pytest
import trimesh

from cranioshape.geometry.mesh import Mesh, concatenate_meshes
from cranioshape.geometry.repair import MESH_DEFECT_NAMES, repair_closed_surface, repair_mesh
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Grid
from cranioshape.geometry.voxelising import voxelise
from cranioshape.io.bones import infer_unit_mm
from cranioshape.io.meshes import (
    MESH_SUFFIXES,
    read_mesh,
    read_mesh_or_points,
    read_stated_unit,
    write_mesh,
)
from cranioshape.schema.errors import InputError

POINTS = ["0 0 0", "2.5 0 0", "2.5 1 0", "0 1 0", "1 2 0"]
ARRAY = np.array([point.split() for point in POINTS], "<f4")
OBJ = "".join(f"v {point}\n" for point in POINTS)
FACES = "f 1 2 3 4\nf 4 3 5\n"
PLY = (
    "ply\nformat {} 1.0\nelement vertex 5\nproperty float x\nproperty float y\nproperty float z\n"
    "element face 2\nproperty list uchar int vertex_indices\nend_header\n"
)
TEXT_PLY = PLY.format("ascii") + "\n".join(POINTS) + "\n3 3 2 4\n4 0 1 2 3\n"
POLYGONS = (4, 0, 1, 2, 3, 3, 3, 2, 4)
BINARY_PLY = (
    PLY.format("binary_little_endian").encode()
    + ARRAY.tobytes()
    + struct.pack("<B4iB3i", *POLYGONS)
)
CORNERS = ARRAY[[[0, 1, 2], [0, 2, 3], [3, 2, 4]]]
FACETS = b"".join(bytes(12) + corners.tobytes() + bytes(2) for corners in CORNERS)
FACET = "facet normal 0 0 1\nouter loop\n" + "vertex {} {} {}\n" * 3 + "endloop\nendfacet\n"
TEXT_STL = "solid Schädel\n" + "".join(FACET.format(*c.ravel()) for c in CORNERS) + "endsolid\n"

DOUBLE_PLY = PLY.replace("float", "double")
STRIP_PLY = PLY.replace("face 2", "tristrips 1").replace("uchar int", "int int")

READABLE = {
    "doubles.ply": DOUBLE_PLY.format("binary_little_endian").encode()
    + ARRAY.astype("<f8").tobytes()
    + struct.pack("<B4iB3i", *POLYGONS),
    "doubles_triangle_first.ply": DOUBLE_PLY.format("binary_big_endian").encode()
    + ARRAY.astype(">f8").tobytes()
    + struct.pack(">B3iB4i", *POLYGONS[5:], *POLYGONS[:5]),
    "strips.ply": STRIP_PLY.format("binary_little_endian").encode()
    + ARRAY.tobytes()
    + struct.pack("<9i", 8, 1, 2, 0, 3, -1, 3, 2, 4),
    "text_strips.ply": STRIP_PLY.format("ascii") + "\n".join(POINTS) + "\n9 3 2 4 -1 1 2 0 3 -1\n",
    "texture.ply": PLY.format("ascii").replace("end_h", "property list uchar float texcoord\nend_h")
    + "\n".join([*POINTS, "3 3 2 4 2 0.5 0.5", "4 0 1 2 3 0"]),
    "mark.obj": codecs.BOM_UTF8 + (OBJ + "v 9 9 9\n" + FACES).encode(),
    "relative.obj": OBJ.replace("v 1 2 0", "f -4 -3 -2 -1\nv 1 2 0") + "f -2 -3 -1\n",
    "colours.obj": OBJ.replace("\n", " 0.5 0.2 0.1\n") + FACES,
    "tabs.obj": (OBJ + FACES).replace(" ", "\t"),
    "old_mac.obj": (OBJ + FACES).replace("\n", "\r"),
    "groups.obj": f"mtllib a b.mtl\no Kopf\n{OBJ}usemtl\nf 1 2 \\\n3 4 # top\ng\nf 4 3 5\nl 1 2",
    "seams.obj": OBJ + "vt 0 0\nvt 1 1\nvn 0 0 1\nf 1/1/1 2/1/1 3/1/1 4/1/1\nf 4/2 3/2 5/2\n",
    "no_texture.obj": OBJ.replace(" 2.5", " +2.5") + "vn -1.#IND00\nf 1/1 2/0 3// 4/1/\nf 4 3 5\n",
    "long_header.ply": TEXT_PLY.replace("end_header", f"comment {'x' * 5000}\nend_header "),
    "polygons.ply": BINARY_PLY,
    "big_endian.ply": PLY.format("binary_big_endian").encode()
    + ARRAY.astype(">f4").tobytes()
    + struct.pack(">B4iB3i", *POLYGONS),
    "windows.ply": TEXT_PLY.replace("\n", "\r\n"),
    "other_names.PLY": TEXT_PLY.replace("indices", "index").replace("float x", "float64 x"),
    "capitals.stl": TEXT_STL.upper(),
    "named.stl": TEXT_STL.replace("Schädel", "vertex 1").replace("\n", "\r"),
    "dos.stl": TEXT_STL + "\x1a",
    "latin.stl": TEXT_STL.encode("latin-1"),
    "solid.stl": b"solid binary".ljust(80) + struct.pack("<I", 3) + FACETS,
    "padded.stl": bytes(80) + struct.pack("<I", 3) + FACETS + b"\r\n",
    "uncounted.stl": bytes(84) + FACETS,
}
DRACO = json.dumps({"extensionsRequired": ["KHR_draco_mesh_compression"]}).encode()
INVALID = {
    "commas.obj": (OBJ.replace(".", ",") + FACES, "decimal commas"),
    "commas.ply": (TEXT_PLY.replace("2.5", "2,5"), "decimal commas"),
    "beyond.obj": (OBJ + "f 1 2 9\n", "out of range"),
    "last_line.ply": (TEXT_PLY[:-5], "truncated"),
    "last_byte.ply": (BINARY_PLY[:-3], "truncated"),
    "extra_values.ply": (TEXT_PLY + "3 0 1 2\n", "more values"),
    "no_end.stl": (TEXT_STL[:-9], "truncated"),
    "commas.stl": (TEXT_STL.replace("vertex 0", "vertex 0,0"), "decimal commas"),
    "miscounted.stl": (bytes(80) + struct.pack("<I", 4) + FACETS, "truncated"),
    "undercounted.stl": (bytes(80) + struct.pack("<I", 1) + FACETS, "damaged"),
    "draco.glb": (b"glTF" + bytes(16) + DRACO, "without Draco"),
    "scans.zip": (b"PK\3\4", "unpack"),
}


def write_file(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("name", READABLE)
def test_dialect_gives_the_same_surface(tmp_path, name):
    mesh, defects = repair_mesh(read_mesh(write_file(tmp_path / name, READABLE[name])))
    assert sorted(mesh.vertices.tolist()) == sorted(ARRAY.tolist())
    assert mesh.triangle_areas.sum() == 3.75
    assert (mesh.vertex_normals[:, 2] > 0).all()
    assert (defects["holes"], defects["loose_pieces"]) == (1, 0)


@pytest.mark.parametrize("name", INVALID)
def test_invalid_file_is_rejected_with_its_cause(tmp_path, name):
    content, cause = INVALID[name]
    with pytest.raises(InputError, match=cause):
        read_mesh(write_file(tmp_path / name, content))


def test_ply_keeps_the_precision_of_doubles(tmp_path):
    body = (ARRAY + np.float64(1e9)).tobytes() + struct.pack("<B4iB3i", *POLYGONS)
    path = write_file(tmp_path / "a.ply", DOUBLE_PLY.format("binary_little_endian").encode() + body)
    np.testing.assert_array_equal(read_mesh(path).vertices - 1e9, ARRAY)


@pytest.mark.parametrize(
    ("name", "content", "expected_mm"),
    [
        ("a.obj", "# This file uses centimeters as units for non-parametric coordinates.\n", 10),
        ("a.obj", "# Units: inches\n", 25.4),
        ("a.obj", "# units in use are unknown\n# unit normals\n", None),
        ("a.ply", "comment units in m\n", 1000),
        ("a.ply", "obj_info unit = micron\n", 0.001),
        ("a.stl", "UNITS=IN SPACE=LPS", 25.4),
    ],
)
def test_unit_that_a_mesh_states_applies_unless_user_states_one(
    tmp_path, name, content, expected_mm
):
    contents = {
        "a.obj": content + OBJ + FACES,
        "a.ply": TEXT_PLY.replace("element vertex", content + "element vertex"),
        "a.stl": content.encode().ljust(80) + struct.pack("<I", 3) + FACETS,
    }
    path = write_file(tmp_path / name, contents[name])
    mesh = read_mesh(path)
    assert mesh.vertices.max() == 2.5
    assert (infer_unit_mm(mesh, None), infer_unit_mm(mesh, "2")) == (expected_mm or 1, 2)
    assert read_stated_unit(path) == (expected_mm and f"{expected_mm:g}")


@pytest.mark.parametrize("suffix", [".ply", ".obj", ".glb", ".vtp"])
def test_file_without_faces_gives_its_points_on_request(tmp_path, suffix):
    path = tmp_path / f"cloud{suffix}"
    if suffix == ".vtp":
        write_mesh(path, Mesh(ARRAY, np.zeros((0, 3), int)))
    else:
        trimesh.PointCloud(ARRAY).export(path)
    points = read_mesh_or_points(path)
    assert points.vertices.tolist() == ARRAY.tolist() and points.triangles.shape == (0, 3)
    with pytest.raises(InputError, match="no triangles"):
        read_mesh(path)


@pytest.mark.parametrize("suffix", MESH_SUFFIXES)
def test_mislabelled_file_gives_a_one_line_error(tmp_path, capfd, ellipsoid_mesh, suffix):
    others = {
        ".ply": BINARY_PLY,
        ".obj": (OBJ + FACES) * 9,
        ".stl": trimesh.Trimesh(ellipsoid_mesh.vertices, ellipsoid_mesh.triangles).export(
            file_type="stl"
        ),
        ".html": "<!doctype html><title>Sign in</title>" * 9,
        ".bin": np.random.default_rng(0).bytes(5000),
    }
    for content in (content for kind, content in others.items() if kind != suffix):
        with pytest.raises(InputError, match=r"\A[^\n]*\Z"):
            read_mesh(write_file(tmp_path / f"wrong{suffix}", content))
    assert not capfd.readouterr().err


def test_3mf_file_holds_the_solid_in_millimetres(tmp_path, ellipsoid_mesh):
    write_mesh(tmp_path / "ellipsoid.3mf", ellipsoid_mesh)
    (solid,) = trimesh.load_scene(tmp_path / "ellipsoid.3mf").geometry.values()
    assert solid.is_volume
    with zipfile.ZipFile(tmp_path / "ellipsoid.3mf") as archive:
        assert ElementTree.fromstring(archive.read("3D/3dmodel.model")).get("unit") == "millimeter"
    np.testing.assert_allclose(solid.triangles_center, ellipsoid_mesh.triangle_centres, atol=1e-4)


def test_each_mesh_defect_is_counted(ellipsoid_mesh):
    a, b, _ = ellipsoid_mesh.triangles[500]
    extra = [
        [a, b, len(ellipsoid_mesh.vertices)],
        [a, a, b],
        [b, b, b],
        ellipsoid_mesh.triangles[900, ::-1],
    ]
    holed = np.r_[np.delete(ellipsoid_mesh.triangles, [0, 700], 0), extra]
    defective = concatenate_meshes(
        [
            Mesh(np.r_[ellipsoid_mesh.vertices, [[0, 0, 0]]], holed),
            ellipsoid_mesh.with_vertices(-ellipsoid_mesh.vertices),
        ]
    )
    assert repair_mesh(defective)[1] == dict(zip(MESH_DEFECT_NAMES, (3, 1, 1, 2, 1), strict=True))


def test_small_holes_and_doubled_faces_leave_the_same_solid(ellipsoid_mesh):
    holed = ellipsoid_mesh.triangles[1:]
    closed, defects = repair_closed_surface(
        Mesh(ellipsoid_mesh.vertices, np.r_[holed, holed[:, ::-1]])
    )
    assert closed.is_closed
    assert (defects["holes"], defects["repeated_triangles"]) == (1, len(holed))
    assert closed.triangle_areas.sum() == pytest.approx(ellipsoid_mesh.triangle_areas.sum())


def test_two_solids_that_share_a_wall_are_both_filled():
    box = trimesh.creation.box([10, 10, 10])
    left = Mesh(np.array(box.vertices) + 5.25, np.array(box.faces))
    closed = repair_closed_surface(
        concatenate_meshes(
            [left, left.apply_transform(build_affine(np.diag([-1, 1, 1]), [20.5, 0, 0]))]
        )
    )[0]
    assert voxelise(closed, Grid((30, 30, 30), np.eye(4))).array_kji.sum() == 2000
