"""The paper's comparison (its Figure 2) and ablations (Tables 1 and 2)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.spline import ThinPlateSpline
from cranioshape.jobs.fitting import load_fitter
from cranioshape.jobs.shape_views import cluster_template_vertices
from cranioshape.schema.settings import DEFAULT_BACKBONE, Analysis
from cranioshape.shape_model.study import Study
from cranioshape.trace.head_template import load_head_template
from cranioshape.trace.losses import TERM_WEIGHTS
from training.experiment import (
    PRETRAINED_METHOD,
    Experiment,
    Scores,
    convert_epochs_to_steps,
    slugify,
)
from training.run_plan import PlannedTraining, print_plan
from training.tables import plot_methods, write_significance_tests, write_table
from training.trace.autoencoder import Autoencoder
from training.trace.budgets import BATCH_SIZE, Budget
from training.trace.cpae import CPAE
from training.trace.dpc import DPC
from training.trace.figures import save_points, write_figures
from training.trace.isr import ISR
from training.trace.method import MM_PER_UNIT, Batch, Method
from training.trace.metrics import compute_scan_metrics
from training.trace.point2ssm import Point2SSM, Point2SSMPlusPlus
from training.trace.published import PublishedTrace
from training.trace.scans import Scan, count_training_scans, prepare_scans

type MethodFactory = Callable[[Budget], Method]
_ABLATION_BASELINE = "DG-TRACE"
METHODS: dict[str, MethodFactory] = {
    "PN-AE": partial(Autoencoder, "pointnet"),
    "DG-AE": partial(Autoencoder, "dgcnn"),
    "ISR": ISR,
    "DPC": DPC,
    "CPAE": CPAE,
    "Point2SSM": Point2SSM,
    "Point2SSM++": Point2SSMPlusPlus,
    "PN-TRACE": partial(PublishedTrace, "pointnet"),
    _ABLATION_BASELINE: partial(PublishedTrace, "dgcnn"),
    "PT-TRACE": partial(PublishedTrace, "ptv3"),
}
ABLATIONS: dict[str, dict[str, MethodFactory]] = {
    "cascade": {
        "Global alignment only": partial(PublishedTrace, "dgcnn", stage_count=0),
        "One deformation stage": partial(PublishedTrace, "dgcnn", stage_count=1),
    },
    "losses": {
        f"Without the {term} loss": partial(PublishedTrace, "dgcnn", omitted_loss=term)
        for term in TERM_WEIGHTS
    },
}
_PLOTTED_METRICS = ("p2f_mm", "s2s_mm", "topo", "generalisation_mm", "correspondence_mm")


def _to_input_tensor(points_mm: np.ndarray, device: torch.device) -> Tensor:
    return torch.tensor(points_mm / MM_PER_UNIT, dtype=torch.float32, device=device)


def _train_method(
    experiment: Experiment, budget: Budget, targets: Tensor, name: str, factory: MethodFactory
) -> tuple[Method, int]:
    torch.manual_seed(budget.schedule.seed)
    method = factory(budget).to(experiment.device)

    def compute_batch_losses(progress: float) -> dict[str, Tensor]:
        batch_targets = targets[torch.randperm(len(targets))[:BATCH_SIZE]]
        return method.compute_losses(Batch.sample(batch_targets, budget.point_count), progress)

    schedule = convert_epochs_to_steps(
        budget.schedule, budget.epoch_count, len(targets), BATCH_SIZE
    )
    steps = experiment.train(name, method, compute_batch_losses, schedule)
    if experiment.process_group.is_main_process:
        method.export(experiment.output_directory / "runs" / f"{slugify(name)}.safetensors")
    return method, steps


@dataclass(frozen=True)
class _Scorer:
    experiment: Experiment
    budget: Budget
    evaluation_scans: dict[str, list[Scan]]

    @cached_property
    def _scored_topology(self) -> tuple[np.ndarray, np.ndarray]:
        return cluster_template_vertices(load_head_template(), self.budget.scored_vertex_count)

    def _score_points(
        self,
        name: str,
        template_mm: np.ndarray,
        predict: Callable[[Scan], tuple[np.ndarray, np.ndarray]],
    ) -> Scores:
        """`predict` returns a scan's (K, 3) points, and the fitted template's scored vertices."""
        scores: Scores = {}
        for dataset, scans in self.evaluation_scans.items():
            points_mm, vertices_mm = zip(*map(predict, scans), strict=True)
            controls_mm = np.array(points_mm)
            if not scores and self.experiment.process_group.is_main_process:
                save_points(self.experiment.output_directory, name, template_mm, controls_mm)
            fits_mm = [Mesh(vertices, self._scored_topology[1]) for vertices in vertices_mm]
            scores[dataset] = compute_scan_metrics(scans, template_mm, controls_mm, fits_mm)
        return scores

    def score_method(self, name: str, trained: tuple[Method, int]) -> Scores:
        (method, steps), template = trained, load_head_template().mesh_mm
        point_count, device = self.budget.point_count, self.experiment.device

        def predict_mm(predict: Callable[[Tensor], Tensor], points_mm: np.ndarray) -> np.ndarray:
            predicted = predict(_to_input_tensor(points_mm[None, :point_count], device))
            return MM_PER_UNIT * predicted[0].double().cpu().numpy()

        on_template_mm = template.sample_surface(point_count, np.random.default_rng(0))[0]
        template_mm = predict_mm(method.locate_on_template, on_template_mm)
        vertices_mm = template.vertices[self._scored_topology[0]]
        warp = ThinPlateSpline(template_mm, vertices_mm, smoothing=0.5).to_matrix()

        def predict_and_warp(scan: Scan) -> tuple[np.ndarray, np.ndarray]:
            points_mm = predict_mm(method, scan.points_mm)
            return points_mm, warp @ points_mm

        scores = self._score_points(name, template_mm, predict_and_warp)
        return {dataset: each | {"training_steps": [steps]} for dataset, each in scores.items()}

    def score_pretrained(self, study: Study) -> Scores:
        fitter = load_fitter(study, self.experiment.device)
        controls = study.template.control_indices[: self.budget.control_count]

        def fit_scan(scan: Scan) -> tuple[np.ndarray, np.ndarray]:
            vertices_mm = fitter.fit_scan(scan.mesh_mm).vertices
            return vertices_mm[controls], vertices_mm[self._scored_topology[0]]

        template_mm = study.template.mesh_mm.vertices[controls]
        return self._score_points(PRETRAINED_METHOD, template_mm, fit_scan)


def list_trainings(budget: Budget, scan_count: int, device: torch.device) -> list[PlannedTraining]:
    def create_loss_function(factory: MethodFactory, batch_size: int) -> Callable[[], Tensor]:
        head = load_head_template().mesh_mm
        points_mm = head.sample_surface(budget.target_count, np.random.default_rng(0))[0]
        targets = _to_input_tensor(points_mm, device).expand(batch_size, -1, -1)
        method, batch = factory(budget).to(device), Batch.sample(targets, budget.point_count)
        return lambda: method.compute_losses(batch, 1.0)["loss"]

    factories = dict(METHODS)
    for variants in ABLATIONS.values() if budget.has_ablations else ():
        factories |= variants
    schedule = convert_epochs_to_steps(budget.schedule, budget.epoch_count, scan_count, BATCH_SIZE)
    return [
        PlannedTraining(
            name,
            [name],
            schedule,
            BATCH_SIZE,
            _ABLATION_BASELINE if name in ABLATIONS["losses"] else name,
            partial(create_loss_function, factory),
        )
        for name, factory in factories.items()
    ]


def reproduce(
    experiment: Experiment, budget: Budget, scored_split: str, scans: Path | None = None
) -> None:
    scan_count = count_training_scans(budget, scans)
    print_plan(experiment, list_trainings(budget, scan_count, experiment.device))
    with experiment.process_group.main_process_first():
        training_mm, evaluation_scans = prepare_scans(experiment, budget, scans, scored_split)
    train_method = partial(
        _train_method, experiment, budget, _to_input_tensor(training_mm, experiment.device)
    )
    scorer = _Scorer(experiment, budget, evaluation_scans)

    def score_methods(methods: dict[str, MethodFactory]) -> dict[str, Scores]:
        return {
            name: experiment.get_scores(
                name, partial(train_method, name, factory), partial(scorer.score_method, name)
            )
            for name, factory in methods.items()
        }

    create_pretrained = partial(Study, load_head_template(), DEFAULT_BACKBONE, Analysis())
    results = score_methods(METHODS) | {
        PRETRAINED_METHOD: experiment.get_scores(
            PRETRAINED_METHOD, create_pretrained, scorer.score_pretrained
        )
    }
    tables = {"results": results}
    for name, variants in ABLATIONS.items() if budget.has_ablations else ():
        tables[name] = score_methods(variants) | {_ABLATION_BASELINE: results[_ABLATION_BASELINE]}
    if experiment.process_group.is_main_process:
        for name, rows in tables.items():
            write_table(experiment.output_directory, name, rows)
            plot_methods(experiment.output_directory / f"{name}.png", rows, _PLOTTED_METRICS)
        write_significance_tests(
            experiment.output_directory / "tests.csv",
            results,
            "s2s_mm",
            [(PRETRAINED_METHOD, name) for name in METHODS],
        )
        write_figures(experiment.output_directory, *next(iter(evaluation_scans.items())), tables)
