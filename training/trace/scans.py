"""Raw scans, aligned and centred by the head locator. The paper aligned them manually."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.transforms import build_affine, get_scale_factor
from cranioshape.io.files import collect_named_inputs
from cranioshape.io.meshes import MESH_SUFFIXES
from cranioshape.schema.errors import InputError, prefix_input_errors
from cranioshape.trace.locate import locate_head
from cranioshape.trace.point_pool import PointPool
from cranioshape.trace.simulated_scans import simulate_scan
from training.data_files import get_data_directory
from training.experiment import Experiment
from training.ground_truth import read_mesh_mm
from training.splits import TRAIN, assign_splits
from training.trace.budgets import SPLIT_SIZES, Budget

_log = logging.getLogger(__name__)
# A clinic's camera sees the head and shoulders, not the room.
_FIELD_OF_VIEW_RADIUS_MM = 200.0
_FIRST_SEED, _AUGMENTATION_STRENGTH = 5000, 0.3
type Loader = Callable[[], tuple[Mesh, Mesh | None]]


@dataclass(frozen=True)
class Scan:
    mesh_mm: Mesh
    truth_mm: Mesh | None
    points_mm: np.ndarray
    """In random order."""


def _compute_scan_arrays(load: Loader, point_count: int, device: torch.device) -> dict[str, Any]:
    scan, truth = load()
    to_frame = locate_head(PointPool(scan), device).scan_to_frame
    to_upright = build_affine(np.eye(3) / get_scale_factor(to_frame)) @ to_frame
    scan = scan.apply_transform(to_upright)
    scan = scan.select_triangles(
        np.linalg.norm(scan.triangle_centres, axis=1) < _FIELD_OF_VIEW_RADIUS_MM
    )
    if not len(scan.triangles):
        raise InputError("no head found; scans must be in millimetres or metres")
    arrays = {
        "points": scan.sample_surface(point_count, np.random.default_rng(0))[0].astype(np.float32)
    }
    for name, mesh in (("scan", scan), ("truth", truth and truth.apply_transform(to_upright))):
        if mesh:
            arrays |= {name: mesh.vertices.astype(np.float32), f"{name}_triangles": mesh.triangles}
    return arrays


def _read_scan_and_truth(
    scan_path: Path, truth_path: Path | None = None
) -> tuple[Mesh, Mesh | None]:
    return read_mesh_mm(scan_path), read_mesh_mm(truth_path) if truth_path else None


def _create_loaders(directory: Path | None) -> tuple[str, dict[str, Loader]]:
    if directory:
        paths = collect_named_inputs([directory], MESH_SUFFIXES)
        return "own", {name: partial(_read_scan_and_truth, path) for name, path in paths.items()}
    seeds = range(_FIRST_SEED, _FIRST_SEED + sum(SPLIT_SIZES))
    return "simulated", {
        str(seed): partial(simulate_scan, seed, _AUGMENTATION_STRENGTH) for seed in seeds
    }


def _create_cohort_loaders() -> dict[str, Loader]:
    directory = get_data_directory() / "heads/cohort"
    scan_paths = sorted((directory / "scans").glob("*.ply"))
    return {
        path.stem: partial(_read_scan_and_truth, path, directory / "truth" / path.name)
        for path in scan_paths
    }


def count_training_scans(budget: Budget, directory: Path | None) -> int:
    splits = assign_splits(_create_loaders(directory)[1], SPLIT_SIZES)
    count = list(splits.values()).count(TRAIN)
    return min(count, budget.max_scan_counts[0]) if budget.max_scan_counts else count


def prepare_scans(
    experiment: Experiment, budget: Budget, directory: Path | None, scored_split: str
) -> tuple[np.ndarray, dict[str, list[Scan]]]:
    """Return (S, T, 3) points of the training scans, and each data set's scans to score."""

    def load_scans(
        dataset: str, loaders: dict[str, Loader], max_count: int | None
    ) -> Iterator[Scan]:
        for name, load in list(loaders.items())[:max_count]:
            with (
                prefix_input_errors(name),
                experiment.get_cached_arrays(
                    f"{dataset}/{name}",
                    partial(_compute_scan_arrays, load, budget.target_count, experiment.device),
                ) as file,
            ):
                arrays = dict(file)
            scan, truth = (
                Mesh(arrays[key].astype(float), arrays[f"{key}_triangles"])
                if key in arrays
                else None
                for key in ("scan", "truth")
            )
            assert scan
            yield Scan(scan, truth, arrays["points"])

    dataset, loaders = _create_loaders(directory)
    splits = assign_splits(loaders, SPLIT_SIZES)
    training, held_out = (
        {name: load for name, load in loaders.items() if splits[name] == split}
        for split in (TRAIN, scored_split)
    )
    if len(held_out) < 3:
        raise InputError(
            f"{directory}: the {scored_split} split has {len(held_out)} scans (minimum 3); "
            "give at least 24 scans"
        )
    max_training_count, max_scored_count = budget.max_scan_counts or (None, None)
    scored_loaders = {dataset: held_out} | (
        {} if directory else {"cohort": _create_cohort_loaders()}
    )
    _log.info("Preparing the scans")
    return (
        np.array([scan.points_mm for scan in load_scans(dataset, training, max_training_count)]),
        {
            name: list(load_scans(name, dataset_loaders, max_scored_count))
            for name, dataset_loaders in scored_loaders.items()
        },
    )
