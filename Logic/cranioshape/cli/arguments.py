"""Argument types and options that several commands share."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

from cranioshape.schema.errors import InputError
from cranioshape.schema.settings import parse_mm_per_unit, validate_device_name

type Commands = argparse._SubParsersAction[argparse.ArgumentParser]


def build_integer_parser(minimum: int) -> Callable[[str], int]:
    def parse_integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}")
        return int(text)

    return parse_integer


def validate_argument(validate: Callable[[str], object], text: str) -> str:
    try:
        validate(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return text


def parse_unit(text: str) -> str:
    return text and validate_argument(parse_mm_per_unit, text)


def add_device_option(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--device",
        type=partial(validate_argument, validate_device_name),
        help="auto, cpu, cuda or cuda:INDEX; default: auto, a GPU if one works and else the CPU",
    )


def add_geometry_options(add_argument: Callable[..., object]) -> None:
    add_argument(
        "--spacing",
        dest="spacing_mm",
        type=float,
        nargs="+",
        metavar="MM",
        help="a volume's voxel size, as one length or three; default: the header's",
    )
    add_argument(
        "--orientation",
        metavar="CODE",
        help="where a volume's three axes point, such as LPS or RAS; default: the header's",
    )


def add_ct_options(add: Callable[..., object]) -> None:
    add("--series", metavar="NUMBER", help="of a DICOM folder that has several")
    add(
        "--threshold",
        dest="threshold_hu",
        type=float,
        metavar="HU",
        help="in the CT's own values; default: found locally",
    )
    add_geometry_options(add)


def add_output_option(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="directory for the results"
    )


def add_command(commands: Commands, name: str, description: str) -> argparse.ArgumentParser:
    # An option that is not given takes the default of the function behind the command.
    return commands.add_parser(
        name, help=description, description=description, argument_default=argparse.SUPPRESS
    )
