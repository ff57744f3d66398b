"""The paper's comparison (its Table 2), and its studies of paths, repulsion, steps and size."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import combinations, product
from pathlib import Path

from cranioshape.completion.flow_matching import PATHS
from cranioshape.schema.errors import InputError
from training.experiment import PRETRAINED_METHOD, Experiment, Scores
from training.medpcfm import datasets
from training.medpcfm.budgets import Budget, NetworkSpec
from training.medpcfm.encoder_decoder import EncoderDecoder
from training.medpcfm.examples import prepare_cases
from training.medpcfm.figures import write_comparison, write_variability
from training.medpcfm.method import InferenceSettings
from training.medpcfm.pcdiff import PCDiff
from training.medpcfm.pcfm import PCFM
from training.medpcfm.runner import MethodFactory, MethodRunner, Run
from training.medpcfm.trainings import list_trainings
from training.medpcfm.unet3d import UNet3D
from training.medpcfm.vnet import VNet
from training.run_plan import print_plan
from training.tables import plot_curves, plot_methods, write_significance_tests, write_table

_LINEAR_PCFM, _COSINE_PCFM = "PCFM w/ PTv3 (Linear)", "PCFM w/ PTv3 (Cosine)"
_ENCODER_DECODER = "PTv3 Encoder-Decoder"
_REPULSION_WEIGHTS = (0, 30, 300)


def create_method_factories(point_count: int) -> dict[str, MethodFactory]:
    pvcnn, ptv3 = (NetworkSpec(backbone, "base", point_count) for backbone in ("pvcnn", "ptv3"))
    return {
        "PCDiff w/ PVCNN": partial(PCDiff, pvcnn),
        "PCDiff w/ PTv3": partial(PCDiff, ptv3),
        "PCFM w/ PVCNN": partial(PCFM, pvcnn),
        _LINEAR_PCFM: partial(PCFM, ptv3),
        _COSINE_PCFM: partial(PCFM, ptv3, path="cosine"),
        _ENCODER_DECODER: partial(EncoderDecoder, ptv3),
        "V-Net": VNet,
        "3D U-Net": UNet3D,
    }


def _format_path_label(
    size: str, point_count: int, path: str = "linear", is_contrastive: bool = False
) -> str:
    name = f"PCFM, {size}, {point_count} points, {path}"
    return f"{name}, contrastive" if is_contrastive else name


def _format_repulsion_label(size: str, point_count: int, weight: int) -> str:
    return f"Encoder-decoder, {size}, {point_count} points, repulsion {weight}"


def list_runs(budget: Budget) -> dict[str, dict[str, Run]]:
    """Return the runs by the name of their table, and then by the label of their row."""
    factories, levels = create_method_factories(budget.point_count), budget.meshing_levels
    inference = InferenceSettings(meshing_levels=levels)
    tables = {"results": {name: Run(name, each, inference) for name, each in factories.items()}}
    if not budget.has_ablations:
        return tables

    # These two studies use the networks of the main table.
    step_runs = [
        Run(name, factories[name], InferenceSettings(count), f", {count} steps")
        for name in list(factories)[:4]
        for count in (budget.diffusion_steps if name.startswith("PCDiff") else budget.time_points)
    ]
    aggregation_runs = [
        Run(
            _LINEAR_PCFM,
            factories[_LINEAR_PCFM],
            InferenceSettings(None, count, levels),
            f", {count} resamplings",
        )
        for count in budget.resamplings
    ]
    tables["steps"] = {run.score_name: run for run in step_runs}
    tables["aggregation"] = {run.score_name: run for run in aggregation_runs}

    main_names = {
        _format_path_label("base", budget.point_count, "linear"): _LINEAR_PCFM,
        _format_path_label("base", budget.point_count, "cosine"): _COSINE_PCFM,
        _format_repulsion_label("base", budget.point_count, 0): _ENCODER_DECODER,
    }
    study_factories: dict[str, dict[str, MethodFactory]] = {"paths": {}, "repulsion": {}}
    for size, point_count in product(budget.sizes, budget.point_counts):
        spec = NetworkSpec("ptv3", size, point_count)
        for path, is_contrastive in product(PATHS, (False, True)):
            label = _format_path_label(size, point_count, path, is_contrastive)
            study_factories["paths"][label] = partial(
                PCFM, spec, path=path, is_contrastive=is_contrastive
            )
        for weight in _REPULSION_WEIGHTS:
            study_factories["repulsion"][_format_repulsion_label(size, point_count, weight)] = (
                partial(EncoderDecoder, spec, repulsion_weight=weight)
            )
    return tables | {
        table_name: {
            label: Run(main_names.get(label, label), factory, InferenceSettings(), ", points")
            for label, factory in rows.items()
        }
        for table_name, rows in study_factories.items()
    }


def _write_study_plots(
    runner: MethodRunner, table_name: str, runs: Mapping[str, Run], rows: Mapping[str, Scores]
) -> None:
    budget, directory = runner.budget, runner.experiment.output_directory
    sizes, counts = budget.sizes, budget.point_counts
    if table_name in ("steps", "aggregation"):
        curves = defaultdict(list)
        for label, run in runs.items():
            curves[run.name].append(rows[label])
        metrics = ("seconds", "chamfer") if table_name == "steps" else ("resamplings", "dice")
        plot_curves(directory / f"{table_name}.png", curves, *metrics)
    elif table_name == "paths":
        by_size = {size: [rows[_format_path_label(size, n)] for n in counts] for size in sizes}
        by_count = {f"{n} points": [rows[_format_path_label(s, n)] for s in sizes] for n in counts}
        plot_curves(directory / "scaling-points.png", by_size, "points", "chamfer")
        plot_curves(directory / "scaling-size.png", by_count, "parameters", "chamfer")
    else:
        labels = [
            _format_repulsion_label("base", budget.point_count, w) for w in _REPULSION_WEIGHTS
        ]
        pairs = list(combinations(labels, 2))
        write_significance_tests(directory / "repulsion-tests.csv", rows, "chamfer", pairs)
        run_names = {
            f"Repulsion {w}": runs[_format_repulsion_label(sizes[0], counts[0], w)].score_name
            for w in _REPULSION_WEIGHTS
        }
        write_comparison(runner, directory / "figure-repulsion.png", run_names)


def reproduce(
    experiment: Experiment,
    budget: Budget,
    scored_split: str,
    skullfix: Sequence[Path] = (),
    skullbreak: Sequence[Path] = (),
    mandibles: Path | None = None,
    intact: Path | None = None,
) -> None:
    cases = [
        *(datasets.list_skull_cases("skullfix", *skullfix) if skullfix else ()),
        *(datasets.list_skull_cases("skullbreak", *skullbreak) if skullbreak else ()),
        *(
            datasets.list_mandible_cases(mandibles, budget.simulated_spacing_mm)
            if mandibles
            else ()
        ),
        *(datasets.list_simulated_cases(intact, budget) if intact else ()),
    ] or list(datasets.list_default_cases(budget, scored_split))
    tables = list_runs(budget)
    runs = [run for table in tables.values() for run in table.values()]
    print_plan(experiment, list_trainings(budget, runs, cases, experiment.device))
    with experiment.process_group.main_process_first():
        examples, evaluation_cases = prepare_cases(experiment, budget, cases, scored_split)
    scored_anatomies = {case.anatomy for members in evaluation_cases.values() for case in members}
    if untrained_anatomies := scored_anatomies - set(examples):
        raise InputError(
            f"cannot score a {untrained_anatomies.pop()}: the training cases include none"
        )
    runner = MethodRunner(experiment, budget, examples, evaluation_cases)
    main_runs = tables.pop("results")
    results = {name: runner.get_scores(run) for name, run in main_runs.items()}
    # The pretrained networks were trained on SkullFix, whose scans SkullBreak also uses.
    is_held_out = not (skullfix or skullbreak)
    label = PRETRAINED_METHOD
    if not is_held_out:
        label += " (may have trained on these skulls)"
    results[label] = runner.get_pretrained_scores()
    reference_method = PRETRAINED_METHOD if is_held_out else _LINEAR_PCFM
    directory, is_main_process = (
        experiment.output_directory,
        experiment.process_group.is_main_process,
    )
    if is_main_process:
        write_table(directory, "results", results)
        plot_methods(directory / "results.png", results, ("chamfer_mm", "dice", "hd95_mm"))
        pairs = [(reference_method, name) for name in main_runs if name != reference_method]
        write_significance_tests(directory / "tests.csv", results, "dice", pairs)
        run_names = {name: name for name in (*main_runs, PRETRAINED_METHOD)}
        write_comparison(runner, directory / "figure-comparison.png", run_names)
        write_variability(runner, directory / "figure-variability.png", _LINEAR_PCFM)
    for table_name, study_runs in tables.items():
        rows = {label: runner.get_scores(run) for label, run in study_runs.items()}
        if is_main_process:
            write_table(directory, table_name, rows)
            _write_study_plots(runner, table_name, study_runs, rows)
