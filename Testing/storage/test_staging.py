import itertools
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from cranioshape.io.meshes import write_mesh
from cranioshape.schema.errors import OutputError
from cranioshape.storage import staging
from cranioshape.storage.staging import open_transaction, recover_transaction, require_writable

OLD = {"a.csv": "old", "fits/b.npz": "old", "fits/c.npz": "old", "report.html": "old"}
NEW = {"a.csv": "new", "fits/b.npz": "new", "maps/d.vtp": "new", "report.html": "new"}


@pytest.fixture
def swap_in_process(monkeypatch):
    monkeypatch.setattr(
        staging, "call_in_subprocess", lambda function, directory, **_: function(directory)
    )


def write_results(directory, files, inputs=(), should_fail=False, archive_prefix=None):
    with open_transaction(directory) as transaction:
        require_writable(directory, inputs, ())
        for name, text in files.items():
            (transaction.staging_directory / name).parent.mkdir(exist_ok=True)
            (transaction.staging_directory / name).write_text(text)
        if should_fail:
            raise OSError("No space left on device")
        transaction.commit(archive_prefix)


def read_contents(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and path.suffix != ".json")
    return {path.relative_to(directory).as_posix(): path.read_text() for path in files}


def test_rerun_replaces_all_old_results_and_nothing_else(tmp_path):
    write_results(tmp_path, {"fitted/a.ply": "old", "fitted/b.ply": "old"})
    (tmp_path / "fitted/notes.txt").write_text("mine")
    write_results(tmp_path, {"fitted/a.ply": "new"})
    assert read_contents(tmp_path) == {"fitted/a.ply": "new", "fitted/notes.txt": "mine"}


def test_archived_results_move_with_their_edits(tmp_path):
    for patient, is_new in (("a", False), ("a", False), ("b", True), ("b", False), ("c", True)):
        prefix = tmp_path / "DICOM_earlier" if is_new else None
        write_results(tmp_path / "DICOM", {"implant.stl": patient}, archive_prefix=prefix)
        if patient == "a":
            (tmp_path / "DICOM/implant.stl").write_text("mine")
    actual = {
        p.parent.relative_to(tmp_path).as_posix(): p.read_text() for p in tmp_path.rglob("*.stl")
    }
    assert actual == {
        "DICOM_earlier_1": "mine",
        "DICOM_earlier_1/edited_1": "mine",
        "DICOM_earlier_2": "b",
        "DICOM": "c",
    }


def test_failed_run_preserves_earlier_results(tmp_path):
    write_results(tmp_path, {"report.html": "old"})
    with pytest.raises(OSError, match="No space"):
        write_results(tmp_path, {"report.html": "half"}, should_fail=True)
    assert read_contents(tmp_path) == {"report.html": "old"}


def test_failed_first_run_leaves_no_directory(tmp_path):
    with pytest.raises(OSError, match="No space"):
        write_results(tmp_path / "out", {"report.html": "half"}, should_fail=True)
    assert not list(tmp_path.iterdir())


def test_users_own_file_is_never_overwritten(tmp_path):
    (tmp_path / "subjects.csv").write_text("mine")
    with pytest.raises(OutputError, match=r"subjects\.csv"):
        write_results(tmp_path, {"subjects.csv": "ours", "report.html": "ours"})
    assert read_contents(tmp_path) == {"subjects.csv": "mine"}


def test_earlier_result_that_is_now_an_input_is_kept(tmp_path):
    write_results(tmp_path, {"fitted/a.ply": "old"})
    with pytest.raises(OutputError, match="is an input"):
        write_results(tmp_path, {"fitted/a.ply": "new"}, inputs=[tmp_path / "fitted/a.ply"])
    assert read_contents(tmp_path) == {"fitted/a.ply": "old"}


def test_failed_move_is_rolled_back(tmp_path, monkeypatch, swap_in_process):
    write_results(tmp_path, OLD)
    original_replace = Path.replace

    def replace(source, target):
        if source == tmp_path / "fits/b.npz":
            raise PermissionError("in use")
        return original_replace(source, target)

    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(PermissionError):
        write_results(tmp_path, NEW)
    assert read_contents(tmp_path) == OLD


def test_edited_result_is_archived(tmp_path, caplog):
    write_results(tmp_path, OLD)
    for number in (1, 2):
        (tmp_path / "a.csv").write_text(f"my column {number}")
        write_results(tmp_path, NEW)
    kept = {"edited_1/a.csv": "my column 1", "edited_2/a.csv": "my column 2"}
    assert read_contents(tmp_path) == NEW | kept
    assert "edited_2" in caplog.text


def test_lock_file_is_deleted_before_its_release(tmp_path, monkeypatch):
    """Or the next run could lock a file that is then deleted, and a third run a new one."""
    release, exists_at_release = staging.FileLock.release, []

    def record_release(lock, *arguments, **keywords):
        if lock.is_locked:
            exists_at_release.append((tmp_path / ".cranioshape.lock").exists())
        release(lock, *arguments, **keywords)

    monkeypatch.setattr(staging.FileLock, "release", record_release)
    write_results(tmp_path, OLD)
    assert exists_at_release == [sys.platform == "win32"]


def test_manifest_entry_outside_the_directory_is_ignored(tmp_path):
    directory, outside = tmp_path / "out", tmp_path / "other.txt"
    outside.write_text("mine")
    write_results(directory, OLD)
    manifest = directory / ".cranioshape-files.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_bytes()) | {"../other.txt": 0}))
    write_results(directory, NEW)
    assert (read_contents(directory), outside.read_text()) == (NEW, "mine")


@pytest.mark.parametrize("content", ["{", '["a.csv"]'])
def test_damaged_manifest_is_rejected(tmp_path, content):
    write_results(tmp_path, OLD)
    (tmp_path / ".cranioshape-files.json").write_text(content)
    with pytest.raises(OutputError, match="is damaged"):
        write_results(tmp_path, NEW)
    assert read_contents(tmp_path) == OLD


def test_second_run_into_a_locked_directory_is_rejected(tmp_path):
    with open_transaction(tmp_path) as transaction:
        (transaction.staging_directory / "report.html").write_text("first")
        with pytest.raises(OutputError, match="another run"):
            write_results(tmp_path, NEW)
        transaction.commit()
    assert read_contents(tmp_path) == {"report.html": "first"}


@pytest.mark.parametrize("is_archived", [False, True])
@pytest.mark.parametrize("move_count", range(10))
def test_interrupted_swap_has_no_report_and_is_recovered(
    tmp_path, monkeypatch, swap_in_process, move_count, is_archived
):
    archive, tmp_path = tmp_path / "earlier_1", tmp_path / "out"
    write_results(tmp_path, OLD)
    original_replace, calls = Path.replace, itertools.count()

    def replace(source, target):
        if next(calls) >= move_count:  # nor can anything be undone
            raise SystemExit
        return original_replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Path, "replace", replace)
        write_results(
            tmp_path, NEW, archive_prefix=archive.with_name("earlier") if is_archived else None
        )
    visible = {name: text for name, text in read_contents(tmp_path).items() if name[0] != "."}
    assert len(set(visible.values())) <= 1
    assert visible == OLD or "report.html" not in visible
    recover_transaction(tmp_path)
    assert read_contents(archive) == (OLD if is_archived else {})
    assert read_contents(tmp_path) == NEW


@pytest.mark.parametrize("phase", ["writing", "swapping"])
def test_killed_run_leaves_one_complete_set_of_results(tmp_path, phase):
    script = """
import sys, pathlib, time, cranioshape.storage.staging as staging
with staging.open_transaction(pathlib.Path(sys.argv[1])) as transaction:
    stage = transaction.staging_directory
    for n in range(3000): (stage / f"{n}.txt").write_text("new")
    (stage / "report.html").write_text("new")
    time.sleep(600 * (sys.argv[2] == "writing"))
    transaction.commit()
"""
    write_results(tmp_path, OLD)
    report, written = tmp_path / "report.html", tmp_path / ".unfinished/new/report.html"
    with subprocess.Popen([sys.executable, "-c", script, tmp_path, phase]) as run:
        is_due = written.exists if phase == "writing" else lambda: not (tmp_path / "a.csv").exists()
        while not is_due() and run.poll() is None:
            time.sleep(0.001)
        run.kill()
    deadline_s = time.monotonic() + 60
    while phase == "swapping" and (tmp_path / ".unfinished/ready").exists():
        assert time.monotonic() < deadline_s
        time.sleep(0.01)
    visible = {name: text for name, text in read_contents(tmp_path).items() if name[0] != "."}
    if phase == "writing":
        assert visible == OLD
    else:
        assert (len(visible), set(visible.values()), report.read_text()) == (3001, {"new"}, "new")
    write_results(tmp_path, NEW)
    assert read_contents(tmp_path) == NEW


@pytest.mark.parametrize("suffix", [".ply", ".stl", ".vtp", ".3mf"])
def test_full_disk_during_a_mesh_write_raises(tmp_path, ellipsoid_mesh, suffix):
    resource = pytest.importorskip("resource")
    path, original_limits = (
        tmp_path / f"ellipsoid{suffix}",
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    write_mesh(path, ellipsoid_mesh)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size - 5, original_limits[1]))
    try:
        with pytest.raises(OSError, match=r"disk full|too large"):
            write_mesh(path, ellipsoid_mesh)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
