"""The skull, the mandible, metal and the skin of one CT, as masks and as printable solids."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from cranioshape.atlas.anatomy import MANDIBLE, SKULL
from cranioshape.atlas.registration import AtlasRegistration
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.volume import Volume
from cranioshape.io.annotated import get_slice_spacings_mm
from cranioshape.schema.bone_annotations import BoneChange, BoneNote, BoneNoteCode, ChangeCode
from cranioshape.schema.checks import CheckResult
from cranioshape.schema.errors import InputError
from cranioshape.schema.segment_settings import (
    MANDIBLE_SEGMENT,
    METAL_SEGMENT,
    MODEL_SEGMENTS,
    SKIN_SEGMENT,
    SKULL_SEGMENT,
)
from cranioshape.segmentation.bone import Bone, CtSegmenter, create_ct_segmenter
from cranioshape.segmentation.changes import list_changes_by_label
from cranioshape.segmentation.corrections import apply_correction
from cranioshape.segmentation.head_checks import check_head
from cranioshape.segmentation.models import (
    PrintableModel,
    build_printable_model,
    paste_occupancies,
    resample_bone,
)
from cranioshape.segmentation.orbits import find_orbital_walls
from cranioshape.segmentation.skin import segment_body

# A wall that is thinner than a voxel must still fill one.
_WALL_GAIN = 2.0
_MIN_TRUNCATED_MM2 = 20.0


@dataclass(frozen=True)
class HeadSegmentation:
    ct: Volume
    """In Hounsfield units."""
    spacing_kji_mm: np.ndarray
    """As scanned. For unevenly spaced slices it has their widest step, not that of `ct`."""
    masks: dict[str, Volume]
    """By segment name, on the CT's grid. None is empty."""
    models: dict[str, PrintableModel]
    """By segment name, in LPS."""
    orbital_walls: list[Volume]
    """Masks of what was added to the skull, on grids of their own."""
    lps_to_upright: np.ndarray
    changes: dict[str, tuple[BoneChange, ...]]
    """By segment name."""
    notes: tuple[BoneNote, ...]
    check_results: list[CheckResult]


def _segment_bones(segmenter: CtSegmenter) -> dict[str, Bone]:
    if segmenter.labelled.pose.anatomy is MANDIBLE:
        return {MANDIBLE_SEGMENT: segmenter.segment(MANDIBLE)}
    bones = {SKULL_SEGMENT: segmenter.segment(SKULL)}
    with suppress(InputError):  # `check_head` tells a scan that ends above it from a failure.
        bones[MANDIBLE_SEGMENT] = segmenter.segment(MANDIBLE)
    return bones


def _threshold_on_grid(occupancy: Volume, ct: Volume) -> Volume:
    """Resample one slice at a time, as the whole CT would take gigabytes as floats."""
    mask_kji, (_, height, width) = np.empty(ct.array_kji.shape, bool), ct.array_kji.shape
    for k, slice_ji in enumerate(mask_kji):
        grid = ct.grid.crop((slice(k, k + 1), slice(0, height), slice(0, width)))
        np.greater(resample_volume(occupancy, grid).array_kji[0], 0.5, out=slice_ji)
    return Volume(mask_kji, ct.ijk_to_mm)


def _measure_truncated_mm2(mask: Volume) -> float:
    """Return the area in which `mask` meets the faces of its grid."""
    areas_mm2 = mask.grid.voxel_mm3 / mask.grid.spacing_kji_mm
    counts = [np.count_nonzero(mask.array_kji.take([0, -1], axis)) for axis in range(3)]
    return float(areas_mm2 @ counts)


def _get_scan_spacing_kji_mm(image: Volume) -> np.ndarray:
    slice_spacings_mm = get_slice_spacings_mm(image)
    max_step_mm = slice_spacings_mm.array_kji.max() if slice_spacings_mm else 0.0
    return np.maximum(image.grid.spacing_kji_mm, (max_step_mm, 0, 0))


def _list_model_notes(
    masks: Mapping[str, Volume], models: Mapping[str, PrintableModel]
) -> Iterator[BoneNote]:
    for name in MODEL_SEGMENTS:
        if name not in models:
            yield BoneNote(BoneNoteCode.MODEL_ABSENT, detail=name.lower())
            continue
        if name != SKIN_SEGMENT and _measure_truncated_mm2(masks[name]) > _MIN_TRUNCATED_MM2:
            yield BoneNote(BoneNoteCode.MODEL_TRUNCATED, detail=name.lower())
        if (count := models[name].piece_count) > 1:
            yield BoneNote(BoneNoteCode.MODEL_IN_PIECES, count, name.lower())


def segment_head(
    image: Volume,
    threshold_hu: float | None = None,
    close_orbits: bool = True,
    corrected_masks: Mapping[str, Volume] | None = None,
) -> HeadSegmentation:
    """Segment the CT `image`.

    Args:
        threshold_hu: The level of the bone's surface, in the CT's own values; adaptive if None.
        corrected_masks: By segment name, on any grid. They replace the automatic masks.
    """
    if (segmenter := create_ct_segmenter(image, None, threshold_hu)) is None:
        raise InputError("is not a CT: it does not show air, soft tissue and bone")
    ct, pose, bones = segmenter.ct, segmenter.labelled.pose, _segment_bones(segmenter)
    masks = {name: bone.mask for name, bone in bones.items()}
    occupancies = {name: resample_bone(bone.occupancy or bone.mask) for name, bone in bones.items()}
    changes = {name: bone.changes for name, bone in bones.items()}
    if metal := segmenter.labelled.metal:
        masks[METAL_SEGMENT] = metal.crop_to_grid(ct.grid)
    with suppress(InputError):  # A dry specimen has no skin.
        occupancies[SKIN_SEGMENT] = segment_body(ct, bone=next(iter(masks.values())))[0]
        masks[SKIN_SEGMENT] = _threshold_on_grid(occupancies[SKIN_SEGMENT], ct)

    added_walls = []
    if close_orbits and SKULL_SEGMENT in bones and SKIN_SEGMENT in masks:
        skull, body = occupancies[SKULL_SEGMENT], occupancies[SKIN_SEGMENT]
        walls = find_orbital_walls(ct, skull, body, pose.lps_to_atlas)
        for wall in walls:
            added_kji = (wall.array_kji > 0.5) & (resample_volume(skull, wall.grid).array_kji < 0.5)
            added_walls.append(Volume(added_kji, wall.ijk_to_mm))
            changes[SKULL_SEGMENT] += (
                *list_changes_by_label(added_walls[-1], ChangeCode.ORBITAL_WALL),
            )
        paste_occupancies(skull, walls)
        native = bones[SKULL_SEGMENT].occupancy or masks[SKULL_SEGMENT]
        paste_occupancies(native, walls, _WALL_GAIN)
        masks[SKULL_SEGMENT] = Volume(native.array_kji > 0.5, native.ijk_to_mm).crop_to_grid(
            ct.grid
        )

    notes = list(segmenter.notes)
    for name, corrected in (corrected_masks or {}).items():
        mask = _threshold_on_grid(corrected, ct)
        if name in masks and np.array_equal(mask.array_kji, masks[name].array_kji):
            continue
        if name in MODEL_SEGMENTS:
            occupancies[name] = apply_correction(name, mask, masks.get(name), occupancies.get(name))
            notes.append(BoneNote(BoneNoteCode.MODEL_CORRECTED, detail=name.lower()))
        masks[name] = mask
        bones.pop(name, None)
    models = {
        name: model
        for name, occupancy in occupancies.items()
        if (model := build_printable_model(occupancy))
    }
    spacing_kji_mm = _get_scan_spacing_kji_mm(image)
    return HeadSegmentation(
        ct,
        spacing_kji_mm,
        {name: mask for name, mask in masks.items() if mask.array_kji.any()},
        models,
        added_walls,
        AtlasRegistration(pose.lps_to_atlas, pose.overlap).lps_to_upright,
        changes,
        (*notes, *_list_model_notes(masks, models)),
        check_head(spacing_kji_mm.max(), bones, models),
    )
