"""Cutting guides on the real CTs, the meshes and the validation bones, through the command."""

import argparse
import csv
import json
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import trimesh

from benchmarks.command import run_command
from benchmarks.inspection import is_solid, measure_intrusions_mm
from cranioshape.atlas.recognition import recognize_anatomy
from cranioshape.geometry.transforms import transform_points
from cranioshape.geometry.volume import Volume
from cranioshape.io.bones import read_bone_values
from cranioshape.io.region_markups import write_markup_region
from cranioshape.schema.implant_inputs import CuttingPlanes
from cranioshape.segmentation.bone import segment_bone
from training.data_files import get_data_directory

# Origins and normals in the mandible's atlas frame.
_MANDIBLE_PLANES = {
    "body": [[(12, -38, -25), (1, 0.5, 0)], [(35, -6, -15), (0.4, 1, 0.2)]],
    "chin": [[(-24, -26, -22), (-0.7, 1, 0)], [(24, -26, -22), (0.7, 1, 0)]],
    "angle": [[(-30, -15, -20), (-0.5, 1, 0.1)], [(-46, 22, 12), (0, 0.3, 1)]],
}
_MANDIBLES = ("ct/head.nrrd", "ct/head_male.nrrd", "meshes/jaw_smooth.obj")
_SKULL_SITES = {
    "parietotemporal": "071", "bilateral": "072", "frontoorbital": "074", "retrosigmoid": "075",
    "hemicraniectomy": "076",
}  # fmt: skip
_SETS = ("ct", "mandibles", "skulls")


@dataclass(frozen=True)
class Case:
    name: str
    arguments: tuple[str | Path, ...]
    intact: Volume
    directory: Path


def _read_occupancy(path: Path, anatomy_name: str) -> Volume:
    bone = segment_bone(read_bone_values(path), anatomy_name)
    return bone.occupancy or bone.mask


def _create_ct_cases(data_directory: Path, root: Path) -> Iterator[Case]:
    rows = list(csv.DictReader((data_directory / "ct/cuts.csv").read_text().splitlines()))
    sphere = trimesh.creation.icosphere(5)
    for ct_name in dict.fromkeys(row["ct"] for row in rows):
        path = data_directory / "ct" / ct_name
        intact = _read_occupancy(path, "skull")
        for row in (row for row in rows if row["ct"] == ct_name):
            centre_mm, radii_mm = (
                np.array([float(row[f"{name}_{axis}"]) for axis in "lps"])
                for name in ("centre", "radius")
            )
            name = f"{ct_name} {row['site']}"
            region_path = root / f"{name}.stl"
            trimesh.Trimesh(centre_mm + radii_mm * sphere.vertices, sphere.faces).export(
                region_path
            )
            yield Case(name, (path, "--remove", region_path), intact, root / name)


def _create_mandible_cases(data_directory: Path, root: Path) -> Iterator[Case]:
    for file_name in (*_MANDIBLES, "mandibles/complete/030.nrrd"):
        path = data_directory / file_name
        intact = _read_occupancy(path, "mandible")
        mask = Volume(intact.array_kji > 0.5, intact.ijk_to_mm)
        atlas_to_lps = np.linalg.inv(recognize_anatomy(mask, "mandible")[1].lps_to_atlas)
        for site, planes in _MANDIBLE_PLANES.items():
            origins_mm, normals = np.array(planes, float).transpose(1, 0, 2)
            planes_lps = [
                transform_points(atlas_to_lps, origins_mm),
                normals @ atlas_to_lps[:3, :3].T,
            ]
            name = f"{path.name} {site}"
            region_path = root / f"{name}.mrk.json"
            write_markup_region(region_path, CuttingPlanes(np.stack(planes_lps, 1)))
            arguments = (path, "--anatomy", "mandible", "--remove", region_path)
            yield Case(name, arguments, intact, root / name)


def _create_skull_cases(data_directory: Path, root: Path) -> Iterator[Case]:
    for site, number in _SKULL_SITES.items():
        path, name = data_directory / f"skulls/complete/{number}.nrrd", f"{number} {site}"
        region_path = data_directory / f"skulls/implant/{site}/{number}.nrrd"
        yield Case(
            name, (path, "--remove", region_path), _read_occupancy(path, "skull"), root / name
        )


def _score_case(case: Case) -> str:
    options = ("--guide", "--samples", 1, "--out", case.directory)
    if (status := run_command("implant", *case.arguments, *options).exit_status) == 1:
        return f"| {case.name} | 1 |"
    (report_path,) = case.directory.glob("*/report.json")
    report = json.loads(report_path.read_text())
    resection, guides = report["resection"], report["resection"]["guides"]
    paths = [report_path.with_name(guide["file"]) for guide in guides]
    intrusions_mm = [
        measure_intrusions_mm(trimesh.load_mesh(path), guide["lift_axis_lps"], case.intact)
        for path, guide in zip(paths, guides, strict=True)
    ]
    cells = (
        case.name,
        status,
        all(map(is_solid, paths)),
        f"{np.max(intrusions_mm):.2f}",
        ", ".join(f"{guide['play_mm']:.1f}" for guide in guides),
        ", ".join(str(guide["arm_count"]) for guide in guides),
        f"{min(guide['guided_fraction'] for guide in guides):.0%}",
        f"{resection['removed_mm3'] / resection['planned_mm3'] - 1:.1%}",
        f"{report['implants'][0]['rim_gap_mm']['median']:.2f}",
        ", ".join(check["code"] for check in report["checks"] if not check["passed"]),
    )
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=_SETS, default=_SETS)
    parser.add_argument("--jobs", type=int, default=1, help="commands that run at a time")
    parser.add_argument("--out", type=Path, help="keep the results in this new directory")
    options = parser.parse_args()
    creators = dict(
        zip(_SETS, (_create_ct_cases, _create_mandible_cases, _create_skull_cases), strict=True)
    )
    print(
        "| Resection | Exit status | Solid | In bone, seated or lifted, mm | Play, mm | Arms "
        "| Guided | Extra bone | Implant's gap, mm | Failed checks |"
    )
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(options.jobs) as pool:
        (root := options.out or Path(temporary)).mkdir(exist_ok=True)
        for name in options.sets:
            for row in pool.map(_score_case, creators[name](get_data_directory(), root)):
                print(row, flush=True)


if __name__ == "__main__":
    main()
