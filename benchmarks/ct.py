"""Accuracy from DICOM to implant, on the real CT with a simulated defect, upright and tilted."""

import sys
import tempfile
from pathlib import Path

import numpy as np
from scipy import ndimage

from benchmarks.command import run_command
from cranioshape.geometry.overlap import compute_dice
from cranioshape.geometry.volume import Volume
from cranioshape.geometry.voxelising import voxelise
from cranioshape.io.meshes import read_mesh
from cranioshape.jobs.bone_inputs import read_bone
from training.data_files import get_data_directory

_SOFT_TISSUE_HU = 40


def create_defective_ct() -> tuple[Volume, Volume]:
    """Return the CT with a hole of about 70 mm in its left vault, and the removed bone."""
    bone = read_bone(get_data_directory() / "ct/head.nrrd")
    assert bone.ct
    points_mm = bone.mask.get_foreground_points_mm()
    centre_mm = points_mm[(points_mm @ [1, 0.2, 0.9]).argmax()]
    ball_kji = np.ones(bone.mask.array_kji.shape, bool)
    ball_kji[tuple(bone.mask.grid.to_indices_kji(centre_mm).round().astype(int))] = False
    ball_kji = ndimage.distance_transform_edt(ball_kji, bone.mask.grid.spacing_kji_mm) < 36
    hu_kji = bone.ct.array_kji
    hu_kji = np.where(ball_kji, np.minimum(hu_kji, _SOFT_TISSUE_HU), hu_kji)
    to_mm = bone.mask.ijk_to_mm
    return Volume(hu_kji, to_mm), Volume(bone.mask.array_kji & ball_kji, to_mm)


def compute_implant_dice(implant_path: Path, missing: Volume) -> float:
    return compute_dice(
        voxelise(read_mesh(implant_path).weld_vertices(), missing.grid).array_kji, missing.array_kji
    )


def main() -> None:
    sys.path.append(str(Path(__file__).parents[1] / "Testing/support"))
    from dicom_series import write_series

    ct, missing = create_defective_ct()
    print("| Tilt | Exit status | The part's Dice | Time, s | Peak, GB |")
    for tilt_degrees in (0, 15):
        with tempfile.TemporaryDirectory() as temporary_directory:
            write_series(Path(temporary_directory, "head"), ct, tilt_degrees, "jpeg")
            measurement = run_command(
                "implant",
                Path(temporary_directory, "head"),
                "--out",
                Path(temporary_directory, "out"),
            )
            dice = compute_implant_dice(Path(temporary_directory, "out/head/implant.stl"), missing)
        print(
            f"| {tilt_degrees} | {measurement.exit_status} | {dice:.3f} "
            f"| {measurement.seconds:.1f} | {measurement.peak_gb:.1f} |"
        )


if __name__ == "__main__":
    main()
