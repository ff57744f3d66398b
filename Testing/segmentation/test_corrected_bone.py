"""The user's correction of a CT's bone, on a flat plate with a sub-voxel surface."""

from dataclasses import replace

import numpy as np
import pytest

from cranioshape import InputError
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Volume
from cranioshape.schema.bone_annotations import ChangeCode
from cranioshape.segmentation.bone import Bone
from cranioshape.segmentation.corrections import correct_bone
from cranioshape.segmentation.findings import Findings

IJK_TO_LPS = build_affine(np.diag([1.0, -1.0, 1.0]), (5, 6, 7))
FLAP = np.s_[:, 10:20, 10:20]


@pytest.fixture
def bone():
    occupancy_kji = np.zeros((16, 40, 40), np.float32)
    occupancy_kji[5:11, 3:37, 3:37] = np.float32([0.3, 1, 1, 1, 1, 0.6])[:, None, None]
    mask, flap_kji = Volume(occupancy_kji > 0.5, IJK_TO_LPS), np.zeros((16, 40, 40), bool)
    flap_kji[FLAP] = mask.array_kji[FLAP]
    findings = Findings(
        metal_mm=mask.grid.to_positions_mm([[8, 15, 15]]),
        other_jaw_mm=mask.grid.to_positions_mm([[12, 30, 30], [14, 5, 5]]),
        possible_defects=(Volume(flap_kji, IJK_TO_LPS),),
    )
    occupancy = Volume(occupancy_kji, IJK_TO_LPS)
    return Bone(mask, occupancy, ct=occupancy, findings=findings)


def test_edits_are_obeyed_and_the_rest_keeps_its_surface_and_metal(bone):
    edited_kji = bone.mask.array_kji.copy()
    edited_kji[FLAP], edited_kji[11:13, 29:32, 29:32] = False, True
    # Slicer stores a segment cropped, and may reverse an axis.
    flip = build_affine(np.diag([1.0, -1.0, 1.0]), (0, 39, 0))
    edited = Volume(edited_kji[:, ::-1], IJK_TO_LPS @ flip).crop_to_foreground()

    corrected = correct_bone(bone, "skull", edited)

    occupancy_kji = corrected.occupancy.crop_to_grid(bone.mask.grid).array_kji
    assert np.array_equal(corrected.mask.array_kji, edited_kji)
    assert np.array_equal(occupancy_kji > 0.5, edited_kji)
    assert occupancy_kji[:, 12:18, 12:18].max() < 0.01  # no trace of the erased bone's shape
    assert occupancy_kji[[5, 10], 30, 8] == pytest.approx([0.3, 0.6])
    assert [(change.code, change.volume_mm3) for change in corrected.changes] == [
        (ChangeCode.USER_ADDED, 18),
        (ChangeCode.USER_ERASED, 500),
    ]
    assert corrected.findings.possible_defects == ()
    assert np.array_equal(corrected.findings.metal_mm, bone.findings.metal_mm)
    assert np.array_equal(corrected.findings.other_jaw_mm, bone.findings.other_jaw_mm[1:])


def test_possible_defect_that_the_user_left_is_still_reported(bone):
    assert len(correct_bone(bone, "skull", bone.mask).findings.possible_defects) == 1


@pytest.mark.parametrize("offset_mm", [4, 400])
def test_correction_of_another_scan_is_refused(bone, offset_mm):
    moved = bone.mask.apply_transform(build_affine(np.eye(3), (0, 0, offset_mm)))
    with pytest.raises(InputError, match="belongs to another scan"):
        correct_bone(bone, "skull", moved)


def test_correction_of_a_label_map_is_refused(bone):
    with pytest.raises(InputError, match="is no CT"):
        correct_bone(replace(bone, ct=None), "skull", bone.mask)
