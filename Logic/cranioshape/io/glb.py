"""Binary glTF files: the surfaces of the default scene, in its coordinates.

trimesh ignores the normalization of quantized positions, and expands instances without a limit.
"""

import json
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from cranioshape.geometry.mesh import Mesh, concatenate_meshes
from cranioshape.geometry.transforms import build_affine
from cranioshape.io.limits import require_within_limit
from cranioshape.io.polygons import require_valid_indices, triangulate_strip
from cranioshape.schema.errors import InputError

_COMPONENT_TYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_COMPONENT_COUNTS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT4": 16}
_POINTS, _TRIANGLES, _TRIANGLE_STRIP, _TRIANGLE_FAN = 0, 4, 5, 6
_POSE_DEFAULTS = {"translation": (0, 0, 0), "rotation": (0, 0, 0, 1), "scale": (1, 1, 1)}

type _Json = dict[str, Any]


def _compose_pose(translation: Any, rotation: Any, scale: Any) -> np.ndarray:
    return build_affine(Rotation.from_quat(rotation).as_matrix() * scale, translation)


def _get_local_transform(node: _Json) -> np.ndarray:
    if "matrix" in node:
        return np.array(node["matrix"], float).reshape(4, 4).T
    return _compose_pose(*(node.get(name, default) for name, default in _POSE_DEFAULTS.items()))


def _get_instance_accessors(node: _Json) -> dict[str, int]:
    return node.get("extensions", {}).get("EXT_mesh_gpu_instancing", {}).get("attributes", {})


class _Document:
    def __init__(self, content: bytes) -> None:
        magic, version, _, json_size, chunk_type = struct.unpack_from("<4s3I4s", content)
        if (magic, version, chunk_type) != (b"glTF", 2, b"JSON"):
            raise ValueError("damaged, truncated or in another format")
        self._json: _Json = json.loads(content[20 : 20 + json_size].rstrip(b"\0"))
        self._buffer = memoryview(content)[28 + json_size :]
        # The longest list of a mesh has three entries for each triangle.
        counts = [accessor["count"] for accessor in self._json.get("accessors", [])]
        require_within_limit(max(counts, default=0) // 3, "triangles")
        if min(counts, default=0) < 0:
            raise ValueError("an accessor has a negative count")
        self._world_transforms = self._compute_world_transforms()

    def _compute_world_transforms(self) -> dict[int, np.ndarray]:
        """Return the transform of each node in the default scene, by the node's index."""
        nodes = self._json.get("nodes", [])
        transforms: dict[int, np.ndarray] = {}
        if scenes := self._json.get("scenes"):
            roots = scenes[self._json.get("scene", 0)].get("nodes", [])
        else:
            children = {child for node in nodes for child in node.get("children", [])}
            roots = sorted(set(range(len(nodes))) - children)
        pending = [(index, np.eye(4)) for index in reversed(roots)]
        while pending:
            index, parent_transform = pending.pop()
            if index in transforms:
                raise ValueError("its nodes do not form a tree")
            transforms[index] = parent_transform @ _get_local_transform(nodes[index])
            pending += [(each, transforms[index]) for each in nodes[index].get("children", [])]
        return transforms

    def _read_view(self, reference: _Json, type_code: int, shape: tuple[int, int]) -> np.ndarray:
        view = self._json["bufferViews"][reference["bufferView"]]
        if "uri" in self._json["buffers"][view["buffer"]]:
            raise InputError("keeps its geometry outside the file; export it as a single GLB")
        dtype = np.dtype(_COMPONENT_TYPES[type_code])
        strides = (view.get("byteStride") or shape[1] * dtype.itemsize, dtype.itemsize)
        data = self._buffer[view.get("byteOffset", 0) :][: view["byteLength"]]
        if len(data) < view["byteLength"]:
            raise ValueError("truncated")
        return np.ndarray(shape, dtype, data, reference.get("byteOffset", 0), strides)

    def _read_accessor(self, index: int) -> np.ndarray:
        accessor = self._json["accessors"][index]
        type_code, width = accessor["componentType"], _COMPONENT_COUNTS[accessor["type"]]
        values = np.zeros((accessor["count"], width), _COMPONENT_TYPES[type_code])
        if "bufferView" in accessor:
            values[:] = self._read_view(accessor, type_code, (accessor["count"], width))
        if sparse := accessor.get("sparse"):
            count, indices = sparse["count"], sparse["indices"]
            rows = self._read_view(indices, indices["componentType"], (count, 1))[:, 0]
            values[rows] = self._read_view(sparse["values"], type_code, (count, width))
        if accessor.get("normalized") and values.dtype.kind != "f":
            return np.maximum(values / np.iinfo(values.dtype).max, -1)
        return values

    def _iterate_primitives(self) -> Iterator[tuple[int, _Json, _Json]]:
        """Yield the index of a node, the node, and one of its primitives that is not lines."""
        for index in self._world_transforms:
            if "mesh" in (node := self._json["nodes"][index]):
                for primitive in self._json["meshes"][node["mesh"]]["primitives"]:
                    mode = primitive.get("mode", _TRIANGLES)
                    if "POSITION" in primitive["attributes"] and not _POINTS < mode < _TRIANGLES:
                        yield index, node, primitive

    def _count_instances(self, node: _Json) -> int:
        indices = _get_instance_accessors(node).values()
        return max((self._json["accessors"][index]["count"] for index in indices), default=1)

    def require_instances_within_limits(self) -> None:
        accessors, vertex_count, triangle_count = self._json.get("accessors", []), 0, 0
        for _, node, primitive in self._iterate_primitives():
            positions, instance_count = (
                primitive["attributes"]["POSITION"],
                self._count_instances(node),
            )
            vertex_count += instance_count * accessors[positions]["count"]
            index_count = accessors[primitive.get("indices", positions)]["count"]
            counts = {_POINTS: 0, _TRIANGLES: index_count // 3}
            triangle_count += instance_count * counts.get(
                primitive.get("mode", _TRIANGLES), index_count
            )
        require_within_limit(triangle_count, "triangles")
        require_within_limit(vertex_count, "vertices")

    def _read_primitive(self, node: _Json, primitive: _Json) -> Mesh:
        vertices = self._read_accessor(primitive["attributes"]["POSITION"]).astype(float)
        weights = node.get("weights", self._json["meshes"][node["mesh"]].get("weights", []))
        for weight, target in zip(weights, primitive.get("targets", []), strict=False):
            if weight and "POSITION" in target:
                vertices += weight * self._read_accessor(target["POSITION"])
        indices = np.arange(len(vertices))
        if "indices" in primitive:
            indices = self._read_accessor(primitive["indices"]).ravel().astype(np.int64)
        require_valid_indices(indices, len(vertices))
        mode = primitive.get("mode", _TRIANGLES)
        if mode == _TRIANGLE_STRIP:
            return Mesh(vertices, triangulate_strip(indices))
        if mode == _TRIANGLE_FAN:
            corners = np.broadcast_arrays(indices[:1], indices[1:-1], indices[2:])
            return Mesh(vertices, np.stack(corners, 1))
        return Mesh(vertices, indices[: 0 if mode == _POINTS else None].reshape(-1, 3))

    def _apply_skin(self, mesh: Mesh, skin: _Json, attributes: _Json) -> Mesh:
        """A skinned mesh ignores its node's transform. Its joints hold any dequantization."""
        matrices = np.array([self._world_transforms[joint] for joint in skin["joints"]])
        if "inverseBindMatrices" in skin:
            inverses = self._read_accessor(skin["inverseBindMatrices"]).reshape(-1, 4, 4)
            matrices = matrices @ inverses[: len(matrices)].transpose(0, 2, 1)
        points, vertices = np.c_[mesh.vertices, np.ones(len(mesh.vertices))], 0 * mesh.vertices
        for name in (name for name in attributes if name.startswith("JOINTS_")):
            joints = self._read_accessor(attributes[name])
            weights = self._read_accessor(attributes[name.replace("JOINTS", "WEIGHTS")])
            for joint, weight in zip(joints.T, weights.T, strict=True):
                vertices += np.einsum("n,nij,nj->ni", weight, matrices[joint, :3], points)
        return mesh.with_vertices(vertices)

    def _list_instance_transforms(self, node: _Json) -> list[np.ndarray]:
        accessors, count = _get_instance_accessors(node), self._count_instances(node)
        columns = [
            self._read_accessor(accessors[name.upper()])
            if name.upper() in accessors
            else [default] * count
            for name, default in _POSE_DEFAULTS.items()
        ]
        return [_compose_pose(*pose) for pose in zip(*columns, strict=True)]

    def iterate_meshes(self) -> Iterator[Mesh]:
        for index, node, primitive in self._iterate_primitives():
            mesh = self._read_primitive(node, primitive)
            if "skin" in node and "JOINTS_0" in primitive["attributes"]:
                yield self._apply_skin(
                    mesh, self._json["skins"][node["skin"]], primitive["attributes"]
                )
                continue
            for transform in self._list_instance_transforms(node):
                yield mesh.apply_transform(self._world_transforms[index] @ transform)


def parse_glb(content: bytes) -> Mesh:
    """Return the scene's surfaces, or its points if it has none."""
    document = _Document(content)
    document.require_instances_within_limits()
    meshes = list(document.iterate_meshes()) or [Mesh(np.zeros((0, 3)), np.zeros((0, 3), np.int64))]
    return concatenate_meshes([mesh for mesh in meshes if len(mesh.triangles)] or meshes)
