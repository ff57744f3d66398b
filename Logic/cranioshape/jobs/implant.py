"""`cranioshape implant`: from the files of defective bones to printable parts.

The command and the API enter at `make_implants`. `_process_bone` runs the stages in order, and
the Slicer module's worker calls the same stages from `implant_session` and its kit:

    read_inputs -> prepare_bone -> complete_bone -> shape_preforms -> write_results

The stages are imported late, as they need torch, so the first bone is read while it loads.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.volume import Volume
from cranioshape.io.bones import collect_bone_inputs, read_bone_values
from cranioshape.io.files import AnyPath
from cranioshape.jobs.bone_batch import run_batch_item
from cranioshape.jobs.bone_inputs import list_input_paths, read_inputs
from cranioshape.runtime.distributed import SINGLE_PROCESS, DistributedContext
from cranioshape.runtime.memory import release_free_memory
from cranioshape.runtime.progress import track_progress
from cranioshape.runtime.reader_subprocess import prefetch_files
from cranioshape.schema.checks import CheckResult
from cranioshape.schema.guide_settings import GuideSettings
from cranioshape.schema.implant_settings import ImplantSettings, SamplingSettings
from cranioshape.schema.results import JobResult
from cranioshape.schema.settings import (
    AUTO_DEVICE,
    DEFAULT_SAMPLES,
    DEFAULT_STEPS,
    Design,
    StatedGeometry,
)
from cranioshape.storage.output_directory import check_output_directory, open_output_directory
from cranioshape.storage.record import Job

if TYPE_CHECKING:
    import torch

    from cranioshape.completion.model import CompletionModel

_log = logging.getLogger("cranioshape")
_PROGRESS_STEPS_PER_BONE = 3
EXPECTED_FILES = (
    "implant.stl", "implant.3mf", "missing_bone.nrrd", "trial_bone.stl", "variance.vtp",
    "samples/01.stl", "report.json", "report.html",
)  # fmt: skip


def make_implants(
    bones: Iterable[AnyPath],
    out: AnyPath,
    anatomy: str | None = None,
    samples: int = DEFAULT_SAMPLES,
    seed: int = 0,
    *,
    design: Design | None = None,
    mould: bool = False,
    guide: GuideSettings | bool = False,
    label: str | None = None,
    material: str | None = None,
    names: bool = False,
    series: str | None = None,
    segment: str | None = None,
    threshold_hu: float | None = None,
    unit: str | None = None,
    spacing_mm: Sequence[float] | float | None = None,
    orientation: str | None = None,
    corrected: AnyPath | None = None,
    remove: AnyPath | None = None,
    margin_mm: float = 0.0,
    fill: AnyPath | None = None,
    reference: AnyPath | None = None,
    use_sample: int | None = None,
    steps: int = DEFAULT_STEPS,
    resamplings: int = 1,
    weights: AnyPath | None = None,
    device: str = AUTO_DEVICE,
    process_group: DistributedContext = SINGLE_PROCESS,
) -> JobResult:
    """Reconstruct each bone into `out/NAME/`. A bone that cannot be used does not stop the rest.

    Results there for other input content move to `out/NAME_earlier_N/`.

    Args:
        bones: DICOM directories, CT volumes, label maps, segmentations or meshes.
        anatomy: "skull" or "mandible"; recognized from each bone if None.
        mould: Also write a mould for bone cement.
        guide: Also write cutting guides for `remove`, and the resected piece.
        label: A case code to engrave in the part, with an orientation mark.
        material: "peek", "pmma" or "titanium", for the mass in the report.
        names: Show the input's name in report.html, instead of only a code.
        series, segment: The one to read, where an input has several.
        threshold_hu: The level of a CT's bone surface, in its own values; adaptive if None.
        unit: Of meshes: a name, or a length in mm. By default their size tells mm from m.
        spacing_mm, orientation: A volume's voxel size, and the sides towards which its axes point,
            such as "LPS". They replace what its header has or lacks.
        corrected: A CT's bone as the user corrected it: a mask, a mesh or FILE:SEGMENT.
        remove: Bone to resect first, with `margin_mm` around it: a mask, closed mesh or
            markups file, FILE:SEGMENT, or a segment of the bone's own file.
        fill: The only region to fill besides that, given in the same way.
        reference: The same bone before its defect, in any form that `bones` takes or as
            FILE:SEGMENT, or "mirror" for the healthy side. The implant takes its shape.
        use_sample: The number of the sample to make the part from, instead of the estimate.
        steps: The number of network calls for each sample.
        resamplings: The number of resampled inputs over which the estimate is averaged.
        weights: A custom weights file, or a directory of them, to replace the pretrained ones.
        device: "cpu", "cuda", "cuda:INDEX", or "auto" for a GPU if one works and else the CPU.
        process_group: The processes that share the bones. Each returns the result of all.

    Raises:
        InputError: A setting is invalid, or cannot apply to `bones`.
        WeightsError: The weights cannot be used.
    """
    settings = ImplantSettings(
        series=series,
        geometry=StatedGeometry(spacing_mm, orientation),
        corrected=None if corrected is None else str(corrected),
        remove=None if remove is None else str(remove),
        fill=None if fill is None else str(fill),
        reference=None if reference is None else str(reference),
        anatomy_name=anatomy,
        segment=segment,
        threshold_hu=threshold_hu,
        unit=unit,
        margin_mm=margin_mm,
        device=device,
        weights_path=Path(weights) if weights else None,
        resampling_count=resamplings,
        sampling=SamplingSettings(samples, seed, steps),
        source_sample_number=use_sample,
        design=design or Design(),
        mould=mould,
        guide=GuideSettings() if guide is True else guide or None,
        label=label,
        material=material,
        names=names,
    )
    return _run_batch(collect_bone_inputs(bones), Path(out), settings, process_group)


def _run_batch(
    bone_paths: dict[str, Path],
    output_directory: Path,
    settings: ImplantSettings,
    process_group: DistributedContext,
) -> JobResult:
    input_paths = list_input_paths(bone_paths.values(), settings)
    bone_paths = process_group.select_shard(bone_paths)
    read_values = prefetch_files(
        partial(
            read_bone_values,
            series=settings.series,
            segment=settings.segment,
            stated=settings.geometry,
        ),
        list(bone_paths.values())[:1],
    )
    from cranioshape.jobs.bone_weights import load_completion_model
    from cranioshape.runtime.device import DeviceRunner

    runner, result = DeviceRunner(settings.device), JobResult()
    load_model = cache(partial(load_completion_model, settings))
    runner.run_stage(load_model)

    def process_bone(
        path: Path, directory: Path, on_progress: Callable[[int], None], device: torch.device
    ) -> list[CheckResult]:
        return _process_bone(
            path, directory, settings, load_model(device), read_values, input_paths, on_progress
        )

    step_count = _PROGRESS_STEPS_PER_BONE * len(bone_paths)
    with track_progress("Implants", step_count, "stage") as set_progress:

        def set_bone_progress(bone_index: int, step: int) -> None:
            set_progress(_PROGRESS_STEPS_PER_BONE * bone_index + step)

        for index, (name, path) in enumerate(bone_paths.items()):
            directory, on_progress = output_directory / name, partial(set_bone_progress, index)
            stage = partial(process_bone, path, directory, on_progress)
            run_batch_item(result, path, directory, partial(runner.run_stage, stage))
            on_progress(_PROGRESS_STEPS_PER_BONE)
    return JobResult.merge(process_group.all_gather(result))


def _process_bone(
    path: Path,
    directory: Path,
    settings: ImplantSettings,
    model: CompletionModel,
    read_values: Callable[[Path], Mesh | Volume],
    input_paths: list[Path],
    on_progress: Callable[[int], None],
) -> list[CheckResult]:
    from cranioshape.jobs.implant_outputs import write_results
    from cranioshape.jobs.implant_stages import complete_bone, prepare_bone, shape_preforms

    check_output_directory(directory, Job.IMPLANT, input_paths, EXPECTED_FILES)
    prepared = prepare_bone(read_inputs(path, settings, read_values), settings)
    for note in prepared.bone.notes:
        _log.warning("%s: %s", path, note.message)
    on_progress(1)

    reconstruction = complete_bone(prepared, settings, model)
    surfaces, source_name = reconstruction.defect_surfaces, None
    if number := settings.source_sample_number:
        samples = reconstruction.sampler.draw_samples(settings.sampling)
        surfaces = reconstruction.split_surface(next(samples.iterate_surfaces(number - 1)))
        source_name = f"Sample {number}"
    preforms = shape_preforms(reconstruction, surfaces, settings.design)
    record, saw_plan = prepared.create_record(reconstruction), prepared.saw_plan
    del prepared
    release_free_memory()
    on_progress(2)

    with open_output_directory(directory, Job.IMPLANT, input_paths) as output:
        check_results = write_results(
            output.staging_directory,
            directory.name,
            reconstruction,
            preforms,
            settings,
            source_name,
            saw_plan,
        )
        output.commit(record, None if output.record == record else Path(f"{directory}_earlier"))
    return check_results
