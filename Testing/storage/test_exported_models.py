"""One study with groups and a predictor: its files, its export, and scores against both."""

import io
import re
import zipfile
from xml.etree import ElementTree

import numpy as np
import pytest
from output_directories import read_files, read_rows, run_command
from samples import create_asymmetric_mesh

from cranioshape import ShapeModel, export_shape_model
from cranioshape.io.meshes import read_mesh, read_point_arrays, write_mesh
from cranioshape.io.tables import read_records, write_table
from cranioshape.shape_model import sign_flip
from cranioshape.storage.group_results import read_group_means, read_regressions

LABELS = ("control", "腫瘍 $1$ <b>")
NAMES = [f"Okafor_{index}" for index in range(11)] + ["Okafor grayscale"]


def write_subject(path, seed, is_affected):
    mesh = create_asymmetric_mesh(seed)
    distances = np.linalg.norm(mesh.vertices - mesh.vertices[0], axis=1)
    size = np.ptp(mesh.vertices, axis=0).max()
    bump = is_affected * 0.08 * size * np.exp(-((distances / (0.2 * size)) ** 2))
    write_mesh(path, mesh.with_vertices(mesh.vertices + bump[:, None] * mesh.vertex_normals))
    return path


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """The template is one of the subjects, as the manual suggests."""
    directory = tmp_path_factory.mktemp("ward_7")
    scans = [write_subject(directory / f"{n}.ply", i, i % 2) for i, n in enumerate(NAMES)]
    rows = [
        {"scan": name, "group": LABELS[i % 2], "MRN": f"77310{i}", "dose": 0.0001 * (i * 5 % 12)}
        | {"DOB": "2021-03-17", "scan date": f"2021-09-{10 + i}"}
        for i, name in enumerate(NAMES)
    ]
    write_table(directory / "table.csv", rows)
    options = ("--covariates", directory / "table.csv", "--reference", "control")
    options += ("--template", scans[0], "--predictors", "dose", "--out", directory / "model")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sign_flip, "DRAW_COUNT", 199)
        assert run_command("model", *scans, *options) == 0
    assert run_command("export", directory / "model", "--out", directory / "export") == 0
    return directory


def test_model_reports_its_classifier_tests_and_methods(directory):
    model, rows = directory / "model", read_rows(directory / "model")
    assert [row["predicted_group"] for row in rows.values()] == [*LABELS] * 6
    confusion = read_records(model / "classification.csv")
    assert [(row["group"], row[f"predicted_{row['group']}"]) for row in confusion] == [
        (label, "6.0") for label in LABELS
    ]
    tests = {(row["term"], row["outcome"]): row for row in read_records(model / "statistics.csv")}
    assert list(tests) == [
        (t, o) for t in (LABELS[1], "dose") for o in ("shape", "form", "centroid_size_mm")
    ]
    assert (
        float(tests["dose", "centroid_size_mm"]["low"])
        < 0
        < float(tests["dose", "centroid_size_mm"]["high"])
    )
    methods = (model / "methods.txt").read_text("utf-8")
    for text in (
        "12 scans of 12 people",
        "6 people against 6, adjusted for age",
        "Gower JC (1975)",
    ):
        assert text in methods
    assert "TRACE" not in methods
    html = (model / "report.html").read_text("utf-8")
    assert "100.0% of people are named correctly" in html
    assert LABELS[1] not in html


def test_figures_are_svg_and_keep_labels_as_text(directory):
    paths = {path.stem: path for path in (directory / "model/figures").iterdir()}
    for name in ("scores", "severities", "difference_01", "regression_01_scores"):
        assert LABELS[1] in "".join(ElementTree.parse(paths[name]).getroot().itertext())
    assert {"quality", "measures", "regression_01"} <= paths.keys()


def test_group_means_and_trend_are_those_of_the_aligned_shapes(directory):
    model = directory / "model"
    shapes_mm = np.array([read_mesh(model / f"aligned/{name}.ply").vertices for name in NAMES])
    means_mm = read_group_means(model)
    assert tuple(means_mm) == LABELS
    np.testing.assert_allclose(means_mm[LABELS[1]], shapes_mm[1::2].mean(0), atol=1e-3)
    (trend,) = read_regressions(model)
    assert (trend.minimum, trend.mean, trend.maximum) == pytest.approx((0, 0.00055, 0.0011))
    rows = read_rows(model).values()
    log_ages = [np.log(float(row["age_days"]) + 60) for row in rows]
    regressors = np.c_[[float(row["dose"]) for row in rows], log_ages, np.ones(12)]
    slopes_mm = np.tensordot(np.linalg.pinv(regressors)[0], shapes_mm, 1)
    np.testing.assert_allclose(0.001 * trend.slope_mm, 0.001 * slopes_mm, atol=1e-3)


def test_csv_and_tps_hold_the_particles_that_give_the_centroid_size(directory):
    model, rows = directory / "model", read_rows(directory / "model")
    header, *lines = (model / "exports/coordinates.csv").read_text("utf-8").splitlines()
    assert header.startswith("name,x1,y1,z1,x2")
    specimens = re.findall(
        r"LM3=(\d+)\n([^I]*)ID=(.*)\nSCALE=1\n", (model / "exports/coordinates.tps").read_text()
    )
    assert [label for *_, label in specimens] == [*NAMES[:-1], rows[NAMES[-1]]["report_code"]]
    for name, line, (count, text, _) in zip(NAMES, lines, specimens, strict=True):
        points_mm = np.loadtxt(model / f"particles/{name}.particles")
        assert (line.split(",")[0], int(count)) == (name, len(points_mm))
        np.testing.assert_allclose(np.loadtxt(io.StringIO(text)), points_mm, atol=1e-4)
        np.testing.assert_allclose(
            np.array(line.split(",")[1:], float), points_mm.ravel(), atol=1e-3
        )
        expected_mm = np.linalg.norm(points_mm - points_mm.mean(0))
        assert float(rows[name]["centroid_size_mm"]) == pytest.approx(expected_mm, abs=0.01)


def test_export_holds_no_identifier_date_path_or_subject(directory):
    files = read_files(directory / "export")
    for name in [name for name in files if name.endswith(".npz")]:
        with zipfile.ZipFile(io.BytesIO(files.pop(name))) as archive:
            assert {entry.date_time[0] for entry in archive.infolist()} == {1980}
            files |= {f"{name}/{entry}": archive.read(entry) for entry in archive.namelist()}
    for text in ("Okafor", "okafor", "773100", "2021-0", "ward_7"):
        for encoding in ("utf-8", "utf-32-le"):
            assert not [name for name, content in files.items() if text.encode(encoding) in content]
    exported, full = (ShapeModel.load(directory / f"{d}/model.npz") for d in ("export", "model"))
    assert (exported.scores.size, exported.names.size, exported.ages_days.size) == (0, 0, 0)
    assert len(exported.std_mm) <= 2 < len(full.std_mm)
    template_mm = read_mesh(directory / "export/template.vtp").vertices
    np.testing.assert_allclose(template_mm, exported.mean_mm, atol=1e-3)
    assert b"can test whether that person is in this cohort" in files["report.html"]


@pytest.mark.parametrize("kind", ["model", "export"])
def test_score_names_the_group_and_maps_the_severity(directory, kind, tmp_path):
    scans = [write_subject(tmp_path / f"new_{index}.ply", 50 + index, index) for index in (0, 1)]
    assert run_command("score", directory / kind, *scans, "--out", tmp_path / "out") == 0
    control, patient = read_rows(tmp_path / "out").values()
    assert (control["predicted_group"], patient["predicted_group"]) == LABELS
    assert float(patient[f"probability_{LABELS[1]}"]) > 0.7
    assert float(patient[f"severity_{LABELS[1]}"]) > 3 > float(control[f"severity_{LABELS[1]}"])
    assert float(patient["percentile"]) > 80
    maps = read_point_arrays(tmp_path / "out/maps/new_1.vtp")
    np.testing.assert_array_equal(maps["severity_sd"], maps[f"severity_{LABELS[1]}"])
    assert "Predicted group: <b>control" in (tmp_path / "out/report.html").read_text("utf-8")


def test_export_replaces_no_model_and_is_no_model_to_add_to(directory, capsys):
    model, export = directory / "model", directory / "export"
    earlier_files = read_files(directory)
    assert run_command("export", model, "--out", model) == 1
    assert run_command("export", model, "--out", model / "exports") == 1
    assert "would be shared with the export" in capsys.readouterr().err
    assert run_command("rebuild", export) == 1
    assert run_command("model", directory / "Okafor_0.ply", "--out", export) == 1
    assert "holds the results of `cranioshape export`" in capsys.readouterr().err
    assert export_shape_model(model / "model.npz", export).exit_status == 0
    assert read_files(directory) == earlier_files
