import numpy as np
import pytest

from cranioshape.atlas.proportions import measure_height_stretch
from cranioshape.atlas.recognition import recognize_anatomy
from cranioshape.atlas.volumes import load_atlas
from cranioshape.jobs.demo import create_demo_skull


@pytest.mark.parametrize("factor", [1, 1.14, 1 / 1.14])
def test_wrong_slice_spacing_is_measured_although_a_similarity_fits(factor):
    skull = create_demo_skull().apply_transform(np.diag([1, 1, factor, 1]))
    registration = recognize_anatomy(skull, "skull")[1]
    stretch = measure_height_stretch(skull, registration, load_atlas("skull"))
    assert stretch == pytest.approx(max(factor, 1 / factor), abs=0.03)


def test_cropped_vault_is_not_taken_for_a_flattened_skull():
    skull = create_demo_skull()
    skull.array_kji[: int(skull.grid.to_indices_kji(np.array([0, 0, -10]))[0])] = False
    registration = recognize_anatomy(skull, "skull")[1]
    assert measure_height_stretch(skull, registration, load_atlas("skull")) == 1
