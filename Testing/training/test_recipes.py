import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from cranioshape.atlas.anatomy import ANATOMIES
from cranioshape.atlas.mean_bone import build_mean_bone
from cranioshape.completion.unet import CompletionUNet
from cranioshape.networks.weights import get_pretrained_path, load_arrays, load_network, save_arrays
from cranioshape.runtime.device import select_device
from cranioshape.schema.errors import InputError
from training.__main__ import main
from training.bone_dataset import FOLD_COUNT
from training.data_files import get_extracranial_path, load_mask, save_mask
from training.recipes import RECIPES


@pytest.fixture(scope="module")
def prepared_directory(tmp_path_factory):
    """A prepared data set with one copy of each mean bone in each fold."""
    directory = tmp_path_factory.mktemp("prepared")
    for name in ANATOMIES:
        for fold in range(FOLD_COUNT):
            save_mask(directory / f"{name}/complete/{fold}.npy.xz", build_mean_bone(name).array_kji)
    vault = load_arrays(get_pretrained_path("skull_prior"))[0]
    del vault["atlas"]
    vault["examples_mm"] = vault["examples_mm"][:, :FOLD_COUNT]
    save_arrays(directory / "skull/vault.safetensors", vault, {})
    return directory


@pytest.mark.parametrize("name", [name for name in RECIPES if not name.endswith("_pilot")])
def test_recipe_fine_tunes_its_pretrained_weights(prepared_directory, tmp_path, name):
    for anatomy in ANATOMIES:
        (tmp_path / f"{anatomy}_pilot.safetensors").write_bytes(
            get_pretrained_path(anatomy).read_bytes()
        )
    options = ["--steps", "1", "--batch", "2", "--flow-examples", "1"]
    main(
        [
            "--prepared",
            str(prepared_directory),
            "train",
            name,
            "--out",
            str(tmp_path),
            "--start",
            str(get_pretrained_path(name)),
            *options,
        ]
    )
    trained = load_network(
        tmp_path / f"{name}.safetensors", RECIPES[name].network_class, select_device()
    ).cpu()
    initial_state = load_arrays(get_pretrained_path(name))[0]
    if name in ANATOMIES:
        initial_state = trained.adapt_state(initial_state)
    changes = [
        (value - initial_state[key]).abs().max() for key, value in trained.named_parameters()
    ]
    assert 0 < max(changes) < 0.01


@torch.no_grad()
@pytest.mark.parametrize("name", ANATOMIES)
def test_adding_the_region_input_preserves_the_networks_output(name):
    torch.manual_seed(0)
    original, adapted = (
        CompletionUNet(name == "skull", [16, 16], [1, 1], region_input).eval()
        for region_input in (False, True)
    )
    torch.nn.init.normal_(original.unet.head.weight, std=0.05)
    adapted.load_state_dict(adapted.adapt_state(original.state_dict()))
    occupancy, region_mask = torch.rand(2, 1, 1, 8, 8, 8)
    guide = torch.rand(1, 3, 8, 8, 8) if name == "skull" else None
    torch.testing.assert_close(
        adapted(occupancy, guide, region_mask), original(occupancy, guide), atol=1e-4, rtol=0
    )


def test_weights_trained_on_custom_bones_load_in_the_package(tmp_path):
    from cranioshape.io.volumes import write_mask
    from cranioshape.jobs.bone_weights import load_custom_networks

    (tmp_path / "bones").mkdir()
    for number in range(FOLD_COUNT):
        write_mask(tmp_path / f"bones/{number}.nrrd", build_mean_bone("mandible"))
    global_options = ["--prepared", str(tmp_path / "prepared")]
    main([*global_options, "prepare", "mandible", "--bones", str(tmp_path / "bones")])
    main(
        [
            *global_options,
            "rebuild",
            "mandible",
            "--share",
            "0.0005",
            "--out",
            str(tmp_path / "runs"),
        ]
    )
    assert torch.load(tmp_path / "runs/mandible.checkpoint")["step"] == 2
    assert list(load_custom_networks(tmp_path / "runs", torch.device("cpu"))) == ["mandible"]
    with pytest.raises(InputError, match="exists"):
        main([*global_options, "prepare", "mandible", "--bones", str(tmp_path / "bones")])


def test_checkpoint_with_other_data_or_initial_weights_is_rejected(prepared_directory, tmp_path):
    command = ["train", "mandible", "--steps", "1", "--batch", "1", "--out", str(tmp_path)]
    for _ in range(2):
        main(["--prepared", str(prepared_directory), *command])
    with pytest.raises(InputError, match='with the setting "prepared"'):
        main(["--prepared", "mine", *command])
    with pytest.raises(InputError, match='with the setting "start"'):
        main(
            [
                "--prepared",
                str(prepared_directory),
                *command,
                "--start",
                str(get_pretrained_path("mandible")),
            ]
        )


def test_skulls_with_the_same_number_do_not_share_an_extracranial_mask():
    complete, incomplete, patched = (
        get_extracranial_path(Path("skull", group, "007.npy.xz"))
        for group in ("complete", "incomplete", "patched")
    )
    assert complete != incomplete == patched


def test_mask_round_trips_with_slice_count_not_divisible_by_eight(tmp_path):
    mask_kji = np.random.default_rng(0).random((12, 5, 7)) > 0.5
    save_mask(tmp_path / "mask.npy.xz", mask_kji)
    np.testing.assert_array_equal(load_mask(tmp_path / "mask.npy.xz")[:12], mask_kji)


def test_training_imports_no_mesh_volume_or_statistics_library():
    script = (
        "import sys, training.__main__; "
        "print({'vtkmodules', 'trimesh', 'nrrd', 'statsmodels'} & set(sys.modules))"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], text=True
    )
    assert output.strip() == "set()"
