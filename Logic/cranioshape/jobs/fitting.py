"""Fits many scans on all cores, in bounded memory, and caches each fit as soon as it is made."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.repair import MeshDefects
from cranioshape.jobs.head_inputs import read_head_scan
from cranioshape.networks.weights import get_pretrained_path, load_network
from cranioshape.runtime.device import is_gpu_failure
from cranioshape.runtime.progress import track_progress
from cranioshape.runtime.threads import open_thread_pool
from cranioshape.schema.errors import InputError, WeightsError, describe_failure
from cranioshape.shape_model.records import ScanRecord, compute_surface_moments
from cranioshape.shape_model.study import Study
from cranioshape.storage.fits import read_scan_record, require_unchanged_scan, write_scan_record
from cranioshape.storage.fitter_id import compute_fitter_id
from cranioshape.storage.hashing import hash_values
from cranioshape.trace.fit import CustomTemplateFitter, Fitter, HeadFitter
from cranioshape.trace.network import Trace

type ScanReader = Callable[[ScanRecord], tuple[Mesh, MeshDefects]]
CACHE_DIRECTORY = ".resume"
"""Within the output directory. It holds the fits and the adapted weights of unfinished runs."""
ADAPTED_PREFIX = "adapted-"
# The memory for all concurrent fits, and an estimate of what one takes.
_MEMORY_BUDGET_BYTES, _BYTES_PER_FIT, _BYTES_PER_TRIANGLE = 2e9, 130e6, 400


def get_weights_path(study: Study) -> Path:
    return study.custom_weights_path or get_pretrained_path(f"trace_{study.backbone}")


def load_fitter(study: Study, device: torch.device) -> Fitter:
    network = load_network(get_weights_path(study), Trace, device) if study.uses_network else None
    if study.template.is_custom:
        return CustomTemplateFitter(study.template, network, device)
    return HeadFitter(network, device, is_pretrained=not study.custom_weights_path)


def read_record_scan(record: ScanRecord) -> tuple[Mesh, MeshDefects]:
    return read_head_scan(record.path, record.volume_options)


def read_recorded_scan(record: ScanRecord) -> Mesh:
    """Return the surface that was fitted. Raise `InputError` if its file has moved or changed."""
    require_unchanged_scan(record)
    return read_record_scan(record)[0]


def _get_cache_path(output_directory: Path, record: ScanRecord) -> Path:
    # Not by name, which an earlier run may have given to another of these scans.
    constraints_hash = hash_values(
        str(record.is_bare), *record.corrections, *record.corrections.values()
    )
    return output_directory / CACHE_DIRECTORY / f"{record.key}-{constraints_hash[:8]}.npz"


def _find_cached_fit(record: ScanRecord, output_directory: Path) -> ScanRecord | None:
    with suppress(InputError):  # a missing or damaged fit is made again
        cached = read_scan_record(_get_cache_path(output_directory, record))
        return replace(cached, path=record.path, is_accepted=record.is_accepted)
    return None


def remove_cached_fits(records: Iterable[ScanRecord], output_directory: Path) -> None:
    """Delete what a committed run cached. Other unfinished runs' fits remain."""
    cache_directory = output_directory / CACHE_DIRECTORY
    hashes = {record.scan_hash for record in records}
    with suppress(OSError):  # no cache, or not empty
        for path in list(cache_directory.iterdir()):
            if path.name.startswith((".", ADAPTED_PREFIX)) or path.name.split("-")[0] in hashes:
                path.unlink()
        cache_directory.rmdir()


def _fit_and_cache(
    record: ScanRecord, scan: Mesh, fitter: Fitter, refine: bool, output_directory: Path
) -> ScanRecord:
    find_target = fitter.template.find_correction_target
    landmarks = {name: point for name, point in record.corrections.items() if find_target(name)}
    # Hair and cloth do not show in a volume, whose leads and slice steps would pass for them.
    is_bare = record.is_bare or record.is_volume
    try:
        fit = fitter.fit_scan(scan, landmarks, is_bare, refine)
    except WeightsError:
        raise
    except Exception as error:
        if is_gpu_failure(error):  # no fault of the scan; `DeviceRunner` handles it
            raise
        return replace(record, failure=describe_failure(error))
    return write_scan_record(_get_cache_path(output_directory, record), record, fit)


def list_outdated_names(records: Mapping[str, ScanRecord], study: Study) -> list[str]:
    """Return the subjects whose fits would not correspond to new fits for `study`."""
    fitter_id = compute_fitter_id(study)
    return [name for name, each in records.items() if each.fit_path and each.fitter_id != fitter_id]


def fit_scans(
    records: Mapping[str, ScanRecord],
    study: Study,
    output_directory: Path,
    device: torch.device,
    read: ScanReader = read_record_scan,
) -> dict[str, ScanRecord]:
    """Return `records`, each with a fit or a failure. Stored and cached fits are reused."""
    fitter_id = compute_fitter_id(study)
    finished: dict[str, ScanRecord] = {}
    pending: dict[str, ScanRecord] = {}
    for name, record in records.items():
        if not record.fit_path:
            record = replace(record, fitter_id=fitter_id, failure="")
            record = _find_cached_fit(record, output_directory) or record
        (finished if record.fit_path else pending)[name] = record
    if not pending:
        return finished

    # The name and the estimated bytes of each fit in progress.
    running: dict[Future[ScanRecord], tuple[str, float]] = {}
    with (
        track_progress("Fitting", len(records), "scan") as report_progress,
        open_thread_pool(len(pending)) as (pool, thread_count),
    ):

        def wait_for_capacity(max_running_count: int, required_bytes: float) -> None:
            while len(running) > max_running_count or (
                running
                and sum(size for _, size in running.values()) + required_bytes
                > _MEMORY_BUDGET_BYTES
            ):
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    finished[running.pop(future)[0]] = future.result()
            report_progress(len(finished))

        fitter = load_fitter(study, device)
        for name, record in pending.items():
            try:
                scan, mesh_defects = read(record)
            except Exception as error:
                finished[name] = replace(record, failure=describe_failure(error))
                continue
            required_bytes = _BYTES_PER_FIT + _BYTES_PER_TRIANGLE * len(scan.triangles)
            wait_for_capacity(thread_count - 1, required_bytes)
            moments = compute_surface_moments(scan)
            record = replace(record, mesh_defects=mesh_defects, surface_moments=moments)
            future = pool.submit(
                _fit_and_cache, record, scan, fitter, study.refine, output_directory
            )
            running[future] = (name, required_bytes)
            fitter.fill_caches()  # while the first fit locates its head
        while running:
            wait_for_capacity(len(running) - 1, 0)
    return {name: finished[name] for name in records}
