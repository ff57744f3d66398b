"""The published data sets in their own layouts, and intact bones with simulated defects."""

import logging
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import product
from pathlib import Path

import numpy as np
import torch

from cranioshape.atlas.anatomy import ANATOMIES, SPACING_MM
from cranioshape.atlas.recognition import recognize_anatomy
from cranioshape.geometry.morphology import ConnectedComponents, dilate, erode
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.torch_volumes import get_grid_points_mm
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.geometry.voxelising import voxelise
from cranioshape.io.bones import collect_bone_inputs
from cranioshape.io.meshes import read_mesh
from cranioshape.jobs.bone_inputs import read_bone
from cranioshape.schema.errors import InputError, prefix_input_errors
from training.data_files import VALIDATION_NUMBERS, list_complete_training_paths
from training.defect_regions import sample_mandible_defects, sample_vault_defects
from training.ground_truth import SITES, load_validation_case
from training.medpcfm.budgets import Budget
from training.medpcfm.point_defects import MIN_DEFECT_MM3
from training.splits import TEST, TRAIN, assign_splits

_log = logging.getLogger(__name__)
_MAX_ATTEMPT_COUNT = 50


@dataclass(frozen=True)
class DefectPair:
    """Masks on one grid, in LPS."""

    bone: Volume
    missing: Volume
    pose: tuple[str, np.ndarray] | None = None
    """The anatomy and the map into its atlas, where they are known."""


@dataclass(frozen=True)
class Case:
    dataset: str
    name: str
    split: str
    load: Callable[[], DefectPair]
    anatomy: str | None = None


def _read_mask(path: Path) -> Volume:
    with prefix_input_errors(path):
        return read_bone(path).mask


def _read_volume_pair(defective_path: Path, truth_path: Path) -> DefectPair:
    """Read a pair of masks. `truth_path` is the implant or the complete skull."""
    bone, truth = _read_mask(defective_path), _read_mask(truth_path)
    if truth.array_kji.shape != bone.array_kji.shape:
        raise InputError(
            f"{truth_path}: has shape {truth.array_kji.shape}, "
            f"but {defective_path} has {bone.array_kji.shape}"
        )
    return DefectPair(bone, Volume(truth.array_kji & ~bone.array_kji, bone.ijk_to_mm))


def _find_skull_pairs(directory: Path) -> dict[Path, Callable[[], DefectPair]]:
    """Find NNN.nrrd or TYPE/NNN.nrrd under defective_skull, and the truth for each."""
    pairs: dict[Path, Callable[[], DefectPair]] = {}
    input_directory = directory / "defective_skull"
    for path in sorted(
        (input_directory if input_directory.is_dir() else directory).rglob("[!.]*.nrrd")
    ):
        name = path.relative_to(input_directory if input_directory.is_dir() else directory)
        candidates = ("implant" / name, "complete_skull" / name, Path("complete_skull", name.name))
        if truth_paths := [
            directory / candidate for candidate in candidates if (directory / candidate).exists()
        ]:
            pairs[name] = partial(_read_volume_pair, path, truth_paths[0])
        else:
            _log.warning("%s: skipped: it has no implant or complete skull", path)
    return pairs


def list_skull_cases(
    dataset: str, training_directory: Path, test_directory: Path | None = None
) -> Iterator[Case]:
    """Read SkullFix or SkullBreak. All defects of one skull fall in one split."""
    if not (pairs := _find_skull_pairs(training_directory)):
        raise InputError(
            f"{training_directory}: contains no defective_skull directory with ground truth"
        )
    splits = assign_splits(
        (name.stem for name in pairs), (102, 12) if dataset == "skullbreak" else (9, 1)
    )
    for name, load in pairs.items():
        yield Case(dataset, name.with_suffix("").as_posix(), splits[name.stem], load, "skull")
    for name, load in (_find_skull_pairs(test_directory) if test_directory else {}).items():
        yield Case(dataset, f"test/{name.with_suffix('').as_posix()}", TEST, load, "skull")


def _read_mesh_pair(pre_path: Path, post_path: Path, spacing_mm: float) -> DefectPair:
    with prefix_input_errors(pre_path):
        defective = read_mesh(pre_path).weld_vertices()
    with prefix_input_errors(post_path):
        completed = read_mesh(post_path).weld_vertices()
    grid = Grid.from_points(np.r_[defective.vertices, completed.vertices], spacing_mm, margin_mm=3)
    bone = voxelise(defective, grid)
    added_kji = voxelise(completed, grid).array_kji & ~bone.array_kji
    # The two meshes differ by slivers wherever they share a surface.
    return DefectPair(bone, Volume(added_kji & dilate(erode(added_kji, 1), 2), grid.ijk_to_mm))


def list_mandible_cases(directory: Path, spacing_mm: float) -> Iterator[Case]:
    """Pair meshes whose paths differ only by the words Pre and Post."""
    paths_by_case: dict[str, dict[str, Path]] = defaultdict(dict)
    role_pattern = re.compile(r"(?i)(?<![a-z])(original|pre|post)(?![a-z])")
    for path in sorted(path for path in directory.rglob("[!.]*") if path.suffix.lower() == ".stl"):
        relative_stem = path.relative_to(directory).with_suffix("").as_posix()
        name = "_".join(re.findall(r"[^\W_]+", role_pattern.sub("", relative_stem)))
        paths_by_case[name][(role_pattern.findall(relative_stem) or [""])[-1].lower()] = path
    for name, paths_by_role in list(paths_by_case.items()):
        if not {"pre", "post"} <= set(paths_by_role):
            _log.warning("%s: skipped: it lacks a Pre or a Post mesh", min(paths_by_role.values()))
            del paths_by_case[name]
    if not paths_by_case:
        raise InputError(f"{directory}: contains no pair of STL files named Pre and Post")
    splits = assign_splits(paths_by_case, (103, 14, 30))
    for name, paths_by_role in paths_by_case.items():
        load = partial(_read_mesh_pair, paths_by_role["pre"], paths_by_role["post"], spacing_mm)
        yield Case("mandible", name, splits[name], load, "mandible")


@lru_cache(1)
def _read_aligned_mask(path: Path, spacing_mm: float) -> tuple[str, np.ndarray, Volume]:
    bone = _read_mask(path)
    with prefix_input_errors(path):
        anatomy, pose = recognize_anatomy(bone.crop_to_foreground(), None)
    shape_kji = (round(side * SPACING_MM / spacing_mm) for side in ANATOMIES[anatomy].shape_kji)
    occupancy = resample_volume(
        bone.apply_transform(pose.lps_to_atlas), Grid.create_centred(tuple(shape_kji), spacing_mm)
    )
    return anatomy, pose.lps_to_atlas, Volume(occupancy.array_kji > 0.5, occupancy.ijk_to_mm)


def _simulate_pair(path: Path, name: str, spacing_mm: float) -> DefectPair:
    """Remove the largest connected component of a random defect, seeded by `name`."""
    anatomy, to_atlas, intact = _read_aligned_mask(path, spacing_mm)
    grid = ANATOMIES[anatomy].grid
    sample_defects = sample_vault_defects if anatomy == "skull" else sample_mandible_defects
    torch.manual_seed(zlib.crc32(name.encode()))
    for _ in range(_MAX_ATTEMPT_COUNT):
        depths_mm = sample_defects(
            1, get_grid_points_mm(grid.shape_kji, SPACING_MM, torch.device("cpu"))
        )[0]
        is_removed = (
            resample_volume(Volume(depths_mm.numpy(), grid.ijk_to_mm), intact.grid).array_kji > 0
        )
        components = ConnectedComponents(intact.array_kji & is_removed)
        if components.sizes.max() * intact.grid.voxel_mm3 >= MIN_DEFECT_MM3:
            missing_kji = components.build_mask(components.sizes == components.sizes.max())
            to_lps = np.linalg.inv(to_atlas) @ intact.ijk_to_mm
            bone = Volume(intact.array_kji & ~missing_kji, to_lps)
            return DefectPair(bone, Volume(missing_kji, to_lps), (anatomy, to_atlas))
    raise InputError(
        f"{path}: none of {_MAX_ATTEMPT_COUNT} random defects "
        f"removed {MIN_DEFECT_MM3:.0f} mm³ of bone"
    )


def _create_simulated_cases(
    dataset: str,
    bones: dict[str, Path],
    splits: dict[str, str],
    budget: Budget,
    anatomy: str | None = None,
) -> Iterator[Case]:
    for bone, path in bones.items():
        for name in (f"{bone}_{number + 1}" for number in range(budget.defects_per_bone)):
            yield Case(
                dataset,
                name,
                splits[bone],
                partial(_simulate_pair, path, name, budget.simulated_spacing_mm),
                anatomy,
            )


def list_simulated_cases(directory: Path, budget: Budget) -> Iterator[Case]:
    """Simulate defects of the skulls and mandibles in `directory`, in any supported format."""
    bones = collect_bone_inputs([directory])
    return _create_simulated_cases("own", bones, assign_splits(bones, (7, 1, 2)), budget)


def _load_validation_pair(site: str, number: int) -> DefectPair:
    return DefectPair(*load_validation_case(site, number))


def list_default_cases(budget: Budget, scored_split: str) -> Iterator[Case]:
    """Train on simulated defects of the training bones, and score the validation cases."""
    for anatomy in VALIDATION_NUMBERS:
        bones = {
            path.stem: path
            for path in list_complete_training_paths(anatomy)[: budget.max_bone_count]
        }
        yield from _create_simulated_cases(
            f"{anatomy}s", bones, dict.fromkeys(bones, TRAIN), budget, anatomy
        )
    sites_by_dataset = {
        "skullfix": ["skullfix"],
        "skullbreak_like": ["parietotemporal", "bilateral", "frontoorbital", "random"],
        "mandible": ["central", "lateral"],
    }
    for dataset, sites in sites_by_dataset.items():
        # In this order, the first few cases have both different bones and different sites.
        for site_offset, number in product(range(len(sites)), SITES[sites[0]][1]):
            site = sites[(site_offset + number) % len(sites)]
            yield Case(
                dataset,
                f"{site}_{number:03}",
                scored_split,
                partial(_load_validation_pair, site, number),
            )
