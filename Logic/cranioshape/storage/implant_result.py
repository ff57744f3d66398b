"""Reads one bone's results, so that the Slicer module can continue from them."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.volume import Volume
from cranioshape.io.files import wrap_read_errors
from cranioshape.io.meshes import read_mesh, read_point_arrays
from cranioshape.io.volumes import read_volume
from cranioshape.schema.checks import CheckCode
from cranioshape.schema.errors import InputError, prefix_input_errors
from cranioshape.schema.guide_settings import GuideSettings
from cranioshape.schema.implant_settings import ImplantSettings, SamplingSettings
from cranioshape.schema.settings import Design
from cranioshape.storage.implant_report import FORMAT_VERSION
from cranioshape.storage.report_document import Document

_OBSTACLE_CHECKS = (CheckCode.CLEARS_METAL, CheckCode.CLEARS_OTHER_JAW)
_INPUT_CHECKS = (
    CheckCode.NO_POSSIBLE_DEFECT,
    CheckCode.CRADLE_SEPARATED,
    CheckCode.NO_STREAKS,
    CheckCode.NO_MESH_OPENING,
    CheckCode.EARLIER_SCAN_MATCHES,
    CheckCode.MIRROR_MATCHES,
    CheckCode.MEETS_CUT_EDGES,
)


@dataclass(frozen=True)
class StoredImplant:
    name: str
    settings: ImplantSettings
    """Those of report.json, which names no input file."""
    source_name: str | None
    source_sample: Mesh | None
    """The sample that the part was made from, if any."""
    surface: Mesh
    """The estimate, bent through any points."""
    std_mm: np.ndarray
    bone_mask: Volume | None
    """After any removal. 0.4.0 wrote it only if it was not the input."""
    needs_original_input: bool
    """Whether the guides or checks need something that `bone_mask` lacks, such as metal."""


def _find_sample_number(source_name: str | None, sampling: SamplingSettings) -> int | None:
    match = re.fullmatch(rf"Sample (\d+)(, seed {sampling.seed})?", source_name or "")
    return int(match[1]) if match and int(match[1]) <= sampling.sample_count else None


def _parse_guide_settings(stored: Document) -> GuideSettings:
    return GuideSettings(
        kerf_mm=stored["kerf_mm"],
        thickness_mm=stored["thickness_mm"],
        clearance_mm=stored["clearance_mm"],
        screw_mm=stored["screw_mm"],
        max_arm_mm=stored["max_arm_mm"],
        holes=stored["holes"],
        direction=stored["direction"],
    )


def _parse_settings(document: Document) -> ImplantSettings:
    stored = document["settings"]
    sampling = SamplingSettings(stored["samples"], stored["seed"], stored["steps"])
    design = Design(
        thickness_mm=stored["thickness_mm"],
        min_thickness_mm=stored["min_thickness_mm"],
        clearance_mm=stored["clearance_mm"],
        direction=stored["direction"],
        keep_undercuts=stored["keep_undercuts"],
        drainage_mm=stored["drainage_mm"],
        drainage_spacing_mm=stored["drainage_spacing_mm"],
        screw_mm=stored["screw_mm"],
        holes=stored["holes"],
        tabs=stored["tabs"],
        through=stored["through"],
        edge=stored.get("edge", Design.edge),
        overlap_mm=stored.get("overlap_mm", Design.overlap_mm),
        auto_screws=stored.get("auto_screws", Design.auto_screws),
        screw_count=stored.get("screw_count", Design.screw_count),
        min_screw_bone_mm=stored.get("min_screw_bone_mm", Design.min_screw_bone_mm),
        flatten_mm=stored.get("flatten_mm", Design.flatten_mm),
        temple_mm=stored.get("temple_mm", Design.temple_mm),
        crest_mm=stored.get("crest_mm", Design.crest_mm),
    )
    return ImplantSettings(
        anatomy_name=document["anatomy"],
        threshold_hu=stored["threshold_hu"],
        margin_mm=stored["margin_mm"],
        resampling_count=stored["resamplings"],
        sampling=sampling,
        source_sample_number=_find_sample_number(stored.get("made_from"), sampling),
        design=design,
        mould=stored["mould"],
        guide=_parse_guide_settings(stored["guide"]) if stored.get("guide") else None,
        label=stored.get("label"),
        material=stored.get("material"),
        names=stored.get("names", False),
    )


def _needs_original_input(check: Document) -> bool:
    code = check.get("code")  # absent in 0.4.0
    return code in _OBSTACLE_CHECKS or (code in _INPUT_CHECKS and not check["passed"])


def read_stored_mask(path: Path) -> Volume:
    with prefix_input_errors(path):
        volume = read_volume(path)
    return Volume(volume.array_kji != 0, volume.ijk_to_mm)


def read_stored_implant(directory: Path) -> StoredImplant:
    report_path, surface_path, bone_path = (
        directory / name for name in ("report.json", "variance.vtp", "bone.nrrd")
    )
    if not report_path.exists():
        raise InputError(f"{directory}: holds no report.json; choose one bone's output directory")
    with prefix_input_errors(report_path), wrap_read_errors(report_path, "report", (".json",)):
        document = json.loads(report_path.read_bytes())
        if (version := document["format_version"]) > FORMAT_VERSION:
            raise InputError(f"has format {version}; upgrade CranioShape to read it")
        name, settings = document["name"], _parse_settings(document)
        needs_original_input = bool(settings.guide) or any(
            map(_needs_original_input, document["checks"])
        )
    with prefix_input_errors(surface_path):
        surface = read_mesh(surface_path)
        if (std_mm := read_point_arrays(surface_path).get("std_mm")) is None:
            raise InputError("has no point array std_mm")
    source_sample = None
    if number := settings.source_sample_number:
        with prefix_input_errors(sample_path := directory / f"samples/{number:02}.stl"):
            source_sample = read_mesh(sample_path).weld_vertices()
    return StoredImplant(
        name=name,
        settings=settings,
        source_name=document["settings"].get("made_from"),
        source_sample=source_sample,
        surface=surface,
        std_mm=std_mm,
        bone_mask=read_stored_mask(bone_path) if bone_path.exists() else None,
        needs_original_input=needs_original_input,
    )
