"""The optional stage of `model` that trains TRACE on the given scans."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from cranioshape.jobs.fitting import (
    ADAPTED_PREFIX,
    CACHE_DIRECTORY,
    get_weights_path,
    load_fitter,
    read_record_scan,
)
from cranioshape.networks.weights import load_arrays, save_network
from cranioshape.runtime.progress import track_progress
from cranioshape.schema.errors import InputError
from cranioshape.shape_model.records import ScanRecord
from cranioshape.shape_model.study import Study
from cranioshape.storage.fitter_id import compute_fitter_id
from cranioshape.storage.hashing import hash_values
from cranioshape.trace.adapt import adapt_network, sample_training_view
from cranioshape.trace.fit import Fitter
from cranioshape.trace.network import Trace

_MAX_TRAINING_SCAN_COUNT = 64


def _select_training_records(records: Mapping[str, ScanRecord]) -> list[ScanRecord]:
    return list(records.values())[:: -(-len(records) // _MAX_TRAINING_SCAN_COUNT)]


def get_adapted_file_name(records: Mapping[str, ScanRecord], study: Study, step_count: int) -> str:
    """Name the weights by a hash of everything that determines their training."""
    hashes = sorted(record.scan_hash for record in _select_training_records(records))
    key = hash_values(compute_fitter_id(study).key, study.backbone, str(step_count), *hashes)
    return f"{ADAPTED_PREFIX}{key[:12]}.safetensors"


def _sample_views(records: list[ScanRecord], fitter: Fitter) -> list[np.ndarray]:
    views = []
    with track_progress("Finding the scans' poses", len(records), "scan") as report_progress:
        for count, record in enumerate(records, 1):
            with suppress(InputError):  # reported when the scan is fitted
                if (view := sample_training_view(fitter, read_record_scan(record)[0])) is not None:
                    views.append(view)
            report_progress(count)
    if not views:
        raise InputError("no scan is fit to adapt to; run without adapting to see why")
    return views


def adapt_study(
    study: Study,
    records: Mapping[str, ScanRecord],
    step_count: int,
    output_directory: Path,
    device: torch.device,
) -> Study:
    """Return `study` with weights trained on `records`, or on an even subset of many."""
    file_name = get_adapted_file_name(records, study, step_count)
    weights_path = output_directory / CACHE_DIRECTORY / file_name
    for path in (weights_path, output_directory / file_name):
        if path.exists():
            return replace(study, custom_weights_path=path)

    views = _sample_views(_select_training_records(records), load_fitter(study, device))
    arrays, network_settings = load_arrays(get_weights_path(study))
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        network = Trace.from_settings(network_settings).to(device)
        if is_pretrained := study.uses_network:
            network.load_state_dict(arrays)
        checkpoint_path = weights_path.with_suffix(".training")
        adapt_network(
            network, study.template, views, step_count, is_pretrained, checkpoint_path, device
        )
    save_network(weights_path, network, network_settings)
    return replace(study, custom_weights_path=weights_path)
