"""Prepared bones on the training device, from which batches of defects are simulated."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from cranioshape.atlas.anatomy import SPACING_MM, Anatomy
from cranioshape.atlas.volumes import ATLAS_SPACING_MM, load_atlas
from cranioshape.completion.vault import VaultGaussianProcess, load_vault
from cranioshape.geometry.torch_volumes import get_grid_points_mm, sample_volumes
from cranioshape.learning.random_fields import sample_bernoulli
from cranioshape.networks.weights import load_arrays
from cranioshape.schema.errors import InputError
from training.data_files import get_extracranial_path, load_mask
from training.defect_regions import (
    RegionSampler,
    sample_mandible_defects,
    sample_skull_defects,
)
from training.defect_simulator import Augmentation, Examples, simulate_examples

FOLD_COUNT = 8
ALL_FOLDS = tuple(range(FOLD_COUNT))
HOLDOUT_ESTIMATOR_FOLDS = {"skull": ALL_FOLDS[:7], "mandible": ALL_FOLDS[:6]}
"""The training folds of each holdout estimator. The flow learns its errors on the other folds."""

_AUGMENTATIONS = {
    "skull": Augmentation(1.25, 1.2, 0.15, suture_probability=0.08, thickness_probability=0.5),
    # The mandible data set is small, so its warps are stronger.
    "mandible": Augmentation(2.0, thickness_probability=0.5),
}
# Weak warps keep the errors close to those on real patients.
_WEAK_WARP_FRACTION = 0.25
_EXTRACRANIAL_LABEL = 2


@dataclass(frozen=True)
class Batch:
    examples: Examples
    guide: Tensor | None
    imputed_mask: Tensor
    """(B, 1, ...) at 3 mm: where the intact bone was imputed, and so has no ground truth."""

    def sample_ground_truth(
        self, sources_mm: Tensor, depths_mm: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the missing bone, the remaining bone, and where both are known.

        Args:
            sources_mm, depths_mm: The examples' fields of those names, at any (B, C, ...) points.
        """
        sources_mm = sources_mm.movedim(1, -1)
        intact = sample_volumes(self.examples.intact, SPACING_MM / 2, sources_mm)[:, 0] > 0.5
        intact &= depths_mm[:, 1] > 0
        removed = depths_mm[:, 0] > 0
        is_known = sample_volumes(self.imputed_mask, 2 * SPACING_MM, sources_mm)[:, 0] < 0.3
        return intact & removed, intact & ~removed, is_known


def get_site_centres_mm(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return the atlas's bone voxels on the face, the peripheral skull base and the central one."""
    density = torch.from_numpy(load_atlas("skull")).to(device)
    points_mm = get_grid_points_mm(tuple(density.shape), ATLAS_SPACING_MM, device)[density > 0.2]
    x_mm, y_mm, z_mm = points_mm.unbind(1)
    is_peripheral = (x_mm / 60) ** 2 + ((y_mm - 5) / 80) ** 2 > 0.4
    is_low = (z_mm > -72) & (z_mm < -12)
    return (
        points_mm[is_low & is_peripheral & (y_mm < -25)],
        points_mm[is_low & is_peripheral & (y_mm >= -25)],
        points_mm[is_low & ~is_peripheral],
    )


def _load_bone(path: Path, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return a prepared bone's labels, and the mask at 3 mm of its imputed region."""
    directory = path.parents[1]
    labels = torch.from_numpy(load_mask(path)).byte()
    imputed_mask = torch.zeros_like(labels[::4, ::4, ::4], dtype=torch.bool)
    if path.parent.name == "patched":
        # Packing into bytes pads the first axis.
        imputed_mask = torch.from_numpy(
            load_mask(directory / "guessed" / path.name)[: len(imputed_mask)]
        )
    if (extracranial_path := get_extracranial_path(path)).exists():
        labels.masked_fill_(torch.from_numpy(load_mask(extracranial_path)), _EXTRACRANIAL_LABEL)
    return labels.to(device), imputed_mask.to(device)


class BoneDataset:
    def __init__(
        self,
        anatomy: Anatomy,
        prepared_directory: Path,
        folds: tuple[int, ...],
        device: torch.device,
        is_compiled: bool = False,
    ) -> None:
        self.anatomy, self._folds = anatomy, folds
        self._augmentation = _AUGMENTATIONS[anatomy.name]
        self._sample_regions: RegionSampler = sample_mandible_defects
        if anatomy.name == "skull":
            self._sample_regions = partial(sample_skull_defects, get_site_centres_mm(device))
        self._simulate = torch.compile(simulate_examples, dynamic=False, disable=not is_compiled)
        directory = prepared_directory / anatomy.name
        paths = sorted(directory.glob("complete/*")) + sorted(directory.glob("patched/*"))
        if len(paths) < FOLD_COUNT:
            raise InputError(
                f"{directory}: contains {len(paths)} bones (minimum {FOLD_COUNT}); "
                "run `prepare` on more"
            )
        load_bone = partial(_load_bone, device=device)
        with ThreadPoolExecutor(8) as pool:
            self._bones = {
                fold: list(pool.map(load_bone, paths[fold::FOLD_COUNT])) for fold in folds
            }
        self._vaults: dict[int, VaultGaussianProcess] = {}
        pretrained = load_vault(anatomy.name, device)
        if pretrained and not (directory / "vault.safetensors").exists():
            self._vaults = dict.fromkeys(folds, pretrained)  # fitted without these skulls
        elif pretrained:
            full_process = VaultGaussianProcess.from_arrays(
                load_arrays(directory / "vault.safetensors")[0]
            ).to(device)
            # A process fitted with the skull itself would leak the target to the network.
            for fold in folds:
                is_other_fold = torch.arange(len(paths), device=device) % FOLD_COUNT != fold
                self._vaults[fold] = replace(
                    full_process, examples_mm=full_process.examples_mm[:, is_other_fold]
                )
        self._stream = None
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device, priority=-1)
            torch.cuda.synchronize(device)

    @classmethod
    def load_weakly_warped(
        cls, anatomy: Anatomy, prepared_directory: Path, device: torch.device, is_held_out: bool
    ) -> "BoneDataset":
        """Load the bones that the anatomy's holdout estimator trains on, or the others."""
        trained_folds = HOLDOUT_ESTIMATOR_FOLDS[anatomy.name]
        folds = tuple(fold for fold in ALL_FOLDS if (fold not in trained_folds) == is_held_out)
        bones = cls(anatomy, prepared_directory, folds, device)
        warp_strength = _WEAK_WARP_FRACTION * bones._augmentation.warp_strength
        bones._augmentation = replace(bones._augmentation, warp_strength=warp_strength)
        return bones

    @torch.no_grad()
    def _simulate_batch(self, batch_size: int) -> Batch:
        fold = self._folds[int(torch.randint(len(self._folds), ()))]
        bones = self._bones[fold]
        selected = [bones[index] for index in torch.randint(len(bones), (batch_size,)).tolist()]
        labels, imputed_mask = (torch.stack(tensors) for tensors in zip(*selected, strict=True))
        # A label map often includes the mandible and the spine; a segmented CT does not.
        max_labels = 1 + sample_bernoulli(0.5, batch_size, 1, 1, 1, device=labels.device).byte()
        intact = ((labels > 0) & (labels <= max_labels)).byte()
        examples = self._simulate(
            intact, self.anatomy.shape_kji, SPACING_MM, self._sample_regions, self._augmentation
        )
        process = self._vaults.get(fold)
        guide = process.compute_guide(examples.occupancy, SPACING_MM) if process else None
        return Batch(examples, guide, imputed_mask[:, None].float())

    def sample_batch(self, batch_size: int) -> Batch:
        if self._stream is None:
            return self._simulate_batch(batch_size)
        # The Gaussian process synchronises often. On its own stream it overlaps the last step.
        with torch.cuda.stream(self._stream):
            batch = self._simulate_batch(batch_size)
        consumer_stream = torch.cuda.current_stream(self._stream.device)
        consumer_stream.wait_stream(self._stream)
        for tensor in (*vars(batch.examples).values(), batch.guide, batch.imputed_mask):
            if tensor is not None:
                tensor.record_stream(consumer_stream)
        return batch
