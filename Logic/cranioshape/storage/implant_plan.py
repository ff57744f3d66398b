"""The markups of an exported implant, from which the command can make it again."""

from pathlib import Path

import numpy as np

from cranioshape.io.landmarks import MARKUPS_SUFFIX, write_landmarks
from cranioshape.io.region_markups import write_markup_region
from cranioshape.schema.implant_inputs import Box, ClosedCurve, CuttingPlanes, Region
from cranioshape.schema.implant_settings import ImplantSettings


def write_plan(
    directory: Path, regions: dict[str, Region | None], settings: ImplantSettings
) -> None:
    """Write `plan/OPTION.mrk.json` for each markup. `regions` is by the names of the options."""

    def create_path(option: str) -> Path:
        (directory / "plan").mkdir(exist_ok=True)
        return directory / f"plan/{option}{MARKUPS_SUFFIX}"

    for option, region in regions.items():
        if isinstance(region, Box | ClosedCurve | CuttingPlanes):
            write_markup_region(create_path(option), region)
    design = settings.design
    point_lists = {"holes": design.holes, "tabs": design.tabs, "through": design.through}
    point_lists["guide-holes"] = settings.guide.holes if settings.guide else ()
    for option, points_mm in point_lists.items():
        if points_mm:
            labelled = {str(number): np.array(point) for number, point in enumerate(points_mm, 1)}
            write_landmarks(create_path(option), labelled)
