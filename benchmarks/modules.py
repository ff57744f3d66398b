"""Latency of each action in the Slicer modules, until the node is updated, in the test host.

`python -m benchmarks` runs this in a subprocess, and reads the results from `results_path`.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.command import measure_median_seconds

ROOT = Path(__file__).parents[1]
_latencies_s: dict[str, float] = {}


def _measure_latency(
    label: str, app: Any, panel: Any, action: Callable[[int], object], repeat_count: int = 1
) -> None:
    def run_until_idle(index: int) -> None:
        action(index)
        app.run_until(lambda: not panel.logic.worker.is_busy)

    _latencies_s[label] = measure_median_seconds(run_until_idle, repeat_count)
    if dialogs := app.wait_until_idle(panel):
        raise RuntimeError(dialogs)


def _benchmark_implant_module(app: Any, module: Any, skull_path: str) -> None:
    from cranioshape.scene import nodes

    panel = app.open_panel(module)
    ui = panel.ui
    app.select_node(ui.bone, app.logics["Volumes"].AddArchetypeVolume(skull_path, "skull", 1))
    _measure_latency(
        "Generate implant, with the worker's start", app, panel, lambda _: app.click(ui.generate)
    )
    _measure_latency("Generate implant again", app, panel, lambda _: app.click(ui.generate))
    _measure_latency("Draw another", app, panel, lambda _: app.click(ui.another), 5)
    _measure_latency("Next sample", app, panel, lambda _: app.click(ui.next), 9)
    _measure_latency(
        "A sample's mode slider",
        app,
        panel,
        lambda index: setattr(ui.mode_1, "value", 0.1 + index / 5),
        9,
    )
    _measure_latency(
        "Clearance", app, panel, lambda index: setattr(ui.clearance_mm, "value", 0.4 + index / 5), 3
    )
    _measure_latency(
        "Thickness", app, panel, lambda index: setattr(ui.thickness_mm, "value", 3.0 + index), 3
    )
    _measure_latency(
        "Drainage", app, panel, lambda index: setattr(ui.drainage_mm, "value", 2 + index / 2), 3
    )
    part_mm = nodes.get_local_mesh(panel.logic.get_node("implant")).vertices
    centre_mm, direction = np.array(panel.logic.results.part.insertion_line)
    top_mm = part_mm[np.linalg.norm(part_mm - (centre_mm + 30 * direction), axis=1).argmin()]
    positions_mm = {"through": top_mm, "tabs": part_mm[part_mm[:, 0].argmax()]}

    def move_point(role: str, index: int) -> None:
        nodes.set_control_points(
            panel.logic.get_node(role), {"one": positions_mm[role] + index * direction}
        )
        panel.on_idle()

    for role in positions_mm:
        app.click(getattr(ui, f"place_{role}"))
        _measure_latency(
            f"A point of {role}, on top of those", app, panel, partial(move_point, role), 3
        )
    for role in positions_mm:
        panel.logic.set_nodes(role, [])
    ui.thickness_mm.value = ui.drainage_mm.value = 0
    for _ in range(2):  # the part, and then the samples
        app.wait_until_idle(panel)

    def set_label(index: int) -> None:
        ui.label_text.text = f"CASE-{index}"
        panel.on_idle()

    actions: dict[str, Callable[[int], object]] = {
        "Edge": lambda index: setattr(ui.edge, "currentText", ("rebate", "bevel", "inlay")[index]),
        "Flattening": lambda index: setattr(ui.flatten_mm, "value", 2.0 - index),
        "Automatic screws": lambda index: setattr(ui.auto_screws, "checked", index != 1),
        "Label, on top of those": set_label,
    }
    for label, action in actions.items():
        _measure_latency(label, app, panel, action, 3)


def _benchmark_trace_module(app: Any, module: Any, scans_directory: str) -> None:
    panel = app.open_panel(module)
    ui = panel.ui
    ui.scans_directory.currentPath = scans_directory
    _measure_latency("Build from 12 scans", app, panel, lambda _: app.click(ui.build))
    _measure_latency(
        "Mode slider", app, panel, lambda index: setattr(ui.mode_1, "value", 0.1 + index / 5), 9
    )
    _measure_latency(
        "Select a subject",
        app,
        panel,
        lambda index: setattr(ui.subject_list, "currentRow", index),
        5,
    )
    _measure_latency("Rebuild", app, panel, lambda _: app.click(ui.rebuild))


def main(results_path: str, skull_path: str, scans_directory: str) -> None:
    sys.path.append(str(ROOT / "Testing/support"))
    from slicer_host.application import Application

    with tempfile.TemporaryDirectory() as home_directory:
        app = Application(Path(home_directory))
        started_s = time.perf_counter()
        modules = app.load_modules(ROOT / "ImplantCompletion") | app.load_modules(ROOT / "TRACE")
        _latencies_s["Loading both modules"] = time.perf_counter() - started_s
        _benchmark_implant_module(app, modules["ImplantCompletion"], skull_path)
        _benchmark_trace_module(app, modules["TRACE"], scans_directory)
    Path(results_path).write_text(json.dumps(_latencies_s))


if __name__ == "__main__":
    main(*sys.argv[1:])
