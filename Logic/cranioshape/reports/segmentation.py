"""A segmentation's page: the models, and their outlines on the CT."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.signed_distance import interpolate_volume
from cranioshape.geometry.transforms import transform_points
from cranioshape.reports.colours import OUTLINE_RGB, SEGMENT_RGBS
from cranioshape.reports.layers import Layer, compute_view_bounds, render_standard_views
from cranioshape.reports.page import encode_images, render_page
from cranioshape.reports.render import FRONT, render_meshes
from cranioshape.reports.slices import BONE_WINDOW_HU, render_sections
from cranioshape.reports.viewer import build_viewer
from cranioshape.schema.segment_settings import SKIN_SEGMENT, SKULL_SEGMENT
from cranioshape.segmentation.head import HeadSegmentation

_CELL_MM = 1.8
_ORBIT_VIEWS = ((0.3, -1, 0.35), (-0.3, -1, 0.35))
_ORBIT_VIEW_WIDTH_MM = 115.0


def _render_orbits(head: HeadSegmentation, centre_mm: np.ndarray) -> str:
    """Show the full-resolution skull about `centre_mm`, with the added walls in colour."""
    skull = head.models[SKULL_SEGMENT].mesh
    is_near = (np.abs(skull.vertices - centre_mm) < 0.65 * _ORBIT_VIEW_WIDTH_MM).all(1)
    face = skull.select_triangles(is_near[skull.triangles[:, 0]])
    is_added = sum(interpolate_volume(wall, face.vertices) for wall in head.orbital_walls) > 0.15
    colours = np.where(np.asarray(is_added)[:, None], OUTLINE_RGB, SEGMENT_RGBS[SKULL_SEGMENT])
    layers: list[tuple[Mesh, Any]] = [(face.apply_transform(head.lps_to_upright), colours)]
    bounds = transform_points(head.lps_to_upright, centre_mm), _ORBIT_VIEW_WIDTH_MM
    return encode_images(*(render_meshes(layers, view, *bounds, 480) for view in _ORBIT_VIEWS))


def render_segmentation_page(document: Mapping[str, Any], head: HeadSegmentation) -> str:
    """Return report.html. It shows the skin, and so the face, only together with the name."""
    upright = head.lps_to_upright
    layers = [
        Layer.create(name, model.mesh, SEGMENT_RGBS[name], upright, _CELL_MM)
        for name, model in head.models.items()
        if name != SKIN_SEGMENT or document["settings"]["names"]
    ]
    bones = [layer for layer in layers if layer.name != SKIN_SEGMENT]
    centre_mm, orbits = compute_view_bounds([layer.mesh for layer in bones])[0], None
    if walls := [wall for wall in head.orbital_walls if wall.array_kji.any()]:
        centres_mm = np.array([wall.grid.corners_mm.mean(0) for wall in walls])
        orbits = _render_orbits(head, centres_mm.mean(0))
        centre_mm = transform_points(upright, centres_mm[0])
    solids = [head.models[layer.name].mesh.apply_transform(upright) for layer in bones]
    scan = head.ct.apply_transform(upright)
    sections = render_sections(scan, BONE_WINDOW_HU, solids, centre_mm, 480)
    return render_page(
        "segmentation.html",
        report=document,
        standard_views=render_standard_views(bones),
        sections=encode_images(*sections),
        orbits=orbits,
        viewer=build_viewer(layers, FRONT, [SKIN_SEGMENT]),
    )
