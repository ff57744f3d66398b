"""The options of `cranioshape implant`."""

import argparse
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from cranioshape.cli.arguments import (
    Commands,
    add_command,
    add_ct_options,
    add_device_option,
    add_output_option,
    build_integer_parser,
    parse_unit,
    validate_argument,
)
from cranioshape.schema.errors import InputError
from cranioshape.schema.guide_settings import GUIDE_OPTION_FIELDS, GuideSettings
from cranioshape.schema.settings import (
    ANATOMY_NAMES,
    BEVEL,
    DEFAULT_ONLAY_THICKNESS_MM,
    DEFAULT_OVERLAPS_MM,
    DEFAULT_SAMPLES,
    DEFAULT_STEPS,
    EDGE_STYLES,
    ONLAY,
    Design,
)
from cranioshape.schema.sign_off import MATERIALS, validate_label

type _Group = argparse._ArgumentGroup


def _read_point_list(text: str) -> list[Any]:
    from cranioshape.io.landmarks import read_points

    try:
        if points := [point for _, point in read_points(Path(text))]:
            return points
        raise InputError("holds no placed point")
    except InputError as error:
        raise argparse.ArgumentTypeError(f"{text}: {error}") from error


def add_implant_command(commands: Commands) -> None:
    command = add_command(commands, "implant", "make an implant for a defective skull or mandible")
    description = "a DICOM folder, CT volume, label map, segmentation or mesh, or a folder of them"
    command.add_argument("bones", nargs="+", type=Path, metavar="BONE", help=description)
    add_output_option(command)
    add_device_option(command)

    add = command.add_argument_group("the bone").add_argument
    add("--anatomy", choices=ANATOMY_NAMES, help="default: recognised from the bone")
    add("--segment", metavar="NAME", help="or label value, of a file that has several")
    add(
        "--unit",
        type=parse_unit,
        help="of meshes: mm, cm, m, in, or a length in mm; default: as stated, or mm or m",
    )
    add_ct_options(add)
    add(
        "--corrected",
        metavar="BONE",
        help="a CT's bone as you corrected it: a mask, mesh or FILE:SEGMENT",
    )
    add(
        "--remove",
        metavar="REGION",
        help="cut out first: a mask, mesh, .mrk.json, segment or FILE:SEGMENT",
    )
    add("--margin", dest="margin_mm", type=float, metavar="MM", help="around that; default: 0")
    add("--fill", metavar="REGION", help="fill only this, even where no defect is found")

    add = command.add_argument_group("the estimate and its samples").add_argument
    add("--reference", metavar="BONE", help="take the shape from an earlier scan, or from: mirror")
    add("--samples", type=build_integer_parser(1), help=f"default: {DEFAULT_SAMPLES}")
    add(
        "--use-sample",
        type=build_integer_parser(1),
        metavar="N",
        help="make the part from sample N; default: from the estimate",
    )
    add("--seed", type=build_integer_parser(0), help="default: 0")
    add(
        "--steps",
        type=build_integer_parser(1),
        help=f"network calls a sample; default: {DEFAULT_STEPS}",
    )
    add(
        "--resamplings",
        type=build_integer_parser(1),
        metavar="N",
        help="average N estimates; default: 1",
    )
    add("--weights", type=Path, metavar="PATH", help="your own: a file, or a training run's folder")

    _add_part_options(command.add_argument_group("the part (POINTS is a .mrk.json point list)"))
    _add_fixation_options(command.add_argument_group("screws"))
    _add_guide_options(command.add_argument_group("cutting guides"))

    add = command.add_argument_group("sign-off").add_argument
    add(
        "--label",
        type=partial(validate_argument, validate_label),
        metavar="TEXT",
        help="engrave this case code and an orientation mark; the report shows the same code",
    )
    add("--material", choices=MATERIALS, help="for the report's mass; default: it lists each")
    add("--names", action="store_true", help="show the input's name in report.html, not a code")


def _add_lengths(group: _Group, descriptions: dict[str, str]) -> None:
    for option, description in descriptions.items():
        field_name = f"{option}_mm".replace("-", "_")
        group.add_argument(
            f"--{option}", dest=field_name, type=float, metavar="MM", help=description
        )


def _add_points(group: _Group, option: str, description: str) -> None:
    group.add_argument(f"--{option}", type=_read_point_list, metavar="POINTS", help=description)


def _add_direction(group: _Group, option: str, description: str) -> None:
    group.add_argument(
        f"--{option}", type=float, nargs=3, metavar=("L", "P", "S"), help=description
    )


def _add_part_options(group: _Group) -> None:
    group.add_argument(
        "--edge",
        choices=EDGE_STYLES,
        help="inlay (default): flush in the defect; bevel, rebate: with a tapered or a square lip "
        "that rests on the bone; onlay: a thin plate over defect and bone, for titanium",
    )
    lengths = {
        "overlap": "of a lip or an onlay on the bone; "
        f"default: {DEFAULT_OVERLAPS_MM[BEVEL]:g}, or {DEFAULT_OVERLAPS_MM[ONLAY]:g} for an onlay",
        "thickness": "uniform; "
        f"default: the bone's own, or {DEFAULT_ONLAY_THICKNESS_MM} for an onlay",
        "min-thickness": f"default: {Design.min_thickness_mm}",
        "clearance": f"at the rim; default: {Design.clearance_mm}",
        "drainage": "the diameter of drainage holes; default: none",
        "drainage-spacing": f"default: {Design.drainage_spacing_mm}",
        "flatten": "lower a skull's part by this much at its highest, for a tight scalp",
        "temple": "build up the temple by this much, where the muscle has wasted",
        "crest": "lower a mandible's part at the crest by this much, to leave room for teeth",
    }
    _add_lengths(group, lengths)
    _add_points(group, "through", "the outer face and every sample pass through these")
    _add_direction(group, "direction", "in which it lifts out")
    add = group.add_argument
    add("--keep-undercuts", action="store_true", help="even if it then cannot be inserted")
    add("--mould", action="store_true", help="also write a two-part mould for bone cement")


def _add_fixation_options(group: _Group) -> None:
    group.add_argument(
        "--auto-screws",
        action="store_true",
        help="place screws evenly around the rim, in bone that is thick enough",
    )
    group.add_argument(
        "--screw-count",
        type=int,
        metavar="N",
        help="place this many; default: by the length of the rim",
    )
    _add_points(group, "holes", "screw holes in the part")
    _add_points(group, "tabs", "screws in the bone, reached by tabs")
    lengths = {
        "screw": f"the diameter of screw holes; default: {Design.screw_mm}",
        "min-screw-bone": f"the bone that a screw needs; default: {Design.min_screw_bone_mm}",
    }
    _add_lengths(group, lengths)


def _add_guide_options(group: _Group) -> None:
    group.add_argument(
        "--guide",
        action="store_true",
        help="also write a cutting guide for --remove, and the resected piece",
    )
    lengths = {
        "kerf": f"the width of the blade's cut; default: {GuideSettings.kerf_mm}",
        "guide-thickness": f"default: {GuideSettings.thickness_mm}",
        "guide-clearance": f"between guide and bone; default: {GuideSettings.clearance_mm}",
        "guide-screw": f"the diameter of fixing holes; default: {GuideSettings.screw_mm}",
        "guide-arms": "the longest arm that may be added so that a guide cannot slide; "
        f"default: {GuideSettings.max_arm_mm}",
    }
    _add_lengths(group, lengths)
    _add_points(group, "guide-holes", "fixing holes, instead of the automatic ones")
    _add_direction(group, "guide-direction", "in which the guide that faces it lifts off")


def group_implant_options(options: dict[str, Any]) -> None:
    """Replace the options of the part by `design`, and those of the guides by `guide`."""
    given_names = [field.name for field in fields(Design) if field.name in options]
    options["design"] = Design(**{name: options.pop(name) for name in given_names})
    guide_keywords = {
        field_name: options.pop(name)
        for name, field_name in GUIDE_OPTION_FIELDS.items()
        if name in options
    }
    if "guide" in options:
        options["guide"] = GuideSettings(**guide_keywords)
    elif guide_keywords:
        raise InputError("--kerf and the options of a cutting guide need --guide")
