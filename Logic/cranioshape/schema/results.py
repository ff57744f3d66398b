"""The result of a job."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

_log = logging.getLogger("cranioshape")


@dataclass
class JobResult:
    reports: list[Path] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """One line for each input that was skipped, and for each check that failed."""

    @classmethod
    def merge(cls, results: list["JobResult"]) -> "JobResult":
        return cls(
            [report for result in results for report in result.reports],
            [problem for result in results for problem in result.problems],
        )

    def add_problem(self, path: Path, cause: object) -> None:
        self.problems.append(f"{path}: {cause}")
        _log.warning("%s", self.problems[-1])

    @property
    def exit_status(self) -> int:
        """0 on success, 1 if there is no report, and 3 if there are reports and problems."""
        if not self.reports:
            return 1
        return 3 if self.problems else 0
