"""The `cranioshape` command."""

import argparse
import logging
import math
import sys
from pathlib import Path
from typing import Any

import cranioshape
from cranioshape.cli.arguments import add_command, add_device_option
from cranioshape.cli.implant_command import add_implant_command, group_implant_options
from cranioshape.cli.segment_command import add_segment_command
from cranioshape.cli.shape_commands import add_measure_arguments, add_shape_commands
from cranioshape.runtime.distributed import DistributedContext, join_process_group
from cranioshape.runtime.startup import prepare_process
from cranioshape.schema.errors import USER_ERRORS, InputError
from cranioshape.schema.results import JobResult
from cranioshape.schema.settings import StatedGeometry

_API_FUNCTION_NAMES = {
    "measure": "measure_scans",
    "model": "build_shape_model",
    "rebuild": "rebuild_shape_model",
    "score": "score_scans",
    "export": "export_shape_model",
    "implant": "make_implants",
    "segment": "segment_scans",
}
_EXIT_STATUSES = (
    "exit status: 0 done; 1 nothing produced; 2 wrong usage; "
    "3 done, but an input was left out or a check failed"
)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cranioshape",
        description="Shape models from raw head scans, and sampled implants. For research only.",
        epilog=_EXIT_STATUSES,
    )
    parser.add_argument("--version", action="version", version=cranioshape.__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    demo = add_command(commands, "demo", "run both jobs on simulated data")
    demo.add_argument(
        "--out",
        type=Path,
        default=Path("cranioshape-demo"),
        metavar="DIR",
        help="directory for the results",
    )
    add_device_option(demo)

    add_measure_arguments(
        add_command(commands, "measure", "measure heads without a model, on one sheet a child")
    )
    add_shape_commands(commands)
    add_implant_command(commands)
    add_segment_command(commands)
    return parser


def _run_command(options: dict[str, Any], process_group: DistributedContext) -> JobResult:
    command = options.pop("command")
    if command in ("model", "implant"):
        options["process_group"] = process_group
    elif not process_group.is_main_process:
        return JobResult()
    if command == "demo":
        from cranioshape.jobs.demo import run_demo

        return run_demo(options.pop("out"), **options)
    if "corrections" in options:
        options["corrections"] = dict(options["corrections"])
    return getattr(cranioshape, _API_FUNCTION_NAMES[command])(**options)


def _require_finite_numbers(options: dict[str, Any]) -> None:
    for name, value in options.items():
        for number in value if isinstance(value, list) else [value]:
            if isinstance(number, float) and not math.isfinite(number):
                raise InputError(f"{name} must be finite, not {number}")


def main(arguments: list[str] | None = None) -> int:
    parser = _build_parser()
    options = vars(parser.parse_args(arguments))
    try:
        _require_finite_numbers(options)
        StatedGeometry(options.get("spacing_mm"), options.get("orientation"))  # validates them
        if options["command"] == "implant":
            group_implant_options(options)
    except InputError as error:
        parser.error(str(error))
    prepare_process()
    from tqdm.contrib.logging import logging_redirect_tqdm

    log = logging.getLogger("cranioshape")
    earlier_handlers, log.handlers = log.handlers, [logging.StreamHandler()]
    try:
        with logging_redirect_tqdm([log]), join_process_group("cpu") as process_group:
            result = _run_command(options, process_group)
    except USER_ERRORS as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted; finished results are kept.", file=sys.stderr)
        return 130
    finally:
        log.handlers = earlier_handlers
    if not process_group.is_main_process:
        return 0  # or torchrun would stop the main process before it has printed its result
    for report in result.reports:
        print(f"Report: {report.resolve()}")
    return result.exit_status
