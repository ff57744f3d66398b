from dataclasses import fields

import pytest

from cranioshape.schema.flags import Usage
from cranioshape.schema.shape_requests import SubjectSummary
from cranioshape.schema.trace_state import TraceResults
from cranioshape.storage import implant_scene, trace_scene


@pytest.mark.parametrize("module", [trace_scene, implant_scene])
def test_every_field_has_its_own_key_and_round_trips(module):
    serializers = (module.SETTINGS_SERIALIZER, module.RESULTS_SERIALIZER)
    keys = [parameter.key for serializer in serializers for parameter in serializer.parameters]
    assert len(set(keys)) == len(keys)
    for serializer in serializers:
        default = serializer.value_type()
        field_names = {parameter.field_name for parameter in serializer.parameters}
        assert field_names == {field.name for field in fields(default)}
        assert serializer.deserialize(serializer.serialize(default).get) == default
        assert serializer.deserialize(lambda key: "") == default


def test_subjects_round_trip_with_zero_and_unknown_errors():
    subjects = (
        SubjectSummary("a", Usage.MODELLED, "", 0.0, False),
        SubjectSummary("b", Usage.UNUSED, "is empty", None, True),
    )
    results, serializer = TraceResults(subjects=subjects), trace_scene.RESULTS_SERIALIZER
    assert serializer.deserialize(serializer.serialize(results).get) == results
