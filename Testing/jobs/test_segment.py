import json
import shutil
from dataclasses import replace
from functools import partial

import ct_phantom
import numpy as np
import pytest
import SimpleITK
import trimesh
from check_results import list_failed_codes
from output_directories import RELEASED_DIRECTORY, copy_released, read_files, run_command

from cranioshape import InputError, segment_scans
from cranioshape.atlas.anatomy import MANDIBLE
from cranioshape.atlas.mean_bone import build_mean_bone
from cranioshape.geometry.overlap import compute_dice
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Volume
from cranioshape.geometry.voxelising import voxelise
from cranioshape.io.annotated import AnnotatedVolume
from cranioshape.io.meshes import read_mesh
from cranioshape.io.segmentation_file import write_segmentation
from cranioshape.io.volumes import write_mask
from cranioshape.jobs.bone_inputs import read_bone
from cranioshape.reports.colours import SEGMENT_RGBS
from cranioshape.schema.checks import CheckCode
from cranioshape.segmentation import head as head_module

NAME = "Doe & Jane 1961"


def write_ct(path, ct):
    path.parent.mkdir(exist_ok=True)
    image = SimpleITK.GetImageFromArray(ct.array_kji)
    image.SetOrigin(ct.ijk_to_mm[:3, 3].tolist())
    image.SetSpacing(ct.grid.spacing_kji_mm[::-1].tolist())
    SimpleITK.WriteImage(image, path)
    return path


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """Return the directory, the true masks, and the results of the slow stages of one run."""
    directory, hu_kji = tmp_path_factory.mktemp("segment"), ct_phantom.create_head_hu()
    to_skull = build_affine(np.eye(3), np.add(MANDIBLE.origin_in_skull_atlas_mm, (0, 0, -4)))
    mandible = build_mean_bone("mandible").apply_transform(to_skull)
    truths = {
        "Skull": ct_phantom.get_skull_mask(),
        "Mandible": resample_volume(mandible, ct_phantom.GRID).array_kji > 0.5,
    }
    hu_kji[truths["Mandible"]] = ct_phantom.BONE_HU
    truths["Skin"] = hu_kji > -500
    write_ct(directory / f"in/{NAME}.nrrd", ct_phantom.simulate_scan(hu_kji))
    write_mask(directory / "in/labels.nrrd", Volume(truths["Skull"][::4, ::4, ::4], np.eye(4)))
    stages = {}

    def record_result(name, function, *arguments, **options):
        stages[name] = function(*arguments, **options)
        return stages[name]

    with pytest.MonkeyPatch.context() as patch:
        for name in ("create_ct_segmenter", "_segment_bones", "segment_body", "segment_head"):
            patch.setattr(
                head_module, name, partial(record_result, name, getattr(head_module, name))
            )
        result = segment_scans([directory / "in"], directory / "out")
    assert result.problems == [f"{directory}/in/labels.nrrd: is a label map or a mesh, not a CT"]
    return directory, truths, stages


def test_models_are_single_solids_that_overlay_their_anatomy(case):
    directory, truths, _ = case
    assert {path.name for path in (directory / "out" / NAME).glob("[!.]*")} == {
        "skull.stl", "mandible.stl", "skin.stl", f"{NAME}.seg.nrrd", "report.json", "report.html",
    }  # fmt: skip
    for name, truth_kji in truths.items():
        mesh = read_mesh(directory / "out" / NAME / f"{name.lower()}.stl").weld_vertices()
        assert mesh.is_closed
        assert mesh.volume > 0
        assert compute_dice(voxelise(mesh, ct_phantom.GRID).array_kji, truth_kji) > 0.95
    mandible = trimesh.load_mesh(directory / "out" / NAME / "mandible.stl")
    assert (mandible.is_volume, mandible.body_count) == (True, 1)


def test_implant_reads_each_bone_from_the_segmentation_on_the_cts_grid(case):
    directory, truths, stages = case
    for name in ("Skull", "Mandible"):
        mask = read_bone(directory / "out" / NAME / f"{NAME}.seg.nrrd", name).mask
        np.testing.assert_allclose(mask.ijk_to_mm, ct_phantom.GRID.ijk_to_mm)
        assert np.array_equal(mask.array_kji, stages["segment_head"].masks[name].array_kji)
        assert compute_dice(mask.array_kji, truths[name]) > 0.95


def test_page_shows_a_code_and_neither_name_nor_face(case):
    directory = case[0] / "out" / NAME
    report, html = (
        json.loads((directory / "report.json").read_bytes()),
        (directory / "report.html").read_text("utf-8"),
    )
    assert report["name"] == NAME
    assert f"Anatomical models for {report['code']}<" in html
    assert "Jane 1961" not in html
    assert "> Mandible</label>" in html
    assert "> Skin</label>" not in html


def test_corrected_segment_becomes_the_model_and_widest_slice_step_is_checked(case, monkeypatch):
    stages = case[2]
    mandible = stages["_segment_bones"]["Mandible"]
    monkeypatch.setattr(
        head_module, "create_ct_segmenter", lambda *_: stages["create_ct_segmenter"]
    )
    monkeypatch.setattr(head_module, "_segment_bones", lambda _: {"Mandible": mandible})
    monkeypatch.setattr(head_module, "segment_body", lambda *_, **__: stages["segment_body"])
    masks = stages["segment_head"].masks
    half = Volume(masks["Mandible"].array_kji & (ct_phantom.X > 0), ct_phantom.GRID.ijk_to_mm)
    corrected = {"Mandible": half.crop_to_foreground(), "Skin": masks["Skin"]}
    # The grid is finer than the widest step of these unevenly spaced slices.
    slice_spacings_mm = np.linspace(1, 5, len(mandible.ct.array_kji))
    ct = AnnotatedVolume(mandible.ct.array_kji, mandible.ct.ijk_to_mm, (), slice_spacings_mm)
    head = head_module.segment_head(ct, corrected_masks=corrected)
    assert head.spacing_kji_mm[0] == 5
    assert list_failed_codes(head.check_results) == [CheckCode.MODEL_SLICES_THIN]
    assert np.array_equal(head.masks["Mandible"].array_kji, half.array_kji)
    assert head.models["Mandible"].mesh.volume == pytest.approx(half.foreground_mm3, rel=0.03)
    assert [note.message for note in head.notes if "corrected" in note.message] == [
        "The mandible is the corrected segment that was given."
    ]


@pytest.fixture
def segment_patient(case, tmp_path, monkeypatch):
    """Run the command on a small CT named `case`, with a stored segmentation for its result."""
    head = case[2]["segment_head"]
    ct = Volume(head.ct.array_kji[::4, ::4, ::4].copy(), head.ct.ijk_to_mm * [4, 4, 4, 1])
    masks = {"Mandible": head.masks["Mandible"].crop_to_foreground()}
    small = replace(head, masks=masks, models={"Mandible": head.models["Mandible"]})
    calls = []
    monkeypatch.setattr(head_module, "segment_head", lambda *given: calls.append(given) or small)
    monkeypatch.setattr("cranioshape.reports.segmentation.render_segmentation_page", lambda *_: "")

    def run(patient_index, *options):
        patient = ct.apply_transform(build_affine(np.eye(3), (patient_index, 0, 0)))
        path = write_ct(tmp_path / "in/case.nrrd", patient)
        return run_command("segment", path, "--out", tmp_path / "out", *options)

    run.calls, run.masks = calls, masks
    return run


def test_same_ct_replaces_its_results_and_another_patients_are_archived(segment_patient, tmp_path):
    assert segment_patient(0) == segment_patient(0, "--threshold", 300, "--no-close-orbits") == 0
    assert segment_patient.calls[-1][1:3] == (300, False)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["case"]
    files = read_files(tmp_path / "out/case")
    assert segment_patient(1) == 0
    assert read_files(tmp_path / "out/case_earlier_1") == files


@pytest.mark.parametrize("is_given", [False, True])
def test_segmentation_that_was_edited_in_place_is_never_lost(segment_patient, tmp_path, is_given):
    assert segment_patient(0) == 0
    path = tmp_path / "out/case/case.seg.nrrd"
    edited = segment_patient.masks["Mandible"].crop((slice(0, 30), slice(0, 50), slice(0, 60)))
    write_segmentation(path, {"Mandible": edited}, SEGMENT_RGBS)
    content = path.read_bytes()
    assert segment_patient(0, *(["--corrected", path] if is_given else [])) == 0
    assert content in read_files(tmp_path / "out").values()
    assert list(segment_patient.calls[-1][3]) == ["Mandible"] * is_given


@pytest.mark.parametrize("job", ["model", "score", "implant"])
def test_segment_and_other_commands_refuse_each_others_directory(
    segment_patient, tmp_path, job, capsys
):
    directory = copy_released(job, tmp_path / "out/case")
    files = read_files(directory)
    assert (segment_patient(0), segment_patient.calls, read_files(directory)) == (1, [], files)
    shutil.rmtree(directory)
    assert segment_patient(0) == 0
    files, model = read_files(directory), RELEASED_DIRECTORY / "model"
    arguments = {
        "model": (RELEASED_DIRECTORY / "scans", "--out", directory),
        "score": (model, RELEASED_DIRECTORY / "scans/d.ply", "--out", directory),
        "implant": (directory / "case.seg.nrrd", "--out", directory.parent),
    }
    assert run_command(job, *arguments[job]) == 1
    assert "holds the results of `cranioshape segment`" in capsys.readouterr().err
    assert read_files(directory) == files


def test_options_that_cannot_apply_are_refused(tmp_path):
    paths = [tmp_path / "a.nrrd", tmp_path / "b.nrrd"]
    write_mask(paths[0], Volume(np.ones((3, 3, 3), bool), np.eye(4)))
    for scans, options, message in (
        (paths, {"series": "2"}, "only to a DICOM"),
        (paths, {"corrected": paths[0]}, "suits one CT"),
        (paths[1:], {"corrected": paths[0]}, "a.nrrd: has no segment named Skull"),
        (paths, {"threshold_hu": np.nan}, "must be finite"),
    ):
        with pytest.raises(InputError, match=message):
            segment_scans(scans, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
