"""The training loop. It resumes from its checkpoint, and stops at a step or time budget."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from cranioshape.io.atomic import write_atomically
from cranioshape.learning.muon import Muon
from cranioshape.runtime.distributed import SINGLE_PROCESS, DistributedContext
from cranioshape.runtime.progress import track_progress
from cranioshape.schema.errors import InputError

_log = logging.getLogger(__name__)
_MIN_MUON_DIMENSION = 16
type LossFunction = Callable[[float], dict[str, Tensor]]
"""Given the spent fraction of the budget, samples a batch from torch's generator and returns
its losses. The entry "loss" is minimised; all are logged."""
type ValidationFunction = Callable[[], dict[str, float]]
"""Scores the network on held-out examples."""


@runtime_checkable
class _HasAdamParameters(Protocol):
    def get_adam_parameters(self) -> list[nn.Parameter]: ...


@dataclass(frozen=True)
class Schedule:
    """Training ends at whichever budget runs out first."""

    steps: float = math.inf
    seconds: float = math.inf
    learning_rate: float = 3e-3
    weight_decay: float = 0.05
    warm_up_steps: int = 60
    decay_fraction: float = 0.7
    """The learning rate decays to zero over this last fraction of the budget."""
    uses_muon: bool = True
    """For `select_muon_parameters`. Otherwise Adam optimises everything, as in both papers."""
    average_decay: float | None = None
    """End with a moving average of the weights."""
    batches: int | None = None
    """The batch count per step, over all processes. By default one per process."""
    checkpoint_every_s: float = 45.0
    seed: int = 0

    @property
    def is_bounded(self) -> bool:
        return min(self.steps, self.seconds) < math.inf

    def get_progress(self, step: int, elapsed_s: float) -> float:
        return max(step / self.steps, elapsed_s / self.seconds)

    def get_learning_rate(self, step: int, progress: float) -> float:
        decay_factor = (1 - progress) / self.decay_fraction if self.decay_fraction else 1.0
        return self.learning_rate * min((step + 1) / self.warm_up_steps, 1.0, decay_factor)


def resolve_batch_count(requested_count: int | None, process_group: DistributedContext) -> int:
    batch_count = requested_count or process_group.world_size
    if batch_count % process_group.world_size:
        raise InputError(
            f"--batches {batch_count} is not divisible by the {process_group.world_size} processes."
        )
    return batch_count


def select_muon_parameters(network: nn.Module) -> list[nn.Parameter]:
    """Return the hidden weight matrices of `network`, which Muon optimises.

    A module keeps its embeddings and output layers on Adam by defining `get_adam_parameters()`.
    """
    adam_parameters = {
        parameter
        for module in network.modules()
        if isinstance(module, _HasAdamParameters)
        for parameter in module.get_adam_parameters()
    }
    return [
        parameter
        for parameter in network.parameters()
        if parameter not in adam_parameters
        and parameter.ndim > 1
        and min(len(parameter), parameter[0].numel()) >= _MIN_MUON_DIMENSION
    ]


def _create_optimisers(network: nn.Module, schedule: Schedule) -> list[torch.optim.Optimizer]:
    if not schedule.uses_muon:
        return [torch.optim.Adam(network.parameters(), weight_decay=schedule.weight_decay)]
    muon_parameters = select_muon_parameters(network)
    excluded = set(muon_parameters)
    adam_parameters = [parameter for parameter in network.parameters() if parameter not in excluded]
    adam = torch.optim.AdamW(adam_parameters, betas=(0.9, 0.98), weight_decay=0.0)
    return [adam, Muon(muon_parameters, schedule.weight_decay)] if muon_parameters else [adam]


class _LossModule(nn.Module):
    """DistributedDataParallel must see one call, though a task may make several."""

    def __init__(self, network: nn.Module, compute_losses: LossFunction) -> None:
        super().__init__()
        self.network, self._compute_losses = network, compute_losses

    def forward(self, progress: float) -> dict[str, Tensor]:
        losses = self._compute_losses(progress)
        return {name: v if name == "loss" else v.detach() for name, v in losses.items()}


class _Trainer:
    def __init__(
        self,
        network: nn.Module,
        compute_losses: LossFunction,
        schedule: Schedule,
        process_group: DistributedContext,
    ) -> None:
        self._batch_count = resolve_batch_count(schedule.batches, process_group)
        self._network, self._seed, self._process_group = network, schedule.seed, process_group
        self._optimisers = _create_optimisers(network, schedule)
        self._loss_module: nn.Module = _LossModule(network, compute_losses)
        if process_group.world_size > 1:
            self._loss_module = DistributedDataParallel(
                self._loss_module, find_unused_parameters=True
            )
        self.average = None
        if schedule.average_decay:
            self.average = AveragedModel(
                network, multi_avg_fn=get_ema_multi_avg_fn(schedule.average_decay)
            )

    def state_dict(self) -> dict[str, Any]:
        return {
            "network": self._network.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in self._optimisers],
            "average": self.average and self.average.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._network.load_state_dict(state["network"])
        for optimiser, saved in zip(self._optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(saved)
        if self.average:
            self.average.load_state_dict(state["average"])

    def take_step(self, step: int, progress: float, learning_rate: float) -> dict[str, Tensor]:
        self._network.zero_grad()
        batch_indices = range(
            self._process_group.rank, self._batch_count, self._process_group.world_size
        )
        for batch_index in batch_indices:
            # The seed depends on the batch's index only, not on the run or the process.
            torch.manual_seed(self._seed * 2**24 + step * self._batch_count + batch_index)
            skips_sync = self._process_group.world_size > 1 and batch_index != batch_indices[-1]
            with self._loss_module.no_sync() if skips_sync else nullcontext():  # type: ignore[operator]
                losses = self._loss_module(progress)
                (losses["loss"] / len(batch_indices)).backward()
        nn.utils.clip_grad_norm_(self._network.parameters(), 1.0)
        for parameter in self._network.parameters():
            # One degenerate example must not ruin a run; testing for it would stall a GPU.
            if parameter.grad is not None:
                parameter.grad.nan_to_num_(0.0, 0.0, 0.0)
        for optimiser in self._optimisers:
            for group in optimiser.param_groups:
                group["lr"] = learning_rate
            optimiser.step()
        if self.average:
            self.average.update_parameters(self._network)
        return losses


@torch.no_grad()
def _score_held_out(network: nn.Module, validate: ValidationFunction) -> dict[str, float]:
    network.eval()
    scores = {f"held_out_{name}": score for name, score in validate().items()}
    network.train()
    return scores


def train_network(
    network: nn.Module,
    compute_losses: LossFunction,
    schedule: Schedule,
    checkpoint: Path,
    process_group: DistributedContext = SINGLE_PROCESS,
    on_checkpoint: Callable[[int, dict[str, float]], None] = lambda *_: None,
    validate: ValidationFunction = dict,
) -> int:
    """Train `network` in place, and return the total step count, including resumed steps.

    Args:
        on_checkpoint: Called in the main process with the step and the recent mean losses.
        validate: Called at the first checkpoint in each tenth of the budget, and at the last.
    """
    if not schedule.is_bounded:
        raise ValueError("schedule needs a finite budget of steps or seconds.")
    trainer = _Trainer(network, compute_losses, schedule, process_group)
    step, elapsed_s = 0, 0.0
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location="cpu", weights_only=True)
        trainer.load_state_dict(saved)
        step, elapsed_s = saved["step"], saved["elapsed_s"]
        _log.info("%s already has %d steps and %.0f s", checkpoint.stem, step, elapsed_s)

    network.train()
    started_s, saved_at_s = time.monotonic() - elapsed_s, elapsed_s
    recent_losses: list[Tensor] = []
    validated_tenth = -1
    with track_progress("Training", 100, "%") as set_completed:
        while (progress := schedule.get_progress(step, elapsed_s)) < 1:
            set_completed(int(100 * progress))
            losses = trainer.take_step(step, progress, schedule.get_learning_rate(step, progress))
            recent_losses.append(torch.stack(list(losses.values())).detach())
            # All processes use the main one's clock, so that they stop at the same step.
            step, elapsed_s = step + 1, process_group.all_gather(time.monotonic() - started_s)[0]

            is_finished = schedule.get_progress(step, elapsed_s) >= 1
            if is_finished or elapsed_s - saved_at_s >= schedule.checkpoint_every_s:
                if process_group.is_main_process:
                    means = dict(
                        zip(losses, torch.stack(recent_losses).nanmean(0).tolist(), strict=True)
                    )
                    if is_finished or int(10 * progress) > validated_tenth:
                        validated_tenth = int(10 * progress)
                        means |= _score_held_out(network, validate)
                    summary = " ".join(f"{name} {mean:.4f}" for name, mean in means.items())
                    _log.info("%s step %d, %.0f s: %s", checkpoint.stem, step, elapsed_s, summary)
                    on_checkpoint(step, means)
                    state = trainer.state_dict() | {"step": step, "elapsed_s": elapsed_s}
                    with write_atomically(checkpoint) as temporary_path:
                        torch.save(state, temporary_path)
                recent_losses, saved_at_s = (
                    [],
                    process_group.all_gather(time.monotonic() - started_s)[0],
                )
    if trainer.average:
        network.load_state_dict(trainer.average.module.state_dict())
    network.eval()
    return step
