"""The sentences in which the ImplantCompletion module's panel reports each result."""

from collections.abc import Iterable, Iterator

import numpy as np

from cranioshape.schema import implant_requests as requests
from cranioshape.schema.checks import CheckResult, select_failed
from cranioshape.schema.guide_report import GapSummary


def describe_failed_checks(check_results: list[CheckResult]) -> tuple[str, ...]:
    return tuple(result.description for result in select_failed(check_results))


def summarize_checks(subject: str, check_results: list[CheckResult]) -> str:
    if failed := describe_failed_checks(check_results):
        return f"{subject} FAILED: {'; '.join(failed)}."
    return f"{subject} passed all checks."


def _format_values(values: Iterable[float]) -> str:
    return ", ".join(f"{value:.1f}" for value in values)


def summarize_estimate(bone_name: str, estimate: requests.EstimateResult) -> str:
    noun = "defect" if estimate.defect_count == 1 else "defects"
    sentences = [
        f"{bone_name}: {estimate.defect_count} {estimate.anatomy_name} {noun}, "
        f"{estimate.surface.volume / 1000:.1f} cm³."
    ]
    if estimate.has_metal:
        sentences.append("Metal was found, and left out.")
    sentences += [note.message for note in estimate.notes]
    return " ".join([*sentences, summarize_checks("The estimate", estimate.check_results)])


def _describe_gap(subject: str, gap: GapSummary) -> str:
    sections = " and ".join(
        f"{section.height_mm:.0f} by {section.width_mm:.0f} mm" for section in gap.sections
    )
    faces = f", cut at {sections}" if sections else ""
    return f"{subject} replaces {gap.length_mm:.0f} mm of bone{faces}."


def _describe_parts(parts: requests.PartsResult) -> Iterator[str]:
    yield (
        f"{parts.mesh.volume / 1000:.1f} cm³, {parts.min_thickness_mm:.1f} mm at its thinnest, "
        f"{parts.median_thickness_mm:.1f} mm in the median."
    )
    for number, gap in enumerate(parts.gaps, 1):
        yield _describe_gap(f"Part {number}" if len(parts.gaps) > 1 else "It", gap)
    if parts.max_gap_mm is not None:
        yield f"Gap at most {parts.max_gap_mm:.1f} mm."
    if parts.max_mirror_distance_mm is None:
        yield "No healthy side to mirror."
    else:
        yield f"At most {parts.max_mirror_distance_mm:.1f} mm from the mirror image."
    if "skin_mm" in parts.maps_mm:
        height_mm = np.nanmax(parts.maps_mm["skin_mm"])
        extent = "Up to {:.1f} mm beyond" if height_mm > 0 else "At least {:.1f} mm under"
        yield f"{extent.format(abs(height_mm))} today's skin."
    if parts.screw_bone_mm:
        yield f"Bone at the screws: {_format_values(parts.screw_bone_mm)} mm."


def summarize_parts(parts: requests.PartsResult) -> str:
    return " ".join([*_describe_parts(parts), summarize_checks("The part", parts.check_results)])


def summarize_guides(result: requests.GuidesResult) -> str:
    summary = result.summary
    sentences = [
        f"The cuts remove {summary.removed_mm3 / 1000:.1f} cm³, up to "
        f"{summary.max_excess_mm:.1f} mm beyond the region."
    ]
    sentences += [
        f"Guide {number} needs {guide.max_depth_mm:.0f} mm of blade; bone at its holes: "
        f"{_format_values(guide.hole_bone_mm)} mm."
        for number, guide in enumerate(summary.guides, 1)
    ]
    return " ".join([*sentences, summarize_checks("The plan", result.check_results)])
