"""A scan's texture or vertex colours, as colours on the vertices of a fine mesh."""

from pathlib import Path
from typing import Any

import numpy as np

from cranioshape.geometry.mesh import Mesh, concatenate_meshes
from cranioshape.io.files import get_suffix, wrap_read_errors
from cranioshape.io.meshes import SPACE_MARKER_BYTES, convert_to_lps
from cranioshape.runtime.reader_subprocess import call_in_subprocess

_COLOURED_SUFFIXES = (".glb", ".obj", ".ply")
_MAX_SUBDIVIDED_TRIANGLE_COUNT = 800_000


def _sample_colours(part: Any, subdivision_count: int) -> tuple[Mesh, np.ndarray] | None:
    from trimesh.remesh import subdivide
    from trimesh.visual.color import uv_to_color

    vertices, triangles, visual = np.array(part.vertices), np.array(part.faces), part.visual
    if visual.kind in ("vertex", "face"):
        return Mesh(vertices, triangles), np.array(visual.vertex_colors[:, :3])
    material = getattr(visual, "material", None)
    image = getattr(material, "baseColorTexture", None) or getattr(material, "image", None)
    # For an image that it cannot find, trimesh substitutes 2 x 2 grey pixels.
    if image is None or visual.uv is None or max(image.size) <= 2:
        return None
    attributes = np.c_[vertices, visual.uv]
    for _ in range(subdivision_count):
        attributes, triangles = subdivide(attributes, triangles)
    colours_rgba = np.asarray(uv_to_color(attributes[:, 3:], image))
    return Mesh(attributes[:, :3], triangles), colours_rgba[:, :3]


def _read_coloured_mesh(path: Path) -> tuple[Mesh, np.ndarray] | None:
    import trimesh

    with wrap_read_errors(path, "mesh", _COLOURED_SUFFIXES):
        scene = trimesh.load_scene(path, process=False)
        parts = [
            (transform, scene.geometry[name])
            for transform, name in map(scene.graph.get, scene.graph.nodes_geometry)
            if isinstance(scene.geometry[name], trimesh.Trimesh)
        ]
        ratio = _MAX_SUBDIVIDED_TRIANGLE_COUNT / max(sum(len(p.faces) for _, p in parts), 1)
        meshes, colours_rgb = [], []
        for transform, part in parts:
            if coloured := _sample_colours(part, int(np.log2(max(ratio, 1)) / 2)):
                meshes.append(coloured[0].apply_transform(transform))
                colours_rgb.append(coloured[1])
        with path.open("rb") as file:
            header = file.read(SPACE_MARKER_BYTES)
    if not meshes:
        return None
    return convert_to_lps(concatenate_meshes(meshes), header), np.concatenate(colours_rgb)


def read_coloured_mesh(path: Path) -> tuple[Mesh, np.ndarray] | None:
    """Return the surface in LPS and its (V, 3) RGB bytes, or None if `path` has no colours."""
    if get_suffix(path) not in _COLOURED_SUFFIXES:
        return None
    return call_in_subprocess(_read_coloured_mesh, path)
