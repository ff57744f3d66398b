"""The sign-off page of a jaw with a known side, as a file and in a browser."""

import hashlib
import json
import re
from datetime import date, timedelta

import numpy as np
import pytest
from browser import open_browser
from samples import create_defective_mandible
from scipy.spatial.transform import Rotation

from cranioshape import make_implants
from cranioshape.geometry.closest_points import SurfaceLocator
from cranioshape.geometry.transforms import build_affine
from cranioshape.implant.summary import find_side
from cranioshape.io.meshes import read_mesh
from cranioshape.io.volumes import write_mask

NAME = "O'Neil & son"
IS_DRAWN = "document.getElementById('viewer').ariaBusy == 'false'"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """The defect is on the patient's left, which this pose turns to the scanner's right."""
    root = tmp_path_factory.mktemp("sign_off")
    pose = build_affine(Rotation.from_rotvec([0, 0, 3.0]).as_matrix(), (100, 0, 500))
    write_mask(root / f"{NAME}.nrrd", create_defective_mandible()[0].apply_transform(pose))
    options = {"samples": 1, "steps": 1, "label": "CS-0142", "material": "titanium", "names": True}
    assert make_implants([root / f"{NAME}.nrrd"], root, **options).problems == []
    return root / NAME


@pytest.fixture(scope="module")
def report(directory):
    return json.loads((directory / "report.json").read_bytes())


@pytest.fixture(scope="module")
def page(directory):
    with open_browser() as page:
        page.load(directory / "report.html")
        assert page.list_errors() == []
        page.wait_until(IS_DRAWN)
        yield page
        assert page.list_errors() == []


def test_report_describes_the_files_as_written(directory, report):
    paths = [path for path in directory.rglob("[!.]*.*") if path.stem != "report"]
    assert report["sha256"] == {
        path.relative_to(directory).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in paths
    }
    assert date.today() - date.fromisoformat(report["date"]) <= timedelta(1)
    (implant,), mesh = report["implants"], read_mesh(directory / "implant.stl").weld_vertices()
    assert (report["code"], implant["side"], implant["scalp"]) == ("CS-0142", "left", None)
    assert implant["mass_g"]["titanium"] == pytest.approx(4.43e-3 * mesh.volume, abs=0.06)
    assert mesh.is_closed
    assert "label_engraved" in [check["code"] for check in report["checks"]]
    gap, thinnest = implant["widest_gap"], implant["thinnest_point"]
    points_mm = np.array([gap["position_lps_mm"], thinnest["position_lps_mm"]])
    distances_mm = SurfaceLocator(mesh).find_closest(points_mm).distances
    assert distances_mm == pytest.approx([implant["rim_gap_mm"]["max"], 0], abs=0.15)
    assert implant["scan_spacing_mm"] == 1
    assert 1 < thinnest["value_mm"] <= implant["thickness_mm"]["min"]


@pytest.mark.parametrize(
    ("range_mm", "expected"),
    [((5, 60), ("left", False)), ((-60, 10), ("right", True)), ((-40, 50), ("midline", True))],
)
def test_side_follows_most_of_the_outer_face(range_mm, expected):
    assert find_side(np.outer(np.linspace(*range_mm, 100), (1, 0, 0))) == expected


def test_printed_sheet_has_all_that_is_signed_and_fits_its_first_page(page, report):
    page.call("Emulation.setEmulatedMedia", media="print")
    # The area inside A4's margins, at 96 pixels an inch.
    page.call(
        "Emulation.setDeviceMetricsOverride",
        width=695,
        height=1031,
        deviceScaleFactor=1,
        mobile=False,
    )
    text = page.evaluate("document.body.innerText").partition("in detail")[0]
    bottom_px = page.evaluate(
        "document.querySelector('.signatures').getBoundingClientRect().bottom + scrollY"
    )
    page.call("Emulation.clearDeviceMetricsOverride")
    page.call("Emulation.setEmulatedMedia", media="")
    assert bottom_px < 1031
    for expected in (
        f"Implant for CS-0142 ({NAME})", "Mandible: the patient's LEFT", report["date"],
        f"Ti-6Al-4V, {report['implants'][0]['mass_g']['titanium']} g", "Patient's right", "Below",
        "Widest gap", "Thinnest point", "Approved by the surgeon", report["sha256"]["implant.stl"],
        *(check["check"] for check in report["checks"]),
    ):  # fmt: skip
        assert expected in text
    assert "3D view" not in text
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 200)")
    assert 2 <= len(re.findall(rb"/Type /Page\b", page.print_pdf())) <= 4


def test_page_loads_nothing_but_itself(page, directory):
    urls = [event["request"]["url"] for event in page.list_events("Network.requestWillBeSent")]
    assert [url for url in urls if not url.startswith("data:")] == [
        (directory / "report.html").as_uri()
    ]


def read_view(page):
    """Return the masks of the part and of the bone."""
    page.wait_until(IS_DRAWN)
    red, _, blue = np.moveaxis(page.read_canvas("canvas").astype(int), -1, 0)
    return blue > red + 40, red > blue + 8


def test_view_rotates_with_the_pointer_zooms_and_hides_meshes(page):
    page.click('[data-direction="[1, 0, 0]"]')
    left_part, left_bone = read_view(page)
    page.click('[data-direction="[0, -1, 0]"]')
    part, bone = read_view(page)
    # From the front, the patient's left is on the right.
    assert np.argwhere(part)[:, 1].min() > part.shape[1] / 2
    assert bone.sum() > 3 * part.sum() > 3000

    page.drag("canvas", -0.5, 0)
    rotated_part, rotated_bone = read_view(page)
    assert (rotated_part != left_part).sum() < 0.05 * left_part.sum()
    assert (rotated_bone != left_bone).sum() < 0.05 * left_bone.sum()

    page.click('[data-direction="[0, 0, 1]"]')
    top_part, _ = read_view(page)
    page.click('[data-direction="[0, -1, 0]"]')
    page.drag("canvas", 0, 0.5)
    # The front is then at the bottom, whereas the view from the top has it at the top.
    assert (
        read_view(page)[0] != np.roll(top_part[::-1, ::-1], 1, (0, 1))
    ).sum() < 0.05 * top_part.sum()

    page.click("#viewer input")
    part, bone = read_view(page)
    assert not bone.any()
    page.click('[data-zoom-factor="0.714"]')
    assert read_view(page)[0].sum() == pytest.approx(0.714**2 * part.sum(), rel=0.05)
