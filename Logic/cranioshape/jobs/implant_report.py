"""report.json and report.html of one bone's results, and the scalp maps that they summarize."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future
from datetime import date
from pathlib import Path

from cranioshape.completion.reconstruction import Reconstruction
from cranioshape.completion.samples import SampleSet
from cranioshape.implant.scalp import locate_skin, measure_scalp
from cranioshape.implant.summary import summarize_part, summarize_reconstruction
from cranioshape.implant.symmetry import measure_mirror_distances_mm
from cranioshape.io.meshes import write_mesh
from cranioshape.jobs.implant_stages import EngineeredParts
from cranioshape.reports.implant import (
    DisplayedPart,
    DisplayedResection,
    render_implant_figures,
    render_implant_page,
)
from cranioshape.schema.checks import CheckResult, format_numbered_stem
from cranioshape.schema.guide_report import GapSummary
from cranioshape.schema.implant_report import ImplantReport
from cranioshape.schema.implant_settings import ImplantSettings
from cranioshape.storage.hashing import compute_checksums, derive_case_code
from cranioshape.storage.implant_report import serialize_report
from cranioshape.storage.pages import write_page
from cranioshape.storage.report_document import write_report_json


def _describe_parts(
    reconstruction: Reconstruction, samples: SampleSet, engineered: EngineeredParts
) -> Iterator[DisplayedPart]:
    parts, labels = engineered.parts, engineered.labels or [None] * len(engineered.parts)
    scalps = measure_scalp(locate_skin(reconstruction.bone), parts, engineered.measurements)
    for part, measured, label, scalp in zip(
        parts, engineered.measurements, labels, scalps, strict=True
    ):
        mirror_mm = measure_mirror_distances_mm(
            reconstruction, part.preform, measured.face_points_mm
        )
        summary = summarize_part(
            reconstruction, samples.std_mm, part, measured, mirror_mm, label, scalp
        )
        yield DisplayedPart(part, measured, summary, mirror_mm, label, scalp)


def write_report(
    directory: Path,
    name: str,
    reconstruction: Reconstruction,
    samples: SampleSet,
    engineered: EngineeredParts,
    check_results: list[CheckResult],
    settings: ImplantSettings,
    source_name: str | None,
    pool: Executor,
    writes: Iterable[Future[None]],
    resection: DisplayedResection | None = None,
    gaps: tuple[GapSummary, ...] = (),
) -> None:
    """Write report.json, report.html and, for a CT, scalp.vtp.

    Args:
        writes: The pending writes to `directory`, which are awaited for the checksums.
        gaps: For a mandible, one for each part.
    """
    parts = list(_describe_parts(reconstruction, samples, engineered))
    for index, displayed in enumerate(parts):
        if displayed.scalp:
            path = directory / f"{format_numbered_stem('scalp', index)}.vtp"
            write_mesh(path, displayed.part.mesh, {"skin_mm": displayed.scalp.vertex_mm})
    figures = render_implant_figures(reconstruction, parts, resection, samples, pool)
    for write in writes:
        write.result()
    report = ImplantReport(
        name=name,
        code=settings.label or derive_case_code(reconstruction.bone.ct or reconstruction.bone.mask),
        creation_date=date.today(),
        checksums=compute_checksums(directory),
        reconstruction=summarize_reconstruction(reconstruction, samples.std_mm),
        parts=tuple(displayed.summary for displayed in parts),
        check_results=tuple(check_results),
        settings=settings,
        source_name=source_name,
        resection=resection.summary if resection else None,
        gaps=gaps,
    )
    document = serialize_report(report)
    write_report_json(directory / "report.json", document)
    write_page(directory / "report.html", render_implant_page(document, figures))
