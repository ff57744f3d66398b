"""Small models and their scans, for the tests of output directories."""

import io
import shutil
from pathlib import Path

import numpy as np
from samples import create_asymmetric_mesh

from cranioshape.cli import main
from cranioshape.io.meshes import write_mesh
from cranioshape.io.tables import read_records
from cranioshape.jobs.shape_session import open_model
from cranioshape.schema.shape_requests import OpenModel

# CranioShape 0.4.0 wrote these, so never regenerate them. Large derived files are omitted.
# `model` has the subjects a (corrected), b and c (excluded), ages, and no size. `score` has d.
# `full_model` and `head_model` have a non-default value in every stored field, between them.
RELEASED_DIRECTORY = Path(__file__).parents[1] / "data/outputs-0.4.0"


def run_command(*arguments):
    return main([str(argument) for argument in arguments])


def write_scan(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    write_mesh(path, create_asymmetric_mesh(seed))
    return path


def copy_released(name, destination):
    return shutil.copytree(RELEASED_DIRECTORY / name, destination)


def get_revision(directory):
    return open_model(OpenModel(directory)).revision


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def assert_fits_retained(earlier_files, files):
    """Compare two results of `read_files`. A fit of 0.4.0 may gain the identity of its fitter."""
    for name in (name for name in earlier_files if name.endswith(".npz") and name != "model.npz"):
        earlier, later = (dict(np.load(io.BytesIO(each[name]))) for each in (earlier_files, files))
        if "fitter_version" in earlier:
            assert files[name] == earlier_files[name]
        for arrays in (earlier, later):
            arrays["key"] = str(arrays["key"]).partition("-")[0]
        np.testing.assert_equal({key: later[key] for key in earlier}, earlier)


def read_rows(directory):
    return {row["name"]: row for row in read_records(directory / "subjects.csv")}
