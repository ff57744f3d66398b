"""An implant's page: the sheet that a surgeon signs, then each part's maps and the samples."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np

from cranioshape.completion.reconstruction import Reconstruction
from cranioshape.completion.samples import SampleSet
from cranioshape.geometry.mesh import Mesh, build_orthonormal_frames, compute_norms
from cranioshape.geometry.remeshing import cluster_vertices
from cranioshape.geometry.transforms import transform_points
from cranioshape.implant.label import Label
from cranioshape.implant.maps import interpolate_to_vertices
from cranioshape.implant.measurements import PartMeasurements
from cranioshape.implant.part import Part
from cranioshape.implant.scalp import ScalpMap
from cranioshape.reports.colours import (
    BONE_RGB,
    GUIDE_RGB,
    IMPLANT_RGB,
    IMPLANT_SCALES,
    RESECTED_RGB,
)
from cranioshape.reports.layers import (
    Layer,
    compute_view_bounds,
    render_layers,
    render_standard_views,
)
from cranioshape.reports.page import encode_images, render_page
from cranioshape.reports.render import render_meshes
from cranioshape.reports.slices import BONE_WINDOW_HU, render_detail_section, render_sections
from cranioshape.reports.viewer import build_viewer
from cranioshape.schema.checks import (
    format_guide_file_name,
    format_numbered_stem,
    format_part_file_name,
)
from cranioshape.schema.guide_report import ResectionSummary
from cranioshape.schema.implant_report import Extremum, PartSummary
from cranioshape.schema.sign_off import MATERIALS

_DISPLAYED_SAMPLE_COUNT = 4
_OCCUPANCY_WINDOW = (0, 1.3)
# A displayed mesh has about this many cells along its width.
_LAYER_CELL_COUNT, _SAMPLE_CELL_COUNT = 100, 60


@dataclass(frozen=True)
class DisplayedPart:
    """A final part, with all that was measured on it."""

    part: Part
    measurements: PartMeasurements
    summary: PartSummary
    mirror_distances_mm: np.ndarray | None
    label: Label | None
    scalp: ScalpMap | None


@dataclass(frozen=True)
class DisplayedResection:
    summary: ResectionSummary
    guides: Sequence[Mesh]
    pieces: Sequence[Mesh]


def _compute_cell_mm(mesh: Mesh, cell_count: int) -> float:
    return compute_view_bounds([mesh])[1] / cell_count


def _render_section(part: Part, extremum: Extremum, is_gap: bool) -> str:
    """Cut in the plane in which a gap or a thickness was measured, and across the nearest rim."""
    point_mm, (tree, normals) = np.array(extremum.position_lps_mm), part.preform.face
    distance_mm, face_index = tree.query(point_mm)
    inwards_mm = tree.data[tree.query_ball_point(point_mm, distance_mm + 8)].mean(0) - point_mm
    mesh = part.mesh
    index = compute_norms(mesh.vertices - point_mm).argmin()
    up = normals[face_index] if is_gap else mesh.vertex_normals[index]
    along = mesh.vertices[index] - point_mm + 0.02 * inwards_mm
    return encode_images(render_detail_section(part.host_bone, mesh, point_mm, up, along))


def _render_maps(
    displayed: DisplayedPart, layer: Layer, lps_to_upright: np.ndarray
) -> dict[str, str]:
    mesh, measurements = layer.mesh, displayed.measurements
    view = lps_to_upright[:3, :3] @ displayed.part.preform.outward_normal
    face_mm = transform_points(lps_to_upright, measurements.face_points_mm)
    maps_mm = {"thickness_mm": interpolate_to_vertices(mesh, face_mm, measurements.thickness_mm)}
    if displayed.mirror_distances_mm is not None:
        maps_mm["mirror_mm"] = interpolate_to_vertices(mesh, face_mm, displayed.mirror_distances_mm)
    if displayed.scalp:
        maps_mm["skin_mm"] = displayed.scalp.vertex_mm[layer.source_indices]
    bounds = compute_view_bounds([mesh])
    return {
        name: encode_images(
            render_meshes([(mesh, IMPLANT_SCALES[name].map_to_colours(values_mm))], view, *bounds)
        )
        for name, values_mm in maps_mm.items()
    }


def _render_part(
    reconstruction: Reconstruction, displayed: DisplayedPart, layer: Layer, bone: Layer
) -> dict[str, str]:
    lps_to_upright, part = reconstruction.estimate.registration.lps_to_upright, displayed.part
    view = lps_to_upright[:3, :3] @ part.preform.outward_normal
    face_view = view
    if displayed.label:
        face_view = view + lps_to_upright[:3, :3] @ displayed.label.site.frame_to_lps[:3, 2]
    ct = reconstruction.bone.ct
    scan = (ct or reconstruction.bone_occupancy).apply_transform(lps_to_upright)
    face_mm = transform_points(lps_to_upright, displayed.measurements.face_points_mm)
    centre_mm = face_mm[compute_norms(face_mm - face_mm.mean(0)).argmin()] - 2 * view
    sections = render_sections(
        scan,
        BONE_WINDOW_HU if ct else _OCCUPANCY_WINDOW,
        [part.mesh.apply_transform(lps_to_upright)],
        centre_mm,
    )
    screws_mm = [
        transform_points(lps_to_upright, screw.position_mm)
        for screw in displayed.measurements.edge.screws
    ]
    images = {
        "defect": render_layers([bone], view),
        "seated": render_layers([bone, layer], view, size_px=360),
        "oblique": render_layers([bone, layer], 0.35 * view - build_orthonormal_frames(view)[0]),
        "face": render_layers([layer], face_view, size_px=420, numbered_points_mm=screws_mm),
        "sections": encode_images(*sections),
        "thinnest": _render_section(part, displayed.summary.thinnest, is_gap=False),
    }
    if widest_gap := displayed.summary.widest_gap:
        images["widest_gap"] = _render_section(part, widest_gap, is_gap=True)
    return images | _render_maps(displayed, layer, lps_to_upright)


def _render_samples(
    samples: SampleSet, view: np.ndarray, lps_to_upright: np.ndarray
) -> dict[str, Any]:
    cell_mm = _compute_cell_mm(samples.surface, _SAMPLE_CELL_COUNT)
    coarse, indices = cluster_vertices(samples.surface, cell_mm)
    surface = coarse.apply_transform(lps_to_upright)
    bounds = compute_view_bounds([surface])
    variance = [(surface, IMPLANT_SCALES["std_mm"].map_to_colours(samples.std_mm[indices]))]
    sample_layers = [
        (
            coarse.with_vertices(sample.vertices[indices]).apply_transform(lps_to_upright),
            IMPLANT_SCALES["outwards_mm"].map_to_colours(samples.offsets_mm[index][indices]),
        )
        for index, sample in enumerate(samples.iterate_surfaces(stop=_DISPLAYED_SAMPLE_COUNT))
    ]
    return {
        "variance": encode_images(
            *(render_meshes(variance, side, *bounds) for side in (view, -view))
        ),
        "samples": encode_images(
            *(render_meshes([layer], view, *bounds, 240) for layer in sample_layers)
        ),
    }


def render_implant_figures(
    reconstruction: Reconstruction,
    parts: list[DisplayedPart],
    resection: DisplayedResection | None,
    samples: SampleSet,
    pool: Executor,
) -> dict[str, Any]:
    """Return the pictures and the 3D view for `render_implant_page`."""
    upright = reconstruction.estimate.registration.lps_to_upright
    view = upright[:3, :3] @ parts[0].part.preform.outward_normal
    samples_future = pool.submit(_render_samples, samples, view, upright)

    def create_layer(
        name: str, mesh: Mesh, rgb: tuple[float, float, float], label: Label | None = None
    ) -> Layer:
        cell_mm = _compute_cell_mm(mesh, _LAYER_CELL_COUNT)
        fractions = label.depth_fractions if label else None
        return Layer.create(name, mesh, rgb, upright, cell_mm, fractions)

    bone = create_layer("Bone", reconstruction.bone_surface, BONE_RGB)
    part_layers = [
        create_layer(format_part_file_name(index), each.part.mesh, IMPLANT_RGB, each.label)
        for index, each in enumerate(parts)
    ]
    part_futures = [
        pool.submit(_render_part, reconstruction, displayed, layer, bone)
        for displayed, layer in zip(parts, part_layers, strict=True)
    ]
    resection_layers, guide_views = [], {}
    if resection:
        resection_layers = [
            create_layer(f"{format_numbered_stem('resected', index)}.stl", mesh, RESECTED_RGB)
            for index, mesh in enumerate(resection.pieces)
        ] + [
            create_layer(format_guide_file_name(index), mesh, GUIDE_RGB)
            for index, mesh in enumerate(resection.guides)
        ]
        guide_views = {
            format_guide_file_name(index): render_layers(
                [bone, *resection_layers], upright[:3, :3] @ guide.lift_axis_lps, size_px=360
            )
            for index, guide in enumerate(resection.summary.guides)
        }
    hidden_names = [layer.name for layer in resection_layers]
    return {
        "standard_views": render_standard_views([bone, *part_layers]),
        "guide_views": guide_views,
        "viewer": build_viewer([bone, *part_layers, *resection_layers], view, hidden_names),
        "part_images": [future.result() for future in part_futures],
        **samples_future.result(),
    }


def render_implant_page(document: Mapping[str, Any], figures: Mapping[str, Any]) -> str:
    """Return report.html. Every number on it comes from `document`, the content of report.json."""
    return render_page(
        "implant.html", report=document, scales=IMPLANT_SCALES, materials=MATERIALS, **figures
    )
