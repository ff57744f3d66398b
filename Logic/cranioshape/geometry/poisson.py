"""Shape As Points (Peng et al., 2021): a closed surface through points that have no normals.

Oriented source points define a surface through Poisson's equation, which is differentiable. They
are optimised until that surface fits the target points.
"""

from collections.abc import Sequence
from functools import partial
from itertools import product

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial import KDTree
from torch import Tensor

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.meshing import extract_isosurface
from cranioshape.geometry.torch_volumes import sample_volumes
from cranioshape.geometry.transforms import build_affine, transform_points
from cranioshape.geometry.volume import Grid, Volume

type Levels = Sequence[tuple[int, int]]
"""Each level's resolution and step count, from coarse to fine."""
QUICK_LEVELS = ((48, 40),)
PUBLISHED_LEVELS = ((32, 1000), (64, 1000), (128, 1000), (256, 200))
# The grid is periodic, so the shape needs a margin.
_EXTENT_FRACTION = 0.8
_SMOOTHING = 2.0
_RESAMPLING_STEPS = 200
_MAX_SOURCE_COUNT = 20_000


def compute_indicator_field(points: Tensor, normals: Tensor, resolution: int) -> Tensor:
    """Return a (resolution,) * 3 field over the cube from -0.5 to 0.5, in (z, y, x) order.

    It is 0 on the surface through the oriented points, about 0.5 inside and -0.5 outside.
    """
    coordinates = (points + 0.5) * resolution - 0.5
    low, vectors = coordinates.detach().floor(), normals.new_zeros(resolution**3, 3)
    for corner in torch.tensor(list(product((0, 1), repeat=3)), device=points.device):
        x, y, z = ((low.long() + corner) % resolution).T
        weights = (1 - (coordinates - low - corner).abs()).prod(1, keepdim=True)
        vectors = vectors.index_add(0, (z * resolution + y) * resolution + x, weights * normals)
    spectra = torch.fft.rfftn(vectors.T.view(3, resolution, resolution, resolution), dim=(1, 2, 3))
    full_frequencies = resolution * torch.fft.fftfreq(resolution, device=points.device)
    half_frequencies = resolution * torch.fft.rfftfreq(resolution, device=points.device)
    frequencies = torch.stack(
        torch.meshgrid(full_frequencies, full_frequencies, half_frequencies, indexing="ij")[::-1]
    )
    squares = frequencies.square().sum(0)
    gain = (-2 * (_SMOOTHING / resolution) ** 2 * squares).exp() / squares.clamp(min=1)
    field = torch.fft.irfftn(1j * (spectra * frequencies).sum(0) * gain, (resolution,) * 3)
    field = field - sample_volumes(field[None, None], 1 / resolution, points[None]).mean()
    return -0.5 * field / field[0, 0, 0]


def _extract_surface(field: Tensor) -> Mesh:
    grid = Grid.create_centred(tuple(field.shape), 1 / len(field))
    return extract_isosurface(Volume(field.detach().cpu().numpy() + 0.5, grid.ijk_to_mm))


def _build_initial_surface(targets: np.ndarray, tree: KDTree, resolution: int) -> Mesh:
    """Enclose `targets` loosely. From a sphere, a thin shell needs hundreds of steps to form."""
    grid = Grid.create_centred((resolution,) * 3, 1 / resolution)
    radius = max(1.0, resolution * np.median(tree.query(targets, min(8, len(targets)))[0][:, -1]))
    empty_kji = np.ones(grid.shape_kji, bool)
    empty_kji[tuple(grid.to_indices_kji(targets).round().astype(int).T)] = False
    dilated_kji = ndimage.binary_fill_holes(ndimage.distance_transform_edt(empty_kji) <= radius)
    return extract_isosurface(
        Volume(ndimage.distance_transform_edt(dilated_kji), grid.ijk_to_mm), radius - 0.5
    )


def _compute_normal_gradients(points: np.ndarray, normals: np.ndarray, tree: KDTree) -> np.ndarray:
    """Return the gradient of the Chamfer distance along each surface point's normal."""
    targets = tree.data
    gradients = (points - targets[tree.query(points)[1]]) / len(points)
    closest = KDTree(points, balanced_tree=False).query(targets)[1]
    np.add.at(gradients, closest, (points[closest] - targets) / len(targets))
    return (gradients * normals).sum(1)


@torch.enable_grad()
def reconstruct_surface(
    points_mm: np.ndarray, device: torch.device, levels: Levels = QUICK_LEVELS
) -> Mesh:
    to_tensor = partial(torch.tensor, dtype=torch.float32, device=device)
    low_mm, high_mm = points_mm.min(0), points_mm.max(0)
    size_mm = max((high_mm - low_mm).max(), 1.0) / _EXTENT_FRACTION
    cube_to_mm = build_affine(size_mm * np.eye(3), (low_mm + high_mm) / 2)
    targets, rng = transform_points(np.linalg.inv(cube_to_mm), points_mm), np.random.default_rng(0)
    tree = KDTree(targets)
    surface = _build_initial_surface(targets, tree, levels[0][0])
    for resolution, step_count in levels:
        source_count = min(resolution**2, _MAX_SOURCE_COUNT)
        for step in range(step_count):
            if step % _RESAMPLING_STEPS == 0:
                sources = [
                    to_tensor(part, requires_grad=True)
                    for part in surface.sample_surface(source_count, rng)
                ]
                optimiser = torch.optim.Adam(sources, 0.1 / resolution, eps=1e-12)
            field = compute_indicator_field(sources[0], sources[1], resolution)
            if not len(
                (updated := _extract_surface(field)).triangles
            ):  # the points enclose nothing
                return surface.apply_transform(cube_to_mm)
            surface = updated
            points, normals = surface.sample_surface(source_count, rng)
            # Raising the field at a point of the surface moves that point outwards.
            values = sample_volumes(field[None, None], 1 / resolution, to_tensor(points[None]))[
                0, 0
            ]
            optimiser.zero_grad()
            values.backward(to_tensor(_compute_normal_gradients(points, normals, tree)))
            optimiser.step()
    return surface.apply_transform(cube_to_mm)
