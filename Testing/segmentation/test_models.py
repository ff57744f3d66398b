import numpy as np
import pytest
from check_results import list_failed_codes

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.signed_distance import interpolate_volume
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.schema.bone_annotations import BoneChange, ChangeCode
from cranioshape.schema.checks import CheckCode
from cranioshape.schema.errors import InputError
from cranioshape.segmentation.bone import Bone
from cranioshape.segmentation.corrections import apply_correction
from cranioshape.segmentation.head_checks import check_head
from cranioshape.segmentation.models import PrintableModel, build_printable_model

GRID = Grid.create_centred((40, 40, 70), 1.0)


def create_ball(x_mm, radius_mm):
    distances_mm = np.linalg.norm(GRID.centres_mm - (x_mm, 0, 0), axis=-1)
    return (0.5 + radius_mm - distances_mm).clip(0, 1).astype(np.float32)


def to_volume(array_kji):
    return Volume(array_kji, GRID.ijk_to_mm)


def test_model_keeps_large_pieces_drops_specks_and_fills_spaces_with_their_islands():
    hollow = create_ball(-15, 15) - create_ball(-15, 10) + create_ball(-15, 6)
    model = build_printable_model(to_volume(hollow + create_ball(12, 8) + create_ball(28, 3)))
    assert model.mesh.is_closed
    assert model.piece_count == len(model.mesh.split_components()) == 2
    assert model.mesh.volume == pytest.approx(4 / 3 * np.pi * (15**3 + 8**3), rel=0.01)
    assert model.filled_mm3 == pytest.approx(4 / 3 * np.pi * 10**3, rel=0.02)


def test_correction_changes_the_surface_only_where_the_mask_was_edited():
    occupancy = to_volume(create_ball(-15, 12.3))
    automatic = to_volume(occupancy.array_kji > 0.5)
    corrected = to_volume(automatic.array_kji | (create_ball(0, 6) > 0.5))
    result = apply_correction("Skull", corrected, automatic, occupancy)
    assert interpolate_volume(result, np.array([[4.0, 0, 0]])) > 0.9
    vertices_mm = build_printable_model(result).mesh.vertices
    radii_mm = np.linalg.norm(vertices_mm[vertices_mm[:, 0] < -10] - (-15, 0, 0), axis=1)
    np.testing.assert_allclose(radii_mm, 12.3, atol=0.25)
    for other_kji in (create_ball(20, 12) > 0.5, np.zeros(GRID.shape_kji, bool)):
        with pytest.raises(InputError, match="empty, or belongs to another scan"):
            apply_correction("Skull", to_volume(other_kji), automatic, occupancy)


def test_each_check_of_the_models_can_fail():
    ct = to_volume(create_ball(0, 10))
    model = build_printable_model(ct)
    assert not list_failed_codes(check_head(1.0, {"Skull": Bone(ct)}, {"Skull": model}))
    open_model = PrintableModel(Mesh(model.mesh.vertices, model.mesh.triangles[1:]), 1, 0, 0)
    skull = Bone(ct, changes=(BoneChange(ChangeCode.MANDIBLE, 50_000, (0, 0, 0)),))
    assert list_failed_codes(check_head(4.0, {"Skull": skull}, {"Skull": open_model})) == [
        CheckCode.MODELS_CLOSED,
        CheckCode.MODEL_SLICES_THIN,
        CheckCode.MANDIBLE_RECOGNISED,
    ]
