from functools import partial

import numpy as np
import pytest
import torch
from scipy.spatial import ConvexHull

from cranioshape.atlas.anatomy import ANATOMIES, SPACING_MM
from cranioshape.atlas.mean_bone import build_mean_bone
from cranioshape.geometry.closest_points import SurfaceLocator
from cranioshape.geometry.torch_volumes import sample_volumes
from cranioshape.trace.head_shapes import sample_controls_mm
from cranioshape.trace.head_template import load_head_template
from cranioshape.trace.scan_simulator import ScanSimulator
from cranioshape.trace.simulated_ct import build_cut_face_mm
from training.bone_dataset import get_site_centres_mm
from training.defect_regions import sample_mandible_defects, sample_skull_defects
from training.defect_simulator import Augmentation, simulate_examples


def test_scan_points_match_their_template_coordinates_on_the_clean_head():
    torch.manual_seed(0)
    template = load_head_template()
    simulator = ScanSimulator(template.warp_matrix, torch.device("cpu"))
    scenes = simulator.sample_scenes(12)
    clouds = simulator.sample_clouds(scenes, 500, torch.zeros(12, 1, 3), torch.full((12, 1), 1e4))
    surface, errors_mm = SurfaceLocator(template.mesh_mm), []
    for index, is_on_head in enumerate(clouds.is_on_head):
        closest = surface.find_closest(
            clouds.template_coordinates_mm[index, is_on_head].double().numpy()
        )
        expected_mm = surface.interpolate(scenes.heads_mm[index].numpy(), closest)
        errors_mm += list(
            np.linalg.norm(expected_mm - clouds.points_mm[index, is_on_head].numpy(), axis=1)
        )
    assert np.median(errors_mm) < 1  # hair and noise account for the rest
    assert 0.2 < clouds.is_on_head.float().mean() < 0.9
    is_on_skin = clouds.is_on_skin[clouds.is_on_head].numpy()
    assert np.quantile(np.array(errors_mm)[is_on_skin], 0.99) < 2.5
    assert np.quantile(np.array(errors_mm)[~is_on_skin], 0.05) > 1


def test_syndromic_heads_lie_outside_the_principal_subspace_of_the_others():
    torch.manual_seed(0)
    template = load_head_template()
    arrays = [
        torch.tensor(array, dtype=torch.float32)
        for array in (template.controls_mm, template.mean_mm, template.modes_mm)
    ]
    training_mm, ordinary_mm, syndromic_mm = (
        (sample_controls_mm(count, *arrays, probability) - arrays[0]).flatten(1)
        for count, probability in ((128, 0), (32, 0), (32, 1))
    )
    basis = torch.linalg.qr(training_mm.T).Q
    ordinary_mm, syndromic_mm = (
        (each - each @ basis @ basis.T).abs().amax(1) for each in (ordinary_mm, syndromic_mm)
    )
    assert syndromic_mm.median() > 1.5 * ordinary_mm.median()


def test_cut_face_fills_the_section_of_the_head():
    vertices_mm = torch.tensor(load_head_template().mesh_mm.vertices, dtype=torch.float32)
    a, b, c = build_cut_face_mm(vertices_mm[None], torch.tensor([[30.0]]))[0].unbind(1)
    is_in_section = (vertices_mm[:, 2] - 30).abs() < 1
    expected_mm2 = ConvexHull(vertices_mm[is_in_section, :2].numpy()).volume
    assert (b - a).cross(c - a, -1).norm(dim=-1).sum() / 2 == pytest.approx(expected_mm2, rel=0.03)
    assert (torch.stack([a, b, c])[..., 2] == 30).all()


def simulate_mean_bone(name, augmentation, sample_regions=None, count=2):
    """Return examples of the atlas's bone, and the mask of that bone before any cut."""
    torch.manual_seed(0)
    intact = torch.from_numpy(build_mean_bone(name).array_kji).byte().expand(count, -1, -1, -1)
    sample_regions = (
        sample_regions
        or {
            "skull": partial(sample_skull_defects, get_site_centres_mm(torch.device("cpu"))),
            "mandible": sample_mandible_defects,
        }[name]
    )
    examples = simulate_examples(
        intact, ANATOMIES[name].shape_kji, SPACING_MM, sample_regions, augmentation
    )
    sources_mm = examples.sources_mm.movedim(1, -1)
    return examples, sample_volumes(examples.intact, SPACING_MM / 2, sources_mm)[:, 0] > 0.5


@pytest.mark.parametrize("name", ANATOMIES)
def test_simulated_defect_removes_bone_inside_its_region_alone(name):
    examples, is_bone = simulate_mean_bone(name, Augmentation(thickness_probability=1))
    occupancy, depth_mm = examples.occupancy[:, 0], examples.depths[:, 0]
    assert (is_bone & (depth_mm > 1)).sum() > 500
    assert occupancy[depth_mm > 1].max() == 0
    assert occupancy[is_bone & (depth_mm < -1)].mean() > 0.8


def test_open_suture_is_missing_bone_only_inside_a_defect():
    def sample_left_half(batch, points_mm):
        return points_mm[..., 0].expand(batch, -1, -1, -1) - 20

    augmentation = Augmentation(suture_probability=1)
    examples, is_bone = simulate_mean_bone("skull", augmentation, sample_left_half)
    defect_mm, present_mm = examples.depths.unbind(1)
    is_suture = is_bone & (present_mm < -0.75)
    assert is_suture.sum() > 200
    assert examples.occupancy[:, 0][is_suture].max() == 0
    assert (present_mm[defect_mm > 0] > 0).all()


def test_region_mask_is_absent_or_covers_the_defect_without_tracing_the_bone():
    examples, is_bone = simulate_mean_bone("mandible", Augmentation(), count=12)
    is_marked = examples.region_mask[:, 0] > 0.5
    has_region = is_marked.flatten(1).any(1)
    assert 0 < has_region.sum() < 12
    assert is_bone[is_marked].float().mean() < 0.2
    assert (
        is_marked[has_region][(is_bone & (examples.depths[:, 0] > 3))[has_region]].float().mean()
        > 0.5
    )


def test_defect_centres_cover_the_face_and_the_skull_base():
    face_mm, base_mm, central_mm = get_site_centres_mm(torch.device("cpu"))
    for centres_mm, landmark_mm in (
        (face_mm, (52, -50, -48)),  # zygoma
        (base_mm, (20, 62, -58)),  # suboccipital squama
        (central_mm, (0, -5, -48)),  # clivus
    ):
        assert (centres_mm - torch.tensor(landmark_mm)).norm(dim=1).min() < 8
