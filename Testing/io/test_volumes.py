import gzip

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK

from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Volume
from cranioshape.io.bones import read_bone_values
from cranioshape.io.intensity import estimate_calibration
from cranioshape.io.volumes import VOLUME_SUFFIXES, read_volume, write_mask
from cranioshape.schema.errors import InputError

SHEARED = build_affine([[0.5, 0.1, 0], [-0.1, 0.45, 0.3], [0.05, 0, 1.2]], [-20, 35, 7])
ARRAY_KJI = (np.random.default_rng(0).random((9, 12, 15)) > 0.6).astype(np.uint8)
RAS_TO_LPS = np.diag([-1, -1, 1, 1])


def export_volume(path):
    if ".nii" in path.name:
        nibabel.save(nibabel.Nifti1Image(ARRAY_KJI.T, RAS_TO_LPS @ SHEARED), path)
        return path
    image = SimpleITK.GetImageFromArray(ARRAY_KJI)
    spacing = np.linalg.norm(SHEARED[:3, :3], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((SHEARED[:3, :3] / spacing).ravel().tolist())
    image.SetOrigin(SHEARED[:3, 3].tolist())
    SimpleITK.WriteImage(image, str(path))
    return path


@pytest.mark.parametrize("suffix", [".nrrd", ".nhdr", ".nii", ".nii.gz", ".mha", ".mhd"])
def test_every_format_keeps_a_sheared_grid(tmp_path, suffix):
    volume = read_volume(export_volume(tmp_path / f"bone{suffix}"))
    np.testing.assert_array_equal(volume.array_kji, ARRAY_KJI)
    np.testing.assert_allclose(volume.ijk_to_mm, SHEARED, atol=1e-5)


@pytest.mark.parametrize("suffix", [".nrrd", ".nii", ".nii.gz", ".mha"])
def test_truncated_file_gives_a_one_line_error(tmp_path, suffix):
    path = export_volume(tmp_path / f"bone{suffix}")
    path.write_bytes(path.read_bytes()[:-150])
    with pytest.raises(InputError, match=r"^cannot be read[^\n]*$"):
        read_volume(path)


def test_ras_nrrd_is_converted_to_lps(tmp_path):
    ras = RAS_TO_LPS @ SHEARED
    header = {
        "space": "right-anterior-superior",
        "space directions": ras[:3, :3].T,
        "space origin": ras[:3, 3],
    }
    nrrd.write(str(tmp_path / "ras.nrrd"), ARRAY_KJI.T, header)
    np.testing.assert_allclose(read_volume(tmp_path / "ras.nrrd").ijk_to_mm, SHEARED)


def test_grid_of_unknown_size_or_with_layers_is_rejected(tmp_path):
    nrrd.write(str(tmp_path / "bare.nrrd"), ARRAY_KJI)
    with pytest.raises(InputError, match="no voxel size"):
        read_volume(tmp_path / "bare.nrrd")
    nrrd.write(str(tmp_path / "layers.seg.nrrd"), np.stack([ARRAY_KJI] * 2))
    with pytest.raises(InputError, match="4 dimensions"):
        read_volume(tmp_path / "layers.seg.nrrd")


def test_itk_reads_a_written_mask_at_the_same_position(tmp_path):
    write_mask(tmp_path / "mask.nrrd", Volume(ARRAY_KJI > 0, SHEARED))
    image = SimpleITK.ReadImage(str(tmp_path / "mask.nrrd"))
    np.testing.assert_array_equal(SimpleITK.GetArrayFromImage(image), ARRAY_KJI)
    np.testing.assert_allclose(
        image.TransformIndexToPhysicalPoint((3, 5, 7)), (SHEARED @ [3, 5, 7, 1])[:3]
    )


@pytest.mark.parametrize("suffix", VOLUME_SUFFIXES)
def test_mislabelled_or_corrupt_volume_gives_a_one_line_error(tmp_path, capfd, suffix):
    noise = np.random.default_rng(0).bytes(3000)
    for content in (noise, gzip.compress(noise), b"<!doctype html>\n" * 50, b"NRRD0004\n" + noise):
        (tmp_path / f"wrong{suffix}").write_bytes(content)
        with pytest.raises(InputError, match=r"\A[^\n]*\Z"):
            read_bone_values(tmp_path / f"wrong{suffix}")
    assert not capfd.readouterr().err


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int8, np.uint16, np.int16, np.float32])
def test_large_label_map_of_any_dtype_is_not_hounsfield(dtype):
    assert estimate_calibration(Volume(np.ones((200, 200, 200), dtype), np.eye(4))) is None
