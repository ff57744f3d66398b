"""Accuracy and exit status for resections on the real CTs: `ct/cuts.csv`, and half mandibles."""

import argparse
import csv
import json
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import nibabel
import numpy as np

from benchmarks.command import run_command
from benchmarks.implants import measure_uncovered_fraction
from cranioshape.atlas.recognition import recognize_anatomy
from cranioshape.atlas.regions import CONDYLE_AXIS, CONDYLE_HEIGHT_MM
from cranioshape.geometry.overlap import compute_dice
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.transforms import transform_points
from cranioshape.geometry.volume import Volume
from cranioshape.io.bones import read_bone_values
from cranioshape.io.volumes import read_volume, write_mask
from cranioshape.segmentation.bone import segment_bone
from training.data_files import get_data_directory

_SOFT_TISSUE_HU = 35
# Distances of a mandible's cut from the midline.
_MANDIBLE_CUTS_MM = (0, 30)


@dataclass(frozen=True)
class Resection:
    name: str
    directory: Path
    arguments: tuple[str | Path, ...]
    lost: Volume
    lps_to_upright: np.ndarray | None = None
    """For a mandible."""


def locate_condyle_mm(half_mandible: Volume, lps_to_upright: np.ndarray) -> np.ndarray:
    """Return the centre of the condyle's head, in the upright frame."""
    points_mm = transform_points(lps_to_upright, half_mandible.get_foreground_points_mm())
    heights_mm = points_mm @ CONDYLE_AXIS
    return points_mm[heights_mm > heights_mm.max() - CONDYLE_HEIGHT_MM].mean(0)


def _create_skull_resections(ct_path: Path, rows: list[dict], root: Path) -> Iterator[Resection]:
    bone = segment_bone(read_bone_values(ct_path), "skull")
    assert bone.ct
    ijk_to_mm, centres_mm = bone.mask.ijk_to_mm, bone.mask.grid.centres_mm
    for row in rows:
        centre_mm, radii_mm = (
            np.array([float(row[f"{name}_{axis}"]) for axis in "lps"])
            for name in ("centre", "radius")
        )
        is_cut = np.square((centres_mm - centre_mm) / radii_mm).sum(-1) < 1
        lost, name = Volume(bone.mask.array_kji & is_cut, ijk_to_mm), f"{row['ct']} {row['site']}"
        (directory := root / name).mkdir()
        write_mask(directory / "cut.nrrd", Volume(is_cut, ijk_to_mm).crop_to_foreground())
        hu_kji = np.where(is_cut, bone.ct.array_kji.clip(max=_SOFT_TISSUE_HU), bone.ct.array_kji)
        image = nibabel.Nifti1Image(hu_kji.T.astype(np.int16), np.diag([-1, -1, 1, 1]) @ ijk_to_mm)
        image.header.set_xyzt_units("mm")
        nibabel.save(image, directory / "defective.nii")
        yield Resection(f"{name}, found", directory / "found", (directory / "defective.nii",), lost)
        options = (ct_path, "--remove", directory / "cut.nrrd")
        yield Resection(f"{name}, removed", directory / "removed", options, lost)


def _create_mandible_resections(ct_path: Path, root: Path) -> Iterator[Resection]:
    mask = segment_bone(read_bone_values(ct_path), "mandible").mask.crop_to_foreground().pad(8)
    upright = recognize_anatomy(mask, "mandible")[1].lps_to_upright
    left_mm = transform_points(upright, mask.grid.centres_mm.reshape(-1, 3))[:, 0]
    for side, sign in (("left", 1), ("right", -1)):
        for cut_mm in _MANDIBLE_CUTS_MM:
            is_cut = (sign * left_mm > cut_mm).reshape(mask.grid.shape_kji)
            name = f"{ct_path.name} {side} mandible from {cut_mm} mm"
            write_mask(root / f"{name}.nrrd", Volume(is_cut, mask.ijk_to_mm))
            options = (ct_path, "--anatomy", "mandible", "--remove", root / f"{name}.nrrd")
            lost = Volume(mask.array_kji & is_cut, mask.ijk_to_mm)
            yield Resection(name, root / name, options, lost, upright)


def _score_resection(resection: Resection) -> str:
    status = run_command("implant", *resection.arguments, "--out", resection.directory).exit_status
    if status == 1:
        return f"| {resection.name} | 1 |"
    (report_path,), lost = resection.directory.glob("*/report.json"), resection.lost
    estimate = read_volume(report_path.with_name("missing_bone.nrrd"))
    dice = compute_dice(resample_volume(estimate, lost.grid).array_kji > 0.5, lost.array_kji)
    condyle_error = ""
    if resection.lps_to_upright is not None:
        locate = partial(locate_condyle_mm, lps_to_upright=resection.lps_to_upright)
        condyle_error = f"{np.linalg.norm(locate(estimate) - locate(lost)):.1f}"
    checks = json.loads(report_path.read_text())["checks"]
    return (
        f"| {resection.name} | {status} | {dice:.3f} "
        f"| {measure_uncovered_fraction(report_path.parent, lost):.0%} | {condyle_error} "
        f"| {', '.join(check['code'] for check in checks if not check['passed'])} |"
    )


def _create_resections(root: Path, anatomy_names: list[str]) -> Iterator[Resection]:
    ct_directory = get_data_directory() / "ct"
    rows = list(csv.DictReader((ct_directory / "cuts.csv").read_text().splitlines()))
    if "skull" in anatomy_names:
        for name in dict.fromkeys(row["ct"] for row in rows):
            own_rows = [row for row in rows if row["ct"] == name]
            yield from _create_skull_resections(ct_directory / name, own_rows, root)
    if "mandible" in anatomy_names:
        for path in sorted(ct_directory.glob("*.nrrd")):
            yield from _create_mandible_resections(path, root)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--anatomies", nargs="+", default=["skull", "mandible"])
    parser.add_argument("--jobs", type=int, default=1, help="commands that run at a time")
    parser.add_argument("--out", type=Path, help="keep the results in this new directory")
    options = parser.parse_args()
    print("| Resection | Exit status | Dice | Uncovered | Condyle's error, mm | Failed checks |")
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(options.jobs) as pool:
        (root := options.out or Path(temporary)).mkdir(exist_ok=True)
        for row in pool.map(_score_resection, _create_resections(root, options.anatomies)):
            print(row, flush=True)


if __name__ == "__main__":
    main()
