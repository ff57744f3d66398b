"""The `measure` job, from raw scans of one child before and after an operation."""

import re
import shutil

import pytest
from browser import open_browser
from output_directories import RELEASED_DIRECTORY, copy_released, read_files, read_rows, run_command

from benchmarks.visits import OPERATIONS, compute_errors_mm, simulate_visits
from cranioshape import InputError, measure_scans
from cranioshape.io.meshes import write_mesh
from cranioshape.schema.measures import MEASURES
from cranioshape.trace.fit import Fitter
from cranioshape.trace.head_template import load_head_template


@pytest.fixture(scope="module")
def visits_run(tmp_path_factory):
    """The forehead is advanced by 11.5 mm, and the head grows by 6%."""
    directory = tmp_path_factory.mktemp("Jane Doe")
    *scans, unoperated = simulate_visits(1, OPERATIONS["forehead"], 1.06)
    paths = [directory / "earlier.ply", directory / "later.ply"]
    for path, scan in zip(paths, scans, strict=True):
        write_mesh(path, scan)
    options = ("--visits", "--age-months", 12, 6, "--sex", "female")
    assert run_command("measure", *paths[::-1], "--out", directory / "out", *options) == 0
    return paths, directory / "out", unoperated


def read_text(directory):
    return re.sub(r'"data:[^"]*"', "", (directory / "report.html").read_text("utf-8"))


def test_advancement_is_measured_apart_from_growth(visits_run):
    _, directory, unoperated = visits_run
    expected_mm, change_mm, _, error_mm = compute_errors_mm(
        directory, "change_beyond_growth_mm", unoperated
    )
    assert expected_mm > 10
    assert change_mm == pytest.approx(expected_mm, abs=0.5)
    assert error_mm < 0.3
    earlier, later = (read_rows(directory)[name] for name in ("earlier", "later"))
    assert (earlier["used"], later["earlier_visit"]) == ("measured", "earlier")
    assert (earlier["aligned_on"], later["aligned_on"]) == ("", "unchanged")
    assert float(later["growth_percent"]) == pytest.approx(6, abs=0.2)
    assert float(later["max_outward_change_mm"]) == pytest.approx(11.5, abs=1)
    assert float(later["frontal_bossing_index_change"]) > 0.15


def test_sheet_shows_the_course_by_codes(visits_run):
    _, directory, _ = visits_run
    text, row = read_text(directory), read_rows(directory)["later"]
    assert not re.search(r"Jane|later|earlier|\.ply", text)
    assert f"Head measures: {row['report_code']}" in text
    assert f"{float(row['circumference_mm']):.1f}</td>" in text
    assert all(measure.summary in text for measure in MEASURES.values())
    assert len(set(re.findall(r'class="outline"[^>]*stroke="(#\w+)"', text))) == 2
    (_, first_y), (_, second_y) = sorted(
        tuple(map(float, point)) for point in re.findall(r'cx="(.*?)" cy="(.*?)"', text)
    )
    assert second_y < first_y
    assert "Aligned on the region that did not change" in text


def test_later_runs_add_children_and_each_prints_on_one_sheet(visits_run, tmp_path, monkeypatch):
    paths, first_directory, _ = visits_run
    directory = shutil.copytree(first_directory, tmp_path / "out")
    head_mm = load_head_template().mesh_mm
    write_mesh(
        tmp_path / "<b>face.ply", head_mm.select_triangles(head_mm.triangle_centres[:, 1] < -5)
    )
    (tmp_path / "empty.ply").touch()
    result = measure_scans(
        [tmp_path / "<b>face.ply", tmp_path / "empty.ply"], directory, names=True
    )
    rows, text = read_rows(directory), read_text(directory)
    assert result.exit_status == 3
    assert ["not measured" in result.problems[0], "partly" in result.problems[1]] == [True] * 2
    assert rows["later"].items() >= read_rows(first_directory)["later"].items()
    assert rows["<b>face"]["intercanthal_width_mm"]
    assert rows["<b>face"]["circumference_mm"] == rows["<b>face"]["length_mm"] == ""
    assert text.index("Head measures: &lt;b&gt;face") < text.index("Head measures: later")
    assert "not seen</td>" in text

    # Six visits are the tallest sheet. Copies of a stored scan need no fit.
    monkeypatch.setattr(Fitter, "fit_scan", lambda *_: pytest.fail("fitted again"))
    copies = [shutil.copy(paths[1], tmp_path / f"{index}.ply") for index in range(4)]
    ages = [6, 12, 12.5, 13, 13.5, 14]
    result = measure_scans(
        [*paths, *copies], directory, visits=True, age_months=ages, sex="female", align_on="base"
    )
    assert (result.exit_status, read_rows(directory)["later"]["aligned_on"]) == (0, "base")
    with open_browser() as page:
        page.load(result.reports[0])
        assert not page.list_errors()
        page_counts = [len(re.findall(rb"/Type\s*/Page\b", page.print_pdf()))]
        height_px = page.evaluate("document.querySelector('.sheet').offsetHeight")
    assert page_counts == [2]
    # US Letter is shorter than A4, and the page's margins take 20 mm.
    assert height_px * 25.4 / 96 < 279.4 - 20


@pytest.mark.parametrize("job", ["model", "score", "implant"])
def test_other_results_are_not_replaced(visits_run, tmp_path, job, capsys):
    directory = copy_released(job, tmp_path / "out")
    files = read_files(directory)
    assert run_command("measure", visits_run[0][0], "--out", directory) == 1
    assert f"holds the results of `cranioshape {job}`" in capsys.readouterr().err
    assert read_files(directory) == files


def test_measures_are_not_replaced_by_other_commands(visits_run, capsys):
    (path, _), directory, _ = visits_run
    files, model = read_files(directory), RELEASED_DIRECTORY / "model"
    for arguments in (("model", path), ("score", model, path), ("rebuild", model)):
        assert run_command(*arguments, "--out", directory) == 1
        assert "holds the results of `cranioshape measure`" in capsys.readouterr().err
    assert read_files(directory) == files


def test_unknown_region_is_refused(visits_run, tmp_path):
    with pytest.raises(InputError, match="align_on must be one of unchanged, whole"):
        measure_scans(visits_run[0], tmp_path, align_on="nose")
