import pytest
import torch

from cranioshape.networks.dgcnn import DGCNN
from cranioshape.networks.pointnet import PointNet
from cranioshape.networks.ptv3 import PointTransformerV3

BACKBONES = {
    "dgcnn": lambda: DGCNN(3, (8, 16), 16, 6),
    "pointnet": lambda: PointNet(3, (8, 16), 16),
    "ptv3": lambda: PointTransformerV3(
        3, 0.1, (16, 32, 32), (4, 2, 1), (16, 16), (1, 1), 48, drop_path=0.3
    ),
}


@pytest.fixture(params=BACKBONES)
def build_network(request):
    def build_seeded():
        torch.manual_seed(0)
        return BACKBONES[request.param]().eval().requires_grad_(False)

    return build_seeded


def create_clouds():
    """One spread out, one in a few voxels, and one far away."""
    points = torch.randn(3, 130, 3, generator=torch.Generator().manual_seed(1))
    return points * torch.tensor([1, 0.05, 40])[:, None, None]


def test_output_is_independent_of_the_other_clouds_in_the_batch(build_network):
    network, points = build_network(), create_clouds()
    batched = network(points, points.tanh())
    for index in range(3):
        single = network(points[index, None], points[index, None].tanh())
        torch.testing.assert_close(single[0], batched[index], atol=1e-4, rtol=1e-4)


def test_evaluation_is_deterministic(build_network):
    points = create_clouds()
    first = build_network()(points, points)
    network = build_network()
    torch.manual_seed(5)
    assert torch.equal(network(points, points), first)


@pytest.mark.gpu
def test_cuda_agrees_with_the_cpu(build_network):
    points = create_clouds()
    on_gpu = build_network().cuda()(points.cuda(), points.tanh().cuda())
    torch.testing.assert_close(
        on_gpu.cpu(), build_network()(points, points.tanh()), atol=1e-3, rtol=1e-3
    )


def test_dgcnn_inference_equals_the_maximum_over_normalized_edges():
    torch.manual_seed(0)
    network, points = BACKBONES["dgcnn"]().eval(), create_clouds()
    for layer in network.layers:
        torch.nn.init.normal_(layer.norm.weight)
    actual = network(points, points)
    for layer in network.layers:
        layer.training = True  # its `norm` keeps the stored statistics
    torch.testing.assert_close(actual, network(points, points), atol=1e-4, rtol=1e-4)
