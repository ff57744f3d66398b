"""Restoring a scene's estimate in a new worker."""

import json

import numpy as np
import pytest
import torch
from samples import create_defective_mandible

from cranioshape import Design, InputError
from cranioshape.geometry.morphology import dilate
from cranioshape.geometry.overlap import compute_dice
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Volume
from cranioshape.io.meshes import read_mesh
from cranioshape.jobs import implant_session as session
from cranioshape.jobs import implant_session_kit as kit
from cranioshape.jobs.bone_inputs import read_bone
from cranioshape.jobs.implant_import import open_result
from cranioshape.networks.weights import get_pretrained_path, load_arrays, save_arrays
from cranioshape.schema import implant_requests as requests
from cranioshape.schema.implant_inputs import ImplantInputs
from cranioshape.schema.implant_settings import ImplantSettings, SamplingSettings
from cranioshape.schema.implant_state import EstimateOrigin

SAMPLING = SamplingSettings(sample_count=1, step_count=1)
RELEASED_ORIGIN = EstimateOrigin()


@pytest.fixture(scope="module")
def stored():
    """The estimate and samples that a scene holds."""
    inputs = ImplantInputs(create_defective_mandible()[0])
    estimate = session.generate_estimate(
        requests.GenerateEstimate("jaw", inputs, ImplantSettings())
    )
    return estimate, session.draw_samples(requests.DrawSamples(SAMPLING, 0))


def restore(stored, inputs, origin, weights_path=None, has_samples=True):
    estimate, samples = stored
    settings, std_mm = (
        ImplantSettings(weights_path=weights_path),
        samples.std_mm if has_samples else None,
    )
    session.restore_estimate(
        requests.RestoreEstimate("jaw", inputs, settings, estimate.surface, std_mm, origin)
    )


def export_estimate(estimate, directory):
    kit.select_source(requests.SelectSource(estimate.surface))
    kit.export_results(
        requests.ExportResults(directory, [], ImplantSettings(sampling=SAMPLING), "Estimate")
    )
    return json.loads((directory / "report.json").read_bytes())


def test_same_weights_reproduce_samples_and_mask(stored, tmp_path):
    estimate, samples = stored
    restore(stored, ImplantInputs(create_defective_mandible()[0]), estimate.origin)
    restored = session.draw_samples(requests.DrawSamples(SAMPLING, 0))
    np.testing.assert_allclose(restored.displacements_mm, samples.displacements_mm, atol=1e-4)
    assert export_estimate(estimate, tmp_path)["notes"] == []
    missing = read_bone(tmp_path / "missing_bone.nrrd").mask.crop_to_foreground()
    np.testing.assert_array_equal(missing.array_kji, estimate.missing_mask.array_kji)


@pytest.mark.parametrize("weights", ["thicker estimate", "no defect"])
def test_other_weights_sample_and_export_stored_surface(stored, tmp_path, weights):
    arrays, settings = load_arrays(get_pretrained_path("mandible"))
    if weights == "no defect":
        arrays = {name: 0 * array if "head" in name else array for name, array in arrays.items()}
    else:
        bias = torch.tensor([1.5, 1.5, 0, 0, 1]).repeat_interleave(8)
        arrays["unet.head.bias"] = arrays["unet.head.bias"] + bias
    save_arrays(tmp_path / "other.safetensors", arrays, settings)
    estimate, bone = stored[0], create_defective_mandible()[0]
    restore(stored, ImplantInputs(bone), RELEASED_ORIGIN, tmp_path / "other.safetensors")

    samples = session.draw_samples(requests.DrawSamples(SAMPLING, 0))
    assert samples.displacements_mm[0].shape == estimate.surface.vertices.shape
    assert 0.05 < np.median(samples.std_mm) < 3
    (note,) = export_estimate(estimate, tmp_path / "out")["notes"]
    assert "the one that the scene stored" in note
    part = read_mesh(tmp_path / "out/implant.stl")
    assert part.volume == pytest.approx(estimate.surface.volume, rel=0.06)
    missing = read_bone(tmp_path / "out/missing_bone.nrrd").mask
    expected = estimate.missing_mask.crop_to_grid(bone.grid)
    assert compute_dice(missing.array_kji, expected.array_kji) > 0.97


def test_opened_result_has_the_estimate_before_bending(stored, tmp_path):
    estimate, inputs = stored[0], ImplantInputs(create_defective_mandible()[0])
    restore(stored, inputs, estimate.origin)
    kit.select_source(requests.SelectSource(estimate.surface))
    part = kit.build_parts(requests.BuildParts(Design()))
    face_mm = part.mesh.vertices[
        np.linalg.norm(part.mesh.vertices - part.face_centre_mm, axis=1).argmin()
    ]
    design = Design(through=[face_mm + part.insertion_axis])
    settings = ImplantSettings(sampling=SAMPLING, design=design)
    kit.export_results(requests.ExportResults(tmp_path, [], settings, "Mean"))
    bent_mm = read_mesh(tmp_path / "variance.vtp").vertices
    assert np.abs(bent_mm - estimate.surface.vertices).max() > 0.3

    opened = open_result(requests.OpenResult(tmp_path, inputs, ImplantSettings()))
    assert (opened.bone_mask, opened.source_name, opened.settings.design) == (None, "Mean", design)
    np.testing.assert_allclose(
        opened.estimate.surface.vertices, estimate.surface.vertices, atol=1e-3
    )

    (tmp_path / "bone.nrrd").unlink()  # as in 0.4.0
    opened = open_result(requests.OpenResult(tmp_path, inputs, ImplantSettings()))
    assert opened.bone_mask is None
    other_inputs = ImplantInputs(translate(inputs.bone, (4, 0, 0)))
    with pytest.raises(InputError, match="has no bone"):
        open_result(requests.OpenResult(tmp_path, other_inputs, ImplantSettings()))


def translate(bone, offset_mm):
    return bone.apply_transform(build_affine(np.eye(3), offset_mm))


@pytest.mark.parametrize("has_samples", [True, False])
def test_bone_resampled_by_half_voxel_is_accepted(stored, has_samples):
    bone = translate(create_defective_mandible()[0], (0.5, -0.5, 0.5))
    restore(stored, ImplantInputs(bone), stored[0].origin, has_samples=has_samples)
    assert session.draw_samples(requests.DrawSamples(SAMPLING, 0)).std_mm.max() > 0.1


@pytest.mark.parametrize("has_hash", [True, False])
@pytest.mark.parametrize(
    "change", ["translated", "distant", "wider on one side", "intact", "partly filled", "mirrored"]
)
def test_changed_input_is_refused(stored, change, has_hash):
    bone, missing = create_defective_mandible()
    missing_mm = missing.get_foreground_points_mm()
    is_anterior = bone.grid.centres_mm[..., 1] < np.median(missing_mm[:, 1])
    wider_kji = bone.array_kji & ~(dilate(missing.array_kji, 4) & is_anterior)
    partly_filled_kji = bone.array_kji | missing.array_kji & is_anterior
    inputs = {
        "translated": ImplantInputs(translate(bone, (4, 0, 0))),
        "distant": ImplantInputs(translate(bone, (400, 0, 0))),
        "wider on one side": ImplantInputs(Volume(wider_kji, bone.ijk_to_mm)),
        "intact": ImplantInputs(Volume(bone.array_kji | missing.array_kji, bone.ijk_to_mm)),
        "partly filled": ImplantInputs(Volume(partly_filled_kji, bone.ijk_to_mm)),
        "mirrored": ImplantInputs(bone, reference="mirror"),
    }[change]
    with pytest.raises(InputError, match="jaw: no longer gives this implant"):
        restore(stored, inputs, stored[0].origin if has_hash else RELEASED_ORIGIN)
