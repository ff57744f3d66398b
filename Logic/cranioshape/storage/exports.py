"""Writes a shape model and its subjects in the formats of other tools."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from cranioshape.io.landmarks import write_landmarks
from cranioshape.io.meshes import read_mesh, write_mesh
from cranioshape.reports.tables import assign_report_codes
from cranioshape.schema.errors import prefix_input_errors
from cranioshape.shape_model.pca import PcaModel
from cranioshape.shape_model.scan_result import ScanResult
from cranioshape.shape_model.study import Study
from cranioshape.storage.coordinates import format_points, write_coordinates
from cranioshape.trace.fit import Fit

_MAX_MODE_COUNT, _MODE_SCORES = 10, (-2, 2)
_log = logging.getLogger("cranioshape")


def _format_numbers(values: np.ndarray) -> str:
    return " ".join(f"{value:.12g}" for value in values.ravel())


def _write_itk_transform(path: Path, scan_to_model: np.ndarray) -> None:
    # Not with SimpleITK, which `model` would have to import for these three lines.
    # ITK stores the direction of resampling; Slicer inverts it again to move the scan.
    inverse = np.linalg.inv(scan_to_model)
    path.write_text(
        "#Insight Transform File V1.0\n#Transform 0\nTransform: AffineTransform_double_3_3\n"
        f"Parameters: {_format_numbers(inverse[:3, :3])} {_format_numbers(inverse[:3, 3])}\n"
        "FixedParameters: 0 0 0\n"
    )


def _write_statismo(path: Path, model: PcaModel) -> None:
    try:
        import h5py
    except ModuleNotFoundError:
        _log.warning(
            "exports/%s was not written, because h5py is not installed. h5py has no build for "
            "Python 3.15; to get the file, run `cranioshape rebuild` on Python 3.12 to 3.14.",
            path.name,
        )
        return
    with h5py.File(path, "w") as file:
        file["model/mean"] = model.mean_mm.ravel().astype(np.float32)
        basis = model.modes.reshape(len(model.modes), -1).T
        dataset = file.create_dataset("model/pcaBasis", basis.shape, np.float32)
        for rows in (slice(start, start + 1024) for start in range(0, len(basis), 1024)):
            dataset[rows] = basis[rows]  # h5py copies what it writes
        file["model/pcaVariance"] = (model.std_mm**2).astype(np.float32)
        file["model/noiseVariance"] = np.zeros(1, np.float32)
        file["representer/points"] = model.mean_mm.T.astype(np.float32)
        file["representer/cells"] = model.triangles.T.astype(np.int32)  # Scalismo refuses uint32
        # Statismo and Scalismo read fixed-length strings only.
        file["representer"].attrs["name"] = np.bytes_("itkStandardMeshRepresenter")
        file["representer"].attrs["version"] = np.bytes_("0.1")
        file["representer"].attrs["datasetType"] = np.bytes_("POLYGON_MESH")
        file["modelinfo/build-time"] = np.bytes_("unknown")
        file["modelinfo/scores"] = model.scores.T.astype(np.float32)
        file["version/majorVersion"], file["version/minorVersion"] = np.int32(0), np.int32(9)


def _write_model_exports(directory: Path, model: PcaModel) -> None:
    write_mesh(directory / "mean.ply", model.mean_shape_mm)
    for mode_index in range(min(_MAX_MODE_COUNT, len(model.std_mm))):
        for score in _MODE_SCORES:
            shape_mm = model.head_mm(np.r_[np.zeros(mode_index), score])
            write_mesh(directory / f"mode_{mode_index + 1:02}_{score:+}sd.ply", shape_mm)
    if len(model.std_mm):
        _write_statismo(directory / "statismo.h5", model)


def _write_shapeworks_project(path: Path, names: Sequence[str], groups: Mapping[str, str]) -> None:
    entries = [
        {
            "name": name,
            "shape_1": f"../../aligned/{name}.ply",
            "groomed_1": f"../../aligned/{name}.ply",
            "alignment_1": _format_numbers(np.eye(4)),
            "procrustes_1": _format_numbers(np.eye(4)),
            "local_particles_1": f"{name}_local.particles",
            "world_particles_1": f"{name}_world.particles",
        }
        | ({"group_group": groups.get(name, "none")} if groups else {})
        for name in names
    ]
    path.write_text(json.dumps({"data": entries}, indent=1))


def _get_aligned_path(directory: Path, name: str) -> Path:
    return directory / "aligned" / f"{name}.ply"


def read_aligned_shape(directory: Path, name: str) -> np.ndarray:
    """Return the (V, 3) vertices of the subject `name`, in the model's frame."""
    with prefix_input_errors(path := _get_aligned_path(directory, name)):
        return read_mesh(path).vertices


def write_exports(
    directory: Path,
    study: Study,
    model: PcaModel,
    scans: Sequence[ScanResult],
    fits: Mapping[str, Fit],
    groups: Mapping[str, str],
) -> None:
    """Write `aligned/`, `particles/` and `exports/`, for those of `scans` that are aligned."""
    exports = directory / "exports"
    for name in ("aligned", "particles"):
        (directory / name).mkdir()
    for name in ("transforms", "slicermorph", "shapeworks"):
        (exports / name).mkdir(parents=True)
    _write_model_exports(exports, model)

    particles_mm = {}
    for scan in scans:
        name, alignment, summary = scan.name, scan.alignment, scan.analysis.summary
        if not alignment or not summary:
            continue
        fit = fits[name]
        aligned_mm = study.region_mesh_mm.with_vertices(alignment.transform_fit(fit))
        true_size_mm = alignment.restore_size(summary).transform_fit(fit)
        particles_mm[name] = true_size_mm[study.particle_indices].astype(np.float32)
        particles_text = format_points(aligned_mm.vertices[study.particle_indices])
        write_mesh(_get_aligned_path(directory, name), aligned_mm)
        _write_itk_transform(exports / "transforms" / f"{name}.tfm", alignment.scan_to_model)
        # ShapeWorks distinguishes its two kinds of particles by these suffixes.
        for path in (
            directory / "particles" / f"{name}.particles",
            exports / "shapeworks" / f"{name}_local.particles",
            exports / "shapeworks" / f"{name}_world.particles",
        ):
            path.write_text(particles_text)
        # SlicerMorph takes sizes from the landmarks, so they need a known unit.
        if summary.landmarks and summary.unit.is_known:
            landmarks_mm = alignment.transform_landmarks(summary)
            write_landmarks(exports / "slicermorph" / f"{name}.mrk.json", landmarks_mm)
    _write_shapeworks_project(exports / "shapeworks/project.swproj", list(particles_mm), groups)
    write_coordinates(exports, particles_mm, assign_report_codes(scans))
