import itertools

import pytest
import torch
from torch.nn import functional

from cranioshape.networks.ptv3 import PointTransformerV3
from cranioshape.networks.serialization import (
    Neighbourhood,
    build_hierarchy,
    encode_hilbert,
    encode_morton,
)
from cranioshape.networks.sparse import SubmanifoldConv

CUBE = torch.tensor(list(itertools.product(range(8), repeat=3)))


def create_small_network():
    torch.manual_seed(0)
    return PointTransformerV3(3, 0.1, (16, 32, 32), (2, 4, 1), (16, 16), (1, 1), 48).eval()


def test_base_model_has_the_published_parameter_count():
    with torch.device("meta"):
        network = PointTransformerV3(6, voxel_size=0.02)
    assert sum(parameter.numel() for parameter in network.parameters()) == 46_166_272


def test_morton_order_puts_x_in_the_highest_bit():
    assert encode_morton(torch.tensor([[1, 0, 0], [0, 1, 0], [0, 0, 3]]), 2).tolist() == [4, 2, 9]


def test_hilbert_curve_visits_every_cell_by_unit_steps():
    codes = encode_hilbert(CUBE, 3)
    assert sorted(codes.tolist()) == list(range(512))
    assert (CUBE[codes.argsort()].diff(dim=0).abs().sum(1) == 1).all()


@pytest.mark.parametrize("encode", [encode_morton, encode_hilbert])
def test_dropping_three_bits_gives_the_parent_cell(encode):
    pairs = torch.cat([CUBE >> 1, encode(CUBE, 3)[:, None] >> 3], 1)
    assert len(pairs.unique(dim=0)) == 64


@pytest.mark.parametrize("size", [3, 5])
@pytest.mark.parametrize("inputs_need_gradient", [True, False])
def test_sparse_convolution_and_its_gradients_match_a_dense_one(size, inputs_need_gradient):
    torch.manual_seed(0)
    cells = CUBE[torch.randperm(512)[:150]]
    features = torch.randn(150, 2, 4, requires_grad=inputs_need_gradient)
    convolution = SubmanifoldConv(4, 6, size, bias=True)
    sparse = convolution(features, Neighbourhood(functional.pad(cells, (1, 0)), 1, size, 3), None)

    grid = torch.zeros(8, 8, 8, 2, 4).index_put(tuple(cells.T), features).permute(3, 4, 0, 1, 2)
    kernel = convolution.weight.permute(0, 4, 1, 2, 3)
    dense = functional.conv3d(grid, kernel, convolution.bias, padding=size // 2)
    dense = dense.permute(2, 3, 4, 0, 1)[tuple(cells.T)]

    torch.testing.assert_close(sparse, dense, atol=1e-4, rtol=1e-4)
    leaves = [convolution.weight, features] if inputs_need_gradient else [convolution.weight]
    direction = torch.randn_like(sparse)
    torch.testing.assert_close(
        torch.autograd.grad(sparse, leaves, direction),
        torch.autograd.grad(dense, leaves, direction),
        atol=1e-4,
        rtol=1e-4,
    )


def test_patches_cover_each_point_and_never_mix_clouds():
    torch.manual_seed(0)
    points = torch.randn(3, 100, 3) * torch.tensor([1.0, 0.05, 0.4])[:, None, None]
    cloud_indices = torch.arange(300) // 100
    for level in build_hierarchy(points, 0.1, 7, 3, 48).levels:
        for patches in level.patches:
            assert patches.point_indices.flatten()[patches.output_indices].tolist() == list(
                range(len(cloud_indices))
            )
            clouds = cloud_indices[patches.point_indices]
            assert (clouds == clouds[:, :1])[patches.is_valid].all()
        if level.parent_indices is not None:
            parents = torch.zeros(level.parent_indices.max() + 1).long()
            cloud_indices = parents.scatter(0, level.parent_indices, cloud_indices)


@torch.no_grad()
def test_signals_on_one_cloud_do_not_mix():
    network, points, signals = (
        create_small_network(),
        torch.randn(1, 200, 3),
        torch.randn(200, 3, 3),
    )
    batched = network.transform(network.build_hierarchy(points), signals)
    single = network(points, signals[None, :, 1])[0]
    torch.testing.assert_close(batched[:, 1], single, atol=1e-5, rtol=1e-4)


@torch.no_grad()
def test_points_beyond_the_grid_give_finite_features():
    points = torch.cat([torch.randn(1, 60, 3), torch.full((1, 1, 3), 1e6)], 1)
    assert create_small_network()(points, points.tanh()).isfinite().all()
