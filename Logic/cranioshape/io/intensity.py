"""Recognize a CT on any intensity scale, and map its values to Hounsfield units.

Cone-beam scanners and converters use arbitrary offsets and gains, so the levels of air, soft
tissue and cortical bone are estimated from the image.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from cranioshape.geometry.volume import Volume
from cranioshape.io.dicom import round_to_hu

SOFT_TISSUE_HU, MIN_BONE_HU = 40.0, 200.0
_AIR_HU = -1000.0
_AIR_RANGE_HU, _SOFT_TISSUE_RANGE_HU = (-1100, -800), (-60, 100)
# The 90th percentile of bone, from an infant in thick slices to an adult with a sharp kernel.
_CORTEX_RANGE_HU = (1000, 1900)
# Stored values of exports that drop the DICOM RescaleIntercept.
_STANDARD_OFFSETS = np.array([0, 1000, 1024, 32768])
_SAMPLE_SPACING_MM = 3.0
# A cube of 5 samples fits into the brain, the tongue or the neck, but into no bone of the head.
_OPENING_SIZE = 5
_NOISE_MARGIN_STD = 3.0


@dataclass(frozen=True)
class IntensityLevels:
    """Characteristic values, on the image's own scale."""

    air: float
    soft_tissue: float
    soft_tissue_std: float
    cortex: float


@dataclass(frozen=True)
class Calibration:
    """A monotonic, piecewise linear map to Hounsfield units, extrapolated beyond its knots."""

    knot_values: tuple[float, ...]
    knot_hu: tuple[float, ...]

    @property
    def is_identity(self) -> bool:
        return self.knot_values == self.knot_hu

    def convert_to_hu(self, values: np.ndarray | float) -> np.ndarray:
        return _interpolate(values, self.knot_values, self.knot_hu)

    def convert_from_hu(self, hu: np.ndarray | float) -> np.ndarray:
        return _interpolate(hu, self.knot_hu, self.knot_values)

    def convert_volume(self, image: Volume) -> Volume:
        """Return `image` in Hounsfield units as int16, converting one slice at a time."""
        hu_kji = np.empty(image.array_kji.shape, np.int16)
        for k, values in enumerate(image.array_kji):
            hu_kji[k] = round_to_hu(values if self.is_identity else self.convert_to_hu(values))
        return Volume(hu_kji, image.ijk_to_mm)

    def describe(self) -> str:
        air, soft_tissue, bone = self.convert_from_hu(np.array([_AIR_HU, SOFT_TISSUE_HU, 1400]))
        return (
            f"The values are not Hounsfield units. {air:.5g} was taken as air (-1000 HU), "
            f"{soft_tissue:.5g} as soft tissue (40 HU) and {bone:.5g} as cortical bone (1400 HU)."
        )


def _interpolate(
    x: np.ndarray | float, knots_x: tuple[float, ...], knots_y: tuple[float, ...]
) -> np.ndarray:
    knots = np.array([knots_x, knots_y])
    extended = np.c_[
        knots[:, 0] - 1e3 * (knots[:, 1] - knots[:, 0]),
        knots,
        knots[:, -1] + 1e3 * (knots[:, -1] - knots[:, -2]),
    ]
    return np.interp(x, extended[0], extended[1])


def _create_offset_calibration(offset: float) -> Calibration:
    return Calibration((_AIR_HU + offset, SOFT_TISSUE_HU + offset), (_AIR_HU, SOFT_TISSUE_HU))


def _subsample(image: Volume) -> np.ndarray:
    steps_kji = np.rint(_SAMPLE_SPACING_MM / image.grid.spacing_kji_mm).clip(1, 1000).astype(int)
    samples_kji = image.array_kji[tuple(slice(None, None, step) for step in steps_kji)]
    samples_kji = samples_kji.astype(np.float32)
    is_finite = np.isfinite(samples_kji)
    return np.where(is_finite, samples_kji, samples_kji[is_finite].min(initial=0))


def _estimate_air(samples_kji: np.ndarray, max_air: float, soft_tissue: float) -> float:
    """Return the level of air, ignoring constant padding below it outside the field of view."""
    air = float(samples_kji.min())
    is_unpadded_air = ndimage.minimum_filter((samples_kji < max_air) & (samples_kji > air), 3)
    if is_unpadded_air.mean() > 0.002:
        air = float(np.median(samples_kji[is_unpadded_air]))
    return float(np.median(samples_kji[np.abs(samples_kji - air) <= 0.2 * (soft_tissue - air)]))


def _has_ct_contrast(relative_kji: np.ndarray) -> bool:
    """Test samples scaled to air = 0 and soft tissue = 1 for the contrast of X-ray attenuation.

    In MRI, the skull, muscle and fluid spread between those two levels, and the bright layer (fat
    or cerebrospinal fluid) borders air or the dark skull. In CT, soft tissue covers the bone.
    """
    body_count = np.count_nonzero(relative_kji > 0.25)
    intermediate_count = np.count_nonzero((relative_kji > 0.25) & (relative_kji < 0.7))
    is_bright = relative_kji > 1.3
    borders_dark = ndimage.binary_dilation(relative_kji < 0.5)[is_bright]
    return bool(
        intermediate_count < 0.15 * body_count
        and 0.01 * body_count < len(borders_dark) < 0.5 * body_count
        and borders_dark.mean() < 0.4
    )


def estimate_levels(image: Volume) -> IntensityLevels | None:
    """Return the levels of a CT with air, soft tissue and bone; None for any other image."""
    samples_kji = _subsample(image)
    # The opening removes bone, so that the brightest remaining class is soft tissue.
    smoothed_kji = ndimage.uniform_filter(samples_kji, 2)
    opened_kji = ndimage.grey_opening(smoothed_kji, _OPENING_SIZE)
    minimum, upper = float(samples_kji.min()), float(np.quantile(opened_kji, 0.98))
    brighter = samples_kji[samples_kji > upper]
    if not len(brighter):
        return None
    bone_contrast = float(np.quantile(brighter, 0.97)) - upper
    if upper - minimum < 0.2 * bone_contrast:
        return None
    air = _estimate_air(samples_kji, upper - 0.2 * bone_contrast, upper)
    is_soft_tissue = ndimage.minimum_filter(np.abs(samples_kji - upper) < 0.4 * (upper - air), 3)
    values = samples_kji[is_soft_tissue]
    # A label map is piecewise constant, whereas a CT has noise.
    if len(values) < 100 or (values[1:] == values[:-1]).mean() > 0.85:
        return None
    # Only the upper half of the distribution is free of fat.
    soft_tissue, one_std_above = np.quantile(values, [0.5, 0.84]).tolist()
    relative_kji = (samples_kji - air) / (soft_tissue - air)
    if not _has_ct_contrast(relative_kji):
        return None
    cortex = float(np.quantile(samples_kji[relative_kji > 1.3], 0.9))
    return IntensityLevels(air, soft_tissue, one_std_above - soft_tissue, cortex)


def _fit_calibration(levels: IntensityLevels) -> Calibration:
    offset = _STANDARD_OFFSETS[np.abs(levels.soft_tissue - _STANDARD_OFFSETS - 30).argmin()]
    if (
        _AIR_RANGE_HU[0] < levels.air - offset < _AIR_RANGE_HU[1]
        and _SOFT_TISSUE_RANGE_HU[0] < levels.soft_tissue - offset < _SOFT_TISSUE_RANGE_HU[1]
    ):
        return _create_offset_calibration(float(offset))
    linear = Calibration((levels.air, levels.soft_tissue), (_AIR_HU, SOFT_TISSUE_HU))
    cortex_hu = float(linear.convert_to_hu(levels.cortex).clip(*_CORTEX_RANGE_HU))
    knots = [(levels.air, _AIR_HU), (levels.soft_tissue, SOFT_TISSUE_HU)]
    knots.append((levels.cortex, cortex_hu))
    # Cone-beam noise and shading must stay below the bone threshold.
    noise_limit = levels.soft_tissue + _NOISE_MARGIN_STD * levels.soft_tissue_std
    noise_limit = min(noise_limit, (levels.soft_tissue + levels.cortex) / 2)
    if np.interp(noise_limit, *np.transpose(knots)) > MIN_BONE_HU:
        knots.insert(2, (noise_limit, MIN_BONE_HU))
    return Calibration(*zip(*knots, strict=True))


def estimate_calibration(image: Volume) -> Calibration | None:
    """Return the map from the values of a CT to Hounsfield units; None for a label map or MRI."""
    if levels := estimate_levels(image):
        return _fit_calibration(levels)
    # A dry specimen has no soft tissue, but no label map or MR image has air near -1000.
    values = image.array_kji
    samples = values[tuple(slice(None, None, max(1, size // 48)) for size in values.shape)]
    # numpy 2.0, which Slicer 5.10 bundles, can crash on comparing unsigned values with -1100.
    samples = samples.astype(np.float32)
    air_fraction = ((samples > _AIR_RANGE_HU[0]) & (samples < _AIR_RANGE_HU[1])).mean()
    return _create_offset_calibration(0.0) if air_fraction > 0.002 else None
