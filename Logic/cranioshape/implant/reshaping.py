"""Applies the design's flattening, temple and points to a finished mesh."""

from dataclasses import replace

import numpy as np

from cranioshape.geometry.mesh import Mesh
from cranioshape.implant.bending import bend_through_points
from cranioshape.implant.host_bone import HostBone
from cranioshape.implant.preform import ImplantPreform
from cranioshape.schema.errors import InputError
from cranioshape.schema.settings import ONLAY, Design


def compute_reshaping_mm(
    preform: ImplantPreform, design: Design, points_mm: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, 3) displacements of the outer face by flattening, and by the temple."""
    flattening_mm = build_up_mm = np.zeros_like(points_mm)
    if design.flatten_mm:
        weights = preform.dome.compute_weights(points_mm)
        flattening_mm = -design.flatten_mm * np.outer(weights, preform.dome.direction)
    if design.temple_mm:
        build_up_mm = design.temple_mm * preform.temple.compute_shifts(points_mm)
    return flattening_mm, build_up_mm


def require_feasible_reshaping(preform: ImplantPreform, design: Design) -> None:
    if (design.flatten_mm or design.temple_mm) and not len(preform.temple_centres_mm):
        raise InputError("flatten_mm and temple_mm apply only to a skull")
    if design.temple_mm and not preform.temple.is_covered:
        raise InputError(f"temple_mm is {design.temple_mm:g}, but no part covers a temple")
    if design.flatten_mm and design.flatten_mm > preform.dome.height_mm:
        raise InputError(
            f"flatten_mm is {design.flatten_mm:g}, but the part rises only "
            f"{np.floor(10 * preform.dome.height_mm) / 10:g} mm above its rim"
        )


def reshape_mesh(mesh: Mesh, preform: ImplantPreform, design: Design, host_bone: HostBone) -> Mesh:
    # An inlay's temple is already part of its solid.
    remaining = design if design.edge == ONLAY else replace(design, temple_mm=0.0)
    shifts_mm = np.add(*compute_reshaping_mm(preform, remaining, mesh.vertices))
    if design.through:
        # The points are moved back by the reshaping, so that the final face passes through them.
        through_mm = np.array(design.through)
        tree, normals = preform.face
        targets_mm = through_mm
        for _ in range(4):
            anchors_mm = tree.data[nearest := tree.query(targets_mm)[1]]
            targets_mm = through_mm - np.add(*compute_reshaping_mm(preform, design, anchors_mm))
        targets_mm -= design.face_offset_mm * normals[nearest]
        mesh = bend_through_points(mesh, preform, host_bone, targets_mm)
    return mesh.with_vertices(mesh.vertices + shifts_mm)
