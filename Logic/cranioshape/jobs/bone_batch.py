"""The outcome of one input, for the jobs that write a directory for each."""

from collections.abc import Callable
from pathlib import Path

from cranioshape.schema.checks import CheckResult, select_failed
from cranioshape.schema.errors import DeviceError, WeightsError, describe_failure
from cranioshape.schema.results import JobResult


def run_batch_item(
    result: JobResult, path: Path, directory: Path, process: Callable[[], list[CheckResult]]
) -> None:
    """Call `process`, and add its report, its failed checks or its error to `result`.

    Only errors that every further input would meet too are raised.
    """
    try:
        check_results = process()
    except (DeviceError, WeightsError):
        raise
    except Exception as error:
        cause = describe_failure(error)
        if (directory / "report.html").exists():
            cause += f"; {directory} still holds an earlier run"
        result.add_problem(path, cause)
    else:
        result.reports.append(directory / "report.html")
        for check_result in select_failed(check_results):
            result.add_problem(path, f"failed the check that {check_result.description}")
