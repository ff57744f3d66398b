"""Regions in Slicer's markups format: a closed curve, one or two cutting planes, or a box."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from scipy.interpolate import CubicSpline

from cranioshape.geometry.mesh import build_orthonormal_frames, normalize_vectors
from cranioshape.geometry.transforms import build_affine, transform_points
from cranioshape.io.files import wrap_read_errors
from cranioshape.io.landmarks import MARKUPS_SUFFIX, get_markup_to_lps, parse_points, write_markups
from cranioshape.schema.errors import InputError
from cranioshape.schema.implant_inputs import Box, ClosedCurve, CuttingPlanes

type MarkupRegion = Box | ClosedCurve | CuttingPlanes
_POINTS_PER_SPLINE_SEGMENT = 10
_SPLINE_TOLERANCE_MM = 0.01


def interpolate_closed_curve(control_points_mm: np.ndarray) -> ClosedCurve:
    """Return the points of Slicer's default spline. The last one repeats the first."""
    count = len(control_points_mm)
    spline = CubicSpline(
        np.arange(count + 1), np.r_[control_points_mm, control_points_mm[:1]], bc_type="periodic"
    )
    return ClosedCurve(spline(np.linspace(0, count, _POINTS_PER_SPLINE_SEGMENT * count + 1)))


def find_control_points_mm(curve: ClosedCurve) -> np.ndarray:
    """Invert `interpolate_closed_curve`. A curve of another type keeps all of its points."""
    points_mm = curve.points_lps_mm
    control_points_mm = points_mm[:-1:_POINTS_PER_SPLINE_SEGMENT]
    spline_mm = interpolate_closed_curve(control_points_mm).points_lps_mm
    if spline_mm.shape == points_mm.shape and np.allclose(
        spline_mm, points_mm, rtol=0, atol=_SPLINE_TOLERANCE_MM
    ):
        return control_points_mm
    return points_mm[:-1] if np.allclose(points_mm[0], points_mm[-1]) else points_mm


def _parse_curve(markup: Mapping[str, Any]) -> ClosedCurve:
    points_mm = np.array([point_mm for _, point_mm in parse_points(markup)])
    if len(points_mm) < 3 or not np.isfinite(points_mm).all():
        raise InputError("the curve needs at least three points")
    return interpolate_closed_curve(points_mm)


def _parse_planes(markups: list[Mapping[str, Any]]) -> CuttingPlanes:
    planes = np.array([
        transform_points(get_markup_to_lps(markup), np.array([markup["center"], markup["normal"]]))
        for markup in markups
    ])  # fmt: skip
    if not all(map(parse_points, markups)) or not np.isfinite(planes).all():
        raise InputError("a plane is not placed")
    return CuttingPlanes(planes)


def _parse_box(markup: Mapping[str, Any]) -> Box:
    if markup.get("insideOut"):
        raise InputError("the box is inside out, which is not supported")
    axes_mm = np.reshape(markup["orientation"], (3, 3)) * markup["size"] / 2
    box_to_lps = get_markup_to_lps(markup) @ build_affine(axes_mm, markup["center"])
    if not np.isfinite(box_to_lps).all() or not np.linalg.det(box_to_lps):
        raise InputError("the box has no volume")
    return Box(np.linalg.inv(box_to_lps))


def read_markup_region(path: Path) -> MarkupRegion:
    with wrap_read_errors(path, "markups file", (MARKUPS_SUFFIX,)):
        markups = json.loads(path.read_bytes())["markups"]
        match types := [markup["type"] for markup in markups]:
            case ["ClosedCurve"]:
                return _parse_curve(markups[0])
            case ["Plane"] | ["Plane", "Plane"]:
                return _parse_planes(markups)
            case ["ROI"]:
                return _parse_box(markups[0])
        raise InputError(
            f"holds {', '.join(types) or 'no markup'}, but a region is one ClosedCurve, one ROI, "
            "or one or two Planes"
        )


def _create_markup(markup_type: str, points_mm: np.ndarray, **values: np.ndarray) -> dict[str, Any]:
    return {
        "type": markup_type,
        **{key: value.ravel().tolist() for key, value in values.items()},
        "controlPoints": [
            {"position": point_mm, "positionStatus": "defined"} for point_mm in points_mm.tolist()
        ],
    }


def _serialize_plane(centre_mm: np.ndarray, normal: np.ndarray) -> dict[str, Any]:
    normal = normalize_vectors(normal)
    base_to_lps = build_affine(build_orthonormal_frames(normal).T, centre_mm)
    return {"planeType": "pointNormal"} | _create_markup(
        "Plane", centre_mm[None], center=centre_mm, normal=normal, baseToNode=base_to_lps
    )


def _serialize_box(box: Box) -> dict[str, Any]:
    box_to_lps = np.linalg.inv(box.lps_to_box)
    axes_mm, centre_mm = box_to_lps[:3, :3], box_to_lps[:3, 3]
    half_size_mm = np.linalg.norm(axes_mm, axis=0)
    return {"roiType": "Box"} | _create_markup(
        "ROI",
        centre_mm[None],
        center=centre_mm,
        orientation=axes_mm / half_size_mm,
        size=2 * half_size_mm,
    )


def write_markup_region(path: Path, region: MarkupRegion) -> None:
    match region:
        case ClosedCurve():
            markups = [_create_markup("ClosedCurve", find_control_points_mm(region))]
        case CuttingPlanes():
            markups = [_serialize_plane(*plane) for plane in region.origins_and_normals]
        case Box():
            markups = [_serialize_box(region)]
    write_markups(path, markups)
