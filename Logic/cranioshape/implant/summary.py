"""Reduces a reconstruction and its parts to the figures of the report."""

import numpy as np
import torch

from cranioshape.completion.reconstruction import Reconstruction
from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.transforms import transform_points
from cranioshape.implant.edge_measurements import EdgeMeasurements
from cranioshape.implant.label import Label
from cranioshape.implant.measurements import PartMeasurements
from cranioshape.implant.part import Part
from cranioshape.implant.scalp import ScalpMap
from cranioshape.schema.implant_report import (
    EdgeSummary,
    Extremum,
    LabelSummary,
    PartSummary,
    Quantiles,
    ReconstructionSummary,
    ScalpSummary,
    ScrewSummary,
)

_MIN_SIDE_FRACTION, _MIN_CROSSING_FRACTION = 0.7, 0.02


def _compute_quantiles(values_mm: np.ndarray | None) -> Quantiles | None:
    if values_mm is None or not len(values_mm):
        return None
    return Quantiles(*np.quantile(np.abs(values_mm), [0.5, 0.95, 1]).tolist())


def _select_extremum(values_mm: np.ndarray, points_mm: np.ndarray, index: np.intp) -> Extremum:
    return Extremum(float(values_mm[index]), tuple(points_mm[index].tolist()))


def find_side(face_upright_mm: np.ndarray) -> tuple[str, bool]:
    """Return the side of (N, 3) points about the midline x = 0, and whether they cross it."""
    left_fraction = float(np.mean(face_upright_mm[:, 0] > 0))
    fraction, side = max((left_fraction, "left"), (1 - left_fraction, "right"))
    crosses_midline = 1 - fraction > _MIN_CROSSING_FRACTION
    return side if fraction >= _MIN_SIDE_FRACTION else "midline", crosses_midline


def _summarize_edge(edge: EdgeMeasurements) -> EdgeSummary:
    return EdgeSummary(
        spacing_mm=edge.spacing_mm,
        min_gap_mm=edge.min_gap_mm,
        wall_wander_mm=edge.wall_wander_mm,
        seated_fraction=edge.seated_fraction,
        overlap_mm=edge.overlap_mm,
        screws=tuple(
            ScrewSummary(tuple(screw.position_mm), tuple(screw.direction), screw.bone_thickness_mm)
            for screw in edge.screws
        ),
        flattening_mm=edge.flattening_mm,
        temple_mm=edge.temple_mm,
    )


def _summarize_label(label: Label) -> LabelSummary:
    site = label.site
    return LabelSummary(site.text_height_mm, label.depth_mm, label.min_wall_mm, site.direction_name)


def _summarize_scalp(scalp: ScalpMap, measurements: PartMeasurements) -> ScalpSummary:
    face_mm = scalp.face_mm
    return ScalpSummary(
        min_mm=float(np.nanmin(face_mm)),
        median_mm=float(np.nanmedian(face_mm)),
        maximum=_select_extremum(face_mm, measurements.face_points_mm, np.nanargmax(face_mm)),
        beyond_skin_mm2=float(np.mean(face_mm > 0)) * measurements.face_mm2,
        measured_fraction=float(np.isfinite(face_mm).mean()),
        thickness_beside_mm=scalp.thickness_beside_mm,
    )


def summarize_part(
    reconstruction: Reconstruction,
    std_mm: np.ndarray,
    part: Part,
    measurements: PartMeasurements,
    mirror_distances_mm: np.ndarray | None,
    label: Label | None,
    scalp: ScalpMap | None,
) -> PartSummary:
    """`std_mm` has a value for each vertex of `reconstruction.surface`."""
    tree = build_kd_tree(reconstruction.surface.vertices)
    lps_to_upright = reconstruction.estimate.registration.lps_to_upright
    side, crosses_midline = find_side(transform_points(lps_to_upright, part.preform.face[0].data))
    gaps_mm, thickness_mm, widest_gap = measurements.gaps_mm, measurements.thickness_mm, None
    if len(gaps_mm):
        widest_gap = _select_extremum(gaps_mm, measurements.wall_points_mm, gaps_mm.argmax())
    return PartSummary(
        volume_mm3=part.mesh.volume,
        surface_mm2=float(part.mesh.triangle_areas.sum()),
        outer_face_mm2=measurements.face_mm2,
        extent_lps_mm=tuple(np.ptp(part.mesh.vertices, axis=0).tolist()),
        min_thickness_mm=measurements.min_thickness_mm,
        min_wall_thickness_mm=measurements.min_wall_thickness_mm,
        thickness=_compute_quantiles(measurements.thickness_mm),
        rim_gap=_compute_quantiles(measurements.gaps_mm),
        rim_step=_compute_quantiles(measurements.steps_mm),
        penetration_mm=measurements.penetration_mm,
        insertion_axis_lps=tuple(part.insertion_axis.tolist()),
        collision_mm=measurements.collision_mm,
        undercut_fraction=part.undercut_fraction,
        undercuts_removed=part.undercuts_removed,
        drainage_hole_count=len(part.drainage_holes),
        screw_hole_count=len(part.screw_holes),
        max_std_mm=float(std_mm[tree.query(part.preform.surface.vertices)[1]].max()),
        mirror_distance=_compute_quantiles(mirror_distances_mm),
        side=side,
        crosses_midline=crosses_midline,
        widest_gap=widest_gap,
        thinnest=_select_extremum(thickness_mm, measurements.face_points_mm, thickness_mm.argmin()),
        edge=_summarize_edge(measurements.edge),
        label=_summarize_label(label) if label else None,
        scalp=_summarize_scalp(scalp, measurements) if scalp else None,
    )


def summarize_reconstruction(
    reconstruction: Reconstruction, std_mm: np.ndarray
) -> ReconstructionSummary:
    bone, estimate, model = reconstruction.bone, reconstruction.estimate, reconstruction.model
    weights = reconstruction.surface.vertex_areas * reconstruction.displacement_weights + 1e-12
    return ReconstructionSummary(
        anatomy_name=estimate.anatomy.name,
        atlas_overlap=estimate.registration.overlap,
        relative_size=estimate.registration.relative_size,
        reference_fits=estimate.reference_fits,
        notes=bone.notes,
        bone_changes=bone.changes,
        dropped_components=tuple(estimate.dropped),
        mean_std_mm=float(np.average(std_mm, weights=weights)),
        max_std_mm=float(std_mm.max()),
        has_removal_region=bone.is_resected,
        has_fill_region=bone.is_restricted,
        solver=reconstruction.sampler.solver,
        flow_path=reconstruction.sampler.flow_path,
        custom_network_names=tuple(sorted(model.custom_networks)),
        device_type=model.device.type,
        torch_version=torch.__version__,
        numpy_version=np.__version__,
    )
