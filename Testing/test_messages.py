"""The worker's protocol."""

from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import get_type_hints

import numpy as np
import pytest

from cranioshape.geometry.volume import Volume
from cranioshape.messages import decode_message, encode_message
from cranioshape.schema.flags import Usage
from cranioshape.schema.requests import Request, Success
from cranioshape.schema.shape_requests import RebuildModel, SubjectSummary
from cranioshape.schema.shape_settings import AnalysisChanges, RebuildSettings
from cranioshape.worker import HANDLERS


def round_trip(message):
    return decode_message(encode_message(message).removeprefix(b"\n"))


def test_nested_dataclasses_keep_their_types():
    analysis = AnalysisChanges(exclude=("Zoë",), unit="")
    settings = RebuildSettings(
        Path("a"), Path("b"), "", {"path": Path("c"), "x": None}, (), analysis
    )
    request = RebuildModel(settings, "12ab")
    assert round_trip(request) == request
    summary = SubjectSummary("a", Usage.SCORED, "", np.float32(0.5), np.False_)
    assert round_trip(summary) == summary
    assert round_trip(summary).usage is Usage.SCORED


def test_geometry_keeps_its_values_and_dtypes(ellipsoid_mesh):
    volume = Volume(np.arange(24).reshape(2, 3, 4) > 9, np.diag([1.0, 2, 3, 1]))
    mesh, decoded_volume, grid = round_trip(Success([ellipsoid_mesh, volume, volume.grid])).result
    for actual, expected in (
        (mesh.vertices, ellipsoid_mesh.vertices),
        (mesh.triangles, ellipsoid_mesh.triangles),
        (decoded_volume.array_kji, volume.array_kji),
        (grid.ijk_to_mm, volume.ijk_to_mm),
    ):
        np.testing.assert_array_equal(actual, expected, strict=True)
    assert grid.shape_kji == (2, 3, 4)


def test_dataclass_from_outside_the_schema_is_refused():
    @dataclass
    class Other:
        value: int

    with pytest.raises(TypeError, match="`schema` does not define it"):
        encode_message(Other(1))


def test_other_output_and_truncated_lines_are_ignored():
    assert decode_message(b"a library's warning\n") is None
    assert decode_message(encode_message(Success(1)).strip()) is None


def test_every_request_has_a_handler_that_takes_it():
    assert set(HANDLERS) == set(Request.__subclasses__())
    for request_type, handler_name in HANDLERS.items():
        assert next(iter(get_type_hints(resolve_name(handler_name)).values())) is request_type
