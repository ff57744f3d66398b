"""The files of one bone's results."""

from pathlib import Path

import numpy as np

from cranioshape.completion.reconstruction import Reconstruction
from cranioshape.completion.samples import SampleSet
from cranioshape.geometry.mesh import Mesh
from cranioshape.implant.guides.kit import GuideKit, build_guide_kit
from cranioshape.implant.guides.saw_plan import SawPlan
from cranioshape.implant.mandible_plan import plan_mandible
from cranioshape.implant.mould import Mould, build_mould
from cranioshape.implant.part import Part
from cranioshape.implant.part_checks import check_mould
from cranioshape.implant.preform import ImplantPreform
from cranioshape.implant.reconstruction_checks import check_reconstruction
from cranioshape.implant.trial_bone import build_trial_bones
from cranioshape.io.meshes import write_mesh
from cranioshape.io.volumes import write_mask
from cranioshape.jobs.implant_report import write_report
from cranioshape.jobs.implant_stages import draw_samples, engineer_parts
from cranioshape.reports.implant import DisplayedResection
from cranioshape.runtime.threads import open_thread_pool, raise_if_cancelled
from cranioshape.schema.checks import CheckResult, format_numbered_stem
from cranioshape.schema.guide_report import GapSummary
from cranioshape.schema.guide_settings import GuideSettings
from cranioshape.schema.implant_settings import ImplantSettings
from cranioshape.schema.settings import Design


def _write_numbered_meshes(directory: Path, stem: str, suffix: str, meshes: list[Mesh]) -> None:
    for index, mesh in enumerate(meshes):
        write_mesh(directory / f"{format_numbered_stem(stem, index)}{suffix}", mesh)


def write_parts(directory: Path, parts: list[Part]) -> None:
    for suffix in (".stl", ".3mf"):
        _write_numbered_meshes(directory, "implant", suffix, [part.mesh for part in parts])


def write_moulds(directory: Path, moulds: list[Mould]) -> None:
    _write_numbered_meshes(directory, "mould_outer", ".stl", [mould.outer for mould in moulds])
    _write_numbered_meshes(directory, "mould_inner", ".stl", [mould.inner for mould in moulds])


def write_samples(directory: Path, samples: SampleSet) -> None:
    write_mesh(directory / "variance.vtp", samples.surface, {"std_mm": samples.std_mm})
    (directory / "samples").mkdir()
    for number, sample_surface in enumerate(samples.iterate_surfaces(), 1):
        raise_if_cancelled()
        write_mesh(directory / f"samples/{number:02}.stl", sample_surface)


def write_bones(
    directory: Path, reconstruction: Reconstruction, preforms: list[ImplantPreform], design: Design
) -> None:
    write_mask(directory / "missing_bone.nrrd", reconstruction.estimate.missing)
    write_mask(directory / "bone.nrrd", reconstruction.bone.mask)
    trial_bones = build_trial_bones(reconstruction, preforms, design)
    _write_numbered_meshes(directory, "trial_bone", ".stl", trial_bones)


def write_guides(
    directory: Path,
    saw_plan: SawPlan,
    reconstruction: Reconstruction,
    settings: GuideSettings,
    screws_mm: tuple[np.ndarray, ...],
) -> GuideKit:
    kit = build_guide_kit(saw_plan, reconstruction, settings, screws_mm)
    _write_numbered_meshes(directory, "guide", ".stl", kit.meshes)
    _write_numbered_meshes(directory, "resected", ".stl", kit.resected_pieces)
    return kit


def write_results(
    directory: Path,
    name: str,
    reconstruction: Reconstruction,
    preforms: list[ImplantPreform],
    settings: ImplantSettings,
    source_name: str | None = None,
    saw_plan: SawPlan | None = None,
) -> list[CheckResult]:
    """Draw the samples, build the parts and guides, write every file, and return all checks.

    Args:
        source_name: The surface that `preforms` come from, if the user chose it.
    """
    # Much of each task keeps only one core busy, so two run at a time.
    with open_thread_pool(2) as (pool, _):
        sampling = pool.submit(draw_samples, reconstruction, settings.sampling, settings.design)
        if settings.design.through:
            sampling.result()  # The check of those points uses the sampler too.
        engineering = pool.submit(
            engineer_parts, reconstruction, preforms, settings.design, settings.label
        )
        checking = pool.submit(check_reconstruction, reconstruction)
        writes = [pool.submit(write_bones, directory, reconstruction, preforms, settings.design)]
        samples = sampling.result()
        writes += [pool.submit(write_samples, directory, samples)]
        engineered = engineering.result()
        guiding = None
        if saw_plan and settings.guide:
            guiding = pool.submit(
                write_guides,
                directory,
                saw_plan,
                reconstruction,
                settings.guide,
                engineered.screws_mm,
            )
        writes += [pool.submit(write_parts, directory, engineered.parts)]

        check_results, resection = checking.result() + engineered.check_results, None
        if settings.mould:
            moulds = [build_mould(part) for part in engineered.plain_parts]
            check_results += [check_mould(index, mould) for index, mould in enumerate(moulds)]
            write_moulds(directory, moulds)
        gaps: tuple[GapSummary, ...] = ()
        if not reconstruction.estimate.anatomy.has_cranial_cavity:
            plan = plan_mandible(reconstruction, engineered.plain_parts)
            check_results, gaps = check_results + plan.check_results, plan.gaps
            write_mesh(directory / "restored_mandible.stl", plan.restored)
        if guiding:
            kit = guiding.result()
            check_results += kit.check_results
            resection = DisplayedResection(kit.summary, kit.meshes, kit.resected_pieces)

        write_report(
            directory, name, reconstruction, samples, engineered, check_results, settings,
            source_name, pool, writes, resection, gaps,
        )  # fmt: skip
    return check_results
