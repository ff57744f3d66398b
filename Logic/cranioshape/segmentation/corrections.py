"""A model or a bone after the user has edited the mask that its CT gave."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import ndimage

from cranioshape.geometry.morphology import dilate
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.signed_distance import interpolate_volume
from cranioshape.geometry.volume import Volume
from cranioshape.schema.bone_annotations import ChangeCode
from cranioshape.schema.errors import InputError
from cranioshape.segmentation.bone import Bone
from cranioshape.segmentation.changes import list_changes_by_label
from cranioshape.segmentation.models import resample_bone

_MIN_OVERLAP_FRACTION = 0.5
_BLUR_VOXELS = 0.6


def apply_correction(
    name: str,
    corrected: Volume,
    automatic: Volume | None,
    occupancy: Volume | None,
    resample: Callable[[Volume], Volume] = resample_bone,
) -> Volume:
    """Return an occupancy that follows `corrected`, and keeps `occupancy` away from the edits.

    Args:
        corrected, automatic: Masks on the CT's grid.
        occupancy: That of `automatic`, which locates the surface within a voxel.
        resample: Gives the result its grid.

    Raises:
        InputError: The two masks are too different to come from one CT.
    """
    if automatic is not None:
        counts = [np.count_nonzero(mask.array_kji) for mask in (corrected, automatic)]
        overlap_count = np.count_nonzero(corrected.array_kji & automatic.array_kji)
        if overlap_count < _MIN_OVERLAP_FRACTION * min(counts) or not counts[0]:
            raise InputError(
                f"the corrected segment {name} does not lie on this CT's {name.lower()}; "
                "it is empty, or belongs to another scan"
            )
    elif not corrected.array_kji.any():
        raise InputError(f"the corrected segment {name} has no voxel inside this CT")
    cropped = corrected.crop_to_foreground().pad(2)
    values_kji = cropped.array_kji.astype(np.float32)
    # Blurring rounds the steps; the bounds keep each voxel's centre on its own side.
    blurred_kji = ndimage.gaussian_filter(values_kji, _BLUR_VOXELS)
    values_kji = np.where(cropped.array_kji, blurred_kji.clip(min=0.7), blurred_kji.clip(max=0.4))
    result = resample(Volume(values_kji, cropped.ijk_to_mm))
    if automatic is None or occupancy is None:
        return result
    edits_kji = dilate(cropped.array_kji != automatic.crop_to_grid(cropped.grid).array_kji, 2)
    weights_kji = resample_volume(Volume(edits_kji, cropped.ijk_to_mm), result.grid).array_kji
    original_kji = resample_volume(occupancy, result.grid).array_kji
    return Volume(original_kji + weights_kji * (result.array_kji - original_kji), result.ijk_to_mm)


def correct_bone(bone: Bone, anatomy_name: str, corrected: Volume) -> Bone:
    """Return `bone` with the voxels of `corrected`, a mask or an occupancy on any grid.

    What else the CT shows, such as metal, is kept.

    Raises:
        InputError: `bone` is not from a CT, or `corrected` lies elsewhere.
    """
    if bone.ct is None:
        raise InputError("is no CT, so a corrected bone cannot apply; give that as the bone")
    scan_grid = bone.mask.grid
    grid = scan_grid.crop(scan_grid.get_bounding_box(corrected.grid.corners_mm, 1.0))
    mask = Volume(resample_volume(corrected.pad(1), grid).array_kji > 0.5, grid.ijk_to_mm)
    mask = mask.crop_to_grid(scan_grid)
    occupancy = apply_correction(anatomy_name, mask, bone.mask, bone.occupancy, lambda same: same)

    added, erased = (
        Volume(np.greater(first.array_kji, second.array_kji), scan_grid.ijk_to_mm)
        for first, second in ((mask, bone.mask), (bone.mask, mask))
    )
    changes = list_changes_by_label(added, ChangeCode.USER_ADDED)
    changes += list_changes_by_label(erased, ChangeCode.USER_ERASED)
    findings = bone.findings
    findings = replace(
        findings,
        possible_defects=findings.list_remaining_defects(erased),
        other_jaw_mm=findings.other_jaw_mm[interpolate_volume(mask, findings.other_jaw_mm) < 0.5],
        exposed_mm=findings.exposed_mm[interpolate_volume(erased, findings.exposed_mm) < 0.5],
    )
    return replace(
        bone, mask=mask, occupancy=occupancy, findings=findings, changes=(*bone.changes, *changes)
    )
