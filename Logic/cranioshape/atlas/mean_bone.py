"""The mean bone of an anatomy, as a mask."""

import numpy as np
from scipy import ndimage

from cranioshape.atlas.anatomy import ANATOMIES, SPACING_MM
from cranioshape.atlas.volumes import load_atlas, to_atlas_volume
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.volume import Grid, Volume


def build_mean_bone(anatomy_name: str) -> Volume:
    """Return a mask that follows the atlas's ridges, as it is blurred where bones differ."""
    density_kji = load_atlas(anatomy_name)
    ridges_kji = density_kji / np.maximum(
        ndimage.gaussian_filter(ndimage.maximum_filter(density_kji, 3), 1), 0.4
    )
    coarse = to_atlas_volume(ridges_kji)
    fine = Grid.create_centred(
        tuple(2 * size for size in ANATOMIES[anatomy_name].shape_kji), SPACING_MM / 2
    )
    return Volume(resample_volume(coarse, fine).array_kji > 0.55, fine.ijk_to_mm)
