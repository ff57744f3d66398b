"""`cranioshape segment`: from CTs to named segments and printable anatomical models."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

from cranioshape.geometry.volume import Volume
from cranioshape.io.bones import collect_bone_inputs, read_bone_values
from cranioshape.io.files import AnyPath, get_suffix
from cranioshape.io.meshes import write_mesh
from cranioshape.io.segmentation_file import (
    SEGMENTATION_SUFFIX,
    read_named_segments,
    write_segmentation,
)
from cranioshape.io.volumes import VOLUME_SUFFIXES
from cranioshape.jobs.bone_batch import run_batch_item
from cranioshape.runtime.progress import track_progress
from cranioshape.runtime.reader_subprocess import call_in_subprocess, prefetch_files
from cranioshape.schema.checks import CheckResult
from cranioshape.schema.errors import InputError, prefix_input_errors
from cranioshape.schema.results import JobResult
from cranioshape.schema.segment_settings import (
    MODEL_SEGMENTS,
    SEGMENTS,
    SegmentSettings,
    format_model_file_name,
)
from cranioshape.schema.settings import StatedGeometry
from cranioshape.storage.hashing import compute_checksums, derive_case_code, hash_geometry
from cranioshape.storage.output_directory import check_output_directory, open_output_directory
from cranioshape.storage.pages import write_page
from cranioshape.storage.record import Job, Record
from cranioshape.storage.report_document import write_report_json

_log = logging.getLogger("cranioshape")


def segment_scans(
    scans: Iterable[AnyPath],
    out: AnyPath,
    *,
    series: str | None = None,
    threshold_hu: float | None = None,
    spacing_mm: Sequence[float] | float | None = None,
    orientation: str | None = None,
    close_orbits: bool = True,
    corrected: AnyPath | None = None,
    names: bool = False,
) -> JobResult:
    """Segment each CT into `out/NAME/`. A CT that cannot be used does not stop the rest.

    Results there for another CT, or other corrections, move to `out/NAME_earlier_N/`.

    Args:
        scans: DICOM directories or CT volumes.
        series: The one to read, where a DICOM directory has several.
        threshold_hu: The level of the bone's surface, in the CT's own values; adaptive if None.
        spacing_mm, orientation: The voxel size, and the sides towards which the axes point, such
            as "LPS". They replace what the header has or lacks.
        close_orbits: Add the orbital walls that are too thin for the threshold.
        corrected: An edited .seg.nrrd of the only CT, whose segments replace the automatic ones.
        names: Show the input's name and the face in report.html, instead of only a code.

    Raises:
        InputError: A setting is invalid, or cannot apply to `scans`.
    """
    settings = SegmentSettings(threshold_hu, close_orbits, names)
    stated, paths = StatedGeometry(spacing_mm, orientation), collect_bone_inputs(scans)
    if series is not None and all(get_suffix(path) in VOLUME_SUFFIXES for path in paths.values()):
        raise InputError("--series applies only to a DICOM directory, and none was given.")
    corrected_masks: dict[str, Volume] = {}
    if corrected is not None:
        if len(paths) > 1:
            raise InputError("A corrected segmentation suits one CT; give only that.")
        with prefix_input_errors(Path(corrected)):
            corrected_masks = call_in_subprocess(read_named_segments, Path(corrected), SEGMENTS)
    input_paths, result = list(paths.values()), JobResult()
    read_values = prefetch_files(partial(_read_ct, series=series, stated=stated), input_paths[:1])

    def process_scan(path: Path, directory: Path) -> list[CheckResult]:
        check_output_directory(directory, Job.SEGMENT, input_paths, _list_file_names(directory))
        ct = read_values(path)
        return segment_into_directory(ct, directory, settings, input_paths, corrected_masks)

    with track_progress("Segmenting", len(paths), "CT") as set_progress:
        for index, (name, path) in enumerate(paths.items()):
            directory = Path(out) / name
            run_batch_item(result, path, directory, partial(process_scan, path, directory))
            set_progress(index + 1)
    return result


def _read_ct(path: Path, series: str | None, stated: StatedGeometry) -> Volume:
    is_segmentation = get_suffix(path) == SEGMENTATION_SUFFIX
    values = None if is_segmentation else read_bone_values(path, series, None, stated)
    if not isinstance(values, Volume) or values.array_kji.dtype == bool:
        raise InputError("is a label map or a mesh, not a CT")
    return values


def _list_file_names(directory: Path) -> list[str]:
    """The segmentation is first. It has the directory's name, which Slicer gives to its node."""
    model_names = map(format_model_file_name, MODEL_SEGMENTS)
    return [f"{directory.name}{SEGMENTATION_SUFFIX}", *model_names, "report.json", "report.html"]


def segment_into_directory(
    ct: Volume,
    directory: Path,
    settings: SegmentSettings,
    input_paths: Iterable[Path] = (),
    corrected_masks: Mapping[str, Volume] | None = None,
) -> list[CheckResult]:
    """Segment `ct`, write every file, and return the checks.

    Args:
        corrected_masks: By segment name, on any grid. They replace the automatic masks.
    """
    # These need torch, so the first CT is read while they load.
    from cranioshape.reports.colours import SEGMENT_RGBS
    from cranioshape.reports.segmentation import render_segmentation_page
    from cranioshape.segmentation.head import segment_head
    from cranioshape.storage.segment_report import serialize_segmentation

    file_names, inputs = _list_file_names(directory), {"CT": ct, **(corrected_masks or {})}
    record = Record(Job.SEGMENT, {role: hash_geometry(value) for role, value in inputs.items()})
    with open_output_directory(directory, Job.SEGMENT, input_paths, file_names) as output:
        head = segment_head(ct, settings.threshold_hu, settings.close_orbits, corrected_masks)
        for note in head.notes:
            _log.warning("%s: %s", directory.name, note.message)
        staging_directory = output.staging_directory
        write_segmentation(staging_directory / file_names[0], head.masks, SEGMENT_RGBS)
        for name, model in head.models.items():
            write_mesh(staging_directory / format_model_file_name(name), model.mesh)
        code, checksums = derive_case_code(head.ct), compute_checksums(staging_directory)
        document = serialize_segmentation(head, directory.name, code, settings, checksums)
        write_report_json(staging_directory / "report.json", document)
        write_page(staging_directory / "report.html", render_segmentation_page(document, head))
        output.commit(record, None if output.record == record else Path(f"{directory}_earlier"))
    return head.check_results
