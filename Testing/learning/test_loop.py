import itertools
from dataclasses import replace

import pytest
import torch

from cranioshape.learning import loop
from cranioshape.learning.loop import Schedule, train_network
from cranioshape.networks.layers import build_mlp


def create_problem(interrupt_at=None):
    torch.manual_seed(0)
    network, calls = build_mlp(2, 32, 32, 1), itertools.count()

    def compute_losses(_=0):
        if next(calls) == interrupt_at:
            raise KeyboardInterrupt
        inputs = torch.randn(64, 2)
        return {"loss": (network(inputs)[:, 0] - inputs.prod(1)).square().mean()}

    return network, compute_losses


def test_training_reduces_the_loss(tmp_path):
    network, compute_losses = create_problem()
    train_network(
        network,
        compute_losses,
        Schedule(steps=300, learning_rate=0.02),
        tmp_path / "run.checkpoint",
    )
    assert compute_losses()["loss"] < 0.02


def test_resumed_run_equals_an_uninterrupted_one(tmp_path):
    schedule = Schedule(steps=20, checkpoint_every_s=0)
    uninterrupted, compute_losses = create_problem()
    train_network(uninterrupted, compute_losses, schedule, tmp_path / "unbroken.checkpoint")

    with pytest.raises(KeyboardInterrupt):
        train_network(*create_problem(interrupt_at=12), schedule, tmp_path / "run.checkpoint")
    resumed, compute_losses = create_problem(interrupt_at=8)  # it has only eight steps left to take
    assert train_network(resumed, compute_losses, schedule, tmp_path / "run.checkpoint") == 20
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict())


def test_moving_average_lags_behind_and_survives_a_resumption(tmp_path):
    plain = Schedule(steps=20, warm_up_steps=1, uses_muon=False, checkpoint_every_s=0)
    averaged, updates = replace(plain, average_decay=0.9), {}
    with pytest.raises(KeyboardInterrupt):
        train_network(*create_problem(interrupt_at=12), averaged, tmp_path / "resumed")
    for name, schedule in (("plain", plain), ("unbroken", averaged), ("resumed", averaged)):
        network, compute_losses = create_problem()
        start = network[2].weight.detach().clone()
        train_network(network, compute_losses, schedule, tmp_path / name)
        updates[name] = network[2].weight.detach() - start
    torch.testing.assert_close(updates["resumed"], updates["unbroken"])
    assert 0.5 < updates["unbroken"].norm() / updates["plain"].norm() < 0.95


def test_run_killed_while_it_saves_keeps_its_last_checkpoint(tmp_path, monkeypatch):
    train_network(*create_problem(), Schedule(steps=3), tmp_path / "run.checkpoint")

    def save_partially(_, path):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch, "save", save_partially)
        train_network(*create_problem(), Schedule(steps=5), tmp_path / "run.checkpoint")
    assert (
        train_network(
            *create_problem(interrupt_at=2), Schedule(steps=5), tmp_path / "run.checkpoint"
        )
        == 5
    )


def test_training_stops_at_its_time_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(loop.time, "monotonic", itertools.count().__next__)
    assert (
        train_network(
            *create_problem(), Schedule(steps=1000, seconds=7), tmp_path / "run.checkpoint"
        )
        == 7
    )


def test_held_out_scores_are_recorded_without_changing_the_run(tmp_path):
    schedule, records = Schedule(steps=40, checkpoint_every_s=0), []
    expected, compute_losses = create_problem()
    train_network(expected, compute_losses, schedule, tmp_path / "plain")

    network, compute_losses = create_problem()

    def validate():
        assert not network.training
        return {"loss": float(compute_losses()["loss"])}

    def record(_, means):
        records.append(means)

    train_network(
        network,
        compute_losses,
        schedule,
        tmp_path / "validated",
        on_checkpoint=record,
        validate=validate,
    )
    torch.testing.assert_close(network.state_dict(), expected.state_dict())
    assert sum("held_out_loss" in means for means in records) == 11
    assert "held_out_loss" in records[-1]


def test_training_without_a_budget_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="budget"):
        train_network(*create_problem(), Schedule(), tmp_path / "run.checkpoint")


def test_muon_optimises_hidden_matrices_except_declared_adam_parameters():
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.output = torch.nn.Linear(16, 16), torch.nn.Linear(16, 16)

        def get_adam_parameters(self):
            return list(self.output.parameters())

    network = torch.nn.Sequential(torch.nn.Linear(3, 16), Block())
    assert list(map(id, loop.select_muon_parameters(network))) == [id(network[1].head.weight)]
