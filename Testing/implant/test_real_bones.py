import json
from dataclasses import replace

import numpy as np
import pytest
from check_results import list_failed_codes
from dicom_series import IDENTIFYING_STRINGS, write_series
from samples import MODEL

from benchmarks.ct import compute_implant_dice, create_defective_ct
from benchmarks.defects import (
    DEFECT_TYPES,
    IntactBone,
    load_intact_bone,
    resample_case,
    score_estimate,
)
from benchmarks.implants import load_validation_cases
from benchmarks.inspection import inspect_implant, is_solid
from benchmarks.resections import locate_condyle_mm
from benchmarks.samples import SamplingCase, average_scores
from cranioshape.atlas.recognition import recognize_anatomy
from cranioshape.cli import main
from cranioshape.completion.estimate import estimate_missing_bone
from cranioshape.completion.reconstruction import reconstruct_bone
from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.overlap import compute_dice
from cranioshape.geometry.transforms import transform_points
from cranioshape.geometry.volume import Volume
from cranioshape.implant.reconstruction_checks import check_reconstruction
from cranioshape.io.bones import read_bone_values
from cranioshape.io.meshes import read_point_arrays
from cranioshape.io.volumes import write_mask
from cranioshape.jobs.bone_inputs import read_bone
from cranioshape.runtime.device import select_device
from cranioshape.schema.checks import CheckCode
from cranioshape.segmentation.bone import Bone, segment_bone
from training.ground_truth import load_validation_case

MIN_MEAN_DICE = {"frontoorbital": 0.78, "central": 0.77, "lateral": 0.82}
# For one case of each site. `python -m benchmarks.implants` scores all.
MIN_CASE_DICE = {
    "suboccipital": 0.87,
    "retrosigmoid": 0.87,
    "zygoma": 0.72,
    "brows": 0.78,
    "sphenoorbital": 0.80,
    "hemicraniectomy": 0.89,
}


@pytest.mark.parametrize("site", MIN_MEAN_DICE)
def test_mean_dice_exceeds_minimum(data_directory, site):
    scores = [
        compute_dice(estimate_missing_bone(bone, MODEL).missing.array_kji, truth.array_kji)
        for _, bone, truth in load_validation_cases(site)
    ]
    assert np.mean(scores) >= MIN_MEAN_DICE[site]


@pytest.mark.parametrize("site", MIN_CASE_DICE)
def test_defect_outside_the_plain_vault_is_found_and_filled(data_directory, site):
    bone, truth = load_validation_case(site, {"zygoma": 75, "hemicraniectomy": 72}.get(site, 78))
    estimate = estimate_missing_bone(bone, MODEL)
    assert compute_dice(estimate.missing.array_kji, truth.array_kji) >= MIN_CASE_DICE[site]


def test_estimate_that_misses_part_of_the_lost_bone_fails_a_check(data_directory):
    reconstruction = reconstruct_bone(Bone(load_validation_case("retrosigmoid", 76)[0]), MODEL)
    assert list_failed_codes(check_reconstruction(reconstruction)) == [CheckCode.EXTENT_CERTAIN]


def test_mirrored_shape_passes_every_check_of_the_estimate(data_directory):
    bone = Bone(load_validation_case("parietotemporal", 72)[0])
    assert not list_failed_codes(
        check_reconstruction(reconstruct_bone(bone, MODEL, None, "mirror"))
    )


def test_skullfix_samples_are_smooth_and_calibrated_and_improve_on_their_noise(data_directory):
    cases = (
        SamplingCase(bone, truth, select_device())
        for _, bone, truth in load_validation_cases("skullfix")
    )
    dices, *scores = zip(
        *(
            (
                case.estimate_dice,
                case.score_initial_noise(),
                case.score_scaled_noise(),
                case.score_flow(),
            )
            for case in cases
        ),
        strict=True,
    )
    start, spread_alone, flow = map(average_scores, scores)
    assert np.mean(dices) >= 0.915
    assert flow["Dice"] > max(0.9, start["Dice"] + 0.01, spread_alone["Dice"])
    assert flow["CRPS"] < start["CRPS"]
    # PTv3 does not improve the CRPS of the spread alone, but it must not spoil it.
    assert flow["CRPS"] < 1.02 * spread_alone["CRPS"]
    assert 0.87 <= flow["within 1.645 std"] <= 0.93
    assert flow["Spearman"] >= 0.3
    assert all(case["roughness"] < case["the bone's roughness"] for case in scores[2])


@pytest.fixture(scope="module")
def intact(data_directory):
    return {"skull": load_intact_bone("skull", 72), "mandible": load_intact_bone("mandible", 26)}


@pytest.mark.parametrize("kind", DEFECT_TYPES)
def test_every_kind_of_defect_is_filled_and_nothing_else(intact, kind):
    anatomy, create_case = DEFECT_TYPES[kind]
    assert score_estimate(create_case(intact[anatomy]), select_device()) > (
        0.85 if anatomy == "skull" else 0.65
    )


@pytest.mark.parametrize("fault", ["none", "stretched", "cropped", "cropped and padded"])
def test_unusual_skull_or_defect_at_scans_edge_is_reported(intact, fault):
    case = DEFECT_TYPES[
        "The same, stretched by 1.5 to 1" if fault == "stretched" else "80 mm hole"
    ][1]
    bone = case(intact["skull"])[0]
    if "cropped" in fault:
        bone = resample_case(
            (0.6,) * 3,
            -25,
            intact["skull"].remove_voxels(
                intact["skull"].compute_axis_distances_mm(1, 0.3, -0.1) < 30
            ),
        )[0]
    result = reconstruct_bone(Bone(bone.pad(30) if "padded" in fault else bone), MODEL)
    expected = {"none": [], "stretched": [CheckCode.MATCHES_ATLAS]}
    assert list_failed_codes(check_reconstruction(result)) == expected.get(
        fault, [CheckCode.DEFECT_INSIDE_SCAN]
    )


def test_aggregating_resampled_inputs_changes_estimate_slightly(data_directory):
    _, bone, truth = next(load_validation_cases("lateral"))
    single, averaged = (
        estimate_missing_bone(bone, replace(MODEL, resampling_count=count)).missing.array_kji
        for count in (1, 5)
    )
    assert 0.9 < compute_dice(single, averaged) < 1
    assert compute_dice(averaged, truth.array_kji) > compute_dice(single, truth.array_kji) - 0.02


def test_fragmented_mandible_without_ramus_is_bridged_and_reported(
    data_directory, tmp_path, capsys
):
    bone, truth = next(case[1:] for case in load_validation_cases("lateral") if case[0] == "031")
    write_mask(tmp_path / "jaw.nrrd", bone)
    assert main(["implant", str(tmp_path / "jaw.nrrd"), "--out", str(tmp_path)]) == 3
    assert "has both ends" in capsys.readouterr().err
    assert (
        compute_dice(read_bone(tmp_path / "jaw/missing_bone.nrrd").mask.array_kji, truth.array_kji)
        > 0.6
    )


def test_unmodified_published_file_gives_fitting_part(data_directory, tmp_path):
    published = data_directory / "skulls/as_published"
    path = published / "defective_skull/070.nrrd"
    assert main(["implant", str(path), "--out", str(tmp_path)]) == 0
    bone, predicted, truth = (
        read_bone(mask_path).mask
        for mask_path in (path, tmp_path / "070/missing_bone.nrrd", published / "implant/070.nrrd")
    )
    np.testing.assert_allclose(predicted.ijk_to_mm, truth.ijk_to_mm)
    assert compute_dice(predicted.array_kji, truth.array_kji) > 0.9
    (part_report,) = json.loads((tmp_path / "070/report.json").read_text())["implants"]
    part = inspect_implant(
        tmp_path / "070/implant.stl", part_report["insertion"]["outward_direction_lps"], bone, truth
    )
    assert part.is_solid
    assert max(part.penetration_mm, part.collision_mm) <= 0.1
    assert part.gap_mm == pytest.approx(0.3, abs=0.2)
    assert np.median(part.steps_mm) < 0.5
    assert part_report["from_mirror_mm"] is None


def test_tilted_dicom_series_gives_overlaying_part_and_leaks_no_identifiers(
    data_directory, tmp_path, capfd
):
    ct, lost = create_defective_ct()
    write_series(tmp_path / "head", ct, tilt_degrees=15)
    assert main(["implant", str(tmp_path / "head"), "--out", str(tmp_path / "out")]) == 0
    output_directory = tmp_path / "out/head"
    assert compute_implant_dice(output_directory / "implant.stl", lost) > 0.85
    assert is_solid(output_directory / "implant.stl")
    report = json.loads((output_directory / "report.json").read_text())
    assert "spine" in {change["detail"] for change in report["bone_changes"]}
    assert report["implants"][0]["from_mirror_mm"]["median"] < 1.5
    over_skin_mm = report["implants"][0]["scalp"]["over_skin_mm"]
    skin_mm = read_point_arrays(output_directory / "scalp.vtp")["skin_mm"]
    assert np.nanmedian(skin_mm) == pytest.approx(over_skin_mm["median"], abs=1)
    assert -15 < over_skin_mm["median"] < -2
    written = (
        b"".join(path.read_bytes() for path in output_directory.glob("*.*"))
        + str(capfd.readouterr()).encode()
    )
    assert not [identifier for identifier in IDENTIFYING_STRINGS if identifier.encode() in written]

    assert (
        main(["implant", str(output_directory / "bone.nrrd"), "--out", str(tmp_path / "again")])
        == 0
    )
    assert compute_implant_dice(tmp_path / "again/bone/implant.stl", lost) > 0.85


def test_removed_bone_never_informs_estimate(intact, tmp_path):
    skull = intact["skull"]
    tumour = skull.remove_voxels(skull.compute_axis_distances_mm(1, 0, 1) < 18)[1]
    swollen_kji = skull.mask.array_kji | np.roll(tumour.array_kji, 4, 0)
    write_mask(tmp_path / "tumour.nrrd", tumour.crop_to_foreground())
    for name, mask_kji in (("plain", skull.mask.array_kji), ("swollen", swollen_kji)):
        write_mask(tmp_path / f"{name}.nrrd", Volume(mask_kji, tumour.ijk_to_mm))
    options = ["--remove", str(tmp_path / "tumour.nrrd"), "--margin", "6", "--out", str(tmp_path)]
    for name in ("plain", "swollen"):
        assert main(["implant", str(tmp_path / f"{name}.nrrd"), *options]) == 0
    plain, swollen = (
        read_bone(tmp_path / f"{name}/missing_bone.nrrd").mask.array_kji
        for name in ("plain", "swollen")
    )
    assert np.array_equal(plain, swollen)
    assert plain.sum() > 1.5 * tumour.array_kji.sum()


def test_lost_condyle_is_placed_in_its_socket_if_ct_shows_skull(data_directory):
    jaw = segment_bone(read_bone_values(data_directory / "ct/head.nrrd"), "mandible")
    upright = recognize_anatomy(jaw.mask.crop_to_foreground(), "mandible")[1].lps_to_upright
    half = IntactBone(jaw.mask, transform_points(upright, jaw.mask.get_foreground_points_mm()))
    defective, lost = half.remove_voxels(half.points_mm[:, 0] > 0)

    condyle_mm = locate_condyle_mm(lost, upright)
    skull_mm = jaw.findings.other_jaw_mm
    seated = estimate_missing_bone(defective, MODEL, "mandible", skull_lps_mm=skull_mm)
    assert not seated.has_guessed_condyle
    assert np.linalg.norm(locate_condyle_mm(seated.missing, upright) - condyle_mm) < 4.5
    distances_mm = build_kd_tree(seated.missing.get_foreground_points_mm()).query(
        lost.get_foreground_points_mm(5000)
    )[0]
    assert np.mean(distances_mm > 2) < 0.15
    without_socket_mm = skull_mm[
        np.linalg.norm(transform_points(upright, skull_mm) - condyle_mm, axis=1) > 30
    ]
    assert estimate_missing_bone(
        defective, MODEL, "mandible", skull_lps_mm=without_socket_mm
    ).has_guessed_condyle
