"""Train the package's networks, or reproduce either paper. See docs/training.md."""

import argparse
import logging
import math
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from cranioshape.learning.loop import Schedule, resolve_batch_count
from cranioshape.runtime.device import select_device
from cranioshape.runtime.distributed import DistributedContext, join_process_group
from cranioshape.schema.errors import USER_ERRORS, InputError
from training.data_files import get_data_directory
from training.experiment import Experiment
from training.recipes import RECIPES, RunConfig, run_recipe
from training.ship import PRETRAINED_NAMES, copy_into_package, prepare_data, rebuild_pretrained_file
from training.splits import TEST, VALIDATION


def _add_schedule_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("--steps", type=int, default=math.inf)
    command.add_argument("--seconds", type=float, default=math.inf)
    help_text = "batches a step, over all processes; default: one for each"
    command.add_argument("--batches", type=int, help=help_text)
    command.add_argument("--seed", type=int, default=0)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m training", description=__doc__)
    parser.add_argument("--prepared", type=Path, default=Path(".prepared"), help="prepared bones")
    commands = parser.add_subparsers(dest="command", required=True)

    command = commands.add_parser("fetch", help="download public data into CRANIOSHAPE_DATA")
    command.add_argument(
        "data_sets", nargs="+", choices=["skulls", "mandibles", "heads", "ct", "meshes"]
    )
    command.add_argument("--server", default="https://github.com", help="the URL of a mirror")

    command = commands.add_parser("prepare", help="build atlases, priors and arrays")
    command.add_argument("part", choices=["skull", "mandible", "heads"])
    command.add_argument("--bones", type=Path, metavar="DIR", help="intact bones of your own")

    command = commands.add_parser("train", help="train one network, or resume its checkpoint")
    _add_schedule_arguments(command)
    command.add_argument("name", choices=RECIPES)
    command.add_argument("--out", type=Path, default=Path(".runs"), help="checkpoints and weights")
    command.add_argument("--start", type=Path, help="weights to start from")
    command.add_argument("--batch", type=int, help="examples a batch, instead of the recipe's")
    command.add_argument("--flow-examples", type=int, default=4000)
    command.add_argument(
        "--compile",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="faster U-Net steps on a GPU",
    )
    command.add_argument("--controls", type=int, help="train TRACE faster, on this many points")

    command = commands.add_parser("ship", help="copy trained weights into the package")
    command.add_argument("--runs", type=Path, default=Path(".runs"))

    command = commands.add_parser("rebuild", help="make one pretrained file from the data")
    command.add_argument("name", choices=PRETRAINED_NAMES)
    command.add_argument("--out", type=Path, default=Path(".runs"))
    command.add_argument(
        "--share", type=float, default=1.0, help="fraction of the default steps; may exceed 1"
    )

    help_text = "train and score every method of a paper"
    papers = commands.add_parser("reproduce", help=help_text).add_subparsers(
        dest="paper", required=True
    )
    trace, medpcfm = papers.add_parser("trace"), papers.add_parser("medpcfm")
    for command in (trace, medpcfm):
        _add_schedule_arguments(command)
        command.add_argument("--budget", choices=("smoke", "small", "paper"), required=True)
        command.add_argument("--out", type=Path, required=True, metavar="DIR")
        command.add_argument(
            "--ablations",
            action=argparse.BooleanOptionalAction,
            help="default: yes, but no for small",
        )
        command.add_argument(
            "--only", nargs="+", default=(), metavar="METHOD", help="leave the others for later"
        )
        command.add_argument(
            "--score", choices=(VALIDATION, TEST), default=TEST, help="the split; default: test"
        )
    trace.add_argument("--scans", type=Path, metavar="DIR", help="raw head scans of your own")
    for name in ("skullfix", "skullbreak"):
        medpcfm.add_argument(
            f"--{name}",
            type=Path,
            nargs="+",
            metavar="DIR",
            help="its training set, then its test set",
        )
    medpcfm.add_argument("--mandibles", type=Path, metavar="DIR", help="the Mandibular Defect set")
    medpcfm.add_argument("--intact", type=Path, metavar="DIR", help="intact bones of your own")
    return parser


def _reproduce_paper(
    options: dict[str, Any], device: torch.device, process_group: DistributedContext
) -> None:
    # Imported here, as a machine that only runs `train` has no VTK.
    paper = options.pop("paper")
    budget = import_module(f"training.{paper}.budgets").BUDGETS[options.pop("budget")]
    limits = {name: options.pop(name) for name in ("steps", "seconds")}
    limits = limits if min(limits.values()) < math.inf else {}
    batch_count = resolve_batch_count(options.pop("batches"), process_group)
    seed = options.pop("seed")
    budget = replace(
        budget, schedule=replace(budget.schedule, batches=batch_count, seed=seed, **limits)
    )
    experiment = Experiment(options.pop("out"), device, process_group, tuple(options.pop("only")))
    scored_split = options.pop("score")
    has_ablations = options.pop("ablations")
    data_paths = {name: value for name, value in options.items() if value and name != "prepared"}
    for paths in data_paths.values():
        directories = paths if isinstance(paths, list) else [paths]
        if len(directories) > 2 or not all(directory.is_dir() for directory in directories):
            raise InputError(
                f"{' '.join(map(str, directories))}: expected one or two existing directories"
            )
    experiment.require_protocol(
        {"paper": paper, "scored": scored_split, "data": data_paths, "budget": budget.serialize()}
    )
    budget = budget if has_ablations is None else replace(budget, has_ablations=has_ablations)
    import_module(f"training.{paper}.reproduce").reproduce(
        experiment, budget, scored_split, **data_paths
    )
    if process_group.is_main_process:
        experiment.require_known_runs()
        print(f"Results: {(experiment.output_directory / 'results.csv').resolve()}")


def _fetch_data_sets(names: list[str], server_url: str) -> None:
    # Imported here, as a machine that only runs `train` has no readers of volumes.
    from training.fetch import fetch_files, list_public_files

    files = [file for file in list_public_files() if file.data_set in names]
    fetch_files(files, get_data_directory(), server_url)


def _train_recipe(
    options: argparse.Namespace, device: torch.device, process_group: DistributedContext
) -> None:
    if math.isinf(options.steps) and math.isinf(options.seconds):
        raise InputError("Give --steps, --seconds or both.")
    config = RunConfig(
        options.prepared,
        options.out,
        options.batch or RECIPES[options.name].batch_size,
        options.flow_examples,
        device,
        options.compile,
        options.controls,
        process_group,
    )
    schedule = Schedule(options.steps, options.seconds, batches=options.batches, seed=options.seed)
    run_recipe(options.name, config, schedule, options.start)


def main(arguments: list[str] | None = None) -> None:
    options = build_parser().parse_args(arguments)
    command, device = vars(options).pop("command"), select_device()
    with join_process_group() as process_group:
        logging.basicConfig(format="%(message)s")
        for name in ("cranioshape", "training"):
            logging.getLogger(name).setLevel(
                logging.INFO if process_group.is_main_process else logging.ERROR
            )
        if command == "reproduce":
            _reproduce_paper(vars(options), device, process_group)
        elif command == "train":
            _train_recipe(options, device, process_group)
        elif command == "rebuild":
            rebuild_pretrained_file(
                options.name, options.prepared, options.out, options.share, device, process_group
            )
        elif command == "fetch" and process_group.is_main_process:
            _fetch_data_sets(options.data_sets, options.server)
        elif command == "prepare" and process_group.is_main_process:
            prepare_data(options.part, options.prepared, options.bones)
        elif process_group.is_main_process:
            copy_into_package(options.prepared, options.runs)


if __name__ == "__main__":
    try:
        main()
    except USER_ERRORS as error:
        sys.exit(str(error))
