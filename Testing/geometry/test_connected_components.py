import numpy as np
import pytest
from scipy import ndimage

from cranioshape.geometry.morphology import ConnectedComponents


@pytest.mark.parametrize("fraction", [0, 0.03, 0.1, 0.5, 1])
@pytest.mark.parametrize("shape_kji", [(9, 14, 11), (1, 20, 20), (30, 1, 6), (12, 12, 1)])
def test_labels_equal_those_of_scipy(shape_kji, fraction):
    mask_kji = fraction > np.random.default_rng(0).random(shape_kji[::-1]).T
    expected_labels = ndimage.label(mask_kji, np.ones((3, 3, 3)))[0][mask_kji]

    components = ConnectedComponents(mask_kji)

    assert components.labels.tolist() == expected_labels.tolist()
    assert components.sizes.tolist() == np.bincount(expected_labels, minlength=1).tolist()
