"""Score the weights of `train_small_pcfm` on the validation skulls."""

import argparse
import hashlib
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from cranioshape.networks.weights import load_arrays
from cranioshape.runtime.device import select_device
from training.experiment import Experiment
from training.medpcfm.budgets import BUDGETS, NetworkSpec
from training.medpcfm.datasets import list_default_cases
from training.medpcfm.examples import prepare_cases
from training.medpcfm.method import InferenceSettings
from training.medpcfm.pcfm import PCFM
from training.medpcfm.runner import MethodRunner
from training.splits import TEST
from training.tables import write_table

BUDGET = replace(
    BUDGETS["small"], max_bone_count=0, point_counts=(2048,), width_divisor=1, time_points=(40,)
)
# Eight samples have as many points as one sample in the paper's main table.
_INFERENCE = InferenceSettings(resamplings=8, meshing_levels=BUDGET.meshing_levels)


def create_runner(output_directory: Path) -> MethodRunner:
    experiment = Experiment(output_directory, select_device())
    cases = [case for case in list_default_cases(BUDGET, TEST) if case.dataset != "mandible"]
    return MethodRunner(experiment, BUDGET, *prepare_cases(experiment, BUDGET, cases, TEST))


@torch.no_grad()
def write_scores(runner: MethodRunner, method: PCFM, run_name: str) -> None:
    score_case = partial(runner.score_case, _INFERENCE, {"skull": (method, 0)})
    scores = runner.score_datasets(run_name, ["skull"], score_case)
    for metrics in scores.values():
        del metrics["training_steps"]  # the weights file does not record it
    write_table(runner.experiment.output_directory, "results", {"PCFM, small": scores})


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    options = parser.parse_args(arguments)
    method = PCFM(NetworkSpec("ptv3", "small", BUDGET.point_count), BUDGET, "skull")
    method.flow.load_state_dict(load_arrays(options.weights)[0])
    runner = create_runner(options.out)
    run_name = hashlib.sha256(options.weights.read_bytes()).hexdigest()[:12]
    write_scores(runner, method.to(runner.experiment.device).eval(), run_name)


if __name__ == "__main__":
    main()
