"""Runs a module's self-test in Slicer, and saves a screenshot: MODULE-passed.png or -failed.png.

Slicer --exit-after-startup --python-script self_test_runner.py -- MODULE OUTPUT_DIRECTORY

Unlike Slicer's --testing, this agrees to install packages, and fails on any other dialog.
"""

import sys
import unittest
from pathlib import Path

import qt
import slicer

module_name, output_directory = sys.argv[-2:]
error_messages = []


def answer_dialog(text, standardButtons=0, **_):
    print("Dialog:", text, flush=True)
    if not standardButtons & qt.QMessageBox.Cancel:
        error_messages.append(text)
    return qt.QMessageBox.Ok


slicer.util.messageBox = answer_dialog
print("The package is", sys.modules["cranioshape"].__file__)
test = getattr(sys.modules[module_name], f"{module_name}Test")()
result = unittest.TextTestRunner(sys.stdout).run(test)
has_passed = result.wasSuccessful() and not result.skipped and not error_messages

slicer.util.forceRenderAllViews()
path = Path(output_directory, f"{module_name}-{'passed' if has_passed else 'failed'}.png")
slicer.util.mainWindow().grab().save(str(path))
sys.exit(0 if has_passed else 1)
