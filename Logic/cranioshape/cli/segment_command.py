"""The options of `cranioshape segment`."""

from pathlib import Path

from cranioshape.cli.arguments import Commands, add_command, add_ct_options, add_output_option


def add_segment_command(commands: Commands) -> None:
    command = add_command(
        commands, "segment", "make printable models of the bones and skin in a CT"
    )
    add = command.add_argument
    description = "a DICOM folder or CT volume, or a folder of them"
    add("scans", nargs="+", type=Path, metavar="CT", help=description)
    add_output_option(command)
    add_ct_options(add)
    add(
        "--no-close-orbits",
        dest="close_orbits",
        action="store_false",
        help="add no thin orbital wall, as for a fracture",
    )
    add("--corrected", type=Path, metavar="FILE", help="take the segments of this edited .seg.nrrd")
    add("--names", action="store_true", help="show the input's name and the face in report.html")
