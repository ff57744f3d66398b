import csv
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from cranioshape.learning.loop import Schedule
from cranioshape.schema.errors import InputError
from training.__main__ import main
from training.experiment import PRETRAINED_METHOD, Experiment
from training.medpcfm.budgets import BUDGETS
from training.medpcfm.reproduce import create_method_factories
from training.run_plan import PlannedTraining, print_plan
from training.splits import assign_splits
from training.tables import write_significance_tests
from training.trace.reproduce import METHODS

# CranioShape 0.4.0 wrote these with each budget's defaults.
PROTOCOL_DIRECTORY = Path(__file__).parents[1] / "data/protocols-0.4.0"
EXPECTED = {
    "trace": (
        METHODS,
        {"simulated", "cohort"},
        {"p2f_mm", "s2s_mm", "topo", "compactness", "generalisation_mm", "correspondence_mm"},
        ["cascade.csv", "losses.csv", "runs/dg-trace.safetensors"]
        + [f"figure-{name}.png" for name in ("comparison", "ranking", "modes", "ablations")],
    ),
    "medpcfm": (
        create_method_factories(0),
        {"skullfix", "skullbreak_like", "mandible"},
        {"chamfer", "chamfer_mm", "dice", "boundary_dice", "hd95_mm"},
        ["steps.png", "aggregation.csv", "paths.csv", "scaling-size.png", "repulsion-tests.csv"]
        + [f"figure-{name}.png" for name in ("comparison", "variability", "repulsion")],
    ),
}


def read_csv_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("paper", EXPECTED)
def test_smoke_budget_scores_every_method_and_rerun_uses_cache(
    data_directory, tmp_path, paper, capsys, monkeypatch
):
    names, datasets, metrics, files = EXPECTED[paper]
    command = ["reproduce", paper, "--budget", "smoke", "--out", str(tmp_path)]
    # The studies' runs differ only in their sizes, so one point count suffices.
    monkeypatch.setitem(BUDGETS, "smoke", replace(BUDGETS["smoke"], point_counts=(400,)))
    main(command)
    listed_count = int(capsys.readouterr().out.split()[0])
    assert listed_count == len(list((tmp_path / "runs").glob("*.checkpoint")))
    rows = read_csv_rows(tmp_path / "results.csv")
    assert list(rows[0]) == ["method", "dataset", "metric", "value"]
    values = {(row["method"], row["dataset"], row["metric"]): float(row["value"]) for row in rows}
    expected_keys = {
        (name, dataset, metric)
        for name in (*names, PRETRAINED_METHOD)
        for dataset in datasets
        for metric in metrics
    }
    assert expected_keys <= set(values) and np.isfinite(list(values.values())).all()
    error_metric = "s2s_mm" if paper == "trace" else "chamfer_mm"
    for dataset in datasets:
        assert values[PRETRAINED_METHOD, dataset, error_metric] < min(
            values[name, dataset, error_metric] for name in names
        )
    for file in (*files, "results.md", "results.png", "tests.csv"):
        assert (tmp_path / file).stat().st_size > 80
    assert any((tmp_path / "runs/tensorboard").rglob("events.*"))

    modification_times_ns = {
        path: path.stat().st_mtime_ns for path in (tmp_path / "runs").glob("*.checkpoint")
    }
    main([*command, "--no-ablations"])
    assert capsys.readouterr().out.startswith("0 of ")
    assert read_csv_rows(tmp_path / "results.csv") == rows
    assert all(
        path.stat().st_mtime_ns == time_ns for path, time_ns in modification_times_ns.items()
    )
    with pytest.raises(InputError, match='with the setting "seed": 0, but this run has "seed": 1'):
        main([*command, "--seed", "1"])


def test_output_directory_with_unrelated_files_is_rejected_unchanged(tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(InputError, match=r"has no protocol\.json"):
        main(["reproduce", "trace", "--budget", "smoke", "--out", str(tmp_path)])
    assert [path.name for path in tmp_path.iterdir()] == ["results.csv"]


def test_only_selected_runs_execute_and_unknown_name_is_reported(tmp_path):
    experiment = Experiment(tmp_path, torch.device("cpu"), selected_runs=("point2ssm++", "v-nett"))
    scores = [
        experiment.get_scores(name, lambda: 2, lambda value: {"d": {"m": [value]}})
        for name in ("Point2SSM", "Point2SSM++")
    ]
    assert scores == [{}, {"d": {"m": [2]}}]
    with pytest.raises(InputError, match="unknown run 'v-nett'"):
        experiment.require_known_runs()


@pytest.mark.parametrize("budget", ["smoke", "small", "paper"])
@pytest.mark.parametrize("paper", EXPECTED)
def test_released_protocol_is_resumed(tmp_path, monkeypatch, paper, budget):
    released_text = (PROTOCOL_DIRECTORY / f"{paper}-{budget}.json").read_text()
    (tmp_path / "resumed").mkdir()
    (tmp_path / "resumed/protocol.json").write_text(released_text)
    monkeypatch.setattr(f"training.{paper}.reproduce.reproduce", lambda *_: None)
    for name in ("resumed", "new"):
        main(["reproduce", paper, "--budget", budget, "--out", str(tmp_path / name)])
        assert (tmp_path / name / "protocol.json").read_text() == released_text


def test_consistent_difference_in_eight_cases_is_significant(tmp_path):
    values = np.arange(1.0, 9.0)
    table = {
        name: {"d": {"m": list(values * factor)}}
        for name, factor in zip("abc", (1, 2, 1), strict=True)
    }
    write_significance_tests(tmp_path / "tests.csv", table, "m", [("a", "b"), ("a", "c")])
    assert [float(row["p_holm"]) for row in read_csv_rows(tmp_path / "tests.csv")] == [0.0156, 1]


def test_holm_correction_is_monotonic_and_omits_unscored_pairs(tmp_path):
    values = np.arange(1.0, 9.0)
    table = {
        name: {"d": {"m": list(values * factor)}}
        for name, factor in zip("abc", (1, 2, 3), strict=True)
    }
    table["a"]["unpaired"] = {"m": list(values)}
    write_significance_tests(
        tmp_path / "tests.csv", table, "m", [("a", "b"), ("a", "c"), ("a", "absent")]
    )
    rows = read_csv_rows(tmp_path / "tests.csv")
    assert [(row["p"], row["p_holm"]) for row in rows] == [("0.00781", "0.0156")] * 2


@pytest.mark.parametrize("sizes", [(151, 25, 25), (103, 14, 30), (90, 10)])
def test_splits_have_published_sizes_and_ignore_name_order(sizes):
    names = [f"{number:03}" for number in range(sum(sizes))]
    splits = assign_splits(names, sizes)
    counts = [list(splits.values()).count(name) for name in ("train", "validation", "test")]
    assert tuple(filter(None, counts)) == sizes and assign_splits(names[::-1], sizes) == splits


def test_plan_scales_a_measured_step_and_omits_scored_runs(tmp_path, capsys, monkeypatch):
    clock = SimpleNamespace(perf_counter=iter([0.0, 0.5]).__next__)
    monkeypatch.setattr("training.run_plan.time", clock)
    schedules = {
        "by steps": Schedule(steps=7200),
        "same network": Schedule(steps=7200, seconds=3600),
        "by seconds": Schedule(seconds=3600),
        "scored": Schedule(seconds=9000),
    }
    (tmp_path / "scores").mkdir()
    (tmp_path / "scores/scored.json").write_text("{}")
    loss = torch.ones((), requires_grad=True)
    trainings = [
        PlannedTraining(name, [name], schedule, 4, "network", lambda _: loss.square)
        for name, schedule in schedules.items()
    ]
    print_plan(Experiment(tmp_path, torch.device("cpu")), trainings)
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()] == [
        "3 of 4 trainings are to be run on cpu:",
        "by steps 7,200 steps 4 hours",
        "same network 7,200 steps 60 minutes",
        "by seconds 60 minutes",
        "Estimated training time: 6 hours. Preparing and scoring add to it.",
    ]
