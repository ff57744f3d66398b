"""The base class of the modules' self-tests, which click the panel's buttons as a user does."""

import time
from typing import Any

import slicer
from slicer.ScriptedLoadableModule import ScriptedLoadableModuleTest

from cranioshape.scene.python import list_missing_packages

_TIMEOUT_S = 1800
# Longer than the panel's idle poll interval, at which it starts any follow-up work.
_MIN_IDLE_DURATION_S = 0.4


class PanelTest(ScriptedLoadableModuleTest):
    """`NAMETest` tests the module NAME, whose widget `setUp` stores in `self.panel`."""

    def setUp(self) -> None:
        if slicer.app.testingEnabled() and list_missing_packages():
            self.skipTest("under --testing, the missing packages are not installed")
        slicer.mrmlScene.Clear(0)
        module_name = type(self).__name__.removesuffix("Test")
        if slicer.util.mainWindow():
            slicer.util.selectModule(module_name)
        self.panel: Any = slicer.util.getModuleWidget(module_name)

    def wait_until_idle(self) -> None:
        """Run the event loop, and with it the panel's timer, until the worker stays idle."""
        start_s = last_busy_s = time.monotonic()
        while (now_s := time.monotonic()) < last_busy_s + _MIN_IDLE_DURATION_S:
            self.assertLess(now_s - start_s, _TIMEOUT_S, "the worker is still busy")
            slicer.app.processEvents()
            time.sleep(0.02)
            if self.panel.logic.worker.is_busy:
                last_busy_s = time.monotonic()

    def click_and_wait(self, button_name: str) -> None:
        button = getattr(self.panel.ui, button_name)
        self.assertTrue(button.enabled, f"the button '{button_name}' is disabled")
        button.click()
        self.wait_until_idle()
