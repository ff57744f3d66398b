import numpy as np
import pytest
import trimesh
from vtkmodules.vtkIOLegacy import vtkPolyDataWriter
from vtkmodules.vtkIOXML import vtkXMLPolyDataReader

from cranioshape.geometry.vtk_bridge import to_polydata
from cranioshape.io.meshes import MESH_SUFFIXES, read_mesh, write_mesh
from cranioshape.schema.errors import InputError


def export_mesh(path, mesh, title="a mesh"):
    """Write with third-party libraries wherever they support the format."""
    if path.suffix == ".vtp":
        write_mesh(path, mesh)
    elif path.suffix == ".vtk":
        writer = vtkPolyDataWriter()
        writer.SetFileName(str(path))
        writer.SetHeader(title)
        writer.SetInputData(to_polydata(mesh))
        writer.Write()
    else:
        trimesh.Trimesh(mesh.vertices, mesh.triangles).export(path)
    return path


@pytest.mark.parametrize("suffix", MESH_SUFFIXES)
def test_every_format_gives_the_same_closed_surface(tmp_path, ellipsoid_mesh, suffix):
    mesh = read_mesh(export_mesh(tmp_path / f"Zoë 1{suffix}", ellipsoid_mesh)).weld_vertices()
    assert mesh.is_closed
    np.testing.assert_allclose(mesh.triangle_centres, ellipsoid_mesh.triangle_centres, atol=1e-3)


@pytest.mark.parametrize("suffix", MESH_SUFFIXES)
@pytest.mark.parametrize("fraction", [0, 0.1, 0.8])
def test_truncated_file_is_rejected_without_stderr_output(
    tmp_path, capfd, ellipsoid_mesh, suffix, fraction
):
    if (suffix, fraction) == (".obj", 0.8):
        fraction = 0.2  # OBJ states no counts, so one cut among its faces is a mesh with a hole
    path = export_mesh(tmp_path / f"cut{suffix}", ellipsoid_mesh)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(InputError) as error:
        read_mesh(path)
    assert "\n" not in str(error.value)
    assert not capfd.readouterr().err


def test_text_ply_truncated_within_its_faces_is_rejected(tmp_path, ellipsoid_mesh):
    text = trimesh.Trimesh(ellipsoid_mesh.vertices, ellipsoid_mesh.triangles).export(
        file_type="ply", encoding="ascii"
    )
    (tmp_path / "cut.ply").write_bytes(b"\n".join(text.splitlines()[:-200]))
    with pytest.raises(InputError, match="truncated"):
        read_mesh(tmp_path / "cut.ply")


@pytest.mark.parametrize("suffix", [".ply", ".stl", ".vtp"])
def test_written_meshes_are_marked_lps_and_a_ras_mark_is_honoured(tmp_path, ellipsoid_mesh, suffix):
    path = tmp_path / f"ellipsoid{suffix}"
    write_mesh(path, ellipsoid_mesh)
    np.testing.assert_allclose(
        read_mesh(path).triangle_centres, ellipsoid_mesh.triangle_centres, atol=1e-4
    )
    if suffix == ".vtp":
        reader = vtkXMLPolyDataReader()
        reader.SetFileName(str(path))
        reader.Update()
        space = reader.GetOutput().GetFieldData().GetAbstractArray("SPACE")
        assert space.GetValue(0) == "LPS"
    else:
        path.write_bytes(path.read_bytes().replace(b"SPACE=LPS", b"SPACE=RAS"))
        flipped = read_mesh(path).triangle_centres
        np.testing.assert_allclose(
            flipped * [-1, -1, 1], ellipsoid_mesh.triangle_centres, atol=1e-4
        )


def test_ras_marks_in_obj_and_vtk_are_honoured(tmp_path, ellipsoid_mesh):
    obj = export_mesh(tmp_path / "ellipsoid.obj", ellipsoid_mesh)
    obj.write_text("# 3D Slicer output. SPACE=RAS\n" + obj.read_text())
    for path in (
        obj,
        export_mesh(tmp_path / "ellipsoid.vtk", ellipsoid_mesh, "3D Slicer output. SPACE=RAS"),
    ):
        np.testing.assert_allclose(read_mesh(path).vertices.mean(0), [-50, 70, 15], atol=1e-3)


def test_vtk_header_overrides_the_space_field(tmp_path, ellipsoid_mesh):
    path = export_mesh(tmp_path / "ellipsoid.vtk", ellipsoid_mesh, "3D Slicer output. SPACE=LPS")
    field = b"DATASET POLYDATA\nFIELD FieldData 1\nSPACE 1 1 string\nRAS\n"
    path.write_bytes(path.read_bytes().replace(b"DATASET POLYDATA\n", field))
    np.testing.assert_allclose(read_mesh(path).vertices.mean(0), [50, -70, 15], atol=1e-3)


def test_obj_with_quads_a_latin_1_comment_and_no_texture_file_is_read(tmp_path):
    lines = [
        "# Größe",
        "mtllib gone.mtl",
        "usemtl skin",
        "v 0 0 0",
        "v 2 0 0",
        "v 2 1 0",
        "v 0 1 0",
    ]
    lines += ["vt 0 0", "vt 1 1", "f 1/1 2/1 3/2 4/2"]
    (tmp_path / "quad.obj").write_bytes("\r\n".join(lines).encode("latin-1"))
    assert read_mesh(tmp_path / "quad.obj").triangle_areas.sum() == pytest.approx(2)


def test_glb_node_transforms_are_applied(tmp_path, ellipsoid_mesh):
    scene = trimesh.Scene()
    shift = trimesh.transformations.translation_matrix([0, 0, 100])
    scene.add_geometry(
        trimesh.Trimesh(ellipsoid_mesh.vertices, ellipsoid_mesh.triangles), transform=shift
    )
    scene.export(tmp_path / "scene.glb")
    assert read_mesh(tmp_path / "scene.glb").vertices[:, 2].mean() == pytest.approx(115)


def test_point_clouds_and_nans_name_their_cause(tmp_path, ellipsoid_mesh):
    trimesh.PointCloud(ellipsoid_mesh.vertices).export(tmp_path / "cloud.ply")
    with pytest.raises(InputError, match="no triangles"):
        read_mesh(tmp_path / "cloud.ply")
    ellipsoid_mesh.vertices[3] = np.nan
    write_mesh(tmp_path / "nan.ply", ellipsoid_mesh)
    with pytest.raises(InputError, match="not finite"):
        read_mesh(tmp_path / "nan.ply")
