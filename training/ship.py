"""Rebuild the pretrained files, and copy them into the package."""

import math
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from cranioshape.atlas.anatomy import ANATOMIES
from cranioshape.learning.loop import Schedule
from cranioshape.networks.weights import (
    get_pretrained_path,
    load_arrays,
    record_checksums,
    save_arrays,
)
from cranioshape.runtime.distributed import DistributedContext
from cranioshape.schema.errors import InputError
from cranioshape.trace.template import COARSE_CONTROL_COUNT
from training.recipes import RECIPES, RunConfig, run_recipe

# For each network: its step count, its batch size, and the networks that it depends on.
_PRETRAINING: dict[str, tuple[int, int, tuple[str, ...]]] = {
    "skull_pilot": (7750, 4, ()),
    "skull": (7750, 4, ()),
    "mandible_pilot": (1300, 6, ()),
    "mandible": (2450, 6, ()),
    "flow": (6200, 4, ("skull_pilot", "mandible_pilot")),
    "locator": (45_300, 6, ()),
    "trace_dgcnn": (50_700, 2, ()),
    "trace_ptv3": (15_800, 2, ("trace_dgcnn",)),
    "trace_pointnet": (24_700, 2, ("trace_dgcnn",)),
}
_FLOW_EXAMPLE_COUNT = 430
_DATASET_BY_FILE = {
    "skull_prior": "skull",
    "mandible_prior": "mandible",
    "head_template": "heads",
    "scan_props": "heads",
}
PRETRAINED_NAMES = (*_DATASET_BY_FILE, *(name for name in RECIPES if not name.endswith("_pilot")))


def prepare_data(
    dataset: str, prepared_directory: Path, bones_directory: Path | None = None
) -> None:
    # Imported here, as a machine that only trains has no VTK.
    if dataset == "heads":
        from training import prepare_heads

        prepare_heads.prepare_head_assets()
        return
    from training import prepare_bones

    if (prepared_directory / dataset).exists():
        raise InputError(
            f"{prepared_directory / dataset}: exists; delete it, or choose another --prepared"
        )
    prepared_directory.mkdir(parents=True, exist_ok=True)
    # A killed run must not leave a partial data set, which would look complete.
    with TemporaryDirectory(prefix=".unfinished-", dir=prepared_directory) as staging_directory:
        if bones_directory:
            prepare_bones.prepare_custom_bones(dataset, Path(staging_directory), bones_directory)
        else:
            prepare_bones.prepare_default_bones(dataset, Path(staging_directory))
        Path(staging_directory, dataset).rename(prepared_directory / dataset)


def _save_prior(anatomy: str, prepared_directory: Path, path: Path) -> None:
    occupancy = np.load(prepared_directory / anatomy / "atlas.npy").astype(np.float32)
    prior = {"atlas": torch.from_numpy(255 * occupancy).round().byte()}
    if anatomy == "skull":
        prior |= load_arrays(prepared_directory / anatomy / "vault.safetensors")[0]
        prior["examples_mm"] = prior["examples_mm"].half()
    save_arrays(path, prior, {})


def rebuild_pretrained_file(
    name: str,
    prepared_directory: Path,
    output_directory: Path,
    budget_fraction: float,
    device: torch.device,
    process_group: DistributedContext,
) -> None:
    """Write NAME.safetensors and its dependencies, resuming from any checkpoints."""
    dataset = _DATASET_BY_FILE.get(name, name.removesuffix("_pilot"))
    with process_group.main_process_first():
        needs_preparing = dataset == "heads" or (
            dataset in ANATOMIES and not (prepared_directory / dataset).exists()
        )
        if process_group.is_main_process and needs_preparing:
            prepare_data(dataset, prepared_directory)
        if process_group.is_main_process and name.endswith("_prior"):
            _save_prior(
                dataset, prepared_directory, output_directory / get_pretrained_path(name).name
            )
    if name in _PRETRAINING:
        step_count, batch_size, dependencies = _PRETRAINING[name]
        for dependency in dependencies:
            rebuild_pretrained_file(
                dependency,
                prepared_directory,
                output_directory,
                budget_fraction,
                device,
                process_group,
            )
        initial_weights = (
            output_directory / get_pretrained_path(dependencies[0]).name
            if dependencies and name.startswith("trace")
            else None
        )
        config = RunConfig(
            prepared_directory,
            output_directory,
            batch_size,
            round(budget_fraction * _FLOW_EXAMPLE_COUNT),
            device,
            False,
            COARSE_CONTROL_COUNT,
            process_group,
        )
        run_recipe(name, config, Schedule(math.ceil(budget_fraction * step_count)), initial_weights)


def copy_into_package(prepared_directory: Path, runs_directory: Path) -> None:
    """Copy the existing priors and weights, except the holdout estimators, into the package."""
    for name in ANATOMIES:
        if (prepared_directory / name / "atlas.npy").exists():
            _save_prior(name, prepared_directory, get_pretrained_path(f"{name}_prior"))
    for name in RECIPES:
        trained_path = runs_directory / f"{name}.safetensors"
        if trained_path.exists() and not name.endswith("_pilot"):
            shutil.copyfile(trained_path, get_pretrained_path(name))
    record_checksums()
