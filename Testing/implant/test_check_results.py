import json
import math

from cranioshape.schema.checks import (
    CheckCode,
    evaluate_check,
    require_at_least,
    require_at_most,
)
from cranioshape.storage.report_document import serialize_check_result


def test_every_code_has_distinct_description():
    criterion = require_at_most("count", 0, 0)
    results = [evaluate_check(code, criterion, part_index=1) for code in CheckCode]
    assert len({result.description for result in results}) == len(CheckCode)
    assert "implant_2.stl meets the rim" in {result.description for result in results}


def test_check_reports_first_failed_criterion_or_else_first():
    passed, failed = require_at_most("a_mm", 1, 1), require_at_least("b_mm", 1, 2)
    assert evaluate_check(CheckCode.FLUSH, passed, failed).criterion == failed
    assert evaluate_check(CheckCode.FLUSH, passed, require_at_most("c", 0, 1)).criterion == passed


def test_non_finite_value_fails_and_serializes_as_valid_json():
    for value in (math.inf, math.nan):
        result = evaluate_check(CheckCode.MEETS_RIM, require_at_most("gap_mm", value, 0.8))
        document = json.loads(json.dumps(serialize_check_result(result), allow_nan=False))
        assert (document["passed"], document["value"], document["limit"]) == (False, None, 0.8)
