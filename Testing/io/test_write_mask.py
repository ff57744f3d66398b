import gzip

import numpy as np
import pytest
import SimpleITK

from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Volume
from cranioshape.io.volumes import read_volume, write_mask


@pytest.mark.parametrize("dtype", [bool, np.int64])
def test_mask_with_empty_slices_is_valid_for_independent_readers(tmp_path, dtype):
    labels_kji = np.random.default_rng(0).integers(0, 3, (5, 6, 9)).T.astype(dtype)
    labels_kji[[0, 1, 4, 5, 8]] = 0
    mask = Volume(labels_kji, build_affine(np.diag([0.4, 1 / 3, 2.0]), [-7.25, 1e-5, 3]))
    write_mask(path := tmp_path / "mask.nrrd", mask)

    assert np.array_equal(read_volume(path).array_kji, labels_kji)
    assert np.array_equal(read_volume(path).ijk_to_mm, mask.ijk_to_mm)
    assert np.array_equal(SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path)), labels_kji)
    # gzip verifies the checksum and the length.
    assert len(gzip.decompress(path.read_bytes().partition(b"\n\n")[2])) == labels_kji.size
