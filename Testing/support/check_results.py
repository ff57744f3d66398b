"""Views of a list of `CheckResult`s, for assertions."""


def list_failed_codes(check_results):
    return [result.code for result in check_results if not result.passed]


def index_by_code(check_results):
    return {result.code: result for result in check_results}
