"""Checks of a CT's bones, and of the anatomical models that are made from them."""

from collections.abc import Iterator, Mapping

from cranioshape.schema.bone_annotations import ChangeCode
from cranioshape.schema.checks import (
    CheckCode,
    CheckResult,
    evaluate_check,
    require_at_least,
    require_at_most,
)
from cranioshape.schema.segment_settings import MANDIBLE_SEGMENT, SKULL_SEGMENT
from cranioshape.segmentation.bone import Bone
from cranioshape.segmentation.findings import Findings
from cranioshape.segmentation.models import PrintableModel

_MAX_SLICE_SPACING_MM = 2.6
# Both rami, down to the teeth, have less.
_MAX_UNRECOGNISED_MANDIBLE_MM3 = 25_000.0


def check_vault_findings(findings: Findings) -> Iterator[CheckResult]:
    yield evaluate_check(
        CheckCode.NO_POSSIBLE_DEFECT,
        require_at_most("possible_defect_count", len(findings.possible_defects), 0),
    )
    yield evaluate_check(
        CheckCode.CRADLE_SEPARATED,
        require_at_most("exposed_voxel_count", len(findings.exposed_mm), 0),
    )


def check_head(
    spacing_mm: float, automatic_bones: Mapping[str, Bone], models: Mapping[str, PrintableModel]
) -> list[CheckResult]:
    """Check the scan, its bones and their models.

    Args:
        spacing_mm: The scan's coarsest.
        automatic_bones: Those that the user has not corrected, by segment name.
    """
    closed_count = sum(model.mesh.is_closed and model.mesh.volume > 0 for model in models.values())
    results = [
        evaluate_check(
            CheckCode.MODELS_CLOSED, require_at_least("closed_count", closed_count, len(models))
        ),
        evaluate_check(
            CheckCode.MODEL_SLICES_THIN,
            require_at_most("spacing_mm", spacing_mm, _MAX_SLICE_SPACING_MM),
        ),
    ]
    if skull := automatic_bones.get(SKULL_SEGMENT):
        results += check_vault_findings(skull.findings)
        if MANDIBLE_SEGMENT not in models:
            volume_mm3 = sum(
                change.volume_mm3 for change in skull.changes if change.code is ChangeCode.MANDIBLE
            )
            criterion = require_at_most(
                "unrecognised_mm3", volume_mm3, _MAX_UNRECOGNISED_MANDIBLE_MM3
            )
            results.append(evaluate_check(CheckCode.MANDIBLE_RECOGNISED, criterion))
    return results
