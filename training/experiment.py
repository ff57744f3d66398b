"""An experiment's output directory, which caches prepared data, checkpoints and scores."""

import json
import logging
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib.npyio import NpzFile
from torch import nn

from cranioshape.io.atomic import write_atomically
from cranioshape.learning.loop import LossFunction, Schedule, ValidationFunction, train_network
from cranioshape.runtime.distributed import SINGLE_PROCESS, DistributedContext
from cranioshape.schema.errors import InputError

_log = logging.getLogger(__name__)
type Scores = dict[str, dict[str, list[float]]]
"""By data set and metric: a value for each case, or one for all."""
PRETRAINED_METHOD = "CranioShape"
"""The method name of the pretrained defaults in the result tables."""


def slugify(name: str) -> str:
    return re.sub(r"[^a-z0-9+]+", "-", name.lower()).strip("-")


def convert_epochs_to_steps(
    schedule: Schedule, epoch_count: int | None, case_count: int, batch_size: int
) -> Schedule:
    """Return `schedule` with the steps of `epoch_count` epochs, unless it is already bounded."""
    if epoch_count is None or schedule.is_bounded:
        return schedule
    return replace(
        schedule, steps=math.ceil(epoch_count * case_count / (batch_size * (schedule.batches or 1)))
    )


def train_in_directory(
    directory: Path,
    name: str,
    network: nn.Module,
    compute_losses: LossFunction,
    schedule: Schedule,
    process_group: DistributedContext,
    validate: ValidationFunction = dict,
) -> int:
    """Train with a checkpoint in `directory`, and log to TensorBoard if it is installed."""
    torch.backends.cudnn.benchmark = True
    # cuDNN's attention builds a new plan for each tensor shape, and shapes differ by batch.
    torch.backends.cuda.enable_cudnn_sdp(False)

    def log_losses(step: int, means: dict[str, float]) -> None:
        if find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            with SummaryWriter(str(directory / "tensorboard" / name)) as writer:
                for tag, mean in means.items():
                    writer.add_scalar(tag, mean, step)

    return train_network(
        network,
        compute_losses,
        schedule,
        directory / f"{name}.checkpoint",
        process_group,
        log_losses,
        validate,
    )


def serialize_schedule(schedule: Schedule) -> dict[str, Any]:
    """Return the `schedule` entry of protocol.json, whose keys and their order are fixed."""
    return {
        "steps": schedule.steps,
        "seconds": schedule.seconds,
        "learning_rate": schedule.learning_rate,
        "weight_decay": schedule.weight_decay,
        "warm_up_steps": schedule.warm_up_steps,
        "decaying_share": schedule.decay_fraction,
        "uses_muon": schedule.uses_muon,
        "average_decay": schedule.average_decay,
        "batches": schedule.batches,
        "checkpoint_every_s": schedule.checkpoint_every_s,
        "seed": schedule.seed,
    }


def require_same_settings(
    path: Path, settings: Mapping[str, Any], process_group: DistributedContext
) -> None:
    """Write `settings` to `path` if it is absent; raise InputError if it has other settings."""
    text = json.dumps(settings, indent=1, default=str)
    with process_group.main_process_first():
        if not path.exists():
            with write_atomically(path) as temporary_path:
                temporary_path.write_text(text)
    for stored_line, current_line in zip(
        path.read_text().splitlines(), text.splitlines(), strict=False
    ):
        if stored_line != current_line:
            raise InputError(
                f"{path.parent}: contains a run with the setting {stored_line.strip(' ,')}, "
                f"but this run has {current_line.strip(' ,')}; choose another --out"
            )


@dataclass(frozen=True)
class Experiment:
    output_directory: Path
    device: torch.device
    process_group: DistributedContext = SINGLE_PROCESS
    selected_runs: tuple[str, ...] = ()
    """The names of the runs to execute; empty selects all."""
    _known_runs: list[str] = field(default_factory=list)

    def require_protocol(self, protocol: Mapping[str, Any]) -> None:
        """Raise InputError unless the output directory is empty or has the same `protocol`."""
        path = self.output_directory / "protocol.json"
        if self.process_group.all_gather(
            any(self.output_directory.glob("[!.]*")) and not path.exists()
        )[0]:
            raise InputError(
                f"{self.output_directory}: is not empty and has no protocol.json; "
                "choose another --out"
            )
        require_same_settings(path, protocol, self.process_group)

    def get_cached_arrays(self, name: str, compute_arrays: Callable[[], dict[str, Any]]) -> NpzFile:
        """Open the cached arrays `name`, calling `compute_arrays` first if they are absent."""
        path = self.output_directory / "data" / f"{name}.npz"
        if not path.exists():
            with write_atomically(path) as temporary_path:
                np.savez_compressed(temporary_path, **compute_arrays())
        return np.load(path)

    def train(
        self, name: str, network: nn.Module, compute_losses: LossFunction, schedule: Schedule
    ) -> int:
        return train_in_directory(
            self.output_directory / "runs",
            slugify(name),
            network,
            compute_losses,
            schedule,
            self.process_group,
        )

    def get_scores[Network](
        self, name: str, train: Callable[[], Network], compute_scores: Callable[[Network], Scores]
    ) -> Scores:
        """Return the cached scores of the run `name`, training and scoring it first if needed.

        Every process must call this. A run that is neither cached nor selected has no scores.
        """
        path = self.output_directory / "scores" / f"{slugify(name)}.json"
        self._known_runs.append(name)
        is_selected = not self.selected_runs or slugify(name) in map(slugify, self.selected_runs)
        if self.process_group.all_gather(is_selected and not path.exists())[0]:
            _log.info("%s", name)
            text = json.dumps(torch.no_grad()(compute_scores)(train()))
            if self.process_group.is_main_process:
                with write_atomically(path) as temporary_path:
                    temporary_path.write_text(text)
            self.process_group.barrier()
        return json.loads(path.read_text()) if path.exists() else {}

    def require_known_runs(self) -> None:
        if unknown_names := [
            name
            for name in self.selected_runs
            if slugify(name) not in map(slugify, self._known_runs)
        ]:
            known_names = ", ".join(map(slugify, self._known_runs))
            raise InputError(
                f"--only: unknown run '{unknown_names[0]}'; expected one of {known_names}"
            )


def group_by_metric(case_scores: list[dict[str, float]]) -> dict[str, list[float]]:
    return {metric: [float(case[metric]) for case in case_scores] for metric in case_scores[0]}
