"""The options of the commands that read head scans."""

import argparse
from pathlib import Path

from cranioshape.cli.arguments import (
    Commands,
    add_command,
    add_device_option,
    add_geometry_options,
    add_output_option,
    build_integer_parser,
    parse_unit,
)
from cranioshape.schema.settings import (
    BACKBONES,
    DEFAULT_ADAPT_STEPS,
    DEFAULT_BACKBONE,
    REGIONS,
)
from cranioshape.schema.table_format import COLUMN_ROLES
from cranioshape.schema.visit_regions import UNCHANGED_REGION, VISIT_REGIONS


def _parse_column_role(text: str) -> tuple[str, str]:
    header, _, role = text.rpartition("=")
    if not header or role not in COLUMN_ROLES:
        raise argparse.ArgumentTypeError(
            f"expected HEADER=ROLE, with one of {', '.join(COLUMN_ROLES)}"
        )
    return header, role


def _add_scan_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "scans",
        nargs="+",
        type=Path,
        metavar="SCAN",
        help="a mesh, point cloud, CT or MRI, a folder of them, or a DICOM folder",
    )
    add_output_option(command)
    command.add_argument("--series", metavar="NUMBER", help="of a DICOM folder that holds several")
    add_geometry_options(command.add_argument)


def _add_subject_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--covariates", metavar="TABLE", help="a CSV file or workbook with a row for each scan")
    add(
        "--column",
        dest="column_roles",
        type=_parse_column_role,
        action="append",
        metavar="HEADER=ROLE",
        help=f"the role of one of the table's columns: {', '.join(COLUMN_ROLES)}",
    )
    add("--encoding", metavar="NAME", help="of a CSV table that is not Unicode, such as cp1251")
    add("--unit", type=parse_unit, help="of all scans: mm, cm, m, in, or a length in mm")
    add("--faces", action=argparse.BooleanOptionalAction, help="show faces in the report")
    add(
        "--names", action=argparse.BooleanOptionalAction, help="show names in the report, not codes"
    )
    add(
        "--correct",
        dest="corrections",
        nargs=2,
        action="append",
        metavar=("NAME", "POINTS"),
        help="fit this subject again, with the landmarks in a .mrk.json; '' clears them",
    )
    for option, help_text in (
        ("--accept", "use these subjects' fits in spite of their flags"),
        ("--bare", "nothing covers these heads: fit them again, following the whole scan"),
        ("--revoke", "withdraw --accept and --bare for these subjects"),
    ):
        add(option, nargs="+", action="extend", metavar="NAME", help=help_text)
    add_device_option(command)


def _add_analysis_options(command: argparse.ArgumentParser) -> None:
    _add_subject_options(command)
    add, boolean_action = command.add_argument, argparse.BooleanOptionalAction
    add("--reference", metavar="GROUP", help="the group that defines the model; others are scored")
    add("--compare", metavar="COLUMN", help="the covariate that holds the groups; default: group")
    add("--predictors", nargs="*", metavar="COLUMN", help="regress shape on each of these columns")
    add(
        "--adjust",
        nargs="*",
        metavar="COLUMN",
        help="adjust all tests for these, beside age and sex",
    )
    add("--region", choices=REGIONS, help="default: whole")
    add(
        "--size",
        dest="keep_size",
        action=boolean_action,
        help="keep size in the model; default: yes",
    )
    add(
        "--mirror",
        action=boolean_action,
        help="with a template: take in the other side of the body",
    )
    add("--exclude", nargs="*", metavar="NAME", help="subjects to leave out")
    add("--drop", nargs="+", metavar="NAME", help="stored subjects to delete, with their fits")


def add_measure_arguments(command: argparse.ArgumentParser) -> None:
    """Add the arguments that `measure` and `score` share."""
    _add_scan_arguments(command)
    _add_subject_options(command)
    add = command.add_argument
    add("--age-months", type=float, nargs="+", metavar="AGE", help="of all scans, or of each")
    add("--sex", choices=("male", "female"), help="of all scans")
    add("--side", choices=("left", "right"), help="the affected side, of all scans")
    add("--visits", action="store_true", help="the scans are one child's visits, earliest first")
    add(
        "--align-on",
        choices=VISIT_REGIONS,
        help=f"the region on which visits are aligned; default: {UNCHANGED_REGION}",
    )


def add_shape_commands(commands: Commands) -> None:
    model = add_command(
        commands, "model", "build a shape model from raw scans, or add scans to one"
    )
    _add_scan_arguments(model)
    add = model.add_argument
    add("--backbone", choices=BACKBONES, help=f"default: {DEFAULT_BACKBONE}")
    add("--weights", metavar="FILE", help="your own TRACE, instead of a shipped one")
    add(
        "--refine",
        action=argparse.BooleanOptionalAction,
        help="refine TRACE's prediction against the scan; default: yes",
    )
    add("--template", metavar="MESH", help="model another anatomy than the head")
    add("--template-landmarks", metavar="POINTS", help="a .mrk.json on that template")
    add(
        "--adapt",
        dest="adapt_steps",
        type=build_integer_parser(1),
        nargs="?",
        const=DEFAULT_ADAPT_STEPS,
        metavar="STEPS",
        help="first train TRACE on these scans, without labels; default: %(const)s steps",
    )
    _add_analysis_options(model)

    rebuild = add_command(
        commands, "rebuild", "analyse a model's fits again, changing only the settings given"
    )
    rebuild.add_argument("folder", type=Path, metavar="MODEL_DIR")
    rebuild.add_argument("--out", type=Path, metavar="DIR", help="default: MODEL_DIR itself")
    _add_analysis_options(rebuild)

    export = add_command(
        commands, "export", "write a model without its subjects, for others to use"
    )
    export.add_argument("model", type=Path, metavar="MODEL_DIR")
    add_output_option(export)

    score = add_command(
        commands, "score", "compare new scans with a model, and visits with each other"
    )
    score.add_argument("model", type=Path, metavar="MODEL_DIR")
    add_measure_arguments(score)
