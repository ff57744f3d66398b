"""The weights format. The files in `RELEASED` were written by 0.4.0 and must always load."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from cranioshape.completion.displacement_flow import DisplacementFlow
from cranioshape.completion.point_cloud_flow import PointCloudFlow
from cranioshape.completion.unet import CompletionUNet
from cranioshape.networks import weights
from cranioshape.networks.pointnet import PointNet
from cranioshape.schema.errors import WeightsError
from cranioshape.trace.locator import Locator
from cranioshape.trace.network import Trace

CPU = torch.device("cpu")
RELEASED = Path(__file__).parents[1] / "data/weights-0.4.0"
RELEASED_NETWORKS = json.loads((RELEASED / "networks.json").read_bytes())
NETWORK_CLASSES = {
    "trace_dgcnn": Trace,
    "trace_pointnet": Trace,
    "trace_ptv3": Trace,
    "locator": Locator,
    "estimator": CompletionUNet,
    "flow": DisplacementFlow,
    "point_flow_ptv3": PointCloudFlow,
    "point_flow_pvcnn": PointCloudFlow,
}
TORCH_ARRAY_SUFFIX = re.compile(r"\.(weight|bias|running_mean|running_var|num_batches_tracked)$")


@pytest.mark.parametrize("name", RELEASED_NETWORKS)
def test_stored_settings_and_array_names_match_the_released_format(name):
    expected = RELEASED_NETWORKS[name]
    network = NETWORK_CLASSES[name].from_settings(expected["settings"])
    layer_names = {TORCH_ARRAY_SUFFIX.sub("", key) for key in network.state_dict()}
    assert sorted(layer_names) == expected["layers"]


@torch.no_grad()
def test_released_weights_file_gives_the_released_prediction():
    network = weights.load_network(RELEASED / "trace.safetensors", Trace, CPU)
    points_mm = 60 * torch.arange(96.0).square().sin().view(1, 32, 3)
    predicted_mm = network(points_mm, points_mm / 60, points_mm[0, :8]).stages_mm[-1][0, :2]
    expected_mm = torch.tensor([[-11.653, 44.099, -51.303], [31.932, -26.450, -10.794]])
    torch.testing.assert_close(predicted_mm, expected_mm, atol=0.01, rtol=0)


def test_saved_network_loads_with_equal_outputs(tmp_path):
    class XyzPointNet(PointNet):
        def __init__(self, **keywords):
            super().__init__(3, **keywords)

    settings, points = {"widths": [8, 16], "outputs": 4}, torch.randn(3, 130, 3).tanh()
    network = XyzPointNet.from_settings(settings).eval()
    weights.save_network(tmp_path / "net.safetensors", network, settings)
    loaded = weights.load_network(tmp_path / "net.safetensors", XyzPointNet, CPU)
    torch.testing.assert_close(loaded(points, points), network(points, points), atol=2e-3, rtol=0)


def test_unknown_stored_setting_is_rejected(tmp_path):
    arrays, settings = weights.load_arrays(RELEASED / "trace.safetensors")
    weights.save_arrays(tmp_path / "net.safetensors", arrays, settings | {"unknown": 1})
    with pytest.raises(WeightsError, match="holds no network"):
        weights.load_network(tmp_path / "net.safetensors", Trace, CPU)


def test_truncated_and_newer_files_are_rejected_by_name(tmp_path, monkeypatch):
    path = tmp_path / "net.safetensors"
    with monkeypatch.context() as patch:
        patch.setattr(weights, "FORMAT_VERSION", 99)
        weights.save_arrays(path, {"a": torch.ones(50)}, {})
    with pytest.raises(WeightsError, match="format 99"):
        weights.load_arrays(path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(WeightsError, match=r"net\.safetensors: is missing, damaged"):
        weights.load_arrays(path)


def test_pretrained_files_have_the_current_format():
    versions = set()
    for path in weights.PRETRAINED_DIRECTORY.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            versions.add(json.loads(file.metadata()["cranioshape"])["format"])
    assert versions == {weights.FORMAT_VERSION}


def test_pretrained_files_fit_the_size_limit_and_have_model_cards():
    paths = list(weights.PRETRAINED_DIRECTORY.glob("*.safetensors"))
    cards = "".join(card.read_text("utf-8") for card in weights.PRETRAINED_DIRECTORY.glob("*.md"))
    assert sum(path.stat().st_size for path in paths) < 30e6
    assert [path.name for path in paths if f"`{path.name}`" not in cards] == []
