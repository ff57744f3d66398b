import numpy as np
import pytest
from scipy import ndimage

from cranioshape import InputError
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.segmentation.skin import extract_skin

RADIUS_MM = 50.0
# The scan ends 30 mm below the centre of the head.
GRID = Grid((46, 70, 66), build_affine(2 * np.eye(3), (-65, -62, -30)))
X, Y, Z = np.moveaxis(GRID.centres_mm, -1, 0)
RADII_MM = np.sqrt(X**2 + Y**2 + Z**2)
IS_HEAD, IS_SKULL = RADII_MM < RADIUS_MM, np.abs(RADII_MM - 41) < 3
# It opens at the end of the scan, and through a nostril.
IS_AIRWAY = (np.hypot(X, Y + 15) < 10) & (Z < 0) | (np.hypot(X, Z + 8) < 3) & (Y < -15)


def simulate_image(values_kji, noise_std):
    noise_kji = np.random.default_rng(0).normal(0, noise_std, GRID.shape_kji)
    return Volume(
        ndimage.gaussian_filter(values_kji.astype(float), 0.5) + noise_kji, GRID.ijk_to_mm
    )


def simulate_ct(gap_mm):
    is_table = (RADIUS_MM + gap_mm < Y) & (RADIUS_MM + gap_mm + 4 > Y)
    is_pillow = (Y > 35) & (RADIUS_MM + gap_mm >= Y)
    masks = [IS_AIRWAY & IS_HEAD, IS_SKULL, is_table, IS_HEAD, is_pillow]
    return simulate_image(np.select(masks, [-1000, 1200, 150, 40, -880], -1000), 12)


def simulate_mri():
    masks = [IS_AIRWAY, IS_SKULL, RADII_MM < 38, IS_HEAD]
    image = simulate_image(np.select(masks, [0, 15, 400, 280]), 10)
    return Volume(np.abs(image.array_kji), image.ijk_to_mm)


@pytest.mark.parametrize(
    "image",
    [
        simulate_ct(8),
        simulate_ct(-2),
        simulate_mri(),
        simulate_mri().pad(5),
        Volume(IS_HEAD.astype(np.uint8), GRID.ijk_to_mm),
    ],
    ids=["ct_on_pillow", "ct_on_table", "mri", "padded_mri", "label_map"],
)
def test_skin_has_no_table_air_space_or_cut_face(image):
    skin_mm = extract_skin(image)
    errors_mm = np.linalg.norm(skin_mm.vertices, axis=1) - RADIUS_MM
    assert abs(np.median(errors_mm)) < 0.3
    assert np.quantile(np.abs(errors_mm), 0.99) < 1
    assert errors_mm.max() < 1.5
    expected_mm2 = 2 * np.pi * RADIUS_MM * (RADIUS_MM + 30)
    assert 0.9 < skin_mm.triangle_areas.sum() / expected_mm2 < 1.03


def test_flat_face_of_a_narrower_field_of_view_is_left_open():
    is_beyond_view = (Y < -36) & (Z > -22)
    is_body = IS_HEAD & ~is_beyond_view
    skin_mm = extract_skin(simulate_image(np.where(is_body, 40, -1000), 12))
    x, y, z = skin_mm.vertices.T
    assert not ((np.hypot(x, z) < 15) & (y < 0)).any()
    assert ((np.hypot(x, z) < 15) & (y > 0)).any()


@pytest.mark.parametrize("values_kji", [np.zeros(GRID.shape_kji), IS_SKULL.astype(np.uint8)])
def test_empty_image_and_bone_mask_are_refused(values_kji):
    with pytest.raises(InputError, match=r"shows no (head|skin)"):
        extract_skin(Volume(values_kji, GRID.ijk_to_mm))
