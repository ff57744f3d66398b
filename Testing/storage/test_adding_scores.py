"""`score` into a directory that already holds scores."""

import json

import numpy as np
import pytest
from output_directories import get_revision, read_files, read_rows, run_command, write_scan
from samples import create_asymmetric_mesh

from cranioshape import InputError, OutputError, rebuild_shape_model, score_scans
from cranioshape.io.landmarks import write_landmarks
from cranioshape.jobs import shape_session
from cranioshape.reports.shape_renderer import ShapeRenderer
from cranioshape.schema.shape_requests import ScoreScans
from cranioshape.schema.shape_settings import ScoreSettings

pytestmark = pytest.mark.usefixtures("skip_pictures")


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "scored"


@pytest.fixture
def score(model_directory, output_directory):
    return lambda *scans, **options: score_scans(
        model_directory, scans, output_directory, **options
    )


def test_each_child_keeps_its_results_and_options_after_its_scans_are_deleted(
    score, output_directory, tmp_path, fit_calls
):
    scans = [write_scan(tmp_path / f"{seed}.ply", seed) for seed in (6, 7, 8, 9)]
    score(*scans[:2], visits=True, age_months=[3, 4], sex="male", unit="cm")
    first_rows, first_files = read_rows(output_directory), read_files(output_directory)
    for scan in scans[:2]:
        scan.unlink()
    assert score(*scans[2:], visits=True, age_months=[2, 5], sex="female").exit_status == 0

    rows, files = read_rows(output_directory), read_files(output_directory)
    assert first_rows.items() < rows.items()
    assert [(row["earlier_visit"], row["unit"]) for row in rows.values()] == [
        ("", "cm"),
        ("6", "cm"),
        ("", "mm"),
        ("8", "mm"),
    ]
    assert all(files[name] == first_files[name] for name in first_files if "/" in name)
    assert len(fit_calls) == 4


def test_rescoring_replaces_the_row_and_keeps_its_change_since_the_previous_visit(
    score, output_directory, tmp_path, fit_calls
):
    first, second, third = (write_scan(tmp_path / f"{seed}.ply", seed) for seed in (6, 7, 8))
    score(first, second, visits=True, age_months=[3, 4])
    score(second, third, visits=True, age_months=[4.5, 5])
    rows = read_rows(output_directory).values()
    assert [(row["earlier_visit"], float(row["age_months"])) for row in rows] == [
        ("", 3),
        ("6", 4.5),
        ("7", 5),
    ]
    score(third, second, visits=True)
    visits = {name: row["earlier_visit"] for name, row in read_rows(output_directory).items()}
    assert (visits, len(fit_calls)) == ({"6": "", "8": "", "7": "8"}, 3)


def test_visit_is_never_compared_with_another_childs_scan(score, output_directory, tmp_path):
    paths = [tmp_path / "before.ply", tmp_path / "after.ply"]
    score(write_scan(paths[0], 6), write_scan(paths[1], 7), visits=True)
    paths[0].write_text("no mesh")
    assert score(paths[0], write_scan(paths[1], 8), visits=True).exit_status == 3
    visits = {name: row["earlier_visit"] for name, row in read_rows(output_directory).items()}
    assert visits == {"before": "", "after_earlier_1": "before", "after": ""}


def test_runs_with_visits_share_a_child_only_if_they_share_a_scan(
    score, output_directory, tmp_path
):
    for seeds in ((5, 6), (7, 8), (8, 9)):
        score(*(write_scan(tmp_path / f"{seed}.ply", seed) for seed in seeds), visits=True)
    children = [row["child"] for row in read_rows(output_directory).values()]
    assert children == ["this child"] * 2 + ["this child_1"] * 3


def test_faces_option_shows_no_earlier_child(score, output_directory, tmp_path, monkeypatch):
    score(write_scan(tmp_path / "6.ply", 6))
    paths = [output_directory / f"fits/{name}.npz" for name in "67"]
    pictured_fits = []
    for method in ("render_fit", "render_map"):
        monkeypatch.setattr(ShapeRenderer, method, lambda _, fit, *__: pictured_fits.append(fit))

    def get_pictured_names():
        names = {np.load(path)["vertices"].tobytes(): path.stem for path in paths}
        return {names[fit.vertices.tobytes()] for fit in pictured_fits}

    score(write_scan(tmp_path / "7.ply", 7), faces=True)
    assert get_pictured_names() == {"7"}
    score(tmp_path / "7.ply")
    assert get_pictured_names() == {"6", "7"}


@pytest.mark.parametrize("second_name", ["new", "NEW"])
def test_other_child_with_the_same_name_renames_the_earlier_results(
    score, output_directory, tmp_path, second_name
):
    score(write_scan(tmp_path / "new.ply", 6), age_months=3)
    row, fitted = read_rows(output_directory)["new"], read_files(output_directory / "fitted")
    assert score(write_scan(tmp_path / f"{second_name}.ply", 7)).exit_status == 0
    rows = read_rows(output_directory)
    assert list(rows) == ["new_earlier_1", second_name]
    assert rows["new_earlier_1"] == row | {"name": "new_earlier_1"}
    assert rows[second_name]["distance_mm"] != row["distance_mm"]
    assert read_files(output_directory / "fitted")["new_earlier_1.ply"] == fitted["new.ply"]


def test_scores_are_archived_only_if_the_model_changed(
    score, model_directory, output_directory, tmp_path
):
    rebuild_shape_model(model_directory)
    score(write_scan(tmp_path / "6.ply", 6))
    rebuild_shape_model(model_directory, faces=True)
    score(write_scan(tmp_path / "7.ply", 7))
    assert list(read_rows(output_directory)) == ["6", "7"]
    files = read_files(output_directory)
    assert run_command("model", write_scan(tmp_path / "8.ply", 8), "--out", model_directory) == 0
    assert score(write_scan(tmp_path / "9.ply", 9)).exit_status == 0
    assert list(read_rows(output_directory)) == ["9"]
    assert read_files(output_directory / "earlier_1") == files


def test_unusable_scan_costs_no_result_and_fails_only_its_own_run(
    score, output_directory, tmp_path
):
    scan, broken = write_scan(tmp_path / "new.ply", 6), tmp_path / "broken.ply"
    score(scan)
    files, row = read_files(output_directory), read_rows(output_directory)["new"]
    for path in (scan, broken):
        path.write_text("no mesh")
    assert score(scan).exit_status == 1
    assert read_files(output_directory) == files
    assert len(score(scan, broken, write_scan(tmp_path / "7.ply", 7)).problems) == 2
    assert score(tmp_path / "7.ply").exit_status == 0
    assert read_rows(output_directory)["new"] == row


def test_scores_whose_fit_was_deleted_are_archived(score, output_directory, tmp_path):
    score(write_scan(tmp_path / "6.ply", 6))
    (output_directory / "fits/6.npz").unlink()
    files = read_files(output_directory)
    assert score(write_scan(tmp_path / "7.ply", 7)).exit_status == 0
    assert read_files(output_directory / "earlier_1") == files


def test_correction_of_a_scored_scan_outlasts_a_change_of_the_model(
    score, model_directory, output_directory, tmp_path, fit_calls
):
    scan, points_path = write_scan(tmp_path / "new.ply", 6), tmp_path / "points.mrk.json"
    write_landmarks(points_path, {"vertex_5": create_asymmetric_mesh(6).vertices[5]})
    score(scan, corrections={"new": points_path})
    rebuild_shape_model(model_directory, keep_size=True)
    score(scan)
    assert read_rows(output_directory)["new"]["review"] == "corrected"
    assert (list(map(list, fit_calls)), (output_directory / "earlier_1").exists()) == (
        [["vertex_5"]],
        True,
    )


def test_several_ages_need_each_scan_listed_once(score, tmp_path):
    scans = [write_scan(tmp_path / f"visits/visit_{number}.ply", number) for number in (2, 10)]
    for paths in ([tmp_path / "visits"], [scans[0], *scans]):
        with pytest.raises(InputError, match="several ages"):
            score(*paths, visits=True, age_months=[5, 11])
    with pytest.raises(InputError, match="age_months must be finite"):
        score(scans[0], age_months=np.nan)


def test_history_from_a_newer_release_is_refused(score, output_directory, tmp_path):
    score(write_scan(tmp_path / "new.ply", 6))
    (output_directory / "scoring.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(OutputError, match=r"scoring\.json: has format 2"):
        score(tmp_path / "new.ply")


def test_module_shows_the_scan_that_it_just_scored(model_directory, output_directory, tmp_path):
    revision = get_revision(model_directory)
    scans = [write_scan(tmp_path / f"{seed}.ply", seed) for seed in (6, 7)]
    for scan in (*scans, scans[0]):
        request = ScoreScans(
            ScoreSettings((scan,), output_directory, model_directory=model_directory), revision
        )
        assert shape_session.score_scans(request).subject.row["name"] == scan.stem
