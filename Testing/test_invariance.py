"""The results are invariant to how an anatomy is stored. Each seed selects one representation."""

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK
import trimesh
from samples import MODEL, create_defective_mandible
from scipy.spatial.transform import Rotation

from cranioshape import build_shape_model, make_implants
from cranioshape.geometry.closest_points import SurfaceLocator
from cranioshape.geometry.mesh import Mesh, compute_norms
from cranioshape.geometry.meshing import extract_isosurface
from cranioshape.geometry.overlap import compute_dice
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.transforms import MIRROR_X, build_affine
from cranioshape.geometry.volume import Volume
from cranioshape.implant.preform import create_preforms
from cranioshape.implant.reconstruction_checks import check_reconstruction
from cranioshape.io.bones import collect_bone_inputs, read_bone_values
from cranioshape.io.files import RAS_TO_LPS
from cranioshape.io.meshes import read_mesh, write_mesh
from cranioshape.io.tables import read_records
from cranioshape.io.volumes import write_mask
from cranioshape.jobs.bone_inputs import read_bone, read_inputs
from cranioshape.jobs.implant_stages import complete_bone, engineer_parts, prepare_bone
from cranioshape.schema.checks import select_failed
from cranioshape.schema.implant_settings import ImplantSettings
from cranioshape.trace.simulated_scans import simulate_scan

SEEDS = range(6)
NAMES = ["Zoë & Bo", "a.b.c", "頭 1", "-1e3", "it's #2; 50%", "x" * 240]


def sample_pose(rng):
    return build_affine(Rotation.random(None, rng).as_matrix(), rng.normal(0, 500, 3))


def shuffle_mesh(mesh, rng):
    order = rng.permutation(len(mesh.vertices))
    return Mesh(mesh.vertices[order], order.argsort()[rng.permutation(mesh.triangles)])


def save_scan(path, mesh, rng):
    if path.suffix == ".obj":  # split along seams, and with its texture missing
        triangles = np.arange(mesh.triangles.size).reshape(-1, 3) + 1
        with path.open("w") as file:
            file.write("mtllib gone.mtl\nusemtl skin\nvt 0 0\n")
            np.savetxt(file, mesh.vertices[mesh.triangles.ravel()], "v %.8g %.8g %.8g")
            np.savetxt(file, triangles, "f %d/1 %d/1 %d/1")
    elif path.suffix == ".glb":
        trimesh.Trimesh(mesh.vertices, mesh.triangles, process=False).export(path)
    elif path.suffix != ".vtp" and rng.random() < 0.7:
        write_mesh(path, mesh.apply_transform(RAS_TO_LPS))
        path.write_bytes(path.read_bytes().replace(b"SPACE=LPS", b"SPACE=RAS", 1))
    else:
        write_mesh(path, mesh)


@pytest.fixture(scope="module")
def head_results(tmp_path_factory):
    directory, scan, poses = tmp_path_factory.mktemp("heads"), simulate_scan(3)[0], {}
    write_mesh(directory / "plain.ply", scan)
    write_mesh(directory / "z reordered.stl", shuffle_mesh(scan, np.random.default_rng(0)))
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        pose = build_affine(np.eye(3) / (1, 10, 1000)[seed % 3]) @ sample_pose(rng)
        poses[seed] = pose @ MIRROR_X if seed % 2 else pose
        mesh = shuffle_mesh(scan.apply_transform(poses[seed]), rng)
        mesh = Mesh(mesh.vertices, mesh.triangles[:, :: rng.choice([-1, 1])])
        suffix = (".obj", ".glb", ".stl", ".vtp", ".ply")[seed % 5]
        save_scan(directory / f"{seed}{NAMES[seed]}{suffix}", mesh, rng)
    assert build_shape_model([directory], directory / "out").problems == []
    return directory / "out", read_records(directory / "out/subjects.csv"), poses


def test_fit_is_invariant_to_vertex_order_format_name_and_batch_index(head_results):
    baseline, reordered_fit = (
        read_mesh(head_results[0] / f"fitted/{name}.ply") for name in ("plain", "z reordered")
    )
    assert compute_norms(baseline.vertices - reordered_fit.vertices).max() < 0.01


@pytest.mark.parametrize("seed", SEEDS)
def test_fit_is_invariant_to_pose_unit_and_handedness(head_results, seed):
    output_directory, rows, poses = head_results
    row, baseline_row = rows[seed], rows[len(SEEDS)]
    baseline = read_mesh(output_directory / "fitted/plain.ply")
    fit = read_mesh(output_directory / f"fitted/{row['name']}.ply").apply_transform(
        np.linalg.inv(poses[seed])
    )
    assert np.median(SurfaceLocator(baseline).find_closest(fit.vertices).distances) < 0.1
    if not seed % 2:
        assert compute_norms(fit.vertices - baseline.vertices).mean() < 1.2
    # Mirroring swaps the diagonals.
    row = row | {"cvai": float(row["cvai"]) * (-1) ** seed}
    tolerances = {"circumference_mm": 1.5, "length_mm": 0.7, "cephalic_index": 0.6, "cvai": 0.6}
    for measure, tolerance in tolerances.items():
        assert float(row[measure]) == pytest.approx(float(baseline_row[measure]), abs=tolerance)


def permute_axes(volume, rng):
    """Permute and flip the array's axes, keeping each voxel's physical position."""
    order, flips = rng.permutation(3), rng.random(3) < 0.5
    array_kji = np.flip(volume.array_kji.transpose(order), tuple(np.flatnonzero(flips)))
    linear_kji = np.eye(3)[:, order] * np.where(flips, -1, 1)
    start_kji = np.eye(3)[:, order] @ (flips * (np.array(array_kji.shape) - 1))
    return Volume(
        array_kji, volume.ijk_to_mm @ build_affine(linear_kji[::-1, ::-1], start_kji[::-1])
    )


def save_bone(stem, bone, seed, rng):
    labels_kji = bone.array_kji * (np.uint8(255), np.int16(7), np.float32(1))[seed % 3]
    axes, origin_mm = bone.ijk_to_mm[:3, :3], bone.ijk_to_mm[:3, 3]
    match seed:
        case 0 | 1:
            ijk_to_ras = build_affine(np.eye(3) / 1000**seed) @ RAS_TO_LPS @ bone.ijk_to_mm
            image = nibabel.Nifti1Image(labels_kji.T[..., None], ijk_to_ras)
            image.header.set_xyzt_units(("mm", "meter")[seed])
            nibabel.save(image, f"{stem}.nii.gz")
        case 2:
            image = SimpleITK.GetImageFromArray(labels_kji)
            image.SetDirection(axes.ravel())
            image.SetOrigin(origin_mm)
            SimpleITK.WriteImage(image, f"{stem}.mha")
        case 3:
            header = {"space": "right-anterior-superior", "space units": ["cm"] * 3}
            ijk_to_ras_cm = RAS_TO_LPS @ bone.ijk_to_mm / 10
            header |= {
                "space directions": ijk_to_ras_cm[:3, :3].T,
                "space origin": ijk_to_ras_cm[:3, 3],
            }
            nrrd.write(f"{stem}.nhdr", labels_kji, header, index_order="C")
        case _:
            mesh = shuffle_mesh(
                extract_isosurface(bone).apply_transform(
                    build_affine(np.eye(3) / 1000 ** (seed % 2))
                ),
                rng,
            )
            save_scan(stem.with_name(stem.name + (".stl", ".glb")[seed % 2]), mesh, rng)


@pytest.fixture(scope="module")
def implants_directory(tmp_path_factory):
    directory, bone = tmp_path_factory.mktemp("bones"), create_defective_mandible()[0]
    write_mask(directory / "plain.nrrd", bone)
    write_mask(directory / "z again.nrrd", bone)
    assert make_implants([directory], directory / "out", samples=1).problems == []
    return directory / "out"


def test_implant_is_invariant_to_name_and_batch_index(implants_directory):
    for name in ("implant.stl", "samples/01.stl"):
        assert (implants_directory / "plain" / name).read_bytes() == (
            implants_directory / "z again" / name
        ).read_bytes()


@pytest.mark.parametrize("seed", SEEDS)
def test_implant_is_invariant_to_format_pose_unit_axis_order_and_handedness(
    implants_directory, tmp_path, seed
):
    rng = np.random.default_rng(seed)
    pose = sample_pose(rng) @ (MIRROR_X if seed % 2 else np.eye(4))
    bone = permute_axes(create_defective_mandible()[0], rng).apply_transform(pose)
    save_bone(tmp_path / "bone", bone, seed, rng)
    (path,), settings = collect_bone_inputs([tmp_path]).values(), ImplantSettings()
    prepared = prepare_bone(read_inputs(path, settings, read_bone_values), settings)
    reconstruction = complete_bone(prepared, settings, MODEL)
    preforms = create_preforms(reconstruction, reconstruction.defect_surfaces)
    engineered = engineer_parts(reconstruction, preforms, settings.design)
    assert not select_failed(check_reconstruction(reconstruction) + engineered.check_results)

    inverse_pose, (part,) = np.linalg.inv(pose), engineered.parts
    baseline = read_bone(implants_directory / "plain/missing_bone.nrrd").mask
    missing = reconstruction.estimate.missing.apply_transform(inverse_pose)
    predicted_kji = resample_volume(missing, baseline.grid).array_kji > 0.5
    assert compute_dice(predicted_kji, baseline.array_kji) > 0.96
    baseline_part = SurfaceLocator(read_mesh(implants_directory / "plain/implant.stl"))
    points_mm = part.mesh.apply_transform(inverse_pose).vertices[::9]
    assert baseline_part.find_closest(points_mm).distances.mean() < 0.2
