"""The Slicer module's requests for parts, guides and exports, on the session's estimate."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from cranioshape.completion.surfaces import extract_component_surfaces
from cranioshape.geometry.mesh import Mesh, concatenate_meshes
from cranioshape.implant.guides.kit import build_guide_kit
from cranioshape.implant.mandible_plan import plan_mandible
from cranioshape.implant.maps import compute_part_maps_mm
from cranioshape.implant.scalp import measure_scalp
from cranioshape.implant.symmetry import measure_mirror_distances_mm
from cranioshape.io.atomic import write_atomically
from cranioshape.io.files import get_suffix
from cranioshape.io.meshes import write_mesh
from cranioshape.jobs.implant import EXPECTED_FILES
from cranioshape.jobs.implant_outputs import write_results
from cranioshape.jobs.implant_session import get_session
from cranioshape.jobs.implant_stages import (
    build_plain_parts,
    engineer_parts,
)
from cranioshape.runtime.progress import track_progress
from cranioshape.schema import implant_requests as requests
from cranioshape.schema.checks import format_numbered_stem
from cranioshape.schema.errors import InputError, OutputError
from cranioshape.storage.hashing import hash_geometry
from cranioshape.storage.implant_plan import write_plan
from cranioshape.storage.implant_record import EDITED_ROLE
from cranioshape.storage.output_directory import open_output_directory
from cranioshape.storage.record import Job, Record


def _sort_by_volume(meshes: list[Mesh]) -> list[Mesh]:
    return sorted(meshes, key=lambda mesh: -mesh.volume)


def select_source(request: requests.SelectSource) -> None:
    session, source = get_session(), request.source
    if isinstance(source, Mesh):
        surfaces, edited_segment_hash = source.split_components(), None
    else:
        surfaces, edited_segment_hash = extract_component_surfaces(source), hash_geometry(source)
    if not surfaces:
        raise InputError("The implant's segment is empty.")
    session.source_surfaces, session.shaped_source = _sort_by_volume(surfaces), None
    session.edited_segment_hash = edited_segment_hash


def _find_max_magnitude(arrays: Iterable[np.ndarray | None]) -> float | None:
    magnitudes = [np.abs(array).max() for array in arrays if array is not None and len(array)]
    return float(max(magnitudes)) if magnitudes else None


def build_parts(request: requests.BuildParts) -> requests.PartsResult:
    session = get_session()
    source = session.shape_source(request.design)
    engineered = session.runner.run_stage(
        lambda device: engineer_parts(
            session.move_reconstruction(device), source.preforms, request.design, request.label
        )
    )
    session.screws_mm = engineered.screws_mm
    first_part, measurements = engineered.parts[0], engineered.measurements
    meshes = [part.mesh for part in engineered.parts]
    mirror_distances_mm = [
        measure_mirror_distances_mm(session.reconstruction, part.preform, measured.face_points_mm)
        for part, measured in zip(engineered.parts, measurements, strict=True)
    ]
    maps_mm = list(map(compute_part_maps_mm, meshes, measurements, mirror_distances_mm))
    if any(scalps := measure_scalp(session.skin, engineered.parts, measurements)):
        for maps, mesh, scalp in zip(maps_mm, meshes, scalps, strict=True):
            maps["skin_mm"] = scalp.vertex_mm if scalp else np.full(len(mesh.vertices), np.nan)
    thickness_mm = np.concatenate([measured.thickness_mm for measured in measurements])
    return requests.PartsResult(
        mesh=concatenate_meshes(meshes),
        maps_mm={name: np.concatenate([maps[name] for maps in maps_mm]) for name in maps_mm[0]},
        min_thickness_mm=min(measured.min_thickness_mm for measured in measurements),
        median_thickness_mm=float(np.median(thickness_mm)),
        max_gap_mm=_find_max_magnitude(measured.gaps_mm for measured in measurements),
        max_mirror_distance_mm=_find_max_magnitude(mirror_distances_mm),
        face_centre_mm=first_part.preform.face[0].data.mean(0),
        screw_bone_mm=[
            screw.bone_thickness_mm for measured in measurements for screw in measured.edge.screws
        ],
        gaps=source.gaps,
        insertion_axis=first_part.insertion_axis,
        check_results=engineered.check_results,
    )


def restore_mandible(request: requests.RestoreMandible) -> Mesh:
    session = get_session()
    if session.reconstruction.estimate.anatomy.has_cranial_cavity:
        raise InputError("This bone is a skull, so it has no restored mandible.")
    preforms = session.shape_source(request.design).preforms
    return plan_mandible(
        session.reconstruction, build_plain_parts(preforms, request.design)
    ).restored


def build_guides(request: requests.BuildGuides) -> requests.GuidesResult:
    session = get_session()
    assert session.saw_plan, "The estimate must have been generated with a guide."
    with track_progress("Cutting guides", 1, "stage"):
        kit = build_guide_kit(
            session.saw_plan, session.reconstruction, request.settings, session.screws_mm
        )
    return requests.GuidesResult(kit.meshes, kit.resected_pieces, kit.summary, kit.check_results)


def export_results(request: requests.ExportResults) -> Path:
    session, directory = get_session(), request.output_directory
    settings = replace(
        request.settings,
        threshold_hu=session.settings.threshold_hu,
        margin_mm=session.settings.margin_mm,
        resampling_count=session.settings.resampling_count,
    )
    hashes = dict(session.record.inputs)
    input_paths = request.input_paths
    with open_output_directory(directory, Job.IMPLANT, input_paths, EXPECTED_FILES) as output:
        # The command archives such results beside their directory, but here the user chose only it.
        earlier_hashes = dict((output.record or session.record).inputs)
        earlier_hashes.pop(EDITED_ROLE, None)
        if earlier_hashes != hashes:
            raise OutputError(
                f"{directory}: holds an implant that is not recorded as made from this bone, with "
                "these regions and this reference; choose another output directory"
            )
        session.runner.run_stage(
            lambda device: write_results(
                output.staging_directory,
                directory.name,
                session.move_reconstruction(device),
                session.shape_source(settings.design).preforms,
                settings,
                request.source_name,
                session.saw_plan,
            )
        )
        write_plan(output.staging_directory, session.regions, settings)
        if session.edited_segment_hash:
            hashes[EDITED_ROLE] = session.edited_segment_hash
        output.commit(Record(Job.IMPLANT, hashes))
    return directory / "report.html"


def export_parts(request: requests.ExportParts) -> list[Path]:
    meshes = _sort_by_volume(request.mesh.split_components())
    has_suffix = get_suffix(request.path) in (".stl", ".3mf")
    first_path = request.path if has_suffix else Path(f"{request.path}.stl")
    paths = [
        first_path.with_stem(format_numbered_stem(first_path.stem, index))
        for index in range(len(meshes))
    ]
    # The user has agreed to replace the file that they named, and no other.
    if existing := [path for path in paths if path != request.path and path.exists()]:
        raise OutputError(f"{existing[0]}: is in the way; choose another name")
    for path, mesh in zip(paths, meshes, strict=True):
        with write_atomically(path) as temporary_path:
            write_mesh(temporary_path, mesh)
    return paths
