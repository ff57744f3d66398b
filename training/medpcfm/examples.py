"""Network inputs for each case: aligned points in the unit box, and coarse occupancy grids."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.lib.npyio import NpzFile
from torch import Tensor

from cranioshape.atlas.anatomy import ANATOMIES, SPACING_MM
from cranioshape.atlas.recognition import recognize_anatomy
from cranioshape.completion.point_cloud_flow import compute_unit_box_transform
from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.meshing import extract_isosurface
from cranioshape.geometry.resampling import compute_occupancy
from cranioshape.geometry.sampling import sample_even_points
from cranioshape.geometry.transforms import build_affine, transform_points
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.io.atomic import write_atomically
from cranioshape.schema.errors import InputError
from training.experiment import Experiment
from training.medpcfm.augmentation import sample_rotations
from training.medpcfm.budgets import Budget
from training.medpcfm.datasets import Case
from training.splits import TRAIN

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Examples:
    bone: Tensor
    """(B, N, 3); every prefix covers the surface uniformly."""
    missing: Tensor
    occupancy: Tensor
    """(B, 2, K, J, I) bytes: the occupancy of the bone and of the missing bone."""

    def sample_batch(self, batch_size: int) -> "Examples":
        """Sample examples, with their points rotated by up to 10° about one axis."""
        device = self.bone.device
        indices = torch.randint(len(self.bone), (batch_size,), device=device)
        rotations = sample_rotations(batch_size, device)
        return Examples(
            self.bone[indices] @ rotations,
            self.missing[indices] @ rotations,
            self.occupancy[indices],
        )


def subsample_mask(mask: Volume, stride: int) -> Volume:
    array_kji = mask.array_kji[::stride, ::stride, ::stride]
    return Volume(array_kji, mask.ijk_to_mm @ build_affine(stride * np.eye(3)))


def create_pooled_grid(anatomy: str, pooling_stride: int) -> Grid:
    shape_kji = tuple(side // pooling_stride for side in ANATOMIES[anatomy].shape_kji)
    return Grid.create_centred(shape_kji, SPACING_MM * pooling_stride)


def _compute_case_arrays(case: Case, budget: Budget) -> dict[str, Any]:
    pair = case.load()
    if not (pair.bone.array_kji.any() and pair.missing.array_kji.any()):
        raise InputError("the mask of the bone or of the missing bone is empty")
    bone, missing = pair.bone.crop_to_foreground(), pair.missing.crop_to_foreground()
    if pair.pose:
        anatomy, to_atlas = pair.pose
    else:
        anatomy, alignment = recognize_anatomy(bone, case.anatomy)
        to_atlas = alignment.lps_to_atlas
    occupancies = [
        compute_occupancy(volume.apply_transform(to_atlas), ANATOMIES[anatomy].grid)
        for volume in (bone, missing)
    ]
    bone_mm = extract_isosurface(occupancies[0])
    missing_mm = extract_isosurface(missing.apply_transform(to_atlas))
    to_box, rng = compute_unit_box_transform(bone_mm.vertices), np.random.default_rng(0)
    point_count = max(budget.point_counts)
    occupancy_kji = np.stack([volume.array_kji for volume in occupancies])
    pooled = torch.nn.functional.avg_pool3d(torch.from_numpy(occupancy_kji), budget.pooling_stride)
    arrays = {
        "anatomy": anatomy,
        "bone": transform_points(to_box, sample_even_points(bone_mm, point_count, rng)).astype(
            np.float32
        ),
        "missing": transform_points(
            to_box, sample_even_points(missing_mm, point_count, rng)
        ).astype(np.float32),
        "shares": (255 * pooled).round().byte().numpy(),
    }
    if case.split == TRAIN:
        return arrays
    return arrays | {
        "to_atlas": to_atlas, "vertices_mm": bone_mm.vertices, "triangles": bone_mm.triangles,
        "masks": np.stack([pair.bone.array_kji, pair.missing.array_kji]),
        "ijk_to_mm": pair.bone.ijk_to_mm,
    }  # fmt: skip


@dataclass(frozen=True)
class EvaluationCase:
    name: str
    anatomy: str
    to_atlas: np.ndarray
    bone_mm: Mesh
    """In the atlas frame."""
    missing_mm: np.ndarray
    """Ground-truth points in that frame; every prefix covers the surface uniformly."""
    occupancy: Tensor
    """(1, 1, K, J, I) bytes, of the bone alone."""
    load_masks: Callable[..., list[Volume]]
    """Reads the bone and the ground truth on the case's grid, at an optional stride."""


def prepare_cases(
    experiment: Experiment, budget: Budget, cases: Iterable[Case], scored_split: str
) -> tuple[dict[str, Examples], dict[str, list[EvaluationCase]]]:
    """Return each anatomy's training examples, and each data set's cases to score."""

    def open_arrays(case: Case) -> NpzFile:
        return experiment.get_cached_arrays(
            f"{case.dataset}/{case.name}", partial(_compute_case_arrays, case, budget)
        )

    def subsample_masks(case: Case, stride: int) -> dict[str, Any]:
        masks = [subsample_mask(mask, stride) for mask in load_masks(case)]
        return {"masks": [mask.array_kji for mask in masks], "ijk_to_mm": masks[0].ijk_to_mm}

    def load_masks(case: Case, stride: int = 1) -> list[Volume]:
        cache_name = f"stride_{stride}/{case.dataset}/{case.name}"
        with (
            open_arrays(case)
            if stride == 1
            else experiment.get_cached_arrays(cache_name, partial(subsample_masks, case, stride))
        ) as arrays:
            return [Volume(mask_kji, arrays["ijk_to_mm"]) for mask_kji in arrays["masks"]]

    training_examples, skipped_messages = defaultdict(list), []
    evaluation_cases: dict[str, list[EvaluationCase]] = defaultdict(list)
    _log.info("Preparing the cases")
    for case in cases:
        is_full = len(evaluation_cases.get(case.dataset, [])) == budget.max_scored_count
        if case.split != TRAIN and (case.split != scored_split or is_full):
            continue
        try:
            arrays = open_arrays(case)
        except InputError as error:
            skipped_messages.append(f"{case.dataset} {case.name} ({case.split}): skipped: {error}")
            _log.warning("%s", skipped_messages[-1])
            continue
        with arrays:
            anatomy, occupancy = str(arrays["anatomy"]), torch.from_numpy(arrays["shares"])
            if case.split == TRAIN:
                points = (torch.from_numpy(arrays[name]) for name in ("bone", "missing"))
                training_examples[anatomy].append((*points, occupancy))
                continue
            bone_mm = Mesh(arrays["vertices_mm"], arrays["triangles"])
            missing_mm = transform_points(
                np.linalg.inv(compute_unit_box_transform(bone_mm.vertices)), arrays["missing"]
            )
            evaluation_cases[case.dataset].append(
                EvaluationCase(
                    case.name,
                    anatomy,
                    arrays["to_atlas"],
                    bone_mm,
                    missing_mm,
                    occupancy[None, :1],
                    partial(load_masks, case),
                )
            )
    if experiment.process_group.is_main_process:
        with write_atomically(experiment.output_directory / "skipped.txt") as temporary_path:
            temporary_path.write_text(
                "".join(f"{line}\n" for line in skipped_messages), encoding="utf-8"
            )
    if not evaluation_cases:
        raise InputError(
            f"no {scored_split} case has ground truth; try --score validation in another --out"
        )
    return {
        anatomy: Examples(
            *(torch.stack(tensors).to(experiment.device) for tensors in zip(*members, strict=True))
        )
        for anatomy, members in training_examples.items()
    }, evaluation_cases
