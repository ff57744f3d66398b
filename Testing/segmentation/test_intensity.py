import nrrd
import numpy as np
import pytest
from ct_phantom import (
    GRID,
    RADIUS_MM,
    X,
    Y,
    create_head_hu,
    get_distance_from_head_mm,
    get_skull_mask,
    select_ball,
    select_cylinder,
    simulate_scan,
)
from dicom_series import write_series
from scipy import ndimage

from cranioshape.atlas.anatomy import SKULL
from cranioshape.geometry.overlap import compute_dice
from cranioshape.geometry.volume import Volume
from cranioshape.io.bones import read_bone_values
from cranioshape.io.intensity import estimate_calibration
from cranioshape.io.volumes import read_volume
from cranioshape.jobs.bone_inputs import read_bone
from cranioshape.schema.bone_annotations import (
    ChangeKind,
)
from cranioshape.schema.errors import InputError
from cranioshape.segmentation.bone import segment_bone
from cranioshape.segmentation.localization import AtlasPose
from cranioshape.segmentation.metal import find_metal

NOISE = np.random.default_rng(1).standard_normal(GRID.shape_kji, np.float32)
SCALES = {
    "unsigned": lambda hu: (hu + 1024).astype(np.uint16),
    "8 bit": lambda hu: ((hu + 1024) / 16).round().astype(np.uint8),
    "normalized": lambda hu: (hu + 1024) / 4095,
    "padded": lambda hu: np.where(X**2 + Y**2 > 118**2, -3024, 0.7 * hu + 900),
    "dark tissue": lambda hu: np.interp(hu, [-1000, 35, 1400], [-1000, -400, 190]),
    "bright tissue": lambda hu: np.interp(hu, [-1000, 35, 1400], [-1000, 350, 2600]),
    "flat bone contrast": lambda hu: np.interp(hu, [-1000, 35, 1400], [0, 1500, 2400]),
}


@pytest.fixture(scope="module")
def ct():
    return simulate_scan(create_head_hu())


@pytest.mark.parametrize("scale", SCALES)
def test_calibration_recovers_air_soft_tissue_and_bone(ct, scale):
    image = Volume(SCALES[scale](ct.array_kji), ct.ijk_to_mm)
    hu_kji = estimate_calibration(image).convert_volume(image).array_kji
    assert np.median(hu_kji[ct.array_kji < -900]) == pytest.approx(-1000, abs=25)
    assert np.median(hu_kji[RADIUS_MM < 20]) == pytest.approx(35, abs=15)
    assert 950 < np.median(hu_kji[ct.array_kji > 1300]) < 1950


def test_hounsfield_units_are_unchanged_and_standard_offset_is_removed_exactly(ct):
    assert estimate_calibration(ct).is_identity
    dry_specimen = simulate_scan(np.where(get_skull_mask(), np.float32(1400), -1000))
    assert estimate_calibration(dry_specimen).is_identity
    unsigned = Volume(SCALES["unsigned"](ct.array_kji), ct.ijk_to_mm)
    converted = estimate_calibration(unsigned).convert_volume(unsigned)
    np.testing.assert_array_equal(converted.array_kji, ct.array_kji)


def test_cone_beam_scan_with_noise_and_shading_is_segmented(ct, tmp_path):
    shading = 150 * (X**2 + Y**2) / 90**2
    values = SCALES["dark tissue"](ct.array_kji) + 30 * NOISE + 0.5 * shading
    header = {"space": "LPS", "space directions": np.eye(3), "encoding": "raw"}
    nrrd.write(str(tmp_path / "cone_beam.nrrd"), values.astype(np.int16), header, index_order="C")
    bone = read_bone(tmp_path / "cone_beam.nrrd")
    assert compute_dice(bone.mask.array_kji, get_skull_mask()) > 0.95
    assert "not Hounsfield units" in bone.notes[0].message
    assert not [change for change in bone.changes if change.kind is ChangeKind.METAL]


def test_dicom_values_above_int16_range_are_not_clipped(ct, tmp_path):
    values_kji = 20.0 * (ct.array_kji[::3, ::3, ::3] + 1024)
    write_series(tmp_path, Volume(values_kji, np.diag([3.0, 3, 3, 1])))
    np.testing.assert_array_equal(read_bone_values(tmp_path).array_kji, values_kji)


def test_threshold_refers_to_scale_of_image(ct):
    image = Volume(3 * ct.array_kji.astype(np.int32) + 5000, ct.ijk_to_mm)
    is_vault = select_cylinder((0, 0, 1), 40)
    mask_kji = segment_bone(image, threshold_hu=3 * 1250 + 5000).mask.array_kji
    assert compute_dice(mask_kji[is_vault], ct.array_kji[is_vault] > 1250) > 0.98
    assert mask_kji[is_vault].sum() < 0.9 * get_skull_mask()[is_vault].sum()
    with pytest.raises(InputError, match=r"from 5\d+.* on this image's own scale, not 300"):
        segment_bone(image, threshold_hu=300)


@pytest.mark.parametrize("sigma", [0, 0.7])
def test_label_map_of_soft_tissue_and_bone_is_not_ct(sigma):
    labels_kji = np.digitize(create_head_hu(), [-500, 500]).astype(np.float32)
    labels = Volume(ndimage.gaussian_filter(labels_kji, sigma), GRID.ijk_to_mm)
    assert estimate_calibration(labels) is None


@pytest.mark.parametrize(
    ("brain", "fluid", "scalp"), [(400, 120, 900), (350, 900, 500)], ids=["T1", "T2"]
)
def test_simulated_mr_image_is_not_ct(brain, fluid, scalp):
    distance_mm = get_distance_from_head_mm()
    values = np.where(distance_mm < 7, np.where(distance_mm > 0.5, scalp, brain), 0)
    values[ndimage.maximum_filter(get_skull_mask(), 5) & (distance_mm < 0.5)] = fluid
    values[get_skull_mask()] = 40
    image = Volume(np.abs(values + 15 * NOISE), GRID.ijk_to_mm)
    with pytest.raises(InputError, match="as an MR image does"):
        segment_bone(image)


def test_real_mr_image_is_not_ct(data_directory):
    assert estimate_calibration(read_volume(data_directory / "heads/mri/adult_t1.nii.gz")) is None


@pytest.mark.parametrize(("metal_hu", "saturation_hu"), [(2400, 3071), (8000, 1800)])
def test_metal_below_2900_hu_is_found_but_not_enamel_or_otic_capsule(metal_hu, saturation_hu):
    hu_kji, clip = create_head_hu(), select_ball((30, 0, 68), 3)
    hu_kji[clip] = metal_hu
    hu_kji[select_ball((0, -80, -100), 4) | select_ball((35, 8, -44), 4)] = 2400
    ct = Volume(simulate_scan(hu_kji).array_kji.clip(max=saturation_hu), GRID.ijk_to_mm)
    metal = find_metal(ct, ct.array_kji[ct.array_kji > 200], AtlasPose(SKULL, np.eye(4), 1.0))
    assert compute_dice(metal.crop_to_grid(GRID).array_kji, clip) > 0.6
    assert np.linalg.norm(metal.get_foreground_points_mm() - (30, 0, 68), axis=1).max() < 5


def test_bone_under_sharp_kernel_is_not_metal(ct):
    values = ct.array_kji.astype(np.float32)
    values += 1.5 * (values - ndimage.gaussian_filter(values, 1)) + 60 * NOISE
    assert values.max() > 2300
    sharpened, pose = Volume(values, ct.ijk_to_mm), AtlasPose(SKULL, np.eye(4), 1.0)
    assert find_metal(sharpened, values[values > 200], pose) is None
