import nrrd
import numpy as np
import pytest
from dicom_series import write_series
from scipy import ndimage

from cranioshape.geometry.mesh import Mesh, concatenate_meshes
from cranioshape.geometry.meshing import extract_isosurface
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Volume
from cranioshape.geometry.voxelising import voxelise
from cranioshape.io.bones import collect_bone_inputs
from cranioshape.io.meshes import write_mesh
from cranioshape.jobs.bone_inputs import read_bone
from cranioshape.schema.errors import InputError
from cranioshape.segmentation.bone import segment_bone
from cranioshape.segmentation.resection import resect_region


def write_label_map(path, *values):
    array = np.zeros((30, 4, 4), np.int16)
    array[1 : len(values) + 1, 1, 1] = values
    nrrd.write(str(path), array, {"space": "LPS", "space directions": np.eye(3)})
    return path


def test_any_single_label_is_bone(tmp_path):
    assert read_bone(write_label_map(tmp_path / "a.nrrd", 255, 255)).mask.array_kji.sum() == 2


@pytest.mark.parametrize(
    ("values", "cause"), [((1, 4), r"several labels \(1, 4\)"), ((-10, 40, 900), "grey values")]
)
def test_volume_that_is_not_one_mask_names_cause(tmp_path, values, cause):
    with pytest.raises(InputError, match=cause):
        read_bone(write_label_map(tmp_path / "a.nrrd", *values))


def test_mesh_is_filled_at_half_millimetre(tmp_path, ellipsoid_mesh):
    write_mesh(tmp_path / "ellipsoid.stl", ellipsoid_mesh)
    bone = read_bone(tmp_path / "ellipsoid.stl").mask
    assert bone.grid.spacing_kji_mm.tolist() == [0.5] * 3
    assert bone.array_kji.sum() / 8 == pytest.approx(ellipsoid_mesh.volume, rel=0.01)


def create_scaled_copy(mesh, scale, x_mm, is_inverted=False):
    shift_mm = (1 - scale) * mesh.vertices.mean(0) + (x_mm, 0, 0)
    scaled = mesh.apply_transform(build_affine(scale * np.eye(3), shift_mm))
    return Mesh(scaled.vertices, scaled.triangles[:, ::-1]) if is_inverted else scaled


@pytest.mark.parametrize("is_inverted", [False, True])
def test_shells_that_overlap_are_united_and_one_within_is_hollow(ellipsoid_mesh, is_inverted):
    fragment, hollow = (
        create_scaled_copy(ellipsoid_mesh, 0.6, 24),
        create_scaled_copy(ellipsoid_mesh, 0.2, -8),
    )
    island = create_scaled_copy(ellipsoid_mesh, 0.1, -8)
    bone = segment_bone(
        concatenate_meshes(
            [island, create_scaled_copy(hollow, 1, 0, is_inverted), fragment, ellipsoid_mesh]
        )
    )
    a, b, c, d = (
        voxelise(mesh, bone.mask.grid).array_kji
        for mesh in (ellipsoid_mesh, fragment, hollow, island)
    )
    assert (a & b).sum() > 0.3 * b.sum()
    np.testing.assert_array_equal(bone.mask.array_kji, (a | b) & ~c | d)
    deep_kji = ndimage.minimum_filter(bone.mask.array_kji, 3)
    assert bone.occupancy.crop_to_grid(bone.mask.grid).array_kji[deep_kji].min() == 1


def test_hollow_may_graze_its_wall(ellipsoid_mesh):
    hollow = create_scaled_copy(ellipsoid_mesh, 0.9, 6, is_inverted=True)
    assert (
        segment_bone(concatenate_meshes([ellipsoid_mesh, hollow])).mask.foreground_mm3
        < 0.4 * ellipsoid_mesh.volume
    )


def test_regions_that_overlap_are_both_removed(ellipsoid_mesh):
    regions = [create_scaled_copy(ellipsoid_mesh, 0.4, x_mm) for x_mm in (10, 16)]
    remaining = resect_region(segment_bone(ellipsoid_mesh), concatenate_meshes(regions), 0).mask
    assert not any(
        (voxelise(region, remaining.grid).array_kji & remaining.array_kji).any()
        for region in regions
    )


def test_meshes_in_metres_are_refused(tmp_path, ellipsoid_mesh):
    write_mesh(
        tmp_path / "metres.stl", ellipsoid_mesh.with_vertices(ellipsoid_mesh.vertices / 1000)
    )
    with pytest.raises(InputError, match="in mm; scale it"):
        read_bone(tmp_path / "metres.stl")


def test_label_is_chosen_by_value_and_used_unchanged(tmp_path):
    bone = read_bone(write_label_map(tmp_path / "a.nrrd", 1, 4, 0, 4), segment="4")
    assert np.argwhere(bone.mask.array_kji).tolist() == [[1, 1, 2], [1, 1, 4]]
    assert (bone.occupancy, bone.ct, bone.changes) == (None, None, ())
    with pytest.raises(InputError, match=r"no '2' among its labels \(1, 4\).*--segment"):
        read_bone(tmp_path / "a.nrrd", segment="2")


def test_mr_image_is_refused(tmp_path):
    image = Volume(np.random.default_rng(0).integers(0, 900, (20, 20, 20)), np.eye(4))
    with pytest.raises(InputError, match="not Hounsfield units"):
        segment_bone(image)
    write_series(tmp_path, image)
    with pytest.raises(InputError, match="not in Hounsfield units"):
        read_bone(tmp_path)


def write_segmentation(path, **fields):
    """Two layers, as Slicer saves segments that overlap."""
    layers_ijk = np.zeros((2, 6, 5, 4), np.uint8)
    layers_ijk[0, :4], layers_ijk[0, 4:], layers_ijk[1, 3:] = 1, 2, 1
    header = {
        "space": "left-posterior-superior",
        "space directions": np.vstack([np.full(3, np.nan), 2 * np.eye(3)]),
        "space origin": [20, 40, 60],
        "kinds": ["list", "domain", "domain", "domain"],
    }
    for index, (name, layer, value) in enumerate(
        [("SchXXdel", 0, 1), ("Jaw", 0, 2), ("Tumour", 1, 1)]
    ):
        entry = {"Name": name, "Layer": layer, "LabelValue": value, "Extent": "0 5 0 4 0 3"}
        header |= {f"Segment{index}_{key}": text for key, text in entry.items()}
    nrrd.write(str(path), layers_ijk, header | fields)
    path.write_bytes(path.read_bytes().replace(b"XX", "\u00e4".encode(), 1))
    return path


@pytest.mark.parametrize(
    ("segment", "columns"), [("Sch\u00e4del", 4), ("tumour", 3), ("2", 2), ("#3", 3)]
)
def test_layered_segment_is_chosen_by_name_value_or_index(tmp_path, segment, columns):
    bone = read_bone(write_segmentation(tmp_path / "a.seg.nrrd"), segment=segment)
    assert bone.mask.array_kji.sum() == 20 * columns


@pytest.mark.parametrize("segment", [None, "1", "Spine"])
def test_ambiguous_segment_lists_choices(tmp_path, segment):
    with pytest.raises(InputError, match=r'#2 "Jaw" = 2, #3 "Tumour" = 1.*--segment'):
        read_bone(write_segmentation(tmp_path / "a.seg.nrrd"), segment=segment)


def test_cropped_segmentation_is_padded_to_its_scan_extent_or_by_margin(tmp_path):
    scan = "Reference image geometry|-2;0;0;0;0;-2;0;0;0;0;2;0;0;0;0;1;0;49;0;59;0;69;|Text&"
    path = write_segmentation(tmp_path / "a.seg.nrrd", Segmentation_ConversionParameters=scan)
    whole = read_bone(path, segment="Jaw").mask
    assert whole.array_kji.shape == (70, 60, 50)
    np.testing.assert_allclose(whole.ijk_to_mm, np.diag([2, 2, 2, 1]))
    padded = read_bone(write_segmentation(tmp_path / "b.seg.nrrd"), segment="Jaw").mask
    assert min(padded.array_kji.shape) > 45
    np.testing.assert_allclose(padded.get_foreground_points_mm(), whole.get_foreground_points_mm())


def test_meshs_occupancy_place_its_surface_within_voxel(ellipsoid_mesh):
    bone = segment_bone(ellipsoid_mesh)
    np.testing.assert_array_equal(
        bone.occupancy.crop_to_grid(bone.mask.grid).array_kji > 0.5, bone.mask.array_kji
    )
    # Inside a convex mesh, the distance to it is that to the nearest of its faces' planes.
    offsets_mm = (ellipsoid_mesh.triangle_centres * ellipsoid_mesh.triangle_normals).sum(1)
    errors_mm = (
        extract_isosurface(bone.occupancy).vertices[::20] @ ellipsoid_mesh.triangle_normals.T
        - offsets_mm
    ).max(1)
    assert np.quantile(np.abs(errors_mm), 0.99) < 0.03
    # Interpolating occupancy linearly displaces the surface by up to a tenth of a 0.5 mm voxel.
    assert np.abs(errors_mm).max() < 0.055


def test_dicom_directory_is_one_input_and_directory_of_masks_is_many(tmp_path):
    export, masks = tmp_path / "case.1", tmp_path / "masks"
    write_series(export / "DICOM/0001", Volume(np.zeros((2, 4, 4)), np.eye(4)))
    (export / "DICOMDIR").touch()
    masks.mkdir()
    first, second = write_label_map(masks / "a.nrrd", 1), write_label_map(masks / "b.nrrd", 1)
    inputs = collect_bone_inputs([export / "DICOMDIR", export, masks])
    assert inputs == {"case.1": export, "a": first, "b": second}


def test_mesh_beside_dicom_files_does_not_silently_replace_them(tmp_path):
    write_series(tmp_path, Volume(np.zeros((9, 4, 4), np.int16), np.eye(4)))
    (tmp_path / "old.stl").write_text("solid")
    with pytest.raises(InputError, match="DICOM files as well as"):
        collect_bone_inputs([tmp_path])
    assert list(collect_bone_inputs([tmp_path / "old.stl"])) == ["old"]
