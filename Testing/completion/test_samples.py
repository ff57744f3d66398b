import json

import numpy as np
import pytest
import torch
from check_results import list_failed_codes
from samples import MODEL, create_defective_mandible

from benchmarks.samples import measure_roughness_mm
from cranioshape import Design, InputError, make_implants
from cranioshape.atlas.mean_bone import build_mean_bone
from cranioshape.completion.displacement_basis import (
    COEFFICIENT_COUNT,
    DisplacementBasis,
    select_centres_mm,
)
from cranioshape.completion.reconstruction import reconstruct_bone
from cranioshape.geometry.closest_points import SurfaceLocator, build_kd_tree
from cranioshape.implant.bending import check_through_points
from cranioshape.implant.preform import create_preforms
from cranioshape.io.meshes import read_mesh
from cranioshape.io.volumes import write_mask
from cranioshape.jobs.demo import remove_sphere
from cranioshape.jobs.implant_stages import draw_samples
from cranioshape.schema.checks import CheckCode
from cranioshape.schema.implant_settings import SamplingSettings
from cranioshape.segmentation.bone import Bone


@pytest.mark.parametrize(("seed", "size_mm"), list(enumerate([1, 8, 30, 80, 150])))
def test_basis_has_unit_variance_and_fits_its_own_fields(seed, size_mm):
    generator = torch.Generator().manual_seed(seed)
    normals = torch.nn.functional.normalize(torch.randn(1, 1500, 3, generator=generator), dim=-1)
    points_mm = size_mm / 2 * normals
    basis = DisplacementBasis.from_points(select_centres_mm(points_mm), points_mm, normals)
    design = basis.evaluate_fields(torch.eye(COEFFICIENT_COUNT)[None])
    torch.testing.assert_close(design.square().sum(-1), torch.ones(1, 1500))
    field = design @ torch.randn(1, COEFFICIENT_COUNT, 1, generator=generator)
    assert (basis.evaluate_fields(basis.compute_projection() @ field) - field).std() < 0.15


@pytest.fixture(scope="module")
def reconstruction():
    """A skull with a large and a small hole."""
    bone = remove_sphere(build_mean_bone("skull"), (55, 10, 35), 42)
    return reconstruct_bone(Bone(remove_sphere(bone, (-35, -45, 45), 22)), MODEL)


@pytest.fixture(scope="module")
def face_centres(reconstruction):
    """The point of each defect's outer face that is farthest from its rim, and the normal there."""
    centres = []
    for preform in create_preforms(reconstruction, reconstruction.defect_surfaces):
        face, normals = preform.face
        index = preform.rim.query(face.data)[0].argmax()
        centres.append((face.data[index], normals[index]))
    return centres


def draw_through(reconstruction, points_mm, sample_count=8):
    design = Design(through=list(points_mm))
    return draw_samples(reconstruction, SamplingSettings(sample_count), design)


def test_both_tables_of_a_sample_move_together(reconstruction, face_centres):
    (centre_mm, normal), samples = face_centres[0], draw_through(reconstruction, [], 16)
    outer, inner = build_kd_tree(samples.surface.vertices).query(
        [centre_mm, centre_mm - 7 * normal]
    )[1]
    assert samples.directions[outer] @ samples.directions[inner] < -0.9
    assert np.corrcoef(samples.offsets_mm[:, outer], -samples.offsets_mm[:, inner])[0, 1] > 0.2


def test_samples_pass_through_the_points_and_variance_collapses_around_them(
    reconstruction, face_centres
):
    lifts_mm = (2, -1)
    points_mm = [
        centre_mm + lift_mm * normal
        for (centre_mm, normal), lift_mm in zip(face_centres, lifts_mm, strict=True)
    ]
    points_mm.append(points_mm[0] + 16 * np.cross(face_centres[0][1], (0, 0, 1)))
    free, pinned = (draw_through(reconstruction, points, 10) for points in ([], points_mm))
    for surface in pinned.iterate_surfaces():
        assert SurfaceLocator(surface).find_closest(np.array(points_mm)).distances.max() < 0.3
    is_near = np.linalg.norm(pinned.surface.vertices - points_mm[0], axis=1) < 3
    assert pinned.std_mm[is_near].mean() < 0.25 * free.std_mm[is_near].mean()
    assert 0.3 * free.std_mm.mean() < pinned.std_mm.mean() < free.std_mm.mean()
    is_rim = reconstruction.displacement_weights == 0
    shifts_mm = next(pinned.iterate_surfaces()).vertices - reconstruction.surface.vertices
    assert np.abs(shifts_mm[is_rim]).max() < 0.05


@pytest.mark.parametrize(("deviation_std", "is_plausible"), [(2, True), (-2, True), (12, False)])
def test_distant_point_gives_smooth_dome_and_fails_the_plausibility_check(
    reconstruction, face_centres, deviation_std, is_plausible
):
    centre_mm, normal = face_centres[0]
    index = build_kd_tree(reconstruction.surface.vertices).query(centre_mm)[1]
    lift_mm = deviation_std * reconstruction.sampler.expected_std_mm[index]
    points_mm = (centre_mm + lift_mm * normal)[None]
    failed_codes = list_failed_codes(check_through_points(reconstruction, points_mm))
    assert failed_codes == ([] if is_plausible else [CheckCode.POINTS_PLAUSIBLE])
    surface = draw_through(reconstruction, points_mm).surface
    # The outer table of a real vault has about 0.08 mm.
    assert measure_roughness_mm(surface, points_mm, normal[None]) < 0.08


def test_first_mode_makes_the_plate_fuller_and_modes_respect_the_points(
    reconstruction, face_centres
):
    centre_mm, normal = face_centres[0]
    index = build_kd_tree(reconstruction.surface.vertices).query(centre_mm)[1]
    samples = draw_through(reconstruction, [])
    modes_mm = samples.compute_modes_mm(3)
    assert 0.4 < modes_mm[0, index] @ normal / samples.std_mm[index] < 1.5
    energies = np.square(modes_mm).sum(2) @ samples.surface.vertex_areas
    assert energies[0] > energies[1] > energies[2] > 0
    assert (
        np.abs(draw_through(reconstruction, [centre_mm]).compute_modes_mm()[:, index]).max() < 0.01
    )


def test_point_beyond_the_crest_of_a_mandible_is_refused():
    reconstruction = reconstruct_bone(Bone(create_defective_mandible()[0]), MODEL)
    vertices_mm = reconstruction.surface.vertices[reconstruction.displacement_weights == 1]
    medial_mm = vertices_mm[vertices_mm[:, 2].argmax()] + (-4, 2, 5)
    with pytest.raises(InputError, match="beyond the outer face's edge"):
        draw_through(reconstruction, [medial_mm])


def test_part_is_made_from_the_chosen_sample(tmp_path):
    write_mask(tmp_path / "jaw.nrrd", create_defective_mandible()[0])
    with pytest.raises(InputError, match="use_sample must be from 1 to the 3 samples"):
        make_implants([tmp_path / "jaw.nrrd"], tmp_path, samples=3, use_sample=4)
    make_implants([tmp_path / "jaw.nrrd"], tmp_path, samples=3, use_sample=2)
    part_mm = read_mesh(tmp_path / "jaw/implant.stl").vertices[::20]
    distances_mm = [
        np.median(SurfaceLocator(read_mesh(path)).find_closest(part_mm).distances)
        for path in sorted(tmp_path.glob("jaw/samples/*.stl"))
    ]
    assert distances_mm[1] < 0.1 < min(distances_mm[0], distances_mm[2])
    report = json.loads((tmp_path / "jaw/report.json").read_text())
    assert report["settings"]["made_from"] == "Sample 2"
