import json

import numpy as np
import pytest
import trimesh
from check_results import list_failed_codes
from samples import MODEL
from scipy.spatial.transform import Rotation

from cranioshape.atlas.mean_bone import build_mean_bone
from cranioshape.cli import main
from cranioshape.completion.estimate import estimate_missing_bone
from cranioshape.completion.gaps import NO_GAP_LOGIT
from cranioshape.completion.reconstruction import reconstruct_bone
from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.overlap import compute_dice
from cranioshape.geometry.resampling import compute_occupancy, resample_volume
from cranioshape.geometry.signed_distance import interpolate_volume
from cranioshape.geometry.transforms import MIRROR_X, build_affine
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.implant.reconstruction_checks import check_reconstruction
from cranioshape.io.meshes import write_mesh
from cranioshape.io.volumes import write_mask
from cranioshape.jobs.bone_inputs import read_bone
from cranioshape.jobs.demo import remove_sphere
from cranioshape.schema.bone_annotations import (
    ReferenceKind,
)
from cranioshape.schema.checks import CheckCode
from cranioshape.schema.errors import InputError
from cranioshape.segmentation.bone import Bone
from cranioshape.segmentation.fill_region import FillRegion, compute_region_input
from cranioshape.segmentation.markup_regions import create_box_region, create_curve_region
from cranioshape.segmentation.resection import resect_region, restrict_to_region

LEFT_BODY_MM, RIGHT_BODY_MM = (30, -12, -25), (-30, -12, -25)
POSE = build_affine(Rotation.from_rotvec([0.4, 1.0, -0.3]).as_matrix(), [30, 100, -40])


def create_ball(centre_mm, radius_mm):
    sphere = trimesh.creation.icosphere(3, radius_mm)
    return Mesh(np.array(sphere.vertices) + centre_mm, np.array(sphere.faces))


def add_bulge(bone, centre_mm, displacement_mm, width_mm):
    """Displace the bone around a point, which no prior predicts."""
    points_mm = bone.grid.centres_mm
    weights = np.exp(-((points_mm - centre_mm) ** 2).sum(-1, keepdims=True) / (2 * width_mm**2))
    return Volume(
        interpolate_volume(bone, points_mm - weights * displacement_mm) > 0.5, bone.ijk_to_mm
    )


def score_estimate(result, intact, defective):
    return compute_dice(result.missing.array_kji, intact.array_kji & ~defective.array_kji)


@pytest.fixture(scope="module")
def jaw():
    return build_mean_bone("mandible")


def test_fill_selects_one_of_two_defects_and_each_region_keeps_its_result(jaw, tmp_path):
    write_mask(
        tmp_path / "jaw.nrrd",
        remove_sphere(remove_sphere(jaw, LEFT_BODY_MM, 17), RIGHT_BODY_MM, 17),
    )
    for centre_mm in (LEFT_BODY_MM, RIGHT_BODY_MM):
        write_mesh(tmp_path / "region.stl", create_ball(centre_mm, 22))
        options = ["--fill", str(tmp_path / "region.stl"), "--samples", "1", "--out", str(tmp_path)]
        assert main(["implant", str(tmp_path / "jaw.nrrd"), *options]) == 0
        missing = read_bone(tmp_path / "jaw/missing_bone.nrrd").mask
        assert (
            compute_dice(
                missing.array_kji, jaw.array_kji & ~remove_sphere(jaw, centre_mm, 17).array_kji
            )
            > 0.8
        )
        assert not (tmp_path / "jaw/implant_2.stl").exists()
    assert (
        read_bone(tmp_path / "jaw_earlier_1/missing_bone.nrrd")
        .mask.get_foreground_points_mm()[:, 0]
        .min()
        > 0
    )


def test_extent_of_networks_defect_is_checked_beside_one_from_a_reference(jaw, monkeypatch):
    predict_logits = type(MODEL).predict_logits

    def predict_right_side(*arguments):
        logits = predict_logits(*arguments)
        logits[0, 2, ..., logits.shape[-1] // 2 :] = NO_GAP_LOGIT
        return logits

    monkeypatch.setattr(type(MODEL), "predict_logits", predict_right_side)
    left = remove_sphere(jaw, LEFT_BODY_MM, 17)
    region = FillRegion(((Volume(jaw.array_kji & ~left.array_kji, jaw.ijk_to_mm), 3.0),))
    bone = Bone(remove_sphere(left, RIGHT_BODY_MM, 17), fill_region=region)
    result = reconstruct_bone(bone, MODEL)
    assert len(result.estimate.reference_fits) == 1
    (check,) = (c for c in check_reconstruction(result) if c.code is CheckCode.EXTENT_CERTAIN)
    assert result.defect_surfaces[check.part_index].vertices[:, 0].max() < 0


def test_fill_stops_at_its_region(jaw):
    box = create_box_region(np.linalg.inv(build_affine(np.diag([40, 20, 40]), (40, -32, -20))))
    result = reconstruct_bone(
        restrict_to_region(Bone(remove_sphere(jaw, LEFT_BODY_MM, 20)), box), MODEL
    )
    assert result.estimate.missing.get_foreground_points_mm()[:, 1].max() == pytest.approx(
        -12, abs=3
    )


@pytest.mark.parametrize(
    ("centre_mm", "message"),
    [(RIGHT_BODY_MM, "no missing bone found in the region"), ((0, 0, 900), "misses the mandible")],
)
def test_region_to_fill_without_defect_is_refused(jaw, centre_mm, message):
    bone = restrict_to_region(
        Bone(remove_sphere(jaw, LEFT_BODY_MM, 17)), create_ball(centre_mm, 15)
    )
    with pytest.raises(InputError, match=message):
        reconstruct_bone(bone, MODEL)


def test_curve_encloses_space_of_defect_and_not_bone_outside_it():
    skull = build_mean_bone("skull")
    defective = remove_sphere(skull, (0, 0, 68), 25)
    angles = np.linspace(0, 2 * np.pi, 12, endpoint=False)
    curve_mm = np.c_[32 * np.cos(angles), 32 * np.sin(angles), np.full(12, 62)]
    is_inside = (
        resample_volume(create_curve_region(Bone(defective), curve_mm), skull.grid).array_kji > 0.5
    )
    assert is_inside[skull.array_kji & ~defective.array_kji].all()
    assert not is_inside[remove_sphere(skull, (0, 0, 68), 42).array_kji].any()


def test_region_input_hides_removed_shape_and_spares_remaining_bone(jaw):
    defective = remove_sphere(jaw, LEFT_BODY_MM, 17)
    lost = Volume(jaw.array_kji & ~defective.array_kji, jaw.ijk_to_mm)
    observed = compute_occupancy(defective, Grid.create_centred((80, 96, 96), 1.5))
    region_kji = compute_region_input(FillRegion(((lost, 0.0),)), observed)
    assert region_kji.sum() * 1.5**3 > 3 * lost.foreground_mm3
    assert (region_kji[observed.array_kji > 0.9] > 0.5).sum() == 0


@pytest.mark.parametrize(
    ("centre_mm", "radius_mm"),
    [((0, 66, -52), 21), ((44, 50, -42), 16), ((30, 0, 62), 4)],
    ids=["suboccipital", "retrosigmoid", "burr hole"],
)
def test_removed_region_is_filled_wherever_it_lies(centre_mm, radius_mm):
    skull = build_mean_bone("skull")
    bone = resect_region(Bone(skull), create_ball(centre_mm, radius_mm), 0)
    result = reconstruct_bone(bone, MODEL)
    assert score_estimate(result.estimate, skull, bone.mask) > 0.8
    assert not list_failed_codes(check_reconstruction(result))


def test_earlier_scan_in_any_pose_gives_shape_that_no_prior_has(jaw, tmp_path):
    unusual = add_bulge(jaw, LEFT_BODY_MM, (6, -3, -3), 9)
    defective = remove_sphere(unusual, LEFT_BODY_MM, 22)
    assert score_estimate(estimate_missing_bone(defective, MODEL), unusual, defective) < 0.85
    write_mask(tmp_path / "jaw.nrrd", defective)
    write_mask(tmp_path / "before.nrrd", unusual.apply_transform(POSE))
    options = ["--reference", str(tmp_path / "before.nrrd"), "--samples", "1"]
    assert main(["implant", str(tmp_path / "jaw.nrrd"), *options, "--out", str(tmp_path)]) == 0
    missing = read_bone(tmp_path / "jaw/missing_bone.nrrd").mask
    assert compute_dice(missing.array_kji, unusual.array_kji & ~defective.array_kji) > 0.95
    (reference,) = json.loads((tmp_path / "jaw/report.json").read_text())["references"]
    assert reference["kind"] == "scan"
    assert "comes from the earlier scan" in (tmp_path / "jaw/report.html").read_text("utf-8")


def test_mirror_image_gives_healthy_sides_shape(jaw):
    left = add_bulge(jaw, LEFT_BODY_MM, (6, -3, -3), 9)
    is_left = jaw.grid.centres_mm[..., 0] > 0
    right_kji = resample_volume(left.apply_transform(MIRROR_X), jaw.grid).array_kji > 0.5
    unusual = Volume(np.where(is_left, left.array_kji, right_kji), jaw.ijk_to_mm).apply_transform(
        POSE
    )
    defective = remove_sphere(unusual, POSE[:3] @ (*LEFT_BODY_MM, 1), 22)
    result = estimate_missing_bone(defective, MODEL, reference="mirror")
    assert [fit.kind for fit in result.reference_fits] == [ReferenceKind.MIRROR]
    assert score_estimate(result, unusual, defective) > 0.93


def test_reference_that_differs_is_blended_into_rim_and_fails_check(jaw):
    other = add_bulge(add_bulge(jaw, (25, -20, -25), (5, -3, 3), 22), (-40, 10, 0), (6, 8, 0), 25)
    defective = remove_sphere(jaw, LEFT_BODY_MM, 17)
    result = reconstruct_bone(Bone(defective), MODEL, reference=other)
    near_rim = Volume(jaw.array_kji & ~defective.array_kji, jaw.ijk_to_mm)
    near_rim_kji = remove_sphere(near_rim, LEFT_BODY_MM, 14).array_kji
    assert result.estimate.missing.array_kji[near_rim_kji].mean() > 0.9
    assert list_failed_codes(check_reconstruction(result)) == [CheckCode.EARLIER_SCAN_MATCHES]


def test_unsuitable_reference_is_refused_with_its_cause(jaw):
    lateral = remove_sphere(jaw, LEFT_BODY_MM, 20)
    for bone, reference, message in (
        (remove_sphere(jaw, (0, -39, -27), 20), "mirror", "missing on the other side too"),
        (lateral, lateral, "reference has bone in only"),
        (lateral, build_mean_bone("skull"), "the reference: is a skull"),
    ):
        with pytest.raises(InputError, match=message):
            estimate_missing_bone(bone, MODEL, reference=reference)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.nrrd", "--reference", "miror"], "does not exist and is not 'mirror'"),
        (["a.nrrd", "b.nrrd", "--fill", "c.nrrd"], "suit one bone"),
        (["a.nrrd", "b.nrrd", "--reference", __file__], "suit one bone"),
    ],
)
def test_reference_or_region_that_cannot_apply_is_refused(tmp_path, capsys, arguments, message):
    assert main(["implant", *arguments, "--out", str(tmp_path)]) == 1
    assert message in capsys.readouterr().err
