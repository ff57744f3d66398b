"""Small synthetic inputs that several test files share."""

from functools import cache

import numpy as np
import trimesh

from cranioshape.atlas.mean_bone import build_mean_bone
from cranioshape.completion.model import CompletionModel
from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.jobs.demo import remove_sphere
from cranioshape.runtime.device import select_device

MODEL = CompletionModel(select_device())
"""The pretrained networks that complete bones."""


@cache
def create_defective_mandible():
    """Return a mandible with a defect in its body, and the missing bone, on 1 mm voxels."""
    grid = Grid.create_centred((110, 130, 130), 1.0)
    intact = Volume(
        resample_volume(build_mean_bone("mandible"), grid).array_kji > 0.5, grid.ijk_to_mm
    )
    points_mm = intact.get_foreground_points_mm()
    centre_mm = points_mm[np.linalg.norm(points_mm - (30, -20, -20), axis=1).argmin()]
    defective = remove_sphere(intact, tuple(centre_mm), 18)
    return defective, Volume(intact.array_kji & ~defective.array_kji, grid.ijk_to_mm)


def create_asymmetric_mesh(seed, subdivisions=2):
    """Return a closed, asymmetric mesh of a few hundred triangles that represents a small bone."""
    sphere = trimesh.creation.icosphere(subdivisions)
    x, y, z = np.array(sphere.vertices).T
    sizes_mm = np.array([30, 18, 11]) * np.random.default_rng(seed).uniform(0.9, 1.1, 3)
    unit_vertices = np.c_[x, y * (1 + 0.3 * x) + 0.4 * x**2, z * (1 + 0.3 * y) + 0.4 * x * y]
    return Mesh(unit_vertices * sizes_mm, np.array(sphere.faces))
