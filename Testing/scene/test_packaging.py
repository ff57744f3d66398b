import json
import re
import subprocess
import sys
from pathlib import Path

import cmake
import pytest

pytestmark = pytest.mark.slicer
ROOT = Path(__file__).parents[2]


def list_files(directory):
    paths = (
        path for path in directory.rglob("*") if path.is_file() and "__pycache__" not in path.parts
    )
    return {path.relative_to(directory).as_posix() for path in paths} - {"CMakeLists.txt"}


def test_cmake_installs_every_file_and_ctest_passes(tmp_path, host_environment, run_slicer):
    def run(program, *arguments):
        command = [Path(cmake.CMAKE_BIN_DIR, program), *arguments]
        process = subprocess.run(
            command, cwd=tmp_path, env=host_environment, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    settings = {
        "Slicer_DIR": ROOT / "Testing/support/cmake",
        "CMAKE_INSTALL_PREFIX": tmp_path / "installed",
        "HOST_PYTHON": sys.executable,
    }
    run(
        "cmake",
        "-S",
        ROOT,
        "-B",
        "build",
        *(f"-D{name}={value}" for name, value in settings.items()),
    )
    run("cmake", "--build", "build")
    run("cmake", "--install", "build")
    installed = tmp_path / "installed/lib/qt-scripted-modules"
    parts = [list_files(ROOT / directory) for directory in ("Logic", "TRACE", "ImplantCompletion")]
    assert list_files(installed) == {"cranioshape/LICENSE", "cranioshape/NOTICE"}.union(*parts)
    assert not parts[1] & parts[2]

    # The host cannot import torch, so loading and using the modules does not either.
    output = run("ctest", "--test-dir", "build", "--verbose")
    assert output.count("Test passed") == 2
    assert output.count(f"The package is {installed}") == 2
    assert len(list(tmp_path.glob("build/*-passed.png"))) == 2
    script = installed / "Resources/Batch/batch_model.py"
    assert "--template" in run_slicer("--python-script", script, "--", "--help").stdout


def test_catalog_entry_agrees_with_cmake():
    entry, project = (
        json.loads((ROOT / "CranioShape.json").read_text()),
        (ROOT / "CMakeLists.txt").read_text(),
    )
    assert "project(CranioShape)" in project
    # The catalog's check matches this pattern, and does not evaluate CMake.
    fields = dict(re.findall(r'set\(EXTENSION_(\w+) "([^"]+)"\)', project))
    assert fields["DEPENDS"] == (" ".join(entry["build_dependencies"]) or "NA")
    assert not re.search("[$;]", "".join(fields.values()))
    repository = entry["scm_url"].removeprefix("https://github.com/").removesuffix(".git")
    assert fields["HOMEPAGE"] == f"https://github.com/{repository}#readme"
    assert (entry["category"], "$schema" in entry) == ("Shape Analysis", True)
    # With a revision, the catalog clones the whole history, which counts toward its 100 MB limit.
    assert "scm_revision" not in entry
    urls = [fields["ICONURL"], *fields["SCREENSHOTURLS"].split()]
    prefix = f"https://raw.githubusercontent.com/{repository}/main/"
    assert len(urls) == 3
    assert all(
        url.startswith(prefix) and (ROOT / url.removeprefix(prefix)).exists() for url in urls
    )


def test_clone_of_one_commit_is_within_the_catalogs_size_limit():
    directories = (
        "Logic",
        "TRACE",
        "ImplantCompletion",
        "Resources",
        "Testing",
        "training",
        "docs",
    )
    paths = [ROOT / name / file for name in directories for file in list_files(ROOT / name)]
    # Each file is in the working tree, and at most as large again in .git.
    assert 2 * sum(path.stat().st_size for path in paths) < 100 * 10**6
