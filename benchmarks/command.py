"""Run a program in a subprocess, and measure its time and peak memory. Needs Linux."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

_MIN_POLL_INTERVAL_S = 0.01


@dataclass(frozen=True)
class Measurement:
    exit_status: int
    seconds: float
    peak_gb: float
    """Of the process and its children together."""


def _read_resident_bytes(pid: object) -> int:
    total_bytes = 0
    with suppress(OSError):  # the process has exited
        total_bytes = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf(
            "SC_PAGE_SIZE"
        )
        for children_path in Path(f"/proc/{pid}/task").glob("*/children"):
            total_bytes += sum(map(_read_resident_bytes, children_path.read_text().split()))
    return total_bytes


def measure_median_seconds(function: Callable[[int], object], repeat_count: int) -> float:
    """Return the median duration of `function(index)` over `repeat_count` calls."""
    times_s = []
    for index in range(repeat_count):
        started_s = time.perf_counter()
        function(index)
        times_s.append(time.perf_counter() - started_s)
    return median(times_s)


def run_python(*arguments: object, **options: Any) -> Measurement:
    started_s, peak_bytes = time.perf_counter(), 0
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, **options) as process:
        while process.poll() is None:
            # Polling uses CPU time, so the interval grows with the elapsed time.
            time.sleep(min(_MIN_POLL_INTERVAL_S + (time.perf_counter() - started_s) / 200, 0.1))
            peak_bytes = max(peak_bytes, _read_resident_bytes(process.pid))
    return Measurement(process.returncode, time.perf_counter() - started_s, peak_bytes / 1e9)


def run_command(*arguments: object) -> Measurement:
    return run_python("-m", "cranioshape", *arguments)
