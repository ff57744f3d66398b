"""Flow matching's paths and solvers. Time runs from noise at 0 to data at 1.

A state may be displacements along a surface, or point coordinates.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from cranioshape.runtime.threads import raise_if_cancelled

type Solver = Literal["euler", "heun"]
type Velocity = Callable[[Tensor, float], Tensor]


class PathCoefficients(NamedTuple):
    """The state is `data` times the data plus `noise` times the noise."""

    data: Tensor
    noise: Tensor
    data_rate: Tensor
    noise_rate: Tensor


def _evaluate_linear_path(time: Tensor) -> PathCoefficients:
    one = torch.ones_like(time)
    return PathCoefficients(time, 1 - time, one, -one)


def _evaluate_cosine_path(time: Tensor) -> PathCoefficients:
    sine, cosine = (time * math.pi / 2).sin(), (time * math.pi / 2).cos()
    return PathCoefficients(sine, cosine, cosine * math.pi / 2, -sine * math.pi / 2)


def _evaluate_variance_preserving_path(time: Tensor) -> PathCoefficients:
    time = time.clamp(max=0.995)  # the velocity diverges at 1
    noise = (1 - time**2).sqrt()
    return PathCoefficients(time, noise, torch.ones_like(time), -time / noise)


PATHS: dict[str, Callable[[Tensor], PathCoefficients]] = {
    "linear": _evaluate_linear_path,
    "cosine": _evaluate_cosine_path,
    "variance_preserving": _evaluate_variance_preserving_path,
}


def compute_training_pair(
    path: str, noise: Tensor, data: Tensor, time: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the state at a time on the path, and the velocity to regress there."""
    coefficients = PATHS[path](time)
    return (
        coefficients.data * data + coefficients.noise * noise,
        coefficients.data_rate * data + coefficients.noise_rate * noise,
    )


def integrate_flow(velocity: Velocity, noise: Tensor, step_count: int, solver: Solver) -> Tensor:
    """Integrate from noise to data in equal steps. An Euler step takes one call, and Heun's two."""
    if step_count < 1 or solver not in ("euler", "heun"):
        raise ValueError(
            f"Expected at least one step of euler or heun, got {step_count} of {solver}."
        )
    state = noise
    for step in range(step_count):
        raise_if_cancelled()
        slope = velocity(state, step / step_count)
        if solver == "heun":
            slope = (slope + velocity(state + slope / step_count, (step + 1) / step_count)) / 2
        state = state + slope / step_count
    return state
