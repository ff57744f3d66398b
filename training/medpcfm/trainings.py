"""The trainings that MedPCFM's runs need, for the estimate of their cost."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from training.medpcfm.budgets import Budget
from training.medpcfm.datasets import Case
from training.medpcfm.examples import Examples, create_pooled_grid
from training.medpcfm.runner import Run, resolve_training
from training.run_plan import PlannedTraining
from training.splits import TRAIN

# About the radius of a skull in the unit box.
_SPHERE_RADIUS = 2.5


def _create_loss_function(
    budget: Budget, run: Run, anatomy: str, device: torch.device, batch_size: int
) -> Callable[[], Tensor]:
    directions = torch.randn(2, batch_size, max(budget.point_counts), 3, device=device)
    bone, missing = _SPHERE_RADIUS * functional.normalize(directions, dim=-1)
    shape_kji = create_pooled_grid(anatomy, budget.pooling_stride).shape_kji
    occupancy = torch.zeros(batch_size, 2, *shape_kji, dtype=torch.uint8, device=device)
    method = run.factory(budget, anatomy).to(device)
    return lambda: method.compute_losses(Examples(bone, missing, occupancy), 1.0)["loss"]


def list_trainings(
    budget: Budget, runs: Sequence[Run], cases: Sequence[Case], device: torch.device
) -> list[PlannedTraining]:
    """A case whose anatomy is not yet known counts as a skull."""
    case_counts = Counter(case.anatomy or "skull" for case in cases if case.split == TRAIN)
    runs_by_training = defaultdict(list)
    for run in runs:
        for anatomy in run.select_anatomies(case_counts):
            runs_by_training[run.name, anatomy].append(run)
    trainings = []
    for (name, anatomy), (run, *other_runs) in runs_by_training.items():
        with torch.device("meta"):
            method = run.factory(budget, anatomy)
        schedule, batch_size = resolve_training(budget, method.protocol, anatomy, case_counts)
        parameter_count = sum(parameter.numel() for parameter in method.parameters())
        input_size = getattr(method, "point_counts", anatomy)
        trainings.append(
            PlannedTraining(
                f"{name} ({anatomy})",
                [each.score_name for each in (run, *other_runs)],
                schedule,
                batch_size,
                (parameter_count, input_size),
                partial(_create_loss_function, budget, run, anatomy, device),
            )
        )
    return trainings
