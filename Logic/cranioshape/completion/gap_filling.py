"""Restricts the network's prediction to real gaps, and replaces it by a reference if needed."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from cranioshape.atlas.anatomy import SPACING_MM, Anatomy
from cranioshape.atlas.mean_bone import build_mean_bone
from cranioshape.atlas.registration import AtlasRegistration
from cranioshape.atlas.volumes import load_atlas, to_atlas_volume
from cranioshape.completion.asymmetry import find_one_sided_defects
from cranioshape.completion.cavity import MIN_DEFECT_WIDTH_MM, find_openings
from cranioshape.completion.condyle import find_condyles_mm, locate_fossa_mm, move_condyle
from cranioshape.completion.gaps import (
    NO_GAP_LOGIT,
    select_real_gaps,
)
from cranioshape.completion.reference import Reference, fit_reference
from cranioshape.completion.scan_extent import ScanExtent
from cranioshape.completion.unet import compute_log_probability
from cranioshape.geometry.morphology import dilate
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.transforms import transform_points
from cranioshape.geometry.volume import Volume
from cranioshape.schema.bone_annotations import (
    DroppedComponent,
    ReferenceFit,
    ReferenceKind,
)
from cranioshape.schema.errors import InputError

# A stated region counts as filled with this fraction of the atlas's bone there, and this volume.
_MIN_FILLED_FRACTION, _MIN_FILLED_MM3 = 0.4, 40.0
_CONNECTIVITY = np.ones((3, 3, 3))


@dataclass(frozen=True)
class Gaps:
    logits: Tensor
    """(1, 3, K, J, I) on the anatomy's grid, with everything but the defects suppressed."""
    is_missing: np.ndarray
    dropped: list[DroppedComponent]
    is_from_network: np.ndarray
    """On that grid, where `logits` are the network's, and do not encode a reference's occupancy."""
    reference_fits: tuple[ReferenceFit, ...] = ()
    has_guessed_condyle: bool = False
    seated_condyles_mm: tuple[np.ndarray, np.ndarray] | None = None
    """The intact condyle and the estimated one in the atlas frame, if a fossa placed that."""


@dataclass(frozen=True)
class GapFiller:
    anatomy: Anatomy
    registration: AtlasRegistration
    bone_lps: Volume
    """The remaining bone's mask or partial volumes."""
    observed_lps: Volume
    """Its occupancy on the anatomy's grid."""
    scan_extent: ScanExtent
    is_stated: np.ndarray
    """On that grid, where the user states that bone is missing."""
    is_exclusive: bool
    """Whether nothing else is filled."""

    @property
    def mirror_reference(self) -> Reference:
        return Reference(ReferenceKind.MIRROR, self.bone_lps, self.registration.reflection_lps)

    def select_gaps(self, logits: Tensor) -> Gaps:
        """Suppress all but the defects in `logits`, in place."""
        if self.is_exclusive:
            # This passes 0 about a voxel outside the region, and has no stairs.
            blurred = ndimage.gaussian_filter(dilate(self.is_stated, 1).astype(np.float32), 0.7)
            logits[0, 2].clamp_(max=torch.from_numpy(NO_GAP_LOGIT * (1 - 2 * blurred)).to(logits))
        probability = compute_log_probability(logits)[0].exp().cpu().numpy()
        is_missing, near_gaps, dropped = select_real_gaps(
            Volume(probability, self.observed_lps.ijk_to_mm),
            self.observed_lps.array_kji > 0.5,
            self.anatomy,
            self.scan_extent.grid,
            self.is_stated,
        )
        logits[0, 2].masked_fill_(torch.from_numpy(~near_gaps).to(logits.device), NO_GAP_LOGIT)
        return Gaps(logits, is_missing, dropped, np.ones_like(is_missing))

    def apply_reference(self, gaps: Gaps, reference: Reference) -> Gaps:
        """Take the shape of every defect from `reference`, even one that the network missed."""
        is_stated = np.any([self.is_stated, *self._find_missed_regions(gaps)], 0)
        if not (gaps.is_missing.any() or is_stated.any()):
            return gaps
        logits, fit = fit_reference(reference, self.observed_lps, gaps.is_missing, is_stated)
        selected = self.select_gaps(logits.to(gaps.logits.device))
        is_from_network = np.zeros_like(gaps.is_missing)
        return replace(
            selected, dropped=gaps.dropped, is_from_network=is_from_network, reference_fits=(fit,)
        )

    def fill_missed_defects(self, gaps: Gaps) -> Gaps:
        """Fill the stated regions, openings and one-sided defects that the network left."""
        for is_region in self._find_unfilled_regions(gaps):
            gaps = self._fill_region(gaps, is_region)
        for is_region in self._find_missed_regions(gaps):
            gaps = self._fill_region(gaps, is_region)
        return gaps

    def seat_condyle(self, gaps: Gaps, skull_lps_mm: np.ndarray) -> Gaps:
        """Move an estimated condyle into its fossa, if the (N, 3) `skull_lps_mm` show that."""
        if not self.anatomy.has_condyles or any(
            fit.kind is ReferenceKind.SCAN for fit in gaps.reference_fits
        ):
            return gaps
        is_bone = self.observed_lps.array_kji > 0.5
        intact_mm, estimated_mm = find_condyles_mm(is_bone, gaps.is_missing)
        if intact_mm and estimated_mm:
            skull_mm = transform_points(self.registration.lps_to_atlas, skull_lps_mm)
            if (fossa_mm := locate_fossa_mm(skull_mm, intact_mm[0], estimated_mm[0])) is not None:
                logits = move_condyle(
                    gaps.logits, is_bone, gaps.is_missing, estimated_mm[0], fossa_mm
                )
                warped = self.select_gaps(logits)
                return replace(
                    gaps,
                    logits=warped.logits,
                    is_missing=warped.is_missing,
                    seated_condyles_mm=(intact_mm[0], fossa_mm),
                )
        return replace(gaps, has_guessed_condyle=bool(estimated_mm))

    def _find_unfilled_regions(self, gaps: Gaps) -> list[np.ndarray]:
        """Return the components of the stated region that get far less bone than the atlas has."""
        if not self.is_stated.any():
            return []
        labels, label_count = ndimage.label(self.is_stated, _CONNECTIVITY)
        density = resample_volume(
            to_atlas_volume(load_atlas(self.anatomy.name)), self.anatomy.grid
        ).array_kji
        is_clear = self.is_stated & ~dilate(self.observed_lps.array_kji > 0.5, 1)
        expected = np.bincount(labels[is_clear], density[is_clear], label_count + 1)
        filled = np.bincount(labels[gaps.is_missing], minlength=label_count + 1)
        min_filled = np.maximum(_MIN_FILLED_FRACTION * expected, _MIN_FILLED_MM3 / SPACING_MM**3)
        is_unfilled = (filled < min_filled) & (expected > 0)
        return [labels == label for label in np.flatnonzero(is_unfilled)]

    def _find_missed_regions(self, gaps: Gaps) -> list[np.ndarray]:
        if not self.anatomy.has_cranial_cavity or self.is_exclusive:
            return []
        filled_mm = Volume(gaps.is_missing, self.observed_lps.ijk_to_mm).get_foreground_points_mm()
        openings = find_openings(
            self.observed_lps, self.registration.lps_to_atlas, filled_mm, self.scan_extent
        )
        is_filled = (self.observed_lps.array_kji > 0.5) | gaps.is_missing
        filled = Volume(is_filled, self.observed_lps.ijk_to_mm)
        return find_one_sided_defects(filled, self.scan_extent) + [
            opening.compute_mask(self.observed_lps.grid)
            for opening in openings
            if opening.width_mm > MIN_DEFECT_WIDTH_MM
        ]

    def _fill_region(self, gaps: Gaps, is_region: np.ndarray) -> Gaps:
        """Fill from the healthy side, or else from the mean bone, if either has bone there.

        Any part of the same defect that the network did fill is replaced, so there is no seam.
        """
        labels = ndimage.label(gaps.is_missing, _CONNECTIVITY)[0]
        is_replaced = np.isin(labels, labels[gaps.is_missing & is_region])
        for kind in (ReferenceKind.MIRROR, ReferenceKind.ATLAS):
            reference = (
                self.mirror_reference
                if kind is ReferenceKind.MIRROR
                else Reference(
                    kind, build_mean_bone(self.anatomy.name), self.registration.lps_to_atlas
                )
            )
            with suppress(InputError):
                logits, fit = fit_reference(reference, self.observed_lps, is_replaced, is_region)
                is_kept = dilate(gaps.is_missing & ~is_replaced, 3)
                logits = torch.where(torch.from_numpy(is_kept), gaps.logits.cpu(), logits)
                return replace(
                    self.select_gaps(logits.to(gaps.logits.device)),
                    dropped=gaps.dropped,
                    is_from_network=gaps.is_from_network & is_kept,
                    reference_fits=(*gaps.reference_fits, fit),
                )
        return gaps
