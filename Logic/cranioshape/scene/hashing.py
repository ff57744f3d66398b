"""Content hashes of a module's inputs. They survive saving and opening a scene."""

import base64
import json
from collections.abc import Callable, Hashable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import slicer
import vtk
from numpy.typing import ArrayLike

from cranioshape.geometry.transforms import build_affine, transform_points
from cranioshape.geometry.volume import Volume
from cranioshape.geometry.vtk_bridge import from_image
from cranioshape.scene import nodes
from cranioshape.scene.nodes import Node
from cranioshape.storage.hashing import hash_file, hash_values

_MAX_CACHED_HASH_COUNT = 4096
# A transform that is not linear is compared at these points, in units of the node's bounds.
_PROBE_POINTS = np.random.default_rng(0).random((500, 3))
_SEGMENT_ATTRIBUTE = "CranioShape.hashes.{segment_id}"
_RESAMPLED_VOLUME_TOLERANCE = 0.15

_content_hashes: dict[Hashable, str] = {}
"""By VTK modification times, which are unique among all objects of a process."""


def clear_hash_cache() -> None:
    """Make the next hashes read all content, which a script may edit without `Modified()`."""
    _content_hashes.clear()
    _hash_file_version.cache_clear()


def _get_cached_hash(key: Hashable, compute_hash: Callable[[], str]) -> str:
    if key not in _content_hashes:
        if len(_content_hashes) >= _MAX_CACHED_HASH_COUNT:
            _content_hashes.clear()
        _content_hashes[key] = compute_hash()
    return _content_hashes[key]


def _quantize(values: ArrayLike) -> np.ndarray:
    """Round to 0.001. The offset keeps decimal and binary fractions off the rounding boundaries."""
    return np.floor(1e3 * np.asarray(values, float) + 0.381966).astype(np.int64)


def _hash_volume(volume: Volume) -> str:
    array_kji, ijk_to_mm = volume.array_kji, volume.ijk_to_mm
    # Slicer reverses the slices of a left-handed volume when it loads one.
    if np.linalg.det(ijk_to_mm) < 0:
        array_kji = array_kji[::-1]
        ijk_to_mm = ijk_to_mm @ build_affine(np.diag([1, 1, -1]), (0, 0, len(array_kji) - 1))
    return hash_values(array_kji, _quantize(100 * ijk_to_mm[:, :3]), _quantize(ijk_to_mm[:, 3]))


def _hash_point_set(point_set: Node) -> str:
    if point_set is None or not point_set.GetNumberOfPoints():
        return ""
    return _get_cached_hash(
        # Not the mesh's own time, which changes whenever another point array is displayed.
        (point_set.GetPoints().GetMTime(), point_set.GetNumberOfCells()),
        lambda: hash_values(
            _quantize(np.asarray(point_set.points, np.float32)), str(point_set.GetNumberOfCells())
        ),
    )


def _hash_segment_mask(node: Node, segment_id: str, mask: Volume) -> str:
    """Return the hash that `mask` had before any resampling.

    Saving a scene resamples the segments of a node to one lattice, whereas an edit keeps the
    lattice. So an attribute of `node` stores the last version, and the resampled ones' hashes.
    """
    attribute, exact_hash = _SEGMENT_ATTRIBUTE.format(segment_id=segment_id), _hash_volume(mask)
    last = json.loads(base64.b64decode(node.GetAttribute(attribute) or "") or "{}")
    axes_mm, points_mm = mask.ijk_to_mm[:3, :3], mask.get_foreground_points_mm(100_000)
    offset = _quantize(np.linalg.solve(axes_mm, mask.ijk_to_mm[:3, 3])) % 1000
    version: dict[str, Any] = {
        "lattice": hash_values(_quantize(axes_mm), offset),
        "spacing_mm": float(mask.grid.spacing_kji_mm.max()),
        "volume_mm3": float(mask.foreground_mm3),
        "centre_mm": points_mm.mean(0).tolist(),
        "aliases": last.get("aliases", {}),
    }
    if last and last["lattice"] != version["lattice"]:
        shift_mm = np.linalg.norm(np.subtract(version["centre_mm"], last["centre_mm"]))
        volume_change = abs(version["volume_mm3"] / last["volume_mm3"] - 1)
        max_shift_mm = max(version["spacing_mm"], last["spacing_mm"])
        if shift_mm < max_shift_mm and volume_change < _RESAMPLED_VOLUME_TOLERANCE:
            version["aliases"].setdefault(exact_hash, last["hash"])
    version["hash"] = version["aliases"].get(exact_hash, exact_hash)
    # Scenes do not escape every character of an attribute.
    node.SetAttribute(attribute, base64.b64encode(json.dumps(version).encode()).decode())
    return version["hash"]


def _hash_segment(node: Node, segment_id: str) -> str:
    segment = node.GetSegmentation().GetSegment(segment_id)
    if segment is None:
        return ""
    if (image := segment.GetRepresentation("Binary labelmap")) is None:
        return _hash_point_set(segment.GetRepresentation("Closed surface"))

    def compute_hash() -> str:
        mask = nodes.get_segment_mask(node, segment_id)
        return _hash_segment_mask(node, segment_id, mask) if mask else ""

    return _get_cached_hash((image.GetMTime(), segment.GetLabelValue()), compute_hash)


def _hash_volume_node(node: Node) -> str:
    image, matrix = node.GetImageData(), vtk.vtkMatrix4x4()
    if image is None or image.GetNumberOfScalarComponents() != 1 or not image.GetNumberOfPoints():
        return ""
    node.GetIJKToRASMatrix(matrix)
    ijk_to_ras = slicer.util.arrayFromVTKMatrix(matrix)
    return _get_cached_hash(
        (image.GetMTime(), ijk_to_ras.tobytes()),
        lambda: _hash_volume(Volume(from_image(image), ijk_to_ras)),
    )


def _hash_markups(node: Node) -> str:
    """Hash the geometry in world coordinates."""
    values: list[ArrayLike] = [point_mm for _, point_mm in nodes.get_control_points(node)]
    if node.IsA("vtkMRMLMarkupsROINode"):
        values = [node.GetSize(), slicer.util.arrayFromVTKMatrix(node.GetObjectToWorldMatrix())]
    elif node.IsA("vtkMRMLMarkupsPlaneNode"):
        values = [node.GetCenterWorld(), node.GetNormalWorld()]
    elif node.IsA("vtkMRMLMarkupsCurveNode"):
        values.append(node.GetCurveType())
    elif node.IsA("vtkMRMLMarkupsFiducialNode") and values:
        labels = [label for label, _ in nodes.get_control_points(node)]
        return hash_values(hash_setting(labels), _quantize(np.array(values)))
    return hash_values(*map(_quantize, values)) if values else ""


def _hash_parent_transform(node: Node) -> str:
    parent = node.GetParentTransformNode()
    if parent is None or parent.IsTransformToWorldLinear():
        to_world = slicer.util.arrayFromTransformMatrix(parent, True) if parent else np.eye(4)
        return hash_values(_quantize(transform_points(to_world, 100 * np.eye(4, 3))))
    bounds, transform = np.zeros(6), vtk.vtkGeneralTransform()
    node.GetBounds(bounds)
    parent.GetTransformToWorld(transform)
    points_mm = bounds[::2] + _PROBE_POINTS * (bounds[1::2] - bounds[::2])
    return _get_cached_hash(
        (parent.GetTransformToWorldMTime(), points_mm[:2].tobytes()),
        lambda: hash_values(_quantize([transform.TransformPoint(point) for point in points_mm])),
    )


def hash_node(node: Node | None, segment_id: str = "") -> str:
    """Hash a model, volume, segment or markup, with its parent transforms but not its name.

    Returns:
        An empty string for None, and for a node without content.
    """
    if node is None:
        return ""
    if node.IsA("vtkMRMLMarkupsNode"):
        return _hash_markups(node)
    if node.IsA("vtkMRMLModelNode"):
        content_hash = _hash_point_set(node.GetMesh())
    elif node.IsA("vtkMRMLSegmentationNode"):
        content_hash = _hash_segment(node, segment_id)
    else:
        content_hash = _hash_volume_node(node)
    return content_hash and hash_values(content_hash, _hash_parent_transform(node))


def hash_setting(*values: object) -> str:
    """Hash JSON values. Equal numbers have one hash, whether a widget gave an int or a float."""
    return hash_values(json.dumps(json.loads(json.dumps(values), parse_int=float)))


@lru_cache(_MAX_CACHED_HASH_COUNT)
def _hash_file_version(path: Path, *_version: int) -> str:
    return hash_file(path)


def hash_path(path_text: str) -> str | None:
    """Hash a file's content, or the names, sizes and modification times of a directory's files.

    Returns:
        An empty string for an empty `path_text`. None, which counts as unchanged, if the path does
        not exist, as in a scene from another computer.
    """
    if not path_text:
        return ""
    path = Path(path_text)
    try:
        if not path.is_dir():
            return _hash_file_version(path, path.stat().st_size, path.stat().st_mtime_ns)
        file_paths = sorted(entry for entry in path.rglob("[!.]*") if entry.is_file())
        versions = [
            (entry.relative_to(path).as_posix(), entry.stat().st_size, int(entry.stat().st_mtime))
            for entry in file_paths
        ]
    except OSError:
        return None
    return hash_setting(versions)
