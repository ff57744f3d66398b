import math

import pytest
import torch

from cranioshape.completion.flow_matching import PATHS, compute_training_pair, integrate_flow


@pytest.mark.parametrize("path", PATHS)
def test_path_runs_from_noise_to_data_at_its_stated_velocity(path):
    times = torch.tensor([0, 0.2, 0.5, 0.9, 1], dtype=torch.float64, requires_grad=True)
    states, velocities = compute_training_pair(path, torch.tensor(0.5), torch.tensor(3.0), times)
    assert states[[0, -1]].tolist() == pytest.approx([0.5, 3], abs=0.05)
    assert velocities.isfinite().all()
    torch.testing.assert_close(torch.autograd.grad(states.sum(), times)[0][:-1], velocities[:-1])


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("solver", ["euler", "heun"])
def test_exact_field_transports_noise_to_gaussian(path, solver):
    mean, std = 2.0, 0.5

    def compute_velocity(states, time):
        coefficients = PATHS[path](torch.tensor(time))
        variance = (coefficients.data * std) ** 2 + coefficients.noise**2
        growth = (
            coefficients.data * coefficients.data_rate * std**2
            + coefficients.noise * coefficients.noise_rate
        ) / variance
        return coefficients.data_rate * mean + growth * (states - coefficients.data * mean)

    noise = torch.tensor([-1.0, 0, 1])
    torch.testing.assert_close(
        integrate_flow(compute_velocity, noise, 200, solver), mean + std * noise, atol=0.02, rtol=0
    )


@pytest.mark.parametrize(("solver", "gain"), [("euler", 2), ("heun", 4)])
def test_doubling_steps_reduces_error_by_solver_order(solver, gain):
    coarse, fine = (
        integrate_flow(lambda x, _: x, torch.ones(1), n, solver) - math.e for n in (16, 32)
    )
    assert (coarse / fine).item() == pytest.approx(gain, rel=0.05)
