import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from cranioshape.networks import backends
from cranioshape.networks.ptv3 import PointTransformerV3


def compute_features(device="cpu"):
    """Two clouds, one shorter than a patch when pooled, with two signals on each."""
    torch.manual_seed(0)
    network = PointTransformerV3(3, 0.1, (16, 32, 32), (2, 2, 1), (16, 16), (1, 1), 48)
    points = torch.randn(2, 200, 3) * torch.tensor([1.0, 0.1])[:, None, None]
    network, signals = network.to(device).eval(), torch.randn(400, 2, 3).to(device)
    with torch.no_grad():
        return network.transform(network.build_hierarchy(points.to(device)), signals).cpu()


@pytest.mark.spconv
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_spconv_gives_the_same_features_from_the_same_weights(monkeypatch):
    expected, thread_count = compute_features(), torch.get_num_threads()
    monkeypatch.setattr(backends, "uses_spconv", lambda _: True)
    torch.set_num_threads(1)  # the CPU wheel's threads race as they add up
    try:
        torch.testing.assert_close(compute_features(), expected, atol=1e-4, rtol=1e-4)
    finally:
        torch.set_num_threads(thread_count)


def test_flash_attention_is_given_the_patches_that_plain_torch_masks(monkeypatch):
    def attend(qkv, starts, max_length):
        assert starts.dtype == torch.int32
        assert starts[-1] == len(qkv) and starts.diff().max() <= max_length
        parts = (qkv[a:b].permute(1, 2, 0, 3) for a, b in pairwise(starts) if b > a)
        mixed = [functional.scaled_dot_product_attention(*part) for part in parts]
        return torch.cat(mixed, 1).transpose(0, 1)

    expected = compute_features()
    fake_module = SimpleNamespace(flash_attn_varlen_qkvpacked_func=attend)
    monkeypatch.setitem(sys.modules, "flash_attn", fake_module)
    monkeypatch.setattr(backends, "uses_flash_attention", lambda *_: True)
    torch.testing.assert_close(compute_features(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("source", ["", "raise ImportError('undefined symbol')"])
def test_unusable_flash_attn_package_is_reported_and_not_used(
    tmp_path, monkeypatch, caplog, source
):
    (tmp_path / "flash_attn.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "flash_attn", None)  # restored after the test
    del sys.modules["flash_attn"]
    uses_flash_attention = backends.uses_flash_attention.__wrapped__
    assert not uses_flash_attention(torch.device("cuda"), torch.float32) and not caplog.text
    assert not uses_flash_attention(torch.device("cuda"), torch.bfloat16)
    assert "flash_attn cannot be used" in caplog.text


@pytest.mark.gpu
def test_gpu_kernels_agree_with_the_cpu():
    torch.testing.assert_close(compute_features("cuda"), compute_features(), atol=5e-3, rtol=5e-3)
