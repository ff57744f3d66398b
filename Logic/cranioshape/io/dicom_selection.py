"""The choice of one series in a DICOM export, and the list from which the user chooses."""

import numpy as np

from cranioshape.io.dicom_headers import Series
from cranioshape.io.dicom_slices import compute_heights_mm
from cranioshape.schema.errors import InputError

_MAX_TIME_DIFFERENCE_S = 20.0
_MIN_SHARED_EXTENT_FRACTION = 0.85
# Thicker slices lose more of a thin bone than a soft kernel does.
_MAX_BONE_SERIES_SPACING_MM = 2.55


def _compute_slice_spacing_mm(series: Series) -> float:
    return float(np.ptp(compute_heights_mm(series.slices)) / (len(series.slices) - 1))


def _compute_bounds_mm(series: Series) -> np.ndarray:
    """Return the (2, 3) minimum and maximum of the series' LPS coordinates."""
    first = series.slices[0]
    sides_mm = first.steps_mm * np.array(first.shape)[::-1, None]
    origins_mm = np.array([each.origin_mm for each in series.slices])
    return np.array(
        [
            origins_mm.min(0) + np.minimum(sides_mm, 0).sum(0),
            origins_mm.max(0) + np.maximum(sides_mm, 0).sum(0),
        ]
    )


def describe_series(series: Series) -> str:
    first = series.slices[0]
    protocol, (low_mm, high_mm) = first.protocol, _compute_bounds_mm(series)
    plane = ("sagittal", "coronal", "axial")[np.abs(first.normal).argmax()]
    kernel = f"kernel {protocol.kernel}" if protocol.kernel else "unknown kernel"
    parts = [
        f"{len(series.slices)} {plane} slices {_compute_slice_spacing_mm(series):.2g} mm apart "
        f"with {np.linalg.norm(first.steps_mm[0]):.2g} mm pixels",
        kernel + " (bone)" * protocol.has_bone_kernel
        if series.modality == "CT"
        else series.modality,
        "with contrast" if protocol.has_contrast else "no contrast",
        f"extent {' x '.join(f'{size_mm:.0f}' for size_mm in high_mm - low_mm)} mm",
        *["lossy compression"] * protocol.is_lossy,
        *["derived"] * series.is_derived,
    ]
    return ", ".join(parts)


def _is_same_scan(chosen: Series, other: Series) -> bool:
    """Return whether `other` is another reconstruction of `chosen`, and shows little more."""

    def get_scan_key(series: Series) -> tuple[object, ...]:
        protocol = series.slices[0].protocol
        acquisition = min(each.acquisition for each in series.slices)
        return (
            series.modality,
            series.study,
            acquisition,
            protocol.frame_of_reference,
            protocol.has_contrast,
        )

    start_times_s = [
        min(times_s)
        for series in (chosen, other)
        if (times_s := [s.protocol.time_s for s in series.slices if s.protocol.time_s is not None])
    ]
    bounds_mm, other_bounds_mm = _compute_bounds_mm(chosen), _compute_bounds_mm(other)
    shared_mm = np.ptp(other_bounds_mm.clip(*bounds_mm), axis=0)
    return (
        get_scan_key(chosen) == get_scan_key(other)
        and max(start_times_s, default=0) - min(start_times_s, default=0) <= _MAX_TIME_DIFFERENCE_S
        and bool((shared_mm >= _MIN_SHARED_EXTENT_FRACTION * np.ptp(other_bounds_mm, axis=0)).all())
    )


def _choose_reconstruction(originals: list[Series]) -> Series | None:
    """Return the thinnest bone series, if no other is as good and all are of the same CT scan."""

    def get_rank(series: Series) -> tuple[bool, float, float]:
        first, spacing_mm = series.slices[0], _compute_slice_spacing_mm(series)
        is_thin_bone = first.protocol.has_bone_kernel and spacing_mm < _MAX_BONE_SERIES_SPACING_MM
        pixel_size_mm = float(np.linalg.norm(first.steps_mm))
        return not is_thin_bone, round(spacing_mm, 2), round(pixel_size_mm, 2)

    best, *others = sorted(originals, key=get_rank)
    is_clear = all(get_rank(best) < get_rank(each) and _is_same_scan(best, each) for each in others)
    return best if not others or (is_clear and best.modality == "CT") else None


def select_series(candidates: list[Series], series: str | None) -> tuple[Series, tuple[str, ...]]:
    """Return the candidate named `series`, or by default the best one, and a note on that."""
    numbers = [candidate.number for candidate in candidates]
    by_name = {}
    for index, number in enumerate(numbers):
        # Anonymisers often give every series the same number.
        suffix = f".{numbers[: index + 1].count(number)}" if numbers.count(number) > 1 else ""
        by_name[f"{number}{suffix}"] = candidates[index]
    if series is not None and str(series) in by_name:
        return by_name[str(series)], ()

    studies = sorted({candidate.study for candidate in candidates})
    # A derived series has no information that its original lacks.
    originals = [each for each in candidates if len(studies) > 1 or not each.is_derived]
    originals = originals or candidates
    max_slice_count = max(len(candidate.slices) for candidate in candidates)
    is_complete = 2 * max(len(each.slices) for each in originals) >= max_slice_count
    if series is None and is_complete and (chosen := _choose_reconstruction(originals)):
        name = next(name for name, candidate in by_name.items() if candidate is chosen)
        note = (
            f"Of {len(originals)} reconstructions of one scan, series {name} was chosen "
            f"({describe_series(chosen)}); --series chooses another."
        )
        return chosen, (note,) if len(originals) > 1 else ()

    descriptions = [
        f"{name}: {describe_series(candidate)}"
        + (f", of study {studies.index(candidate.study) + 1} by date" if len(studies) > 1 else "")
        for name, candidate in by_name.items()
    ]
    kind = " or ".join(sorted({candidate.modality for candidate in candidates}))
    cause = f"holds several {kind} series" if series is None else f"has no {kind} series {series}"
    raise InputError(f"{cause} ({'; '.join(descriptions)}); choose one with --series NUMBER")
