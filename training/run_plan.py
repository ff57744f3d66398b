"""Lists a reproduction's runs with an estimate of their training time, before any starts."""

import math
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cranioshape.learning.loop import Schedule
from training.experiment import Experiment, slugify

# A shorter training takes about as long as its measurement would.
_MIN_MEASURED_STEP_COUNT = 20


@dataclass(frozen=True)
class PlannedTraining:
    name: str
    score_names: Sequence[str]
    """The runs, as `Experiment.get_scores` names them, that need this training."""
    schedule: Schedule
    batch_size: int
    architecture: Hashable
    """Equal for trainings whose steps take the same time."""
    create_loss_function: Callable[[int], Callable[[], Tensor]]
    """Given a batch size, builds the network, and returns its loss on synthetic examples."""


def _measure_step_s(training: PlannedTraining, device: torch.device) -> float:
    # On a CPU the time is proportional to the batch size, and a whole batch can take minutes.
    batch_size = training.batch_size if device.type == "cuda" else 1
    compute_loss = training.create_loss_function(batch_size)
    for _ in range(2 if device.type == "cuda" else 1):  # a GPU's first step selects its kernels
        started_s = time.perf_counter()
        compute_loss().backward()
        torch.zeros(1, device=device).item()  # waits for the device
    return (time.perf_counter() - started_s) * training.batch_size / batch_size


def format_duration(seconds: float) -> str:
    for unit, unit_s in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_s:
            return f"{seconds / unit_s:,.0f} {unit}"
    return f"{seconds:.0f} s"


def _is_pending(experiment: Experiment, run_name: str) -> bool:
    selected_names = list(map(slugify, experiment.selected_runs))
    is_scored = (experiment.output_directory / "scores" / f"{slugify(run_name)}.json").exists()
    return not is_scored and (not selected_names or slugify(run_name) in selected_names)


def print_plan(experiment: Experiment, trainings: Sequence[PlannedTraining]) -> None:
    """Print each pending training with its budget and its estimated time, and then their sum."""
    process_group, device = experiment.process_group, experiment.device
    if not process_group.is_main_process:
        return
    pending = [t for t in trainings if any(_is_pending(experiment, n) for n in t.score_names)]
    print(f"{len(pending)} of {len(trainings)} trainings are to be run on {device}:", flush=True)
    step_times_s: dict[Hashable, float] = {}
    total_s, name_width = 0.0, max((len(training.name) for training in pending), default=0)
    for training in pending:
        schedule, seconds = training.schedule, training.schedule.seconds
        if _MIN_MEASURED_STEP_COUNT <= schedule.steps < math.inf:
            if training.architecture not in step_times_s:
                step_times_s[training.architecture] = _measure_step_s(training, device)
            batch_count = (schedule.batches or 1) / process_group.world_size
            step_s = batch_count * step_times_s[training.architecture]
            seconds = min(seconds, schedule.steps * step_s)
        steps = f"{schedule.steps:,.0f} steps" if schedule.steps < math.inf else ""
        duration = format_duration(seconds) if seconds < math.inf else ""
        total_s += seconds if seconds < math.inf else 0
        print(f"  {training.name:<{name_width}}  {steps:>15}  {duration}".rstrip(), flush=True)
    if total_s:
        total = format_duration(total_s)
        print(f"Estimated training time: {total}. Preparing and scoring add to it.", flush=True)
