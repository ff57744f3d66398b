"""Train a method on each anatomy, and score it on each data set."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from cranioshape.completion.model import CompletionModel
from cranioshape.completion.reconstruction import reconstruct_bone
from cranioshape.geometry.sampling import sample_even_points
from cranioshape.learning.loop import Schedule
from cranioshape.schema.errors import InputError
from cranioshape.segmentation.bone import Bone
from training.experiment import (
    PRETRAINED_METHOD,
    Experiment,
    Scores,
    convert_epochs_to_steps,
    group_by_metric,
    slugify,
)
from training.medpcfm.budgets import Budget, TrainingProtocol
from training.medpcfm.examples import EvaluationCase, Examples
from training.medpcfm.method import InferenceSettings, Method, split_point_count
from training.medpcfm.metrics import compute_chamfer_metrics, compute_voxel_metrics

type MethodFactory = Callable[[Budget, str], Method]
type TrainedMethods = dict[str, tuple[Method, int]]
"""The trained method and its step count, by anatomy."""
type CaseResult = dict[str, float | np.ndarray]
"""The metrics, and the predicted points under `_POINTS_KEY`."""
_POINTS_KEY = "points_mm"
_TIME_WEIGHTS = {"skull": 2, "mandible": 1}


@dataclass(frozen=True)
class Run:
    name: str
    """Of the training. Runs with one name use one checkpoint."""
    factory: MethodFactory
    inference: InferenceSettings
    variation: str = ""
    """Empty for the main table. A study uses one anatomy."""

    @property
    def score_name(self) -> str:
        return self.name + self.variation

    def select_anatomies(self, anatomies: Iterable[str]) -> list[str]:
        return sorted(anatomies, reverse=True)[: 1 if self.variation else None]


def resolve_training(
    budget: Budget, published: TrainingProtocol, anatomy: str, case_counts: Mapping[str, int]
) -> tuple[Schedule, int]:
    """Return the schedule and the batch size, given each anatomy's number of training cases."""
    time_fraction = _TIME_WEIGHTS[anatomy] / sum(_TIME_WEIGHTS[other] for other in case_counts)
    protocol = budget.resolve_protocol(published, time_fraction)
    schedule = convert_epochs_to_steps(
        protocol.schedule, protocol.epoch_count, case_counts[anatomy], protocol.batch_size
    )
    return schedule, protocol.batch_size


def _get_case_cache_name(run_name: str, dataset: str, case: EvaluationCase) -> str:
    return f"scores/{slugify(run_name)}/{dataset}/{case.name}"


@dataclass(frozen=True)
class MethodRunner:
    experiment: Experiment
    budget: Budget
    examples: dict[str, Examples]
    evaluation_cases: dict[str, list[EvaluationCase]]

    def _train_method(self, name: str, factory: MethodFactory, anatomy: str) -> tuple[Method, int]:
        torch.manual_seed(self.budget.schedule.seed)
        method = factory(self.budget, anatomy).to(self.experiment.device)
        case_counts = {each: len(examples.bone) for each, examples in self.examples.items()}
        schedule, batch_size = resolve_training(self.budget, method.protocol, anatomy, case_counts)
        steps = self.experiment.train(
            f"{name} {anatomy}",
            method,
            lambda progress: method.compute_losses(
                self.examples[anatomy].sample_batch(batch_size), progress
            ),
            schedule,
        )
        if self.experiment.process_group.is_main_process:
            method.export(self.get_weights_path(name, anatomy))
        return method, steps

    def get_weights_path(self, name: str, anatomy: str) -> Path:
        return self.experiment.output_directory / "runs" / slugify(name) / f"{anatomy}.safetensors"

    def load_points_mm(self, name: str, dataset: str, case: EvaluationCase) -> np.ndarray | None:
        """Return the points that the run `name` predicted, or None if it has stored none."""
        cache_name = _get_case_cache_name(name, dataset, case)
        if not (path := self.experiment.output_directory / f"data/{cache_name}.npz").exists():
            return None
        with np.load(path) as arrays:
            return arrays.get(_POINTS_KEY)

    def score_datasets(
        self,
        name: str,
        anatomies: Iterable[str],
        score: Callable[[EvaluationCase], CaseResult],
    ) -> Scores:
        """Meshing can take minutes a case, so cases are sharded and each score is cached."""

        def get_case_scores(dataset: str, case: EvaluationCase) -> dict[str, float]:
            cache_name = _get_case_cache_name(name, dataset, case)
            with self.experiment.get_cached_arrays(cache_name, partial(score, case)) as scores:
                return {metric: float(scores[metric]) for metric in scores if metric != _POINTS_KEY}

        scores = {}
        for dataset, cases in self.evaluation_cases.items():
            selected_cases = {case.name: case for case in cases if case.anatomy in anatomies}
            for case in self.experiment.process_group.select_shard(selected_cases).values():
                get_case_scores(dataset, case)
            self.experiment.process_group.barrier()
            if selected_cases:
                scores[dataset] = group_by_metric(
                    [get_case_scores(dataset, case) for case in selected_cases.values()]
                )
        return scores

    def score_case(
        self, inference: InferenceSettings, trained: TrainedMethods, case: EvaluationCase
    ) -> CaseResult:
        method, steps = trained[case.anatomy]
        completion, scores = method.complete(case, inference), {}
        if completion.surface_mm:
            bone, truth = case.load_masks(self.budget.scoring_stride)
            surface = completion.surface_mm.apply_transform(np.linalg.inv(case.to_atlas))
            scores = compute_voxel_metrics(surface, bone, truth, 1)
        return {
            **compute_chamfer_metrics(case, completion.points_mm),
            **scores,
            "seconds": completion.seconds,
            "resamplings": inference.resamplings,
            "parameters": sum(parameter.numel() for parameter in method.parameters()),
            "training_steps": steps,
            _POINTS_KEY: completion.points_mm.astype(np.float32),
        }

    def get_scores(self, run: Run) -> Scores:
        anatomies = run.select_anatomies(self.examples)
        return self.experiment.get_scores(
            run.score_name,
            lambda: {each: self._train_method(run.name, run.factory, each) for each in anatomies},
            lambda trained: self.score_datasets(
                run.score_name, trained, partial(self.score_case, run.inference, trained)
            ),
        )

    def _score_pretrained_case(self, case: EvaluationCase) -> CaseResult:
        (bone, truth), started_s = case.load_masks(), time.perf_counter()
        try:
            result = reconstruct_bone(
                Bone(bone), CompletionModel(self.experiment.device), case.anatomy
            )
            missing = result.estimate.missing
            surface = result.surface.apply_transform(case.to_atlas)
        except InputError:  # no defect was found, which scores as an empty prediction
            missing, surface = bone, case.bone_mm
        seconds = time.perf_counter() - started_s
        point_count = split_point_count(self.budget.point_count)[1]
        points_mm = sample_even_points(surface, point_count, np.random.default_rng(0))
        scores = compute_chamfer_metrics(case, points_mm)
        scores |= compute_voxel_metrics(missing, bone, truth, self.budget.scoring_stride)
        return {**scores, "seconds": seconds, _POINTS_KEY: points_mm.astype(np.float32)}

    def get_pretrained_scores(self) -> Scores:
        return self.experiment.get_scores(
            PRETRAINED_METHOD,
            lambda: self.examples,
            lambda anatomies: self.score_datasets(
                PRETRAINED_METHOD, anatomies, self._score_pretrained_case
            ),
        )
