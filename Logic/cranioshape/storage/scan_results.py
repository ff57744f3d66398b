"""Writes the results that `model`, `rebuild` and `score` give for each scan."""

import html
from pathlib import Path

from cranioshape.geometry.mesh import compute_norms
from cranioshape.io.landmarks import write_landmarks
from cranioshape.io.meshes import write_mesh
from cranioshape.shape_model.scan_result import ScanResult
from cranioshape.trace.fit import Fit
from cranioshape.trace.template import Template


def write_overlays(directory: Path, scan: ScanResult, fit: Fit, template: Template) -> None:
    """Write the fitted mesh, its maps and its landmarks, all in the scan's coordinates."""
    assert scan.analysis.summary, "only a fitted scan has overlays"
    mesh, landmarks = fit.to_mesh(template), scan.analysis.summary.landmarks
    for subdirectory in ("fitted", "maps", "landmarks"):
        (directory / subdirectory).mkdir(exist_ok=True)
    write_mesh(directory / "fitted" / f"{scan.name}.ply", mesh)
    # A severity map is named after a user's group, and VTK writes names into its XML unescaped.
    maps = {
        html.escape("".join(filter(str.isprintable, name))): values
        for name, values in scan.build_vertex_maps(fit).items()
    }
    write_mesh(directory / "maps" / f"{scan.name}.vtp", mesh, maps)
    if landmarks:
        descriptions = {
            name: "inferred"
            for name, point in landmarks.items()
            if not fit.observed_mask[compute_norms(mesh.vertices - point).argmin()]
        }
        write_landmarks(directory / "landmarks" / f"{scan.name}.mrk.json", landmarks, descriptions)
