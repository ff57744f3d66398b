"""The manual's commands and examples, run as a reader would type them."""

import re
import shlex
import shutil
from contextlib import chdir
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from dicom_series import write_series
from samples import create_asymmetric_mesh, create_defective_mandible
from scipy import ndimage

from cranioshape.cli import main
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.io.landmarks import write_landmarks
from cranioshape.io.meshes import write_mesh
from cranioshape.io.volumes import write_mask
from cranioshape.jobs.demo import create_demo_skull
from cranioshape.networks.weights import get_pretrained_path
from cranioshape.trace.head_template import load_head_template
from cranioshape.trace.simulated_scans import simulate_scan
from training.__main__ import build_parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def extract_code_blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text("utf-8"))


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    """A directory with every input file that the manual's examples name."""
    directory = tmp_path_factory.mktemp("examples")
    for subdirectory in ("scans", "femurs", "my_run"):
        (directory / subdirectory).mkdir()
    names = ("scans/a", "scans/b", "scans/c", "new", "before", "after", "scans/blurred")
    for seed, name in enumerate(names):
        scan, head = simulate_scan(seed % 4 + seed // 6)
        write_mesh(directory / f"{name}.ply", scan)
    nasion_mm = load_head_template().interpolate_landmarks(head.vertices)["nasion"]
    write_landmarks(directory / "points.mrk.json", {"nasion": nasion_mm})
    (directory / "table.csv").write_text("scan,group\na,x\nb,x\nc,y\nblurred,y\n")
    for seed, name in enumerate(("left", "femurs/a", "femurs/b")):
        write_mesh(directory / f"{name}.ply", create_asymmetric_mesh(seed))
    write_landmarks(directory / "left.mrk.json", {"tip": create_asymmetric_mesh(0).vertices[0]})

    grid = Grid.create_centred((150, 190, 150), 1.2)
    bone_kji = resample_volume(create_demo_skull(), grid).array_kji
    head_kji = ndimage.maximum_filter(bone_kji > 0.5, 9) | (
        np.linalg.norm(grid.centres_mm, axis=3) < 75
    )
    write_series(
        directory / "ct_folder", Volume(1040 * head_kji - 1000 + 1400 * bone_kji, grid.ijk_to_mm)
    )
    tumour_kji = np.linalg.norm(grid.centres_mm - (-56, -18, 30), axis=3) < 14
    write_mask(directory / "tumour.nrrd", Volume(tumour_kji, grid.ijk_to_mm))
    write_mask(directory / "jaw.nrrd", create_defective_mandible()[0])
    shutil.copy(get_pretrained_path("skull"), directory / "my_run")
    assert main(["model", str(directory / "scans"), "--out", str(directory / "model")]) == 0
    return directory


@cache
def run_example(*arguments):
    """Run a command once, however many pages show it."""
    return main(list(arguments))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples_run_and_links_resolve(example_directory, page):
    with chdir(example_directory):
        for line in "".join(extract_code_blocks(page, "sh")).replace("\\\n", "").splitlines():
            match shlex.split(line, comments=True):
                case ["cranioshape", *arguments]:
                    assert run_example(*arguments) == 0, line
                case ["python", "-m", "training", *arguments] | [
                    _,
                    _,
                    _,
                    "-m",
                    "training",
                    *arguments,
                ]:
                    assert build_parser().parse_args(arguments).command
        for code in extract_code_blocks(page, "python"):
            namespace = {}
            exec(code, namespace)
            assert namespace["outcome"].exit_status == 0
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
