import pytest
import torch

from cranioshape.geometry.spline import ThinPlateSpline
from cranioshape.trace.losses import TERM_WEIGHTS, TraceLoss
from cranioshape.trace.network import Trace


@pytest.fixture
def template(ellipsoid_mesh):
    return torch.tensor(
        ellipsoid_mesh.vertices - ellipsoid_mesh.vertices.mean(0), dtype=torch.float32
    )


@pytest.fixture
def loss(template):
    return TraceLoss(
        template,
        torch.from_numpy(ThinPlateSpline(template.numpy(), template.numpy()[::3]).to_matrix()),
    )


def test_exact_fit_has_only_repulsion_loss_despite_outliers(loss, template):
    scan = torch.cat([template, template + 200])[None]
    terms = loss.compute_terms(template[None], template[None], scan)
    assert set(terms) == set(TERM_WEIGHTS)
    assert max(term for name, term in terms.items() if name != "repulsion") < 1e-8


def test_translation_costs_its_square_in_diagonals_and_no_topology_loss(loss, template):
    terms = loss.compute_terms(
        template[None] + torch.tensor([0, 0, 0.2]), template[None], template[None]
    )
    expected = 0.2**2 / (60**2 + 40**2 + 20**2)
    for name in ("surface", "warp", "sampling"):
        assert terms[name].item() == pytest.approx(expected, rel=0.02)
    assert terms["topology"] < 1e-10


def test_collapsed_points_have_topology_and_repulsion_loss(loss, template):
    collapsed = template[:1].expand_as(template)[None]
    terms = loss.compute_terms(collapsed, collapsed, template[None])
    assert terms["surface"] == 0
    assert terms["repulsion"].item() == pytest.approx(1, abs=0.01)
    assert terms["topology"] > 1e-4


def test_unsupervised_losses_train_the_network(loss, template):
    torch.manual_seed(0)
    network = Trace(
        "dgcnn",
        {"widths": [8], "outputs": 8, "neighbours": 4},
        len(template),
        16,
        [(8, 0.36), (4, 0.09)],
    )
    scans = (template * torch.tensor([1.25, 0.8, 1]))[None].expand(2, -1, -1)
    optimiser, history = torch.optim.Adam(network.parameters(), 3e-3), []
    for _ in range(30):
        stages = network(scans, torch.nn.functional.normalize(scans, dim=-1), template).stages_mm
        total = loss(stages, scans[:1])
        optimiser.zero_grad()
        total.backward()
        optimiser.step()
        history.append(total.item())
    assert len(stages) == 3
    assert history[-1] < 0.85 * history[0]
