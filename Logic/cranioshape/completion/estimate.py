"""From a defective bone to the best estimate of what is missing, on the bone's own grid."""

from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from cranioshape.atlas.anatomy import ANATOMIES, SKULL, SPACING_MM, Anatomy
from cranioshape.atlas.midline import centre_between_points
from cranioshape.atlas.recognition import recognize_anatomy
from cranioshape.atlas.registration import AtlasRegistration
from cranioshape.completion.cavity import get_wall_rays
from cranioshape.completion.defects import (
    MIN_LISTED_MM3,
    Defect,
    extract_defects,
    merge_defects,
)
from cranioshape.completion.gap_filling import GapFiller, Gaps
from cranioshape.completion.model import CompletionModel
from cranioshape.completion.rays import get_voxel_map_coordinates
from cranioshape.completion.reference import Reference
from cranioshape.completion.scan_extent import ScanExtent
from cranioshape.completion.unet import compute_log_probability
from cranioshape.completion.vault import load_vault
from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.morphology import find_boundary_voxels_mm
from cranioshape.geometry.resampling import compute_occupancy
from cranioshape.geometry.volume import Volume
from cranioshape.runtime.threads import open_thread_pool
from cranioshape.schema.bone_annotations import (
    DroppedComponent,
    ReferenceFit,
    ReferenceKind,
)
from cranioshape.schema.errors import InputError, prefix_input_errors
from cranioshape.segmentation.fill_region import FillRegion

type Mirror = Literal["mirror"]

_MIN_DOUBTFUL_PROBABILITY, _MAX_DOUBTFUL_DISTANCE_MM = 0.005, 8.0
_MAX_MANDIBLE_MM3 = 150_000.0


class NoDefectError(InputError):
    """The bone is recognized, but nothing is missing from it."""


@dataclass(frozen=True)
class Estimate:
    anatomy: Anatomy
    registration: AtlasRegistration
    occupancy: Volume
    """The observed bone on the anatomy's grid, transformed to LPS."""
    logits: Tensor
    """(1, 3, K, J, I) on that grid, with everything but the defects suppressed."""
    is_from_network: np.ndarray
    """On that grid, where `logits` do not come from a reference."""
    missing: Volume
    """The mask of the missing bone, on the input's grid."""
    defects: list[Defect]
    """Its connected components, largest first."""
    dropped: list[DroppedComponent]
    """The predicted components that are not defects, largest first."""
    scan_extent: ScanExtent
    reference_fits: tuple[ReferenceFit, ...]
    """One for each shape that comes from a reference, and not from the network."""
    has_guessed_condyle: bool
    """Whether a condyle is estimated with neither its fossa nor an earlier scan to place it."""

    def with_defects(self, defects: list[Defect]) -> "Estimate":
        return replace(self, defects=defects, missing=merge_defects(defects, self.missing.grid))

    def list_network_defect_indices(self) -> list[int]:
        """Return the indices of the defects whose shape comes mostly from the network."""
        voxel_indices = (
            self.occupancy.grid.find_voxel_indices(defect.mask.get_foreground_points_mm(2000))
            for defect in self.defects
        )
        return [
            index
            for index, indices_kji in enumerate(voxel_indices)
            if self.is_from_network[*indices_kji.T].mean() > 0.5
        ]

    def measure_doubtful_fractions(self, min_distance_mm: float) -> np.ndarray:
        """Return the bone that the network expects beyond each defect, over the defect's own.

        That is the sum of its probabilities, from `min_distance_mm` outside the estimate on.
        """
        probability = compute_log_probability(self.logits)[0].exp().cpu().numpy()
        # The network is free to predict inside the remaining bone.
        probability *= (self.occupancy.array_kji < 0.05) & self.is_from_network
        is_possible = probability > _MIN_DOUBTFUL_PROBABILITY
        points_mm = Volume(is_possible, self.occupancy.ijk_to_mm).get_foreground_points_mm()
        distances_mm = np.array(
            [
                build_kd_tree(find_boundary_voxels_mm(defect.mask)[::3]).query(points_mm)[0]
                for defect in self.defects
            ]
        )
        nearest_mm = distances_mm.min(0)
        # The probability is also high in the defects that were not selected.
        is_doubtful = (probability[is_possible] < 0.5) & (nearest_mm > min_distance_mm)
        is_doubtful &= nearest_mm < _MAX_DOUBTFUL_DISTANCE_MM
        volumes_mm3 = probability[is_possible] * is_doubtful * self.occupancy.grid.voxel_mm3
        doubtful_mm3 = np.bincount(distances_mm.argmin(0), volumes_mm3, len(self.defects))
        return doubtful_mm3 / [defect.volume_mm3 for defect in self.defects]


def _register_earlier_scan(
    reference_lps: Volume, anatomy: Anatomy, registration: AtlasRegistration
) -> Reference:
    with prefix_input_errors("the reference"):
        mask = Volume(reference_lps.array_kji > 0.5, reference_lps.ijk_to_mm)
        if not mask.array_kji.any():
            raise InputError("no bone found")
        reference_anatomy, pose = recognize_anatomy(mask.crop_to_foreground(), None)
        if reference_anatomy != anatomy.name:
            raise InputError(
                f"is a {reference_anatomy}, but the defective bone is a {anatomy.name}; "
                f"for a CT, state the anatomy"
            )
    patient_to_reference = np.linalg.inv(pose.lps_to_atlas) @ registration.lps_to_atlas
    return Reference(ReferenceKind.SCAN, reference_lps, patient_to_reference)


def _fill_skull_caches(pool: Executor, device: torch.device) -> None:
    """Compute what is the same for every skull."""
    futures: list[Future[Any]] = []
    if vault := load_vault(SKULL.name, device):
        futures += [pool.submit(lambda: vault.precision)]
    futures += [
        pool.submit(get_wall_rays),
        pool.submit(get_voxel_map_coordinates, SKULL.grid.shape_kji, SPACING_MM, device),
    ]
    for future in futures:
        future.result()


def estimate_missing_bone(
    bone_lps: Volume,
    model: CompletionModel,
    anatomy_name: str | None = None,
    occupancy_lps: Volume | None = None,
    region: FillRegion | None = None,
    reference: Volume | Mirror | None = None,
    skull_lps_mm: np.ndarray | None = None,
) -> Estimate:
    """Estimate the missing bone of the mask `bone_lps`. By default its anatomy is recognized.

    Args:
        occupancy_lps: The same bone with partial volumes, if they are known.
        region: Where the user states that bone is missing.
        reference: A mask or partial volumes of the intact bone, in any pose, or "mirror". The
            shape then comes from that, and the network only finds the defects.
        skull_lps_mm: For a mandible, (N, 3) points on the skull's surface, to place a lost condyle.
    """
    if not bone_lps.array_kji.any():
        raise InputError("no bone found")
    cropped = bone_lps.crop_to_foreground()
    # Registration keeps only one core busy, so a skull's caches on the CPU are filled meanwhile.
    with open_thread_pool(2) as (pool, _):
        recognition = pool.submit(recognize_anatomy, cropped, anatomy_name)
        if model.device.type == "cpu" and cropped.foreground_mm3 > _MAX_MANDIBLE_MM3:
            _fill_skull_caches(pool, model.device)
        anatomy_name, registration = recognition.result()
    anatomy = ANATOMIES[anatomy_name]
    source = occupancy_lps or cropped

    def predict_gaps(registration: AtlasRegistration) -> tuple[GapFiller, Gaps]:
        grid = anatomy.grid.apply_transform(np.linalg.inv(registration.lps_to_atlas))
        observed = compute_occupancy(source, grid)
        is_stated = region.compute_mask(grid) if region else np.zeros(grid.shape_kji, bool)
        if region and not is_stated.any():
            raise InputError(
                f"the region misses the {anatomy.name}; check that they overlay in Slicer"
            )
        scan_extent = ScanExtent.from_bone(bone_lps, anatomy, registration)
        is_exclusive = bool(region and region.is_exclusive)
        filler = GapFiller(
            anatomy, registration, source, observed, scan_extent, is_stated, is_exclusive
        )
        gaps = filler.select_gaps(model.predict_logits(anatomy, source, observed, region))
        if reference is None:
            gaps = filler.fill_missed_defects(gaps)
        elif isinstance(reference, Volume):
            earlier_scan = _register_earlier_scan(reference, anatomy, registration)
            gaps = filler.apply_reference(gaps, earlier_scan)
        else:
            gaps = filler.apply_reference(gaps, filler.mirror_reference)
        skull_mm = np.zeros((0, 3)) if skull_lps_mm is None else skull_lps_mm
        return filler, filler.seat_condyle(gaps, skull_mm)

    filler, gaps = predict_gaps(registration)
    if gaps.seated_condyles_mm:
        # The network mirrors the healthy side, and two fossae give the midline better than it does.
        filler, gaps = predict_gaps(centre_between_points(gaps.seated_condyles_mm, registration))

    defects, dropped = extract_defects(gaps.logits, filler.observed_lps, bone_lps, filler.is_stated)
    if not defects:
        raise NoDefectError("no missing bone found in the region" if region else "no defect found")
    dropped += [component for component in gaps.dropped if component.volume_mm3 >= MIN_LISTED_MM3]
    dropped.sort(key=lambda component: -component.volume_mm3)
    missing = merge_defects(defects, bone_lps.grid)
    return Estimate(
        anatomy,
        filler.registration,
        filler.observed_lps,
        gaps.logits,
        gaps.is_from_network,
        missing,
        defects,
        dropped,
        filler.scan_extent,
        gaps.reference_fits,
        gaps.has_guessed_condyle,
    )
