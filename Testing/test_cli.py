import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from output_directories import copy_released, write_scan
from run_commands import run_commands

from cranioshape.cli import main

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["model", "a.ply"],
        ["implant", "a.nrrd", "--out", "x", "--samples", "0"],
        ["implant", "a.nrrd", "--out", "x", "--anatomy", "femur"],
        ["implant", "a.nrrd", "--out", "x", "--threshold", "nan"],
        ["implant", "a.nrrd", "--out", "x", "--direction", "0", "inf", "1"],
        ["score", "model", "a.ply", "--out", "x", "--age-months", "nan"],
        ["demo", "--device", "gpu"],
    ],
)
def test_usage_error_exits_with_status_2(arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(arguments)
    assert exit_info.value.code == 2


def test_cli_import_loads_neither_torch_nor_numpy():
    script = "import sys, cranioshape.cli; print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_output_directory_that_is_a_file_prints_one_error_line(tmp_path, capsys):
    (tmp_path / "out").write_text("mine")
    assert main(["model", "a.ply", "--out", str(tmp_path / "out")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert str(tmp_path / "out") in line


@pytest.fixture(scope="module")
def wheel_run(tmp_path_factory):
    """Run the jobs from an unpacked wheel, without h5py, and with a hook that logs sockets."""
    directory = tmp_path_factory.mktemp("wheel").resolve()
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", directory],
        cwd=ROOT,
        check=True,
    )
    with zipfile.ZipFile(next(directory.glob("*.whl"))) as wheel:
        wheel.extractall(directory)
    (directory / "sitecustomize.py").write_text(
        "import sys\n"
        "sys.modules['h5py'] = None\n"
        f"log = open({str(directory / 'events')!r}, 'a', buffering=1)\n"
        "print('started', file=log)\n"
        "def hook(event, _):\n"
        "    if event.startswith(('socket.', 'urllib.')) and event != 'socket.gethostname':\n"
        "        print(event, file=log)\n"
        "        raise OSError(event)\n"
        "sys.addaudithook(hook)\n"
    )
    model, scan = copy_released("model", directory / "model"), write_scan(directory / "new.ply", 9)
    commands = {
        "demo": ["cranioshape", "demo"],
        "score": ["cranioshape", "score", model, scan, "--out", "scored"],
        "rebuild": ["cranioshape", "rebuild", model, "--out", "rebuilt"],
    }
    environment = os.environ | {"PYTHONPATH": str(directory)}
    return directory, run_commands(directory, commands, cwd=directory, env=environment)


def test_demo_runs_from_wheel_outside_checkout(wheel_run):
    directory, results = wheel_run
    assert results["demo"].returncode == 0, results["demo"].stderr
    reports = [Path(line.removeprefix("Report: ")) for line in results["demo"].stdout.splitlines()]
    assert reports == [
        directory / "cranioshape-demo/model/report.html",
        directory / "cranioshape-demo/implant/skull/report.html",
    ]
    assert all(report.stat().st_size > 50_000 for report in reports)


def test_no_job_opens_a_socket(wheel_run):
    """The audit hook is also installed in the reader subprocess."""
    directory, results = wheel_run
    assert [result.returncode for result in results.values()] == [0, 0, 0]
    assert (directory / "events").read_text().split() == ["started"] * 2


def test_model_without_h5py_omits_only_statismo_and_warns(wheel_run):
    directory, results = wheel_run
    assert "statismo.h5 was not written, because h5py is not installed" in results["demo"].stderr
    model_directory = directory / "cranioshape-demo/model"
    assert not (model_directory / "exports/statismo.h5").exists()
    for name in ("report.html", "exports/mode_01_+2sd.ply", "exports/shapeworks/project.swproj"):
        assert (model_directory / name).exists()
