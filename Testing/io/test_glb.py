import json
import struct

import numpy as np
import pytest

from cranioshape.io.glb import parse_glb
from cranioshape.schema.errors import InputError

SQUARE = np.array([[-1, -1, 0], [1, -1, 0], [1, 1, 0], [-1, 1, 0]], "<f4")
INDICES = np.array([[0], [1], [2], [0], [2], [3]], "<u2")
COMPONENT_TYPES = {"i1": 5120, "u1": 5121, "i2": 5122, "u2": 5123, "u4": 5125, "f4": 5126}
TYPES = {1: "SCALAR", 3: "VEC3", 4: "VEC4", 16: "MAT4"}


def build_glb(arrays, nodes, position_fields=None, primitive_fields=None, **fields):
    """`arrays` become accessors; the first two are positions and indices. Rows are padded."""
    buffer, views, accessors = b"", [], []
    for index, array in enumerate(arrays):
        data = np.pad(array, [(0, 0), (0, 1)]).tobytes()
        stride = len(data) // len(array)
        views.append(
            {"buffer": 0, "byteOffset": len(buffer), "byteLength": len(data), "byteStride": stride}
        )
        component_type, width = COMPONENT_TYPES[array.dtype.str[1:]], array.shape[1]
        accessors.append(
            {
                "bufferView": index,
                "componentType": component_type,
                "count": len(array),
                "type": TYPES[width],
            }
        )
        buffer += data
    accessors[0] |= position_fields or {}
    primitive = {"attributes": {"POSITION": 0}, "indices": 1} | (primitive_fields or {})
    document = {"accessors": accessors, "bufferViews": views, "buffers": [{}], "nodes": nodes}
    text = json.dumps(document | {"meshes": [{"primitives": [primitive]}]} | fields).encode()
    header = struct.pack("<4s3I4s", b"glTF", 2, 28 + len(text) + len(buffer), len(text), b"JSON")
    return header + text + struct.pack("<I4s", len(buffer), b"BIN") + buffer


@pytest.mark.parametrize("dtype", ["i1", "u1", "<i2", "<u2"])
@pytest.mark.parametrize("is_normalized", [True, False])
def test_quantized_positions_have_their_true_size(dtype, is_normalized):
    max_value = np.iinfo(dtype).max
    scale = 90 if is_normalized else 90 / max_value
    nodes = [{"translation": [5, 0, 0], "children": [1]}, {"mesh": 0, "scale": [scale] * 3}]
    positions = (SQUARE.clip(0) * max_value).astype(dtype)
    mesh = parse_glb(build_glb([positions, INDICES], nodes, {"normalized": is_normalized}))
    np.testing.assert_allclose(mesh.vertices, 90 * SQUARE.clip(0) + [5, 0, 0])


@pytest.mark.parametrize(("mode", "indices"), [(5, [0, 1, 3, 2]), (6, [0, 1, 2, 3])])
def test_strip_and_fan_give_the_same_surface(mode, indices):
    arrays = [SQUARE, np.array(indices, "u1")[:, None]]
    mesh = parse_glb(build_glb(arrays, [{"mesh": 0}], primitive_fields={"mode": mode}))
    assert mesh.triangle_areas.tolist() == [2, 2] and (mesh.vertex_normals[:, 2] > 0).all()


def test_sparse_values_replace_dense_ones():
    sparse = {
        "count": 1,
        "indices": {"bufferView": 2, "componentType": 5121},
        "values": {"bufferView": 3},
    }
    arrays = [SQUARE, INDICES, np.array([[3]], "u1"), np.array([[7, 8, 9]], "<f4")]
    mesh = parse_glb(build_glb(arrays, [{"mesh": 0}], {"sparse": sparse}))
    assert mesh.vertices.tolist() == [*SQUARE[:3].tolist(), [7, 8, 9]]


def test_skinned_mesh_follows_its_joint_and_not_its_node():
    inverse_bind = np.diag([2, 2, 2, 1]).astype("<f4").reshape(1, 16)
    arrays = [SQUARE, INDICES, np.zeros((4, 4), "u1"), np.full((4, 4), 0.25, "<f4"), inverse_bind]
    nodes = [{"mesh": 0, "skin": 0, "scale": [9, 9, 9]}, {"translation": [0, 0, 5]}]
    attributes = {"attributes": {"POSITION": 0, "JOINTS_0": 2, "WEIGHTS_0": 3}}
    skins = [{"joints": [1], "inverseBindMatrices": 4}]
    mesh = parse_glb(build_glb(arrays, nodes, primitive_fields=attributes, skins=skins))
    np.testing.assert_allclose(mesh.vertices, 2 * SQUARE + [0, 0, 5])


def test_instances_are_expanded_within_the_limit_and_refused_beyond_it():
    instancing = {"EXT_mesh_gpu_instancing": {"attributes": {"TRANSLATION": 2}}}
    instanced_node = {"mesh": 0, "extensions": instancing}
    mesh = parse_glb(build_glb([SQUARE, INDICES, 10 * SQUARE], [instanced_node]))
    assert len(mesh.triangles) == 8 and mesh.vertices.max() == 11

    arrays = [SQUARE, np.tile(INDICES, (20_000, 1)), np.zeros((1000, 3), "<f4")]
    for nodes in ([instanced_node], [{"mesh": 0}] * 1000):
        with pytest.raises(InputError, match="40,000,000 triangles, and the limit is 30,000,000"):
            parse_glb(build_glb(arrays, nodes))


def test_cycle_of_nodes_is_refused():
    content = build_glb([SQUARE, INDICES], [{"mesh": 0, "children": [0]}], scenes=[{"nodes": [0]}])
    with pytest.raises(ValueError, match="do not form a tree"):
        parse_glb(content)
