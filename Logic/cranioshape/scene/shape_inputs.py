"""The TRACE module's inputs: their hashes, and the paths by which jobs refer to nodes."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import slicer

from cranioshape.scene import nodes
from cranioshape.scene.hashing import hash_node, hash_path, hash_setting
from cranioshape.scene.nodes import Node
from cranioshape.schema.shape_requests import SCENE_SCANS_DIRECTORY, SceneScans

SCAN_HASH_ATTRIBUTE = "CranioShape.ScanHash"
"""The hash with which a node was last fitted, which identifies its subject after an edit."""
_NODE_HASH_LENGTH = 16
# What users keep or save beside their scans. DICOM files can have any other suffix.
_IGNORED_SUFFIXES = (
    *(".csv", ".ods", ".tsv", ".txt", ".xls", ".xlsb", ".xlsm", ".xlsx"),
    *(".html", ".jpg", ".json", ".mrb", ".mrml", ".pdf", ".png"),
)


def _sanitize_file_name(name: str) -> str:
    return re.sub(r'[\\/:*?"<>|\x00-\x1f]', "_", name).strip(". ")[:100] or "model"


def get_workspace_directory(name: str, source: object) -> Path:
    """Return a directory under Slicer's scene path. An equal `source` gives the same one."""
    digest = hashlib.sha256(str(source).encode(errors="replace")).hexdigest()[:8]
    return Path(slicer.app.defaultScenePath, "CranioShape", f"{_sanitize_file_name(name)}-{digest}")


def get_scene_scans_directory() -> Path:
    return Path(slicer.app.temporaryPath, SCENE_SCANS_DIRECTORY).absolute()


def assign_scan_paths(scan_nodes: Sequence[Node]) -> dict[Path, Node]:
    """Give each model or volume a path, whose directory is named by the node's content."""
    names = [_sanitize_file_name(node.GetName()) for node in scan_nodes]
    counts, paths = Counter(name.casefold() for name in names), {}
    for number, (name, node) in enumerate(zip(names, scan_nodes, strict=True), 1):
        stem = f"{name}_{number}" if counts[name.casefold()] > 1 else name
        suffix = ".ply" if node.IsA("vtkMRMLModelNode") else ".nrrd"
        content_hash = hash_node(node)[:_NODE_HASH_LENGTH] or "empty"
        paths[get_scene_scans_directory() / content_hash / (stem + suffix)] = node
    return paths


def find_scan_nodes(scan_paths: Iterable[str]) -> dict[Path, Node]:
    """Return the fitted nodes that still have the content from which `scan_paths` were assigned."""
    directory = get_scene_scans_directory()
    paths = [path for path in map(Path, scan_paths) if path.parent.parent == directory]
    nodes_by_hash = {
        hash_node(node)[:_NODE_HASH_LENGTH]: node
        for class_name in (("vtkMRMLModelNode", "vtkMRMLScalarVolumeNode") if paths else ())
        for node in slicer.util.getNodesByClass(class_name)
        if node.GetAttribute(SCAN_HASH_ATTRIBUTE)
    }
    return {path: node for path in paths if (node := nodes_by_hash.get(path.parent.name))}


def read_scan_nodes(nodes_by_path: dict[Path, Node]) -> SceneScans:
    return tuple((path, nodes.get_world_geometry(node, "")) for path, node in nodes_by_path.items())


def hash_scan_directory(directory_text: str) -> str | None:
    """Like `hash_path`, but ignore tables, scenes and results in the directory."""
    if not directory_text or not (directory := Path(directory_text)).is_dir():
        return hash_path(directory_text)
    try:
        return hash_setting(
            [
                (entry.name, hash_path(str(entry)))
                if entry.is_dir()
                else (entry.name, entry.stat().st_size, entry.stat().st_mtime_ns // 10**6)
                for entry in sorted(directory.glob("[!.]*"))
                if entry.suffix.lower() not in _IGNORED_SUFFIXES
                and not any(entry.glob(".cranioshape*"))
            ]
        )
    except OSError:
        return None
