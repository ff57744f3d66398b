"""Reads a custom template from a mesh and a point list, and writes it into a model."""

import logging
from pathlib import Path

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.repair import describe_mesh_defects, repair_mesh
from cranioshape.io.annotated import get_stated_unit
from cranioshape.io.landmarks import read_landmarks, write_landmarks
from cranioshape.io.meshes import read_mesh, write_mesh
from cranioshape.schema.errors import prefix_input_errors
from cranioshape.schema.settings import parse_mm_per_unit
from cranioshape.trace.custom_template import build_custom_template
from cranioshape.trace.template import Template

_log = logging.getLogger("cranioshape")
_MESH_FILE, _LANDMARKS_FILE = "template.vtp", "template.mrk.json"


def read_template(mesh_path: Path, landmarks_path: Path | None) -> Template:
    with prefix_input_errors(mesh_path):
        mesh = read_mesh(mesh_path)
    unit_mm = parse_mm_per_unit(get_stated_unit(mesh) or "mm")
    mesh_mm = mesh.with_vertices(unit_mm * mesh.vertices)
    if description := describe_mesh_defects(repair_mesh(mesh_mm)[1]):
        _log.warning("%s: The template has %s.", mesh_path, description)
    return attach_landmarks(mesh_mm, mesh_path, landmarks_path, unit_mm)


def attach_landmarks(
    mesh_mm: Mesh, mesh_name: object, landmarks_path: Path | None, unit_mm: float = 1.0
) -> Template:
    """Build a template with the landmarks in `landmarks_path`. Errors cite `mesh_name`.

    Args:
        unit_mm: The length of the landmarks' unit.
    """
    with prefix_input_errors(landmarks_path):
        landmarks = read_landmarks(landmarks_path) if landmarks_path else {}
    with prefix_input_errors(mesh_name):
        return build_custom_template(
            mesh_mm, {name: unit_mm * point for name, point in landmarks.items()}
        )


def read_stored_template(directory: Path) -> Template:
    return read_template(directory / _MESH_FILE, directory / _LANDMARKS_FILE)


def write_stored_template(directory: Path, template: Template) -> None:
    write_mesh(directory / _MESH_FILE, template.mesh_mm)
    landmarks_mm = template.interpolate_landmarks(template.mesh_mm.vertices)
    write_landmarks(directory / _LANDMARKS_FILE, landmarks_mm)
