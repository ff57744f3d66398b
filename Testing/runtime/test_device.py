import numpy as np
import pytest
import torch
from samples import create_defective_mandible
from simulated_gpu import SIMULATED_GPU, SimulatedGpuMode
from torch.nn.modules.module import register_module_forward_hook

import cranioshape
from cranioshape.completion.model import CompletionModel
from cranioshape.completion.reconstruction import reconstruct_bone
from cranioshape.geometry.overlap import compute_dice
from cranioshape.io.meshes import read_mesh
from cranioshape.io.volumes import read_volume, write_mask
from cranioshape.jobs.demo import create_demo_skull
from cranioshape.jobs.fitting import load_fitter
from cranioshape.networks import backends
from cranioshape.runtime import device as device_module
from cranioshape.runtime.device import CPU, DeviceRunner, select_device
from cranioshape.runtime.distributed import supports_nccl
from cranioshape.runtime.progress import progress_listener
from cranioshape.schema.errors import InputError
from cranioshape.schema.implant_settings import SamplingSettings
from cranioshape.schema.settings import BACKBONES, DEFAULT_BACKBONE, Analysis
from cranioshape.segmentation.bone import Bone
from cranioshape.shape_model.study import Study
from cranioshape.trace.head_template import load_head_template
from cranioshape.trace.simulated_scans import simulate_scan

UNSUPPORTED_ERROR = RuntimeError("CUDA error: no kernel image is available\nFor debugging, ...")
GPU_0 = torch.device("cuda", 0)


@pytest.fixture
def probed_devices(monkeypatch):
    """Pretend that there are two GPUs. torch supports the first, and not the second."""
    devices = []

    def run_test_kernels(device):
        devices.append(device)
        if device.index == 1:
            raise UNSUPPORTED_ERROR

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(device_module, "_run_test_kernels", run_test_kernels)
    device_module._probe_gpu.cache_clear()
    yield devices
    device_module._probe_gpu.cache_clear()


def test_unsupported_gpu_is_probed_once_and_replaced_by_cpu(probed_devices, monkeypatch, caplog):
    assert select_device("cpu") == CPU and not probed_devices
    assert select_device() == select_device("cuda") == GPU_0 and not caplog.text
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert select_device() == select_device() == CPU
    assert "no kernel image is available); using the CPU" in caplog.text
    assert [device.index for device in probed_devices] == [0, 1]


@pytest.mark.parametrize(
    ("name", "message"),
    [("cuda:1", "no kernel image"), ("cuda:2", "finds 2 CUDA devices"), ("mps", "must be auto")],
)
def test_stated_device_that_cannot_be_used_is_refused(probed_devices, name, message):
    with pytest.raises(InputError, match=message):
        select_device(name)


def create_failing_stage(error):
    def run_stage(device):
        if device != CPU:
            raise error
        return "result"

    return run_stage


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate"), "is out of memory"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling"), "is out of memory"),
        (RuntimeError("cuDNN error: CUDNN_STATUS_ARCH_MISMATCH"), "ARCH_MISMATCH"),
    ],
)
def test_gpu_failure_moves_job_to_cpu_unless_gpu_is_stated(probed_devices, caplog, error, message):
    runner, labels = DeviceRunner(), []
    token = progress_listener.set(lambda label, *_: labels.append(label))
    try:
        assert runner.run_stage(create_failing_stage(error)) == "result"
    finally:
        progress_listener.reset(token)
    assert runner.device == CPU and message in caplog.text and labels == caplog.messages
    with pytest.raises(InputError, match=f"{message}.*--device cpu"):
        DeviceRunner("cuda").run_stage(create_failing_stage(error))


def test_fallback_does_not_hide_a_tensor_on_the_wrong_device(probed_devices):
    error = RuntimeError("Expected all tensors to be on the same device, but found cuda:0 and cpu")
    with pytest.raises(RuntimeError, match="same device"):
        DeviceRunner().run_stage(create_failing_stage(error))


def test_nccl_needs_a_gpu_for_each_process(probed_devices, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert supports_nccl("cuda") and not supports_nccl("cpu")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    assert not supports_nccl("cuda")


@pytest.fixture
def gpu_mode(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    for name in ("uses_spconv", "uses_flash_attention"):
        monkeypatch.setattr(backends, name, lambda *_: False)
    return SimulatedGpuMode()


@pytest.mark.parametrize(
    "function",
    [
        lambda on_gpu: on_gpu + torch.ones(3),
        lambda on_gpu: torch.cat([on_gpu, torch.from_numpy(np.ones(3, np.float32))]),
        lambda on_gpu: torch.nn.Linear(3, 1)(on_gpu),
        lambda on_gpu: torch.ones(3)[on_gpu.long()],
        lambda on_gpu: np.asarray(on_gpu),
        lambda on_gpu: torch.rand(3, device=on_gpu.device, generator=torch.Generator()),
    ],
)
def test_simulated_gpu_rejects_what_cuda_rejects(gpu_mode, function):
    with gpu_mode:
        on_gpu = torch.ones(3, device=SIMULATED_GPU)
        assert (on_gpu * torch.tensor(2.0))[torch.tensor([0])].cpu().numpy() == [2]
        with pytest.raises((RuntimeError, TypeError), match=r"(?i)device"):
            function(on_gpu)


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_estimate_and_samples_keep_tensors_on_their_device(gpu_mode):
    bone = Bone(create_demo_skull())
    with gpu_mode:
        reconstruction = reconstruct_bone(bone, CompletionModel(SIMULATED_GPU), "skull")
        samples = reconstruction.sampler.draw_samples(SamplingSettings(step_count=1))
        assert reconstruction.estimate.logits.device == SIMULATED_GPU
    assert 0.1 < samples.std_mm.max() < 10


def test_head_fit_keeps_tensors_on_their_device_and_tolerates_its_rounding(gpu_mode, request):
    scan, study = simulate_scan(0)[0], Study(load_head_template(), DEFAULT_BACKBONE, Analysis())
    expected = load_fitter(study, CPU).fit_scan(scan)
    generator = np.random.default_rng(0)

    def add_rounding_error(module, _, output):
        if isinstance(module, torch.nn.Linear):
            return output * output.new_tensor(generator.normal(1, 1e-6, output.shape[-1]))

    request.addfinalizer(register_module_forward_hook(add_rounding_error).remove)
    with gpu_mode:
        fit = load_fitter(study, SIMULATED_GPU).fit_scan(scan)
    assert fit.flag is None and gpu_mode.gpu_call_count > 1000
    assert 0 < np.linalg.norm(fit.vertices - expected.vertices, axis=1).mean() < 0.05


@pytest.mark.gpu
@pytest.mark.parametrize("anatomy", ["skull", "mandible"])
def test_missing_bone_agrees_between_devices(tmp_path, anatomy):
    bone = create_demo_skull() if anatomy == "skull" else create_defective_mandible()[0]
    write_mask(tmp_path / "bone.nrrd", bone)
    masks = []
    for device in ("cpu", "cuda"):
        cranioshape.make_implants([tmp_path / "bone.nrrd"], tmp_path / device, device=device)
        assert f'"device": "{device}"' in (tmp_path / device / "bone/report.json").read_text()
        masks.append(read_volume(tmp_path / device / "bone/missing_bone.nrrd").array_kji > 0)
    assert compute_dice(*masks) >= 0.99


@pytest.mark.gpu
@pytest.mark.parametrize("backbone", BACKBONES)
def test_fitted_heads_agree_between_devices(data_directory, tmp_path, backbone):
    scans = sorted((data_directory / "heads/cohort/scans").glob("*.ply"))
    for device in ("cpu", "cuda"):
        cranioshape.build_shape_model(scans, tmp_path / device, backbone, device=device)
        assert f"device: {device}" in (tmp_path / device / "report.html").read_text()
    distances_mm = {}
    for scan in scans:
        on_cpu, on_gpu = (
            read_mesh(tmp_path / device / "fitted" / scan.name) for device in ("cpu", "cuda")
        )
        mm_per_unit = 1000 if np.ptp(on_cpu.vertices, axis=0).max() < 1 else 1
        offsets_mm = mm_per_unit * (on_cpu.vertices - on_gpu.vertices)
        distances_mm[scan.name] = np.linalg.norm(offsets_mm, axis=1).mean()
    assert max(distances_mm.values()) < 0.3, distances_mm


@pytest.mark.gpu
def test_implant_job_continues_on_cpu_when_gpu_memory_is_exhausted(tmp_path, caplog, request):
    write_mask(tmp_path / "bone.nrrd", create_demo_skull())
    device = select_device("cuda")
    torch.cuda.empty_cache()
    request.addfinalizer(lambda: torch.cuda.set_per_process_memory_fraction(1.0, device))
    torch.cuda.set_per_process_memory_fraction(1e-6, device)
    result = cranioshape.make_implants([tmp_path / "bone.nrrd"], tmp_path / "output")
    assert result.exit_status == 0 and "out of memory; using the CPU" in caplog.text
    assert '"device": "cpu"' in (tmp_path / "output/bone/report.json").read_text()
