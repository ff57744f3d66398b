import ctypes
import json
import os
import struct
import subprocess
import sys
import time
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
from dicom_series import write_series

from cranioshape.geometry.volume import Volume
from cranioshape.io.meshes import read_mesh, write_mesh
from cranioshape.runtime import reader_subprocess
from cranioshape.schema.errors import InputError


def test_crash_raises_input_error_and_the_subprocess_restarts(tmp_path, ellipsoid_mesh):
    write_mesh(tmp_path / "ellipsoid.ply", ellipsoid_mesh)
    with pytest.raises(InputError, match="crashed its reader"):
        reader_subprocess.call_in_subprocess(ctypes.string_at, 0)
    assert len(read_mesh(tmp_path / "ellipsoid.ply").triangles) == len(ellipsoid_mesh.triangles)


def test_timeout_kills_a_call_unless_it_survives_the_parent(monkeypatch):
    reader_subprocess.call_in_subprocess(os.getpid)
    with monkeypatch.context() as patch:
        patch.setattr(reader_subprocess, "_TIMEOUT_S", 0.2)
        reader_subprocess.call_in_subprocess(time.sleep, 0.5, survives_parent=True)
        with pytest.raises(InputError, match="was not read in"):
            reader_subprocess.call_in_subprocess(time.sleep, 600)
    assert reader_subprocess.call_in_subprocess(abs, -1) == 1


def test_reader_subprocess_restarts_after_idle_exit():
    first = reader_subprocess.start_subprocess()
    first.kill()
    first.wait()
    assert reader_subprocess.call_in_subprocess(os.getpid) not in (first.pid, os.getpid())


def test_relative_paths_use_the_parents_working_directory(tmp_path, monkeypatch, ellipsoid_mesh):
    reader_subprocess.start_subprocess()
    monkeypatch.chdir(tmp_path)
    write_mesh(Path("ellipsoid.stl"), ellipsoid_mesh)
    assert read_mesh(Path("ellipsoid.stl")).triangles.shape == ellipsoid_mesh.triangles.shape


def write_oversized_files(directory):
    """Write a few bytes in each format, under a header that claims far more than the limits."""
    nifti = nibabel.Nifti1Header()
    nifti.set_data_shape((30_000,) * 3)
    nifti["vox_offset"] = 352
    nrrd = "NRRD0004\ntype: uint8\ndimension: 3\nsizes: 9000 9000 9000\nspacings: 1 1 1\n"
    glb = json.dumps({"accessors": [{"count": 9 * 10**9, "type": "VEC3", "componentType": 5126}]})
    contents = {
        "a.ply": "ply\nformat ascii 1.0\nelement vertex 900000000\nproperty float x\nend_header\n",
        "a.stl": bytes(80) + struct.pack("<I", 4_000_000_000) + bytes(50),
        "a.vtk": "# vtk DataFile Version 3.0\na\nASCII\nDATASET POLYDATA\nPOINTS 900000000 float\n",
        "a.vtp": '<VTKFile type="PolyData"><PolyData><Piece NumberOfPoints="900000000">',
        "a.glb": b"glTF" + struct.pack("<3I", 2, 20 + len(glb), len(glb)) + b"JSON" + glb.encode(),
        "a.nrrd": nrrd + "encoding: gzip\n\n",
        "a.seg.nrrd": nrrd + "encoding: raw\nSegment0_Name:=Bone\n\n",
        "a.nii": nifti.binaryblock + bytes(99),
        "a.mha": "NDims = 3\nDimSize = 9000 9000 9000\nElementType = MET_UCHAR\n"
        "ElementDataFile = LOCAL\n",
        "a.obj": "v 0 0 0\n",
    }
    for name, content in contents.items():
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    os.truncate(directory / "a.obj", 10**10)
    for path in write_series(directory / "ct", Volume(np.zeros((9, 4, 4)), np.eye(4))):
        dataset = pydicom.dcmread(path)
        dataset.Rows = dataset.Columns = 60_000
        dataset.save_as(path)
    return [directory / name for name in (*contents, "ct")]


def test_oversized_file_is_rejected_within_memory_and_cpu_limits(tmp_path):
    script = """
import sys, pathlib, cranioshape.io.bones as bones
for path in sys.argv[1:]:
    try: bones.read_bone_values(pathlib.Path(path))
    except ValueError as error: print(error)
"""

    resource = pytest.importorskip("resource")

    def set_limits():
        resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    paths, environment = write_oversized_files(tmp_path), os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", script, *paths]
    lines = subprocess.check_output(
        command, preexec_fn=set_limits, text=True, env=environment
    ).splitlines()
    assert len(lines) == len(paths)
    assert [line for line in lines if "and the limit is" not in line] == []
