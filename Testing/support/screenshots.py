"""Run both modules on the demo data, and write the manual's screenshots to Resources/."""

import os
import sys
import tempfile
from pathlib import Path

import slicer
from PIL import Image, ImageQt
from slicer_host.application import Application
from slicer_host.view import View

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT))  # for `benchmarks`


def save_screenshot(app, view, panel, name):
    assert not app.wait_until_idle(panel)
    app.qt.processEvents()
    panel_image, view_image = (
        ImageQt.fromqpixmap(app.window.grab()),
        Image.fromarray(view.render_pixels()),
    )
    screenshot = Image.new(
        "RGB", (panel_image.width + view_image.width, view_image.height), "#efefef"
    )
    screenshot.paste(panel_image, (0, 0))
    screenshot.paste(view_image, (panel_image.width, 0))
    screenshot.save(ROOT / f"Resources/{name}.png", optimize=True)


def measure_visits(app, panel):
    from benchmarks.visits import OPERATIONS, simulate_visits
    from cranioshape.io.meshes import write_mesh

    ui, (earlier, later, _) = panel.ui, simulate_visits(1, OPERATIONS["forehead"], 1.06)
    for widget, name, scan in ((ui.earlier_scan, "before", earlier), (ui.new_scan, "after", later)):
        write_mesh(Path(f"{name}.ply"), scan)
        widget.currentPath = f"{name}.ply"
    ui.earlier_age_months.value, ui.age_months.value, ui.sex.currentText = 6, 12, "male"
    for section in (ui.scans_section, ui.model_section, ui.charts_section, ui.subjects_section):
        section.collapsed = True
    ui.score_section.collapsed = False
    app.click_and_wait(panel, "measure")


def main(home_directory):
    app = Application(home_directory)

    # Relative, so that the screenshots contain no absolute path.
    os.chdir(home_directory)
    slicer.app.defaultScenePath, slicer.app.temporaryPath = "Documents", "."
    view = View(app, (760, 800))
    panel = app.open_panel(app.load_modules(ROOT / "TRACE")["TRACE"])
    for button in ("demo", "build"):
        app.click_and_wait(panel, button)
    panel.ui.selected_mode.value, panel.ui.view_direction.currentText = 2, "Left"
    panel.ui.arrows.checked = panel.ui.side_by_side.checked = True
    save_screenshot(app, view, panel, "trace-modes")
    panel.ui.arrows.checked = panel.ui.side_by_side.checked = False
    panel.ui.view_direction.currentText = "Oblique"
    app.click_and_wait(panel, "show_gallery")
    save_screenshot(app, view, panel, "trace-gallery")
    panel.ui.subject_list.currentRow = 0
    save_screenshot(app, view, panel, "trace-subject")
    slicer.mrmlScene.Clear(0)
    measure_visits(app, panel)
    save_screenshot(app, view, panel, "trace-visits")

    slicer.mrmlScene.Clear(0)
    panel = app.open_panel(app.load_modules(ROOT / "ImplantCompletion")["ImplantCompletion"])
    for button in ("demo", "generate"):
        app.click_and_wait(panel, button)
    save_screenshot(app, view, panel, "implant-variance")
    panel.ui.samples_section.collapsed = True
    panel.ui.auto_screws.checked, panel.ui.label_text.text = True, "CS-0042"
    panel.ui.drainage_mm.value = 2
    assert not app.wait_until_idle(panel)  # the later changes follow the first
    save_screenshot(app, view, panel, "implant-part")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
