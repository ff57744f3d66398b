"""The atlases: the fraction of training bones that occupy each voxel."""

from functools import cache

import numpy as np

from cranioshape.geometry.volume import Grid, Volume
from cranioshape.networks.weights import get_pretrained_path, load_arrays

ATLAS_SPACING_MM = 3.0


def to_atlas_volume(array_kji: np.ndarray) -> Volume:
    """Place an array of an atlas's shape in the atlas frame."""
    return Volume(array_kji, Grid.create_centred(array_kji.shape, ATLAS_SPACING_MM).ijk_to_mm)


@cache
def load_atlas(anatomy_name: str) -> np.ndarray:
    """Return the fraction of training bones that occupy each voxel."""
    return load_arrays(get_pretrained_path(f"{anatomy_name}_prior"))[0][
        "atlas"
    ].numpy() / np.float32(255)
